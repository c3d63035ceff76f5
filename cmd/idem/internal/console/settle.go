package console

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/http"
	"strconv"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

// A form is what was typed to settle a record, with why that was refused.
type form struct {
	Attempt, Outcome, Reason, By, Status, Body string
	Problem                                    string
}

func (f form) decision(id idempotency.ID) (operator.Decision, error) {
	d := operator.Decision{ID: id, Attempt: f.Attempt, Happened: f.Outcome == "happened", Reason: f.Reason, By: f.By}
	d.Acknowledge = f.Outcome == "acknowledge"
	status, err := strconv.Atoi(cmp.Or(f.Status, "200"))
	switch {
	case f.Attempt == "":
		return d, badRequest("The form does not name the attempt that was shown. Look at the record again.")
	case !d.Happened && !d.Acknowledge && f.Outcome != "did-not-happen":
		return d, badRequest("Say whether it happened.")
	case f.Reason == "":
		return d, badRequest("Give a reason, to say how you know.")
	case f.By == "":
		return d, badRequest("Give your name, for the journal.")
	case !d.Happened && f.Status+f.Body != "":
		return d, badRequest("A status and a body go only with “It happened”.")
	case err != nil || status < 200 || status > 599:
		return d, badRequest("The status must be a number from 200 to 599.")
	}
	d.Response = idempotency.Response{Status: status, Header: http.Header{}}
	if f.Body != "" {
		d.Response.Body = []byte(strings.ReplaceAll(f.Body, "\r\n", "\n")) // as it was typed, before the browser sent it
	}
	return d, nil
}

type settledPage struct {
	operator.Resolution
	By string
}

func (c *Console) settle(v *visit) error {
	if c.cfg.ReadOnly {
		return refusal{http.StatusForbidden, "This console is read-only, so nothing was changed."}
	}
	id, err := v.recordID()
	if err != nil {
		return err
	}
	if err := v.ParseForm(); err != nil {
		return badRequest("Nothing was changed, as the form is damaged or larger than 1 MiB: %v", err)
	}
	field := func(name string) string { return strings.TrimSpace(v.PostForm.Get(name)) }
	f := form{
		Attempt: field("attempt"), Outcome: field("outcome"), Reason: field("reason"),
		By: cmp.Or(v.User, field("by")), Status: field("status"), Body: v.PostForm.Get("body"),
	}
	var resolution operator.Resolution
	d, err := f.decision(id)
	if err == nil {
		// A closed tab must not leave a resolution half made.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(v.Context()), requestTimeout)
		defer cancel()
		resolution, err = v.src.Resolve(ctx, d)
	}
	if errors.Is(err, idempotency.ErrNotFound) {
		err = refusal{http.StatusConflict, "Nothing was changed: the record has expired, or someone has freed it."}
	}
	if err == nil {
		c.cfg.Backend.Logger.LogAttrs(v.Context(), slog.LevelInfo, "a record was settled",
			slog.String("id", id.String()), slog.String("verdict", string(resolution.Verdict)), slog.String("by", f.By))
	}
	switch {
	case v.wantsJSON():
		return sendJSON(v, resolution, err)
	case err != nil:
		if f.Problem = c.sentence(err.Error()); c.showRecord(v, statusOf(err), f) != nil {
			return err
		}
		return nil
	case !v.src.HasJournal():
		v.src.Warn("the journal is off, so your name and the reason are not kept")
	}
	v.Title = "Settled"
	return render(v, http.StatusOK, "settled", settledPage{resolution, f.By})
}
