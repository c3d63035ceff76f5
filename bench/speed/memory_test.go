package speed_test

import (
	"encoding/json"
	"log"
	"math"
	"os"
	"os/exec"
	"runtime"
	"runtime/metrics"
	"testing"

	"github.com/idempotency/idempotency"
)

// TestMain lets the test binary be the processes that the benchmarks start.
func TestMain(m *testing.M) {
	switch args := append(os.Args[1:], "", ""); args[0] {
	case "bare-proxy":
		log.Fatal(serveBareProxy(args[1]))
	case "measure":
		must(json.NewEncoder(os.Stdout).Encode(measure(args[1], args[2])))
	default:
		os.Exit(m.Run())
	}
}

type figures struct {
	NS, Allocs             [2]float64 // over the bare handler: for a first run, and for a replay
	BytesEach, GCCPUMillis float64
}

// apart measures in a new process, so that no contender pays for another's heap.
func apart(contender, workload string) (f figures) {
	cmd := exec.Command(os.Args[0], "measure", contender, workload)
	cmd.Stderr = os.Stderr
	out, err := cmd.Output()
	must(err)
	must(json.Unmarshal(out, &f))
	return f
}

func measure(contender, workload string) (f figures) {
	body, requests := smallBody, 100_000
	if workload == "16KiB" {
		body, requests = listBody(16<<10), 2_000
	}
	base, guarded := direct(bare, body), direct(newFloor(), body)
	switch contender {
	case "default":
		guarded = direct(onMemory(idempotency.Route{}, bare), body)
	case "raw":
		guarded = direct(onMemory(idempotency.Route{Fingerprint: idempotency.RawFingerprint}, bare), body)
	case "unguarded":
		guarded = direct(onMemory(idempotency.Route{Header: "Absent"}, bare), body)
	case "fiber":
		base, guarded = onFiber(false, body), onFiber(true, body)
	}
	if workload == "million" {
		return fill(guarded)
	}

	keys := newKeys(requests)
	baseNS, baseAllocs := cost(base, keys)
	for pass := range f.NS {
		ns, allocs := cost(guarded, keys)
		f.NS[pass], f.Allocs[pass] = ns-baseNS, math.Round(math.Abs(allocs-baseAllocs))
	}
	return f
}

func fill(send sender) figures {
	const records, chunk = 1_000_000, 10_000
	before, _ := heap()
	for range records / chunk {
		for _, key := range newKeys(chunk) {
			send(key)
		}
	}
	size, gc := heap()
	runtime.KeepAlive(send)
	return figures{BytesEach: (size - before) / records, GCCPUMillis: gc * 1000}
}

// heap collects the garbage. It returns what is left, and the CPU time that took.
func heap() (size, gcSeconds float64) {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/cpu/classes/gc/total:cpu-seconds"}}
	runtime.GC()
	metrics.Read(samples)
	before := samples[1].Value.Float64()
	runtime.GC()
	metrics.Read(samples)
	return float64(samples[0].Value.Uint64()), samples[1].Value.Float64() - before
}

func BenchmarkMemory(b *testing.B) {
	for _, workload := range []string{"249B", "16KiB"} {
		b.Run(workload, func(b *testing.B) {
			rounds(b, func(note func(string, float64)) {
				var floor figures
				for _, contender := range []string{"floor", "default", "raw", "fiber"} {
					f := apart(contender, workload)
					if contender == "floor" {
						floor = f
					}
					for pass, name := range []string{"first:" + contender, "replay:" + contender} {
						note(name+"-ns", f.NS[pass])
						if contender != "floor" {
							note(name+"/floor", f.NS[pass]/floor.NS[pass])
							note(name+"-allocs", f.Allocs[pass])
						}
					}
				}
			})
		})
	}
}

func BenchmarkUnguarded(b *testing.B) {
	rounds(b, func(note func(string, float64)) {
		f := apart("unguarded", "249B")
		note("ns", f.NS[0])
		note("allocs", f.Allocs[0])
	})
}

func BenchmarkMillionRecords(b *testing.B) {
	rounds(b, func(note func(string, float64)) {
		ours, fiber := apart("default", "million"), apart("fiber", "million")
		note("B/record", ours.BytesEach)
		note("fiber-B/record", fiber.BytesEach)
		note("gc-ms", ours.GCCPUMillis)
		note("fiber-gc-ms", fiber.GCCPUMillis)
		note("gc/fiber", ours.GCCPUMillis/fiber.GCCPUMillis)
	})
}
