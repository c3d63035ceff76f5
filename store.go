package idempotency

import (
	"context"
	"errors"
	"time"
)

// A Store keeps records for a [Guard]. It holds opaque bytes and decides
// nothing; package storetest checks an implementation against the rules below.
//
// Every method is atomic, safe for concurrent use, and returns soon after its
// context ends. Reads see every write that has returned: no stale replicas.
// Every write checks the owner and is safe to repeat, since a reply can be
// lost. An error other than the ones named here means that the write may or may
// not have been applied.
//
// Leases, ages and expiry go by the store's clock, to the millisecond or finer.
// An expired record is absent, whether or not its space has been reclaimed. A
// record that exists but cannot be decoded is an error that wraps
// [ErrRecordUnreadable], and is never overwritten.
//
// A store keeps no reference to a Data slice that it was given, and the Data
// that it returns is the caller's to keep and to change.
type Store interface {
	// Claim creates an unfinished record if there is none under w.ID, and
	// reports true. It also reports true, and changes nothing, if w.Owner
	// already has an unfinished record there. Otherwise it changes nothing and
	// returns the record that is in the way.
	//
	// A store that has no room for the record returns [ErrStoreFull], but still
	// returns records that exist.
	Claim(ctx context.Context, w Write) (held Record, claimed bool, err error)

	// Renew replaces the data, lease and expiry of w.Owner's unfinished record,
	// even if its lease has lapsed. The record's age goes on counting. A zero
	// lease lapses at once. If the record is absent, done or another's, Renew
	// changes nothing and returns [ErrNotOwner].
	Renew(ctx context.Context, w Write) error

	// Finish makes w.Owner's record done, with w.Data, to expire after w.TTL,
	// even if its lease has lapsed. If the record is absent, Finish creates it.
	// If w.Owner's record is done already, the first result stands and Finish
	// returns nil. If the record is another's, it returns [ErrNotOwner].
	Finish(ctx context.Context, w Write) error

	// Release deletes owner's unfinished record. If the record is absent, done
	// or another's, it changes nothing and returns nil.
	Release(ctx context.Context, id ID, owner Owner) error

	// TakeOver replaces from's unfinished record, if its lease has lapsed, with
	// a new one as Claim would create it, of age zero. If w.Owner already has an
	// unfinished record there, it changes nothing and returns nil. In every
	// other case, an absent record included, it returns [ErrNotOwner].
	TakeOver(ctx context.Context, from Owner, w Write) error

	// Replace swaps the record under w.ID for one with w.Owner and w.Data, done or
	// not as done says. It does so only if the record is still old as it was read,
	// with the same Owner, Done and Data, and has no lease running: it is done, or
	// its lease has lapsed.
	//
	// An unfinished replacement has a lapsed lease. Its age goes on counting if old
	// was unfinished, and else starts at zero. The replacement expires after w.TTL
	// or when old would have, whichever is later, so that a key never comes free
	// early. Only the result of an unfinished record lasts just w.TTL, as with Finish.
	//
	// If the record already has w.Owner, w.Data and that state, Replace changes
	// nothing and returns nil. In every other case, an absent record included, it
	// changes nothing and returns [ErrNotOwner].
	Replace(ctx context.Context, old Record, w Write, done bool) error

	// Forget deletes owner's done record. If the record is absent, unfinished or
	// another's, it changes nothing and returns nil.
	Forget(ctx context.Context, id ID, owner Owner) error

	// Get returns the record under id, or [ErrNotFound].
	Get(ctx context.Context, id ID) (Record, error)

	// ListUnfinished returns a page of the records that are not done, in any
	// order. The first page has the empty cursor, and an empty next ends the
	// list. The positive limit is a hint: a page may be longer, or empty without
	// being the last. A record that stays unfinished for the whole listing
	// appears at least once. One that cannot be decoded appears with its ID
	// alone, so that it does not hide the others.
	ListUnfinished(ctx context.Context, cursor string, limit int) (page []Record, next string, err error)
}

// A Write is what a [Store] is asked to keep.
type Write struct {
	ID    ID
	Owner Owner
	Data  []byte
	Lease time.Duration // from now until the lease lapses; Finish and Replace ignore it
	TTL   time.Duration // from now until the record expires; always positive
}

// A Record is what a [Store] holds under one id.
type Record struct {
	ID    ID
	Owner Owner
	Data  []byte
	Done  bool
	Lease time.Duration // what is left of the lease; zero if it has lapsed or the record is done
	Age   time.Duration // since the claim or take-over; zero if the record is done

	// Resent is for a store whose client retries by itself. In the answer to a
	// claim, also one that succeeds, it says that the claim went out more than once.
	// A copy may then still arrive, and the guard sees to it that it blocks nothing.
	Resent bool
}

// Errors that a [Store] returns.
var (
	// ErrNotFound means that no record exists under an id.
	ErrNotFound = errors.New("idempotency: no such record")
	// ErrNotOwner means that a record was not in the state that a write needs.
	ErrNotOwner = errors.New("idempotency: the record is not held by this owner")
	// ErrStoreFull means that a write was refused, and not applied, for lack of room.
	ErrStoreFull = errors.New("idempotency: the store is full")
)
