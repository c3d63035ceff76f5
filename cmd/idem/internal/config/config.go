// Package config reads idem's configuration file, which docs/config.md describes.
package config

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
	"github.com/idempotency/idempotency/internal/identity/intent"
)

const maxFileBytes = 1 << 20

// A Config is a file without mistakes. The zero Config stands for no file.
type Config struct {
	Scope       Scope
	Credentials []string // more headers that count as such, in canonical form
	Vary        []string // of the routes that have none of their own
	Routes      []Route
	MCP         idemmcp.Config // without a name, a scope or credentials

	PreserveHost bool
	CORS         CORS

	// ProxyName keeps a proxy's keys apart from others'. It comes from --name, not from the file.
	ProxyName string

	// Warnings are about settings that work, but may not do what was meant.
	Warnings []Mistake

	shadow bool // of the default route
}

// Load reads a file. If it can be read but is wrong, the error is a [MistakesError].
func Load(path string) (*Config, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(f, maxFileBytes+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxFileBytes {
		return nil, fmt.Errorf("%s is larger than 1 MiB", path)
	}
	return Parse(path, data)
}

// Parse reads the content of the file with this name. Its error is a [MistakesError].
func Parse(file string, data []byte) (*Config, error) {
	c, d := parse(file, data)
	if len(d.mistakes) > 0 {
		d.nameInvisible(data)
		return nil, d.err()
	}
	return c, nil
}

func parse(file string, data []byte) (*Config, *decoder) {
	d, c := &decoder{file: file}, new(Config)
	if root, ok := d.document(data); ok {
		given := d.mapping(root, readers{
			"scope": into(&c.Scope, d.scope), "credentials": into(&c.Credentials, d.credentials), "routes": later,
			"vary": into(&c.Vary, d.vary), "preserve_host": into(&c.PreserveHost, d.boolean), "cors": into(&c.CORS, d.cors),
			"tools": into(&c.MCP.Tools, d.tools), "mcp": func(n node) { d.mcp(n, &c.MCP) },
		})
		if n := given["routes"]; n.given() {
			c.Routes = d.routes(n, c)
		}
		if len(c.Credentials) > 0 && !c.bindsCredentials() {
			d.failf(given["credentials"], "would bind nothing, as every scope is single or trusted: use {header: NAME}, or no scope")
		}
		c.Warnings = d.warnings
	}
	return c, d
}

func (c *Config) bindsCredentials() bool {
	return c.Scope.BindsCredentials() || slices.ContainsFunc(c.Routes, func(r Route) bool { return r.Scope.BindsCredentials() })
}

func (d *decoder) credentials(n node) (names []string) {
	d.items(n, n.name, maxEntries, func(item node) {
		name := http.CanonicalHeaderKey(d.headerName(item))
		if name == "Host" {
			d.failf(item, `Host is not a credential: to keep hosts apart, say "scope: {header: Host}"`)
		}
		names = append(names, name)
	})
	return names
}

// A Scope says how to tell callers apart. With the zero Scope they share the keys,
// and a record is bound to the credentials that made it.
type Scope struct {
	Single  bool
	Shared  bool   // as the zero Scope, but chosen, so that an intent may have it
	Header  string // in canonical form
	Trusted bool   // callers cannot set Header themselves
}

// IsZero reports whether no scope is set.
func (s Scope) IsZero() bool { return s == Scope{} }

// BindsCredentials reports whether a record is kept from callers with other credentials.
func (s Scope) BindsCredentials() bool { return !s.Single && !s.Trusted }

// Of returns the scope of a request. It is empty unless the header is there once:
// of two, we might read one and the upstream the other.
func (s Scope) Of(r *http.Request) string {
	switch values := r.Header[s.Header]; {
	case s.Single, s.Shared:
		return idempotency.SingleCaller(r)
	case s.Header == "Host":
		return strings.ToLower(r.Host)
	case len(values) == 1:
		return values[0]
	}
	return ""
}

func (s Scope) String() string {
	switch {
	case s.Single:
		return "single"
	case s.Shared:
		return "shared, bound to credentials"
	case s.Trusted:
		return "header " + s.Header + ", trusted"
	case s.Header != "":
		return "header " + s.Header + ", bound to credentials"
	}
	return "none, bound to credentials"
}

// scope never returns the zero Scope, so a wrong one is not also reported as missing.
func (d *decoder) scope(n node) (s Scope) {
	if n.Kind != yaml.MappingNode {
		if n.Value == "shared" {
			return Scope{Shared: true}
		}
		if n.Value != "single" {
			d.want(n, "single or shared, or {header: NAME}")
		}
		return Scope{Single: true}
	}
	given := d.mapping(n, readers{"header": into(&s.Header, d.headerName), "trusted": into(&s.Trusted, d.boolean)})
	if !given["header"].given() {
		d.failf(n, "needs a header, such as {header: X-Tenant-Id}")
	}
	s.Header, s.Single = http.CanonicalHeaderKey(s.Header), s.Header == ""
	return s
}

func (d *decoder) intent(n node) *idempotency.Intent {
	in := new(idempotency.Intent)
	if n.Kind != yaml.MappingNode {
		d.want(n, "{fields: […]}, or {} for the whole request")
		return in
	}
	given := d.mapping(n, readers{
		"name":    into(&in.Name, d.text),
		"fields":  into(&in.Fields, d.texts),
		"headers": into(&in.Headers, d.texts),
		"ignore":  into(&in.Ignore, d.texts),
		"exact":   into(&in.Exact, d.boolean),
	})
	d.checkSpec(intent.Spec{Name: in.Name, Fields: in.Fields, Headers: in.Headers, Ignore: in.Ignore}, given)
	return in
}

func (d *decoder) labels(n node) []string {
	labels := d.texts(n)
	d.checkSpec(intent.Spec{Labels: labels}, map[string]node{"labels": n})
	return labels
}

// checkSpec puts each of the library's own messages on the line of the setting that it starts with.
func (d *decoder) checkSpec(spec intent.Spec, given map[string]node) {
	if err := spec.Validate(""); err != nil {
		for message := range strings.SplitSeq(err.Error(), "\n") {
			setting, rest, _ := strings.Cut(message, " ")
			d.failf(given[strings.ToLower(setting)], "%s", strings.Replace(rest, " and Ignore has ", " and ignore has ", 1))
		}
	}
}

// needScope reports an intent, given at n, that has no scope.
func (d *decoder) needScope(n node, s Scope) {
	if n.given() && s.IsZero() {
		d.failf(n, `needs a scope, since a derived key can be guessed: add "scope: {header: NAME}" or, for one caller, "scope: single"; with "scope: shared", other credentials are refused`)
	}
}
