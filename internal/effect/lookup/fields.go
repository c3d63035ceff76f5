package lookup

import (
	"fmt"
	"slices"
	"strings"
)

// Omitted returns those of an intent's fields that a look-up does not ask by. Without
// them, it can find another write.
func Omitted(fields, asked []string) []string {
	return slices.DeleteFunc(slices.Clone(fields), func(field string) bool {
		return slices.ContainsFunc(asked, func(a string) bool { return within(field, a) })
	})
}

// Ignored returns those of the fields asked by in which a retry may differ from the
// first attempt. By them, a look-up can miss the write.
func Ignored(asked, ignore []string) []string {
	return slices.DeleteFunc(slices.Clone(asked), func(a string) bool {
		return !slices.ContainsFunc(ignore, func(i string) bool { return within(a, i) || within(i, a) })
	})
}

// within reports whether a dotted path is outer, or leads into it.
func within(path, outer string) bool { return strings.HasPrefix(path+".", outer+".") }

// Warnings says where a look-up that asks by these fields does not fit an intent.
func Warnings(asked, fields, ignore []string) (warnings []string) {
	if omitted := Omitted(fields, asked); len(omitted) > 0 {
		warnings = append(warnings, fmt.Sprintf("does not ask by the intent's %q, so it can find another write that differs only there: "+
			"ask by each field, or name it under where", omitted))
	}
	if ignored := Ignored(asked, ignore); len(ignored) > 0 {
		warnings = append(warnings, fmt.Sprintf("asks by %q, which the intent ignores, so it can miss the first attempt and its \"absent\" "+
			"settles nothing: ask by the intent's fields", ignored))
	}
	return warnings
}
