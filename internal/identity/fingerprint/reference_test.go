package fingerprint_test

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math/big"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// referenceDigest follows docs/formats.md the slow way, with encoding/json
// and math/big.
func referenceDigest(doc string) [32]byte {
	if text := strings.TrimPrefix(doc, "\ufeff"); json.Valid([]byte(text)) && utf8.ValidString(text) && !hasLoneSurrogate(text) {
		if form, ok := referenceForm(decoder(text), 1); ok {
			return sha256.Sum256([]byte("-j" + form))
		}
	}
	return sha256.Sum256([]byte("-b" + doc))
}

func decoder(doc string) *json.Decoder {
	d := json.NewDecoder(strings.NewReader(doc))
	d.UseNumber()
	return d
}

var escapes = regexp.MustCompile(`(?i)\\ud[89ab]..\\ud[c-f]..|\\ud[89a-f]..|\\.`)

func hasLoneSurrogate(doc string) bool {
	return slices.ContainsFunc(escapes.FindAllString(doc, -1), func(e string) bool { return len(e) == 6 })
}

func referenceForm(d *json.Decoder, depth int) (form string, ok bool) {
	token, _ := d.Token()
	switch v := token.(type) {
	case nil:
		return "n", true
	case bool:
		return fmt.Sprint(v)[:1], true
	case string:
		return `"` + v + "\xff", true
	case json.Number:
		digits, power := decimal(v)
		if power.Sign() != 0 {
			digits += "e" + power.String()
		}
		return digits + ";", true
	}
	type item struct{ folded, form string }
	var items []item
	object, seen := token == json.Delim('{'), map[string]bool{}
	for d.More() {
		var it item
		if object {
			token, _ := d.Token()
			name := token.(string)
			if seen[name] {
				return "", false
			}
			seen[name], it = true, item{strings.Map(lowestCase, name), `"` + name + "\xff"}
		}
		value, ok := referenceForm(d, depth+1)
		if !ok {
			return "", false
		}
		items = append(items, item{it.folded, it.form + value})
	}
	closing, _ := d.Token()
	slices.SortStableFunc(items, func(a, b item) int { return strings.Compare(a.folded, b.folded) })
	var b bytes.Buffer
	fmt.Fprint(&b, token)
	for _, it := range items {
		b.WriteString(it.form)
	}
	fmt.Fprint(&b, closing)
	if object && b.Len() > 1024 {
		return fmt.Sprintf("#%s", sha256.Sum256(b.Bytes())), depth <= 1000
	}
	return b.String(), depth <= 1000
}

func lowestCase(r rune) rune {
	for unicode.SimpleFold(r) > r {
		r = unicode.SimpleFold(r)
	}
	return unicode.SimpleFold(r)
}

func decimal(n json.Number) (digits string, power *big.Int) {
	text, negative := strings.CutPrefix(strings.ToLower(n.String()), "-")
	mantissa, exponent, scaled := strings.Cut(text, "e")
	whole, fraction, _ := strings.Cut(mantissa, ".")
	power = new(big.Int)
	if scaled {
		power.SetString(exponent, 10)
	}
	padded := strings.TrimLeft(whole+fraction, "0")
	digits = strings.TrimRight(padded, "0")
	power.Add(power, big.NewInt(int64(len(padded)-len(digits)-len(fraction))))
	if digits == "" {
		digits, power = "0", new(big.Int)
	}
	if negative {
		digits = "-" + digits
	}
	return digits, power
}

// meaning returns what a handler gets from doc, with exact numbers.
func meaning(t *testing.T, doc string) (v any) {
	t.Helper()
	require.NoError(t, decoder(doc).Decode(&v), "%q", doc)
	var exact func(v any) any
	exact = func(v any) any {
		switch v := v.(type) {
		case json.Number:
			digits, power := decimal(v)
			return json.Number(digits + "e" + power.String())
		case []any:
			for i := range v {
				v[i] = exact(v[i])
			}
		case map[string]any:
			for name := range v {
				v[name] = exact(v[name])
			}
		}
		return v
	}
	return exact(v)
}

// spell writes v in one of its many ways. Names that differ only in case stay
// in sorted order.
func spell(rng *rand.Rand, v any) string {
	space := []string{"", "", " ", "\r\n\t"}[rng.IntN(4)]
	var items []string
	switch v := v.(type) {
	case string:
		for _, r := range v {
			if r >= ' ' && r != '"' && r != '\\' && rng.IntN(8) > 0 {
				items = append(items, string(r))
				continue
			}
			for _, unit := range utf16.Encode([]rune{r}) {
				items = append(items, fmt.Sprintf([]string{`\u%04x`, `\u%04X`}[rng.IntN(2)], unit))
			}
		}
		return space + `"` + strings.Join(items, "") + `"` + space
	case json.Number:
		digits, power := decimal(v)
		digits, negative := strings.CutPrefix(digits, "-")
		zeros := strings.Repeat("0", rng.IntN(12))
		if digits == "0" || rng.IntN(2) == 0 {
			power.Add(power, big.NewInt(int64(len(zeros+digits))))
			digits = "0." + zeros + digits + zeros
		} else {
			power.Sub(power, big.NewInt(int64(len(zeros))))
			digits += zeros
		}
		if negative {
			digits = "-" + digits
		}
		if power.Sign() != 0 {
			digits += fmt.Sprintf([]string{"e%d", "E%+04d"}[rng.IntN(2)], power)
		}
		return space + digits
	case []any:
		for _, item := range v {
			items = append(items, spell(rng, item))
		}
		return "[" + strings.Join(items, ",") + space + "]"
	case map[string]any:
		alike := map[string][]string{}
		var order []string
		for name := range v {
			folded := strings.Map(lowestCase, name)
			alike[folded], order = append(alike[folded], name), append(order, folded)
			slices.Sort(alike[folded])
		}
		slices.Sort(order)
		rng.Shuffle(len(order), reflect.Swapper(order))
		for _, folded := range order {
			name := alike[folded][0]
			alike[folded] = alike[folded][1:]
			items = append(items, spell(rng, name)+":"+spell(rng, v[name]))
		}
		return "{" + strings.Join(items, ",") + space + "}"
	}
	literal, _ := json.Marshal(v)
	return string(literal) + space
}

