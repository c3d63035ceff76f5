package idempotency_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

const formType = "application/x-www-form-urlencoded"

// upload has a new boundary each time.
func upload(content string) *http.Request {
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	file, _ := form.CreateFormFile("file", "a.txt")
	io.WriteString(file, content)
	form.Close()
	return post("/files", "k", body.String(), "Content-Type", form.FormDataContentType())
}

func gzipped(s string) string {
	var b bytes.Buffer
	z := gzip.NewWriter(&b)
	io.WriteString(z, s)
	z.Close()
	return b.String()
}

func withMethod(method string, r *http.Request) *http.Request {
	r.Method = method
	return r
}

func TestWhatCountsAsTheSameRequest(t *testing.T) {
	const same = ""
	for name, tc := range map[string]struct {
		first, second *http.Request
		differs       string
	}{
		"another path":   {post("/orders/1/cancel", "k", ""), post("/orders/2/cancel", "k", ""), "endpoint"},
		"another method": {pay(), withMethod("PATCH", pay()), "endpoint"},
		"escaped slash":  {post("/a/b", "k", ""), post("/a%2Fb", "k", ""), "endpoint"},
		"escaped letter": {post("/a", "k", ""), post("/%61", "k", ""), same},
		"respelled JSON": {post("/", "k", `{"sku":"p","n":2}`), post("/", "k", `{ "n": 2.0, "sku": "p" }`), same},
		"large integers": {post("/", "k", `{"id":9007199254740992}`), post("/", "k", `{"id":9007199254740993}`), "body"},
		"new boundary":   {upload("one"), upload("one"), same},
		"changed file":   {upload("one"), upload("two"), "body"},
		"query order":    {post("/?a=1&b=2", "k", ""), post("/?b=2&a=1", "k", ""), same},
		"query value":    {post("/?a=1", "k", ""), post("/?a=2", "k", ""), "parameters"},
		"gzipped body":   {post("/", "k", `{"a":1}`), post("/", "k", gzipped(`{"a":1}`), "Content-Encoding", "gzip"), same},
		"quoted key":     {post("/", "k", ""), post("/", `"k"`, ""), same},
	} {
		t.Run(name, func(t *testing.T) {
			h, b := guardedBackend(t, idempotency.Route{}, nil)
			s := newSite(t, h)
			first, second := s.send(tc.first), s.send(tc.second)
			if tc.differs == same {
				replays(t, first, second)
			} else {
				assert.Contains(t, refused(t, second, 422, "request_mismatch").Detail, tc.differs)
			}
			assert.Equal(t, 1, b.count())
		})
	}
}

func TestPathsDifferBehindStripPrefix(t *testing.T) {
	h, _ := guardedBackend(t, idempotency.Route{}, nil)
	serve(http.StripPrefix("/eu", h), post("/eu/pay", "k", ""))
	refused(t, serve(http.StripPrefix("/us", h), post("/us/pay", "k", "")), 422, "request_mismatch")
}

func TestFingerprintCanBeReplaced(t *testing.T) {
	h, _ := guardedBackend(t, idempotency.Route{Fingerprint: idempotency.RawFingerprint}, nil)
	replays(t, serve(h, pay()), serve(h, pay()))
	refused(t, serve(h, post("/charges", "k", `{"amount": 500}`)), 422, "request_mismatch")
}

