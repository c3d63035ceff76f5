package config

import (
	"net/http"
	"net/url"
	"strings"

	"github.com/idempotency/idempotency/internal/settings"
)

// A Pattern is a pattern of [http.ServeMux], in parts.
type Pattern struct {
	Method, Host string
	Segments     []Segment
	Slash        bool // it ends in "/{$}"
}

// A Segment is a part of a path between slashes.
type Segment struct {
	Kind SegmentKind
	Text string // unescaped, or the name of a wildcard, which a final "/" lacks
}

// A SegmentKind says how much a segment matches.
type SegmentKind int

// The kinds, from the most specific.
const (
	Literal SegmentKind = iota
	Wildcard
	Rest
)

// pattern returns "" after a mistake.
func (d *decoder) pattern(n node) (string, Pattern) {
	text := d.text(n)
	if text == "" {
		return "", Pattern{}
	}
	if err := register(http.NewServeMux(), text); err != nil {
		d.failf(n, "%v", err)
		return "", Pattern{}
	}
	var p Pattern
	rest := text
	if i := strings.IndexAny(text, " \t"); i >= 0 {
		p.Method, rest = text[:i], strings.TrimLeft(text[i:], " \t")
	}
	host, path, _ := strings.Cut(rest, "/")
	p.Host = host
	path, p.Slash = strings.CutSuffix(path, "{$}")

	// A ServeMux takes all of these, and they would never match what was meant.
	problem := ""
	parts := strings.Split(path, "/")
	for i, part := range parts {
		name, wild := strings.CutPrefix(strings.TrimSuffix(part, "}"), "{")
		switch name, multi := strings.CutSuffix(name, "..."); {
		case part == "" && i == len(parts)-1:
			if !p.Slash {
				p.Segments = append(p.Segments, Segment{Kind: Rest})
			}
		case wild && multi:
			p.Segments = append(p.Segments, Segment{Rest, name})
		case wild:
			p.Segments = append(p.Segments, Segment{Wildcard, name})
		case part == "" || part == "." || part == "..":
			problem = `has an empty, "." or ".." segment`
		case part == "*" || part[0] == ':':
			problem = "has " + part + ": write a wildcard as {name}, or the rest of the path as {name...}"
		case strings.ContainsAny(part, "?# \t"):
			problem = "has a query or a space, but a pattern is only a method, a host and a path"
		default:
			if plain, err := url.PathUnescape(part); err == nil {
				part = plain
			}
			p.Segments = append(p.Segments, Segment{Literal, part})
		}
	}
	switch {
	case p.Method != "" && !settings.IsMethod(p.Method):
		problem = "needs its method in upper case"
	case strings.Contains(host, ":"):
		problem = "has a scheme or a port, but a pattern is only a method, a host and a path"
	case host != "" && !strings.Contains(host, ".") && host != "localhost":
		problem = "would match only the host " + host + `: start the path with "/", after a space`
	}
	if problem != "" {
		d.failf(n, "%.128q %s", text, problem)
		return "", Pattern{}
	}
	return text, p
}
