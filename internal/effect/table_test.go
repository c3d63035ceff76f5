package effect_test

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/effect"
)

var outcomes = map[effect.Effect]string{effect.Done: "saved", effect.None: "**free**", effect.Unknown: "unknown"}

func readPage(t *testing.T, name string) string {
	t.Helper()
	page, err := os.ReadFile("../../docs/" + name)
	require.NoError(t, err)
	return string(page)
}

// answersOf returns a rule's statuses and codes as the manual writes them.
func answersOf(r effect.Rule) (answers []string) {
	for _, status := range r.Statuses {
		if status == 4 {
			answers = append(answers, "any other 4xx")
		} else {
			answers = append(answers, fmt.Sprint(status))
		}
	}
	for _, code := range r.Refusals {
		answers = append(answers, "`"+code+"`")
	}
	for _, code := range r.RPCCodes {
		answers = append(answers, fmt.Sprint(code))
	}
	return answers
}

func assertTableBegins(t *testing.T, page, rows string) {
	t.Helper()
	require.NotEmpty(t, rows)
	if !strings.Contains(readPage(t, page), "|---|\n"+rows) {
		t.Errorf("a table in docs/%s should begin with:\n%s", page, rows)
	}
}

func TestManualPrintsTheRulesOfTheMiddleware(t *testing.T) {
	var statuses, refusals, underIntent strings.Builder
	for _, r := range effect.Table {
		answers := strings.Join(answersOf(r), ", ")
		table := &underIntent
		switch {
		case r.In&effect.Middleware != 0 && len(r.Refusals) > 0:
			table = &refusals
		case r.In&effect.Middleware != 0:
			table = &statuses
		case r.In&effect.Intent != 0:
		case r.In&effect.IntentWithLookUp != 0:
			answers += ", on a route with a look-up"
		default:
			continue
		}
		fmt.Fprintf(table, "| %s | %s | %s |\n", answers, outcomes[r.Effect], r.Why)
	}
	assertTableBegins(t, "guarantee.md", statuses.String())
	// The empty line ends a table, so these two can have no row that the code lacks.
	assertTableBegins(t, "guarantee.md", refusals.String()+"\n")
	assertTableBegins(t, "intents.md", underIntent.String()+"\n")
}

// These pages word their rows themselves, so only each answer and its outcome are checked.
func TestEachFrontsPageHasItsRules(t *testing.T) {
	for page, front := range map[string]effect.Front{"proxy.md": effect.Proxy, "mcp.md": effect.MCP, "client.md": effect.Client} {
		_, section, found := strings.Cut(readPage(t, page), "\n## What frees a key\n")
		require.True(t, found, "docs/%s lacks the heading", page)
		section, _, _ = strings.Cut(section, "\n## ")
		for _, r := range effect.Table {
			if r.In&front == 0 {
				continue
			}
			for _, answer := range answersOf(r) {
				row := regexp.MustCompile(`(?m)^\|[^|]* ` + regexp.QuoteMeta(answer) + `[ ,;][^|]*\| ` + regexp.QuoteMeta(outcomes[r.Effect]) + ` \|`)
				assert.True(t, row.MatchString(section), "docs/%s has no row in which %s is %s", page, answer, outcomes[r.Effect])
			}
		}
	}
}

func TestManualPrintsWhatAFailureMeans(t *testing.T) {
	var want strings.Builder
	for _, r := range effect.Failures {
		fmt.Fprintf(&want, "| %s | %s | %s |\n", r.When, outcomes[r.Effect], r.Why)
	}
	assertTableBegins(t, "guarantee.md", want.String()+"\n")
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
