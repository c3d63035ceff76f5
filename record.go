package idempotency

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/idempotency/idempotency/internal/counted"
)

// This file is the stored format of a record's data. docs/formats.md describes it;
// a change needs a new version.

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
	b = counted.Append(append(b, recordVersion, flags), r.front)
	b = append(append(b, r.endpoint[:]...), r.params[:]...)
	if flags&flagBound != 0 {
		b = append(b, r.caller[:]...)
	}
	b = binary.AppendUvarint(b, uint64(max(r.time.UnixMilli(), 0)))
	if r.has(flagResult) {
		b = binary.AppendUvarint(b, uint64(r.status))
		return append(counted.Append(b, r.meta), r.body...)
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
	d := counted.Reader{Rest: held.Data}
	if version := d.Byte(); !d.Short && version != recordVersion {
		return rec, fmt.Errorf("%w: it has format %d, and this version reads format %d",
			ErrRecordUnreadable, version, recordVersion)
	}
	rec.flags = d.Byte()
	rec.front = internFront(d.Counted())
	copy(rec.endpoint[:], d.Take(len(rec.endpoint)))
	copy(rec.params[:], d.Take(len(rec.params)))
	if rec.has(flagBound) {
		copy(rec.caller[:], d.Take(len(rec.caller)))
	}
	rec.time = time.UnixMilli(int64(d.Uvarint()))
	if rec.has(flagResult) {
		rec.status = int(d.Uvarint())
		rec.meta, rec.body = d.Counted(), d.Rest
	} else {
		rec.ttl = time.Duration(d.Uvarint()) * time.Millisecond
		rec.horizon = time.Duration(d.Uvarint()) * time.Millisecond
		rec.operation = clip(string(d.Rest), maxOperationBytes)
	}
	if d.Short || rec.flags&^knownFlags != 0 || rec.has(flagResult) != held.Done ||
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

// appendMillis rounds up: a horizon must never shrink.
func appendMillis(b []byte, d time.Duration) []byte {
	return binary.AppendUvarint(b, uint64((d+time.Millisecond-1)/time.Millisecond))
}
