# A core for each model, so that the drafter works while the target verifies.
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
          speculation: {policy: hybrid, gamma: 5}
        - name: smollm2-135m
          source: HuggingFaceTB/SmolLM2-135M-Instruct
          threads: 1
          stream_interval_s: 0.1  # a chunk for each of its tokens would eat into the target's core
