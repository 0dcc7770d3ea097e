# Puts an overlay's serve.yaml into the RayService. As a file of its own, `spectre check` can read it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
replacements:
  - source: {kind: ConfigMap, name: serve-config, fieldPath: "data.[serve.yaml]"}
    targets:
      - select: {kind: RayService}
        fieldPaths: [spec.serveConfigV2]
