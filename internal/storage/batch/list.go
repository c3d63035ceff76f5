package batch

import "context"

// An entry is one caller's place in the queue.
type entry[T any] struct {
	ctx          context.Context
	item         T
	done         chan error
	runningBatch *runningBatch // nil until the item is handed to a flush
	prev, next   *entry[T]
}

// A list is linked through its entries, so that joining allocates nothing and a
// caller who leaves frees its place at once.
type list[T any] struct {
	head, tail *entry[T]
	len        int
}

func (l *list[T]) push(e *entry[T]) {
	if e.prev = l.tail; e.prev == nil {
		l.head = e
	} else {
		e.prev.next = e
	}
	l.tail = e
	l.len++
}

func (l *list[T]) remove(e *entry[T]) {
	if e.prev == nil {
		l.head = e.next
	} else {
		e.prev.next = e.next
	}
	if e.next == nil {
		l.tail = e.prev
	} else {
		e.next.prev = e.prev
	}
	e.prev, e.next = nil, nil
	l.len--
}
