package idempotency_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func memory() *idempotency.MemoryStore { return idempotency.NewMemoryStore(idempotency.MemoryConfig{}) }

// newGuard returns a guard that is quiet unless cfg has a logger.
func newGuard(t testing.TB, store idempotency.Store, cfg idempotency.Config) *idempotency.Guard {
	t.Helper()
	if cfg.Logger == nil {
		cfg.Logger = slog.New(slog.DiscardHandler)
	}
	g, err := idempotency.New(store, cfg)
	require.NoError(t, err)
	return g
}

// A backend counts its runs. Without then, it answers 201 with the run's number.
type backend struct {
	runs atomic.Int64
	then http.HandlerFunc
}

func (b *backend) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	n := b.runs.Add(1)
	if b.then != nil {
		b.then(w, r)
		return
	}
	w.WriteHeader(http.StatusCreated)
	fmt.Fprintf(w, "run %d", n)
}

func (b *backend) count() int { return int(b.runs.Load()) }

// guardedBackend wraps a backend in a guard at its defaults, on memory.
func guardedBackend(t *testing.T, route idempotency.Route, then http.HandlerFunc) (http.Handler, *backend) {
	b := &backend{then: then}
	return newGuard(t, memory(), idempotency.Config{}).Middleware(route)(b), b
}

// post builds a request, with no key if key is empty. headers are names and values in turn.
func post(target, key, body string, headers ...string) *http.Request {
	r := httptest.NewRequest(http.MethodPost, target, strings.NewReader(body))
	if key != "" {
		r.Header.Set("Idempotency-Key", key)
	}
	for i := 0; i < len(headers); i += 2 {
		r.Header.Add(headers[i], headers[i+1])
	}
	return r
}

// pay is the request of tests that need only one.
func pay() *http.Request { return post("/charges", "k", `{"amount":500}`) }

var payID = idempotency.RecordID("", "k")

type answer struct {
	status          int
	header, trailer http.Header
	body            string
}

func answerOf(resp *http.Response) (answer, error) {
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return answer{resp.StatusCode, resp.Header, resp.Trailer, string(body)}, err
}

func (a answer) replayed() bool { return a.header.Get("Idempotent-Replayed") == "true" }

// serve calls h without a socket.
func serve(h http.Handler, r *http.Request) answer {
	w := httptest.NewRecorder()
	h.ServeHTTP(w, r)
	a, _ := answerOf(w.Result())
	return a
}

// serveLater calls h in the background.
func serveLater(h http.Handler, r *http.Request) <-chan answer {
	ch := make(chan answer, 1)
	go func() { ch <- serve(h, r) }()
	return ch
}

// A site is a real server with a client that adds no Accept-Encoding of its own.
type site struct {
	*httptest.Server
	t *testing.T
}

func newSite(t *testing.T, h http.Handler) site {
	s := httptest.NewUnstartedServer(h)
	s.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	s.Start()
	t.Cleanup(s.Close)
	s.Client().Transport.(*http.Transport).DisableCompression = true
	return site{s, t}
}

func (s site) open(r *http.Request) (*http.Response, error) {
	body, _ := io.ReadAll(r.Body)
	out, err := http.NewRequestWithContext(r.Context(), r.Method, s.URL+r.RequestURI, strings.NewReader(string(body)))
	require.NoError(s.t, err)
	out.Header = r.Header
	return s.Client().Do(out)
}

func (s site) send(r *http.Request) answer {
	s.t.Helper()
	resp, err := s.open(r)
	require.NoError(s.t, err)
	a, err := answerOf(resp)
	require.NoError(s.t, err)
	return a
}

type problemBody struct {
	Title, Code, Detail, ID string
	Status                  int
	Error                   struct{ Type, Code, Message string }
}

// refused checks that a is the guard's own error with this status and code.
func refused(t *testing.T, a answer, status int, code string) problemBody {
	t.Helper()
	var p problemBody
	require.Equal(t, status, a.status, a.body)
	require.NoError(t, json.Unmarshal([]byte(a.body), &p), a.body)
	require.Equal(t, code, p.Code, a.body)
	assert.Equal(t, "application/problem+json", a.header.Get("Content-Type"))
	assert.Equal(t, code, p.Error.Code)
	return p
}

func replays(t *testing.T, first, retry answer) {
	t.Helper()
	assert.True(t, retry.replayed(), "not a replay: %d %s", retry.status, retry.body)
	assert.Equal(t, first.status, retry.status)
	assert.Equal(t, first.body, retry.body)
}

var errOutage = errors.New("the store is away")

// A wire stands between one guard and a store, and can be cut or tampered with.
type wire struct {
	idempotency.Store
	cut atomic.Bool

	mu    sync.Mutex
	hooks map[string]func(apply func() error) error
	calls map[string]int
}

func newWire(s idempotency.Store) *wire {
	return &wire{Store: s, hooks: map[string]func(func() error) error{}, calls: map[string]int{}}
}

// once lets f decide what becomes of the next call of a method.
func (w *wire) once(method string, f func(apply func() error) error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.hooks[method] = f
}

func (w *wire) count(method string) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.calls[method]
}

func (w *wire) pass(method string, apply func() error) error {
	w.mu.Lock()
	hook := w.hooks[method]
	delete(w.hooks, method)
	w.calls[method]++
	w.mu.Unlock()
	switch {
	case hook != nil:
		return hook(apply)
	case w.cut.Load():
		return errOutage
	}
	return apply()
}

func loseReply(apply func() error) error { return errors.Join(errOutage, apply()) }

func (w *wire) Claim(ctx context.Context, c idempotency.Write) (held idempotency.Record, claimed bool, err error) {
	c.Data = append([]byte(nil), c.Data...) // a hook may apply it late
	err = w.pass("Claim", func() (err error) {
		held, claimed, err = w.Store.Claim(ctx, c)
		return err
	})
	return held, claimed, err
}

func (w *wire) Renew(ctx context.Context, c idempotency.Write) error {
	return w.pass("Renew", func() error { return w.Store.Renew(ctx, c) })
}

func (w *wire) Finish(ctx context.Context, c idempotency.Write) error {
	return w.pass("Finish", func() error { return w.Store.Finish(ctx, c) })
}

func (w *wire) Release(ctx context.Context, id idempotency.ID, o idempotency.Owner) error {
	return w.pass("Release", func() error { return w.Store.Release(ctx, id, o) })
}

func (w *wire) TakeOver(ctx context.Context, from idempotency.Owner, c idempotency.Write) error {
	return w.pass("TakeOver", func() error { return w.Store.TakeOver(ctx, from, c) })
}

func (w *wire) Replace(ctx context.Context, old idempotency.Record, c idempotency.Write, done bool) error {
	return w.pass("Replace", func() error { return w.Store.Replace(ctx, old, c, done) })
}

func (w *wire) Get(ctx context.Context, id idempotency.ID) (rec idempotency.Record, err error) {
	err = w.pass("Get", func() (err error) {
		rec, err = w.Store.Get(ctx, id)
		return err
	})
	return rec, err
}

// A logBook collects log lines.
type logBook struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *logBook) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(p)
}

func (l *logBook) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}

func (l *logBook) logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }
