package idempotency

import (
	"math"
	"time"
)

// A Redis value is a stored format, which docs/redis.md lays out and the scripts
// also read. It starts with a head: the format, the state and the owner. An
// unfinished value goes on with three times, each six bytes of big-endian
// milliseconds: the TTL and the lease that it was written with, and its age at
// that moment. The rest is the data.
//
// The TTL less the key's PTTL is the time since the write by the server's
// clock, so a claim can be a plain SET, with no script to read that clock.
const (
	redisFormat          = 1
	redisStateUnfinished = 'u'
	redisStateDone       = 'd'

	redisHeadLen  = 2 + len(Owner{})
	redisTimeLen  = 6
	redisTimesLen = 3 * redisTimeLen
)

type redisValue struct {
	owner           Owner
	done            bool
	ttl, lease, age int64
	data            string
}

func appendRedisHead(b []byte, state byte, owner Owner) []byte {
	return append(append(b, redisFormat, state), owner[:]...)
}

func encodeRedisDone(owner Owner, data []byte) []byte {
	b := make([]byte, 0, redisHeadLen+len(data))
	return append(appendRedisHead(b, redisStateDone, owner), data...)
}

func encodeRedisUnfinished(w Write) []byte {
	b := make([]byte, 0, redisHeadLen+redisTimesLen+len(w.Data))
	b = appendRedisHead(b, redisStateUnfinished, w.Owner)
	for _, ms := range [...]int64{redisTTL(w), redisMillis(w.Lease), 0} {
		b = append(b, byte(ms>>40), byte(ms>>32), byte(ms>>24), byte(ms>>16), byte(ms>>8), byte(ms))
	}
	return append(b, w.Data...)
}

func parseRedisValue(s string) (v redisValue, ok bool) {
	if len(s) < redisHeadLen || s[0] != redisFormat {
		return v, false
	}
	copy(v.owner[:], s[2:])
	state, rest := s[1], s[redisHeadLen:]
	if state == redisStateDone {
		v.done, v.data = true, rest
		return v, true
	}
	if state != redisStateUnfinished || len(rest) < redisTimesLen {
		return v, false
	}
	var times [3]int64
	for i := range redisTimesLen {
		times[i/redisTimeLen] = times[i/redisTimeLen]<<8 | int64(rest[i])
	}
	v.ttl, v.lease, v.age, v.data = times[0], times[1], times[2], rest[redisTimesLen:]
	return v, true
}

// record returns the value as a Record, given its key's PTTL.
func (v redisValue) record(id ID, pttl int64) Record {
	r := Record{ID: id, Owner: v.owner, Data: []byte(v.data), Done: v.done}
	if !v.done {
		passed := max(v.ttl-pttl, 0)
		r.Lease, r.Age = redisDuration(v.lease-passed), redisDuration(v.age+passed)
	}
	return r
}

func redisTTL(w Write) int64 { return max(redisMillis(w.TTL), 1) }

// redisMillis rounds up, so that nothing lapses or expires early.
func redisMillis(d time.Duration) int64 {
	if d <= 0 {
		return 0
	}
	return (d - 1).Milliseconds() + 1
}

func redisDuration(ms int64) time.Duration {
	return time.Duration(min(max(ms, 0), math.MaxInt64/int64(time.Millisecond))) * time.Millisecond
}
