package audit_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/cmd/idem/internal/audit"
)

const (
	header = "invoice,payee,amount,status\n"
	rowsAB = "A-1,Acme,10,paid\nA-2,Mo,20,paid\n"
)

func auditPaid(t *testing.T, runs script, export string) *audit.Report {
	t.Helper()
	opts := options()
	opts.Where[0].Values = []string{"paid"}
	r, err := audit.Run(t.Context(), runs, strings.NewReader(export), opts)
	require.NoError(t, err)
	return r
}

func TestTextThatIsNotCountedCannotHideARun(t *testing.T) {
	const records = `[{"invoice":"A-1","status":"paid"},{"invoice":"A-2","status":"paid"}]`
	for name, tt := range map[string]struct {
		export string
		line   int
	}{
		"above the header":    {"A-4,Bo,5,paid\n" + header + rowsAB, 1},
		"an earlier section":  {"ref;sum\r\na-04;5\r\n\r\n" + header + rowsAB, 2},
		"a remark":            {header + rowsAB + "Paid by hand (A-4).\n", 4},
		"without spaces":      {"已付A-4号\n" + header + rowsAB, 1},
		"ditto marks":         {header + "A-1,Acme,10,paid\nA-2,\",20,paid\nA-4,\",5,paid\n", 4},
		"dittos come first":   {"payee,invoice,status\nAcme,A-1,paid\n\",A-4,paid\n\",A-2,paid\n", 3},
		"two rows on a line":  {header + "A-1,Acme,10,paid\nA-2,Mo,20,paid,A-4,Bo,5,paid\n", 3},
		"a short row":         {header + rowsAB + "A-4,5,paid\n", 4},
		"a short row, padded": {header + rowsAB + "A-4,5,paid,\n", 4},
		"columns in disorder": {header + rowsAB + "paid,A-4,Bo,5\n", 4},
		"another list":        {`{"data":` + records + ",\n" + `"held":[{"ref":"A-4"}]}`, 2},
	} {
		t.Run(name, func(t *testing.T) {
			for _, how := range []string{"lost", "declined"} {
				r := auditPaid(t, script{"A-1 paid", "A-2 paid", "A-4 " + how}, tt.export)
				require.Len(t, r.Uncounted, 1)
				assert.Equal(t, tt.line, r.Uncounted[0].Line)
				assert.Equal(t, map[string]string{"lost": "undecided A-4"}[how], findings(r))
				assert.Positive(t, r.Findings())
			}
		})
	}
	r := auditPaid(t, script{"A-1 paid", "A-2 paid"}, header+"A-1,Acme,10,paid\nA-2,\",20,paid\nA-2,\",20,paid\n")
	assert.Len(t, r.Uncounted, 1, "a row's twin is in its own cell")
}

func TestOrdinaryTitlesAndNotesAreNoFindings(t *testing.T) {
	for _, export := range []string{
		"Payments, 2026-01-01 to 01/31/2026\nA-10 and XA-1 Ltd\n" + header + rowsAB + "Total,,30,\n\nPage 1 of 2\n",
		header + "A-1,\"Acme\nfor A-1\",10,paid\nA-2,Mo,20,paid\nA-2,Mo,20,refunded\nA-2,Mo,20,\n",
	} {
		assert.Zero(t, auditPaid(t, script{"A-1 paid", "A-2 paid", "1 declined"}, export).Findings(), export)
	}
	r := auditPaid(t, script{"A-1 paid", "A-2 paid", "7 lost"}, header+rowsAB+"We paid 7 by hand\n")
	assert.Equal(t, "undecided 7", findings(r))
}

func TestAnExportThatSaysMoreFollowsIsRefused(t *testing.T) {
	const page = `{"data":[{"invoice":"A","status":""}],`
	for rest, refused := range map[string]bool{
		`"has_more":true}`: true, `"meta":{"hasNextPage":true}}`: true, `"next_cursor":"c"}`: true, `"@odata.nextLink":"/2"}`: true,
		`"_links":{"next":{"href":"/2"}}}`: true, `"has_more":true} {"error":"slow down"}`: true,
		`"has_more":false,"next_cursor":"c"}`: false, `"next":null}`: false, `"next":""}`: false, `"next_payout":"May"}`: false,
		`"has_more":true} {"data":[]}`: false,
	} {
		_, err := audit.Run(t.Context(), script{"A paid"}, strings.NewReader(page+rest), options())
		if refused {
			assert.ErrorContains(t, err, "more follows", rest)
		} else {
			assert.NoError(t, err, rest)
		}
	}
}
