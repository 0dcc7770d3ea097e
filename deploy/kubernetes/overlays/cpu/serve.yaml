# Each model names its threads and its KV pool. By default it would size them as if the whole fleet
# shared its pod.
proxy_location: HeadOnly
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      version: 1
      # keys_file: /etc/spectre/keys.yaml # once the secret spectre-named-keys exists
      api_keys_env: SPECTRE_API_KEYS
      admin_keys_env: SPECTRE_ADMIN_KEYS
      channel_ports: [27600, 27699]
      resume_timeout_s: 600 # a request to a sleeping model may have to wait for a new pod
      models:
        - name: smollm2-1.7b
          source: HuggingFaceTB/SmolLM2-1.7B-Instruct
          replicas: {min: 1, max: 4}
          resources: {head_slot: 1}
          device: cpu
          num_cpus: 4
          threads: 4
          kv_cache_gib: 4
        - name: smollm2-360m
          source: HuggingFaceTB/SmolLM2-360M-Instruct
          replicas: {min: 0, max: 2}
          resources: {tail_slot: 1}
          device: cpu
          num_cpus: 1
          threads: 1
          kv_cache_gib: 1
        - name: smollm2-135m
          source: HuggingFaceTB/SmolLM2-135M-Instruct
          replicas: {min: 0, max: 4}
          resources: {tail_slot: 1}
          device: cpu
          num_cpus: 1
          threads: 1
          kv_cache_gib: 1
