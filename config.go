package idempotency

import (
	"cmp"
	"log/slog"
	"os"
	"strconv"
	"time"

	"github.com/idempotency/idempotency/internal/settings"
)

// Config sets up a [Guard]. The zero value of each field is a safe default.
// Durations range from a millisecond to 50 years.
type Config struct {
	// TTL is how long a result is replayed. The default is 24 hours. At that default, a result
	// that a look-up or an operator finds for an unknown outcome is replayed for UnknownTTL.
	TTL time.Duration

	// UnknownTTL is how long an unknown outcome blocks its key. The default is
	// 30 days. It is raised to the call's TTL where that is longer.
	UnknownTTL time.Duration

	// Lease is how long an attempt may go unheard of before its outcome counts as
	// unknown. It is renewed while the handler runs. The default is 30 seconds.
	Lease time.Duration

	// Wait is how long a duplicate waits for the running attempt's result. The
	// default is 5 seconds; a negative value answers "in progress" at once.
	Wait time.Duration

	// Timeout is the longest an attempt may take: its context ends then. The
	// default is 5 minutes.
	Timeout time.Duration

	// Settle is how long after Timeout a lost attempt might still take effect.
	// The default is 1 minute.
	Settle time.Duration

	// StoreTimeout bounds each call to the store or the journal, which may end up
	// to a twentieth sooner. The default is 5 seconds.
	StoreTimeout time.Duration

	// Keyring, if set, seals the records. Its first key also keys the hashes of shadow mode,
	// even under [Keyring.OpenOnly]. Without one those have a random key, which ends with the process.
	Keyring *Keyring

	// Journal, if set, keeps a durable record of every attempt.
	Journal Journal

	// Instance names this process in the journal. The default is the host's name
	// and the process id.
	Instance string

	// Observer, if set, is told of attempts and store calls.
	Observer Observer

	// Logger gets unknown outcomes and failures of the store and the journal.
	// The default is [slog.Default].
	Logger *slog.Logger
}

// Config returns the guard's settings, with its default for each duration that was zero.
// With [Guard.HasTransactions], it lets a front find a mistake in its own settings at start.
func (g *Guard) Config() Config { return g.cfg }

// HasTransactions reports whether the store is a [TxStore], as [Call.Transactional] needs.
func (g *Guard) HasTransactions() bool { return g.store.txStore != nil }

func (c *Config) validate() error {
	check := checkOf("Config")
	check.Times(c.TTL, c.Wait, c.Timeout)
	check.Duration("UnknownTTL", c.UnknownTTL)
	check.Duration("Lease", c.Lease)
	check.Duration("Settle", c.Settle)
	check.Duration("StoreTimeout", c.StoreTimeout)
	check.Add(c.Keyring.validate())
	return check.Err()
}

// checkOf starts a check of the settings of one of this package's types.
func checkOf(typ string) settings.Check { return settings.Check{Package: "idempotency", Type: typ} }

func (c Config) withDefaults() Config {
	c.TTL = cmp.Or(c.TTL, settings.TTL)
	c.UnknownTTL = cmp.Or(c.UnknownTTL, settings.UnknownTTL)
	c.Lease = cmp.Or(c.Lease, settings.Lease)
	c.Wait = cmp.Or(c.Wait, settings.Wait)
	c.Timeout = cmp.Or(c.Timeout, settings.Timeout)
	c.Settle = cmp.Or(c.Settle, settings.Settle)
	c.StoreTimeout = cmp.Or(c.StoreTimeout, settings.StoreTimeout)
	if c.Instance == "" {
		host, _ := os.Hostname() // the process id alone will do
		c.Instance = host + ":" + strconv.Itoa(os.Getpid())
	}
	return c
}

// logger is looked up late, so that a later slog.SetDefault is honoured.
func (c *Config) logger() *slog.Logger { return cmp.Or(c.Logger, slog.Default()) }
