package redisconn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
)

// Check asks the server, or every master of a Cluster, whether it may evict keys.
// The error for each one that may wraps mayEvict.
func (c *Conn) Check(ctx context.Context, mayEvict error) error {
	masters, err := callInBackground(ctx, c, c.masters)
	if err != nil {
		return fmt.Errorf("idempotency: Redis: cannot ask about eviction: %w", err)
	}
	// A call each, so that a silent master does not hide what the others say.
	errs := make([]error, len(masters))
	var wg sync.WaitGroup
	for i, m := range masters {
		wg.Go(func() {
			policy, err := callInBackground(ctx, c, m.evictionPolicy)
			if err != nil {
				errs[i] = fmt.Errorf("idempotency: Redis: cannot ask %s about eviction: %w", m.name, err)
			} else if policy != noEviction {
				errs[i] = fmt.Errorf("%w: %s has maxmemory-policy %q; set it to noeviction", mayEvict, m.name, policy)
			}
		})
	}
	wg.Wait()
	return errors.Join(errs...)
}

const noEviction = "noeviction"

// evictionPolicy returns the policy in effect: a server with no memory limit
// never evicts. One that does not tell its limit is taken to have one.
func (m master) evictionPolicy(ctx context.Context) (string, error) {
	info, infoErr := m.client.Info(ctx, "memory").Result()
	if infoErr != nil && !isRefusal(infoErr) {
		return "", infoErr
	}
	policy, limit := infoField(info, "maxmemory_policy"), infoField(info, "maxmemory")
	if policy == "" {
		config, configErr := m.client.ConfigGet(ctx, "maxmemory*").Result()
		if policy, limit = config["maxmemory-policy"], config["maxmemory"]; policy == "" {
			untold := errors.New("no policy in the reply")
			return "", fmt.Errorf("INFO: %w; CONFIG GET: %w", cmp.Or(infoErr, untold), cmp.Or(configErr, untold))
		}
	}
	if limit == "0" {
		return noEviction, nil
	}
	return policy, nil
}
