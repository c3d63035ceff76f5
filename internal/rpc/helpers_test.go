package rpc_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemconnect"
	"github.com/idempotency/idempotency/idemgrpc"
	"github.com/idempotency/idempotency/internal/rpc"
)

// The service borrows generated types: a request with two strings and a map.
type (
	request  = errdetails.ErrorInfo
	response = wrapperspb.StringValue
	handler  = func(context.Context, *request) (*response, error)
)

const charge, refund, get, watch = "/pay.Payments/Charge", "/pay.Payments/Refund", "/pay.Payments/Get", "/pay.Payments/Watch"

func init() {
	const types = `input_type: ".google.rpc.ErrorInfo" output_type: ".google.protobuf.StringValue"`
	var file descriptorpb.FileDescriptorProto
	err := prototext.Unmarshal([]byte(`name: "pay.proto" package: "pay" syntax: "proto3"
		dependency: ["google/rpc/error_details.proto", "google/protobuf/wrappers.proto"]
		service { name: "Payments"
			method { name: "Charge" `+types+` }
			method { name: "Refund" `+types+` options { idempotency_level: IDEMPOTENT } }
			method { name: "Get" `+types+` options { idempotency_level: NO_SIDE_EFFECTS } }
			method { name: "Watch" `+types+` server_streaming: true } }`), &file)
	desc, invalid := protodesc.NewFile(&file, protoregistry.GlobalFiles)
	if err := errors.Join(err, invalid, protoregistry.GlobalFiles.RegisterFile(desc)); err != nil {
		panic(err)
	}
}

// An answer is what a client saw, in any protocol.
type answer struct {
	value    string
	status   *status.Status
	metadata metadata.MD // headers and trailers
}

// refusal returns the guard's ErrorInfo, or nil.
func (a answer) refusal() *errdetails.ErrorInfo {
	for _, detail := range a.status.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.GetDomain() == "idempotency" {
			return info
		}
	}
	return nil
}

func (a answer) requireRefusal(t *testing.T, code codes.Code, reason string) {
	t.Helper()
	require.Equal(t, code.String()+" "+reason, a.status.Code().String()+" "+a.refusal().GetReason(), a.status.Message())
}

// A service is a server on loopback with its client.
type service struct {
	protocol string
	guard    *idempotency.Guard
	runs     atomic.Int32
	addr     string
	send     func(method string, req *request, md metadata.MD) answer
	watch    func(key string) string // the first message of a stream
}

func (s *service) charge(key string, req *request, pairs ...string) answer {
	md := metadata.Pairs(pairs...)
	if key != "" {
		md.Set("idempotency-key", key)
	}
	return s.send(charge, req, md)
}

func eachProtocol(t *testing.T, test func(*testing.T, *service)) {
	for _, protocol := range []string{"grpc-go", "connect", "connect-json", "grpc", "grpc-web"} {
		t.Run(protocol, func(t *testing.T) {
			test(t, &service{protocol: protocol, guard: newGuard(t, idempotency.NewMemoryStore(idempotency.MemoryConfig{}))})
		})
	}
}

