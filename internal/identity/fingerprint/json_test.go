package fingerprint_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/internal/identity/fingerprint"
)

func digestOf(doc string) [32]byte { return fingerprint.JSON([]byte(doc)) }

// byMeaning reports whether doc is read as JSON and not byte for byte.
func byMeaning(doc string) bool { return digestOf(doc) == digestOf(doc+" ") }

// wide returns an object of n members and then the given ones.
func wide(n int, more string) string {
	var b strings.Builder
	for i := range n {
		fmt.Fprintf(&b, `"member_number_%d":%d,`, i*7919%n, i)
	}
	return "{" + b.String() + more + "}"
}

// assertClasses checks that the items of one class share a digest, and that no
// two classes do.
func assertClasses[T any](t *testing.T, digest func(T) [32]byte, classes [][]T) {
	t.Helper()
	seen := map[[32]byte]T{}
	for _, class := range classes {
		want := digest(class[0])
		if other, ok := seen[want]; ok {
			t.Errorf("%.200q matches %.200q", fmt.Sprint(class[0]), fmt.Sprint(other))
		}
		seen[want] = class[0]
		for _, item := range class[1:] {
			assert.Equal(t, want, digest(item), "%.200q and %.200q", fmt.Sprint(class[0]), fmt.Sprint(item))
		}
	}
}

func TestJSONMatchesByMeaningAndOnlySo(t *testing.T) {
	nines, zeros := strings.Repeat("9", 5000), strings.Repeat("0", 5000)
	assertClasses(t, digestOf, [][]string{
		{`{"sku":"p","n":2}`, `{ "n": 2.0, "sku": "p" }`, "\ufeff\r\n{\t\"\\u006e\":2,\"sku\":\"p\"}\n"},
		{`500`, `5e2`, `5E+2`, `500.00`, `0.5e3`, `5000e-1`, `0.005e0005`},
		{`0`, `0.0`, `0e99999999999999999999999`}, {`-0`, `-0.0`, `-0e-1`},
		{`1`, `10e-1`, `1e-0`}, {`-1`}, {`"1"`}, {`[1]`}, {`10`}, {`0.1`}, {`0.10000000000000001`},
		{`9007199254740992`}, {`9007199254740993`},
		{`1e1000000000000000000`, `10e999999999999999999`, `0.1e1000000000000000001`},
		{`1e999999999999999999`, `0.1e1000000000000000000`},
		{`1e-999999999999999999`, `10e-1000000000000000000`},
		{`1e18446744073709551616`}, {`1e1` + zeros, `10e` + nines}, {`1e` + nines, `0.1e1` + zeros},
		{`1e-1` + zeros, `0.1e-` + nines}, {`1` + zeros, `1e5000`}, {`0.` + zeros + `1`, `1e-5001`},
		{`"é/😀\n"`, `"\u00E9\/\ud83d\ude00\u000a"`}, {`"e\u0301/😀\n"`},
		{`"\ufffd"`, "\"\ufffd\""}, {`"\ud800"`}, {`"\ud801"`}, {"\"\xff\""}, {"\"\xfe\""},
		{`[1,2]`}, {`[2,1]`}, {`[12]`}, {`[[1],2]`}, {`[[1,2]]`}, {`["a","b"]`}, {`["ab"]`}, {`["a\"b"]`},
		{`{}`}, {`[]`}, {`""`}, {``}, {`null`}, {`true`}, {`false`}, {`"n"`}, {`{"a":null}`}, {`{"":{}}`},
		{`{"a":1,"A":2,"b":3}`, `{"b":3,"a":1,"A":2}`, `{"a":1,"b":3,"A":2}`}, {`{"A":2,"a":1,"b":3}`},
		{`{"k":1,"\u212a":2,"z":3}`, `{"k":1,"z":3,"\u212a":2}`}, {`{"\u212a":2,"k":1,"z":3}`},
		{`{"customer_ſ":1,"customer_s":2}`}, {`{"customer_s":2,"customer_ſ":1}`},
		{`{"a":1,"a\u0000":2}`, `{"a\u0000":2,"a":1}`},
		{`{"a":1,"a":2}`}, {`{"a":2,"a":1}`}, {`{"a":2}`},
		{wide(500, `"a":1,"A":2,"b":3`), wide(500, `"b":3,"a":1,"A":2`)}, {wide(500, `"A":2,"a":1,"b":3`)},
	})
}

func TestDoubtfulJSONCountsByteForByte(t *testing.T) {
	for _, doc := range []string{
		``, `{`, `[1,]`, `{"a":1,}`, `{"a"}`, `{a:1}`, `[1 2]`, `{}{}`, "{}\x00", `01`, `-`, `+1`, `1.`, `.5`, `1e`, `1e+`,
		`tru`, `nulL`, `NaN`, `"a`, "\"a long\ttab\"", `"\x"`, `"\u12"`, `"\u12g4"`, `"\ud800"`, `"\udc00\ud800"`,
		`"\ud800\u0041"`, "\"\xc0\xaf\"", "\"\xed\xa0\x80\"", "\ufeff\ufeff1",
		`{"a":1,"\u0061":1}`, `[{"a":1,"A":2,"a":3}]`, wide(100, `"member_number_7":0`), wide(100, `"a":1,"A":2,"a":3`),
	} {
		assert.False(t, byMeaning(doc), "%.80q", doc)
	}
}

func TestJSONNestsAThousandDeep(t *testing.T) {
	for opening, closing := range map[string]string{`[`: `]`, `{"z":0,"a":`: `}`} {
		for depth, want := range map[int]bool{1000: true, 1001: false, 100_000: false} {
			doc := strings.Repeat(opening, depth) + "1" + strings.Repeat(closing, depth)
			assert.Equal(t, want, byMeaning(doc), "%d times %s", depth, opening)
		}
	}
}
