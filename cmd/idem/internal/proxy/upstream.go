package proxy

import (
	"encoding/base64"
	"errors"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
)

// An Upstream is the backend's URL, and how it is reached.
type Upstream struct {
	url           *url.URL // without its user
	base          string   // its escaped path, without a final slash
	authorization string

	// NewConnections gives each guarded write a connection of its own.
	NewConnections bool

	preserveHost bool
}

// ParseUpstream reads an http or https URL. Its errors do not quote it.
func ParseUpstream(s string) (*Upstream, error) {
	if scheme, _, _ := strings.Cut(strings.ToLower(s), "://"); scheme != "http" && scheme != "https" {
		return nil, errors.New("want a URL such as http://127.0.0.1:9000")
	}
	// Where an "@" comes after the host, part of a password has been taken for that.
	u, err := url.Parse(s)
	if err != nil || u.Hostname() == "" || strings.Contains(s, "#") || strings.Contains(u.EscapedPath()+u.RawQuery, "@") {
		return nil, errors.New("not a valid URL; percent-encode any @ : / ? # or % in its password, and any @ after its host")
	}
	up := &Upstream{url: u, base: strings.TrimSuffix(u.EscapedPath(), "/")}
	if u.User != nil {
		password, _ := u.User.Password()
		up.authorization = "Basic " + base64.StdEncoding.EncodeToString([]byte(u.User.Username()+":"+password))
		u.User = nil
	}
	return up, nil
}

// String leaves out the user, the password and the query.
func (u *Upstream) String() string { return u.url.Scheme + "://" + u.url.Host + u.base }

// Rewrite addresses a request to the upstream, under its base path. It is a
// [httputil.ReverseProxy.Rewrite].
func (u *Upstream) Rewrite(pr *httputil.ProxyRequest) {
	in, out := pr.In, pr.Out
	out.URL.RawQuery = in.URL.RawQuery // with what ReverseProxy could not parse
	pr.SetURL(u.url)
	if u.preserveHost {
		out.Host = in.Host
	}
	if u.authorization != "" && len(out.Header["Authorization"]) == 0 {
		out.Header["Authorization"] = []string{u.authorization}
	}

	// What a gateway in front has said of the client stands.
	client, _, _ := net.SplitHostPort(in.RemoteAddr)
	if before := in.Header["X-Forwarded-For"]; len(before) > 0 {
		client = strings.Join(before, ", ") + ", " + client
	}
	ours := []string{client, in.Host, "http"}
	out.Header["X-Forwarded-For"], out.Header["X-Forwarded-Host"], out.Header["X-Forwarded-Proto"] = ours[:1:1], ours[1:2:2], ours[2:]
	for _, name := range [...]string{"Forwarded", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values := in.Header[name]; len(values) > 0 {
			out.Header[name] = values
		}
	}
}

// locationHeaders hold a URL that a client goes on to, in canonical form.
var locationHeaders = []string{"Location", "Content-Location", "Operation-Location", "Resource-Location", "Azure-Asyncoperation"}

// relocate keeps a URL of the upstream itself from taking the client around the guard.
func (u *Upstream) relocate(resp *http.Response) error {
	for _, name := range locationHeaders {
		if values := resp.Header[name]; len(values) == 1 {
			values[0] = u.throughProxy(values[0], resp.Request.Host)
		}
	}
	return nil
}

// throughProxy returns the proxy's path for a URL of the upstream, and any other URL as it is.
func (u *Upstream) throughProxy(location, sentHost string) string {
	prefixes := []string{u.String()}
	if u.base != "" {
		prefixes = append(prefixes, u.base)
		if u.preserveHost { // the upstream puts its base path after the proxy's name
			prefixes = append(prefixes, "http://"+sentHost+u.base, "https://"+sentHost+u.base)
		}
	}
	for _, prefix := range prefixes {
		if rest, ok := strings.CutPrefix(location, prefix); ok && strings.HasPrefix(rest, "/") {
			// To a client, a second slash would start the name of a host.
			return "/" + strings.TrimLeft(rest, `/\`)
		}
	}
	return location
}
