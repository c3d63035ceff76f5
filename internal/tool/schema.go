package tool

import (
	"encoding/json"
	"slices"
	"strings"

	"github.com/google/jsonschema-go/jsonschema"

	"github.com/idempotency/idempotency/internal/identity/intent"
	"github.com/idempotency/idempotency/internal/jsontree"
)

const (
	// maxSchemaBytes bounds a schema with its references written out. One that refers
	// to itself has no such size, and could keep the validator going for ever.
	maxSchemaBytes = 64 << 10

	// maxCheckCost bounds that size times the size of the arguments.
	maxCheckCost = 1 << 28
)

// dialects are the values of $schema that the validator knows. It reports any other as it does a misfit.
var dialects = []string{
	"", "https://json-schema.org/draft/2020-12/schema", "http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft-07/schema#",
}

// CheckArguments says why arguments do not fit a tool's input schema. It returns nil
// if they do, and also if it cannot tell, which leaves them to the server.
func CheckArguments(schema jsontree.Value, arguments []byte) error {
	_, misfit := check(schema, arguments)
	return misfit
}

// HintsOf returns what an input schema says about which calls are near each other.
func HintsOf(schema jsontree.Value) intent.Hints {
	return intent.HintsOf(schema, (&measure{root: schema}).follow)
}

// Fits reports whether an object is known to fit a schema.
func Fits(schema jsontree.Value, object []byte) bool {
	checked, misfit := check(schema, object)
	return checked && misfit == nil
}

func check(schema jsontree.Value, object []byte) (checked bool, misfit error) {
	if schema.Kind() != jsontree.Object || len(schema.Raw()) > maxSchemaBytes {
		return false, nil
	}
	m := measure{root: schema}
	if !m.add(schema) || int64(m.bytes)*int64(len(object)) > maxCheckCost {
		return false, nil
	}
	var value map[string]any
	resolved := compile(schema)
	if readable := len(object) == 0 || json.Unmarshal(object, &value) == nil; !readable || resolved == nil {
		return false, nil
	}
	if value == nil {
		value = map[string]any{}
	}
	return true, resolved.Validate(value)
}

// compile returns nil for a schema that cannot be used. With no loader, it fetches nothing.
func compile(schema jsontree.Value) *jsonschema.Resolved {
	var s jsonschema.Schema
	if json.Unmarshal([]byte(schema.Raw()), &s) != nil || !slices.Contains(dialects, s.Schema) {
		return nil
	}
	resolved, _ := s.Resolve(nil)
	return resolved
}

// A measure adds up the size of a schema with its references written out.
type measure struct {
	root  jsontree.Value
	bytes int
}

// add reports whether the schema is still one to check by.
func (m *measure) add(v jsontree.Value) bool {
	if m.bytes++; v.Kind() == jsontree.String {
		m.bytes += len(v.Raw())
	}
	for item := range v.Items() {
		if !m.add(item) {
			return false
		}
	}
	for name, member := range v.Members() {
		m.bytes += len(name)
		if _, err := v.Only(name); err != nil || m.bytes > maxSchemaBytes || !m.add(member) {
			return false
		}
		switch name {
		case "$id", "$dynamicRef": // they change where a reference leads
			return false
		case "multipleOf": // the validator divides floats, and finds 19.99 no multiple of 0.01
			return false
		case "$ref":
			if target := m.follow(member.Text()); target.Kind() == jsontree.Missing || !m.add(target) {
				return false
			}
		}
	}
	return m.bytes <= maxSchemaBytes
}

// follow finds what a reference names, if that is a plain path of members within the schema.
func (m *measure) follow(ref string) jsontree.Value {
	path, local := strings.CutPrefix(ref, "#/")
	if !local || strings.ContainsAny(path, "~%") {
		return jsontree.Value{}
	}
	v := m.root
	for name := range strings.SplitSeq(path, "/") {
		v = v.Get(name)
	}
	return v
}
