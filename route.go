package idempotency

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/settings"
)

// A Route says which requests [Guard.Middleware] guards, and how. The zero Route
// guards POST and PATCH requests that carry an Idempotency-Key header.
type Route struct {
	// Methods are the guarded methods. The default is POST and PATCH.
	Methods []string

	// Header carries the key. The default is Idempotency-Key.
	Header string

	// Required refuses a request without a key, which otherwise passes unguarded.
	// Intent, Transactional and Resume imply it.
	Required bool

	// Scope says who the caller is, as authentication has established it. Each
	// caller then has keys of its own, and an empty scope is refused.
	//
	// Without Scope all callers share the keys, and a record is bound to whatever may say who
	// made it: tokens, cookies, the host's name, headers that name a user or an account and,
	// if there is no credential, unknown headers. A request that differs gets [ErrCallerMismatch].
	Scope func(*http.Request) string

	// BindCredentials binds records to credentials although Scope is set. Use it
	// when the scope is only the caller's own claim, such as an unchecked header.
	BindCredentials bool

	// Credentials are headers that prove who is calling, though their names do not
	// look like it. With Scope, they need BindCredentials.
	Credentials []string

	// Vary are headers that choose the action, such as Stripe-Account or
	// X-HTTP-Method-Override. A retry must have the same values, or it gets
	// [ErrRequestMismatch]. Other headers are not compared.
	Vary []string

	// Intent derives the key from the request. Every request with a guarded method
	// is then guarded, and Header is not read. It needs Scope, since such a key can
	// be guessed, and rules out Fingerprint.
	Intent *Intent

	// Labels are more fields whose values go to the journal, to search by. They
	// are written as [Intent.Fields] are, need no Intent, and never cause a
	// refusal: one that is missing or ambiguous is left out. On a route with labels, a
	// write without a key still passes unguarded, but is journaled too.
	//
	// The value of one of [Intent.Headers] goes there only if it is named here too.
	Labels []string

	// API names what stands behind the handler, for a store that serves several.
	// A record is given to no route with another API.
	API string

	// Effect says what a response means, for handlers that do not call
	// [Declare]. Returning zero leaves the default: a response is saved, but
	// a 307, a 308, another guard's refusal and, under an intent, most of 4xx free
	// the key, and a 5xx is unknown if the route has an Intent or Reconcile.
	// docs/guarantee.md has the table. A response past MaxResponseBytes has no Body.
	Effect func(*Response) Effect

	// Reconcile reads the target's own record when a retry meets an unknown
	// outcome. It gets the retried request, and returns the response to replay if
	// the effect took place, or [ErrDidNotHappen] if it is sure that it did not.
	// Any other error leaves the outcome unknown. It must not write, and may be
	// called concurrently for one key. [DownstreamKey] and [IDFromContext] give it
	// what they gave the lost attempt. Under an intent, search by its Fields and Headers
	// alone: in any other field the retry may differ from the lost attempt (see [IsCorrection]).
	Reconcile func(*http.Request) (*Response, error)

	// ReadBeforeWrite asks Reconcile before every run, under the claim. That
	// catches a repeat after the record has expired, or one made by other means.
	// If the hook finds the action done with other parameters, it returns
	// [ErrRequestMismatch].
	ReadBeforeWrite bool

	// Transactional runs the handler in a transaction of the store, which must
	// be a [TxStore]. The handler's writes in it commit together with the saved
	// response, which is held back until then. After a crash the retry simply
	// runs, so the handler must have no effect outside the transaction.
	Transactional bool

	// Resume is your word that the handler is safe to run again, because each of its
	// effects is in a [Step], or is sent under [DownstreamKey] to a provider that honours
	// it. A retry then takes a lost attempt over, and a 5xx, a panic or an unknown effect
	// is not saved. That holds for this long from the first attempt, for a run that would
	// end within it; after that the outcome is unknown.
	//
	// It must exceed Timeout plus [Config.Lease], and rules out Transactional. The response
	// is held back until the handler has returned.
	Resume time.Duration

	// Shadow guards nothing. Every request with one of Methods runs as it would without the
	// middleware, also one without a key, and gets an entry in the journal with [VerdictShadowed].
	// The store is not used, so it rules out Transactional and Resume. Effect and Fingerprint
	// are called after the response, on another goroutine.
	Shadow bool

	// These override [Config] unless they are zero.
	TTL, Wait, Timeout, Settle time.Duration

	// MaxRequestBytes bounds the body of a guarded request, also once inflated.
	// The default is 16 MiB, and the most is 1 GiB.
	MaxRequestBytes int64

	// MaxResponseBytes bounds the body that is kept. The first caller gets a
	// longer one whole, and retries get [ErrResponseNotKept]. The default is
	// 4 MiB, and the most is 128 MiB.
	MaxResponseBytes int64

	// Fingerprint replaces the comparison of the query and the body by meaning,
	// for example with [RawFingerprint]. The method and the path always count.
	// It must not keep or change body. Its error is shown to the caller, in a 400.
	Fingerprint func(r *http.Request, body []byte) (Digest, error)

	// WriteError replaces [WriteError]. The headers that say whether to retry
	// are set before it is called.
	WriteError func(http.ResponseWriter, *http.Request, *Error)
}

