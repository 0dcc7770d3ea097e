# Draining nodes never takes the last gateway.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: spectre-gateways
  namespace: spectre
spec:
  minAvailable: 1 # maxUnavailable would need an owner that Kubernetes can scale
  unhealthyPodEvictionPolicy: AlwaysAllow # a spare pod has no gateway, and is never ready
  selector:
    matchLabels: {app.kubernetes.io/instance: spectre, ray.io/group: gateways}
