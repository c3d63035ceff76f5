package tool

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/jsontree"
)

const (
	// DefaultWindow is how long an equal call with no intent and no key counts as a retry.
	DefaultWindow = 10 * time.Minute

	// unknownWindow is how long such a call is remembered if it may or may not have taken effect.
	unknownWindow = 24 * time.Hour
)

// A Guard decides on the calls of one set of tools. It is safe for concurrent use.
type Guard struct {
	guard   *idempotency.Guard
	name    string
	log     *slog.Logger
	answers answerMemory
}

// NewGuard returns a Guard whose keys are kept apart from other tools' by name.
func NewGuard(guard *idempotency.Guard, name string, log *slog.Logger) *Guard {
	return &Guard{guard: guard, name: name, log: log, answers: answerMemory{guard: guard}}
}

// Settings are one tool's.
type Settings struct {
	Intent          *idempotency.Intent
	Labels          []string
	Repeats         Repeats
	Repeatable      bool // an equal call can run again, given repeat_of
	TakesRepeatOf   bool // a near repeat can
	ReadBeforeWrite bool
	ForProgram      bool // its caller cannot be asked, and changes no lone word when it retries

	Window, TTL, Wait, Timeout, Settle time.Duration
}

// Spec is the tool's intent or, without one, that of all its arguments.
func (s *Settings) Spec(tool string) intent.Spec {
	spec := intent.Spec{Name: tool, Labels: s.Labels}
	if in := s.Intent; in != nil {
		spec.Name, spec.Fields, spec.Headers, spec.Ignore = cmp.Or(in.Name, tool), in.Fields, in.Headers, in.Ignore
	}
	return spec
}

// A Call is one call of a tool by a model.
type Call struct {
	Settings
	Tool      string
	Arguments []byte         // JSON, without repeat_of
	RepeatOf  idempotency.ID // zero if it gave none
	Key       string         // the client's own, if it sent one beside the arguments
	Header    http.Header    // for the intent; nil if there is none
	Hints     intent.Hints   // from the tool's input schema, if it has one

	// These are as in [idempotency.Call]. FormerCaller is its Former.Caller.
	Front, Scope         string
	SecretScope          bool
	Caller, FormerCaller idempotency.Digest
	Sender               idempotency.Sender
	LookUp               func(context.Context) (idempotency.Result, error)

	// CheckLookUp, if set, says why LookUp would not even look, in words for the model.
	CheckLookUp func() error

	// HidesLine, if set, reports whether a client may show a saved body without the line that is added to it.
	HidesLine func(body []byte) bool

	// AlwaysGrouped says that this front has never made a repeat that its group does not list,
	// as MCP's did in format 2. A first call then costs one read, and not one for each possible repeat.
	AlwaysGrouped bool

	// Answer is needed only by Run.
	Answer *Answer

	g       *Guard
	call    idempotency.Call
	ownKey  string  // Key, or the one among the arguments
	repeats Repeats // empty under an intent or a key, where an equal call is a retry
	wording []byte  // a hash of the arguments, if the intent ignores some

	lookedUp       bool // a retry of it would ask the look-up
	onlyWait       bool // the call is under a key at which it must not run
	answeredBefore bool // when the call came, the saved result had been sent
	skipsRing      bool // it counts on its group to show any repeat of it
	metRepeat      bool // and the group has shown one
	near           *nearRepeat

	before         *Call // under an intent: the same call without it
	mayPassFailure bool  // an equal call from then ended in an error, and repeat_of gets past that
}

// KeyArguments are the names under which tools take an idempotency key of their own.
var KeyArguments = []string{"idempotency_key", "idempotencyKey"}

// Identify works out the call's key, without the store. How it does so is a stored format.
func (g *Guard) Identify(c *Call) (idempotency.Call, *idempotency.Error) {
	c.g, c.call = g, idempotency.Call{
		Front: c.Front, Scope: c.Scope, SecretScope: c.SecretScope, Caller: c.Caller, Sender: c.Sender, Former: &idempotency.FormerCall{Caller: c.FormerCaller},
		Endpoint: sha256.Sum256([]byte(c.Tool)), Operation: c.Tool, KeyDerived: c.Intent != nil,
		Work: idempotency.Work{API: g.name, Arguments: string(c.Arguments)},
		TTL:  c.TTL, Wait: c.Wait, Timeout: c.Timeout, Settle: c.Settle,
	}
	if err := c.identify(); err != nil {
		return c.call, Unclear(err)
	}
	if c.Intent != nil {
		c.identifyBefore()
	}
	return c.call, nil
}

// Unclear refuses a call whose arguments do not say which action it is.
func Unclear(why error) *idempotency.Error {
	return idempotency.NewError(idempotency.ErrIntentInvalid, idempotency.ID{}, fmt.Sprintf("It is not clear which action this is: %v.", why))
}

// HasOwnKey reports whether the key of a call that has been identified is the caller's.
func (c *Call) HasOwnKey() bool { return c.ownKey != "" }

