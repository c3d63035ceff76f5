package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func cartOf(n int) cart { return cart{"book", fmt.Sprint("card-", n), fmt.Sprint(n, "@example.com")} }

func at(point string) func(string) bool { return func(p string) bool { return p == point } }

// assertOneOfEach checks that there is one of each effect, and that the answer names it.
func (w *world) assertOneOfEach(c cart, status int, body string) {
	var o order
	if assert.Equal(w.t, http.StatusCreated, status, "%v: %s", c, body) && assert.NoError(w.t, json.Unmarshal([]byte(body), &o)) {
		assert.Equal(w.t, effects{[]string{fmt.Sprint(o.ID)}, []string{o.Charge}, []string{o.Mail}}, w.effectsOf(c), c)
	}
}

func TestKilledAtEveryPointEachEffectHappensOnce(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	survivor := w.start()
	type answer struct {
		status int
		body   string
	}
	answers := map[cart]*answer{}
	var retries sync.WaitGroup
	defer retries.Wait()

	kills := map[string]int{}
	kill := func(fatal func(string) bool) bool {
		c, a := cartOf(len(answers)), new(answer)
		point := w.start().dieOver(c, fatal)
		if e := w.effectsOf(c); point != "" {
			kills[fmt.Sprintf("%s, with %d%d%d", point, len(e.orders), len(e.charges), len(e.mails))]++
		}
		answers[c] = a
		retries.Go(func() { a.status, a.body = survivor.sendUntilAnswered(c) })
		return point != ""
	}
	// Messages to the database are counted from the request and from each provider's
	// answer, so that those of background work cannot shift the count far.
	for _, from := range []string{"", "after the charge", "after the mail"} {
		for n, killed := 1, true; killed; n++ {
			require.Less(t, n, 500)
			left, counting := n, from == ""
			killed = kill(func(point string) bool {
				if !strings.HasSuffix(point, "statement") {
					counting = point == from
				} else if counting {
					left--
				}
				return left == 0
			})
		}
	}
	for _, effect := range []string{"charge", "mail"} {
		for _, when := range []string{"before", "inside", "after"} {
			assert.True(t, kill(at(when+" the "+effect)))
		}
	}
	retries.Wait()

	// The digits count the orders, charges and mails that a kill left.
	for _, point := range slices.Sorted(maps.Keys(kills)) {
		t.Logf("%3d kills %s", kills[point], point)
	}
	for _, left := range []string{"000", "100", "110", "111"} {
		assert.Contains(t, kills, "before a statement, with "+left)
		assert.Contains(t, kills, "after a statement, with "+left)
	}
	for c, a := range answers {
		_, again := survivor.sendUntilAnswered(c)
		assert.Equal(t, a.body, again)
		w.assertOneOfEach(c, a.status, a.body)
	}
	assert.Equal(t, len(answers), w.unitsSold())
}

func TestARefusedOrderLeavesNothing(t *testing.T) {
	t.Parallel()
	w := newWorld(t)
	survivor := w.start()
	declined := cart{"book", "declined", "a@example.com"}
	require.NotEmpty(t, w.start().dieOver(declined, at("after the charge")))
	require.Equal(t, 1, w.unitsSold())
	for c, want := range map[cart]int{
		declined:                          http.StatusPaymentRequired,
		{"moon", "card", "b@example.com"}: http.StatusNotFound,
		{"book", "", "c@example.com"}:     http.StatusBadRequest,
	} {
		for range 2 {
			status, body := survivor.sendUntilAnswered(c)
			assert.Equal(t, want, status, body)
		}
		assert.Zero(t, w.effectsOf(c))
	}
	assert.Zero(t, w.unitsSold())
}

func TestWithNoRetryTheWatcherFindsTheMailAndReportsTheOrder(t *testing.T) {
	t.Parallel()
	w, c := newWorld(t), cartOf(0)
	require.NotEmpty(t, w.start().dieOver(c, at("after the mail")))

	restarted := w.start("-watch", "100ms")
	defer time.AfterFunc(patience, restarted.Kill).Stop()
	for awaited := map[string]bool{`"mail" turned out to be done`: true, `"POST /checkout" needs attention`: true}; len(awaited) > 0; {
		line, err := restarted.out.ReadString('\n')
		require.NoError(t, err, "no notice of %v", awaited)
		t.Log(line)
		notice, _, _ := strings.Cut(line, ":")
		delete(awaited, notice)
	}
	status, body := restarted.sendUntilAnswered(c)
	w.assertOneOfEach(c, status, body)
}
