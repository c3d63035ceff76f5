// Package idemconnect makes the unary methods of a Connect server safe to retry, over
// the Connect, gRPC and gRPC-Web protocols. docs/rpc.md is its manual.
package idemconnect

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"os"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/rpc"
)

// Config says which calls are guarded, and how. The zero Config guards those that
// carry an Idempotency-Key header.
type Config struct {
	// Methods are the guarded methods, such as "/pay.v1.Payments/Charge". The default
	// is every unary one that is not marked NO_SIDE_EFFECTS, apart from gRPC's health and
	// reflection services. Where methods need different settings,
	// chain interceptors whose Methods do not overlap.
	Methods []string

	// KeyField names a string field of the request that carries the key, such as
	// "request_id". Where it is absent or empty, the key is the idempotency-key
	// metadata. A request with two different keys is refused.
	KeyField string

	// Required refuses a request without a key, which otherwise passes unguarded.
	Required bool

	// Scope says who the caller is, as authentication has established it. Each caller
	// then has keys of its own, and an empty scope is refused. Without Scope, a record is
	// bound to the credentials in its headers. An interceptor cannot see a client certificate,
	// so callers who differ only in that need Scope.
	Scope func(context.Context) string

	// These are as in [idempotency.Route], and name metadata.
	BindCredentials   bool
	Credentials, Vary []string

	// Intent derives the key from the request, and needs Scope. Its default Name is the
	// method. It and Labels name fields as the .proto file does.
	Intent *idempotency.Intent
	Labels []string

	// Reconcile is as in [idempotency.Route]. It gets the retried request, and returns
	// the response to replay or [idempotency.ErrDidNotHappen]. Under an intent, search by its
	// Fields and Headers alone (see [idempotency.IsCorrection]).
	Reconcile func(ctx context.Context, request proto.Message) (proto.Message, error)

	// These are as in [idempotency.Route]. Transactional and Resume imply Required.
	ReadBeforeWrite, Transactional     bool
	Resume, TTL, Wait, Timeout, Settle time.Duration
	MaxResponseBytes                   int64
}

// NewInterceptor returns an interceptor that runs a handler once for each key, and
// replays its response or its error to retries. Streams and clients pass through it.
// It reports every mistake in cfg at once.
//
// Put it after authentication: a replay skips all that comes later.
func NewInterceptor(guard *idempotency.Guard, cfg Config) (connect.Interceptor, error) {
	front, err := rpc.New("idemconnect", guard, rpc.Config(cfg))
	if err != nil {
		return nil, err
	}
	return connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
			spec := req.Spec()
			if spec.IsClient || spec.IdempotencyLevel == connect.IdempotencyNoSideEffects {
				return next(ctx, req)
			}
			r := &rpc.Request{Method: spec.Procedure, Header: req.Header()}
			r.Message, _ = req.Any().(proto.Message)
			if r.Schema, _ = spec.Schema.(protoreflect.MethodDescriptor); r.Schema == nil {
				r.Schema = rpc.FindMethod(r.Method)
			}
			if !front.Guards(r) {
				return next(ctx, req)
			}
			return serve(ctx, front, r, func(ctx context.Context) (connect.AnyResponse, error) { return next(ctx, req) })
		}
	}), nil
}

func serve(ctx context.Context, front *rpc.Front, r *rpc.Request, next func(context.Context) (connect.AnyResponse, error)) (res connect.AnyResponse, err error) {
	// A handler can also set metadata through its context, where outer interceptors have theirs.
	header, trailer := http.Header{}, http.Header{}
	if info, ok := connect.CallInfoForHandlerContext(ctx); ok {
		header, trailer = info.ResponseHeader(), info.ResponseTrailer()
	}
	outerHeader, outerTrailer := header.Clone(), trailer.Clone()

	reply := front.Serve(ctx, r, func(ctx context.Context) rpc.Reply {
		res, err = next(ctx)
		own := rpc.Reply{Header: added(outerHeader, header), Trailer: added(outerTrailer, trailer), Err: err}
		if err != nil {
			own.Status = statusOf(err, own.Trailer)
		} else if res != nil {
			own.Message, _ = res.Any().(proto.Message)
			merge(own.Header, res.Header())
			merge(own.Trailer, res.Trailer())
		}
		return own
	})
	if reply == nil {
		return res, err
	}
	clear(header)
	clear(trailer)
	maps.Copy(header, outerHeader)
	maps.Copy(trailer, outerTrailer)
	if reply.Status != nil {
		merge(header, reply.Header)
		return nil, errorOf(reply)
	}
	res = &response{connect.NewResponse(&struct{}{}), reply.Message}
	merge(res.Header(), reply.Header)
	merge(res.Trailer(), reply.Trailer)
	return res, nil
}

// A response carries a message whose type is known only at run time. AnyResponse is
// sealed, so it takes its other methods from a Response.
type response struct {
	connect.AnyResponse
	message proto.Message
}

func (r *response) Any() any { return r.message }

// statusOf returns what Connect would send for err, and adds its metadata to trailer.
func statusOf(err error, trailer http.Header) *status.Status {
	coded, ok := errors.AsType[*connect.Error](err)
	switch {
	case ok:
	case errors.Is(err, context.Canceled):
		coded = connect.NewError(connect.CodeCanceled, err)
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		coded = connect.NewError(connect.CodeDeadlineExceeded, err)
	default:
		coded = connect.NewError(connect.CodeUnknown, err)
	}
	if !connect.IsWireError(coded) { // that metadata is another server's
		// Meta would write to an error that handlers may share.
		merge(trailer, new(*coded).Meta())
	}
	s := &status.Status{Code: int32(coded.Code()), Message: coded.Message()}
	for _, detail := range coded.Details() {
		s.Details = append(s.Details, &anypb.Any{TypeUrl: "type.googleapis.com/" + detail.Type(), Value: detail.Bytes()})
	}
	return s
}

func errorOf(reply *rpc.Reply) error {
	err := connect.NewError(connect.Code(reply.Status.GetCode()), &messageError{reply.Status.GetMessage(), reply.Err})
	for _, packed := range reply.Status.GetDetails() {
		detail, _ := connect.NewErrorDetail(packed) // it takes an Any as it is
		err.AddDetail(detail)
	}
	merge(err.Meta(), reply.Trailer)
	return err
}

// A messageError shows its cause to outer interceptors, and not to the caller.
type messageError struct {
	message string
	cause   error
}

func (e *messageError) Error() string { return e.message }
func (e *messageError) Unwrap() error { return e.cause }

func merge(into, from http.Header) {
	for name, values := range from {
		into[name] = append(into[name], values...)
	}
}

// added returns the values that after has gained since before.
func added(before, after http.Header) http.Header {
	gained := http.Header{}
	for name, values := range after {
		if old := before[name]; len(old) <= len(values) && slices.Equal(old, values[:len(old)]) {
			values = values[len(old):]
		}
		if len(values) > 0 {
			gained[name] = slices.Clone(values)
		}
	}
	return gained
}
