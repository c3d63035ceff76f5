package command

import (
	"encoding/binary"
	"net/http"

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
