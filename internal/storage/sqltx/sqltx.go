// Package sqltx lets pgxstore run a handler's statements on the connection of one of
// sqlstore's transactions.
package sqltx

import "context"

// A Lender is a transaction of sqlstore's that lets a handler work on its
// connection without database/sql.
type Lender interface {
	// DriverConn returns the driver's connection, for use inside Use.
	DriverConn() any
	// Use calls f and notes its error, or fails if the connection is in Use already. Once
	// the transaction has ended it calls nothing, and returns [database/sql.ErrTxDone].
	Use(f func() error) error
	// Bind returns a context for a statement that also ends with the attempt.
	Bind(ctx context.Context) (context.Context, context.CancelFunc)
}
