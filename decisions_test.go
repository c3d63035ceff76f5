package idempotency

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestStateOf(t *testing.T) {
	done, live, lapsed := Record{Done: true}, Record{Lease: time.Millisecond}, Record{Age: 1000 * time.Hour}
	for _, tc := range []struct {
		name  string
		held  Record
		flags recordFlags
		left  note
		want  State
	}{
		{"a result", done, flagResult, noNote, StateDone},
		{"an operator's result", done, flagResult | flagResolved, noNote, StateDone},
		{"a result outweighs a withdrawal", done, flagResult, noteWithdrawn, StateDone},
		{"a live lease", live, 0, noNote, StateRunning},
		{"a live transaction", live, flagTransactional, noNote, StateRunning},
		{"a lapsed lease, however old", lapsed, 0, noNote, StateUnknown},
		{"a holder that gave up", lapsed, flagGaveUp, noNote, StateUnknown},
		{"a lapsed transaction", lapsed, flagTransactional, noNote, StateAbandoned},
		{"a transaction whose holder gave up", lapsed, flagTransactional, noteGaveUp, StateUnknown},
		{"a withdrawn claim that has just arrived", live, 0, noteWithdrawn, stateWithdrawn},
		{"a withdrawn claim that has lapsed", lapsed, 0, noteWithdrawn, stateWithdrawn},
		{"the mark of a freed key", lapsed, flagTransactional | flagResolved, noNote, StateFreed},
	} {
		assert.Equal(t, tc.want, stateOf(&tc.held, &record{flags: tc.flags}, tc.left), tc.name)
	}
}

func TestEffectOf(t *testing.T) {
	for _, tc := range []struct {
		name string
		ending
		want Effect
	}{
		{"a success", ending{}, EffectDone},
		{"a failure is saved too", ending{failed: true}, EffectDone},
		{"the front's word", ending{returned: EffectNone}, EffectNone},
		{"a declaration outweighs it", ending{returned: EffectNone, declared: EffectDone}, EffectDone},
		{"a success after the timeout", ending{cutShort: true}, EffectDone},
		{"a failure after the timeout", ending{cutShort: true, failed: true}, EffectUnknown},
		{"whatever the front makes of it", ending{cutShort: true, failed: true, returned: EffectNone}, EffectUnknown},
		{"unless the work itself knows", ending{cutShort: true, failed: true, declared: EffectNone}, EffectNone},
		{"or it is rolled back", ending{cutShort: true, failed: true, transactional: true}, EffectNone},
		{"a panic", ending{panicked: true}, EffectUnknown},
		{"a panic after a declaration", ending{panicked: true, declared: EffectNone}, EffectUnknown},
		{"a panic in a transaction", ending{panicked: true, transactional: true}, EffectNone},
		{"with effects outside it", ending{panicked: true, transactional: true, declared: EffectUnknown}, EffectUnknown},
	} {
		assert.Equal(t, tc.want, effectOf(tc.ending), tc.name)
	}
}
