//go:build unix

package guides_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheGuideForWhoeverIsOnCall(t *testing.T) {
	t.Parallel()
	bank := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var status int
		fmt.Sscan(r.Header.Get("Answer"), &status)
		w.WriteHeader(status)
	}))
	defer bank.Close()
	r := follow(t, "on-call.md", bank.URL)
	r.write("idem.yaml", "{scope: single, routes: [{match: POST /payments, intent: {fields: [invoice]}}, {match: POST /refunds, labels: [invoice]}]}")
	proxy := "idem proxy --config idem.yaml --upstream " + bank.URL
	pay := func(invoice string, answer int) string {
		return r.output(fmt.Sprintf(`curl -s %s/payments -d invoice=%s -H 'Answer: %d' -w '%%{http_code}'`, r.proxy, invoice, answer))
	}
	stop := r.serve(proxy)
	for range 3 {
		pay("A-7", 201)
	}
	pay("A-8", 504)
	pay("A-9", 504)
	r.output(fmt.Sprintf(`curl -s %s/refunds -d invoice=A-10 -H 'Idempotency-Key: r-1' -H 'Answer: 500'`, r.proxy))
	stop()

	r.sees(r.run())

	var open struct {
		Records []struct{ ID, Attempt string }
	}
	require.NoError(t, json.Unmarshal([]byte(r.output("idem list --json")), &open))
	require.Len(t, open.Records, 2)
	choose := func(i int) { r.env = append(r.env, "ID="+open.Records[i].ID, "ATTEMPT="+open.Records[i].Attempt) }
	assert.Regexp(t, `(?s)A-8.*A-9`, r.run())
	choose(0)
	assert.Regexp(t, `(?s)may have it within.*`+open.Records[0].Attempt, r.run())
	r.run()
	choose(1)
	r.run()
	stop = r.serve(proxy)
	assert.Equal(t, `{"payment":881}201`, pay("A-8", 200))
	assert.Equal(t, "200", pay("A-9", 200))
	stop()

	assert.Contains(t, r.run(), "A-10")

	r.write("payments.csv", "Invoice No,Amount\nA-7,500\nA-8,500\nA-9,500\n")
	audit := r.next("sh")
	r.output(audit)
	r.output("echo A-7,500 >> payments.csv")
	out, err := r.shell(audit).Output()
	assert.Error(t, err)
	assert.Contains(t, string(out), "A-7")
}
