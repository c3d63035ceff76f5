// Package protocanon gives a protobuf message one encoding, so that messages can be
// compared by meaning. Its hash is kept in records, so the encoding is a stored
// format, which docs/formats.md specifies.
//
// Protobuf's own deterministic marshalling may change from one build to the next. This
// is the wire format too, with every choice fixed, so that a field usually encodes
// alike in a build that knows it and in one that does not.
package protocanon

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

const (
	// maxDepth is how deep messages may nest, as in protobuf for C++ and Java.
	maxDepth = 100

	// maxAnyDepth is how deep Anys may nest. Each one that is unpacked costs a copy.
	maxAnyDepth = 8
)

// Encode returns the canonical form of m, and whether m has fields that this build
// does not know. It fails past the limits on depth, and for unknown fields that are not protobuf.
func Encode(m proto.Message) (form []byte, hasUnknown bool, err error) {
	var e encoder
	e.message(m.ProtoReflect())
	return e.buf, e.hasUnknown, e.err
}

type encoder struct {
	buf             []byte
	depth, anyDepth int
	hasUnknown      bool
	err             error
}

// A field is a known one with its value, or one occurrence of an unknown one.
type field struct {
	number protowire.Number
	desc   protoreflect.FieldDescriptor
	value  protoreflect.Value
	raw    []byte
}

func (e *encoder) message(m protoreflect.Message) {
	if e.depth == maxDepth {
		e.err = fmt.Errorf("it nests more than %d messages", maxDepth)
		return
	}
	e.depth++
	defer func() { e.depth-- }()

	var fields []field
	m.Range(func(desc protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		fields = append(fields, field{number: desc.Number(), desc: desc, value: value})
		return true
	})
	for rest := m.GetUnknown(); len(rest) > 0; {
		number, _, n := protowire.ConsumeField(rest)
		if n < 0 {
			e.err = protowire.ParseError(n)
			return
		}
		// Neighbours stay together, so that a long list costs one entry.
		if last := len(fields) - 1; last >= 0 && fields[last].desc == nil && fields[last].number == number {
			fields[last].raw = fields[last].raw[:len(fields[last].raw)+n]
		} else {
			fields = append(fields, field{number: number, raw: rest[:n]})
		}
		rest, e.hasUnknown = rest[n:], true
	}
	slices.SortStableFunc(fields, func(a, b field) int { return cmp.Compare(a.number, b.number) })

	packed := e.unpack(m)
	for _, f := range fields {
		switch {
		case f.desc == nil:
			e.buf = append(e.buf, f.raw...)
		case packed != nil && f.number == anyValue:
			e.anyDepth++
			e.delimited(anyValue, func() { e.message(packed) })
			e.anyDepth--
		case f.desc.IsMap():
			e.entries(f.desc, f.value.Map())
		case f.desc.IsList():
			e.list(f.desc, f.value.List())
		default:
			e.single(f.desc, f.value)
		}
	}
}

// The fields of google.protobuf.Any.
const anyTypeURL, anyValue = 1, 2

// unpack returns the message in m, if m is an Any whose contents this build can read.
func (e *encoder) unpack(m protoreflect.Message) protoreflect.Message {
	if m.Descriptor().FullName() != "google.protobuf.Any" {
		return nil
	}
	if e.anyDepth == maxAnyDepth {
		e.err = fmt.Errorf("it nests more than %d Anys", maxAnyDepth)
		return nil
	}
	fields := m.Descriptor().Fields()
	typ, err := protoregistry.GlobalTypes.FindMessageByURL(m.Get(fields.ByNumber(anyTypeURL)).String())
	if err != nil {
		return nil
	}
	inner := typ.New()
	if (proto.UnmarshalOptions{AllowPartial: true}).Unmarshal(m.Get(fields.ByNumber(anyValue)).Bytes(), inner.Interface()) != nil {
		return nil
	}
	return inner
}

func (e *encoder) entries(desc protoreflect.FieldDescriptor, m protoreflect.Map) {
	type entry struct {
		key   []byte
		value protoreflect.Value
	}
	entries := make([]entry, 0, m.Len())
	m.Range(func(key protoreflect.MapKey, value protoreflect.Value) bool {
		var k encoder
		k.single(desc.MapKey(), key.Value())
		entries = append(entries, entry{k.buf, value})
		return true
	})
	slices.SortFunc(entries, func(a, b entry) int { return bytes.Compare(a.key, b.key) })
	for _, entry := range entries {
		e.delimited(desc.Number(), func() {
			e.buf = append(e.buf, entry.key...)
			e.single(desc.MapValue(), entry.value)
		})
	}
}

