# An emulated replica holds no weights, but needs a core that is free when a pass is due.

# head-models
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    limits: {cpu: "2", memory: 3Gi}

# tail-models
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
  value:
    limits: {cpu: "3", memory: 3Gi}
