package lossless

import (
	"encoding"
	"encoding/json"
	"reflect"
	"runtime"
	"slices"
	"sync"
)

// A use is a type in one place of a value.
type use struct {
	t           reflect.Type
	addressable bool // so that JSON finds the methods of its pointer
	decoded     bool // it is part of a result
	inMessage   bool // it is a field of a protobuf message
}

// A verdict is what can be told from a type alone.
type verdict struct {
	lost           *loss
	dependsOnValue bool
}

func (v verdict) err(t reflect.Type) error {
	if v.lost == nil {
		return nil
	}
	return v.lost.in(t)
}

var verdicts sync.Map // by use; a program has only so many types

func verdictOn(u use) verdict {
	if v, ok := verdicts.Load(u); ok {
		return v.(verdict)
	}
	c := typeCheck{seen: map[use]bool{}}
	lost := c.check(u)
	v := verdict{lost, c.dependsOnValue}
	verdicts.Store(u, v)
	return v
}

type typeCheck struct {
	seen           map[use]bool
	dependsOnValue bool
}

func (c *typeCheck) check(u use) *loss {
	if c.seen[u] {
		return nil
	}
	c.seen[u] = true
	t := u.t
	part := func(t reflect.Type, addressable bool) use {
		return use{t: t, addressable: addressable, decoded: u.decoded}
	}
	switch {
	case t.Kind() == reflect.Pointer:
		return c.check(part(t.Elem(), true))
	case t.Kind() == reflect.Interface:
		c.dependsOnValue = true
		if u.decoded && t.NumMethod() > 0 && !u.inMessage { // a oneof does no harm until it is set
			return &loss{why: "is an interface with methods, which JSON cannot decode: use a concrete type"}
		}
		return nil
	}

	if method := encoderOf(t, u.addressable); method != "" {
		if from, ok := promotedFrom(t, method); ok {
			return c.checkPromoted(u, from, method)
		}
		if !u.decoded || decodesItself(t) {
			return nil
		}
		c.dependsOnValue = true // it is decoded as if it had no method, which may or may not fit
	} else if u.decoded && decodesItself(t) {
		c.dependsOnValue = true
	}

	switch t.Kind() {
	case reflect.Struct:
		return c.checkStruct(u)
	case reflect.Slice:
		return c.check(part(t.Elem(), true)).under("[]")
	case reflect.Array:
		return c.check(part(t.Elem(), u.addressable)).under("[]")
	case reflect.Map:
		return c.checkKey(part(t.Key(), false), part(t.Elem(), false))
	case reflect.Chan, reflect.Func, reflect.Complex64, reflect.Complex128, reflect.UnsafePointer:
		return &loss{why: "is a " + t.Kind().String() + `, which JSON cannot hold: tag it json:"-" if it does not matter`}
	default:
		return nil
	}
}

func (c *typeCheck) checkKey(key, elem use) *loss {
	switch zero := reflect.Zero(key.t); {
	case key.t.Kind() == reflect.String:
	case key.t.Implements(textMarshaler):
		if lost := c.check(key); lost != nil {
			return lost.under("[key]")
		}
	case !zero.CanInt() && !zero.CanUint():
		return &loss{why: "has keys that JSON cannot hold: use strings, integers or a type with MarshalText"}
	}
	return c.check(elem).under("[]")
}

func (c *typeCheck) checkStruct(u use) *loss {
	s := layoutOf(u.t)
	switch {
	case s.lost != nil && !u.addressable && encoderOf(u.t, true) != "":
		return &loss{why: "encodes itself only through a pointer, which JSON cannot take in a map or an interface: use *" + u.t.String()}
	case s.lost != nil && encoderOf(u.t, u.addressable) != "":
		return &loss{why: "encodes itself but cannot decode itself: give it UnmarshalJSON or UnmarshalText"}
	case s.lost != nil:
		return s.lost
	case u.decoded && s.lostInDecoding != nil:
		return s.lostInDecoding
	}
	c.dependsOnValue = c.dependsOnValue || len(s.extensions) > 0
	for _, f := range s.fields {
		if lost := c.check(use{f.t, u.addressable || f.behindPointer, u.decoded, f.inMessage}); lost != nil {
			return lost.under(f.path)
		}
	}
	return nil
}

// checkPromoted checks a struct that JSON encodes as just one of its embedded fields.
func (c *typeCheck) checkPromoted(u use, from reflect.StructField, method string) *loss {
	for f := range u.t.Fields() {
		if f.Name != from.Name && !isLeftOutOnPurpose(f) {
			return &loss{"." + f.Name, "is left out by the " + method + " of the embedded " + from.Name + ": give that field a name"}
		}
	}
	if u.decoded && from.Type.Kind() == reflect.Pointer {
		return &loss{"." + from.Name, "is an embedded pointer, which is nil when JSON calls it to decode: give that field a name"}
	}
	return c.check(use{t: from.Type, addressable: u.addressable, decoded: u.decoded}).under("." + from.Name)
}

var (
	jsonMarshaler   = reflect.TypeFor[json.Marshaler]()
	textMarshaler   = reflect.TypeFor[encoding.TextMarshaler]()
	jsonUnmarshaler = reflect.TypeFor[json.Unmarshaler]()
	textUnmarshaler = reflect.TypeFor[encoding.TextUnmarshaler]()
)

const marshalJSON, marshalText = "MarshalJSON", "MarshalText"

// encoderOf returns the name of the method that JSON encodes t with, if any.
func encoderOf(t reflect.Type, addressable bool) string {
	if addressable && t.Kind() != reflect.Pointer && t.Kind() != reflect.Interface {
		t = reflect.PointerTo(t)
	}
	switch {
	case t.Implements(jsonMarshaler):
		return marshalJSON
	case t.Implements(textMarshaler):
		return marshalText
	}
	return ""
}

func decodesItself(t reflect.Type) bool {
	return slices.ContainsFunc([]reflect.Type{jsonUnmarshaler, textUnmarshaler}, reflect.PointerTo(t).Implements)
}

// promotedFrom returns the embedded field that t has its method from, unless t declares the method itself.
func promotedFrom(t reflect.Type, method string) (reflect.StructField, bool) {
	if t.Kind() == reflect.Struct && !declares(t, method) && !declares(reflect.PointerTo(t), method) {
		for f := range t.Fields() {
			if f.Anonymous && encoderOf(f.Type, true) == method {
				return f, true
			}
		}
	}
	return reflect.StructField{}, false
}

// declares tells a method in the source from one that the compiler wrote, which reflect alone cannot.
func declares(t reflect.Type, method string) bool {
	// With a name that is no constant, the linker would keep every method of the program.
	m, ok := t.MethodByName(marshalJSON)
	if method == marshalText {
		m, ok = t.MethodByName(marshalText)
	}
	if !ok {
		return false
	}
	code := runtime.FuncForPC(m.Func.Pointer())
	file, _ := code.FileLine(code.Entry())
	return file != "<autogenerated>"
}
