package operator

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
)

// MaxTargets is how many records one decision can settle.
const MaxTargets = maxListed

// A Target names a record to settle, and perhaps the attempt that the decision is about.
type Target struct {
	ID      idempotency.ID
	Attempt string
}

func (t Target) String() string { return strings.TrimSuffix(t.ID.String()+":"+t.Attempt, ":") }

// ParseTarget reads ID or ID:ATTEMPT.
func ParseTarget(text string) (Target, error) {
	name, attempt, hasAttempt := strings.Cut(strings.TrimSpace(text), ":")
	id, err := idempotency.ParseID(name)
	switch {
	case err != nil:
		return Target{}, err
	case id.IsZero():
		return Target{}, errors.New("no record has an id of all zeros")
	case hasAttempt && attempt == "":
		return Target{}, fmt.Errorf("there is no attempt after the colon of %s", id)
	}
	return Target{id, attempt}, nil
}

// Target names the record with the attempt that it has now.
func (v Record) Target() Target { return Target{v.ID, v.Attempt} }

// Targets returns the writes that listed records need a decision on, and that can be given one.
func Targets(records []Record) (targets []Record) {
	for _, r := range records {
		if t := r.ToSettle(); t != nil && t.Loss == nil && t.State != idempotency.StateUnreadable {
			targets = append(targets, *t)
		}
	}
	return targets
}

// A Batch is the answer of "idem resolve" for several records.
type Batch struct {
	Resolutions []Resolution `json:"resolutions"`
	Unsettled   []Unsettled  `json:"unsettled"`
}

// An Unsettled is a record that a batch has not settled for certain.
type Unsettled struct {
	ID      idempotency.ID `json:"id"`
	Attempt string         `json:"attempt,omitempty"`
	Error   string         `json:"error"`
}

// Early counts the attempts that were settled as not happened, and may still take effect.
func (b Batch) Early() (n int) {
	for _, v := range b.Resolutions {
		if v.Early > 0 {
			n++
		}
	}
	return n
}

// ResolveAll gives each target the decision d, once. It goes on after a record that refuses
// it, but not after a failure of the store or the journal, which the rest would meet too.
func (s *Sources) ResolveAll(ctx context.Context, d Decision, targets []Target) (Batch, error) {
	r, err := s.resolver(ctx)
	if err != nil {
		return Batch{}, err
	}
	r.many = true
	if err := r.findTwins(ctx, d, ViewAll(targets, func(t Target) idempotency.ID { return t.ID })...); err != nil {
		return Batch{}, errors.Join(err, r.backend.Close())
	}
	b, seen, failed := Batch{[]Resolution{}, []Unsettled{}}, map[Target]bool{}, false
	for _, t := range targets {
		if seen[t] {
			continue
		}
		seen[t], d.ID, d.Attempt = true, t.ID, t.Attempt
		if failed {
			b.Unsettled = append(b.Unsettled, Unsettled{t.ID, t.Attempt, "it was not tried, after an earlier failure"})
			continue
		}
		switch v, err := r.resolve(ctx, d); {
		case err == nil:
			b.Resolutions = append(b.Resolutions, v)
		case errors.Is(err, idempotency.ErrNotFound):
			b.Unsettled = append(b.Unsettled, Unsettled{t.ID, t.Attempt, "it has expired, was freed, or is in another store"})
		default:
			failed = !errors.Is(err, idempotency.ErrNotResolvable) && !errors.Is(err, idempotency.ErrRecordUnreadable)
			b.Unsettled = append(b.Unsettled, Unsettled{t.ID, t.Attempt, s.scrubbed(err)})
		}
	}
	if err := r.backend.Close(); err != nil {
		s.Warn(err.Error()) // what was settled must still be told
	}
	return b, nil
}

// scrubbed is the text of an error that becomes part of an answer. A driver's may quote a password.
func (s *Sources) scrubbed(err error) string {
	return backend.Scrub(strings.TrimPrefix(err.Error(), "idempotency: "), []string{s.Options.Store, s.Options.Journal, s.Options.SealKeysFile})
}
