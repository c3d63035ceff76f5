package sqlstore_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
	"github.com/idempotency/idempotency/sqlstore"
)

func benchDialects(b *testing.B, f func(*testing.B, dialect)) {
	b.Run("sqlite", func(b *testing.B) { f(b, sqlite) })
	b.Run("postgres", func(b *testing.B) { f(b, postgres(b)) })
}

// spread makes n calls from so many goroutines.
func spread(t testing.TB, goroutines, n int, call func(i int) error) {
	var (
		wg   sync.WaitGroup
		next atomic.Int64
	)
	for range goroutines {
		wg.Go(func() {
			for i := int(next.Add(1)) - 1; i < n; i = int(next.Add(1)) - 1 {
				if err := call(i); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
}

func rate(b *testing.B, goroutines int, call func(i int) error) {
	b.ResetTimer()
	spread(b, goroutines, b.N, call)
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "ops/s")
}

var claimData, resultData = make([]byte, 100), make([]byte, 350)

func firstRun(ctx context.Context, s store, w idempotency.Write) error {
	w.Data = claimData
	if _, claimed, err := s.Claim(ctx, w); !claimed {
		return errors.Join(errors.New("not claimed"), err)
	}
	w.Data = resultData
	return s.Finish(ctx, w)
}

func BenchmarkReplay(b *testing.B) {
	benchDialects(b, func(b *testing.B, d dialect) {
		const keys = 1000
		s, _ := d.open(b)
		spread(b, 64, keys, func(i int) error { return firstRun(b.Context(), s, write(i)) })
		for _, goroutines := range []int{1, 64} {
			b.Run(fmt.Sprint("goroutines=", goroutines), func(b *testing.B) {
				rate(b, goroutines, func(i int) error {
					_, _, err := s.Claim(b.Context(), write(i%keys))
					return err
				})
			})
		}
	})
}

func BenchmarkClaimAmongRows(b *testing.B) {
	benchDialects(b, func(b *testing.B, d dialect) {
		for _, rows := range []int{50_000, 500_000} {
			s, db := d.open(b)
			fill(b, d, db, rows, time.Hour)
			n := 0
			b.Run(fmt.Sprint("rows=", rows), func(b *testing.B) {
				for ; b.Loop(); n++ {
					if _, claimed, err := s.Claim(b.Context(), write(n)); !claimed {
						b.Fatal("not claimed: ", err)
					}
				}
			})
		}
	})
}

func BenchmarkSearchAMillion(b *testing.B) {
	benchDialects(b, func(b *testing.B, d dialect) {
		const entries = 1_000_000
		s, db := d.open(b)
		early, late := journaltest.Entry(0), journaltest.Entry(1)
		early.Fields["tenant"], late.Fields["tenant"] = "acme", "acme"
		journaltest.Append(b, s.Journal(), early)
		exec(b, db, `WITH RECURSIVE series(n) AS (SELECT 3 UNION ALL SELECT n + 1 FROM series WHERE n < $1)
			INSERT INTO idempotency_journal (time_us, record_id, entry) SELECT time_us, record_id, entry FROM series, idempotency_journal`, entries)
		exec(b, db, `INSERT INTO idempotency_journal_fields (seq, field) SELECT seq, $1 FROM idempotency_journal WHERE seq > 1`,
			sqlstore.HashField("tenant", "acme"))
		journaltest.Append(b, s.Journal(), late)
		for _, c := range []struct {
			name  string
			query idempotency.Query
			want  int
		}{
			{"all", idempotency.Query{}, entries},
			{"common field", idempotency.Query{Fields: map[string]string{"tenant": "acme"}}, entries},
			{"rare field", idempotency.Query{Fields: late.Fields}, 1},
			{"id", idempotency.Query{ID: late.ID}, 1},
			{"time", idempotency.Query{Since: late.Time}, 1},
		} {
			b.Run(c.name, func(b *testing.B) {
				for b.Loop() {
					found := 0
					for _, err := range s.Journal().Search(b.Context(), c.query) {
						if found++; err != nil {
							b.Fatal(err)
						}
					}
					require.Equal(b, c.want, found)
				}
			})
		}
	})
}
