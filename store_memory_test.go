package idempotency_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/storetest"
)

const (
	memoryMonth = 30 * 24 * time.Hour

	// What MemoryConfig.MaxBytes says that a record counts for, besides its data.
	memoryClaimCost = 71
	memoryDoneCost  = 55
)

var memoryClaimData, memoryResultData = make([]byte, 90), make([]byte, 380)

// memoryWrite returns a typical claim. Its ids differ in a few bytes only, as
// those of a caller who grinds keys might.
func memoryWrite(n int) idempotency.Write {
	w := idempotency.Write{Owner: idempotency.Owner{1}, Data: memoryClaimData, Lease: time.Minute, TTL: memoryMonth}
	binary.BigEndian.PutUint64(w.ID[8:], uint64(n))
	return w
}

// memoryFirstRun makes the calls of a typical first run.
func memoryFirstRun(tb testing.TB, s *idempotency.MemoryStore, n int, ttl time.Duration) {
	w := memoryWrite(n)
	if _, claimed, err := s.Claim(context.Background(), w); !claimed {
		tb.Errorf("claim %d was refused: %v", n, err)
	}
	w.Data, w.TTL = memoryResultData, ttl
	if err := s.Finish(context.Background(), w); err != nil {
		tb.Error(err)
	}
}

func memoryLiveHeap() int64 {
	runtime.GC()
	runtime.GC() // the first only ages what pools hold
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

func TestMemoryStoreKeepsTheContract(t *testing.T) {
	t.Parallel()
	storetest.Run(t, func(*testing.T) storetest.Subject {
		return storetest.Subject{Store: idempotency.NewMemoryStore(idempotency.MemoryConfig{})}
	})
}

func TestMemoryStoreWhenFullRefusesOnlyNewClaims(t *testing.T) {
	const room = 100
	ctx := t.Context()
	s := idempotency.NewMemoryStore(idempotency.MemoryConfig{MaxBytes: room * int64(memoryClaimCost+len(memoryClaimData))})
	for n := range room {
		_, claimed, err := s.Claim(ctx, memoryWrite(n))
		require.NoError(t, err)
		require.True(t, claimed)
	}

	_, claimed, err := s.Claim(ctx, memoryWrite(room))
	require.ErrorIs(t, err, idempotency.ErrStoreFull)
	assert.False(t, claimed)
	_, err = s.Get(ctx, memoryWrite(room).ID)
	require.ErrorIs(t, err, idempotency.ErrNotFound)

	require.NoError(t, s.Release(ctx, memoryWrite(room-1).ID, idempotency.Owner{1}))
	_, _, err = s.Claim(ctx, memoryWrite(room-1))
	require.NoError(t, err, "a release makes room")
	_, claimed, _ = s.Claim(ctx, memoryWrite(0))
	assert.True(t, claimed, "a repeated claim needs no room")

	large := memoryWrite(0)
	large.Data, large.Lease = make([]byte, 1<<20), 0
	require.NoError(t, s.Renew(ctx, large))
	large.Owner = idempotency.Owner{2}
	require.NoError(t, s.TakeOver(ctx, idempotency.Owner{1}, large))
	read := idempotency.Record{Owner: large.Owner, Data: large.Data}
	large.Data = make([]byte, 2<<20)
	require.NoError(t, s.Replace(ctx, read, large, false))
	require.NoError(t, s.Finish(ctx, large))
	require.NoError(t, s.Finish(ctx, memoryWrite(room)), "a result without a claim")

	for n := range room + 1 {
		w := memoryWrite(n)
		w.Owner = idempotency.Owner{3}
		held, _, err := s.Claim(ctx, w)
		require.NoError(t, err)
		require.Equal(t, w.ID, held.ID, "nothing is evicted")
	}
}

func TestMemoryStoreKeepsToItsLimitUnderConcurrentClaims(t *testing.T) {
	const room = 1000
	s := idempotency.NewMemoryStore(idempotency.MemoryConfig{MaxBytes: room * int64(memoryClaimCost+len(memoryClaimData))})
	var (
		wg  sync.WaitGroup
		won atomic.Int64
	)
	for g := range 8 {
		wg.Go(func() {
			for n := range room {
				if _, claimed, _ := s.Claim(t.Context(), memoryWrite(g*room+n)); claimed {
					won.Add(1)
				}
			}
		})
	}
	wg.Wait()
	assert.EqualValues(t, room, won.Load())
}

func TestMemoryStoreHasRoomAsSoonAsRecordsExpire(t *testing.T) {
	for _, size := range []int{90, 4 << 20} {
		t.Run(fmt.Sprint(size, " bytes"), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const records = 12_000
				s := idempotency.NewMemoryStore(idempotency.MemoryConfig{MaxBytes: records * int64(memoryDoneCost+len(memoryResultData))})
				for n := range records {
					memoryFirstRun(t, s, n, 5*time.Second)
				}
				w := memoryWrite(records)
				w.Data = make([]byte, size)

				time.Sleep(5*time.Second - time.Nanosecond)
				_, _, err := s.Claim(t.Context(), w)
				require.ErrorIs(t, err, idempotency.ErrStoreFull)
				time.Sleep(time.Nanosecond)
				_, _, err = s.Claim(t.Context(), w)
				require.NoError(t, err)
			})
		})
	}
}

