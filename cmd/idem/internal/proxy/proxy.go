// Package proxy puts a guard in front of an HTTP backend that has no keys.
package proxy

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httputil"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/internal/httpio/spool"
	"github.com/idempotency/idempotency/internal/settings"
)

// Options set up a [Proxy].
type Options struct {
	Upstream *Upstream
	Config   *config.Config
	Logger   *slog.Logger

	// Getenv has the headers of background look-ups. It may be nil if there are none.
	Getenv func(string) string

	// ClientTimeout is how long a guarded request's body, and each write of its
	// response, may take, plus a second for each 64 KiB. The default is a minute.
	ClientTimeout time.Duration
}

// A Proxy guards the writes that it can tell apart, and passes on the rest.
type Proxy struct {
	Options
	guard         *idempotency.Guard
	transport     *Transport
	router        router
	recording     *spool.Gate
	reads, writes *httputil.ReverseProxy // for what is not guarded

	unguarded      atomic.Uint64
	warnedUnframed atomic.Bool
}

// New returns a proxy whose records g keeps.
func New(g *idempotency.Guard, opts Options) *Proxy {
	opts.ClientTimeout = cmp.Or(opts.ClientTimeout, time.Minute)
	opts.Upstream = new(*opts.Upstream)
	opts.Upstream.preserveHost = opts.Config.PreserveHost
	p := &Proxy{Options: opts, guard: g, transport: opts.Upstream.newTransport(), router: newRouter(opts.Config), recording: spool.NewGate(maxRecordingBytes)}
	p.reads = p.reverseProxy(p.transport.base, p.readFailed)
	p.writes = p.reverseProxy(p.transport, p.writeFailed)
	for _, rt := range p.router.all() {
		guarded := rt.guardRoute()
		guarded.API = p.api()
		if rt.Shadow {
			rt.handler = g.Middleware(guarded)(p.passer(rt))
			continue
		}
		if len(rt.Labels) > 0 {
			optional := guarded
			optional.Required = false
			rt.keyless = g.Middleware(optional)(p.passer(rt))
		}
		if rt.Reconcile != nil {
			guarded.Reconcile = func(r *http.Request) (*idempotency.Response, error) { return p.lookUp(rt, r) }
			guarded.ReadBeforeWrite = rt.ReadBeforeWrite
		}
		rt.handler = g.Middleware(guarded)(p.forwarder(rt))
	}
	return p
}

// api is what the proxy's records are bound to.
func (p *Proxy) api() string { return cmp.Or(p.Config.ProxyName, p.Upstream.String()) }

// UnguardedWrites returns how many writes have passed without a key.
func (p *Proxy) UnguardedWrites() uint64 { return p.unguarded.Load() }

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w = unsniffed{w}
	if cors := &p.Config.CORS; len(cors.Origins) > 0 {
		if answerPreflight(cors, w, r) {
			return
		}
		w = &corsWriter{ResponseWriter: w, cors: cors, origin: r.Header.Get("Origin")}
	}
	if p.Upstream.base != "" && climbsOut(r.URL.Path) {
		// It could come back in, to a route that we would not have seen.
		http.Error(w, `The path has a "..", which could lead out of the upstream's base path.`, http.StatusBadRequest)
		return
	}
	r = r.WithContext(r.Context()) // the server must find its own Body in the original
	defer freeBody(r)
	switch rt, routed, refusal := p.router.choose(r, func(limit int64) {
		(&boundedClient{ResponseWriter: w, timeout: p.ClientTimeout}).expectBody(r.ContentLength, limit)
	}); {
	case refusal != nil:
		p.guard.Refuse(r.Context(), idempotency.Call{Front: "http", Operation: routed.Method + " " + routed.RequestURI, Pattern: routed.Pattern}, refusal)
		idempotency.WriteError(w, routed, refusal)
	case rt.Shadow && slices.Contains(rt.Methods, routed.Method):
		serveInShadow(rt.handler, w, routed)
	case rt.guards(routed):
		p.serveGuarded(rt, w, routed)
	case rt.Match == "" && isSafe(r.Method):
		p.reads.ServeHTTP(w, r)
	default:
		if p.unguarded.Add(1) == 1 {
			p.Logger.LogAttrs(r.Context(), slog.LevelWarn,
				"a write passed unguarded, so a retry can repeat it: send a key, or give its route an intent; further ones are only counted",
				slog.String("method", r.Method), slog.String("path", fmt.Sprintf("%.256s", cmp.Or(rt.Match, r.URL.Path))))
		}
		switch {
		case rt.Shadow:
			serveInShadow(p.writes, w, r)
		case rt.keyless != nil && slices.Contains(rt.Methods, routed.Method):
			rt.keyless.ServeHTTP(w, routed)
		default:
			p.writes.ServeHTTP(w, r)
		}
	}
}

