package config_test

import (
	"errors"
	"os"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/internal/effect/lookup"
)

const everything = `scope: {header: x-tenant-id}
routes:
  - match: /v1/orders/{id}
    methods: [PUT, DELETE]
    scope: {header: X-User, trusted: true}
    header: X-Request-Id
    required: true
    labels: [sku]
    fingerprint: raw
    effect: {409: none, 5xx: unknown}
    reconcile: {get: "/v1/orders?id={id}", absent: [404, 410], list: data, where: {item.sku: sku}, more: next, status: 201}
    read_before_write: true
    ttl: 1d12h
    wait: 0
    timeout: 90s
    max_request_bytes: 64KiB
    max_response_bytes: 100
  - match: GET /pay
    intent: {name: pay, fields: [a], headers: [X-Task], ignore: [b]}
    ttl: 0.5d
`

func TestEverySettingIsRead(t *testing.T) {
	c, err := config.Parse("idem.yaml", []byte(everything))
	require.NoError(t, err)
	assert.Equal(t, []config.Route{{
		Line: 3, Match: "/v1/orders/{id}", Methods: []string{"PUT", "DELETE"},
		Pattern: config.Pattern{Segments: []config.Segment{{Text: "v1"}, {Text: "orders"}, {Kind: config.Wildcard, Text: "id"}}},
		Scope:   config.Scope{Header: "X-User", Trusted: true}, Header: "X-Request-Id", Required: true,
		Labels: []string{"sku"}, RawFingerprint: true,
		Effects: config.Effects{409: idempotency.EffectNone, 5: idempotency.EffectUnknown},
		Reconcile: &config.Reconcile{
			Get: "/v1/orders?id={id}", Absent: []int{404, 410}, List: "data", More: "next", Status: 201,
			Where: []lookup.Condition{{Item: "item.sku", Field: "sku"}},
		},
		ReadBeforeWrite: true, TTL: 36 * time.Hour, Wait: -1, Timeout: 90 * time.Second, MaxRequestBytes: 64 << 10, MaxResponseBytes: 100,
	}, {
		Line: 18, Match: "GET /pay", Methods: []string{"GET", "HEAD"},
		Pattern: config.Pattern{Method: "GET", Segments: []config.Segment{{Text: "pay"}}},
		Scope:   config.Scope{Header: "X-Tenant-Id"}, TTL: 12 * time.Hour,
		Intent: &idempotency.Intent{Name: "pay", Fields: []string{"a"}, Headers: []string{"X-Task"}, Ignore: []string{"b"}},
	}}, c.Routes)
}