func TestMemoryStoreGivesMemoryBackWhileIdle(t *testing.T) {
	const records = 100_000
	tests := []struct {
		name        string
		short, long time.Duration
	}{
		{"TTLs far apart", 5 * time.Second, memoryMonth},
		{"TTLs so close that the records lie side by side", 23 * time.Hour, 24 * time.Hour},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				before := memoryLiveHeap()
				s := idempotency.NewMemoryStore(idempotency.MemoryConfig{})
				for n := range records {
					if n%10 == 0 {
						memoryFirstRun(t, s, n, tt.long)
					} else {
						memoryFirstRun(t, s, n, tt.short)
					}
				}
				assert.Less(t, memoryLiveHeap()-before, int64(records*500))

				time.Sleep(tt.short + time.Minute)
				assert.Less(t, memoryLiveHeap()-before, int64(records*500/6), "a tenth is left")
				for n := 0; n < records; n += 10 {
					_, err := s.Get(t.Context(), memoryWrite(n).ID)
					require.NoError(t, err)
				}

				time.Sleep(tt.long)
				assert.Less(t, memoryLiveHeap()-before, int64(512<<10), "less than the index alone took")
				runtime.KeepAlive(s)
			})
		})
	}
}

func TestMemoryStoreIsCollectedWithItsRecords(t *testing.T) {
	before := memoryLiveHeap()
	s := idempotency.NewMemoryStore(idempotency.MemoryConfig{})
	w := memoryWrite(0)
	w.Data = make([]byte, 32<<20)
	require.NoError(t, s.Finish(t.Context(), w))
	assert.Less(t, memoryLiveHeap()-before, int64(16<<20))
}

func TestMemoryStoreAllocatesOnlyWhatItReturns(t *testing.T) {
	s := idempotency.NewMemoryStore(idempotency.MemoryConfig{})
	n := 0
	firstRun := func() { n++; memoryFirstRun(t, s, n, time.Hour) }
	assert.Zero(t, testing.AllocsPerRun(20_000, firstRun))

	ctx, w := t.Context(), memoryWrite(1)
	assert.EqualValues(t, 1, testing.AllocsPerRun(1000, func() { s.Claim(ctx, w) }))
	assert.EqualValues(t, 1, testing.AllocsPerRun(1000, func() { s.Get(ctx, w.ID) }))
}

func TestMemoryStoreKeepsRecordsIntactWhileSweeping(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const each = 3000
		s := idempotency.NewMemoryStore(idempotency.MemoryConfig{})
		var wg sync.WaitGroup
		for g := range 4 {
			wg.Go(func() {
				// Whole seconds, so that the writers wake together with the sweeper.
				write := func(n int) idempotency.Write {
					w := memoryWrite(g*each + n)
					w.Data, w.TTL = bytes.Repeat(w.ID[:], n%40), time.Duration(2+n%7)*time.Second
					return w
				}
				for n := range each {
					_, _, err := s.Claim(t.Context(), memoryWrite(g*each+n))
					assert.NoError(t, err)
					assert.NoError(t, s.Finish(t.Context(), write(n)))
					earlier := write(max(n-100, 0))
					got, err := s.Get(t.Context(), earlier.ID)
					if !assert.NoError(t, err) || !assert.Equal(t, earlier.Data, got.Data) {
						return
					}
					if n%100 == 99 {
						time.Sleep(time.Second)
					}
				}
			})
		}
		wg.Wait()
	})
}

