package idempotency_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"

	"github.com/idempotency/idempotency"
)

func Example() {
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{})
	if err != nil {
		log.Fatal(err)
	}
	charges := 0
	handler := guard.Middleware(idempotency.Route{})(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		charges++
		fmt.Fprintf(w, "charge %d", charges)
	}))

	for range 2 {
		r := httptest.NewRequest("POST", "/charges", strings.NewReader(`{"amount":500}`))
		r.Header.Set("Idempotency-Key", "order-42")
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, r)
		fmt.Printf("%s, replayed: %q\n", w.Body, w.Header().Get("Idempotent-Replayed"))
	}
	// Output:
	// charge 1, replayed: ""
	// charge 1, replayed: "true"
}

// The likeliest mistake is to mount the guard outside authentication. It then
// saves a 401 as the result, and replays to a caller whose access has ended.
func ExampleGuard_Middleware_order() {
	signedIn := false
	authenticate := func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !signedIn {
				w.WriteHeader(http.StatusUnauthorized)
				return
			}
			next.ServeHTTP(w, r)
		})
	}
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{})
	if err != nil {
		log.Fatal(err)
	}
	once := guard.Middleware(idempotency.Route{})
	charge := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusCreated) })

	try := func(name string, handler http.Handler) {
		fmt.Print(name, ":")
		for _, signedIn = range []bool{false, true} {
			r := httptest.NewRequest("POST", "/charges", nil)
			r.Header.Set("Idempotency-Key", name)
			w := httptest.NewRecorder()
			handler.ServeHTTP(w, r)
			fmt.Print(" ", w.Code)
		}
		fmt.Println()
	}
	try("right", authenticate(once(charge)))
	try("wrong", once(authenticate(charge)))
	// Output:
	// right: 401 201
	// wrong: 401 401
}
