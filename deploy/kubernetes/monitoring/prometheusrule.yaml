# The rules of deploy/monitoring/alerts.yml, which kustomize cannot include. A test keeps them equal.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: spectre
spec:
  groups:
    - name: spectre-ray
      rules:
        - alert: SpectreFleetDown
          expr: >
            absent(ray_serve_deployment_replica_healthy{deployment="gateway"} > 0)
            or absent(ray_spectre_model_state)
          for: 3m
          labels: {severity: critical}
          annotations:
            summary: The fleet has no healthy gateway, has no placement router, or cannot be scraped
        - alert: SpectreAnswering503
          expr: >
            sum by (application) (rate(ray_serve_num_http_requests_total{
              status_code="503", route!~"/-/.*|.*/health.*|.*/fleet/.+"}[5m]))
            / sum by (application) (rate(ray_serve_num_http_requests_total{
              route!~"/-/.*|.*/health.*|.*/fleet/.+"}[5m])) > 0.05
          for: 3m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.application }} answers {{ $value | humanizePercentage }} of its requests with 503"
        - alert: SpectreModelHasNoReplica
          expr: min by (model) (ray_spectre_model_state{state="starting"}) == 1
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.model }} should be running, and has no replica"
        - alert: SpectreRequestsRefused
          expr: >
            sum by (model) (rate(ray_spectre_requests_total{outcome=~"refused|error"}[5m]))
            / sum by (model) (rate(ray_spectre_requests_total[5m])) > 0.05
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.model }} refuses or fails {{ $value | humanizePercentage }} of its requests"
        - alert: SpectreSlowFirstToken
          expr: >
            histogram_quantile(0.95,
              sum by (model, le) (rate(ray_spectre_time_to_first_token_seconds_bucket[5m]))) > 15
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "One in twenty requests to {{ $labels.model }} waits over 15 s for its first token"
        - alert: SpectreKvCacheFull
          expr: >
            max by (model) (ray_spectre_kv_cache_usage_ratio > 0.9 and ray_spectre_waiting_requests > 0)
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "Requests to {{ $labels.model }} wait for KV blocks"
        - alert: SpectreBreakerTripping
          expr: sum by (model, drafter) (increase(ray_spectre_pairing_breaker_trips_total[15m])) >= 3
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.drafter }} keeps missing the deadlines of {{ $labels.model }}"
        - alert: SpectreSpeculationLoses
          expr: >
            avg by (model) (ray_spectre_speed_up_ratio) < 0.9
            and on (model) sum by (model) (rate(ray_spectre_pairing_drafted_tokens_total[5m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Speculation slows {{ $labels.model }} down"
        - alert: SpectreKeysFileInvalid
          expr: min(ray_spectre_keys_file_valid) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "A gateway refuses its keys file, and goes on with the last good one"
