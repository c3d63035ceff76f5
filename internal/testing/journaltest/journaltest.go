// Package journaltest checks what every [idempotency.Journal] must do.
package journaltest

import (
	"context"
	"fmt"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// Run runs the suite. open returns a journal that is empty.
func Run(t *testing.T, open func(*testing.T) idempotency.Journal) {
	for _, c := range []struct {
		name string
		test func(*testing.T, idempotency.Journal)
	}{
		{"an entry comes back whole", roundTrip},
		{"a query selects what Match does", queries},
		{"text stays text", oddText},
		{"concurrent attempts keep their order", concurrent},
		{"a search can be left, repeated and appended in", iteration},
		{"an ended context is an error", ended},
		{"pruning deletes what is older, and no more", pruning},
	} {
		t.Run(c.name, func(t *testing.T) { c.test(t, open(t)) })
	}
}

// Entry returns the nth of a series of distinct entries, a second apart.
func Entry(n int) idempotency.Entry {
	name := strconv.Itoa(n)
	return idempotency.Entry{
		Time:    time.Date(2026, 1, 31, 12, 0, n, 123456000, time.UTC),
		ID:      idempotency.RecordID("acme", name),
		Attempt: fmt.Sprintf("%032x", n), Scope: "5f1d0c6e8a3b4c7d9e2f1a0b3c4d5e6f",
		Front: "http", Operation: "POST /payments", Fields: map[string]string{"invoice": "A-" + name},
		Verdict: idempotency.VerdictRan, Status: 201, Duration: 1500 * time.Microsecond, Instance: "web-1:42",
	}
}

// Append appends the entries in turn, and returns them.
func Append(t testing.TB, j idempotency.Journal, entries ...idempotency.Entry) []idempotency.Entry {
	t.Helper()
	for _, e := range entries {
		require.NoError(t, j.Append(t.Context(), e))
	}
	return entries
}

// Search returns all that q selects.
func Search(t testing.TB, j idempotency.Journal, q idempotency.Query) (found []idempotency.Entry) {
	t.Helper()
	for e, err := range j.Search(t.Context(), q) {
		require.NoError(t, err)
		e.Time = e.Time.UTC()
		found = append(found, e)
	}
	return found
}

func pruning(t *testing.T, j idempotency.Journal) {
	p, ok := j.(idempotency.JournalPruner)
	if !ok {
		t.Skip("it cannot be pruned")
	}
	all := Append(t, j, Entry(0), Entry(1), Entry(2), Entry(3))
	for _, n := range []int{0, 1, 1, 3} {
		require.NoError(t, p.Prune(t.Context(), Entry(n).Time))
		all = append(all, Append(t, j, Entry(len(all)))...)
		assert.Equal(t, all[n:], Search(t, j, idempotency.Query{}))
	}
	require.NoError(t, p.Prune(t.Context(), Entry(len(all)).Time))
	assert.Empty(t, Search(t, j, idempotency.Query{}))
}

func roundTrip(t *testing.T, j idempotency.Journal) {
	assert.Empty(t, Search(t, j, idempotency.Query{}))
	full := Entry(1)
	full.By = "ana@example.com"
	full.Reason, full.Replaces, full.Elsewhere, full.Transactional = "the bank confirmed it", Entry(0).Attempt, true, true
	bare := idempotency.Entry{Time: Entry(2).Time, Attempt: Entry(2).Attempt, Verdict: "key_missing"}
	inDoubt := Entry(3)
	inDoubt.Verdict, inDoubt.Transactional = "commit_unknown", true
	step := Entry(4)
	step.Verdict, step.Resumes, step.StepOf, step.Step = idempotency.VerdictInterrupted, Entry(0).Attempt, full.ID, 2
	shadowed, keyless := Entry(5), Entry(6)
	shadowed.Verdict, shadowed.Shadow = idempotency.VerdictShadowed, &idempotency.Shadow{
		KeyFrom: "caller", Route: "POST /payments", Fingerprint: "0a", Caller: "0b", Refusal: "scope_missing", Effect: "done",
		Delivered: true, Fields: map[string]string{"invoice": "0c", "v": "0d"}, Partial: true, HashKey: "0e",
	}
	keyless.Verdict, keyless.Shadow = idempotency.VerdictShadowed, &idempotency.Shadow{Effect: "unknown"}
	assert.Equal(t, Append(t, j, full, bare, inDoubt, step, shadowed, keyless), Search(t, j, idempotency.Query{}))
}

func queries(t *testing.T, j idempotency.Journal) {
	type fields = map[string]string
	all := []idempotency.Entry{Entry(0), Entry(1), Entry(2), Entry(3), Entry(10)}
	all[2].ID, all[2].Fields = all[1].ID, fields{"invoice": "A-1", "supplier": "acme", "note": ""}
	all[3].ID, all[3].Fields = idempotency.ID{}, fields{"order": "A-1"}
	all[0].KeyHash, all[0].StepOf = idempotency.KeyHash("k"), all[4].ID
	all[4].Fields["lines"], all[4].Lists = `["X-1",`, fields{"lines": `["X-1",500.00]`}
	Append(t, j, all...)
	for name, c := range map[string]struct {
		query idempotency.Query
		want  []int
	}{
		"id":                 {idempotency.Query{ID: all[1].ID}, []int{1, 2}},
		"another id":         {idempotency.Query{ID: Entry(99).ID}, nil},
		"since is inclusive": {idempotency.Query{Since: all[3].Time}, []int{3, 4}},
		"until is exclusive": {idempotency.Query{Until: all[2].Time}, []int{0, 1}},
		"another time zone":  {idempotency.Query{Since: all[3].Time.In(time.FixedZone("", 5*3600))}, []int{3, 4}},
		"a field":            {idempotency.Query{Fields: fields{"invoice": "A-1"}}, []int{1, 2}},
		"two fields":         {idempotency.Query{Fields: fields{"invoice": "A-1", "supplier": "acme"}}, []int{2}},
		"an empty value":     {idempotency.Query{Fields: fields{"note": ""}}, []int{2}},
		"letter case":        {idempotency.Query{Fields: fields{"invoice": "a-1"}}, nil},
		"a likeness":         {idempotency.Query{Like: []string{"#a-1"}}, []int{1, 2, 3}},
		"two likenesses":     {idempotency.Query{Like: []string{"a-1", "ACME"}}, []int{2}},
		"an item":            {idempotency.Query{Like: []string{"500"}}, []int{4}},
		"another front":      {idempotency.Query{Front: "mcp"}, nil},
		"a front":            {idempotency.Query{Front: "http", Since: all[4].Time}, []int{4}},
		"a key":              {idempotency.Query{KeyHash: idempotency.KeyHash("k")}, []int{0}},
		"a call's steps":     {idempotency.Query{StepOf: all[4].ID}, []int{0}},
		"an id's start":      {idempotency.Query{IDPrefix: all[1].ID.String()[:9]}, []int{1, 2}},
		"no id's start":      {idempotency.Query{IDPrefix: "0000000z"}, nil},
		"no wildcards":       {idempotency.Query{Fields: fields{"invoice": "A_%"}}, nil},
		"all at once":        {idempotency.Query{ID: all[1].ID, Since: all[2].Time, Until: all[4].Time, Fields: fields{"invoice": "A-1"}}, []int{2}},
	} {
		var want []idempotency.Entry
		for _, i := range c.want {
			want = append(want, all[i])
		}
		assert.Equal(t, want, Search(t, j, c.query), name)
	}
}

func oddText(t *testing.T, j idempotency.Journal) {
	for i, text := range []string{"a\nb\r\n", "nul\x00", `"\`, "'; --", "<A&B>", "Zoë 請求 🧾\u2028", "a.b[0]", "v", `{"v":1,"time":"`} {
		e := Entry(i)
		e.Operation, e.Reason, e.By, e.Fields = text, text, text, map[string]string{text: text}
		assert.Equal(t, Append(t, j, e), Search(t, j, idempotency.Query{Fields: e.Fields}), "%q", text)
	}
}

func concurrent(t *testing.T, j idempotency.Journal) {
	const writers, each = 50, 12 // more entries than a page is likely to hold
	want := map[string][]idempotency.Verdict{}
	var wg sync.WaitGroup
	for w := range writers {
		verdicts := []idempotency.Verdict{idempotency.VerdictStarted, idempotency.VerdictRan}
		for i := range each {
			want[Entry(w*each+i).Attempt] = verdicts
		}
		wg.Go(func() {
			for i := range each {
				e := Entry(w*each + i)
				e.Time = Entry(0).Time // so that time cannot be what orders them
				for _, e.Verdict = range verdicts {
					assert.NoError(t, j.Append(t.Context(), e))
				}
			}
		})
	}
	wg.Wait()
	got := map[string][]idempotency.Verdict{}
	for _, e := range Search(t, j, idempotency.Query{}) {
		got[e.Attempt] = append(got[e.Attempt], e.Verdict)
	}
	assert.Equal(t, want, got)
}

func iteration(t *testing.T, j idempotency.Journal) {
	Append(t, j, Entry(0), Entry(1))
	search := j.Search(t.Context(), idempotency.Query{})
	for i := range 2 {
		for e, err := range search {
			require.NoError(t, err)
			assert.Equal(t, Entry(0).Fields, e.Fields)
			clear(e.Fields)
			Append(t, j, Entry(2+i))
			break
		}
	}
	assert.Len(t, Search(t, j, idempotency.Query{}), 4)
}

func ended(t *testing.T, j idempotency.Journal) {
	Append(t, j, Entry(0))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, j.Append(ctx, Entry(1)), context.Canceled)
	var errs []error
	for _, err := range j.Search(ctx, idempotency.Query{}) {
		errs = append(errs, err)
	}
	require.Len(t, errs, 1)
	assert.ErrorIs(t, errs[0], context.Canceled)
}
