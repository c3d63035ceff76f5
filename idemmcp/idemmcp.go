// Package idemmcp makes a repeated MCP tool call run once.
//
// A model that times out calls the tool again under a new request id. A [Guard]
// recognises that call on the wire, so it works for a server in any language:
// [Guard.Middleware] wraps a Streamable HTTP endpoint, and [Guard.Relay] stands
// between a client and a stdio server.
//
// Every tool is guarded unless the server marks it readOnlyHint or the [Config]
// exempts it. A call's key comes from the tool's intent; else from
// params.idempotencyKey, params._meta.idempotencyKey or the Idempotency-Key
// header; else from an argument named idempotency_key or idempotencyKey; else from
// the tool's name and all its arguments. A call that is nearly an earlier one, as a
// respelt or reworded retry is, does not run until the model says that it is another action.
package idemmcp

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect/answer"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/settings"
	"github.com/idempotency/idempotency/internal/tool"
)

// Config sets up a [Guard] for one server.
type Config struct {
	// Name keeps this server's keys apart from others' in the same store. It is
	// required, and changing it changes every key.
	Name string

	// Scope, BindCredentials and Credentials say who an HTTP caller is, as in
	// [idempotency.Route]. Without Scope, a second caller who makes the same call
	// is refused, and never given the first one's result. A stdio server has one
	// caller.
	Scope           func(*http.Request) string
	BindCredentials bool
	Credentials     []string

	// Tools has the settings of single tools, by name. In a name, * stands for any
	// text. One entry governs a tool: its own, or else the one that spells out most of it.
	Tools map[string]Tool

	// Shadow guards nothing. Every message passes as it is, the store is not used, and each
	// call that would have been guarded gets an entry in the journal.
	Shadow bool

	// DistrustHints guards tools that the server marks readOnlyHint too.
	DistrustHints bool

	// Repeats says what becomes of a call that equals an earlier one.
	Repeats Repeats

	// NoRepeat turns off the repeat_of argument, by which a model can repeat an
	// action on purpose.
	NoRepeat bool

	// Window is how long a call with no intent and no explicit key counts as a
	// retry of an equal one. The default is 10 minutes. An unknown outcome, or an error that
	// may have taken effect, holds such a call back for a day, or for the window if that is longer.
	Window time.Duration

	// MaxMessageBytes bounds each message that the guard must read. The default
	// is 16 MiB, and the most is 128 MiB.
	MaxMessageBytes int64

	// Logger is told of messages that cannot be passed on. The default is
	// [slog.Default].
	Logger *slog.Logger
}

// A Mode says whether a tool is guarded.
type Mode uint8

const (
	// ModeAuto guards a tool unless the server marks it readOnlyHint. A tool with
	// an Intent or a Reconcile is guarded whatever the server says.
	ModeAuto Mode = iota
	// ModeGuarded guards a tool whatever the server says.
	ModeGuarded
	// ModeExempt lets every call of a tool through.
	ModeExempt
)

// A Tool has the settings of one tool.
type Tool struct {
	Mode Mode

	// Intent derives the key from the arguments. Its
	// name defaults to the tool's. Its Headers can be met only over HTTP.
	Intent *idempotency.Intent

	// RepeatOf lets a model do an action under an Intent a second time, on purpose, with the
	// repeat_of argument. A tool without an Intent allows that anyway.
	RepeatOf bool

	// Labels are more arguments for the journal, to search by.
	Labels []string

	// NoArgumentCheck passes on every call under an Intent. By default, one is turned down before it
	// takes the key if the server's list lacks the tool, or the arguments do not fit its input schema.
	NoArgumentCheck bool

	// Answers say what results and errors mean, by their content. The first that
	// fits counts, before the settings below.
	Answers []Answer

	// ErrorsAreDone says that an isError result of this tool is final, and is to be saved.
	// By default it is unknown with an Intent or a Reconcile, and saved without them.
	ErrorsAreDone bool

	// ErrorsHaveNoEffect says that an isError result of this tool means that
	// nothing happened, so that a retry may run.
	ErrorsHaveNoEffect bool

	// ErrorsAreUnknown says that an isError result leaves open whether the call took
	// effect, as a timeout does. A retry then goes to Reconcile, or is refused.
	ErrorsAreUnknown bool

	// Effects says what JSON-RPC errors of this tool mean, by their code, whatever
	// their message. It overrides the defaults.
	Effects map[int]idempotency.Effect

	// Reconcile settles an unknown outcome by calling a read-only tool, and
	// ReadBeforeWrite calls it before every run too.
	Reconcile       *Lookup
	ReadBeforeWrite bool

	// Repeats overrides [Config.Repeats], unless it is empty.
	Repeats Repeats

	// PassCancel lets a client's cancellation reach the tool, whose outcome is then
	// unknown. By default the tool finishes, and its result is saved.
	PassCancel bool

	// Shadow is [Config.Shadow] for this tool's calls alone.
	Shadow bool

	// These override the guard's settings, and TTL the window, unless they are zero.
	TTL, Wait, Timeout, Settle time.Duration

	rules answer.Rules // the Answers, in a Guard's copy
}

