# Tensor-parallel ranks meet on ports that the kernel picks. They send prompts with no
# authentication, so only the pods that can hold a rank may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: spectre-ranks
  namespace: spectre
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
