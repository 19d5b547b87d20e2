package osstest

import (
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
)

const (
	ifNoneMatch     = "If-None-Match"
	forbidOverwrite = "X-Oss-Forbid-Overwrite"
)

// exchange is one request on its way through the proxy.
type exchange struct {
	behaviour
	proxy *Proxy
	w     http.ResponseWriter
	r     *http.Request
	kind  Kind
	fault Fault
}

func (x *exchange) run() {
	time.Sleep(x.latency)
	switch {
	case x.outage == Hang:
		select {
		case <-x.outageEnd:
		case <-x.r.Context().Done():
		}
		x.reset()
	case x.outage == Refuse || x.fault == Reset:
		x.reset()
	case x.fault == SlowDown:
		x.refuse(http.StatusServiceUnavailable, "SlowDown")
	case x.fault == Conflict:
		x.refuse(http.StatusConflict, "ConditionalRequestConflict")
	case x.fault == Denied:
		x.refuse(http.StatusForbidden, "AccessDenied")
	case x.fault == BareNotFound:
		x.w.WriteHeader(http.StatusNotFound)
	case (x.conditions == Refused || x.conditions == Alibaba) && x.kind == Create && x.r.Header.Get(ifNoneMatch) != "":
		x.refuse(http.StatusNotImplemented, "NotImplemented")
	default:
		x.forward()
	}
}

// reset breaks the client's connection, and does not return.
func (x *exchange) reset() {
	conn := x.r.Context().Value(connKey{}).(*net.TCPConn)
	_ = conn.SetLinger(0) // without it the connection just closes
	conn.Close()
	panic(http.ErrAbortHandler)
}

func (x *exchange) refuse(status int, code string) {
	if x.kind == Put || x.kind == Create {
		_, _ = io.Copy(io.Discard, x.r.Body) // the client may be gone
	}
	x.w.Header().Set("Content-Type", "application/xml")
	x.w.WriteHeader(status)
	fmt.Fprintf(x.w, "<Error><Code>%s</Code><Message>injected fault</Message></Error>", code)
}

func (x *exchange) forward() {
	// The Host header stays, since the signature covers it.
	out := x.r.Clone(x.r.Context())
	out.RequestURI, out.URL.Scheme, out.URL.Host = "", "http", x.proxy.upstream
	out.Header.Del("Expect")
	if out.ContentLength == 0 {
		out.Body = http.NoBody
	}
	if x.alter(out) && sign(out) != nil {
		x.reset()
	}
	resp, err := x.proxy.transport.RoundTrip(out)
	if err != nil {
		x.reset()
	}
	defer resp.Body.Close()
	switch {
	case x.fault == LostReply:
		x.reset()
	case x.conditions == Alibaba && resp.StatusCode == http.StatusPreconditionFailed:
		x.refuse(http.StatusConflict, "FileAlreadyExists")
	default:
		x.reply(resp)
	}
}

// alter changes the request so that the real server gives the faulty answer.
func (x *exchange) alter(out *http.Request) bool {
	switch {
	case x.fault == WholeObject:
		out.Header.Del("Range")
	case x.fault == WrongRange && strings.HasPrefix(out.Header.Get("Range"), "bytes=0-"):
		out.Header.Set("Range", "bytes=-1")
	case x.fault == WrongRange:
		var first, last int64
		_, _ = fmt.Sscanf(out.Header.Get("Range"), "bytes=%d-%d", &first, &last) // an open range becomes one byte
		out.Header.Set("Range", fmt.Sprintf("bytes=%d-%d", max(first-1, 0), max(last-1, first-1, 0)))
	case x.fault == ShortPage:
		query := out.URL.Query()
		query.Set("max-keys", "2")
		out.URL.RawQuery = query.Encode()
	case x.kind == Create && x.conditions == Ignored:
		out.Header.Del(ifNoneMatch)
	case x.kind == Create && x.conditions == Alibaba:
		out.Header.Set(ifNoneMatch, "*")
	default:
		return false
	}
	return true
}

func sign(r *http.Request) error {
	signer := v4.NewSigner(func(o *v4.SignerOptions) { o.DisableURIPathEscaping = true })
	return signer.SignHTTP(r.Context(), aws.Credentials{AccessKeyID: accessKey, SecretAccessKey: secretKey},
		r, r.Header.Get("X-Amz-Content-Sha256"), "s3", Region, time.Now())
}

func (x *exchange) reply(resp *http.Response) {
	maps.Copy(x.w.Header(), resp.Header)
	x.w.WriteHeader(resp.StatusCode)
	var body io.Reader = counted{resp.Body, func(n int64) { x.proxy.count(x.kind, Count{BytesOut: n}) }}
	partial := x.fault == CutBody || x.fault == StalledBody
	if partial {
		body = io.LimitReader(body, resp.ContentLength/2)
	}
	if _, err := io.Copy(x.w, body); err == nil && !partial {
		return
	}
	_ = http.NewResponseController(x.w).Flush() // the client may be gone
	if x.fault == StalledBody {
		<-x.r.Context().Done()
	}
	panic(http.ErrAbortHandler)
}
