package lookup

import (
	"fmt"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// Omitted returns those of an intent's fields that a look-up does not ask by. Without
// them, it can find another write.
func Omitted(fields, asked []string) []string {
	return slices.DeleteFunc(slices.Clone(fields), func(field string) bool {
		return slices.ContainsFunc(asked, func(a string) bool { return within(field, a) })
	})
}

// ignored returns those of the fields asked by in which a retry may differ from the
// first attempt. By them, a look-up can miss the write.
func ignored(asked, ignore []string) []string {
	return slices.DeleteFunc(slices.Clone(asked), func(a string) bool {
		return !slices.ContainsFunc(ignore, func(i string) bool { return within(a, i) || within(i, a) })
	})
}

// within reports whether a dotted path is outer, or leads into it.
func within(path, outer string) bool { return strings.HasPrefix(path+".", outer+".") }

// Uncovered returns the dotted paths of an object's members that are within none of
// the covered paths. It is Omitted for an intent that takes all of a request.
func Uncovered(object jsontree.Value, covered []string) (paths []string) {
	for name, member := range object.Members() {
		var inner []string
		for _, path := range covered {
			if rest, ok := strings.CutPrefix(path, name+"."); ok {
				inner = append(inner, rest)
			}
		}
		switch {
		case slices.Contains(covered, name):
		case len(inner) > 0 && member.Kind() == jsontree.Object:
			for _, path := range Uncovered(member, inner) {
				paths = append(paths, name+"."+path)
			}
		default:
			paths = append(paths, name)
		}
	}
	return paths
}

// SplitHeaders sorts the names that a look-up asks by into fields and an intent's
// headers. A name that the intent has as both is the field.
func SplitHeaders(asked, fields, headers []string) (askedFields, askedHeaders []string) {
	for _, name := range asked {
		if slices.Contains(headers, name) && !slices.Contains(fields, name) {
			askedHeaders = append(askedHeaders, name)
		} else {
			askedFields = append(askedFields, name)
		}
	}
	return askedFields, askedHeaders
}

// Unasked returns the fields and headers of an intent that a look-up does not ask by.
func Unasked(asked, fields, headers []string) []string {
	askedFields, askedHeaders := SplitHeaders(asked, fields, headers)
	return slices.Concat(Omitted(fields, askedFields),
		slices.DeleteFunc(slices.Clone(headers), func(name string) bool { return slices.Contains(askedHeaders, name) }))
}

// CheckIgnored fails if a look-up asks by what an intent ignores.
func CheckIgnored(asked, ignore []string) error {
	if names := ignored(asked, ignore); len(names) > 0 {
		return fmt.Errorf("asks by %q, which the intent ignores, so it could miss the first attempt and let the write run twice: "+
			"ask by the intent's fields", names)
	}
	return nil
}

// Warning says what a look-up that omits these fields and headers cannot do.
func Warning(omitted []string) string {
	return fmt.Sprintf(`does not ask by the intent's %q, so it can say "absent" but never "found": ask by each, or name it under where`, omitted)
}
