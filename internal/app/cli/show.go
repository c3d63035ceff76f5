package cli

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/app/history"
)

// What show says in place of a record's state.
const (
	stateAbsent     idempotency.State = "absent"
	stateNotChecked idempotency.State = "not_checked"
)

type showView struct {
	recordView
	Counts   *history.Counts   `json:"counts"` // nil without a journal
	Attempts []history.Attempt `json:"attempts"`
	Runs     []runView         `json:"runs"`

	runs []*history.Run
}

func showCommand() *cobra.Command {
	var flags reportFlags
	var id idempotency.ID
	cmd := &cobra.Command{
		Use:   "show ID",
		Short: "Show a record, and every attempt at it",
		Long: `Show a record's state from the store, and every attempt at it from the journal.
Either is enough: the journal outlasts the record.`,
		Example: "  idem show 3f2a9c0d5e7b41a68c1d2e3f4a5b6c7d",
		Args:    oneID(&id),
		RunE: func(cmd *cobra.Command, _ []string) error {
			src := flags.sources(cmd)
			defer src.close()
			v, err := loadRecord(cmd.Context(), src, id)
			switch {
			case err != nil:
				return err
			case flags.json:
				return printJSON(cmd, v)
			}
			return v.print(newPage(cmd))
		},
	}
	flags.register(cmd)
	return cmd
}

func loadRecord(ctx context.Context, src *sources, id idempotency.ID) (*showView, error) {
	journal, journalErr := src.journal()
	if journalErr != nil {
		if _, err := src.store(); err != nil {
			return nil, err
		}
		if src.flags.Journal != "off" {
			warnf(src.cmd, "going by the store alone: %v", journalErr)
		}
	}

	// The store is read after the journal, so that it knows of every run in there.
	var trail history.Trail
	var err error
	if journal != nil {
		if trail, err = history.Follow(ctx, journal, []idempotency.ID{id}, time.Time{}); err != nil {
			return nil, err
		}
	}
	v := &showView{recordView: recordView{ID: id}, Attempts: append([]history.Attempt{}, trail.Attempts...), runs: trail.Runs}
	info, lookupErr := src.lookup(ctx, id)
	switch {
	case lookupErr == nil:
		v.recordView = viewRecord(info)
	case errors.Is(lookupErr, idempotency.ErrRecordUnreadable):
		v.State = idempotency.StateUnreadable
	case errors.Is(lookupErr, idempotency.ErrNotFound):
		v.State = stateAbsent
	case errors.Is(lookupErr, history.ErrNoStore):
		v.State = stateNotChecked
	default:
		return nil, lookupErr
	}
	if len(v.Attempts) == 0 && (v.State == stateAbsent || v.State == stateNotChecked) {
		return nil, fmt.Errorf("nothing is known of %s; check the id, and give the --store and --journal that the server uses", id)
	}

	err = history.Consult(ctx, v.runs, func(context.Context, idempotency.ID) (idempotency.RecordInfo, error) { return info, lookupErr })
	v.describe(v.Attempts)
	v.Runs = viewAll(v.runs, viewRun)
	if journal != nil {
		v.Counts = &trail.Counts
	}
	return v, err
}

func (v *showView) print(p *page) error {
	p.row("Record", v.ID.String())
	p.row("State", v.stateText())
	if v.Attempt != "" {
		p.row("Attempt", v.Attempt)
	}
	if v.Operation != "" {
		p.row("Operation", v.Operation)
	}
	if len(v.Fields) > 0 {
		p.row("Fields", fieldsText(v.Fields))
	}
	p.linef("")
	if v.Counts == nil {
		p.linef("Without a journal, its attempts are not known.")
		return p.close()
	}
	p.linef("%s", countsText(*v.Counts))
	if len(v.Attempts) > 0 {
		p.linef("")
		p.attempts(v.Attempts, "INSTANCE", func(a history.Attempt) string { return a.Instance })
	}
	for i, r := range v.runs {
		if i == 0 {
			p.linef("")
		}
		p.linef("The attempt of %s %s.", timeText(r.Began), effectText(r))
	}
	return p.close()
}

func (v *showView) stateText() string {
	switch v.State {
	case idempotency.StateDone:
		text := fmt.Sprintf("done: a result with status %d was saved at %s", v.Status, timeText(v.Time))
		if n := len(v.runs); v.Status >= http.StatusBadRequest && (n == 0 || v.runs[n-1].Witness != history.Operator) {
			text += `; check the target, then "idem resolve" can replace this failure (--happened) or free its key (--did-not-happen)`
		}
		return text
	case idempotency.StateRunning:
		return "running since " + timeText(v.Time)
	case idempotency.StateUnknown:
		text := "unknown: the attempt of " + timeText(v.Time) + " may have had its effect"
		if v.SettlesIn > 0 {
			text += ", or may have it within " + waitText(v.SettlesIn) + ", so check the target only after that"
		}
		return text + `; see "idem resolve --help"`
	case idempotency.StateAbandoned:
		return "abandoned: its transaction left nothing, and a retry will run"
	case idempotency.StateUnreadable:
		return "unreadable: it is damaged, or a newer version wrote it"
	case stateAbsent:
		return "absent: it has expired or was freed, and a retry would run"
	default:
		return "not checked, as the store cannot be read"
	}
}
