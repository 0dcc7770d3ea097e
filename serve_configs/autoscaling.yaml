# A fleet that scales, for two cores: each replica has one.
# The delays are short so that an experiment takes minutes; leave them out in production.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      version: 1
      models:
        - name: smollm2-1.7b
          source: HuggingFaceTB/SmolLM2-1.7B-Instruct
          threads: 1
          max_model_len: 1024
          replicas: {min: 1, max: 2, target_requests: 2, up_delay_s: 10, down_delay_s: 30}
        - name: smollm2-135m
          source: HuggingFaceTB/SmolLM2-135M-Instruct
          threads: 1
          max_model_len: 1024
          replicas: {min: 0, max: 1, down_delay_s: 30}
