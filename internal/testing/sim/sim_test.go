package sim

import (
	"cmp"
	"flag"
	"maps"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
)

const (
	defaultSeeds  = 2000
	progressEvery = 10_000
)

var (
	seedFlag   = flag.Uint64("seed", 0, "play this seed alone, or with -seeds start from it")
	seedsFlag  = flag.Uint64("seeds", 0, "how many seeds to play (default 2000)")
	shrinkFlag = flag.Bool("shrink", true, "shrink the first history of each violation, and print its trace")
	untilFlag  = flag.String("until", "", "stop at the first history that shows this violation")
	crowdFlag  = flag.Int("crowd", 2, "how many orders with one client each history has")
)

func TestEveryHistoryKeepsTheGuarantee(t *testing.T) {
	first, count := cmp.Or(*seedFlag, 1), cmp.Or(*seedsFlag, defaultSeeds)
	if *seedFlag != 0 && *seedsFlag == 0 {
		count = 1
		p := newPlan(first, *crowdFlag)
		t.Logf("seed %d, %+v:\n%s", first, p.setup, strings.Join(run(t, p, true).trace, "\n"))
	}

	defer debug.SetGCPercent(debug.SetGCPercent(800)) // little outlives a history
	seedsOf, reached, sum := map[violation][]uint64{}, map[milestone]int{}, totals{}
	for i := range count {
		h := run(t, newPlan(first+i, *crowdFlag), false)
		sum.add(h.totals)
		for v := range h.broken {
			if seedsOf[v] = append(seedsOf[v], first+i); len(seedsOf[v]) == 1 {
				t.Logf("seed %d is the first to show: %s", first+i, v)
			}
		}
		if _, shown := h.broken[violation(*untilFlag)]; shown {
			t.Fatalf("%s%s: at seed %d", violationPrefix, *untilFlag, first+i)
		}
		for m, n := range h.reached {
			reached[m] += n
		}
		if (i+1)%progressEvery == 0 {
			t.Logf("so far: %v", sum)
		}
	}

	t.Logf("seeds %d to %d: %v", first, first+count-1, sum)
	for _, v := range slices.Sorted(maps.Keys(seedsOf)) {
		seeds := seedsOf[v]
		t.Errorf("%s%s: in %d histories, such as %v", violationPrefix, v, len(seeds), seeds[:min(len(seeds), 10)])
		if *shrinkFlag {
			p, trace := shrink(t, newPlan(seeds[0], *crowdFlag), v)
			t.Logf("seed %d, shrunk, %+v:\n%s", p.seed, p.setup, strings.Join(trace, "\n"))
		}
	}
	if count < defaultSeeds {
		return
	}
	for _, m := range milestones {
		t.Logf("%7d %s", reached[m], m)
		if reached[m] == 0 {
			t.Errorf("no history reached this case: %s", m)
		}
	}
}

// violationPrefix marks the lines of the output that name a violation.
const violationPrefix = "violation: "

// Each of these showed a fault that the default seeds do not reach.
func TestHistoriesThatOnceBrokeTheGuarantee(t *testing.T) {
	for _, seed := range []uint64{15889, 279566} {
		for v := range run(t, newPlan(seed, 20), false).broken {
			t.Errorf("%s%s: at seed %d", violationPrefix, v, seed)
		}
	}
}
