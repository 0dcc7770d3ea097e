applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      version: 1
      gpu_prices: {"*": 2}
      models:
        - name: head
          source: SOURCE
          device: emulated
          emulate: {pass_ms: {1: 20, 640: 24}}
          replicas: {min: 1, max: 2}
          latency_target: {first_token_s: 1, per_token_s: 0.05, share: 0.8}
        - {name: tail, source: SOURCE, device: emulated, emulate: {pass_ms: {1: 2, 640: 3}}}
