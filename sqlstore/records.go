package sqlstore

import (
	"bytes"
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
)

const (
	maxDataBytes = 256 << 20
	maxListPage  = 1000
	// maxLargeWrites is how many writes of over maxSharedBytes have their data copied at a time.
	maxLargeWrites = 8
)

// A kind is a method of the store. PostgreSQL's batch statement has these numbers.
type kind int64

const (
	kindGet kind = iota
	kindClaim
	kindRenew
	kindFinish
	kindTakeOver
	kindRelease
	kindForget
	kindReplace
)

// An op is one call of the store on its way through a batch.
type op struct {
	itemStatus
	kind kind
	idempotency.Write
	from  idempotency.Owner // the owner that the record must have
	entry *entry            // to be in the same commit if the op writes, or nil
	swap  *swap             // nil unless it is a Replace

	sent  bool // the database may have committed it
	wrote bool
	held  *idempotency.Record // if it did not write: what it found, or nil
}

// A swap is the rest of a Replace's arguments. The old data goes by its hash, so that
// it is neither copied nor sent.
type swap struct {
	oldSum        [sha256.Size]byte
	oldDone, done bool
}

// A database is what the two dialects share code over.
type database struct {
	// read lends a connection to f, perhaps more than once.
	read func(ctx context.Context, f func(*sql.Conn) error) error
	// explain puts an error in the words of the store.
	explain func(error) error
}

// records implements [idempotency.Store] over a dialect, which decides only
// whether an op writes.
type records struct {
	database
	ops     group[*op]
	journal *journal
	large   chan struct{} // has room for maxLargeWrites
	// list selects the columns of a row for the unfinished records from id $1
	// on, at most $2 of them.
	list string
	// confirm waits until the record that w's owner wrote earlier is safe. It is
	// nil if whatever can be read is safe.
	confirm func(ctx context.Context, w idempotency.Write) error
}

// Claim implements [idempotency.Store]. If there is a record, it writes nothing.
func (r *records) Claim(ctx context.Context, w idempotency.Write) (held idempotency.Record, claimed bool, err error) {
	o, err := r.do(ctx, kindClaim, w.Owner, w)
	switch {
	case err != nil:
		return idempotency.Record{}, false, err
	case o.wrote || o.foundOwn(false):
		return idempotency.Record{}, true, nil
	}
	return *o.held, false, nil
}

// Renew implements [idempotency.Store].
func (r *records) Renew(ctx context.Context, w idempotency.Write) error {
	o, err := r.do(ctx, kindRenew, w.Owner, w)
	if err == nil && !o.wrote {
		return idempotency.ErrNotOwner
	}
	return err
}

// Finish implements [idempotency.Store].
func (r *records) Finish(ctx context.Context, w idempotency.Write) error {
	o, err := r.do(ctx, kindFinish, w.Owner, w)
	if err == nil && !o.wrote && !o.foundOwn(true) {
		return idempotency.ErrNotOwner
	}
	return err
}

// TakeOver implements [idempotency.Store].
func (r *records) TakeOver(ctx context.Context, from idempotency.Owner, w idempotency.Write) error {
	o, err := r.do(ctx, kindTakeOver, from, w)
	if err == nil && !o.wrote && !o.foundOwn(false) {
		return idempotency.ErrNotOwner
	}
	return err
}

// Replace implements [idempotency.Store].
func (r *records) Replace(ctx context.Context, old idempotency.Record, w idempotency.Write, done bool) error {
	w.Lease = 0
	o := &op{kind: kindReplace, Write: w, from: old.Owner, swap: &swap{sha256.Sum256(old.Data), old.Done, done}}
	err := r.run(ctx, o)
	if err == nil && !o.wrote && !o.isRepeat() {
		return idempotency.ErrNotOwner
	}
	return err
}

// Release implements [idempotency.Store].
func (r *records) Release(ctx context.Context, id idempotency.ID, owner idempotency.Owner) error {
	_, err := r.do(ctx, kindRelease, owner, idempotency.Write{ID: id})
	return err
}

// Forget implements [idempotency.Store].
func (r *records) Forget(ctx context.Context, id idempotency.ID, owner idempotency.Owner) error {
	_, err := r.do(ctx, kindForget, owner, idempotency.Write{ID: id})
	return err
}

// Get implements [idempotency.Store].
func (r *records) Get(ctx context.Context, id idempotency.ID) (idempotency.Record, error) {
	o, err := r.do(ctx, kindGet, idempotency.Owner{}, idempotency.Write{ID: id})
	switch {
	case err != nil:
		return idempotency.Record{}, err
	case o.held == nil:
		return idempotency.Record{}, idempotency.ErrNotFound
	}
	return *o.held, nil
}

func (r *records) do(ctx context.Context, k kind, from idempotency.Owner, w idempotency.Write) (*op, error) {
	o := &op{kind: k, Write: w, from: from}
	return o, r.run(ctx, o)
}

// run gives o its outcome. After an error a batch may still be using o.
func (r *records) run(ctx context.Context, o *op) (err error) {
	if len(o.Data) > maxSharedBytes {
		select {
		case r.large <- struct{}{}:
			defer func() { <-r.large }()
		case <-ctx.Done():
			return r.explain(unsent(o.kind, ctx.Err()))
		}
	}
	if o.Write, err = ownCopy(o.Write); err != nil {
		return err
	}
	if err := r.send(ctx, o); err != nil {
		if o.neverSent() {
			err = unsent(o.kind, err)
		}
		return r.explain(err)
	}
	if r.confirm != nil && o.isRepeat() {
		if err := r.confirm(ctx, o.Write); err != nil {
			return r.explain(err)
		}
	}
	return nil
}

