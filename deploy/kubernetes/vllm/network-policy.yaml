# Drafts go straight from a drafter's pod to vLLM's. The drafter admits only its leases' keys.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spectre-outside-targets
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: spectre, ray.io/node-type: worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {spectre-ray/borrows: "true"}
      ports:
        - {port: 27600, endPort: 27699}
