package redisconn

import (
	"reflect"
	"sync"

	"github.com/redis/go-redis/v9"
)

// A direct finds the client for a call on the caller's goroutine: one whose
// sockets obey the context's deadline.
type direct struct {
	user     *redis.Client
	hookless func() bool
	twin     func() *redis.Client // on the user's pool
}

// newDirect returns nil unless the client sets deadlines on its sockets, and runs no
// code of the user's while it connects.
func newDirect(client redis.UniversalClient) *direct {
	user, ok := client.(*redis.Client)
	if !ok {
		return nil
	}
	o := user.Options()
	if o.ReadTimeout < 0 || o.WriteTimeout < 0 || o.OnConnect != nil || o.Limiter != nil ||
		o.CredentialsProvider != nil || o.CredentialsProviderContext != nil || o.StreamingCredentialsProvider != nil {
		return nil
	}
	return &direct{user, hookless(user), sync.OnceValue(func() *redis.Client {
		twin := user.WithTimeout(o.ReadTimeout) // it has its own copy of the options
		twin.Options().WriteTimeout, twin.Options().ContextTimeoutEnabled = o.WriteTimeout, true
		return twin
	})}
}

// client returns nil if the call needs a worker. The twin waits until the user's
// client has connected, as its first handshake changes the options to be copied.
func (d *direct) client(connected bool) *redis.Client {
	switch {
	case d.user.Options().ContextTimeoutEnabled:
		return d.user
	case connected && d.hookless():
		return d.twin()
	}
	return nil
}

// hookless returns a function that reports whether the client is known to have no
// hooks just now. A twin would skip some, and one that blocks would outlast the
// deadline. go-redis has no call that tells, so this reads its list, which is in the
// client in v9.18 and behind an atomic pointer in v9.24.
func hookless(client *redis.Client) func() bool {
	isEmpty := func(hooks reflect.Value) bool {
		return hooks.IsValid() && hooks.Type() == reflect.TypeFor[[]redis.Hook]() && hooks.Len() == 0
	}
	fields := reflect.ValueOf(client).Elem()
	if state := fields.FieldByName("state"); state.Kind() == reflect.Pointer && !state.IsNil() {
		load := reflect.NewAt(state.Type().Elem(), state.UnsafePointer()).MethodByName("Load")
		if load.IsValid() && load.Type().NumIn() == 0 && load.Type().NumOut() == 1 {
			return func() bool {
				now := reflect.Indirect(load.Call(nil)[0])
				return now.Kind() == reflect.Struct && isEmpty(now.FieldByName("slice"))
			}
		}
	}
	hooks := fields.FieldByName("slice")
	return func() bool { return isEmpty(hooks) }
}
