package keyheader_test

import (
	"encoding/json"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/identity/keyheader"
)

func TestEverySpellingGivesTheKey(t *testing.T) {
	longest := strings.Repeat(`\`, 255)
	for want, spellings := range map[string][][]string{
		"abc": {
			{`abc`}, {`"abc"`}, {" abc\t"}, {` "abc" `}, {`abc`, `"abc"`}, {`abc, abc`}, {`"abc",abc , "abc"`},
			{`"abc";a`}, {`"abc";a=1; b=-1.5;c="x,\"y";d=to/k:en;e=:YQ==:;f=?1;g=@17;h=%"%c3%a9", abc`},
		},
		"abc;a=1": {{`abc;a=1`}},
		"a b":     {{`a b`}, {`"a b"`}},
		" a ":     {{`" a "`}},
		"a,b":     {{`"a,b"`}, {`"a,b", "a,b"`}},
		`a"b\`:    {{`"a\"b\\"`}},
		longest:   {{longest}, {`"` + longest + longest + `"`}},
	} {
		for _, values := range spellings {
			key, err := keyheader.Parse(values)
			require.NoError(t, err, "%q", values)
			assert.Equal(t, want, key, "%q", values)
		}
	}
}

func TestABadKeyIsRefusedWithItsCause(t *testing.T) {
	for cause, headers := range map[string][][]string{
		"is empty":            {nil, {``}, {` `}, {`""`}, {`a,`}, {`,a`}, {`a`, ``}},
		"longer than 255":     {{strings.Repeat("a", 256)}},
		"longer than 4096":    {{strings.Repeat("a,", 2048) + "a"}},
		"not printable ASCII": {{"é"}, {"a\tb"}, {"\"a\x7f\""}, {"a\r\n"}, {"\x1b[2J"}},
		"no closing":          {{`"`}, {`"a`}, {`"a\"`}, {`"a\`}, {`"a`, `b"`}},
		"does not start":      {{`a"`}, {`a"b"`}},
		"backslash":           {{`"a\n"`}},
		"not a parameter":     {{`"a"b`}, {`"a" "a"`}, {`"a";`}, {`"a" ;b`}, {`"a";B`}, {`"a";b=`}, {`"a";b="c`}, {`"a";b=1.`}},
		"two different keys":  {{`a`, `b`}, {`a, b`}, {`a,b`}, {`"a", "A"`}, {`a`, `a, b`}},
	} {
		for _, values := range headers {
			key, err := keyheader.Parse(values)
			assert.ErrorContains(t, err, cause, "%q", values)
			assert.Empty(t, key)
		}
	}
}

func TestFormatQuotesOnlyWhereItMust(t *testing.T) {
	for key, want := range map[string]string{
		`abc`: `abc`, `a b;c\`: `a b;c\`, `a,b`: `"a,b"`, ` a`: `" a"`, `a `: `"a "`, `"a\"`: `"\"a\\\""`,
	} {
		assert.Equal(t, want, keyheader.Format(key))
	}
}

func assertReadsBack(t *testing.T, key string) {
	t.Helper()
	value := keyheader.Format(key)
	for _, values := range [][]string{{value}, {value, value}, {value + ", " + value}} {
		got, err := keyheader.Parse(values)
		require.NoError(t, err, "%q", values)
		require.Equal(t, key, got)
	}
}

func TestAnyFormattedKeyReadsBack(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 3000 {
		key := make([]byte, 1+rng.IntN(1+rng.IntN(255)))
		for i := range key {
			key[i] = []byte{byte(' ' + rng.IntN(95)), ` ",;\`[rng.IntN(5)]}[rng.IntN(2)]
		}
		assertReadsBack(t, string(key))
	}
}

func FuzzParse(f *testing.F) {
	for _, seed := range []string{`abc`, `"a\"b";c=1, "a\"b"`, `a, b`, `"`, "\xff"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value string) {
		if keyheader.Valid(value) == nil {
			assertReadsBack(t, value)
		}
		key, err := keyheader.Parse([]string{value})
		if err != nil {
			require.Regexp(t, `^[ -~]+$`, err.Error())
			return
		}
		require.Regexp(t, `^[ -~]{1,255}$`, key)
		assertReadsBack(t, key)
	})
}

func TestAnOrdinaryKeyCostsNoAllocation(t *testing.T) {
	for _, values := range [][]string{{`order-17`}, {`"order-17"`}} {
		assert.Zero(t, testing.AllocsPerRun(100, func() { keyheader.Parse(values) }))
	}
}

func TestStructuredFieldVectors(t *testing.T) {
	dir := os.Getenv("IDEMPOTENCY_VECTORS")
	if dir == "" {
		t.Skip("set IDEMPOTENCY_VECTORS to a directory whose structured-fields/ holds string*.json from github.com/httpwg/structured-field-tests")
	}
	for _, file := range []string{"string.json", "string-generated.json"} {
		data, err := os.ReadFile(filepath.Join(dir, "structured-fields", file))
		require.NoError(t, err)
		var vectors []struct {
			Name     string
			Raw      []string
			Expected []json.RawMessage
			MustFail bool `json:"must_fail"`
			CanFail  bool `json:"can_fail"`
		}
		require.NoError(t, json.Unmarshal(data, &vectors))
		require.NotEmpty(t, vectors)
		for _, v := range vectors {
			var want string
			if !v.MustFail {
				require.NoError(t, json.Unmarshal(v.Expected[0], &want))
			}
			key, err := keyheader.Parse(v.Raw)
			switch {
			case !strings.Contains(v.Raw[0], `"`): // no string, but a bare key
				assert.Equal(t, v.Raw[0], key, v.Name)
			case v.MustFail || want == "" || len(want) > 255:
				assert.Error(t, err, v.Name)
			case err == nil || !v.CanFail:
				assert.Equal(t, want, key, v.Name)
			}
		}
		t.Logf("%s: %d vectors", file, len(vectors))
	}
}

func BenchmarkParse(b *testing.B) {
	const key = "8e03978e-40d5-43e8-bc93-6894a57f9324"
	for name, values := range map[string][]string{"bare": {key}, "quoted": {`"` + key + `"`}} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				keyheader.Parse(values)
			}
		})
	}
}
