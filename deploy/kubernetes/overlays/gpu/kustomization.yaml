apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
components: [../../serve-config, ../../gateways, ../../fault-tolerance]
images:
  - {name: spectre-ray, newName: registry.example.com/spectre-ray, newTag: 0.1.0-cuda}
configMapGenerator:
  - name: serve-config
    files: [serve.yaml]
    options:
      annotations: {config.kubernetes.io/local-config: "true"}
patches:
  - {path: workers.yaml, target: {kind: RayService}}
  - target: {kind: PersistentVolumeClaim, name: spectre-cache}
    patch: |-
      - {op: replace, path: /spec/resources/requests/storage, value: 200Gi}
