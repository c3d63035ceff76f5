package idempotency

import (
	"encoding/binary"
	"fmt"
	"time"
)

// This file is the stored format of a record's data and of the ids derived from
// a record's id. docs/formats.md describes it; a change needs a new version.

const recordVersion = 1

// The fronts of this package.
const (
	frontHTTP = "http"
	frontDo   = "do"
)

const (
	flagResult        = 1 << iota // a result follows; else what is known of a running attempt
	flagBound                     // a hash of the caller's credentials is present
	flagNotKept                   // the result is a status alone
	flagTransactional             // without a result, nothing happened
	flagGaveUp                    // the holder has ended, and no late result will come
	flagResolved                  // an operator wrote it: a final result, or else the mark of a freed key

	knownFlags = flagResolved<<1 - 1
)

// maxOperationBytes bounds the description that an unfinished record carries.
const maxOperationBytes = 256

// An identity is what a retry must share with the call that made the record.
type identity struct {
	endpoint [16]byte
	params   Digest
	caller   ID
}

// A record is the meaning of [Record.Data].
type record struct {
	flags byte
	front string
	identity
	time time.Time // of the claim or the result, by the writer's clock; decides nothing

	// While unfinished:
	ttl               time.Duration // for a result that an operator supplies
	horizon           time.Duration // the age from which the attempt can no longer take effect
	method, operation string

	// Once done:
	status     int
	meta, body []byte
}

func (r *record) has(flag byte) bool { return r.flags&flag != 0 }

// isFreed reports whether r is the mark that an operator's release passes through.
// It stands for no record at all.
func (r *record) isFreed() bool { return r.has(flagResolved) && !r.has(flagResult) }

func doneRecord(front string, who identity, res Result) record {
	rec := record{flags: flagResult, front: front, identity: who, status: max(res.Status, 0)}
	rec.time = time.UnixMilli(time.Now().UnixMilli())
	if res.NotKept {
		rec.flags |= flagNotKept
	} else {
		rec.meta, rec.body = res.Meta, res.Body
	}
	return rec
}

func (r *record) appendTo(b []byte) []byte {
	flags := r.flags &^ flagBound
	if !r.caller.IsZero() {
		flags |= flagBound
	}
	b = appendCounted(append(b, recordVersion, flags), r.front)
	b = append(append(b, r.endpoint[:]...), r.params[:]...)
	if flags&flagBound != 0 {
		b = append(b, r.caller[:]...)
	}
	b = binary.AppendUvarint(b, uint64(max(r.time.UnixMilli(), 0)))
	if r.has(flagResult) {
		b = binary.AppendUvarint(b, uint64(r.status))
		return append(appendCounted(b, r.meta), r.body...)
	}
	b = appendMillis(appendMillis(b, r.ttl), r.horizon)
	if r.method != "" {
		b = append(append(b, r.method...), ' ')
	}
	return append(b, r.operation[:min(len(r.operation), maxOperationBytes)]...)
}

// decodeRecord reads held.Data, of which the result keeps slices.
func decodeRecord(held Record) (record, error) {
	var rec record
	d := decoder{rest: held.Data}
	if version := d.byte(); !d.short && version != recordVersion {
		return rec, fmt.Errorf("%w: it has format %d, and this version reads format %d",
			ErrRecordUnreadable, version, recordVersion)
	}
	rec.flags = d.byte()
	rec.front = internFront(d.counted())
	copy(rec.endpoint[:], d.take(len(rec.endpoint)))
	copy(rec.params[:], d.take(len(rec.params)))
	if rec.has(flagBound) {
		copy(rec.caller[:], d.take(len(rec.caller)))
	}
	rec.time = time.UnixMilli(int64(d.uvarint()))
	if rec.has(flagResult) {
		rec.status = int(d.uvarint())
		rec.meta, rec.body = d.counted(), d.rest
	} else {
		rec.ttl = time.Duration(d.uvarint()) * time.Millisecond
		rec.horizon = time.Duration(d.uvarint()) * time.Millisecond
		rec.operation = clip(string(d.rest), maxOperationBytes)
	}
	if d.short || rec.flags&^knownFlags != 0 || rec.has(flagResult) != held.Done ||
		!held.Done && (rec.ttl <= 0 || rec.horizon <= 0) {
		return record{}, fmt.Errorf("%w: it is damaged", ErrRecordUnreadable)
	}
	return rec, nil
}

// internFront spares a replay one allocation.
func internFront(b []byte) string {
	if string(b) == frontHTTP {
		return frontHTTP
	}
	return string(b)
}

// callerID is salted with the record's id, so that records do not show which of
// them share credentials.
func callerID(id ID, caller *Digest) ID {
	return hashID("caller", string(id[:]), string(caller[:]))
}

// nestedID names the record of a call made, with the same key, by the holder of id.
func nestedID(id ID) ID { return hashID("nested", string(id[:]), "") }

// withdrawalID names the note that owner's claim on id had no effect.
func withdrawalID(id ID, owner Owner) ID {
	return hashID("withdrawn", string(id[:]), string(owner[:]))
}

// redirectID names the redirect that was given to one request under id.
func redirectID(id ID, who *identity) ID {
	return hashID("redirect", string(id[:]), string(who.endpoint[:])+string(who.params[:])+string(who.caller[:]))
}

func appendCounted[T string | []byte](b []byte, s T) []byte {
	return append(binary.AppendUvarint(b, uint64(len(s))), s...)
}

// appendMillis rounds up: a horizon must never shrink.
func appendMillis(b []byte, d time.Duration) []byte {
	return binary.AppendUvarint(b, uint64((d+time.Millisecond-1)/time.Millisecond))
}

// A decoder reads fields in turn. Once it has run short, they are all zero.
type decoder struct {
	rest  []byte
	short bool
}

func (d *decoder) take(n int) []byte {
	if n < 0 || n > len(d.rest) {
		d.rest, d.short = nil, true
		return nil
	}
	b := d.rest[:n:n]
	d.rest = d.rest[n:]
	return b
}

func (d *decoder) byte() byte {
	if b := d.take(1); b != nil {
		return b[0]
	}
	return 0
}

func (d *decoder) uvarint() uint64 {
	v, n := binary.Uvarint(d.rest)
	if n <= 0 {
		d.rest, d.short = nil, true
		return 0
	}
	d.rest = d.rest[n:]
	return v
}

func (d *decoder) counted() []byte {
	return d.take(int(min(d.uvarint(), uint64(len(d.rest))+1)))
}
