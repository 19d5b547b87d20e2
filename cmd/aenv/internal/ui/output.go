// Package ui writes for people: tables, progress, and text that cannot drive a terminal.
package ui

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/dustin/go-humanize"
	"golang.org/x/term"
)

// IsTerminal reports whether f is a terminal.
func IsTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

// Printable spells out the characters that a terminal would not simply show.
func Printable(s string) string {
	var b strings.Builder
	for _, r := range s {
		if unicode.IsPrint(r) {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteRune(r), "'"))
		}
	}
	return b.String()
}

var styling = regexp.MustCompile(`\x1b\[[0-9;?]*[A-Za-z]`)

// LogLine is a line of a program's output as it would end up on a screen,
// without its colours, and printable.
func LogLine(s string) string {
	s = strings.TrimRight(styling.ReplaceAllString(s, ""), "\r")
	s = s[strings.LastIndexByte(s, '\r')+1:]
	return Printable(strings.ReplaceAll(s, "\t", "    "))
}

// JSON writes value, indented.
func JSON(w io.Writer, value any) error {
	text, err := marshal(value)
	if err != nil {
		return err
	}
	_, err = io.WriteString(w, text)
	return err
}

// marshal also escapes DEL and the C1 controls, which JSON allows and terminals obey.
func marshal(value any) (string, error) {
	var plain, escaped strings.Builder
	e := json.NewEncoder(&plain)
	e.SetIndent("", "  ")
	e.SetEscapeHTML(false)
	err := e.Encode(value)
	for _, r := range plain.String() {
		if r != '\n' && unicode.IsControl(r) {
			fmt.Fprintf(&escaped, `\u%04x`, r)
		} else {
			escaped.WriteRune(r)
		}
	}
	return escaped.String(), err
}

// Table writes rows in columns. An empty cell shows as a dash.
func Table(w io.Writer, rows [][]string) error {
	t := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = cmp.Or(Printable(cell), "-")
		}
		fmt.Fprintln(t, strings.Join(cells, "\t"))
	}
	return t.Flush()
}

// Size is a number of bytes in binary units.
func Size(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }

// Count is a number with its noun.
func Count(n int, noun string) string {
	if n != 1 && strings.HasSuffix(noun, "x") {
		noun += "es"
	} else if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// Span is a duration in its one fitting unit.
func Span(d time.Duration) string {
	const day = 24 * time.Hour
	switch d = d.Abs().Round(time.Second); {
	case d < 2*time.Minute:
		return fmt.Sprintf("%ds", d/time.Second)
	case d < 2*time.Hour:
		return fmt.Sprintf("%dm", d.Round(time.Minute)/time.Minute)
	case d < 2*day:
		return fmt.Sprintf("%dh", d.Round(time.Hour)/time.Hour)
	}
	return fmt.Sprintf("%dd", d.Round(day)/day)
}

// When is a time as seen from now, or nothing for the zero time.
func When(t time.Time) string {
	switch d := time.Until(t); {
	case t.IsZero():
		return ""
	case d > 0:
		return "in " + Span(d)
	default:
		return Span(d) + " ago"
	}
}
