package cli_test

import (
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// note journals a run under a key without a record, as if that had expired. It
// returns the attempt's id.
func (d *desk) note(n int, key, invoice string, verdict idempotency.Verdict, replaces string) string {
	e := journaltest.Entry(n)
	e.ID, e.Fields, e.Verdict, e.Replaces = idempotency.RecordID("", key), map[string]string{"invoice": invoice}, verdict, replaces
	journaltest.Append(d.t, d.backend.Journal, e)
	return e.Attempt
}

func TestAnOldResolutionCannotSettleALaterAttempt(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("k", "A-7", 0)
	first := d.attempt("k")
	assert.Regexp(t, "Attempt +"+first, d.text("show", deskID("k")))
	resolve := []string{"resolve", deskID("k"), "--attempt", first, "--reason", "not in the export"}
	assert.Contains(t, d.text(append(resolve, "--did-not-happen")...), "Attempt "+first+" of ")

	d.pay("k", "A-7", 0)
	_, stderr := d.idem(2, append(resolve, "--did-not-happen")...)
	assert.Contains(t, stderr, "it is now that of attempt "+d.attempt("k"))
	assert.Contains(t, d.text("stats"), "; 1 resolution\n")
	d.idem(1, append(resolve, "--happened")...)
	assert.Contains(t, d.pay("k", "A-7", 201).Body.String(), "outcome_unknown")
}

func TestARunThatALookUpFoundAbsentDoesNotCount(t *testing.T) {
	d := sqliteDesk(t)
	lost := d.note(1, "k", "A-7", idempotency.VerdictUnknown, "")
	d.note(2, "k", "A-7", idempotency.VerdictRan, lost)

	assert.Contains(t, d.text("find", "invoice=A-7"), "No. As far as the journal shows, it was done once.")
	assert.Contains(t, d.text("show", deskID("k")), "a look-up then found no effect")
	assert.Contains(t, d.text("stats"), "1 unknown outcome in 2 writes: 500.000 per thousand, 0 unresolved")
	d.stdin = "invoice\nA-7\nA-7\n"
	stdout, _ := d.idem(1, "audit", "--effects", "-", "--match", "invoice")
	assert.Contains(t, stdout, "Effects that no attempt explains: 1")

	// This look-up asked for another spelling than the lost run had sent.
	d.note(4, "respelled", "7.0", idempotency.VerdictRan, d.note(3, "respelled", "7", idempotency.VerdictUnknown, ""))
	assert.Contains(t, d.text("find", "invoice=7"), "Maybe. It was done 1 to 2 times")
}

func TestFindCountsEveryRunUnderAKey(t *testing.T) {
	d := sqliteDesk(t)
	for i, tt := range []struct {
		first, second string
		verdict       idempotency.Verdict
		want          string
	}{
		{"7", "7.0", idempotency.VerdictRan, "Yes. It was done at least 2 times."},
		{"1000", "1e3", idempotency.VerdictRan, "Yes. It was done at least 2 times."},
		{"8", "8.0", idempotency.VerdictReplayed, "it was done once."},
		{"9", "9.0", "request_mismatch", "it was done once."},
		{"A-1", "a-1", idempotency.VerdictRan, "Maybe. 2 runs with these fields had an effect, but their requests differ"},
		{"B-1", "B-01", idempotency.VerdictRan, "Maybe. It was done 1 to 2 times: one of its keys also ran with other values"},
		{"A-2", "A-3", "request_mismatch", "it was not done at all."},
	} {
		d.note(2*i, strconv.Itoa(i), tt.first, idempotency.VerdictRan, "")
		d.note(2*i+1, strconv.Itoa(i), tt.second, tt.verdict, "")
		assert.Contains(t, d.text("find", "invoice="+tt.second), tt.want, tt)
	}
}

func TestAnswersSayWhatTheyRestOn(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("k", "A-7", 201)
	assert.Contains(t, d.text("find", "invoice=A-7"), "This goes by the journal "+d.opts.Store+" alone.\n")

	t.Setenv("IDEM_STORE", "")
	d = newDesk(t, "redis://"+testenv.StartRedis(t).Addr+"?prefix=p", "file:"+filepath.Join(t.TempDir(), "journal.jsonl"))
	d.pay("k", "A-7", 0)
	assert.Contains(t, d.text("find", "invoice=A-7"), d.opts.Journal+" alone.")
	withoutNote := *d
	withoutNote.opts.Store += "2"
	assert.Regexp(t, "Cannot tell.* a file beside a shared store", withoutNote.text("find", "invoice=A-7"))
	d.stdin = "invoice\nA-7\n"
	stdout, _ := d.idem(1, "audit", "--effects", "-", "--match", "invoice")
	assert.Regexp(t, `(?s)set IDEM_STORE to this audit's --store.*--store "\$\{IDEM_STORE:\?\}"`, stdout)
}

func TestSavedFailuresAreListedWhileTheyBlockAKey(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("paid", "A-1", 201)
	d.pay("lost", "A-2", 0)
	for range 2 {
		d.pay("failed", "A-3", 503)
	}
	expired := journaltest.Entry(1)
	expired.Time, expired.Status = time.Now(), 500
	journaltest.Append(t, d.backend.Journal, expired)

	assert.Regexp(t, `^ID .*\n`+deskID("failed")+` +failed 503 .*POST /pay +invoice=A-3\n$`, d.text("list", "--state", "failed"))
	assert.Regexp(t, `^ID .*(\n.*invoice=A-[23]){2}\n$`, d.text("list", "--state", "failed,unknown"))
	d.text("resolve", deskID("failed"), "--did-not-happen", "--reason", "it was down")
	d.pay("failed", "A-3", 201)
	assert.Regexp(t, `^No records in the store \S+\n$`, d.text("list", "--state", "failed"))
}

func TestAnswersStopWhereAPrunedJournalBegins(t *testing.T) {
	d := sqliteDesk(t)
	d.note(1, "old", "A-1", idempotency.VerdictRan, "")
	d.note(2, "new", "A-1", idempotency.VerdictNoEffect, "")
	d.pay("lost", "A-2", 0)
	d.pay("paid", "A-3", 201)
	pruner := d.backend.Journal.(idempotency.JournalPruner)
	assert.NoError(t, pruner.Prune(t.Context(), journaltest.Entry(2).Time))
	assert.Contains(t, d.text("find", "invoice=A-1"), "The journal begins at 2026-01-31T12:00:02Z, and cannot say what was done before.")

	assert.NoError(t, pruner.Prune(t.Context(), time.Now()))
	d.pay("lost", "A-2", 201)
	d.pay("later", "A-4", 201)
	d.stdin = "invoice\nA-4\n"
	stdout, _ := d.idem(1, "audit", "--effects", "-", "--match", "invoice")
	assert.Regexp(t, "(?s)the journal begins at .*undecided: it is not in the export, but the journal lacks its start", stdout)
}
