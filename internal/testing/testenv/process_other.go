//go:build !linux

package testenv

import "os/exec"

// Only Linux ties a child to its parent; elsewhere the test's cleanup ends it.
func dieWithParent(*exec.Cmd) {}
