package protocanon_test

import (
	"bytes"
	"encoding/hex"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/idempotency/idempotency/internal/identity/protocanon"
)

// Fields 1 to 18 of M have the type with that number in descriptor.proto.
const (
	fieldDouble, fieldInt64, fieldString, fieldMessage = 1, 3, 9, 11
	fieldList, fieldMap, fieldAny, fieldUnknown        = 19, 21, 22, 30
)

var schema = func() protoreflect.MessageType {
	text := `name: "m.proto" dependency: "google/protobuf/any.proto"
		enum_type { name: "E" value { name: "ZERO" number: 0 } value { name: "MINUS" number: -1 } }
		message_type { name: "M"
		nested_type { name: "F10" field { name: "n" number: 1 label: 1 type: 5 } }
		nested_type { name: "MapEntry" options { map_entry: true }
			field { name: "key" number: 1 label: 1 type: 9 } field { name: "value" number: 2 label: 1 type: 11 type_name: ".M" } }
		field { name: "any" number: 22 label: 1 type: 11 type_name: ".google.protobuf.Any" }
		field { name: "map" number: 21 label: 3 type: 11 type_name: ".M.MapEntry" }
		field { name: "names" number: 20 label: 3 type: 9 }
		field { name: "list" number: 19 label: 3 type: 3 }`
	for n := 18; n > 0; n-- {
		named := map[int]string{10: `type_name: ".M.F10"`, 11: `type_name: ".M"`, 14: `type_name: ".E"`}[n]
		text += fmt.Sprintf(` field { name: "f%d" number: %[1]d label: 1 type: %[1]d %s }`, n, named)
	}
	var file descriptorpb.FileDescriptorProto
	must(prototext.Unmarshal([]byte(text+"}"), &file))
	desc, err := protodesc.NewFile(&file, protoregistry.GlobalFiles)
	must(err)
	typ := dynamicpb.NewMessageType(desc.Messages().Get(0))
	must(protoregistry.GlobalTypes.RegisterMessage(typ))
	return typ
}()

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func decode(t *testing.T, wire []byte) proto.Message {
	m := schema.New().Interface()
	require.NoError(t, proto.Unmarshal(wire, m))
	return m
}

func encode(t *testing.T, m proto.Message) []byte {
	form, _, err := protocanon.Encode(m)
	require.NoError(t, err)
	return form
}

// These are golden: records hold their hashes.
func TestTheStoredForm(t *testing.T) {
	unhex := func(s string) []byte {
		b, err := hex.DecodeString(strings.ReplaceAll(s, " ", ""))
		require.NoError(t, err)
		return b
	}
	for _, c := range []struct{ name, sent, form string }{
		{"empty", "", ""},
		{"fields by number", "4a0161 1805", "1805 4a0161"},
		{"a zero that is present", "1800 4a00 5a00", "1800 4a00 5a00"},
		{"the last value, in the shortest varint", "1801 188200", "1802"},
		{"varints", "2001 28ffffffff0f 4002 6803 70ffffffffffffffffff01 880103 900104",
			"2001 28ffffffffffffffffff01 4001 6803 70ffffffffffffffffff01 880103 900104"},
		{"fixed", "8101feffffffffffffff 7dfeffffff 3d02000000 310100000000000000", "310100000000000000 3d02000000 7dfeffffff 8101feffffffffffffff"},
		{"bytes", "6202ff00", "6202ff00"},
		{"one NaN", "09010000000000f8ff 150100c0ff", "09000000000000f87f 150000c07f"},
		{"minus zero", "090000000000000080 1500000080", "090000000000000080 1500000080"},
		{"group", "53 0801 54 1801", "1801 53 0801 54"},
		{"numbers are packed", "980102 9a01020103", "9a0103020103"},
		{"a list keeps its order", "a2010162 a2010161", "a2010162 a2010161"},
		{"a map by encoded key, with both halves", "aa01040a026161 aa0107 12021801 0a0162 aa0100", "aa01040a001200 aa01070a016212021801 aa01060a0261611200"},
		{"unknown fields by number", "f80102 f00109 f80101 1801", "1801 f00109 f80102 f80101"},
		{"a known number of another type", "1a0100 1801", "1801 1a0100"},
		{"an Any is unpacked", "b2010b 0a022f4d 1205 4a0161 1805", "b2010b 0a022f4d 1205 1805 4a0161"},
		{"an Any of an unknown type", "b2010b 0a022f58 1205 4a0161 1805", "b2010b 0a022f58 1205 4a0161 1805"},
		{"an Any that is broken", "b20107 0a022f4d 1201ff", "b20107 0a022f4d 1201ff"},
	} {
		assert.Equal(t, hex.EncodeToString(unhex(c.form)), hex.EncodeToString(encode(t, decode(t, unhex(c.sent)))), c.name)
	}
	assert.Empty(t, encode(t, wrapperspb.Double(0)), "a zero without presence")
	assert.Equal(t, unhex("090000000000000080"), encode(t, wrapperspb.Double(math.Copysign(0, -1))))
}

