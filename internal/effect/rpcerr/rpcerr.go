// Package rpcerr reads what the errors of grpc-go and Connect say of a call's effect.
// It uses reflection, so that those who import it need build neither.
package rpcerr

import (
	"cmp"
	"reflect"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/storage/counted"
)

// Domain marks the ErrorInfo of a guard.
const Domain = "idempotency"

// Any reports whether a status in err's tree matches. refusal is the error code of the guard that made it, or "".
func Any(err error, matches func(code int, refusal string) bool) bool {
	return slices.ContainsFunc(statusesIn(err), func(s status) bool {
		var refusal string
		for _, d := range s.details {
			refusal = cmp.Or(refusal, Refusal(d.typeURL, d.value))
		}
		return matches(int(s.code), refusal)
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
	s := status{code: int64(result(v.MethodByName("Code")).Uint())}
	for _, d := range result(v.MethodByName("Details")).Seq2() {
		s.details = append(s.details, detail{result(d.MethodByName("Type")).String(), result(d.MethodByName("Bytes")).Bytes()})
	}
	return s
}

func ofProto(v reflect.Value) status {
	s := status{code: result(v.MethodByName("GetCode")).Int()}
	for _, d := range result(v.MethodByName("GetDetails")).Seq2() {
		s.details = append(s.details, detail{result(d.MethodByName("GetTypeUrl")).String(), result(d.MethodByName("GetValue")).Bytes()})
	}
	return s
}

func result(method reflect.Value) reflect.Value { return method.Call(nil)[0] }
