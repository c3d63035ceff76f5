package speed_test

import (
	"bytes"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
)

const charge = `{"amount":2599,"currency":"eur","customer":"cus_9s6XKzkNRiz8i3","payment_method":"pm_1MqLiJLkdIwHu7ix",` +
	`"description":"Order 4711 of 2 items","capture":true,"metadata":{"order_id":"4711","channel":"web"},"tags":["first","gift"],"tax":0.19}`

// smallBody is both the request and the response: 249 bytes of JSON.
var smallBody = padded(charge, 249)

// padded lengthens an object to exactly size bytes.
func padded(object string, size int) []byte {
	const member = `,"x":""`
	return fmt.Appendf(nil, `%s,"x":"%s"}`, object[:len(object)-1], bytes.Repeat([]byte("x"), size-len(object)-len(member)))
}

// listBody is a list of charges of exactly size bytes.
func listBody(size int) []byte {
	list := bytes.Repeat([]byte(","+charge), (size-32)/(len(charge)+1))
	return padded(`{"charges":[`+string(list[1:])+`]}`, size)
}

var jsonType = []string{"application/json"}

// bare is the handler under every contender.
var bare = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
	io.Copy(io.Discard, r.Body)
	respond(w, smallBody)
})

func respond(w http.ResponseWriter, body []byte) {
	w.Header()["Content-Type"] = jsonType
	w.WriteHeader(http.StatusCreated)
	w.Write(body)
}

// must ends the run, from any goroutine or process: a figure with errors in it is none.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

func newGuard(store idempotency.Store) *idempotency.Guard {
	g, err := idempotency.New(store, idempotency.Config{Logger: slog.New(slog.DiscardHandler)})
	must(err)
	return g
}

func onMemory(route idempotency.Route, h http.Handler) http.Handler {
	return newGuard(idempotency.NewMemoryStore(idempotency.MemoryConfig{})).Middleware(route)(h)
}

var keysMade atomic.Uint64

// newKeys returns keys of a UUID's shape that no one has used.
func newKeys(n int) []string {
	keys := make([]string, n)
	for i := range keys {
		k := keysMade.Add(1)
		keys[i] = fmt.Sprintf("%08x-0000-4000-8000-%012x", uint32(k*2654435761), k)
	}
	return keys
}

// A sender makes one request under a key. It is for one goroutine.
type sender func(key string)

// direct calls h without a socket, and without allocations of its own.
func direct(h http.Handler, body []byte) sender {
	r, w := httptest.NewRequest(http.MethodPost, "/v1/charges", nil), &sink{header: http.Header{}}
	reader, value := bytes.NewReader(nil), []string{""}
	r.Header = http.Header{"Content-Type": jsonType, "Idempotency-Key": value}
	r.Body, r.ContentLength = io.NopCloser(reader), int64(len(body))
	return func(key string) {
		value[0] = key
		reader.Reset(body)
		clear(w.header)
		w.status, w.size = 0, 0
		h.ServeHTTP(w, r)
		if w.status != http.StatusCreated || w.size != len(smallBody) {
			must(fmt.Errorf("status %d with %d bytes", w.status, w.size))
		}
	}
}

type sink struct {
	header       http.Header
	status, size int
}

func (s *sink) Header() http.Header    { return s.header }
func (s *sink) WriteHeader(status int) { s.status = status }

func (s *sink) Write(p []byte) (int, error) {
	s.size += len(p)
	return len(p), nil
}

// cost returns the time in nanoseconds and the allocations of each request.
func cost(send sender, keys []string) (ns, allocs float64) {
	var before, after runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&before)
	start := time.Now()
	for _, key := range keys {
		send(key)
	}
	took := time.Since(start)
	runtime.ReadMemStats(&after)
	n := float64(len(keys))
	return float64(took) / n, float64(after.Mallocs-before.Mallocs) / n
}

// rate returns the requests a second of so many goroutines, each with its own sender.
func rate(goroutines int, newSender func() sender, keys []string) float64 {
	var next atomic.Int64
	var wg sync.WaitGroup
	runtime.GC()
	start := time.Now()
	for range goroutines {
		wg.Go(func() {
			send := newSender()
			for i := next.Add(1) - 1; i < int64(len(keys)); i = next.Add(1) - 1 {
				send(keys[i])
			}
		})
	}
	wg.Wait()
	return float64(len(keys)) / time.Since(start).Seconds()
}

// rounds runs all contenders in turn, once for each of the benchmark's iterations, and
// reports the median of each figure. A ratio is taken within a round, so that a
// change in the machine's speed falls on both of its sides.
func rounds(b *testing.B, round func(note func(unit string, value float64))) {
	figures := map[string][]float64{}
	for b.Loop() {
		round(func(unit string, value float64) { figures[unit] = append(figures[unit], value) })
	}
	b.ReportMetric(0, "ns/op")
	for unit, values := range figures {
		slices.Sort(values)
		b.ReportMetric(values[len(values)/2], unit)
	}
}
