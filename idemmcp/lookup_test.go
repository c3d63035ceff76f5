package idemmcp_test

import (
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
	"github.com/idempotency/idempotency/internal/jsontree"
)

const (
	toWarehouse   = `{"to":"warehouse","order":7,"body":"Ship it"}`
	untilSettled  = 7 * time.Minute
	warehouseMail = `{"to":"warehouse","order":7.0}`
	customerMail  = `{"to":"customer","order":7}`
)

var mailIntent = &idempotency.Intent{Fields: []string{"to", "order"}, Ignore: []string{"body", "idempotency_key"}}

// lookUpInto makes count answer with this structured content, and send lose its first answers.
func (r *rig) lookUpInto(content string, lost int) {
	r.answer = func(params jsontree.Value, n int) string {
		if params.Get("name").Text() == "count" {
			return `"result":{"structuredContent":` + content + `}`
		}
		return map[bool]string{true: numbered(params, n)}[n > lost]
	}
}

func TestLookUpSettlesOnlyWhatItCanTell(t *testing.T) {
	type paths = map[string]string
	order := paths{"order_id": "order"}
	byOrder := idemmcp.Lookup{Arguments: order, List: "mail", More: "nextCursor?"}
	byMember := idemmcp.Lookup{Arguments: order, Found: "mail"}
	narrowed := idemmcp.Lookup{Arguments: order, List: "mail", Where: paths{"to": "to"}, More: "none"}
	whole := idemmcp.Lookup{List: "mail", Where: paths{"to": "to", "order": "order"}, More: "rest"}
	const unknown = "outcome_unknown"
	for name, tc := range map[string]struct {
		lookup          idemmcp.Lookup
		intent          *idempotency.Intent
		answer, verdict string
	}{
		"a field left out, another's mail": {byOrder, mailIntent, `[` + customerMail + `]`, unknown},
		"a field left out, its own mail":   {byOrder, mailIntent, `[` + customerMail + `,` + warehouseMail + `]`, unknown},
		"a field left out, and not shown":  {byOrder, mailIntent, `[{"id":1}]`, unknown},
		"a field left out, a bare yes":     {byMember, mailIntent, `true`, unknown},
		"a field left out, a bare no":      {byMember, mailIntent, `false`, "ran"},
		"a field left out, no mail":        {byOrder, mailIntent, `[]`, "ran"},
		"no intent, another's mail":        {byOrder, nil, `[` + customerMail + `]`, unknown},
		"no intent, its own mail":          {byOrder, nil, `[` + warehouseMail + `]`, unknown},
		"all but the body, reworded":       {narrowed, &idempotency.Intent{Ignore: []string{"body"}}, `[{"to":"warehouse","body":"Go"}]`, "reconciled"},
		"an empty page":                    {byOrder, mailIntent, `[],"nextCursor":"2"`, unknown},
		"where, another's mail":            {narrowed, mailIntent, `[` + customerMail + `]`, "ran"},
		"where, its own mail":              {narrowed, mailIntent, `[` + customerMail + `,` + warehouseMail + `]`, "reconciled"},
		"where, another spelling":          {narrowed, mailIntent, `[{"to":"Warehouse"}]`, unknown},
		"where, no list":                   {narrowed, mailIntent, `false`, unknown},
		"no arguments, its own mail":       {whole, mailIntent, `[` + warehouseMail + `],"rest":true`, "reconciled"},
		"no arguments, the last page":      {whole, mailIntent, `[` + customerMail + `],"rest":false`, "ran"},
		"no arguments, another page":       {whole, mailIntent, `[` + customerMail + `],"rest":true`, unknown},
		"no arguments, no word of pages":   {whole, mailIntent, `[]`, unknown},
	} {
		t.Run(name, func(t *testing.T) {
			tc.lookup.Tool = "count"
			eachFront(t, tools("send", idemmcp.Tool{Intent: tc.intent, Reconcile: &tc.lookup}), func(t *testing.T, r *rig) {
				r.lookUpInto(`{"mail":`+tc.answer+`}`, 1)
				r.call("send", toWarehouse)
				time.Sleep(untilSettled)
				got := r.call("send", toWarehouse)
				assert.Equal(t, tc.verdict, got.verdict)
				assert.NotContains(t, got.Raw(), "customer")
				assert.Equal(t, map[bool]int{false: 2, true: 3}[tc.verdict == "ran"], r.count())
			})
		})
	}
}

func TestReadBeforeWriteDoesNotTakeAnothersMailForThisOne(t *testing.T) {
	for verdict, where := range map[string]map[string]string{"reconcile_failed": nil, "ran": {"to": "to"}} {
		lookup := &idemmcp.Lookup{Tool: "count", Arguments: map[string]string{"order_id": "order"}, List: "mail", Where: where, More: "none"}
		eachFront(t, tools("send", idemmcp.Tool{Intent: mailIntent, Reconcile: lookup, ReadBeforeWrite: true}), func(t *testing.T, r *rig) {
			r.lookUpInto(`{"mail":[`+customerMail+`]}`, 0)
			assert.Equal(t, verdict, r.call("send", toWarehouse).verdict)
		})
	}
}

