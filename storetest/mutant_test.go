package storetest_test

import (
	"bytes"
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/idempotency/idempotency"
)

// A mutant is a plain store with the one flaw that it names, or none.
type mutant struct {
	flaw string

	mu     sync.Mutex
	rows   map[idempotency.ID]row
	ahead  time.Duration
	frozen time.Time // if set, the clock moves only by advance
	buffer []byte
}

type row struct {
	idempotency.Record
	claimed, lapses, expires time.Time
}

func newMutant(flaw string) *mutant { return &mutant{flaw: flaw, rows: map[idempotency.ID]row{}} }

func (m *mutant) has(flaw string) bool { return m.flaw == flaw }

func (m *mutant) advance(d time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.ahead += d
}

// now has the coarsest resolution that the contract allows.
func (m *mutant) now() time.Time {
	now := cmp.Or(m.frozen, time.Now()).Add(m.ahead)
	if m.has("the clock counts seconds") {
		return now.Truncate(time.Second)
	}
	return now.Truncate(time.Millisecond)
}

func (m *mutant) key(id idempotency.ID) idempotency.ID {
	if m.has("ids ignore case") && id[1] == 'A' {
		id[1] = 'a'
	}
	return id
}

func (m *mutant) owns(r row, owner idempotency.Owner) bool {
	if m.has("owners end at a NUL") {
		a, _, _ := bytes.Cut(r.Owner[:], []byte{0})
		b, _, _ := bytes.Cut(owner[:], []byte{0})
		return bytes.Equal(a, b)
	}
	return r.Owner == owner
}

// load takes the lock, which the caller must release.
func (m *mutant) load(method string, id idempotency.ID) (r row, ok bool) {
	m.mu.Lock()
	r, ok = m.rows[m.key(id)]
	if m.has(method+" is not atomic") || ok && !m.now().Before(r.expires) && m.has(method+" is not atomic on an expired record") {
		m.pause()
	}
	return r, ok && (m.now().Before(r.expires) || m.has(method+" sees expired records"))
}

func (m *mutant) pause() {
	m.mu.Unlock()
	time.Sleep(100 * time.Microsecond)
	m.mu.Lock()
}

func (m *mutant) lapsed(r row) bool { return !m.now().Before(r.lapses) }

func (m *mutant) newRow(method string, w idempotency.Write) row {
	data := bytes.Clone(w.Data)
	switch m.flaw {
	case method + " keeps the caller's slice":
		data = w.Data
	case "data is cut at 1 MiB":
		data = data[:min(len(data), 1<<20)]
	case "data is text":
		data = bytes.ToValidUTF8(data, []byte("?"))
	case "TTLs round up to seconds":
		w.TTL = (w.TTL + time.Second - 1).Truncate(time.Second)
	case "TTLs round down to seconds":
		w.TTL = w.TTL.Truncate(time.Second)
	case "a TTL under a millisecond never ends":
		w.TTL = cmp.Or(w.TTL.Truncate(time.Millisecond), time.Hour)
	case "leases round to seconds":
		w.Lease = w.Lease.Round(time.Second)
	case "a zero lease means the default":
		w.Lease = cmp.Or(w.Lease, time.Minute)
	case "milliseconds overflow an int32":
		w.TTL = time.Duration(int32(w.TTL.Milliseconds())) * time.Millisecond
	case "TTLs stop at a week":
		w.TTL = min(w.TTL, 7*24*time.Hour)
	case "records end with their lease":
		w.TTL = w.Lease
	}
	now := m.now()
	return row{idempotency.Record{ID: w.ID, Owner: w.Owner, Data: data, Done: method == "Finish"}, now, now.Add(w.Lease), now.Add(w.TTL)}
}

func (m *mutant) save(r row) { m.rows[m.key(r.ID)] = r }

func (m *mutant) record(method string, r row) idempotency.Record {
	out := r.Record
	switch m.flaw {
	case method + " returns the store's slice":
	case "reads share a buffer":
		m.buffer = append(m.buffer[:0], r.Data...)
		out.Data = m.buffer
	case method + " returns no data":
		out.Data = nil
	default:
		out.Data = bytes.Clone(r.Data)
	}
	if !r.Done || m.has("done records have an age") {
		out.Age = m.now().Sub(r.claimed)
	}
	if !r.Done || m.has("done records have a lease") {
		out.Lease = r.lapses.Sub(m.now())
	}
	if !m.has("lapsed leases are negative") {
		out.Lease = max(out.Lease, 0)
	}
	return out
}

