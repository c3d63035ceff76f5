package agents

import (
	"flag"
	"fmt"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

var (
	episodeCount = flag.Int("episodes", 150, "how many episodes to play")
	seed         = flag.Uint64("seed", 1, "the seed of the episodes")
	kills        = flag.Bool("kills", false, "also play the episodes that kill the guard, and so wait for its lease of 30 seconds")
	otherIdem    = flag.String("other", "", "the `path` of another idem to play the same episodes through")
	traces       = flag.Int("traces", 5, "how many of the episodes that go wrong to print")
)

// hosts is how many hosts share the episodes that kill nothing.
const hosts = 4

type counts struct {
	duplicates      int // effects beyond an action's first
	falseSuccesses  int // actions with no effect that the model believes done
	blocked         int // actions with no effect that it gave up
	handedOver      int // actions with no effect that wait for a person, as a crash left an outcome unknown
	needless        int // actions that the guard held back although none of their calls had run
	needlessInPlain int // those of them in episodes with no fault and no repeat
}

func (c *counts) add(o counts) {
	c.duplicates += o.duplicates
	c.falseSuccesses += o.falseSuccesses
	c.blocked += o.blocked
	c.handedOver += o.handedOver
	c.needless += o.needless
	c.needlessInPlain += o.needlessInPlain
}

func (c counts) keepsThePromise() bool {
	return c == counts{handedOver: c.handedOver, needless: c.needless}
}

func (c counts) row(name string) string {
	return fmt.Sprintf("| %s | %d | %d | %d | %d | %d | %d |\n", name, c.duplicates, c.falseSuccesses, c.blocked, c.handedOver, c.needless, c.needlessInPlain)
}

func TestAScriptedModelHasOneEffectForEachAction(t *testing.T) {
	var episodes []episode
	for number := 1; len(episodes) < *episodeCount; number++ {
		if e := newEpisode(*seed, number); *kills || !e.has(processesDie) {
			episodes = append(episodes, e)
		}
	}
	table := "| Set-up | Duplicates | Omissions told as success | Omissions by a block | Handed to a person | Needless questions | Of those, in plain episodes |\n|---|---|---|---|---|---|---|\n"

	unguarded, _ := playAll(t, "unguarded", "", episodes)
	table += unguarded.row("no guard")
	assert.Positive(t, unguarded.duplicates, "the episodes must give a guard something to prevent")
	assert.Equal(t, counts{duplicates: unguarded.duplicates}, unguarded, "the model itself must leave nothing undone")

	if *otherIdem != "" {
		path, err := filepath.Abs(*otherIdem)
		require.NoError(t, err)
		other, _ := playAll(t, "other", path, episodes)
		table += other.row(filepath.Base(path))
	}

	guarded, failures := playAll(t, "guarded", testenv.BuildIdem(t), episodes)
	t.Logf("%s\n%s", describe(episodes), table+guarded.row("this checkout"))
	if len(failures) > 0 {
		slices.SortFunc(failures, func(a, b string) int { return len(a) - len(b) })
		t.Errorf("%d episodes went wrong. The shortest:\n\n%s", len(failures), strings.Join(failures[:min(len(failures), *traces)], "\n\n"))
	}
}

// playAll returns the sum of the counts, and the traces of the episodes that went wrong.
func playAll(t *testing.T, name, idem string, episodes []episode) (total counts, failures []string) {
	shares := make([][]episode, hosts)
	for i, e := range episodes {
		if e.has(processesDie) { // on a host of its own, so that all wait for their leases at once
			shares = append(shares, []episode{e})
		} else {
			shares[i%hosts] = append(shares[i%hosts], e)
		}
	}
	var mu sync.Mutex
	var wg sync.WaitGroup
	for i, share := range shares {
		wg.Go(func() {
			t.Run(name+"/"+strconv.Itoa(i), func(t *testing.T) {
				h := newHost(t, idem)
				for _, e := range share {
					c, trace := h.play(e)
					mu.Lock()
					if total.add(c); !c.keepsThePromise() {
						failures = append(failures, trace)
					}
					mu.Unlock()
				}
				h.stop()
			})
		})
	}
	wg.Wait()
	return total, failures
}

func describe(episodes []episode) string {
	var plain, actions, repeats, faulty int
	for _, e := range episodes {
		if e.isPlain() {
			plain++
		}
		for _, a := range e.actions {
			if actions++; a.repeat {
				repeats++
			}
			if len(a.faults) > 0 {
				faulty++
			}
		}
	}
	return fmt.Sprintf("%d scripted episodes, %d of them plain; %d actions, of which %d meet a fault and %d repeat the one before",
		len(episodes), plain, actions, faulty, repeats)
}
