package console

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

// A form is what was typed to settle a record, with why that was refused.
type form struct {
	Attempt, Saved, Front               string // of the record, as it was shown
	Outcome, Reason, By, Status, Body   string
	Overrule, Separate, AsText, Preview bool
	Problem                             string
}

func (c *Console) readForm(v *visit) (form, error) {
	if c.cfg.ReadOnly {
		return form{}, refusal{http.StatusForbidden, "This console is read-only, so nothing was changed."}
	}
	if err := v.ParseForm(); err != nil {
		return form{}, badRequest("Nothing was changed, as the form is damaged or larger than 1 MiB: %v", err)
	}
	field := func(name string) string { return strings.TrimSpace(v.PostForm.Get(name)) }
	return form{
		Attempt: field("attempt"), Saved: field("saved"), Front: field("front"), Outcome: field("outcome"), Reason: field("reason"),
		By: cmp.Or(v.User, field("by")), Status: field("status"), Body: v.PostForm.Get("body"),
		Overrule: field("overrule") != "", Separate: field("separate") != "", AsText: field("as_text") != "", Preview: field("preview") != "",
	}, nil
}

func (f form) response() (resp idempotency.Response, err error) {
	if f.Status != "" {
		if resp.Status, err = strconv.Atoi(f.Status); err != nil || resp.Status < 200 || resp.Status > 599 {
			return resp, badRequest("The status must be a number from 200 to 599.")
		}
	}
	if f.Body != "" {
		resp.Body = []byte(strings.ReplaceAll(f.Body, "\r\n", "\n")) // as it was typed, before the browser sent it
	}
	return resp, nil
}

// answer returns what retries would get, or nil if that would be refused.
func (f form) answer(r operator.Record) *operator.Answer {
	if resp, err := f.response(); err == nil {
		if a, err := r.Answer(resp); err == nil {
			return &a
		}
	}
	return nil
}

// decision names no record yet.
func (f form) decision() (d operator.Decision, err error) {
	d = operator.Decision{Elsewhere: f.Outcome == "done-elsewhere", Acknowledge: f.Outcome == "acknowledge", Reason: f.Reason, By: f.By}
	d.Happened = f.Outcome == "happened" || d.Elsewhere
	switch {
	case !d.Happened && !d.Acknowledge && f.Outcome != "did-not-happen":
		return d, badRequest("Say whether it happened.")
	case f.Reason == "":
		return d, badRequest("Give a reason, to say how you know.")
	case f.By == "":
		return d, badRequest("Give your name, for the journal.")
	case !d.Happened && f.Status+f.Body != "":
		return d, badRequest("A status and a body go only with “It happened”.")
	}
	d.Response, err = f.response()
	return d, err
}

// checkAnswer refuses an answer that cannot be saved, or that may be a slip.
func (f form) checkAnswer(id idempotency.ID) error {
	resp, err := f.response()
	if err != nil {
		return err
	}
	a, err := operator.Record{ID: id, Front: f.Front}.Answer(resp)
	if err == nil && a.Warning != "" && !f.AsText && !f.Preview {
		return badRequest("Nothing was changed, as the body is not valid JSON. Mend it, or say below that it is meant so.")
	}
	return err
}

func (f form) decisionOn(id idempotency.ID) (operator.Decision, error) {
	d, err := f.decision()
	saved, savedErr := strconv.ParseInt(f.Saved, 10, 64)
	switch {
	case f.Attempt == "":
		return d, badRequest("The form does not name the attempt that was shown. Look at the record again.")
	case err != nil:
		return d, err
	case f.Overrule && savedErr != nil:
		return d, badRequest("The form does not name the result that was shown. Look at the record again.")
	case f.Saved != "" && !f.Overrule:
		return d, badRequest("Nothing was changed. Confirm that the saved result is wrong.")
	}
	d.ID, d.Attempt, d.Overrule, d.Saved, d.Separate = id, f.Attempt, f.Overrule, time.UnixMilli(saved), f.Separate
	return d, f.checkAnswer(id)
}

type settledPage struct {
	operator.Resolution
	By    string
	Again bool // the same form had come before
}

func (c *Console) settle(v *visit) error {
	id, err := v.recordID()
	if err != nil {
		return err
	}
	f, err := c.readForm(v)
	if err != nil {
		return err
	}
	if f.Preview {
		return c.showForm(v, id, f, f.checkAnswer(id))
	}
	page := settledPage{By: f.By}
	d, err := f.decisionOn(id)
	if err == nil {
		page.Resolution, page.Again, err = c.resolve(v, d)
	}
	switch {
	case v.wantsJSON():
		return sendJSON(v, page.Resolution, err)
	case err != nil:
		return c.showForm(v, id, f, err)
	}
	v.warnOfNoJournal()
	v.Title = "Settled"
	return render(v, http.StatusOK, "settled", page)
}

// resolve reports true if the record refuses d because this very form has settled it.
func (c *Console) resolve(v *visit, d operator.Decision) (resolution operator.Resolution, again bool, err error) {
	ctx, cancel := v.settling()
	defer cancel()
	c.sent.Lock()
	defer c.sent.Unlock()
	before, sentBefore := c.sent.find(v, operator.Target{ID: d.ID, Attempt: d.Attempt})
	if sentBefore && (before.Late() || before.Expired && d.Happened == (before.Verdict != idempotency.VerdictResolvedDidNotHappen)) {
		return before, true, nil
	}
	switch resolution, err = v.src.Resolve(ctx, d); {
	case err == nil:
		c.noteSettled(v, resolution, d.By)
	case sentBefore && statusOf(err) == http.StatusConflict:
		return before, true, nil
	case errors.Is(err, operator.ErrTwin):
		err = badRequest("Nothing was changed, as an equal write was done. Say that it was done elsewhere, or confirm that the two are separate writes.")
	case errors.Is(err, idempotency.ErrNotFound):
		err = refusal{http.StatusConflict, "Nothing was changed: the record has expired, or someone has freed it."}
	}
	return resolution, false, err
}

// settling returns a context that outlasts the request, as a closed tab must not leave a resolution half made.
func (v *visit) settling() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(v.Context()), requestTimeout)
}

// noteSettled needs c.sent to be locked.
func (c *Console) noteSettled(v *visit, r operator.Resolution, by string) {
	c.sent.add(v, r)
	c.cfg.Backend.Logger.LogAttrs(v.Context(), slog.LevelInfo, "a record was settled",
		slog.String("id", r.ID.String()), slog.String("verdict", string(r.Verdict)), slog.String("by", by))
}

func (v *visit) warnOfNoJournal() {
	if !v.src.HasJournal() {
		v.src.Warn("the journal is off, so your name and the reason are not kept")
	}
}

// showForm gives the form back as it was filled in, with the problem if there is one.
func (c *Console) showForm(v *visit, id idempotency.ID, f form, problem error) error {
	status := http.StatusOK
	if problem != nil {
		status, f.Problem = statusOf(problem), c.sentence(problem.Error())
	}
	if status != http.StatusInternalServerError {
		// Without the store, the record's page would have no form.
		_, err := v.src.Lookup(v.Context(), id)
		if err == nil || errors.Is(err, idempotency.ErrNotFound) {
			if err = c.showRecord(v, status, f); err == nil || statusOf(err) != http.StatusInternalServerError {
				return err
			}
		}
	}
	v.Title = "Your decision is not confirmed"
	return render(v, status, "unsent", unsentSettlement(v, id, f), "settle")
}
