// Package mcpwire reads and writes MCP's messages: JSON-RPC in lines, in bodies and in
// server-sent events. It bounds their size, and decides nothing about a call.
package mcpwire

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"

	"github.com/idempotency/idempotency/internal/jsontree"
)

// The methods that a guard acts on.
const (
	MethodCall      = "tools/call"
	MethodList      = "tools/list"
	MethodCancelled = "notifications/cancelled"
)

// JSON-RPC's error codes.
const (
	CodeParseError     = -32700
	CodeInvalidRequest = -32600
	CodeInternalError  = -32603
)

// A Message is what a client has sent, and has been found to have one meaning.
type Message struct {
	Root, ID, Params jsontree.Value
	Method           string
}

// ReadMessage fails on a message that servers could read in several ways, such as one
// with two methods. The message then still has its ID, if that is clear.
func ReadMessage(root jsontree.Value) (Message, error) {
	m := Message{Root: root}
	method, errMethod := root.Only("method")
	id, errID := root.Only("id")
	params, errParams := root.Only("params")
	if id.Kind() == jsontree.String || id.Kind() == jsontree.Number {
		m.ID = id
	}
	switch err := errors.Join(errMethod, errID, errParams); {
	case err != nil:
		return m, err
	case root.Kind() != jsontree.Object:
		return m, errors.New("it is not a JSON object")
	case method.Kind() != jsontree.String && method.Kind() != jsontree.Missing:
		return m, errors.New("its method is not a string")
	}
	m.Method, m.Params = method.Text(), params
	if !strings.EqualFold(strings.TrimSpace(m.Method), MethodCall) {
		return m, nil
	}

	m.Method = MethodCall
	name, errName := params.Only("name")
	_, errArguments := params.Only("arguments")
	if repeated, ok := params.RepeatedFold(); ok {
		return m, fmt.Errorf("params has %.64q twice", repeated)
	}
	switch err := errors.Join(errName, errArguments); {
	case err != nil:
		return m, err
	case m.ID.Kind() == jsontree.Missing:
		return m, errors.New("a tool call needs an id")
	case name.Kind() != jsontree.String || name.Text() == "":
		return m, errors.New("a tool call needs the name of a tool")
	}
	return m, nil
}

// IsRequest reports whether the message asks for an answer.
func (m *Message) IsRequest() bool { return m.Method != "" && m.ID.Kind() != jsontree.Missing }

// IsModern reports whether the request is of protocol version 2026-07-28 or later.
func (m *Message) IsModern() bool {
	return m.Params.Get("_meta").Get("io.modelcontextprotocol/protocolVersion").Text() >= "2026-07-28"
}

// ErrorReply makes an error response. id is JSON, or empty if it is not known.
func ErrorReply(id string, code int, text string) []byte {
	if id == "" {
		id = "null"
	}
	return fmt.Appendf(nil, `{"jsonrpc":"2.0","id":%s,"error":{"code":%d,"message":%s}}`, id, code, Quote(text))
}

// Quote returns s as a JSON string.
func Quote(s string) []byte {
	text, _ := json.Marshal(s) // a string always encodes
	return text
}

// OneLine keeps valid JSON from being cut in two by a reader of lines. There a
// line break can only be white space.
func OneLine(data []byte) []byte {
	if !bytes.ContainsAny(data, "\r\n") {
		return data
	}
	return bytes.ReplaceAll(bytes.ReplaceAll(data, []byte("\r"), []byte(" ")), []byte("\n"), []byte(" "))
}

// Edit returns v with the changes that change makes.
func Edit(v jsontree.Value, change func(*jsontree.Edits)) []byte {
	var e jsontree.Edits
	change(&e)
	out, err := e.Apply(v)
	if err != nil {
		panic("mcpwire: " + err.Error()) // every edit here checks the kinds that it touches
	}
	return out
}

// MessagesOf yields the messages of a batch, or root itself if it is not one.
func MessagesOf(root jsontree.Value) iter.Seq[jsontree.Value] {
	if root.Kind() == jsontree.Array {
		return root.Items()
	}
	return slices.Values([]jsontree.Value{root})
}
