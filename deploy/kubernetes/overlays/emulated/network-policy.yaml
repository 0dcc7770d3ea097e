# The study deploys each arm through the dashboard.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spectre-study
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: spectre, ray.io/node-type: head}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: spectre-study}
      ports:
        - {port: 8265}