func (e *encoder) list(desc protoreflect.FieldDescriptor, list protoreflect.List) {
	if typ := wireType(desc.Kind()); typ == protowire.BytesType || typ == protowire.StartGroupType {
		for i := range list.Len() {
			e.single(desc, list.Get(i))
		}
		return
	}
	e.delimited(desc.Number(), func() {
		for i := range list.Len() {
			e.buf = appendScalar(e.buf, desc.Kind(), list.Get(i))
		}
	})
}

func (e *encoder) single(desc protoreflect.FieldDescriptor, v protoreflect.Value) {
	switch number, kind := desc.Number(), desc.Kind(); kind {
	case protoreflect.MessageKind:
		e.delimited(number, func() { e.message(v.Message()) })
	case protoreflect.GroupKind:
		e.buf = protowire.AppendTag(e.buf, number, protowire.StartGroupType)
		e.message(v.Message())
		e.buf = protowire.AppendTag(e.buf, number, protowire.EndGroupType)
	default:
		e.buf = appendScalar(protowire.AppendTag(e.buf, number, wireType(kind)), kind, v)
	}
}

// delimited writes a field whose length is known only once its contents are written.
func (e *encoder) delimited(number protowire.Number, contents func()) {
	e.buf = protowire.AppendTag(e.buf, number, protowire.BytesType)
	start := len(e.buf)
	contents()
	e.buf = slices.Insert(e.buf, start, protowire.AppendVarint(nil, uint64(len(e.buf)-start))...)
}

func wireType(kind protoreflect.Kind) protowire.Type {
	switch kind {
	case protoreflect.Fixed32Kind, protoreflect.Sfixed32Kind, protoreflect.FloatKind:
		return protowire.Fixed32Type
	case protoreflect.Fixed64Kind, protoreflect.Sfixed64Kind, protoreflect.DoubleKind:
		return protowire.Fixed64Type
	case protoreflect.StringKind, protoreflect.BytesKind, protoreflect.MessageKind:
		return protowire.BytesType
	case protoreflect.GroupKind:
		return protowire.StartGroupType
	default:
		return protowire.VarintType
	}
}

func appendScalar(b []byte, kind protoreflect.Kind, v protoreflect.Value) []byte {
	switch kind {
	case protoreflect.BoolKind:
		return protowire.AppendVarint(b, protowire.EncodeBool(v.Bool()))
	case protoreflect.EnumKind:
		return protowire.AppendVarint(b, uint64(v.Enum()))
	case protoreflect.Int32Kind, protoreflect.Int64Kind:
		return protowire.AppendVarint(b, uint64(v.Int()))
	case protoreflect.Uint32Kind, protoreflect.Uint64Kind:
		return protowire.AppendVarint(b, v.Uint())
	case protoreflect.Sint32Kind, protoreflect.Sint64Kind:
		return protowire.AppendVarint(b, protowire.EncodeZigZag(v.Int()))
	case protoreflect.Fixed32Kind:
		return protowire.AppendFixed32(b, uint32(v.Uint()))
	case protoreflect.Sfixed32Kind:
		return protowire.AppendFixed32(b, uint32(v.Int()))
	case protoreflect.Fixed64Kind:
		return protowire.AppendFixed64(b, v.Uint())
	case protoreflect.Sfixed64Kind:
		return protowire.AppendFixed64(b, uint64(v.Int()))
	case protoreflect.FloatKind:
		if math.IsNaN(v.Float()) {
			return protowire.AppendFixed32(b, 0x7fc00000)
		}
		return protowire.AppendFixed32(b, math.Float32bits(float32(v.Float())))
	case protoreflect.DoubleKind:
		if math.IsNaN(v.Float()) {
			return protowire.AppendFixed64(b, 0x7ff8000000000000)
		}
		return protowire.AppendFixed64(b, math.Float64bits(v.Float()))
	case protoreflect.StringKind:
		return protowire.AppendString(b, v.String())
	default:
		return protowire.AppendBytes(b, v.Bytes())
	}
}
