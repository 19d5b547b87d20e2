package oss

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"aenv/repo/store"
	"aenv/repo/store/oss/osstest"
)

func TestBadLocations(t *testing.T) {
	require.NoError(t, osstest.Setenv())
	for rest, want := range map[string]string{
		"":                                 "names no bucket",
		"/prefix?region=r":                 "names no bucket",
		"b/p":                              "no region is set",
		"host:9000/b":                      "goes in endpoint=",
		"b/p&region=r":                     "must start with a ?",
		"b--use1-az4--x-s3":                "directory bucket",
		"b/a//c":                           "prefix must",
		"b/../c":                           "prefix must",
		"b/100%":                           "prefix must",
		"b/" + strings.Repeat("p", 257):    "at most 256 bytes",
		"b?regoin=r":                       `unknown parameter "regoin"`,
		"b?region=":                        "region must",
		"b?region=a&region=b":              "region must have exactly one value",
		"b?region=r;profile=p":             "NAME=VALUE",
		"b?endpoint=127.0.0.1:9000":        "endpoint must",
		"b?addressing=dns":                 "path or virtual",
		"b?single_writer":                  "true or false",
		"b?anonymous=maybe":                "true or false",
		"b?timeout=30":                     "timeout must",
		"b?attempts=0":                     "attempts must",
		"b?region=r&profile=nobody":        "nobody",
		"id:hunter2@b":                     "must not hold credentials",
		"id:hunter2/x@b/p":                 "must not hold credentials",
		"id:hunter2?x@b/p":                 "a bucket's name",
		"b?endpoint=http://id:hunter2@h":   "must not hold credentials",
		"b?endpoint=http://h?key=hunter2":  "endpoint must",
		"b?region=r&secret_key=hunter2":    `unknown parameter "secret_key"`,
		"b?region=r&secret_key=hunter2%zz": "NAME=VALUE",
		"b?region=r&endpoint=http://127.0.0.1&addressing=virtual": "not an IP address",
	} {
		_, err := Open(t.Context(), "s3://"+rest)
		require.ErrorContains(t, err, want, rest)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

func TestAddressing(t *testing.T) {
	require.NoError(t, osstest.Setenv())
	for parameters, path := range map[string]bool{
		"":                 false,
		"&addressing=path": true,
		"&endpoint=https://s3.eu-west-1.amazonaws.com":          false,
		"&endpoint=https://oss-cn-hangzhou.aliyuncs.com":        false,
		"&endpoint=https://minio.test:9000":                     true,
		"&endpoint=https://minio.test:9000/&addressing=virtual": false,
		"&endpoint=http://[::1]:9000":                           true,
	} {
		require.Equal(t, path, open(t, "s3://b?region=r"+parameters).client.Options().UsePathStyle, parameters)
	}
}

func setConfig(t *testing.T, content string) {
	path := filepath.Join(t.TempDir(), "config")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	t.Setenv("AWS_CONFIG_FILE", path)
	t.Setenv("AWS_ACCESS_KEY_ID", "")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "")
}

func TestSettingsFromOutside(t *testing.T) {
	server, _ := osstest.New(t)
	require.NoError(t, open(t, server.Location("a b/")).Put(t.Context(), "key", []byte("value")))
	t.Setenv("AWS_ENDPOINT_URL_S3", "http://"+server.Addr)
	t.Run("environment", func(t *testing.T) {
		t.Setenv("AWS_REGION", osstest.Region)
		require.Equal(t, "value", get(t, open(t, "s3://aenv/a%20b"), "key"))
		require.Equal(t, "value", get(t, open(t, "s3://aenv"), "a b/key"))
	})
	t.Run("profile", func(t *testing.T) {
		setConfig(t, fmt.Sprintf("[profile fleet]\nregion=%s\naws_access_key_id=%s\naws_secret_access_key=%s\n",
			osstest.Region, os.Getenv("AWS_ACCESS_KEY_ID"), os.Getenv("AWS_SECRET_ACCESS_KEY")))
		require.Equal(t, "value", get(t, open(t, "s3://aenv/a b?profile=fleet"), "key"))
	})
}

func TestWrongSettings(t *testing.T) {
	_, proxy := osstest.New(t)
	good := proxy.Location("p")
	for _, c := range []struct{ location, variable, value, want string }{
		{location: strings.Replace(good, "//aenv", "//absent", 1), want: "the bucket absent does not exist"},
		{location: strings.Replace(good, osstest.Region, "eu-west-1", 1), want: "wrong region eu-west-1"},
		{location: good + "&anonymous=true", want: "permission denied"},
		{location: strings.Replace(good, "http:", "https:", 1), want: "TLS"},
		{good, "AWS_SECRET_ACCESS_KEY", "hunter2hunter2", "wrong or expired credentials"},
		{good, "AWS_ACCESS_KEY_ID", "hunter2hunter2", "wrong or expired credentials"},
		{good, "AWS_ACCESS_KEY_ID", "", "found no credentials"},
	} {
		t.Run(c.want, func(t *testing.T) {
			if c.variable != "" {
				t.Setenv(c.variable, c.value)
			}
			s := open(t, c.location)
			_, getErr := s.Get(t.Context(), "key", 0, 0)
			_, listErr := keys(t.Context(), s)
			for _, err := range []error{getErr, listErr, s.Put(t.Context(), "key", nil), s.Create(t.Context(), "key", nil), s.Delete(t.Context(), "key")} {
				require.ErrorContains(t, err, c.want)
				require.NotErrorIs(t, err, store.ErrNotFound)
				require.NotRegexp(t, "hunter2hunter2|gave up|single_writer", err.Error())
			}
		})
	}
}

func TestBucketInAnotherRegion(t *testing.T) {
	s := mock(t, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("X-Amz-Bucket-Region", "there")
		w.WriteHeader(http.StatusMovedPermanently)
	})
	require.ErrorContains(t, s.Put(t.Context(), "key", nil), "wrong region here: the bucket is in there")
}

func TestQuotedCredentialsAreHidden(t *testing.T) {
	s := mock(t, func(w http.ResponseWriter, r *http.Request) {
		w.WriteHeader(http.StatusForbidden)
		fmt.Fprintf(w, "<Error><Code>AccessDenied</Code><Message>%s</Message></Error>", r.Header.Get("Authorization"))
	})
	err := s.Put(t.Context(), "key", nil)
	require.ErrorContains(t, err, "Credential=[hidden]/")

	setConfig(t, "[default]\ncredential_process=echo '{\"SecretAccessKey\": hunter2'\n")
	err = open(t, s.String()).Put(t.Context(), "key", nil)
	require.ErrorContains(t, err, "credential_process")
	require.NotContains(t, err.Error(), "hunter2")
}
