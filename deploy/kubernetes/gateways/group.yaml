# A stream through the Ray head's proxy would be cut with the head.
- op: add
  path: /spec/excludeHeadPodFromServeSvc
  value: true

# KubeRay would add the group to a running cluster, whose proxy_location cannot change. A change to
# the head's pod gets a new cluster.
- op: add
  path: /spec/rayClusterConfig/headGroupSpec/template/metadata/annotations/spectre-ray~1gateways
  value: own-pods

# Settings without a comment are those of the workers in base/rayservice.yaml.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/-
  value:
    groupName: gateways
    replicas: 2
    minReplicas: 2
    maxReplicas: 4 # with room for the replacements of both
    resources: {gateway_slot: "1"}
    rayStartParams:
      num-cpus: "0" # nothing for models
      object-store-memory: "268435456"
      node-manager-port: "6380"
      object-manager-port: "6381"
      runtime-env-agent-port: "6382"
      dashboard-agent-grpc-port: "6383"
      min-worker-port: "10002"
      max-worker-port: "19999"
    template:
      metadata:
        labels:
          app.kubernetes.io/instance: spectre
      spec:
        topologySpreadConstraints:
          - topologyKey: kubernetes.io/hostname
            maxSkew: 1
            whenUnsatisfiable: ScheduleAnyway # or a cluster of one node could not start
            labelSelector:
              matchLabels: {ray.io/group: gateways}
            matchLabelKeys: [ray.io/cluster] # two clusters run during an upgrade
        terminationGracePeriodSeconds: 630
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
          - name: ray
            image: spectre-ray
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            resources: # a core each for the gateway, Serve's proxy and Ray
              limits: {cpu: "3", memory: 3Gi}
            ports:
              - {name: serve, containerPort: 8000}
              - {name: metrics, containerPort: 8080}
            env:
              - name: USER_KEYS
                valueFrom:
                  secretKeyRef: {name: spectre-keys, key: users}
              - name: EXPERIMENT_KEY
                valueFrom:
                  secretKeyRef: {name: spectre-keys, key: experiment}
              - name: SPECTRE_API_KEYS
                value: $(USER_KEYS),$(EXPERIMENT_KEY)
              - name: SPECTRE_ADMIN_KEYS
                valueFrom:
                  secretKeyRef: {name: spectre-keys, key: admins}
              # Serve may build the fleet on any pod, and that reads the models' configs.
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: spectre-hub, key: token, optional: true}
              - {name: RAY_worker_niceness, value: "0"}
              - {name: RAY_AUTH_SKIP_METRICS, value: "1"}
              - name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                value: spectre_ray.deployments.proxy:middlewares
              - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "600"}
            startupProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 2
              timeoutSeconds: 2
              failureThreshold: 150
            livenessProbe:
              httpGet: {path: /api/healthz, port: 52365}
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 12
            # Serve's proxy answers this by itself, with no Ray head, and fails it while it drains.
            readinessProbe:
              httpGet: {path: /-/healthz, port: 8000}
              periodSeconds: 2
              timeoutSeconds: 5
              failureThreshold: 2
            volumeMounts:
              - {name: cache, mountPath: /cache}
              - {name: tmp, mountPath: /tmp}
              - {name: named-keys, mountPath: /etc/spectre, readOnly: true}
        volumes:
          - name: cache
            persistentVolumeClaim: {claimName: spectre-cache}
          - {name: tmp, emptyDir: {}}
          - name: named-keys
            secret: {secretName: spectre-named-keys, optional: true}
