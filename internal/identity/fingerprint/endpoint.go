package fingerprint

import (
	"cmp"
	"crypto/sha256"
	"net/http"
	"net/url"
	"strings"
)

// Endpoint returns the digest of a request's method and [Path].
func Endpoint(r *http.Request) [32]byte {
	s := newScratch()
	defer s.release()
	s.buf = appendText(appendText(append(s.buf, kindEndpoint), cmp.Or(r.Method, http.MethodGet)), Path(r))
	return sha256.Sum256(s.buf)
}

// Path returns the escaped path that the client asked for, in the normal form
// of RFC 3986, section 6.2.2, but with its dot segments.
func Path(r *http.Request) string {
	path := cmp.Or(sentPath(r), "/")
	for i := range len(path) {
		if pathBytes[path[i]] == mustEscape {
			return normalize(path)
		}
	}
	return path
}

// sentPath prefers RequestURI, which http.StripPrefix and routers leave alone.
func sentPath(r *http.Request) string {
	target, _, _ := strings.Cut(r.RequestURI, "?")
	if target == "" {
		return urlPath(r.URL)
	}
	if target[0] != '/' {
		if _, rest, absolute := strings.Cut(target, "://"); absolute {
			if i := strings.IndexByte(rest, '/'); i >= 0 {
				return rest[i:]
			}
			return ""
		}
	}
	return target
}

func urlPath(u *url.URL) string {
	if u == nil {
		return ""
	}
	// EscapedPath drops a RawPath that has a stray byte, and each %2F with it.
	if path, err := url.PathUnescape(u.RawPath); u.RawPath != "" && err == nil && path == u.Path {
		return u.RawPath
	}
	return cmp.Or(u.Opaque, u.EscapedPath())
}

const (
	mustEscape = iota
	unreserved // means the same escaped or not
	delimiter  // may mean something else when escaped
)

var pathBytes = func() (class [256]byte) {
	for _, c := range "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~" {
		class[c] = unreserved
	}
	for _, c := range "/:@!$&'()*+,;=" {
		class[c] = delimiter
	}
	return class
}()

func normalize(path string) string {
	const hex = "0123456789ABCDEF"
	out := make([]byte, 0, 128)
	for i := 0; i < len(path); i++ {
		c := path[i]
		plain := pathBytes[c] != mustEscape
		if c == '%' && i+2 < len(path) {
			if high, low := hexDigit(path[i+1]), hexDigit(path[i+2]); high != invalid && low != invalid {
				c = byte(high<<4 | low)
				plain = pathBytes[c] == unreserved
				i += 2
			}
		}
		if plain {
			out = append(out, c)
		} else {
			out = append(out, '%', hex[c>>4], hex[c&15])
		}
	}
	return string(out)
}
