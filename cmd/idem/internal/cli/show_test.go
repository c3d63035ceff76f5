package cli_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency"
)

func TestAnUnfinishedRecordShowsItsWorkAndItsFailure(t *testing.T) {
	d, key := sqliteDesk(t), strings.Repeat("k", 50)
	r := httptest.NewRequest(http.MethodPost, "/pay", nil)
	r.Header.Set("Idempotency-Key", key)
	route := idempotency.Route{API: "bank", Scope: func(*http.Request) string { return "acme" }}
	d.guard.Middleware(route)(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		idempotency.Declare(r.Context(), idempotency.EffectUnknown)
		w.WriteHeader(http.StatusBadGateway)
		fmt.Fprint(w, "down\x1b[2J\nState done\xff")
	})).ServeHTTP(httptest.NewRecorder(), r)

	id := idempotency.RecordID("acme", key).String()
	assert.Regexp(t, `Scope +acme\nKey +`+key+`\nAPI +bank\nFailure +status 502 down[^\x1b\n]*State done`, d.text("show", id))
	assert.Regexp(t, ` k{39}… +acme +bank `, d.text("list"))
	for _, args := range [][]string{{"show", id, "--json"}, {"list", "--json"}} {
		assert.Regexp(t, `(?s)"work":.*"api": ?"bank".*"failure":.*"status": ?502`, d.text(args...))
	}
}

func TestAFreedKeySaysHowToCorrectTheDecision(t *testing.T) {
	d := sqliteDesk(t)
	d.pay("k", "A-1", 0)
	attempt := d.attempt("k")
	d.text("resolve", deskID("k"), "--did-not-happen", "--reason", "not there")
	assert.Regexp(t, `State +freed.*resolve --happened.*\nAttempt +`+attempt, d.text("show", deskID("k")))
}

func TestAFailureThatAnOperatorSuppliedIsNotListed(t *testing.T) {
	d := sqliteDesk(t)
	for key, status := range map[string]int{"lost": 0, "failed": 500, "again": 500} {
		d.pay(key, key, status)
	}
	d.text("resolve", deskID("lost"), "--happened", "--status", "502", "--reason", "r")
	d.text("resolve", deskID("failed"), "--happened", "--status", "502", "--reason", "r")
	d.text("resolve", deskID("again"), "--did-not-happen", "--reason", "r")
	d.pay("again", "again", 500)
	assert.Regexp(t, `^ID .*\n`+deskID("again")+` .*\n$`, d.text("list", "--state", "failed"))
}
