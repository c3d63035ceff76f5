package console_test

import (
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/console"
)

// fill leaves a million entries from the last twelve days, and then 1,000 unknown outcomes.
func fill(b *testing.B, opts backend.Options) {
	const writers, writes, interval = 1000, 500_000, 2 * time.Second
	opened, err := backend.Open(b.Context(), opts)
	require.NoError(b, err)
	defer opened.Close()
	g, err := idempotency.New(opened.Store, idempotency.Config{Journal: opened.Journal, Logger: opts.Logger, StoreTimeout: time.Minute})
	require.NoError(b, err)
	lose := g.Middleware(idempotency.Route{Labels: []string{"invoice"}})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		idempotency.Declare(r.Context(), idempotency.EffectUnknown)
	}))
	first := time.Now().Add(-writes * interval)
	var wg sync.WaitGroup
	for w := range writers {
		wg.Go(func() {
			for i := w; i < writes; i += writers {
				e := idempotency.Entry{
					ID: idempotency.RecordID("", fmt.Sprint(i)), Attempt: fmt.Sprintf("%032x", i), Front: "http", Operation: "POST /v1/payments",
					Fields: map[string]string{"invoice": fmt.Sprint("A-", i), "supplier": fmt.Sprint("S-", i%100)},
				}
				e.Time, e.Verdict = first.Add(time.Duration(i)*interval), idempotency.VerdictStarted
				assert.NoError(b, opened.Journal.Append(b.Context(), e))
				e.Verdict, e.Status = idempotency.VerdictRan, http.StatusCreated
				assert.NoError(b, opened.Journal.Append(b.Context(), e))
			}
		})
	}
	wg.Wait()
	for i := range 1000 {
		r := httptest.NewRequest(http.MethodPost, "/v1/payments", strings.NewReader(fmt.Sprintf(`{"invoice":"L-%d"}`, i)))
		r.Header.Set("Idempotency-Key", fmt.Sprint("lost", i))
		lose.ServeHTTP(httptest.NewRecorder(), r)
	}
}

// BenchmarkMillion times each page on a journal of a million entries.
func BenchmarkMillion(b *testing.B) {
	for _, kind := range []string{"sqlite", "file"} {
		b.Run(kind, func(b *testing.B) {
			dir := b.TempDir()
			opts := backend.Options{
				Store: "sqlite:" + filepath.Join(dir, "idem.db"), Journal: kind + ":" + filepath.Join(dir, "journal"), Logger: slog.New(slog.DiscardHandler),
			}
			fill(b, opts)
			c, err := console.New(b.Context(), console.Config{Backend: opts, UserHeader: "User"})
			require.NoError(b, err)
			defer c.Close()
			get := func(path string) string {
				r, w := httptest.NewRequest(http.MethodGet, "http://localhost"+path, nil), httptest.NewRecorder()
				r.Header.Set("User", "dana")
				c.ServeHTTP(w, r)
				return w.Body.String()
			}
			began := time.Now()
			require.Contains(b, get("/"), "1,000 writes need a decision")
			firstHome := time.Since(began)
			home := get("/")
			for ; strings.Contains(home, "being counted"); home = get("/") {
				time.Sleep(200 * time.Millisecond)
			}
			require.Contains(b, home, "501,000")
			chart := time.Since(began)
			for _, page := range []struct{ name, path, want string }{
				{"find", "/find?q=invoice=A-400000", "1 attempt, 1 effect"},
				{"find-5000", "/find?q=supplier=S-7&attempts=100", "2,476–2,500 of 5,000"},
				{"bare-value", "/search?q=A-400000", "/find?q=A-400000"},
				{"record", "/records/" + idempotency.RecordID("", "lost7").String(), "Settle it"},
				{"expired-record", "/records/" + idempotency.RecordID("", "400000").String(), "1 attempt, 1 effect"},
				{"home", "/", "1,000 writes need a decision"}, // last, as it sets the chart counting again
			} {
				b.Run(page.name, func(b *testing.B) {
					for b.Loop() {
						require.Contains(b, get(page.path), page.want)
					}
					if page.path == "/" {
						b.ReportMetric(firstHome.Seconds(), "s/first")
						b.ReportMetric(chart.Seconds(), "s/chart")
					}
				})
			}
		})
	}
}
