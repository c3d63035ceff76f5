package spool

import "context"

// medium is the size up to which a body does not wait behind larger ones.
const medium = 1 << 20

// Parsing admits the bodies that are being inflated, parsed and hashed, which takes
// several times their size. Nothing that waits for the network may hold it.
var Parsing = NewGate(32 << 20)

// A Gate admits bodies, in the order in which they come, up to a total size. A
// body that is larger than that goes in alone.
type Gate struct{ medium, large lane }

// A lane has one token for each [Small] bytes that are in it.
type lane struct{ turn, tokens chan struct{} }

// NewGate returns a gate for size bytes of bodies over 1 MiB, and a quarter as
// much of smaller ones.
func NewGate(size int) *Gate {
	newLane := func(size int) lane { return lane{make(chan struct{}, 1), make(chan struct{}, size/Small)} }
	return &Gate{newLane(size / 4), newLane(size)}
}

// Enter waits for room, and fails only if ctx ends while it does. leave is never
// nil, and must be called once.
func (g *Gate) Enter(ctx context.Context, size int64) (leave func(), err error) {
	switch {
	case size <= Small:
		return func() {}, nil
	case size <= medium:
		return g.medium.enter(ctx, size)
	}
	return g.large.enter(ctx, size)
}

func (l lane) enter(ctx context.Context, size int64) (func(), error) {
	if !put(ctx, l.turn) {
		return func() {}, ctx.Err()
	}
	defer func() { <-l.turn }()
	var held int64
	leave := func() {
		for range held {
			<-l.tokens
		}
	}
	for ; held < min((size+Small-1)/Small, int64(cap(l.tokens))); held++ {
		if !put(ctx, l.tokens) {
			leave()
			return func() {}, ctx.Err()
		}
	}
	return leave, nil
}

func put(ctx context.Context, c chan<- struct{}) bool {
	select {
	case c <- struct{}{}:
		return true
	default:
	}
	select {
	case c <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}
