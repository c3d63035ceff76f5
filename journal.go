package idempotency

import (
	"context"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/identity/intent"
)

// A Journal is an append-only record of attempts. Its methods are safe for
// concurrent use, and return soon after their context ends.
type Journal interface {
	// Append returns once e is durable.
	Append(ctx context.Context, e Entry) error

	// Search yields the entries that match q, oldest first. Entries written at
	// about the same time may be out of order, and one whose Append was tried again
	// may come late or twice. An error ends the sequence.
	Search(ctx context.Context, q Query) iter.Seq2[Entry, error]
}

// A JournalPruner is a [Journal] that can delete its old entries, as the file
// journal and those of package sqlstore can. A guard never asks it to.
type JournalPruner interface {
	Journal

	// Prune deletes entries whose time is earlier than before, oldest first, and no
	// others. Keep them for longer than any record lasts: a look-up needs the entry of
	// its lost attempt.
	Prune(ctx context.Context, before time.Time) error
}

// A StoreJournal is a [Journal] in the same database as the guard's store, as those of
// package sqlstore are. It spares the guard a commit for each entry of a first run.
type StoreJournal interface {
	Journal

	// Attach returns a context with which a [Store.Claim] that wins, or a [Store.Finish]
	// that writes, commits e too. After that call, written reports whether it did.
	// If not, the guard appends e as usual.
	Attach(ctx context.Context, e Entry) (with context.Context, written func() bool)
}

// An Entry tells of one attempt. An attempt that runs has two, with the same
// Attempt: [VerdictStarted] before the work, and its verdict after. An entry
// holds no key, credential or body. Its JSON form is a stored format.
type Entry struct {
	Time      time.Time `json:"time"`
	ID        ID        `json:"id,omitzero"`        // the record's; zero if the request had no usable key
	Attempt   string    `json:"attempt"`            // unique to the attempt
	Scope     string    `json:"scope,omitempty"`    // a hash of the scope
	Front     string    `json:"front,omitempty"`    // "http", "rpc", "do", "step", "mcp", "function", "run", "store" for a loss, or "journal"
	Operation string    `json:"operation,omitzero"` // the intent's name, or the method and path

	// Fields has the values of the intent's fields and of the labels. Values are
	// cut to 256 bytes, as is Operation.
	Fields map[string]string `json:"fields,omitempty"`

	Verdict  Verdict       `json:"verdict"`
	Status   int           `json:"status,omitzero"`
	Duration time.Duration `json:"duration_ns,omitzero"`
	Instance string        `json:"instance,omitempty"`
	Reason   string        `json:"reason,omitempty"` // an operator's, for a resolution
	By       string        `json:"by,omitempty"`     // who made a resolution, as told to [WithOperator]

	// TTL is how long the attempt's result is replayed, unless that is 24 hours. A record that
	// the store has lost is put back for that long.
	TTL time.Duration `json:"ttl_ns,omitzero"`

	// Replaces is the lost attempt from which this one took the key over, because a
	// look-up or its transaction showed that it had no effect. For a resolution it
	// is the attempt that was settled.
	Replaces string `json:"replaces,omitempty"`

	// Elsewhere says of a resolution that it was made with [WithEffectElsewhere].
	Elsewhere bool `json:"elsewhere,omitzero"`

	// Resumes is the attempt whose work this one continues. Together they are one effect.
	Resumes string `json:"resumes,omitempty"`

	// StepOf is the record of the call that this is a [Step] of, and Step its place there, from 1.
	StepOf ID  `json:"step_of,omitzero"`
	Step   int `json:"step,omitzero"`

	// Transactional says that the attempt's effect is committed with its result:
	// one that started and never ended had its effect once, or left nothing.
	Transactional bool `json:"transactional,omitzero"`

	// KeyHash finds a caller's key whose record's id takes more than the key to make, as in
	// a scope. It is left out of a run's second entry, and where the scope is a credential.
	KeyHash ID `json:"key_hash,omitzero"`

	// BareScope is a hash of what a scope has before its first line feed, if it has one.
	// A proxy puts its name after that.
	BareScope string `json:"bare_scope,omitempty"`

	// Request tells a repeat from another request with the same Fields. It is "intent" if
	// the ID does that, and else the [Shadow.HashKey], a colon and the [Shadow.Fingerprint].
	// It is empty if no fields were asked for.
	Request string `json:"request,omitempty"`

	// Lists has more of those Fields that are JSON lists and were cut: 8 KiB in all.
	Lists map[string]string `json:"lists,omitempty"`

	// Shadow is set on an entry with [VerdictShadowed], and on no other.
	Shadow *Shadow `json:"shadow,omitzero"`
}

