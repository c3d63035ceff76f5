//go:build linux || darwin || dragonfly || freebsd || netbsd || openbsd

package jsonl

import (
	"errors"
	"os"
	"syscall"
)

// moveAside gives f, which was at path, the next rotated name, and closes it.
func moveAside(f *os.File, path string) error {
	defer f.Close()
	// The lock lets one process at a time choose a name, which keeps the names
	// distinct and in order.
	fd := int(f.Fd())
	switch err := syscall.Flock(fd, syscall.LOCK_EX|syscall.LOCK_NB); {
	case errors.Is(err, syscall.EWOULDBLOCK):
		return errRotating
	case err != nil:
		return os.NewSyscallError("flock", err)
	}
	// Closing would not unlock while a child process that is starting shares f.
	defer func() { _ = syscall.Flock(fd, syscall.LOCK_UN) }()

	name, err := nextRotatedName(path)
	if err != nil || !isAt(f, path) {
		return err
	}
	return os.Rename(path, name)
}

func syncDir(dir string) error {
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer d.Close()
	// Some file systems have no such operation.
	if err := d.Sync(); !errors.Is(err, syscall.EINVAL) && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}
