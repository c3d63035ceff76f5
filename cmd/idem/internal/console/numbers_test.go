package console_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/console"
)

// counted comes back, as a page does, until its numbers are current.
func (o *office) counted(path string) string {
	o.t.Helper()
	for {
		if page := o.open(200, path, nil); !strings.Contains(page, "being counted") {
			return page
		}
		time.Sleep(20 * time.Millisecond)
	}
}

func TestTheChartIsNotTheLastVisits(t *testing.T) {
	o := openOffice(t)
	for i, path := range []string{"/", "/", "/stats"} {
		o.pay("acme", "/pay", fmt.Sprint(i), "A-1", 201)
		assert.Contains(t, o.counted(path), fmt.Sprintf("Writes <b>%d</b>", i+1))
	}
}

func TestAnOrderWithStepsIsOneWrite(t *testing.T) {
	o := openOffice(t)
	for i := range 7 {
		order := idempotency.Task[int, int]{Name: "checkout", Key: fmt.Sprint(i), Params: i, Resume: time.Hour}
		_, _, err := idempotency.Do(t.Context(), o.guard, order, func(ctx context.Context, _ int) (int, error) {
			return idempotency.Step(ctx, idempotency.Task[int, int]{Name: "charge"}, func(context.Context, int) (int, error) {
				return 0, context.DeadlineExceeded
			})
		})
		require.Error(t, err)
	}
	assert.Regexp(t, `Writes <b>7</b>(?s:.*)Unknown outcomes <b>7</b>`, o.counted("/"))
	assert.Regexp(t, `"runs": 7,(?s:.*)"unknown_outcomes": 7,`, o.open(200, "/stats?json=1", nil))
}

func TestTheReportExplainsItselfAndItsConfigCanBeSaved(t *testing.T) {
	opts := backend.Options{Store: "sqlite:" + filepath.Join(t.TempDir(), "idem.db"), Logger: slog.New(slog.DiscardHandler)}
	b, err := backend.Open(t.Context(), opts)
	require.NoError(t, err)
	defer b.Close()
	for i := range 3 {
		require.NoError(t, b.Journal.Append(t.Context(), idempotency.Entry{
			Time: time.Now(), ID: idempotency.RecordID("", fmt.Sprint(i)), Attempt: fmt.Sprint(i), Operation: "POST /pay", Verdict: idempotency.VerdictShadowed, Status: 201,
			Shadow: &idempotency.Shadow{KeyFrom: "caller", Fingerprint: "f", Effect: "done", Delivered: true, Fields: map[string]string{"invoice": "1"}},
		}))
	}
	o := &office{t: t}
	o.console, err = console.New(t.Context(), console.Config{Backend: opts, UserHeader: "User"})
	require.NoError(t, err)
	defer o.console.Close()

	page := o.counted("/report?since=1d")
	assert.Contains(t, page, `<td data-column="New key">2</td>`)
	assert.Contains(t, page, "<dt>New key</dt><dd>Equal a write")

	r, w := httptest.NewRequest(http.MethodGet, "http://localhost"+o.capture(page, `href="([^"]+)">Download`), nil), httptest.NewRecorder()
	r.Header.Set("User", "dana")
	o.console.ServeHTTP(w, r)
	assert.Equal(t, `attachment; filename="idem.yaml"`, w.Header().Get("Content-Disposition"))
	assert.Contains(t, w.Body.String(), "\n    labels: [\"invoice\"]\n")
}
