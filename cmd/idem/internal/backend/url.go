package backend

import (
	"errors"
	"net/url"
	"strings"
)

// Redact returns the place that a store, journal or upstream names, without its
// user, password and query. It does not parse, as it must also work on a URL
// that a password has made unparsable.
func Redact(spec string) string {
	scheme, rest, ok := strings.Cut(spec, "://")
	switch {
	case strings.HasPrefix(spec, "sqlite:") || strings.HasPrefix(spec, "file:"):
		return spec
	case !ok && strings.ContainsAny(spec, "@="), ok && strings.ContainsAny(scheme, "@= "):
		return "(hidden)"
	case !ok:
		return spec
	}
	place, _, _ := strings.Cut(rest, "?")
	at := strings.LastIndex(rest, "@")
	if at >= len(place) {
		return scheme + "://(hidden)" // the "?" is in a password, or the "@" is
	}
	return scheme + "://" + place[at+1:]
}

// parseURL keeps the URL out of its error, and refuses one in which part of a
// password could be taken for a host or a path, and so be quoted later.
func parseURL(spec string) (*url.URL, url.Values, error) {
	bad := errors.New("not a valid URL; percent-encode any @ : / ? # or % in its password")
	u, err := url.Parse(spec)
	if err != nil || u.Opaque != "" || strings.Contains(spec, "#") || strings.Contains(u.EscapedPath()+u.RawQuery, "@") {
		return nil, nil, bad
	}
	query, err := url.ParseQuery(u.RawQuery)
	if err != nil {
		return nil, nil, bad
	}
	return u, query, nil
}

// take removes one of our own parameters from a query, before a driver sees it.
func take(query url.Values, name string) string {
	defer query.Del(name)
	return query.Get(name)
}
