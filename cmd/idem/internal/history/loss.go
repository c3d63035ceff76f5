package history

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/settings"
	"github.com/idempotency/idempotency/internal/storage/entryjson"
)

const (
	// A guard gives an operation that starts so to a loss's record and entry.
	// The entry of an operator who acknowledges the loss has it too.
	lossPrefix = "the store lost records written "

	// lossSlack allows for the hosts' clocks, and for a period that is in whole seconds.
	lossSlack = time.Minute

	maxLossesNamed = 3
)

// A Loss is a period whose records the store has lost. From is zero if it may have lost all.
type Loss struct {
	From  time.Time `json:"from,omitzero"`
	Until time.Time `json:"until"`
}

// LossOf returns the loss that a record or an entry tells of, if it does.
func LossOf(front, operation string) (l Loss, ok bool) {
	period, ok := strings.CutPrefix(operation, lossPrefix)
	if front != entryjson.FrontStore || !ok {
		return l, false
	}
	words := strings.Fields(period)
	switch {
	case len(words) == 2 && words[0] == "before":
		ok = l.Until.UnmarshalText([]byte(words[1])) == nil
	case len(words) == 4 && words[0] == "from":
		ok = l.From.UnmarshalText([]byte(words[1])) == nil && l.Until.UnmarshalText([]byte(words[3])) == nil
	default:
		ok = false
	}
	return l, ok
}

func (l Loss) String() string {
	if l.From.IsZero() {
		return "before " + l.Until.Format(time.RFC3339)
	}
	return "from " + l.From.Format(time.RFC3339) + " to " + l.Until.Format(time.RFC3339)
}

// IsMark reports whether a record stands for one that the store has lost. A mark
// says only "it ran" or "unknown": its front, its operation and its status are gone.
func IsMark(info idempotency.RecordInfo) bool {
	unfinished := info.State == idempotency.StateUnknown || info.State == idempotency.StateRunning
	return info.Front == "" && info.Operation == "" && (unfinished || info.NotKept)
}

// Losses are distinct, and the oldest comes first.
type Losses []Loss

// With returns the losses and l.
func (ls Losses) With(l Loss) Losses {
	i, known := slices.BinarySearchFunc(ls, l, func(a, b Loss) int {
		if order := a.Until.Compare(b.Until); order != 0 {
			return order
		}
		return a.From.Compare(b.From)
	})
	if known {
		return ls
	}
	return slices.Insert(ls, i, l)
}

// JournalLosses returns the losses that a journal tells of.
func JournalLosses(ctx context.Context, j idempotency.Journal) (ls Losses, _ error) {
	for e, err := range j.Search(ctx, idempotency.Query{Front: entryjson.FrontStore}) {
		if err != nil {
			return nil, err
		}
		if l, ok := LossOf(e.Front, e.Operation); ok {
			ls = ls.With(l)
		}
	}
	return ls, nil
}

// During returns the losses whose periods overlap p.
func (ls Losses) During(p Period) Losses {
	return slices.DeleteFunc(slices.Clone(ls), func(l Loss) bool {
		return l.Until.Add(lossSlack).Before(p.Since) || !p.Until.IsZero() && p.Until.Add(lossSlack).Before(l.From)
	})
}

// Affecting returns the losses that may have taken the record of one of these attempts,
// or an earlier record that would have stopped it. With no attempts, that is all of them.
func (ls Losses) Affecting(attempts []Attempt) Losses {
	if len(attempts) == 0 {
		return ls
	}
	p := Period{Since: attempts[0].Time.Add(-settings.UnknownTTL)}
	for _, a := range attempts {
		end := a.Time.Add(a.Duration)
		if a.Verdict == idempotency.VerdictStarted {
			end = time.Now() // its record may have been written at any time since
		}
		p.Until = slices.MaxFunc([]time.Time{p.Until, end, a.LastTime}, time.Time.Compare)
	}
	return ls.During(p)
}

// Caveat says what cannot be told because of the losses. It is empty if there are none.
func (ls Losses) Caveat() string {
	if len(ls) == 0 {
		return ""
	}
	var periods []string
	if earlier := len(ls) - maxLossesNamed; earlier > 0 {
		periods, ls = append(periods, "at times "+Loss{Until: ls[earlier-1].Until}.String()), ls[earlier:]
	}
	for _, l := range ls {
		periods = append(periods, l.String())
	}
	return "The store lost records written " + strings.Join(periods, ", and ") +
		", so idem cannot tell what else was done then, and a retry of such a write may have run again."
}
