package idempotency

import (
	"context"
	"log/slog"
	"strings"
	"time"
	"unicode/utf8"
)

// maxFieldBytes bounds each value that a caller can put in the journal.
const maxFieldBytes = 256

// Refuse tells the journal, the observer and the log of a call that a front
// turned away before [Guard.Run]. The call needs only the fields that are known.
func (g *Guard) Refuse(ctx context.Context, call Call, why *Error) {
	v := visit{g: g, call: call}
	v.open()
	defer v.close()
	_, _ = v.report(ctx, Outcome{}, why)
}

// report tells everyone how a visit ended, and returns what Run returns.
func (v *visit) report(ctx context.Context, out Outcome, refusal *Error) (Outcome, error) {
	out.ID, v.reported = v.id, true
	status := out.Result.Status
	if refusal != nil {
		out.Verdict, status = Verdict(refusal.Code), refusal.Status
	}
	cfg := &v.g.cfg
	if cfg.Journal != nil || cfg.Observer != nil {
		e := v.entry(out.Verdict)
		e.Status, e.Duration = status, time.Since(v.arrived)
		if err := v.g.journal(ctx, e); err != nil {
			v.log(ctx, "idempotency: an attempt is missing from the journal", out.Verdict, err)
		}
		cfg.observe(func(o Observer) { o.Attempt(ctx, e) })
	}

	switch {
	case refusal == nil && out.Verdict == VerdictUnknown:
		v.log(ctx, "idempotency: an attempt ended with its outcome unknown", out.Verdict, nil)
		return out, nil
	case refusal == nil:
		return out, nil
	case refusal.Is(ErrOutcomeUnknown):
		v.log(ctx, "idempotency: a retry met an unknown outcome", out.Verdict, refusal.Err)
	case refusal.Is(ErrScopeMissing) || refusal.Status >= 500 && refusal.Err != nil && !refusal.Is(ErrRequestCanceled):
		v.log(ctx, "idempotency: a request was refused", out.Verdict, refusal.Err)
	}
	return out, refusal
}

// reportPanic keeps a visit that a hook's panic has ended from going unrecorded.
func (v *visit) reportPanic(ctx context.Context) {
	if !v.reported {
		_, _ = v.report(ctx, Outcome{}, NewError(ErrReconcileFailed, v.id, "A panic came before the work could start."))
	}
}

func (v *visit) log(ctx context.Context, msg string, verdict Verdict, err error) {
	var attrs []slog.Attr
	if !v.id.IsZero() {
		attrs = append(attrs, slog.String("id", v.id.String()))
	}
	attrs = append(attrs, slog.String("operation", v.operation()), slog.String("verdict", string(verdict)))
	if err != nil {
		attrs = append(attrs, slog.Any("error", err))
	}
	v.g.cfg.logger().LogAttrs(ctx, slog.LevelError, msg, attrs...)
}

func (v *visit) journalStart(ctx context.Context) error {
	if v.g.cfg.Journal == nil {
		return nil
	}
	return v.g.journal(ctx, v.entry(VerdictStarted))
}

func (g *Guard) journal(ctx context.Context, e Entry) error {
	if g.cfg.Journal == nil {
		return nil
	}
	return g.cfg.Journal.Append(g.store.bound(ctx), e)
}

func (v *visit) entry(verdict Verdict) Entry {
	e := Entry{
		Time: time.Now().UTC(), ID: v.id, Attempt: v.owner.String(), Front: v.call.Front,
		Operation: v.operation(), Verdict: verdict, Instance: v.g.cfg.Instance,
		Transactional: v.call.Transactional,
	}
	if v.replaces != (Owner{}) {
		e.Replaces = v.replaces.String()
	}
	if v.call.Scope != "" {
		e.Scope = hashID("scope", v.call.Scope, "").String()
	}
	if len(v.call.Fields) > 0 {
		e.Fields = make(map[string]string, len(v.call.Fields))
		for name, value := range v.call.Fields {
			e.Fields[clip(name, maxFieldBytes)] = clip(value, maxFieldBytes)
		}
	}
	return e
}

func (v *visit) operation() string {
	if v.call.method == "" {
		return clip(v.call.Operation, maxOperationBytes)
	}
	return clip(v.call.method+" "+v.call.Operation, maxOperationBytes)
}

// clip returns s as valid UTF-8 of at most limit bytes.
func clip(s string, limit int) string {
	s = strings.ToValidUTF8(s[:min(len(s), limit+utf8.UTFMax)], "\uFFFD")
	if len(s) <= limit {
		return s
	}
	for !utf8.RuneStart(s[limit]) {
		limit--
	}
	return s[:limit]
}
