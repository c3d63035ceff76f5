package idempotency

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"strings"

	"github.com/redis/go-redis/v9"
)

// redisMaxScan is the most keys that one page of a listing asks SCAN for.
const redisMaxScan = 1000

// ListUnfinished implements [Store]. It scans the keys of each master in turn,
// about limit of them and at most a thousand for a page, so most pages are short
// or empty. If a master restarts or is replaced meanwhile, the listing starts
// over; a key that a Cluster moves to another master meanwhile can be missed.
func (s *RedisStore) ListUnfinished(ctx context.Context, cursor string, limit int) (page []Record, next string, err error) {
	at, err := parseRedisCursor(cursor)
	if err != nil {
		return nil, "", err
	}
	type result struct {
		page []Record
		next redisCursor
	}
	got, err := redisChore(ctx, s.conn, func(ctx context.Context) (result, error) {
		ids, next, err := s.scan(ctx, at, min(max(limit, 1), redisMaxScan))
		if err != nil {
			return result{}, err
		}
		page, err := s.getUnfinished(ctx, ids)
		return result{page, next}, err
	})
	if err != nil {
		return nil, "", redisError(s.prefix, err)
	}
	return got.page, got.next.String(), nil
}

// A redisCursor is a place in a listing; the zero value is its start and its
// end. A SCAN cursor means nothing to another process, hence the checksums.
type redisCursor struct {
	masters uint32 // checksum of the masters' names
	index   uint32 // which of them is being scanned
	run     uint32 // checksum of its run_id, unless scan is zero
	scan    uint64
}

const redisCursorFormat = "%x-%x-%x-%x"

func (c redisCursor) String() string {
	if c == (redisCursor{}) {
		return ""
	}
	return fmt.Sprintf(redisCursorFormat, c.masters, c.index, c.run, c.scan)
}

func parseRedisCursor(s string) (c redisCursor, _ error) {
	if s == "" {
		return c, nil
	}
	if _, err := fmt.Sscanf(s, redisCursorFormat, &c.masters, &c.index, &c.run, &c.scan); err != nil || c.String() != s {
		return c, fmt.Errorf("idempotency: %.64q is not a cursor of a Redis store", s)
	}
	return c, nil
}

// scan returns the ids of the next keys, and the place after them.
func (s *RedisStore) scan(ctx context.Context, at redisCursor, count int) ([]ID, redisCursor, error) {
	masters, err := s.conn.masters(ctx)
	if err != nil {
		return nil, at, err
	}
	var names uint32
	for _, m := range masters {
		names = crc32.Update(names, crc32.IEEETable, []byte(m.name+" "))
	}
	if at.masters != names || uint64(at.index) >= uint64(len(masters)) {
		at = redisCursor{masters: names}
	}

	// A pipeline has one connection, so one process answers both. A server that
	// denies INFO is taken to be the same throughout.
	pipe := masters[at.index].client.Pipeline()
	scan := pipe.Scan(ctx, at.scan, redisGlobEscaper.Replace(s.prefix)+strings.Repeat("?", 2*len(ID{})), int64(count))
	info := pipe.Info(ctx, "server")
	if _, err := pipe.Exec(ctx); err != nil && (scan.Err() != nil || !redisRefused(info.Err())) {
		return nil, at, err
	}
	run := crc32.ChecksumIEEE([]byte(redisInfoField(info.Val(), "run_id")))
	if at.scan != 0 && at.run != run {
		return nil, redisCursor{masters: names, index: at.index, run: run}, nil
	}

	var keys []string
	keys, at.scan = scan.Val()
	at.run = run
	if at.scan == 0 {
		if at.index++; int(at.index) == len(masters) {
			at = redisCursor{}
		}
	}
	ids := make([]ID, 0, len(keys))
	for _, key := range keys {
		if id, err := ParseID(strings.TrimPrefix(key, s.prefix)); err == nil && s.key(id) == key {
			ids = append(ids, id)
		}
	}
	return ids, at, nil
}

var redisGlobEscaper = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, `]`, `\]`)

// redisRefused reports whether err is a server's answer, not a failure to get one.
func redisRefused(err error) bool { return redisSaid(err, "") }

// getUnfinished returns the records under ids that are not done.
func (s *RedisStore) getUnfinished(ctx context.Context, ids []ID) ([]Record, error) {
	if len(ids) == 0 {
		// A replica answers SCAN, but not a script: its "nothing" is not believed.
		if err := s.conn.run(ctx, redisGetUnfinished, s.key(ID{})).Err(); redisSaid(err, redisReadOnly) {
			return nil, err
		}
		return nil, ctx.Err()
	}
	replies := make([]*redis.Cmd, len(ids))
	for i, id := range ids {
		replies[i] = redis.NewCmd(ctx, redisGetUnfinished.command(true, s.key(id))...)
	}
	s.conn.flush(ctx, replies)

	var again []*redis.Cmd
	for i, id := range ids {
		if redisNoScript(replies[i]) {
			replies[i] = redis.NewCmd(ctx, redisGetUnfinished.command(false, s.key(id))...)
			again = append(again, replies[i])
		}
	}
	if len(again) > 0 {
		s.conn.flush(ctx, again)
	}

	var page []Record
	for i, id := range ids {
		switch r, err := readRedisRecord(id, s.key(id), replies[i]); {
		case err == nil:
			page = append(page, r)
		case errors.Is(err, ErrRecordUnreadable):
			page = append(page, Record{ID: id})
		case !errors.Is(err, ErrNotFound):
			return nil, cmp.Or(replies[i].Err(), err)
		}
	}
	return page, nil
}
