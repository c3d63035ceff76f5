package caller

import (
	"maps"
	"slices"
	"strings"
	"sync/atomic"
)

// A role is what a header or a cookie has to do with who is calling. A name that no list has
// is unknown, and counts unless there is a credential. So a name that is missing from a list
// costs a refusal, and the lists of what does not count have only what cannot name a caller.
type role uint8

const (
	unknown    role = iota
	credential      // proves who is calling
	identity        // says who is calling, or for whom
	incidental      // may differ between a caller's attempts
	hostName        // has the host that the caller asked for
	forwarded       // has that as a parameter
	signature       // names its key in a parameter
	cookies
)

// A phrase matches anywhere in a name that is in lower case, and has hyphens between its words and
// at both ends. A phrase that begins with "^" must match at the start, and one with "$" at the end.
type phrases []string

func (ps phrases) match(name string) bool {
	return slices.ContainsFunc(ps, func(p string) bool { return strings.Contains(name, p) })
}

var exactRoles = map[string]role{
	"cookie": cookies, "forwarded": forwarded, "signature": signature, "signature-input": signature,
	":authority":     hostName,
	"mcp-session-id": incidental, // a client that reconnects gets another
}

// headerRoles are tried in order: X-Auth-Timestamp is no credential, and Cf-Access-Client-Id is no CDN's noise.
var headerRoles = []struct {
	role role
	phrases
}{
	{incidental, phrases{
		"-idempotency-", "-user-agent-", "-websocket-", "^-sec-", "^-mcp-param-", "-telemetry-",
		"-trace-", "traceparent", "tracestate", "traceid", "-span-", "spanid", "-request-id-", "requestid", "-correlation-", "-invocation-id-",
		"-timestamp-", "-time-$", "-date-$", "-nonce-", "-signature-", "-sig-$", "-hmac-", "-ip-$", "-port-$",
		"^-x-vercel-oidc-token-$", "-cloudtasks-", // the platform's own, whoever calls
	}},
	{unknown, phrases{"csrf", "xsrf"}}, // it may be all that an anonymous page has
	{hostName, phrases{"-host-$"}},
	{credential, phrases{
		"authorization", "-auth-$", "token", "jwt", "apikey", "-api-key-", "-access-key-", "-auth-key-", "-subscription-key-", "secret", "password", "credential",
	}},
	{identity, phrases{
		"auth", "key-", "session", "assertion", "cert", "-dn-", "oidc", "saml", "claim", "identity", "principal", "subject", "-sub-", "-uid-", "login", "email",
		"user", "account", "tenant", "-org", "customer", "consumer", "member", "owner", "-role", "-group", "-team", "project", "workspace", "company", "business",
		"merchant", "seller", "-shop-", "-store-", "partner", "profile", "realm", "namespace", "subscription", "-context-", "-actor-", "caller",
		"admin", "employee", "mailbox", "domain", "openid", "telegram", "-scope-", "-psu-", "-prefix-",
		"behalf", "impersonat", "-as-", "-sudo-", "-client-id-", "clientid", "-app-id-", "-application-id-", "-agent-id-", "-site-id-",
	}},
	{incidental, phrases{
		// HTTP itself, and the protocols on it.
		"^-accept-", "^-content-", "^-connection-", "^-keep-alive-", "^-proxy-connection-", "^-te-$", "^-trailer-", "^-transfer-encoding-", "^-upgrade-", "^-http2-settings-",
		"^-expect-", "^-cache-control-", "^-pragma-", "^-priority-", "^-origin-$", "^-referer-", "^-dnt-", "^-early-data-", "-digest-", "^-dpop-",
		"^-grpc-encoding-", "^-grpc-accept-", "^-grpc-tags-", "^-x-grpc-web-", "^-connect-protocol-", "^-connect-content-", "^-connect-accept-",
		"^-mcp-", "^-last-event-id-",
		// Retries, tracing and what SDKs say of themselves.
		"retry", "retrie", "attempt", "redeliver", "-timeout-", "-deadline-", "^-baggage-", "-b3-", "-datadog-", "newrelic", "-instana-", "dynatrace", "^-sw8-", "^-ot-",
		"-stainless-", "-sdk-", "-goog-api-client-", "-request-start-", "-queue-start-", "-triggered-at-", "-transmission-id-",
		// Proxies and CDNs.
		"^-via-", "-forwarded-", "^-x-original-", "-envoy-", "^-l5d-", "^-cf-", "^-cdn-", "cloudfront", "-amz-cf-", "fastly", "akamai", "^-x-azure-", "^-x-fd-", "^-x-arr-",
		"-vercel-", "^-fly-", "^-x-nf-", "^-x-varnish-", "^-x-timer-", "^-x-scheme-", "-poolstack-",
	}},
}

