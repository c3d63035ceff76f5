package lossless

import (
	"bytes"
	"encoding"
	"encoding/json"
	"reflect"
	"unicode/utf8"
)

var notUTF8 = &loss{why: "is not UTF-8, so JSON would make different values equal: use []byte"}

// hasReplacement reports whether JSON has the escape that Marshal writes for a byte that is not
// UTF-8. That is only a reason to search: valid text, and JSON from elsewhere, can have it too.
func hasReplacement(data []byte) bool { return bytes.Contains(data, []byte(`\ufffd`)) }

// A search looks through a value for what its type does not tell.
type search struct {
	text bool // also for strings that are not UTF-8
}

func (s search) value(v reflect.Value) *loss {
	t := v.Type()
	switch verdict := verdictOn(use{t: t, addressable: v.CanAddr()}); {
	case verdict.lost != nil:
		return verdict.lost
	case !verdict.dependsOnValue && !s.text:
		return nil
	case t.Kind() == reflect.Pointer || t.Kind() == reflect.Interface:
		if v.IsNil() {
			return nil
		}
		return s.value(v.Elem())
	case encoderOf(t, v.CanAddr()) != "":
		if s.text && encodesInvalidText(v) {
			return notUTF8
		}
		return nil
	}

	switch t.Kind() {
	case reflect.String:
		if s.text && !utf8.ValidString(v.String()) {
			return notUTF8
		}
	case reflect.Struct:
		return s.fields(v)
	case reflect.Slice, reflect.Array:
		for i := 0; i < v.Len() && t.Elem() != reflect.TypeFor[byte](); i++ {
			if lost := s.value(v.Index(i)); lost != nil {
				return lost.under("[]")
			}
		}
	case reflect.Map:
		for key, elem := range v.Seq2() {
			if s.text && s.value(key) != nil {
				return notUTF8.under("[key]")
			}
			if lost := s.value(elem); lost != nil {
				return lost.under("[]")
			}
		}
	default:
	}
	return nil
}

func (s search) fields(v reflect.Value) *loss {
	layout := layoutOf(v.Type())
	// An error below is an embedded pointer that is nil, and so holds nothing.
	for _, f := range layout.extensions {
		if set, err := v.FieldByIndexErr(f.index); err == nil && set.Kind() == reflect.Map && set.Len() > 0 {
			return &loss{f.path, "holds protobuf extensions, which JSON leaves out: use the message's bytes"}
		}
	}
	for _, f := range layout.fields {
		if value, err := v.FieldByIndexErr(f.index); err == nil {
			if lost := s.value(value); lost != nil {
				return lost.under(f.path)
			}
		}
	}
	return nil
}

// encodesInvalidText reports whether a value that encodes itself loses bytes that are not UTF-8.
func encodesInvalidText(v reflect.Value) bool {
	if v.CanAddr() {
		v = v.Addr()
	}
	if m, ok := reflect.TypeAssert[json.Marshaler](v); ok {
		// The escape is either its own, or that of a call of Marshal within it.
		data, _ := m.MarshalJSON()
		return hasReplacement(data) && holdsInvalidText(v, map[visit]bool{})
	}
	m, _ := reflect.TypeAssert[encoding.TextMarshaler](v)
	text, _ := m.MarshalText()
	return !utf8.Valid(text)
}

// A visit is a pointer, map or slice that has been followed.
type visit struct {
	t      reflect.Type
	at     uintptr
	length int
}

// holdsInvalidText searches all of v, exported or not.
func holdsInvalidText(v reflect.Value, seen map[visit]bool) bool {
	if kind := v.Kind(); kind == reflect.Pointer || kind == reflect.Map || kind == reflect.Slice {
		here := visit{t: v.Type(), at: v.Pointer()}
		if kind == reflect.Slice {
			here.length = v.Len()
		}
		if seen[here] {
			return false
		}
		seen[here] = true
	}
	switch v.Kind() {
	case reflect.String:
		return !utf8.ValidString(v.String())
	case reflect.Pointer, reflect.Interface:
		return holdsInvalidText(v.Elem(), seen)
	case reflect.Struct:
		for _, f := range v.Fields() {
			if holdsInvalidText(f, seen) {
				return true
			}
		}
	case reflect.Slice, reflect.Array, reflect.Map:
		if v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8 {
			return !utf8.Valid(v.Bytes())
		}
		for key, elem := range v.Seq2() {
			if holdsInvalidText(key, seen) || holdsInvalidText(elem, seen) {
				return true
			}
		}
	default:
	}
	return false
}
