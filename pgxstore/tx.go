package pgxstore

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"reflect"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/sqltx"
)

var errCommit = errors.New("pgxstore: the handler cannot commit: the guard does that, together with the result, once the handler has returned")

var errBatchBegin = errors.New("pgxstore: Batch.BeginTx cannot be used within the guard's transaction: call Begin for a savepoint")

// TxFromContext returns the transaction of the transactional route or call that ctx belongs
// to, and false if there is none. What is written through it commits together with
// the saved result, or not at all. Effects outside it are not covered.
//
// Its Commit is an error and its Rollback does nothing: to roll back, fail. Its Begin
// makes a savepoint, on which both work.
//
// The transaction ends when the handler returns. Close all rows and batches before then,
// or it fails to commit. Statements end at the attempt's Timeout whatever their
// context, except those run through Conn, which must not be used after the handler.
func TxFromContext(ctx context.Context) (pgx.Tx, bool) {
	guarded, _ := idempotency.TxFromContext(ctx)
	if lender, ok := guarded.(sqltx.Lender); ok {
		if conn, ok := lender.DriverConn().(*stdlib.Conn); ok {
			return &tx{lender: lender, conn: conn.Conn()}, true
		}
	}
	return nil, false
}

// A tx is the guard's transaction, or a savepoint in it.
type tx struct {
	lender sqltx.Lender
	conn   *pgx.Conn

	savepoint string
	closed    atomic.Bool // of a savepoint
}

// use calls f, unless the connection may have gone back to the pool.
func (t *tx) use(f func() error) error {
	if t.closed.Load() {
		return pgx.ErrTxClosed
	}
	return use(t.lender, f)
}

func use(lender sqltx.Lender, f func() error) error {
	err := lender.Use(f)
	if errors.Is(err, sql.ErrTxDone) {
		return pgx.ErrTxClosed
	}
	return err
}

func (t *tx) Begin(ctx context.Context) (pgx.Tx, error) {
	inner := &tx{lender: t.lender, conn: t.conn, savepoint: "sp_" + rand.Text()}
	// A new name each time would fill a cache of statements, but one without arguments is not cached.
	if _, err := t.Exec(ctx, "SAVEPOINT "+inner.savepoint); err != nil {
		return nil, err
	}
	return inner, nil
}

func (t *tx) Commit(ctx context.Context) error {
	if t.savepoint == "" {
		return errCommit
	}
	return t.leave(ctx, "RELEASE SAVEPOINT ")
}

func (t *tx) Rollback(ctx context.Context) error {
	if t.savepoint == "" {
		return nil
	}
	// The context's end may be the reason to roll back, and the writes must not outlast it.
	return t.leave(context.WithoutCancel(ctx), "ROLLBACK TO SAVEPOINT ")
}

func (t *tx) leave(ctx context.Context, command string) error {
	defer t.closed.Store(true)
	_, err := t.Exec(ctx, command+t.savepoint)
	return err
}

func (t *tx) Exec(ctx context.Context, query string, args ...any) (tag pgconn.CommandTag, err error) {
	ctx, cancel := t.lender.Bind(ctx)
	defer cancel()
	err = t.use(func() error { tag, err = t.conn.Exec(ctx, query, args...); return err })
	return tag, err
}

func (t *tx) Prepare(ctx context.Context, name, query string) (stmt *pgconn.StatementDescription, err error) {
	ctx, cancel := t.lender.Bind(ctx)
	defer cancel()
	err = t.use(func() error { stmt, err = t.conn.Prepare(ctx, name, query); return err })
	return stmt, err
}

func (t *tx) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, source pgx.CopyFromSource) (n int64, err error) {
	ctx, cancel := t.lender.Bind(ctx)
	defer cancel()
	err = t.use(func() error { n, err = t.conn.CopyFrom(ctx, table, columns, source); return err })
	return n, err
}

func (t *tx) Query(ctx context.Context, query string, args ...any) (pgx.Rows, error) {
	ctx, cancel := t.lender.Bind(ctx)
	return openRows(t.lender, t.use, cancel, func() (pgx.Rows, error) { return t.conn.Query(ctx, query, args...) })
}

func (t *tx) QueryRow(ctx context.Context, query string, args ...any) pgx.Row {
	ctx, cancel := t.lender.Bind(ctx)
	r := &row{lender: t.lender, done: cancel}
	r.err = t.use(func() error { r.Row = t.conn.QueryRow(ctx, query, args...); return nil })
	return r
}

func (t *tx) SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults {
	// The transaction of Batch.BeginTx could commit the guard's. Only the results' Tx shows that b asks for one.
	if refused := pgx.FailedBatchResults(b, errBatchBegin); refused.Tx() != nil {
		return refused
	}
	ctx, cancel := t.lender.Bind(ctx)
	r := &batchResults{lender: t.lender, done: cancel}
	r.err = t.use(func() error { r.results = t.conn.SendBatch(ctx, b); return nil })
	return r
}

// LargeObjects sets the one field of the result, as pgx has no constructor for it.
func (t *tx) LargeObjects() (objects pgx.LargeObjects) {
	field := reflect.ValueOf(&objects).Elem().FieldByName("tx")
	reflect.NewAt(field.Type(), field.Addr().UnsafePointer()).Elem().Set(reflect.ValueOf(t))
	return objects
}

func (t *tx) Conn() *pgx.Conn { return t.conn }
