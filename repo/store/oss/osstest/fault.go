package osstest

import (
	"math/rand/v2"
	"net/http"
	"strings"
)

// Kind is what a request does.
type Kind string

// The kinds of request.
const (
	Get    Kind = "get"
	Head   Kind = "head"
	List   Kind = "list"
	Put    Kind = "put"
	Create Kind = "create" // a conditional put
	Delete Kind = "delete"
)

// Request describes a request to a Plan.
type Request struct {
	Kind Kind
	// Key is the object's key in the bucket, or a listing's prefix.
	Key    string
	Header http.Header
}

func describe(r *http.Request) Request {
	d := Request{Kind: Kind(strings.ToLower(r.Method)), Key: strings.TrimPrefix(r.URL.Path, "/"), Header: r.Header}
	if !strings.Contains(r.Host, "."+Domain) {
		_, d.Key, _ = strings.Cut(d.Key, "/")
	}
	switch {
	case d.Kind == Get && d.Key == "":
		d.Kind, d.Key = List, r.URL.Query().Get("prefix")
	case d.Kind == Put && r.Header.Get(ifNoneMatch)+r.Header.Get(forbidOverwrite) != "":
		d.Kind = Create
	}
	return d
}

// Fault is what happens to one request. One that does not fit its kind is None.
type Fault int

// The faults.
const (
	None         Fault = iota
	SlowDown           // 503
	Conflict           // 409 for a Create, as when another write is under way
	Denied             // 403
	BareNotFound       // 404 without an S3 error, as from a gateway
	Reset              // the connection breaks before the server sees the request
	LostReply          // the connection breaks after the request has taken effect
	WholeObject        // 200 and the whole object for a range
	WrongRange         // 206 and another range
	CutBody            // the connection breaks halfway through the reply
	StalledBody        // the reply stops halfway, and the connection stays
	ShortPage          // a listing of two keys, truncated if there are more
)

func (f Fault) fits(k Kind) bool {
	switch f {
	case Conflict:
		return k == Create
	case WholeObject, WrongRange:
		return k == Get
	case CutBody, StalledBody:
		return k == Get || k == List
	case ShortPage:
		return k == List
	}
	return f != None
}

// Plan chooses the fault of each request. A Proxy calls it for one at a time.
type Plan func(Request) Fault

// First gives a fault to the first n requests of a kind.
func First(n int, kind Kind, f Fault) Plan {
	return func(r Request) Fault {
		if r.Kind != kind || n == 0 {
			return None
		}
		n--
		return f
	}
}

// Random gives that share of all requests a fault which a client should outlast
// without waiting for a time-out.
func Random(seed uint64, share float64) Plan {
	random := rand.New(rand.NewPCG(seed, 0))
	faults := []Fault{SlowDown, Conflict, Reset, LostReply, WholeObject, WrongRange, CutBody, ShortPage}
	return func(r Request) (f Fault) {
		if random.Float64() < share {
			for !f.fits(r.Kind) {
				f = faults[random.IntN(len(faults))]
			}
		}
		return f
	}
}

// Outage is how the whole service fails.
type Outage int

// The outages.
const (
	Up     Outage = iota
	Refuse        // every request has its connection reset
	Hang          // no request is answered; those that wait are reset when it ends
)

// Conditions is how the service treats conditional writes.
type Conditions int

// The treatments.
const (
	Honoured Conditions = iota
	Ignored             // If-None-Match is accepted, and overwrites
	Refused             // If-None-Match gets 501
	Alibaba             // as Refused, and x-oss-forbid-overwrite works instead
)
