package sqlstore

import (
	"cmp"
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
)

// maxCommitIdle is the longest that the server waits for COMMIT while the
// transaction has the record locked.
const maxCommitIdle = 5 * time.Second

// postgresBegin selects an [identity], and whether the transaction is read-only. As
// a query, it also fixes the isolation level.
const postgresBegin = `SELECT txid_current(), ` + postgresStarted + `, current_setting('role'), ` + postgresReadOnly

const postgresStarted = `(extract(epoch FROM pg_postmaster_start_time()) * 1000000)::bigint`

// postgresInspect tells our transaction from what a handler's own COMMIT or
// ROLLBACK left in its place. If a statement has failed, so does this one.
const postgresInspect = `SELECT txid_current_if_assigned() IS NOT DISTINCT FROM $1::bigint, current_setting('role')`

// postgresCommitted asks after a transaction from outside. Another server, or the
// same after a crash, may have given its id to another.
const postgresCommitted = `SELECT CASE WHEN ` + postgresStarted + ` = $2::bigint
	THEN txid_status($1::bigint) IS NOT DISTINCT FROM 'committed' ELSE false END`

const postgresSetRole = `SELECT set_config('role', $1, true)`

// postgresCommit saves the result, and selects whether the record was still ours.
const postgresCommit = `
WITH env AS MATERIALIZED (
	SELECT set_config('idle_in_transaction_session_timeout', $5, true), ` + postgresDurable + `
), saved AS (
	UPDATE "idempotency" SET done = true, data = $3, expires_at = clock_timestamp() + $4::bigint * interval '1 millisecond'
	WHERE EXISTS (SELECT FROM env) AND id = $1 AND owner = $2 AND done IS FALSE AND expires_at > clock_timestamp()
	RETURNING 1
)
SELECT EXISTS (SELECT FROM saved) FROM env`

var (
	errStatementFailed = errors.New("the handler reported success after one of its statements had failed")
	errEndedByHandler  = fmt.Errorf("the handler ended the transaction with a COMMIT or ROLLBACK of its own: %w",
		idempotency.ErrOutcomeUnknown)
)

// Begin implements [idempotency.TxStore]. It is for the guard: handlers use [TxFromContext].
//
// On a handle with a limit of n connections, n-2 transactions are open at a time
// (one if n is 2), and the others wait. With a limit of 1, Begin fails.
func (p *Postgres) Begin(ctx context.Context) (idempotency.Tx, error) {
	if err := p.pool.enter(ctx); err != nil {
		return nil, explainPostgres(err)
	}
	t := &transaction{store: p}
	if claim, ok := idempotency.TxClaimFromContext(ctx); ok {
		t.claim = &claim
	}
	if t.claim != nil && p.hasSnapshot() {
		if err := t.claim.Prolong(); err != nil {
			p.pool.leave()
			return nil, err
		}
	}
	t.life, t.abort = context.WithCancel(context.WithoutCancel(ctx))
	t.statements, t.interrupt = context.WithCancel(t.life)

	stop := context.AfterFunc(ctx, t.abort)
	err := p.pool.untilUsable(t.begin)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		t.abort()
		if t.conn != nil {
			go t.release() // it waits for the rollback
		}
		p.pool.leave()
		return nil, explainPostgres(err)
	}
	return t, nil
}

// begin opens the transaction on a connection that can write.
func (t *transaction) begin() error {
	conn, err := t.store.pool.db.Conn(t.life)
	if err != nil {
		return err
	}
	_ = conn.Raw(func(c any) error { t.driverConn = c; return nil }) // if it fails, so does BeginTx
	if t.tx, err = conn.BeginTx(t.life, &sql.TxOptions{Isolation: t.store.isolation}); err == nil {
		var readOnly bool
		err = t.tx.QueryRowContext(t.life, postgresBegin).Scan(&t.xid, &t.serverStarted, &t.role, &readOnly)
		if err == nil && !readOnly {
			t.conn = conn
			return nil
		}
		err = cmp.Or(err, errReadOnly)
		if errors.Is(t.tx.Rollback(), sql.ErrTxDone) {
			// database/sql is rolling back by itself, and may be closing conn. Any call but Close could then panic.
			_ = conn.Close()
			return err
		}
	}
	drop(t.life, conn, err)
	return err
}

// release gives the connection back once the transaction has ended.
func (t *transaction) release() {
	_ = t.conn.Close() // it fails only if the connection is closed already
}

// An identity is what a transaction was before its handler ran.
type identity struct {
	xid, serverStarted int64
	role               string
}

type transaction struct {
	identity
	store *Postgres
	conn  *sql.Conn
	tx    *sql.Tx
	ended atomic.Bool

	claim    *idempotency.TxClaim // nil unless a guard has opened it
	failures failures

	driverConn any
	lent       sync.Mutex // held while the handler works on driverConn

	life       context.Context // database/sql rolls back when it ends
	abort      context.CancelFunc
	statements context.Context // the handler's statements end with it
	interrupt  context.CancelFunc
}

