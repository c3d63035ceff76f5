package backend

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
)

// MCPStore names the SQLite file in the user's state directory. It is the store of
// stdio servers and of guarded commands, which are started from any directory.
const MCPStore = "mcp"

const mcpStoreFile = "mcp.db"

// StateDir returns idem's directory for the user's state, and creates it if asked.
func StateDir(create bool) (string, error) {
	var err error
	base := os.Getenv("XDG_STATE_HOME")
	switch {
	case filepath.IsAbs(base):
	case runtime.GOOS == "windows":
		base, err = os.UserCacheDir() // LocalAppData, which does not roam
	case runtime.GOOS == "darwin":
		base, err = os.UserConfigDir()
	default:
		base, err = os.UserHomeDir()
		base = filepath.Join(base, ".local", "state")
	}
	dir := filepath.Join(base, "idem")
	if err == nil && create {
		err = os.MkdirAll(dir, 0o700)
	}
	if err != nil {
		return "", fmt.Errorf("no directory for the user's state, so give --store: %w", err)
	}
	return dir, nil
}

// HoldsJournal reports whether a store has a journal of its own.
func HoldsJournal(store string) bool { return store == MCPStore || isSQL(store) }
