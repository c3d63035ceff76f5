package idemclient_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemclient"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// A shop is the real middleware on a socket, around a handler that counts its runs.
type shop struct {
	runs    atomic.Int32
	guarded http.Handler
}

func newShop(t *testing.T, status int) *shop {
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}),
		idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	s := new(shop)
	s.guarded = guard.Middleware(idempotency.Route{Required: true})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/old" {
			http.Redirect(w, r, "/pay", http.StatusTemporaryRedirect)
			return
		}
		run := s.runs.Add(1)
		if status == 0 {
			panic(http.ErrAbortHandler)
		}
		body, _ := io.ReadAll(r.Body)
		w.WriteHeader(status)
		fmt.Fprintf(w, "run %d: %s", run, body)
	}))
	return s
}

// A step answers one request, in front of the guard.
type step func(w http.ResponseWriter, r *http.Request, guarded http.Handler)

func pass(w http.ResponseWriter, r *http.Request, guarded http.Handler) { guarded.ServeHTTP(w, r) }

func drop(_ http.ResponseWriter, r *http.Request, guarded http.Handler) {
	guarded.ServeHTTP(httptest.NewRecorder(), r)
	panic(http.ErrAbortHandler)
}

func answer(status int) step {
	return func(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
		w.Header().Set("Location", "/pay")
		w.WriteHeader(status)
	}
}

func refuse(why error) step {
	return func(w http.ResponseWriter, r *http.Request, _ http.Handler) {
		e := idempotency.NewError(why, idempotency.ID{}, "")
		e.RetryAfter = 0
		idempotency.WriteError(w, r, e)
	}
}

// commitUnknown answers as a transactional route whose commit got no answer.
func commitUnknown(w http.ResponseWriter, _ *http.Request, _ http.Handler) {
	w.Header().Set("Idempotency-Error", "commit_unknown")
	w.WriteHeader(http.StatusServiceUnavailable)
}

func (s *shop) server(t *testing.T, steps ...step) *httptest.Server {
	var n atomic.Int32
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		steps[min(int(n.Add(1)), len(steps))-1](w, r, s.guarded)
	}))
	server.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	t.Cleanup(server.Close)
	return server
}

func clientOf(server *httptest.Server, attempts int) *http.Client {
	return &http.Client{Transport: &idemclient.Transport{Base: server.Client().Transport, Backoff: 1, MaxAttempts: attempts}}
}

