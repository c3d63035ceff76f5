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

// An Upstream is the backend's URL.
type Upstream struct {
	url           *url.URL // without its user
	base          string   // its escaped path, without a final slash
	authorization string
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

// relocate keeps a redirect to the upstream itself from taking the client around the guard.
func (u *Upstream) relocate(resp *http.Response) error {
	location := resp.Header["Location"]
	if len(location) != 1 {
		return nil
	}
	for _, prefix := range [...]string{u.String(), u.base} {
		if rest, ok := strings.CutPrefix(location[0], prefix); ok && strings.HasPrefix(rest, "/") {
			// To a client, a second slash would start the name of a host.
			if prefix != "" {
				location[0] = "/" + strings.TrimLeft(rest, `/\`)
			}
			break
		}
	}
	return nil
}
