package storetest_test

import (
	"os"
	"os/exec"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/storetest"
)

func TestSoundStorePasses(t *testing.T) {
	tests := []struct {
		name    string
		subject func(*mutant) storetest.Subject
	}{
		{"in real time", func(m *mutant) storetest.Subject { return storetest.Subject{Store: m} }},
		{"with a clock that runs and jumps", func(m *mutant) storetest.Subject {
			return storetest.Subject{Store: m, Advance: m.advance}
		}},
		{"with a clock that only jumps", func(m *mutant) storetest.Subject {
			m.frozen = time.Now()
			return storetest.Subject{Store: m, Advance: m.advance}
		}},
	}
	for _, tt := range tests {
		t.Run(tt.name, func(t *testing.T) {
			t.Parallel()
			storetest.Run(t, func(*testing.T) storetest.Subject { return tt.subject(newMutant("")) })
		})
	}
}

// flaws lists, under each case, the mutants that it must catch.
var flaws = map[string][]string{
	"Get": {
		"Get sees expired records", "Get returns no data", "done records have an age", "done records have a lease",
		"lapsed leases are negative", "records end with their lease",
	},
	"Claim": {
		"Claim sees expired records", "Claim takes a lapsed record", "Claim wins over its own result", "Claim returns no data",
		"a repeated Claim loses", "a repeated Claim writes again", "a lost Claim moves the expiry",
	},
	"Renew": {
		"Renew sees expired records", "Renew creates a record", "Renew reopens a done record", "Renew ignores the owner",
		"Renew refuses a lapsed lease", "Renew resets the age", "Renew keeps the data", "Renew keeps the lease",
		"Renew never shortens the expiry", "Renew never lengthens the expiry",
	},
	"Finish": {
		"Finish sees expired records", "Finish needs a record", "Finish ignores the owner", "Finish accepts another's result",
		"Finish refuses a lapsed lease", "Finish keeps the expiry",
		"a repeated Finish fails", "a repeated Finish overwrites", "a repeated Finish moves the expiry",
	},
	"Release": {"Release does nothing", "Release ignores the owner", "Release ignores the state", "Release fails on an absent record"},
	"Forget":  {"Forget does nothing", "Forget ignores the owner", "Forget ignores the state", "Forget fails on an absent record"},
	"TakeOver": {
		"TakeOver sees expired records", "TakeOver creates a record", "TakeOver replaces a result", "TakeOver ignores from",
		"TakeOver ignores the lease", "TakeOver keeps the age", "TakeOver keeps the expiry", "a repeated TakeOver fails",
	},
	"Replace": {
		"Replace creates a record", "Replace ignores the lease", "Replace sees a lease on a result", "Replace grants a lease",
		"Replace resets the age", "Replace gives a reopened record an age",
	},
	"ReplaceChanged": {
		"Replace ignores the owner", "Replace ignores the state", "Replace ignores the data", "Replace compares only the start of the data",
	},
	"ReplaceRepeated": {
		"a repeated Replace fails", "a repeated Replace writes again", "Replace takes another's record for a repeat",
		"Replace takes another state for a repeat", "Replace takes other data for a repeat",
	},
	"ReplaceExpiry": {
		"Replace sees expired records", "Replace never lengthens the expiry", "Replace shortens the expiry of a result",
		"Replace shortens the expiry of an unfinished record", "Replace keeps a claim's expiry for its result",
	},
	"ReplaceLarge": {"Replace ignores the data"},
	"ZeroLease":    {"a zero lease means the default"},
	"ShortDurations": {
		"the clock counts seconds", "TTLs round up to seconds", "TTLs round down to seconds", "leases round to seconds",
		"a TTL under a millisecond never ends",
	},
	"LongDurations":      {"milliseconds overflow an int32", flawThatTakesAWeek},
	"OpaqueData":         {"data is cut at 1 MiB", "data is text", "empty data means absent"},
	"OpaqueIDsAndOwners": {"ids ignore case", "owners end at a NUL"},
	"NoSharedMemory": {
		"Claim keeps the caller's slice", "Renew keeps the caller's slice", "Finish keeps the caller's slice",
		"TakeOver keeps the caller's slice", "Get returns the store's slice", "Claim returns the store's slice",
		"List returns the store's slice", "reads share a buffer", "Replace keeps the caller's slice",
	},
	"EndedContext": {"Claim hangs past its context", "Finish gives up in silence", "Get calls a failure absent"},
	"Paging": {
		"List sees expired records", "List shows done records", "List hides lapsed records", "List returns no data",
		"List never ends", "List stops after one page", "List skips a record between pages",
	},
	"PagingDuringWrites": {"List pages by offset", "List pages by expiry"},
	"RacingClaims":       {"Claim is not atomic", "Claim is not atomic on an expired record"},
	"RacingFinishes":     {"Finish is not atomic", "Renew is not atomic"},
	"RacingTakeOvers":    {"TakeOver is not atomic", "Renew is not atomic", "Finish is not atomic", "Release is not atomic"},
	"RacingReplaces":     {"Replace is not atomic", "Replace deletes, then inserts", "TakeOver is not atomic", "Finish is not atomic"},
	"RacingDeletes":      {"Release is not atomic", "Forget is not atomic", "a lost Claim reads in a second step"},
	"RacingReads":        {"Finish deletes, then inserts"},
}

const flawThatTakesAWeek = "TTLs stop at a week"

func TestBrokenStoreFails(t *testing.T) {
	// In a bubble the pauses of a mutant that is not atomic overlap with the
	// other calls in the same way on every run.
	check := func(t *testing.T, name, flaw string, advance bool) (err error) {
		synctest.Test(t, func(t *testing.T) {
			m := newMutant(flaw)
			s := storetest.Subject{Store: m}
			if advance {
				s.Advance = m.advance
			}
			err = storetest.Check(t.Context(), name, s)
			time.Sleep(time.Hour) // for a call that hangs
		})
		return err
	}
	for name, flaws := range flaws {
		t.Run(name, func(t *testing.T) {
			require.NoError(t, check(t, name, "", true), "no flaw, with Advance")
			require.NoError(t, check(t, name, "", false), "no flaw, with sleeps")
			for _, flaw := range flaws {
				t.Run(flaw, func(t *testing.T) {
					err := check(t, name, flaw, true)
					require.Error(t, err, "with Advance")
					assert.Regexp(t, `^.+\n\twhen: .+\n\trule: .+$`, err.Error())
					t.Log(err)
					if flaw != flawThatTakesAWeek {
						assert.Error(t, check(t, name, flaw, false), "with sleeps")
					}
				})
			}
		})
	}
}

func TestRunFailsTheTestAndStatesTheRule(t *testing.T) {
	const variable = "STORETEST_FLAW"
	if flaw := os.Getenv(variable); flaw != "" {
		storetest.Run(t, func(*testing.T) storetest.Subject {
			m := newMutant(flaw)
			return storetest.Subject{Store: m, Advance: m.advance}
		})
		return
	}

	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$/^Claim$")
	cmd.Env = append(os.Environ(), variable+"=Claim takes a lapsed record")
	out, err := cmd.CombinedOutput()
	require.Error(t, err, "%s", out)
	assert.Contains(t, string(out), "--- FAIL: "+t.Name()+"/Claim")
	assert.Contains(t, string(out), "rule: ")
}
