package redisconn

import (
	"math"
	"time"
)

// A Write is a record to be stored.
type Write struct {
	Owner      [16]byte
	Data       []byte
	Lease, TTL time.Duration
}

// A Record is a stored value, with its times by the server's clock.
type Record struct {
	Owner      [16]byte
	Data       []byte
	Done       bool
	Lease, Age time.Duration // zero if it is done
	Resent     bool          // in the answer to a claim: the claim went out more than once
}

// A Redis value is a stored format, which docs/formats.md lays out and the scripts
// also read. It starts with a head: the format, the state and the owner. An
// unfinished value goes on with three times, each six bytes of big-endian
// milliseconds: the TTL and the lease that it was written with, and its age at
// that moment. The rest is the data.
//
// The TTL less the key's PTTL is the time since the write by the server's
// clock, so a claim can be a plain SET, with no script to read that clock.
const (
	format          = 1
	stateUnfinished = 'u'
	stateDone       = 'd'

	headLen  = 2 + len(Record{}.Owner)
	timeLen  = 6
	timesLen = 3 * timeLen
)

type value struct {
	owner           [16]byte
	done            bool
	ttl, lease, age int64
	data            string
}

func appendHead(b []byte, state byte, owner [16]byte) []byte {
	return append(append(b, format, state), owner[:]...)
}

func encodeDone(owner [16]byte, data []byte) []byte {
	b := make([]byte, 0, headLen+len(data))
	return append(appendHead(b, stateDone, owner), data...)
}

func encodeUnfinished(w Write) []byte {
	b := make([]byte, 0, headLen+timesLen+len(w.Data))
	b = appendHead(b, stateUnfinished, w.Owner)
	for _, ms := range [...]int64{ttlMillis(w), millis(w.Lease), 0} {
		b = append(b, byte(ms>>40), byte(ms>>32), byte(ms>>24), byte(ms>>16), byte(ms>>8), byte(ms))
	}
	return append(b, w.Data...)
}

func parseValue(s string) (v value, ok bool) {
	if len(s) < headLen || s[0] != format {
		return v, false
	}
	copy(v.owner[:], s[2:])
	state, rest := s[1], s[headLen:]
	if state == stateDone {
		v.done, v.data = true, rest
		return v, true
	}
	if state != stateUnfinished || len(rest) < timesLen {
		return v, false
	}
	var times [3]int64
	for i := range timesLen {
		times[i/timeLen] = times[i/timeLen]<<8 | int64(rest[i])
	}
	v.ttl, v.lease, v.age, v.data = times[0], times[1], times[2], rest[timesLen:]
	return v, true
}

// record returns the value as a Record, given its key's PTTL.
func (v value) record(pttl int64) Record {
	r := Record{Owner: v.owner, Data: []byte(v.data), Done: v.done}
	if !v.done {
		passed := max(v.ttl-pttl, 0)
		r.Lease, r.Age = duration(v.lease-passed), duration(v.age+passed)
	}
	return r
}

func ttlMillis(w Write) int64 { return max(millis(w.TTL), 1) }

// millis rounds up, so that nothing lapses or expires early.
func millis(d time.Duration) int64 {
	if d <= 0 {
		return 0
	}
	return (d - 1).Milliseconds() + 1
}

func duration(ms int64) time.Duration {
	return time.Duration(min(max(ms, 0), math.MaxInt64/int64(time.Millisecond))) * time.Millisecond
}
