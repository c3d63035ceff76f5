//go:build unix && !aix && !solaris

package sqlstore

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestALineHasOneFirstAndHoldsNobodyUp(t *testing.T) {
	path := filepath.Join(t.TempDir(), "db-wal")
	require.NoError(t, os.WriteFile(path, nil, 0o600))
	paused, other := &lockQueue{path: path}, &lockQueue{path: path}
	first, leave := paused.join()
	<-first

	tries := 0
	require.NoError(t, other.whileLocked(t.Context(), func() error {
		if tries++; tries < 3 {
			return errLocked
		}
		return nil
	}), "a call goes on trying behind a process that never leaves")

	next, leaveNext := other.join()
	defer leaveNext()
	select {
	case <-next:
		t.Fatal("two are first")
	default:
	}
	leave()
	<-next
}
