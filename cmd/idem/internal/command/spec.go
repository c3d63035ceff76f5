package command

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/counted"
)

const (
	maxFields     = 64
	maxNameBytes  = 128
	maxValueBytes = 4096 // of a field or the key

	fieldPrefix        = "IDEM_FIELD_"
	downstreamVariable = "IDEM_DOWNSTREAM_KEY"
)

var fieldName = regexp.MustCompile(`^[A-Za-z0-9_.-]{1,64}$`)

// A Spec is a command and how to guard it, as the flags of "idem run" give them.
type Spec struct {
	Name, Key string
	Fields    []string // each as NAME=VALUE
	Args      []string // the command, which is no part of the intent

	TTL      time.Duration
	TTLGiven bool // and not the default

	Check           string // a line for the shell
	AbsentExit      int    // zero if the check cannot say so
	ReadBeforeWrite bool
	NoEffectExits   []int
}

// Validate reports every mistake in the spec.
func (s *Spec) Validate() error {
	var errs []error
	refuse := func(wrong bool, format string, args ...any) {
		if wrong {
			errs = append(errs, fmt.Errorf(format, args...))
		}
	}
	refuse(strings.TrimSpace(s.Name) == "", "give the action a --name, such as pay-invoice")
	refuse(len(s.Name) > maxNameBytes, "--name is longer than %d bytes", maxNameBytes)
	refuse(s.Key == "" && len(s.Fields) == 0 && !s.TTLGiven,
		"give --field NAME=VALUE or --key KEY, to tell this action from others of its name, such as a daily job's date; or --ttl, to run it at most once in that time")
	refuse(len(s.Key) > maxValueBytes, "--key is longer than %d bytes", maxValueBytes)
	refuse(len(s.Fields) > maxFields, "there are more than %d fields", maxFields)

	names := map[string]string{} // by variable
	for _, field := range s.Fields {
		name, value, hasValue := strings.Cut(field, "=")
		if !hasValue || !fieldName.MatchString(name) {
			refuse(true, "--field %.80q: want NAME=VALUE, with a name of up to 64 ASCII letters, digits, _, - and .", name)
			continue
		}
		other, taken := names[variable(name)]
		names[variable(name)] = name
		refuse(other == name, "--field %s is given twice", name)
		refuse(taken && other != name, "--field %s and --field %s would both be $%s", other, name, variable(name))
		refuse(strings.TrimSpace(value) == "", "--field %s is empty, so different actions could pass for one", name)
		refuse(len(value) > maxValueBytes, "--field %s is longer than %d bytes: give a hash of it", name, maxValueBytes)
	}

	refuse(hasPipeline(s.Check), "--check has a pipeline, whose status cannot tell a look-up that failed from its answer: "+
		"use a script that looks up first, exits with 1 if that fails, and only then searches the answer")
	absent := s.AbsentExit
	refuse(absent != 0 && s.Check == "", "--absent-exit needs --check")
	refuse(absent != 0 && (absent < 3 || absent > 125 || meansKilled(absent)),
		"--absent-exit %d: want 3 to 123, or 125, as a check that is broken or cut short exits with the others", absent)
	refuse(s.ReadBeforeWrite && absent == 0, "--read-before-write needs --check and --absent-exit")
	for _, status := range s.NoEffectExits {
		refuse(status < 1 || status > 255 || meansKilled(status),
			"--no-effect-exit %d: want 1 to 255, but not 124 or 129 to 192, which mean that a command was killed", status)
	}
	return errors.Join(errs...)
}

func variable(field string) string {
	return fieldPrefix + strings.ToUpper(strings.NewReplacer("-", "_", ".", "_").Replace(field))
}

// call identifies the action. How it does so is a stored format.
func (s *Spec) call() idempotency.Call {
	call := idempotency.Call{
		Front: "run", Operation: s.Name, Scope: "(run) " + s.Name, Key: s.Key,
		Endpoint: sha256.Sum256([]byte(s.Name)), Fields: map[string]string{},
	}
	for _, field := range s.Fields {
		name, value, _ := strings.Cut(field, "=")
		call.Fields[name] = value
	}
	var text []byte
	for _, name := range slices.Sorted(maps.Keys(call.Fields)) {
		text = counted.Append(counted.Append(text, name), call.Fields[name])
	}
	call.Params = sha256.Sum256(text)
	if s.Key == "" {
		// No argument can hold a zero byte, so no --key is this one.
		call.Key, call.KeyDerived = "\x00"+hex.EncodeToString(call.Params[:]), true
	}
	return call
}

// environ adds the action's variables to env, in place of those of an "idem run" further out.
func (s *Spec) environ(env []string, downstreamKey string) []string {
	env = slices.DeleteFunc(slices.Clone(env), func(v string) bool { return strings.HasPrefix(strings.ToUpper(v), fieldPrefix) })
	for _, field := range s.Fields {
		name, value, _ := strings.Cut(field, "=")
		env = append(env, variable(name)+"="+value)
	}
	return append(env, downstreamVariable+"="+downstreamKey) // of two, the last counts
}
