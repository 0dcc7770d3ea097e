# With `threads` left out, each model uses every core, and they take turns. On two cores that
# measures fastest: see docs/performance.md.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      version: 1
      models:
        - name: smollm2-1.7b
          source: HuggingFaceTB/SmolLM2-1.7B-Instruct
        - name: smollm2-360m
          source: HuggingFaceTB/SmolLM2-360M-Instruct
        - name: smollm2-135m
          source: HuggingFaceTB/SmolLM2-135M-Instruct
