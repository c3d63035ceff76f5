package idemmcp

import (
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/url"
	"strings"

	"github.com/idempotency/idempotency/internal/mcpwire"
)

const maxRedirects = 5

// forward calls the endpoint, with a request from withBody. No redirect reaches the
// client, which would follow it around the guard.
func (f *httpFront) forward(w http.ResponseWriter, r *http.Request) {
	var body []byte
	if b, ok := r.Body.(screenedBody); ok {
		body = b.data
	}
	before := w.Header().Clone()
	for hops := 0; ; hops++ {
		catcher := &redirectCatcher{ResponseWriter: w}
		if f.next.ServeHTTP(catcher, r); catcher.status == 0 {
			return
		}
		to, err := r.URL.Parse(w.Header().Get("Location"))
		if err != nil {
			to = &url.URL{}
		}
		clear(w.Header())
		maps.Copy(w.Header(), before)

		notRun := catcher.status == http.StatusTemporaryRedirect || catcher.status == http.StatusPermanentRedirect
		if err == nil && notRun && hops < maxRedirects && (to.Host == "" || strings.EqualFold(to.Host, r.Host)) {
			r = withBody(r.Context(), r, body)
			r.URL = &url.URL{Path: to.Path, RawPath: to.RawPath, RawQuery: to.RawQuery}
			r.RequestURI = r.URL.RequestURI()
			continue
		}
		where := (&url.URL{Scheme: to.Scheme, Host: to.Host, Path: to.Path}).String() // the rest may be secret
		f.g.cfg.Logger.LogAttrs(r.Context(), slog.LevelError, "idemmcp: refused a redirect that leads around the guard",
			slog.Int("status", catcher.status), slog.String("location", where))
		if notRun {
			w.Header().Set("Idempotency-Error", "upstream_unreachable")
		} else {
			w.Header().Set("Idempotency-Error", "outcome_unknown")
		}
		writeJSON(w, http.StatusBadGateway, mcpwire.ErrorReply(mcpwire.SniffID(body, body), mcpwire.CodeInternalError,
			fmt.Sprintf("The server redirects to %s, which leads around the guard. Put the guard in front of that URL.", where)))
		return
	}
}

// A redirectCatcher passes on any response but a redirect.
type redirectCatcher struct {
	http.ResponseWriter
	status int // of the redirect
}

func (c *redirectCatcher) WriteHeader(status int) {
	if status/100 == 3 && c.Header().Get("Location") != "" {
		c.status = status
	} else if c.status == 0 {
		c.ResponseWriter.WriteHeader(status)
	}
}

func (c *redirectCatcher) Write(p []byte) (int, error) {
	if c.status != 0 {
		return len(p), nil
	}
	return c.ResponseWriter.Write(p)
}

func (c *redirectCatcher) Flush() {
	if c.status == 0 {
		_ = http.NewResponseController(c.ResponseWriter).Flush()
	}
}

func (c *redirectCatcher) Unwrap() http.ResponseWriter { return c.ResponseWriter }
