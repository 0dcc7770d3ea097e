# A fleet that needs no GPUs, for the Job in ../../study.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: spectre
resources: [../../base, network-policy.yaml]
components: [../../serve-config]
images:
  - {name: spectre-ray, newName: registry.example.com/spectre-ray, newTag: 0.1.0-cpu}
configMapGenerator:
  # Unlike the other overlays', it goes to the cluster, where the Job mounts it by this name.
  - name: serve-config
    files: [serve.yaml, study.yaml]
    options: {disableNameSuffixHash: true}
patches:
  - {path: workers.yaml, target: {kind: RayService}}
  - {path: token.yaml, target: {kind: RayService}}
