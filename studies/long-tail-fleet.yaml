# Two Qwen3-32B heads and eighteen small tails, each replica on an emulated H100 of its own.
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
          replicas: {min: 1, initial: 4, max: 16}
          latency_target: {first_token_s: 2, per_token_s: 0.05}
        - {<<: *head, name: head-2, replicas: {min: 1, initial: 2, max: 16}}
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
          replicas: {min: 0, max: 4}
          speculation: {policy: off}
        - &larger-tail
          <<: *tail
          name: tail-2
          emulate:  # Qwen3-1.7B
            gpu: H100
            acceptance: 0.75
            config: {<<: *qwen3-0-6b, hidden_size: 2048, intermediate_size: 6144}
        - {<<: *tail, name: tail-3}
        - {<<: *larger-tail, name: tail-4}
        - {<<: *tail, name: tail-5}
        - {<<: *larger-tail, name: tail-6}
        - {<<: *tail, name: tail-7}
        - {<<: *larger-tail, name: tail-8}
        - {<<: *tail, name: tail-9}
        - {<<: *larger-tail, name: tail-10}
        - {<<: *tail, name: tail-11}
        - {<<: *larger-tail, name: tail-12}
        - {<<: *tail, name: tail-13}
        - {<<: *larger-tail, name: tail-14}
        - {<<: *tail, name: tail-15}
        - {<<: *larger-tail, name: tail-16}
        - {<<: *tail, name: tail-17}
        - {<<: *larger-tail, name: tail-18}
