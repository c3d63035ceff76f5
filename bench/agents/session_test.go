package agents

import (
	"encoding/json"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const (
	protocolVersion = "2025-06-18"

	// hung only turns a hang into a failure that has a trace. No result depends on it.
	hung = 2 * time.Minute
)

// A session is one run of the guard, with the client's and the server's end of it.
type session struct {
	process            *testenv.Process
	client, server     io.WriteCloser
	toClient, toServer <-chan message
	lastID             int
}

// startSession starts the server behind the idem at this path, or alone if that is empty. All state is in dir.
func startSession(t *testing.T, idem, dir string) *session {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer listener.Close()
	self, err := os.Executable()
	require.NoError(t, err)
	log, err := os.OpenFile(filepath.Join(dir, "log"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	require.NoError(t, err)
	defer log.Close()
	output, stdout, err := os.Pipe()
	require.NoError(t, err)
	defer stdout.Close()

	cmd := exec.Command(self)
	if idem != "" {
		cmd = exec.Command(idem, "mcp", "--name", "shop", "--", self)
	}
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, stdout, log
	cmd.Env = append(slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "IDEM_") }),
		"XDG_STATE_HOME="+dir, serverAddressVariable+"="+listener.Addr().String(),
		"GORACE=atexit_sleep_ms=0") // or each restart takes a second under -race
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	process := testenv.StartProcess(t, cmd)

	listener.SetDeadline(time.Now().Add(hung))
	conn, err := listener.Accept()
	if err != nil {
		said, _ := os.ReadFile(log.Name())
		t.Fatalf("the server was not started: %v\n%s", err, said)
	}
	return &session{process: process, client: input, server: conn, toClient: messagesOf(output), toServer: messagesOf(conn)}
}

func messagesOf(r io.ReadCloser) <-chan message {
	messages := make(chan message, 16) // more than a session that ends leaves unread
	go func() {
		defer close(messages)
		defer r.Close()
		for decoder := json.NewDecoder(r); ; {
			var m message
			if decoder.Decode(&m) != nil {
				return
			}
			messages <- m
		}
	}()
	return messages
}

// send ignores errors: a process that has gone shows in the end of its output.
func send(w io.Writer, members object) {
	members["jsonrpc"] = "2.0"
	json.NewEncoder(w).Encode(members)
}

func (s *session) request(method string, params object) (id string) {
	s.lastID++
	send(s.client, object{"id": s.lastID, "method": method, "params": params})
	return strconv.Itoa(s.lastID)
}

func (s *session) notify(method string, params object) {
	send(s.client, object{"method": method, "params": params})
}

func (s *session) respond(to message, members object) {
	members["id"] = to.ID
	send(s.server, members)
}
