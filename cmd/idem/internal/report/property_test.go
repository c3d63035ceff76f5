package report_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http/httptest"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/identity/intent"
)

// A sent is one attempt at the write with this number.
type sent struct {
	write  int
	at     time.Duration
	path   string
	values fields
	lost   bool
}

// generate returns interleaved traffic, in which no name keeps a field from being ignored.
func generate(rng *rand.Rand) (all []sent) {
	pick := func(from ...float64) float64 { return from[rng.IntN(len(from))] }
	var (
		losses, givesUp, outages = pick(0.05, 0.2, 0.4), pick(0, 0.2, 1), pick(0, 0, 0.02)
		rewords, stamps, paths   = pick(0, 0.5, 1), pick(0, 1), pick(0, 3, 1000)
		amounts, pace            = int(pick(1, 5, 100, 1e6)), pick(0.1, 5, 300)
		twins                    = pick(0, 0, 0.05) // the share of writes that copy an earlier one but for one field
		now                      time.Duration
		outage                   int
		firsts                   []sent
	)
	for n := range 20 + rng.IntN(200) {
		now += time.Duration(rng.ExpFloat64() * pace * float64(time.Second))
		s := sent{write: n, path: "/do", values: fields{"bill": fmt.Sprint(n), "b": fmt.Sprint(rng.IntN(amounts)), "c": fmt.Sprint(rng.IntN(amounts))}}
		if paths > 0 {
			s.path = fmt.Sprint("/do/", rng.IntN(int(paths)))
		}
		if n > 0 && rng.Float64() < twins {
			old := firsts[rng.IntN(n)]
			s.path, s.values = old.path, maps.Clone(old.values)
			if name := []string{"bill", "b", "c", ""}[rng.IntN(4)]; name != "" {
				s.values[name] = fmt.Sprint("twin", n)
			} else {
				now += 24 * time.Hour // the same again, much later
			}
		}
		if outage--; rng.Float64() < outages {
			outage = rng.IntN(20)
		}
		firsts = append(firsts, s)
		for s.at = now; s.at < now+3*time.Minute; s.at += time.Duration(1+rng.IntN(30)) * time.Second {
			if s.values, s.lost = maps.Clone(s.values), outage > 0 || rng.Float64() < losses; stamps > 0 {
				s.values["d"] = s.at.String()
			}
			if s.at > now && rng.Float64() < rewords {
				s.values["c"] = fmt.Sprint("reworded", len(all))
			}
			if all = append(all, s); !s.lost || rng.Float64() < givesUp {
				break
			}
		}
	}
	slices.SortStableFunc(all, func(a, b sent) int { return cmp.Compare(a.at, b.at) })
	return all
}

// No journal can tell one kind of new write from a retry: it comes soon after a lost answer, and
// differs only in a field that retries change too. Those are counted apart, and must stay rare.
func TestNoDistinctWriteIsLostUnderTheSuggestion(t *testing.T) {
	var rules, ignoring, stopped, lookAlikes int
	for seed := range uint64(1000) {
		traffic := generate(rand.New(rand.NewPCG(seed, 16)))
		var j tape
		for _, s := range traffic {
			if j.now = s.at; s.lost {
				j.write("POST "+s.path, s.values, lost)
			} else {
				j.write("POST "+s.path, s.values)
			}
		}
		r, c := j.read(t)
		if len(ignored(c)) == 0 {
			continue
		}
		route := c.Routes[0]
		require.Subset(t, []string{"c", "d"}, route.Intent.Ignore, "seed %d\n%s", seed, r.Config())
		rules, ignoring = rules+1, ignoring+min(len(route.Intent.Ignore), 1)

		records, latest := map[string]sent{}, map[string]sent{}
		for _, s := range traffic {
			body, _ := json.Marshal(s.values)
			id, err := intent.Spec{Fields: route.Intent.Fields, Ignore: route.Intent.Ignore}.Request(httptest.NewRequest("POST", s.path, nil), body, 1<<20)
			require.NoError(t, err)
			first, held := records[id.Key]
			before := latest[id.Key]
			latest[id.Key] = s
			if !held || s.at-first.at > cmp.Or(route.TTL, 24*time.Hour) {
				records[id.Key] = s
				continue
			}
			if stopped++; before.write != s.write {
				require.True(t, before.lost, "seed %d: write %d is taken for %d\n%s", seed, s.write, before.write, r.Config())
				require.Contains(t, route.Intent.Ignore, "c", "seed %d", seed)
				lookAlikes++
			}
		}
	}
	t.Logf("%d rules, %d of which ignore a field, stopped %d writes; %d were look-alikes", rules, ignoring, stopped, lookAlikes)
	assert.Less(t, lookAlikes*5000, stopped)
	assert.Greater(t, ignoring, 50, "to suggest nothing is safe, and useless")
}
