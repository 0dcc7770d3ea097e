# A fleet's pods accept what is listed here and nothing else. Egress is left open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spectre-ray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: spectre}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: spectre}
      ports:
        # Ray's, as rayStartParams fixes them.
        - {port: 6380, endPort: 6383}
        - {port: 10002, endPort: 19999}
        - {port: 52365}
        # Drafts between replicas, and tokens to gateways: channel_ports in serve.yaml.
        - {port: 27600, endPort: 27699}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 8080}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spectre-head
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: spectre, ray.io/node-type: head}
  policyTypes: [Ingress]
  ingress:
    # The API, from anywhere: it has its keys. KubeRay checks this port too.
    - ports:
        - {port: 8000}
    # Ray's store, and the dashboard, to which each pod's agent posts its events.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: spectre}
      ports:
        - {port: 6379}
        - {port: 8265}
    # KubeRay deploys through the dashboard.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}
      ports:
        - {port: 8265}