func newGuard(t *testing.T, store idempotency.Store) *idempotency.Guard {
	guard, err := idempotency.New(store, idempotency.Config{Wait: -1, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	return guard
}

// start serves h, whose errors are grpc-go's, behind an interceptor for each config.
func (s *service) start(t *testing.T, h handler, configs ...rpc.Config) {
	counted := func(ctx context.Context, req *request) (*response, error) {
		s.runs.Add(1)
		return h(ctx, req)
	}
	if s.protocol == "grpc-go" {
		s.startGRPC(t, counted, configs)
	} else {
		s.startConnect(t, counted, configs)
	}
}

func (s *service) startGRPC(t *testing.T, h handler, configs []rpc.Config) {
	var chain []grpc.UnaryServerInterceptor
	for _, cfg := range configs {
		interceptor, err := idemgrpc.UnaryServerInterceptor(s.guard, idemgrpc.Config(cfg))
		require.NoError(t, err)
		chain = append(chain, interceptor)
	}
	desc := grpc.ServiceDesc{ServiceName: "pay.Payments"}
	for _, name := range []string{"Charge", "Refund", "Get"} {
		desc.Methods = append(desc.Methods, grpc.MethodDesc{MethodName: name,
			Handler: func(_ any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
				req := new(request)
				if err := decode(req); err != nil {
					return nil, err
				}
				return intercept(ctx, req, &grpc.UnaryServerInfo{FullMethod: "/pay.Payments/" + name},
					func(ctx context.Context, _ any) (any, error) { return h(ctx, req) })
			}})
	}
	desc.Streams = []grpc.StreamDesc{{StreamName: "Watch", ServerStreams: true, Handler: func(_ any, stream grpc.ServerStream) error {
		res, err := h(stream.Context(), new(request))
		return errors.Join(err, stream.RecvMsg(new(request)), stream.SendMsg(res))
	}}}
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(chain...))
	server.RegisterService(&desc, nil)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go server.Serve(listener)
	t.Cleanup(server.Stop)
	s.addr = listener.Addr().String()
	s.dial(t)
}

// dial makes grpc-go the service's client.
func (s *service) dial(t *testing.T, options ...grpc.DialOption) {
	options = append(options, grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	conn, err := grpc.NewClient("passthrough:///"+s.addr, options...)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	s.send = func(method string, req *request, md metadata.MD) answer {
		var res response
		var header, trailer metadata.MD
		err := conn.Invoke(metadata.NewOutgoingContext(t.Context(), md), method, req, &res, grpc.Header(&header), grpc.Trailer(&trailer))
		return answer{res.GetValue(), status.Convert(err), metadata.Join(header, trailer)}
	}
	s.watch = func(key string) string {
		stream, err := conn.NewStream(metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", key), &grpc.StreamDesc{ServerStreams: true}, watch)
		require.NoError(t, err)
		var res response
		require.NoError(t, errors.Join(stream.SendMsg(new(request)), stream.RecvMsg(&res)))
		return res.GetValue()
	}
}

func (s *service) startConnect(t *testing.T, h handler, configs []rpc.Config) {
	var chain []connect.Interceptor
	for _, cfg := range configs {
		interceptor, err := idemconnect.NewInterceptor(s.guard, idemconnect.Config(cfg))
		require.NoError(t, err)
		chain = append(chain, interceptor)
	}
	mux := http.NewServeMux()
	for _, method := range []string{charge, refund, get} {
		mux.Handle(method, connect.NewUnaryHandler(method, func(ctx context.Context, req *connect.Request[request]) (*connect.Response[response], error) {
			res, err := h(ctx, req.Msg)
			if err == nil {
				own := connect.NewResponse(res)
				own.Header().Set("Own", "yes")
				return own, nil
			}
			failed, ok := status.FromError(err)
			if _, own := errors.AsType[*connect.Error](err); own || !ok {
				return nil, err
			}
			own := connect.NewError(connect.Code(failed.Code()), errors.New(failed.Message()))
			own.Meta().Set("Own", "yes")
			for _, packed := range failed.Proto().GetDetails() {
				detail, _ := connect.NewErrorDetail(packed)
				own.AddDetail(detail)
			}
			return nil, own
		}, connect.WithInterceptors(chain...)))
	}
	mux.Handle(watch, connect.NewServerStreamHandler(watch, func(ctx context.Context, req *connect.Request[request], stream *connect.ServerStream[response]) error {
		res, err := h(ctx, req.Msg)
		return errors.Join(err, stream.Send(res))
	}, connect.WithInterceptors(chain...)))
	protocols := new(http.Protocols)
	protocols.SetUnencryptedHTTP2(true)
	server := httptest.NewUnstartedServer(mux)
	server.Config.Protocols = protocols
	server.Start()
	transport := &http.Transport{Protocols: protocols}
	t.Cleanup(func() { transport.CloseIdleConnections(); server.Close() })
	s.addr = server.Listener.Addr().String()

	options := map[string][]connect.ClientOption{
		"connect-json": {connect.WithProtoJSON()}, "grpc": {connect.WithGRPC()}, "grpc-web": {connect.WithGRPCWeb()},
	}[s.protocol]
	s.watch = func(key string) string {
		req := connect.NewRequest(new(request))
		req.Header().Set("Idempotency-Key", key)
		stream, err := connect.NewClient[request, response](&http.Client{Transport: transport}, server.URL+watch, options...).CallServerStream(t.Context(), req)
		require.NoError(t, err)
		defer stream.Close()
		require.True(t, stream.Receive(), stream.Err())
		return stream.Msg().GetValue()
	}
	s.send = func(method string, msg *request, md metadata.MD) answer {
		req := connect.NewRequest(msg)
		for name, values := range md {
			req.Header()[http.CanonicalHeaderKey(name)] = values
		}
		res, err := connect.NewClient[request, response](&http.Client{Transport: transport}, server.URL+method, options...).CallUnary(t.Context(), req)
		failed, ok := errors.AsType[*connect.Error](err)
		if !ok {
			return answer{value: res.Msg.GetValue(), metadata: metadataOf(res.Header(), res.Trailer())}
		}
		p := status.New(codes.Code(failed.Code()), failed.Message()).Proto()
		for _, detail := range failed.Details() {
			p.Details = append(p.Details, &anypb.Any{TypeUrl: "type.googleapis.com/" + detail.Type(), Value: detail.Bytes()})
		}
		return answer{status: status.FromProto(p), metadata: metadataOf(failed.Meta())}
	}
}

func metadataOf(headers ...http.Header) metadata.MD {
	md := metadata.MD{}
	for _, h := range headers {
		for name, values := range h {
			md.Append(name, values...)
		}
	}
	return md
}

// setMetadata sets a header and a binary trailer through a handler's context.
func setMetadata(ctx context.Context) {
	if info, ok := connect.CallInfoForHandlerContext(ctx); ok {
		info.ResponseHeader()["Region"] = []string{"eu", "west"}
		info.ResponseTrailer().Set("Trace-Bin", connect.EncodeBinaryHeader([]byte("\x00\xff\n")))
		return
	}
	grpc.SendHeader(ctx, metadata.Pairs("region", "eu", "region", "west", "own", "yes"))
	grpc.SetTrailer(ctx, metadata.Pairs("trace-bin", "\x00\xff\n"))
}

func succeed(context.Context, *request) (*response, error) { return wrapperspb.String("ch_1"), nil }

func failWith(err error) handler {
	return func(context.Context, *request) (*response, error) { return nil, err }
}

func alice(context.Context) string { return "alice" }