// Commit implements [idempotency.Tx].
func (t *transaction) Commit(ctx context.Context, w idempotency.Write) error {
	w, err := ownCopy(w)
	if err != nil {
		return errors.Join(err, t.Rollback(ctx))
	}
	return t.end(ctx, func() error {
		role, err := t.inspect(ctx)
		if err != nil {
			return t.abandon(ctx, err)
		}
		if err := t.asStore(ctx, role, func() error { return t.save(ctx, w) }); err != nil {
			_ = t.rollback() // it stays uncommitted either way
			return err
		}
		defer t.release()
		return t.tx.Commit()
	})
}

// inspect checks that the transaction is still ours, and returns the role that
// the handler left it in.
func (t *transaction) inspect(ctx context.Context) (role string, err error) {
	var ours bool
	err = t.tx.QueryRowContext(ctx, postgresInspect, t.xid).Scan(&ours, &role)
	switch {
	case sqlState(err) == "25P02": // in_failed_sql_transaction
		return "", errStatementFailed
	case errors.Is(err, driver.ErrBadConn):
		return "", fmt.Errorf("the connection was lost, or the handler left rows open: %w", err)
	case err == nil && !ours:
		return "", errEndedByHandler
	}
	return role, err
}

// abandon rolls back a transaction that inspect has failed on with cause. If it
// could not answer for itself, the server still knows whether it was committed.
func (t *transaction) abandon(ctx context.Context, cause error) error {
	_ = t.rollback() // what is uncommitted stays so either way
	if errors.Is(cause, errEndedByHandler) {
		return cause
	}
	var committed bool
	err := t.store.pool.with(ctx, func(conn *sql.Conn) error {
		return conn.QueryRowContext(ctx, postgresCommitted, t.xid, t.serverStarted).Scan(&committed)
	})
	if committed {
		return errEndedByHandler
	}
	return errors.Join(cause, err)
}

// asStore runs f under the role that the transaction began with, and then goes
// back to the handler's, under which its deferred triggers expect to run.
func (t *transaction) asStore(ctx context.Context, role string, f func() error) error {
	if role == t.role {
		return f()
	}
	if _, err := t.tx.ExecContext(ctx, postgresSetRole, t.role); err != nil {
		return err
	}
	if err := f(); err != nil {
		return err
	}
	_, err := t.tx.ExecContext(ctx, postgresSetRole, role)
	return err
}

func (t *transaction) save(ctx context.Context, w idempotency.Write) error {
	idle := maxCommitIdle
	if deadline, ok := ctx.Deadline(); ok {
		idle = min(idle, time.Until(deadline))
	}
	args := []any{w.ID[:], w.Owner[:], w.Data, millis(w.TTL), strconv.FormatInt(max(millis(idle), 1), 10)}
	if t.store.isolation == sql.LevelSerializable {
		return t.saveInPlace(ctx, w, args)
	}
	var saved bool
	err := t.tx.QueryRowContext(ctx, t.store.sized.Load().commit, args...).Scan(&saved)
	if err == nil && !saved {
		return idempotency.ErrNotOwner
	}
	return err
}

// Rollback implements [idempotency.Tx].
func (t *transaction) Rollback(ctx context.Context) error {
	t.interrupt()
	t.noteConflict(false) // now, as the server may not answer in time
	return t.end(ctx, func() error {
		_, err := t.inspect(ctx)
		if err == nil {
			return t.rollback()
		}
		if err = t.abandon(ctx, err); errors.Is(err, errStatementFailed) {
			t.noteConflict(true)
			return nil // an everyday reason to roll back
		}
		if !errors.Is(err, errEndedByHandler) {
			t.failures.noteDeadConnection()
			t.noteConflict(false)
		}
		return err
	})
}

func (t *transaction) rollback() error {
	t.interrupt()
	defer t.release()
	return t.tx.Rollback()
}

// Interrupt implements [idempotency.Tx].
func (t *transaction) Interrupt() { t.interrupt() }

// end runs f aside, since database/sql waits for the handler's statements and
// rows whatever the context says.
func (t *transaction) end(ctx context.Context, f func() error) (err error) {
	if t.ended.Swap(true) {
		return explainPostgres(sql.ErrTxDone)
	}
	done := make(chan error, 1)
	go func() {
		t.takeBack()
		err := f()
		t.store.pool.leave()
		done <- err
	}()
	select {
	case err = <-done:
		t.abort()
	case <-ctx.Done():
		err = ctx.Err()
		t.interrupt()
		go func() { t.takeBack(); t.abort() }()
	}
	if err == nil || errors.Is(err, idempotency.ErrNotOwner) {
		return err
	}
	return explainPostgres(err)
}