func (c *Call) identify() error {
	call, spec := &c.call, c.Spec(c.Tool)
	kind, clientsKey := "i:", c.Intent == nil && c.Key != ""
	var keyNames []string
	if !clientsKey {
		keyNames, c.ownKey = c.keyAmongArguments(spec)
	}
	if c.Intent == nil {
		kind = "w:"
	}
	if len(keyNames) > 0 { // until format 3 it counted as any other argument does
		if former, err := spec.JSON(c.Arguments, c.Header); err == nil {
			call.Former.Key, call.Former.Params = c.g.storedKey(kind+former.Key), former.Params
		}
		spec.Ignore = slices.Concat(spec.Ignore, keyNames)
	}
	if c.Intent != nil {
		spec.Near = intent.NearnessOf(c.Intent.Exact)
	} else if !clientsKey && c.ForProgram {
		spec.Near = intent.Prose
	} else if !clientsKey {
		spec.Near, spec.Hints = intent.Words, c.Hints
	}
	id, err := spec.JSON(c.Arguments, c.Header)
	if call.Fields, call.Params = id.Fields, id.Params; err != nil {
		return err
	}

	key := kind + id.Key
	switch {
	case c.Intent != nil:
		if c.ownKey = ""; len(c.Intent.Ignore) > 0 {
			whole, _ := intent.Spec{Ignore: keyNames}.JSON(c.Arguments, nil) // they have just been read
			c.wording = whole.Params[:wordingBytes]
		}
	case clientsKey:
		key, c.ownKey = "k:"+c.Key, c.Key
	case c.ownKey != "":
		key = "a:" + strconv.Itoa(len(c.Tool)) + ":" + c.Tool + ":" + c.ownKey
	default:
		c.repeats, call.TTL, call.UnknownTTL = c.Repeats, c.window(), unknownWindow
	}
	call.Key, call.Work.Key = c.g.storedKey(key), c.ownKey
	if like := id.Likeness; like != nil {
		like.SetKey(key)
		group := sha256.Sum256(append(like.Group[:], c.g.storedKey(kind)...))
		call.Likeness = &idempotency.Likeness{Group: group, Note: like.Note, Judge: c.judge}
	}
	return nil
}

// keyAmongArguments returns the names of the arguments that are an idempotency key, and
// its value. One that the intent names or ignores is the user's to decide on.
func (c *Call) keyAmongArguments(spec intent.Spec) (names []string, key string) {
	args, _ := jsontree.ParseInPlace(c.Arguments) // what does not parse is refused later
	for _, name := range KeyArguments {
		if v := args.Get(name); v.Kind() != jsontree.Missing && !slices.Contains(spec.Fields, name) && !slices.Contains(spec.Ignore, name) {
			if names = append(names, name); v.Kind() == jsontree.String || v.Kind() == jsontree.Number {
				key = cmp.Or(key, strings.Clone(strings.TrimSpace(v.Text())))
			}
		}
	}
	return names, key
}

func (c *Call) window() time.Duration { return cmp.Or(c.TTL, c.Window, DefaultWindow) }

// IntentID returns the id of the record of an intent's key.
func (g *Guard) IntentID(scope, key string) idempotency.ID {
	return idempotency.RecordID(scope, g.storedKey("i:"+key))
}

// storedKey sets a key apart from other servers', and from any header's, which is printable.
func (g *Guard) storedKey(key string) string {
	return "mcp\x00" + strconv.Itoa(len(g.name)) + ":" + g.name + ":" + key
}

// Run calls send unless the call, which has been identified, is or may be a repeat. It returns an
// error only for a malformed call. A front must not put a zero byte in the Meta of send's result.
func (c *Call) Run(ctx context.Context, send func(context.Context) idempotency.Result) (Reply, error) {
	c.skipsRing = c.looksFirst(ctx)
	reply, err := c.run(ctx, send)
	if c.metRepeat {
		if c.skipsRing, c.metRepeat = false, false; c.before != nil {
			c.before.skipsRing = false
		}
		return c.run(ctx, send)
	}
	return reply, err
}

