package oss

import (
	"context"
	"fmt"
	"io"
	"math"
	"net/http"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	awsmiddleware "github.com/aws/aws-sdk-go-v2/aws/middleware"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	smithyhttp "github.com/aws/smithy-go/transport/http"

	"aenv/repo/store"
)

// Without this, Alibaba OSS answers a range that passes the end with the whole object.
var standardRanges = s3.WithAPIOptions(smithyhttp.SetHeaderValue("X-Oss-Range-Behavior", "standard"))

// Get implements store.Store, with one request.
func (s *Store) Get(ctx context.Context, key string, offset, length int64) (data []byte, err error) {
	if err := s.check(key, nil); err != nil {
		return nil, err
	}
	if length < 0 {
		return nil, s.failed("read", key, fmt.Errorf("negative length %d", length))
	}
	// HTTP has no empty range, and a HEAD cannot tell an absent key from an absent bucket.
	want := span{max(offset, -math.MaxInt64), max(length, 1)}
	err = s.do(ctx, "read", key, func() (err error) {
		data, err = s.getOnce(ctx, key, want)
		return err
	})
	return data[:min(length, int64(len(data)))], err
}

func (s *Store) getOnce(ctx context.Context, key string, want span) ([]byte, error) {
	out, err := s.client.GetObject(ctx, &s3.GetObjectInput{Bucket: &s.bucket, Key: new(s.prefix + key), Range: new(want.String())}, standardRanges)
	switch r := replyOf(err); {
	case r.noSuchKey():
		return nil, store.ErrNotFound
	case r.status == http.StatusRequestedRangeNotSatisfiable:
		return nil, want.checkEmpty(r.header.Get("Content-Range"))
	case err != nil:
		return nil, err
	}
	defer out.Body.Close()
	resp := awsmiddleware.GetRawResponse(out.ResultMetadata).(*smithyhttp.Response)
	n, err := want.checkReply(resp.StatusCode, aws.ToString(out.ContentRange), resp.ContentLength)
	if err != nil {
		return nil, err
	}
	if n > maxObject {
		return nil, final{fmt.Errorf("it is larger than the limit of %d MiB", maxObject>>20)}
	}
	data := make([]byte, n)
	if got, err := io.ReadFull(out.Body, data); err != nil {
		return nil, fmt.Errorf("the reply ended after %d of %d bytes: %w", got, n, err)
	}
	return data, nil
}

// span is a range as Get takes it, of at least one byte.
type span struct{ offset, length int64 }

// String returns the Range header.
func (s span) String() string {
	switch {
	case s.offset < 0:
		return fmt.Sprintf("bytes=%d", s.offset)
	case s.length >= math.MaxInt64-s.offset:
		return fmt.Sprintf("bytes=%d-", s.offset)
	}
	return fmt.Sprintf("bytes=%d-%d", s.offset, s.offset+s.length-1)
}

// within returns where the span lies in an object of that size.
func (s span) within(size int64) (start, n int64) {
	if start = s.offset; start < 0 {
		start = max(0, size+start)
	}
	return start, max(0, min(s.length, size-start))
}

// checkReply returns how many bytes at the start of a reply's body are the span.
// A reply without a range is the whole object, which serves if it starts there too.
func (s span) checkReply(status int, contentRange string, bodyLength int64) (int64, error) {
	first, last, size := int64(0), bodyLength-1, bodyLength
	valid := status == http.StatusOK && size >= 0
	// Some services give an empty object a range that ends before it starts.
	if strings.HasSuffix(contentRange, "/0") {
		valid = bodyLength == 0
	} else if contentRange != "" {
		_, err := fmt.Sscanf(contentRange, "bytes %d-%d/%d", &first, &last, &size)
		valid = err == nil && (status == http.StatusOK || status == http.StatusPartialContent) && first <= last && last < size
	}
	start, n := s.within(size)
	if size == 0 {
		start = 0
	}
	if sent := last - first + 1; !valid || first != start || sent < n || bodyLength >= 0 && bodyLength != sent {
		return 0, fmt.Errorf("asked for %s, and got status %d with Content-Range %q and %d bytes", s, status, contentRange, bodyLength)
	}
	return n, nil
}

// checkEmpty checks a claim that the span lies past the end, where the reply
// gives the object's size.
func (s span) checkEmpty(contentRange string) error {
	var size int64
	if fields, _ := fmt.Sscanf(contentRange, "bytes */%d", &size); fields == 1 {
		if _, n := s.within(size); n > 0 {
			return fmt.Errorf("asked for %s of %d bytes, and got status 416", s, size)
		}
	}
	return nil
}
