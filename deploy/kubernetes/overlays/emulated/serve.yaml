# Three Qwen3 models, each replica at the pace of an H200. Only a small tokenizer is downloaded.
proxy_location: HeadOnly
http_options: {host: 0.0.0.0, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      version: 1
      api_keys_env: SPECTRE_API_KEYS
      admin_keys_env: SPECTRE_ADMIN_KEYS
      channel_ports: [27600, 27699]
      resume_timeout_s: 600 # a request to a sleeping model may have to wait for a new pod
      models:
        - &model
          name: qwen3-32b
          source: HuggingFaceTB/SmolLM2-135M-Instruct
          replicas: {min: 1, max: 4, target_requests: 12, down_delay_s: 60}
          resources: {head_slot: 1}
          device: emulated
          num_cpus: 1
          emulate:
            gpu: H200
            config: &shape
              model_type: qwen3
              vocab_size: 151936
              hidden_size: 5120
              intermediate_size: 25600
              num_hidden_layers: 64
              num_attention_heads: 64
              num_key_value_heads: 8
              max_position_embeddings: 40960
        - &tail
          <<: *model
          name: qwen3-1.7b
          replicas: {min: 0, max: 3, down_delay_s: 60}
          resources: {tail_slot: 1}
          emulate:
            gpu: H200
            config: &tail-shape
              <<: *shape
              hidden_size: 2048
              intermediate_size: 6144
              num_hidden_layers: 28
              num_attention_heads: 16
              tie_word_embeddings: true
        - <<: *tail
          name: qwen3-0.6b
          emulate:
            gpu: H200
            config: {<<: *tail-shape, hidden_size: 1024, intermediate_size: 3072}
