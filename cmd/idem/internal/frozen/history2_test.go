package frozen_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strings"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
	"github.com/idempotency/idempotency/cmd/idem/internal/proxy"
	"github.com/idempotency/idempotency/idemconnect"
	"github.com/idempotency/idempotency/idemmcp"
)

// A history2 is a history of what came with format 2. Its first playing leaves calls
// half done, and the second must go on from what was stored.
type history2 struct {
	history
	journal idempotency.Journal
	first   bool
}

const instance2 = "golden2"

// answers2 names a medium's transcript. Each has its own, with its times and random ids.
func answers2(medium string) string { return "answers2-" + strings.Fields(medium)[0] + ".txt" }

// play2 returns the journal as it was found and what each step was answered, and how many effects there were.
func play2(t *testing.T, store idempotency.Store, journal idempotency.Journal) (transcript string, runs int64) {
	h := &history2{history: history{t: t}, journal: journal}
	found := h.entries()
	for _, e := range found {
		text, err := json.Marshal(e)
		require.NoError(t, err)
		h.note(string(text))
	}
	h.first = len(found) == 0

	with := func(keys *idempotency.Keyring, parts ...func()) {
		var err error
		h.guard, err = idempotency.New(store, idempotency.Config{TTL: forever, Keyring: keys, Journal: journal, Instance: instance2, Logger: quiet})
		require.NoError(t, err)
		for _, part := range parts {
			part()
		}
		require.NoError(t, h.guard.Shutdown(t.Context()))
	}
	keys, err := idempotency.NewKeyring(bytes.Repeat([]byte("golden key "), 3)[:32])
	require.NoError(t, err)
	with(nil, h.steps, h.resumingProxy, h.boundRoute, h.rpc, h.receipt, h.shadow)
	with(keys, h.sealed, h.shadow)

	if h.first {
		require.NoError(t, journal.Append(t.Context(), idempotency.Entry{
			Time: time.Now(), Attempt: "in doubt", Verdict: "commit_unknown", Transactional: true, Instance: instance2,
		}))
	} else {
		var shadows []*idempotency.Shadow
		for _, e := range h.entries() {
			if e.Shadow != nil {
				shadows = append(shadows, e.Shadow)
			}
		}
		require.Len(t, shadows, 4)
		shadows[1].Caller, shadows[3].Caller = "", "" // more of a request makes its caller than did in format 2
		assert.Equal(t, shadows[1], shadows[3], "shadow mode no longer hashes with a keyring as it did")
		// Without a keyring the key is random, and earlier releases had none.
		assert.NotEmpty(t, shadows[2].HashKey)
		assert.Len(t, shadows[2].Fields, len(shadows[0].Fields))
	}
	return strings.Join(h.lines, "\n") + "\n", h.runs.Load()
}

func (h *history2) entries() (found []idempotency.Entry) {
	for e, err := range h.journal.Search(h.t.Context(), idempotency.Query{}) {
		require.NoError(h.t, err)
		if e.Instance == instance2 {
			found = append(found, e)
		}
	}
	return found
}

// checkout is a resumable call of one step. The first playing fails after the step if cut is set.
func (h *history2) checkout(key, item string, effect idempotency.Effect, cut bool) {
	task := idempotency.Task[int, string]{Name: "checkout", Key: key, Resume: forever}
	got, out, err := idempotency.Do(h.t.Context(), h.guard, task, func(ctx context.Context, _ int) (string, error) {
		charge, err := idempotency.Step(ctx, idempotency.Task[string, string]{Name: "charge", Params: item}, func(ctx context.Context, item string) (string, error) {
			h.runs.Add(1)
			idempotency.Declare(ctx, effect)
			return "paid for " + item, nil
		})
		if err == nil && cut && h.first {
			err = io.ErrShortWrite
		}
		return charge, err
	})
	if refusal, ok := errors.AsType[*idempotency.Error](err); ok {
		err = errors.New(refusal.Code)
	}
	h.note(fmt.Sprintf("%s: %s %q %v", key, out.Verdict, got, err))
}

func (h *history2) steps() {
	const done, unknown = idempotency.EffectDone, idempotency.EffectUnknown
	h.checkout("finished", "tea", done, false)
	h.checkout("interrupted", "tea", done, true)
	h.checkout("lost step", "tea", unknown, false)
	h.checkout("diverged", "tea", done, true)
	h.checkout("settled step", "tea", unknown, false)
	if h.first {
		h.checkout("diverged", "coffee", done, true)

		ctx := idempotency.WithOperator(h.t.Context(), "Zoë")
		steps, err := h.guard.Steps(ctx, idempotency.RecordID("", "settled step"))
		require.NoError(h.t, err)
		require.NoError(h.t, h.guard.ResolveHappened(ctx, steps[0].ID, steps[0].Attempt, &idempotency.Response{Status: 200, Body: []byte(`"seen"`)}, "at the bank"))

		h.checkout("reopened", "tea", done, true)
		h.checkout("reopened", "coffee", done, true)
		info, err := h.guard.Lookup(ctx, idempotency.RecordID("", "reopened"))
		require.NoError(h.t, err)
		_, err = h.guard.ResolveDidNotHappen(ctx, info.ID, info.Attempt, "the old code is back")
		require.NoError(h.t, err)
	} else {
		h.checkout("reopened", "tea", done, true)
	}
}

