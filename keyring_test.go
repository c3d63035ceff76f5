package idempotency_test

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/testing/testenv"
)

const secret = "the client's secret"

// keyring has a key for each letter.
func keyring(t testing.TB, letters string) *idempotency.Keyring {
	var keys [][]byte
	for _, c := range []byte(letters) {
		keys = append(keys, bytes.Repeat([]byte{c}, 32))
	}
	k, err := idempotency.NewKeyring(keys...)
	require.NoError(t, err)
	return k
}

func telling(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, secret) }

func TestWhichKeyringOpensWhat(t *testing.T) {
	rings := map[string]*idempotency.Keyring{
		"none": nil, "open a": keyring(t, "a").OpenOnly(), "a": keyring(t, "a"), "ab": keyring(t, "ab"), "ba": keyring(t, "ba"), "b": keyring(t, "b"),
	}
	all, withA, withB := []string{"none", "open a", "a", "ab", "ba", "b"}, []string{"open a", "a", "ab", "ba"}, []string{"ab", "ba", "b"}
	for writer, readers := range map[string][]string{"none": all, "open a": all, "a": withA, "ab": withA, "ba": withB, "b": withB} {
		store, b := memory(), &backend{then: telling}
		with := func(ring string) http.Handler {
			return newGuard(t, store, idempotency.Config{Keyring: rings[ring]}).Middleware(idempotency.Route{})(b)
		}
		first := serve(with(writer), pay())
		stored, err := store.Get(t.Context(), payID)
		require.NoError(t, err)
		assert.Equal(t, len(readers) == len(all), bytes.Contains(stored.Data, []byte(secret)), writer)
		for reader := range rings {
			if got := serve(with(reader), pay()); slices.Contains(readers, reader) {
				replays(t, first, got)
			} else {
				refused(t, got, 500, "record_unreadable")
			}
		}
		assert.Equal(t, 1, b.count())
	}
}

func TestASealedRecordThatIsMovedOrChangedIsUnreadable(t *testing.T) {
	store, b := memory(), &backend{then: telling}
	h := newGuard(t, store, idempotency.Config{Keyring: keyring(t, "a")}).Middleware(idempotency.Route{})(b)
	serve(h, pay())
	stored, err := store.Get(t.Context(), payID)
	require.NoError(t, err)
	put := func(id idempotency.ID, data []byte) {
		require.NoError(t, store.Forget(t.Context(), id, stored.Owner))
		require.NoError(t, store.Finish(t.Context(), idempotency.Write{ID: id, Owner: stored.Owner, Data: data, TTL: time.Hour}))
	}

	put(idempotency.RecordID("", "other"), stored.Data)
	refused(t, serve(h, post("/charges", "other", `{"amount":500}`)), 500, "record_unreadable")

	rng := rand.New(rand.NewPCG(1, 2))
	for i := range stored.Data {
		changed := slices.Clone(stored.Data)
		changed[i] ^= 4 << rng.IntN(6)
		for _, data := range [][]byte{changed, stored.Data[:i]} {
			put(payID, data)
			refused(t, serve(h, pay()), 500, "record_unreadable")
		}
	}
	assert.Equal(t, 1, b.count())
}

// A sealedOnly store fails the test at any write that is not sealed.
type sealedOnly struct {
	idempotency.Store
	t *testing.T
}

func (s sealedOnly) checked(w idempotency.Write) idempotency.Write {
	assert.Equal(s.t, []byte{2, 1}, w.Data[:2])
	return w
}

func (s sealedOnly) Claim(ctx context.Context, w idempotency.Write) (idempotency.Record, bool, error) {
	return s.Store.Claim(ctx, s.checked(w))
}

func (s sealedOnly) Renew(ctx context.Context, w idempotency.Write) error {
	return s.Store.Renew(ctx, s.checked(w))
}

func (s sealedOnly) Finish(ctx context.Context, w idempotency.Write) error {
	return s.Store.Finish(ctx, s.checked(w))
}

func (s sealedOnly) TakeOver(ctx context.Context, from idempotency.Owner, w idempotency.Write) error {
	return s.Store.TakeOver(ctx, from, s.checked(w))
}

