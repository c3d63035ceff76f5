package cli_test

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
	"github.com/idempotency/idempotency/cmd/idem/internal/cli"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// A desk is an operator's view of a server that pays invoices.
type desk struct {
	t       *testing.T
	opts    backend.Options
	backend *backend.Backend
	guard   *idempotency.Guard
	stdin   string
}

func newDesk(t *testing.T, store, journal string) *desk {
	t.Helper()
	quiet := slog.New(slog.DiscardHandler)
	d := &desk{t: t, opts: backend.Options{Store: store, Journal: journal, Logger: quiet}}
	var err error
	d.backend, err = backend.Open(t.Context(), d.opts)
	require.NoError(t, err)
	t.Cleanup(func() { d.backend.Close() })
	d.guard, err = idempotency.New(d.backend.Store, idempotency.Config{Journal: d.backend.Journal, Logger: quiet, StoreTimeout: time.Minute})
	require.NoError(t, err)
	return d
}

func sqliteDesk(t *testing.T) *desk {
	t.Helper()
	return newDesk(t, "sqlite:"+filepath.Join(t.TempDir(), "idem.db"), "")
}

func deskID(key string) string { return idempotency.RecordID("", key).String() }

// pay sends a payment that ends with this status or, for 0, with its outcome unknown.
func (d *desk) pay(key, invoice string, status int) *httptest.ResponseRecorder {
	return d.post("/pay", key, invoice, func(w http.ResponseWriter, r *http.Request) {
		if status == 0 {
			idempotency.Declare(r.Context(), idempotency.EffectUnknown)
			status = http.StatusBadGateway
		}
		w.WriteHeader(status)
	})
}

func (d *desk) post(path, key, invoice string, handler http.HandlerFunc) *httptest.ResponseRecorder {
	body, _ := json.Marshal(map[string]string{"invoice": invoice})
	r, w := httptest.NewRequest(http.MethodPost, path, strings.NewReader(string(body))), httptest.NewRecorder()
	r.Header.Set("Idempotency-Key", key)
	d.guard.Middleware(idempotency.Route{Labels: []string{"invoice"}})(handler).ServeHTTP(w, r)
	return w
}

func (d *desk) idem(status int, args ...string) (stdout, stderr string) {
	d.t.Helper()
	var out, errOut strings.Builder
	args = append([]string{args[0], "--store", d.opts.Store, "--journal", d.opts.Journal}, args[1:]...)
	got := cli.Run(d.t.Context(), args, strings.NewReader(d.stdin), &out, &errOut)
	require.Equal(d.t, status, got, "%s%s", &out, &errOut)
	return out.String(), errOut.String()
}

func (d *desk) text(args ...string) string {
	d.t.Helper()
	stdout, _ := d.idem(0, args...)
	return stdout
}

// attempt returns the attempt that a key's record tells of.
func (d *desk) attempt(key string) string {
	d.t.Helper()
	info, err := d.guard.Lookup(d.t.Context(), idempotency.RecordID("", key))
	require.NoError(d.t, err)
	return info.Attempt
}

