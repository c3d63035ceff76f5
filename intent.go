package idempotency

import (
	"encoding/json"
	"errors"
	"log/slog"
	"net/http"
	"slices"

	"github.com/idempotency/idempotency/internal/httpio/recorder"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/identity/intent"
)

// An Intent derives the key from what a request asks for, for callers that send
// no key, or a new one after each restart. The zero Intent takes the whole
// request as the intent.
//
// A field is a member of a JSON body, a field of a form, a query parameter or a
// path value. A dotted path, such as "invoice.number", reaches into objects and
// into each item of an array, also where a form's value holds the JSON. Fields that are neither named nor ignored must
// still match: the same invoice with another amount is [ErrRequestMismatch], not
// a second payment.
type Intent struct {
	// Name is the action, such as "pay_invoice". On a route the default is the
	// method and the path. Changing Name, Fields or Headers changes every key.
	Name string

	// Fields are what makes it the same action, in any order. Their values go to
	// the journal. 42, 42.0 and "42" give one key; for other spellings, see Exact.
	// A field that is missing, empty or ambiguous is [ErrIntentInvalid].
	//
	// With no Fields, all that is not ignored makes the key.
	Fields []string

	// Headers are also part of the key, such as the id of a task. Each must be
	// sent exactly once. Only a route can have them.
	Headers []string

	// Ignore are the fields that may differ between attempts: timestamps, text
	// that a model wrote. To ignore a path value the intent needs a Name, since the
	// default has the whole path. Without one, the route answers 500 and runs nothing.
	Ignore []string

	// Exact is for ids that differ only in case or spelling. Without it, a request whose key is
	// new gets [ErrRequestMismatch] if a record stands for the same fields in another spelling:
	// letter case, spaces, "$1,200.00" for 1200, 10:00:00 for 10:00, a list of one, null for absent.
	Exact bool
}

// IntentKey returns the key for an action with these JSON parameters, to send as
// an Idempotency-Key. The intent needs a Name and can have no Headers. A route
// with the same Name and Fields derives the same key from the same values, so
// [RecordID] finds its record. Parameters without a clear intent are an [*Error]
// that matches [ErrIntentInvalid].
//
// The key can be guessed, so it is safe only with a server that keeps its
// callers' keys apart.
func IntentKey(intent Intent, params json.RawMessage) (string, error) {
	var call Call
	err := call.Identify(params, &intent, nil)
	return call.Key, err
}

// Identify fills in what a call asks for from its JSON parameters, as [Do] does:
// Params, which compares them by meaning, and Fields. Under an intent, which needs
// a Name and can have no Headers, it also sets Key and Likeness. intent may be nil, and labels
// are as [Route.Labels].
//
// Parameters without a clear intent are an [*Error], for [Guard.Refuse] and the
// caller. A derived key can be guessed, so the call should have a Scope.
func (c *Call) Identify(params json.RawMessage, intent *Intent, labels []string) error {
	err := errors.Join(intent.validate(), validateLabels("Call", labels))
	if intent != nil && intent.Name == "" {
		err = errors.Join(errors.New("idempotency: Intent.Name is empty: name the action, such as pay_invoice"), err)
	}
	if err != nil {
		return err
	}
	return c.identify(params, intent, labels)
}

func (in *Intent) spec(labels []string) intent.Spec {
	return intent.Spec{Name: in.Name, Fields: in.Fields, Headers: in.Headers, Ignore: in.Ignore, Labels: labels, Near: intent.NearnessOf(in.Exact)}
}

func (in *Intent) clone() *Intent {
	if in == nil {
		return nil
	}
	return &Intent{in.Name, slices.Clone(in.Fields), slices.Clone(in.Headers), slices.Clone(in.Ignore), in.Exact}
}

// validate reports every mistake in an intent, which may be nil.
func (in *Intent) validate() error {
	if in == nil {
		return nil
	}
	return in.spec(nil).Validate("idempotency: Intent.")
}

// validateLabels reports every mistake in the Labels of the type named owner.
func validateLabels(owner string, labels []string) error {
	c := checkOf(owner)
	c.Labels(labels)
	return c.Err()
}

var errHeadersWithoutRequest = errors.New("idempotency: Intent.Headers needs an HTTP request: put the value in the parameters, and name it in Fields")

// identify is Identify for an intent and labels that are known to be valid.
func (c *Call) identify(params []byte, in *Intent, labels []string) error {
	switch {
	case in == nil:
		c.Params, c.Fields = fingerprint.JSON(params), intent.JSONLabels(labels, params)
		return nil
	case len(in.Headers) > 0:
		return errHeadersWithoutRequest
	}
	id, err := in.spec(labels).JSON(params, nil)
	if c.Fields = id.Fields; err != nil { // what could be read
		refusal := unclearIntent(err)
		if e, ok := errors.AsType[*intent.Error](err); ok && e.IsOfLetterCase() && c.Front == frontDo {
			refusal.Detail += " An intent names the fields of Params as JSON does: give each struct field a json tag with the intent's name for it."
		}
		return refusal
	}
	c.Key, c.Params, c.KeyDerived, c.Likeness = id.Key, id.Params, true, likenessOf(id)
	return nil
}

// deriveKey identifies a request by its route's intent.
func (h *guarded) deriveKey(call *Call, r *http.Request, body []byte) *Error {
	if _, err := recorder.ParsedOutside(r, body); err != nil {
		return h.badBody(err)
	}
	if in := h.route.Intent; in.Name == "" {
		if i := slices.IndexFunc(in.Ignore, func(name string) bool { return r.PathValue(name) != "" }); i >= 0 {
			h.warnOnce(&h.warnedIgnoredPath, r, "idempotency: a route refuses its requests: its intent ignores a part of the path but has no name, "+
				"so the whole path is in the key and each value would run again. Set Intent.Name, which changes every key, "+
				"or take the wildcard out of Intent.Ignore", slog.String("ignored", in.Ignore[i]))
			refusal := refusef(ErrIntentInvalid, ID{}, "The server's intent for this route is not valid, so nothing ran. Its log says why.")
			refusal.Status = http.StatusInternalServerError // the request is not to blame
			return refusal
		}
	}
	id, err := h.route.Intent.spec(h.route.Labels).Request(r, body, h.route.MaxRequestBytes)
	call.Key, call.Params, call.Fields, call.Likeness = id.Key, id.Params, id.Fields, likenessOf(id)
	if id.Former != nil {
		call.Former = &FormerCall{Key: id.Former.Key, Params: fingerprint.Vary(id.Former.Params, r, h.route.Vary)}
	}
	if _, unclear := errors.AsType[*intent.Error](err); unclear {
		return unclearIntent(err)
	}
	if err != nil {
		return h.badBody(err)
	}
	return nil
}

func unclearIntent(err error) *Error {
	return refusef(ErrIntentInvalid, ID{}, "Nothing ran, as it is not clear which action this is: %v.", err)
}
