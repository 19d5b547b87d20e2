package command

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"os"
	"slices"

	"aenv/cmd/aenv/internal/ui"
)

// format is the value of --output.
type format string

const (
	asTable format = "table"
	asJSON  format = "json"
	asID    format = "id"
)

var formats = []string{string(asTable), string(asJSON), string(asID)}

func (f *format) String() string { return string(*f) }
func (f *format) Type() string   { return "format" }

func (f *format) Set(text string) error {
	if !slices.Contains(formats, text) {
		return errors.New("it must be table, json or id")
	}
	*f = format(text)
	return nil
}

// or fills in the default: a table on a terminal, and otherwise piped.
func (f format) or(piped format) format {
	switch {
	case f != "":
		return f
	case ui.IsTerminal(os.Stdout):
		return asTable
	}
	return piped
}

// outcome is what a command did to one thing.
type outcome struct {
	id, text string
	value    any
}

// print writes a sentence on a terminal, and in a pipe the ID, so that $(...) catches it.
func (a *app) print(o outcome) error {
	line := o.id
	switch a.format.or(asID) {
	case asJSON:
		return ui.JSON(os.Stdout, o.value)
	case asTable:
		line = o.text
	}
	_, err := fmt.Println(ui.Printable(line))
	return err
}

// each does something to every item, past those that fail. Its JSON is an array.
func each[T any](a *app, items []T, do func(T) (outcome, error)) (failed error) {
	values := []any{}
	for _, item := range items {
		o, err := do(item)
		if err != nil {
			if errors.Is(err, context.Canceled) {
				return err
			}
			a.complain(err)
			failed = failure{code: exitFailure}
		} else if values = append(values, o.value); a.format != asJSON {
			if err := a.print(o); err != nil {
				return err
			}
		}
	}
	if a.format == asJSON {
		if err := ui.JSON(os.Stdout, values); err != nil {
			return err
		}
	}
	return failed
}

// list writes a table on a terminal, and JSON in a pipe. A row begins with its item's ID.
func list[T any](a *app, items []T, header []string, row func(T) []string) error {
	var rows [][]string
	switch a.format.or(asJSON) {
	case asJSON:
		return ui.JSON(os.Stdout, append([]T{}, items...))
	case asTable:
		rows = append(rows, header)
	}
	for _, item := range items {
		cells := row(item)
		if a.format == asID {
			cells = cells[:1]
		}
		rows = append(rows, cells)
	}
	return ui.Table(os.Stdout, rows)
}

// collect gathers up to limit items, where 0 is all.
func collect[T any](items iter.Seq2[T, error], limit uint) (all []T, err error) {
	for item, err := range items {
		if err != nil {
			return nil, err
		}
		if all = append(all, item); uint(len(all)) == limit {
			break
		}
	}
	return all, nil
}
