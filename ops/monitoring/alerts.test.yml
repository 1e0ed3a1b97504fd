# promtool test rules alerts.test.yml
# Each case has the series that should fire beside one that should not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: the store goes away, and later the front end
    interval: 1m
    input_series:
      - {series: 'tokenmill_store_up{instance="a"}', values: 1x4 0x4 stale}
    alert_rule_test:
      - {eval_time: 4m, alertname: TokenmillStoreAway}
      - eval_time: 7m
        alertname: TokenmillStoreAway
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "a cannot write to Redis, and takes no jobs."}
      - {eval_time: 9m, alertname: TokenmillNoFrontEnd}
      - eval_time: 13m
        alertname: TokenmillNoFrontEnd
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No front end answers scrapes.}

  - name: one node fills up, beside a roomy one and one with no limit, as two front ends see it
    interval: 1m
    input_series:
      - {series: 'tokenmill_store_memory_used_bytes{node="full:6379", instance="a"}', values: 700x4 900x5}
      - {series: 'tokenmill_store_memory_used_bytes{node="full:6379", instance="b"}', values: 700x4 900x5}
      - {series: 'tokenmill_store_memory_limit_bytes{node="full:6379", instance="a"}', values: 1000x10}
      - {series: 'tokenmill_store_memory_limit_bytes{node="full:6379", instance="b"}', values: 1000x10}
      - {series: 'tokenmill_store_memory_used_bytes{node="roomy:6379", instance="a"}', values: 900x10}
      - {series: 'tokenmill_store_memory_limit_bytes{node="roomy:6379", instance="a"}', values: 9000x10}
      - {series: 'tokenmill_store_memory_used_bytes{node="unlimited:6379", instance="a"}', values: 900x10}
      - {series: 'tokenmill_store_memory_limit_bytes{node="unlimited:6379", instance="a"}', values: 0x10}
    alert_rule_test:
      - {eval_time: 6m, alertname: TokenmillStoreMemoryHigh}
      - eval_time: 8m
        alertname: TokenmillStoreMemoryHigh
        exp_alerts:
          - exp_labels: {severity: warning, node: "full:6379"}
            exp_annotations:
              summary: Redis (full:6379) is at 90% of its memory limit, where it refuses new jobs.

  - name: a pool at rest or in a cold start is fine, and two front ends make one alert
    interval: 1m
    input_series:
      - {series: 'tokenmill_workers_live{model_name="resting"}', values: 0x20}
      - {series: 'tokenmill_workers_wanted{model_name="resting"}', values: 0x20}
      - {series: 'tokenmill_workers_live{model_name="starting"}', values: 0x7 1x12}
      - {series: 'tokenmill_workers_wanted{model_name="starting"}', values: 1x20}
      - {series: 'tokenmill_workers_live{model_name="stuck", instance="a"}', values: 0x20}
      - {series: 'tokenmill_workers_live{model_name="stuck", instance="b"}', values: 0x20}
      - {series: 'tokenmill_workers_wanted{model_name="stuck", instance="a"}', values: 1x20}
    alert_rule_test:
      - {eval_time: 7m, alertname: TokenmillNoWorkers}
      - eval_time: 11m
        alertname: TokenmillNoWorkers
        exp_alerts:
          - exp_labels: {severity: critical, model_name: stuck}
            exp_annotations: {summary: stuck has jobs and no worker.}

  - name: each lane has its own patience
    interval: 1m
    input_series:
      - {series: 'tokenmill_workers_live{model_name="m"}', values: 2x10}
      - {series: 'tokenmill_queue_oldest_waiting_seconds{model_name="m", lane="interactive"}', values: 45x10}
      - {series: 'tokenmill_queue_oldest_waiting_seconds{model_name="m", lane="background"}', values: 600x10}
      - {series: 'tokenmill_queue_oldest_waiting_seconds{model_name="m", lane="batch"}', values: 9000x10}
      - {series: 'tokenmill_workers_live{model_name="cold"}', values: 0x10}
      - {series: 'tokenmill_queue_oldest_waiting_seconds{model_name="cold", lane="interactive"}', values: 45x10}
    alert_rule_test:
      - eval_time: 6m
        alertname: TokenmillQueueSlow
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m, lane: interactive}
            exp_annotations: {summary: Jobs wait too long in the interactive lane of m.}

  - name: a slow first token is put down to its worker's model
    interval: 1m
    input_series:
      - {series: 'tokenmill_worker_info{instance="a", model_name="slow"}', values: 1x20}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{instance="a", lane="interactive", le="10.0"}', values: 0+80x20}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{instance="a", lane="interactive", le="15.0"}', values: 0+100x20}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{instance="a", lane="interactive", le="+Inf"}', values: 0+100x20}
      - {series: 'tokenmill_worker_info{instance="b", model_name="quick"}', values: 1x20}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{instance="b", lane="interactive", le="10.0"}', values: 0+99x20}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{instance="b", lane="interactive", le="15.0"}', values: 0+100x20}
      - {series: 'tokenmill_time_to_first_token_seconds_bucket{instance="b", lane="interactive", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: TokenmillFirstTokenSlow
        exp_alerts:
          - exp_labels: {severity: warning, model_name: slow}
            exp_annotations: {summary: Over 5% of requests to slow wait 10 s for a first token.}

  - name: failures count, refusals and cancellations do not, and probes dilute nothing
    interval: 1m
    input_series:
      - {series: 'tokenmill_http_requests_total{method="GET", status="200"}', values: 0+9000x30}
      - {series: 'tokenmill_http_requests_total{method="POST", status="400"}', values: 0+100x30}
      - {series: 'tokenmill_http_requests_total{method="POST", status="503"}', values: 0x10 0+20x20}
      - {series: 'tokenmill_jobs_ended_total{status="cancelled"}', values: 0+100x30}
      - {series: 'tokenmill_jobs_ended_total{status="failed"}', values: 0x10 0+20x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: TokenmillServerErrors}
      - {eval_time: 10m, alertname: TokenmillJobsFailing}
      - eval_time: 25m
        alertname: TokenmillServerErrors
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: Over 5% of POST requests get a server error.}
      - eval_time: 25m
        alertname: TokenmillJobsFailing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: Over 5% of jobs fail or expire.}

  - name: one lost worker is routine, and a run of them is not
    interval: 1m
    input_series:
      - {series: 'tokenmill_workers_lost_total{model_name="m", instance="a"}', values: 0 1x29 1+1x30}
      - {series: 'tokenmill_workers_lost_total{model_name="m", instance="b"}', values: 0 1x29 1+1x30}
    alert_rule_test:
      - {eval_time: 9m, alertname: TokenmillWorkersDying}
      - {eval_time: 17m, alertname: TokenmillWorkersDying}
      - eval_time: 50m
        alertname: TokenmillWorkersDying
        exp_alerts:
          - exp_labels: {severity: warning, model_name: m}
            exp_annotations: {summary: Workers of m keep being lost.}

  - name: a worker in trouble is named
    interval: 1m
    input_series:
      - {series: 'tokenmill_num_preemptions_total{instance="a"}', values: 0+30x20}
      - {series: 'tokenmill_num_preemptions_total{instance="b"}', values: 0+1x20}
      - {series: 'tokenmill_kernel_fallbacks_total{instance="a"}', values: 0x20}
      - {series: 'tokenmill_kernel_fallbacks_total{instance="b"}', values: 1x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: TokenmillPreempting
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a keeps running out of KV cache.}
      - eval_time: 20m
        alertname: TokenmillKernelFallback
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: b runs a slow torch twin in place of a tuned kernel.}
