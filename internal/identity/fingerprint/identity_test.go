package fingerprint_test

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/identity/fingerprint"
)

func TestAPathHasOneSpelling(t *testing.T) {
	for target, want := range map[string]string{
		"/a/b?c=/d": "/a/b", "/%61%7e": "/a~", "/a%2fb": "/a%2Fb", "/a%252Fb": "/a%252Fb", "/a:b%3a": "/a:b%3A",
		"/é|%2F": "/%C3%A9%7C%2F", "/%c3%a9": "/%C3%A9", "//a/../b/": "//a/../b/", "/a://b/c": "/a://b/c", "*": "*",
		"http://example.com/a%2Fb?c": "/a%2Fb", "http://example.com?a=/b": "/",
	} {
		r := httptest.NewRequest(http.MethodPost, target, nil)
		assert.Equal(t, want, fingerprint.Path(r), target)
		r.RequestURI = ""
		assert.Equal(t, want, fingerprint.Path(r), "%s, from the URL", target)
	}
}

func TestEndpointsDifferByMethodAndOuterPath(t *testing.T) {
	assertClasses(t, func(line string) (digest [32]byte) {
		method, target, _ := strings.Cut(line, " ")
		inner := http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { digest = fingerprint.Endpoint(r) })
		http.StripPrefix(target[:3], inner).ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(method, target, nil))
		return digest
	}, [][]string{
		{"POST /v1/a/b", "POST /v1/%61/b?c"}, {"POST /v2/a/b"}, {"PATCH /v1/a/b"}, {"POST /v1/a%2Fb"}, {"POST /v1/a/b/"},
	})
}

func FuzzPathKeepsItsMeaning(f *testing.F) {
	f.Add("a%2fb/%61é%25")
	f.Fuzz(func(t *testing.T, target string) {
		u, err := url.ParseRequestURI("/" + target)
		if err != nil {
			return
		}
		path := fingerprint.Path(&http.Request{RequestURI: "/" + target})
		decoded, err := url.PathUnescape(path)
		require.NoError(t, err)
		require.Equal(t, u.Path, decoded)
		require.Equal(t, path, fingerprint.Path(&http.Request{RequestURI: path}))
		require.Equal(t, path, fingerprint.Path(&http.Request{URL: u}))
	})
}

// callerOf takes header lines, of which "Certificate" stands for the TLS one.
func callerOf(lines string) [32]byte {
	r := &http.Request{Header: http.Header{}, TLS: &tls.ConnectionState{}}
	for line := range strings.SplitSeq(lines, "\n") {
		if name, value, _ := strings.Cut(line, ":"); name == "Certificate" {
			r.TLS.PeerCertificates = []*x509.Certificate{{Raw: []byte(value)}}
		} else {
			r.Header.Add(name, value)
		}
	}
	return fingerprint.Caller(r)
}

func TestCallersDifferByTheirCredentials(t *testing.T) {
	assert.Zero(t, callerOf("Accept:*/*"))
	assertClasses(t, callerOf, [][]string{
		{"Accept:*/*", "Authorization:", "Cookie: ; "},
		{"Authorization:a", "Authorization:a\nCookie:s=1"}, {"Authorization:b"}, {"X-Api-Key:a"}, {"Api-Key:a"},
		{"Authorization:a\nAuthorization:b"}, {"Authorization:ab"}, {"Authorization:a\nX-Api-Key:b"},
		{"Certificate:a", "Certificate:a\nCookie:s=1"}, {"Certificate:b"}, {"Certificate:a\nAuthorization:a"},
		{"Cookie:a=1; b=2", "Cookie:b=2;a=1;", "Cookie:b=2\nCookie:a=1", "Authorization:\nCookie:a=1; b=2"},
		{"Cookie:a=1; b=3"}, {"Cookie:a=1b=2"}, {"Cookie:s=1; s=2"}, {"Cookie:s=2; s=1"}, {"Cookie:s=é"}, {"Cookie:s=è"},
	})
}
