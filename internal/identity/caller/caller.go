// Package caller says who sent a request, for a guard that has not been told. It errs towards
// taking two requests for two callers', which costs a refusal and never a leak.
//
// A caller is made of parts: the host's name, the client's certificate, the headers that look
// like a credential or name a user or an account, and every cookie but those of analytics and
// load balancers. Where no credential is among them, so is every header that is not known to
// change between attempts.
package caller

import (
	"crypto/sha256"
	"encoding/binary"
	"net/http"
	"net/textproto"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/storage/counted"
)

// A Source is a request, and what the user has said of its headers, in canonical form.
type Source struct {
	Request     *http.Request
	Credentials []string // count, whatever their names
	Except      []string // never count
}

// The names of the parts that are no header.
const (
	cookiePrefix    = "cookie "
	certificatePart = "client certificate"
)

// each calls visit with every part. Unknown headers are parts only if strict.
func (s Source) each(strict bool, visit func(r role, prefix, name, value string)) {
	r, proven, anyUnknown := s.Request, false, false
	add := func(as role, prefix, name, value string) {
		if value = textproto.TrimString(value); value != "" { // a blank one names nobody
			proven = proven || as == credential
			visit(as, prefix, name, value)
		}
	}
	add(identity, "", "Host", nameOfHost(r.Host))
	if r.TLS != nil && len(r.TLS.PeerCertificates) > 0 {
		// It may be an ingress's, which all callers share, so it proves nothing.
		add(identity, "", certificatePart, string(r.TLS.PeerCertificates[0].Raw))
	}
	for name, values := range r.Header {
		switch as := s.roleOf(name); as {
		case incidental:
		case unknown:
			anyUnknown = true
		case credential, identity:
			add(as, "", name, joined(values))
		case hostName:
			if name == ":authority" {
				name = "Host" // so that a retry may come by another protocol
			}
			for host := range strings.SplitSeq(joined(values), ",") {
				add(identity, "", name, nameOfHost(host))
			}
		case forwarded:
			eachParameter(joined(values), "host", func(host string) { add(identity, "", name, nameOfHost(host)) })
		case signature:
			eachParameter(joined(values), "keyid", func(id string) { add(identity, "", name, id) })
		case cookies:
			// Request.Cookies would drop the ones that it finds malformed.
			for _, line := range values {
				for pair := range strings.SplitSeq(line, ";") {
					cookie, _, hasName := strings.Cut(pair, "=")
					if cookie = textproto.TrimString(cookie); !hasName {
						cookie = "" // it is all value, which no log may show
					}
					if as := cookieMemo.roleOf(cookie); as != incidental {
						add(as, cookiePrefix, cookie, pair)
					}
				}
			}
		}
	}
	if strict && anyUnknown && !proven {
		for name, values := range r.Header {
			if s.roleOf(name) == unknown {
				add(unknown, "", name, joined(values))
			}
		}
	}
}

func (s Source) roleOf(header string) role {
	switch {
	case slices.Contains(s.Credentials, header):
		return credential
	case slices.Contains(s.Except, header):
		return incidental
	}
	return headerMemo.roleOf(header)
}

func joined(values []string) string { return strings.Join(values, ",") }

// eachParameter visits the values of name in a list such as `for=a;host="b", host=c`.
func eachParameter(list, name string, visit func(string)) {
	for pair := range strings.FieldsFuncSeq(list, func(c rune) bool { return c == ';' || c == ',' }) {
		if key, value, _ := strings.Cut(pair, "="); strings.EqualFold(textproto.TrimString(key), name) {
			visit(strings.Trim(value, `" `))
		}
	}
}

// nameOfHost leaves out a port, and returns "" for an address: those tell instances apart, not callers.
func nameOfHost(host string) string {
	host = textproto.TrimString(host)
	name, _, _ := strings.Cut(host, ":")
	name = strings.ToLower(strings.TrimSuffix(name, "."))
	if strings.HasPrefix(host, "[") || strings.Count(host, ":") > 1 || name == "localhost" || strings.Trim(name, "0123456789.") == "" {
		return ""
	}
	return name
}

// Shows reports whether text has one of the request's secrets in it, as the scope does of a
// service that tells its callers apart by their tokens.
func (s Source) Shows(text string) (shows bool) {
	// Anything shorter is no secret, and would be found in many a text by chance.
	const minSecretBytes = 8
	if len(text) < minSecretBytes {
		return false
	}
	has := func(secret string) bool { return len(secret) >= minSecretBytes && strings.Contains(text, secret) }
	s.each(false, func(as role, prefix, name, value string) {
		if prefix == cookiePrefix {
			_, value, _ = strings.Cut(value, "=")
		} else if as != credential && !strings.HasSuffix(name, "Key") {
			return
		}
		shows = shows || has(value) || has(strings.Trim(value[strings.LastIndexByte(value, ' ')+1:], `"`))
	})
	return shows
}

// A Binding is what a record keeps of its caller. How it is made is a stored format.
type Binding struct {
	// Sum is that of the parts' hashes, so their order does not matter. It is zero if there are none.
	Sum [16]byte

	// Checks has each part's name and two bytes of its hash, as far as they fit.
	// They decide nothing, and let the log say what differed.
	Checks []byte
}

const maxCheckBytes, maxCheckedNameBytes = 256, 64

// Add makes a part of the caller. The salt keeps records from showing which of them share it.
func (b *Binding) Add(salt [16]byte, prefix, name, value string) {
	text := append(make([]byte, 0, 256), salt[:]...)
	text = binary.AppendUvarint(text, uint64(len(prefix)+len(name)))
	hash := sha256.Sum256(append(append(append(text, prefix...), name...), value...))
	for i := 0; i < len(b.Sum); i += 8 {
		binary.BigEndian.PutUint64(b.Sum[i:], binary.BigEndian.Uint64(b.Sum[i:])+binary.BigEndian.Uint64(hash[i:]))
	}
	if size := len(prefix) + len(name); size <= maxCheckedNameBytes && len(b.Checks)+size+3 <= maxCheckBytes {
		b.Checks = append(append(append(b.Checks, byte(size)), prefix...), name...)
		b.Checks = append(b.Checks, hash[len(hash)-2:]...)
	}
}

// AddSender adds the parts of a request. Headers that are not known count only if strict.
func (b *Binding) AddSender(salt [16]byte, from Source, strict bool) {
	from.each(strict, func(_ role, prefix, name, value string) { b.Add(salt, prefix, name, value) })
}

// Differences returns, in order, the names of the parts in which two Checks under one salt differ.
func Differences(a, b []byte) (names []string) {
	count := map[string]int{} // by name and hash
	for sign, checks := range map[int][]byte{1: a, -1: b} {
		for r := (counted.Reader{Rest: checks}); len(r.Rest) > 0; {
			if name, hash := r.Counted(), r.Take(2); !r.Short {
				count[string(name)+string(hash)] += sign
			}
		}
	}
	for check, n := range count {
		if n != 0 {
			names = append(names, check[:len(check)-2])
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
