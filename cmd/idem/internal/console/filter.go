package console

import (
	"net/url"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

// A filterForm is what was typed to narrow a list.
type filterForm struct{ State, Operation, Since, Until string }

// Narrows reports whether the list may lack records of its state.
func (f filterForm) Narrows() bool { return f.Operation+f.Since+f.Until != "" }

// BatchLink leads to the form that settles all that the filter selects.
func (f filterForm) BatchLink() string {
	return "/settle?" + url.Values{"state": {f.State}, "operation": {f.Operation}, "since": {f.Since}, "until": {f.Until}}.Encode()
}

func readFilter(v *visit) (filter operator.Filter, shown filterForm, err error) {
	param := func(name string) string { return strings.TrimSpace(v.URL.Query().Get(name)) }
	shown = filterForm{param("state"), param("operation"), param("since"), param("until")}
	if filter.Operation = shown.Operation; shown.State == string(operator.StateFailed) {
		filter.States = []idempotency.State{operator.StateFailed}
	} else if shown.State != "" {
		return filter, shown, badRequest("The state must be “failed”, or be left out.")
	}
	p := &filter.Period
	if p.Since, err = readTime(shown.Since); err != nil {
		return filter, shown, err
	}
	if p.Until, err = readTime(shown.Until); err == nil && !p.Until.IsZero() && !p.Since.Before(p.Until) {
		err = badRequest("The period must begin before it ends.")
	}
	return filter, shown, err
}

// readTime reads what a datetime-local input sends, as UTC.
func readTime(text string) (time.Time, error) {
	t, err := time.Parse("2006-01-02T15:04", text)
	if err != nil && text != "" {
		return t, badRequest("A time must look like 2026-01-31T12:00, in UTC.")
	}
	return t, nil
}
