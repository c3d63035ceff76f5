package sqlstore

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
)

// conflictMemory is how long a conflict waits for the save that may follow its rollback.
const conflictMemory = time.Minute

var (
	errUnseenFailure = errors.New("one of the handler's statements failed, perhaps for a concurrent transaction")
	errRecordChanged = errors.New("the record has changed since the transaction began")
)

const (
	postgresPlace = `SELECT ctid::text FROM "idempotency" WHERE id = $1 AND owner = $2 AND done IS FALSE AND expires_at > clock_timestamp()`

	// postgresNoScans selects the setting that it changes.
	postgresNoScans = `SELECT was, set_config('enable_seqscan', 'off', true) FROM current_setting('enable_seqscan') was`
)

// postgresCommitInPlace is [postgresCommit] for the row at $6. Once planned, it puts
// enable_seqscan back to $7, for the handler's deferred triggers.
var postgresCommitInPlace = strings.NewReplacer(
	`id = $1`, `ctid = $6::text::tid AND id || ''::bytea = $1`,
	`SELECT set_config(`, `SELECT set_config('enable_seqscan', $7, true), set_config(`,
).Replace(postgresCommit)

func parseIsolation(level sql.IsolationLevel) (sql.IsolationLevel, error) {
	switch level {
	case sql.LevelDefault:
		return sql.LevelReadCommitted, nil
	case sql.LevelReadCommitted, sql.LevelRepeatableRead, sql.LevelSerializable:
		return level, nil
	default:
		return 0, fmt.Errorf("sqlstore: Isolation %q is not valid: want Read Committed, Repeatable Read or Serializable", level)
	}
}

// hasSnapshot reports whether a transaction sees nothing that is committed after its start.
func (p *Postgres) hasSnapshot() bool { return p.isolation != sql.LevelReadCommitted }

// saveInPlace saves a result at SERIALIZABLE. There a search of the table or of its
// index counts as a read of other keys' records, and handlers that share nothing would
// fail each other. So the row is found from outside, and written by its address.
func (t *transaction) saveInPlace(ctx context.Context, w idempotency.Write, args []any) error {
	var place, scans string
	err := t.store.pool.with(ctx, func(conn *sql.Conn) error {
		err := conn.QueryRowContext(ctx, t.store.sized.Load().place, w.ID[:], w.Owner[:]).Scan(&place)
		if errors.Is(err, sql.ErrNoRows) {
			return nil
		}
		return err
	})
	switch {
	case err != nil:
		return err
	case place == "":
		return idempotency.ErrNotOwner
	}
	if err := t.tx.QueryRowContext(ctx, postgresNoScans).Scan(&scans, new(string)); err != nil {
		return err
	}
	var saved bool
	err = t.tx.QueryRowContext(ctx, t.store.sized.Load().commitInPlace, append(args, place, scans)...).Scan(&saved)
	if err == nil && !saved {
		return errRecordChanged
	}
	return err
}

// failures follows the errors of a handler's statements, as PostgreSQL does not
// say afterwards why a transaction has failed.
type failures struct {
	mu       sync.Mutex
	conflict error // or a lost connection. It stays, since a savepoint does not bring a new snapshot
	other    bool  // the last statement that ran failed for another reason
	suspect  error // the last error, other than the handler's own deadline or a missing row
}

func (f *failures) note(err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err != nil && !errors.Is(err, context.Canceled) && !errors.Is(err, context.DeadlineExceeded) && !errors.Is(err, sql.ErrNoRows) {
		f.suspect = err
	}
	switch state := sqlState(err); {
	case state == "40001", state == "40P01", connectionLost(err): // serialization failure, deadlock
		f.conflict = err
	case state == "25P02": // in_failed_sql_transaction
	case state != "", err == nil:
		f.other = err != nil
	}
}

// noteDeadConnection is called when the connection has failed the rollback too. That shows a
// lost connection whatever the statement's error was: a pooler's 08P01 is also the code of a
// malformed statement, and a driver's error may have no type.
func (f *failures) noteDeadConnection() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.conflict = cmp.Or(f.conflict, f.suspect)
}

// connectionLost reports whether the server or the network has ended the connection.
// A deadline of the handler's own does not count.
func connectionLost(err error) bool {
	if state := sqlState(err); state != "" {
		return strings.HasPrefix(state, "57P") || state == "25P03" // a shutdown, idle_in_transaction_session_timeout
	}
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return !op.Timeout()
	}
	return errors.Is(err, driver.ErrBadConn) || errors.Is(err, io.ErrUnexpectedEOF)
}

// cause returns the conflict, if any. A transaction that has failed for no reason that
// was seen, as in a [sql.Stmt], may have met one.
func (f *failures) cause(failed bool) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.conflict == nil && failed && !f.other {
		return errUnseenFailure
	}
	return f.conflict
}

type attemptKey struct {
	id    idempotency.ID
	owner idempotency.Owner
}

// noteConflict is called at a rollback. If a concurrent transaction or a lost connection
// may be why the handler failed, that failure is no result, and Finish will refuse it.
func (t *transaction) noteConflict(failed bool) {
	if t.claim == nil {
		return
	}
	if cause := t.failures.cause(failed && t.store.hasSnapshot()); cause != nil {
		conflicts, key := &t.store.conflicts, attemptKey{t.claim.ID, t.claim.Owner}
		conflicts.Store(key, cause)
		time.AfterFunc(conflictMemory, func() { conflicts.Delete(key) })
	}
}

// Finish implements [idempotency.Store]. It refuses the result of an attempt whose
// transaction met a serialization failure or a deadlock, or lost its connection, so the
// guard frees the key as it does after a failed commit.
func (p *Postgres) Finish(ctx context.Context, w idempotency.Write) error {
	if cause, ok := p.conflicts.LoadAndDelete(attemptKey{w.ID, w.Owner}); ok {
		return explainPostgres(cause.(error))
	}
	return p.records.Finish(ctx, w)
}
