package idemtest

import (
	"cmp"
	"context"
	"runtime/debug"
	"strings"
)

// All lives of the service share the test's address space. This file tells which of them a call
// comes from, so that the background work of one that has crashed does not run on beside the next.

// An origin is in the context of each request, and of background work.
type origin struct {
	process *process
	attempt int // zero for background work
}

type originKey struct{}

// originOf goes by the context, then by the goroutine, and else takes the call for the latest process's.
func (w *World) originOf(ctx context.Context) origin {
	if from, ok := ctx.Value(originKey{}).(origin); ok {
		return from
	}
	latest := w.latest()
	if latest == nil || latest.first {
		return origin{process: latest}
	}
	return origin{process: cmp.Or(w.processOfCaller(), latest)}
}

// adopt makes the calling goroutine, and those that it starts, a part of p.
func (w *World) adopt(p *process) {
	id, _ := goroutineIDs()
	w.locked(func() { w.goroutines[id] = p })
}

// processOfCaller returns nil if neither the calling goroutine nor its parent is known.
func (w *World) processOfCaller() *process {
	id, parent := goroutineIDs()
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.goroutines[id] == nil {
		w.goroutines[id] = w.goroutines[parent]
	}
	return w.goroutines[id]
}

// goroutineIDs reads the caller's stack, which begins "goroutine 9 [running]" and ends "created by f in goroutine 7".
func goroutineIDs() (id, parent string) {
	stack := string(debug.Stack())
	id, _, _ = strings.Cut(strings.TrimPrefix(stack, "goroutine "), " ")
	_, parent, _ = strings.Cut(stack, " in goroutine ")
	parent, _, _ = strings.Cut(parent, "\n")
	return id, parent
}
