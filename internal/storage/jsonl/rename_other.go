//go:build !(linux || darwin || dragonfly || freebsd || netbsd || openbsd)

package jsonl

import (
	"errors"
	"os"
	"runtime"
)

// moveAside gives f, which was at path, the next rotated name, and closes it.
func moveAside(f *os.File, path string) error {
	moved := !isAt(f, path)
	// Windows renames no file that is open.
	if err := f.Close(); err != nil || moved {
		return err
	}
	name, err := nextRotatedName(path)
	if err != nil {
		return err
	}
	// With no lock, taking the name first keeps the rename from replacing a file
	// that another process has just rotated.
	taken, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if err = taken.Close(); err == nil {
		err = os.Rename(path, name)
	}
	if err != nil {
		return errors.Join(err, os.Remove(name))
	}
	return nil
}

func syncDir(dir string) error {
	if runtime.GOOS != "solaris" && runtime.GOOS != "illumos" {
		return nil // the others, Windows among them, cannot sync a directory opened for reading
	}
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer d.Close()
	return d.Sync()
}
