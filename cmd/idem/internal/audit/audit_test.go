package audit_test

import (
	"context"
	"fmt"
	"iter"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/audit"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

var noon = time.Date(2026, 1, 31, 12, 0, 0, 0, time.UTC)

// A script is a journal of runs under keys of their own, each "invoice how",
// which begin an hour apart.
type script []string

func (script) Append(context.Context, idempotency.Entry) error { panic("an audit changes nothing") }

func (s script) Search(context.Context, idempotency.Query) iter.Seq2[idempotency.Entry, error] {
	ends := map[string]idempotency.Entry{
		"paid": {Verdict: "ran", Status: 201}, "failed": {Verdict: "ran", Status: 500},
		"declined": {Verdict: "no_effect", Status: 402}, "lost": {Verdict: "unknown"},
	}
	return func(yield func(idempotency.Entry, error) bool) {
		for i, run := range s {
			invoice, how, _ := strings.Cut(run, " ")
			for _, e := range []idempotency.Entry{{Verdict: "started"}, ends[how]} {
				e.Attempt, e.Operation, e.Time = strconv.Itoa(i), "pay", noon.Add(time.Duration(i)*time.Hour)
				e.ID = idempotency.RecordID("", e.Attempt)
				e.Attempt, e.Fields = e.ID.String(), map[string]string{"invoice": history.Clip(invoice)}
				if !yield(e, nil) {
					return
				}
			}
		}
	}
}

func options() audit.Options {
	return audit.Options{
		Matches: []audit.Match{{Field: "invoice", Column: "invoice"}},
		Where:   []audit.Filter{{Column: "status", Values: []string{"", "Paid"}}},
		Made:    noon.AddDate(0, 0, 1), WholeUntil: noon.AddDate(0, 0, 1), Margin: 6 * time.Minute,
		Lookup: lostFor(time.Minute, nil),
	}
}

// lostFor is a store whose records are unknown, and could take effect for so long.
func lostFor(d time.Duration, err error) history.Lookup {
	return func(_ context.Context, id idempotency.ID) (idempotency.RecordInfo, error) {
		return idempotency.RecordInfo{State: idempotency.StateUnknown, Attempt: id.String(), SettlesAfter: d}, err
	}
}

func findings(r *audit.Report) string {
	var all []string
	for i, items := range [][]audit.Item{r.Twice, r.Missing, r.Unexplained, r.Failed} {
		for _, item := range items {
			all = append(all, []string{"twice ", "missing ", "unexplained ", "failed "}[i]+item.Values[0])
		}
	}
	for _, s := range r.Unknown {
		all = append(all, string(s.Conclusion)+" "+s.Values[0])
	}
	for _, n := range r.NearMatches {
		all = append(all, n.Values[0]+" like "+n.Resembles[0])
	}
	for _, line := range r.NoValue {
		all = append(all, fmt.Sprint("blank ", line))
	}
	for _, line := range r.SpareCells {
		all = append(all, fmt.Sprint("spare ", line))
	}
	return strings.Join(all, ", ")
}

func TestFindings(t *testing.T) {
	long := strings.Repeat("é", 200)
	for _, tt := range []struct {
		name, runs, rows, want string
		change                 func(*audit.Options)
	}{
		{"agreement", "A paid,B declined,C failed", "A;PAID", "", nil},
		{"a filter's value as typed", "A paid,B paid", "A;paid. B;ｐａｉｄ", "", nil},
		{"two keys", "A paid,A paid", "A A", "twice A", nil},
		{"repeated by the provider", "A paid", "A A", "twice A, unexplained A", nil},
		{"no effect", "A paid,B paid", "A B;refunded", "missing B", nil},
		{"by hand", "A declined", "A B", "unexplained A, unexplained B", nil},
		{"a failure that paid", "A failed", "A", "failed A", nil},
		{"settled both ways", "A lost,B lost", "A", "happened A, did_not_happen B", nil},
		{"the store lost records of that time", "A paid,B lost,C lost", "A", "undecided B, did_not_happen C", func(o *audit.Options) {
			o.Losses = history.Losses{{From: noon, Until: noon.Add(time.Hour)}}
		}},
		{"both lost runs paid", "A lost,A lost", "A A", "twice A, happened A, happened A", nil},
		{"one of two lost runs paid", "A lost,A lost", "A", "undecided A, undecided A", nil},
		{"paid under another key", "A lost,A paid", "A", "undecided A", nil},
		{"a success is absent too", "A lost,A paid,B paid", "B", "missing A, undecided A", nil},
		{"its row is filtered", "A lost,B paid", "A;pending B", "undecided A", nil},
		{"a blank may be it", "A lost", ";paid", "undecided A, blank 2", nil},
		{"an export of nothing", "A lost", "", "undecided A", nil},
		{"an older export", "A paid,B lost,C paid", "A", "undecided B", func(o *audit.Options) { o.Made = noon.Add(61 * time.Minute) }},
		{"too near the period's end", "A paid,B lost", "A", "undecided B", func(o *audit.Options) { o.Period.Until = noon.Add(61 * time.Minute) }},
		{"outside the period", "A paid,B paid,C paid", "A C", "", func(o *audit.Options) { o.Period.Since = noon.Add(2 * time.Hour) }},
		{"letter case", "A-7 lost", "a-7", "undecided A-7, a-7 like A-7", nil},
		{"leading zeros", "007 paid", "7", "7 like 007", nil},
		{"thousands", "1234567 paid", "1,234,567", "1,234,567 like 1234567", nil},
		{"lost digits", "1234567890123456789 paid", "1234567890123450000", "1234567890123450000 like 1234567890123456789", nil},
		{"both spellings exist", "A paid,a paid", "a A", "", nil},
		{"loosely", "INV-007 paid,1.05 paid", "inv-7 1.5", "missing 1.05, unexplained 1.5", func(o *audit.Options) { o.Loose = true }},
		{"the same number and letter", "42.0 paid,é paid,1E+5 paid", "42.00 e\u0301 1E+5", "", nil},
		{"spare cells", "A paid,B paid", "A;paid;x B B;x;paid C;paid;x", "spare 4, spare 5", nil},
		{"cut in the journal", long + " paid", long, "", nil},
		{"no row is dropped for its words", "Sum paid", "Sum Total", "unexplained Total", nil},
	} {
		t.Run(tt.name, func(t *testing.T) {
			opts := options()
			if tt.change != nil {
				tt.change(&opts)
			}
			rows := "invoice;status\n" + strings.ReplaceAll(tt.rows, " ", "\n") + "\n"
			r, err := audit.Run(t.Context(), script(strings.Split(tt.runs, ",")), strings.NewReader(rows), opts)
			require.NoError(t, err)
			assert.Equal(t, tt.want, findings(r))
			assert.Equal(t, tt.want == "", r.Findings() == 0)
		})
	}
}

func TestMistakesAreErrors(t *testing.T) {
	for want, change := range map[string]func(*audit.Options){
		"line 2: 1.23E+11 looks like a long number": func(*audit.Options) {},
		`its runs have ["invoice"]`:                 func(o *audit.Options) { o.Matches[0].Field = "invoce" },
		`has the operation ["mail"]`:                func(o *audit.Options) { o.Operations = []string{"mail"} },
		`there is no column "state"`:                func(o *audit.Options) { o.Where[0].Column = "state" },
	} {
		opts := options()
		change(&opts)
		_, err := audit.Run(t.Context(), script{"123456789012 paid"}, strings.NewReader("invoice,status\n1.23E+11,paid\n"), opts)
		assert.ErrorContains(t, err, want)
	}
}

func TestAbsenceSettlesOnlyFromASoundExport(t *testing.T) {
	const head, both = "id,invoice,status\n", "id,invoice,status\n1,A,paid\n2,B,paid\n"
	const page = `{"data":[{"invoice":"A","status":""},{"invoice":"B"}],`
	for _, tt := range []struct {
		name, export, why string
		change            func(*audit.Options)
	}{
		{"sound", both, "", nil},
		{"a run's row is left out", head + "1,A,paid\n2,B,refunded\n", "", nil},
		{"a whole list", page + `"total":2,"next_cursor":null}`, "", nil},
		{"the wrong column", both, "no row matches any run", func(o *audit.Options) { o.Matches[0].Column = "id" }},
		{"a success is missing", head + "1,A,paid\n", `nor is ["B"], which succeeded`, nil},
		{"a prefix", both + "3,#007,paid\n", "no attempt explains line 4", nil},
		{"a row too many", both + "3,B,paid\n", "no attempt explains line 4", nil},
		{"a near match is left out", both + "3,7,pending\n", "--where left out line 4", nil},
		{"a blank is left out", both + "3,,pending\n", "--where left out line 4", nil},
		{"nobody says that it is whole", page + `"has_more":false}`, "add --whole-until 2026-01-31T14:06:00Z", func(o *audit.Options) { o.WholeUntil = time.Time{} }},
		{"whole until too early", both, "after --whole-until", func(o *audit.Options) { o.WholeUntil = noon.Add(125 * time.Minute) }},
		{"an error for a page", page + `"n":2} {"message":"slow down"}`, "not a page of effects", nil},
		{"spare cells", both + "3,x,007,paid\n", "spare cells, such as line 4", nil},
		{"the record's time is longer", both, "until 2026-02-01T14:00:00Z", func(o *audit.Options) { o.Lookup = lostFor(24*time.Hour, nil) }},
		{"the margin is longer", both, "until 2026-02-01T14:00:00Z", func(o *audit.Options) { o.Margin = 24 * time.Hour }},
		{"no store", both, "its record cannot be read", func(o *audit.Options) { o.Lookup = lostFor(0, history.ErrNoStore) }},
	} {
		t.Run(tt.name, func(t *testing.T) {
			opts, want := options(), audit.Undecided
			if tt.change != nil {
				tt.change(&opts)
			}
			if tt.why == "" {
				want = audit.DidNotHappen
			}
			r, err := audit.Run(t.Context(), script{"A paid", "B paid", "007 lost"}, strings.NewReader(tt.export), opts)
			require.NoError(t, err)
			require.Len(t, r.Unknown, 1)
			assert.Equal(t, want, r.Unknown[0].Conclusion)
			assert.Contains(t, r.Unknown[0].Why, tt.why)
		})
	}
}
