package agents

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"
)

// The tool server's state must outlive its restarts, and its faults must strike in step with the
// client. So it lives in the test, and the command that idem starts only connects to it.
const serverAddressVariable = "AGENTS_SERVER_ADDRESS"

func TestMain(m *testing.M) {
	address := os.Getenv(serverAddressVariable)
	if address == "" {
		os.Exit(m.Run())
	}
	conn, err := net.Dial("tcp", address)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	go func() {
		io.Copy(conn, os.Stdin)
		conn.Close()
	}()
	io.Copy(os.Stdout, conn)
}

const readTool = "list_receipts"

type object = map[string]any

// A message has the members of JSON-RPC and MCP that either side reads.
type message struct {
	ID     json.RawMessage
	Method string
	Params struct {
		Name      string
		Arguments object
	}
	Result struct {
		Content []struct{ Text string }
		IsError bool
		Tools   []listedTool
	}
	Error *struct{ Message string }
}

type listedTool struct {
	Name        string
	InputSchema struct{ Properties map[string]json.RawMessage }
}

// A ledger is the server's state for one episode.
type ledger struct {
	effects []int          // for each receipt, the action that it was for
	byKey   map[string]int // the server honours an idempotency key of its own
}

// write has a call's effect, unless it fails first, and returns the members of its response.
func (l *ledger) write(call message, action int, f fault) object {
	key, _ := call.Params.Arguments["idempotency_key"].(string)
	receipt := l.byKey[key]
	if receipt == 0 && f.ending != failsBefore {
		l.effects = append(l.effects, action)
		if receipt = len(l.effects); key != "" {
			l.byKey[key] = receipt
		}
	}
	// The words are the same before and after the effect.
	const failure = "HTTP 500 from the backend"
	if f.delivery == asRPCError {
		return object{"error": object{"code": -32603, "message": failure}}
	}
	if f.ending != succeeds {
		result := textResult(failure)
		result["isError"] = true
		return object{"result": result}
	}
	result := textResult(fmt.Sprintf("Done: receipt R-%d.", receipt))
	for _, t := range tools {
		if t.name == call.Params.Name && t.structured {
			result["structuredContent"] = object{"receipt": fmt.Sprintf("R-%d", receipt)}
		}
	}
	return object{"result": result}
}

// read returns the result of any request but a write.
func (l *ledger) read(request message) object {
	switch request.Method {
	case "initialize":
		return object{"protocolVersion": protocolVersion, "capabilities": object{"tools": object{}}, "serverInfo": object{"name": "shop", "version": "1"}}
	case "tools/list":
		return object{"tools": toolList()}
	case "tools/call":
		lines := []string{fmt.Sprintf("%d found", len(l.effects))}
		for i := range l.effects {
			lines = append(lines, fmt.Sprintf("receipt R-%d", i+1))
		}
		return textResult(strings.Join(lines, ", "))
	}
	return object{}
}

func textResult(text string) object {
	return object{"content": []object{{"type": "text", "text": text}}}
}

func toolList() []object {
	schema := func(names ...string) object {
		properties := object{}
		for _, name := range names {
			if name != "" {
				properties[name] = object{}
			}
		}
		return object{"type": "object", "properties": properties}
	}
	list := []object{{"name": readTool, "inputSchema": schema("customer"), "annotations": object{"readOnlyHint": true}}}
	for _, t := range tools {
		entry := object{"name": t.name, "inputSchema": schema(t.who, t.prose, t.optional, t.amount, t.time, "idempotency_key")}
		if t.structured {
			entry["outputSchema"] = schema("receipt")
		}
		list = append(list, entry)
	}
	return list
}
