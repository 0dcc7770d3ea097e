# Each pod has a core more than its replicas' threads, for Ray.

# head-models
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    limits: {cpu: "5", memory: 12Gi}

# tail-models
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
  value:
    limits: {cpu: "3", memory: 8Gi}