// A Guard guards the tool calls of one MCP server. It is safe for concurrent use.
type Guard struct {
	guard *idempotency.Guard
	cfg   Config

	names       toolNames
	calls       *tool.Guard
	shadows     shadows
	hinted      toolMemory // see noteHints
	anyShadow   bool       // some tool is in shadow mode
	amendsLists bool       // some tool may be offered repeat_of
}

// New returns a Guard that keeps its records through guard. It reports every
// mistake in cfg at once.
func New(guard *idempotency.Guard, cfg Config) (*Guard, error) {
	err := cfg.validate()
	if guard == nil {
		err = errors.Join(errors.New("idemmcp: the guard is nil"), err)
	}
	if err != nil {
		return nil, err
	}
	cfg.MaxMessageBytes = cmp.Or(cfg.MaxMessageBytes, settings.MaxRequestBytes)
	cfg.Logger = cmp.Or(cfg.Logger, slog.Default())
	cfg.Credentials = fingerprint.HeaderNames(cfg.Credentials)
	cfg.Tools = maps.Clone(cfg.Tools)
	for name, t := range cfg.Tools {
		cfg.Tools[name] = t.private()
		t.warnOfLookup(cfg.Logger, name)
	}
	g := &Guard{guard: guard, cfg: cfg, calls: tool.NewGuard(guard, cfg.Name, cfg.Logger), amendsLists: !cfg.NoRepeat}
	for _, t := range cfg.Tools {
		g.anyShadow, g.amendsLists = g.anyShadow || t.Shadow, g.amendsLists || t.RepeatOf
	}
	g.names.init(cfg.Tools)
	return g, nil
}

func (c *Config) validate() error {
	check := settings.Check{Package: "idemmcp", Type: "Config"}
	check.That(c.Name != "", "Name is empty")
	c.Repeats.check(&check)
	check.Credentials(c.Credentials, c.Scope != nil, c.BindCredentials)
	check.Duration("Window", c.Window)
	check.Size("MaxMessageBytes", c.MaxMessageBytes, settings.ResponseBytesLimit)
	for _, name := range slices.Sorted(maps.Keys(c.Tools)) {
		if err := c.Tools[name].Validate(name); err != nil {
			check.Add(fmt.Errorf("idemmcp: tool %q: %w", name, err))
		}
	}
	return check.Err()
}

// Validate reports every mistake in the settings of the tool with this name.
func (t Tool) Validate(name string) error {
	var check settings.Check // the caller says which tool it is
	check.Add(t.spec(name).Validate(""))
	t.Repeats.check(&check)
	check.Times(t.TTL, t.Wait, t.Timeout)
	check.Duration("Settle", t.Settle)
	check.Add(t.Reconcile.validate(name, t.spec(name)))
	check.Add(t.validateErrors())
	check.That(t.Mode <= ModeExempt, "there is no Mode %d", t.Mode)
	check.That(t.Mode != ModeExempt || t.Intent == nil && t.Reconcile == nil, "an exempt tool cannot have an Intent or a Reconcile")
	check.That(t.Intent == nil || t.Repeats == "", "a tool with an Intent cannot have Repeats: the same intent is always a retry")
	check.ReadBeforeWrite(t.ReadBeforeWrite, t.Reconcile != nil)
	return check.Err()
}

// private returns a copy that shares nothing with the caller's, and has its mode settled.
func (t Tool) private() Tool {
	t.Labels, t.Effects = slices.Clone(t.Labels), maps.Clone(t.Effects)
	t.Answers, t.rules = nil, rulesOf(t.Answers)
	if in := t.Intent; in != nil {
		t.Mode, t.Intent = ModeGuarded, &idempotency.Intent{
			Name: in.Name, Fields: slices.Clone(in.Fields), Headers: slices.Clone(in.Headers), Ignore: slices.Clone(in.Ignore), Exact: in.Exact,
		}
	}
	if t.Reconcile != nil {
		lookup := *t.Reconcile
		lookup.Arguments, lookup.Where = maps.Clone(lookup.Arguments), maps.Clone(lookup.Where)
		t.Mode, t.Reconcile = ModeGuarded, &lookup
	}
	return t
}

// spec is the tool's intent or, without one, that of all its arguments.
func (t Tool) spec(name string) intent.Spec {
	return (&tool.Settings{Intent: t.Intent, Labels: t.Labels}).Spec(name)
}

func (g *Guard) settingsOf(t *Tool) tool.Settings {
	return tool.Settings{
		Intent: t.Intent, Labels: t.Labels, ReadBeforeWrite: t.ReadBeforeWrite,
		Repeats: tool.Repeats(g.repeatsOf(t)), Repeatable: g.repeatable(t), TakesRepeatOf: g.takesRepeatOf(t),
		Window: g.cfg.Window, TTL: t.TTL, Wait: t.Wait, Timeout: t.Timeout, Settle: t.Settle,
	}
}
