package stack_test

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const (
	patience = time.Minute
	card     = "4242424242424242"
	key      = "order-1-of-a-customer"
	sealKey  = "a key of 32 bytes, for this test"

	// These make the test binary the service.
	listenVariable, databaseVariable = "STACK_TEST_LISTEN", "STACK_TEST_DATABASE"
	sealVariable, stallVariable      = "STACK_TEST_SEAL", "STACK_TEST_STALL"
)

func TestMain(m *testing.M) {
	if os.Getenv(listenVariable) != "" {
		fmt.Fprintln(os.Stderr, serve(context.Background()))
		os.Exit(1)
	}
	os.Exit(m.Run())
}

func serve(ctx context.Context) error {
	pool, err := pgxpool.New(ctx, os.Getenv(databaseVariable))
	if err != nil {
		return err
	}
	var keyring *idempotency.Keyring
	if os.Getenv(sealVariable) == "true" {
		if keyring, err = idempotency.NewKeyring([]byte(sealKey)); err != nil {
			return err
		}
	}
	service, err := newService(ctx, pool, keyring, func() {
		if path := os.Getenv(stallVariable); path != "" {
			os.WriteFile(path, nil, 0o600)
			select {}
		}
	})
	if err != nil {
		return err
	}
	return http.ListenAndServe(os.Getenv(listenVariable), service)
}

// Without a keyring the secret must be found, which shows that the search for it works.
func TestAKilledChargeLeavesOneRowAndOneJob(t *testing.T) {
	for _, sealed := range []bool{true, false} {
		t.Run(fmt.Sprint("sealed=", sealed), func(t *testing.T) {
			db := testenv.StartPostgres(t)
			pool := migrate(t, db.URL)
			addr := "127.0.0.1:" + strconv.Itoa(testenv.FreePort(t))
			start := func(stall string) *testenv.Process {
				cmd := exec.Command(os.Args[0])
				cmd.Env = append(os.Environ(), listenVariable+"="+addr, databaseVariable+"="+db.URL+"&pool_max_conns=4",
					fmt.Sprint(sealVariable, "=", sealed), stallVariable+"="+stall)
				cmd.Stderr = os.Stderr
				p := testenv.StartProcess(t, cmd)
				require.Eventually(t, func() bool {
					conn, err := net.Dial("tcp", addr)
					return err == nil && conn.Close() == nil
				}, patience, 10*time.Millisecond)
				return p
			}

			written := t.TempDir() + "/written"
			service, lost := start(written), make(chan error, 1)
			go func() { _, err := charge(t.Context(), addr); lost <- err }()
			require.Eventually(t, func() bool { _, err := os.Stat(written); return err == nil }, patience, 10*time.Millisecond)
			service.Kill()
			require.Error(t, <-lost)
			whileUnfinished := db.Dump(t)

			service = start("")
			var first map[string]any
			require.EventuallyWithT(t, func(c *assert.CollectT) {
				var err error
				first, err = charge(t.Context(), addr)
				assert.NoError(c, err)
			}, patience, 100*time.Millisecond)
			assert.EqualValues(t, 2, first["payment"], "the killed attempt took the first id")

			service.Kill()
			start("")
			replay, err := charge(t.Context(), addr)
			require.NoError(t, err)
			assert.Equal(t, first, replay)

			var payments, jobs []int64
			require.NoError(t, pool.QueryRow(t.Context(),
				`SELECT ARRAY(SELECT id FROM payments), ARRAY(SELECT (args->>'Payment')::bigint FROM river_job)`).Scan(&payments, &jobs))
			assert.Equal(t, []int64{2}, payments)
			assert.Equal(t, []int64{2}, jobs)

			onceDone := db.Dump(t)
			stored := append(whileUnfinished, onceDone...)
			assert.False(t, holds(stored, card), "the card number")
			assert.Equal(t, !sealed, holds(whileUnfinished, key), "the idempotency key, while an operator may need it")
			assert.False(t, holds(onceDone, key), "the idempotency key")
			assert.Equal(t, !sealed, holds(stored, first["client_secret"].(string)), "the client secret")
			assert.Equal(t, !sealed, holds(stored, "client_secret"), "the name of a field")

			shown := show(t, pool, db.URL)
			assert.Contains(t, shown, `"state": "done"`)
			assert.Contains(t, shown, `"verdict": "ran"`)
		})
	}
}

func migrate(t *testing.T, url string) *pgxpool.Pool {
	pool, err := pgxpool.New(t.Context(), url)
	require.NoError(t, err)
	t.Cleanup(pool.Close)
	migrator, err := rivermigrate.New(riverpgxv5.New(pool), nil)
	require.NoError(t, err)
	_, err = migrator.Migrate(t.Context(), rivermigrate.DirectionUp, nil)
	require.NoError(t, err)
	_, err = pool.Exec(t.Context(), `CREATE TABLE payments (id bigserial PRIMARY KEY, amount bigint NOT NULL)`)
	require.NoError(t, err)
	return pool
}

// show returns what idem says of the record that the journal names.
func show(t *testing.T, pool *pgxpool.Pool, url string) string {
	var id string
	require.NoError(t, pool.QueryRow(t.Context(), `SELECT encode(record_id, 'hex') FROM idempotency_journal`).Scan(&id))
	cmd := exec.Command(testenv.BuildIdem(t), "show", id, "--json", "--store", url, "--journal", url)
	cmd.Env = []string{"IDEM_SEAL_KEYS=" + hex.EncodeToString([]byte(sealKey))}
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", out)
	return string(out)
}

func charge(ctx context.Context, addr string) (map[string]any, error) {
	message, err := structpb.NewStruct(map[string]any{"card": card, "amount": 500})
	if err != nil {
		return nil, err
	}
	req := connect.NewRequest(message)
	req.Header().Set("Idempotency-Key", key)
	client := &http.Client{Transport: &http.Transport{DisableKeepAlives: true}}
	res, err := connect.NewClient[structpb.Struct, structpb.Struct](client, "http://"+addr+chargeMethod).CallUnary(ctx, req)
	if err != nil {
		return nil, err
	}
	return res.Msg.AsMap(), nil
}

// holds reports whether a dump has the text, plain or in base64, in a text or a bytea.
func holds(dump []byte, text string) bool {
	forms := []string{text}
	for skip := range 3 {
		forms = append(forms, base64.StdEncoding.EncodeToString([]byte(text[skip:skip+(len(text)-skip)/3*3])))
	}
	for _, form := range forms {
		if bytes.Contains(dump, []byte(form)) || bytes.Contains(dump, hex.AppendEncode(nil, []byte(form))) {
			return true
		}
	}
	return false
}
