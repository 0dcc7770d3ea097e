# Keeps the state of Ray's GCS in Valkey, a Redis server, so that workers outlive the Ray head.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [redis.yaml, network-policy.yaml]
patches:
  - {path: gcs.yaml, target: {kind: RayService}}