func TestCallersNeverGetEachOthersResponses(t *testing.T) {
	cert := func(raw string) *http.Request {
		r := pay()
		r.TLS = &tls.ConnectionState{PeerCertificates: []*x509.Certificate{{Raw: []byte(raw)}}}
		return r
	}
	callers := map[string]func(string) *http.Request{"certificate": cert}
	for _, header := range []string{"Authorization", "X-Api-Key", "Api-Key", "Cookie"} {
		callers[header] = func(who string) *http.Request { return post("/charges", "k", `{"amount":500}`, header, "u="+who) }
	}
	for name, as := range callers {
		for mode, route := range map[string]idempotency.Route{
			"no scope":    {},
			"bound scope": {Scope: idempotency.SingleCaller, BindCredentials: true},
		} {
			t.Run(name+", "+mode, func(t *testing.T) {
				h, b := guardedBackend(t, route, nil)
				first := serve(h, as("alice"))
				refused(t, serve(h, as("bob")), 409, "caller_mismatch")
				refused(t, serve(h, pay()), 409, "caller_mismatch")
				replays(t, first, serve(h, as("alice")))
				assert.Equal(t, 1, b.count())
			})
		}
	}

	t.Run("with Scope", func(t *testing.T) {
		h, b := guardedBackend(t, idempotency.Route{Scope: func(r *http.Request) string { return r.Header.Get("User") }}, nil)
		alice := serve(h, post("/", "k", "", "User", "alice", "Authorization", "old token"))
		assert.Equal(t, "run 2", serve(h, post("/", "k", "", "User", "bob")).body)
		replays(t, alice, serve(h, post("/", "k", "", "User", "alice", "Authorization", "new token")))
		refused(t, serve(h, post("/", "k", "")), 500, "scope_missing")
		assert.Equal(t, 2, b.count())
	})
}

func TestUnguardedRequestsPassUntouched(t *testing.T) {
	for name, r := range map[string]*http.Request{
		"GET": withMethod("GET", pay()), "PUT": withMethod("PUT", pay()), "DELETE": withMethod("DELETE", pay()),
		"POST without a key": post("/", "", "body"),
	} {
		t.Run(name, func(t *testing.T) {
			w, untouched := httptest.NewRecorder(), true
			h, b := guardedBackend(t, idempotency.Route{}, func(got http.ResponseWriter, req *http.Request) {
				untouched = untouched && got == http.ResponseWriter(w) && req == r
			})
			assert.Zero(t, testing.AllocsPerRun(9, func() { h.ServeHTTP(w, r) }))
			assert.True(t, untouched)
			assert.Equal(t, 10, b.count())
		})
	}
}

func TestBadRequestsAreRefusedBeforeAnythingRuns(t *testing.T) {
	withBody := func(body io.Reader) *http.Request {
		r := pay()
		r.Body, r.ContentLength = io.NopCloser(body), -1
		return r
	}
	unread := func(r *http.Request) *http.Request {
		r.Body = io.NopCloser(iotest.ErrReader(errors.New("read too early")))
		return r
	}
	consumed := pay()
	io.ReadAll(consumed.Body)
	long := strings.Repeat("x", 101)

	for name, tc := range map[string]struct {
		r      *http.Request
		status int
		code   string
	}{
		"no key":          {unread(post("/", "", "")), 400, "key_missing"},
		"empty key":       {unread(post("/", "", "", "Idempotency-Key", "")), 400, "key_invalid"},
		"long key":        {unread(post("/", strings.Repeat("k", 256), "")), 400, "key_invalid"},
		"bad quoting":     {unread(post("/", `"k`, "")), 400, "key_invalid"},
		"two keys":        {unread(post("/", "a", "", "Idempotency-Key", "b")), 400, "key_invalid"},
		"long, announced": {unread(post("/", "k", long)), 413, "request_too_large"},
		"long, chunked":   {withBody(strings.NewReader(long)), 413, "request_too_large"},
		"long, inflated":  {post("/", "k", gzipped(long), "Content-Encoding", "gzip"), 413, "request_too_large"},
		"outer limit":     {withBody(http.MaxBytesReader(nil, pay().Body, 3)), 413, "request_too_large"},
		"cut off":         {withBody(iotest.ErrReader(io.ErrUnexpectedEOF)), 400, "body_unreadable"},
		"read outside":    {consumed, 400, "body_unreadable"},
	} {
		t.Run(name, func(t *testing.T) {
			h, _ := guardedBackend(t, idempotency.Route{Required: true, MaxRequestBytes: 100}, nil)
			a := serve(h, tc.r)
			p := refused(t, a, tc.status, tc.code)
			assert.Equal(t, []string{http.StatusText(tc.status), p.Detail}, []string{p.Title, p.Error.Message})
			assert.Equal(t, "false", a.header.Get("Stripe-Should-Retry"))
			assert.Empty(t, a.header.Get("Retry-After"))
			assert.Equal(t, "run 1", serve(h, post("/", "k", long[:100])).body)
		})
	}
}

