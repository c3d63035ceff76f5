package rpc_test

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAUserBuildsOnlyWhatItsPackageIsFor(t *testing.T) {
	const pgx, grpc, connect, protobuf = "github.com/jackc/", "google.golang.org/grpc", "connectrpc.com/", "google.golang.org/protobuf"
	for pkg, absent := range map[string][]string{
		"":             {pgx, grpc, connect, protobuf, "google.golang.org/genproto"},
		"/sqlstore":    {pgx, grpc, connect, protobuf},
		"/idemconnect": {pgx, grpc},
		"/idemgrpc":    {pgx, connect},
	} {
		deps, err := exec.Command("go", "list", "-deps", "github.com/idempotency/idempotency"+pkg).Output()
		require.NoError(t, err)
		require.Contains(t, string(deps), "\nnet/http\n")
		for _, prefix := range absent {
			assert.NotContains(t, string(deps), "\n"+prefix, "a user of idempotency%s", pkg)
		}
	}
}
