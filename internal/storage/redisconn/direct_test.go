package redisconn

import (
	"testing"

	"github.com/redis/go-redis/v9"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// This fails if a release of go-redis keeps its hooks elsewhere, which costs speed.
func TestTwinStandsInOnlyWhileThereAreNoHooks(t *testing.T) {
	user := redis.NewClient(&redis.Options{Addr: "127.0.0.1:0"}) // never dialed
	defer user.Close()
	d := newDirect(user)
	assert.Nil(t, d.client(false))

	twin := d.client(true)
	require.NotNil(t, twin)
	assert.True(t, twin.Options().ContextTimeoutEnabled)
	assert.False(t, user.Options().ContextTimeoutEnabled)

	user.AddHook(passingHook{})
	assert.Nil(t, d.client(true))
}

type passingHook struct{}

func (passingHook) DialHook(next redis.DialHook) redis.DialHook          { return next }
func (passingHook) ProcessHook(next redis.ProcessHook) redis.ProcessHook { return next }
func (passingHook) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}
