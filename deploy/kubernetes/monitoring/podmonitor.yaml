apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: spectre
spec:
  selector:
    matchLabels: {app.kubernetes.io/instance: spectre}
  podMetricsEndpoints:
    - port: metrics
      interval: 30s
      relabelings:
        # Two clusters run during an upgrade.
        - sourceLabels: [__meta_kubernetes_pod_label_ray_io_cluster]
          targetLabel: ray_io_cluster
