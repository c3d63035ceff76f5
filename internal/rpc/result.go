package rpc

import (
	"bytes"
	"cmp"
	"errors"
	"maps"
	"net/http"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/httpio/recorder"
)

// encode returns a reply in the stored format. Body is the message, or the
// google.rpc.Status, in protobuf's encoding. Meta is the name of its type after the
// name's length, and then the metadata as the middleware keeps headers and trailers.
func encode(reply *Reply, limit int64) idempotency.Result {
	res, message := idempotency.Result{Status: http.StatusOK, NotKept: true}, reply.Message
	if reply.Status != nil {
		res.Status, message = httpStatusOf(reply.Status), withoutRefusal(reply.Status)
		res.Text = code.Code(reply.Status.GetCode()).String() + ": " + reply.Status.GetMessage()
	}
	if message == nil || int64(proto.Size(message)) > limit {
		return res
	}
	body, err := proto.Marshal(message)
	if metadata, fits := recorder.EncodeMeta(reply.Header, reply.Trailer); fits && err == nil {
		res.Meta = append(protowire.AppendString(nil, string(proto.MessageName(message))), metadata...)
		res.Body, res.NotKept = body, false
	}
	return res
}

// errNoMessage means that an operator has said that it happened, and no more.
var errNoMessage = errors.New("the result has no message")

func replay(r *Request, out idempotency.Outcome) *Reply {
	decode := decodeSaved
	if len(out.Result.Meta) == 0 {
		decode = decodeSupplied
		// What idem resolve saves by default is no message, even where a response has those fields.
		if string(out.Result.Body) == `{"outcome":"happened","id":"`+out.ID.String()+`"}` {
			out.Result.Body = nil
		}
	}
	reply, err := decode(r, out.Result)
	if errors.Is(err, errNoMessage) {
		return refusal(idempotency.NewError(idempotency.ErrResponseNotKept, out.ID,
			"An operator has found that the request took effect, but gave no response to replay. Do not repeat it."))
	} else if err != nil {
		why := idempotency.NewError(idempotency.ErrRecordUnreadable, out.ID,
			"The request took effect, but its saved result is not a response of this method. Do not repeat it: give the record's id to the operator.")
		why.Err = err
		return refusal(why)
	}
	marked := &reply.Header
	if reply.Status != nil {
		marked = &reply.Trailer // a header would change whether grpc-go retries
	}
	mark := http.Header{"Idempotent-Replayed": {"true"}}
	maps.Copy(mark, *marked)
	*marked = mark
	return reply
}

func decodeSaved(r *Request, res idempotency.Result) (reply *Reply, err error) {
	name, n := protowire.ConsumeString(res.Meta)
	if n < 0 {
		return nil, protowire.ParseError(n)
	}
	reply = new(Reply)
	if reply.Header, reply.Trailer, err = recorder.DecodeMeta(res.Meta[n:]); err != nil {
		return nil, err
	}
	if res.Status >= 400 {
		reply.Status = new(status.Status)
		return reply, proto.Unmarshal(res.Body, reply.Status)
	}
	if reply.Message, err = newResponse(r, protoreflect.FullName(name)); err != nil {
		return nil, err
	}
	return reply, proto.Unmarshal(res.Body, reply.Message)
}

// decodeSupplied reads the result of an operator or of Watch: the response as JSON, or a failure's text.
func decodeSupplied(r *Request, res idempotency.Result) (*Reply, error) {
	body := bytes.TrimSpace(bytes.TrimPrefix(res.Body, []byte("\uFEFF")))
	if res.Status >= 400 {
		return failure(codeOf(res.Status), cmp.Or(string(body), http.StatusText(res.Status))), nil
	}
	message, err := newResponse(r, "")
	switch {
	case len(body) == 0 && (err != nil || message.ProtoReflect().Descriptor().Fields().Len() > 0):
		return nil, errNoMessage // an empty one would be made up
	case len(body) > 0 && err == nil:
		err = protojson.Unmarshal(body, message)
	}
	return &Reply{Message: message}, err
}

// newResponse returns an empty response of r's method or, without a schema, of the saved type.
func newResponse(r *Request, saved protoreflect.FullName) (proto.Message, error) {
	if r.Schema != nil {
		saved = r.Schema.Output().FullName()
	}
	switch typ, err := protoregistry.GlobalTypes.FindMessageByName(saved); {
	case err == nil:
		return typ.New().Interface(), nil
	case r.Schema != nil:
		return dynamicpb.NewMessage(r.Schema.Output()), nil
	}
	return nil, errors.New("the type of the method's response is not registered")
}
