package report_test

import (
	"fmt"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestNoSuggestionStopsReadingCallersKeys(t *testing.T) {
	keptForRetries := func(e *idempotency.Entry) { key(e.Shadow.Fields["bill"])(e) }
	for name, write := range map[string]func(*tape){
		"retries keep the key and change a field": func(j *tape) { j.agent(pay, reworded, keptForRetries) },
		"so do those of a tool":                   func(j *tape) { j.agent("pay", reworded, tool, keptForRetries) },
		"the key is in the body":                  func(j *tape) { j.agent(pay, []string{"idempotency_key"}) },
		"one caller sends a key": func(j *tape) {
			j.agent(pay, reworded)
			j.write(pay, fields{"bill": "x"}, key("1"))
		},
	} {
		var j tape
		write(&j)
		_, c := j.read(t)
		assert.Empty(t, ignored(c), name)
	}
}

func TestAnIntentNeedsAFieldThatNamesOneAction(t *testing.T) {
	retried := func(j *tape, operation, field string) {
		for i := range 40 {
			values := fields{field: fmt.Sprint(i), "on": "true"}
			if i%5 == 0 {
				j.write(operation, values, lost)
			}
			j.write(operation, values)
		}
	}
	for field, names := range map[string]bool{
		"invoice": true, "order_id": true, "payment.referenceNo": true,
		"device": false, "to": false, "customer_id": false, "order.total": false, "id": false, "secret_ref": false,
	} {
		var j tape
		retried(&j, pay, field)
		r, c := j.read(t)
		if names {
			assert.Equal(t, []string{field}, c.Routes[0].Intent.Fields)
			continue
		}
		assert.Empty(t, ignored(c), field)
		assert.Contains(t, r.Config(), "no field in common that names one action", field)
	}

	for says, more := range map[string]func(*tape){
		"no field in common":        func(j *tape) { j.write(pay, fields{"on": "true"}) },
		"does not name one action":  func(j *tape) { j.write(pay, fields{"order": "1", "on": "false"}) },
		`"POST /cancel" came later`: func(j *tape) { j.write("POST /cancel", fields{"order": "1"}) },
	} {
		var j tape
		retried(&j, pay, "order")
		more(&j)
		r, c := j.read(t)
		assert.Empty(t, ignored(c), says)
		assert.Contains(t, r.Config(), says)
	}

	var j tape
	retried(&j, "PATCH /orders", "order")
	r, c := j.read(t)
	assert.Empty(t, ignored(c))
	assert.Contains(t, r.Config(), "this method sets a state")
}

func TestARuleInForceRefusesRatherThanRepeatsAndSaysSo(t *testing.T) {
	var j tape
	j.agent(pay, reworded)
	r, c := j.read(t)
	route := c.Routes[0]
	assert.Equal(t, route.Scope.Of(httptest.NewRequest("POST", "http://a.test/", nil)), route.Scope.Of(httptest.NewRequest("POST", "http://b.test/", nil)))
	assert.True(t, route.Scope.BindsCredentials())
	assert.Zero(t, route.TTL, "a late retry is stopped too")
	assert.Contains(t, r.Config(), "\n    effect: {4xx: done}")
	for _, code := range []string{"intent_invalid", "request_mismatch", "caller_mismatch", "outcome_unknown"} {
		assert.Regexp(t, "# Will be refused: .*"+code, r.Config())
	}
}

func TestEachRefusalHasItsCauseAtItsRoute(t *testing.T) {
	var j tape
	derived := func(e *idempotency.Entry) { e.Shadow.KeyFrom = "intent" }
	j.write("POST /refunds", fields{"order": "1"}, key("1"), lost)
	j.write("POST /refunds", fields{"order": "1"}, key("1"), caller("refreshed"))
	j.write("POST /signups", nil, key("1"))
	j.write("POST /transfers", fields{"sent_at": "1"}, key("2"), lost)
	j.write("POST /transfers", fields{"sent_at": "2"}, key("2"))
	j.write(pay, fields{"sum": "1"}, key("3"), derived)
	j.write(pay, fields{"sum": "2"}, key("3"), derived)
	r, _ := j.read(t)
	want := map[string]string{
		"POST /refunds":   "caller_mismatch, the last at 2026-01-31T00:00:01Z. The key was first sent with other credentials",
		"POST /signups":   `another endpoint, such as "POST /refunds"`,
		"POST /transfers": "send a retry unchanged",
		pay:               "add it to `ignore`",
	}
	blocks := strings.Split(r.Config(), "\n\n")
	require.Len(t, blocks, len(want))
	for i, op := range r.Operations {
		require.Len(t, op.Causes, 1, op.Name)
		assert.Contains(t, op.Causes[0], want[op.Name])
		assert.Contains(t, op.Notes(), op.Causes[0])
		assert.Contains(t, blocks[i], "# Will be refused: "+op.Causes[0])
	}
}
