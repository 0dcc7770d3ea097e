apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: vllm}
  template:
    metadata:
      labels: {app.kubernetes.io/name: vllm, spectre-ray/borrows: "true"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named vllm would set VLLM_PORT
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: vllm
          image: spectre-vllm
          command: [vllm, serve, Qwen/Qwen3-32B]
          args:
            - --served-model-name=qwen3-32b-vllm
            - --max-model-len=8192
            - --no-async-scheduling
            - --speculative-config
            - '{"method": "spectre", "speculator_options": {"fleet": "http://spectre-serve-svc:8000"}}'
          env:
            - name: SPECTRE_API_KEY
              valueFrom:
                secretKeyRef: {name: vllm-keys, key: fleet}
            - name: VLLM_API_KEY # for its own clients
              valueFrom:
                secretKeyRef: {name: vllm-keys, key: clients}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: "1", memory: 96Gi}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
