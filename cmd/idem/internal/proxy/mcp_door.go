package proxy

import (
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency/cmd/idem/internal/config"
)

// messageTimeout bounds the time that an MCP client may take to send a message.
const messageTimeout = 2 * time.Minute

// mcpExposedHeaders are those that a page needs to keep a session and to sign in.
const mcpExposedHeaders = "Mcp-Session-Id, Mcp-Protocol-Version, WWW-Authenticate"

// MCPDoor stands before guarded, which leads to the upstream's Endpoint, and does
// for that server what it can no longer do for itself.
func (u *Upstream) MCPDoor(guarded http.Handler, cors *config.CORS, log *slog.Logger) http.Handler {
	discovery := u.relay(log, func(pr *httputil.ProxyRequest) {
		u.Rewrite(pr)
		pr.Out.URL = &url.URL{Scheme: u.url.Scheme, Host: u.url.Host, Path: pr.In.URL.Path}
		pr.Out.Body, pr.Out.ContentLength, pr.Out.TransferEncoding = nil, 0, nil
		delete(pr.Out.Header, "Authorization") // the documents are public, and that of --upstream is for its URL alone
	})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if isRebound(r) && !slices.Contains(cors.Origins, r.Header.Get("Origin")) {
			http.Error(w, "A browser must reach this server as localhost, unless the config lists its origin under cors.", http.StatusForbidden)
			return
		}
		if len(cors.Origins) > 0 {
			if answerPreflight(cors, w, r) {
				return
			}
			w = &corsWriter{ResponseWriter: w, cors: cors, origin: r.Header.Get("Origin"), exposed: mcpExposedHeaders}
		}
		if r.ContentLength != 0 {
			_ = http.NewResponseController(w).SetReadDeadline(time.Now().Add(messageTimeout)) // lifted at the body's end
		}
		switch {
		case isOAuthDiscovery(r):
			discovery.ServeHTTP(w, r)
		case strings.HasPrefix(r.URL.Path, "/.well-known/"):
			http.NotFound(w, r)
		default:
			// Every URL leads to the one upstream, so none makes another caller.
			r = r.WithContext(r.Context())
			r.URL, r.RequestURI = &url.URL{Path: "/"}, "/"
			guarded.ServeHTTP(w, r)
		}
	})
}

// isRebound reports whether a web page may have made its own name point at this
// machine. The upstream cannot tell, as it is sent its own name as the Host.
func isRebound(r *http.Request) bool {
	local, _ := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	if local == nil || !local.IP.IsLoopback() || r.Header.Get("Origin") == "" {
		return false
	}
	host := (&url.URL{Host: r.Host}).Hostname()
	return !strings.EqualFold(host, "localhost") && !net.ParseIP(host).IsLoopback()
}

// isOAuthDiscovery reports whether r reads a document by which a client learns where to sign in.
func isOAuthDiscovery(r *http.Request) bool {
	rest, ok := strings.CutPrefix(r.URL.Path, "/.well-known/")
	name, _, _ := strings.Cut(rest, "/")
	return ok && !climbsOut(r.URL.Path) &&
		slices.Contains([]string{http.MethodGet, http.MethodHead, http.MethodOptions}, r.Method) &&
		slices.Contains([]string{"oauth-protected-resource", "oauth-authorization-server", "openid-configuration"}, name)
}
