package cli_test

import (
	"context"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// A lossyStore tells its guard of a loss when a test says so.
type lossyStore struct {
	idempotency.Store
	restore func(context.Context, idempotency.Loss) error
}

func (*lossyStore) Remember() int { return 100 }

func (s *lossyStore) OnLoss(restore func(context.Context, idempotency.Loss) error) func() {
	s.restore = restore
	return func() {}
}

// afterALoss returns two instances with a store in common and a journal each. The store has lost
// the keys "done" and "open", which the first remembers, and "other", which the second had written.
func afterALoss(t *testing.T) (first, second *desk, lossID, caveat string) {
	t.Helper()
	ctx, dir := t.Context(), t.TempDir()
	first = newDesk(t, "sqlite:"+filepath.Join(dir, "idem.db"), "file:"+filepath.Join(dir, "first.jsonl"))
	second = newDesk(t, first.opts.Store, "file:"+filepath.Join(dir, "second.jsonl"))
	store := &lossyStore{Store: first.backend.Store}
	var err error
	first.guard, err = idempotency.New(store, idempotency.Config{Journal: first.backend.Journal, Logger: slog.New(slog.DiscardHandler), StoreTimeout: time.Minute})
	require.NoError(t, err)
	first.pay("done", "A-1", 201)
	first.pay("open", "A-2", 0)
	second.pay("other", "A-3", 201)
	for _, key := range []string{"done", "open", "other"} {
		held, err := store.Get(ctx, idempotency.RecordID("", key))
		require.NoError(t, err)
		require.NoError(t, store.Release(ctx, held.ID, held.Owner))
		require.NoError(t, store.Forget(ctx, held.ID, held.Owner))
	}
	now := time.Now().UTC()
	require.NoError(t, store.restore(ctx, idempotency.Loss{ID: "1", From: now.Add(-time.Hour), Until: now, Certain: true}))
	mark, err := store.Get(ctx, idempotency.RecordID("", "open"))
	require.NoError(t, err)
	require.NoError(t, store.Renew(ctx, idempotency.Write{ID: mark.ID, Owner: mark.Owner, Data: mark.Data, TTL: time.Hour}), "its lease ends")
	listed := regexp.MustCompile(`(?m)^(\w{32}) +loss `).FindStringSubmatch(first.text("list"))
	require.NotNil(t, listed)
	return first, second, listed[1], "The store lost records written from " + now.Add(-time.Hour).Format(time.RFC3339) + " to " + now.Format(time.RFC3339)
}

func TestNoAnswerIsSureOfALostPeriodEvenOnceItIsAcknowledged(t *testing.T) {
	first, second, loss, caveat := afterALoss(t)
	export, page := filepath.Join(t.TempDir(), "export.csv"), second.console()
	require.NoError(t, os.WriteFile(export, []byte("invoice\nA-3\n"), 0o600))
	check := func() {
		for _, found := range []string{first.text("find", "invoice=A-1"), second.text("find", "invoice=A-3"), page.read("/find?q=invoice=A-3")} {
			assert.Contains(t, found, "Cannot tell")
			assert.Contains(t, found, caveat)
		}
		assert.Contains(t, second.text("find", "invoice=A-3", "--json"), `"maybe"`)
		_, unheardOf := second.idem(2, "show", "--key", "never")
		_, noPage := page.send(http.StatusNotFound, "/records/"+deskID("never"), nil)
		for _, text := range []string{
			unheardOf, noPage, second.text("find", "invoice=A-1"), second.text("show", "--key", "other"), second.text("show", loss),
			second.text("audit", "--effects", export, "--match", "invoice"), page.read("/search?q=never"), page.read("/records/" + deskID("other")),
		} {
			assert.NotContains(t, text, "It has expired")
			assert.Contains(t, text, caveat)
		}
	}
	check()
	assert.Contains(t, second.text("show", "--key", "other"), "may have been lost")
	first.pay("other", "A-3", 201)
	for _, d := range []*desk{first, second} {
		assert.Contains(t, d.text("show", "--key", "other"), caveat, "each journal has one of its two runs")
	}

	_, refusal := first.idem(2, "resolve", loss, "--did-not-happen", "--reason", "r")
	assert.Contains(t, refusal, "--acknowledge")
	_, refusal = first.idem(2, "resolve", deskID("open"), "--acknowledge", "--reason", "r")
	assert.Contains(t, refusal, "no loss")
	assert.Contains(t, first.text("resolve", loss, "--acknowledge", "--reason", "audited"), "is acknowledged")
	assert.NotContains(t, first.text("list"), loss)
	assert.Regexp(t, `(?s)acknowledged it.*audited`, first.text("show", loss))
	check()

	first.opts.Store = "sqlite:" + filepath.Join(t.TempDir(), "absent.db")
	assert.Contains(t, first.text("find", "invoice=A-1"), caveat, "the journal is enough")
}

func TestALossIsNoWriteAndAMarkSaysWhatItIs(t *testing.T) {
	d, _, loss, caveat := afterALoss(t)
	stats := d.text("stats")
	assert.Contains(t, stats, "2 attempts, 2 runs, 0 replays\n")
	assert.NotContains(t, stats, "records_lost")
	assert.Regexp(t, deskID("open")+` +unknown \(record lost\) .*invoice=A-2`, d.text("list"))
	assert.Contains(t, d.text("show", "--key", "open"), "this mark stands for it")
	assert.Contains(t, d.text("show", "--key", "done"), "done: it ran, but the store has lost its result")

	page := d.console()
	assert.Regexp(t, `(?s)`+caveat+`.*1 write needs a decision`, page.read("/"))
	assert.Contains(t, page.read("/records/"+deskID("done")), "The store has lost its result")
	form := page.get("/records/" + loss)
	assert.NotContains(t, form, "It happened")
	attempt := regexp.MustCompile(`name="attempt" value="(\w+)"`).FindStringSubmatch(form)[1]
	assert.Contains(t, page.settle(http.StatusOK, loss, decision(attempt, "acknowledge")), "Acknowledged")
	assert.NotContains(t, page.read("/"), caveat)

	assert.Contains(t, d.text("resolve", deskID("open"), "--happened", "--reason", "r"), "Retries get response_not_kept")
	assert.Contains(t, d.pay("open", "A-2", 201).Body.String(), "response_not_kept")
}
