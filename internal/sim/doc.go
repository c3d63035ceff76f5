// Package sim is a test, and has no code to import. It runs guards, callers and
// operators against one faulty store in virtual time, through the public API
// alone, and checks what they were told against a ledger of what really happened.
// docs/simulator.md says how to run it and how to extend it.
package sim
