package intent

import (
	"slices"
	"strings"
)

// labels returns the text of those fields that are there, and not ambiguous. It is nil only if there are no paths.
func labels(paths []string, find finder) map[string]string {
	if len(paths) == 0 {
		return nil
	}
	fields := map[string]string{}
	for _, path := range paths {
		if v, _ := find(path, true); v.present() {
			fields[path] = strings.Clone(v.text)
		}
	}
	return fields
}

// LabelsHeader reports whether labels name a header of an intent. Only then does its
// value reach the journal, since a header is where credentials are.
func LabelsHeader(labels []string, header string) bool {
	return slices.ContainsFunc(labels, func(label string) bool { return strings.EqualFold(label, header) })
}
