package test

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/server"
)

var (
	codeBlock = regexp.MustCompile("(?ms)^```.*?^```$")
	link      = regexp.MustCompile(`\]\(([^):\s]+)\)`) // without a colon, so relative
	heading   = regexp.MustCompile(`(?m)^#+ (.*)$`)
	notInSlug = regexp.MustCompile(`[^\pL\pN _-]`)
)

// prose returns a Markdown file without its code blocks.
func prose(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join("..", name))
	require.NoError(t, err)
	return codeBlock.ReplaceAllString(string(text), "")
}

// anchors names the headings of a text as GitHub does.
func anchors(text string) (names []string) {
	for _, m := range heading.FindAllStringSubmatch(text, -1) {
		names = append(names, strings.ReplaceAll(notInSlug.ReplaceAllString(strings.ToLower(m[1]), ""), " ", "-"))
	}
	return names
}

func TestLinksResolve(t *testing.T) {
	root, links := os.DirFS(".."), 0
	err := fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && name != "." && (entry.Name()[0] == '.' || entry.Name() == "node_modules"):
			return fs.SkipDir
		case path.Ext(name) != ".md":
			return nil
		}
		for _, m := range link.FindAllStringSubmatch(prose(t, name), -1) {
			links++
			file, anchor, _ := strings.Cut(m[1], "#")
			target := name
			if file != "" {
				target = path.Join(path.Dir(name), file)
			}
			if _, err := fs.Stat(root, target); err != nil {
				t.Errorf("%s links to %s: no such file", name, m[1])
			} else if anchor != "" && !slices.Contains(anchors(prose(t, target)), anchor) {
				t.Errorf("%s links to %s: no such heading", name, m[1])
			}
		}
		return nil
	})
	require.NoError(t, err)
	require.Positive(t, links)
}

// settingsOf lists the TOML keys of a struct, those of a section as SECTION.KEY.
func settingsOf(config reflect.Type, prefix string) (keys []string) {
	for field := range config.Fields() {
		switch key := field.Tag.Get("toml"); {
		case key == "-":
		case field.Type.Kind() == reflect.Struct && field.Type != reflect.TypeFor[server.Duration]():
			keys = append(keys, settingsOf(field.Type, prefix+key+".")...)
		default:
			keys = append(keys, prefix+key)
		}
	}
	return keys
}

func TestEverySettingIsListedWithItsDefault(t *testing.T) {
	sectionOrRow := regexp.MustCompile("(?m)^## `\\[(\\w+)\\]`$|^\\| `(\\w+)` \\| `([^`]+)` \\|")
	var keys, lines []string
	prefix := ""
	for _, m := range sectionOrRow.FindAllStringSubmatch(prose(t, "docs/reference/settings.md"), -1) {
		if m[1] != "" {
			prefix = m[1] + "."
		} else {
			keys, lines = append(keys, prefix+m[2]), append(lines, prefix+m[2]+" = "+m[3])
		}
	}
	require.ElementsMatch(t, settingsOf(reflect.TypeFor[server.Config](), ""), keys)

	file := filepath.Join(t.TempDir(), "config.toml")
	require.NoError(t, os.WriteFile(file, []byte(strings.Join(lines, "\n")), 0o600))
	listed, err := server.LoadConfig(file, func(string) string { return "" })
	require.NoError(t, err)
	// As text, an empty list equals none.
	require.Equal(t, fmt.Sprintf("%+v", server.DefaultConfig()), fmt.Sprintf("%+v", listed))
}
