package recorder_test

import (
	"bytes"
	"compress/gzip"
	"encoding/base64"
	"encoding/binary"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/internal/httpio/recorder"
)

func frame(flags byte, data []byte) []byte {
	if flags&1 != 0 {
		var packed bytes.Buffer
		w := gzip.NewWriter(&packed)
		w.Write(data)
		w.Close()
		data = packed.Bytes()
	}
	return append(binary.BigEndian.AppendUint32([]byte{flags}, uint32(len(data))), data...)
}

func TestStatusOfAnRPCIsFoundWhereverItsProtocolPutsIt(t *testing.T) {
	for seed := range uint64(600) {
		r := rand.New(rand.NewPCG(seed, 0))
		failed := r.IntN(2) == 0
		want, status, end := 0, "0", `{"metadata":{"error":["no"]}}`
		if failed {
			want, status, end = 13, "13", `{"error":{"code":"internal"}}`
		}
		var rec recorder.Recorder
		rec.Start(httptest.NewRecorder(), []int64{16, 1 << 20}[r.IntN(2)], true)
		label := []string{"grpc", "grpc+proto", "grpc-web+proto", "grpc-web-text", "connect+json"}[r.IntN(5)]
		h := rec.Header()
		h.Set("Content-Type", "application/"+label)
		h.Set("Grpc-Encoding", "gzip")
		h.Set("Connect-Content-Encoding", "gzip")
		write := func(flags byte, data string) {
			b := frame(flags|byte(r.IntN(2)), []byte(data))
			if label == "grpc-web-text" {
				b = base64.StdEncoding.AppendEncode(nil, b)
			}
			rec.Write(b)
		}

		inHeader := label != "connect+json" && r.IntN(4) == 0
		if inHeader {
			h["grpc-status"] = []string{status}
		}
		for range r.IntN(3) {
			write(0, "\x80\x00\x00\x00\x10grpc-status: 7\r\n"[r.IntN(3):]) // a message that looks like the end
		}
		switch {
		case inHeader:
		case label == "connect+json":
			write(2, end)
		case label == "grpc" || label == "grpc+proto":
			rec.WriteHeader(200)
			h.Set(http.TrailerPrefix+"Grpc-Status", status)
		default:
			write(0x80, "grpc-message: x\r\ngrpc-status: "+status+"\r\n")
		}

		meta, body, kept := rec.Finish()
		got, err := rec.RPCCode()
		require.NoError(t, err, seed)
		require.Equal(t, want, got, seed)
		if kept {
			got, _ = recorder.RPCCode(meta, body)
			require.Equal(t, want, got, seed)
		}
		rec.Close()
	}
}

func TestRPCWithoutAReadableStatusIsNoSuccess(t *testing.T) {
	judge := func(label string, body []byte) (int, error) {
		meta, _ := recorder.EncodeMeta(http.Header{"Content-Type": {label}, "Grpc-Encoding": {"zstd"}}, nil)
		return recorder.RPCCode(meta, body)
	}
	for _, label := range []string{"application/grpc", "application/grpc-web", "application/connect+proto"} {
		code, err := judge(label, frame(0, []byte("message"))[:8])
		require.NoError(t, err)
		assert.Equal(t, 2, code, label)
	}
	_, err := judge("application/grpc-web", frame(0x81, []byte("grpc-status: 0")))
	assert.ErrorContains(t, err, "zstd")
	code, err := judge("application/json-rpc", []byte(`{}`))
	require.NoError(t, err)
	assert.Zero(t, code)
}
