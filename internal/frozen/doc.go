// Package frozen has the tests that keep two promises: programs keep working, and
// stored data keeps opening. Its test data may be added to, but never changed.
package frozen