// incidentalCookies begin the names of the cookies of analytics, consent banners, bot checks and load balancers.
var incidentalCookies = phrases{
	"^-ga-", "^-gid-", "^-gat-", "^-gac-", "^-gcl-", "^-utm", "^-fbp-", "^-fbc-", "^-hjsession", "^-hj-", "^-uetsid-", "^-uetvid-", "^-clck-", "^-clsk-", "^-ttp-",
	"^-ajs-", "^-amp-", "^-amplitude-", "-mixpanel-$", "-posthog-$", "^-pk-id-", "^-pk-ses-", "^-hstc-", "^-hssc-", "^-hssrc-", "^-hubspotutk-", "^-intercom-", "^-dd-s-",
	"^-ai-session-$", "^-ai-user-$", "^-optimizely", "^-optanon", "^-stripe-mid-", "^-stripe-sid-",
	"^-cf-bm-", "^-cflb-", "^-cfuvid-", "^-cfruid-", "^-cf-clearance-", "^-ak-bmsc-", "^-bm-s", "^-abck-", "^-incap-ses-", "^-visid-incap-", "^-datadome-",
	"^-awsalb", "^-awselb-$", "^-gclb-", "^-gcilb-", "^-arraffinity", "^-applicationgatewayaffinity", "^-bigipserver", "^-serverid-$", "^-ingresscookie-", "^-route-$",
}

var credentialCookies = phrases{"sess", "sid-", "auth", "jwt", "access-token"}

// words returns a name in the form that phrases match.
func words(name string) string {
	split := strings.FieldsFunc(strings.ToLower(name), func(c rune) bool { return c == '-' || c == '_' || c == '.' })
	return "^-" + strings.Join(split, "-") + "-$"
}

func judgeHeader(name string) role {
	if r, ok := exactRoles[strings.ToLower(name)]; ok {
		return r
	}
	name = words(name)
	for _, list := range headerRoles {
		if list.match(name) {
			return list.role
		}
	}
	return unknown
}

// judgeCookie knows no unknown cookie, as a session's can have any name.
func judgeCookie(name string) role {
	switch name = words(name); {
	case incidentalCookies.match(name):
		return incidental
	case credentialCookies.match(name):
		return credential
	}
	return identity
}

// A memo keeps the roles of the first names that it meets, since judging one takes a microsecond.
type memo struct {
	judge func(string) role
	known atomic.Pointer[map[string]role]
}

const maxMemoNames, maxMemoNameBytes = 1024, 64

var headerMemo, cookieMemo = memo{judge: judgeHeader}, memo{judge: judgeCookie}

func (m *memo) roleOf(name string) role {
	var known map[string]role
	if p := m.known.Load(); p != nil {
		known = *p
	}
	r, ok := known[name]
	if ok {
		return r
	}
	if r = m.judge(name); len(known) < maxMemoNames && len(name) <= maxMemoNameBytes {
		more := make(map[string]role, len(known)+1)
		maps.Copy(more, known)
		more[strings.Clone(name)] = r
		m.known.Store(&more) // a name that a race drops is judged again
	}
	return r
}
