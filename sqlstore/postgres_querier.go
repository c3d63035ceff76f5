package sqlstore

import (
	"context"
	"database/sql"
	"errors"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/sqltx"
)

// A Querier runs statements in a transaction that it cannot end. It is the DBTX
// of sqlc's code and the ConnPool of GORM.
type Querier interface {
	ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error)
	PrepareContext(ctx context.Context, query string) (*sql.Stmt, error)
	QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error)
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
}

// TxFromContext returns the transaction of the transactional route or call that ctx belongs
// to, and false if there is none. What is written through it commits together
// with the saved result, or not at all. Effects outside it are not covered.
//
// The transaction has [Config.Isolation], and ends when the handler returns. Close
// all rows before then, or it may fail to commit. Statements end at the attempt's
// Timeout whatever their context, except those run through a [sql.Stmt].
func TxFromContext(ctx context.Context) (Querier, bool) {
	tx, _ := idempotency.TxFromContext(ctx)
	if t, ok := tx.(*transaction); ok {
		return querier{t}, true
	}
	return nil, false
}

// A querier has no other methods than those of [Querier], and no way to them.
type querier struct{ t *transaction }

func (q querier) ExecContext(ctx context.Context, query string, args ...any) (sql.Result, error) {
	if q.t.ended.Load() {
		return nil, sql.ErrTxDone
	}
	ctx, cancel := q.t.Bind(ctx)
	defer cancel()
	res, err := q.t.tx.ExecContext(ctx, query, args...)
	q.t.failures.note(err)
	return res, err
}

func (q querier) PrepareContext(ctx context.Context, query string) (*sql.Stmt, error) {
	if q.t.ended.Load() {
		return nil, sql.ErrTxDone
	}
	ctx, cancel := q.t.Bind(ctx)
	defer cancel()
	stmt, err := q.t.tx.PrepareContext(ctx, query) //nolint:sqlclosecheck // the caller closes it
	q.t.failures.note(err)
	return stmt, err
}

func (q querier) QueryContext(ctx context.Context, query string, args ...any) (*sql.Rows, error) {
	if q.t.ended.Load() {
		return nil, sql.ErrTxDone
	}
	ctx, _ = q.t.Bind(ctx) // the rows need it until they are closed
	rows, err := q.t.tx.QueryContext(ctx, query, args...)
	q.t.failures.note(err)
	return rows, err
}

func (q querier) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	ctx, cancel := q.t.Bind(ctx)
	if q.t.ended.Load() {
		cancel() // the only way to a Row that holds an error
	}
	row := q.t.tx.QueryRowContext(ctx, query, args...)
	q.t.failures.note(row.Err())
	return row
}

var _ sqltx.Lender = (*transaction)(nil)

var errBusy = errors.New("the transaction is busy with another statement: it cannot be used concurrently, or from a batch's callback or a copy's source")

// Bind implements [sqltx.Lender].
func (t *transaction) Bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	if t.statements.Err() != nil {
		cancel() // AfterFunc would let the statement start
	}
	stop := context.AfterFunc(t.statements, cancel)
	return ctx, func() { stop(); cancel() }
}

// DriverConn implements [sqltx.Lender].
func (t *transaction) DriverConn() any { return t.driverConn }

// Use implements [sqltx.Lender].
func (t *transaction) Use(f func() error) error {
	free := t.lent.TryLock() // f may call the handler back, which would wait for itself
	if free {
		defer t.lent.Unlock()
	}
	if t.ended.Load() {
		return sql.ErrTxDone
	} else if !free {
		return errBusy
	}
	err := f()
	t.failures.note(err)
	return err
}

// takeBack waits until the connection of a transaction that has ended is out of Use.
func (t *transaction) takeBack() {
	t.lent.Lock()
	defer t.lent.Unlock()
}
