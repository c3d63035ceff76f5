package effect_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/effect"
)

func TestManualPrintsTheTable(t *testing.T) {
	var want strings.Builder
	for _, r := range effect.Table {
		var answers, fronts []string
		for _, status := range r.Statuses {
			answers = append(answers, map[bool]string{false: fmt.Sprint(status), true: "any other 4xx"}[status == 4])
		}
		for _, code := range r.Refusals {
			answers = append(answers, "`"+code+"`")
		}
		for _, code := range r.RPCCodes {
			answers = append(answers, fmt.Sprint(code))
		}
		for i, name := range []string{"middleware", "proxy", "intent", "MCP", "client", "intent with a look-up"} {
			if r.In&(1<<i) != 0 {
				fronts = append(fronts, name)
			}
		}
		effect := map[effect.Effect]string{effect.Done: "saved", effect.None: "**free**", effect.Unknown: "unknown"}[r.Effect]
		fmt.Fprintf(&want, "| %s | %s | %s | %s |\n", strings.Join(answers, ", "), strings.Join(fronts, ", "), effect, r.Why)
	}
	page, err := os.ReadFile("../../docs/guarantee.md")
	require.NoError(t, err)
	if !strings.Contains(string(page), "|---|\n"+want.String()) {
		t.Errorf("the table in docs/guarantee.md should begin with:\n%s", want.String())
	}
}

func TestManualPrintsWhatAFailureMeans(t *testing.T) {
	var want strings.Builder
	for _, r := range effect.Failures {
		is := map[effect.Effect]string{effect.Done: "saved", effect.None: "**free**", effect.Unknown: "unknown"}[r.Effect]
		fmt.Fprintf(&want, "| %s | %s | %s |\n", r.When, is, r.Why)
	}
	page, err := os.ReadFile("../../docs/guarantee.md")
	require.NoError(t, err)
	if !strings.Contains(string(page), "|---|\n"+want.String()) {
		t.Errorf("the table of failures in docs/guarantee.md should be:\n%s", want.String())
	}
}

func TestFirstRuleThatAppliesCounts(t *testing.T) {
	for _, tc := range []struct {
		in      effect.Front
		status  int
		refusal string
		want    effect.Effect
	}{
		{effect.Middleware, 400, "", 0},
		{effect.Middleware | effect.Intent, 400, "", effect.None},
		{effect.Middleware | effect.Intent, 409, "", effect.Done},
		{effect.Middleware | effect.Intent, 499, "", effect.Unknown},
		{effect.Proxy, 425, "", effect.None},
		{effect.Proxy, 502, "", effect.Unknown},
		{effect.Proxy, 502, "upstream_unreachable", effect.None},
		{effect.Proxy, 200, "store_unavailable", 0},
		{effect.Client, 422, "request_mismatch", 0},
		{effect.Middleware | effect.Intent, 400, "a_newer_code", 0},
	} {
		assert.Equal(t, tc.want, effect.OfResponse(tc.in, tc.status, tc.refusal), "%+v", tc)
	}
}
