package idempotency_test

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency"
)

// sentWith builds a request from lines of "Name: value". The names Host and Certificate set those.
func sentWith(lines ...string) *http.Request {
	r := pay()
	for _, line := range lines {
		switch name, value, _ := strings.Cut(line, ": "); name {
		case "Host":
			r.Host = value
		case "Certificate":
			r.TLS = &tls.ConnectionState{PeerCertificates: []*x509.Certificate{{Raw: []byte(value)}}}
		default:
			r.Header.Add(name, value)
		}
	}
	return r
}

// differing sends two requests whose line has 1111 and 2222 in place of its #.
func differing(t *testing.T, route idempotency.Route, shared []string, line string) (second answer, log string) {
	var book logBook
	h := newGuard(t, memory(), idempotency.Config{Logger: book.logger()}).Middleware(route)(&backend{})
	serve(h, sentWith(append(slices.Clip(shared), strings.ReplaceAll(line, "#", "1111"))...))
	return serve(h, sentWith(append(slices.Clip(shared), strings.ReplaceAll(line, "#", "2222"))...)), book.String()
}

var sharedCredentials = [][]string{nil, {"Authorization: Bearer gateway"}, {"X-Api-Key: ios-app"}, {"Certificate: the ingress's"}}

func TestWithoutAScopeNobodyGetsAnothersResponse(t *testing.T) {
	for _, shared := range sharedCredentials {
		for _, line := range []string{
			"X-Auth-Token: #", "Private-Token: #", "Apikey: #", "X-Shopify-Access-Token: #", "Ocp-Apim-Subscription-Key: #", "X-Goog-Api-Key: #", "X_auth_token: #",
			"X-User-Id: #", "Stripe-Account: #", "Stripe-Context: #", "Openai-Organization: #", "X-Tenant: #", "Remote-User: #", "Impersonate-User: #",
			"X-Forwarded-User: #", "X-Forwarded-Email: #", "X-Forwarded-Client-Cert: #", "Cf-Access-Authenticated-User-Email: #", "Cf-Access-Client-Id: #",
			"X-Amzn-Oidc-Identity: #", "X-Ms-Client-Principal-Id: #", "X-Consumer-Id: #", "X-Hasura-User-Id: #", "X-Shopify-Shop-Domain: #", "Grpc-Metadata-Authorization: #",
			"X-Arr-Clientcert: #", "X-Amzn-Mtls-Clientcert: #", "X-Scope-Orgid: #", "X-Anchormailbox: #", "Psu-Id: #", "X-Forwarded-Prefix: /#", "X-Envoy-Original-Host: t#.shop.test",
			"Cookie: session=#", "Cookie: _ga=1; who=#", "Cookie: _shop_session=#", "Cookie: #",
			"Host: t#.shop.test", "X-Forwarded-Host: t#.shop.test", `Forwarded: for=10.0.0.1;host="t#.shop.test"`, `Signature-Input: s=("@path");keyid="#"`,
		} {
			second, log := differing(t, idempotency.Route{}, shared, line)
			assert.Equal(t, "caller_mismatch", second.header.Get("Idempotency-Error"), "%s beside %v", line, shared)
			assert.Contains(t, second.body, "do not take a new key")
			name, _, _ := strings.Cut(line, ":")
			assert.Regexp(t, "(?i)Scope.*differ in "+name, log)
			assert.NotRegexp(t, "differ in.*(1111|2222)", log)
		}
	}
}

func TestWhatChangesWithEachAttemptRefusesNoRetry(t *testing.T) {
	for _, shared := range sharedCredentials {
		for _, line := range []string{
			"Traceparent: #", "Baggage: #", "X-B3-Traceid: #", "X-Amzn-Trace-Id: #", "X-Cloud-Trace-Context: #", "Sentry-Trace: #", "X-Datadog-Parent-Id: #",
			"X-Request-Id: #", "X-Ms-Client-Request-Id: #", "X-Correlation-Id: #", "Amz-Sdk-Request: #", "X-Envoy-Attempt-Count: #", "X-Slack-Retry-Num: #",
			"X-Stainless-Retry-Count: #", "X-Stripe-Client-Telemetry: #", "X-Stripe-Client-User-Agent: #", "User-Agent: #", "Accept-Encoding: #", "Content-Length: #",
			"Cf-Ray: #", "Cf-Connecting-Ip: #", "X-Amz-Cf-Id: #", "X-Forwarded-For: #", "X-Real-Ip: #", "Via: #", "Forwarded: for=#;host=shop.test",
			"Webhook-Timestamp: #", "Webhook-Signature: #", "Stripe-Signature: #", "X-Hub-Signature-256: #", "X-Shopify-Hmac-Sha256: #", "Date: #",
			"X-Vercel-Oidc-Token: #", "X-Cloudtasks-Taskexecutioncount: #", "Upstash-Retried: #",
			"Cookie: session=a; _ga=#; _ga_X1=#; _gid=#; __cf_bm=#; _hjSession_1=#", "Cookie: AWSALB=#; AWSALBCORS=#; ARRAffinity=#",
			"Host: 10.0.0.#", "Host: [::#]:80", "Host: shop.test:#", "Host: localhost:#", "X-Forwarded-Host: 127.0.0.1:#",
		} {
			second, log := differing(t, idempotency.Route{}, shared, line)
			assert.True(t, second.replayed(), "%s beside %v: %s", line, shared, log)
		}
	}
}

func TestAnUnknownHeaderCountsUnlessACredentialSaysWhoIsCalling(t *testing.T) {
	for shared, replayed := range map[string]bool{
		"Authorization: Bearer a": true, "X-Auth-Token: a": true, "Cookie: session=a": true, "Badge: a": true,
		"Accept: */*": false, "Authorization:  ": false, "Cookie: theme=dark": false, "Certificate: the ingress's": false, "X-Tenant: a": false,
	} {
		for _, line := range []string{"X-Whom: #", "X-Csrf-Token: #"} {
			second, _ := differing(t, idempotency.Route{Credentials: []string{"badge"}}, []string{shared}, line)
			assert.Equal(t, replayed, second.replayed(), "%s beside %s", line, shared)
		}
	}
}

func TestAScopeOrVaryTakesAHeaderOutOfTheCaller(t *testing.T) {
	second, _ := differing(t, idempotency.Route{Scope: idempotency.SingleCaller}, nil, "Authorization: Bearer #")
	assert.True(t, second.replayed())
	second, _ = differing(t, idempotency.Route{Vary: []string{"Stripe-Account"}}, nil, "Stripe-Account: #")
	refused(t, second, 422, "request_mismatch")
}

func TestARefreshedTokenInTheQueryIsNotToldToTakeANewKey(t *testing.T) {
	h, _ := guardedBackend(t, idempotency.Route{}, nil)
	serve(h, post("/pay?access_token=old", "k", ""))
	assert.Contains(t, refused(t, serve(h, post("/pay?access_token=new", "k", "")), 422, "request_mismatch").Detail, "do not take a new key")
}

func TestTwoAPIsOnOneStoreRefuseEachOthersRecords(t *testing.T) {
	g, b := newGuard(t, memory(), idempotency.Config{}), &backend{}
	serve(g.Middleware(idempotency.Route{API: "bank", Scope: idempotency.SingleCaller})(b), pay())
	refused(t, serve(g.Middleware(idempotency.Route{API: "mail", Scope: idempotency.SingleCaller})(b), pay()), 409, "caller_mismatch")
}