func TestMemoryStoreTakesTheLongestDurations(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := idempotency.NewMemoryStore(idempotency.MemoryConfig{MaxBytes: math.MaxInt64})
		time.Sleep(time.Hour)
		w := memoryWrite(0)
		w.Lease, w.TTL = math.MaxInt64, math.MaxInt64
		_, _, err := s.Claim(t.Context(), w)
		require.NoError(t, err)

		time.Sleep(memoryMonth)
		got, err := s.Get(t.Context(), w.ID)
		require.NoError(t, err)
		assert.Equal(t, memoryMonth, got.Age)
		assert.Greater(t, got.Lease, 1000*memoryMonth)
	})
}

func TestMemoryStoreNamesBadInput(t *testing.T) {
	s := idempotency.NewMemoryStore(idempotency.MemoryConfig{})
	tests := []struct {
		cursor string
		limit  int
		want   string
	}{
		{"", 0, "the limit of a page is 0"},
		{"", -1, "the limit of a page is -1"},
		{"page\n2", 1, `"page\n2" is not a cursor`},
		{"100000000", 1, `"100000000" is not a cursor`},
	}
	for _, tt := range tests {
		_, _, err := s.ListUnfinished(t.Context(), tt.cursor, tt.limit)
		assert.ErrorContains(t, err, tt.want)
	}
	assert.PanicsWithValue(t, "idempotency: MemoryConfig.MaxBytes is -1: want a positive size, or zero for 1 GiB", func() {
		idempotency.NewMemoryStore(idempotency.MemoryConfig{MaxBytes: -1})
	})
}

func memoryFilled(b *testing.B, records int) *idempotency.MemoryStore {
	s := idempotency.NewMemoryStore(idempotency.MemoryConfig{})
	for n := range records {
		memoryFirstRun(b, s, n, 24*time.Hour)
	}
	return s
}

func BenchmarkMemoryStore(b *testing.B) {
	ctx := context.Background()
	for _, records := range []int{100_000, 1_000_000} {
		b.Run(fmt.Sprint("FirstRun/", records), func(b *testing.B) {
			b.ReportAllocs()
			var s *idempotency.MemoryStore
			for n := 0; b.Loop(); n++ {
				if n%records == 0 {
					s = idempotency.NewMemoryStore(idempotency.MemoryConfig{})
				}
				memoryFirstRun(b, s, n, 24*time.Hour)
			}
		})
		b.Run(fmt.Sprint("Replay/", records), func(b *testing.B) {
			b.ReportAllocs()
			s := memoryFilled(b, records)
			for n := 0; b.Loop(); n++ {
				if held, _, _ := s.Claim(ctx, memoryWrite(n%records)); !held.Done {
					b.Fatal("no result")
				}
			}
		})
		b.Run(fmt.Sprint("PageOf100/", records), func(b *testing.B) {
			s := idempotency.NewMemoryStore(idempotency.MemoryConfig{})
			for n := range records {
				s.Claim(ctx, memoryWrite(n))
			}
			for cursor := ""; b.Loop(); {
				_, cursor, _ = s.ListUnfinished(ctx, cursor, 100)
			}
		})
	}
}

// BenchmarkMemoryStoreMillion times a garbage collection with a million results
// in the store, and reports the heap that each takes.
func BenchmarkMemoryStoreMillion(b *testing.B) {
	const records = 1_000_000
	before := memoryLiveHeap()
	s := memoryFilled(b, records)
	perRecord := float64(memoryLiveHeap()-before) / records
	for b.Loop() {
		runtime.GC()
	}
	b.ReportMetric(perRecord, "B/record")
	runtime.KeepAlive(s)
}
