# head-models: a GPU of 80 GB or more, by the label that NVIDIA's GPU Feature Discovery sets.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/affinity
  value:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: nvidia.com/gpu.memory, operator: Gt, values: ["79000"]}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# tail-models: two replicas share a GPU of 24 GB or more.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/resources
  value:
    limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/affinity
  value:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: nvidia.com/gpu.memory, operator: Gt, values: ["22000"]}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
