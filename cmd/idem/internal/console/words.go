package console

import (
	"fmt"
	"html/template"
	"net/http"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/history"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
	"github.com/idempotency/idempotency/cmd/idem/internal/printable"
)

// words are the pages' functions. All that a caller wrote goes through "text", since
// escaping for HTML leaves in the characters that hide or reorder others.
var words = template.FuncMap{
	"text": printable.String,
	"lines": func(s string) string {
		return strings.Join(operator.ViewAll(strings.Split(s, "\n"), printable.String), "\n")
	},
	"number":    func(n int) string { return humanize.Comma(int64(n)) },
	"counted":   counted,
	"when":      func(t time.Time) string { return t.UTC().Format("2 Jan 2006, 15:04:05 UTC") },
	"day":       func(t time.Time) string { return t.Format("2 Jan") },
	"ago":       humanize.Time,
	"wait":      printable.Wait,
	"fieldLink": func(name, value string) string { return findLink(map[string]string{name: value}) },
	"tally":     tally,
	"verdict":   verdictLabel,
	"state":     stateLabel,
	"effect":    effectLabel,
}

func counted(n int, noun string) string { return english.Plural(n, noun, "") }

// tally reads "3 attempts, 1 effect".
func tally(f *operator.Finding) string {
	effects := counted(f.AtMost, "effect")
	switch f.AtMost - f.AtLeast {
	case 0:
	case 1:
		effects = fmt.Sprintf("%d or %s", f.AtLeast, effects)
	default:
		effects = fmt.Sprintf("%d to %s", f.AtLeast, effects)
	}
	return counted(f.Counts.Attempts, "attempt") + ", " + effects
}

// A label names something in plain words. Its Tone is a class in the style sheet.
type label struct{ Tone, Name, Meaning string }

// stillRunning allows for a killed process, whose lease outlives it.
const stillRunning = "It is under way, or its process has only just died. Reload to see how it ends."

func stateLabel(r operator.Record) label {
	switch {
	case r.Loss != nil && r.State == idempotency.StateUnknown:
		return label{"bad", "Loss", "This is no write. It stays on the list until someone acknowledges it."}
	case r.Loss != nil:
		return label{"quiet", "Loss", "Someone has acknowledged it."}
	case r.Mark && r.Resolved:
		return label{"plain", "Ran", "An operator found that it ran. No record says who its caller was, so retries are told only that, and do not run."}
	case r.Mark && r.State == idempotency.StateDone:
		return label{"plain", "Ran", "The store has lost its result. Retries are told that it ran, and do not run."}
	case r.Mark && r.State == idempotency.StateRunning:
		return label{"plain", "Running", "The store lost its record. Unless its attempt is still under way, this mark is about to turn unknown."}
	case r.Mark:
		return label{"doubt", "Unknown", "The store lost its record, and the attempt may have had its effect. No retry runs until that is settled, or this mark expires."}
	}
	switch r.State {
	case idempotency.StateDone:
		if r.Status >= http.StatusBadRequest {
			return savedFailure(r)
		}
		return label{"good", "Done", "Retries get the saved result" + history.WithStatus(r.Front, r.Status) + "."}
	case operator.StateFailed:
		return savedFailure(r)
	case idempotency.StateRunning:
		return label{"plain", "Running", stillRunning}
	case idempotency.StateUnknown:
		return label{"doubt", "Unknown", "The attempt may have had its effect. No retry runs until that is settled, or the record expires."}
	case idempotency.StateInterrupted:
		return label{"doubt", "Interrupted", "It may be partly done, and a retry goes on with it."}
	case idempotency.StateAbandoned:
		return label{"quiet", "Abandoned", "Its transaction left nothing, and a retry will run."}
	case idempotency.StateUnreadable:
		return label{"bad", "Unreadable", "It is sealed with a key that this console lacks, is damaged, or was written by a newer version."}
	case idempotency.StateFreed:
		return label{"quiet", "Freed", "It was settled as not happened, so a retry will run. Until one comes, settling it as happened corrects that."}
	case operator.StateAbsent:
		return label{"quiet", "Absent", "It has expired or was freed, and a retry would run."}
	default:
		return label{"quiet", "Not checked", "The store cannot be read."}
	}
}

