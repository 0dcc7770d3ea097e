# Checkpoints and compiled kernels, so that a new pod neither downloads nor compiles.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: spectre-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
# Experiments write here. The Ray head mounts it too, as nothing can be copied from a finished pod.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: spectre-reports
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Gi}