// spell encodes the message that meaning picks, in the way that spelling picks.
func spell(meaning, spelling *rand.Rand, depth int) []byte {
	tag := func(n protowire.Number, typ protowire.Type) []byte { return protowire.AppendTag(nil, n, typ) }
	delimited := func(n protowire.Number, b []byte) []byte {
		return protowire.AppendBytes(tag(n, protowire.BytesType), b)
	}
	varint := func(n protowire.Number, v uint64) []byte {
		return protowire.AppendVarint(tag(n, protowire.VarintType), v)
	}
	var parts [][]byte
	maybe := func(part func() []byte) {
		if meaning.IntN(3) == 0 {
			parts = append(parts, part())
		}
	}
	maybe(func() []byte { return varint(fieldInt64, meaning.Uint64N(2)) })
	maybe(func() []byte { return delimited(fieldString, bytes.Repeat([]byte("a"), 150*meaning.IntN(2))) })
	maybe(func() []byte {
		bits := []uint64{0, 1 << 63, 0x7ff0000000000001 | spelling.Uint64()}[meaning.IntN(3)]
		return protowire.AppendFixed64(tag(fieldDouble, protowire.Fixed64Type), bits)
	})
	maybe(func() (list []byte) {
		for range meaning.IntN(3) {
			if v := meaning.Uint64N(2); spelling.IntN(2) == 0 {
				list = append(list, varint(fieldList, v)...)
			} else {
				list = append(list, delimited(fieldList, []byte{byte(v)})...)
			}
		}
		return list
	})
	maybe(func() []byte { return varint(fieldUnknown, meaning.Uint64N(2)) })
	maybe(func() []byte { return append(varint(fieldUnknown+1, meaning.Uint64N(2)), varint(fieldUnknown+1, 1)...) })
	if depth > 0 {
		maybe(func() []byte { return delimited(fieldMessage, spell(meaning, spelling, depth-1)) })
		maybe(func() []byte {
			return delimited(fieldAny, append(delimited(1, []byte("/M")), delimited(2, spell(meaning, spelling, depth-1))...))
		})
		for _, key := range []string{"", "b", "aa"} {
			maybe(func() []byte {
				return delimited(fieldMap, append(delimited(1, []byte(key)), delimited(2, spell(meaning, spelling, depth-1))...))
			})
		}
	}
	spelling.Shuffle(len(parts), func(i, j int) { parts[i], parts[j] = parts[j], parts[i] })
	return slices.Concat(parts...)
}

// equal is proto.Equal, but it looks into Any, and tells -0 from 0.
func equal(t *testing.T, a, b []byte) bool {
	text := func(wire []byte) string {
		out, err := prototext.MarshalOptions{EmitUnknown: true}.Marshal(decode(t, wire))
		require.NoError(t, err)
		return string(out)
	}
	return text(a) == text(b)
}

func TestTheFormKeepsTheMeaningAndNothingElse(t *testing.T) {
	for seed := range uint64(2000) {
		sent := func(spelling uint64) []byte {
			return spell(rand.New(rand.NewPCG(seed, 0)), rand.New(rand.NewPCG(seed, spelling)), int(seed%4))
		}
		form := encode(t, decode(t, sent(1)))
		require.Equal(t, form, encode(t, decode(t, sent(2))), "seed %d: another spelling", seed)
		require.Equal(t, form, encode(t, decode(t, form)), "seed %d: the form's own form", seed)

		// As the meaning can be read back from the form, no two meanings share one.
		inOrder := spell(rand.New(rand.NewPCG(seed, 0)), rand.New(noShuffle{}), int(seed%4))
		require.True(t, equal(t, inOrder, form), "seed %d", seed)
	}
}

// noShuffle makes Shuffle swap each item with itself.
type noShuffle struct{}

func (noShuffle) Uint64() uint64 { return math.MaxUint64 }

func TestABuildThatLacksAFieldGivesTheSameForm(t *testing.T) {
	known, unknown := schema.New().Interface(), new(emptypb.Empty)
	require.NoError(t, prototext.Unmarshal([]byte(`f3: 5 f9: "a" f11 { f8: true } names: ["b", "a"]`), known))
	wire, err := proto.Marshal(known)
	require.NoError(t, err)
	require.NoError(t, proto.Unmarshal(wire, unknown))
	form, hasUnknown, err := protocanon.Encode(unknown)
	require.NoError(t, err)
	assert.True(t, hasUnknown)
	assert.Equal(t, encode(t, known), form)
}

func TestLimits(t *testing.T) {
	var wire []byte
	for range 99 {
		wire = protowire.AppendBytes(protowire.AppendTag(nil, fieldMessage, protowire.BytesType), wire)
	}
	assert.Equal(t, wire, encode(t, decode(t, wire)))
	_, _, err := protocanon.Encode(decode(t, protowire.AppendBytes(protowire.AppendTag(nil, fieldMessage, protowire.BytesType), wire)))
	assert.EqualError(t, err, "it nests more than 100 messages")

	var m proto.Message = wrapperspb.Bool(true)
	for range 9 {
		encode(t, m)
		m, err = anypb.New(m)
		require.NoError(t, err)
	}
	_, _, err = protocanon.Encode(m)
	assert.EqualError(t, err, "it nests more than 8 Anys")

	broken := new(emptypb.Empty)
	broken.ProtoReflect().SetUnknown([]byte{0xff})
	_, _, err = protocanon.Encode(broken)
	assert.Error(t, err)
}
