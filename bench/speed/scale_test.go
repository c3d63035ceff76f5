package speed_test

import (
	"bytes"
	"fmt"
	"net/http"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
)

// BenchmarkScale reports how much more ten times the input costs.
func BenchmarkScale(b *testing.B) {
	perRequest := func(body []byte, requests int) float64 {
		ns, _ := cost(direct(onMemory(idempotency.Route{}, bare), body), newKeys(requests))
		return ns
	}
	for _, c := range []struct {
		name string
		size int
		cost func(size int) float64
	}{
		{"records", 100_000, func(n int) float64 { return perRequest(smallBody, n) * float64(n) }},
		{"body", 100 << 10, func(n int) float64 { return perRequest(listBody(n), 100) }},
		{"members", 1000, func(n int) float64 {
			var members []byte
			for i := range n {
				members = fmt.Appendf(members, `,"%08x":1`, uint32(i*2654435761))
			}
			return perRequest(fmt.Appendf(nil, "{%s}", members[1:]), 100)
		}},
		{"nesting", 99, func(n int) float64 {
			return perRequest(fmt.Appendf(nil, "%s0%s", bytes.Repeat([]byte(`{"z":1,"a":`), n), bytes.Repeat([]byte("}"), n)), 1000)
		}},
		{"waiters", 1000, wake},
	} {
		b.Run(c.name, func(b *testing.B) {
			rounds(b, func(note func(string, float64)) { note("cost-at-10x", c.cost(10*c.size)/c.cost(c.size)) })
		})
	}
}

// wake returns the time from the end of a handler until so many waiters have its result.
func wake(waiters int) float64 {
	var ended time.Time
	var arrived, answered sync.WaitGroup
	arrived.Add(waiters)
	h := onMemory(idempotency.Route{Wait: time.Minute}, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		arrived.Wait()
		time.Sleep(100 * time.Millisecond)
		runtime.GC()
		ended = time.Now()
		bare(w, r)
	}))
	for range waiters {
		send := direct(h, smallBody)
		answered.Go(func() {
			arrived.Done()
			send("one-key")
		})
	}
	answered.Wait()
	return float64(time.Since(ended))
}
