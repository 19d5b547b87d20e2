// Command aenv manages a node's templates and sandboxes, without privileges.
package main

import (
	"os"

	"aenv/cmd/aenv/internal/command"
)

// version may be set by the linker.
var version string

func main() { os.Exit(command.Main(version)) }
