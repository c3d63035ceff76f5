package lossless

import (
	"reflect"
	"slices"
	"strings"
	"sync"
	"unicode"
)

// A layout is a struct as JSON sees it, with the fields of embedded structs among its own.
type layout struct {
	fields     []field
	extensions []field // of protobuf messages; JSON leaves them out, and most are empty

	lost, lostInDecoding *loss
}

type field struct {
	t             reflect.Type
	index         []int
	path, name    string // in Go and in JSON
	behindPointer bool   // an embedded one
	inMessage     bool
}

var layouts sync.Map // by reflect.Type

func layoutOf(t reflect.Type) *layout {
	if s, ok := layouts.Load(t); ok {
		return s.(*layout)
	}
	s := new(layout)
	s.lost = s.add(field{t: t}, nil)
	layouts.Store(t, s)
	return s
}

// add adds the fields of a struct that is embedded in all of outer.
func (s *layout) add(parent field, outer []reflect.Type) *loss {
	if slices.Contains(outer, parent.t) {
		return &loss{parent.path, "embeds its own type, so JSON leaves it out: give the field a name"}
	}
	_, isMessage := reflect.PointerTo(parent.t).MethodByName("ProtoReflect")
	for sf := range parent.t.Fields() {
		f := field{sf.Type, slices.Concat(parent.index, sf.Index), parent.path + "." + sf.Name, nameInTag(sf), parent.behindPointer, isMessage}
		embedsStruct := sf.Anonymous && pointee(sf.Type).Kind() == reflect.Struct
		if embedsStruct && !sf.IsExported() && sf.Type.Kind() == reflect.Pointer && !isLeftOutOnPurpose(sf) {
			s.lostInDecoding = &loss{f.path, "is an embedded pointer to an unexported type, which JSON cannot decode: embed the value"}
		}
		switch {
		case isLeftOutOnPurpose(sf), isMessage && slices.Contains(messageBookkeeping, sf.Name):
		case isMessage && sf.Name == "extensionFields":
			s.extensions = append(s.extensions, f)
		case embedsStruct && f.name == "":
			f.t, f.behindPointer = pointee(sf.Type), f.behindPointer || sf.Type.Kind() == reflect.Pointer
			if lost := s.add(f, append(outer, parent.t)); lost != nil {
				return lost
			}
		case !sf.IsExported() && !embedsStruct:
			return &loss{f.path, `is not exported, so JSON leaves it out: export it, pass its value as a string, or tag it json:"-" if it does not matter`}
		default:
			if f.name == "" {
				f.name = sf.Name
			}
			if i := slices.IndexFunc(s.fields, func(other field) bool { return other.name == f.name }); i >= 0 {
				return &loss{f.path, "has the same name in JSON as " + s.fields[i].path[1:] + ", so at most one is kept: rename one in its tag"}
			}
			s.fields = append(s.fields, f)
		}
	}
	return nil
}

// messageBookkeeping are the fields that protoc-gen-go adds to those of a message's schema.
var messageBookkeeping = []string{"state", "sizeCache", "unknownFields", "weakFields"}

// isLeftOutOnPurpose is true of a field that its author has ruled out, or that holds no data.
func isLeftOutOnPurpose(f reflect.StructField) bool {
	t := pointee(f.Type)
	isLock := t == reflect.TypeFor[sync.Mutex]() || t == reflect.TypeFor[sync.RWMutex]()
	return f.Tag.Get("json") == "-" || f.Name == "_" || f.Type.Size() == 0 || isLock
}

// nameInTag returns the name that a field's tag gives it, if encoding/json accepts that name.
func nameInTag(f reflect.StructField) string {
	name, _, _ := strings.Cut(f.Tag.Get("json"), ",")
	if strings.ContainsFunc(name, func(c rune) bool {
		return !unicode.IsLetter(c) && !unicode.IsDigit(c) && !strings.ContainsRune("!#$%&()*+-./:;<=>?@[]^_{|}~ ", c)
	}) {
		return ""
	}
	return name
}

func pointee(t reflect.Type) reflect.Type {
	if t.Kind() == reflect.Pointer {
		return t.Elem()
	}
	return t
}
