package idemtest

// TryExplore is Explore, but leaves it to the caller to fail the test.
var TryExplore = explore
