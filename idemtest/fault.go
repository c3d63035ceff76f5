package idemtest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"syscall"
)

// A point is a place where a fault can strike: the nth time that a scenario comes to one thing.
type point struct {
	kind pointKind
	name string
	nth  int // from 1
}

type pointKind uint8

const (
	atEffect     pointKind = iota
	atHTTPEffect           // behind World.Transport
	atTxEffect
	atHTTPLookUp
	atLookUp
	atWrite
	atRenewal
	atAnswer
)

func (k pointKind) isLookUp() bool { return k == atLookUp || k == atHTTPLookUp }

func (p point) String() string {
	name := p.name
	if p.kind <= atLookUp {
		name = fmt.Sprintf("%q", name)
	}
	if p.nth > 1 {
		name += fmt.Sprintf(" (no. %d)", p.nth)
	}
	return name
}

// A mishap is what goes wrong at a point.
type mishap string

const (
	crash     mishap = "crash"
	duplicate mishap = "duplicate request at"
	drop      mishap = "loss of"
	lateRetry mishap = "late retry after loss of"

	// brokenBody is an HTTP provider's true answer, whose body breaks off halfway.
	brokenBody mishap = "broken body"

	// The rest reach the handler as an error.
	providerError  mishap = "error"
	badGateway     mishap = "502"
	unavailable    mishap = "503"
	gatewayTimeout mishap = "504"
	timeout        mishap = "timeout" // of the provider's client: the handler's context goes on
	silence        mishap = "silence" // until the handler's context ends
	reset          mishap = "connection reset"
	hangUp         mishap = "EOF"
	rollback       mishap = "rollback" // the write is then made, and must fail
)

// A strike is a mishap, and when it comes. The zero value is none.
type strike struct {
	mishap  mishap
	after   bool // the effect or the write has been made
	restart bool // the service restarts before the retry
}

var (
	writeStrikes  = slices.Concat(eitherSide(crash, false), []strike{{mishap: duplicate}})
	errorStrikes  = slices.Concat(writeStrikes, eitherSide(providerError, false), eitherSide(providerError, true))
	effectStrikes = slices.Concat(errorStrikes, eitherSide(timeout, false), eitherSide(timeout, true),
		eitherSide(silence, false), eitherSide(reset, false), eitherSide(hangUp, false))

	lookUpStrikes = []strike{{mishap: providerError}, {mishap: timeout}, {mishap: reset}}

	strikesAt = map[pointKind][]strike{
		atEffect: effectStrikes,
		atHTTPEffect: slices.Concat(effectStrikes, eitherSide(badGateway, false), eitherSide(unavailable, false), eitherSide(gatewayTimeout, false),
			[]strike{{mishap: brokenBody, after: true}}),
		atTxEffect:   slices.Concat(errorStrikes, []strike{{mishap: rollback}}),
		atHTTPLookUp: slices.Concat(lookUpStrikes, []strike{{mishap: brokenBody}}),
		atLookUp:     lookUpStrikes,
		atWrite:      writeStrikes,
		atRenewal:    writeStrikes,
		atAnswer:     {{mishap: drop}, {mishap: drop, restart: true}, {mishap: lateRetry}},
	}

	// statusOf has the mishaps in which an HTTP provider does answer.
	statusOf = map[mishap]int{
		providerError: http.StatusInternalServerError, badGateway: http.StatusBadGateway,
		unavailable: http.StatusServiceUnavailable, gatewayTimeout: http.StatusGatewayTimeout,
	}
)

func eitherSide(m mishap, restart bool) []strike {
	return []strike{{m, false, restart}, {m, true, restart}}
}

// err returns what a call that meets m tells its caller, in the form that a real one has. That does not show whether it landed.
func (m mishap) err() error {
	switch m {
	case providerError, badGateway, unavailable, gatewayTimeout:
		return errors.New("idemtest: the provider answered with an internal error")
	case timeout, silence:
		return &net.OpError{Op: "read", Net: "tcp", Err: timeoutError{}}
	case reset:
		return &net.OpError{Op: "read", Net: "tcp", Err: os.NewSyscallError("read", syscall.ECONNRESET)}
	case hangUp:
		return io.EOF
	case rollback:
		return errors.New("idemtest: the transaction has been rolled back")
	default:
		return nil
	}
}

// A timeoutError passes each of the usual tests for a timeout.
type timeoutError struct{}

func (timeoutError) Error() string   { return "i/o timeout" }
func (timeoutError) Timeout() bool   { return true }
func (timeoutError) Temporary() bool { return true }
func (timeoutError) Is(target error) bool {
	return target == context.DeadlineExceeded || target == os.ErrDeadlineExceeded
}

type fault struct {
	strike
	point point
}

func (f fault) String() string {
	link, end := " before ", ""
	switch {
	case f.mishap == duplicate || f.mishap == drop || f.mishap == lateRetry:
		link = " "
	case f.point.kind.isLookUp():
		link = " at the look-up "
	case f.after:
		link = " after "
	}
	if f.restart {
		end = " and a restart"
	}
	return string(f.mishap) + link + f.point.String() + end
}

// A plan is what one scenario does.
type plan struct {
	faults []fault

	// other says that the faults are for the other caller, who comes after the first has been served.
	other bool

	// hurried says that idemtest waits for nothing on the virtual clock while a request is served,
	// because the duplicate waits for a mutex, and that stops the clock.
	hurried bool
}

// duplicateAt returns the point of the plan's first duplicate.
func (p plan) duplicateAt() (point, bool) {
	for _, f := range p.faults {
		if f.mishap == duplicate {
			return f.point, true
		}
	}
	return point{}, false
}

func (p plan) String() string {
	var each []string
	for _, f := range p.faults {
		each = append(each, f.String())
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
