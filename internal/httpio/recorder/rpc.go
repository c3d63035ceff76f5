package recorder

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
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

// codeUnknown is what a client makes of a status that is missing or is no code.
const codeUnknown = 2

// connectCodes has Connect's name of each code, from 1.
var connectCodes = []string{
	"canceled", "unknown", "invalid_argument", "deadline_exceeded", "not_found", "already_exists", "permission_denied", "resource_exhausted",
	"failed_precondition", "aborted", "out_of_range", "unimplemented", "internal", "unavailable", "data_loss", "unauthenticated",
}

// RPCCode returns the code of a saved response to an RPC that failed, and else zero. It
// returns an error if the status is in a coding that it cannot undo.
func RPCCode(meta, body []byte) (int, error) {
	if !mayBeRPC(meta) {
		return 0, nil
	}
	return rpcCode(meta, bytes.NewReader(body))
}

// RPCCode is the function of that name for a finished response, also one that is
// too large to keep.
func (r *Recorder) RPCCode() (int, error) {
	switch {
	case !mayBeRPC(r.meta):
		return 0, nil
	case r.spill != nil:
		return rpcCode(r.meta, io.MultiReader(bytes.NewReader(r.body), io.NewSectionReader(r.spill, 0, 1<<62)))
	case r.notKept:
		return rpcCode(r.meta, nil)
	}
	return rpcCode(r.meta, bytes.NewReader(r.body))
}

// mayBeRPC spares other responses the decoding of their headers.
func mayBeRPC(meta []byte) bool {
	return bytes.Contains(meta, []byte("rpc")) || bytes.Contains(meta, []byte("/connect+"))
}

// rpcCode takes a nil body for one that has gone to the caller unrecorded.
func rpcCode(meta []byte, body io.Reader) (int, error) {
	saved, trailer, err := DecodeMeta(meta)
	if err != nil {
		return 0, err
	}
	header := http.Header{}
	for name, values := range saved {
		header[http.CanonicalHeaderKey(name)] = values
	}
	for _, h := range [...]http.Header{trailer, header} {
		if status := h.Get("Grpc-Status"); status != "" {
			return grpcCode(status), nil
		}
	}

	label := strings.ToLower(header.Get("Content-Type"))
	web := strings.HasPrefix(label, "application/grpc-web")
	if !web && !strings.HasPrefix(label, "application/connect+") {
		if strings.HasPrefix(label, "application/grpc") {
			return codeUnknown, nil
		}
		return 0, nil
	}
	if body == nil {
		return 0, nil
	}
	if body, err = decompress(body, header.Get("Content-Encoding")); err != nil {
		return 0, err
	}
	if strings.HasPrefix(label, "application/grpc-web-text") {
		body = &base64Runs{text: bufio.NewReader(body)}
	}
	if web {
		end, err := endFrame(body, frameWebTrailer, header.Get("Grpc-Encoding"))
		return webCode(end), err
	}
	end, err := endFrame(body, frameConnectEnd, header.Get("Connect-Content-Encoding"))
	var members map[string]json.RawMessage
	if json.Unmarshal(end, &members) != nil {
		return codeUnknown, err
	}
	if failure := members["error"]; len(failure) > 0 && string(failure) != "null" {
		return connectCode(failure), err
	}
	return 0, err
}

func grpcCode(status string) int {
	if code, err := strconv.Atoi(status); status == "0" || err == nil && code > 0 {
		return code
	}
	return codeUnknown
}

func webCode(trailers []byte) int {
	for line := range strings.Lines(string(trailers)) {
		if name, value, _ := strings.Cut(line, ":"); strings.EqualFold(name, "Grpc-Status") {
			return grpcCode(strings.TrimSpace(value))
		}
	}
	return codeUnknown
}

func connectCode(failure []byte) int {
	var e struct{ Code string }
	_ = json.Unmarshal(failure, &e) // then it has no code
	return cmp.Or(slices.Index(connectCodes, e.Code)+1, codeUnknown)
}

// UnaryConnectCode returns the code of a finished response to a unary Connect call, if it is a 4xx that
// has one, and else zero. Connect sends some codes that do not blame the request under such a status.
func (r *Recorder) UnaryConnectCode(request http.Header) int {
	if r.Status()/100 != 4 || request.Get("Connect-Protocol-Version") == "" {
		return 0
	}
	if code := connectCode(r.body); code != codeUnknown {
		return code
	}
	return 0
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
