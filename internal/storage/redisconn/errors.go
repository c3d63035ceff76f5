package redisconn

import (
	"errors"
	"strings"

	"github.com/redis/go-redis/v9"
)

var errForeign = errors.New("its value is corrupt, foreign or of a newer format")

// IsUnreadable reports whether err says that a key holds something else than a record.
func IsUnreadable(err error) bool {
	return errors.Is(err, errForeign) || serverSaid(err, "UNREADABLE") || serverSaid(err, "WRONGTYPE")
}

// IsFull reports whether err says that the server is at its memory limit.
func IsFull(err error) bool { return serverSaid(err, "OOM command not allowed") }

// IsReplica reports whether err says that the server takes no writes.
func IsReplica(err error) bool { return serverSaid(err, "READONLY") }

// isRefusal reports whether err is a server's answer, not a failure to get one.
func isRefusal(err error) bool { return serverSaid(err, "") }

// serverSaid looks anywhere in a server's error, as a script's errors have other
// text before them, which differs between versions.
func serverSaid(err error, text string) bool {
	_, ok := errors.AsType[redis.Error](err)
	return ok && strings.Contains(err.Error(), text)
}
