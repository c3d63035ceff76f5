package main

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
)

// A mailService sends an email for every request, and knows nothing of keys. It
// is slow to answer until catchUp is called.
type mailService struct {
	sent    atomic.Int64
	arrived chan struct{} // has a value for each request that has been received
	fast    chan struct{}
	catchUp func()
}

func newMailService() *mailService {
	m := &mailService{arrived: make(chan struct{}, len(script)), fast: make(chan struct{})}
	m.catchUp = sync.OnceFunc(func() { close(m.fast) })
	return m
}

func (m *mailService) ServeHTTP(w http.ResponseWriter, _ *http.Request) {
	n := m.sent.Add(1)
	<-m.fast
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, `{"message":"msg-%d"}`, n)
}

// front tells the script when a request is in, so that the story comes out the
// same on any machine.
func (m *mailService) front(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		m.arrived <- struct{}{}
		next.ServeHTTP(w, r)
	})
}
