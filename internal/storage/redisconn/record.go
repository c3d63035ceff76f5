package redisconn

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"strconv"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/idempotency/idempotency/internal/effect"
)

// Key returns the key of the record with an id.
func Key(prefix string, id [16]byte) string {
	var digits [2 * len(id)]byte
	hex.Encode(digits[:], id[:])
	return prefix + string(digits[:])
}

// claimOnce sends a claim. Its error wraps [effect.ErrNotSent] if that has not left this process, and never will.
func (c *Conn) claimOnce(ctx context.Context, key string, w Write, p *pass) (held Record, claimed bool, err error) {
	arg, ttl := any(encodeUnfinished(w)), &claimTTL{millis: ttlMillis(w)}
	trips := int32(0)
	defer func() {
		held.Resent = !held.Done && ttl.sent.Load() > trips
		if err != nil && ttl.void() {
			err = fmt.Errorf("%w: %w", effect.ErrNotSent, err)
		}
	}()
	if !c.noSetNXGet.Load() {
		trips++
		reply := c.do(ctx, p, key, "set", key, arg, "px", ttl, "nx", "get")
		old, err := reply.Text()
		switch {
		case err == nil:
			v, ok := parseValue(old)
			switch {
			case !ok:
				return Record{}, false, errForeign
			case v.done:
				return v.record(0), false, nil
			case v.owner == w.Owner: // the client sent the claim twice
				return Record{}, true, nil
			}
		case errors.Is(err, redis.Nil):
			return Record{}, true, nil
		case redis.HasErrorPrefix(err, "syntax error"):
			c.noSetNXGet.Store(true)
		case !IsFull(err): // a full server refuses SET even if the key exists
			return Record{}, false, err
		}
	}

	trips++
	// A mark, and the record that tells of a loss, cannot wait for room: only their guard knows of them.
	held, found, err := readRecord(c.run(ctx, p, claimScript, key, arg, ttl, isRestoring(ctx)))
	if err == nil && (!found || !held.Done && held.Owner == w.Owner) {
		return Record{}, true, nil
	}
	return held, false, err
}

// A claimTTL is a claim's TTL as an argument, which notes each time go-redis writes
// it out. No error can tell that: the client reports only the last of its tries.
type claimTTL struct {
	millis int64
	sent   atomic.Int32 // negative once void
}

// void reports whether the claim was never written, and then keeps it from taking
// effect: a worker that its caller has left may yet get a connection.
func (t *claimTTL) void() bool { return t.sent.CompareAndSwap(0, math.MinInt32) }

// MarshalBinary gives a void claim a TTL that Redis refuses. An error here would
// fail the rest of its pipeline too.
func (t *claimTTL) MarshalBinary() ([]byte, error) {
	if t.sent.Add(1) < 0 {
		return []byte("0"), nil
	}
	return strconv.AppendInt(nil, t.millis, 10), nil
}

// String is for hooks that print commands.
func (t *claimTTL) String() string { return strconv.FormatInt(t.millis, 10) + "ms" }

// Renew replaces w.Owner's unfinished record, and reports whether there was one.
func (c *Conn) Renew(ctx context.Context, key string, w Write) (bool, error) {
	return c.write(ctx, renewScript, key, encodeUnfinished(w), ttlMillis(w))
}

// Finish stores w as done. It reports false if the key holds another's record.
func (c *Conn) Finish(ctx context.Context, key string, w Write) (bool, error) {
	return c.write(ctx, finishScript, key, encodeDone(w.Owner, w.Data), ttlMillis(w))
}

func (c *Conn) takeOverOnce(ctx context.Context, key string, from [16]byte, w Write, p *pass) (bool, error) {
	answer, err := c.run(ctx, p, takeOverScript, key, encodeUnfinished(w), ttlMillis(w), appendHead(nil, stateUnfinished, from)).Int64()
	return answer != 0, err
}

// Replace swaps old for w, unless old has changed or its lease is running. It reports
// whether the key now holds w.
func (c *Conn) Replace(ctx context.Context, key string, old Record, w Write, done bool) (bool, error) {
	var value []byte
	if done {
		value = encodeDone(w.Owner, w.Data)
	} else {
		w.Lease = 0
		value = encodeUnfinished(w)
	}
	state := byte(stateUnfinished)
	if old.Done {
		state = stateDone
	}
	return c.write(ctx, replaceScript, key, value, ttlMillis(w), append(appendHead(nil, state, old.Owner), old.Data...))
}

// Release deletes owner's unfinished record, and leaves any other.
func (c *Conn) Release(ctx context.Context, key string, owner [16]byte) (bool, error) {
	return c.write(ctx, deleteScript, key, appendHead(nil, stateUnfinished, owner))
}

// Forget deletes owner's done record, and leaves any other.
func (c *Conn) Forget(ctx context.Context, key string, owner [16]byte) (bool, error) {
	return c.write(ctx, deleteScript, key, appendHead(nil, stateDone, owner))
}

func (c *Conn) read(ctx context.Context, key string, p *pass) (_ Record, found bool, _ error) {
	return readRecord(c.run(ctx, p, getScript, key))
}

func (c *Conn) write(ctx context.Context, s script, key string, args ...any) (accepted bool, _ error) {
	answer, err := c.run(ctx, nil, s, key, args...).Int64()
	return answer != 0, err
}

// readRecord reads a script's reply: a value and its PTTL, or an empty list.
func readRecord(reply *redis.Cmd) (_ Record, found bool, _ error) {
	parts, err := reply.Slice()
	if err != nil || len(parts) == 0 {
		return Record{}, false, err
	}
	text, _ := parts[0].(string)
	left, isInt := parts[len(parts)-1].(int64)
	v, ok := parseValue(text)
	if !ok || !isInt {
		return Record{}, false, errForeign
	}
	return v.record(left), true, nil
}
