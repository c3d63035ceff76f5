package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"
)

const (
	order    = "A-7"
	patience = 250 * time.Millisecond
)

type step struct {
	story, key, text string
}

// The service answers only the last step in time.
var script = []step{
	{"the agent sends the email", "run-1-call-1", "Your order has shipped."},
	{"its SDK retries", "run-1-call-1", "Your order has shipped."},
	{"the model rewords and calls again", "run-1-call-2", "Good news: your order is on its way!"},
	{"the agent restarts, with new keys", "run-2-call-1", "Order A-7 has left our warehouse."},
}

func runScript(ctx context.Context, out io.Writer, server *httptest.Server, mail *mailService) error {
	for i, s := range script {
		call, timeOut := context.WithCancel(ctx)
		if i == len(script)-1 {
			mail.catchUp()
		} else {
			go func() {
				<-mail.arrived
				time.AfterFunc(patience, timeOut)
			}()
		}
		result, err := s.send(call, server)
		timeOut()
		if errors.Is(err, context.Canceled) {
			result = "timed out"
		} else if err != nil {
			return err
		}
		fmt.Fprintf(out, "  %d. %s: %s\n", i+1, s.story, result)
	}
	return nil
}

func (s step) send(ctx context.Context, server *httptest.Server) (string, error) {
	body := fmt.Sprintf(`{"to":"customer@example.com","order":%q,"text":%q}`, order, s.text)
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, server.URL+"/emails", strings.NewReader(body))
	if err != nil {
		return "", err
	}
	req.Header.Set("Idempotency-Key", s.key)
	resp, err := server.Client().Do(req)
	if err != nil {
		return "", err
	}
	defer resp.Body.Close()
	answer, err := io.ReadAll(resp.Body)
	if resp.Header.Get("Idempotent-Replayed") != "" {
		answer = append(answer, " (replayed)"...)
	}
	return string(answer), err
}
