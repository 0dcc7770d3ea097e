# Sends open-loop traffic to the fleet, and keeps the report under the pod's name.
apiVersion: batch/v1
kind: Job
metadata:
  name: spectre-experiment
spec:
  backoffLimit: 0 # a second try would find the fleet already scaled
  template:
    metadata:
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        karpenter.sh/do-not-disrupt: "true"
    spec:
      restartPolicy: Never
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
        - name: bench
          image: spectre-ray
          command: [spectre, bench]
          args:
            - --url=http://spectre-serve-svc:8000
            - --api-key-env=EXPERIMENT_KEY
            - --ramp=0.1,0.8,0.8,0.1 # requests a second, for the CPU overlay
            - --duration=900
            - --cooldown=420 # to see the fleet scale down
            - --json=/reports/$(RUN).json
            - --markdown=/reports/$(RUN).md
            - --plots=/reports/$(RUN)
          env:
            - name: RUN
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: EXPERIMENT_KEY
              valueFrom:
                secretKeyRef: {name: spectre-keys, key: experiment}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            limits: {cpu: "1", memory: 2Gi}
          volumeMounts:
            - {name: reports, mountPath: /reports}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: reports
          persistentVolumeClaim: {claimName: spectre-reports}
        - {name: tmp, emptyDir: {}}
