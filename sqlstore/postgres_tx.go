package sqlstore

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/idempotency/idempotency"
)

// maxCommitIdle is the longest that the server waits for COMMIT while the
// transaction has the record locked.
const maxCommitIdle = 5 * time.Second

// postgresMark tells our transaction from one that a handler's own COMMIT or
// ROLLBACK left in its place. As a query, it also fixes the isolation level.
const postgresMark = `SELECT set_config('sqlstore.transaction', 'open', true)`

// postgresCommit saves the result, and selects whether the transaction is still
// ours and whether the record was. If a statement has failed, so does this one.
const postgresCommit = `
WITH env AS MATERIALIZED (
	SELECT current_setting('sqlstore.transaction', true) IS NOT DISTINCT FROM 'open' AS ours,
		set_config('idle_in_transaction_session_timeout', $5, true), ` + postgresDurable + `
), saved AS (
	UPDATE "idempotency" SET done = true, data = $3, expires_at = clock_timestamp() + $4::bigint * interval '1 millisecond'
	WHERE (SELECT ours FROM env) AND id = $1 AND owner = $2 AND done IS FALSE AND expires_at > clock_timestamp()
	RETURNING 1
)
SELECT ours, EXISTS (SELECT FROM saved) FROM env`

// A Querier runs statements in a transaction that it cannot end. It is the DBTX
// of sqlc's code and the ConnPool of GORM.
type Querier interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	PrepareContext(ctx context.Context, query string) (*sql.Stmt, error)
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
}

// Tx returns the transaction of the transactional route or call that ctx belongs
// to, and false if there is none. What is written through it commits together
// with the saved result, or not at all. Effects outside it are not covered.
//
// The transaction is READ COMMITTED, and ends when the handler returns. Close
// all rows before then, or it may fail to commit.
func Tx(ctx context.Context) (Querier, bool) {
	tx, _ := idempotency.TxFromContext(ctx)
	if t, ok := tx.(*transaction); ok {
		return querier{t}, true
	}
	return nil, false
}

// Begin implements [idempotency.TxStore]. It is for the guard: handlers use [Tx].
//
// On a handle with a limit of n connections, n-2 transactions are open at a time
// (one if n is 2), and the others wait. With a limit of 1, Begin fails.
func (p *Postgres) Begin(ctx context.Context) (idempotency.Tx, error) {
	if err := p.pool.enter(ctx); err != nil {
		return nil, explainPostgres(err)
	}
	t := &transaction{store: p}
	t.life, t.abort = context.WithCancel(context.WithoutCancel(ctx))
	t.statements, t.interrupt = context.WithCancel(t.life)

	stop := context.AfterFunc(ctx, t.abort)
	var err error
	if t.tx, err = p.pool.db.BeginTx(t.life, &sql.TxOptions{Isolation: sql.LevelReadCommitted}); err == nil {
		_, err = t.tx.ExecContext(t.life, postgresMark)
	}
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		t.abort()
		p.pool.leave()
		return nil, explainPostgres(err)
	}
	return t, nil
}

type transaction struct {
	store *Postgres
	tx    *sql.Tx
	ended atomic.Bool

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
		if err := t.save(ctx, w); err != nil {
			_ = t.rollback() // it stays uncommitted either way
			return err
		}
		return t.tx.Commit()
	})
}

func (t *transaction) save(ctx context.Context, w idempotency.Write) error {
	idle := maxCommitIdle
	if deadline, ok := ctx.Deadline(); ok {
		idle = min(idle, time.Until(deadline))
	}
	var ours, saved bool
	err := t.tx.QueryRowContext(ctx, t.store.sized.Load().commit,
		w.ID[:], w.Owner[:], w.Data, millis(w.TTL), strconv.FormatInt(max(millis(idle), 1), 10)).Scan(&ours, &saved)
	switch {
	case sqlState(err) == "25P02": // in_failed_sql_transaction
		return fmt.Errorf("the handler reported success after one of its statements had failed: %w", err)
	case errors.Is(err, driver.ErrBadConn):
		return fmt.Errorf("the connection was lost, or the handler left rows open: %w", err)
	case err != nil:
		return err
	case !ours:
		return errors.New("the handler ended the transaction with a COMMIT or ROLLBACK of its own")
	case !saved:
		return idempotency.ErrNotOwner
	}
	return nil
}

// Rollback implements [idempotency.Tx].
func (t *transaction) Rollback(ctx context.Context) error { return t.end(ctx, t.rollback) }

func (t *transaction) rollback() error {
	t.interrupt()
	return t.tx.Rollback()
}

// end runs f aside, since database/sql waits for the handler's statements and
// rows whatever the context says.
func (t *transaction) end(ctx context.Context, f func() error) (err error) {
	if t.ended.Swap(true) {
		return explainPostgres(sql.ErrTxDone)
	}
	defer t.abort()
	done := make(chan error, 1)
	go func() {
		err := f()
		t.store.pool.leave()
		done <- err
	}()
	select {
	case err = <-done:
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err == nil || errors.Is(err, idempotency.ErrNotOwner) {
		return err
	}
	return explainPostgres(err)
}

// A querier has no other methods than those of [Querier], and no way to them.
type querier struct{ t *transaction }

// bind returns a context for a statement that also ends with the transaction.
func (q querier) bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(q.t.statements, cancel)
	return ctx, func() { stop(); cancel() }
}

func (q querier) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	if q.t.ended.Load() {
		return nil, sql.ErrTxDone
	}
	ctx, cancel := q.bind(ctx)
	defer cancel()
	return q.t.tx.ExecContext(ctx, query, args...)
}

func (q querier) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	if q.t.ended.Load() {
		return nil, sql.ErrTxDone
	}
	ctx, cancel := q.bind(ctx)
	defer cancel()
	return q.t.tx.PrepareContext(ctx, query) //nolint:sqlclosecheck // the caller closes it
}

func (q querier) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	if q.t.ended.Load() {
		return nil, sql.ErrTxDone
	}
	ctx, _ = q.bind(ctx) // the rows need it until they are closed
	return q.t.tx.QueryContext(ctx, query, args...)
}

func (q querier) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	ctx, cancel := q.bind(ctx)
	if q.t.ended.Load() {
		cancel() // the only way to a Row that holds an error
	}
	return q.t.tx.QueryRowContext(ctx, query, args...)
}
