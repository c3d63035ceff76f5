package operator

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
)

const (
	acknowledgedTTL = 365 * 24 * time.Hour
	maxAcknowledged = 100
)

// acknowledgedID is that of a finished record with the losses that operators have taken off the
// list, for those who read another instance's journal. No caller's scope has a carriage return.
var acknowledgedID = idempotency.RecordID("\rlosses", "acknowledged")

// An acknowledged is a loss, with the id of the record that told of it.
type acknowledged struct {
	ID idempotency.ID `json:"id"`
	history.Loss
}

// Losses returns the periods whose records the store has lost. Only one instance's
// journal tells of a loss, and the store may lose or expire its own word, so both are asked.
func (s *Sources) Losses(ctx context.Context) (losses history.Losses, err error) {
	if s.lossesRead {
		return s.losses, nil
	}
	if s.journal != nil {
		if losses, err = history.JournalLosses(ctx, s.journal); err != nil {
			return nil, err
		}
	}
	stored, err := s.storedLosses(ctx)
	if err != nil && strings.HasPrefix(s.Options.Store, "redis") {
		s.Warn("the store cannot be asked whether it has lost records: " + err.Error())
	}
	for _, l := range stored {
		losses = losses.With(l)
	}
	s.losses, s.lossesRead = losses, true
	return losses, nil
}

func (s *Sources) storedLosses(ctx context.Context) (losses history.Losses, _ error) {
	g, err := s.Store(ctx)
	if err != nil {
		return nil, err
	}
	for info, err := range g.List(ctx, idempotency.StateUnknown) {
		if err != nil {
			return losses, err
		}
		if l, ok := history.LossOf(info.Front, info.Operation); ok {
			losses = losses.With(l)
		}
	}
	// This comes last, as a loss is noted here before it leaves the list.
	all, _, err := readAcknowledged(ctx, s.store)
	for _, a := range all {
		losses = losses.With(a.Loss)
	}
	return losses, err
}

// acknowledgedLoss returns the loss that a record told of until it was acknowledged, or nil.
func (s *Sources) acknowledgedLoss(ctx context.Context, id idempotency.ID) (*history.Loss, error) {
	all, _, err := readAcknowledged(ctx, s.store)
	if i := slices.IndexFunc(all, func(a acknowledged) bool { return a.ID == id }); i >= 0 {
		return &all[i].Loss, nil
	}
	return nil, err
}

func readAcknowledged(ctx context.Context, store idempotency.Store) (losses []acknowledged, held idempotency.Record, err error) {
	held, err = store.Get(ctx, acknowledgedID)
	if errors.Is(err, idempotency.ErrNotFound) {
		return nil, idempotency.Record{}, nil
	} else if err == nil {
		err = json.Unmarshal(held.Data, &losses)
	}
	return losses, held, err
}

// keepLoss notes a loss in the store, so that its caveat outlasts its record.
func keepLoss(ctx context.Context, store idempotency.Store, a acknowledged) error {
	losses, held, err := readAcknowledged(ctx, store)
	if err != nil {
		return fmt.Errorf("read the losses that were acknowledged: %w", err)
	}
	losses = append(losses, a)
	slices.SortFunc(losses, func(a, b acknowledged) int { return a.Until.Compare(b.Until) })
	if len(losses) > maxAcknowledged {
		losses = losses[1:]
		losses[0].From = time.Time{} // so that it covers the one that is dropped
	}
	w := idempotency.Write{ID: acknowledgedID, TTL: acknowledgedTTL}
	rand.Read(w.Owner[:])
	if w.Data, err = json.Marshal(losses); err != nil {
		return err
	}
	if held.Done {
		err = store.Replace(ctx, held, w, true)
	} else {
		err = store.Finish(ctx, w)
	}
	if errors.Is(err, idempotency.ErrNotOwner) {
		return fmt.Errorf("%w: someone else has just acknowledged a loss; try again", idempotency.ErrNotResolvable)
	}
	return err
}
