// Package storetest checks that an [idempotency.Store] keeps its contract.
//
// Two rules need a hand inside the store, and are left to its own tests: what
// it does with a record that it cannot decode, and what it does when it is full.
package storetest

import (
	"context"
	"testing"
	"time"

	"github.com/idempotency/idempotency"
)

// A Subject is a store under test.
type Subject struct {
	Store idempotency.Store

	// Advance moves the store's clock forward, for leases, ages and expiry
	// alike. Between calls that clock may stand still or keep real time.
	//
	// If Advance is nil, the store must keep real time. The suite then sleeps,
	// for a few seconds in all, and cannot watch a 30-day record expire.
	Advance func(time.Duration)
}

// Run checks a store against the rules of [idempotency.Store], in subtests that
// run one after another. Each calls open once, which must return an empty store
// and may register cleanups on its t. A failure states the rule that was broken.
//
// No check depends on the store or the machine being fast, except that each
// call must return within a minute.
func Run(t *testing.T, open func(t *testing.T) Subject) {
	t.Helper()
	for _, tc := range cases {
		t.Run(tc.name, func(t *testing.T) {
			if err := tc.check(t.Context(), open(t)); err != nil {
				t.Error(err)
			}
		})
	}
}

type testCase struct {
	name string
	run  func(*checker)
}

var cases = []testCase{
	{"Get", getRules.run},
	{"Claim", claimRules.run},
	{"Renew", renewRules.run},
	{"Finish", finishRules.run},
	{"Release", releaseRules.run},
	{"TakeOver", takeOverRules.run},
	{"Replace", replaceInEveryState},
	{"ReplaceChanged", replaceChanged},
	{"ReplaceRepeated", replaceRepeated},
	{"ReplaceExpiry", replaceExpiry},
	{"ReplaceLarge", replaceLarge},
	{"Forget", forgetRules.run},
	{"ZeroLease", zeroLease},
	{"ShortDurations", shortDurations},
	{"LongDurations", longDurations},
	{"OpaqueData", opaqueData},
	{"OpaqueIDsAndOwners", opaqueIDsAndOwners},
	{"NoSharedMemory", noSharedMemory},
	{"EndedContext", endedContext},
	{"Paging", paging},
	{"PagingDuringWrites", pagingDuringWrites},
	{"RacingClaims", racingClaims},
	{"RacingFinishes", racingFinishes},
	{"RacingTakeOvers", racingTakeOvers},
	{"RacingReplaces", racingReplaces},
	{"RacingDeletes", racingDeletes},
	{"RacingReads", racingReads},
}

func (tc testCase) check(ctx context.Context, s Subject) error {
	return attempt(func() { tc.run(&checker{Subject: s, ctx: ctx}) })
}
