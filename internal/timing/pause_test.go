package timing_test

import (
	"math"
	"testing"
	"time"

	"github.com/idempotency/idempotency/internal/timing"
)

func TestPausesDoubleUpToMaxAndStartAgainAfterReset(t *testing.T) {
	const most = math.MaxInt64
	for _, tt := range []struct {
		name  string
		pause timing.Pause
		want  []time.Duration
	}{
		{"doubling", timing.Pause{First: 2, Max: 17}, []time.Duration{2, 4, 8, 16, 17, 17}},
		{"First above Max", timing.Pause{First: 9, Max: 5}, []time.Duration{5, 5}},
		{"no overflow", timing.Pause{First: most - 1, Max: most}, []time.Duration{most - 1, most, most}},
	} {
		for round := range 2 {
			for i, want := range tt.want {
				if got := tt.pause.Next(); got != want {
					t.Errorf("%s: round %d, pause %d is %d, want %d", tt.name, round, i, got, want)
				}
			}
			tt.pause.Reset()
		}
	}
}
