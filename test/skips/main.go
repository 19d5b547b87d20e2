// Skips copies the output of `go test -json`, but reports a test as skipped if all of its cases were.
package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"log"
	"os"
	"path"
)

func main() {
	if err := relabel(os.Stdout, os.Stdin); err != nil {
		log.Fatal(err)
	}
}

func relabel(out io.Writer, in io.Reader) error {
	type test struct{ pkg, name string }
	skipped, ran := map[test]bool{}, map[test]bool{} // any of its cases
	lines := bufio.NewScanner(in)
	lines.Buffer(nil, 64<<20)
	for lines.Scan() {
		var event struct{ Action, Package, Test string }
		line := lines.Bytes()
		_ = json.Unmarshal(line, &event) // other lines pass as they are
		if t := (test{event.Package, event.Test}); event.Action == "pass" && skipped[t] && !ran[t] {
			event.Action, line = "skip", bytes.Replace(line, []byte(`"Action":"pass"`), []byte(`"Action":"skip"`), 1)
		}
		for name := path.Dir(event.Test); name != "." && name != "/"; name = path.Dir(name) {
			parent := test{event.Package, name}
			skipped[parent], ran[parent] = skipped[parent] || event.Action == "skip", ran[parent] || event.Action == "pass" || event.Action == "fail"
		}
		if _, err := io.WriteString(out, string(line)+"\n"); err != nil {
			return err
		}
	}
	return lines.Err()
}
