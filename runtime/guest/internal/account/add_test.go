package account_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/runtime/guest/internal/account"
)

const rule = "user ALL=(ALL:ALL) NOPASSWD: ALL\n"

func TestAdd(t *testing.T) {
	if os.Getuid() != 0 {
		t.Skip("SKIPPED: needs root")
	}
	type files = map[string]string // below etc; ROOT is the tree, and "absent" no file
	for name, c := range map[string]struct {
		user          string
		before, after files
	}{
		"no files": {"user", nil, files{
			"passwd": "root:*:0:0:root:/root:/bin/bash\nuser:*:1000:1000::ROOT/home/user:/bin/bash\n",
			"group":  "root:x:0:\nuser:x:1000:\n", "shadow": "absent", "gshadow": "absent", "sudoers": "absent", "sudoers.d/aenv": rule,
		}},
		"1000 is taken, and last lines are open": {"user", files{
			"passwd": "root:x:0:0::/root:/bin/sh\n\n# note\nnode:x:1000:1000::/home/node:/bin/sh", "group": "root:x:0:\nsudo:x:27:node\nusers:x:1001:",
			"shadow": "root:*:1::::::", "gshadow": "sudo:*::\n", "sudoers": "@includedir /etc/sudoers.d\n", "skel/.profile": "skeleton",
		}, files{
			"passwd": "root:x:0:0::/root:/bin/sh\n\n# note\nnode:x:1000:1000::/home/node:/bin/sh\nuser:x:1001:1002::ROOT/home/user:/bin/bash\n",
			"group":  "root:x:0:\nsudo:x:27:node,user\nusers:x:1001:\nuser:x:1002:\n", "shadow": "root:*:1::::::\nuser:!::0:99999:7:::\n",
			"gshadow": "sudo:*::user\nuser:!::\n", "sudoers": "@includedir /etc/sudoers.d\n", "../home/user/.profile": "skeleton",
		}},
		"the group exists": {"user", files{"group": "root:x:0:\nuser:x:50:\nwheel:x:10:\n", "sudoers": "root ALL=(ALL) ALL"}, files{
			"passwd": "root:*:0:0:root:/root:/bin/bash\nuser:*:1000:50::ROOT/home/user:/bin/bash\n",
			"group":  "root:x:0:\nuser:x:50:\nwheel:x:10:user\n", "sudoers": "root ALL=(ALL) ALL\n" + rule,
		}},
		"the account exists": {"nobody", files{"passwd": "nobody:x:65534:65534::ROOT/nonexistent:/bin/false\n"}, files{
			"passwd": "nobody:x:65534:65534::ROOT/nonexistent:/bin/false\n", "../nonexistent": "absent",
		}},
		"a number": {"4242", nil, files{"passwd": "absent", "sudoers.d/aenv": "#4242 ALL=(ALL:ALL) NOPASSWD: ALL\n"}},
	} {
		t.Run(name, func(t *testing.T) {
			root := t.TempDir()
			etc := root + "/etc"
			for name, text := range c.before {
				require.NoError(t, os.MkdirAll(filepath.Dir(etc+"/"+name), 0o755))
				require.NoError(t, os.WriteFile(etc+"/"+name, []byte(strings.ReplaceAll(text, "ROOT", root)), 0o640))
			}
			for range 2 {
				require.NoError(t, account.Add(etc, c.user, true))
				for name, want := range c.after {
					got, err := os.ReadFile(etc + "/" + name)
					if os.IsNotExist(err) {
						got = []byte("absent")
					}
					require.Equal(t, want, strings.ReplaceAll(string(got), root, "ROOT"), name)
				}
			}
			db, err := account.Load(etc)
			require.NoError(t, err)
			u, err := db.Lookup(c.user)
			require.NoError(t, err)
			require.True(t, account.MaySudo(etc, u))
			require.False(t, account.MaySudo(etc, &account.User{Name: "use", UID: 42}))
			var st syscall.Stat_t
			for name := range c.before {
				require.NoError(t, syscall.Stat(etc+"/"+name, &st))
				require.EqualValues(t, 0o640, st.Mode&0o777, name)
			}
			if c.user == "user" {
				require.NoError(t, syscall.Stat(u.Home, &st))
				require.Equal(t, []uint32{u.UID, u.GID}, []uint32{st.Uid, st.Gid})
			}
		})
	}
}

func TestAddRefusesOddNames(t *testing.T) {
	etc := t.TempDir() + "/etc"
	for _, name := range []string{"", "a\nb", "a b", "../x", "-x", "a,b", strings.Repeat("a", 33)} {
		require.ErrorIs(t, account.Add(etc, name, true), account.ErrName)
	}
	require.NoDirExists(t, etc)
}
