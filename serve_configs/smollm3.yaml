# A model that thinks and calls tools, with a drafter of another family. Their vocabularies differ,
# so the drafts go through text. It needs about 10 GiB.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      version: 1
      models:
        - name: smollm3
          source: HuggingFaceTB/SmolLM3-3B
        - name: smollm2-135m
          source: HuggingFaceTB/SmolLM2-135M-Instruct
