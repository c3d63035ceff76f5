package proxy

import (
	"log/slog"
	"net/http"
	"net/http/httputil"

	"github.com/idempotency/idempotency"
)

// HasQuery reports whether the URL has a query, which String leaves out.
func (u *Upstream) HasQuery() bool { return u.url.RawQuery != "" }

// Endpoint returns a handler that sends each request, at most once, to exactly the
// upstream's URL. A caller's own path and query are dropped: they could lead to
// another account's answer, unknown to a guard in front.
func (u *Upstream) Endpoint(log *slog.Logger) http.Handler {
	return &httputil.ReverseProxy{
		Rewrite: func(pr *httputil.ProxyRequest) {
			u.Rewrite(pr)
			pr.Out.URL = new(*u.url)
			delete(pr.Out.Header, "Expect")
		},
		Transport: u.newTransport(), BufferPool: buffers,
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug), // it would tell of every stream that we end
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if r.Context().Err() == nil {
				log.LogAttrs(r.Context(), slog.LevelWarn, "no answer from the upstream", slog.Any("error", err))
			}
			if NeverSent(err) {
				idempotency.WriteError(w, r, idempotency.NewError(idempotency.ErrUpstreamUnreachable, idempotency.ID{},
					"The upstream could not be reached. Send the request again."))
				return
			}
			http.Error(w, "The upstream did not answer.", http.StatusBadGateway)
		},
	}
}