func randomText(rng *rand.Rand) string {
	pieces := []string{"a", "A", "k", "\u212a", "z", "_", "`", "{", "@", "é", "É", "😀", `"`, `\`, "\x00", "\x7f", "customer", "CUSTOME"}
	var b strings.Builder
	for range rng.IntN(4) {
		b.WriteString(pieces[rng.IntN(len(pieces))])
	}
	return b.String()
}

func randomValue(rng *rand.Rand, depth int) any {
	size := rng.IntN([]int{3, 6, 6, 50}[rng.IntN(4)])
	switch kind := rng.IntN(4); {
	case depth > 0 && kind == 0:
		list := make([]any, size)
		for i := range list {
			list[i] = randomValue(rng, depth-1)
		}
		return list
	case depth > 0 && kind < 3:
		object := map[string]any{}
		for range size {
			object[randomText(rng)] = randomValue(rng, rng.IntN(depth))
		}
		return object
	}
	exponent := []string{"0", "-3", "999999999999999999", "-1000000000000000001", "99999999999999999999999"}[rng.IntN(5)]
	number := json.Number(fmt.Sprintf("%de%s", rng.Int64()>>rng.IntN(64)-5, exponent))
	return []any{nil, true, false, number, number, randomText(rng), randomText(rng)}[rng.IntN(7)]
}

func TestRandomDocumentsMatchTheirRespellingsAndNothingElse(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	seen := map[[32]byte]any{}
	for range 600 {
		value := randomValue(rng, 3)
		doc, again := spell(rng, value), spell(rng, value)
		digest := digestOf(doc)
		require.Equal(t, digest, digestOf(again), "%q\n%q", doc, again)
		require.Equal(t, referenceDigest(doc), digest, "%q", doc)
		if other, ok := seen[digest]; ok {
			require.Equal(t, other, meaning(t, doc))
		}
		seen[digest] = meaning(t, doc)

		damaged := []byte(doc)
		damaged[rng.IntN(len(doc))] = byte(rng.IntN(256))
		require.Equal(t, referenceDigest(string(damaged)), digestOf(string(damaged)), "%q", damaged)
	}
}

func TestEveryByteAtEveryPlaceInAName(t *testing.T) {
	for c := range 256 {
		for at := range 10 {
			name := []byte("abcdefghij")
			name[at] = byte(c)
			doc := `{"abcdEfghij":0,"` + string(name) + `":1}`
			require.Equal(t, referenceDigest(doc), digestOf(doc), "%q", doc)
		}
	}
}

func FuzzJSON(f *testing.F) {
	for _, seed := range []string{
		payment, `[-0.0,1e-1000000000000000000,100e99999999999999999999]`, "\ufeff" + `"\ud83d\ude00\\ud800é"`,
		`{"k":1,"\u212a":{"customer_b":[],"customer_A":{}},"K":null}`, wide(70, `"a":true`),
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, doc string) {
		require.Equal(t, referenceDigest(doc), digestOf(doc))
	})
}

func FuzzNumbersMatchWhenEqual(f *testing.F) {
	f.Add("500", "0.5e3")
	f.Add("-1.50", "-15E-2")
	// big.Rat would write a long exponent out in full.
	number := regexp.MustCompile(`^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d{1,3})?$`)
	f.Fuzz(func(t *testing.T, a, b string) {
		if !number.MatchString(a) || !number.MatchString(b) {
			return
		}
		x, _ := new(big.Rat).SetString(a)
		y, _ := new(big.Rat).SetString(b)
		require.Equal(t, x.Cmp(y) == 0 && (a[0] == '-') == (b[0] == '-'), digestOf(a) == digestOf(b))
	})
}

func TestJSONVectors(t *testing.T) {
	dir := os.Getenv("IDEMPOTENCY_VECTORS")
	if dir == "" {
		t.Skip("set IDEMPOTENCY_VECTORS to a directory whose json/ holds test_parsing/y_*.json from github.com/nst/JSONTestSuite")
	}
	files, err := filepath.Glob(filepath.Join(dir, "json", "y_*.json"))
	require.NoError(t, err)
	require.NotEmpty(t, files)
	rng := rand.New(rand.NewPCG(3, 4))
	seen := map[[32]byte]any{}
	for _, file := range files {
		data, err := os.ReadFile(file)
		require.NoError(t, err)
		doc := string(data)
		digest, value := digestOf(doc), meaning(t, doc)
		assert.Equal(t, referenceDigest(doc), digest, file)
		if strings.Contains(filepath.Base(file), "duplicated_key") {
			assert.False(t, byMeaning(doc), file)
			continue
		}
		for range 10 {
			assert.Equal(t, digest, digestOf(spell(rng, value)), file)
		}
		if other, ok := seen[digest]; ok {
			assert.Equal(t, other, value, file)
		}
		seen[digest] = value
	}
	t.Logf("%d documents, %d values", len(files), len(seen))
}
