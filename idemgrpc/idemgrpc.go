// Package idemgrpc makes the unary methods of a grpc-go server safe to retry.
// docs/rpc.md is its manual.
package idemgrpc

import (
	"context"
	"encoding/base64"
	"net/http"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/rpc"
)

// Config says which calls are guarded, and how. The zero Config guards those that
// carry idempotency-key metadata.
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
	// bound to the credentials in its metadata and to its client certificate.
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

// UnaryServerInterceptor returns an interceptor that runs a handler once for each key,
// and replays its response or its status to retries. It reports every mistake in cfg at once.
//
// Put it after authentication: a replay skips all that comes later. A guarded handler's
// metadata is held back until it returns, and it cannot call [grpc.SetSendCompressor].
func UnaryServerInterceptor(guard *idempotency.Guard, cfg Config) (grpc.UnaryServerInterceptor, error) {
	front, err := rpc.New("idemgrpc", guard, rpc.Config(cfg))
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (res any, err error) {
		r := requestOf(ctx, req, info.FullMethod)
		if !front.Guards(r) {
			return next(ctx, req)
		}
		var header, trailer metadata.MD
		reply := front.Serve(ctx, r, func(ctx context.Context) rpc.Reply {
			held := &heldStream{method: r.Method}
			res, err = next(grpc.NewContextWithServerTransportStream(ctx, held), req)
			header, trailer = held.metadata()
			own := rpc.Reply{Header: toHeader(header), Trailer: toHeader(trailer), Err: err}
			if err == nil {
				own.Message, _ = res.(proto.Message)
			} else if s, ok := status.FromError(err); ok {
				own.Status = s.Proto()
			} else {
				own.Status = status.FromContextError(err).Proto()
			}
			return own
		})
		if reply != nil {
			res, err, header, trailer = reply.Message, nil, toMetadata(reply.Header), toMetadata(reply.Trailer)
			if reply.Status != nil {
				res, err = nil, &statusError{status.FromProto(reply.Status), reply.Err}
			}
		}
		// These fail if the caller has gone, or an outer interceptor has sent the header.
		_ = grpc.SetHeader(ctx, header)
		_ = grpc.SetTrailer(ctx, trailer)
		return res, err
	}, nil
}

func requestOf(ctx context.Context, req any, method string) *rpc.Request {
	md, _ := metadata.FromIncomingContext(ctx)
	r := &rpc.Request{Method: method, Schema: rpc.FindMethod(method), Header: toHeader(md)}
	r.Message, _ = req.(proto.Message)
	if p, ok := peer.FromContext(ctx); ok {
		if info, ok := p.AuthInfo.(credentials.TLSInfo); ok {
			r.TLS = &info.State
		}
	}
	return r
}

// A statusError shows its cause to outer interceptors, and not to the caller.
type statusError struct {
	status *status.Status
	cause  error
}

func (e *statusError) Error() string              { return e.status.String() }
func (e *statusError) GRPCStatus() *status.Status { return e.status }
func (e *statusError) Unwrap() error              { return e.cause }

// A heldStream keeps a handler's metadata back. Once a header is sent, grpc-go's
// client retries nothing, and the guard may yet have to answer in the handler's place.
type heldStream struct {
	method          string
	mu              sync.Mutex
	header, trailer metadata.MD
}

func (s *heldStream) Method() string                  { return s.method }
func (s *heldStream) SetHeader(md metadata.MD) error  { return s.add(&s.header, md) }
func (s *heldStream) SendHeader(md metadata.MD) error { return s.add(&s.header, md) }
func (s *heldStream) SetTrailer(md metadata.MD) error { return s.add(&s.trailer, md) }

func (s *heldStream) add(to *metadata.MD, md metadata.MD) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	*to = metadata.Join(*to, md)
	return nil
}

func (s *heldStream) metadata() (header, trailer metadata.MD) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.header, s.trailer
}

// toHeader returns metadata as it is on the wire, which is how Connect has it.
func toHeader(md metadata.MD) http.Header {
	h := make(http.Header, len(md))
	for name, values := range md {
		for _, value := range values {
			if strings.HasSuffix(name, "-bin") {
				value = base64.RawStdEncoding.EncodeToString([]byte(value))
			}
			h.Add(name, value)
		}
	}
	return h
}

func toMetadata(h http.Header) metadata.MD {
	md := make(metadata.MD, len(h))
	for name, values := range h {
		name = strings.ToLower(name)
		for _, value := range values {
			if strings.HasSuffix(name, "-bin") {
				if raw, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(value, "=")); err == nil {
					value = string(raw)
				}
			}
			md.Append(name, value)
		}
	}
	return md
}
