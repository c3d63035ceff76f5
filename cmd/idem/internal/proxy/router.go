package proxy

import (
	"cmp"
	"context"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/cmd/idem/internal/config"
)

// A router matches as a ServeMux does, but never redirects, and also matches each
// spelling of a path that some upstream would take for a route's.
type router struct {
	routes   []*route // the most specific first
	fallback *route
}

func newRouter(c *config.Config) router {
	rr := router{fallback: newRoute(c.DefaultRoute(), c.ProxyName)}
	for _, r := range c.Routes {
		rr.routes = append(rr.routes, newRoute(r, c.ProxyName))
	}
	// Of two patterns that overlap without conflict, one is at least as specific in
	// every part, so the first part that differs decides.
	slices.SortStableFunc(rr.routes, func(a, b *route) int {
		return cmp.Or(comparePlace(a.Pattern, b.Pattern), methodRank(a.Pattern)-methodRank(b.Pattern))
	})
	return rr
}

func comparePlace(a, b config.Pattern) int {
	return cmp.Or(min(len(b.Host), 1)-min(len(a.Host), 1),
		slices.CompareFunc(a.Segments, b.Segments, func(a, b config.Segment) int { return int(a.Kind - b.Kind) }))
}

func methodRank(p config.Pattern) int {
	switch p.Method {
	case "":
		return 2
	case http.MethodGet: // it also matches HEAD
		return 1
	}
	return 0
}

func (rr router) all() []*route { return append(slices.Clone(rr.routes), rr.fallback) }

// respelledKey marks the context of a request that matches its route only in another spelling.
type respelledKey struct{}

// find returns a request's route, and the request as its guard is to see it: with
// the path values, and one RequestURI for all spellings. The URL, which is what
// goes upstream, stays as it was sent.
func (rr router) find(r *http.Request, except ...*route) (*route, *http.Request) {
	var (
		method   = strings.ToUpper(r.Method) // as some servers read it
		readings [][]string
		best     *route
		values   []string
		path     string
	)
	for _, rt := range rr.routes {
		if best != nil && (samePath(path, r.URL.Path) || comparePlace(best.Pattern, rt.Pattern) != 0) {
			break
		}
		if !slices.Contains(rt.Methods, method) || rt.Pattern.Host != "" && !sameHost(rt.Pattern.Host, r.Host) || slices.Contains(except, rt) {
			continue
		}
		if readings == nil {
			readings = readPath(r.URL)
		}
		for _, segments := range readings {
			if !matches(rt.Pattern, segments) {
				continue
			}
			// Among equals, such as /a and /a/{$}, the one that is spelled so wins.
			if p := spell(rt.Pattern, segments); best == nil || samePath(p, r.URL.Path) {
				best, values, path = rt, segments, p
			}
			break
		}
	}
	if best == nil {
		return rr.fallback, r
	}

	ctx := r.Context()
	if !samePath(path, r.URL.Path) {
		ctx = context.WithValue(ctx, respelledKey{}, true)
	}
	routed := r.WithContext(ctx)
	routed.Method, routed.Pattern, routed.RequestURI = method, best.Match, path
	for i, s := range best.Pattern.Segments {
		switch {
		case s.Kind == config.Wildcard:
			routed.SetPathValue(s.Text, values[i])
		case s.Kind == config.Rest && s.Text != "":
			routed.SetPathValue(s.Text, strings.Join(values[i:], "/"))
		}
	}
	return best, routed
}

func samePath(escaped, plain string) bool { return unescape(escaped) == plain }

func unescape(s string) string {
	if plain, err := url.PathUnescape(s); err == nil {
		return plain
	}
	return s
}

func sameHost(want, host string) bool {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	return strings.EqualFold(want, strings.TrimSuffix(host, "."))
}

// readPath returns the segments of a path, in each way that servers split it.
func readPath(u *url.URL) [][]string {
	sent := strings.Split(cmp.Or(u.RawPath, u.EscapedPath()), "/")
	sent = slices.DeleteFunc(sent, func(s string) bool { return s == "" })
	for i, s := range sent {
		sent[i] = unescape(s)
	}
	if !slices.ContainsFunc(sent, func(s string) bool { return isDots(s) || strings.ContainsAny(s, `/\;`) }) {
		return [][]string{sent}
	}
	return [][]string{resolveDots(sent), resolveDots(looseSegments(u.Path)), sent}
}

func isDots(segment string) bool { return segment == "." || segment == ".." }

// looseSegments splits an unescaped path as the most lenient servers do: also at
// %2F and at backslashes, and without ";parameters".
func looseSegments(path string) (segments []string) {
	for s := range strings.FieldsFuncSeq(path, func(c rune) bool { return c == '/' || c == '\\' }) {
		if s, _, _ = strings.Cut(s, ";"); s != "" {
			segments = append(segments, s)
		}
	}
	return segments
}

func resolveDots(segments []string) (resolved []string) {
	for _, s := range segments {
		switch s {
		case ".":
		case "..":
			resolved = resolved[:max(len(resolved)-1, 0)]
		default:
			resolved = append(resolved, s)
		}
	}
	return resolved
}

// climbsOut reports whether a path has a ".." that might lead above its root. How
// deep the path is by then depends on who splits it, so any ".." does.
func climbsOut(path string) bool {
	return strings.Contains(path, "..") && slices.Contains(looseSegments(path), "..")
}

func matches(p config.Pattern, segments []string) bool {
	for i, s := range p.Segments {
		switch {
		case s.Kind == config.Rest:
			return true
		case i == len(segments), s.Kind == config.Literal && !strings.EqualFold(s.Text, segments[i]):
			return false
		}
	}
	return len(segments) == len(p.Segments)
}

// spell returns the one escaped path of all those that match p with these segments.
// It goes into keys, so it is a stored format.
func spell(p config.Pattern, segments []string) string {
	var path strings.Builder
	for i, s := range p.Segments {
		path.WriteByte('/')
		switch s.Kind {
		case config.Literal:
			path.WriteString(url.PathEscape(s.Text))
		case config.Wildcard:
			path.WriteString(url.PathEscape(segments[i]))
		case config.Rest:
			path.WriteString(strings.ReplaceAll(url.PathEscape(strings.Join(segments[i:], "/")), "%2F", "/"))
		}
	}
	if p.Slash {
		path.WriteByte('/')
	}
	return path.String()
}
