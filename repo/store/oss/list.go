package oss

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"

	"aenv/repo/store"
)

// Pages grow, since most callers want only the first few keys.
const (
	firstPage  = 16 // not 1, for which MinIO lists only a key that equals the prefix
	pageGrowth = 16
	maxPage    = 1000
)

// List implements store.Store. It passes over keys that the store could not
// have written, such as the folders that consoles make.
func (s *Store) List(ctx context.Context, prefix, after string) iter.Seq2[store.Object, error] {
	return func(yield func(store.Object, error) bool) {
		// Some services refuse bounds such as "../", or a start outside the prefix.
		if keyStart(prefix) != prefix || after > prefix && !strings.HasPrefix(after, prefix) {
			return
		}
		in := &s3.ListObjectsV2Input{Bucket: &s.bucket, Prefix: new(s.prefix + prefix), MaxKeys: new(int32(firstPage))}
		if start := keyStart(after); start != "" && start >= prefix {
			in.StartAfter = new(s.prefix + start)
		}
		for last := ""; ; {
			page, err := s.page(ctx, in, last)
			if err != nil {
				yield(store.Object{}, err)
				return
			}
			for _, o := range page.Contents {
				last = *o.Key
				key := last[len(s.prefix):]
				if key > after && validKey(key) && !yield(store.Object{Key: key, Size: *o.Size, Modified: *o.LastModified}, nil) {
					return
				}
			}
			if !advance(in, page) {
				return
			}
		}
	}
}

// advance turns in into the request for the next page, if there may be one.
func advance(in *s3.ListObjectsV2Input, page *s3.ListObjectsV2Output) bool {
	if *page.IsTruncated {
		in.StartAfter, in.ContinuationToken = nil, page.NextContinuationToken
		in.MaxKeys = new(min(*in.MaxKeys*pageGrowth, maxPage))
		return true
	}
	// MinIO can end a listing early when it has skipped keys to reach the start.
	// Such an end counts only once a page of the largest size is empty.
	n := len(page.Contents)
	if in.StartAfter == nil || n == 0 && *in.MaxKeys == maxPage {
		return false
	}
	if n > 0 {
		in.StartAfter = page.Contents[n-1].Key
	}
	in.MaxKeys = new(int32(maxPage))
	return true
}

// keyStart returns the longest start of bound with which a key can start too.
func keyStart(bound string) string {
	for !validKey(bound + "a") {
		bound = bound[:len(bound)-1]
	}
	return bound
}

// page returns a checked page, whose keys all come after last.
func (s *Store) page(ctx context.Context, in *s3.ListObjectsV2Input, last string) (page *s3.ListObjectsV2Output, err error) {
	err = s.do(ctx, "list", strings.TrimPrefix(*in.Prefix, s.prefix), func() (err error) {
		if page, err = s.client.ListObjectsV2(ctx, in); err != nil {
			return err
		}
		return checkPage(in, page, last)
	})
	return page, err
}

// checkPage keeps a listing from being silently incomplete: the newest
// generation of a name is the first key, and what no listing shows is garbage.
func checkPage(in *s3.ListObjectsV2Input, page *s3.ListObjectsV2Output, last string) error {
	if page.IsTruncated == nil {
		return errors.New("the reply is not an S3 listing")
	}
	if next := aws.ToString(page.NextContinuationToken); *page.IsTruncated && (next == "" || next == aws.ToString(in.ContinuationToken)) {
		return final{errors.New("the service cut a listing short, and gave no token to go on from")}
	}
	for _, o := range page.Contents {
		key := aws.ToString(o.Key)
		switch {
		case key == "" || o.Size == nil || o.LastModified == nil || !strings.HasPrefix(key, *in.Prefix):
			return final{fmt.Errorf("the service listed %q without its size or time, or outside the prefix", key)}
		case key <= last:
			return final{fmt.Errorf("the service does not list keys in byte order: %q came after %q", key, last)}
		}
		last = key
	}
	return nil
}
