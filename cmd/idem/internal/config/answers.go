package config

import (
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/idempotency/idempotency/internal/effect"
	"github.com/idempotency/idempotency/internal/effect/answer"
)

func (d *decoder) answers(n node) (rules answer.Rules) {
	d.items(n, n.name, maxEntries, func(item node) {
		var r answer.Rule
		before := d.failures
		d.mapping(item, readers{
			"status":   into(&r.Statuses, d.answerStatuses),
			"where":    into(&r.Where, d.conditions),
			"contains": into(&r.Contains, d.text),
			"effect":   func(n node) { r.Effect = effect.Effect(d.effect(n)) },
		})
		if err := r.Validate(); err != nil && d.failures == before {
			d.failf(item, "%v", err)
		}
		rules = append(rules, r)
	})
	return rules
}

func (d *decoder) answerStatuses(n node) (statuses []int) {
	d.oneOrMore(n, func(item node) {
		status := statusOf(item.Value)
		if status == 0 {
			d.want(item, "a status from 200 to 599")
		}
		statuses = append(statuses, status)
	})
	return statuses
}

// conditions reads members' dotted names, each with a value or a list of values.
func (d *decoder) conditions(n node) (where answer.Where) {
	before := d.failures
	d.entries(n, maxEntries, func(name string, values node) {
		c := answer.Condition{Name: name}
		d.oneOrMore(values, func(item node) { c.Values = append(c.Values, d.jsonScalar(item)) })
		where = append(where, c)
	})
	switch err := where.Validate(); {
	case d.failures > before:
	case err != nil:
		d.failf(n, "%v", err)
	case len(where) == 0:
		d.failf(n, "is empty: want members and their values, such as {type: [a, b]}")
	}
	return where
}

func (d *decoder) jsonScalar(n node) string {
	switch {
	case n.Kind != yaml.ScalarNode, n.Tag == "!!null" && n.Value == "":
		d.want(n, "a value or a list of values, with a dotted name to reach into an object")
	case n.Tag == "!!null":
		return "null"
	case n.Tag == "!!bool":
		return strings.ToLower(n.Value)
	}
	return n.Value
}

// oneOrMore calls each for the items of a list, or else for n itself.
func (d *decoder) oneOrMore(n node, each func(node)) {
	switch {
	case n.Kind != yaml.SequenceNode:
		each(n)
	case len(n.Content) == 0:
		d.failf(n, "is an empty list, so nothing would fit")
	default:
		d.items(n, n.name, maxEntries, each)
	}
}
