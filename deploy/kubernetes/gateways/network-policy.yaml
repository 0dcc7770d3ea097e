# The API, from anywhere: it has its keys.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spectre-gateways
  namespace: spectre
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: spectre, ray.io/group: gateways}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 8000}
