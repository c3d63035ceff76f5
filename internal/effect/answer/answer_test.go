package answer_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/effect/answer"
	"github.com/idempotency/idempotency/internal/jsontree"
)

func TestWhereReachesThroughObjectsAndArrays(t *testing.T) {
	where := answer.Where{{Name: "errors.code", Values: []string{"BUSY", "7", "false"}}}
	for text, want := range map[string]answer.Fit{
		`{"errors":{"code":"BUSY"}}`:                  answer.Wholly,
		`{"errors":[{"code":7.0},{"code":[false]}]}`:  answer.Wholly,
		`{"errors":[{"code":"BUSY"},{"code":"BUG"}]}`: answer.Partly,
		`[{"errors":{"code":"BUSY"}},{"data":1}]`:     answer.Partly,
		`{"errors":{"code":"BUSY","code":"BUG"}}`:     answer.Unclear,
		`{"Errors":{"code":"BUSY"}}`:                  answer.Unclear,
		`{"errors":{"code":"busy"}}`:                  answer.Unclear,
		`{"errors":{"code":{"BUSY":1}}}`:              answer.Not,
		`{"errors":"BUSY"}`:                           answer.Not,
		`{"errors":[]}`:                               answer.Not,
		`not JSON`:                                    answer.Not,
	} {
		doc, _ := jsontree.Parse([]byte(text))
		assert.Equal(t, want, where.Fit(doc), text)
	}
}

func TestTheFirstRuleThatFitsCounts(t *testing.T) {
	rules := answer.Rules{
		{Where: answer.Where{{Name: "state", Values: []string{"lost"}}}, Effect: effect.Unknown},
		{Statuses: []int{200}, Where: answer.Where{{Name: "ok", Values: []string{"false"}}}, Effect: effect.None},
		{Contains: "a/b", Effect: effect.Done},
		{Statuses: []int{503}, Effect: effect.None},
	}
	for text, want := range map[string]effect.Effect{
		`{"ok":false}`:                effect.None,
		`{"ok":false,"state":"lost"}`: effect.Unknown,
		`[{"ok":false},{"ok":true}]`:  0,
		`[{"state":"lost"},{}]`:       effect.Unknown,
		`{"text":"a\/b"}`:             effect.Done,
		`<p>a/b</p>`:                  effect.Done,
	} {
		doc, _ := jsontree.Parse([]byte(text))
		got, doubt := rules.Of(answer.Answer{Status: 200, Text: []byte(text), JSON: doc})
		assert.Equal(t, want, got, text)
		assert.False(t, doubt, text)
	}
	got, doubt := rules.Of(answer.Answer{Status: 503, Unread: true})
	assert.Equal(t, effect.Unknown, got, "an unread body frees no key")
	assert.True(t, doubt)
}
