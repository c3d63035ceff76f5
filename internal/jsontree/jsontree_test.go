package jsontree_test

import (
	"encoding/json"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/jsontree"
)

func parse(t *testing.T, src string) jsontree.Value {
	t.Helper()
	v, err := jsontree.Parse([]byte(src))
	require.NoError(t, err, src)
	return v
}

func nested(depth int) string { return strings.Repeat("[", depth) + strings.Repeat("]", depth) }

var malformed = map[string]string{
	``:           "the text ends too soon at byte 0",
	`{"a":"b`:    "the text ends too soon at byte 7",
	`{} {}`:      "more data after the value at byte 3",
	`01`:         "more data after the value at byte 1",
	"1\x00":      "more data after the value at byte 1",
	`[1,]`:       "expected a value at byte 3",
	`[1.]`:       "expected a value at byte 1",
	`[-]`:        "expected a value at byte 1",
	`[1e+]`:      "expected a value at byte 1",
	`NaN`:        "expected a value at byte 0",
	"\ufeff{}":   "expected a value at byte 0",
	`{"a":1,}`:   "expected a member's name at byte 7",
	`{"a" 1}`:    "expected a colon at byte 5",
	`[1}`:        "expected a comma or ] at byte 2",
	`"\x"`:       "an invalid escape at byte 1",
	`"\u+123"`:   "an invalid escape at byte 1",
	"\"\n\"":     "a control character in a string at byte 1",
	"\"\xff\"":   "invalid UTF-8 at byte 1",
	nested(1001): "nesting deeper than 1000 at byte 1000",
}

func TestParseSaysWhatIsWrongAndWhere(t *testing.T) {
	for src, want := range malformed {
		_, err := jsontree.Parse([]byte(src))
		assert.EqualError(t, err, want, "%.20q", src)
	}
	parse(t, nested(jsontree.MaxDepth))
}

func TestTreeKeepsOrderRepeatsAndSpelling(t *testing.T) {
	src := []byte(` {"b": 9007199254740993, "\u0061": "x\n\ud83d\ude00\ud83d", "b": [ 1.0, {} ]} `)
	v, err := jsontree.Parse(src)
	require.NoError(t, err)
	clear(src)

	var got []string
	for name, member := range v.Members() {
		got = append(got, name, member.Text())
	}
	assert.Equal(t, []string{"b", "9007199254740993", "a", "x\n😀\ufffd", "b", "[ 1.0, {} ]"}, got)
	assert.Equal(t, jsontree.Array, v.Get("b").Kind())
	assert.Equal(t, jsontree.Missing, v.Get("B").Get("c").Kind())
	assert.Empty(t, v.Get("c").Text())
}

func TestRepeatedNamesAreFound(t *testing.T) {
	for _, tt := range []struct {
		src           string
		exact, folded bool
		only          string // the error of Only("task")
	}{
		{`{"task":1,"b":{"c":1,"c":2}}`, false, false, ""},
		{`["task","task"]`, false, false, ""},
		{`{"task":1,"t\u0061sk":2}`, true, true, "given twice"},
		{`{"task":1,"Task":2}`, false, true, `spelled "Task"`},
		{`{"task":1,"ta\u017f\u212a":2}`, false, true, "spelled"},
		{`{"TASK":1}`, false, false, `spelled "TASK"`},
	} {
		v := parse(t, tt.src)
		_, exact := v.Repeated()
		_, folded := v.RepeatedFold()
		assert.Equal(t, []bool{tt.exact, tt.folded}, []bool{exact, folded}, tt.src)
		if member, err := v.Only("task"); tt.only == "" {
			assert.NoError(t, err)
			assert.Equal(t, v.Get("task"), member)
		} else {
			assert.ErrorContains(t, err, tt.only)
		}
	}
}

