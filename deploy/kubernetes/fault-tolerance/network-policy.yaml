# Only Ray heads connect, and the Job with which KubeRay removes a deleted cluster's state.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spectre-redis
  namespace: spectre
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: spectre-redis}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: spectre, ray.io/node-type: head}
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: spectre, ray.io/node-type: redis-cleanup}
      ports:
        - {port: 6379}
