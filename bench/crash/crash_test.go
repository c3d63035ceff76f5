//go:build unix

package crash_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/redis/go-redis/v9/logging"
	"github.com/stretchr/testify/assert"
)

var (
	seed        = flag.Uint64("seed", 0, "of the faults, the clients and the handlers; 0 picks one")
	intentCount = flag.Int("intents", 300, "the least number of intents for each set-up")
	faultCount  = flag.Int("faults", 12, "the least number of faults for each set-up; 12 or more")
)

func TestMain(m *testing.M) {
	logging.Disable()
	if config := os.Getenv(serverVariable); config != "" {
		fmt.Fprintln(os.Stderr, serve(config))
		os.Exit(1)
	}
	flag.Parse()
	if *intentCount < 1 || *faultCount < 12 {
		fmt.Fprintln(os.Stderr, "want -intents of 1 or more, and -faults of 12 or more so that every kind occurs")
		os.Exit(2)
	}
	if *seed == 0 {
		*seed = 1 + rand.Uint64N(1e9)
	}
	fmt.Println("-seed", *seed)
	os.Exit(m.Run())
}

var (
	bothRoutes = []route{plain, reconciled}
	stepRoutes = []route{reconcileStep, plainStep, watched}

	onRedis    = setup{name: "redis", start: startRedis, routes: bothRoutes}
	onPostgres = setup{name: "postgres", start: startPostgres, routes: bothRoutes}
	onSQLite   = setup{name: "sqlite", start: startSQLite, routes: bothRoutes}
)

func TestOneIntentHasOneEffect(t *testing.T) {
	t.Parallel()
	for _, s := range []setup{
		onRedis,
		{name: "cluster", start: startCluster, routes: bothRoutes},
		onPostgres,
		{name: "transactional", start: startPostgres, routes: []route{transactional}},
		{name: "pgx", start: startPgx(pgx.ReadCommitted), routes: bothRoutes},
		{name: "pgx-transactional", start: startPgx(pgx.ReadCommitted), routes: []route{transactional}},
		{name: "pgx-serializable", start: startPgx(pgx.Serializable), routes: []route{transactional}},
		onSQLite,
		{name: "proxy", start: startRedis, routes: bothRoutes, proxy: true},
		{name: "steps-redis", start: startRedis, routes: stepRoutes, watch: true},
		{name: "steps-postgres", start: startPostgres, routes: stepRoutes, watch: true},
	} {
		t.Run(s.name, func(t *testing.T) {
			t.Parallel()
			decks, bites := [][]kind{serverFaults, storeFaults}, []string{struckMidRun, callsTrapped}
			if s.name == onSQLite.name {
				decks, bites = [][]kind{sqliteFaults}, []string{struckMidRun}
			}
			if s.watch {
				bites = append(bites, resumed, noticed)
			}
			newWorld(t, scenario{setup: s, intents: *intentCount, schedule: plan(*faultCount, decks...)}).mustHold(bites...)
		})
	}
}

func TestStoreFaultsAloneLeaveNoKeyUnknownWithoutARun(t *testing.T) {
	t.Parallel()
	for _, s := range []setup{onRedis, onPostgres} {
		t.Run(s.name, func(t *testing.T) {
			t.Parallel()
			s.routes = []route{plain}
			newWorld(t, scenario{
				setup: s, intents: *intentCount, schedule: plan(*faultCount/2, storeFaults), noPanics: true,
			}).mustHold(callsTrapped)
		})
	}
}

func TestAGuardThatRunsAgainAfterALapsedLeaseIsCaught(t *testing.T) {
	t.Parallel()
	s := onSQLite
	s.routes = []route{plain}
	// With no panics, only a kill or a pause lets a lease lapse. One kill follows an effect.
	broken := newWorld(t, scenario{
		setup: s, intents: 300, schedule: plan(len(serverFaults), serverFaults), noPanics: true, reckless: true,
	}).run()
	for r, stories := range broken {
		t.Logf("%d intents had %s", len(stories), r)
	}
	assert.NotEmpty(t, broken[twoEffects])
	assert.NotEmpty(t, broken[ranAgain])
}
