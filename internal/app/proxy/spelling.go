package proxy

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"regexp"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/jsontree"
	"github.com/idempotency/idempotency/internal/lookup"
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
	doc, _ := jsontree.Parse(plainText(r.Header, body, rt.MaxRequestBytes)) // only JSON has numbers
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
		body, _ := io.ReadAll(r.Body) // the guard has it in memory
		if spelling, odd := errors.AsType[spellingError](rt.checkSpelling(r, body)); odd {
			idempotency.Declare(r.Context(), idempotency.EffectNone)
			idempotency.WriteError(w, r, spelling.refusal())
			return
		}
		r = r.WithContext(r.Context())
		r.Body = io.NopCloser(bytes.NewReader(body))
		next.ServeHTTP(w, r)
	})
}
