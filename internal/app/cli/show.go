package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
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

var errNothingKnown = errors.New("nothing is known")

type showView struct {
	recordView
	Counts   *history.Counts   `json:"counts"` // nil without a journal
	Attempts []history.Attempt `json:"attempts"`
	Runs     []runView         `json:"runs"`
	Steps    []recordView      `json:"steps,omitempty"`     // from the store
	StepRuns []runView         `json:"step_runs,omitempty"` // from the journal, if the store lacks the call

	runs, stepRuns []*history.Run
}

func showCommand() *cobra.Command {
	var flags reportFlags
	var id idempotency.ID
	var key, scope string
	cmd := &cobra.Command{
		Use:   "show ID | --key KEY [--scope SCOPE]",
		Short: "Show a record, and every attempt at it",
		Long: `Show a record's state from the store, and every attempt at it from the journal.
Either is enough: the journal outlasts the record. A resumable call's steps are listed too.

--key finds the record of a caller's key. Give the --scope that the route gave that caller, if
any: '(single caller)' for "scope: single". A key that an intent derived is found by "idem find".`,
		Example: `  idem show 3f2a9c0d5e7b41a68c1d2e3f4a5b6c7d
  idem show --key order-881 --scope acme`,
		Args: func(cmd *cobra.Command, args []string) error {
			switch given := cmd.Flags().Changed; {
			case !given("key") && !given("scope"):
				return oneID(&id)(cmd, args)
			case len(args) > 0:
				return errors.New("give either a record's id, or --key and its --scope")
			case key == "":
				return errors.New("give the caller's key, as in: --key order-881")
			}
			id = idempotency.RecordID(scope, key)
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			src := flags.sources(cmd)
			defer src.close()
			v, err := loadRecord(cmd.Context(), src, id)
			switch {
			case errors.Is(err, errNothingKnown) && key != "":
				return fmt.Errorf(`%w of that key; check --key and --scope, and give the --store and --journal that the server uses; `+
					`under an intent, use "idem find"`, errNothingKnown)
			case err != nil:
				return err
			case flags.json:
				return printJSON(cmd, v)
			}
			return v.print(newPage(cmd))
		},
	}
	flags.register(cmd)
	cmd.Flags().StringVar(&key, "key", "", "find the record by the caller's `KEY`, without a header's quotes")
	cmd.Flags().StringVar(&scope, "scope", "", "the `SCOPE` that the key is in")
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
		return nil, fmt.Errorf("%w of %s; check the id, and give the --store and --journal that the server uses", errNothingKnown, id)
	}

	err = history.Consult(ctx, v.runs, func(context.Context, idempotency.ID) (idempotency.RecordInfo, error) { return info, lookupErr })
	v.describe(v.Attempts)
	v.Runs = viewAll(v.runs, viewRun)
	if journal != nil {
		v.Counts = &trail.Counts
	}
	switch {
	case err != nil || v.Step > 0:
	case lookupErr == nil:
		var steps []idempotency.RecordInfo
		if steps, err = src.guard.Steps(ctx, id); errors.Is(err, idempotency.ErrNotFound) {
			err = nil // it has just expired
		}
		if v.Steps = viewAll(steps, viewRecord); len(steps) > 0 && len(v.runs) > 0 {
			v.runs[len(v.runs)-1].HasSteps = true
		}
	case journal != nil:
		if v.stepRuns, err = history.StepRuns(ctx, journal, id, trail.Attempts); err == nil {
			err = history.Consult(ctx, v.stepRuns, src.lookup)
		}
		v.StepRuns = viewAll(v.stepRuns, viewRun)
	}
	return v, err
}

func (v *showView) printSteps(p *page) {
	if len(v.Steps)+len(v.stepRuns) == 0 {
		return
	}
	p.row("STEP", "NAME", "RECORD", "STATE")
	for _, s := range v.Steps {
		state := string(s.State)
		if s.Status >= http.StatusBadRequest {
			state = string(stateFailed)
		}
		p.row(strconv.Itoa(s.Step), cmp.Or(s.Operation, "-"), s.ID.String(), state)
	}
	for _, r := range v.stepRuns {
		p.row(strconv.Itoa(r.Step), r.Operation, r.ID.String(), runText(r))
	}
	p.linef("")
	for _, s := range v.Steps {
		if s.State == idempotency.StateUnknown && v.State != idempotency.StateDone {
			p.linef("%s", lostStepText(s))
			p.linef("")
		}
	}
}

func lostStepText(s recordView) string {
	return fmt.Sprintf(`Step %d (%s) may have had its effect. The call cannot pass it until a look-up or "idem resolve %s" settles it.`,
		s.Step, s.Operation, s.ID)
}

func (v *showView) print(p *page) error {
	p.row("Record", v.ID.String())
	p.row("State", v.stateText())
	if v.Attempt != "" {
		p.row("Attempt", v.Attempt)
	}
	if v.Operation != "" {
		p.row("Operation", operationText(v.Operation, v.Step, v.StepOf))
	}
	if len(v.Fields) > 0 {
		p.row("Fields", fieldsText(v.Fields))
	}
	p.linef("")
	v.printSteps(p)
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
		p.linef("The attempt of %s %s.", timeText(r.Began), runText(r))
	}
	return p.close()
}

func (v *showView) stateText() string {
	switch v.State {
	case idempotency.StateDone:
		text := fmt.Sprintf("done: a result with status %d was saved at %s", v.Status, timeText(v.Time))
		if n := len(v.runs); v.Status >= http.StatusBadRequest && (n == 0 || v.runs[n-1].Witness != history.Operator) {
			text += `; check the target, then "idem resolve" can replace this failure (--happened)`
			if v.Step == 0 && len(v.Steps) == 0 && (n == 0 || v.runs[n-1].Resumes == 0) {
				text += " or free its key (--did-not-happen)"
			}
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
	case idempotency.StateInterrupted:
		return "interrupted: it may be partly done, and a retry goes on with it"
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