func TestAnOperatorSettlesUnknownOutcomes(t *testing.T) {
	for name, open := range map[string]func(*testing.T) *desk{
		"SQLite": sqliteDesk,
		"PostgreSQL": func(t *testing.T) *desk {
			return newDesk(t, testenv.StartPostgres(t).URL, "")
		},
		"Redis and a file": func(t *testing.T) *desk {
			return newDesk(t, "redis://"+testenv.StartRedis(t).Addr, "file:"+filepath.Join(t.TempDir(), "journal.jsonl"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			d := open(t)
			assert.JSONEq(t, `{"records":[]}`, d.text("list", "--json"))
			for range 4 {
				d.pay("paid", "A-1", 201)
				d.pay("landed", "A-2", 0)
			}
			d.pay("dropped", "A-3", 0)
			d.pay("dropped", "other", 201)

			assert.Regexp(t, `^ID .*\n`+deskID("landed")+` +unknown .*POST /pay +invoice=A-2\n`+deskID("dropped")+` .*invoice=A-3\n$`,
				d.text("list", "--state", "unknown"))
			assert.Regexp(t, `(?s)State +done.*\n4 attempts, 1 run, 3 replays\n.* ran +201.*( replayed .*){3}`, d.text("show", deskID("paid")))
			assert.Contains(t, d.text("stats"), "2 unknown outcomes in 3 writes: 666.667 per thousand, 2 unresolved")

			d.text("resolve", deskID("landed"), "--attempt", d.attempt("landed"), "--happened", "--reason", "at the bank", "--status", "201", "--body", `{"id":8}`, "--header", "location: /8")
			replay := d.pay("landed", "A-2", 500)
			assert.Equal(t, []string{"201", `{"id":8}`, "/8", "application/json"},
				[]string{strconv.Itoa(replay.Code), replay.Body.String(), replay.Header().Get("Location"), replay.Header().Get("Content-Type")})
			assert.Regexp(t, `(?s)resolved_happened.*reason: at the bank.*it was done once\. The journal begins at .* This goes by`, d.text("find", "invoice=A-2"))

			_, warning := d.idem(0, "resolve", deskID("dropped"), "--did-not-happen", "--reason", "not there")
			assert.Contains(t, warning, "may still take effect")
			assert.Regexp(t, `(?s)State +freed.*invoice=A-3.*did not happen, an operator said`, d.text("show", deskID("dropped")))
			assert.Equal(t, 201, d.pay("dropped", "A-3", 201).Code)

			assert.Regexp(t, `^No records in the store \S+\n$`, d.text("list"))
			assert.JSONEq(t, `{"attempts":12,"runs":4,"replays":4,"reconciled":0,"refusals":4,"resolutions":2,
				"verdicts":{"ran":2,"unknown":2,"replayed":4,"outcome_unknown":3,"request_mismatch":1,"resolved_happened":1,"resolved_did_not_happen":1},
				"unknown_outcomes":2,"unresolved":0,"unknown_per_thousand":500}`, d.text("stats", "--json"))
			assert.Equal(t, "0 attempts, 0 runs, 0 replays\n", d.text("stats", "--until", "1d"))
		})
	}
}

func TestFindClaimsNoMoreThanIsKnown(t *testing.T) {
	d := sqliteDesk(t)
	long := strings.Repeat("é", 200)
	for want, cases := range map[string]map[string][]int{
		"yes":       {"two keys": {201, 201}, "many keys": {201, 201, 201, 201, 201, 201, 201, 201, 201, 201}},
		"maybe":     {"lost, then paid": {0, 201}, "failed, then paid": {500, 201}},
		"no":        {"once": {201}, "lost": {0}, long: {201}},
		"not_found": {"never": nil},
	} {
		for invoice, statuses := range cases {
			for i, status := range statuses {
				d.pay(deskID(invoice)+strconv.Itoa(i), invoice, status)
			}
			assert.Contains(t, d.text("find", "invoice="+invoice, "--json"), `"twice": "`+want+`"`, invoice)
		}
	}

	d.post("/mail", "mail", "once", func(http.ResponseWriter, *http.Request) {})
	assert.Contains(t, d.text("find", "invoice=once"), "Maybe. 2 actions match, which differ in their operation.")
	assert.Contains(t, d.text("find", "invoice=once", "--operation", "POST /p*"), "it was done once.")
}

func TestARunningAttemptIsNotAnUnknownOutcome(t *testing.T) {
	d := sqliteDesk(t)
	d.post("/pay", "slow", "A-1", func(http.ResponseWriter, *http.Request) {
		assert.Contains(t, d.text("find", "invoice=A-1"), "is still running")
		assert.Contains(t, d.text("stats"), "0 unknown outcomes in 1 write")
		_, stderr := d.idem(2, "resolve", deskID("slow"), "--did-not-happen", "--reason", "impatient")
		assert.Contains(t, stderr, "still running")
	})
}

func TestShowNeedsOnlyTheStoreOrTheJournal(t *testing.T) {
	for _, tt := range []struct{ store, journal, want string }{
		{"memory", "file:" + filepath.Join(t.TempDir(), "j"), `(?s)not checked.*1 attempt, 1 run, 0 replays`},
		{"sqlite:" + filepath.Join(t.TempDir(), "db"), "off", `(?s)done: a result with status 201.*Without a journal`},
	} {
		d := newDesk(t, tt.store, tt.journal)
		d.pay("k", "A-1", 201)
		assert.Regexp(t, tt.want, d.text("show", deskID("k")))
	}
}

func TestTheDefaultResolutionSuitsEachFront(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("http", "A-1", 0)
	d.text("resolve", deskID("http"), "--happened", "--reason", "seen")
	assert.JSONEq(t, `{"outcome":"happened","id":"`+deskID("http")+`"}`, d.pay("http", "A-1", 500).Body.String())

	count := func() (int, idempotency.Outcome, error) {
		return idempotency.Do(t.Context(), d.guard, idempotency.Task[int, int]{Name: "count", Key: "do"},
			func(context.Context, int) (int, error) { return 0, context.DeadlineExceeded })
	}
	_, out, err := count()
	require.ErrorIs(t, err, idempotency.ErrOutcomeUnknown)
	d.text("resolve", out.ID.String(), "--happened", "--reason", "seen")
	_, out, err = count()
	require.NoError(t, err)
	assert.Equal(t, idempotency.VerdictReplayed, out.Verdict)
}

func TestCallersTextCannotActOnATerminal(t *testing.T) {
	d := sqliteDesk(t)
	const invoice = "A\x1b[2J\u009b\u202e\U000e0001\x7f\t1"
	d.pay("k", invoice, 0)
	d.stdin = "invoice\nB\x1b\u202e\n"
	for status, commands := range [][][]string{
		{{"list"}, {"show", deskID("k")}, {"find", "invoice=" + invoice}},
		{{"audit", "--effects", "-", "--match", "invoice"}},
	} {
		for _, args := range commands {
			text, _ := d.idem(status, args...)
			asJSON, _ := d.idem(status, append(args, "--json")...)
			assert.Regexp(t, `^[ -~\n]+$`, text+asJSON)
			assert.Contains(t, text, `A\x1b[2J\u009b\u202e`)
			assert.Contains(t, asJSON, `"A\u001b[2J\u009b\u202e\udb40\udc01\u007f\t1"`)
		}
	}
}

func TestOperatorMistakesNameTheirCause(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("paid", "A-1", 201)
	resolve := "resolve " + deskID("paid") + " --reason r "
	for args, want := range map[string]string{
		"list --state done":                         `cannot list state "done"`,
		"list --store sqlite:missing.db":            "there is no such file",
		"show 12":                                   "is not a record id",
		"show " + deskID("none"):                    "nothing is known of",
		"find invoice=":                             "want a value or NAME=VALUE",
		"find a b":                                  "only one value may lack a name",
		"find a=1 --journal off":                    "--journal is off",
		"stats --since 01/02/2026":                  "want a date such as",
		"stats --since 1d --until 2d":               "must be before",
		resolve:                                     "give either --happened or",
		resolve + "--did-not-happen":                "it succeeded",
		resolve + "--did-not-happen --status 201":   "go with --happened",
		resolve + "--happened --attempt=":           "--attempt is empty",
		"list --state failed --journal off":         "--journal is off",
		resolve + "--happened --header x":           "want 'Name: value'",
		resolve + "--happened --body-file missing":  "--body-file",
		"audit --effects - --match invoice":         "the file is empty",
		"audit --effects missing.csv --match a":     "missing.csv",
		"audit --effects - --match a --where state": "want COLUMN=VALUE",
	} {
		stdout, stderr := d.idem(2, strings.Fields(args)...)
		assert.Empty(t, stdout, args)
		assert.Contains(t, stderr, want, args)
	}
}

func TestAnAuditsCommandsSettleWhatItFound(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("1", "A-1", 201)
	d.pay("2", "A-2", 0)
	d.pay("3", "A-3", 0)
	path := filepath.Join(t.TempDir(), "bank.csv")
	require.NoError(t, os.WriteFile(path, []byte("Payments\r\nInvoice No;State\r\nA-1;paid\r\nA-1;failed\r\nA-2;sent\r\n"), 0o600))
	args := []string{"audit", "--effects", path, "--match", "invoice=Invoice No", "--where", "state=paid", "--where", "state=sent"}

	stdout, stderr := d.idem(1, append(args, "--json", "--margin", "0")...)
	assert.Empty(t, stderr)
	var report struct {
		Findings, Runs, Effects, Filtered int
		Unknown                           []struct{ Conclusion, Why, Command string }
	}
	require.NoError(t, json.Unmarshal([]byte(stdout), &report))
	assert.Equal(t, []int{2, 3, 2, 1}, []int{report.Findings, report.Runs, report.Effects, report.Filtered})
	require.Len(t, report.Unknown, 2)
	assert.Contains(t, report.Unknown[0].Command, "idem resolve "+deskID("2")+" --attempt "+d.attempt("2")+" --happened --reason 'line 5 of bank.csv' --store ")
	assert.Contains(t, report.Unknown[1].Why, "may still take effect")
	assert.Empty(t, report.Unknown[1].Command)

	d.text("resolve", deskID("2"), "--happened", "--reason", "line 5")
	d.text("resolve", deskID("3"), "--did-not-happen", "--reason", "asked the bank")
	assert.Contains(t, d.text(args...), "The export and the journal agree.")

	assert.Contains(t, d.text(args...), `--where left out rows with ["state=failed"]`)

	d.pay("4", "A-1", 201)
	d.stdin = `{"data":[{"m":{"invoice":"A-1"}},{"m":{"invoice":"A-1"}},{"m":{"invoice":"X"}}]}`
	stdout, _ = d.idem(1, "audit", "--effects", "-", "--match", "invoice=m.invoice")
	assert.Regexp(t, `(?s)twice: 1\n  invoice=A-1: 2 effects.*no effect.*: 1\n  invoice=A-2.*explains: 1\n  invoice=X.*3 findings`, stdout)
}
