# Prometheus rules for idem's /metrics, or for idemotel behind a Prometheus exporter.
groups:
  - name: idempotency
    rules:
      # Instances that share a store see the same records, hence max.
      - alert: IdempotencyUnsettled
        expr: max by (job) (idempotency_unsettled) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A write may or may not have happened. See `idem list`.
      - alert: IdempotencyUnsettledForADay
        expr: max by (job) (idempotency_unsettled_age_seconds) > 86400
        labels: {severity: critical}
        annotations:
          summary: A write has been unsettled for a day. Once its record expires, a retry can repeat it.
      - alert: IdempotencySavesPending
        expr: idempotency_pending_saves > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Results wait in memory. Mend the store before a restart, which makes them unknown.
      - alert: IdempotencyRefusesWrites
        expr: sum by (job) (rate(idempotency_attempts_total{verdict=~"store_unavailable|journal_unavailable"}[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Writes are refused, as the store or the journal fails.
      # One instance counts a loss, once.
      - alert: IdempotencyRecordsLost
        expr: sum by (job) (increase(idempotency_attempts_total{verdict="records_lost"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: The store has lost records, so a retry from that period may run again. `idem list` has the period.
      - alert: IdempotencyWatcherFails
        expr: rate(idempotency_store_duration_seconds_count{operation="list",failed="true"}[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The watcher cannot list the records, so its gauges and notices are out of date.
