rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'idempotency_unsettled{job="idem"}'
        values: 0x9 1x30
    alert_rule_test:
      - {eval_time: 15m, alertname: IdempotencyUnsettled}
      - eval_time: 25m
        alertname: IdempotencyUnsettled
        exp_alerts:
          - exp_labels: {job: idem, severity: warning}
            exp_annotations:
              summary: A write may or may not have happened. See `idem list`.
  - interval: 1m
    input_series:
      - series: 'idempotency_unsettled_age_seconds{job="idem"}'
        values: 86000+60x30
    alert_rule_test:
      - {eval_time: 5m, alertname: IdempotencyUnsettledForADay}
      - eval_time: 10m
        alertname: IdempotencyUnsettledForADay
        exp_alerts:
          - exp_labels: {job: idem, severity: critical}
            exp_annotations:
              summary: A write has been unsettled for a day. Once its record expires, a retry can repeat it.
  - interval: 1m
    input_series:
      - series: 'idempotency_pending_saves{job="idem"}'
        values: 0x9 1x30
    alert_rule_test:
      - {eval_time: 12m, alertname: IdempotencySavesPending}
      - eval_time: 20m
        alertname: IdempotencySavesPending
        exp_alerts:
          - exp_labels: {job: idem, severity: critical}
            exp_annotations:
              summary: Results wait in memory. Mend the store before a restart, which makes them unknown.
  - interval: 1m
    input_series:
      - series: 'idempotency_attempts_total{job="idem",verdict="store_unavailable"}'
        values: 0x9 1+1x30
    alert_rule_test:
      - {eval_time: 15m, alertname: IdempotencyRefusesWrites}
      - eval_time: 25m
        alertname: IdempotencyRefusesWrites
        exp_alerts:
          - exp_labels: {job: idem, severity: critical}
            exp_annotations:
              summary: Writes are refused, as the store or the journal fails.
  - interval: 1m
    input_series:
      - series: 'idempotency_store_duration_seconds_count{job="idem",operation="list",failed="true"}'
        values: 0x9 1+1x30
    alert_rule_test:
      - {eval_time: 20m, alertname: IdempotencyWatcherFails}
      - eval_time: 30m
        alertname: IdempotencyWatcherFails
        exp_alerts:
          - exp_labels: {job: idem, severity: warning, operation: list, failed: "true"}
            exp_annotations:
              summary: The watcher cannot list the records, so its gauges and notices are out of date.
  - interval: 1m
    input_series:
      - series: 'idempotency_attempts_total{job="idem",front="store",verdict="records_lost"}'
        values: 0x9 1x90
    alert_rule_test:
      - {eval_time: 9m, alertname: IdempotencyRecordsLost}
      - eval_time: 11m
        alertname: IdempotencyRecordsLost
        exp_alerts:
          - exp_labels: {job: idem, severity: critical}
            exp_annotations:
              summary: The store has lost records, so a retry from that period may run again. `idem list` has the period.
      - {eval_time: 80m, alertname: IdempotencyRecordsLost}
