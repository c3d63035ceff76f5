//go:build !race

// The race detector allocates for itself, and empties pools at random.

package idempotency_test

import (
	"bytes"
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// ranAlone runs the test in a process of its own, where no other test's goroutines
// allocate. In that process it returns false.
func ranAlone(t *testing.T) bool {
	const alone = "IDEMPOTENCY_TEST_ALONE"
	if os.Getenv(alone) != "" {
		return false
	}
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), alone+"=1")
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, out)
	}
	return true
}

// All that is allocated counts, so the bound holds whenever the collector runs.
func TestABodyTakesAtMostEightTimesItsSize(t *testing.T) {
	if ranAlone(t) {
		return
	}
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
				if read != int64(len(body)) {
					t.Fatalf("%s, %s, %s: the handler read %d bytes; %.200s", shape.name, name, coding, read, w.Body)
				}
				if times := float64(after.TotalAlloc-before.TotalAlloc) / size; times > 8 {
					t.Errorf("%s, %s, %s: took %.1f times its size", shape.name, name, coding, times)
				}
			}
		}
	}
}

// A reusedWriter allocates nothing of its own.
type reusedWriter struct {
	header http.Header
	status int
}

func (w *reusedWriter) Header() http.Header         { return w.header }
func (w *reusedWriter) WriteHeader(status int)      { w.status = status }
func (w *reusedWriter) Write(p []byte) (int, error) { return len(p), nil }

// One pointer that escapes, in a feature that is not even used, moves a whole attempt to the heap.
func TestThePlainCaseAllocatesTwice(t *testing.T) {
	if ranAlone(t) {
		return
	}
	const runs, body = 2000, `{"amount":5}`
	g, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{})
	require.NoError(t, err)
	effects, jsonType, response := 0, []string{"application/json"}, []byte(body)
	h := g.Middleware(idempotency.Route{})(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		effects++
		w.Header()["Content-Type"] = jsonType
		w.WriteHeader(http.StatusCreated)
		w.Write(response)
	}))
	keys := make([]string, runs+1) // AllocsPerRun warms up with one more
	for i := range keys {
		keys[i] = "a-key-that-is-long-enough-" + strconv.Itoa(i)
	}
	r, reader, w := post("/", "k", body), strings.NewReader(""), &reusedWriter{header: http.Header{}}
	r.Body = io.NopCloser(reader)

	for _, pass := range []string{"first runs", "replays"} {
		next := 0
		allocs := testing.AllocsPerRun(runs, func() {
			r.Header["Idempotency-Key"] = keys[next : next+1]
			next++
			reader.Reset(body)
			clear(w.header)
			h.ServeHTTP(w, r)
		})
		assert.LessOrEqual(t, allocs, 2.0, pass)
		assert.Equal(t, http.StatusCreated, w.status, pass)
		assert.Equal(t, len(keys), effects, pass)
	}
}
