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
      ports: # as rayStartParams fixes them
        - {port: 6379, endPort: 6383}
        - {port: 10002, endPort: 19999}
        - {port: 52365}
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
    # KubeRay deploys through the dashboard.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: ray-system}
      ports:
        - {port: 8265}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spectre-side-channel
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: spectre, ray.io/node-type: worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: spectre, ray.io/node-type: worker}
      ports:
        - {port: 27600, endPort: 27699} # channel_ports in serve.yaml
---
# Tensor-parallel ranks meet on ports that the kernel picks. They send prompts with no
# authentication, so only the pods that can hold a rank may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spectre-ranks
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: spectre, ray.io/group: head-models}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: spectre, ray.io/group: head-models}
      ports:
        - {port: 32768, endPort: 60999}
