# No rule names a scrape job, so these work under any service discovery.
# Every front end reports the same queues and workers, which is why those take `max`, not `sum`.
groups:
  - name: tokenmill
    rules:
      - alert: TokenmillNoFrontEnd
        expr: absent(tokenmill_store_up)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No front end answers scrapes.

      - alert: TokenmillStoreAway
        expr: tokenmill_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to Redis, and takes no jobs."

      # A store with no limit has no share to measure: watch its host instead.
      - alert: TokenmillStoreMemoryHigh
        expr: |
          max by (node) (tokenmill_store_memory_used_bytes)
          / max by (node) (tokenmill_store_memory_limit_bytes > 0) > 0.8
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Redis ({{ $labels.node }}) is at {{ $value | humanizePercentage }} of its memory limit, where it refuses new jobs."

      # No workers and no jobs is a fleet at rest. Ten minutes leaves time for a cold start.
      - alert: TokenmillNoWorkers
        expr: |
          max by (model_name) (tokenmill_workers_live) == 0
          and max by (model_name) (tokenmill_workers_wanted) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model_name }} has jobs and no worker."

      - alert: TokenmillQueueSlow
        expr: |
          (
            max by (model_name, lane) (tokenmill_queue_oldest_waiting_seconds{lane="interactive"}) > 30
            or max by (model_name, lane) (tokenmill_queue_oldest_waiting_seconds{lane="background"}) > 1800
          )
          and on (model_name) tokenmill_workers_live > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Jobs wait too long in the {{ $labels.lane }} lane of {{ $labels.model_name }}."

      - alert: TokenmillFirstTokenSlow
        expr: |
          histogram_quantile(0.95, sum by (model_name, le) (
            rate(tokenmill_time_to_first_token_seconds_bucket{lane="interactive"}[5m])
            * on (job, instance) group_left (model_name) tokenmill_worker_info
          )) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests to {{ $labels.model_name }} wait 10 s for a first token."

      - alert: TokenmillServerErrors
        expr: |
          sum(rate(tokenmill_http_requests_total{method="POST", status=~"5.."}[5m]))
          / sum(rate(tokenmill_http_requests_total{method="POST"}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of POST requests get a server error.

      # A stream that fails has already answered 200, so the rule above does not see it.
      - alert: TokenmillJobsFailing
        expr: |
          sum(rate(tokenmill_jobs_ended_total{status=~"failed|expired"}[5m]))
          / sum(rate(tokenmill_jobs_ended_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of jobs fail or expire.

      # One lost worker is routine, and leaves the window before `for` has passed. The
      # store counts them, since a crashing worker's own counters never live to show an increase.
      - alert: TokenmillWorkersDying
        expr: max by (model_name) (increase(tokenmill_workers_lost_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.model_name }} keep being lost."

      - alert: TokenmillPreempting
        expr: rate(tokenmill_num_preemptions_total[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps running out of KV cache."

      # Not a rate: a kernel can give way at start-up, before the first scrape.
      - alert: TokenmillKernelFallback
        expr: tokenmill_kernel_fallbacks_total > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} runs a slow torch twin in place of a tuned kernel."
