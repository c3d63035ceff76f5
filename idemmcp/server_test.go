package idemmcp_test

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
)

// TestMain lets the test binary be a stdio server.
func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == "serve-mail" {
		fmt.Println("a banner, which is not protocol")
		if err := mailroom(os.Args[2]).server().Run(context.Background(), &mcp.StdioTransport{}); err != nil {
			os.Exit(1)
		}
		return
	}
	os.Exit(m.Run())
}

// A mailroom is a directory through which a test watches and steers a server made
// with the official SDK, in this process or another.
type mailroom string

func (m mailroom) path(name string) string { return filepath.Join(string(m), name) }

func (m mailroom) sent() int {
	outbox, _ := os.ReadFile(m.path("outbox"))
	return len(outbox)
}

// release ends the slowness of send_email.
func (m mailroom) release() error { return os.WriteFile(m.path("release"), nil, 0o600) }

type email struct {
	To   string `json:"to"`
	Body string `json:"body,omitempty"`
}

type sent struct {
	Number int `json:"number"`
}

func (m mailroom) send(ctx context.Context, _ *mcp.CallToolRequest, e email) (*mcp.CallToolResult, sent, error) {
	outbox, err := os.OpenFile(m.path("outbox"), os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	if err != nil {
		return nil, sent{}, err
	}
	outbox.WriteString("x")
	outbox.Close()
	number := m.sent()
	if e.To == "crash" {
		os.Exit(3)
	}
	for range 12_000 {
		time.Sleep(10 * time.Millisecond)
		if _, err := os.Stat(m.path("release")); err == nil || ctx.Err() != nil {
			break
		}
	}
	return nil, sent{number}, ctx.Err()
}

func (m mailroom) server() *mcp.Server {
	s := mcp.NewServer(&mcp.Implementation{Name: "mail", Version: "1"}, nil)
	mcp.AddTool(s, &mcp.Tool{Name: "send_email"}, m.send)
	mcp.AddTool(s, &mcp.Tool{Name: "count", Annotations: &mcp.ToolAnnotations{ReadOnlyHint: true}},
		func(context.Context, *mcp.CallToolRequest, struct{}) (*mcp.CallToolResult, sent, error) {
			return nil, sent{m.sent()}, nil
		})
	// This one asks first, which is elicitation or a round of input_required by the
	// protocol's version. It reports progress, and the client releases it only then.
	mcp.AddTool(s, &mcp.Tool{Name: "ask_and_send"},
		func(ctx context.Context, req *mcp.CallToolRequest, e email) (*mcp.CallToolResult, sent, error) {
			if req.Params.InputResponses == nil {
				return &mcp.CallToolResult{InputRequests: mcp.InputRequestMap{"sure": &mcp.ElicitParams{Message: "Sure?"}}}, sent{}, nil
			}
			if req.Extra != nil && req.Extra.CloseSSEStream != nil && e.Body == "close the stream" {
				req.Extra.CloseSSEStream(mcp.CloseSSEStreamArgs{RetryAfter: time.Millisecond})
			}
			if err := req.Session.NotifyProgress(ctx, &mcp.ProgressNotificationParams{ProgressToken: req.Params.GetProgressToken()}); err != nil {
				return nil, sent{}, err
			}
			return m.send(ctx, req, e)
		})
	return s
}

func (m mailroom) endpoint(version string) http.Handler {
	server := m.server()
	opts := &mcp.StreamableHTTPOptions{EventStore: mcp.NewMemoryEventStore(nil)}
	if version >= "2026-07-28" {
		opts = &mcp.StreamableHTTPOptions{Stateless: true, PropagateRequestCancellation: true}
	}
	return mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, opts)
}
