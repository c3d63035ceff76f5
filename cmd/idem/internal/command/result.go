package command

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/http"
	"strings"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/storage/counted"
)

const (
	flagStdoutLost = 1 << iota
	flagStderrCut
)

// A result is what a command left for its repeats.
type result struct {
	status         int
	stdout, stderr []byte
	flags          byte
}

// encode is a stored format.
func (r *result) encode() idempotency.Result {
	res := idempotency.Result{Status: http.StatusOK, Body: r.stdout}
	if r.status != 0 {
		res.Status = http.StatusInternalServerError
	}
	res.Meta = counted.Append(append(binary.AppendUvarint(nil, uint64(r.status)), r.flags), r.stderr)
	return res
}

// maxQuotedBytes leaves room for the status in what a record keeps of a failure.
const maxQuotedBytes = 900

// words describes a failure for later refusals, with the end of what it printed.
func (r *result) words() string {
	said := bytes.TrimSpace(r.stderr)
	if len(said) == 0 {
		said = bytes.TrimSpace(r.stdout)
	}
	said = said[max(0, len(said)-maxQuotedBytes):]
	return strings.TrimSuffix(fmt.Sprintf("status %d: %s", r.status, bytes.ToValidUTF8(said, nil)), ": ")
}

func decode(res idempotency.Result) result {
	meta := counted.Reader{Rest: res.Meta}
	r := result{status: int(meta.Uvarint()), flags: meta.Byte(), stderr: meta.Counted(), stdout: res.Body}
	if meta.Short { // an operator supplied it
		r = result{stdout: res.Body}
		if res.Status >= http.StatusBadRequest {
			r.status = 1
		}
	}
	return r
}
