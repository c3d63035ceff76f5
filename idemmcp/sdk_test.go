package idemmcp_test

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// These tests use the official clients, a server made with the official SDK, and
// the built binary.

// A frontDoor sets a front up, and returns its URL or its command line.
type frontDoor func(t *testing.T, m mailroom, version string) []string

func listen(t *testing.T, h http.Handler) string {
	s := httptest.NewServer(h)
	t.Cleanup(func() {
		s.CloseClientConnections()
		s.Close()
	})
	return s.URL + "/mcp"
}

func stdioCommand(t *testing.T, m mailroom, flags ...string) []string {
	self, err := os.Executable()
	require.NoError(t, err)
	return append(append([]string{testenv.BuildIdem(t), "mcp", "--name", "mail", "--wait", "1m"}, flags...), "--", self, "serve-mail", string(m))
}

var frontDoors = map[string]frontDoor{
	"middleware": func(t *testing.T, m mailroom, version string) []string {
		core, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{Wait: time.Minute})
		require.NoError(t, err)
		g, err := idemmcp.New(core, idemmcp.Config{Name: "mail"})
		require.NoError(t, err)
		return []string{listen(t, g.Middleware(m.endpoint(version)))}
	},
	"remote": func(t *testing.T, m mailroom, version string) []string {
		return []string{testenv.StartIdem(t, t.TempDir(), "mcp", "--wait", "1m", "--upstream", listen(t, m.endpoint(version))).URL + "/mcp"}
	},
	"stdio": func(t *testing.T, m mailroom, _ string) []string { return stdioCommand(t, m) },
}

// command runs a program with the mailroom as its state directory.
func (m mailroom) command(args ...string) *exec.Cmd {
	cmd := exec.Command(args[0], args[1:]...)
	cmd.Env = append(os.Environ(), "XDG_STATE_HOME="+string(m))
	return cmd
}

func connect(t *testing.T, m mailroom, target []string, version string) *mcp.ClientSession {
	var transport mcp.Transport = &mcp.StreamableClientTransport{Endpoint: target[0]}
	if len(target) > 1 {
		cmd := m.command(target...)
		cmd.Dir = t.TempDir() // hosts start servers from anywhere
		transport = &mcp.CommandTransport{Command: cmd, TerminateDuration: time.Minute}
	}
	client := mcp.NewClient(&mcp.Implementation{Name: "test", Version: "1"}, &mcp.ClientOptions{
		ElicitationHandler: func(context.Context, *mcp.ElicitRequest) (*mcp.ElicitResult, error) {
			return &mcp.ElicitResult{Action: "accept"}, nil
		},
		ProgressNotificationHandler: func(context.Context, *mcp.ProgressNotificationClientRequest) { m.release() },
	})
	session, err := client.Connect(t.Context(), transport, &mcp.ClientSessionOptions{ProtocolVersion: version})
	require.NoError(t, err)
	t.Cleanup(func() { session.Close() })
	require.Equal(t, version, session.InitializeResult().ProtocolVersion)
	return session
}

func callTool(t *testing.T, s *mcp.ClientSession, tool string, args any) reply {
	t.Helper()
	result, err := s.CallTool(t.Context(), &mcp.CallToolParams{Name: tool, Arguments: args, Meta: mcp.Meta{"progressToken": "p"}})
	require.NoError(t, err)
	text, err := json.Marshal(result)
	require.NoError(t, err)
	return readReply(t, `{"result":`+string(text)+`}`)
}

var alice = map[string]string{"to": "alice"}

// timeOut calls send_email until a call has timed out with its email sent.
func timeOut(t *testing.T, m mailroom, s *mcp.ClientSession) {
	for tries, before := 0, m.sent(); m.sent() == before; tries++ {
		require.Less(t, tries, 300)
		ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
		_, err := s.CallTool(ctx, &mcp.CallToolParams{Name: "send_email", Arguments: alice})
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded)
	}
}

// assertFirstResult checks the retry after a timeout. A client does not wait for its cancellation to
// arrive, so the retry can overtake that. The first answer then counts as seen, and comes with a question.
func assertFirstResult(t *testing.T, retry reply) {
	t.Helper()
	if retry.verdict == "repeated" {
		assert.Equal(t, []string{`{"number":1}`}, retry.texts[1:], "the question comes first")
		return
	}
	assert.Equal(t, []string{"replayed", `{"number":1}`}, []string{retry.verdict, retry.texts[0]})
	assert.Equal(t, `{"number":1}`, retry.Get("result").Get("structuredContent").Raw())
}

func eachDoorAndVersion(t *testing.T, test func(t *testing.T, m mailroom, target []string, version string)) {
	for name, open := range frontDoors {
		for _, version := range mcp.SupportedProtocolVersions() {
			t.Run(name+"/"+version, func(t *testing.T) {
				t.Parallel()
				m := mailroom(t.TempDir())
				test(t, m, open(t, m, version), version)
			})
		}
	}
}

