package config

import (
	"net/url"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// CORS says which web pages may call the proxy. Without Origins, that is left to the upstream.
type CORS struct {
	Origins     []string // as browsers send them, or "*"
	Credentials bool
}

// Allows reports whether a request's Origin, which may be empty, is listed.
func (c *CORS) Allows(origin string) bool {
	return origin != "" && (slices.Contains(c.Origins, origin) || slices.Contains(c.Origins, "*"))
}

func (d *decoder) cors(n node) (c CORS) {
	if n.Kind != yaml.MappingNode {
		d.want(n, "{origins: [https://app.example]}")
		return c
	}
	before := d.failures
	given := d.mapping(n, readers{"origins": into(&c.Origins, d.texts), "credentials": into(&c.Credentials, d.boolean)})
	if d.failures > before {
		return c
	}
	if len(c.Origins) == 0 {
		d.failf(n, "needs origins, such as {origins: [https://app.example]}")
	}
	for _, origin := range c.Origins {
		switch {
		case origin == "*" && c.Credentials:
			d.failf(given["origins"], `cannot have "*" with credentials, which would let any page act as its visitor: list the origins`)
		case origin != "*" && !isOrigin(origin):
			d.failf(given["origins"], "has %.64q: want an origin as browsers send it, such as https://app.example: "+
				"in lower case, with no path, wildcard or default port", origin)
		}
	}
	return c
}

func isOrigin(s string) bool {
	u, err := url.Parse(s)
	return err == nil && u.Hostname() != "" && s == strings.ToLower(u.Scheme+"://"+u.Host) && !strings.Contains(s, "*") &&
		!slices.Contains([]string{"http:80", "https:443"}, u.Scheme+":"+u.Port())
}
