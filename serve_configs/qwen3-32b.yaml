# Two GPUs of 80 GB or more: a GPU for each model, so that drafting overlaps verifying.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      version: 1
      models:
        - name: qwen3-32b
          source: Qwen/Qwen3-32B
          device: cuda
          num_gpus: 1
        - name: qwen3-0.6b
          source: Qwen/Qwen3-0.6B
          device: cuda
          num_gpus: 1
