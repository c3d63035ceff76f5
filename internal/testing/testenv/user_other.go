//go:build !unix

package testenv

import "os/exec"

func asServerUser(*exec.Cmd) {}

func giveToServerUser(string) error { return nil }
