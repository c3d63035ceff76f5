package idemmcp_test

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/http"
	"net/http/httptest"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/idemmcp"
)

// exampleServer stands for your MCP server.
func exampleServer() *mcp.Server {
	type email struct {
		Order string `json:"order"`
		Text  string `json:"text"`
	}
	server := mcp.NewServer(&mcp.Implementation{Name: "mail"}, nil)
	mcp.AddTool(server, &mcp.Tool{Name: "send_email"}, func(_ context.Context, _ *mcp.CallToolRequest, e email) (*mcp.CallToolResult, any, error) {
		fmt.Println("sending:", e.Text)
		return &mcp.CallToolResult{Content: []mcp.Content{&mcp.TextContent{Text: "sent"}}}, nil, nil
	})
	return server
}

// exampleAgent calls the tool for one order, once with each text.
func exampleAgent(transport mcp.Transport, texts ...string) {
	ctx := context.Background()
	session, err := mcp.NewClient(&mcp.Implementation{Name: "agent"}, nil).Connect(ctx, transport, nil)
	if err != nil {
		log.Fatal(err)
	}
	defer session.Close()
	for _, text := range texts {
		result, err := session.CallTool(ctx, &mcp.CallToolParams{Name: "send_email", Arguments: map[string]string{"order": "A-7", "text": text}})
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println("succeeded:", !result.IsError)
	}
}

// Under an intent, a reworded call is the same action. It does not run, and the model is told that its new text was not sent.
func ExampleGuard_Middleware() {
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{})
	if err != nil {
		log.Fatal(err)
	}
	tools, err := idemmcp.New(guard, idemmcp.Config{Name: "mail", Tools: map[string]idemmcp.Tool{
		"send_email": {Intent: &idempotency.Intent{Fields: []string{"order"}, Ignore: []string{"text"}}},
	}})
	if err != nil {
		log.Fatal(err)
	}
	server := exampleServer()
	endpoint := httptest.NewServer(tools.Middleware(mcp.NewStreamableHTTPHandler(func(*http.Request) *mcp.Server { return server }, nil)))
	defer endpoint.Close()

	exampleAgent(&mcp.StreamableClientTransport{Endpoint: endpoint.URL}, "Your order has shipped.", "It is on its way!")
	// Output:
	// sending: Your order has shipped.
	// succeeded: true
	// succeeded: false
}

// With no settings, a call with the same arguments as a recent one is a retry.
func ExampleGuard_Relay() {
	guard, err := idempotency.New(idempotency.NewMemoryStore(idempotency.MemoryConfig{}), idempotency.Config{})
	if err != nil {
		log.Fatal(err)
	}
	tools, err := idemmcp.New(guard, idemmcp.Config{Name: "mail"})
	if err != nil {
		log.Fatal(err)
	}
	// The pipes stand for this process's standard input and output, and for the server's.
	agent, toAgent := net.Pipe()
	server, toServer := net.Pipe()
	go exampleServer().Run(context.Background(), &mcp.IOTransport{Reader: server, Writer: server})
	go tools.Relay(context.Background(), toAgent, toServer)

	exampleAgent(&mcp.IOTransport{Reader: agent, Writer: agent}, "Your order has shipped.", "Your order has shipped.")
	// Output:
	// sending: Your order has shipped.
	// succeeded: true
	// succeeded: true
}
