package dockerfile

import (
	"fmt"
	"regexp"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/parser"
)

// Bounds of what variables may expand to. BuildKit has none, and a few lines can double a value until the node's memory is gone.
const (
	maxValue = 1 << 20
	maxTotal = 256 << 20
	// baseValue is what a variable of the base's counts as.
	baseValue = 32
)

var use = regexp.MustCompile(`\$\{?(\w+)(//)?`)

// checkExpansion goes by the most that each word could come to.
func checkExpansion(file *parser.Node, args map[string]string) error {
	longest, total := map[string]int{}, 0
	for name, value := range args {
		longest[name] = len(value)
	}
	size := func(text string) int {
		sum, factor := len(text), 1
		for _, match := range use.FindAllStringSubmatch(text, -1) {
			length := max(longest[match[1]], baseValue)
			if sum += length; match[2] != "" { // each of its characters may be replaced by the rest
				factor = max(factor, length)
			}
		}
		return sum * factor
	}
	for _, node := range file.Children {
		keyword := strings.ToUpper(node.Value)
		for word := node.Next; word != nil && (keyword == "ARG" || keyword == "ENV"); word = word.Next {
			name, value, _ := strings.Cut(word.Value, "=")
			if keyword == "ENV" && word.Next != nil && word.Next.Next != nil { // a name, a value and the sign between them
				name, value, word = word.Value, word.Next.Value, word.Next.Next
			}
			if longest[name] = max(longest[name], size(value)); longest[name] > maxValue {
				return &Error{node.StartLine, fmt.Errorf("%.100s may expand to more than %d MiB", name, maxValue>>20)}
			}
			total += longest[name]
		}
		total += size(node.Original)
		for _, document := range node.Heredocs {
			if keyword != "RUN" && document.Expand {
				total += size(document.Content)
			}
		}
		if total > maxTotal {
			return &Error{node.StartLine, fmt.Errorf("the file may expand to more than %d MiB", maxTotal>>20)}
		}
	}
	return nil
}
