// Package receipt lets our own fronts keep, in a guard's store, which saved
// results have been sent to their callers. It is no part of the public API, as a
// receipt is what allows a result to be dropped.
package receipt

import (
	"context"
	"time"
)

// A Result names one saved result: the record's id, and when it was saved.
type Result struct {
	ID          [16]byte
	SavedMillis int64
}

// A Book has a guard's receipts. A result that is gone has none, and takes none.
type Book interface {
	Give(ctx context.Context, r Result, keep time.Duration) error
	TakeBack(ctx context.Context, r Result) error
	Has(ctx context.Context, r Result) (bool, error)

	// Drop deletes the result, so that the next call under its key runs.
	Drop(ctx context.Context, r Result) error
}

// A Guard is a guard of the root package, which this one cannot name.
type Guard interface{ Shutdown(context.Context) error }

// Of returns a guard's book. The root package sets it.
var Of func(Guard) Book