func (h *history2) sealed() {
	h.checkout("sealed and interrupted", "tea", idempotency.EffectDone, true)
	handler := h.guard.Middleware(idempotency.Route{})(&h.history)
	h.note(h.post(handler, "/sealed", "", "Idempotency-Key", "sealed"))
	h.note(h.post(handler, "/lost", "", "Idempotency-Key", "sealed and lost"))
}

// resumingProxy shows the key that the upstream gets, which follows from the stored window.
func (h *history2) resumingProxy() {
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if h.first {
			w.WriteHeader(http.StatusInternalServerError)
		}
		io.WriteString(w, "upstream key "+r.Header.Get("Idempotency-Key"))
	}))
	defer upstream.Close()
	up, err := proxy.ParseUpstream(upstream.URL)
	require.NoError(h.t, err)
	cfg, err := config.Parse("idem.yaml", fmt.Appendf(nil, `{scope: single, routes: [{match: "POST /resumed", intent: {}, resume: %v}]}`, forever))
	require.NoError(h.t, err)
	cfg.ProxyName = "bank"
	h.note(h.post(proxy.New(h.guard, proxy.Options{Upstream: up, Config: cfg, Logger: quiet}), "/resumed", "{}"))
}

func (h *history2) boundRoute() {
	route := idempotency.Route{Credentials: []string{"X-Token"}, Vary: []string{"Account"}}
	h.note(h.post(h.guard.Middleware(route)(&h.history), "/bound", "{}", "Idempotency-Key", "bound", "X-Token", "t", "Account", "eu"))
}

func (h *history2) rpc() {
	call := func(cfg idemconnect.Config, key, amount string) {
		const method = "/pay.v1.Payments/Charge"
		interceptor, err := idemconnect.NewInterceptor(h.guard, cfg)
		require.NoError(h.t, err)
		handler := connect.NewUnaryHandler(method, func(_ context.Context, r *connect.Request[wrapperspb.Int64Value]) (*connect.Response[wrapperspb.StringValue], error) {
			h.runs.Add(1)
			if r.Msg.GetValue() < 0 {
				return nil, connect.NewError(connect.CodeFailedPrecondition, errors.New("declined"))
			}
			resp := connect.NewResponse(wrapperspb.String("ch_1"))
			resp.Header()["Link"] = []string{"a", "b"}
			return resp, nil
		}, connect.WithInterceptors(interceptor))
		h.note(h.post(handler, method, amount, "Content-Type", "application/json", "Idempotency-Key", key, "Authorization", "Bearer a", "Account", "eu"))
	}
	call(idemconnect.Config{Vary: []string{"Account"}}, "charged", "500")
	call(idemconnect.Config{}, "declined", "-1")
	call(idemconnect.Config{Scope: func(context.Context) string { return "acme" }, Intent: &idempotency.Intent{}}, "unread", "7")
}

// receipt makes a call that is answered with a question only if its first answer is known to have been sent.
func (h *history2) receipt() {
	g, err := idemmcp.New(h.guard, idemmcp.Config{Name: "files", Window: forever, Logger: quiet, Tools: map[string]idemmcp.Tool{
		"write": {Mode: idemmcp.ModeGuarded, Repeats: idemmcp.RepeatsAsk},
	}})
	require.NoError(h.t, err)
	answer := h.post(g.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		if bytes.Contains(body, []byte("tools/call")) {
			h.runs.Add(1)
		}
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, `{%s,"result":{"content":[{"type":"text","text":"saved text"}]}}`, regexp.MustCompile(`"id":[^,]*`).Find(body))
	})), "/mcp", `{"id":1,"method":"tools/call","params":{"name":"write","arguments":{"path":"a"}}}`)
	h.note(fmt.Sprintf("MCP: saved %t, asks %t", strings.Contains(answer, "saved text"), strings.Contains(answer, `isError\":true`)))
}

func (h *history2) shadow() {
	mux := http.NewServeMux()
	mux.Handle("POST /{account}/pay", h.guard.Middleware(idempotency.Route{Shadow: true})(http.NotFoundHandler()))
	h.post(mux, "/eu/pay?dry=no", `{"items":[{"sku":"a"},{"sku":"b"}],"total":2.50}`, "Idempotency-Key", "shadowed", "Authorization", "Bearer a")
}
