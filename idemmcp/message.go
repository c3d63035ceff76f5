package idemmcp

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
)

const (
	methodCall      = "tools/call"
	methodList      = "tools/list"
	methodCancelled = "notifications/cancelled"
)

// JSON-RPC's error codes.
const (
	codeParseError     = -32700
	codeInvalidRequest = -32600
	codeInternalError  = -32603
)

// A message is what a client has sent, and has been found to have one meaning.
type message struct {
	root, id, params jsontree.Value
	method           string
}

// screen reads a client's message, or returns the reply that refuses it. Nothing
// is passed on that a server might read as a tool call when we do not.
func screen(data []byte) (m message, refusal []byte) {
	root, err := jsontree.Parse(data)
	if err != nil {
		return m, errorReply(sniffID(data, data), codeParseError, fmt.Sprintf("The message was not passed on: %v.", err))
	}
	if root.Kind() == jsontree.Array {
		return message{root: root}, screenBatch(root)
	}
	if m, err = readMessage(root); err != nil {
		return m, errorReply(m.id.Raw(), codeInvalidRequest, fmt.Sprintf("The message was not passed on: %v.", err))
	}
	return m, nil
}

func readMessage(root jsontree.Value) (message, error) {
	m := message{root: root}
	method, errMethod := root.Only("method")
	id, errID := root.Only("id")
	params, errParams := root.Only("params")
	if id.Kind() == jsontree.String || id.Kind() == jsontree.Number {
		m.id = id
	}
	switch err := errors.Join(errMethod, errID, errParams); {
	case err != nil:
		return m, err
	case root.Kind() != jsontree.Object:
		return m, errors.New("it is not a JSON object")
	case method.Kind() != jsontree.String && method.Kind() != jsontree.Missing:
		return m, errors.New("its method is not a string")
	}
	m.method, m.params = method.Text(), params
	if !strings.EqualFold(strings.TrimSpace(m.method), methodCall) {
		return m, nil
	}

	m.method = methodCall
	name, errName := params.Only("name")
	_, errArguments := params.Only("arguments")
	if repeated, ok := params.RepeatedFold(); ok {
		return m, fmt.Errorf("params has %.64q twice", repeated)
	}
	switch err := errors.Join(errName, errArguments); {
	case err != nil:
		return m, err
	case m.id.Kind() == jsontree.Missing:
		return m, errors.New("a tool call needs an id")
	case name.Kind() != jsontree.String || name.Text() == "":
		return m, errors.New("a tool call needs the name of a tool")
	}
	return m, nil
}

// screenBatch refuses a batch, whole, if it may hold a tool call.
func screenBatch(batch jsontree.Value) []byte {
	const why = "Nothing in this batch was passed on: send each tool call as a message of its own."
	var replies [][]byte
	harmless := true
	for item := range batch.Items() {
		m, err := readMessage(item)
		harmless = harmless && err == nil && m.method != methodCall
		if m.isRequest() {
			replies = append(replies, errorReply(m.id.Raw(), codeInvalidRequest, why))
		}
	}
	switch {
	case harmless:
		return nil
	case replies == nil:
		return errorReply("", codeInvalidRequest, why)
	}
	return fmt.Appendf(nil, "[%s]", bytes.Join(replies, []byte(",")))
}

func (m *message) isRequest() bool { return m.method != "" && m.id.Kind() != jsontree.Missing }

// isModern reports whether the request is of protocol version 2026-07-28 or later.
func (m *message) isModern() bool {
	return m.params.Get("_meta").Get("io.modelcontextprotocol/protocolVersion").Text() >= "2026-07-28"
}

// errorReply makes an error response. id is JSON, or empty if it is not known.
func errorReply(id string, code int, text string) []byte {
	if id == "" {
		id = "null"
	}
	return fmt.Appendf(nil, `{"jsonrpc":"2.0","id":%s,"error":{"code":%d,"message":%s}}`, id, code, quote(text))
}

func tooLargeReply(id string, limit int64) []byte {
	return errorReply(id, codeInvalidRequest, fmt.Sprintf("The message was not passed on: it is larger than %d bytes.", limit))
}

// clientGoneReply answers a server's request that no client will see. It returns
// nil for any other message.
func clientGoneReply(v jsontree.Value) []byte {
	if id := v.Get("id"); !isResponse(v) && id.Kind() != jsontree.Missing {
		return errorReply(id.Raw(), codeInternalError, "The client is no longer there to answer.")
	}
	return nil
}

func quote(s string) []byte {
	text, _ := json.Marshal(s) // a string always encodes
	return text
}

// oneLine keeps valid JSON from being cut in two by a reader of lines. There a
// line break can only be white space.
func oneLine(data []byte) []byte {
	if !bytes.ContainsAny(data, "\r\n") {
		return data
	}
	return bytes.ReplaceAll(bytes.ReplaceAll(data, []byte("\r"), []byte(" ")), []byte("\n"), []byte(" "))
}

// edit returns v with the changes that change makes.
func edit(v jsontree.Value, change func(*jsontree.Edits)) []byte {
	var e jsontree.Edits
	change(&e)
	out, err := e.Apply(v)
	if err != nil {
		panic("idemmcp: " + err.Error()) // every edit here checks the kinds that it touches
	}
	return out
}
