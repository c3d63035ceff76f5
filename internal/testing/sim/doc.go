// Package sim is a test, and has no code to import. It runs guards, callers and
// operators against one faulty store in virtual time, through the public API
// alone, and checks what they were told against a ledger of what really happened.
// docs/simulator.md says how to run it.
//
// A seed and -crowd fix every move, fault and delay, but not the order of goroutines
// that wake at the same virtual instant. A run of 2,000 seeds or more also fails if no
// history reaches one of the cases in milestones_test.go.
//
// To extend it with:
//
//   - a setting or a kind of move, change plan_test.go, and play in world_test.go;
//   - a front, change fronts_test.go;
//   - something that the work does, change behaviours in plan_test.go, and work_test.go;
//   - something that an order or its steps do, change order_*_test.go;
//   - a fault of the store, change faults_test.go, or for a loss of writes loss_test.go;
//   - a check, change checks_test.go, and add a milestone for its case and a planted
//     fault that it catches. planted_test.go finds each place in the engine by its text.
package sim
