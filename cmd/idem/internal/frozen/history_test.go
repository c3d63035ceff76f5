package frozen_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
	"github.com/idempotency/idempotency/idemmcp"
)

// A history makes one record of every kind, under every kind of key. Played on an
// empty store it writes them, and played again it must find them all.
type history struct {
	t     *testing.T
	guard *idempotency.Guard
	runs  atomic.Int64
	lines []string
}

const forever = 50 * 365 * 24 * time.Hour

var quiet = slog.New(slog.DiscardHandler)

// play returns what each step was answered, and how many of them ran.
func play(t *testing.T, store idempotency.Store, journal idempotency.Journal, format3 bool) (transcript string, runs int64) {
	g, err := idempotency.New(store, idempotency.Config{TTL: forever, Journal: journal, Instance: "golden", Logger: quiet})
	require.NoError(t, err)
	h := &history{t: t, guard: g}
	h.routes()
	h.resolution()
	h.proxy(format3)
	h.functions()
	h.tools()
	if format3 {
		h.otherSpelling()
	}
	require.NoError(t, g.Shutdown(t.Context()))
	return strings.Join(h.lines, "\n") + "\n", h.runs.Load()
}

func (h *history) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	h.runs.Add(1)
	switch r.URL.Path {
	case "/lost":
		idempotency.Declare(r.Context(), idempotency.EffectUnknown)
	case "/old":
		http.Redirect(w, r, "/new", http.StatusTemporaryRedirect)
	case "/large":
		io.WriteString(w, strings.Repeat("x", 200))
	default:
		downstream, _ := idempotency.DownstreamKey(r.Context(), "step")
		w.Header()["Link"] = []string{"a", "b"}
		w.WriteHeader(http.StatusCreated)
		io.WriteString(w, "\x00\xff"+downstream)
		w.Header().Set(http.TrailerPrefix+"Sum", "1")
	}
}

func (h *history) post(handler http.Handler, target, body string, headers ...string) string {
	r, w := httptest.NewRequest(http.MethodPost, target, strings.NewReader(body)), httptest.NewRecorder()
	for i := 0; i < len(headers); i += 2 {
		r.Header.Add(headers[i], headers[i+1])
	}
	handler.ServeHTTP(w, r)
	resp, text := w.Result(), w.Body.String()
	if code := resp.Header.Get("Idempotency-Error"); code != "" {
		text = code
	}
	return fmt.Sprintf("%s: %d %q %q %q", target, resp.StatusCode, resp.Header["Link"], resp.Trailer.Get("Sum"), text)
}

func (h *history) note(line string) { h.lines = append(h.lines, line) }

func (h *history) routes() {
	const key, label = "Idempotency-Key", "Content-Type"
	plain := h.guard.Middleware(idempotency.Route{MaxResponseBytes: 100})
	scoped := func(r idempotency.Route) http.Handler {
		r.Scope = idempotency.SingleCaller
		return h.guard.Middleware(r)(h)
	}
	h.note(h.post(plain(h), "/json?b=2&a=1", `{"z":[1.50,"é",null],"a":9007199254740993}`, key, "json", "Authorization", "Bearer a"))
	h.note(h.post(plain(h), "/form", "b=2&a=1", key, "form", label, "application/x-www-form-urlencoded", "Cookie", "s=1"))
	h.note(h.post(plain(h), "/upload", "--B\r\nContent-Disposition: form-data; name=\"f\"; filename=\"a\"\r\n\r\nx\r\n--B--\r\n",
		key, "upload", label, "multipart/form-data; boundary=B"))
	h.note(h.post(plain(h), "/lost", "bytes", key, "lost"))
	h.note(h.post(plain(h), "/large", "", key, "large"))
	h.note(h.post(plain(h), "/old", "", key, "moved"))
	h.note(h.post(plain(h), "/new", "", key, "moved"))
	h.note(h.post(scoped(idempotency.Route{Fingerprint: idempotency.RawFingerprint}), "/raw", "{}", key, "raw"))
	h.note(h.post(scoped(idempotency.Route{Intent: &idempotency.Intent{Fields: []string{"invoice"}, Headers: []string{"Task"}, Ignore: []string{"note"}}}),
		"/intent", `{"invoice":"A-7","amount":500,"note":"x"}`, "Task", "1"))
	h.note(h.post(scoped(idempotency.Route{Intent: &idempotency.Intent{}}), "/whole?a=1", `{"to":"alice"}`))
}

