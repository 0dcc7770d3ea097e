# Each model names its device and its share. The defaults go by the GPUs that the cluster has when
# the fleet is built, which may be none yet.
proxy_location: EveryNode # only those beside a gateway are in the Service
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    deployments:
      - name: gateway # on pods of their own, so that they keep no GPU node awake
        ray_actor_options: {num_cpus: 0, resources: {gateway_slot: 1}}
        max_replicas_per_node: 1
    args:
      version: 1
      gateways: 2
      # keys_file: /etc/spectre/keys.yaml # once the secret spectre-named-keys exists
      api_keys_env: SPECTRE_API_KEYS
      admin_keys_env: SPECTRE_ADMIN_KEYS
      channel_ports: [27600, 27699]
      resume_timeout_s: 600 # a request to a sleeping model may have to wait for a new pod
      models:
        - name: qwen3-32b
          source: Qwen/Qwen3-32B
          replicas: {min: 1, max: 4}
          resources: {head_slot: 1}
          device: cuda
          num_gpus: 1
          num_cpus: 2
          max_model_len: 8192
        - name: qwen3-1.7b
          source: Qwen/Qwen3-1.7B
          replicas: {min: 0, max: 2}
          resources: {tail_slot: 1}
          device: cuda
          num_gpus: 0.5
          num_cpus: 2
          max_model_len: 8192
        - name: qwen3-0.6b
          source: Qwen/Qwen3-0.6B
          replicas: {min: 0, max: 4}
          resources: {tail_slot: 1}
          device: cuda
          num_gpus: 0.5
          num_cpus: 2
          max_model_len: 8192
