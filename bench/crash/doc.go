// Package crash tests the guarantee with real processes, real stores and seeded
// faults. See docs/crash-test.md.
package crash
