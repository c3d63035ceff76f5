// Package rpcerr reads what the errors of grpc-go and Connect say of a call's effect.
// It uses reflection, so that those who import it need build neither.
package rpcerr

import (
	"reflect"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/storage/counted"
)

// Domain marks the ErrorInfo of a guard.
const Domain = "idempotency"

// The codes of google/rpc/code.proto.
const (
	canceled         = 1
	deadlineExceeded = 4
	internal         = 13
	unavailable      = 14
)

// lostAnswers are the words for a call that was sent and not answered. grpc-go keeps no
// cause, and has the same code for a failed dial and for a server's own refusal.
var lostAnswers = []string{
	"error reading from server", "transport is closing", "closing transport due to", "keepalive ping failed",
	"stream terminated by RST_STREAM", "server closed the stream without sending trailers",
	"502 (Bad Gateway)", "504 (Gateway Timeout)", // a gateway, as grpc-go reports it
	"502 Bad Gateway", "504 Gateway Timeout", // and as Connect does
}

// CutShort reports whether a status in err's tree means only that no answer came.
func CutShort(err error) bool {
	return slices.ContainsFunc(statusesIn(err), func(s status) bool {
		if s.code == unavailable || s.code == internal {
			return slices.ContainsFunc(lostAnswers, func(words string) bool { return strings.Contains(s.message, words) })
		}
		return s.code == canceled || s.code == deadlineExceeded
	})
}

// Refusals returns the error codes of the guards whose answers are in err's tree.
func Refusals(err error) (codes []string) {
	for _, s := range statusesIn(err) {
		for _, d := range s.details {
			if code := Refusal(d.typeURL, d.value); code != "" {
				codes = append(codes, code)
			}
		}
	}
	return codes
}

// Refusal returns the error code in a status's detail, or "" unless it is a guard's ErrorInfo.
func Refusal(typeURL string, value []byte) string {
	if typeURL[strings.LastIndexByte(typeURL, '/')+1:] != "google.rpc.ErrorInfo" {
		return ""
	}
	const reasonTag, domainTag = 1<<3 | 2, 2<<3 | 2
	var reason, domain []byte
	for r := (counted.Reader{Rest: value}); len(r.Rest) > 0; { // each of its fields follows its length
		switch tag, field := r.Uvarint(), r.Counted(); tag {
		case reasonTag:
			reason = field
		case domainTag:
			domain = field
		}
	}
	if string(domain) != Domain {
		return ""
	}
	return strings.ToLower(string(reason))
}

type status struct {
	code    int64
	message string
	details []detail
}

type detail struct {
	typeURL string
	value   []byte
}

// statusesIn walks the whole tree, as a handler's own status hides that of a call that it made.
func statusesIn(err error) (found []status) {
	v := reflect.ValueOf(err)
	if err == nil || v.Kind() == reflect.Pointer && v.IsNil() {
		return nil
	}
	if t := v.Type(); t.Kind() == reflect.Pointer && t.Elem().PkgPath() == "connectrpc.com/connect" && t.Elem().Name() == "Error" {
		found = append(found, ofConnect(v))
	} else if m := v.MethodByName("GRPCStatus"); m.IsValid() && m.Type().String() == "func() *status.Status" {
		if asProto := result(m).MethodByName("Proto"); asProto.IsValid() {
			found = append(found, ofProto(result(asProto)))
		}
	}
	switch wrapper := err.(type) { //nolint:errorlint // errors.As would stop at the first
	case interface{ Unwrap() error }:
		found = append(found, statusesIn(wrapper.Unwrap())...)
	case interface{ Unwrap() []error }:
		for _, cause := range wrapper.Unwrap() {
			found = append(found, statusesIn(cause)...)
		}
	}
	return found
}

// Method names stay constants: with a variable, the linker would keep every exported method of the program.

func ofConnect(v reflect.Value) status {
	s := status{code: int64(result(v.MethodByName("Code")).Uint()), message: result(v.MethodByName("Message")).String()}
	for _, d := range result(v.MethodByName("Details")).Seq2() {
		s.details = append(s.details, detail{result(d.MethodByName("Type")).String(), result(d.MethodByName("Bytes")).Bytes()})
	}
	return s
}

func ofProto(v reflect.Value) status {
	s := status{code: result(v.MethodByName("GetCode")).Int(), message: result(v.MethodByName("GetMessage")).String()}
	for _, d := range result(v.MethodByName("GetDetails")).Seq2() {
		s.details = append(s.details, detail{result(d.MethodByName("GetTypeUrl")).String(), result(d.MethodByName("GetValue")).Bytes()})
	}
	return s
}

func result(method reflect.Value) reflect.Value { return method.Call(nil)[0] }
