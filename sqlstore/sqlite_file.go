package sqlstore

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
)

// A sqliteFile is the file that a store opened. SQLite goes on writing to one that was
// deleted or replaced, where no other process and no later start would find a claim.
type sqliteFile struct {
	path   string
	opened fs.FileInfo // nil while the store is set up
}

// check fails unless the path still leads to the file. It must not open the file,
// since to close it again would drop SQLite's locks.
func (f sqliteFile) check() error {
	if f.opened == nil {
		return nil
	}
	now, err := os.Stat(f.path)
	fate := "replaced"
	switch {
	case errors.Is(err, fs.ErrNotExist):
		fate = "deleted or moved"
	case err != nil:
		return err
	case os.SameFile(f.opened, now):
		return nil
	}
	return fmt.Errorf("the file %s was %s while in use; move it back, or restart to go on without its records", f.path, fate)
}
