package cli_test

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/cli"
)

// runWithConfigs runs a command in a new directory that has good.yaml, loose.yaml and bad.yaml.
func runWithConfigs(t *testing.T, args ...string) (int, string) {
	t.Helper()
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("good.yaml", []byte(`scope: {header: X-Tenant}
routes:
  - match: POST /pay
    intent: {name: pay, fields: [invoice], ignore: [note]}
    reconcile: {get: "/pay/{invoice}", found: ., absent: 404}
`), 0o600))
	require.NoError(t, os.WriteFile("bad.yaml", []byte("routes:\n- match: /a\n  tll: 1h\n  intent: {}\n"), 0o600))
	require.NoError(t, os.WriteFile("loose.yaml", []byte(`scope: single
routes:
  - match: POST /pay
    intent: {fields: [supplier, invoice]}
    reconcile: {get: "/pay/{invoice}", found: ., absent: 404}
`), 0o600))
	var out strings.Builder
	return cli.Run(t.Context(), args, strings.NewReader(`{"invoice":"\u001b[2J"}`), &out, &out), out.String()
}

func TestProxyCommandsSayWhatTheyFound(t *testing.T) {
	const explain = "explain --config good.yaml "
	for _, tc := range []struct {
		args   string
		status int
		want   string
	}{
		{"check good.yaml", 0, "good.yaml is valid"},
		{"check --config good.yaml --json", 0, `"valid":true,"routes":1,"mistakes":\[\]`},
		{"check bad.yaml", 1, `^bad.yaml:3: unknown setting "tll".*\nbad.yaml:4: intent: needs a scope`},
		{"check bad.yaml --json", 1, `"valid":false.*"line":3.*"line":4`},
		{"check loose.yaml", 0, `^loose.yaml:5: warning: .*"supplier".*\nloose.yaml is valid`},
		{"check loose.yaml --json", 0, `"valid":true.*"warnings":\[\{.*"line":5`},
		{"proxy --upstream http://127.0.0.1:9 --listen 127.0.0.1 --config loose.yaml", 2, `WARN.*line=5.*supplier`},
		{explain + `POST /pay -H X-Tenant:a -d {"invoice":7.0}`, 1, `400 intent_invalid.*not spelled plainly`},
		{explain + "POST /pay?account=eu -H X-Tenant:a -d invoice=7", 0, `absent: .*"account".*forward_query`},
		{"check missing.yaml", 2, "missing.yaml"},
		{"check", 2, "name the file"},
		{explain + "POST /pay/ -H X-Tenant:a -d invoice=A-7", 0, `(?s)POST /pay \(line 3\).*intent1_.*invoice = A-7.*GET /pay/A-7`},
		{explain + "POST /pay -H X-Tenant:a -d @-", 0, `invoice = \\`},
		{explain + "POST /pay -H X-Tenant:a -d {}", 1, `400 intent_invalid.*"invoice" is missing`},
		{explain + "POST /pay -d invoice=A-7", 1, "X-Tenant says who the caller is"},
		{explain + "POST /other", 0, "passes through"},
		{"explain POST /other -H Idempotency-Key:k", 0, idempotency.RecordID("", "k").String()},
		{"explain POST other", 2, "path is not valid"},
		{"proxy", 2, "name the backend"},
		{"proxy http://me:hunter2@127.0.0.1", 2, "takes only flags"},
		{"proxy --upstream me:hunter2@127.0.0.1", 2, "--upstream: want a URL"},
		{"proxy --upstream http://127.0.0.1:9 --config bad.yaml", 2, "idem: bad.yaml:3: .*\nidem: bad.yaml:4: "},
		{"proxy --upstream http://127.0.0.1:9 --listen 127.0.0.1", 2, "--listen: "},
		{"proxy --upstream http://127.0.0.1:9 --listen 127.0.0.1 --shadow", 2, "WARN.*NOTHING IS GUARDED"},
		{"proxy --upstream http://127.0.0.1:9 --shadow --journal off", 2, "--journal is off"},
		{"proxy --help", 0, "Examples:"},
		{"check --help", 0, "Examples:"},
		{"explain --help", 0, "Examples:"},
	} {
		t.Run(tc.args, func(t *testing.T) {
			status, out := runWithConfigs(t, strings.Fields(tc.args)...)
			assert.Equal(t, tc.status, status)
			assert.Regexp(t, tc.want, out)
			assert.NotContains(t, out, "hunter2")
			assert.NoFileExists(t, "idem.db")
		})
	}
}

func TestExplainGivesTheKeyThatTheLibraryDerives(t *testing.T) {
	const body = `{"invoice":"A-7","note":"x"}`
	key, err := idempotency.IntentKey(idempotency.Intent{Name: "pay", Fields: []string{"invoice"}}, json.RawMessage(body))
	require.NoError(t, err)
	_, out := runWithConfigs(t, "explain", "--config", "good.yaml", "--json", "POST", "/pay", "-H", "X-Tenant: acme", "-d", body)
	assert.JSONEq(t, `{"route":"POST /pay","line":3,"guarded":true,"scope":"header X-Tenant, bound to credentials",
		"key_from":"intent","key":"`+key+`","id":"`+idempotency.RecordID("acme", key).String()+`",
		"operation":"pay","fields":{"invoice":"A-7"},"ignored":["note"],"look_up":"GET /pay/A-7"}`, out)
}

func TestNoErrorShowsAPassword(t *testing.T) {
	for _, password := range []string{"hunter2", `a "b@ hunter2`, "a\nhunter2", "hunter2" + strings.Repeat("x", 300)} {
		redis := "redis://:" + password + "@127.0.0.1:9"
		for _, args := range [][]string{
			{"proxy", "-store=" + redis},
			{"proxy", "--lease", redis},
			{redis},
			{"list", redis},
			{"show", redis},
			{"check", redis},
			{"list", "--state", redis},
			{"list", "--store", "sqlite:" + redis},
			{"list", "--store", "postgres://u:hunter2@127.0.0.1:9/d?sslmode=bad&sslpassword=" + password},
		} {
			status, out := runWithConfigs(t, args...)
			assert.Equal(t, 2, status, out)
			assert.NotContains(t, out, "hunter2")
		}
	}
}
