package cli_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/cmd/idem/internal/cli"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const oddToolName = "a: b\n\x1b[2J\u2028#\""

// toolServer lists its tools two to a page, behind a redirect and a token.
func toolServer(t *testing.T, versions ...string) []string {
	server := mcp.NewServer(&mcp.Implementation{Name: "test"}, &mcp.ServerOptions{PageSize: 2, SupportedProtocolVersions: versions})
	for name, hints := range map[string]*mcp.ToolAnnotations{
		"pay_invoice": nil, oddToolName: nil, "find": {ReadOnlyHint: true}, "write_file": {IdempotentHint: true},
	} {
		server.AddTool(&mcp.Tool{Name: name, Annotations: hints, InputSchema: json.RawMessage(`{"type":"object"}`)}, nil)
	}
	endpoint := mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{Stateless: true})
	mux := http.NewServeMux()
	mux.HandleFunc("/mcp/", func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer t" {
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		endpoint.ServeHTTP(w, r)
	})
	s := httptest.NewServer(mux)
	t.Cleanup(s.Close)
	return []string{"tools", "--upstream", s.URL + "/mcp", "-H", "Authorization: Bearer t"}
}

func runTools(t *testing.T, args ...string) (status int, stdout, stderr string) {
	var out, log strings.Builder
	return cli.Run(t.Context(), args, nil, &out, &log), out.String(), log.String()
}

func TestToolsPrintsAConfigThatLoads(t *testing.T) {
	for _, versions := range [][]string{{"2025-03-26"}, {"2026-07-28"}} {
		status, out, log := runTools(t, toolServer(t, versions...)...)
		require.Zero(t, status, log)
		assert.Regexp(t, `# find +read-only +passes every call through\n`, out)
		assert.Regexp(t, `# pay_invoice +- +replays a repeat\n`, out)
		assert.Regexp(t, `# write_file +idempotent +replays a repeat; asks if another write came between\n`, out)
		assert.NotContains(t, out, "\x1b")
		cfg, err := config.Parse("idem.yaml", []byte(out))
		require.NoError(t, err)
		assert.Len(t, cfg.MCP.Tools, 3)
		assert.Contains(t, cfg.MCP.Tools, oddToolName)
	}
}

func TestToolsAndCheckExplainAConfig(t *testing.T) {
	file := filepath.Join(t.TempDir(), "idem.yaml")
	require.NoError(t, os.WriteFile(file, []byte(`mcp: {repeats: replay}
tools:
  pay-invoice: {intent: {fields: [invoice]}, is_error: unknown, effect: {-32603: none}, reconcile: {tool: find, arguments: {a: amount}, found: paid}}
  write_*: {repeats: run, cancel: pass}
`), 0o600))
	args := append(toolServer(t), "--config", file, "--repeats", "ask")
	status, out, log := runTools(t, args...)
	assert.Equal(t, 1, status)
	assert.Contains(t, log, `"pay-invoice", but the server lists no such tool`)
	assert.Regexp(t, `pay_invoice +- +asks about a repeat`, out)
	assert.Regexp(t, `write_file .* runs a repeat.*cancellation.*\(as write_\*\)`, out)

	_, out, _ = runTools(t, append(args, "--json")...)
	var report struct {
		Tools    []struct{ Name, Repeats string }
		Unlisted []string
	}
	require.NoError(t, json.Unmarshal([]byte(out), &report))
	assert.Contains(t, report.Tools, struct{ Name, Repeats string }{"write_file", "run"})
	assert.Equal(t, []string{"pay-invoice"}, report.Unlisted)

	_, out, _ = runTools(t, "check", file)
	assert.Contains(t, out, "tool pay-invoice: runs once for each invoice; takes isError for an unknown outcome; "+
		"takes error -32603 for no effect; asks find about an unknown outcome\ntool write_*: runs a repeat")
	assert.Contains(t, out, `idem.yaml:3: warning: reconcile: does not ask by the intent's ["invoice"]`)
}

func TestToolsReadsAStdioServerThatPrintsMore(t *testing.T) {
	const answer = `printf '%s{"jsonrpc":"2.0","id":%d,"result":%s}\r\n'; `
	script := `echo starting {; read _; ` + fmt.Sprintf(answer, "\ufeff", 1, `{"protocolVersion":"2024-11-05","capabilities":{"tools":{}},"serverInfo":{"name":"s"}}`) +
		`read _; read _; ` + fmt.Sprintf(answer, "", 2, `{"tools":[{"name":"send","inputSchema":{"type":"object"}}]}`) + `read _; echo bye`
	status, out, log := runTools(t, "tools", "--", testenv.Program(t, "sh", "use a Unix"), "-c", script)
	require.Zero(t, status, log)
	assert.Contains(t, out, `"send": {}`)
}

func TestToolsSaysWhyItHasNoList(t *testing.T) {
	sh := testenv.Program(t, "sh", "use a Unix")
	for want, args := range map[string][]string{
		"give either":      {"tools"},
		"Unauthorized":     toolServer(t)[:3],
		"not found":        {"tools", "--", "no-such-program"},
		"exit status 3":    {"tools", "--", sh, "-c", "exit 3"},
		"within 50ms":      {"tools", "--timeout", "50ms", "--", sh, "-c", "cat >/dev/null"},
		"want auto, repla": {"mcp", "--repeats", "again"},
	} {
		status, _, log := runTools(t, args...)
		assert.Equal(t, 2, status, want)
		assert.Contains(t, log, want)
	}
}

func TestToolsFollowsAnEmptyCursorOfANewerServer(t *testing.T) {
	s := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var m struct {
			ID     int
			Method string
			Params struct{ Cursor *string }
		}
		json.NewDecoder(r.Body).Decode(&m)
		result := `"supportedVersions":["2026-07-28"],"capabilities":{"tools":{}}`
		switch {
		case r.Header.Get("Mcp-Protocol-Version") != "2026-07-28":
			w.WriteHeader(http.StatusBadRequest)
			return
		case m.Params.Cursor != nil:
			assert.Empty(t, *m.Params.Cursor)
			result = `"tools":[{"name":"first","inputSchema":{}},{"name":"second","inputSchema":{}}],"nextCursor":""`
		case m.Method == "tools/list":
			result = `"tools":[{"name":"first","inputSchema":{}}],"nextCursor":""`
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{"jsonrpc":"2.0","id":%d,"result":{"resultType":"complete",%s}}`, m.ID, result)
	}))
	defer s.Close()
	status, out, log := runTools(t, "tools", "--upstream", s.URL)
	require.Zero(t, status, log)
	assert.Contains(t, out, "# second")
	assert.Equal(t, 1, strings.Count(out, "# first"))
}
