package idempotency

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/idempotency/idempotency/internal/storage/counted"
)

// This file is the stored format of a record's data. docs/formats.md describes it;
// a change needs a new version.

// A record is written in format 1 unless it needs more. Format 2 has a kind after its
// version, and a plain one has a second byte of flags.
const (
	format1, format2 = 1, 2

	kindPlain  = 0
	sealedMark = "\x02\x01" // format 2, of the kind that holds another record
)

// The fronts of this package.
const (
	frontHTTP = "http"
	frontDo   = "do"
	frontStep = "step"
)

const (
	flagResult        = 1 << iota // a result follows; else what is known of a running attempt
	flagBound                     // a hash of the caller's credentials is present
	flagNotKept                   // the result is a status alone
	flagTransactional             // without a result, nothing happened
	flagGaveUp                    // the holder has ended, and no late result will come
	flagResolved                  // an operator wrote it: a final result, or else the mark of a freed key
)

// The flags of format 2.
const (
	flagWindow   = 1 << (8 + iota) // a window follows; with a result, steps or earlier attempts lie behind it
	flagStep                       // which step this is follows
	flagHalted                     // it cannot be resumed, as the code no longer fits its steps
	flagReopened                   // an operator has said that it did not happen

	knownFlags = flagResolved<<1 - 1 | flagWindow | flagStep | flagHalted | flagReopened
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
	flags uint16
	front string
	identity
	time time.Time // of the claim or the result, by the writer's clock; decides nothing

	window *window // of a resumable call
	step   *stepRef

	// While unfinished:
	ttl               time.Duration // for a result that an operator supplies
	horizon           time.Duration // the age from which the attempt can no longer take effect
	method, operation string

	// Once done:
	status     int
	meta, body []byte
}

func (r *record) has(flag uint16) bool { return r.flags&flag != 0 }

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
	flags := r.flags &^ (flagBound | flagWindow | flagStep)
	if !r.caller.IsZero() {
		flags |= flagBound
	}
	if r.window != nil {
		flags |= flagWindow
	}
	if r.step != nil {
		flags |= flagStep
	}
	if flags <= 0xff {
		b = append(b, format1, byte(flags))
	} else {
		b = append(b, format2, kindPlain, byte(flags), byte(flags>>8))
	}
	b = counted.Append(b, r.front)
	b = append(append(b, r.endpoint[:]...), r.params[:]...)
	if flags&flagBound != 0 {
		b = append(b, r.caller[:]...)
	}
	b = binary.AppendUvarint(b, uint64(max(r.time.UnixMilli(), 0)))
	if w := r.window; w != nil {
		b = binary.AppendUvarint(append(b, w.use[:]...), uint64(max(w.opened.UnixMilli(), 0)))
		b = appendMillis(appendMillis(appendMillis(appendMillis(b, w.elapsed), w.length), w.life), w.timeout)
	}
	if s := r.step; s != nil {
		b = counted.Append(binary.AppendUvarint(append(b, s.parent[:]...), uint64(s.position)), s.name)
	}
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
	switch version := d.Byte(); {
	case d.Short || version == format1:
		rec.flags = uint16(d.Byte())
	case version != format2:
		return rec, fmt.Errorf("%w: it has format %d, and this version reads formats 1 and 2", ErrRecordUnreadable, version)
	case bytes.HasPrefix(held.Data, []byte(sealedMark)):
		return rec, fmt.Errorf("%w: it is sealed, and either its key is not in the keyring or it was changed", ErrRecordUnreadable)
	case d.Byte() != kindPlain:
		return rec, fmt.Errorf("%w: it is of a kind that this version cannot read", ErrRecordUnreadable)
	default:
		rec.flags = uint16(d.Byte()) | uint16(d.Byte())<<8
	}
	rec.front = internFront(d.Counted())
	copy(rec.endpoint[:], d.Take(len(rec.endpoint)))
	copy(rec.params[:], d.Take(len(rec.params)))
	if rec.has(flagBound) {
		copy(rec.caller[:], d.Take(len(rec.caller)))
	}
	rec.time = time.UnixMilli(int64(d.Uvarint()))
	if rec.has(flagWindow) {
		w := new(window)
		copy(w.use[:], d.Take(len(w.use)))
		w.opened = time.UnixMilli(int64(d.Uvarint()))
		w.elapsed, w.length, w.life, w.timeout = readMillis(&d), readMillis(&d), readMillis(&d), readMillis(&d)
		rec.window = w
	}
	if rec.has(flagStep) {
		s := new(stepRef)
		copy(s.parent[:], d.Take(len(s.parent)))
		s.position, s.name = int(min(d.Uvarint(), maxSteps+1)), clip(string(d.Counted()), maxOperationBytes)
		rec.step = s
	}
	if rec.has(flagResult) {
		rec.status = int(d.Uvarint())
		rec.meta, rec.body = d.Counted(), d.Rest
	} else {
		rec.ttl, rec.horizon = readMillis(&d), readMillis(&d)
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

func readMillis(d *counted.Reader) time.Duration {
	return time.Duration(d.Uvarint()) * time.Millisecond
}

// appendMillis rounds up: a horizon must never shrink.
func appendMillis(b []byte, d time.Duration) []byte {
	return binary.AppendUvarint(b, uint64((d+time.Millisecond-1)/time.Millisecond))
}