// A Shadow is what shadow mode saw of a write that it let pass. The entry's ID is the
// one that the record would have had, or a keyed hash of that if the key was derived or the
// scope is a credential. The write ended at Time, and began Duration earlier.
//
// Hashes are hexadecimal, and the same on every instance that has the same HashKey.
type Shadow struct {
	// KeyFrom is "caller" for a key that was sent, "intent" for one derived under an
	// intent, and "content" for an MCP call that has neither. It is empty if there was
	// no usable key, and then the entry has no ID.
	KeyFrom string `json:"key_from,omitempty"`

	// Route is the pattern that the request matched, if any: "POST /accounts/{id}/close".
	Route string `json:"route,omitempty"`

	// Fingerprint is a hash of all that a retry must match: the endpoint, and the parameters
	// that no intent ignores. It is empty if they could not be read.
	Fingerprint string `json:"fingerprint,omitempty"`

	// Caller is a hash of the credentials that the record would have been bound to, if any.
	Caller string `json:"caller,omitempty"`

	// Refusal is the [Error.Code] with which a guard would have turned the write away
	// whatever its store held, such as "key_missing".
	Refusal string `json:"refusal,omitempty"`

	// Effect is what a guard would have made of the answer: "done", "none" or "unknown".
	Effect string `json:"effect,omitempty"`

	// Delivered says that the whole answer was sent while the caller was still there.
	Delivered bool `json:"delivered,omitzero"`

	// Fields has a short hash of each of up to 64 fields, by its name in an [Intent].
	Fields map[string]string `json:"fields,omitempty"`

	// Partial says that Fields does not cover the request, so that two requests may differ
	// although their Fields are equal.
	Partial bool `json:"partial,omitzero"`

	// HashKey tells which key the hashes were made with: see [Config.Keyring]. Old entries may have none.
	HashKey string `json:"hash_key,omitempty"`
}

// A Query selects journal entries. Every field that is set must match.
type Query struct {
	ID     ID
	Since  time.Time         // inclusive
	Until  time.Time         // exclusive
	Fields map[string]string // each name with exactly this value

	// Like has values that must each be that of some field, or an item of its list. Letter
	// case, quotes and a number's spelling do not count: docs/finding.md has the rules.
	//
	// Package sqlstore finds by Like and StepOf only the entries that it has indexed for
	// them, which leaves out those of a version that lacked these fields.
	Like []string

	Front    string
	StepOf   ID
	KeyHash  ID
	IDPrefix string // the start of the ID, in lower-case hexadecimal
}

// Match reports whether q selects e.
func (q Query) Match(e Entry) bool {
	for name, want := range q.Fields {
		if got, ok := e.Fields[name]; !ok || got != want {
			return false
		}
	}
	return (q.ID.IsZero() || q.ID == e.ID) && (q.StepOf.IsZero() || q.StepOf == e.StepOf) && (q.KeyHash.IsZero() || q.KeyHash == e.KeyHash) &&
		(q.Front == "" || q.Front == e.Front) && (q.IDPrefix == "" || !e.ID.IsZero() && strings.HasPrefix(e.ID.String(), q.IDPrefix)) &&
		!e.Time.Before(q.Since) && (q.Until.IsZero() || e.Time.Before(q.Until)) && q.matchesLike(e)
}

func (q Query) matchesLike(e Entry) bool {
	if len(q.Like) == 0 {
		return true
	}
	forms := intent.FieldForms(e.Fields, e.Lists)
	return !slices.ContainsFunc(q.Like, func(value string) bool { return !slices.Contains(forms, intent.SearchForm(value)) })
}
