package recall_test

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/storage/recall"
)

// A model forgets nothing, and knows how many notes ago each id was written.
type model struct {
	entries map[[16]byte]recall.Entry
	notedAt map[[16]byte]int
	notes   int
}

func (m *model) note(e recall.Entry) {
	m.notes++
	m.entries[e.ID], m.notedAt[e.ID] = e, m.notes
}

func TestAMemoryHasTheLastEntryOfEachRecentIDWithinItsBound(t *testing.T) {
	for seed := range uint64(200) {
		r := rand.New(rand.NewPCG(seed, 0))
		limit, ids, longestLife := 1+r.IntN(64), 1+r.IntN(200), []int64{5, 100, 1e6}[r.IntN(3)]
		memory, want := recall.New(limit), model{entries: map[[16]byte]recall.Entry{}, notedAt: map[[16]byte]int{}}
		var now int64
		for step := range 500 {
			now += r.Int64N(3)
			id := [16]byte{byte(r.IntN(ids))}
			switch was := memory.Get(id); r.IntN(5) {
			case 0:
				if memory.Free(was, now); was.State != recall.Free {
					want.note(recall.Entry{ID: id, Owner: was.Owner, Written: now})
				}
			case 1:
				was.Written-- // an entry that has been replaced since frees nothing
				memory.Free(was, now)
			default:
				e := recall.Entry{
					ID: id, Owner: [16]byte{byte(1 + r.IntN(3))}, Written: now, Expires: now + r.Int64N(longestLife),
					State: recall.Unknown + recall.State(r.IntN(3)), HasSteps: r.IntN(2) == 0, Overrules: r.IntN(2) == 0,
				}
				memory.Note(e)
				want.note(e)
			}
			if step%10 != 0 {
				continue
			}

			since := r.Int64N(now + 1)
			var listed []recall.Entry
			for id, e := range want.entries {
				if got := memory.Get(id); got != e {
					require.Equal(t, recall.Entry{ID: id}, got, "seed %d: an older entry counts again", seed)
					require.True(t, e.Expires < now || want.notes-want.notedAt[id] >= limit, "seed %d: %+v is forgotten too soon", seed, e)
				} else if e.Written >= since {
					listed = append(listed, e)
				}
			}
			require.ElementsMatch(t, listed, memory.Since(since), "seed %d", seed)
			require.LessOrEqual(t, len(memory.Since(0)), 9*((limit+7)/8), "seed %d", seed)
		}
	}
}
