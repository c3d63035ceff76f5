package fingerprint

import (
	"crypto/sha256"
	"net/http"
	"net/textproto"
	"slices"
	"strings"
)

var credentialHeaders = [...]string{"Authorization", "X-Api-Key", "Api-Key"}

const kindMoreCredentials = 'M'

type cookie struct{ name, pair string }

// Caller returns the digest that records of formats 1 and 2 are bound to: that of a request's
// credentials, or zero if it has none. Cookies count only when there is nothing else.
func Caller(r *http.Request) [32]byte {
	var (
		headers     [len(credentialHeaders)][]string
		certificate []byte
		found       bool
	)
	for i, name := range credentialHeaders {
		// A blank header names nobody, and must not hide the cookies that do.
		if values := r.Header[name]; slices.ContainsFunc(values, notBlank) {
			headers[i], found = values, true
		}
	}
	if r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
		certificate, found = r.TLS.PeerCertificates[0].Raw, true
	}
	if !found && len(r.Header["Cookie"]) == 0 {
		return [32]byte{}
	}

	s := newScratch()
	defer s.release()
	if !found {
		if s.readCookies(r.Header["Cookie"]); len(s.cookies) == 0 {
			return [32]byte{}
		}
	}
	b := append(s.buf, kindCaller)
	for _, values := range headers {
		b = appendList(b, values)
	}
	b = append(appendCount(b, len(certificate)), certificate...)
	b = appendCount(b, len(s.cookies))
	for _, c := range s.cookies {
		b = appendText(b, c.pair)
	}
	s.buf = b
	return sha256.Sum256(b)
}

// HeaderNames returns a copy of the names, in the form that [MoreCredentials] and [Vary] take.
func HeaderNames(names []string) (canonical []string) {
	for _, name := range names {
		canonical = append(canonical, textproto.CanonicalMIMEHeaderKey(name))
	}
	slices.Sort(canonical)
	return slices.Compact(canonical)
}

// MoreCredentials adds the named headers to a digest from [Caller]. That of a
// request with none of them stays as it is.
func MoreCredentials(caller [32]byte, header http.Header, names []string) [32]byte {
	if len(names) == 0 {
		return caller
	}
	s := newScratch()
	defer s.release()
	s.buf = append(append(s.buf, kindMoreCredentials), caller[:]...)
	bare := len(s.buf)
	for _, name := range names {
		if values := header[name]; slices.ContainsFunc(values, notBlank) {
			s.buf = appendList(appendText(s.buf, name), values)
		}
	}
	if len(s.buf) == bare {
		return caller
	}
	return sha256.Sum256(s.buf)
}

func notBlank(value string) bool { return textproto.TrimString(value) != "" }

// readCookies does not use Request.Cookies, which drops the ones it finds
// malformed. Cookies of one name keep their order, since the first one wins.
func (s *scratch) readCookies(lines []string) {
	for _, line := range lines {
		for pair := range strings.SplitSeq(line, ";") {
			if pair = textproto.TrimString(pair); pair != "" {
				name, _, _ := strings.Cut(pair, "=")
				s.cookies = append(s.cookies, cookie{textproto.TrimString(name), pair})
			}
		}
	}
	slices.SortStableFunc(s.cookies, func(a, b cookie) int { return strings.Compare(a.name, b.name) })
}
