package rpc

import (
	"errors"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/effect/rpcerr"
)

// nearest pairs the codes with HTTP statuses as google/rpc/code.proto does. Of those
// that share a status, the first is given for an operator's result.
var nearest = []struct {
	code   code.Code
	status int
}{
	{code.Code_FAILED_PRECONDITION, 400}, {code.Code_INVALID_ARGUMENT, 400}, {code.Code_OUT_OF_RANGE, 400},
	{code.Code_UNAUTHENTICATED, 401}, {code.Code_PERMISSION_DENIED, 403}, {code.Code_NOT_FOUND, 404},
	{code.Code_ALREADY_EXISTS, 409}, {code.Code_ABORTED, 409}, {code.Code_RESOURCE_EXHAUSTED, 429},
	{code.Code_CANCELLED, 499},
	{code.Code_UNIMPLEMENTED, 501}, {code.Code_UNAVAILABLE, 503}, {code.Code_DEADLINE_EXCEEDED, 504},
}

// httpStatusOf is 5xx for a code that does not blame the request, which is how the engine knows that it proves nothing.
func httpStatusOf(s *status.Status) int {
	if blamed := effect.StatusOfCode(int(s.GetCode())); blamed != 0 {
		return blamed
	}
	for _, pair := range nearest {
		if int32(pair.code) == s.GetCode() && pair.status >= 500 {
			return pair.status
		}
	}
	return http.StatusInternalServerError
}

func codeOf(httpStatus int) code.Code {
	for _, pair := range nearest {
		if pair.status == httpStatus {
			return pair.code
		}
	}
	if httpStatus < 500 {
		return code.Code_FAILED_PRECONDITION
	}
	return code.Code_INTERNAL
}

func failure(c code.Code, message string) *Reply {
	return &Reply{Status: &status.Status{Code: int32(c), Message: strings.ToValidUTF8(message, "\uFFFD")}, Trailer: http.Header{}}
}

// refusal is the guard's own answer. It has no header, since grpc-go retries only a
// response that is all trailers.
func refusal(why *idempotency.Error) *Reply {
	nothingRan := effect.OfResponse(effect.Client, why.Status, why.Code) == effect.None
	c := code.Code_UNKNOWN // any other would invite a new key
	switch {
	case why.RetryAfter > 0:
		c = code.Code_UNAVAILABLE
	case errors.Is(why, idempotency.ErrRequestMismatch), nothingRan && why.Status < 500:
		c = code.Code_INVALID_ARGUMENT
	case nothingRan:
		c = code.Code_INTERNAL
	}
	reply := failure(c, why.Detail)
	reply.Err = why

	info := &errdetails.ErrorInfo{Domain: rpcerr.Domain, Reason: strings.ToUpper(why.Code), Metadata: map[string]string{"effect": "unknown"}}
	if nothingRan {
		info.Metadata["effect"] = "none"
	}
	if !why.ID.IsZero() {
		info.Metadata["id"] = why.ID.String()
	}
	details, pushback := []proto.Message{info}, int64(-1)
	if why.RetryAfter > 0 {
		details, pushback = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(why.RetryAfter)}), why.RetryAfter.Milliseconds()
	}
	for _, detail := range details {
		packed, _ := anypb.New(detail) // it holds only ASCII
		reply.Status.Details = append(reply.Status.Details, packed)
	}
	reply.Trailer.Set("Grpc-Retry-Pushback-Ms", strconv.FormatInt(pushback, 10))
	return reply
}

// withoutRefusal drops another guard's ErrorInfo, which a caller would take to be about its own key.
func withoutRefusal(s *status.Status) *status.Status {
	details := slices.DeleteFunc(slices.Clone(s.GetDetails()), isRefusal)
	return &status.Status{Code: s.GetCode(), Message: strings.ToValidUTF8(s.GetMessage(), "\uFFFD"), Details: details}
}

func isRefusal(detail *anypb.Any) bool {
	return rpcerr.Refusal(detail.GetTypeUrl(), detail.GetValue()) != ""
}