// otherSpelling is held back by the group of the intent in routes, if that is still found.
func (h *history) otherSpelling() {
	route := idempotency.Route{Scope: idempotency.SingleCaller, Intent: &idempotency.Intent{Fields: []string{"invoice"}, Headers: []string{"Task"}}}
	h.note(h.post(h.guard.Middleware(route)(h), "/intent", `{"invoice":" a-7"}`, "Task", "1"))
}

func (h *history) resolution() {
	ctx, id := h.t.Context(), idempotency.RecordID("", "settled")
	send := func() string {
		return h.post(h.guard.Middleware(idempotency.Route{})(h), "/lost", "", "Idempotency-Key", "settled")
	}
	send()
	info, err := h.guard.Lookup(ctx, id)
	require.NoError(h.t, err)
	if info.State == idempotency.StateUnknown {
		require.NoError(h.t, h.guard.ResolveHappened(ctx, id, info.Attempt, &idempotency.Response{Status: 502, Body: []byte("paid")}, "seen"))
	}
	_, err = h.guard.ResolveDidNotHappen(ctx, id, info.Attempt, "not seen")
	require.ErrorIs(h.t, err, idempotency.ErrNotResolvable)
	h.note(send())
}

// Since format 3 the records of a proxy without a name belong to its upstream's URL, whose port varies here.
func (h *history) proxy(named bool) {
	upstream := httptest.NewServer(h)
	defer upstream.Close()
	up, err := proxy.ParseUpstream(upstream.URL)
	require.NoError(h.t, err)
	cfg, err := config.Parse("idem.yaml", []byte(`{scope: {header: Tenant}, routes: [{match: "POST /v1/{account}/pay", intent: {fields: [invoice]}}]}`))
	require.NoError(h.t, err)
	if named {
		cfg.ProxyName = "payments"
	}
	p := proxy.New(h.guard, proxy.Options{Upstream: up, Config: cfg, Logger: quiet})
	h.note(h.post(p, "/v1/eu/pay", `{"invoice":"B-8"}`, "Tenant", "acme", "X-Api-Key", "k"))
	h.note(h.post(p, "/other", "{}", "Tenant", "acme", "Idempotency-Key", "proxied"))
}

func (h *history) functions() {
	type params struct{ Order int }
	for _, task := range []idempotency.Task[params, int]{
		{Name: "ship", Key: "job", Params: params{1}},
		{Name: "ship", Key: "failed job", Errors: []error{io.ErrShortWrite}},
		{Name: "ship", Scope: "acme", Intent: &idempotency.Intent{Fields: []string{"Order"}}, Params: params{2}},
	} {
		got, out, err := idempotency.Do(h.t.Context(), h.guard, task, func(_ context.Context, p params) (int, error) {
			h.runs.Add(1)
			return p.Order, map[int]error{0: io.ErrShortWrite}[p.Order]
		})
		h.note(fmt.Sprint("Do: ", out.ID, " ", got, " ", err))
	}
}

func (h *history) tools() {
	guarded := idemmcp.Tool{Mode: idemmcp.ModeGuarded}
	g, err := idemmcp.New(h.guard, idemmcp.Config{Name: "mail", Window: forever, Logger: quiet, Tools: map[string]idemmcp.Tool{
		"send": guarded, "fail": guarded, "pay": {Intent: &idempotency.Intent{Fields: []string{"invoice"}}},
	}})
	require.NoError(h.t, err)
	endpoint := g.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		answer := `"result":{"content":[{"type":"text","text":"saved text"}]}`
		if strings.Contains(string(body), `"fail"`) {
			answer = `"error":{"code":-32603,"message":"saved text"}`
		}
		if strings.Contains(string(body), "tools/call") {
			h.runs.Add(1)
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{%s,%s}`, regexp.MustCompile(`"id":[^,]*`).Find(body), answer)
	}))
	call := func(params string) (id string) {
		answer := h.post(endpoint, "/mcp", `{"id":1,"method":"tools/call","params":{`+params+`}}`)
		id = regexp.MustCompile(`[0-9a-f]{32}`).FindString(answer)
		h.note(fmt.Sprint("MCP: ", id, " ", strings.Contains(answer, "saved text")))
		return id
	}
	call(`"name":"send","arguments":{"to":"alice"},"idempotencyKey":"explicit"`)
	call(`"name":"pay","arguments":{"invoice":"C-9"}`)
	call(`"name":"fail"`)
	call(`"name":"send","arguments":{"to":"bob"}`)
	if h.runs.Load() > 0 { // on the first playing only, as each would be one more repeat
		call(`"name":"send","arguments":{"to":"bob","repeat_of":"` + call(`"name":"send","arguments":{"to":"bob"}`) + `"}`)
	}
}
