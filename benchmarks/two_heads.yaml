http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      models:
        - {name: head-a, source: HuggingFaceTB/SmolLM2-360M-Instruct, threads: 1}
        - {name: head-b, source: HuggingFaceTB/SmolLM2-360M-Instruct, threads: 1}
        - {name: tail, source: HuggingFaceTB/SmolLM2-135M-Instruct, threads: 1, replicas: 2}
