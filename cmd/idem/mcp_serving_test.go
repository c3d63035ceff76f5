//go:build unix

package main_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/auth"
	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/modelcontextprotocol/go-sdk/oauthex"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// A mailServer is an MCP endpoint with one tool, and what else a test mounts beside it.
type mailServer struct {
	*http.ServeMux
	url  string
	sent atomic.Int32
}

func newMailServer(t *testing.T) *mailServer {
	m := &mailServer{ServeMux: http.NewServeMux()}
	server := httptest.NewServer(m)
	t.Cleanup(server.Close)
	m.url = server.URL
	return m
}

func (m *mailServer) endpoint() http.Handler {
	server := mcp.NewServer(&mcp.Implementation{Name: "mail"}, nil)
	mcp.AddTool(server, &mcp.Tool{Name: "send"}, func(context.Context, *mcp.CallToolRequest, struct{}) (*mcp.CallToolResult, any, error) {
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: fmt.Sprint("mail ", m.sent.Add(1))}}}, nil, nil
	})
	return mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, &mcp.StreamableHTTPOptions{Stateless: true, JSONResponse: true})
}

func guardMCP(t *testing.T, upstream, config string, flags ...string) *testenv.Idem {
	dir := t.TempDir()
	if config != "" {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "idem.yaml"), []byte(config), 0o600))
		flags = append(flags, "--config", "idem.yaml")
	}
	return testenv.StartIdem(t, dir, append([]string{"mcp", "--name", "mail", "--store", "memory", "--upstream", upstream}, flags...)...)
}

// askMCP sends a call of the tool, and follows no redirect.
func askMCP(t *testing.T, method, target string, headers ...string) (*http.Response, string) {
	r, err := http.NewRequest(method, target, strings.NewReader(`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"send","arguments":{}}}`))
	require.NoError(t, err)
	r.Header = http.Header{"Content-Type": {"application/json"}, "Accept": {"application/json, text/event-stream"}}
	for _, h := range headers {
		name, value, _ := strings.Cut(h, ": ")
		r.Header.Set(name, value)
	}
	r.Host = r.Header.Get("Host")
	resp, err := oneShot.RoundTrip(r)
	require.NoError(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return resp, string(body)
}

func TestMCPFollowsARedirectWithinTheOrigin(t *testing.T) {
	t.Parallel()
	m := newMailServer(t)
	m.Handle("/old", http.RedirectHandler("/mcp", http.StatusPermanentRedirect))
	m.Handle("/mcp", http.RedirectHandler(m.url+"/mcp/", http.StatusTemporaryRedirect))
	endpoint := m.endpoint()
	m.HandleFunc("/mcp/", func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Location", m.url+"/mcp/")
		endpoint.ServeHTTP(w, r)
	})
	idem := guardMCP(t, m.url+"/old", "")
	for _, verdict := range []string{`"ran"`, `"replayed"`} {
		resp, body := askMCP(t, "POST", idem.URL+"/mcp")
		assert.Contains(t, body, verdict)
		assert.Empty(t, resp.Header["Location"])
	}
	assert.EqualValues(t, 1, m.sent.Load())
}

func TestMCPRefusesAnyOtherRedirectAndNamesItsURL(t *testing.T) {
	t.Parallel()
	other := newMailServer(t)
	other.HandleFunc("/", func(http.ResponseWriter, *http.Request) { t.Error("the redirect was followed") })
	for name, c := range map[string]struct {
		status   int
		to, call string
	}{
		"another origin": {307, other.url + "/there", "another origin"},
		"a loop":         {308, "/mcp", "5 times"},
		"see other":      {303, "/there", "outcome_unknown"},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMailServer(t)
			m.Handle("/mcp", http.RedirectHandler(c.to+"?key=hunter2", c.status))
			idem := guardMCP(t, m.url+"/mcp", "")
			for range 2 {
				resp, body := askMCP(t, "POST", idem.URL)
				assert.Contains(t, body, c.call)
				assert.Empty(t, resp.Header["Location"])
			}
			resp, body := askMCP(t, "GET", idem.URL)
			assert.Empty(t, resp.Header["Location"])
			assert.Contains(t, body, c.to)
			assert.NotContains(t, body+idem.Log(), "hunter2")
		})
	}
}

func TestMCPLetsAListedOriginReadAReplay(t *testing.T) {
	t.Parallel()
	const app = "https://app.example"
	m := newMailServer(t)
	m.Handle("/mcp", m.endpoint())
	idem := guardMCP(t, m.url+"/mcp", "cors: {origins: ["+app+"]}\ntools: {send: {guard: always}}")

	resp, _ := askMCP(t, "OPTIONS", idem.URL, "Origin: "+app, "Access-Control-Request-Method: POST", "Access-Control-Request-Headers: mcp-session-id")
	assert.Equal(t, "mcp-session-id", resp.Header.Get("Access-Control-Allow-Headers"))
	for _, verdict := range []string{`"ran"`, `"replayed"`} {
		resp, body := askMCP(t, "POST", idem.URL, "Origin: "+app, "Host: gateway.example")
		assert.Contains(t, body, verdict)
		assert.Equal(t, []string{app}, resp.Header["Access-Control-Allow-Origin"])
		assert.Contains(t, resp.Header.Get("Access-Control-Expose-Headers"), "Mcp-Session-Id")
	}
	resp, _ = askMCP(t, "POST", idem.URL, "Origin: https://other.example")
	assert.Empty(t, resp.Header["Access-Control-Allow-Origin"])
	resp, _ = askMCP(t, "POST", idem.URL, "Origin: http://other.example", "Host: other.example")
	assert.Equal(t, http.StatusForbidden, resp.StatusCode)
}

