package oss

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	defaultAttempts = 10
	maxAttempts     = 1000
	defaultTimeout  = 30 * time.Second
	maxPrefix       = 256 // bytes; the rest of maxKey is the repository's

	parameters = "region, endpoint, addressing, profile, anonymous, single_writer, timeout and attempts"
)

var (
	bucketPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,254}$`)
	regionPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9-]{0,62}$`)

	errInlineCredentials = errors.New("it must not hold credentials: " + credentialSources)
)

// settings is a parsed location. docs/reference/stores.md explains each parameter.
type settings struct {
	bucket string
	prefix string // empty, or ends in a slash

	region, endpoint, addressing, profile string
	anonymous, singleWriter               bool
	timeout                               time.Duration
	attempts                              int
}

// parse quotes no part of location that could be a misplaced secret.
func parse(location string) (settings, error) {
	c := settings{timeout: defaultTimeout, attempts: defaultAttempts}
	rest, ok := strings.CutPrefix(location, "s3://")
	if !ok {
		return c, errors.New("it must start with s3://")
	}
	path, rawQuery, _ := strings.Cut(rest, "?")
	if err := c.setPath(path); err != nil {
		return c, err
	}
	query, err := url.ParseQuery(rawQuery)
	if err != nil {
		return c, errors.New("its parameters must be NAME=VALUE, joined by &, with % and ; written as %25 and %3B")
	}
	for _, name := range slices.Sorted(maps.Keys(query)) {
		if err := c.set(name, query.Get(name)); err != nil {
			return c, err
		}
		if len(query[name]) > 1 || query.Get(name) == "" {
			return c, fmt.Errorf("%s must have exactly one value", name)
		}
	}
	return c, nil
}

func (c *settings) setPath(path string) error {
	bucket, prefix, _ := strings.Cut(path, "/")
	c.bucket = bucket
	prefix, err := url.PathUnescape(strings.TrimSuffix(prefix, "/"))
	switch {
	case strings.Contains(path, "@"):
		return errInlineCredentials
	case strings.Contains(path, "&"):
		return errors.New("its parameters must start with a ?")
	case bucket == "":
		return errors.New("it names no bucket: write s3://BUCKET/PREFIX")
	case !bucketPattern.MatchString(bucket):
		return errors.New("a bucket's name holds only letters, digits, dots, dashes and underscores; a server's address goes in endpoint=")
	case strings.HasSuffix(bucket, "--x-s3"):
		return fmt.Errorf("%s is a directory bucket, and those do not list keys in order", bucket)
	case err != nil || prefix != "" && !validKey(prefix) || len(prefix) > maxPrefix:
		return fmt.Errorf("its prefix must be UTF-8 of at most %d bytes, with %% written as %%25, and %s", maxPrefix, keyRule)
	case prefix != "":
		c.prefix = prefix + "/"
	}
	return nil
}

func (c *settings) set(name, value string) (err error) {
	var want string
	valid := true
	switch name {
	case "region":
		c.region, valid, want = value, regionPattern.MatchString(value), "a name such as us-east-1"
	case "endpoint":
		c.endpoint = value
		_, err = endpointHost(value)
		return err
	case "addressing":
		c.addressing, valid, want = value, value == "path" || value == "virtual", "path or virtual"
	case "profile":
		c.profile = value
	case "anonymous":
		c.anonymous, err = strconv.ParseBool(value)
		want = "true or false"
	case "single_writer":
		c.singleWriter, err = strconv.ParseBool(value)
		want = "true or false"
	case "timeout":
		c.timeout, err = time.ParseDuration(value)
		valid, want = c.timeout > 0, "a duration such as 30s"
	case "attempts":
		c.attempts, err = strconv.Atoi(value)
		valid, want = c.attempts >= 1 && c.attempts <= maxAttempts, fmt.Sprintf("between 1 and %d", maxAttempts)
	default:
		return fmt.Errorf("unknown parameter %q: there are %s", name, parameters)
	}
	if err != nil || !valid {
		return fmt.Errorf("%s must be %s", name, want)
	}
	return nil
}

func endpointHost(endpoint string) (string, error) {
	if strings.Contains(endpoint, "@") {
		return "", errInlineCredentials
	}
	u, err := url.Parse(endpoint)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" || strings.ContainsAny(endpoint, "?#") {
		return "", errors.New("endpoint must be https://HOST[:PORT] or http://HOST[:PORT]")
	}
	return strings.ToLower(u.Hostname()), nil
}

// pathStyle decides whether the bucket goes in the path or in the host name. An
// empty endpoint is Amazon's. Few servers of one's own have wildcard DNS.
func pathStyle(addressing, endpoint string) (bool, error) {
	if endpoint == "" {
		return addressing == "path", nil
	}
	host, err := endpointHost(endpoint)
	switch {
	case err != nil:
		return false, err
	case addressing == "virtual" && net.ParseIP(host) != nil:
		return false, errors.New("addressing=virtual needs an endpoint with a host name, not an IP address")
	case addressing != "":
		return addressing == "path", nil
	}
	return !slices.ContainsFunc([]string{".amazonaws.com", ".amazonaws.com.cn", ".aliyuncs.com"},
		func(domain string) bool { return strings.HasSuffix(host, domain) }), nil
}
