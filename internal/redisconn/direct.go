package redisconn

import (
	"reflect"
	"sync"

	"github.com/redis/go-redis/v9"
)

// A direct finds the client for a call on the caller's goroutine: one whose
// sockets obey the context's deadline.
type direct struct {
	user  *redis.Client
	hooks reflect.Value        // the user's, as they are at any time; zero if unknown
	twin  func() *redis.Client // on the user's pool, and without hooks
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
	// go-redis neither copies hooks to a twin nor tells whether there are any.
	hooks := reflect.ValueOf(user).Elem().FieldByName("slice")
	if hooks.IsValid() && hooks.Type() != reflect.TypeFor[[]redis.Hook]() {
		hooks = reflect.Value{}
	}
	return &direct{user, hooks, sync.OnceValue(func() *redis.Client {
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
	case connected && d.hooks.IsValid() && d.hooks.Len() == 0:
		return d.twin()
	}
	return nil
}
