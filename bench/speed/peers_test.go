package speed_test

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"hash/maphash"
	"io"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/gofiber/fiber/v3"
	fiberidempotency "github.com/gofiber/fiber/v3/middleware/idempotency"
	"github.com/valyala/fasthttp"
)

// A floor does the least that any guard with a fingerprint must: SHA-256 of the
// body, and a sharded map. It is for one goroutine, and keeps no headers.
type floor struct {
	seed   maphash.Seed
	body   []byte
	reader bytes.Reader
	again  io.ReadCloser
	shards [64]struct {
		sync.Mutex
		records map[string]floorRecord
	}
}

type floorRecord struct {
	sum      [32]byte
	response []byte
}

func newFloor() *floor {
	f := &floor{seed: maphash.MakeSeed(), body: make([]byte, 1<<20)}
	f.again = io.NopCloser(&f.reader)
	for i := range f.shards {
		f.shards[i].records = map[string]floorRecord{}
	}
	return f
}

func (f *floor) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	key, body := r.Header["Idempotency-Key"][0], f.body[:r.ContentLength]
	io.ReadFull(r.Body, body)
	sum, shard := sha256.Sum256(body), &f.shards[maphash.String(f.seed, key)%uint64(len(f.shards))]
	shard.Lock()
	record, found := shard.records[key]
	if !found {
		key = strings.Clone(key)
		shard.records[key] = floorRecord{sum: sum}
	}
	shard.Unlock()
	if found {
		if record.sum == sum {
			respond(w, record.response)
		}
		return
	}

	original := r.Body
	f.reader.Reset(body)
	r.Body = f.again
	bare(w, r)
	r.Body = original
	shard.Lock()
	shard.records[key] = floorRecord{sum, bytes.Clone(smallBody)}
	shard.Unlock()
}

// onFiber sends to the same handler written for Fiber, behind its idempotency
// middleware if guarded. That runs at its defaults, but for our TTL.
func onFiber(guarded bool, body []byte) sender {
	app := fiber.New()
	if guarded {
		app.Use(fiberidempotency.New(fiberidempotency.Config{Lifetime: 24 * time.Hour}))
	}
	app.Post("/v1/charges", func(c fiber.Ctx) error {
		c.Set("Content-Type", jsonType[0])
		return c.Status(http.StatusCreated).Send(smallBody)
	})
	handler, ctx := app.Handler(), new(fasthttp.RequestCtx)
	ctx.Init(new(fasthttp.Request), nil, nil)
	ctx.Request.Header.SetMethod(http.MethodPost)
	ctx.Request.SetRequestURI("/v1/charges")
	ctx.Request.SetBody(body)
	return func(key string) {
		ctx.Request.Header.Set("X-Idempotency-Key", key)
		ctx.Response.Reset()
		ctx.ResetUserValues()
		handler(ctx)
		if ctx.Response.StatusCode() != http.StatusCreated || len(ctx.Response.Body()) != len(smallBody) {
			must(fmt.Errorf("got %s from Fiber", &ctx.Response))
		}
	}
}
