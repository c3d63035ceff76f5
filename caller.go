package idempotency

import (
	"errors"
	"net/http"
	"strings"

	"github.com/idempotency/idempotency/internal/identity/caller"
	"github.com/idempotency/idempotency/internal/identity/fingerprint"
)

// A Sender binds a call's record to whoever sent a request, by the rule that the middleware
// has for a route without [Route.Scope]. Names of headers are in canonical form.
type Sender struct {
	Request     *http.Request // only its Host, Header and TLS are read
	Credentials []string      // as in Route
	Except      []string      // headers that say nothing of the caller, or are compared as parameters
}

// A binding is who a record belongs to.
type binding struct {
	caller.Binding

	// former says that Sum was made as formats 1 and 2 did, from fewer parts of the request.
	former bool
}

// bindingOf works out the call's, for the record with this id. Its checks are appended to buf.
// Headers that are not known count only if strict.
func (c *Call) bindingOf(id ID, buf []byte, strict bool) binding {
	b := binding{Binding: caller.Binding{Checks: buf}}
	if c.Sender.Request != nil {
		b.AddSender(id, caller.Source(c.Sender), strict)
	}
	if c.Caller != (Digest{}) {
		b.Add(id, "", "credentials", string(c.Caller[:]))
	}
	if c.Work.API != "" {
		b.Add(id, "", "API", c.Work.API)
	}
	return b
}

// formerCaller is the Sum that a record of format 1 or 2 has for this call. It is salted
// with the record's id, so that records do not show which of them share credentials.
func (c *Call) formerCaller(id ID) ID {
	digest := c.Caller
	if r := c.Sender.Request; c.Former != nil && c.Former.Caller != (Digest{}) {
		digest = c.Former.Caller
	} else if r != nil {
		digest = fingerprint.MoreCredentials(fingerprint.Caller(r), r.Header, c.Sender.Credentials)
	}
	if digest == (Digest{}) {
		return ID{}
	}
	return hashID("caller", string(id[:]), string(digest[:]))
}

// isCallerOf reports whether this call comes from whoever made rec.
func (a *attempt) isCallerOf(rec *record) bool {
	if rec.caller.former {
		return rec.caller.Sum == a.call.formerCaller(a.id)
	}
	return rec.caller.Sum == a.self.caller.Sum
}

// callerMismatch refuses another caller. Only the log learns what differed, and never its value.
func (a *attempt) callerMismatch(rec *record) *Error {
	differs := "their credentials"
	if names := caller.Differences(rec.caller.Checks, a.self.caller.Checks); len(names) > 0 && !rec.caller.former {
		differs = strings.Join(names, ", ")
	}
	return NewError(ErrCallerMismatch, a.id, "This key was first used with other credentials, cookies or headers, or for another host, and that "+
		"request may have run. If it was yours, send it exactly as it was or check its outcome; do not take a new key.").
		because(errors.New("the requests differ in " + differs))
}
