package compat_test

import (
	"fmt"
	"io"
	"net/http"

	"github.com/go-chi/chi/v5"
	chimiddleware "github.com/go-chi/chi/v5/middleware"

	"github.com/idempotency/idempotency"
)

func chiRouter(a *app, once middleware, m mounting) http.Handler {
	pay := a.chiPay
	router := chi.NewRouter()
	if m == perRoute {
		router.Use(chimiddleware.Recoverer)
		router.With(once).Post("/orders/{id}/pay", pay)
		return router
	}
	if m == aroundRecovery {
		router.Use(chimiddleware.Recoverer)
	}
	router.Post("/orders/{id}/pay", pay)
	return once(router)
}

func (a *app) chiPay(w http.ResponseWriter, r *http.Request) {
	a.runs.Add(1)
	switch r.URL.Query().Get("do") {
	case "json":
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(201)
		fmt.Fprintf(w, `{"order":%q}`, chi.URLParam(r, "id"))
	case "status":
		w.WriteHeader(204)
	case "error":
		http.Error(w, "declined", http.StatusPaymentRequired)
	case "nothing":
		idempotency.Declare(r.Context(), idempotency.EffectNone)
		w.WriteHeader(503)
	case "panic":
		panic("on purpose")
	case "stream":
		io.WriteString(w, "one\n")
		w.(http.Flusher).Flush()
		<-a.resume
		io.WriteString(w, "two\n")
	}
}
