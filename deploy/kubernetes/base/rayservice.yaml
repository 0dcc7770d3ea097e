apiVersion: ray.io/v1
kind: RayService
metadata:
  name: spectre
spec:
  serveConfigV2: "" # an overlay's serve.yaml
  # After an upgrade, the old cluster stays until its streams have had their 300 s.
  rayClusterDeletionDelaySeconds: 330
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 120
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}

    # The Ray head runs the placement router and a fleet's only gateway, and no model.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        # Ray would take 30% of a pod's memory for its object store, which a fleet hardly uses.
        object-store-memory: "268435456"
        # Ray would pick these at random, and a NetworkPolicy could not name them.
        node-manager-port: "6380"
        object-manager-port: "6381"
        runtime-env-agent-port: "6382"
        dashboard-agent-grpc-port: "6383"
        min-worker-port: "10002"
        max-worker-port: "19999"
      template:
        metadata:
          labels: &labels
            app.kubernetes.io/instance: spectre
          annotations: # without ../fault-tolerance, the fleet goes down with this pod
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          # Ray drains for 30 s. No longer, because a new head starts only once this one has gone.
          terminationGracePeriodSeconds: 60
          enableServiceLinks: false
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: spectre-ray
              securityContext: &container-security
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              resources:
                limits: {cpu: "2", memory: 6Gi}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: serve, containerPort: 8000}
                - {name: metrics, containerPort: 8080}
                - {name: dashboard, containerPort: 8265}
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
                - &hub-token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: spectre-hub, key: token, optional: true}
                # Engines inherit it, and would yield to every Ray daemon.
                - &niceness {name: RAY_worker_niceness, value: "0"}
                # Or Prometheus would need the cluster's token, which can run code.
                - &open-metrics {name: RAY_AUTH_SKIP_METRICS, value: "1"}
                # Serve's proxy cuts off a client that has stopped reading.
                - &proxy-middlewares
                  name: RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH
                  value: spectre_ray.deployments.proxy:middlewares
                # A frozen replica has nothing to drain, and its replacement needs its slot.
                - {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
              # Probes ask about the pod's own Ray, never about a model: Serve replaces those.
              startupProbe: &startup
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 2
                timeoutSeconds: 2
                failureThreshold: 150
              livenessProbe: &liveness
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              # Not /health/live: KubeRay deploys the fleet only once this pod is ready.
              readinessProbe: &readiness
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 6
              volumeMounts:
                - {name: cache, mountPath: /cache}
                - {name: tmp, mountPath: /tmp}
                - {name: reports, mountPath: /reports}
                # A whole folder, because the kubelet never updates a subPath.
                - {name: named-keys, mountPath: /etc/spectre, readOnly: true}
          volumes:
            - &cache
              name: cache
              persistentVolumeClaim: {claimName: spectre-cache}
            - &tmp {name: tmp, emptyDir: {}}
            - name: reports
              persistentVolumeClaim: {claimName: spectre-reports}
            - name: named-keys # for `keys_file`
              secret: {secretName: spectre-named-keys, optional: true}

    # Each replica in serve.yaml reserves a slot. That chooses its group, keeps a pod's memory from
    # being promised twice, and has Ray's autoscaler add a pod when no slot is free.
    workerGroupSpecs:
      - groupName: head-models
        replicas: 1
        minReplicas: 1
        maxReplicas: 5
        resources: {head_slot: "1"}
        rayStartParams: &worker-params
          object-store-memory: "268435456"
          node-manager-port: "6380"
          object-manager-port: "6381"
          runtime-env-agent-port: "6382"
          dashboard-agent-grpc-port: "6383"
          min-worker-port: "10002"
          max-worker-port: "19999"
        template: &worker
          metadata:
            labels: *labels
          spec:
            # KubeRay sends requests to every ready pod, but a stream must outlive any model's pod.
            # Nothing sets this condition, which keeps these pods out of the Service.
            readinessGates:
              - conditionType: spectre-ray/takes-requests
            terminationGracePeriodSeconds: 630
            automountServiceAccountToken: false
            enableServiceLinks: false
            securityContext: *pod-security
            containers:
              - name: ray
                image: spectre-ray
                securityContext: *container-security
                resources: {} # an overlay's
                ports:
                  - {name: metrics, containerPort: 8080}
                env:
                  - *hub-token
                  - *niceness
                  - *open-metrics
                  - *proxy-middlewares
                  # On SIGTERM: up to 300 s for replacements to start, then 300 s for streams.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "600"}
                startupProbe: *startup
                livenessProbe: *liveness
                readinessProbe: *readiness
                volumeMounts:
                  - {name: cache, mountPath: /cache}
                  - {name: tmp, mountPath: /tmp}
            volumes: [*cache, *tmp]
      - groupName: tail-models
        replicas: 1
        minReplicas: 1 # so that the first tail to wake does not wait for a pod
        maxReplicas: 4
        resources: {tail_slot: "2"}
        rayStartParams: *worker-params
        template: *worker
