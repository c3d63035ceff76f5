package proxy

import (
	"errors"
	"fmt"
	"net/http"
	"regexp"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect/lookup"
	"github.com/idempotency/idempotency/internal/httpio/recorder"
	"github.com/idempotency/idempotency/internal/httpio/spool"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// plainNumber matches one spelling of each number.
var plainNumber = regexp.MustCompile(`^(?:0|-?[1-9]\d*|-?(?:0|[1-9]\d*)\.\d*[1-9])$`)

// A spellingError names a field whose number is not in its plain spelling.
type spellingError struct{ field string }

func (e spellingError) Error() string {
	return fmt.Sprintf("the field %q is a number that is not spelled plainly: write 7 or 7.5, not 7.0, 7.50 or 7e0", e.field)
}

func (e spellingError) refusal() *idempotency.Error {
	return idempotency.NewError(idempotency.ErrIntentInvalid, idempotency.ID{},
		"Nothing ran, as a lost answer could not be looked up: "+e.Error()+".")
}

// checkSpelling makes sure that a look-up's URL spells its values as the lost attempt
// did. 7 and 7.0 are one request to the guard, but may be two invoices to the
// upstream. Text that is spelled otherwise is a mismatch already.
func (rt *route) checkSpelling(r *http.Request, body []byte) error {
	doc, _ := jsontree.ParseInPlace(plainText(r.Header, body, rt.MaxRequestBytes)) // only JSON has numbers
	for _, field := range rt.Reconcile.Get.Names() {
		for _, v := range lookup.ValuesAt(doc, field) {
			if v.Kind() == jsontree.Number && !plainNumber.MatchString(v.Raw()) {
				return spellingError{field}
			}
		}
	}
	return nil
}

// refuseOddSpellings stands inside the guard, so that a retry of a write that has
// run gets its replay, and never a 400.
func (rt *route) refuseOddSpellings(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body := spool.New()
		defer body.Free()
		err := rt.parseBody(r, body, func(data []byte) error { return rt.checkSpelling(r, data) })
		if spelling, odd := errors.AsType[spellingError](err); odd {
			idempotency.Declare(r.Context(), idempotency.EffectNone)
			idempotency.WriteError(w, r, spelling.refusal())
			return
		} else if err != nil {
			idempotency.Declare(r.Context(), idempotency.EffectNone)
			idempotency.WriteError(w, r, idempotency.NewError(idempotency.ErrRequestCanceled, idempotency.ID{},
				"The proxy had no room for the request's body, so nothing ran. Send it again."))
			return
		}
		lent := new(recorder.BodyReader)
		lent.Lend(body)
		defer lent.Close()
		r = r.WithContext(r.Context())
		r.Body = lent
		next.ServeHTTP(w, r)
	})
}

// parseBody reads a guarded request's body into body, and calls parse once there
// is memory for that.
func (rt *route) parseBody(r *http.Request, body *spool.Body, parse func([]byte) error) error {
	if err := body.Fill(r.Body, r.ContentLength, rt.MaxRequestBytes); err != nil {
		return err
	}
	leave, err := spool.Parsing.Enter(r.Context(), max(body.Len(), fingerprint.InflatedSize(r.Header, body.Reader(), rt.MaxRequestBytes)))
	if err != nil {
		return err
	}
	defer leave()
	data, err := body.Bytes()
	if err != nil {
		return err
	}
	return parse(data)
}