func savedFailure(r operator.Record) label {
	return label{"bad", "Failed", "Retries get the saved failure" + history.WithStatus(r.Front, r.Status) + ". It may still have had an effect."}
}

func effectLabel(r *history.Run) label {
	meaning := "It " + r.Outcome() + "."
	if r.ID.IsZero() {
		meaning += " It came without a key."
	}
	switch r.Effect {
	case history.Done, history.Found:
		return label{"good", "Effect", meaning}
	case history.None:
		return label{"quiet", "No effect", meaning}
	case history.Running:
		return label{"plain", "Running", stillRunning}
	case history.Failed:
		return label{"bad", "Failed", meaning}
	default:
		return label{"doubt", "Unknown", meaning}
	}
}

var verdictLabels = map[idempotency.Verdict]label{
	idempotency.VerdictStarted:              {"doubt", "Started", "The journal has no word of its end."},
	idempotency.VerdictRan:                  {"good", "Ran", "The work was done."},
	idempotency.VerdictNoEffect:             {"quiet", "Ran without effect", "The key was freed for a retry."},
	idempotency.VerdictUnknown:              {"doubt", "Ran, outcome unknown", "It may have had its effect."},
	idempotency.VerdictInterrupted:          {"doubt", "Interrupted", "It stopped before its end."},
	idempotency.VerdictReplayed:             {"plain", "Repeat stopped", "It got the saved answer, and nothing ran."},
	idempotency.VerdictReconciled:           {"good", "Looked up", "A look-up found the result, and nothing ran."},
	idempotency.VerdictShadowed:             {"quiet", "Ran unguarded", "Shadow mode let it pass."},
	idempotency.VerdictResolvedHappened:     {"good", "Settled as happened", ""},
	idempotency.VerdictResolvedDidNotHappen: {"quiet", "Settled as not happened", ""},
	idempotency.VerdictResolveFailed:        {"bad", "Settling was not confirmed", ""},
	idempotency.VerdictResolvedHappenedLate: {"doubt", "Found to have happened, after a retry", ""},
	"commit_unknown":                        {"doubt", "Ran, commit in doubt", "It had its effect once, or left nothing."},
	"in_progress":                           {"plain", "Repeat stopped", "An earlier attempt was still running."},
	"outcome_unknown":                       {"plain", "Repeat stopped", "An earlier attempt's outcome was unknown."},
	"response_not_kept":                     {"plain", "Repeat stopped", "It was done before, and the answer was not kept."},
	"request_mismatch":                      {"quiet", "Refused", "Its key was first used for another request."},
}

func verdictLabel(a history.Attempt) label {
	l, ok := verdictLabels[a.Verdict]
	switch _, isLoss := history.LossOf(a.Front, a.Operation); {
	case isLoss && a.Verdict == idempotency.VerdictResolvedHappened:
		return label{"quiet", "Acknowledged", ""}
	case a.Elsewhere:
		return label{"plain", "Settled as done elsewhere", ""}
	case !ok:
		return label{"quiet", "Refused", "The reason was " + string(a.Verdict) + "."}
	case a.Verdict == idempotency.VerdictRan && a.Status >= http.StatusBadRequest:
		l = label{"bad", "Ran and failed", "The failure was saved for retries."}
	}
	if a.ID.IsZero() && a.Kind() == history.Ran && a.Shadow == nil {
		l.Meaning = "It came without a key, and passed unguarded."
	}
	if a.Resumes != "" && a.Kind() == history.Ran {
		l.Meaning = "It went on with an earlier attempt's work. " + l.Meaning
	}
	return l
}