func TestEachMistakeIsReportedOnceWithItsLine(t *testing.T) {
	const route = "scope: single\nroutes:\n  - match: POST /a\n    "
	const lookUp = route + "intent: {fields: [invoice]}\n    labels: [amount]\n    reconcile: "
	for file, want := range map[string]string{
		"# nothing":                         `f:1: the file has no settings`,
		"scope: single\n---\nscope: single": `f:2: a second document`,
		"scope: single\n\troutes: []":       `f:2: not valid YAML`,
		"- a":                               `f:1: want a mapping, but got a list`,
		"scope: single\nrutes: []":          `f:2: unknown setting "rutes"`,
		"scope: single\nscope: single":      `f:2: "scope" is given twice, first on line 1`,
		"scope: tenant":                     `f:1: scope: want single or`,
		"scope: {trusted: true}":            `f:1: scope: needs a header`,
		"scope: {header: a b}":              `f:1: scope.header: want the name of a header`,
		"routes: {}":                        `f:1: routes: want a list`,
		"routes:\n- ttl: 1h":                `f:2: a route needs a match`,
		"routes:\n- match: POST /{a":        `f:2: match: parsing`,
		"routes:\n- match: post /a":         `upper case`,
		"routes:\n- match: POST v1/a":       `only the host v1`,
		"routes:\n- match: POST /a/:id":     `write a wildcard as {name}`,
		"routes:\n- match: POST /a?b=c":     `has a query`,
		"routes:\n- match: /a//b":           `has an empty`,

		"routes:\n- match: /a\n  intent: {}":                            `f:3: intent: needs a scope`,
		"routes:\n- match: /a\n  methods: []":                           `f:3: methods: is empty`,
		"routes:\n- match: /a/{x}\n- match: /{y}/b":                     `f:3: match: "/{y}/b" conflicts with "/a/{x}" on line 2`,
		route + "methods: [PUT]":                                        `f:4: methods: match already names`,
		route + "ttl: 30":                                               `f:4: ttl: want a duration`,
		route + "ttl: -1h":                                              `f:4: ttl: want a duration`,
		route + "ttl: 999999d":                                          `f:4: ttl: want a duration`,
		route + "required: yes":                                         `f:4: required: want true or false`,
		route + "max_response_bytes: 1GiB":                              `f:4: max_response_bytes: want a size`,
		route + "intent:":                                               `f:4: intent: want {fields`,
		route + "intent: {fields: invoice}":                             `f:4: intent.fields: want a list`,
		route + "intent: {fields: [a], ignore: [a]}":                    `f:4: intent.fields: has "a" and ignore has "a"`,
		route + "intent: {}\n    fingerprint: raw":                      `f:5: fingerprint: cannot go with intent`,
		route + "labels: [a..b]":                                        `f:4: labels: has "a..b"`,
		route + "effect: {6xx: none}":                                   `f:4: effect.6xx: want a status`,
		route + "effect: {500: retry}":                                  `f:4: effect.500: want done, none or unknown`,
		route + "effect: {2xx: none}":                                   `a success cannot mean none`,
		route + "read_before_write: true":                               `f:4: read_before_write: needs reconcile`,
		lookUp + `{get: "/a/{invoice}", found: id}`:                     `f:6: reconcile: needs a way to tell`,
		lookUp + `{found: id, absent: 404}`:                             `needs get`,
		lookUp + `{get: /a, found: id, absent: 404}`:                    `names no field`,
		lookUp + `{get: "/a/{invoce}", found: id, absent: 404}`:         `f:6: reconcile.get: "invoce" is not one of the intent's fields`,
		lookUp + `{get: /a, list: ., more: none, where: {n: amount}}`:   `"amount" is not one of the intent's fields`,
		lookUp + `{get: "//host/{invoice}", found: id, absent: 404}`:    `want an escaped path`,
		lookUp + `{get: "http://h/{invoice}", found: id, absent: 404}`:  `want an escaped path`,
		lookUp + `{get: "/{invoice}", found: id, absent: 404, more: m}`: `reconcile.more: needs list`,
		lookUp + `{get: "/{invoice}", found: id, absent: []}`:           `want a status`,
		lookUp + `{get: "/{invoice}", found: id, absent: 200}`:          `cannot mean absent`,
		lookUp + `{get: "/{invoice}", found: id, absent: 302}`:          `cannot mean absent`,
		lookUp + `{get: "/{invoice}", found: id, absent: 401}`:          `cannot mean absent`,
		lookUp + `{get: "/{invoice}", found: id, absent: [404, 403]}`:   `cannot mean absent`,
		lookUp + `{get: "/{invoice}", found: id, absent: 429}`:          `cannot mean absent`,
		lookUp + `{get: "/{invoice}", found: id, absent: 503}`:          `cannot mean absent`,
	} {
		_, err := config.Parse("f", []byte(file))
		if assert.ErrorContains(t, err, want, file) {
			assert.Len(t, err, 1, file)
		}
	}
}

func TestAllMistakesAreReportedInOrder(t *testing.T) {
	_, err := config.Parse("f", []byte("routes:\n- intent: {}\n  match: /a\n  ttl: soon\n- mach: /b\nport: 1"))
	mistakes, _ := errors.AsType[config.MistakesError](err)
	var lines []int
	for _, m := range mistakes {
		lines = append(lines, m.Line)
	}
	assert.Equal(t, []int{2, 4, 5, 5, 6}, lines)
}

func TestAClassLeavesTheProxysOwnStatusesAlone(t *testing.T) {
	effects := config.Effects{5: idempotency.EffectNone, 504: idempotency.EffectDone}
	for status, want := range map[int]idempotency.Effect{
		200: 0, 401: idempotency.EffectNone, 500: idempotency.EffectNone, 502: idempotency.EffectUnknown, 504: idempotency.EffectDone,
	} {
		assert.Equal(t, want, effects.Of(status), status)
	}
}

func TestTheManualsExamplesAreValid(t *testing.T) {
	page, err := os.ReadFile("../../../../docs/config.md")
	require.NoError(t, err)
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(page, -1)
	require.NotEmpty(t, examples)
	for _, example := range examples {
		_, err := config.Parse("config.md", example[1])
		assert.NoError(t, err)
	}
}

func FuzzEveryMistakeHasALine(f *testing.F) {
	f.Add(everything)
	f.Add("routes: &a [*a, {match: *a, <<: *a}]")
	f.Fuzz(func(t *testing.T, file string) {
		_, err := config.Parse("f", []byte(file))
		mistakes, _ := errors.AsType[config.MistakesError](err)
		for _, m := range mistakes {
			assert.Positive(t, m.Line, m.Message)
		}
	})
}