func (s sealedOnly) Replace(ctx context.Context, old idempotency.Record, w idempotency.Write, done bool) error {
	return s.Store.Replace(ctx, old, s.checked(w), done)
}

func TestStepsAndAnOperatorsResultsAreSealed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := newGuard(t, sealedOnly{memory(), t}, idempotency.Config{Keyring: keyring(t, "a")})
		job := func() (string, error) {
			got, _, err := idempotency.Do(t.Context(), g, stepTask{Name: "job", Key: "k", Resume: window}, func(ctx context.Context, _ int) (string, error) {
				return idempotency.Step(ctx, stepTask{Name: "slow"}, func(ctx context.Context, _ int) (string, error) {
					<-ctx.Done()
					return "", ctx.Err()
				})
			})
			return got, err
		}
		_, err := job()
		require.ErrorIs(t, err, idempotency.ErrOutcomeUnknown)
		for lost, err := range g.List(t.Context(), idempotency.StateUnknown) {
			require.NoError(t, err)
			require.NoError(t, g.ResolveHappened(t.Context(), lost.ID, lost.Attempt, &idempotency.Response{Body: []byte(`"found"`)}, "seen"))
		}
		got, err := job()
		require.NoError(t, err)
		assert.Equal(t, "found", got)
	})
}

func TestATransactionsResultIsSealed(t *testing.T) {
	s := newShop(t, testenv.StartPostgres(t))
	h := s.guard(idempotency.Config{Keyring: keyring(t, "a")}).Middleware(idempotency.Route{Transactional: true})(http.HandlerFunc(telling))
	first := serve(h, pay())
	replays(t, first, serve(h, pay()))
	stored, err := s.store.Get(t.Context(), payID)
	require.NoError(t, err)
	assert.Equal(t, secret, first.body)
	assert.NotContains(t, string(stored.Data), secret)
}

func TestAKeyringIsCheckedAndDoesNotPrintItsKeys(t *testing.T) {
	_, err := idempotency.NewKeyring()
	assert.ErrorContains(t, err, "0 keys")
	_, err = idempotency.NewKeyring(make([]byte, 32), make([]byte, 44))
	assert.ErrorContains(t, err, "key 2 of the keyring is 44 bytes")
	_, err = idempotency.New(memory(), idempotency.Config{Keyring: new(idempotency.Keyring)})
	assert.ErrorContains(t, err, "NewKeyring")
	k := keyring(t, "a")
	assert.NotRegexp(t, "aaaa|97 97|0x61, 0x61", fmt.Sprintf("%v %+v %#v", k, *k, *k))
}

func TestNoPartOfAPlainRecordShowsInASealedOne(t *testing.T) {
	stored := func(ring *idempotency.Keyring) []byte {
		store := memory()
		serve(newGuard(t, store, idempotency.Config{Keyring: ring}).Middleware(idempotency.Route{})(http.HandlerFunc(telling)), pay())
		rec, err := store.Get(t.Context(), payID)
		require.NoError(t, err)
		return rec.Data
	}
	plain, sealed := stored(nil), stored(keyring(t, "a"))
	require.Contains(t, string(plain), secret)
	for i := range len(plain) - 7 { // the fingerprint too
		assert.NotContains(t, string(sealed), string(plain[i:i+8]))
	}
}

// BenchmarkKeyring runs Do with a result of 1 KiB on the memory store.
func BenchmarkKeyring(b *testing.B) {
	result := string(bytes.Repeat([]byte("x"), 1<<10))
	for _, kind := range []string{"first", "replay"} {
		for _, ring := range []*idempotency.Keyring{nil, keyring(b, "a")} {
			b.Run(fmt.Sprintf("%s/sealed=%t", kind, ring != nil), func(b *testing.B) {
				g, err := idempotency.New(memory(), idempotency.Config{Keyring: ring, TTL: time.Second})
				require.NoError(b, err)
				task := idempotency.Task[int, string]{Name: "pay", Key: "same"}
				run := func(context.Context, int) (string, error) { return result, nil }
				for i := 0; b.Loop(); i++ {
					if kind == "first" {
						task.Key = fmt.Sprint(i)
					}
					if _, _, err := idempotency.Do(b.Context(), g, task, run); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
