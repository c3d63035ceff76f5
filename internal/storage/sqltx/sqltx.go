// Package sqltx is what the guard, sqlstore and pgxstore tell each other about a
// transaction, beyond the public interfaces.
package sqltx

import "context"

// A Claim is the record that a transaction is opened for.
type Claim struct {
	ID, Owner [16]byte
	// Prolong makes the lease outlast the attempt's Timeout, so that it is not renewed.
	// A transaction with one snapshot cannot write a record that has changed since.
	Prolong func() error
}

type claimKey struct{}

// WithClaim returns the context in which to open c's transaction.
func WithClaim(ctx context.Context, c *Claim) context.Context {
	return context.WithValue(ctx, claimKey{}, c)
}

// ClaimFrom returns what [WithClaim] was given, or nil.
func ClaimFrom(ctx context.Context) *Claim {
	c, _ := ctx.Value(claimKey{}).(*Claim)
	return c
}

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
