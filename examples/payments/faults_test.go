package main

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/idempotency/idempotency/idemtest"
)

func TestNoFaultChargesTwice(t *testing.T) {
	request := func(token string) func() *http.Request {
		return func() *http.Request {
			r := httptest.NewRequest("POST", "/charges", strings.NewReader(`{"amount":500,"currency":"eur"}`))
			r.Header.Set("Idempotency-Key", "order-42")
			r.Header.Set("Authorization", "Bearer "+token)
			return r
		}
	}
	idemtest.Check(t, func(w *idemtest.World) idemtest.Service {
		book := &chargeBook{bank: w.Effect}
		return idemtest.Service{Start: book.routes, Request: request("ann"), OtherRequest: request("bob")}
	})
}