func TestUnprotectedRetrySendsASecondEmail(t *testing.T) {
	m, version := mailroom(t.TempDir()), "2025-11-25"
	s := connect(t, m, []string{listen(t, m.endpoint(version))}, version)
	timeOut(t, m, s)
	require.NoError(t, m.release())
	callTool(t, s, "send_email", alice)
	assert.GreaterOrEqual(t, m.sent(), 2)
}

func TestGoClientTimesOutCallsAgainAndGetsTheFirstResult(t *testing.T) {
	eachDoorAndVersion(t, func(t *testing.T, m mailroom, target []string, version string) {
		s := connect(t, m, target, version)
		timeOut(t, m, s)
		require.NoError(t, m.release())
		retry := callTool(t, s, "send_email", alice)
		assertFirstResult(t, retry)
		assert.Equal(t, `{"number":1}`, callTool(t, s, "count", nil).line())

		// After a reconnect, which restarts a stdio server: a repeat, and its retry.
		require.NoError(t, s.Close())
		s = connect(t, m, target, version)
		for _, verdict := range []string{"ran", "repeated"} {
			repeat := callTool(t, s, "send_email", map[string]string{"to": "alice", "repeat_of": retry.id})
			assert.Equal(t, []string{verdict, `{"number":2}`}, []string{repeat.verdict, repeat.texts[len(repeat.texts)-1]})
		}
		assert.Equal(t, `{"number":2}`, callTool(t, s, "count", nil).line())
	})
}

func TestElicitationAndProgressPassLive(t *testing.T) {
	eachDoorAndVersion(t, func(t *testing.T, m mailroom, target []string, version string) {
		s := connect(t, m, target, version)
		for _, verdict := range []string{"ran", "repeated"} {
			got := callTool(t, s, "ask_and_send", map[string]string{"to": "alice", "body": "close the stream"})
			assert.Equal(t, []string{verdict, `{"number":1}`}, []string{got.verdict, got.texts[len(got.texts)-1]})
		}
		assert.FileExists(t, m.path("release"), "the progress did not arrive")
	})
}

func TestCallOutlivesTheSessionThatMadeIt(t *testing.T) {
	const version = "2025-11-25"
	for name, open := range frontDoors {
		t.Run(name, func(t *testing.T) {
			m := mailroom(t.TempDir())
			target := open(t, m, version)
			first := connect(t, m, target, version)
			timeOut(t, m, first)
			closed := make(chan error)
			go func() { closed <- first.Close() }()

			second := connect(t, m, target, version)
			require.NoError(t, m.release())
			assert.Equal(t, "replayed", callTool(t, second, "send_email", alice).verdict)
			assert.NoError(t, <-closed)
			assert.Equal(t, 1, m.sent())
		})
	}
}

func TestOperatorCommandsWorkOnToolCalls(t *testing.T) {
	const version = "2025-11-25"
	m := mailroom(t.TempDir())
	require.NoError(t, os.WriteFile(m.path("idem.yaml"), []byte("tools: {send_email: {intent: {fields: [to], ignore: [body]}}}"), 0o600))
	target := stdioCommand(t, m, "--config", m.path("idem.yaml"))
	lost := callTool(t, connect(t, m, target, version), "send_email", map[string]string{"to": "crash"})
	require.Equal(t, "outcome_unknown", lost.verdict)

	s, reworded := connect(t, m, target, version), map[string]string{"to": "crash", "body": "again"}
	assert.Equal(t, "outcome_unknown", callTool(t, s, "send_email", reworded).verdict)
	idem := func(args ...string) string {
		out, err := m.command(append(append([]string{target[0]}, args...), "--store", "mcp")...).CombinedOutput()
		if exit, ok := errors.AsType[*exec.ExitError](err); !ok || exit.ExitCode() != 1 {
			require.NoError(t, err, string(out))
		}
		return string(out)
	}
	assert.Contains(t, idem("list", "--state", "unknown"), lost.id)
	assert.Contains(t, idem("find", "to=crash"), lost.id)
	assert.Contains(t, idem("show", lost.id), "2 attempts, 1 run")
	idem("resolve", lost.id, "--happened", "--reason", "it is in the outbox")
	assert.Equal(t, "replayed", callTool(t, s, "send_email", reworded).verdict)
	assert.Equal(t, 1, m.sent())
}

func TestTypeScriptClientsTimeOutCallAgainAndGetTheFirstResult(t *testing.T) {
	node := testenv.Program(t, "node", "install Node.js 20 or later")
	testenv.File(t, "testdata/typescript/node_modules", "run npm ci in idemmcp/testdata/typescript")
	for name, open := range frontDoors {
		for sdk, version := range map[string]string{"v1": "2025-11-25", "v2": "2025-11-25", "v2-modern": "2026-07-28"} {
			t.Run(name+"/"+sdk, func(t *testing.T) {
				t.Parallel()
				m := mailroom(t.TempDir())
				var log strings.Builder
				cmd := m.command(append([]string{node, "testdata/typescript/client.mjs", sdk, string(m)}, open(t, m, version)...)...)
				cmd.Stderr = &log
				out, err := cmd.Output()
				require.NoError(t, err, log.String())
				assertFirstResult(t, readReply(t, `{"result":`+string(out)+`}`))
				assert.Equal(t, 1, m.sent())
			})
		}
	}
}
