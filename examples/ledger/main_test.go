package main

import (
	"bufio"
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

func TestMain(m *testing.M) {
	if os.Getenv("BE_THE_LEDGER") != "" {
		main()
		return
	}
	os.Exit(m.Run())
}

type ledger struct {
	*testenv.Process
	url string
}

func startLedger(t *testing.T, db string) ledger {
	cmd := exec.Command(os.Args[0], "-db", db, "-listen", "127.0.0.1:0", "-lease", "2s")
	cmd.Env = append(os.Environ(), "BE_THE_LEDGER=1")
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	process := testenv.StartProcess(t, cmd)
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	return ledger{process, strings.TrimSpace(strings.TrimPrefix(line, "serving on "))}
}

// send asks for a transfer, which its amount identifies.
func (l ledger) send(amount int) (status int, body string, err error) {
	req, err := http.NewRequest("POST", l.url+"/transfers",
		strings.NewReader(fmt.Sprintf(`{"from":"alice","to":"bob","amount":%d}`, amount)))
	if err != nil {
		return 0, "", err
	}
	req.Header.Set("Idempotency-Key", fmt.Sprint(amount))
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return 0, "", err
	}
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	return resp.StatusCode, string(text), err
}

func (l ledger) sendUntilAnswered(t *testing.T, amount int) (status int, body string) {
	for range 100 {
		var err error
		status, body, err = l.send(amount)
		require.NoError(t, err)
		if status != http.StatusConflict && status != http.StatusServiceUnavailable {
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	return status, body
}

// A tripwire relays a ledger's connections to PostgreSQL. Every message in either
// direction is a step, and at a chosen one it kills the ledger in place of
// passing the message on. So each statement is cut off once before it is applied,
// and once after.
type tripwire struct {
	addr  string
	fuse  atomic.Int64 // steps to go; negative if disarmed
	blown atomic.Bool
	kill  atomic.Pointer[testenv.Process]
}

func newTripwire(t *testing.T, target string) *tripwire {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { listener.Close() })
	w := &tripwire{addr: listener.Addr().String()}
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", target)
			if err != nil {
				client.Close()
				continue
			}
			go w.relay(client, server)
			go w.relay(server, client)
		}
	}()
	return w
}

func (w *tripwire) relay(from, to net.Conn) {
	defer from.Close()
	defer to.Close()
	buf := make([]byte, 64<<10)
	for {
		n, err := from.Read(buf)
		if err != nil {
			return
		}
		if w.fuse.Add(-1) == 0 {
			w.blown.Store(true)
			w.kill.Load().Kill()
			return
		}
		if _, err := to.Write(buf[:n]); err != nil {
			return
		}
	}
}

func TestKilledAtEveryStepEachTransferIsBookedOnce(t *testing.T) {
	pg := testenv.StartPostgres(t)
	db, err := sql.Open("pgx", pg.URL)
	require.NoError(t, err)
	defer db.Close()
	survivor := startLedger(t, pg.URL)

	// Transfer number n is killed at step n, until one gets through.
	transfers := 0
	for killed := true; killed; {
		transfers++
		require.Less(t, transfers, 500)
		wire := newTripwire(t, pg.Addr)
		victim := startLedger(t, strings.Replace(pg.URL, pg.Addr, wire.addr, 1))
		wire.kill.Store(victim.Process)
		wire.fuse.Store(int64(transfers))
		_, _, _ = victim.send(transfers)
		killed = wire.blown.Load()
		victim.Kill()
	}
	var before int
	require.NoError(t, db.QueryRow(`SELECT count(*) FROM transfers`).Scan(&before))
	t.Logf("killed at %d steps, %d of them after the commit", transfers-1, before-1)
	assert.Greater(t, before, 1, "some kills must come after the commit")
	assert.Greater(t, transfers-before, 10, "and some before it")

	answers := make([]transfer, transfers+1)
	var wg sync.WaitGroup
	for amount := 1; amount <= transfers; amount++ {
		wg.Go(func() {
			status, body := survivor.sendUntilAnswered(t, amount)
			if assert.Equal(t, http.StatusCreated, status, body) {
				assert.NoError(t, json.Unmarshal([]byte(body), &answers[amount]))
			}
		})
	}
	wg.Wait()

	moved := 0
	for amount := 1; amount <= transfers; amount++ {
		var ids string
		require.NoError(t, db.QueryRow(`SELECT string_agg(id::text, ' ') FROM transfers WHERE amount = $1`, amount).Scan(&ids))
		assert.Equal(t, fmt.Sprint(answers[amount].ID), ids, "bookings of transfer %d", amount)
		moved += amount
	}

	// A refusal comes after the credit, in an aborted transaction, and is replayed.
	for range 2 {
		status, _ := survivor.sendUntilAnswered(t, 5_000_000)
		assert.Equal(t, http.StatusPaymentRequired, status)
	}
	resp, err := http.Get(survivor.url + "/accounts")
	require.NoError(t, err)
	defer resp.Body.Close()
	var balances map[string]int
	require.NoError(t, json.NewDecoder(resp.Body).Decode(&balances))
	assert.Equal(t, map[string]int{"alice": 1_000_000 - moved, "bob": 1_000_000 + moved}, balances)
}
