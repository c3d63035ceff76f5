package intent_test

import (
	"fmt"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/identity/intent"
)

type labelled = map[string]string

var star = []string{"*"}

func TestAStarKeepsShortTopLevelValues(t *testing.T) {
	value, name := strings.Repeat("v", 128), strings.Repeat("n", 64)
	for params, want := range map[string]labelled{
		`{"to":"Zoë","amount":2.50,"urgent":false}`:               {"to": "Zoë", "amount": "2.50", "urgent": "false"},
		`{"a":null,"b":" ","c":[1],"d":{"e":1},"f.g":1,"":1}`:     {},
		`{"fits":"` + value + `","long":"` + value + `v"}`:        {"fits": value},
		`{"` + name + `":1,"` + name + `n":1}`:                    {name: "1"},
		`{"to":"a","to":"b","cc":1,"CC":2,"n":1,"n":{},"ok":"y"}`: {"ok": "y"},
		`{"*":{"named":"so"}}`:                                    {"*": `{"named":"so"}`},
		`[{"to":"a"}]`:                                            {},
		`"text"`:                                                  {},
		`{"to":`:                                                  {},
	} {
		assert.Equal(t, want, intent.JSONLabels(star, []byte(params)), params)
	}
}

func TestAStarLeavesOutNamesThatLookSecret(t *testing.T) {
	kept := func(labels []string, name string) bool {
		return intent.JSONLabels(labels, fmt.Appendf(nil, `{%q:"x"}`, name))[name] == "x"
	}
	for name := range strings.FieldsSeq(`password apiKey ACCESS_TOKEN client_secret Authorization idempotencyKey card_number cvc
		newPin PIN pin2 user_ssn pwd code verification_code mnemonic`) {
		assert.False(t, kept(star, name), name)
		assert.True(t, kept([]string{"*", name}, name), "%s, when it is named", name)
	}
	for name := range strings.FieldsSeq("to subject invoice shipping company className country_code") {
		assert.True(t, kept(star, name), name)
	}
}

func TestAStarKeepsTheSame32InAnyOrder(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 2))
	for count := range 100 {
		members, want := []string{`"a_token":1`, `"a_list":[]`}, labelled{}
		for i := range count {
			name := fmt.Sprintf("f%02d", i)
			if members = append(members, fmt.Sprintf(`%q:%d`, name, i)); i < 32 {
				want[name] = fmt.Sprint(i)
			}
		}
		random.Shuffle(len(members), func(i, j int) { members[i], members[j] = members[j], members[i] })
		require.Equal(t, want, intent.JSONLabels(star, []byte("{"+strings.Join(members, ",")+"}")))
	}
}

func TestAStarReadsEveryPartOfARequest(t *testing.T) {
	for body, want := range map[string]labelled{
		`{"amount":5,"mode":"test"}`:       {"account": "eu", "amount": "5"},
		`amount=5&user[name]=a&pin=1&mode`: {"account": "eu", "amount": "5"},
		`<pay amount="5"/>`:                {"account": "eu", "mode": "live"},
	} {
		r := httptest.NewRequest(http.MethodPost, "/eu/s3/pay?mode=live&api_key=k", nil)
		r.Header.Set("Content-Type", formType)
		r.Pattern = "POST /{account}/{token}/pay"
		r.SetPathValue("account", "eu")
		r.SetPathValue("token", "s3")
		assert.Equal(t, want, intent.RequestLabels(star, r, []byte(body), 1<<20), body)
	}
}

func TestAStarChangesNoKey(t *testing.T) {
	params := []byte(`{"invoice":{"n":7},"amount":5}`)
	spec := intent.Spec{Name: "pay", Fields: []string{"invoice"}}
	want, err := spec.JSON(params, nil)
	require.NoError(t, err)
	spec.Labels, want.Fields["amount"] = star, "5"
	got, err := spec.JSON(params, nil)
	require.NoError(t, err)
	assert.Equal(t, want, got)
}