func TestMCPPassesOnNothingButDiscoveryUnguarded(t *testing.T) {
	t.Parallel()
	m := newMailServer(t)
	m.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.RequestURI, r.Header.Get("Authorization"), r.ContentLength)
	})
	idem := guardMCP(t, strings.Replace(m.url, "//", "//me:hunter2@", 1)+"/api/mcp?key=hunter2", "")
	const document = "/.well-known/oauth-protected-resource/mcp"
	_, body := askMCP(t, "GET", idem.URL+document+"?a=b")
	assert.Equal(t, document+"0", body)
	for target, method := range map[string]string{document: "POST", document + "/../../../api/mcp": "GET", "/.well-known/other": "GET"} {
		resp, _ := askMCP(t, method, idem.URL+target)
		assert.Equal(t, http.StatusNotFound, resp.StatusCode, target)
	}
}

// newAuthorizationServer lets anyone in, with a token that names the resource asked for.
func newAuthorizationServer(t *testing.T) string {
	as := newMailServer(t)
	reply := func(w http.ResponseWriter, format string, args ...any) {
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, format, args...)
	}
	as.HandleFunc("/.well-known/oauth-authorization-server", func(w http.ResponseWriter, _ *http.Request) {
		reply(w, `{"issuer":"%s","authorization_endpoint":"%[1]s/authorize","token_endpoint":"%[1]s/token",
			"response_types_supported":["code"],"code_challenge_methods_supported":["S256"]}`, as.url)
	})
	var issued atomic.Int32
	as.HandleFunc("/token", func(w http.ResponseWriter, r *http.Request) {
		reply(w, `{"access_token":"%d-for-%s","token_type":"Bearer"}`, issued.Add(1), r.FormValue("resource"))
	})
	return as.url
}

// guardOAuthServer starts a server that names the guard's address as its resource.
func guardOAuthServer(t *testing.T, issuer, config string) (*mailServer, string) {
	m := newMailServer(t)
	idem := guardMCP(t, m.url+"/inner", config)
	resource, document := idem.URL+"/mcp", "/.well-known/oauth-protected-resource/mcp"
	m.Handle(document, auth.ProtectedResourceMetadataHandler(&oauthex.ProtectedResourceMetadata{Resource: resource, AuthorizationServers: []string{issuer}}))
	endpoint := m.endpoint()
	m.HandleFunc("/inner", func(w http.ResponseWriter, r *http.Request) {
		if strings.HasSuffix(r.Header.Get("Authorization"), "-for-"+resource) {
			endpoint.ServeHTTP(w, r)
			return
		}
		w.Header().Set("WWW-Authenticate", `Bearer resource_metadata="`+idem.URL+document+`"`)
		w.WriteHeader(http.StatusUnauthorized)
	})
	return m, resource
}

func TestTheTypeScriptClientsSignInThroughMCP(t *testing.T) {
	const dir = "../../idemmcp/testdata/typescript/"
	node := testenv.Program(t, "node", "install Node.js 20 or later")
	testenv.File(t, dir+"node_modules", "run npm ci in idemmcp/testdata/typescript")
	t.Parallel()
	m, resource := guardOAuthServer(t, newAuthorizationServer(t), "scope: single")
	for _, c := range [][2]string{{"v1", "ran"}, {"v2", "replayed"}} {
		out, err := exec.CommandContext(t.Context(), node, dir+"oauth.mjs", c[0], resource).CombinedOutput()
		require.NoError(t, err, "%s", out)
		assert.Contains(t, string(out), `"verdict":"`+c[1]+`"`)
	}
	assert.EqualValues(t, 1, m.sent.Load())
}

func TestTheGoClientSignsInThroughMCP(t *testing.T) {
	t.Parallel()
	issuer := newAuthorizationServer(t)
	for config, underANewToken := range map[string]string{"": "caller_mismatch", "scope: single": "replayed"} {
		m, resource := guardOAuthServer(t, issuer, config)
		for _, verdict := range []string{"ran", underANewToken} {
			signIn, err := auth.NewAuthorizationCodeHandler(&auth.AuthorizationCodeHandlerConfig{
				PreregisteredClient: &oauthex.ClientCredentials{ClientID: "test"},
				RedirectURL:         issuer + "/done",
				AuthorizationCodeFetcher: func(_ context.Context, args *auth.AuthorizationArgs) (*auth.AuthorizationResult, error) {
					u, err := url.Parse(args.URL)
					return &auth.AuthorizationResult{Code: "code", State: u.Query().Get("state")}, err
				},
			})
			require.NoError(t, err)
			session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).
				Connect(t.Context(), &mcp.StreamableClientTransport{Endpoint: resource, OAuthHandler: signIn}, nil)
			require.NoError(t, err)
			result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "send"})
			require.NoError(t, err)
			meta, _ := json.Marshal(result.Meta)
			assert.Contains(t, string(meta), `"verdict":"`+verdict+`"`)
			session.Close()
		}
		assert.EqualValues(t, 1, m.sent.Load())
	}
}

func TestTheRepeatsFlagTakesThePlaceOfTheConfigs(t *testing.T) {
	t.Parallel()
	m := newMailServer(t)
	m.Handle("/mcp", m.endpoint())
	idem := guardMCP(t, m.url+"/mcp", "mcp: {repeats: replay}", "--repeats", "run")
	for _, want := range []string{"mail 1", "mail 2"} {
		_, body := askMCP(t, "POST", idem.URL)
		assert.Contains(t, body, want)
	}
}
