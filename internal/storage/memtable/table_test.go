package memtable_test

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/storage/memtable"
)

func idOf(n int) (id [16]byte) {
	binary.LittleEndian.PutUint64(id[:], uint64(n))
	return id
}

func same(a, b *memtable.Record) bool {
	return a.ID == b.ID && a.Owner == b.Owner && a.Done == b.Done && bytes.Equal(a.Data, b.Data) &&
		a.Expires == b.Expires && a.Claimed == b.Claimed && a.Lapses == b.Lapses
}

func TestTableAgreesWithAMap(t *testing.T) {
	const limit = 1 << 20
	tests := []struct {
		name                 string
		ids, steps           int
		maxData, donePercent int
	}{
		{"few ids, rewritten often", 500, 40_000, 600, 50},
		{"enough ids to split and merge leaves", 100_000, 160_000, 20, 3},
		{"records around the size that gets its own segment", 2_000, 15_000, 5_000, 50},
		{"records larger than a segment", 100, 1_000, 140_000, 50},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				source := rand.NewChaCha8([32]byte{1})
				rng, noise := rand.New(source), make([]byte, 2*tt.maxData)
				source.Read(noise)
				ttls := []time.Duration{time.Second, time.Minute, 50 * time.Hour, 60 * time.Hour, 720 * time.Hour}
				table, start := memtable.New(limit), time.Now()
				model := map[[16]byte]*memtable.Record{}

				lock := func(s *memtable.Slot, id [16]byte) {
					table.Lock(s, id)
					want := model[id]
					if live := want != nil && want.Expires > s.Now; live != s.Found || live && !same(want, &s.Record) {
						t.Fatalf("id %x: found %v %+v, want %+v", id, s.Found, s.Record, want)
					}
				}
				compare := func() {
					unfinished := 0
					for id := range model {
						var s memtable.Slot
						if lock(&s, id); s.Found && !s.Done {
							unfinished++
						}
						s.Unlock()
					}
					for position := uint64(0); position < memtable.End; {
						position = table.Unfinished(position, 100, func(r *memtable.Record, _ time.Duration) {
							if unfinished--; r.Done || !same(model[r.ID], r) {
								t.Errorf("listed %+v, want %+v", r, model[r.ID])
							}
						})
					}
					require.Zero(t, unfinished, "records missing from the list")
				}

				for range tt.steps {
					var s memtable.Slot
					id := idOf(rng.IntN(tt.ids))
					if lock(&s, id); rng.IntN(10) == 0 {
						s.Delete()
						delete(model, id)
					} else {
						r := &memtable.Record{
							ID: id, Owner: idOf(rng.Int()), Done: rng.IntN(100) < tt.donePercent,
							Data:    noise[rng.IntN(tt.maxData):][:rng.IntN(tt.maxData)],
							Expires: s.After(ttls[rng.IntN(len(ttls))]),
						}
						if !r.Done {
							r.Claimed, r.Lapses = s.Now, s.After(time.Minute)
						}
						s.Put(r)
						model[id] = r
					}
					s.Unlock()
					if rng.IntN(tt.steps/100) == 0 {
						time.Sleep(time.Duration(rng.IntN(3000)) * time.Millisecond)
					}
				}
				for _, at := range []time.Duration{time.Hour, 55 * time.Hour, 100 * time.Hour, 800 * time.Hour} {
					compare()
					time.Sleep(at - time.Since(start))
				}

				const overhead = 71
				require.True(t, table.Reclaim(limit-overhead), "bytes still count after all has expired")
				require.False(t, table.Reclaim(limit-overhead+1), "the count of bytes fell below zero")
			})
		})
	}
}