func TestRouteCanChangeHeaderMethodsAndErrorWriter(t *testing.T) {
	h, _ := guardedBackend(t, idempotency.Route{
		Methods: []string{"PUT"}, Header: "webhook-id",
		WriteError: func(w http.ResponseWriter, _ *http.Request, e *idempotency.Error) {
			http.Error(w, e.Code, http.StatusTeapot)
		},
	}, nil)
	put := func(body string) *http.Request { return withMethod("PUT", post("/", "", body, "Webhook-Id", "1")) }
	replays(t, serve(h, put("a")), serve(h, put("a")))
	a := serve(h, put("b"))
	assert.Equal(t, "418 request_mismatch\n", fmt.Sprint(a.status, " ", a.body))
	assert.Equal(t, "false", a.header.Get("X-Should-Retry"))
}

func TestFormsDifferAfterAnOuterParse(t *testing.T) {
	for name, form := range map[string]func(string) *http.Request{
		"urlencoded": func(v string) *http.Request { return post("/", "k", "to="+v, "Content-Type", formType) },
		"multipart":  upload,
	} {
		t.Run(name, func(t *testing.T) {
			h, _ := guardedBackend(t, idempotency.Route{}, nil)
			s := newSite(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				r.FormValue("csrf")
				h.ServeHTTP(w, r)
			}))
			replays(t, s.send(form("alice")), s.send(form("alice")))
			refused(t, s.send(form("bob")), 422, "request_mismatch")
		})
	}
}

func TestRedirectedKeyRunsOnceBehindTheRedirect(t *testing.T) {
	b := &backend{}
	mux := http.NewServeMux()
	mux.Handle("POST /orders/", b)
	s := newSite(t, newGuard(t, memory(), idempotency.Config{}).Middleware(idempotency.Route{})(mux))

	first := s.send(post("/orders", "k", "one"))
	assert.Equal(t, "run 1", first.body)
	replays(t, first, s.send(post("/orders", "k", "one")))
	replays(t, first, s.send(post("/orders/", "k", "one")))
	refused(t, s.send(post("/orders", "k", "two")), 422, "request_mismatch")
	refused(t, s.send(post("/orders", "k", "one", "Authorization", "other")), 409, "caller_mismatch")
	assert.Equal(t, 1, b.count())
}

func TestGuardInsideAGuard(t *testing.T) {
	nest := func(t *testing.T, inner idempotency.Route, b *backend) http.Handler {
		store := memory()
		return newGuard(t, store, idempotency.Config{}).Middleware(idempotency.Route{})(
			newGuard(t, store, idempotency.Config{}).Middleware(inner)(b))
	}
	t.Run("does not wait on its own request", func(t *testing.T) {
		h := nest(t, idempotency.Route{}, &backend{})
		first := serve(h, pay())
		assert.Equal(t, "run 1", first.body)
		replays(t, first, serve(h, pay()))
	})
	t.Run("frees the outer key with its own", func(t *testing.T) {
		b := &backend{then: func(w http.ResponseWriter, r *http.Request) {
			idempotency.Declare(r.Context(), idempotency.EffectNone)
			w.WriteHeader(http.StatusServiceUnavailable)
		}}
		h := nest(t, idempotency.Route{}, b)
		serve(h, pay())
		serve(h, pay())
		assert.Equal(t, 2, b.count())
	})
	t.Run("does not have its refusal saved", func(t *testing.T) {
		h := nest(t, idempotency.Route{Header: "Other-Key", Required: true}, &backend{})
		refused(t, serve(h, post("/", "k", "")), 400, "key_missing")
		assert.Equal(t, "run 1", serve(h, post("/", "k", "", "Other-Key", "k2")).body)
	})
	t.Run("does not speak for a handler that calls it", func(t *testing.T) {
		step, _ := guardedBackend(t, idempotency.Route{}, func(w http.ResponseWriter, r *http.Request) {
			idempotency.Declare(r.Context(), idempotency.EffectNone)
			w.WriteHeader(http.StatusServiceUnavailable)
		})
		h, b := guardedBackend(t, idempotency.Route{}, func(w http.ResponseWriter, r *http.Request) {
			w.WriteHeader(serve(step, pay().WithContext(r.Context())).status)
		})
		replays(t, serve(h, pay()), serve(h, pay()))
		assert.Equal(t, 1, b.count())
	})
}

