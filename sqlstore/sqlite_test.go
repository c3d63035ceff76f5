package sqlstore_test

import (
	"context"
	"fmt"
	"io"
	"os"
	osexec "os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/journaltest"
	"github.com/idempotency/idempotency/sqlstore"
)

func TestSQLiteRefusesADatabaseThatIsNotDurable(t *testing.T) {
	for _, dsn := range []string{":memory:", "file:x?mode=memory&cache=shared", ""} {
		_, err := sqlstore.NewSQLite(t.Context(), sqlite.connect(t, dsn), sqlstore.Config{})
		assert.ErrorContains(t, err, `a data source name such as "file:idempotency.db"`, dsn)
	}
}

func TestSQLiteWritesDurablyWhateverTheDSN(t *testing.T) {
	db := sqlite.connect(t, sqlite.newDSN(t)+"?_pragma=journal_mode(DELETE)&_pragma=synchronous(OFF)&_pragma=busy_timeout(1234)")
	db.SetMaxOpenConns(1)
	s := sqlite.on(t, db)
	db.SetMaxIdleConns(0) // so that the claim gets a new connection
	db.SetMaxIdleConns(1)
	claim(t, s, write(0))
	assert.Equal(t, "wal", scalar[string](t, db, `PRAGMA journal_mode`))
	assert.Equal(t, 2, scalar[int](t, db, `PRAGMA synchronous`))
	assert.Equal(t, 1234, scalar[int](t, db, `PRAGMA busy_timeout`), "the caller's own queries still wait")
}

func TestSQLiteWaitsForALockAsLongAsTheContext(t *testing.T) {
	for _, begin := range []string{"deferred", "immediate"} {
		t.Run(begin, func(t *testing.T) { waitsForALock(t, sqlite.newDSN(t)+"?_pragma=busy_timeout(3600000)&_txlock="+begin) })
	}
}

func waitsForALock(t *testing.T, dsn string) {
	s := sqlite.on(t, sqlite.connect(t, dsn))
	require.NoError(t, firstRun(t.Context(), s, write(0)))
	other, err := sqlite.connect(t, dsn).Begin()
	require.NoError(t, err)
	exec(t, other, `CREATE TABLE other (n)`)

	waiting := make(chan error)
	go func() { waiting <- firstRun(t.Context(), s, write(1)) }()
	_, _, err = s.Claim(within(t, 50*time.Millisecond), write(2))
	require.ErrorIs(t, err, context.DeadlineExceeded)
	held, _, err := s.Claim(within(t, patience), write(0))
	require.NoError(t, err)
	assert.True(t, held.Done, "a replay needs no lock")

	require.NoError(t, other.Commit())
	assert.NoError(t, <-waiting)
}

func TestSQLiteReplaysWriteNothing(t *testing.T) {
	dsn := sqlite.newDSN(t)
	s, watcher := sqlite.on(t, sqlite.connect(t, dsn)), sqlite.connect(t, dsn)
	require.NoError(t, firstRun(t.Context(), s, write(0)))
	before := scalar[int](t, watcher, `PRAGMA data_version`)
	held, _, err := s.Claim(t.Context(), write(0))
	require.NoError(t, err)
	require.True(t, held.Done)
	assert.Equal(t, before, scalar[int](t, watcher, `PRAGMA data_version`))
	claim(t, s, write(1))
	assert.NotEqual(t, before, scalar[int](t, watcher, `PRAGMA data_version`))
}

func TestSQLiteStillReplaysWhenFull(t *testing.T) {
	s := sqlite.on(t, sqlite.connect(t, sqlite.newDSN(t)+"?_pragma=max_page_count(30)"))
	require.NoError(t, firstRun(t.Context(), s, write(0)))
	w := write(1)
	w.Data = make([]byte, 1<<20)
	_, _, err := s.Claim(t.Context(), w)
	require.ErrorIs(t, err, idempotency.ErrStoreFull)
	held, _, err := s.Claim(t.Context(), write(0))
	require.NoError(t, err)
	assert.True(t, held.Done)
}

// The test runs its own binary again as each of the processes.
func TestProcessesShareOneSQLiteFile(t *testing.T) {
	const processes, keys, dsnVar = 4, 200, "SQLSTORE_TEST_DSN"
	if dsn := os.Getenv(dsnVar); dsn != "" {
		io.ReadAll(os.Stdin) // they start together
		s := sqlite.on(t, sqlite.connect(t, dsn))
		spread(t, 8, keys, func(i int) error {
			w := write(i)
			copy(w.Owner[:], strconv.Itoa(os.Getpid()))
			if _, claimed, err := s.Claim(t.Context(), w); !claimed {
				return err
			}
			fmt.Printf("ran %d\n", i)
			assert.NoError(t, s.Journal().Append(t.Context(), journaltest.Entry(i)))
			return s.Finish(t.Context(), w)
		})
		return
	}

	t.Parallel()
	dsn := sqlite.newDSN(t)
	gate, open, err := os.Pipe()
	require.NoError(t, err)
	defer gate.Close()
	var (
		cmds    [processes]*osexec.Cmd
		outputs [processes]strings.Builder
	)
	for i := range cmds {
		cmd := osexec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), dsnVar+"="+dsn)
		cmd.Stdin, cmd.Stdout, cmd.Stderr = gate, &outputs[i], &outputs[i]
		require.NoError(t, cmd.Start())
		cmds[i] = cmd
	}
	open.Close()

	var ran, want []string
	for i, cmd := range cmds {
		err := cmd.Wait()
		require.NoError(t, err, outputs[i].String())
		ran = append(ran, regexp.MustCompile(`ran \d+`).FindAllString(outputs[i].String(), -1)...)
	}
	for i := range keys {
		want = append(want, fmt.Sprint("ran ", i))
	}
	assert.ElementsMatch(t, want, ran)
	assert.Len(t, journaltest.Search(t, sqlite.on(t, sqlite.connect(t, dsn)).Journal(), idempotency.Query{}), keys)
}
