# The fleet without its models or its image. Apply an overlay, not this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: spectre
resources:
  - namespace.yaml
  - volumes.yaml
  - network-policies.yaml
  - rayservice.yaml
