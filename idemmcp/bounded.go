package idemmcp

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"regexp"
)

// edgeBytes is how much of each end of a message is searched for its id.
const edgeBytes = 512

// A bounded gathers one message. Past its limit it keeps only the two ends, which
// are enough to tell whom to send the error to.
type bounded struct {
	limit int64
	data  []byte // the start of it, if over
	tail  []byte
	over  bool
}

func (b *bounded) Write(p []byte) (int, error) {
	if !b.over && int64(len(b.data)+len(p)) <= b.limit {
		b.data = append(b.data, p...)
		return len(p), nil
	}
	if !b.over {
		b.over, b.tail = true, bytes.Clone(lastEdge(b.data))
		b.data = append(bytes.Clone(firstEdge(b.data)), firstEdge(p)...)
	}
	b.tail = lastEdge(append(b.tail, lastEdge(p)...))
	return len(p), nil
}

func (b *bounded) reset() { *b = bounded{limit: b.limit} }

// id returns the JSON of the message's id, if its ends show it.
func (b *bounded) id() string {
	if b.over {
		return sniffID(b.data, b.tail)
	}
	return sniffID(b.data, b.data)
}

func firstEdge(p []byte) []byte { return p[:min(len(p), edgeBytes)] }
func lastEdge(p []byte) []byte  { return p[max(len(p)-edgeBytes, 0):] }

const (
	idMember     = `"id"\s*:\s*(-?(?:0|[1-9]\d*)|"[ !#-\[\]-~]*")\s*`
	simpleMember = `"(?:jsonrpc|method)"\s*:\s*"[^"\\]*"\s*`
)

// SDKs put the id first or last, apart from the version and the method.
var (
	idAtStart = regexp.MustCompile(`^\s*\{\s*(?:` + simpleMember + `,\s*)*` + idMember + `,`)
	idAtEnd   = regexp.MustCompile(`,\s*` + idMember + `(?:,\s*` + simpleMember + `)*\}\s*$`)
	isCall    = regexp.MustCompile(`^\s*\{\s*(?:(?:` + simpleMember + `|` + idMember + `),\s*)*"(?:method|params)"`)
)

func sniffID(head, tail []byte) string {
	if m := idAtStart.FindSubmatch(firstEdge(head)); m != nil {
		return string(m[1])
	}
	if m := idAtEnd.FindSubmatch(lastEdge(tail)); m != nil {
		return string(m[1])
	}
	return ""
}

// looksLikeRequest tells a request from a response by its start alone.
func (b *bounded) looksLikeRequest() bool { return isCall.Match(firstEdge(b.data)) }

// eachLine calls handle with every line that is not blank, until r ends.
func eachLine(r io.Reader, limit int64, handle func(*bounded)) error {
	br := bufio.NewReaderSize(r, 64<<10)
	line := &bounded{limit: limit}
	for {
		chunk, err := br.ReadSlice('\n')
		_, _ = line.Write(bytes.TrimSuffix(chunk, []byte("\n")))
		if errors.Is(err, bufio.ErrBufferFull) {
			continue
		}
		if len(bytes.TrimSpace(line.data)) > 0 {
			handle(line)
		}
		line.reset()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// isWhole reports whether the message ends as an object does. One that its sender's
// death has cut off says nothing of how the call went.
func (b *bounded) isWhole() bool {
	if b.over {
		return bytes.HasSuffix(bytes.TrimSpace(b.tail), []byte("}"))
	}
	return json.Valid(b.data)
}

func (g *Guard) logUnreadable(ctx context.Context, data *bounded) {
	g.cfg.Logger.LogAttrs(ctx, slog.LevelWarn, "idemmcp: dropped output of the server that is too large or is not JSON-RPC",
		slog.String("start", string(data.data[:min(len(data.data), 200)])))
}
