// Package notice posts what the watcher finds to a webhook.
package notice

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
)

const (
	maxAnswerBytes = 4 << 10
	maxRetryAfter  = time.Hour // as the watcher's
)

// A Webhook is a URL that takes notices. Any part of it may be a secret, so no error has one.
type Webhook struct {
	// Sealed keeps out of notices what the store keeps sealed: the key, the scope and the API.
	Sealed bool

	url  *url.URL
	chat chat

	mu        sync.Mutex // posts go one by one, so that none is on its way when a wait is asked for
	notBefore time.Time
}

// NewWebhook reads an http or https URL.
func NewWebhook(rawURL string) (*Webhook, error) {
	u, err := url.Parse(strings.TrimSpace(rawURL))
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" {
		return nil, errors.New("want an http or https URL")
	}
	w := &Webhook{url: u, chat: chatAt(u)}
	if w.chat == discord { // which else answers 204 also to a message that it does not save
		query := u.Query()
		query.Set("wait", "true")
		u.RawQuery = query.Encode()
	}
	return w, nil
}

// After a redirect the notice would become a GET, or go to a place that nobody chose.
var client = &http.Client{CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}

// Post is an [idempotency.WatchConfig.Notify].
func (w *Webhook) Post(ctx context.Context, u idempotency.Unsettled) error {
	return w.post(ctx, describe(u, w.Sealed))
}

// PostBurst is an [idempotency.WatchConfig.NotifyBurst].
func (w *Webhook) PostBurst(ctx context.Context, burst []idempotency.Unsettled) error {
	return w.post(ctx, describeBurst(burst, w.Sealed))
}

func (w *Webhook) post(ctx context.Context, m message) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if wait := time.Until(w.notBefore); wait > 0 {
		return askedToWait(wait, nil)
	}
	body, err := json.Marshal(w.chat.payload(m))
	if err != nil {
		return err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, w.url.String(), bytes.NewReader(body))
	if err != nil {
		return w.scrub(err)
	}
	req.Header.Set("Content-Type", "application/json")
	resp, err := client.Do(req)
	if err != nil {
		return w.scrub(err)
	}
	defer resp.Body.Close()

	if err = w.refusal(resp); err == nil {
		return nil
	}
	if wait := retryAfter(resp.Header.Get("Retry-After")); wait > 0 {
		w.notBefore = time.Now().Add(wait)
		return askedToWait(wait, err)
	}
	return err
}

// refusal returns nil if the webhook has taken the notice.
func (w *Webhook) refusal(resp *http.Response) error {
	if resp.StatusCode/100 != 2 {
		return fmt.Errorf("the webhook answered %d", resp.StatusCode)
	}
	if w.chat == teamsConnector || w.chat == teamsWorkflow {
		answer, _ := io.ReadAll(io.LimitReader(resp.Body, maxAnswerBytes)) // the status stands if the rest is lost
		if found := teamsFailure.FindSubmatch(answer); found != nil {
			return fmt.Errorf("the webhook answered %d, but says that Teams answered %s", resp.StatusCode, found[1])
		}
	}
	return nil
}

// retryAfter reads the header as a date, or as seconds, of which Discord may give a fraction.
func retryAfter(value string) time.Duration {
	if seconds, err := strconv.ParseFloat(value, 64); err == nil && seconds > 0 {
		return time.Duration(min(seconds, maxRetryAfter.Seconds()) * float64(time.Second))
	}
	if date, err := http.ParseTime(value); err == nil {
		return min(time.Until(date), maxRetryAfter)
	}
	return 0
}

func askedToWait(wait time.Duration, cause error) error {
	detail := fmt.Sprintf("the webhook has asked for a wait of %v", wait.Round(time.Second))
	return &idempotency.Error{Code: "retry_after", Detail: detail, RetryAfter: wait, Err: cause}
}

func (w *Webhook) scrub(err error) error {
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	return errors.New("the webhook gave no answer: " + strings.ReplaceAll(err.Error(), w.url.Hostname(), "HOST"))
}
