package intent_test

import (
	"net/url"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/identity/intent"
)

var waysToSendAValue = map[string]func(text string) sample{
	"form":             func(text string) sample { return form("payload=" + url.QueryEscape(text)) },
	"parsed form":      func(text string) sample { return form("payload=" + url.QueryEscape(text)).consumed() },
	"query":            func(text string) sample { return sample{}.ask("payload=" + url.QueryEscape(text)) },
	"multipart":        func(text string) sample { return parts("payload", text) },
	"parsed multipart": func(text string) sample { return parts("payload", text).consumed() },
}

func TestAPathReachesIntoTheJSONOfAFormsValue(t *testing.T) {
	for name, send := range waysToSendAValue {
		for _, fields := range [][]string{nil, {"payload.items.id"}} {
			spec := intent.Spec{Name: "approve", Fields: fields, Ignore: []string{"payload.click"}}
			derive := func(text string) intent.Identity {
				id, err := send(text).derive(spec)
				require.NoError(t, err, name)
				return id
			}
			first, retry := derive(`{"items":[{"id":"R-1"}],"sum":5,"click":1}`), derive(`{"click":2, "sum":5, "items":[{"id":"R-1"}]}`)
			assert.Equal(t, first.Key, retry.Key, name)
			assert.Equal(t, first.Params, retry.Params, name)
			assert.NotEqual(t, first.Key, derive(`{"items":[{"id":"R-2"}],"sum":5,"click":1}`).Key, name)
			assert.NotEqual(t, first.Params, derive(`{"items":[{"id":"R-1"}],"sum":7,"click":1}`).Params, name)

			spec.Ignore = nil // which is what ignoring it once came to
			before := derive(`{"items":[{"id":"R-1"}],"sum":5,"click":1}`)
			assert.Equal(t, &before, first.Former, name)
		}
	}
}

func TestAFieldInAFormsValueMustBeClear(t *testing.T) {
	for body, want := range map[string]string{
		`payload={"id":1}&payload={"id":2}`: "given twice",
		`payload={"id":1}&payload=x`:        "given twice",
		`payload={"id":1}&payload[id]=2`:    "given twice",
		`payload={"id":1,"id":2}`:           "given twice",
		`Payload={"id":1}`:                  "another letter case",
		`payload={"id":1`:                   "is missing",
	} {
		_, err := form(body).derive(intent.Spec{Name: "approve", Fields: []string{"payload.id"}})
		assert.ErrorContains(t, err, want, body)
	}
}
