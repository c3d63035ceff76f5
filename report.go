package idempotency

import (
	"cmp"
	"context"
	"log/slog"
	"net/http"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/settings"
	"github.com/idempotency/idempotency/internal/storage/entryjson"
)

const (
	// maxFieldBytes bounds each value that a caller can put in the journal.
	maxFieldBytes = 256

	// maxListBytes bounds all of [Entry.Lists] together.
	maxListBytes = 8 << 10
)

// Refuse tells the journal, the observer and the log of a call that a front
// turned away before [Guard.Run]. The call needs only the fields that are known.
func (g *Guard) Refuse(ctx context.Context, call Call, why *Error) {
	a := attempt{g: g, call: call}
	a.open()
	defer a.close()
	a.report(ctx, new(refusedWith(why)))
}

// report tells the journal, the observer and the log how an attempt ended.
func (a *attempt) report(ctx context.Context, ans *answer) {
	cfg, refusal := &a.g.cfg, ans.refusal
	if cfg.Journal != nil || cfg.Observer != nil {
		e := a.endEntry(ans)
		a.journalEnd(ctx, e)
		cfg.observe(func(o Observer) { o.Attempt(ctx, e) })
	}

	switch {
	case ans.Verdict == VerdictUnknown:
		a.log(ctx, "idempotency: an attempt ended with its outcome unknown", ans.Verdict, nil)
	case refusal == nil:
	case refusal.Is(ErrInterrupted) && refusal.Err != nil:
		a.log(ctx, "idempotency: a call was interrupted", ans.Verdict, refusal.Err)
	case refusal.Is(ErrOutcomeUnknown):
		a.log(ctx, "idempotency: a retry met an unknown outcome", ans.Verdict, refusal.Err)
	case refusal.Is(ErrCallerMismatch) && refusal.Err != nil:
		a.logAt(ctx, slog.LevelWarn, "idempotency: a request was refused, as its key belongs to another caller; "+
			"if both are the same caller, say who is calling with Scope (scope: in the config)", ans.Verdict, refusal.Err)
	case refusal.Is(ErrCommitUnknown):
		a.log(ctx, "idempotency: a commit is in doubt", ans.Verdict, refusal.Err)
	case refusal.Is(ErrScopeMissing) || refusal.Status >= 500 && refusal.Err != nil && !refusal.Is(ErrRequestCanceled):
		a.log(ctx, "idempotency: a request was refused", ans.Verdict, refusal.Err)
	}
}

func (a *attempt) log(ctx context.Context, msg string, verdict Verdict, err error) {
	a.logAt(ctx, slog.LevelError, msg, verdict, err)
}

func (a *attempt) logAt(ctx context.Context, level slog.Level, msg string, verdict Verdict, err error) {
	var attrs []slog.Attr
	if !a.id.IsZero() {
		attrs = append(attrs, slog.String("id", a.id.String()))
	}
	attrs = append(attrs, slog.String("operation", cmp.Or(withMethod(a.call.method, a.call.Pattern), a.operation())), slog.String("verdict", string(verdict)))
	if err != nil {
		attrs = append(attrs, slog.Any("error", err))
	}
	a.g.cfg.logger().LogAttrs(ctx, level, msg, attrs...)
}

// patternOf returns the pattern that r has matched or, in front of a ServeMux, is going to.
func (h *guarded) patternOf(r *http.Request) string {
	if mux, ok := h.next.(*http.ServeMux); ok && r.Pattern == "" {
		_, pattern := mux.Handler(r)
		return pattern
	}
	return r.Pattern
}

// withMethod puts the method before a pattern that names none. It is empty for no pattern.
func withMethod(method, pattern string) string {
	if method == "" || pattern == "" || strings.ContainsAny(pattern, " \t") {
		return pattern
	}
	return method + " " + pattern
}

// withoutPath is for logging a record's operation. A record has the path, which can
// hold a secret, and not the route's pattern, so only the method is left.
func withoutPath(front, operation string) string {
	if method, _, isPath := strings.Cut(operation, " /"); isPath && front == frontHTTP {
		return method
	}
	return operation
}

func (a *attempt) journalStart(ctx context.Context) error {
	if a.g.cfg.Journal == nil || a.startJournaled {
		return nil
	}
	err := a.g.journal(ctx, a.entry(VerdictStarted))
	a.startJournaled = err == nil
	return err
}

// journalEnd retries the entry of an attempt that the journal would misjudge
// without it: one that may have its start there, or that found a result.
func (a *attempt) journalEnd(ctx context.Context, e Entry) {
	if a.endJournaled {
		return
	}
	switch err := a.g.journal(ctx, e); {
	case err == nil:
	case a.startJournaled || a.claimInDoubt && a.attachesStart() || e.Verdict == VerdictReconciled:
		a.log(ctx, "idempotency: an attempt is missing from the journal, and will be retried", e.Verdict, err)
		a.g.pending.add(lastWrite{kind: writeEntry, Write: Write{ID: a.id, Owner: a.owner}, entry: new(e)})
	default:
		a.log(ctx, "idempotency: an attempt is missing from the journal", e.Verdict, err)
	}
}

