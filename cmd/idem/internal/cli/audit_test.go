package cli_test

import (
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

func TestOnlyWholeUntilLetsAnAuditConcludeFromAbsence(t *testing.T) {
	d := sqliteDesk(t)
	audit := func(status int, export string, flags ...string) string {
		d.stdin = export
		stdout, stderr := d.idem(status, append([]string{"audit", "--effects", "-", "--match", "invoice", "--margin", "0s"}, flags...)...)
		return stdout + stderr
	}
	const export = "invoice,amount\nA-1,5\n"
	whole := []string{"--whole-until", time.Now().Add(time.Hour).Format(time.RFC3339)}
	d.pay("paid", "A-1", 201)
	assert.Contains(t, audit(0, export), "only for the rows in the file")
	assert.NotContains(t, audit(0, export, whole...), "only for the rows in the file")

	var err error
	d.guard, err = idempotency.New(d.backend.Store, idempotency.Config{
		Journal: d.backend.Journal, Logger: slog.New(slog.DiscardHandler), StoreTimeout: time.Minute, Timeout: 100 * time.Millisecond, Settle: time.Millisecond,
	})
	require.NoError(t, err)
	d.pay("lost", "A-2", 0)
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(50 * time.Millisecond) {
		info, err := d.guard.Lookup(t.Context(), idempotency.RecordID("", "lost"))
		require.NoError(t, err)
		if info.SettlesIn == 0 && time.Since(info.Time) > info.SettlesAfter+time.Second {
			break
		}
		require.True(t, time.Now().Before(deadline), "the attempt never settles")
	}
	assert.Regexp(t, `undecided: .* add --whole-until`, audit(1, export))
	assert.Contains(t, audit(1, export, whole...), "--did-not-happen")
	assert.Contains(t, audit(1, export, "--whole-until", "2020-01-01"), "which is after --whole-until")
	assert.Regexp(t, `(?s)undecided: line 3 .*line 3 holds A-2: A-2 paid by hand`, audit(1, export+"A-2 paid by hand\n", whole...))
	assert.Contains(t, audit(2, `{"data":[{"invoice":"A-1"}],"has_more":true}`, whole...), `"has_more" that more follows`)
	assert.Contains(t, audit(2, export, "--whole-until", "soon"), "--whole-until")
}
