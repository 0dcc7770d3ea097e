# promtool test rules deploy/monitoring/alerts_test.yml
# In each case, model a should set the alert off, and model b should not.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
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
