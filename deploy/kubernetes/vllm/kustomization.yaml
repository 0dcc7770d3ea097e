# A vLLM server that borrows the drafters of the fleet in this namespace. See docs/vllm.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: spectre
resources: [deployment.yaml, network-policy.yaml]
images: # built from integrations/vllm/Dockerfile
  - {name: spectre-vllm, newName: registry.example.com/spectre-vllm, newTag: 0.36.0}
