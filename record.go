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

// Only format 3 is written. An instance that cannot read a record refuses its key, so
// old and new ones can share a store during an upgrade.
const (
	format1, format2, format3 = 1, 2, 3

	kindPlain  = 0          // the second byte of format 2
	sealedMark = "\x02\x01" // begins the envelope around a sealed record of any format
)

// The fronts of this package.
const (
	frontHTTP = "http"
	frontDo   = "do"
	frontStep = "step"
)

type recordFlags uint32

const (
	flagResult        recordFlags = 1 << iota // a result follows; else what is known of a running attempt
	flagBound                                 // a hash of the caller's credentials is present
	flagNotKept                               // the result is a status alone
	flagTransactional                         // without a result, nothing happened
	flagGaveUp                                // the attempt has ended, and no late result will come
	flagResolved                              // an operator wrote it: a final result, or else the mark of a freed key
	_
	_

	// Since format 2:
	flagWindow   // a window follows; with a result, steps or earlier attempts lie behind it
	flagStep     // which step this is follows
	flagHalted   // it cannot be resumed, as the code no longer fits its steps
	flagReopened // an operator has said that it did not happen

	// Since format 3:
	flagDelivered    // the result has reached its caller
	flagFormerCaller // as in binding
	flagKeysFromUse  // as in window
	flagLost         // as in identity
	flagFailedWork   // the result is a failure, and took, horizon and work follow

	flagsOfFormat1 = flagResolved<<1 - 1
	flagsOfFormat2 = flagsOfFormat1 | flagWindow | flagStep | flagHalted | flagReopened
	flagsOfFormat3 = flagsOfFormat2 | flagDelivered | flagFormerCaller | flagKeysFromUse | flagLost | flagFailedWork
)

// What an unfinished record says of its work is bounded.
const (
	maxOperationBytes = 256
	maxNameBytes      = 1 << 10 // of a scope, a key or an API
	maxArgumentBytes  = 4 << 10
	maxFailureBytes   = 1 << 10
)

// An identity is what a retry must share with the call that made the record.
type identity struct {
	endpoint [16]byte
	params   Digest
	caller   binding

	// lost says that the rest is not known, as the store lost the record. Nobody gets its result.
	lost bool
}

// A record is the meaning of [Record.Data].
type record struct {
	format uint8 // that it was read from
	flags  recordFlags
	front  string
	identity
	time time.Time     // of the claim or the result, by the writer's clock; decides nothing
	ttl  time.Duration // of a result; zero in a result of format 1 or 2

	window *window // of a resumable call
	step   *stepRef

	// While unfinished. With flagFailedWork a result has horizon, counted from time, and work too:
	horizon           time.Duration // the age from which the attempt can no longer take effect
	method, operation string
	work              Work
	told              notice
	freed             Owner // in the mark of a freed key: the attempt that it stands in place of

	took time.Duration // with flagFailedWork, from the claim to the result

	// The result or, while unfinished, the start of the failure that made it unknown:
	status     int
	meta, body []byte

	// revision counts the changes of a result's flags. Without it a result could become
	// what it once was, and a delayed copy of an earlier Replace would apply again.
	revision uint64
}

// A notice is what someone has been told of an unfinished record.
type notice struct {
	finding     Effect // zero if nobody has been told
	interrupted bool   // the record's state then; else it was unknown
}

func (r *record) has(flag recordFlags) bool { return r.flags&flag != 0 }

func (r *record) isFreedMark() bool { return r.has(flagResolved) && !r.has(flagResult) }

func doneRecord(front string, who identity, res Result, ttl time.Duration) record {
	rec := record{flags: flagResult, front: front, identity: who, ttl: ttl, status: max(res.Status, 0)}
	rec.time = time.UnixMilli(time.Now().UnixMilli())
	if res.NotKept || who.lost {
		rec.flags |= flagNotKept
	} else {
		rec.meta, rec.body = res.Meta, res.Body
	}
	return rec
}

