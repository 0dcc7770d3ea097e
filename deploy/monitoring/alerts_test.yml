# promtool test rules deploy/monitoring/alerts_test.yml
# In each case, model a should set the alert off, and model b should not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:  # all is well for ten minutes, and from twenty to thirty
      - {series: 'ray_serve_deployment_replica_healthy{deployment="gateway"}', values: 1+0x9 0+0x9 1+0x20}
      - {series: 'ray_spectre_model_state{model="a",state="ready"}', values: 1+0x29 stale}
    alert_rule_test:
      - {alertname: SpectreFleetDown, eval_time: 9m}
      - {alertname: SpectreFleetDown, eval_time: 29m}
      - {alertname: SpectreFleetDown, eval_time: 15m, exp_alerts: &down [{
          exp_labels: {severity: critical},
          exp_annotations: {summary: "The fleet has no healthy gateway, has no placement router, or cannot be scraped"}}]}
      - {alertname: SpectreFleetDown, eval_time: 35m, exp_alerts: *down}
  - interval: 1m
    input_series:
      - {series: 'ray_serve_num_http_requests_total{application="a",route="/v1/completions",status_code="200"}', values: 0+80x30}
      - {series: 'ray_serve_num_http_requests_total{application="a",route="/v1/completions",status_code="503"}', values: 0+20x30}
      - {series: 'ray_serve_num_http_requests_total{application="a",route="/fleet/status",status_code="200"}', values: 0+900x30}
      - {series: 'ray_serve_num_http_requests_total{application="b",route="/v1/completions",status_code="200"}', values: 0+80x30}
      - {series: 'ray_serve_num_http_requests_total{application="b",route="/health",status_code="503"}', values: 0+20x30}
      - {series: 'ray_spectre_model_state{model="a",state="starting"}', values: 1+0x30}
      - {series: 'ray_spectre_model_state{model="b",state="starting"}', values: 0+0x30}
      - {series: 'ray_spectre_model_state{model="b",state="asleep"}', values: 1+0x30}
      - {series: 'ray_spectre_requests_total{model="a",outcome="stop"}', values: 0+90x30}
      - {series: 'ray_spectre_requests_total{model="a",outcome="refused"}', values: 0+10x30}
      - {series: 'ray_spectre_requests_total{model="b",outcome="stop"}', values: 0+99x30}
      - {series: 'ray_spectre_requests_total{model="b",outcome="error"}', values: 0+1x30}
      - {series: 'ray_spectre_time_to_first_token_seconds_bucket{model="a",le="15"}', values: 0+5x30}
      - {series: 'ray_spectre_time_to_first_token_seconds_bucket{model="a",le="30"}', values: 0+10x30}
      - {series: 'ray_spectre_time_to_first_token_seconds_bucket{model="a",le="+Inf"}', values: 0+10x30}
      - {series: 'ray_spectre_time_to_first_token_seconds_bucket{model="b",le="15"}', values: 0+10x30}
      - {series: 'ray_spectre_time_to_first_token_seconds_bucket{model="b",le="+Inf"}', values: 0+10x30}
      - {series: 'ray_spectre_kv_cache_usage_ratio{model="a"}', values: 0.99+0x30}
      - {series: 'ray_spectre_waiting_requests{model="a"}', values: 4+0x30}
      - {series: 'ray_spectre_kv_cache_usage_ratio{model="b"}', values: 0.99+0x30}
      - {series: 'ray_spectre_waiting_requests{model="b"}', values: 0+0x30}
      - {series: 'ray_spectre_pairing_breaker_trips_total{model="a",drafter="d"}', values: 0+1x30}
      - {series: 'ray_spectre_pairing_breaker_trips_total{model="b",drafter="d"}', values: 9+0x30}
      - {series: 'ray_spectre_speed_up_ratio{model="a"}', values: 0.7+0x30}
      - {series: 'ray_spectre_pairing_drafted_tokens_total{model="a",drafter="d"}', values: 0+50x30}
      - {series: 'ray_spectre_speed_up_ratio{model="b"}', values: 0.7+0x30}
      - {series: 'ray_spectre_pairing_drafted_tokens_total{model="b",drafter="d"}', values: 50+0x30}
    alert_rule_test:
      - alertname: SpectreAnswering503
        eval_time: 25m
        exp_alerts:
          - exp_labels: {application: a, severity: critical}
            exp_annotations: {summary: a answers 20% of its requests with 503}
      - alertname: SpectreModelHasNoReplica
        eval_time: 25m
        exp_alerts:
          - exp_labels: {model: a, severity: critical}
            exp_annotations: {summary: "a should be running, and has no replica"}
      - alertname: SpectreRequestsRefused
        eval_time: 25m
        exp_alerts:
          - exp_labels: {model: a, severity: critical}
            exp_annotations: {summary: a refuses or fails 10% of its requests}
      - alertname: SpectreSlowFirstToken
        eval_time: 25m
        exp_alerts:
          - exp_labels: {model: a, severity: warning}
            exp_annotations: {summary: One in twenty requests to a waits over 15 s for its first token}
      - alertname: SpectreKvCacheFull
        eval_time: 25m
        exp_alerts:
          - exp_labels: {model: a, severity: warning}
            exp_annotations: {summary: Requests to a wait for KV blocks}
      - alertname: SpectreBreakerTripping
        eval_time: 25m
        exp_alerts:
          - exp_labels: {model: a, drafter: d, severity: warning}
            exp_annotations: {summary: d keeps missing the deadlines of a}
      - alertname: SpectreSpeculationLoses
        eval_time: 25m
        exp_alerts:
          - exp_labels: {model: a, severity: warning}
            exp_annotations: {summary: Speculation slows a down}
  - interval: 1m
    input_series:
      - {series: ray_spectre_keys_file_valid, values: 1+0x9 0+0x9}
    alert_rule_test:
      - {alertname: SpectreKeysFileInvalid, eval_time: 9m}
      - alertname: SpectreKeysFileInvalid
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A gateway refuses its keys file, and goes on with the last good one"}
