// Package rpc guards unary protobuf calls, for idemgrpc and idemconnect. It imports
// neither grpc-go nor Connect, so that a user of one does not build the other.
package rpc

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/effect/rpcerr"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/identity/keyheader"
	"github.com/idempotency/idempotency/internal/identity/protocanon"
	"github.com/idempotency/idempotency/internal/settings"
)

// frontName is one for every protocol, so that a retry may come by another.
const frontName = "rpc"

// A Front guards calls under one Config.
type Front struct {
	guard  *idempotency.Guard
	cfg    Config
	intent *intent.Spec
	names  sync.Map // a namesOfDay for each requestType
}

// A Request is a unary call. Here and in a Reply, binary metadata is in base64.
type Request struct {
	Method  string                        // as "/package.Service/Method"
	Schema  protoreflect.MethodDescriptor // nil if it is not known
	Message proto.Message                 // nil if the request is not protobuf
	Header  http.Header
	TLS     *tls.ConnectionState
}

// A Reply is a message or, for a failure, a status.
type Reply struct {
	Message         proto.Message
	Status          *status.Status
	Header, Trailer http.Header
	Err             error // what lies behind Status, for the server's logs
}

// Guards reports whether r is to go through [Front.Serve].
func (f *Front) Guards(r *Request) bool {
	if len(f.cfg.Methods) > 0 && !slices.Contains(f.cfg.Methods, r.Method) || isHealthOrReflection(r.Method) ||
		r.Schema != nil && hasNoSideEffects(r.Schema) {
		return false
	}
	return f.cfg.Required || f.intent != nil || len(r.Header[settings.KeyHeader]) > 0 || f.keyInField(r) != ""
}

// guardedKey holds the message of the request that a context is guarded for.
type guardedKey struct{}

// Serve calls handler unless the request's key has been used. It returns nil if the
// handler's own answer is to be sent, and else the reply to send in its place.
func (f *Front) Serve(ctx context.Context, r *Request, handler func(context.Context) Reply) *Reply {
	switch {
	case r.Message == nil:
		return failure(code.Code_INTERNAL, "The request is not a protobuf message, so it cannot be guarded, and nothing ran.")
	case ctx.Value(guardedKey{}) == r.Message:
		idempotency.Declare(ctx, idempotency.EffectNone)
		return failure(code.Code_INTERNAL, "Two idempotency interceptors guard this method, so nothing ran. Their Methods must not overlap.")
	}
	call := idempotency.Call{
		Front: frontName, Operation: r.Method, Endpoint: sha256.Sum256([]byte(r.Method)),
		ReadBeforeWrite: f.cfg.ReadBeforeWrite, Transactional: f.cfg.Transactional, Resume: f.cfg.Resume,
		TTL: f.cfg.TTL, Wait: f.cfg.Wait, Timeout: f.cfg.Timeout, Settle: f.cfg.Settle,
	}
	if why := f.identify(ctx, &call, r); why != nil {
		f.guard.Refuse(ctx, call, why)
		return refusal(why)
	}
	if f.cfg.Reconcile != nil {
		call.Reconcile = func(ctx context.Context) (idempotency.Result, error) { return f.lookUp(ctx, r) }
	}

	var own *Reply
	out, err := f.guard.Run(ctx, call, func(ctx context.Context) idempotency.Result {
		own = new(handler(context.WithValue(ctx, guardedKey{}, r.Message)))
		res := encode(own, f.cfg.MaxResponseBytes)
		if own.Status != nil {
			res.Effect = f.effectOfFailure(ctx, own, res.Status)
		}
		return res
	})
	switch why, refused := errors.AsType[*idempotency.Error](err); {
	case refused:
		return refusal(why)
	case err != nil:
		panic(err) // a malformed call, which New has ruled out
	case own == nil:
		return replay(r, out)
	case own.Status == nil:
		return nil
	}
	return inPlaceOfFailure(own, out)
}

