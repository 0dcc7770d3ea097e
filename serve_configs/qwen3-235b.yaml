# Nine GPUs: eight of 80 GB or more on one node for the target, and any other for the drafter.
# That usually takes two nodes, and so `serve deploy` on a cluster.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      version: 1
      models:
        - name: qwen3-235b-a22b
          source: Qwen/Qwen3-235B-A22B
          device: cuda
          tensor_parallel: 8
          num_gpus: 1
        - name: qwen3-0.6b
          source: Qwen/Qwen3-0.6B
          device: cuda
          num_gpus: 1
