package effect

// A Failure has the circumstances of a failure that nobody has vouched for: a 5xx, a
// function's error, an RPC code that does not blame the request, or a tool's error, of
// which neither [Table] nor the user says anything. Such a failure proves nothing, since
// a provider can charge a card and then answer 500.
type Failure struct {
	RolledBack bool // all that the work did was in a transaction
	Resumable  bool
	EndsStep   bool
	HasLookUp  bool
	KeyDerived bool // by an intent, so the caller has no other
}

// A FailureRule gives one effect to the failures that it applies to.
type FailureRule struct {
	When    string
	applies func(Failure) bool
	Effect  Effect
	Why     string
}

// Failures is the end of [Table], for the answers that it leaves open. The first rule that applies counts.
var Failures = []FailureRule{
	{
		When: "its transaction was rolled back, under an intent or in a step", Effect: None,
		applies: func(f Failure) bool { return f.RolledBack && (f.KeyDerived || f.EndsStep) },
		Why:     "nothing happened, and there is no other key to try again with",
	},
	{
		When: "its transaction was rolled back, under the caller's own key", Effect: Done,
		applies: func(f Failure) bool { return f.RolledBack },
		Why:     "nothing happened, and the caller can take a new key",
	},
	{
		When: "the call or the step has `Resume`", Effect: Unknown,
		applies: func(f Failure) bool { return f.Resumable },
		Why:     "it is interrupted, and the next attempt runs it again",
	},
	{
		When: "it ends a step", Effect: Unknown,
		applies: func(f Failure) bool { return f.EndsStep },
		Why:     "a later step could repeat its effect, as a second provider would",
	},
	{
		When: "there is a look-up", Effect: Unknown,
		applies: func(f Failure) bool { return f.HasLookUp },
		Why:     "the retry and the watcher can find out what happened",
	},
	{
		When: "the key is derived by an intent", Effect: Unknown,
		applies: func(f Failure) bool { return f.KeyDerived },
		Why:     "saved, it would block the action with nobody told, and then expire into a second run",
	},
	{
		When: "the caller sent its own key, and there is no look-up", Effect: Done,
		applies: func(Failure) bool { return true },
		Why:     "retries get the same failure for `TTL`, and whether to take a new key is the caller's decision",
	},
}

// OfFailure returns what becomes of a failure that nobody has vouched for.
func OfFailure(f Failure) Effect {
	for i := range Failures {
		if Failures[i].applies(f) {
			return Failures[i].Effect
		}
	}
	return Unknown
}
