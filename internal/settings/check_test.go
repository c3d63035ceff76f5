package settings_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/internal/settings"
)

func TestEveryMistakeIsNamedAsItsOwnerCallsIt(t *testing.T) {
	c := settings.Check{Package: "front", Type: "Options"}
	c.Times(time.Millisecond, -1, settings.DurationLimit)
	c.Size("MaxBytes", 1<<30, 1<<30)
	assert.NoError(t, c.Err())

	c.Duration("Window", time.Microsecond)
	c.Size("MaxBytes", -1, 128<<20)
	c.Resume(time.Minute, 30*time.Second, 30*time.Second, false)
	c.Credentials([]string{"host"}, false, false)
	assert.EqualError(t, c.Err(), `front: Options.Window is 1µs: want 1ms to 50 years, or zero for the default
front: Options.MaxBytes is -1: want 0 to 128 MiB
front: Options.Resume is 1m0s, in which no lost attempt could be run again: want more than Timeout plus Lease (1m0s)
front: Options.Credentials has "host": want the name of a header other than Host`)
}