// attachesStart reports whether the start entry can be committed with the claim, which
// is so if a claim that wins is all that the work waits for.
func (a *attempt) attachesStart() bool {
	return a.g.storeJournal != nil && a.call.outermost && !a.call.ReadBeforeWrite
}

func (a *attempt) sendClaim(ctx context.Context) (Record, bool, error) {
	if !a.attachesStart() {
		return a.g.store.claim(ctx, a.claimWrite(), a.call.replayBuffer)
	}
	ctx, written := a.g.storeJournal.Attach(ctx, a.entry(VerdictStarted))
	held, claimed, err := a.g.store.claim(ctx, a.claimWrite(), a.call.replayBuffer)
	a.startJournaled = claimed && written()
	return held, claimed, err
}

func (a *attempt) saveResult(ctx context.Context, w Write, ans *answer) error {
	if a.g.storeJournal != nil {
		var written func() bool
		a.attached = new(a.endEntry(ans))
		ctx, written = a.g.storeJournal.Attach(ctx, *a.attached)
		defer func() { a.endJournaled = written() }()
	}
	return a.g.write(ctx, lastWrite{kind: writeResult, Write: w})
}

func (a *attempt) endEntry(ans *answer) Entry {
	if e := a.attached; e != nil && e.Verdict == ans.Verdict {
		return *e // it may have been written, and only an equal one is known again
	}
	e := a.entry(ans.Verdict)
	e.Status, e.Duration = ans.Result.Status, time.Since(a.arrived)
	if ans.refusal != nil {
		e.Status = ans.refusal.Status
	} else if ans.Result.failedRPC && e.Status < 400 {
		e.Status = http.StatusInternalServerError // the journal's readers go by the status
	}
	return e
}

func (g *Guard) journal(ctx context.Context, e Entry) error {
	if g.cfg.Journal == nil {
		return nil
	}
	return g.cfg.Journal.Append(g.store.Bound(ctx), e)
}

func (a *attempt) entry(verdict Verdict) Entry {
	e := Entry{
		Time: time.Now().UTC(), ID: a.id, Attempt: a.owner.String(), Front: a.call.Front,
		Operation: a.operation(), Verdict: verdict, Instance: a.g.cfg.Instance,
		Transactional: a.call.Transactional,
	}
	if a.resultTTL != settings.TTL {
		e.TTL = a.resultTTL
	}
	if a.replaces != (Owner{}) {
		e.Replaces = a.replaces.String()
	}
	if a.resumes != (Owner{}) {
		e.Resumes = a.resumes.String()
	}
	if step := a.call.step; step != nil {
		e.StepOf, e.Step = step.parent, step.position
	}
	if a.scopeHash == "" {
		a.scopeHash = ScopeHash(a.call.Scope)
	}
	e.Scope = a.scopeHash
	if len(a.call.Fields) > 0 {
		e.Fields = make(map[string]string, len(a.call.Fields))
		for name, value := range a.call.Fields {
			e.Fields[clip(name, maxFieldBytes)] = clip(value, maxFieldBytes)
		}
	}
	if a.g.cfg.Journal != nil {
		a.makeFindable(&e)
	}
	return e
}

// makeFindable adds what only a search of the journal needs.
func (a *attempt) makeFindable(e *Entry) {
	c := &a.call
	if bare, _, qualified := strings.Cut(c.Scope, "\n"); qualified && !c.SecretScope {
		e.BareScope = ScopeHash(bare)
	}
	switch {
	case c.Fields == nil: // an empty map says that the call lacks the fields that are kept
	case c.KeyDerived:
		e.Request = entryjson.RequestIsIntent
	case c.Params != (Digest{}):
		key := a.g.cfg.Keyring.shadowKey()
		e.Request = hashKeyName(key) + ":" + hashRequest(key, c)
	}
	e.Lists = longLists(c.Fields)
	// A secret scope keeps a short key from being guessed by its record's id, and so it must here.
	// A run's second entry is found by way of its first.
	if key := c.work().Key; key != "" && !a.startJournaled && !c.SecretScope && (c.Scope != "" || key != c.Key) {
		e.KeyHash = KeyHash(key)
	}
}

// longLists returns the lists that are too long for [Entry.Fields], each with an equal share of the room.
func longLists(fields map[string]string) (lists map[string]string) {
	for name, value := range fields {
		if len(value) > maxFieldBytes && intent.IsList(value) {
			if lists == nil {
				lists = map[string]string{}
			}
			lists[clip(name, maxFieldBytes)] = value
		}
	}
	for name, value := range lists {
		lists[name] = clip(value, max(maxListBytes/len(lists), maxFieldBytes))
	}
	return lists
}

func (a *attempt) operation() string {
	if a.call.method == "" {
		return clip(a.call.Operation, maxOperationBytes)
	}
	return clip(a.call.method+" "+a.call.Operation, maxOperationBytes)
}

func (g *Guard) logOvertaken(ctx context.Context, id ID) {
	g.cfg.logger().LogAttrs(ctx, slog.LevelError,
		"idempotency: an attempt finished after its key was taken over; check for a repeated effect",
		slog.String("id", id.String()))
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