// SingleCaller is the [Route.Scope] of a service that has one caller, or whose
// callers may all see each other's responses.
func SingleCaller(*http.Request) string { return "(single caller)" }

// Validate reports every mistake in the route.
func (r Route) Validate() error {
	c := checkOf("Route")
	c.Times(r.TTL, r.Wait, r.Timeout)
	c.Duration("Settle", r.Settle)
	c.Resume(r.Resume, r.Timeout, 0, r.Transactional)
	c.Labels(r.Labels)
	c.Credentials(r.Credentials, r.Scope != nil, r.BindCredentials)
	c.Vary(r.Vary)
	c.ReadBeforeWrite(r.ReadBeforeWrite, r.Reconcile != nil)
	c.Size("MaxRequestBytes", r.MaxRequestBytes, settings.RequestBytesLimit)
	c.Size("MaxResponseBytes", r.MaxResponseBytes, settings.ResponseBytesLimit)
	for _, m := range r.Methods {
		c.That(settings.IsMethod(m), "Methods has %q: want a method in upper case, such as POST", m)
	}
	c.That(r.Header == "" || settings.IsToken(r.Header), "Header is %q: want the name of a header", r.Header)
	if r.Intent != nil {
		c.Intent(r.Intent.spec(nil), r.Scope != nil, "use SingleCaller")
		c.That(r.Fingerprint == nil, "Fingerprint cannot go with Intent: say in Intent.Ignore what may differ")
	}
	c.That(!r.Shadow || !r.Transactional && r.Resume == 0, "Shadow cannot go with Transactional or Resume, which need the store")
	return c.Err()
}

// hasFields reports whether the route's entries in the journal can be searched for.
func (r *Route) hasFields() bool { return len(r.Labels) > 0 || r.Intent != nil }

// withDefaults returns a copy that shares nothing with the caller's.
func (r Route) withDefaults() Route {
	r.Methods, r.Labels, r.Intent = slices.Clone(r.Methods), slices.Clone(r.Labels), r.Intent.clone()
	r.Credentials, r.Vary = fingerprint.HeaderNames(r.Credentials), fingerprint.HeaderNames(r.Vary)
	r.Required = r.Required || r.Intent != nil || r.Transactional || r.Resume > 0
	if len(r.Methods) == 0 {
		r.Methods = []string{http.MethodPost, http.MethodPatch}
	}
	r.Header = http.CanonicalHeaderKey(cmp.Or(r.Header, settings.KeyHeader))
	r.MaxRequestBytes = cmp.Or(r.MaxRequestBytes, settings.MaxRequestBytes)
	r.MaxResponseBytes = cmp.Or(r.MaxResponseBytes, settings.MaxResponseBytes)
	if r.WriteError == nil {
		r.WriteError = WriteError
	}
	return r
}