func TestCopyOfTheRequestLeavesNoTrace(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	mux := http.NewServeMux()
	mux.HandleFunc("POST /files", func(_ http.ResponseWriter, r *http.Request) {
		assert.NoError(t, r.ParseMultipartForm(1))
	})
	h, _ := guardedBackend(t, idempotency.Route{}, mux.ServeHTTP)
	r := upload("larger than one byte")
	serve(h, r)

	assert.Equal(t, "POST /files", r.Pattern)
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestHandlerThatKeepsItsArgumentsCannotReachAnotherRequest(t *testing.T) {
	var bodies []io.Reader
	var writers []io.Writer
	h, _ := guardedBackend(t, idempotency.Route{}, func(w http.ResponseWriter, r *http.Request) {
		bodies, writers = append(bodies, r.Body), append(writers, w)
	})
	serve(h, post("/", "a", "alice's secret"))
	serve(h, post("/", "b", "bob's secret"))

	got, err := io.ReadAll(bodies[0])
	assert.ErrorIs(t, err, http.ErrBodyReadAfterClose)
	assert.Empty(t, got)
	_, err = io.WriteString(writers[0], "late")
	assert.Error(t, err)
}

func TestDuplicateOnItsWayToARedirectCausesNoMismatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := defaultFleet(t, func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/old" {
				time.Sleep(time.Second)
				http.Redirect(w, r, "/new", http.StatusTemporaryRedirect)
			}
		})
		assert.Equal(t, 307, serve(f.a, post("/old", "k", "")).status)
		duplicate := serveLater(f.b, post("/old", "k", ""))
		synctest.Wait()
		first := serve(f.a, post("/new", "k", ""))
		assert.Equal(t, 200, first.status)
		assert.Equal(t, 307, (<-duplicate).status)
		replays(t, first, serve(f.b, post("/new", "k", "")))
	})
}

func TestUnguardedStepCannotDeclareForTheHandlerThatCallsIt(t *testing.T) {
	step, _ := guardedBackend(t, idempotency.Route{}, func(_ http.ResponseWriter, r *http.Request) {
		idempotency.Declare(r.Context(), idempotency.EffectNone)
	})
	h, _ := guardedBackend(t, idempotency.Route{}, func(_ http.ResponseWriter, r *http.Request) {
		serve(step, post("/step", "", "").WithContext(r.Context()))
	})
	replays(t, serve(h, pay()), serve(h, pay()))
}

func TestRetryWithAnEndedAttemptsContextIsARetry(t *testing.T) {
	var kept context.Context
	h, _ := guardedBackend(t, idempotency.Route{}, func(_ http.ResponseWriter, r *http.Request) {
		kept = context.WithoutCancel(r.Context())
	})
	first := serve(h, pay())
	replays(t, first, serve(h, pay().WithContext(kept)))
}

func TestStreamThatAnInnerGuardCutShortIsNotSavedOutside(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		inner, _ := guardedBackend(t, idempotency.Route{Timeout: time.Second}, func(w http.ResponseWriter, r *http.Request) {
			io.WriteString(w, "half")
			w.(http.Flusher).Flush()
			<-r.Context().Done()
		})
		h, _ := guardedBackend(t, idempotency.Route{}, inner.ServeHTTP)
		serve(h, pay())
		refused(t, serve(h, pay()), 500, "outcome_unknown")
	})
}
