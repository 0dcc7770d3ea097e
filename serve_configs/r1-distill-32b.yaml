# Two GPUs of 80 GB or more: a GPU for each model, so that drafting overlaps verifying.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      version: 1
      models:
        - name: r1-distill-32b
          source: deepseek-ai/DeepSeek-R1-Distill-Qwen-32B
          device: cuda
          num_gpus: 1
        - name: r1-distill-1.5b
          source: deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B
          device: cuda
          num_gpus: 1
