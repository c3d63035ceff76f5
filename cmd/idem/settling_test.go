//go:build unix

package main_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

var recordID = regexp.MustCompile("[0-9a-f]{32}")

func TestEachJournalNamesWhoResolved(t *testing.T) {
	t.Parallel()
	for name, settings := range map[string]func(*testing.T) []string{
		"file":     func(*testing.T) []string { return []string{"IDEM_JOURNAL=file:journal.jsonl"} },
		"sqlite":   func(*testing.T) []string { return nil },
		"postgres": func(t *testing.T) []string { return []string{"IDEM_STORE=" + testenv.StartPostgres(t).URL} },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir, env := t.TempDir(), settings(t)
			idem := testenv.StartIdemWithEnv(t, dir, env, "proxy", "--upstream", newBank(t).URL)
			resolve := func(invoice string, flags ...string) (id string) {
				require.Equal(t, "500 outcome_unknown", payKeyed(idem, invoice, "drop"))
				id = recordID.FindString(runWithKeys(t, dir, env, "list", "--json"))
				runWithKeys(t, dir, env, append([]string{"resolve", id, "--reason", "seen"}, flags...)...)
				return id
			}
			id := resolve("A-7", "--happened", "--by", `Zoë "Z" <z@example.com>`)
			assert.Contains(t, runWithKeys(t, dir, env, "show", id), `by Zoë "Z" <z@example.com>, reason: seen`)
			assert.Regexp(t, `"by": ?"Zoë \\"Z\\" `, runWithKeys(t, dir, env, "show", id, "--json"))

			assert.Regexp(t, `by \S.*, reason: seen`, runWithKeys(t, dir, env, "show", resolve("A-8", "--did-not-happen")))
			if name == "file" {
				text, err := os.ReadFile(filepath.Join(dir, "journal.jsonl"))
				require.NoError(t, err)
				assert.Equal(t, 2, strings.Count(string(text), `"by":`), "only resolutions name anyone")
			}
		})
	}
}

func TestLabelsShowWhatAnUnknownWriteAskedFor(t *testing.T) {
	t.Parallel()
	upstream := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }))
	t.Cleanup(upstream.Close)
	args := fmt.Sprintf(`{"to":"ana@example.com","copies":2,"api_key":"hunter2","text":%q}`, strings.Repeat("prose ", 50))
	for command, c := range map[string]struct{ config, body string }{
		"proxy": {`routes: [{match: "POST /", labels: [to, copies]}]`, args},
		"mcp": {
			`tools: {send: {guard: always, labels: [to, copies]}}`,
			`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"send","arguments":` + args + `}}`,
		},
	} {
		t.Run(command, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			require.NoError(t, os.WriteFile(filepath.Join(dir, "idem.yaml"), []byte(c.config), 0o600))
			assert.Contains(t, runWithKeys(t, dir, nil, "check", "--config", "idem.yaml"), "is valid")
			idem := testenv.StartIdem(t, dir, command, "--upstream", upstream.URL, "--config", "idem.yaml")
			assert.Contains(t, callProxy("POST", idem.URL, c.body, "Idempotency-Key: k",
				"Content-Type: application/json", "Accept: application/json, text/event-stream"), "unknown")

			list := runWithKeys(t, dir, nil, "list")
			for _, shown := range []string{list, runWithKeys(t, dir, nil, "find", "copies=2")} {
				assert.Contains(t, shown, "to=ana@example.com")
				assert.NotRegexp(t, "hunter2|api_key|prose", shown)
			}
		})
	}
}
