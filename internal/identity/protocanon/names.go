package protocanon

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// Names says how each field of a request was written in JSON when it was first seen. A key
// that is derived through them stays the same when a field is renamed or widened. There is
// an item for each type of message, starting with the request's. It is a stored format.
type Names []map[protoreflect.FieldNumber]Name

// A Name is how one field is written.
type Name struct {
	Name    string `json:"name"`
	Quoted  bool   `json:"quoted,omitempty"`  // it is an integer of 64 bits, which JSON has as a string
	Message *int   `json:"message,omitempty"` // the place in Names of its type, if that has fields
}

// ParseNames reads the JSON of Names.
func ParseNames(data []byte) (n Names, err error) {
	if err := json.Unmarshal(data, &n); err != nil {
		return nil, err
	}
	for i, fields := range n {
		if fields == nil {
			return nil, fmt.Errorf("message %d is null", i)
		}
		for _, f := range fields {
			if f.Message != nil && (*f.Message < 0 || *f.Message >= len(n)) {
				return nil, fmt.Errorf("the field %q has a type that is not listed", f.Name)
			}
		}
	}
	return n, nil
}

// Add gives the fields of request that n lacks their present names, and reports whether there were any.
func (n *Names) Add(request protoreflect.MessageDescriptor) (added bool) {
	if len(*n) == 0 {
		*n, added = Names{{}}, true
	}
	type visit struct {
		place int
		typ   protoreflect.FullName
	}
	seen, places := map[visit]bool{}, map[protoreflect.FullName]int{}
	var add func(int, protoreflect.MessageDescriptor)
	add = func(place int, m protoreflect.MessageDescriptor) {
		if seen[visit{place, m.FullName()}] {
			return
		}
		seen[visit{place, m.FullName()}], places[m.FullName()] = true, place
		names := (*n)[place]
		for i := range m.Fields().Len() {
			f := m.Fields().Get(i)
			name, known := names[f.Number()]
			if !known {
				name, added = Name{Name: f.TextName(), Quoted: slices.Contains(wideIntegers, valueOf(f).Kind())}, true
				for _, other := range names {
					if other.Name == name.Name { // a renamed field had it first
						name.Name = fmt.Sprintf("%s#%d", name.Name, f.Number())
					}
				}
			}
			inner := messageOf(f)
			if inner != nil && name.Message == nil {
				at, listed := places[inner.FullName()]
				if !listed {
					at, *n = len(*n), append(*n, map[protoreflect.FieldNumber]Name{})
				}
				name.Message, added = &at, true
			}
			if names[f.Number()] = name; inner != nil {
				add(*name.Message, inner)
			}
		}
	}
	add(0, request)
	return added
}

var (
	wideIntegers = []protoreflect.Kind{
		protoreflect.Int64Kind, protoreflect.Uint64Kind, protoreflect.Sint64Kind, protoreflect.Fixed64Kind, protoreflect.Sfixed64Kind,
	}
	narrowIntegers = []protoreflect.Kind{
		protoreflect.Int32Kind, protoreflect.Uint32Kind, protoreflect.Sint32Kind, protoreflect.Fixed32Kind, protoreflect.Sfixed32Kind, protoreflect.EnumKind,
	}
)

func valueOf(f protoreflect.FieldDescriptor) protoreflect.FieldDescriptor {
	if f.IsMap() {
		return f.MapValue()
	}
	return f
}

// messageOf returns the type of f's values, unless they are scalars or of one of protobuf's own types.
func messageOf(f protoreflect.FieldDescriptor) protoreflect.MessageDescriptor {
	if m := valueOf(f).Message(); m != nil && !isBuiltIn(m) {
		return m
	}
	return nil
}

// isBuiltIn is true of the types that may have a JSON of their own, as Timestamp does.
func isBuiltIn(m protoreflect.MessageDescriptor) bool {
	return m.ParentFile().Package() == "google.protobuf"
}

// AsJSON has enums as numbers, which are the same in a build that lacks a value's name.
var AsJSON = protojson.MarshalOptions{UseProtoNames: true, UseEnumNumbers: true, AllowPartial: true}

// JSON returns m as [AsJSON] wrote it when its fields were first seen. n must have had m's type added.
// Protobuf leaves out a 0 or a false: it is put back at the dotted paths in named, which have today's names.
func (n Names) JSON(m proto.Message, named []string) ([]byte, error) {
	text, err := AsJSON.Marshal(m)
	if err != nil {
		return nil, err
	}
	var doc any
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	if err := decoder.Decode(&doc); err != nil {
		return nil, err
	}
	if typ := m.ProtoReflect().Descriptor(); !isBuiltIn(typ) {
		doc = n.message(doc, 0, typ, named)
	}
	return json.Marshal(doc)
}

func (n Names) message(doc any, place int, typ protoreflect.MessageDescriptor, named []string) any {
	members, _ := doc.(map[string]any)
	for _, path := range named {
		if f := typ.Fields().ByTextName(path); f != nil && members[path] == nil && !f.HasPresence() && f.Cardinality() != protoreflect.Repeated {
			if kind := f.Kind(); kind == protoreflect.BoolKind {
				members[path] = false
			} else if kind != protoreflect.StringKind && kind != protoreflect.BytesKind {
				members[path] = json.Number("0")
			}
		}
	}
	renamed := make(map[string]any, len(members))
	for today, v := range members {
		f := typ.Fields().ByTextName(today)
		if f == nil { // an extension
			renamed[today] = v
			continue
		}
		name, inside := n[place][f.Number()], below(named, today)
		switch {
		case f.IsMap():
			entries, _ := v.(map[string]any)
			for key, entry := range entries {
				entries[key] = n.value(entry, name, f, below(inside, key))
			}
		case f.IsList():
			items, _ := v.([]any)
			for i, item := range items {
				items[i] = n.value(item, name, f, inside)
			}
		default:
			v = n.value(v, name, f, inside)
		}
		renamed[name.Name] = v
	}
	return renamed
}

func (n Names) value(v any, name Name, f protoreflect.FieldDescriptor, named []string) any {
	switch kind := valueOf(f).Kind(); {
	case messageOf(f) != nil:
		return n.message(v, *name.Message, messageOf(f), named)
	case v == nil, !slices.Contains(wideIntegers, kind) && !slices.Contains(narrowIntegers, kind):
		return v
	case name.Quoted:
		return fmt.Sprint(v)
	}
	return json.Number(fmt.Sprint(v))
}

// below returns the rest of those paths that lead into the member.
func below(paths []string, member string) (rests []string) {
	for _, path := range paths {
		if rest, ok := strings.CutPrefix(path, member+"."); ok {
			rests = append(rests, rest)
		}
	}
	return rests
}

// Paths turns dotted paths with today's names into paths into the result of [Names.JSON].
func (n Names) Paths(request protoreflect.MessageDescriptor, paths []string) []string {
	first := make([]string, len(paths))
	for i, path := range paths {
		parts, place, typ := strings.Split(path, "."), 0, request
		for j := 0; j < len(parts) && typ != nil; j++ {
			f := typ.Fields().ByTextName(parts[j])
			if f == nil {
				break
			}
			name := n[place][f.Number()]
			if parts[j], typ = name.Name, messageOf(f); typ != nil {
				place = *name.Message
			}
			if f.IsMap() {
				j++ // the entry's key
			}
		}
		first[i] = strings.Join(parts, ".")
	}
	return first
}
