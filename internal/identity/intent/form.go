package intent

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"unicode"

	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/identity/parts"
)

// A formField is one value of a query or a form.
type formField struct {
	path, text string
	problem    string // why its text cannot be relied on
}

func formFields(form url.Values) []formField {
	fields := make([]formField, 0, len(form))
	for name, values := range form {
		path := formPath(name)
		for _, text := range values {
			fields = append(fields, formField{path: path, text: text})
		}
	}
	return fields
}

func findForm(fields []formField, path string, allowGaps bool) (value, string) {
	path = formPath(path)
	var found *formField
	for i := range fields {
		if anyCase(fields[i].path, path) {
			if found != nil {
				return value{}, givenTwice
			}
			found = &fields[i]
		}
	}
	inner, problem := findInValues(fields, path, allowGaps)
	switch {
	case problem != "":
		return value{}, problem
	case inner.present() && found != nil:
		return value{}, givenTwice
	case inner.present():
		return inner, ""
	case found == nil:
		return value{}, ""
	case found.path != path:
		return value{}, spelled(found.path)
	case found.problem != "":
		return value{}, found.problem
	}
	return checkedText(found.text)
}

func checkedText(text string) (value, string) {
	if isBlank(text) {
		return value{}, isEmpty
	}
	return textValue(text), ""
}

// keep returns a form less the ignored names and those inside them.
func keep[M ~map[string]V, V any](form M, ignore []string, same matching) M {
	if len(ignore) == 0 {
		return form
	}
	paths := make([]string, len(ignore))
	for i, path := range ignore {
		paths[i] = formPath(path)
	}
	kept := make(M, len(form))
	for name, v := range form {
		if name := formPath(name); slices.ContainsFunc(paths, func(path string) bool { return within(name, path, same) }) {
			continue
		}
		kept[name] = v
	}
	return kept
}

// fileText stands for an upload, whose content must not reach the journal.
func fileText(content io.Reader) (string, error) {
	h := sha256.New()
	if n, err := io.Copy(h, content); n == 0 || err != nil {
		return "", err
	}
	return "sha256:" + hex.EncodeToString(h.Sum(nil)), nil
}

// parsedContent reads a body that outer middleware has turned into a form.
func parsedContent(r *http.Request) (content, error) {
	multi := r.MultipartForm
	if multi == nil {
		return formContent(r.PostForm), nil
	}
	fields := formFields(multi.Value)
	for name, files := range multi.File {
		for _, file := range files {
			text, err := uploadText(file)
			if err != nil {
				return content{}, fmt.Errorf("read the file uploaded as %.64q: %w", name, err)
			}
			fields = append(fields, formField{path: formPath(name), text: text})
		}
	}
	return content{form: fields, digest: func(rawQuery string, ignore []string, same matching) ([32]byte, error) {
		return fingerprint.Form(rawQuery, keepValues(r.PostForm, ignore, same),
			&multipart.Form{Value: keepValues(multi.Value, ignore, same), File: keep(multi.File, ignore, same)})
	}}, nil
}

func uploadText(file *multipart.FileHeader) (string, error) {
	f, err := file.Open()
	if err != nil {
		return "", err
	}
	defer f.Close()
	return fileText(f)
}

func multipartContent(contentType string, body []byte) (content, error) {
	fields, digests, err := readParts(contentType, body)
	if err != nil {
		return content{}, fmt.Errorf("the multipart body %w", err)
	}
	return content{form: fields, digest: func(rawQuery string, ignore []string, same matching) ([32]byte, error) {
		byName := map[string][]string{}
		for i, part := range digests {
			if rest, cut := withoutInner(fields[i].path, fields[i].text, ignore, same); cut {
				part.digest = rest
			}
			byName[part.name] = append(byName[part.name], part.digest)
		}
		return fingerprint.Form(rawQuery, nil, &multipart.Form{Value: keep(byName, ignore, same)})
	}}, nil
}

type namedDigest struct{ name, digest string }

// readParts returns a form's fields and, in the same order, the digests of its parts.
func readParts(contentType string, body []byte) (fields []formField, digests []namedDigest, err error) {
	_, params, err := mime.ParseMediaType(contentType)
	if err != nil || params["boundary"] == "" {
		return nil, nil, errors.New("has no boundary in its Content-Type")
	}
	var data bytes.Buffer
	data.Grow(len(body) + bytes.MinRead)
	err = parts.Each(body, params["boundary"], unicode.IsSpace, func(part *multipart.Part) error {
		data.Reset()
		if _, err := data.ReadFrom(part); err != nil {
			return parts.Unparsable(len(fields) + 1)
		}
		name := part.FormName()
		if name == "" || len(part.Header["Content-Disposition"]) > 1 {
			return fmt.Errorf("has no clear name for part %d", len(fields)+1)
		}
		fields = append(fields, partField(part, data.Bytes()))
		digests = append(digests, namedDigest{name, partDigest(part, data.Bytes())})
		return nil
	})
	return fields, digests, err
}

func partField(part *multipart.Part, data []byte) formField {
	field := formField{path: formPath(part.FormName())}
	if part.FileName() == "" {
		field.text = string(data)
	} else {
		field.text, _ = fileText(bytes.NewReader(data)) // memory cannot fail
	}
	for _, encoding := range part.Header["Content-Transfer-Encoding"] {
		if !slices.Contains([]string{"7bit", "8bit", "binary"}, strings.ToLower(encoding)) {
			field.problem = "has a Content-Transfer-Encoding, which some servers undo and others do not"
		}
	}
	return field
}

func partDigest(part *multipart.Part, data []byte) string {
	in := newInput()
	for _, name := range slices.Sorted(maps.Keys(part.Header)) {
		for _, text := range part.Header[name] {
			in.text("", name)
			in.text("", text)
		}
	}
	in.raw(";")
	in.flush()
	in.hash.Write(data)
	return string(in.hash.Sum(nil))
}
