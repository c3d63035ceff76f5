package intent

import (
	"encoding/hex"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/identity/fingerprint"
	"github.com/idempotency/idempotency/internal/jsontree"
)

// Some senders put JSON in one value of a form, as Slack does in payload={"user":…}.
// A path that goes on past such a value's name reaches into that JSON.

// inside returns what is left of path after the name of a form's field, if anything.
func inside(name, path string, same matching) (rest string, ok bool) {
	rest, ok = step(formPath(path), name, same)
	return rest, ok && rest != ""
}

// asJSON returns the zero Value unless text is an object or an array.
func asJSON(text string) jsontree.Value {
	if !startsAsJSON(text) {
		return jsontree.Value{}
	}
	doc, _ := jsontree.ParseInPlace([]byte(text)) // what does not parse is plain text
	return doc
}

func startsAsJSON(text string) bool {
	start := strings.TrimLeft(text, " \t\r\n")
	return strings.HasPrefix(start, "{") || strings.HasPrefix(start, "[")
}

// findInValues finds a field in the JSON that a form's values hold.
func findInValues(fields []formField, path string, allowGaps bool) (found value, problem string) {
	holders := 0
	for _, f := range fields {
		rest, ok := inside(f.path, path, anyCase)
		if !ok {
			continue
		}
		holders++
		v, trouble := findJSON(asJSON(f.text), rest, allowGaps)
		switch _, exact := inside(f.path, path, exactCase); {
		case trouble != "":
			return value{}, trouble
		case !v.present():
		case f.problem != "":
			return value{}, f.problem
		case !exact:
			return value{}, spelled(f.path)
		default:
			found = v
		}
	}
	if found.present() && holders > 1 {
		return value{}, givenTwice // a server reads the first or the last
	}
	return found, ""
}

// withoutInner returns what stands for a field's JSON less the ignored members, and
// false if the value is no JSON or no ignored path leads into it.
func withoutInner(name, text string, ignore []string, same matching) (string, bool) {
	var paths []string
	for _, path := range ignore {
		if rest, ok := inside(name, path, same); ok {
			paths = append(paths, rest)
		}
	}
	if len(paths) == 0 {
		return "", false
	}
	doc := asJSON(text)
	if doc.Kind() == jsontree.Missing {
		return "", false
	}
	kept, err := removals(doc, paths, same).Apply(doc)
	if err != nil {
		return "", false // the whole value counts, which errs towards a mismatch
	}
	digest := fingerprint.JSON(kept)
	return "{" + hex.EncodeToString(digest[:]) + "}", true
}

// keepValues is keep, which also leaves ignored members out of the JSON in a value.
func keepValues[M ~map[string][]string](form M, ignore []string, same matching) M {
	if len(ignore) == 0 {
		return form
	}
	kept := keep(form, ignore, same)
	for name, values := range kept {
		if !slices.ContainsFunc(values, startsAsJSON) {
			continue
		}
		values, path := slices.Clone(values), formPath(name)
		for i, text := range values {
			if rest, cut := withoutInner(path, text, ignore, same); cut {
				values[i] = rest
			}
		}
		kept[name] = values
	}
	return kept
}

// reachesInto reports whether an ignored path leads into the JSON of one of the request's values.
func (q *request) reachesInto(path string) bool {
	holds := func(f formField) bool {
		_, ok := inside(f.path, path, anyCase)
		return ok && asJSON(f.text).Kind() != jsontree.Missing
	}
	return slices.ContainsFunc(q.queryFields, holds) || slices.ContainsFunc(q.content.form, holds)
}
