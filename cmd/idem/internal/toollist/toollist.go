// Package toollist asks an MCP server which tools it has. It calls none of them.
package toollist

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"slices"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/idempotency/idempotency/cmd/idem/internal/child"
)

const (
	maxTools = 10_000

	// maxBytes bounds all that a stdio server prints, and each answer over HTTP.
	maxBytes = 64 << 20

	// lastWithHandshake is the newest protocol version that begins with initialize.
	lastWithHandshake = "2025-11-25"
)

// A Tool is what a server says of one of its tools.
type Tool struct {
	Name string

	// ClosedWorld is openWorldHint: false. A hint that is not given counts as false.
	ReadOnly, Idempotent, Destructive, ClosedWorld bool
}

// Hints names the hints that are true.
func (t Tool) Hints() []string {
	hints := []string{}
	for name, set := range map[string]bool{"read-only": t.ReadOnly, "idempotent": t.Idempotent, "destructive": t.Destructive, "closed-world": t.ClosedWorld} {
		if set {
			hints = append(hints, name)
		}
	}
	slices.Sort(hints)
	return hints
}

// OverHTTP lists the tools of the Streamable HTTP server at endpoint.
func OverHTTP(ctx context.Context, endpoint string, via http.RoundTripper) ([]Tool, error) {
	client := &http.Client{Transport: boundedAnswers{via}}
	return list(ctx, func() (mcp.Transport, error) {
		return &mcp.StreamableClientTransport{Endpoint: endpoint, HTTPClient: client, DisableStandaloneSSE: true, MaxRetries: -1}, nil
	}, func(error) bool { return true }) // a refusal can be a bare status
}

type boundedAnswers struct{ http.RoundTripper }

func (t boundedAnswers) RoundTrip(r *http.Request) (*http.Response, error) {
	resp, err := t.RoundTripper.RoundTrip(r)
	if err == nil {
		resp.Body = http.MaxBytesReader(nil, resp.Body, maxBytes)
	}
	return resp, err
}

// OverStdio starts a server, lists its tools, and waits until it has ended.
func OverStdio(ctx context.Context, command func() *exec.Cmd) (tools []Tool, err error) {
	var server *child.Process
	stop := func() error {
		if server == nil {
			return nil
		}
		_ = server.Close() // it may be closed already
		return server.Wait()
	}
	tools, err = list(ctx, func() (_ mcp.Transport, err error) {
		_ = stop() // it has refused a handshake
		if server, err = child.Start(command()); err != nil {
			return nil, err
		}
		return &mcp.IOTransport{Reader: messagesOf(server), Writer: server}, nil
	}, func(err error) bool {
		_, answered := errors.AsType[*jsonrpc.Error](err)
		return answered
	})
	if ended := stop(); err != nil {
		return nil, errors.Join(err, ended)
	}
	return tools, nil
}

// messagesOf leaves out whatever else a server prints, and reads its output to the end.
func messagesOf(output io.Reader) io.ReadCloser {
	r, w := io.Pipe()
	go func() {
		lines := bufio.NewScanner(io.LimitReader(output, maxBytes))
		lines.Buffer(nil, maxBytes)
		for lines.Scan() {
			line := bytes.TrimSpace(lines.Bytes())
			line = line[max(bytes.IndexByte(line, '{'), 0):]
			if _, err := jsonrpc.DecodeMessage(line); err == nil {
				_, _ = fmt.Fprintf(w, "%s\n", line) // it fails once the reader has what it needs
			}
		}
		_ = w.Close()
		_, _ = io.Copy(io.Discard, output)
	}()
	return r
}

// list tries the handshake first: a newer server refuses it, where an older one may
// never answer a method that it does not know.
func list(ctx context.Context, open func() (mcp.Transport, error), mayBeRefusal func(error) bool) ([]Tool, error) {
	tools, err := listAs(ctx, open, lastWithHandshake)
	if err == nil || ctx.Err() != nil || !mayBeRefusal(err) {
		return tools, err
	}
	return listAs(ctx, open, "")
}

// listAs speaks this version of the protocol, or the newest if it is empty.
func listAs(ctx context.Context, open func() (mcp.Transport, error), version string) ([]Tool, error) {
	transport, err := open()
	if err != nil {
		return nil, err
	}
	if version == "" {
		transport = emptyCursors{transport}
	}
	session, err := mcp.NewClient(&mcp.Implementation{Name: "idem", Version: "1"}, &mcp.ClientOptions{Capabilities: &mcp.ClientCapabilities{}}).
		Connect(ctx, transport, &mcp.ClientSessionOptions{ProtocolVersion: version})
	if err != nil {
		return nil, err
	}
	defer session.Close()

	var tools []Tool
	listed, asked := map[string]bool{}, map[string]bool{}
	// A server that ends its list with an empty cursor may take that for the first page's.
	for cursor := ""; !asked[cursor]; {
		page, err := session.ListTools(ctx, &mcp.ListToolsParams{Cursor: cursor})
		if err != nil {
			return nil, err
		}
		for _, t := range page.Tools {
			if t != nil && !listed[t.Name] {
				listed[t.Name], tools = true, append(tools, describe(t))
			}
		}
		if max(len(tools), len(asked)) > maxTools {
			return nil, fmt.Errorf("there are more than %d tools or pages", maxTools)
		}
		asked[cursor], cursor = true, page.NextCursor
	}
	return tools, nil
}

func describe(t *mcp.Tool) Tool {
	tool := Tool{Name: t.Name}
	if a := t.Annotations; a != nil {
		tool.ReadOnly, tool.Idempotent = a.ReadOnlyHint, a.IdempotentHint
		tool.Destructive = a.DestructiveHint != nil && *a.DestructiveHint
		tool.ClosedWorld = a.OpenWorldHint != nil && !*a.OpenWorldHint
	}
	return tool
}
