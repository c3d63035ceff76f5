package lossless_test

import (
	"encoding/json"
	"errors"
	"math/big"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/idempotency/idempotency/internal/lossless"
)

type (
	payment struct {
		To     string
		amount int
	}
	base  struct{ ID int }
	other struct{ ID int }
	cents int
	tree  struct {
		Kids []*tree
		Any  any
	}
	chain struct {
		*chain
		N int
	}
	stamped struct {
		time.Time
		Amount int
	}
	ownStamp[T any] struct {
		time.Time
		amount T
	}
	note struct{ text string } // it encodes itself, but cannot decode itself
	word []byte
)

func (s ownStamp[T]) MarshalJSON() ([]byte, error) { return json.Marshal([]any{s.Time, s.amount}) }
func (n note) MarshalJSON() ([]byte, error)        { return json.Marshal(n.text) }
func (w word) MarshalText() ([]byte, error)        { return w, nil }

func params[T any](v T) error { _, err := lossless.Params(&v); return err }
func result[T any](v T) error { _, err := lossless.Result(&v); return err }

func TestWhatJSONWouldLoseIsNamed(t *testing.T) {
	type shadowing struct {
		base
		ID int
	}
	type ambiguous struct {
		base
		other
	}
	type renamed struct {
		A int
		B int `json:"A"`
	}
	for want, err := range map[string]error{
		"payment.amount is not exported":     params(payment{"a", 7}),
		"struct.P[][].amount is not":         params(struct{ P []map[string]*payment }{}),
		"struct.payment.amount is not":       params(struct{ *payment }{}),
		"struct.cents is not":                params(struct{ cents }{}),
		"tree.Kids[].Any[].amount is not":    params(tree{Kids: []*tree{{Any: []any{1, payment{}}}}}),
		"shadowing.ID has the same name":     params(shadowing{}),
		"other.ID has the same name":         params(ambiguous{}),
		"renamed.B has the same name":        params(renamed{}),
		"chain.chain embeds its own type":    params(chain{chain: nil}),
		"stamped.Amount is left out":         params(stamped{}),
		"[] encodes itself only through":     params(map[string]big.Int{}),
		"{} encodes itself only through":     params[any](*big.NewInt(7)),
		"struct.Err.s is not":                params(struct{ Err error }{errors.New("x")}),
		"struct.Err is an interface":         lossless.CheckResult[struct{ Err error }](),
		"note encodes itself but cannot":     lossless.CheckResult[note](),
		"struct.base is an embedded pointer": lossless.CheckResult[struct{ *base }](),
		"struct.Done is a chan":              lossless.CheckResult[struct{ Done chan int }](),
		"has keys that JSON cannot hold":     lossless.CheckResult[map[base]int](),
		"{}.amount is not":                   result[any](&payment{}),
		"changes when it is decoded":         result(map[string]any{"id": int64(1<<60 + 1)}),
		"string is not UTF-8":                result("M\xfcller"),
		"[key] is not UTF-8":                 params(map[string]int{"\xff": 1}),
		"note is not UTF-8":                  params(note{"\xff"}),
		"word is not UTF-8":                  params(word("\xff")),
		"[]interface {}[] is not UTF-8":      params([]any{json.RawMessage(`"\ufffd"`), "\xff"}),
		"struct.Quoted is not UTF-8, so JSON": params(struct {
			Quoted string `json:",string"`
		}{"\xff"}),
	} {
		assert.ErrorContains(t, err, want)
	}
}

func TestWhatJSONKeepsIsAccepted(t *testing.T) {
	type careful struct {
		base
		_      int
		mu     sync.Mutex
		marker struct{}
		cache  []int `json:"-"`
	}
	value, err := structpb.NewValue(map[string]any{"a": 1})
	require.NoError(t, err)
	for i, err := range []error{
		result(&careful{mu: sync.Mutex{}, marker: struct{}{}, cache: []int{1}}),
		result(time.Now()), result(struct{ time.Time }{}), result(*big.NewInt(7)), result([]big.Int{{}}),
		result(map[netip.Addr]*big.Int{netip.IPv6Loopback(): big.NewInt(7)}),
		result(timestamppb.Now()), result(value), result(&descriptorpb.FileOptions{GoPackage: new("a")}),
		result(tree{Any: map[string]any{"n": 7, "s": struct{ B, A int }{}, "t": time.Now()}}),
		result([]byte("\xff")), result("\ufffd" + `\ufffd`), result(json.RawMessage(`"\ufffd"`)),
		params(note{"\ufffd"}), params(ownStamp[int]{amount: 7}), params(struct{ *base }{}), params[any](nil),
		params([]any{json.RawMessage(`"\ufffd"`), []byte("\xff"), big.NewInt(255)}),
	} {
		assert.NoError(t, err, "case %d", i)
	}
}

func TestACycleIsAnError(t *testing.T) {
	loop := new(tree)
	loop.Any = loop
	assert.ErrorContains(t, params(loop), "cycle")
}

func BenchmarkParams(b *testing.B) {
	p := struct {
		To     string
		Amount int
	}{"ann", 7}
	b.Run("checked", func(b *testing.B) {
		for b.Loop() {
			lossless.Params(&p)
		}
	})
	b.Run("plain", func(b *testing.B) {
		for b.Loop() {
			json.Marshal(&p)
		}
	})
}
