# Each target is named for its threads and its drafter's.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      models:
        - &target
          name: 2+2
          source: HuggingFaceTB/SmolLM2-1.7B-Instruct
          max_model_len: 1024
          threads: 2
          speculation: {drafters: [tail-a]}
        - {<<: *target, name: 2+1, speculation: {drafters: [tail-b]}}
        - {<<: *target, name: 1+1, threads: 1, speculation: {drafters: [tail-c]}}
        - {name: tail-a, source: &tail HuggingFaceTB/SmolLM2-135M-Instruct, threads: 2}
        - {name: tail-b, source: *tail, threads: 1}
        - {name: tail-c, source: *tail, threads: 1}
