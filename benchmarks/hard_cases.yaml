# Emulated pairs on which drafting gains little or nothing, for benchmarks.saturation --model NAME.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      models:
        - name: compute-bound
          <<: &emulated {source: HuggingFaceTB/SmolLM2-135M-Instruct, device: emulated}
          emulate: {pass_ms: {1: 20, 64: 21, 2048: 672}}
          speculation: {drafters: [good]}
        - name: full-pool
          <<: *emulated
          emulate: {pass_ms: {1: 20, 640: 24, 2048: 70}, kv_tokens: 64000}
          speculation: {drafters: [also-good]}
        - name: misled
          <<: *emulated
          emulate: {pass_ms: {1: 20, 640: 24, 2048: 70}}
          speculation: {drafters: [wrong]}
        - name: good
          <<: *emulated
          emulate: {pass_ms: &draft_ms {1: 1.2, 256: 1.5, 2048: 6}}
          speculation: {drafters: []}
        - name: also-good
          <<: *emulated
          emulate: {pass_ms: *draft_ms}
          speculation: {drafters: []}
        - name: wrong
          <<: *emulated
          emulate: {pass_ms: *draft_ms, acceptance: 0}
          speculation: {drafters: []}
