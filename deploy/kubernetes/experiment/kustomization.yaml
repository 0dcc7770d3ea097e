apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: spectre
resources: [job.yaml]
images: # the CPU image, whichever the fleet runs
  - {name: spectre-ray, newName: registry.example.com/spectre-ray, newTag: 0.1.0-cpu}