// inPlaceOfFailure keeps a handler's status from telling the caller more than is known.
func inPlaceOfFailure(own *Reply, out idempotency.Outcome) *Reply {
	var why *idempotency.Error
	switch {
	case out.Verdict == idempotency.VerdictUnknown && !out.Unexplained:
		why = idempotency.NewError(idempotency.ErrOutcomeUnknown, out.ID, "The request ended without a result and may have taken effect. "+
			"Do not repeat it under a new key: check whether it happened, or give the record's id to the operator.")
	case out.Verdict == idempotency.VerdictInterrupted:
		why = idempotency.NewError(idempotency.ErrInterrupted, out.ID, "The request stopped before its end, and a part of it may have taken effect. "+
			"Send it again with the same key, and it will go on from there.")
	default:
		if !slices.ContainsFunc(own.Status.GetDetails(), isRefusal) {
			return nil
		}
		own.Status = withoutRefusal(own.Status)
		return own
	}
	why.Err = own.Err
	return refusal(why)
}

// effectOfFailure returns what a failed handler did, or zero for the engine's default.
func (f *Front) effectOfFailure(ctx context.Context, own *Reply, httpStatus int) idempotency.Effect {
	cutShort := effect.CutShort(own.Err)
	inner, refused := errors.AsType[*idempotency.Error](own.Err)
	switch {
	// Another guard's "nothing ran" frees nothing: it is not about the rest of this handler.
	case refused && effect.IsDoubtful(inner.Code), effect.Relayed(own.Err):
		return idempotency.EffectUnknown
	case f.cfg.Transactional && (cutShort || errors.Is(own.Err, idempotency.ErrNestedTransaction)):
		return idempotency.EffectNone
	case cutShort:
		return idempotency.EffectUnknown
	case f.intent == nil || refused || len(rpcerr.Refusals(own.Err)) > 0:
		return 0
	}
	said := effect.OfResponse(effect.Middleware|effect.Intent, httpStatus, "")
	call, _ := idempotency.ResumptionFromContext(ctx)
	if said == effect.None && effect.OfResponse(effect.Proxy, httpStatus, "") != effect.None && call.MayHaveActed {
		return idempotency.EffectDone // no correction can take the key now, and this is no "come back later"
	}
	return idempotency.Effect(said)
}

func (f *Front) lookUp(ctx context.Context, r *Request) (idempotency.Result, error) {
	if idempotency.IsCorrection(ctx) && len(f.cfg.Vary) > 0 {
		return idempotency.Result{}, idempotency.ErrRequestMismatch // it may be for another account, where the hook would find nothing
	}
	found, err := f.cfg.Reconcile(ctx, proto.Clone(r.Message))
	switch {
	case err != nil:
		return idempotency.Result{}, err
	case found == nil || !found.ProtoReflect().IsValid():
		return idempotency.Result{}, errors.New("idempotency: Reconcile returned neither a message nor an error")
	case r.Schema != nil && proto.MessageName(found) != r.Schema.Output().FullName():
		return idempotency.Result{}, fmt.Errorf("idempotency: Reconcile returned a %s: want a %s", proto.MessageName(found), r.Schema.Output().FullName())
	}
	return encode(&Reply{Message: found}, f.cfg.MaxResponseBytes), nil
}

// identify fills in who asks for what.
func (f *Front) identify(ctx context.Context, call *idempotency.Call, r *Request) (why *idempotency.Error) {
	if f.intent == nil {
		if call.Key, why = f.key(r); why != nil {
			return why
		}
	}
	if f.cfg.Scope != nil {
		if call.Scope = f.cfg.Scope(ctx); call.Scope == "" {
			return refusef(idempotency.ErrScopeMissing, "The server could not tell who the caller is, so nothing ran. "+
				"The idempotency interceptor must come after authentication.")
		}
	}
	asHTTP := &http.Request{Header: r.Header, TLS: r.TLS}
	if f.cfg.Scope == nil || f.cfg.BindCredentials {
		call.Sender = idempotency.Sender{Request: asHTTP, Credentials: f.cfg.Credentials, Except: f.cfg.Vary}
	}
	form, hasUnknown, err := protocanon.Encode(r.Message)
	if err != nil {
		return refusef(idempotency.ErrBodyUnreadable, "The request's message could not be read, so nothing ran: %v.", err)
	}
	call.Params = sha256.Sum256(form)
	if f.intent != nil {
		names, err := f.firstNames(ctx, r)
		if err != nil {
			why = refusef(idempotency.ErrStoreUnavailable, "The idempotency store could not be used, so this request did not run. Send it again.")
			why.Err = err
			return why
		}
		if err := f.deriveKey(call, r, names, hasUnknown); err != nil {
			return refusef(idempotency.ErrIntentInvalid, "Nothing ran, as it is not clear which action this is: %v.", err)
		}
	} else if len(f.cfg.Labels) > 0 {
		params, _ := protocanon.AsJSON.Marshal(r.Message) // labels never cause a refusal
		call.Fields = intent.JSONLabels(f.cfg.Labels, params)
	}
	call.Params = fingerprint.Vary(call.Params, asHTTP, f.cfg.Vary)
	return nil
}

