# A synthetic pair on the emulated device: no weights, no GPU, and scripted text. Its pass stays
# flat for longer than any GPU's does, so it tests the software and describes no hardware.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      version: 1
      models:
        - name: target
          source: HuggingFaceTB/SmolLM2-135M-Instruct  # only for its tokenizer
          device: emulated
          emulate:
            pass_ms: {1: 20, 640: 24, 2048: 70}
            kv_tokens: 500000
          max_running_requests: 128
          max_queued_requests: 512
        - name: drafter
          source: HuggingFaceTB/SmolLM2-135M-Instruct
          device: emulated
          emulate:
            pass_ms: {1: 1.2, 256: 1.5, 2048: 6}
            kv_tokens: 500000
            acceptance: 0.8
