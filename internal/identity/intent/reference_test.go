package intent

import (
	"crypto/sha256"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// referenceForm builds the canonical form whole, in the plainest way.
func referenceForm(v jsontree.Value, how comparison) string {
	text := func(s string) string { return fmt.Sprintf("%d:%s", len(s), s) }
	var parts []string
	switch s := v.Text(); {
	case v.Kind() == jsontree.Array:
		for item := range v.Items() {
			parts = append(parts, referenceForm(item, how))
		}
		return "[" + strings.Join(parts, "") + "]"
	case v.Kind() == jsontree.Object:
		var members [][2]string
		for name, member := range v.Members() {
			if how == loosely {
				name = strings.Map(lowerASCII, name)
			}
			members = append(members, [2]string{name, referenceForm(member, how)})
		}
		slices.SortStableFunc(members, func(a, b [2]string) int { return strings.Compare(a[0], b[0]) })
		for _, m := range members {
			parts = append(parts, text(m[0])+m[1])
		}
		return "{" + strings.Join(parts, "") + "}"
	case v.Kind() == jsontree.String && (how == strictly || s != "true" && !jsontree.IsNumber(s)):
		return "s" + text(s)
	case jsontree.IsNumber(s):
		return map[string]string{"0": "d0e0;", "-1.50": "d-15e-1;", "20": "d2e1;"}[s]
	default:
		return s[:1]
	}
}

func randomDocument(rng *rand.Rand, depth int) string {
	pick := func(from ...string) string { return from[rng.IntN(len(from))] }
	kind := rng.IntN(3)
	if depth == 0 || kind == 0 {
		return pick("0", "-1.50", "20", `"20"`, `"true"`, "true", "null", `"\n,:"`, `"`+strings.Repeat("x", rng.IntN(3*inputChunk)>>rng.IntN(16))+`"`)
	}
	items := make([]string, rng.IntN([]int{4, 24}[rng.IntN(2)]))
	for i := range items {
		if items[i] = pick("", " \n") + randomDocument(rng, depth-1) + pick("", "\t"); kind == 2 {
			items[i] = `"` + pick("", "a", "A", `\u0061`, "ab", "b", "k", "\u212a", "é", "É", `\"`, `\ud83d\ude00`, `\ud800`, "\uffff", "_") + `" :` + items[i]
		}
	}
	return "[{"[kind-1:kind] + strings.Join(items, ",") + "]}"[kind-1:kind]
}

func TestTheStreamedFormIsTheReferenceForm(t *testing.T) {
	rng := rand.New(rand.NewPCG(13, 2))
	for range 300 {
		text := []byte(randomDocument(rng, 3))
		doc, err := jsontree.Parse(text)
		require.NoError(t, err)
		_, repeated := doc.RepeatedFold()
		require.Equal(t, repeated, doc.HasRepeatFold())

		ignore := []string{"a", "b.k"}[:rng.IntN(3)]
		rest, err := without(doc, text, ignore, anyCase)
		require.NoError(t, err)
		kept, err := jsontree.Parse(rest)
		require.NoError(t, err)
		for _, how := range []comparison{strictly, loosely} {
			in := newInput()
			in.json(doc, how, removals(doc, ignore, anyCase))
			require.Equal(t, sha256.Sum256([]byte(referenceForm(kept, how))), in.sum(), "%.500s", text)
		}
	}
}
