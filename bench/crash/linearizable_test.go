//go:build unix

package crash_test

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const (
	historyClients = 6
	callsPerClient = 8
	owners         = 3
)

var methodMix = []method{
	claim, claim, claim, renew, renew, finish, release, release, takeOver, takeOver, replace, replace, replace, forget, forget, get, list,
}

// record has clients call the stores at random, all for one new id. Two calls
// may lose their replies: the cost of the check doubles with each that does.
func record(t *testing.T, n int, stores []idempotency.Store) []porcupine.Operation {
	id, began := idempotency.RecordID("", fmt.Sprint(n)), time.Now()
	ops := make([]porcupine.Operation, historyClients*callsPerClient)
	// A Replace expects what any client has read last, as a guess would seldom fit.
	var lastRead atomic.Pointer[state]
	lastRead.Store(new(state))
	var clients sync.WaitGroup
	for client := range historyClients {
		clients.Go(func() {
			rng := rand.New(rand.NewPCG(*seed, uint64(n*historyClients+client)))
			impatientAt := rng.IntN(callsPerClient)
			for i := range callsPerClient {
				c := call{
					method: methodMix[rng.IntN(len(methodMix))], data: fmt.Sprintf("data %d.%d", client, i),
					owner: 1 + byte(rng.IntN(owners)), from: 1 + byte(rng.IntN(owners)), leased: rng.IntN(2) == 0,
					old: *lastRead.Load(), done: rng.IntN(2) == 0,
				}
				limit, impatient := patience, client < 2 && i == impatientAt
				if impatient {
					limit = between(rng, 0, 2*time.Millisecond)
				}
				ctx, cancel := context.WithTimeout(t.Context(), limit)
				op := porcupine.Operation{ClientId: client, Input: c, Call: int64(time.Since(began))}
				r, err := c.send(ctx, stores[client%len(stores)], id)
				op.Output, op.Return = r, int64(time.Since(began))
				cancel()
				if r.record != (state{}) {
					lastRead.Store(&r.record)
				}
				if err != nil || impatient {
					op.Output, op.Return = reply{lost: true}, math.MaxInt64
				}
				ops[client*callsPerClient+i] = op
			}
		})
	}
	clients.Wait()
	return ops
}

func describe(ops []porcupine.Operation) string {
	var lines []string
	for _, op := range ops {
		lines = append(lines, fmt.Sprintf("%12d %20d %+v: %+v", op.Call, op.Return, op.Input, op.Output))
	}
	slices.Sort(lines)
	return strings.Join(lines, "\n")
}

func TestStoresAreLinearizable(t *testing.T) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) backing{
		"memory": nil, "redis": startRedis, "cluster": startCluster, "postgres": startPostgres, "sqlite": startSQLite,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			stores := []idempotency.Store{idempotency.NewMemoryStore(idempotency.MemoryConfig{})}
			var links []*testenv.FaultProxy
			if start != nil {
				stores, links = openStores(t, start(t))
			}
			histories, calls, lost := max(*intentCount/10, 40), 0, 0
			for n := range histories {
				if len(links) > 0 && n%4 == 0 {
					links[n/4%len(links)].DropReply("data ")
				}
				ops := record(t, n, stores)
				require.True(t, porcupine.CheckOperations(model, ops), "-seed %d, history %d:\n%s", *seed, n, describe(ops))
				for _, op := range ops {
					if calls++; op.Output.(reply).lost {
						lost++
					}
				}
			}
			fmt.Printf("%s, -seed %d: %d histories, %d calls, %d without a reply\n", t.Name(), *seed, histories, calls, lost)
			assert.Less(t, lost, calls/2, "calls that fail prove nothing")
		})
	}
}

// openStores returns several instances, each with its own connections.
func openStores(t *testing.T, b backing) (stores []idempotency.Store, links []*testenv.FaultProxy) {
	for range serverCount {
		config, own := b.connect(t)
		store, closer, err := config.open(t.Context())
		require.NoError(t, err)
		t.Cleanup(func() { closer.Close() })
		stores, links = append(stores, store), append(links, own...)
	}
	return stores, links
}

// A racyStore looks, and then claims as if nothing could come between.
type racyStore struct{ idempotency.Store }

func (s racyStore) Claim(ctx context.Context, w idempotency.Write) (idempotency.Record, bool, error) {
	if held, err := s.Get(ctx, w.ID); err == nil {
		return held, held.Owner == w.Owner && !held.Done, nil
	}
	time.Sleep(time.Millisecond)
	_, _, err := s.Store.Claim(ctx, w)
	return idempotency.Record{}, true, err
}

// A blindStore replaces a record that has changed since it was read.
type blindStore struct{ idempotency.Store }

func (s blindStore) Replace(ctx context.Context, old idempotency.Record, w idempotency.Write, done bool) error {
	if held, err := s.Get(ctx, w.ID); err == nil && held.Owner == old.Owner {
		old = held
	}
	return s.Store.Replace(ctx, old, w, done)
}

// A staleStore reads from a replica that has the last result which it saw.
type staleStore struct {
	idempotency.Store
	results *sync.Map
}

func (s staleStore) Get(ctx context.Context, id idempotency.ID) (idempotency.Record, error) {
	if r, ok := s.results.Load(id); ok {
		return r.(idempotency.Record), nil
	}
	r, err := s.Store.Get(ctx, id)
	if r.Done {
		s.results.Store(id, r)
	}
	return r, err
}

func TestTheModelRejectsABrokenStore(t *testing.T) {
	t.Parallel()
	memory := func() idempotency.Store { return idempotency.NewMemoryStore(idempotency.MemoryConfig{}) }
	for name, store := range map[string]idempotency.Store{
		"a claim that is not atomic":           racyStore{memory()},
		"a Replace that checks only the owner": blindStore{memory()},
		"stale reads":                          staleStore{memory(), new(sync.Map)},
		"a lapsed lease that frees the key":    recklessStore{memory()},
	} {
		t.Run(name, func(t *testing.T) {
			for n := range 2000 {
				if !porcupine.CheckOperations(model, record(t, n, []idempotency.Store{store})) {
					t.Log("rejected history", n)
					return
				}
			}
			t.Error("every history passed")
		})
	}
}
