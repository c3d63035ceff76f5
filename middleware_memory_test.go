package idempotency_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/httpio/spool"
)

// A stall holds requests up until they have all arrived.
type stall struct {
	arrived sync.WaitGroup
	resume  chan struct{}
}

func (s *stall) wait() {
	s.arrived.Done()
	<-s.resume
}

// Read ends a body, late.
func (s *stall) Read([]byte) (int, error) {
	s.wait()
	return 0, io.EOF
}

type slowReader struct {
	*httptest.ResponseRecorder
	first sync.Once
	stall *stall
	got   int
}

func (w *slowReader) Write(p []byte) (int, error) {
	w.first.Do(w.stall.wait)
	w.got += bytes.Count(p, []byte("x"))
	return len(p), nil
}

func liveHeap() int64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func TestLargeBodiesThatWaitShareOneAllowance(t *testing.T) {
	const callers = 50
	large := bytes.Repeat([]byte("x"), 4_000_000)
	for _, where := range []string{"upload", "handler", "first response", "replay"} {
		t.Run(where, func(t *testing.T) {
			s := &stall{resume: make(chan struct{})}
			route := idempotency.Route{}
			if where == "first response" { // so that the store's copies do not count
				route.Effect = func(*idempotency.Response) idempotency.Effect { return idempotency.EffectNone }
			}
			h := newGuard(t, memory(), idempotency.Config{}).Middleware(route)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				switch {
				case r.URL.Path == "/small":
				case where == "handler":
					s.wait()
					fallthrough
				case where == "upload":
					n, err := io.Copy(io.Discard, r.Body)
					assert.NoError(t, err)
					assert.EqualValues(t, len(large), n)
				default:
					_, _ = w.Write(large)
				}
			}))
			if where == "replay" {
				serve(h, post("/", "k", ""))
			}
			before := liveHeap()
			var done sync.WaitGroup
			s.arrived.Add(callers)
			for i := range callers {
				r, w := post("/", "k"+strconv.Itoa(i), ""), &slowReader{ResponseRecorder: httptest.NewRecorder(), stall: s}
				want := 0
				switch where {
				case "upload":
					r.Body, r.ContentLength = io.NopCloser(io.MultiReader(bytes.NewReader(large), s)), -1
				case "handler":
					r.Body, r.ContentLength = io.NopCloser(bytes.NewReader(large)), int64(len(large))
				case "replay":
					r = post("/", "k", "")
					fallthrough
				default:
					want = len(large)
				}
				done.Go(func() {
					h.ServeHTTP(w, r)
					assert.Equal(t, http.StatusOK, w.Code)
					assert.Equal(t, want, w.got)
				})
			}
			s.arrived.Wait()
			assert.Less(t, liveHeap()-before, int64(spool.Allowance+callers*4*spool.Small))
			assert.Equal(t, http.StatusOK, serve(h, post("/small", "small", "{}")).status)
			close(s.resume)
			done.Wait()
		})
	}
}

func TestAGzipBodyWaitsByItsInflatedSize(t *testing.T) {
	h, b := guardedBackend(t, idempotency.Route{}, nil)
	leave, _ := spool.Parsing.Enter(t.Context(), 1<<30)
	defer leave()
	send := func(key string, size int) answer {
		var packed strings.Builder
		z := gzip.NewWriter(&packed)
		_, _ = z.Write(make([]byte, size))
		_ = z.Close()
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		if size > 1<<20 {
			cancel() // or it would wait for ever
		}
		return serve(h, post("/", key, packed.String(), "Content-Encoding", "gzip").WithContext(ctx))
	}
	assert.Contains(t, send("large", 2<<20).body, "waited behind other large ones")
	send("medium", 1<<20)
	send("small", 100)
	assert.Equal(t, 2, b.count())
}

func TestAPartsHeaderOfManyParametersIsNotParsed(t *testing.T) {
	var form strings.Builder
	form.WriteString("--B\r\nContent-Disposition: form-data; name=\"a\"")
	for i := range 200_000 {
		form.WriteString(";p" + strconv.Itoa(i) + "*=1")
	}
	form.WriteString("\r\n\r\nv\r\n--B--\r\n")
	for name, route := range map[string]idempotency.Route{
		"fingerprint": {},
		"labels":      {Labels: []string{"a"}},
		"intent":      {Scope: idempotency.SingleCaller, Intent: &idempotency.Intent{Fields: []string{"a"}}},
	} {
		t.Run(name, func(t *testing.T) {
			h := newGuard(t, memory(), idempotency.Config{}).Middleware(route)(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
			r := post("/", "k", form.String(), "Content-Type", "multipart/form-data; boundary=B")
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			got := serve(h, r)
			runtime.ReadMemStats(&after)
			assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(8*form.Len()))
			if route.Intent != nil {
				assert.Contains(t, got.body, "header is larger than 16 KiB")
			} else {
				assert.Equal(t, http.StatusOK, got.status)
			}
		})
	}
}
