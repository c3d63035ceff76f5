package console

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/cmd/idem/internal/operator"
)

func TestAScanIsCurrentOrSaysThatItIsBeingCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &Console{}
		c.background, c.stop = context.WithCancel(t.Context())
		defer c.Close()
		var s scan[int]
		visit := func(writes int, takes time.Duration, err error) scanned[int] {
			result := s.get(c, func(context.Context, *operator.Sources) (int, error) {
				time.Sleep(takes)
				return writes, err
			})
			result.At = time.Time{}
			return result
		}
		const slowly = 3 * scanPatience
		assert.Equal(t, scanned[int]{Value: 1}, visit(1, 0, nil))
		assert.Equal(t, scanned[int]{Value: 2}, visit(2, 0, nil), "each visit counts")

		assert.Equal(t, scanned[int]{Value: 2, Counting: true}, visit(3, slowly, nil))
		time.Sleep(slowly)
		assert.Equal(t, scanned[int]{Value: 3}, visit(-1, 0, nil), "the refresh gets what was counted for it")

		assert.Equal(t, scanned[int]{Value: 3, Counting: true}, visit(4, slowly, nil))
		time.Sleep(slowly + scanHeld + time.Second)
		down := errors.New("down")
		assert.Equal(t, scanned[int]{Value: 4, Counting: true}, visit(0, slowly, down), "nobody came for that one")
		time.Sleep(slowly + time.Second)
		assert.Equal(t, scanned[int]{err: down}, visit(-1, 0, nil))
		assert.Equal(t, scanned[int]{Counting: true}, visit(5, slowly, nil), "a failure is told once")
		time.Sleep(slowly)
	})
}