func TestALookUpPassesOverAsManyItemsAsOtherCallsAccountFor(t *testing.T) {
	for mails, verdict := range map[string]string{customerMail: "ran", customerMail + "," + customerMail: "reconcile_failed"} {
		lookup := &idemmcp.Lookup{Tool: "count", Arguments: map[string]string{"order_id": "order"}, List: "mail", More: "none"}
		eachFront(t, tools("send", idemmcp.Tool{Intent: mailIntent, Reconcile: lookup, ReadBeforeWrite: true}), func(t *testing.T, r *rig) {
			r.lookUpInto(`{"mail":[]}`, 0)
			assert.Equal(t, "ran", r.call("send", strings.Replace(toWarehouse, "warehouse", "customer", 1)).verdict)
			r.lookUpInto(`{"mail":[`+mails+`]}`, 0)
			assert.Equal(t, verdict, r.call("send", toWarehouse).verdict)
		})
	}
}

func TestALookUpFindsOnlyIfItAsksByTheIntentsHeader(t *testing.T) {
	for want, where := range map[string]map[string]string{"reconcile_failed": {"to": "to"}, "reconciled": {"to": "to", "task": "X-Task"}} {
		_, g := newGuards(t, tools("send", idemmcp.Tool{
			Intent:    &idempotency.Intent{Fields: []string{"to"}, Headers: []string{"X-Task"}},
			Reconcile: &idemmcp.Lookup{Tool: "count", List: "mail", Where: where, More: "none"}, ReadBeforeWrite: true,
		}))
		h := g.Middleware(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			m, _ := jsontree.Parse(body)
			w.Header().Set("Content-Type", "application/json")
			fmt.Fprintf(w, `{"jsonrpc":"2.0","id":%s,"result":{"tools":[{"name":"count","annotations":{"readOnlyHint":true}}],`+
				`"structuredContent":{"mail":[{"to":"alice","task":"1"},{"to":"alice","task":"2"}]}}}`, m.Get("id").Raw())
		}))
		got := post(h, callMessage(1, "send", toAlice), "Content-Type", "application/json", "X-Task", "2").Body.String()
		assert.Contains(t, got, want)
		assert.NotContains(t, got, `\"1\"`)
	}
}

// logging returns a guard that logs to the builder.
func logging(t *testing.T, cfg idemmcp.Config) (*idemmcp.Guard, *strings.Builder) {
	core, _ := newGuards(t, idemmcp.Config{})
	log := new(strings.Builder)
	cfg.Name, cfg.Logger = "mail", slog.New(slog.NewTextHandler(log, nil))
	g, err := idemmcp.New(core, cfg)
	require.NoError(t, err)
	return g, log
}

func TestLookUpThatDoesNotFitItsIntentIsWarnedOf(t *testing.T) {
	lookup := &idemmcp.Lookup{Tool: "count", Arguments: map[string]string{"id": "order"}, List: ".", More: "none"}
	_, log := logging(t, tools("send", idemmcp.Tool{Intent: mailIntent, Reconcile: lookup}))
	assert.Regexp(t, `WARN.*tool=send.*does not ask by the intent's \[\\"to\\"\]`, log.String())

	lookup = &idemmcp.Lookup{Tool: "count", List: ".", More: "none", Where: map[string]string{"to": "to", "id": "order"}}
	_, log = logging(t, tools("send", idemmcp.Tool{Intent: mailIntent, Reconcile: lookup}))
	assert.Empty(t, log.String())
}

// The tool reports a timeout at each mail's first call, before or after it has sent
// it. The client retries until it reads a success, each time with a new key.
func TestFlakyToolSendsEachMailOnce(t *testing.T) {
	const mails = 40
	lookup := &idemmcp.Lookup{Tool: "count", List: "mail", More: "none", Where: map[string]string{"to": "to", "order": "order"}}
	for name, tc := range map[string]struct {
		tool    idemmcp.Tool
		timeout string
	}{
		"as a result": {idemmcp.Tool{ErrorsAreUnknown: true}, `"result":{"content":[{"type":"text","text":"timed out"}],"isError":true}`},
		"as an error": {idemmcp.Tool{Effects: map[int]idempotency.Effect{-32603: idempotency.EffectUnknown}}, rpcError(-32603, "timed out")},
	} {
		t.Run(name, func(t *testing.T) {
			tc.tool.Intent, tc.tool.Reconcile = mailIntent, lookup
			eachFront(t, tools("send", tc.tool), func(t *testing.T, r *rig) {
				var sent, want []string
				tried, random := map[string]bool{}, rand.New(rand.NewPCG(1, 2))
				r.answer = func(params jsontree.Value, n int) (last string) {
					r.set(func() {
						if params.Get("name").Text() == "count" {
							last = `"result":{"structuredContent":{"mail":[` + strings.Join(sent, ",") + `]}}`
							return
						}
						args := params.Get("arguments")
						mail := fmt.Sprintf(`{"to":%s,"order":%s}`, args.Get("to").Raw(), args.Get("order").Raw())
						if tried[mail] || random.IntN(2) == 0 {
							sent = append(sent, mail)
						}
						last, tried[mail] = map[bool]string{false: tc.timeout, true: numbered(params, n)}[tried[mail]], true
					})
					return last
				}
				ends := map[string]int{}
				for i := range mails {
					members := fmt.Sprintf(`"to":"buyer%d","order":%d`, i%2, i/2)
					want = append(want, "{"+members+"}")
					for attempt := range 10 {
						got := r.call("send", fmt.Sprintf(`{%s,"idempotency_key":"%d-%d"}`, members, i, attempt))
						if !got.isError && got.verdict != "" {
							ends[got.verdict]++
							break
						}
						time.Sleep(time.Minute)
					}
				}
				assert.Equal(t, want, sent)
				assert.Equal(t, mails, ends["ran"]+ends["reconciled"])
				assert.Positive(t, min(ends["ran"], ends["reconciled"]), "both kinds of timeout are to be met")
			})
		})
	}
}
