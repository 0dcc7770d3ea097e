http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      models:
        - name: whole
          source: HuggingFaceTB/SmolLM2-1.7B-Instruct
          max_model_len: 4096
          speculation: {policy: ordinary, compression: off}
        - name: compressed
          source: HuggingFaceTB/SmolLM2-1.7B-Instruct
          max_model_len: 4096
          speculation: {policy: ordinary, compression: on}
        - {name: tail, source: HuggingFaceTB/SmolLM2-135M-Instruct, replicas: 2}
