package config_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/idempotency/idempotency/cmd/idem/internal/config"
)

func TestABackgroundLookUpMayNeedOnlyWhatTheJournalKeeps(t *testing.T) {
	const single = "scope: single\n"
	for _, c := range []struct{ top, route, lookUp, want string }{
		{"", "labels: [id]", "background: true", `needs "scope: single"`},
		{single, "ttl: 1h", "background: true", "add it to labels"},
		{single, "labels: [id], intent: {headers: [X-Task]}", "background: true", `"labels: [id, X-Task]"`},
		{single, "labels: [id]", "background: true, forward_query: [account]", "forward_query"},
		{single + "vary: [Account]\n", "labels: [id]", "background: true", "vary"},
		{single + "preserve_host: true\n", "labels: [id]", "background: true", "preserve_host"},
		{single, "labels: [id]", "headers_from_env: {A: B}", `needs "background: true"`},
		{single, "labels: [id]", "background: true, headers_from_env: {A: Bearer hunter2}", "an environment variable"},
		{single, "timeout: 1h, resume: 1h", "status: 200", "more than the timeout"},
	} {
		_, err := config.Parse("idem.yaml", []byte(c.top+`routes: [{match: "/{id}", `+c.route+`, reconcile: {get: "/{id}", found: ., absent: 404, `+c.lookUp+"}}]"))
		require.ErrorContains(t, err, c.want)
		require.NotContains(t, err.Error(), "hunter2")
	}
}