func (f *Front) deriveKey(call *idempotency.Call, r *Request, names protocanon.Names, hasUnknown bool) error {
	spec := *f.intent
	spec.Name = cmp.Or(spec.Name, r.Method)
	call.Operation = spec.Name
	if hasUnknown && len(spec.Fields) == 0 {
		// A server that knows them would derive another key, and run the retry.
		return errors.New("the whole request makes the key, and it has fields that this server does not know")
	}
	params, err := names.JSON(r.Message, spec.Fields)
	if err != nil {
		return errors.New("the request has an Any of a type that this server does not know, or a value that is out of its range")
	}
	typ := r.Message.ProtoReflect().Descriptor()
	spec.Fields, spec.Ignore, spec.Labels = names.Paths(typ, spec.Fields), names.Paths(typ, spec.Ignore), names.Paths(typ, spec.Labels)
	id, err := spec.JSON(params, r.Header)
	call.Key, call.Params, call.Fields, call.KeyDerived = id.Key, id.Params, maps.Clone(id.Fields), true
	if like := id.Likeness; like != nil {
		call.Likeness = &idempotency.Likeness{Group: like.Group, Note: like.Note}
	}
	today := slices.Concat(f.intent.Fields, f.intent.Labels)
	for i, first := range slices.Concat(spec.Fields, spec.Labels) {
		if text, ok := id.Fields[first]; ok {
			call.Fields[today[i]] = text // the journal is searched by either name
		}
	}
	return err
}

func (f *Front) key(r *Request) (string, *idempotency.Error) {
	inField, values := f.keyInField(r), r.Header[settings.KeyHeader]
	switch {
	case len(values) > 0:
		key, err := keyheader.Parse(values)
		if err != nil {
			return "", refusef(idempotency.ErrKeyInvalid, "The metadata idempotency-key is not valid: %v.", err)
		}
		if inField != "" && inField != key {
			return "", refusef(idempotency.ErrKeyInvalid, "The metadata idempotency-key and the field %s differ. Send one key.", f.cfg.KeyField)
		}
		return key, nil
	case inField != "":
		if err := keyheader.Valid(inField); err != nil {
			return "", refusef(idempotency.ErrKeyInvalid, "The field %s is not valid: %v.", f.cfg.KeyField, err)
		}
		return inField, nil
	}
	where := "the metadata idempotency-key"
	if f.cfg.keyField(r.Message.ProtoReflect().Descriptor()) != nil {
		where = "the field " + f.cfg.KeyField
	}
	return "", refusef(idempotency.ErrKeyMissing, "This request needs %s. Send a unique value, such as a UUID, and the same one with every retry.", where)
}

func (f *Front) keyInField(r *Request) string {
	if r.Message != nil {
		m := r.Message.ProtoReflect()
		// A proto2 default is no key: every caller would share it.
		if field := f.cfg.keyField(m.Descriptor()); field != nil && m.Has(field) {
			return m.Get(field).String()
		}
	}
	return ""
}

func refusef(why error, format string, args ...any) *idempotency.Error {
	return idempotency.NewError(why, idempotency.ID{}, fmt.Sprintf(format, args...))
}
