package server

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/pelletier/go-toml/v2"

	"aenv/internal/textfile"
)

func (c *Config) readFile(path string) error {
	text, err := textfile.Read(path)
	if err != nil {
		return err
	}
	err = toml.NewDecoder(strings.NewReader(text)).DisallowUnknownFields().Decode(c)
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ := unknown.Errors[0].Position()
		return fmt.Errorf("%s:%d: unknown key %s", path, line, strings.Join(unknown.Errors[0].Key(), "."))
	}
	if bad, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := bad.Position()
		return fmt.Errorf("%s:%d: %s", path, line, explainTOML(bad, text))
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

var (
	wrongType = regexp.MustCompile(`^cannot decode TOML .* of type (\S+)$`)
	typeNames = map[string]string{
		"int": "a whole number, without quotes", "bool": "true or false, without quotes",
		"string": "text in quotes", "[]string": `a list, such as ["a", "b"]`,
	}
)

// explainTOML words an error in the file's terms. It never quotes the line, which may hold the API key.
func explainTOML(bad *toml.DecodeError, text string) string {
	message := strings.TrimPrefix(bad.Error(), "toml: ")
	if m := wrongType.FindStringSubmatch(message); m != nil && len(bad.Key()) > 0 {
		return strings.Join(bad.Key(), ".") + " must be " + cmp.Or(typeNames[m[1]], "of another type")
	}
	// The parser names a character's first byte, which nobody typed.
	line, column := bad.Position()
	if lines := strings.Split(text, "\n"); line <= len(lines) && column <= len(lines[line-1]) {
		if r, size := utf8.DecodeRuneInString(lines[line-1][column-1:]); size > 1 {
			return fmt.Sprintf("unexpected character %#U; retype it, with plain spaces and quotes", r)
		}
	}
	if strings.HasSuffix(message, "at start of value") {
		message += "; text needs quotes"
	}
	return message
}
