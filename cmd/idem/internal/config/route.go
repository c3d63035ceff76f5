package config

import (
	"cmp"
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/effect/answer"
	"github.com/idempotency/idempotency/internal/settings"
)

const maxRoutes = 1000

// A Route says how to guard the requests that match a pattern. Zero values stand
// for the defaults of [idempotency.Route].
type Route struct {
	Line    int
	Match   string // a pattern of [http.ServeMux]
	Pattern Pattern
	Methods []string     // never empty
	Only    answer.Where // what else a request must have, to take this route

	Scope          Scope    // its own, or else the file's
	Credentials    []string // the file's
	Header         string
	Required       bool
	Intent         *idempotency.Intent
	Labels         []string
	Vary           []string // its own, or else the file's
	RawFingerprint bool
	Shadow         bool

	Answers         answer.Rules
	Effects         Effects
	Reconcile       *Reconcile
	ReadBeforeWrite bool

	TTL, Wait, Timeout, Settle, Resume time.Duration
	MaxRequestBytes, MaxResponseBytes  int64
}

// DefaultRoute returns the route of the requests that match no other.
func (c *Config) DefaultRoute() Route {
	return Route{Methods: []string{http.MethodPost, http.MethodPatch}, Scope: c.Scope, Credentials: c.Credentials, Vary: c.Vary, Shadow: c.shadow}
}

// ShadowAll puts every route in shadow mode, in which nothing resumes.
func (c *Config) ShadowAll() {
	c.shadow = true
	for i := range c.Routes {
		c.Routes[i].Shadow, c.Routes[i].Resume = true, 0
	}
}

func (d *decoder) routes(n node, c *Config) (routes []Route) {
	mux, lastWith := http.NewServeMux(), map[string]Route{}
	d.items(n, "", maxRoutes, func(item node) {
		r, match := d.route(item, c)
		if r.Match == "" {
			return
		}
		last, shared := lastWith[r.Match]
		if (shared || len(r.Only) > 0) && r.LooksUpInBackground() && (r.Intent == nil || r.Intent.Name == "") {
			d.failf(match, "shares its path with other requests, so a background look-up needs an intent with a name, to know its records")
		}
		if shared && len(last.Only) == 0 {
			d.failf(match, "%q conflicts with %q on line %d, which takes every request: give that route an only", r.Match, last.Match, last.Line)
			return
		}
		if i := slices.IndexFunc(routes, r.sharesKeysWith); i >= 0 {
			d.failf(match, "would derive the same keys as the route on line %d, for another action: give each intent a name of its own", routes[i].Line)
		}
		if shared || register(mux, r.Match) == nil {
			lastWith[r.Match] = r
			routes = append(routes, r)
			return
		}
		for _, other := range routes {
			if register(http.NewServeMux(), other.Match, r.Match) != nil {
				d.failf(match, "%q conflicts with %q on line %d: some requests match both, and neither is more specific",
					r.Match, other.Match, other.Line)
				return
			}
		}
	})
	return routes
}

// sharesKeysWith reports whether an earlier route with this match could derive a key of this one.
func (r *Route) sharesKeysWith(earlier Route) bool {
	a, b := r.Intent, earlier.Intent
	if r.Match != earlier.Match || a == nil || b == nil || a.Name != b.Name || len(a.Fields) == 0 {
		return false
	}
	return slices.Equal(slices.Sorted(slices.Values(a.Fields)), slices.Sorted(slices.Values(b.Fields))) &&
		slices.ContainsFunc(earlier.Only, func(c answer.Condition) bool { return !slices.Contains(a.Fields, c.Name) })
}

// register turns the panic with which a ServeMux refuses a pattern into an error.
func register(mux *http.ServeMux, patterns ...string) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = fmt.Errorf("%v", p)
		}
	}()
	for _, pattern := range patterns {
		mux.Handle(pattern, http.NotFoundHandler())
	}
	return nil
}

