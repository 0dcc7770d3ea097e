# For a Prometheus on the Ray head's machine: prometheus --config.file deploy/monitoring/prometheus.yml
# On Kubernetes, the PodMonitor does this job.
global:
  scrape_interval: 30s  # each costs Ray's exporter about 0.2 s of a core
  evaluation_interval: 30s
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: ray
    file_sd_configs:
      - files: [/tmp/ray/prom_metrics_service_discovery.json]  # Ray lists every node's exporter here
