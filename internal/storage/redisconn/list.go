package redisconn

import (
	"context"
	"encoding/hex"
	"fmt"
	"hash/crc32"
	"strings"

	"github.com/redis/go-redis/v9"
)

// maxScan is the most keys that one page of a listing asks SCAN for.
const maxScan = 1000

// A Listed is a record and its id. The record is zero if it cannot be read.
type Listed struct {
	ID [16]byte
	Record
}

// ListUnfinished scans about limit keys of one master, and returns the records
// among them that are not done, and the place to go on from.
func (c *Conn) ListUnfinished(ctx context.Context, prefix string, at Cursor, limit int) ([]Listed, Cursor, error) {
	type result struct {
		page []Listed
		next Cursor
	}
	got, err := callInBackground(ctx, c, func(ctx context.Context) (result, error) {
		ids, next, err := c.scan(ctx, prefix, at, min(max(limit, 1), maxScan))
		if err != nil {
			return result{}, err
		}
		page, err := c.getUnfinished(ctx, prefix, ids)
		return result{page, next}, err
	})
	return got.page, got.next, err
}

// A Cursor is a place in a listing; the zero value is its start and its
// end. A SCAN cursor means nothing to another process, hence the checksums.
type Cursor struct {
	masters uint32 // checksum of the masters' names
	index   uint32 // which of them is being scanned
	run     uint32 // checksum of its run_id, unless scan is zero
	scan    uint64
}

const cursorFormat = "%x-%x-%x-%x"

func (c Cursor) String() string {
	if c == (Cursor{}) {
		return ""
	}
	return fmt.Sprintf(cursorFormat, c.masters, c.index, c.run, c.scan)
}

// ParseCursor reads what [Cursor.String] wrote.
func ParseCursor(s string) (c Cursor, _ error) {
	if s == "" {
		return c, nil
	}
	if _, err := fmt.Sscanf(s, cursorFormat, &c.masters, &c.index, &c.run, &c.scan); err != nil || c.String() != s {
		return c, fmt.Errorf("%.64q is not a cursor of a Redis store", s)
	}
	return c, nil
}

// scan returns the ids of the next keys, and the place after them.
func (c *Conn) scan(ctx context.Context, prefix string, at Cursor, count int) ([][16]byte, Cursor, error) {
	masters, err := c.masters(ctx)
	if err != nil {
		return nil, at, err
	}
	var names uint32
	for _, m := range masters {
		names = crc32.Update(names, crc32.IEEETable, []byte(m.name+" "))
	}
	if at.masters != names || uint64(at.index) >= uint64(len(masters)) {
		at = Cursor{masters: names}
	}

	// A pipeline has one connection, so one process answers both. A server that
	// denies INFO is taken to be the same throughout.
	pipe := masters[at.index].client.Pipeline()
	scan := pipe.Scan(ctx, at.scan, globEscaper.Replace(prefix)+strings.Repeat("?", 2*len(Listed{}.ID)), int64(count))
	info := pipe.Info(ctx, "server")
	if _, err := pipe.Exec(ctx); err != nil && (scan.Err() != nil || !isRefusal(info.Err())) {
		return nil, at, err
	}
	run := crc32.ChecksumIEEE([]byte(infoField(info.Val(), "run_id")))
	if at.scan != 0 && at.run != run {
		return nil, Cursor{masters: names, index: at.index, run: run}, nil
	}

	var keys []string
	keys, at.scan = scan.Val()
	at.run = run
	if at.scan == 0 {
		if at.index++; int(at.index) == len(masters) {
			at = Cursor{}
		}
	}
	ids := make([][16]byte, 0, len(keys))
	for _, key := range keys {
		id, err := hex.DecodeString(strings.TrimPrefix(key, prefix))
		if err == nil && len(id) == len(Listed{}.ID) && Key(prefix, [16]byte(id)) == key {
			ids = append(ids, [16]byte(id))
		}
	}
	return ids, at, nil
}

var globEscaper = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`, `]`, `\]`)

// getUnfinished returns the records under ids that are not done.
func (c *Conn) getUnfinished(ctx context.Context, prefix string, ids [][16]byte) ([]Listed, error) {
	if len(ids) == 0 {
		// A replica answers SCAN, but not a script: its "nothing" is not believed.
		if err := c.run(ctx, nil, getUnfinishedScript, Key(prefix, [16]byte{})).Err(); IsReplica(err) {
			return nil, err
		}
		return nil, ctx.Err()
	}
	replies := make([]*redis.Cmd, len(ids))
	for i, id := range ids {
		replies[i] = redis.NewCmd(ctx, getUnfinishedScript.command(true, Key(prefix, id))...)
	}
	c.send(ctx, replies)

	var again []*redis.Cmd
	for i, id := range ids {
		if isNoScript(replies[i]) {
			replies[i] = redis.NewCmd(ctx, getUnfinishedScript.command(false, Key(prefix, id))...)
			again = append(again, replies[i])
		}
	}
	if len(again) > 0 {
		c.send(ctx, again)
	}

	var page []Listed
	for i, id := range ids {
		switch r, found, err := readRecord(replies[i]); {
		case found, IsUnreadable(err):
			page = append(page, Listed{id, r})
		case err != nil:
			return nil, err
		}
	}
	return page, nil
}
