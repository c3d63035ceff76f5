// Package shadow has what our fronts need to watch a write without changing it.
package shadow

import (
	"context"
	"time"

	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/identity/intent"
)

// Dropped is the verdict that an observer gets for a write whose entry the journal lacks.
const Dropped = "shadow_dropped"

// A Write is what a front has seen of one. Its fields are those of the root
// package's Call and Shadow, before they are hashed for the journal.
type Write struct {
	Front, Operation, Route  string
	Scope, Key, KeyFrom      string
	Caller, Endpoint, Params [32]byte
	Labels                   map[string]string
	Digests                  intent.Digests
	Refusal                  string

	Began     time.Time
	Status    int
	Effect    effect.Effect
	Delivered bool
}

// A Guard is a guard of the root package, which this one cannot name.
type Guard interface{ Shutdown(context.Context) error }

// Record queues the entry of a write that has just ended. The root package sets it.
var Record func(context.Context, Guard, *Write)
