package intent_test

import (
	"encoding/json"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/identity/intent"
)

func TestSpellingsOfOneValueHaveOneSearchForm(t *testing.T) {
	seen := map[string]bool{}
	for form, spellings := range map[string][]string{
		"sa-7\xff":    {"A-7", "a-7", ` "A-7" `, "“A-7”", "#A-7"},
		"d100245e0;":  {"100245", "#100245", "# 100245", "100,245"},
		"d5e2;":       {"500", "500.00", "$500", "5e2", "500,00 EUR"},
		"s0500\xff":   {"0500"},
		"s#\xff":      {"#"},
		"sacme 3\xff": {"Acme  3"},
	} {
		for _, spelling := range spellings {
			assert.Equal(t, form, intent.SearchForm(spelling), spelling)
		}
		seen[form] = true
	}
	assert.NotContains(t, seen, intent.SearchForm(strings.Repeat("\xff", 100_000)))
}

func TestAListsItemsAreItsValuesAtAnyDepth(t *testing.T) {
	for value, want := range map[string][]string{
		`A-7`:                                {"A-7"},
		`[draft] A-7`:                        {"[draft] A-7"},
		`[1] A-7`:                            {"[1] A-7"},
		`[]`:                                 {"[]"},
		`["A-7", 8, null]`:                   {"A-7", "8"},
		`[{"id":"A-7","n":{"m":[1]},"o":2}]`: {"A-7", "1", "2"},
		`["A-7","A-`:                         {"A-7", intent.CutItem},
		`[100,10`:                            {"100", intent.CutItem},
	} {
		assert.Equal(t, want, intent.Items(value), value)
	}
}

func TestAListThatIsCutYieldsOnlyWholeItems(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		var list []any
		var want []string
		for range 1 + random.IntN(6) {
			n := random.IntN(10_000) - 100
			if text := `é"\` + strconv.Itoa(n); n%2 == 0 {
				list, want = append(list, map[string]string{"id": text}), append(want, text)
			} else {
				list, want = append(list, n), append(want, strconv.Itoa(n))
			}
		}
		text, _ := json.Marshal(list)
		require.Equal(t, want, intent.Items(string(text)))
		cut := string(text[:1+random.IntN(len(text)-1)])
		got := intent.Items(cut)
		require.Equal(t, append(want[:len(got)-1], intent.CutItem), got, cut)
	}
}

func TestASieveNeverRulesOutASpellingOfItsValue(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	parts := []string{"0", "1", "5", "00", ",", ".", "e", "E", "k", "\u212a", " ", "\n", `"`, "#", "$", "-", ":00", "1:15", " USD", "[", "]", "…"}
	byForm := map[string][]string{}
	for range 30_000 {
		value := ""
		for range 1 + random.IntN(4) {
			value += parts[random.IntN(len(parts))]
		}
		members, _ := json.Marshal(value)
		for _, form := range intent.SearchForms(value) {
			for _, other := range byForm[form] {
				require.False(t, intent.NewSieve(other).RulesOut(members), "%q in %s", other, members)
			}
		}
		if form := intent.SearchForm(value); len(byForm[form]) < 5 {
			byForm[form] = append(byForm[form], value)
		}
	}
	assert.True(t, intent.NewSieve("a-17").RulesOut([]byte(`"invoice":"A-7"`)))
	assert.True(t, intent.NewSieve(intent.CutItem).RulesOut([]byte(`"invoice":"A-7"`)))
}
