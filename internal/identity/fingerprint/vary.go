package fingerprint

import (
	"crypto/sha256"
	"net/http"
)

const kindVary = 'V'

// Vary adds headers to the digest of a request's parameters. That of a request
// with none of them stays as it is. names come from [HeaderNames].
func Vary(params [32]byte, r *http.Request, names []string) [32]byte {
	if len(names) == 0 {
		return params
	}
	s := newScratch()
	defer s.release()
	s.buf = append(append(s.buf, kindVary), params[:]...)
	bare := len(s.buf)
	for _, name := range names {
		values := r.Header[name]
		if name == "Host" {
			values = []string{r.Host}
		}
		if len(values) > 0 {
			s.buf = appendList(appendText(s.buf, name), values)
		}
	}
	if len(s.buf) == bare {
		return params
	}
	return sha256.Sum256(s.buf)
}