func TestTheOutcomeCoversAllAttempts(t *testing.T) {
	failed, maybe := idemclient.ErrFailed, idemclient.ErrMayHaveHappened
	storeDown := refuse(idempotency.ErrStoreUnavailable)
	for name, tc := range map[string]struct {
		path   string
		status int // the handler's; zero panics
		steps  []step
		want   error
		runs   int32
	}{
		"a dropped reply":                 {"/pay", 201, []step{drop, pass}, nil, 1},
		"every reply dropped":             {"/pay", 201, []step{drop}, maybe, 1},
		"a 401":                           {"/pay", 201, []step{answer(401)}, failed, 0},
		"dropped, then a 401":             {"/pay", 201, []step{drop, answer(401)}, maybe, 1},
		"a 502, then a 401":               {"/pay", 201, []step{answer(502), answer(401)}, maybe, 0},
		"the store is down":               {"/pay", 201, []step{storeDown}, failed, 0},
		"dropped, then the store is down": {"/pay", 201, []step{drop, storeDown}, maybe, 1},
		"dropped, then a replayed 402":    {"/pay", 402, []step{drop, pass}, failed, 1},
		"the handler's 500":               {"/pay", 500, []step{pass}, maybe, 1},
		"a commit in doubt":               {"/pay", 201, []step{commitUnknown}, maybe, 0},
		"in doubt, then a run":            {"/pay", 201, []step{commitUnknown, pass}, nil, 1},
		"in doubt, then no store":         {"/pay", 201, []step{commitUnknown, storeDown}, maybe, 0},
		"interrupted":                     {"/pay", 201, []step{refuse(idempotency.ErrInterrupted)}, maybe, 0},
		"interrupted, then no store":      {"/pay", 201, []step{refuse(idempotency.ErrInterrupted), storeDown}, maybe, 0},
		"interrupted, then a 401":         {"/pay", 201, []step{refuse(idempotency.ErrInterrupted), answer(401)}, maybe, 0},
		"a panic":                         {"/pay", 0, []step{pass}, maybe, 1},
		"dropped, then a 307":             {"/pay", 201, []step{drop, answer(307), pass}, nil, 1},
		"the handler's 307, then dropped": {"/old", 201, []step{pass, drop, pass}, nil, 1},
		"a 308 and a 401":                 {"/pay", 201, []step{answer(308), answer(401)}, failed, 0},
		"dropped, then a 307 and a 401":   {"/pay", 201, []step{drop, answer(307), answer(401)}, maybe, 1},
		"a 303 and a 404":                 {"/pay", 201, []step{answer(303), answer(404)}, maybe, 0},
		"a 301 and a GET that succeeds":   {"/pay", 201, []step{answer(301), answer(200)}, maybe, 0},
	} {
		for _, major := range []int{1, 2} {
			t.Run(fmt.Sprintf("%s/HTTP%d", name, major), func(t *testing.T) {
				s := newShop(t, tc.status)
				server := s.server(t, tc.steps...)
				if server.EnableHTTP2 = major == 2; server.EnableHTTP2 {
					server.StartTLS()
				} else {
					server.Start()
				}
				resp, err := clientOf(server, 3).Post(server.URL+tc.path, "text/plain", strings.NewReader("A-7"))
				outcome := idemclient.Check(resp, err)
				require.ErrorIs(t, outcome, tc.want)
				assert.Equal(t, tc.runs, s.runs.Load())
				if err == nil {
					assert.Equal(t, major, resp.ProtoMajor)
					if body := read(t, resp); outcome == nil {
						assert.Equal(t, "run 1: A-7", body)
					}
				}
				if e, ok := errors.AsType[*idemclient.Error](outcome); ok {
					assert.Regexp(t, uuid, e.Key)
					assert.NotEqual(t, errors.Is(e, failed), errors.Is(e, maybe))
				}
			})
		}
	}
}

func TestEachRefusalOfTheGuardIsJudged(t *testing.T) {
	for want, reasons := range map[error][]error{
		idemclient.ErrFailed: {
			idempotency.ErrKeyMissing, idempotency.ErrKeyInvalid, idempotency.ErrIntentInvalid, idempotency.ErrBodyUnreadable,
			idempotency.ErrRequestTooLarge, idempotency.ErrScopeMissing, idempotency.ErrUpstreamUnreachable,
			idempotency.ErrStoreUnavailable, idempotency.ErrJournalUnavailable, idempotency.ErrReconcileFailed,
			idempotency.ErrShuttingDown, idempotency.ErrRequestCanceled,
		},
		idemclient.ErrMayHaveHappened: {
			idempotency.ErrRequestMismatch, idempotency.ErrInProgress, idempotency.ErrCallerMismatch,
			idempotency.ErrOutcomeUnknown, idempotency.ErrCommitUnknown, idempotency.ErrResponseNotKept, idempotency.ErrRecordUnreadable,
		},
	} {
		for _, why := range reasons {
			server := new(shop).server(t, refuse(why))
			server.Start()
			assert.ErrorIs(t, idemclient.Check(clientOf(server, 1).Post(server.URL, "", nil)), want, why)
		}
	}
}