func (c *Call) run(ctx context.Context, send func(context.Context) idempotency.Result) (Reply, error) {
	call, isRepeat, refusal := c.pickRecord(ctx)
	if refusal != nil {
		call.Key = ""
		c.g.guard.Refuse(ctx, call, refusal)
		return c.Refusal(refusal), nil
	}
	// A look-up cannot tell a deliberate repeat from the action that it repeats.
	if c.lookedUp = c.LookUp != nil && !isRepeat; c.lookedUp {
		call.ReadBeforeWrite = c.ReadBeforeWrite && !c.asksForRepeat()
		call.Reconcile = func(ctx context.Context) (idempotency.Result, error) {
			found, err := c.LookUp(ctx)
			return c.withWording(found), err
		}
	}
	// Before the call joins its group, where one that was sent with it may meet it.
	id := idempotency.RecordID(call.Scope, call.Key)
	c.g.answers.ranFor.swap(id, func(was *Answer) *Answer {
		if was != nil && !was.ended.Load() {
			return was
		}
		return c.Answer
	})

	out, err := c.g.guard.Run(ctx, call, func(ctx context.Context) idempotency.Result {
		if c.onlyWait {
			return idempotency.Result{Status: http.StatusServiceUnavailable, Effect: idempotency.EffectNone}
		}
		res := send(ctx)
		if res.Status >= 400 && res.Effect == 0 { // if it is saved, nobody knows whether it took effect
			res.TTL = unknownWindow
		}
		c.noteWrite(res)
		return c.withWording(res)
	})
	refusal, refused := errors.AsType[*idempotency.Error](err)
	switch {
	case refused && c.near != nil:
		return c.askAboutNearRepeat(), nil
	case refused:
		if refusal.Is(idempotency.ErrInProgress) && c.repeats == Run {
			c.g.answers.promised.swap(refusal.ID, func(bool) bool { return true })
		}
		return c.refusal(refusal, c.earlier(ctx, refusal)), nil
	case err != nil:
		return Reply{}, err
	case c.onlyWait && out.Verdict == idempotency.VerdictNoEffect:
		return c.Refusal(idempotency.NewError(idempotency.ErrRequestCanceled, out.ID, "")), nil
	}
	return c.reply(ctx, out), nil
}

// pickRecord returns the call under the key where it belongs, and whether that is a deliberate repeat's.
func (c *Call) pickRecord(ctx context.Context) (call idempotency.Call, isRepeat bool, refusal *idempotency.Error) {
	call, turn := c.call, 0
	if (c.repeatable() || c.repeats.notesDelivery()) && !c.skipsRing {
		if turn, refusal = c.pickTurn(ctx, call.Key); refusal != nil {
			return call, false, refusal
		}
	}
	if call.Key = turnKey(call.Key, turn); turn > 0 {
		call.Former = &idempotency.FormerCall{Caller: c.FormerCaller}
		return call, true, nil
	}
	isRepeat, refusal = c.followBefore(ctx, &call)
	return call, isRepeat, refusal
}

// Conclude is Run for a call that has run under another process, whose end that process did not see.
func (c *Call) Conclude(ctx context.Context, id idempotency.ID, attempt string, res idempotency.Result) (Reply, error) {
	out, err := c.g.guard.Conclude(ctx, c.call, id, attempt, c.withWording(res))
	if err != nil {
		return Reply{}, err
	}
	c.noteWrite(res)
	return c.reply(ctx, out), nil
}

func (c *Call) noteWrite(res idempotency.Result) {
	if res.Effect != idempotency.EffectNone {
		c.g.answers.noteWrite(c.Answer.session)
	}
}

// reply is for a call that ran, or has a saved result.
func (c *Call) reply(ctx context.Context, out idempotency.Outcome) Reply {
	_, wording, _ := bytes.Cut(out.Result.Meta, []byte{0})
	out.Result.Meta = frontsMeta(out.Result.Meta)
	result := resultAt(out.ID, out.DoneAt)
	if out.Verdict == idempotency.VerdictReplayed && len(wording) > 0 && !bytes.Equal(wording, c.wording) && c.wasSentBefore(ctx, result) {
		return c.tellOfUnsentText(out)
	}
	reply := Reply{Kind: Own, Outcome: out}
	if out.Verdict == idempotency.VerdictReplayed || out.Verdict == idempotency.VerdictReconciled {
		reply = c.replay(out, c.mustAsk(ctx, out))
	}
	if !out.DoneAt.IsZero() && !out.Result.NotKept {
		c.Answer.result, c.Answer.ran = result, out.Verdict == idempotency.VerdictRan
		c.Answer.notesDelivery = c.Repeats == Run && c.Intent == nil || c.repeats == Ask || c.wording != nil || c.repeats == Auto && c.hidesLine(out.Result)
	}
	return reply
}

const wordingBytes = 16

// withWording keeps in a result what its call said in the arguments that the intent ignores.
func (c *Call) withWording(res idempotency.Result) idempotency.Result {
	if c.wording != nil {
		res.Meta = slices.Concat(res.Meta, []byte{0}, c.wording)
	}
	return res
}

// frontsMeta returns a saved Meta as the front gave it.
func frontsMeta(saved []byte) []byte {
	meta, _, _ := bytes.Cut(saved, []byte{0})
	return meta
}

// earlier describes the attempt that a refusal is about, as far as that is this caller's to know.
func (c *Call) earlier(ctx context.Context, e *idempotency.Error) idempotency.RecordInfo {
	if !e.Is(idempotency.ErrOutcomeUnknown) && !e.Is(idempotency.ErrInProgress) && !e.Is(idempotency.ErrRequestMismatch) {
		return idempotency.RecordInfo{}
	}
	info, _ := c.g.guard.Lookup(ctx, e.ID) // without it the advice is only less precise
	return info
}
