// Package notice posts what the watcher finds to a webhook.
package notice

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

// maxQuotedBytes bounds the operation in a notice's text, and its fields together.
const maxQuotedBytes = 500

// A Webhook is a URL that takes notices. Any part of it may be a secret, so no error has one.
type Webhook struct{ url *url.URL }

// NewWebhook reads an http or https URL.
func NewWebhook(rawURL string) (*Webhook, error) {
	u, err := url.Parse(strings.TrimSpace(rawURL))
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" {
		return nil, errors.New("want an http or https URL")
	}
	return &Webhook{u}, nil
}

// After a redirect the notice would become a GET, or go to a place that nobody chose.
var client = &http.Client{CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}

// Post is an [idempotency.WatchConfig.Notify].
func (w *Webhook) Post(ctx context.Context, u idempotency.Unsettled) error {
	body, err := json.Marshal(describe(u))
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
	if resp.StatusCode/100 != 2 {
		return fmt.Errorf("the webhook answered %d", resp.StatusCode)
	}
	return nil
}

func (w *Webhook) scrub(err error) error {
	if withURL, ok := errors.AsType[*url.Error](err); ok {
		err = withURL.Err
	}
	return errors.New("the webhook gave no answer: " + strings.ReplaceAll(err.Error(), w.url.Hostname(), "HOST"))
}

// A message keeps the record in one member, since chats give meanings to others, such as "fields".
type message struct {
	Text    string `json:"text"`
	Finding string `json:"finding"`
	Record  record `json:"record"`
}

type record struct {
	ID        idempotency.ID    `json:"id"`
	State     idempotency.State `json:"state"`
	Attempt   string            `json:"attempt,omitempty"`
	Time      time.Time         `json:"time,omitzero"`
	Operation string            `json:"operation,omitempty"`
	Fields    map[string]string `json:"fields,omitempty"`
}

func describe(u idempotency.Unsettled) message {
	about := record{u.ID, u.State, u.Attempt, u.Time, u.Operation, u.Fields}
	if loss, ok := history.LossOf(u.Front, u.Operation); ok {
		text := fmt.Sprintf("idem: %s Keys that a running instance or its journal remembers are safe. See `idem show %s`", history.Losses{loss}.Caveat(), u.ID)
		return message{text, string(idempotency.VerdictRecordsLost), about}
	}
	finding, news := "unknown", "A write's outcome is unknown, and its key is blocked until someone settles it"
	switch {
	case u.Finding == idempotency.EffectDone && u.Step > 0:
		finding, news = "happened", "A step whose answer was lost did happen, but its call is finished only by a retry"
	case u.Finding == idempotency.EffectDone:
		finding, news = "happened", "A write whose answer was lost did happen, and there is nothing to do"
	case u.Finding == idempotency.EffectNone:
		finding, news = "did_not_happen", "The look-up finds no sign of a lost write, so it is still owed"
	case u.State == idempotency.StateInterrupted:
		news = "A write was interrupted, and no retry has come to finish it"
	case history.IsMark(u.RecordInfo):
		news = "The store lost the record of a write whose outcome is unknown, and its key is blocked until someone settles it"
	case u.State == idempotency.StateUnreadable:
		news = "A record cannot be read, and its key is blocked"
	}
	var fields []string
	for _, name := range slices.Sorted(maps.Keys(u.Fields)) {
		fields = append(fields, name+"="+u.Fields[name])
	}
	text := fmt.Sprintf("idem: %s.%s%s See `idem show %s`", news, quote(u.Operation), quote(strings.Join(fields, ", ")), u.ID)
	if u.Step > 0 {
		text += fmt.Sprintf(", which is step %d of `%s`", u.Step, u.StepOf)
	}
	return message{text, finding, about}
}

// quote returns a space and callers' text as a code span. Chats differ in their markup
// and share no escape, so all that might mention, link or end the span is percent-encoded.
func quote(s string) string {
	if s == "" {
		return ""
	}
	var b strings.Builder
	for _, r := range s {
		if b.Len() >= maxQuotedBytes {
			b.WriteString("…")
			break
		}
		if unicode.IsLetter(r) || unicode.IsDigit(r) || strings.ContainsRune(" ,-./=_", r) {
			b.WriteRune(r)
			continue
		}
		for _, c := range []byte(string(r)) {
			fmt.Fprintf(&b, "%%%02X", c)
		}
	}
	return " `" + b.String() + "`"
}
