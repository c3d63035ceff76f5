package intent

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"

	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// A content is a body, read in every way that a handler might read it.
type content struct {
	doc  jsontree.Value
	form []formField

	// misread is what FormValue finds in JSON that is labelled as a form, such as
	// an invoice in {"note":"&invoice=B&"}. It can only contradict a value.
	misread []formField

	// unread says why the body was not searched for fields, if it was not.
	unread string

	// digest returns the fingerprint of a query and of the body less the ignored fields.
	digest func(rawQuery string, ignore []string, same matching) ([32]byte, error)
}

const (
	formType    = "application/x-www-form-urlencoded"
	formTrouble = "parses only in part: it has a bad % escape, an unescaped semicolon or too many pairs"
)

// readContent fails if a handler might find a field that the result does not have.
func readContent(header http.Header, body []byte, maxInflated int64) (_ content, err error) {
	if len(body) > 0 {
		if body, err = fingerprint.Inflate(header, body, maxInflated); err != nil {
			return content{}, err
		}
	}
	switch {
	case len(body) == 0:
		return formContent(nil), nil
	case len(header["Content-Type"]) > 1:
		return content{}, errors.New("the request has more than one Content-Type")
	}
	contentType := header.Get("Content-Type")
	label, _, _ := strings.Cut(contentType, ";")
	label = strings.ToLower(strings.TrimSpace(label))

	// Many handlers decode JSON whatever its label, and curl -d calls it a form.
	text := bytes.TrimPrefix(body, bom)
	start := bytes.TrimLeft(text, " \t\r\n")
	if label == "multipart/form-data" && !holdsObject(start) {
		return multipartContent(contentType, body)
	}
	mustBeJSON := label == "application/json" || strings.HasSuffix(label, "+json") || holdsObject(start)
	if mustBeJSON || bytes.HasPrefix(start, []byte("[")) {
		doc, err := jsontree.ParseInPlace(text)
		switch {
		case err == nil && label == formType:
			misread, _ := url.ParseQuery(string(body)) // FormValue, too, takes the pairs that parse
			return jsonContent(doc, text, formFields(misread)), nil
		case err == nil:
			return jsonContent(doc, text, nil), nil
		case mustBeJSON:
			return content{}, fmt.Errorf("the body is not valid JSON: %w", err)
		}
	}
	if label != formType {
		return content{unread: "the body is neither JSON nor a form", digest: func(rawQuery string, _ []string, _ matching) ([32]byte, error) {
			return plainDigest(rawQuery, contentType, body)
		}}, nil
	}
	form, err := url.ParseQuery(string(body))
	if err != nil {
		return content{}, errors.New("the form " + formTrouble)
	}
	c := formContent(form)
	if !looksLikeForm(start) {
		c.unread = "the body is labelled as a form, but looks like neither a form nor JSON"
	}
	return c, nil
}

// looksLikeForm tells a form from other text that was sent with a form's label, as
// curl -d does. Nearly any text parses as a form, but its first name gives it away.
func looksLikeForm(text []byte) bool {
	name, _, hasValue := bytes.Cut(text, []byte("="))
	return hasValue && !bytes.ContainsAny(name, "<{\"`\n\x00")
}

// holdsObject reports whether text starts like an object, or like an array of them.
func holdsObject(text []byte) bool {
	return bytes.HasPrefix(bytes.TrimLeft(text, "[ \t\r\n"), []byte("{"))
}

func jsonContent(doc jsontree.Value, text []byte, misread []formField) content {
	var unread string
	if doc.Kind() == jsontree.String {
		unread = "the body is one JSON string, as when JSON is encoded twice"
	}
	return content{doc: doc, misread: misread, unread: unread, digest: func(rawQuery string, ignore []string, same matching) ([32]byte, error) {
		kept, err := without(doc, text, ignore, same)
		if err != nil {
			return [32]byte{}, err
		}
		return plainDigest(rawQuery, "application/json", kept)
	}}
}

func formContent(form url.Values) content {
	return content{form: formFields(form), digest: func(rawQuery string, ignore []string, same matching) ([32]byte, error) {
		return fingerprint.Form(rawQuery, keepValues(form, ignore, same), nil)
	}}
}

// plainDigest is the fingerprint of a body that has no Content-Encoding.
func plainDigest(rawQuery, contentType string, body []byte) ([32]byte, error) {
	return fingerprint.Request(rawQuery, http.Header{"Content-Type": {contentType}}, body, 0)
}
