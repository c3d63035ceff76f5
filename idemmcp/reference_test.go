package idemmcp_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/testing/testenv"
)

// These tests put the built binary before the protocol's reference servers.

// cancellations is a log of messages that is closed once a cancellation has been written.
type cancellations chan struct{}

func (c cancellations) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte("notifications/cancelled")) {
		close(c)
	}
	return len(line), nil
}

func referenceServer(t *testing.T, name string, dir mailroom, repeats string, log io.Writer) *mcp.ClientSession {
	node := testenv.Program(t, "node", "install Node.js 20 or later")
	script, err := filepath.Abs("testdata/typescript/node_modules/@modelcontextprotocol/server-" + name + "/dist/index.js")
	require.NoError(t, err)
	testenv.File(t, script, "run npm ci in idemmcp/testdata/typescript")
	t.Setenv("MEMORY_FILE_PATH", dir.path("memory.jsonl"))
	command := []string{testenv.BuildIdem(t), "mcp", "--name", name}
	if repeats != "" {
		command = append(command, "--repeats", repeats)
	}
	stdio := &mcp.CommandTransport{Command: dir.command(append(command, "--", node, script, string(dir))...), TerminateDuration: time.Minute}
	s, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, nil).Connect(t.Context(), &mcp.LoggingTransport{Transport: stdio, Writer: log}, nil)
	require.NoError(t, err)
	t.Cleanup(func() { s.Close() })
	return s
}

func TestGoingBackToAnEarlierStateIsNeverSwallowed(t *testing.T) {
	type args = map[string]any
	write := func(text string) func(string) *mcp.CallToolParams {
		return func(file string) *mcp.CallToolParams {
			return &mcp.CallToolParams{Name: "write_file", Arguments: args{"path": file, "content": text}}
		}
	}
	replace := func(old, text string) func(string) *mcp.CallToolParams {
		return func(file string) *mcp.CallToolParams {
			return &mcp.CallToolParams{Name: "edit_file", Arguments: args{"path": file, "edits": []args{{"oldText": old, "newText": text}}}}
		}
	}
	memory := func(tool string, a args) func(string) *mcp.CallToolParams {
		return func(string) *mcp.CallToolParams { return &mcp.CallToolParams{Name: tool, Arguments: maps.Clone(a)} }
	}
	for name, c := range map[string]struct {
		server, file string
		there, back  func(file string) *mcp.CallToolParams
	}{
		"write": {"filesystem", "note.txt", write("alpha"), write("beta")},
		"edit":  {"filesystem", "note.txt", replace("beta", "alpha"), replace("alpha", "beta")},
		"create": {
			"memory", "memory.jsonl",
			memory("create_entities", args{"entities": []args{{"name": "alpha", "entityType": "letter", "observations": []string{}}}}),
			memory("delete_entities", args{"entityNames": []string{"alpha"}}),
		},
	} {
		for _, repeats := range []string{"", "run"} {
			t.Run(name+"/"+repeats, func(t *testing.T) {
				dir := mailroom(t.TempDir())
				require.NoError(t, os.WriteFile(dir.path("note.txt"), []byte("beta"), 0o600))
				s, file := referenceServer(t, c.server, dir, repeats, io.Discard), dir.path(c.file)
				call := func(p *mcp.CallToolParams) reply { return callTool(t, s, p.Name, p.Arguments) }
				require.Equal(t, "ran", call(c.there(file)).verdict)
				require.Equal(t, "ran", call(c.back(file)).verdict)

				again := call(c.there(file))
				if repeats == "" {
					assert.Equal(t, "repeated", again.verdict)
					assert.True(t, again.isError)
					assert.Empty(t, again.Get("result").Get("structuredContent").Raw())

					meant := c.there(file)
					meant.Arguments.(args)["repeat_of"] = again.id
					again = call(meant)
				}
				assert.Equal(t, "ran", again.verdict)
				assert.False(t, again.isError)
				state, err := os.ReadFile(file)
				require.NoError(t, err)
				assert.Contains(t, string(state), "alpha")
			})
		}
	}
}

// The file is a named pipe, so the server's edit waits for as long as the test likes.
func TestAnEditThatTimedOutIsNotRunTwiceUnderRun(t *testing.T) {
	mkfifo := testenv.Program(t, "mkfifo", "install coreutils")
	dir := mailroom(t.TempDir())
	file := dir.path("count.txt")
	require.NoError(t, dir.command(mkfifo, file).Run())
	cancelled := make(cancellations)
	s := referenceServer(t, "filesystem", dir, "run", cancelled)
	edit := map[string]any{"path": file, "edits": []map[string]string{{"oldText": "count:", "newText": "count:x"}}}

	ctx, timeOut := context.WithCancel(t.Context())
	failed := make(chan error)
	go func() {
		_, err := s.CallTool(ctx, &mcp.CallToolParams{Name: "edit_file", Arguments: edit})
		failed <- err
	}()
	pipe, err := os.OpenFile(file, os.O_WRONLY, 0) // returns once the server is reading
	require.NoError(t, err)
	timeOut()
	require.Error(t, <-failed)
	<-cancelled
	fmt.Fprint(pipe, "count:")
	require.NoError(t, pipe.Close())

	for _, want := range [][2]string{{"replayed", "count:x"}, {"ran", "count:xx"}} {
		assert.Equal(t, want[0], callTool(t, s, "edit_file", edit).verdict)
		state, err := os.ReadFile(file)
		require.NoError(t, err)
		assert.Equal(t, want[1], string(state))
	}
}
