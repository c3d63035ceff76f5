package settings

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/idempotency/idempotency/internal/identity/intent"
)

// A Check gathers the mistakes in one value's settings, so that a user learns of all
// of them at once. Each message names the setting as the user wrote it:
// "idemgrpc: Config.TTL is …".
type Check struct {
	// Package and Type own the settings. Both are empty if the caller says where they are.
	Package, Type string

	errs []error
}

// Err returns the mistakes, one on each line, or nil.
func (c *Check) Err() error { return errors.Join(c.errs...) }

// Add notes a mistake that was found elsewhere, unless err is nil.
func (c *Check) Add(err error) {
	if err != nil {
		c.errs = append(c.errs, err)
	}
}

// That notes a mistake unless ok. format starts with the name of the setting.
func (c *Check) That(ok bool, format string, args ...any) {
	if !ok {
		c.fail(format, args...)
	}
}

func (c *Check) fail(format string, args ...any) {
	c.Add(errors.New(c.prefix() + fmt.Sprintf(format, args...)))
}

func (c *Check) prefix() string {
	if c.Type == "" {
		return ""
	}
	return c.Package + ": " + c.Type + "."
}

// Duration checks a duration for which zero means the default.
func (c *Check) Duration(name string, d time.Duration) {
	if d != 0 && !IsDuration(d) { // That would allocate, and every call with a TTL comes here
		c.fail("%s is %v: want 1ms to 50 years, or zero for the default", name, d)
	}
}

// Times checks the durations that routes, tools and calls can override.
func (c *Check) Times(ttl, wait, timeout time.Duration) {
	c.Duration("TTL", ttl)
	c.Duration("Wait", max(wait, 0)) // a negative one means not at all
	c.Duration("Timeout", timeout)
}

// Resume checks Resume against the settings beside it. A timeout or a lease that is not known is zero.
func (c *Check) Resume(resume, timeout, lease time.Duration, transactional bool) {
	switch {
	case resume == 0:
	case transactional:
		c.fail("Resume cannot go with Transactional: put the transaction in a Step")
	case ResumeIsTooShort(resume, timeout, lease):
		c.fail("Resume is %v, in which no lost attempt could be run again: want more than Timeout plus Lease (%v)", resume, timeout+lease)
	default:
		c.Duration("Resume", resume)
	}
}

// Size checks a number of bytes for which zero means the default. limit is whole MiB.
func (c *Check) Size(name string, bytes, limit int64) {
	switch {
	case 0 <= bytes && bytes <= limit:
	case limit%(1<<30) == 0:
		c.fail("%s is %d: want 0 to %d GiB", name, bytes, limit>>30)
	default:
		c.fail("%s is %d: want 0 to %d MiB", name, bytes, limit>>20)
	}
}

// Credentials checks the headers that records are bound to. Under a scope they would
// silently bind nothing, unless BindCredentials is set.
func (c *Check) Credentials(names []string, hasScope, bindCredentials bool) {
	for _, name := range names {
		// net/http takes Host out of a request's header.
		c.That(IsToken(name) && !strings.EqualFold(name, "Host"), "Credentials has %q: want the name of a header other than Host", name)
	}
	c.That(len(names) == 0 || !hasScope || bindCredentials, "Credentials needs BindCredentials, since Scope is set")
}

// Vary checks the headers that a retry must match.
func (c *Check) Vary(names []string) {
	for _, name := range names {
		c.That(IsToken(name), "Vary has %q: want the name of a header", name)
	}
}

// Labels checks the fields whose values go to the journal.
func (c *Check) Labels(labels []string) { c.Add(intent.Spec{Labels: labels}.Validate(c.prefix())) }

// Intent checks the intent of a front that has many callers. singleScope says how to
// give the scope of a service that has only one.
func (c *Check) Intent(spec intent.Spec, hasScope bool, singleScope string) {
	c.Add(spec.Validate(c.Package + ": Intent."))
	c.That(hasScope, "Intent needs Scope, since a derived key can be guessed: if there is one caller, %s", singleScope)
}

// ReadBeforeWrite checks that there is a hook to read with.
func (c *Check) ReadBeforeWrite(set, hasReconcile bool) {
	c.That(!set || hasReconcile, "ReadBeforeWrite needs Reconcile")
}

// The rules below also serve the config file, whose messages name a line instead of a type.

// IsDuration reports whether d is within the limits. Stores count in milliseconds.
func IsDuration(d time.Duration) bool { return time.Millisecond <= d && d <= DurationLimit }

// ResumeIsTooShort reports whether the window would close before an attempt could be
// found lost, which takes a lease, and be run again, which takes up to a timeout.
func ResumeIsTooShort(resume, timeout, lease time.Duration) bool {
	return 0 < resume && resume <= timeout+lease
}

// IsToken reports whether s can name a header: a token in the sense of RFC 9110, section 5.6.2.
func IsToken(s string) bool { return intent.IsHeaderName(s) }

// IsMethod reports whether s is an HTTP method in upper case. Methods are compared
// exactly, so a route for "post" would guard nothing.
func IsMethod(s string) bool { return IsToken(s) && s == strings.ToUpper(s) }
