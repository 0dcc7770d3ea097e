# The default pair, with an int8 target.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      models:
        - {name: smollm2-1.7b, source: HuggingFaceTB/SmolLM2-1.7B-Instruct, quantization: int8}
        - {name: smollm2-135m, source: HuggingFaceTB/SmolLM2-135M-Instruct}