func (r *record) appendTo(b []byte) []byte {
	flags := r.flags &^ (flagBound | flagFormerCaller | flagWindow | flagKeysFromUse | flagStep)
	if r.caller.Sum != (ID{}) {
		flags |= flagBound
	}
	if r.lost {
		flags |= flagLost
	}
	if r.caller.former {
		flags |= flagFormerCaller
	}
	if r.window != nil {
		if flags |= flagWindow; r.window.keysFromUse {
			flags |= flagKeysFromUse
		}
	}
	if r.step != nil {
		flags |= flagStep
	}
	b = counted.Append(binary.AppendUvarint(append(b, format3), uint64(flags)), r.front)
	b = append(append(b, r.endpoint[:]...), r.params[:]...)
	if flags&flagBound != 0 {
		b = counted.Append(append(b, r.caller.Sum[:]...), r.caller.Checks)
	}
	b = binary.AppendUvarint(b, uint64(max(r.time.UnixMilli(), 0)))
	if w := r.window; w != nil {
		b = binary.AppendUvarint(append(b, w.use[:]...), uint64(max(w.opened.UnixMilli(), 0)))
		b = appendMillis(appendMillis(appendMillis(appendMillis(b, w.elapsed), w.length), w.life), w.timeout)
	}
	if s := r.step; s != nil {
		b = counted.Append(binary.AppendUvarint(append(b, s.parent[:]...), uint64(s.position)), s.name)
		b = append(b, s.keySource[:]...)
	}
	b = appendMillis(b, r.ttl)
	if r.has(flagResult) {
		if b = binary.AppendUvarint(b, r.revision); r.has(flagFailedWork) {
			b = r.work.appendTo(appendMillis(appendMillis(b, r.took), r.horizon))
		}
	} else {
		b = r.appendUnfinished(b)
	}
	b = binary.AppendUvarint(b, uint64(r.status))
	return append(counted.Append(b, r.meta), r.body...)
}

func (r *record) appendUnfinished(b []byte) []byte {
	b = appendMillis(b, r.horizon)
	if operation := r.operation[:min(len(r.operation), maxOperationBytes)]; r.method == "" {
		b = counted.Append(b, operation)
	} else {
		b = binary.AppendUvarint(b, uint64(len(r.method)+1+len(operation)))
		b = append(append(append(b, r.method...), ' '), operation...)
	}
	b = r.work.appendTo(b)
	told := byte(r.told.finding) << 1
	if r.told.interrupted {
		told |= 1
	}
	if b = append(b, told); r.isFreedMark() {
		b = append(b, r.freed[:]...)
	}
	return b
}

func (w *Work) appendTo(b []byte) []byte {
	for _, text := range [...]string{w.Scope, w.Key, w.API, w.Arguments} {
		b = counted.Append(b, text)
	}
	return b
}

func readWork(d *counted.Reader) Work {
	return Work{Scope: string(d.Counted()), Key: string(d.Counted()), API: string(d.Counted()), Arguments: string(d.Counted())}
}

// decodeRecord reads a record's data, of which the result keeps slices. The data is not sealed.
func decodeRecord(data []byte, done bool) (record, error) {
	d := counted.Reader{Rest: data}
	rec := record{format: d.Byte()}
	var flags uint64
	var known recordFlags
	switch {
	case d.Short || rec.format == format1:
		flags, known = uint64(d.Byte()), flagsOfFormat1
	case rec.format == format3:
		flags, known = d.Uvarint(), flagsOfFormat3
	case rec.format != format2:
		return record{}, fmt.Errorf("%w: it has format %d, and this version reads formats 1 to 3", ErrRecordUnreadable, rec.format)
	case bytes.HasPrefix(data, []byte(sealedMark)):
		return record{}, fmt.Errorf("%w: it is sealed, and either its key is not in the keyring or it was changed", ErrRecordUnreadable)
	case d.Byte() != kindPlain:
		return record{}, fmt.Errorf("%w: it is of a kind that this version cannot read", ErrRecordUnreadable)
	default:
		flags, known = uint64(d.Byte())|uint64(d.Byte())<<8, flagsOfFormat2
	}
	rec.flags = recordFlags(flags)
	rec.readHead(&d)
	if rec.format == format3 {
		rec.readRest(&d)
	} else {
		rec.readRestOfOlderFormat(&d)
	}
	if d.Short || flags&^uint64(known) != 0 || rec.has(flagResult) != done || !done && (rec.ttl <= 0 || rec.horizon <= 0) {
		return record{}, fmt.Errorf("%w: it is damaged", ErrRecordUnreadable)
	}
	return rec, nil
}

