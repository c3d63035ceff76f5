// Package frozen has the tests of what users depend on: the list of public names, and
// that stored data keeps opening. They play histories through every front, the proxy
// among them, which is why they are here and their golden data is in internal/testing/golden.
// That data may be added to, but never changed.
package frozen
