package intent_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/identity/intent"
)

func likenessOf(t *testing.T, near intent.Nearness, value string) *intent.Likeness {
	t.Helper()
	id, err := intent.Spec{Name: "pay", Near: near}.JSON([]byte(`{"to":"a","v":`+value+`}`), nil)
	require.NoError(t, err, value)
	return id.Likeness
}

func TestSpellingsOfOneValueAreAlikeAndNoOthers(t *testing.T) {
	groups := map[[32]byte]int{}
	for i, spellings := range [][]string{
		{`"Ann Lee"`, `" ann  LEE "`, `["ann lee"]`, `"ann\nlee"`},
		{`"annlee"`},
		{`174`, `"174.00"`, `"$174.00"`, `"174 €"`, `"174.00 USD"`, `"EUR 174"`, `"174,00"`, `1.74e2`, `"#174"`, `"№ 174"`},
		{`"INV 174"`},
		{`"2027-01-05 14:00"`, `"2027-01-05T14:00:00"`},
		{`-174`, `"-$174"`},
		{`1234567.5`, `"1,234,567.50"`, `"1.234.567,5"`, `"1 234 567,50"`, `"12,34,567.5"`, `"1'234'567.5"`},
		{`1234`, `"1,234"`},
		{`1.234`, `"1.234"`},
		{`"01234"`},
		{`"10:00"`, `"10:00:00"`, `"10:00:00.000"`},
		{`"2027-01-05T14:00:00.000Z"`, `"2027-01-05T15:00+01:00"`, `"2027-01-05 14:00:00Z"`},
		{`"10:00:01"`},
		{`"10:00:00.5"`},
		{`"2026-01-05T10:30Z"`, `"2026-01-05t10:30:00z"`},
		{`null`, `""`, `" "`, `[]`, `{}`},
		{`true`, `"true"`, `"True"`},
		{`false`},
		{`0`},
		{`["a","b"]`, `["A"," b"]`},
		{`["b","a"]`},
		{`{"x":1}`, `{"X":"1","y":null}`},
	} {
		for _, spelling := range spellings {
			group := likenessOf(t, intent.Spelling, spelling).Group
			if first, met := groups[group]; met {
				assert.Equal(t, first, i, spelling)
			}
			groups[group] = i
		}
		assert.Len(t, groups, i+1, "%v", spellings)
	}
}

func TestAnAmountIsAlikeHoweverItIsGrouped(t *testing.T) {
	for seed := range uint64(2000) {
		r := rand.New(rand.NewPCG(seed, 0))
		whole, cents := fmt.Sprint(r.Int64N(1<<r.IntN(40)+1)), r.IntN(100)
		marks := [][2]string{{",", "."}, {".", ","}, {" ", ","}, {"", "."}}[r.IntN(4)]
		var text strings.Builder
		for i, digit := range whole {
			if i > 0 && (len(whole)-i)%3 == 0 {
				text.WriteString(marks[0])
			}
			text.WriteRune(digit)
		}
		spelt := fmt.Sprintf(`"%s%s%s%02d"`, []string{"", "$", "€ "}[r.IntN(3)], &text, marks[1], cents)
		for _, near := range []intent.Nearness{intent.Spelling, intent.Prose, intent.Words} {
			require.Equal(t, likenessOf(t, near, fmt.Sprintf("%s.%02d", whole, cents)).Group, likenessOf(t, near, spelt).Group, spelt)
			require.NotEqual(t, likenessOf(t, near, fmt.Sprintf("%s.%02d1", whole, cents)).Group, likenessOf(t, near, spelt).Group, spelt)
		}
	}
}

func TestProseSharesAGroupAndIsToldFromASpelling(t *testing.T) {
	first := likenessOf(t, intent.Prose, `"It has shipped."`)
	for value, respelt := range map[string]bool{`"it has  shipped."`: true, `"It is on its way."`: false, `null`: false} {
		other := likenessOf(t, intent.Prose, value)
		assert.Equal(t, first.Group, other.Group)
		assert.Equal(t, intent.Comparison{Respelt: respelt, Differing: []string{"v"}}, intent.Compare(first.Note, other.Note))
	}
	assert.NotEqual(t, first.Group, likenessOf(t, intent.Prose, `"A-7"`).Group)
}

func TestAFormAndAPathHaveALikenessToo(t *testing.T) {
	group := func(s sample) [32]byte {
		id, err := s.derive(intent.Spec{Name: "pay", Ignore: []string{"note"}, Near: intent.Spelling})
		require.NoError(t, err)
		return id.Likeness.Group
	}
	first := group(form("to=Ann&sum=5&note=x").at("A-7"))
	assert.Equal(t, first, group(form("sum=5.00&cc=&to=ann").at("a-7")))
	assert.NotEqual(t, first, group(form("to=Ann&sum=6").at("A-7")))
	assert.NotEqual(t, first, group(form("to=Ann&sum=5").at("A-8")))
}