// route leaves Match empty if it is missing or wrong.
func (d *decoder) route(n node, c *Config) (r Route, match node) {
	r = c.DefaultRoute()
	given := d.mapping(n, readers{
		"match":              func(n node) { r.Match, r.Pattern = d.pattern(n) },
		"methods":            into(&r.Methods, d.methods),
		"only":               into(&r.Only, d.conditions),
		"answers":            into(&r.Answers, d.answers),
		"settle":             into(&r.Settle, d.duration),
		"scope":              into(&r.Scope, d.scope),
		"header":             into(&r.Header, d.headerName),
		"required":           into(&r.Required, d.boolean),
		"intent":             into(&r.Intent, d.intent),
		"labels":             into(&r.Labels, d.labels),
		"vary":               into(&r.Vary, d.vary),
		"fingerprint":        into(&r.RawFingerprint, d.fingerprint),
		"effect":             into(&r.Effects, d.effects),
		"reconcile":          later,
		"read_before_write":  into(&r.ReadBeforeWrite, d.boolean),
		"shadow":             into(&r.Shadow, d.boolean),
		"ttl":                into(&r.TTL, d.duration),
		"wait":               into(&r.Wait, d.wait),
		"timeout":            into(&r.Timeout, d.duration),
		"resume":             into(&r.Resume, d.duration),
		"max_request_bytes":  into(&r.MaxRequestBytes, d.size(settings.RequestBytesLimit>>20)),
		"max_response_bytes": into(&r.MaxResponseBytes, d.size(settings.ResponseBytesLimit>>20)),
	})
	match = given["match"]
	if r.Line = match.line; given != nil && !match.given() {
		d.failf(n, `a route needs a match, such as "match: POST /v1/payments"`)
	}
	if method := r.Pattern.Method; method != "" {
		if methods := given["methods"]; methods.given() {
			d.failf(methods, "match already names the method %s", method)
		}
		r.Methods = []string{method}
		if method == http.MethodGet {
			r.Methods = append(r.Methods, http.MethodHead) // as in a ServeMux
		}
	}
	d.needScope(given["intent"], r.Scope)
	d.checkIgnoredWildcards(given["intent"], &r)
	for _, name := range []string{"header", "required", "fingerprint"} {
		if n := given[name]; n.given() && r.Intent != nil && (name != "required" || !r.Required) {
			d.failf(n, "cannot go with intent, which derives the key of every request and says what may differ")
		}
	}
	if n := given["reconcile"]; n.given() {
		r.Reconcile = d.reconcile(n, &r)
		d.checkBackground(n, &r, c)
		d.warnOfOmitted(n, r.OmittedFields())
	} else if r.ReadBeforeWrite {
		d.failf(given["read_before_write"], "needs reconcile")
	}
	if r.Shadow && r.Resume > 0 {
		d.failf(given["shadow"], "cannot go with resume, which needs the store")
	}
	if err := r.CheckResume(0, 0); err != nil {
		d.failf(given["resume"], "%v", err)
	} else if err := r.CheckResume(settings.Timeout, settings.Lease); err != nil {
		d.warnings = append(d.warnings, Mistake{d.file, given["resume"].line, "resume: with the default --timeout and --lease it " + err.Error()})
	}
	return r, match
}

// CheckResume reports a window that is too short under this --timeout and --lease.
func (r *Route) CheckResume(timeout, lease time.Duration) error {
	if timeout = cmp.Or(r.Timeout, timeout); settings.ResumeIsTooShort(r.Resume, timeout, lease) {
		return fmt.Errorf("is %v, in which no lost attempt could be sent again: want more than the timeout plus the lease (%v)", r.Resume, timeout+lease)
	}
	return nil
}

// checkIgnoredWildcards refuses an ignore that does nothing: an intent without a
// name has the whole path in its key.
func (d *decoder) checkIgnoredWildcards(n node, r *Route) {
	if r.Intent == nil || r.Intent.Name != "" {
		return
	}
	for _, s := range r.Pattern.Segments {
		if s.Kind != Literal && slices.Contains(r.Intent.Ignore, s.Text) {
			d.failf(n, "ignores the wildcard %q, but without a name the whole path is in the key, so the write would run once for each value: "+
				`add a name, as in "name: pay", which changes every key, or take the wildcard out of ignore`, s.Text)
		}
	}
}

func (d *decoder) vary(n node) (names []string) {
	d.items(n, n.name, maxEntries, func(item node) { names = append(names, d.headerName(item)) })
	return names
}

func (d *decoder) methods(n node) []string {
	before := d.failures
	methods := d.texts(n)
	if len(methods) == 0 && d.failures == before {
		d.failf(n, "is empty, so the route would guard nothing")
	}
	for _, m := range methods {
		if !settings.IsMethod(m) {
			d.failf(n, "has %.64q: want a method in upper case, such as POST", m)
		}
	}
	return methods
}

func (d *decoder) fingerprint(n node) (raw bool) {
	if n.Value != "raw" && n.Value != "meaning" {
		d.want(n, "meaning or raw")
	}
	return n.Value == "raw"
}

// Effects say what the upstream's statuses mean. A key is a status, or the first
// digit of a class.
type Effects map[int]idempotency.Effect

// Of returns what a status means, or zero for the guard's default.
func (e Effects) Of(status int) idempotency.Effect {
	if effect, ok := e[status]; ok {
		return effect
	}
	// A class does not reach the proxy's own rules: "5xx: none" must not re-run a gateway's timeout.
	if said := effect.OfResponse(effect.Proxy, status, ""); said != 0 && status >= 400 {
		return idempotency.Effect(said)
	}
	return e[status/100]
}

var statusClass = regexp.MustCompile(`^[2-5]xx$`)

func (d *decoder) effects(n node) Effects {
	effects := Effects{}
	d.entries(n, maxEntries, func(key string, value node) {
		status := statusOf(key)
		if statusClass.MatchString(key) {
			status = int(key[0] - '0')
		}
		switch {
		case status == 0:
			d.failf(value, "want a status from 200 to 599, or a class such as 5xx")
		case value.Value == "none" && key[0] == '2':
			d.failf(value, "a success cannot mean none: every retry would run again")
		default:
			effects[status] = d.effect(value)
		}
	})
	return effects
}

func (d *decoder) effect(n node) idempotency.Effect {
	effect, ok := map[string]idempotency.Effect{
		"done": idempotency.EffectDone, "none": idempotency.EffectNone, "unknown": idempotency.EffectUnknown,
	}[n.Value]
	if !ok {
		d.want(n, "done, none or unknown")
	}
	return effect
}
