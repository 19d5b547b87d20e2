// Package chaos breaks a node with real guests, and checks what survives. See docs/internals/development.md.
package chaos

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"aenv/server/launch"
)

// patience bounds every wait. It is no target.
const patience = 3 * time.Minute

var (
	assets = os.Getenv("AENV_TEST_ASSETS")
	bin    = os.Getenv("AENV_TEST_BIN")

	seed = setting("AENV_CHAOS_SEED", 1)
	// rounds is zero for the short round of `make test`.
	rounds = setting("AENV_CHAOS_ROUNDS", 0)
	cycles = setting("AENV_CHAOS_CYCLES", 30)
)

func setting(name string, otherwise int) int {
	n, err := strconv.Atoi(cmp.Or(os.Getenv(name), strconv.Itoa(otherwise)))
	if err != nil || n < 0 {
		fmt.Printf("FAIL: %s must be a whole number, not %q\n", name, os.Getenv(name))
		os.Exit(2)
	}
	return n
}

// random gives each test its own sequence, so that one can be repeated alone.
func random(t *testing.T) *rand.Rand {
	name := fnv.New64a()
	name.Write([]byte(t.Name()))
	return rand.New(rand.NewPCG(uint64(seed), name.Sum64()))
}

func longOnly(t *testing.T) {
	t.Helper()
	if rounds == 0 {
		t.Skip("SKIPPED: the short round has no time for this; `make chaos` runs it")
	}
}

func canRun() bool { return os.Geteuid() == 0 && assets != "" && bin != "" }

// TestMain moves into namespaces of its own, where every process, mount and
// network device is the suite's.
func TestMain(m *testing.M) {
	const inside = "AENV_CHAOS_ISOLATED"
	if canRun() && os.Getenv(inside) == "" {
		const isolate = "../../deploy/isolate.sh"
		err := syscall.Exec(isolate, append([]string{isolate, "--offline"}, os.Args...), append(os.Environ(), inside+"=1"))
		fmt.Println("FAIL: isolate the suite:", err)
		os.Exit(1)
	}
	code := m.Run()
	if code != 0 {
		fmt.Printf("repeat this with: make chaos SEED=%d ROUNDS=%d\n", seed, rounds)
	}
	if suite.dir != "" {
		os.RemoveAll(suite.dir)
	}
	os.Exit(code)
}

// suite holds a server that has crash points, and a home that every node copies.
// Its repository holds "base", booted: no more than the BusyBox that comes with the kernel.
var suite struct {
	once sync.Once
	dir  string
	err  error
}

func suitePath(parts ...string) string { return filepath.Join(suite.dir, filepath.Join(parts...)) }

// homePath is every node's in turn.
func homePath() string { return suitePath("home") }

func needSuite(t *testing.T) {
	t.Helper()
	if !canRun() {
		t.Skip("SKIPPED: a node needs root, and AENV_TEST_ASSETS and AENV_TEST_BIN, which `make test` sets")
	}
	suite.once.Do(func() { suite.err = setUpSuite() })
	require.NoError(t, suite.err)
}

func setUpSuite() (err error) {
	if suite.dir, err = os.MkdirTemp("", "aenv-chaos-"); err != nil {
		return err
	}
	// With the tags of every other build, most packages are compiled already.
	build := exec.Command("go", "build", "-trimpath", "-buildvcs=false", "-tags=chaos,netgo,osusergo", "-o", suite.dir, "aenv/cmd/aenv-server")
	if out, err := build.CombinedOutput(); err != nil {
		return fmt.Errorf("build the server: %w: %s", err, out)
	}
	var image, log bytes.Buffer
	archive := tar.NewWriter(&image)
	err = errors.Join(
		archive.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: "data/", Mode: 0o777}), archive.Close(),
		os.WriteFile(suitePath("base.tar"), image.Bytes(), 0o600),
		os.Symlink(filepath.Join(bin, "aenv-guest"), suitePath("aenv-guest")),
		os.Mkdir(homePath(), 0o700),
		os.WriteFile(filepath.Join(homePath(), "config.toml"), []byte(config{}.String()), 0o600))
	if err != nil {
		return err
	}
	options := launchOptions(homePath(), suitePath("repo"), &log)
	var first *launch.Node
	if err = launch.Setup(options, filepath.Join(assets, "kernel"), "tar:"+suitePath("base.tar")); err == nil {
		if first, err = launch.Start(context.Background(), options); err == nil {
			err = first.Stop()
		}
	}
	if err != nil {
		return fmt.Errorf("%w\n%s", err, &log)
	}
	return os.Rename(homePath(), suitePath("first"))
}

// eventually fails with the last error of check if that does not pass in time.
func eventually(t *testing.T, what string, check func() error) {
	t.Helper()
	told := false
	for deadline, wait := time.Now().Add(patience), 10*time.Millisecond; ; wait = min(2*wait, 250*time.Millisecond) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			require.NoError(t, err, "gave up waiting for %s", what)
		}
		if !told && time.Until(deadline) < patience-20*time.Second {
			t.Logf("still waiting for %s: %v", what, err)
			told = true
		}
		time.Sleep(wait)
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	eventually(t, what, func() error {
		if !done() {
			return errors.New("not yet")
		}
		return nil
	})
}
