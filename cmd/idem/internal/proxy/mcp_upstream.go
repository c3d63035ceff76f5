package proxy

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
)

const maxRedirects = 5

// HasQuery reports whether the URL has a query, which String leaves out.
func (u *Upstream) HasQuery() bool { return u.url.RawQuery != "" }

// Endpoint returns a handler that sends each request, at most once, to exactly the
// upstream's URL. A caller's own path and query are dropped: they could lead to
// another account's answer, unknown to a guard in front, which must also bound the body.
func (u *Upstream) Endpoint(log *slog.Logger) http.Handler {
	return u.relay(log, func(pr *httputil.ProxyRequest) {
		u.Rewrite(pr)
		pr.Out.URL = new(*u.url)
		delete(pr.Out.Header, "Expect")
	})
}

// EndpointTransport is Endpoint for a client of our own, whose requests get header too.
func (u *Upstream) EndpointTransport(header http.Header) http.RoundTripper {
	return endpointTransport{u, header, redirectFollower{u.newTransport()}}
}

type endpointTransport struct {
	upstream *Upstream
	header   http.Header
	next     http.RoundTripper
}

func (t endpointTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.URL = new(*t.upstream.url)
	if t.upstream.authorization != "" {
		r.Header.Set("Authorization", t.upstream.authorization)
	}
	maps.Copy(r.Header, t.header)
	return t.next.RoundTrip(r)
}

func (u *Upstream) relay(log *slog.Logger, rewrite func(*httputil.ProxyRequest)) http.Handler {
	return &httputil.ReverseProxy{
		Rewrite: rewrite, Transport: redirectFollower{u.newTransport()}, BufferPool: buffers,
		ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug), // it would tell of every stream that we end
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if r.Context().Err() == nil {
				log.LogAttrs(r.Context(), slog.LevelWarn, "no answer from the upstream", slog.Any("error", err))
			}
			if refused, ok := errors.AsType[redirectError](err); ok {
				http.Error(w, "idem: "+refused.Error(), refused.ourStatus())
			} else if NeverSent(err) {
				idempotency.WriteError(w, r, idempotency.NewError(idempotency.ErrUpstreamUnreachable, idempotency.ID{},
					"The upstream could not be reached. Send the request again."))
			} else {
				http.Error(w, "The upstream did not answer.", http.StatusBadGateway)
			}
		},
	}
}

// A redirectFollower gives its caller no Location, by which a client would go around
// the guard. It follows those redirects that say that nothing ran and that keep the
// caller's credentials within the origin, and fails on any other.
type redirectFollower struct{ next http.RoundTripper }

func (f redirectFollower) RoundTrip(r *http.Request) (*http.Response, error) {
	var body []byte
	if r.Body != nil {
		defer r.Body.Close()
		var err error
		if body, err = io.ReadAll(r.Body); err != nil {
			return nil, neverSentError{err}
		}
	}
	for target, followed := r.URL, 0; ; followed++ {
		hop := r.WithContext(r.Context())
		hop.URL, hop.Body, hop.GetBody = target, nil, nil
		if len(body) > 0 {
			hop.Body = io.NopCloser(bytes.NewReader(body))
		}
		resp, err := f.next.RoundTrip(hop)
		if err != nil {
			return nil, err
		}
		status := resp.StatusCode
		if status/100 != 3 || status == http.StatusNotModified {
			for _, name := range locationHeaders {
				delete(resp.Header, name)
			}
			return resp, nil
		}
		_ = resp.Body.Close()
		switch target, err = resp.Location(); {
		case err != nil:
			return nil, redirectError{status, &url.URL{}, "that is no URL"}
		case status != http.StatusTemporaryRedirect && status != http.StatusPermanentRedirect:
			return nil, redirectError{status, target, "only a 307 or 308 is followed; if the server is there, give that URL as --upstream"}
		case origin(target) != origin(r.URL):
			return nil, redirectError{status, target, "that is another origin; if the server is there, give that URL as --upstream"}
		case followed == maxRedirects:
			return nil, redirectError{status, target, fmt.Sprintf("it has done so %d times already", followed)}
		}
	}
}

func origin(u *url.URL) string {
	port := "80"
	if u.Scheme == "https" {
		port = "443"
	}
	return u.Scheme + "://" + strings.ToLower(u.Hostname()) + ":" + cmp.Or(u.Port(), port)
}

// A redirectError is a redirect that was not followed.
type redirectError struct {
	status int
	to     *url.URL
	why    string
}

// Error leaves out the URL's user and query, which may repeat the upstream's secrets.
func (e redirectError) Error() string {
	to := url.URL{Scheme: e.to.Scheme, Host: e.to.Host, Path: e.to.Path, RawPath: e.to.RawPath}
	return fmt.Sprintf("the upstream redirects with %d to %.300q, but %s", e.status, to.String(), e.why)
}

// ourStatus says as much of the effect as the redirect did: a 303 often follows one.
func (e redirectError) ourStatus() int {
	if effect.OfResponse(effect.MCP, e.status, "") == effect.None {
		return http.StatusMisdirectedRequest
	}
	return http.StatusBadGateway
}
