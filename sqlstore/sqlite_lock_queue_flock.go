//go:build unix && !aix && !solaris

package sqlstore

import (
	"errors"
	"os"
	"syscall"
)

// lockFile waits for a lock on the file, which lasts until the file is closed.
func lockFile(path string) (*os.File, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}
