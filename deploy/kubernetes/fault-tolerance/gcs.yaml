# No externalStorageNamespace: KubeRay then gives each cluster its own. With a fixed one, the second
# cluster of an upgrade would take the first one's state for its own.
- op: add
  path: /spec/rayClusterConfig/gcsFaultToleranceOptions
  value:
    redisAddress: spectre-redis:6379
    redisPassword:
      valueFrom:
        secretKeyRef: {name: spectre-redis, key: password}
