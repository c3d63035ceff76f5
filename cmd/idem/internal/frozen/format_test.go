package frozen_test

import (
	"database/sql"
	"encoding/json"
	"flag"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	_ "modernc.org/sqlite"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
	"github.com/idempotency/idempotency/sqlstore"
)

const golden = "../../../../internal/testing/golden"

var record = flag.String("record", "", "write what this version stores into the new directory `NAME` of the golden data")

// A medium is a store and a journal that can be saved to files, and made from them.
// With no directory to load, it starts empty.
type medium func(t *testing.T, load string) (_ idempotency.Store, _ idempotency.Journal, save func(dir string))

var media = map[string]medium{
	"sqlite": func(t *testing.T, load string) (idempotency.Store, idempotency.Journal, func(string)) {
		db := openDB(t, "sqlite", copyOf(t, load, "sqlite.bin"))
		store, err := sqlstore.NewSQLite(t.Context(), db, sqlstore.Config{})
		require.NoError(t, err)
		return store, store.Journal(), func(dir string) {
			_, err := db.Exec(`VACUUM INTO ?`, filepath.Join(dir, "sqlite.bin"))
			require.NoError(t, err)
		}
	},
	"postgres": func(t *testing.T, load string) (idempotency.Store, idempotency.Journal, func(string)) {
		pg := testenv.StartPostgres(t)
		if load != "" {
			_, err := openDB(t, "pgx", pg.URL).Exec(string(read(t, load, "postgres.sql")))
			require.NoError(t, err)
		}
		store, err := sqlstore.NewPostgres(t.Context(), openDB(t, "pgx", pg.URL), sqlstore.Config{})
		require.NoError(t, err)
		return store, store.Journal(), func(dir string) { write(t, dir, "postgres.sql", pg.Dump(t)) }
	},
	"redis and a file": func(t *testing.T, load string) (idempotency.Store, idempotency.Journal, func(string)) {
		client, values := testenv.StartRedis(t).Client(), map[string][]byte{}
		if load != "" {
			require.NoError(t, json.Unmarshal(read(t, load, "redis.json"), &values))
		}
		for key, value := range values {
			require.NoError(t, client.Set(t.Context(), key, value, forever/2).Err())
		}
		path := copyOf(t, load, "journal.jsonl")
		journal, err := idempotency.OpenFileJournal(path, idempotency.FileJournalConfig{})
		require.NoError(t, err)
		t.Cleanup(func() { journal.Close() })
		return idempotency.NewRedisStore(client, idempotency.RedisConfig{}), journal, func(dir string) {
			for _, key := range client.Keys(t.Context(), "idem:"+strings.Repeat("?", 32)).Val() { // the records
				values[key] = []byte(client.Get(t.Context(), key).Val())
			}
			text, err := json.MarshalIndent(values, "", " ")
			require.NoError(t, err)
			write(t, dir, "redis.json", text)
			write(t, dir, "journal.jsonl", read(t, filepath.Dir(path), "journal.jsonl"))
		}
	},
}

// inMemory has the records that Redis has, as a memory store leaves no files of its own.
func inMemory(t *testing.T, load string) (idempotency.Store, idempotency.Journal, func(string)) {
	from, journal, _ := media["redis and a file"](t, load)
	store, values := idempotency.NewMemoryStore(idempotency.MemoryConfig{}), map[string][]byte{}
	require.NoError(t, json.Unmarshal(read(t, load, "redis.json"), &values))
	for key := range values {
		id, err := idempotency.ParseID(strings.TrimPrefix(key, "idem:"))
		require.NoError(t, err)
		held, err := from.Get(t.Context(), id)
		require.NoError(t, err)
		w := idempotency.Write{ID: id, Owner: held.Owner, Data: held.Data, TTL: forever}
		if held.Done {
			err = store.Finish(t.Context(), w)
		} else {
			_, _, err = store.Claim(t.Context(), w)
		}
		require.NoError(t, err)
	}
	return store, journal, nil
}

func TestWhatEarlierVersionsStoredStillOpens(t *testing.T) {
	dirs, err := filepath.Glob(golden + "/format*")
	require.NoError(t, err)
	require.NotEmpty(t, dirs)
	all := maps.Clone(media)
	all["redis copied into memory"] = inMemory
	for _, dir := range dirs {
		for name, open := range all {
			t.Run(filepath.Base(dir)+"/"+name, func(t *testing.T) {
				store, journal, _ := open(t, dir)
				var found []idempotency.Entry
				for e, err := range journal.Search(t.Context(), idempotency.Query{Fields: map[string]string{"invoice": "A-7"}}) {
					require.NoError(t, err)
					found = append(found, e)
				}
				require.Len(t, found, 2)
				ran := found[1]
				assert.Equal(t, []string{"ran", "POST /intent", "golden"}, []string{string(ran.Verdict), ran.Operation, ran.Instance})
				_, err := store.Get(t.Context(), ran.ID)
				require.NoError(t, err)

				transcript, runs := play(t, store, journal, filepath.Base(dir) > "format2")
				assert.Zero(t, runs, "a key is no longer computed as it was")
				assert.Equal(t, strings.ReplaceAll(string(read(t, dir, "answers.txt")), "\r", ""), transcript)

				if filepath.Base(dir) != "format1" {
					transcript, runs = play2(t, store, journal)
					assert.Zero(t, runs, "a key is no longer computed as it was")
					assert.Equal(t, string(read(t, dir, answers2(name))), transcript)
				}
			})
		}
	}
}

// TestWhatThisVersionStoresOpens also makes the test data for a new format.
func TestWhatThisVersionStoresOpens(t *testing.T) {
	dir := t.TempDir()
	if *record != "" {
		dir = filepath.Join(golden, *record)
		require.NoError(t, os.Mkdir(dir, 0o750))
	}
	for name, open := range media {
		t.Run(name, func(t *testing.T) {
			store, journal, save := open(t, "")
			_, runs := play(t, store, journal, true)
			assert.EqualValues(t, 21, runs)
			_, runs = play2(t, store, journal)
			assert.EqualValues(t, 14, runs)
			save(dir)

			store, journal, _ = open(t, dir)
			transcript, runs := play(t, store, journal, true)
			assert.Zero(t, runs)
			write(t, dir, "answers.txt", []byte(transcript))
			transcript, runs = play2(t, store, journal)
			assert.Zero(t, runs)
			write(t, dir, answers2(name), []byte(transcript))
		})
	}
}

func openDB(t *testing.T, driver, dsn string) *sql.DB {
	db, err := sql.Open(driver, dsn)
	require.NoError(t, err)
	t.Cleanup(func() { db.Close() })
	return db
}

func read(t *testing.T, dir, name string) []byte {
	data, err := os.ReadFile(filepath.Join(dir, name))
	require.NoError(t, err)
	return data
}

func write(t *testing.T, dir, name string, data []byte) {
	require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
}

// copyOf returns the path of a scratch file that starts as the one in dir, if dir is given.
func copyOf(t *testing.T, dir, name string) string {
	scratch := t.TempDir()
	if dir != "" {
		write(t, scratch, name, read(t, dir, name))
	}
	return filepath.Join(scratch, name)
}
