package proxy

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/effect/answer"
	"github.com/idempotency/idempotency/internal/httpio/spool"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/identity/parts"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// choose is find, past the routes whose "only" leaves the request out. It refuses a request
// that might be a route's write, and cannot be shown to be. beforeRead is called before
// the body is read, with its limit. The caller must call freeBody.
func (rr router) choose(r *http.Request, beforeRead func(limit int64)) (*route, *http.Request, *idempotency.Error) {
	var passed []*route
	for {
		rt, routed := rr.find(r, passed...)
		if len(rt.Only) == 0 && !rt.ignoresRPCID() {
			return rt, routed, nil
		}
		if _, read := r.Body.(*requestBody); !read {
			beforeRead(rt.MaxRequestBytes)
		}
		body := readAhead(r, rt.MaxRequestBytes)
		routed.Body = body
		switch takes, refusal := rt.takes(routed, body); {
		case takes, refusal != nil && rt.Shadow:
			return rt, routed, nil
		case refusal != nil:
			return rt, routed, refusal
		}
		passed = append(passed, rt)
	}
}

func (rt *route) takes(r *http.Request, body *requestBody) (bool, *idempotency.Error) {
	if len(rt.Only) == 0 {
		return true, nil
	}
	var fit answer.Fit
	var unparsed error
	err := body.inspect(r.Context(), rt.MaxRequestBytes, func(text []byte) { fit, unparsed = fitOfRequest(rt.Only, r, text) })
	why, cause := idempotency.ErrIntentInvalid, ""
	switch {
	case errors.Is(err, fingerprint.ErrTooLarge):
		why, cause = idempotency.ErrRequestTooLarge, fmt.Sprintf("its body is larger than %d bytes, as sent or once inflated", rt.MaxRequestBytes)
	case errors.Is(err, spool.ErrDisk):
		why, cause = idempotency.ErrStoreUnavailable, "the server has no room for its body"
	case err != nil, unparsed != nil:
		why, cause = idempotency.ErrBodyUnreadable, cmp.Or(err, unparsed).Error()
	case fit == answer.Partly:
		cause = "some of its items are guarded and others are not, so send them apart"
	case fit == answer.Unclear:
		cause = "a field is given twice, or its name or value is in another letter case"
	default:
		return fit == answer.Wholly, nil
	}
	names := make([]string, len(rt.Only))
	for i, c := range rt.Only {
		names[i] = c.Name
	}
	return false, idempotency.NewError(why, idempotency.ID{},
		fmt.Sprintf("Nothing ran, as it is not clear from %q whether this request is to be guarded: %s.", names, cause))
}

// fitOfRequest looks for each field wherever the upstream might: in the path, the query, a form and JSON.
func fitOfRequest(only answer.Where, r *http.Request, body []byte) (answer.Fit, error) {
	values, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return 0, fmt.Errorf("the query does not parse: %w", err)
	}
	doc, err := parseBody(r.Header, body, values)
	fit, inBody := answer.Wholly, answer.Where(nil)
	for _, c := range only {
		if value := r.PathValue(c.Name); value != "" {
			values.Add(c.Name, value)
		}
		if f := fitOfValues(c, values); f == answer.Not {
			inBody = append(inBody, c)
		} else {
			fit = min(fit, f)
		}
	}
	if len(inBody) == 0 {
		return fit, nil
	}
	return min(fit, inBody.Fit(doc)), err
}

func fitOfValues(c answer.Condition, values url.Values) answer.Fit {
	var fits []answer.Fit
	for name, texts := range values {
		for _, text := range texts {
			if name == c.Name {
				fits = append(fits, c.FitText(text))
			} else if strings.EqualFold(name, c.Name) {
				fits = append(fits, answer.Unclear)
			} else if rest, ok := strings.CutPrefix(c.Name, name+"."); ok {
				doc, err := jsontree.Parse([]byte(text))
				if err != nil {
					return answer.Unclear
				}
				fits = append(fits, answer.Where{{Name: rest, Values: c.Values}}.Fit(doc))
			}
		}
	}
	switch {
	case len(fits) == 0:
		return answer.Not
	case slices.Min(fits) != slices.Max(fits):
		return answer.Unclear
	}
	return fits[0]
}

const maxFormParts = 1000

// parseBody returns a body's JSON, whatever its label, and adds the fields of a form to values.
func parseBody(header http.Header, body []byte, values url.Values) (none jsontree.Value, _ error) {
	start := bytes.TrimSpace(body)
	label, params, _ := mime.ParseMediaType(header.Get("Content-Type"))
	switch {
	case len(start) == 0:
		return none, nil
	case len(header["Content-Type"]) > 1:
		return none, errors.New("it has more than one Content-Type")
	case label == "application/x-www-form-urlencoded":
		// curl gives JSON this label too, so such a body is read in both ways.
		form, err := url.ParseQuery(string(body))
		for name, texts := range form {
			values[name] = append(values[name], texts...)
		}
		if name, _, ok := bytes.Cut(start, []byte("=")); ok && err == nil && !bytes.ContainsAny(name, "<{\"\x00") {
			return none, nil
		}
	case label == "multipart/form-data" && start[0] != '{' && start[0] != '[':
		if err := parts.CheckHeaders(body, params["boundary"]); err != nil {
			return none, fmt.Errorf("its multipart form %w", err)
		}
		return none, addParts(multipart.NewReader(bytes.NewReader(body), params["boundary"]), values)
	}
	doc, err := jsontree.ParseInPlace(body)
	if err != nil {
		return none, fmt.Errorf("its body is neither a form nor JSON: %w", err)
	} else if doc.Kind() != jsontree.Object && doc.Kind() != jsontree.Array {
		return none, errors.New("its body is JSON, but neither an object nor an array")
	}
	return doc, nil
}

func addParts(form *multipart.Reader, values url.Values) error {
	for range maxFormParts + 1 {
		part, err := form.NextPart()
		if err == io.EOF { //nolint:errorlint // a wrapped one is a form that is cut off
			return nil
		}
		if err == nil && part.FileName() == "" {
			var text []byte
			text, err = io.ReadAll(part)
			values.Add(part.FormName(), string(text))
		}
		if err != nil {
			return errors.New("its multipart form does not parse")
		}
	}
	return fmt.Errorf("its form has more than %d parts", maxFormParts)
}
