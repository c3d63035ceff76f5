//go:build unix

package sqlstore_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/journaltest"
)

func TestSQLiteWritesNothingToAFileThatIsGone(t *testing.T) {
	for fate, replaced := range map[string]bool{"was deleted or moved": false, "was replaced": true} {
		t.Run(fate, func(t *testing.T) {
			ctx, dir := t.Context(), filepath.Join(t.TempDir(), "data")
			path := filepath.Join(dir, "idem.db")
			require.NoError(t, os.Mkdir(dir, 0o700))
			s := sqlite.on(t, sqlite.connect(t, "file:"+path))
			running := claim(t, s, write(0))

			require.NoError(t, os.Rename(dir, dir+".old"))
			require.NoError(t, os.Mkdir(dir, 0o700))
			if replaced {
				claim(t, sqlite.on(t, sqlite.connect(t, "file:"+path)), write(2))
			}
			_, claimed, err := s.Claim(ctx, write(1))
			assert.ErrorContains(t, err, "idem.db "+fate)
			assert.False(t, claimed)
			assert.ErrorContains(t, s.Finish(ctx, running), fate)
			assert.ErrorContains(t, s.Journal().Append(ctx, journaltest.Entry(0)), fate)
			_, err = s.Get(ctx, running.ID)
			assert.ErrorContains(t, err, fate, "what the old file lacks may be in the new one")
			if !replaced {
				assert.NoFileExists(t, path)
			}

			require.NoError(t, os.Rename(dir, dir+".new"))
			require.NoError(t, os.Rename(dir+".old", dir))
			assert.NoError(t, s.Finish(ctx, running), "the file is back")
			claim(t, s, write(1))
		})
	}
}