func (m *mutant) Claim(ctx context.Context, w idempotency.Write) (idempotency.Record, bool, error) {
	if err := ctx.Err(); err != nil {
		if m.has("Claim hangs past its context") {
			time.Sleep(time.Hour)
		}
		return idempotency.Record{}, false, err
	}
	r, ok := m.load("Claim", w.ID)
	defer m.mu.Unlock()
	own := ok && m.owns(r, w.Owner) && (!r.Done || m.has("Claim wins over its own result"))
	switch {
	case !ok, own && m.has("a repeated Claim writes again"), !own && !r.Done && m.lapsed(r) && m.has("Claim takes a lapsed record"):
		m.save(m.newRow("Claim", w))
	case own && !m.has("a repeated Claim loses"):
	default:
		if m.has("a lost Claim moves the expiry") {
			r.expires = m.now().Add(w.TTL)
			m.save(r)
		}
		if m.has("a lost Claim reads in a second step") {
			m.pause()
			r = m.rows[w.ID]
		}
		return m.record("Claim", r), false, nil
	}
	return idempotency.Record{}, true, nil
}

func (m *mutant) Renew(_ context.Context, w idempotency.Write) error {
	old, ok := m.load("Renew", w.ID)
	defer m.mu.Unlock()
	switch {
	case !ok && m.has("Renew creates a record"):
	case !ok,
		old.Done && !m.has("Renew reopens a done record"),
		!m.owns(old, w.Owner) && !m.has("Renew ignores the owner"),
		m.lapsed(old) && m.has("Renew refuses a lapsed lease"):
		return idempotency.ErrNotOwner
	}
	r := m.newRow("Renew", w)
	if !m.has("Renew resets the age") {
		r.claimed = old.claimed
	}
	switch m.flaw {
	case "Renew keeps the data":
		r.Data = old.Data
	case "Renew keeps the lease":
		r.lapses = old.lapses
	case "Renew never shortens the expiry":
		r.expires = slices.MaxFunc([]time.Time{r.expires, old.expires}, time.Time.Compare)
	case "Renew never lengthens the expiry":
		r.expires = slices.MinFunc([]time.Time{r.expires, old.expires}, time.Time.Compare)
	}
	m.save(r)
	return nil
}

func (m *mutant) Finish(ctx context.Context, w idempotency.Write) error {
	if m.has("Finish gives up in silence") && ctx.Err() != nil {
		return nil
	}
	old, ok := m.load("Finish", w.ID)
	defer m.mu.Unlock()
	r := m.newRow("Finish", w)
	switch {
	case !ok && m.has("Finish needs a record"):
		return idempotency.ErrNotOwner
	case !ok:
	case old.Done && m.has("Finish accepts another's result"):
		return nil
	case !m.owns(old, w.Owner) && !m.has("Finish ignores the owner"),
		old.Done && m.has("a repeated Finish fails"),
		m.lapsed(old) && m.has("Finish refuses a lapsed lease"):
		return idempotency.ErrNotOwner
	case old.Done && m.has("a repeated Finish moves the expiry"):
		r.Data = old.Data
	case old.Done && !m.has("a repeated Finish overwrites"):
		return nil
	case m.has("Finish keeps the expiry"):
		r.expires = old.expires
	case m.has("Finish deletes, then inserts"):
		delete(m.rows, w.ID)
		m.pause()
	}
	m.save(r)
	return nil
}

func (m *mutant) TakeOver(_ context.Context, from idempotency.Owner, w idempotency.Write) error {
	old, ok := m.load("TakeOver", w.ID)
	defer m.mu.Unlock()
	switch {
	case !ok && m.has("TakeOver creates a record"):
	case !ok, old.Done && !m.has("TakeOver replaces a result"):
		return idempotency.ErrNotOwner
	case m.owns(old, w.Owner) && !old.Done && !m.has("a repeated TakeOver fails"):
		return nil
	case !m.owns(old, from) && !m.has("TakeOver ignores from"),
		!old.Done && !m.lapsed(old) && !m.has("TakeOver ignores the lease"):
		return idempotency.ErrNotOwner
	}
	r := m.newRow("TakeOver", w)
	switch m.flaw {
	case "TakeOver keeps the age":
		r.claimed = old.claimed
	case "TakeOver keeps the expiry":
		r.expires = old.expires
	}
	m.save(r)
	return nil
}