// readHead reads what follows the flags in every format.
func (r *record) readHead(d *counted.Reader) {
	r.front = internFront(d.Counted())
	copy(r.endpoint[:], d.Take(len(r.endpoint)))
	copy(r.params[:], d.Take(len(r.params)))
	r.lost, r.caller.former = r.has(flagLost), r.format < format3 || r.has(flagFormerCaller)
	if r.has(flagBound) {
		if copy(r.caller.Sum[:], d.Take(len(r.caller.Sum))); r.format == format3 {
			r.caller.Checks = d.Counted()
		}
	}
	r.time = time.UnixMilli(int64(d.Uvarint()))
	if r.has(flagWindow) {
		w := &window{keysFromUse: r.format < format3 || r.has(flagKeysFromUse)}
		copy(w.use[:], d.Take(len(w.use)))
		w.opened = time.UnixMilli(int64(d.Uvarint()))
		w.elapsed, w.length, w.life, w.timeout = readMillis(d), readMillis(d), readMillis(d), readMillis(d)
		r.window = w
	}
	if r.has(flagStep) {
		s := new(stepRef)
		copy(s.parent[:], d.Take(len(s.parent)))
		s.position, s.name = int(min(d.Uvarint(), maxSteps+1)), clip(string(d.Counted()), maxOperationBytes)
		if r.format == format3 {
			copy(s.keySource[:], d.Take(len(s.keySource)))
		}
		r.step = s
	}
}

func (r *record) readRest(d *counted.Reader) {
	if r.ttl = readMillis(d); r.has(flagResult) {
		if r.revision = d.Uvarint(); r.has(flagFailedWork) {
			r.took, r.horizon, r.work = readMillis(d), readMillis(d), readWork(d)
		}
	} else {
		r.horizon = readMillis(d)
		r.operation = clip(string(d.Counted()), maxOperationBytes)
		r.work = readWork(d)
		told := d.Byte()
		r.told = notice{finding: Effect(told >> 1), interrupted: told&1 != 0}
		if r.isFreedMark() {
			copy(r.freed[:], d.Take(len(r.freed)))
		}
	}
	r.readResult(d)
}

func (r *record) readRestOfOlderFormat(d *counted.Reader) {
	if r.has(flagResult) {
		r.readResult(d)
		return
	}
	r.ttl, r.horizon = readMillis(d), readMillis(d)
	r.operation = clip(string(d.Rest), maxOperationBytes)
}

func (r *record) readResult(d *counted.Reader) {
	r.status = int(d.Uvarint())
	r.meta, r.body = d.Counted(), d.Rest
}

// internFront spares a replay one allocation.
func internFront(b []byte) string {
	if string(b) == frontHTTP {
		return frontHTTP
	}
	return string(b)
}

func readMillis(d *counted.Reader) time.Duration {
	return time.Duration(d.Uvarint()) * time.Millisecond
}

// appendMillis rounds up: a horizon must never shrink.
func appendMillis(b []byte, d time.Duration) []byte {
	return binary.AppendUvarint(b, uint64((d+time.Millisecond-1)/time.Millisecond))
}
