package config

import (
	"fmt"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/idempotency/idempotency/internal/settings"

	"github.com/idempotency/idempotency/internal/identity/intent"
)

// LooksUpInBackground reports whether the watcher asks the route's look-up.
func (r *Route) LooksUpInBackground() bool { return r.Reconcile != nil && r.Reconcile.Background }

// Headers returns those of a background look-up. Its errors quote no value.
func (r *Reconcile) Headers(getenv func(string) string) (http.Header, error) {
	header := http.Header{}
	for name, variable := range r.HeadersFromEnv {
		value := strings.TrimSpace(getenv(variable)) // a secret from a file often ends in a line feed
		if value == "" || strings.ContainsFunc(value, unicode.IsControl) {
			return nil, fmt.Errorf("$%s, for the header %s, is not set, is empty or has a control character", variable, name)
		}
		header.Set(name, value)
	}
	return header, nil
}

var variableName = regexp.MustCompile(`^[A-Z_][A-Z0-9_]*$`)

func (d *decoder) headersFromEnv(n node) map[string]string {
	variables := map[string]string{}
	d.entries(n, maxEntries, func(name string, value node) {
		canonical := http.CanonicalHeaderKey(name)
		switch {
		case !settings.IsToken(name) || canonical == "Host":
			d.failf(value, "want the name of a header, other than Host, as the key")
		case variables[canonical] != "":
			d.failf(value, "is given twice")
		case !variableName.MatchString(value.Value): // it may be the secret itself, so it is not quoted
			d.failf(value, "want the name of an environment variable in upper case, such as BANK_AUTHORIZATION")
		}
		variables[canonical] = value.Value
	})
	return variables
}

// checkBackground refuses a look-up, given at n, that needs more of the write than the journal keeps.
func (d *decoder) checkBackground(n node, r *Route, c *Config) {
	if !r.Reconcile.Background {
		if len(r.Reconcile.HeadersFromEnv) > 0 {
			d.failf(n, `headers_from_env needs "background: true": a retry's look-up has the caller's headers`)
		}
		return
	}
	if !r.Scope.Single {
		d.failf(n, `background needs "scope: single", since callers' credentials are never stored`)
	}
	journaled := r.Labels
	if r.Intent != nil {
		journaled = slices.Concat(r.Intent.Fields, r.Intent.Headers, r.Labels)
		// The look-up sends them all, as a retry's would: one may choose the account.
		missing := slices.DeleteFunc(slices.Clone(r.Intent.Headers), func(name string) bool { return intent.LabelsHeader(r.Labels, name) })
		if len(missing) > 0 {
			d.failf(n, `background needs the intent's headers in the journal: unless one is secret, give the route "labels: [%s]"`,
				strings.Join(slices.Concat(r.Labels, missing), ", "))
		}
	}
	for _, name := range r.Reconcile.Fields() {
		if !slices.Contains(journaled, name) {
			d.failf(n, "background needs %.64q in the journal: add it to labels", name)
		}
	}
	const lacks = "background cannot go with %s, since the journal does not keep the write's %s"
	if len(r.Reconcile.ForwardQuery) > 0 {
		d.failf(n, lacks, "forward_query", "query")
	}
	if len(r.Vary) > 0 {
		d.failf(n, lacks, "vary", "headers")
	}
	if c.PreserveHost && r.Pattern.Host == "" {
		d.failf(n, lacks, "preserve_host unless match names a host", "Host")
	}
}
