# A part of long-tail-fleet.yaml that two cores can emulate, with delays short enough that it
# scales within ten minutes.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      version: 1
      models:  # most popular first
        - &head
          name: head-1
          source: HuggingFaceTB/SmolLM2-135M-Instruct  # only for its tokenizer
          device: emulated
          emulate:
            gpu: H100
            config: &qwen3-32b
              model_type: qwen3
              vocab_size: 151936
              hidden_size: 5120
              intermediate_size: 25600
              num_hidden_layers: 64
              num_attention_heads: 64
              num_key_value_heads: 8
              head_dim: 128
              max_position_embeddings: 40960
          replicas: {min: 1, initial: 3, max: 4, down_delay_s: 60}
          latency_target: {first_token_s: 2, per_token_s: 0.05}
          stream_interval_s: 1  # or chunks alone would fill a core
        - &tail
          name: tail-1
          source: HuggingFaceTB/SmolLM2-135M-Instruct
          device: emulated
          emulate:
            gpu: H100
            acceptance: 0.75
            config: &qwen3-0-6b
              <<: *qwen3-32b
              hidden_size: 1024
              intermediate_size: 3072
              num_hidden_layers: 28
              num_attention_heads: 16
              tie_word_embeddings: true
          replicas: {min: 0, initial: 1, max: 1, down_delay_s: 60}
          speculation: {policy: off}
          stream_interval_s: 1
        - <<: *tail
          name: tail-2
          emulate:  # Qwen3-1.7B
            gpu: H100
            acceptance: 0.75
            config: {<<: *qwen3-0-6b, hidden_size: 2048, intermediate_size: 6144}
