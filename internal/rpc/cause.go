package rpc

import (
	"reflect"

	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/types/known/anypb"
)

// statusesIn returns the statuses in err's tree. A handler may wrap the error of a call
// that it made, or have made it with the other library, and its own status then hides that one.
func statusesIn(err error) (found []*status.Status) {
	if s := statusOf(err); s != nil {
		found = append(found, s)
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

// statusOf returns the status of an error of grpc-go's or Connect's, or nil. It uses
// reflection because their methods return types that this package must not import.
func statusOf(err error) *status.Status {
	if err == nil {
		return nil
	}
	v := reflect.ValueOf(err)
	if m := v.MethodByName("GRPCStatus"); m.IsValid() && m.Type().NumIn() == 0 && m.Type().NumOut() == 1 {
		if s, ok := reflect.TypeAssert[interface{ Proto() *status.Status }](m.Call(nil)[0]); ok {
			return s.Proto()
		}
	}
	if t := v.Type(); t.Kind() != reflect.Pointer || t.Elem().PkgPath() != "connectrpc.com/connect" || t.Elem().Name() != "Error" {
		return nil
	}
	s := &status.Status{Code: int32(v.MethodByName("Code").Call(nil)[0].Uint())}
	for _, element := range v.MethodByName("Details").Call(nil)[0].Seq2() {
		if detail, ok := reflect.TypeAssert[connectDetail](element); ok {
			s.Details = append(s.Details, &anypb.Any{TypeUrl: "type.googleapis.com/" + detail.Type(), Value: detail.Bytes()})
		}
	}
	return s
}

type connectDetail interface {
	Type() string
	Bytes() []byte
}
