package recorder

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
)

// gRPC, gRPC-Web and Connect's streams answer HTTP 200 whatever happens. Their
// status is in a header, in a trailer, or in the last frame of the body.

// The flags of a frame.
const (
	frameCompressed = 0x01
	frameConnectEnd = 0x02
	frameWebTrailer = 0x80
)

// FailedRPC reports whether a saved response is that of an RPC that failed. It
// returns an error if the status is in a coding that it cannot undo.
func FailedRPC(meta, body []byte) (bool, error) {
	if !mayBeRPC(meta) {
		return false, nil
	}
	return failedRPC(meta, bytes.NewReader(body))
}

// FailedRPC is the function of that name for a finished response, also one that is
// too large to keep.
func (r *Recorder) FailedRPC() (bool, error) {
	switch {
	case !mayBeRPC(r.meta):
		return false, nil
	case r.spill != nil:
		return failedRPC(r.meta, io.MultiReader(bytes.NewReader(r.body), io.NewSectionReader(r.spill, 0, 1<<62)))
	case r.notKept:
		return failedRPC(r.meta, nil)
	}
	return failedRPC(r.meta, bytes.NewReader(r.body))
}

// mayBeRPC spares other responses the decoding of their headers.
func mayBeRPC(meta []byte) bool {
	return bytes.Contains(meta, []byte("rpc")) || bytes.Contains(meta, []byte("/connect+"))
}

// failedRPC takes a nil body for one that has gone to the caller unrecorded.
func failedRPC(meta []byte, body io.Reader) (bool, error) {
	saved, trailer, err := DecodeMeta(meta)
	if err != nil {
		return false, err
	}
	header := http.Header{}
	for name, values := range saved {
		header[http.CanonicalHeaderKey(name)] = values
	}
	for _, h := range [...]http.Header{trailer, header} {
		if status := h.Get("Grpc-Status"); status != "" {
			return status != "0", nil
		}
	}

	label := strings.ToLower(header.Get("Content-Type"))
	web := strings.HasPrefix(label, "application/grpc-web")
	if !web && !strings.HasPrefix(label, "application/connect+") {
		// A client takes a missing status for a failure.
		return strings.HasPrefix(label, "application/grpc"), nil
	}
	if body == nil {
		return false, nil
	}
	if body, err = decompress(body, header.Get("Content-Encoding")); err != nil {
		return false, err
	}
	if strings.HasPrefix(label, "application/grpc-web-text") {
		body = &base64Runs{text: bufio.NewReader(body)}
	}
	if web {
		end, err := endFrame(body, frameWebTrailer, header.Get("Grpc-Encoding"))
		return !hasStatusOK(end), err
	}
	end, err := endFrame(body, frameConnectEnd, header.Get("Connect-Content-Encoding"))
	var members map[string]json.RawMessage
	return json.Unmarshal(end, &members) != nil || len(members["error"]) > 0 && string(members["error"]) != "null", err
}

func hasStatusOK(trailers []byte) bool {
	for line := range strings.Lines(string(trailers)) {
		if name, value, _ := strings.Cut(line, ":"); strings.EqualFold(name, "Grpc-Status") {
			return strings.TrimSpace(value) == "0"
		}
	}
	return false
}

// endFrame returns the first maxMetaBytes of the frame that has the flag, or nil if
// the body breaks off before it.
func endFrame(body io.Reader, flag byte, coding string) ([]byte, error) {
	for {
		var head [5]byte
		if n, _ := io.ReadFull(body, head[:]); n < len(head) {
			return nil, nil
		}
		frame := io.LimitReader(body, int64(binary.BigEndian.Uint32(head[1:])))
		if head[0]&flag == 0 {
			_, _ = io.Copy(io.Discard, frame) // a failure shows at the next head
			continue
		}
		if head[0]&frameCompressed == 0 {
			coding = ""
		}
		plain, err := decompress(frame, coding)
		if err != nil {
			return nil, err
		}
		return io.ReadAll(io.LimitReader(plain, maxMetaBytes))
	}
}

func decompress(r io.Reader, coding string) (io.Reader, error) {
	switch {
	case coding == "" || strings.EqualFold(coding, "identity"):
		return r, nil
	case isGzip(coding):
		return gzip.NewReader(r)
	}
	return nil, fmt.Errorf("the RPC's status is compressed with %.32q, and only gzip can be read", coding)
}

// base64Runs decodes base64 that may have padding after each write, which the
// standard decoder refuses.
type base64Runs struct {
	text  io.Reader
	buf   [3]byte
	ready []byte
}

func (d *base64Runs) Read(p []byte) (int, error) {
	if len(d.ready) == 0 {
		var group [4]byte
		if _, err := io.ReadFull(d.text, group[:]); err != nil {
			return 0, err
		}
		n, err := base64.StdEncoding.Decode(d.buf[:], group[:])
		if err != nil || n == 0 {
			return 0, errors.New("the body is not base64")
		}
		d.ready = d.buf[:n]
	}
	n := copy(p, d.ready)
	d.ready = d.ready[n:]
	return n, nil
}
