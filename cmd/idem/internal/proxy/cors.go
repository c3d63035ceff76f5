package proxy

import (
	"net/http"
	"strings"

	"github.com/idempotency/idempotency/cmd/idem/internal/config"
)

// exposedHeaders are those that the proxy writes, and a page cannot read unless told so.
var exposedHeaders = "Idempotency-Error, Idempotent-Replayed, Retry-After, X-Should-Retry, Stripe-Should-Retry, " +
	strings.Join(locationHeaders, ", ")

// answerPreflight answers the preflight of an allowed origin, and reports whether r
// is one. A backend that has no keys would not allow their header.
func answerPreflight(cors *config.CORS, w http.ResponseWriter, r *http.Request) bool {
	origin, method := r.Header.Get("Origin"), r.Header.Get("Access-Control-Request-Method")
	if r.Method != http.MethodOptions || method == "" || !cors.Allows(origin) {
		return false
	}
	h := w.Header()
	allowOrigin(cors, h, origin)
	h.Set("Access-Control-Allow-Methods", method)
	h["Access-Control-Allow-Headers"] = r.Header["Access-Control-Request-Headers"]
	h.Set("Access-Control-Max-Age", "600")
	h.Set("Vary", "Origin, Access-Control-Request-Method, Access-Control-Request-Headers")
	w.WriteHeader(http.StatusNoContent)
	return true
}

func allowOrigin(cors *config.CORS, h http.Header, origin string) {
	h.Set("Access-Control-Allow-Origin", origin)
	if h.Del("Access-Control-Allow-Credentials"); cors.Credentials {
		h.Set("Access-Control-Allow-Credentials", "true")
	}
}

// A corsWriter sets its headers last, in place of the upstream's or a replay's,
// which may name the origin of an earlier request.
type corsWriter struct {
	http.ResponseWriter
	cors    *config.CORS
	origin  string
	exposed string // beyond exposedHeaders
	done    bool
}

func (w *corsWriter) WriteHeader(status int) {
	if status >= http.StatusOK && !w.done {
		w.done = true
		h := w.Header()
		addToList(h, "Vary", "Origin")
		if w.cors.Allows(w.origin) {
			allowOrigin(w.cors, h, w.origin)
			addToList(h, "Access-Control-Expose-Headers", exposedHeaders)
			if w.exposed != "" {
				addToList(h, "Access-Control-Expose-Headers", w.exposed)
			}
		}
	}
	w.ResponseWriter.WriteHeader(status)
}

// addToList does not append in place, since a saved response may share the slice.
func addToList(h http.Header, name, items string) {
	h[name] = append([]string{items}, h[name]...)
}

func (w *corsWriter) Write(p []byte) (int, error) {
	if !w.done {
		w.WriteHeader(http.StatusOK)
	}
	return w.ResponseWriter.Write(p)
}

func (w *corsWriter) FlushError() error {
	if !w.done {
		w.WriteHeader(http.StatusOK)
	}
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (w *corsWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }
