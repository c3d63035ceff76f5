//go:build unix

package command

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/cmd/idem/internal/backend"
)

// The processes of a command inherit a lock on a file that is named after its record.
// So a look-up on this machine knows of one that has escaped being killed, as by
// leaving its group, or whose idem is suspended.

// lowestLockFD is above the descriptors that scripts use by number.
const lowestLockFD = 100

func lockPath(id idempotency.ID, create bool) (string, error) {
	dir, err := backend.StateDir(create)
	return filepath.Join(dir, "run-"+id.String()+".lock"), err
}

// shareLock takes the lock for the programs that start before unlock. The file stays
// only for the processes of a command whose outcome is unknown.
func shareLock(id idempotency.ID) (unlock func(unknown bool), err error) {
	path, err := lockPath(id, true)
	if err != nil {
		return nil, err
	}
	f, err := os.OpenFile(path, os.O_CREATE|os.O_RDONLY, 0o600)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if err := unix.Flock(int(f.Fd()), unix.LOCK_SH); err != nil {
		return nil, err
	}
	fd, err := unix.FcntlInt(f.Fd(), unix.F_DUPFD, lowestLockFD) // unlike f, it stays open across exec
	if err != nil {
		return nil, err
	}
	return func(unknown bool) {
		unix.Close(fd)
		if !unknown || !mayBeRunning(id) {
			os.Remove(path)
		}
	}, nil
}

// mayBeRunning reports whether a process of an earlier attempt may be left on this machine.
func mayBeRunning(id idempotency.ID) bool {
	path, err := lockPath(id, false)
	if err != nil {
		return false // nor could it take the lock, and it said so
	}
	f, err := os.Open(path)
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR)
	}
	defer f.Close()
	return unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB) != nil
}