func (m *mutant) Replace(_ context.Context, read idempotency.Record, w idempotency.Write, done bool) error {
	old, ok := m.load("Replace", w.ID)
	defer m.mu.Unlock()
	repeat := ok && (m.owns(old, w.Owner) || m.has("Replace takes another's record for a repeat")) &&
		(old.Done == done || m.has("Replace takes another state for a repeat")) &&
		(bytes.Equal(old.Data, w.Data) || m.has("Replace takes other data for a repeat"))
	sameData := bytes.Equal(old.Data, read.Data) || m.has("Replace ignores the data") ||
		m.has("Replace compares only the start of the data") && bytes.HasPrefix(old.Data, read.Data)
	switch {
	case !ok && m.has("Replace creates a record"):
	case repeat && m.has("a repeated Replace writes again"):
	case repeat && !m.has("a repeated Replace fails"):
		return nil
	case !ok, !sameData,
		!m.owns(old, read.Owner) && !m.has("Replace ignores the owner"),
		old.Done != read.Done && !m.has("Replace ignores the state"),
		!old.Done && !m.lapsed(old) && !m.has("Replace ignores the lease"),
		old.Done && !m.lapsed(old) && m.has("Replace sees a lease on a result"):
		return idempotency.ErrNotOwner
	}
	if !m.has("Replace grants a lease") {
		w.Lease = 0
	}
	r := m.newRow("Replace", w)
	r.Done = done
	if !old.Done && !m.has("Replace resets the age") || m.has("Replace gives a reopened record an age") {
		r.claimed = old.claimed
	}
	keepsLater := old.Done || !done || m.has("Replace keeps a claim's expiry for its result")
	switch {
	case m.has("Replace never lengthens the expiry") && keepsLater:
		r.expires = old.expires
	case m.has("Replace shortens the expiry of a result") && old.Done,
		m.has("Replace shortens the expiry of an unfinished record") && !old.Done:
	case keepsLater && old.expires.After(r.expires):
		r.expires = old.expires
	}
	if m.has("Replace deletes, then inserts") {
		delete(m.rows, w.ID)
		m.pause()
	}
	m.save(r)
	return nil
}

func (m *mutant) remove(method string, id idempotency.ID, owner idempotency.Owner) error {
	r, ok := m.load(method, id)
	defer m.mu.Unlock()
	if ok && !m.has(method+" does nothing") &&
		(m.owns(r, owner) || m.has(method+" ignores the owner")) &&
		(r.Done == (method == "Forget") || m.has(method+" ignores the state")) {
		delete(m.rows, m.key(id))
	}
	if !ok && m.has(method+" fails on an absent record") {
		return idempotency.ErrNotFound
	}
	return nil
}

func (m *mutant) Release(_ context.Context, id idempotency.ID, owner idempotency.Owner) error {
	return m.remove("Release", id, owner)
}

func (m *mutant) Forget(_ context.Context, id idempotency.ID, owner idempotency.Owner) error {
	return m.remove("Forget", id, owner)
}

func (m *mutant) Get(ctx context.Context, id idempotency.ID) (idempotency.Record, error) {
	r, ok := m.load("Get", id)
	defer m.mu.Unlock()
	if !ok || len(r.Data) == 0 && m.has("empty data means absent") || ctx.Err() != nil && m.has("Get calls a failure absent") {
		return idempotency.Record{}, idempotency.ErrNotFound
	}
	return m.record("Get", r), nil
}

func (m *mutant) ListUnfinished(_ context.Context, cursor string, limit int) (page []idempotency.Record, next string, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	order := func(r row) string {
		if m.has("List pages by expiry") {
			return r.expires.UTC().Format("20060102150405.000") + string(r.ID[:])
		}
		return string(r.ID[:])
	}
	rows := slices.DeleteFunc(slices.Collect(maps.Values(m.rows)), func(r row) bool {
		return r.Done && !m.has("List shows done records") ||
			!m.now().Before(r.expires) && !m.has("List sees expired records") ||
			m.lapsed(r) && m.has("List hides lapsed records") ||
			order(r) <= cursor && !m.has("List pages by offset")
	})
	slices.SortFunc(rows, func(a, b row) int { return strings.Compare(order(a), order(b)) })

	offset, _ := strconv.Atoi(cursor)
	if m.has("List pages by offset") {
		rows = rows[min(offset, len(rows)):]
	}
	for _, r := range rows[:min(limit, len(rows))] {
		page = append(page, m.record("List", r))
	}
	switch {
	case m.has("List never ends"):
		next = "\xff"
	case len(rows) <= limit, m.has("List stops after one page"):
	case m.has("List pages by offset"):
		next = strconv.Itoa(offset + limit)
	case m.has("List skips a record between pages"):
		next = order(rows[limit])
	default:
		next = order(rows[limit-1])
	}
	return page, next, nil
}
