package idempotency_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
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
	"github.com/idempotency/idempotency/internal/spool"
)

// All that is allocated counts, so the bound holds whenever the collector runs.
func TestABodyTakesAtMostEightTimesItsSize(t *testing.T) {
	const size = 4 << 20
	repeat := func(open, item, end string) string { return open + strings.Repeat(item, size/len(item)) + end }
	numbered := func(open, format, end string) string {
		b := []byte(open)
		for i := int64(0); len(b) < size; i++ {
			b = fmt.Appendf(b, format, strconv.FormatInt(i, 36))
		}
		return string(b) + end
	}
	const json, form, multi = "application/json", "application/x-www-form-urlencoded", "multipart/form-data; boundary=b"
	const part = "--b\r\nContent-Disposition: form-data; name=a"
	shapes := []struct{ name, label, body string }{
		{"one name", json, repeat(`{"a":1,`, `"":0,`, `"t":0}`)},
		{"many names", json, numbered(`{"a":{`, `"%s":0,`, `"":0}}`)},
		{"zeros", json, repeat(`{"a":[`, `0,`, `0]}`)},
		{"fractions", json, repeat(`{"a":[`, `1.1,`, `0]}`)},
		{"objects", json, repeat(`[`, `{"a":1,"t":0},`, `{"a":1}]`)},
		{"nesting", json, repeat(`{"a":[`, strings.Repeat("[", 900)+strings.Repeat("]", 900)+",", `0]}`)},
		{"escapes", json, repeat(`{"a":"\n`, `x`, `"}`)},
		{"commas", json, repeat(`{"a":"`, `,0`, `"}`)},
		{"form", form, repeat(`a=+`, `x`, ``)},
		{"brackets", form, repeat(`a=1&b`, `[c`, `=1`)},
		{"multipart", multi, repeat(part+"\r\n\r\n", `x`, "\r\n--b--")},
	}
	intents := map[string]*idempotency.Intent{
		"key": nil, "whole": {}, "ignore": {Ignore: []string{"t"}}, "field": {Fields: []string{"a"}, Ignore: []string{"t"}},
	}
	for _, shape := range shapes {
		for name, intent := range intents {
			for _, coding := range []string{"identity", "gzip"} {
				if coding == "gzip" && shape.name != "one name" {
					continue
				}
				body := []byte(shape.body)
				if coding == "gzip" {
					var packed bytes.Buffer
					z := gzip.NewWriter(&packed)
					_, _ = z.Write(body)
					_ = z.Close()
					body = packed.Bytes()
				}
				r := httptest.NewRequest(http.MethodPost, "/", bytes.NewReader(body))
				r.Header = http.Header{"Content-Type": {shape.label}, "Content-Encoding": {coding}, "Idempotency-Key": {"k"}}
				var read int64
				h := newGuard(t, memory(), idempotency.Config{}).Middleware(idempotency.Route{Intent: intent, Scope: idempotency.SingleCaller})(
					http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { read, _ = io.Copy(io.Discard, r.Body) }))
				w := httptest.NewRecorder()
				var before, after runtime.MemStats
				runtime.ReadMemStats(&before)
				h.ServeHTTP(w, r)
				runtime.ReadMemStats(&after)
				times := float64(after.TotalAlloc-before.TotalAlloc) / size
				if times > 8 || read != int64(len(body)) {
					t.Errorf("%s, %s, %s: took %.1f times its size; the handler read %d bytes; %.200s", shape.name, name, coding, times, read, w.Body)
				}
			}
		}
	}
}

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
