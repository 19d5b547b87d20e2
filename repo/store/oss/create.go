package oss

import (
	"context"
	"crypto/rand"
	"errors"
	"net/http"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"aenv/repo/store"
)

// tokenField is the metadata by which a Create knows its own write.
const tokenField = "aenv-token"

// method is a way to create an object only if it is absent.
type method struct{ header, value string }

var (
	// Amazon's and Alibaba's, in the order in which they are tried.
	methods = []*method{{"If-None-Match", "*"}, {"x-oss-forbid-overwrite", "true"}}
	// checkThenPut stands in where the operator promises a single writer.
	checkThenPut = &method{}
	// soleWriter orders checkThenPut across all stores of the process.
	soleWriter = make(turn, 1)
)

// turn is a mutex that a caller can stop waiting for.
type turn chan struct{}

func (t turn) take(ctx context.Context) error {
	select {
	case t <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (t turn) release() { <-t }

// Create implements store.Store. The first call runs Probe. A write whose reply
// is lost still counts as won.
func (s *Store) Create(ctx context.Context, key string, data []byte) error {
	if err := s.check(key, data); err != nil {
		return err
	}
	m, err := s.probed(ctx)
	if err != nil {
		return err
	}
	if m == checkThenPut {
		return s.createAlone(ctx, key, data)
	}
	return s.createWith(ctx, m, key, data)
}

func (s *Store) createWith(ctx context.Context, m *method, key string, data []byte) error {
	token, attempts := rand.Text(), 0
	return s.do(ctx, "create", key, func() error {
		attempts++
		in := s.putInput(key, data)
		in.Metadata = map[string]string{tokenField: token}
		_, err := s.client.PutObject(ctx, in, s3.WithAPIOptions(smithyhttp.SetHeaderValue(m.header, m.value)))
		if r := replyOf(err); r.status != http.StatusPreconditionFailed && r.code != "FileAlreadyExists" {
			return err
		}
		if attempts == 1 {
			return store.ErrExists
		}
		return s.checkOwn(ctx, key, token)
	})
}

// checkOwn returns ErrExists unless the object was written with token.
func (s *Store) checkOwn(ctx context.Context, key, token string) error {
	out, err := s.client.HeadObject(ctx, &s3.HeadObjectInput{Bucket: &s.bucket, Key: new(s.prefix + key)})
	if replyOf(err).status == http.StatusNotFound || err == nil && out.Metadata[tokenField] != token {
		return store.ErrExists
	}
	return err
}

func (s *Store) createAlone(ctx context.Context, key string, data []byte) error {
	if err := soleWriter.take(ctx); err != nil {
		return err
	}
	defer soleWriter.release()
	switch _, err := s.Get(ctx, key, 0, 0); {
	case err == nil:
		return s.failed("create", key, store.ErrExists)
	case !errors.Is(err, store.ErrNotFound):
		return err
	}
	return s.Put(ctx, key, data)
}
