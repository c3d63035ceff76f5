package idemtest

import (
	"context"
	"errors"
	"fmt"
	"strings"
)

// A point is a place where a fault can strike: the nth time that a scenario comes to one thing.
type point struct {
	kind pointKind
	name string
	nth  int // from 1
}

type pointKind uint8

const (
	atEffect pointKind = iota
	atTxEffect
	atWrite
	atAnswer
)

func (p point) String() string {
	name := p.name
	if p.kind == atEffect || p.kind == atTxEffect {
		name = fmt.Sprintf("%q", name)
	}
	if p.nth > 1 {
		name += fmt.Sprintf(" (no. %d)", p.nth)
	}
	return name
}

// A strike is what happens at a point. Its text goes before the point's name.
type strike string

const (
	crashBefore   strike = "crash before"
	crashAfter    strike = "crash after"
	failBefore    strike = "error before"
	failAfter     strike = "error after"
	timeOutBefore strike = "timeout before"
	timeOutAfter  strike = "timeout after"
	duplicate     strike = "duplicate request at"
	drop          strike = "loss of"
)

var strikesAt = map[pointKind][]strike{
	atEffect:   {crashBefore, crashAfter, failBefore, failAfter, timeOutBefore, timeOutAfter, duplicate},
	atTxEffect: {crashBefore, crashAfter, failBefore, failAfter, duplicate},
	atWrite:    {crashBefore, crashAfter, duplicate},
	atAnswer:   {drop},
}

// err returns what an effect that meets s tells its caller. That does not show whether it landed.
func (s strike) err() error {
	switch s {
	case failBefore, failAfter:
		return errors.New("idemtest: the provider answered with an internal error")
	case timeOutBefore, timeOutAfter:
		return fmt.Errorf("idemtest: the provider did not answer: %w", context.DeadlineExceeded)
	default:
		return nil
	}
}

type fault struct {
	strike strike
	point  point
}

// A plan is what one scenario does.
type plan struct {
	faults []fault

	// other says that the faults are for the other caller, who comes after the first has been served.
	other bool
}

func (p plan) String() string {
	var each []string
	for _, f := range p.faults {
		each = append(each, string(f.strike)+" "+f.point.String())
	}
	text := strings.Join(each, ", then ")
	if text == "" {
		text = "no fault"
	}
	if p.other {
		return "other caller: " + text
	}
	return text
}