func (p *Proxy) serveGuarded(rt *route, w http.ResponseWriter, r *http.Request) {
	client := &boundedClient{ResponseWriter: w, timeout: p.ClientTimeout}
	if _, read := r.Body.(*requestBody); !read {
		client.expectBody(r.ContentLength, rt.MaxRequestBytes)
	}
	defer client.recorded()
	r = r.WithContext(context.WithValue(r.Context(), clientKey{}, client))
	if client.rpc = rt.newRPCWriter(client, r); client.rpc != nil {
		rt.handler.ServeHTTP(client.rpc, r)
		client.rpc.finish(r.Context())
	} else {
		rt.handler.ServeHTTP(client, r)
	}
	client.expectRead(0) // the server has yet to send the end
}

func isSafe(method string) bool {
	return method == http.MethodGet || method == http.MethodHead || method == http.MethodOptions || method == http.MethodTrace
}

func (p *Proxy) warn(ctx context.Context, message string, err error) {
	attrs := []slog.Attr{slog.Any("error", err)}
	if id, ok := idempotency.IDFromContext(ctx); ok {
		attrs = append(attrs, slog.String("id", id.String()))
	}
	p.Logger.LogAttrs(ctx, slog.LevelWarn, message, attrs...)
}

// A route is a configured one with its defaults filled in.
type route struct {
	config.Route
	proxyName string
	handler   http.Handler
	keyless   http.Handler // journals the writes that pass without a key; nil without labels
}

func newRoute(r config.Route, proxyName string) *route {
	r.Header = http.CanonicalHeaderKey(cmp.Or(r.Header, settings.KeyHeader))
	r.MaxRequestBytes = cmp.Or(r.MaxRequestBytes, settings.MaxRequestBytes)
	r.MaxResponseBytes = cmp.Or(r.MaxResponseBytes, settings.MaxResponseBytes)
	return &route{Route: r, proxyName: proxyName}
}

func (rt *route) guards(r *http.Request) bool {
	return slices.Contains(rt.Methods, r.Method) && (rt.Intent != nil || rt.Required || len(r.Header[rt.Header]) > 0)
}

// guardRoute returns the route as the guard takes it, but for the look-up.
func (rt *route) guardRoute() idempotency.Route {
	r := idempotency.Route{
		Methods: rt.Methods, Header: rt.Header, Required: rt.Required || !rt.Shadow, Intent: rt.Intent, Labels: rt.Labels, Vary: rt.Vary,
		TTL: rt.TTL, Wait: rt.Wait, Timeout: rt.Timeout, Settle: rt.Settle, Resume: rt.Resume,
		MaxRequestBytes: rt.MaxRequestBytes, MaxResponseBytes: rt.MaxResponseBytes,
		WriteError: rt.writeError, Shadow: rt.Shadow,
	}
	if !rt.Scope.IsZero() {
		r.Scope, r.BindCredentials = rt.Scope.Of, rt.Scope.BindsCredentials()
	}
	if rt.Pattern.Host != "" || rt.proxyName != "" {
		r.Scope, r.BindCredentials = rt.qualifiedScope, rt.Scope.BindsCredentials()
	}
	if rt.Scope.BindsCredentials() {
		r.Credentials = rt.Credentials
	}
	if rt.RawFingerprint {
		r.Fingerprint = idempotency.RawFingerprint
	}
	return r
}

// qualifiedScope keeps the keys of a named proxy, and of a route that names a host,
// apart from all others. No header has a line feed, so no caller can claim such a
// scope elsewhere. It goes into ids, so it is a stored format.
func (rt *route) qualifiedScope(r *http.Request) string {
	scope := rt.Scope.Of(r)
	if scope == "" && !rt.Scope.IsZero() {
		return ""
	}
	scope += "\n" + strings.ToLower(rt.Pattern.Host)
	if rt.proxyName != "" {
		scope += "\n" + rt.proxyName
	}
	return scope
}

func (rt *route) writeError(w http.ResponseWriter, r *http.Request, e *idempotency.Error) {
	if spelling, ok := errors.AsType[spellingError](e); ok {
		w.Header().Del("Retry-After")
		if e.Is(idempotency.ErrReconcileFailed) {
			e = spelling.refusal()
		} else { // it stays unknown: a 4xx would say that the lost attempt did not run
			e = idempotency.NewError(idempotency.ErrOutcomeUnknown, e.ID,
				"An earlier attempt may have taken effect. It was not looked up, as "+spelling.Error()+".")
		}
	}
	if e.Is(idempotency.ErrScopeMissing) {
		problem := "is missing or empty"
		if len(r.Header[rt.Scope.Header]) > 1 {
			problem = "is given twice"
		}
		e.Detail = fmt.Sprintf("The header %s says who the caller is, but it %s, so nothing ran.", rt.Scope.Header, problem)
	}
	idempotency.WriteError(w, r, e)
}
