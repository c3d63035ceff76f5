package idemclient_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/idempotency/idempotency/idemclient"
)

// Every attempt carries the same key. Without WithKey, it would be a random one.
func ExampleTransport() {
	statuses := make(chan int, 2)
	statuses <- http.StatusServiceUnavailable
	statuses <- http.StatusCreated
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Println("attempt under", r.Header.Get("Idempotency-Key"))
		w.WriteHeader(<-statuses)
	}))
	defer server.Close()

	client := &http.Client{Transport: &idemclient.Transport{Backoff: time.Millisecond}}
	ctx := idemclient.WithKey(context.Background(), "order-42")
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, server.URL, strings.NewReader(`{"amount":500}`))
	if err != nil {
		log.Fatal(err)
	}
	resp, err := client.Do(req)
	if err != nil {
		log.Fatal(err)
	}
	defer resp.Body.Close()
	fmt.Println(resp.Status)
	// Output:
	// attempt under order-42
	// attempt under order-42
	// 201 Created
}

func ExampleCheck() {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/refused":
			w.WriteHeader(http.StatusBadRequest)
		case "/dropped":
			panic(http.ErrAbortHandler)
		}
	}))
	defer server.Close()

	client := &http.Client{Transport: &idemclient.Transport{Backoff: time.Millisecond}}
	for _, path := range []string{"/paid", "/refused", "/dropped"} {
		resp, err := client.Post(server.URL+path, "application/json", strings.NewReader(`{"amount":500}`))
		switch err := idemclient.Check(resp, err); {
		case err == nil:
			fmt.Println(path, "is done")
		case errors.Is(err, idemclient.ErrFailed):
			fmt.Println(path, "did not happen")
		default:
			fmt.Println(path, "may have happened") // send it again only under the Key of the *idemclient.Error
		}
		if resp != nil {
			resp.Body.Close()
		}
	}
	// Output:
	// /paid is done
	// /refused did not happen
	// /dropped may have happened
}