func TestEditsLeaveTheRestUntouched(t *testing.T) {
	type (
		edits = *jsontree.Edits
		value = jsontree.Value
	)
	const src = `{"a": 9007199254740993 ,"o":{ }, "l":["\u0041"] }`
	for want, edit := range map[string]func(edits, value){
		src:                          func(e edits, v value) { e.Remove(v.Get("absent")) },
		`{"o":{ }, "l":["\u0041"] }`: func(e edits, v value) { e.Remove(v.Get("a")) },
		`{"a": 9007199254740993 }`:   func(e edits, v value) { e.Remove(v.Get("o")); e.Remove(v.Get("l")) },
		`{"a": 1e999, "l":[true] }`: func(e edits, v value) {
			e.Set(v, "a", []byte("1e999"))
			e.Remove(v.Get("o"))
			e.Replace(v.Get("l"), []byte("[true]"))
		},
		`{"o":{"\"":2 }, "l":["\u0041",null],"n":[] }`: func(e edits, v value) {
			e.Remove(v.Get("a"))
			e.Set(v.Get("o"), `"`, []byte("1"))
			e.Set(v.Get("o"), `"`, []byte("2"))
			e.Append(v.Get("l"), []byte("null"))
			e.Set(v, "n", []byte("[]"))
		},
	} {
		var e jsontree.Edits
		v := parse(t, src)
		edit(&e, v)
		got, err := e.Apply(v)
		require.NoError(t, err)
		assert.Equal(t, want, string(got))
	}

	for want, edit := range map[string]func(edits, value){
		"not JSON":        func(e edits, v value) { e.Set(v, "n", []byte(`1,"m":2`)) },
		"needs an object": func(e edits, v value) { e.Set(v.Get("absent"), "n", []byte("1")) },
		"needs an array":  func(e edits, v value) { e.Append(v, []byte("1")) },
		"needs a value":   func(e edits, v value) { e.Replace(v.Get("absent"), []byte("1")) },
		"two documents":   func(e edits, v value) { e.Remove(v.Get("a")); e.Remove(parse(t, src).Get("o")) },
		"still has":       func(e edits, v value) { e.Remove(v) },
	} {
		var e jsontree.Edits
		v := parse(t, src)
		edit(&e, v)
		_, err := e.Apply(v)
		assert.ErrorContains(t, err, want)
	}
}

// prune decodes v as encoding/json does, less the children that it removes.
func prune(e *jsontree.Edits, v jsontree.Value, drop func() bool) any {
	switch v.Kind() {
	case jsontree.Object:
		object := map[string]any{}
		for name, member := range v.Members() {
			if drop() {
				e.Remove(member)
			} else {
				object[name] = prune(e, member, drop)
			}
		}
		return object
	case jsontree.Array:
		array := []any{}
		for item := range v.Items() {
			if drop() {
				e.Remove(item)
			} else {
				array = append(array, prune(e, item, drop))
			}
		}
		return array
	case jsontree.Number:
		return json.Number(v.Raw())
	case jsontree.String:
		return v.Text()
	case jsontree.Bool:
		return v.Raw() == "true"
	default:
		return nil
	}
}

func FuzzAgreesWithEncodingJSON(f *testing.F) {
	for src := range malformed {
		f.Add(src, uint64(0))
	}
	for drops := range uint64(128) {
		f.Add(` {"a" : [1 , -0.5e+3,"\ud800\udc00\udc00é"] , "a":null, "":{",":true}} `, drops)
	}
	f.Fuzz(func(t *testing.T, src string, drops uint64) {
		v, err := jsontree.Parse([]byte(src))
		if err != nil && strings.Contains(err.Error(), "nesting") {
			return
		}
		require.Equal(t, json.Valid([]byte(src)) && utf8.ValidString(src), err == nil, err)
		if err != nil {
			return
		}
		var e jsontree.Edits
		want := prune(&e, v, func() bool { bit := drops&1 == 1; drops >>= 1; return bit })
		out, err := e.Apply(v)
		require.NoError(t, err)
		require.True(t, json.Valid(out), "%s", out)

		var got any
		decoder := json.NewDecoder(strings.NewReader(string(out)))
		decoder.UseNumber()
		require.NoError(t, decoder.Decode(&got))
		require.Equal(t, want, got)
	})
}
