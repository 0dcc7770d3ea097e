# KubeRay would keep the token under the cluster's generated name, which the Job could not know.
- op: add
  path: /spec/rayClusterConfig/authOptions/secretName
  value: spectre-ray-token
