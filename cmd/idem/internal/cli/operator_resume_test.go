package cli_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
)

// checkout runs the steps reserve and charge for invoice A-7, and answers with the status.
// The step that is named as lost times out.
func (d *desk) checkout(key, lost string, status int) int {
	r, w := httptest.NewRequest(http.MethodPost, "/checkout", strings.NewReader(`{"invoice":"A-7"}`)), httptest.NewRecorder()
	r.Header.Set("Idempotency-Key", key)
	route := idempotency.Route{Resume: time.Hour, Labels: []string{"invoice"}, Scope: func(*http.Request) string { return "acme" }}
	d.guard.Middleware(route)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for _, name := range []string{"reserve", "charge"} {
			task := idempotency.Task[map[string]string, int]{Name: name, Params: map[string]string{"invoice": "A-7"}}
			if name == "charge" {
				task.Labels = route.Labels
			}
			if _, err := idempotency.Step(r.Context(), task, func(context.Context, map[string]string) (int, error) {
				if name == lost {
					return 0, context.DeadlineExceeded
				}
				return 1, nil
			}); err != nil {
				return
			}
		}
		w.WriteHeader(status)
	})).ServeHTTP(w, r)
	return w.Code
}

func (d *desk) auditRows(status, rows int, args ...string) string {
	d.t.Helper()
	d.stdin = "invoice\n" + strings.Repeat("A-7\n", rows)
	stdout, _ := d.idem(status, append([]string{"audit", "--effects", "-", "--match", "invoice"}, args...)...)
	return stdout
}

func atEachDesk(t *testing.T, test func(*testing.T, *desk)) {
	t.Run("SQL", func(t *testing.T) { test(t, sqliteDesk(t)) })
	t.Run("file", func(t *testing.T) {
		test(t, newDesk(t, "sqlite:"+filepath.Join(t.TempDir(), "idem.db"), "file:"+filepath.Join(t.TempDir(), "journal.jsonl")))
	})
}

var checkoutID = idempotency.RecordID("acme", "k")

func TestAResumedCallIsOneEffect(t *testing.T) {
	atEachDesk(t, func(t *testing.T, d *desk) {
		for range 3 {
			require.Equal(t, 503, d.checkout("k", "", 503))
		}
		assert.Contains(t, d.text("find", "invoice=A-7"), "it was begun once, and may be partly done")
		assert.Contains(t, d.text("show", checkoutID.String()), "interrupted: it may be partly done")
		assert.Contains(t, d.text("stats"), "0 unknown outcomes in 1 write")
		assert.Contains(t, d.auditRows(1, 1), "undecided: it may be partly done")
		d.idem(0, "list", "--exit-code")
		d.idem(1, "list", "--exit-code", "--state", "interrupted")

		require.Equal(t, 201, d.checkout("k", "", 201))
		found := d.text("find", "invoice=A-7")
		assert.Contains(t, found, "4 attempts, 1 run, 0 replays, 3 resumed; 4 step attempts under 1 key")
		assert.Contains(t, found, "was resumed 3 times, and succeeded with status 201")
		assert.Contains(t, found, "it was done once.")
		assert.Contains(t, d.text("stats"), "0 unknown outcomes in 1 write")
		assert.NotContains(t, d.auditRows(0, 1), "Note:")
		d.auditRows(0, 1, "--operation", "charge")
		assert.Contains(t, d.auditRows(1, 2), "Effects that no attempt explains: 1")

		assert.Regexp(t, `1 +reserve +\w{32} +done\n2 +charge +\w{32} +done\n\n`, d.text("show", "--key", "k", "--scope", "acme"))
		if d.opts.Journal != "" {
			assert.Regexp(t, `2 +charge +\w{32} +succeeded`, d.text("show", checkoutID.String(), "--store", "memory"))
		}

		d.checkout("another", "", 503)
		assert.Contains(t, d.text("find", "invoice=A-7"), "Yes. It was done at least 2 times.", "its charge is a repeat")
	})
}

func TestAnOperatorSettlesALostStep(t *testing.T) {
	for flag, follows := range map[string]string{"--happened": "gets this result for the step", "--did-not-happen": "runs this step"} {
		atEachDesk(t, func(t *testing.T, d *desk) {
			d.checkout("k", "charge", 201)
			d.checkout("k", "", 201)
			steps, err := d.guard.Steps(t.Context(), checkoutID)
			require.NoError(t, err)
			step, named := steps[1].ID.String(), "charge (step 2 of "+checkoutID.String()+")"
			listed, _ := d.idem(1, "list", "--exit-code")
			assert.Contains(t, listed, "step 2, charge ("+step)
			assert.Contains(t, d.text("show", step), named)
			assert.Contains(t, d.text("show", checkoutID.String()), "idem resolve "+step)
			assert.Contains(t, d.text("stats"), "1 unknown outcome in 1 write: 1000.000 per thousand, 1 unresolved")
			assert.Contains(t, d.auditRows(1, 1, "--operation", "charge"), "idem resolve "+step)

			assert.Contains(t, d.text("resolve", checkoutID.String(), "--did-not-happen", "--reason", "x"), "Step 2 (charge) may have had its effect")
			assert.Contains(t, d.text("find", "invoice=A-7"), "it was begun once, and may be partly done")
			assert.Contains(t, d.text("resolve", step, flag, "--reason", "x"), follows)

			require.Equal(t, 201, d.checkout("k", "", 201))
			assert.Contains(t, d.text("find", "invoice=A-7"), "it was done once.")
			assert.Contains(t, d.text("stats"), "1 unknown outcome in 1 write: 1000.000 per thousand, 0 unresolved")
			d.auditRows(0, 1)
			d.idem(0, "list", "--exit-code")
		})
	}
}

func TestTheWatchersFindingSettlesAStep(t *testing.T) {
	d := sqliteDesk(t)
	d.checkout("k", "charge", 201)
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() {
		ended <- d.guard.Watch(ctx, idempotency.WatchConfig{Reconcile: map[string]func(context.Context, idempotency.Unsettled) (*idempotency.Response, error){
			"charge": func(context.Context, idempotency.Unsettled) (*idempotency.Response, error) {
				return &idempotency.Response{Body: []byte("1")}, nil
			},
		}})
	}()
	for deadline := time.Now().Add(time.Minute); !strings.Contains(d.text("find", "invoice=A-7"), "a look-up then found an effect"); {
		require.True(t, time.Now().Before(deadline), "the watcher found nothing")
	}
	cancel()
	require.NoError(t, <-ended)
	assert.Contains(t, d.text("stats"), "1 unknown outcome in 1 write: 1000.000 per thousand, 0 unresolved")
	assert.Contains(t, d.text("resolve", checkoutID.String(), "--happened", "--reason", "x"), "no more of its steps run")
	assert.Contains(t, d.text("find", "invoice=A-7"), "it was done once.")
}

func TestShowSaysWhatIsWrongWithAKey(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("k", "A-7", 201)
	assert.Contains(t, d.text("show", "--key", "k"), deskID("k"))
	for want, args := range map[string][]string{
		"check --key and --scope": {"show", "--key", "k", "--scope", "acme"},
		"give the caller's key":   {"show", "--scope", "acme"},
		"give either":             {"show", deskID("k"), "--key", "k"},
	} {
		_, stderr := d.idem(2, args...)
		assert.Contains(t, stderr, want)
	}
}
