// Package location opens the repository that a user's string names.
//
// A location is a directory, written as a path or as posix_fs://PATH or
// file://PATH, or a bucket, written as s3://BUCKET/PREFIX?PARAMETERS.
// docs/reference/stores.md describes both.
package location

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"aenv/repo"
	"aenv/repo/store"
	"aenv/repo/store/oss"
	"aenv/repo/store/posixfs"
)

// Open opens the repository at location.
func Open(ctx context.Context, location string) (*repo.Repo, error) {
	s, err := openStore(ctx, location)
	if err != nil {
		return nil, err
	}
	return repo.Open(ctx, s)
}

// Init makes a repository at location, which must be empty.
func Init(ctx context.Context, location string) (*repo.Repo, error) {
	s, err := openStore(ctx, location)
	if err != nil {
		return nil, err
	}
	return repo.Init(ctx, s)
}

func openStore(ctx context.Context, location string) (store.Store, error) {
	path := location
	if scheme, rest, ok := strings.Cut(location, "://"); ok {
		if scheme == "s3" {
			return oss.Open(ctx, location)
		}
		if scheme != "posix_fs" && scheme != "file" {
			return nil, fmt.Errorf("unknown kind of repository %q: give a directory or s3://BUCKET/PREFIX", scheme+"://")
		}
		path = rest
	}
	if path == "" {
		return nil, errors.New("the repository's location is empty")
	}
	return posixfs.Open(path)
}
