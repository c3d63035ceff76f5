// Package lossless encodes the parameters and results of functions as JSON, and refuses
// those of which encoding/json would silently leave something out. Two calls that differ
// only there would look the same, and a replay would lack a part of the result.
package lossless

import (
	"bytes"
	"encoding/json"
	"errors"
	"reflect"
)

// Params encodes parameters, which are only ever compared.
func Params[T any](params *T) ([]byte, error) {
	data, _, err := encode(params, false)
	return data, err
}

// CheckResult reports what a replay would lack of any result of type T.
func CheckResult[T any]() error {
	return verdictOn(use{t: reflect.TypeFor[T](), addressable: true, decoded: true}).err(reflect.TypeFor[T]())
}

// Result encodes a result, which a replay will decode.
func Result[T any](result *T) ([]byte, error) {
	data, dependsOnValue, err := encode(result, true)
	if err != nil || !dependsOnValue {
		return data, err
	}
	var replayed T
	if err := json.Unmarshal(data, &replayed); err != nil {
		return nil, err
	}
	if again, err := json.Marshal(&replayed); err != nil || !sameJSON(data, again) {
		return nil, errors.New("it changes when it is decoded, as a large integer in an interface does")
	}
	return data, nil
}

// encode takes a pointer, or a big.Int would be {}.
func encode[T any](value *T, decoded bool) (data []byte, dependsOnValue bool, err error) {
	t := reflect.TypeFor[T]()
	verdict := verdictOn(use{t: t, addressable: true, decoded: decoded})
	if err := verdict.err(t); err != nil {
		return nil, false, err
	}
	if data, err = json.Marshal(value); err != nil {
		return nil, false, err
	}
	// Marshal has ruled out a cycle, so the search ends.
	if search := (search{text: hasReplacement(data)}); search.text || verdict.dependsOnValue {
		if lost := search.value(reflect.ValueOf(value).Elem()); lost != nil {
			return nil, false, lost.in(t)
		}
	}
	return data, verdict.dependsOnValue, nil
}

// sameJSON ignores the order of members, since a struct in an interface comes back as a map.
func sameJSON(a, b []byte) bool {
	parse := func(data []byte) (tree any) {
		d := json.NewDecoder(bytes.NewReader(data))
		d.UseNumber()
		_ = d.Decode(&tree) // Marshal wrote it
		return tree
	}
	return bytes.Equal(a, b) || reflect.DeepEqual(parse(a), parse(b))
}

// A loss says what JSON would lose, and where.
type loss struct {
	path string // such as .Lines[].amount
	why  string
}

// under returns the loss as seen from one level further out. l may be nil.
func (l *loss) under(step string) *loss {
	if l == nil {
		return nil
	}
	return &loss{step + l.path, l.why}
}

func (l *loss) in(t reflect.Type) error {
	name := t.String()
	if t.Kind() == reflect.Struct && t.Name() == "" {
		name = "struct"
	}
	return errors.New(name + l.path + " " + l.why)
}
