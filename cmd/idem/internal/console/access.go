package console

import (
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
)

// No page has a script, and so none may run.
const contentPolicy = "default-src 'none'; style-src 'self'; img-src 'self'; frame-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"

// ownSite refuses requests for another Host, and those that another site makes.
// A link from elsewhere may still be followed, as a sign-in proxy and a chat both need.
func (c *Console) ownSite(next http.Handler) http.Handler {
	origins := http.NewCrossOriginProtection()
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h := w.Header()
		h.Set("Content-Security-Policy", contentPolicy)
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Referrer-Policy", "same-origin")
		h.Set("Cross-Origin-Opener-Policy", "same-origin")
		h.Set("Cache-Control", "no-store")
		site := r.Header.Get("Sec-Fetch-Site")
		embedded := (site == "cross-site" || site == "same-site") && r.Header.Get("Sec-Fetch-Dest") != "document"
		switch {
		case !c.ownHost(r):
			http.Error(w, fmt.Sprintf("This console does not answer to %.256q. If it should, start it with --host.", r.Host), http.StatusMisdirectedRequest)
		case embedded || origins.Check(r) != nil:
			http.Error(w, "This console refuses requests from another site.", http.StatusForbidden)
		default:
			next.ServeHTTP(w, r)
		}
	})
}

// ownHost ignores the port, which a tunnel changes.
func (c *Console) ownHost(r *http.Request) bool {
	name := (&url.URL{Host: r.Host}).Hostname()
	if ip := net.ParseIP(name); ip != nil {
		if local, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr); ip.IsLoopback() || ok && ip.Equal(local.IP) {
			return true
		}
	}
	is := func(host string) bool { return strings.EqualFold(host, name) }
	return name != "" && (is("localhost") || slices.ContainsFunc(c.cfg.Hosts, is))
}

// user returns the name that the sign-in proxy gave. Of two, one may be the caller's own, so neither counts.
func (c *Console) user(r *http.Request) string {
	if names := r.Header.Values(c.cfg.UserHeader); len(names) == 1 {
		return strings.TrimSpace(names[0])
	}
	return ""
}

func (c *Console) signedIn(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case c.cfg.UserHeader != "" && c.user(r) == "":
			c.fail(c.newVisit(w, r), refusal{http.StatusForbidden, "The request does not name one user. Open the console through its sign-in proxy."})
		case c.cfg.Token == "":
			next.ServeHTTP(w, r)
		case r.Method == http.MethodGet && r.URL.Query().Has("token"):
			c.signIn(w, r)
		case c.hasToken(r):
			next.ServeHTTP(w, r)
		default:
			c.askForToken(w, r, "")
		}
	})
}

func (c *Console) hasToken(r *http.Request) bool {
	if token, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer "); ok && c.isToken(digest(token)) {
		return true
	}
	return slices.ContainsFunc(r.CookiesNamed(cookieName(r)), func(cookie *http.Cookie) bool { return c.isToken(cookie.Value) })
}

func (c *Console) isToken(digested string) bool {
	return subtle.ConstantTimeCompare([]byte(digested), []byte(digest(c.cfg.Token))) == 1
}

// digest fits any token in a cookie, and gives all one length.
func digest(token string) string {
	sum := sha256.Sum256([]byte(token))
	return hex.EncodeToString(sum[:])
}

// cookieName keeps two consoles on one machine from signing each other out.
func cookieName(r *http.Request) string {
	return "idem_console" + (&url.URL{Host: r.Host}).Port()
}

// signIn trades the token for a cookie, and takes it out of the address bar.
func (c *Console) signIn(w http.ResponseWriter, r *http.Request) {
	digested := digest(strings.TrimSpace(r.FormValue("token")))
	if c.cfg.Token == "" || !c.isToken(digested) {
		c.askForToken(w, r, "That is not this console's token.")
		return
	}
	http.SetCookie(w, &http.Cookie{
		Name: cookieName(r), Value: digested, Path: "/", HttpOnly: true, SameSite: http.SameSiteLaxMode,
		Secure: r.Header.Get("X-Forwarded-Proto") == "https",
	})
	http.Redirect(w, r, wantedPage(r), http.StatusSeeOther)
}

// wantedPage is the address that someone asked for before they had signed in. It is always one of this console's.
func wantedPage(r *http.Request) string {
	wanted := r.URL
	if r.URL.Path == "/sign-in" {
		var err error
		if wanted, err = url.Parse(r.PostFormValue("next")); err != nil || wanted.Path == "/sign-in" {
			return "/"
		}
	}
	query := wanted.Query()
	query.Del("token")
	return (&url.URL{Path: path.Join("/", wanted.Path), RawQuery: query.Encode()}).String()
}

func (c *Console) askForToken(w http.ResponseWriter, r *http.Request, problem string) {
	w.Header().Set("WWW-Authenticate", "Bearer")
	v := c.newVisit(w, r)
	if v.wantsJSON() {
		c.fail(v, refusal{http.StatusUnauthorized, "Send the console's token, as Authorization: Bearer TOKEN."})
		return
	}
	v.Title = "Sign in"
	if err := render(v, http.StatusUnauthorized, "sign-in", struct{ Problem, Next string }{problem, wantedPage(r)}); err != nil {
		c.fail(v, err)
	}
}