func TestARefusedConnectionFailsOnlyIfNothingWasSentBefore(t *testing.T) {
	s := newShop(t, 201)
	server := s.server(t, pass)
	server.Start()
	proxy := testenv.NewFaultProxy(t, server.Listener.Addr().String())
	client := &http.Client{Transport: &idemclient.Transport{Backoff: 1, Base: roundTripFunc(func(r *http.Request) (*http.Response, error) {
		resp, err := server.Client().Transport.RoundTrip(r)
		if err != nil {
			proxy.Down()
		}
		return resp, err
	})}}
	pay := func(ctx context.Context) (*http.Response, error) {
		return client.Do(newPost(ctx, "http://"+proxy.Addr+"/pay", strings.NewReader("A-7")))
	}

	proxy.DropReply("POST")
	_, err := pay(t.Context())
	require.ErrorIs(t, err, idemclient.ErrMayHaveHappened)
	lost, _ := errors.AsType[*idemclient.Error](err)
	assert.Equal(t, 5, lost.Attempts)

	_, err = pay(t.Context())
	assert.ErrorIs(t, err, idemclient.ErrFailed)

	proxy.Heal()
	resp, err := pay(idemclient.WithKey(t.Context(), lost.Key))
	require.NoError(t, idemclient.Check(resp, err))
	assert.Equal(t, "run 1: A-7", read(t, resp))
	assert.EqualValues(t, 1, s.runs.Load())
}

func TestAResendByNetHTTPItselfCountsAsDoubt(t *testing.T) {
	s := newShop(t, 201)
	server := s.server(t, answer(204), drop, answer(401))
	server.Start()
	client := clientOf(server, 1)
	require.NoError(t, idemclient.Check(client.Post(server.URL, "", nil)), "leaves a connection to reuse")

	resp, err := client.Post(server.URL, "", nil)
	require.NoError(t, err)
	assert.Equal(t, 401, resp.StatusCode)
	assert.ErrorIs(t, idemclient.Check(resp, err), idemclient.ErrMayHaveHappened)
	assert.EqualValues(t, 1, s.runs.Load())
}

func TestTheZeroTransportGivesEachWriteItsOwnKey(t *testing.T) {
	server := newShop(t, 201).server(t, pass)
	server.Start()
	client := &http.Client{Transport: &idemclient.Transport{}}
	defer client.CloseIdleConnections()
	req := newPost(t.Context(), server.URL, nil)
	for _, want := range []string{"run 1: ", "run 2: "} {
		resp, err := client.Do(req)
		require.NoError(t, err)
		assert.Equal(t, want, read(t, resp))
	}
}

func TestAnUntrustedCertificateFailsAtOnce(t *testing.T) {
	server := newShop(t, 201).server(t, pass)
	server.StartTLS()
	_, err := (&idemclient.Transport{}).RoundTrip(newPost(t.Context(), server.URL, nil))
	require.ErrorIs(t, err, idemclient.ErrFailed)
	e, _ := errors.AsType[*idemclient.Error](err)
	assert.Equal(t, 1, e.Attempts)
}

func TestAnInterruptedCallIsRetriedUnderItsKey(t *testing.T) {
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}),
		idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	var runs, charges atomic.Int32
	s := &shop{guarded: guard.Middleware(idempotency.Route{Required: true, Resume: time.Hour})(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, err := idempotency.Step(r.Context(), idempotency.Task[int, int32]{Name: "charge"},
			func(context.Context, int) (int32, error) { return charges.Add(1), nil })
		assert.NoError(t, err)
		if runs.Add(1) <= 2 { // alone, this answer would mean that the write failed
			idempotency.Declare(r.Context(), idempotency.EffectNone)
			w.WriteHeader(http.StatusTooManyRequests)
		}
	}))}
	server := s.server(t, pass)
	server.Start()
	send := func(ctx context.Context, attempts int) error {
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, server.URL, strings.NewReader("order"))
		require.NoError(t, err)
		resp, err := clientOf(server, attempts).Do(req)
		require.NoError(t, err)
		defer resp.Body.Close()
		return idemclient.Check(resp, nil)
	}

	err = send(t.Context(), 1)
	require.ErrorIs(t, err, idemclient.ErrMayHaveHappened)
	require.ErrorContains(t, err, `503 "interrupted"`)
	e, _ := errors.AsType[*idemclient.Error](err)
	require.NoError(t, send(idemclient.WithKey(t.Context(), e.Key), 2))
	assert.EqualValues(t, 3, runs.Load())
	assert.EqualValues(t, 1, charges.Load())
}
