package report_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/config"
)

func TestLabelsMakePaymentsSearchableWhateverTheAdvice(t *testing.T) {
	var j tape
	for i := range 4 {
		values := fields{"invoice": fmt.Sprint(i), "amount": "5", "customer.email": "a", "note": "x"}
		j.write("POST /keyed", values, key(fmt.Sprint(i)))
		j.write("POST /undecided", values)
		j.write("pay", values, tool)
		j.write(fmt.Sprintf("POST /invoices/%d/pay", i), nil, key(fmt.Sprint("path", i)))
	}
	j.write("POST /keyed", fields{"order": "too rare"}, key("rare"))
	j.agent("POST /intent", []string{"sent_at"})
	r, c := j.read(t)
	labels := map[string][]string{"pay": c.MCP.Tools["pay"].Labels}
	for _, route := range c.Routes {
		labels[route.Match] = route.Labels
	}
	all := []string{"invoice", "customer.email", "amount"}
	assert.Equal(t, map[string][]string{"POST /keyed": all, "POST /undecided": all, "pay": all, "POST /intent": {"bill"}, "POST /invoices/{id}/pay": {"id"}}, labels)
	assert.Equal(t, map[string][]string{"POST /intent": {"sent_at"}}, ignored(c))

	decided, err := config.Parse("", []byte(strings.ReplaceAll(r.Config(), "  #   ", "    ")))
	require.NoError(t, err)
	assert.Contains(t, ignored(decided), "POST /undecided", "to remove the comment signs is enough")
}

func TestNoFieldThatMayBeSecretIsALabelInForce(t *testing.T) {
	for name, offered := range map[string]bool{
		"card_number": true, "card.number": true, "number": true, "iban": true, "account": true, "session_id": true, "customer.taxId": true,
		"order_key": true, "payment.code": true, "userPin": true, "id": true, "order.пароль": true, "rechnung": true,
		"password": false, "payment_token": false, "user.pin": false, "cvv": false, "clientSecret": false, "invoice.apiKey": false,
	} {
		var j tape
		j.write(pay, fields{"invoice": "1", name: "x"}, key("1"))
		r, c := j.read(t)
		require.Len(t, c.Routes, 1)
		assert.Equal(t, []string{"invoice"}, c.Routes[0].Labels, name)
		assert.Equal(t, offered, strings.Contains(r.Config(), fmt.Sprintf("no secret: [%+q]", name)), name)
	}
}

func TestLabelsAddNoRouteThatCouldDoMore(t *testing.T) {
	values := fields{"invoice": "1"}
	for name, write := range map[string]func(*tape){
		"it has a scope": func(j *tape) { j.write(pay, values, func(e *idempotency.Entry) { e.Scope = "ab" }) },
		"it has an intent": func(j *tape) {
			j.write(pay, values, key("1"), func(e *idempotency.Entry) { e.Shadow.KeyFrom = "intent" })
		},
		"the patterns conflict": func(j *tape) {
			j.write("POST /a/1", values)
			j.write("POST /1/b", values)
		},
	} {
		var j tape
		write(&j)
		r, c := j.read(t)
		assert.Empty(t, c.Routes, name)
		assert.Contains(t, r.Operations[0].Rule.LabelsToJudge, "invoice", name)
	}
}

func TestARouteWithLabelsIsOfferedNone(t *testing.T) {
	var j tape
	j.write(pay, fields{"invoice": "1", "amount": "5"}, key("1"), func(e *idempotency.Entry) { e.Fields = fields{"invoice": "1"} })
	r, _ := j.read(t)
	assert.NotContains(t, r.Config(), "amount")
}
