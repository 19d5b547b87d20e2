//go:build !chaos

// Package crash names the steps at which the fault suite, test/chaos, kills a
// process. Without the build tag "chaos" it compiles to nothing.
package crash

// At marks a step. Its name must be a literal, which the suite finds in the source.
func At(string) {}
