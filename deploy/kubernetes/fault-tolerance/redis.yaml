apiVersion: v1
kind: Service
metadata:
  name: spectre-redis
  namespace: spectre
spec:
  selector: {app.kubernetes.io/instance: spectre-redis}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: spectre-redis
  namespace: spectre
spec:
  serviceName: spectre-redis
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/instance: spectre-redis}
  template:
    metadata:
      labels: {app.kubernetes.io/instance: spectre-redis}
      annotations: # the Ray head can go down with this pod
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        karpenter.sh/do-not-disrupt: "true"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:9.1.0
          command: [valkey-server]
          args:
            - --requirepass
            - $(REDISCLI_AUTH)
            - --dir
            - /data
            # A write is on disk before Ray is told so, and a snapshot would add nothing.
            - --appendonly
            - "yes"
            - --appendfsync
            - always
            - --save
            - ""
            # Half of the pod's memory, as rewriting the log forks. No key of Ray's may be dropped.
            - --maxmemory
            - 512mb
            - --maxmemory-policy
            - noeviction
          env:
            - name: REDISCLI_AUTH # the name that the probe's client reads
              valueFrom:
                secretKeyRef: {name: spectre-redis, key: password}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits: {cpu: 500m, memory: 1Gi}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [valkey-cli, -e, ping]}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
