// Package api holds the daemon's RPC definitions. Their names and numbers are
// those that the E2B SDKs put on the wire.
package api

//go:generate go run ./gen processpb/process.proto filesystempb/filesystem.proto