// neverSent reports whether an op that has failed can have no effect, now or later.
func (o *op) neverSent() bool { return !o.abandoned && !o.sent }

// unsent tells the guard that there is no claim to withdraw.
func unsent(k kind, err error) error {
	if k != kindClaim {
		return err
	}
	return fmt.Errorf("%w (%w)", err, effect.ErrNotSent)
}

// ownCopy lets a write go on after its caller has left. Its Data is never nil,
// which a driver would send as NULL.
func ownCopy(w idempotency.Write) (idempotency.Write, error) {
	if len(w.Data) > maxDataBytes {
		return w, fmt.Errorf("sqlstore: the record takes %d bytes, and the limit is %d", len(w.Data), maxDataBytes)
	}
	w.Data = append([]byte{}, w.Data...)
	return w, nil
}

func (o *op) foundOwn(done bool) bool {
	return o.held != nil && o.held.Owner == o.Owner && o.held.Done == done
}

// isRepeat reports whether the op succeeds only because an earlier one wrote the same.
func (o *op) isRepeat() bool {
	if o.kind == kindReplace {
		return o.foundOwn(o.swap.done) && bytes.Equal(o.held.Data, o.Data)
	}
	return (o.kind == kindClaim || o.kind == kindTakeOver || o.kind == kindFinish) && o.foundOwn(o.kind == kindFinish)
}

func (o *op) wantsData() bool {
	return o.kind == kindGet || o.kind == kindClaim || o.kind == kindReplace
}

// leave ends an op that writes nothing. found is nil if there is no record.
func (o *op) leave(found *row) {
	o.wrote, o.held, o.err = false, nil, nil
	if found != nil {
		rec, err := found.record()
		o.held, o.err = &rec, err
	}
}

// ListUnfinished implements [idempotency.Store]. A page has at most 1,000 records.
func (r *records) ListUnfinished(ctx context.Context, cursor string, limit int) (page []idempotency.Record, next string, err error) {
	var from idempotency.ID
	if cursor != "" {
		if from, err = idempotency.ParseID(cursor); err != nil {
			return nil, "", fmt.Errorf("sqlstore: %.64q is not a cursor of this store", cursor)
		}
	}
	limit = min(max(limit, 1), maxListPage)
	err = r.read(ctx, func(conn *sql.Conn) error {
		page, next = nil, ""
		return each(ctx, conn, r.list, []any{from[:], limit + 1}, func(rows *sql.Rows) error {
			var found row
			if err := rows.Scan(found.columns()...); err != nil {
				return err
			}
			rec, _ := found.record() // one that is unreadable is listed by its id
			if len(page) == limit {
				next = rec.ID.String()
			} else {
				page = append(page, rec)
			}
			return nil
		})
	})
	if err != nil {
		return nil, "", r.explain(err)
	}
	return page, next, nil
}

// A row is a record as a query returns it.
type row struct {
	id, owner, data []byte
	done            bool
	lease, age      int64 // microseconds
}

func (r *row) columns() []any { return []any{&r.id, &r.owner, &r.data, &r.done, &r.lease, &r.age} }

func (r *row) isOwnedBy(owner idempotency.Owner) bool { return bytes.Equal(r.owner, owner[:]) }

func (r *row) record() (rec idempotency.Record, err error) {
	copy(rec.ID[:], r.id)
	if len(r.owner) != len(rec.Owner) {
		return rec, fmt.Errorf("%w: the row with id %s has an owner of %d bytes",
			idempotency.ErrRecordUnreadable, hex.EncodeToString(r.id), len(r.owner))
	}
	rec.Owner, rec.Data, rec.Done = idempotency.Owner(r.owner), r.data, r.done
	if !r.done {
		rec.Lease, rec.Age = fromMicros(r.lease), fromMicros(r.age)
	}
	return rec, nil
}

func fromMicros(n int64) time.Duration {
	const longest = int64(1<<63-1) / int64(time.Microsecond)
	return time.Duration(min(max(n, 0), longest)) * time.Microsecond
}

// millis rounds up, so that nothing ends early.
func millis(d time.Duration) int64 {
	if d <= 0 {
		return 0
	}
	return int64((d-1)/time.Millisecond) + 1
}

// errEnough stops [each] without an error.
var errEnough = errors.New("enough rows")

// each calls f for each row of a query.
func each(ctx context.Context, conn *sql.Conn, query string, args []any, f func(*sql.Rows) error) error {
	rows, err := conn.QueryContext(ctx, query, args...)
	if err != nil {
		return err
	}
	return eachRow(rows, f)
}

func eachRow(rows *sql.Rows, f func(*sql.Rows) error) error {
	defer rows.Close()
	for rows.Next() {
		if err := f(rows); errors.Is(err, errEnough) {
			break
		} else if err != nil {
			return err
		}
	}
	return rows.Err()
}

// explain says which database an error came from, and whether that was full.
func explain(dialect string, err error, full bool) error {
	switch {
	case errors.Is(err, ErrNoSchema), errors.Is(err, ErrNewerSchema), errors.Is(err, idempotency.ErrRecordUnreadable):
		return err
	case full:
		return fmt.Errorf("%w: %s: %w", idempotency.ErrStoreFull, dialect, err)
	}
	return fmt.Errorf("sqlstore: %s: %w", dialect, err)
}
