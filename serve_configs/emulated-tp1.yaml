# The paper's TP1 set-up, emulated: Qwen3-32B on one H200, and its drafter on another.
# It needs no GPU, downloads only a small tokenizer, and answers with scripted text.
http_options: {host: 127.0.0.1, port: 8000}
applications:
  - name: fleet
    import_path: spectre_ray:build_fleet
    args:
      version: 1
      models:
        - name: qwen3-32b
          source: HuggingFaceTB/SmolLM2-135M-Instruct  # only for its tokenizer
          device: emulated
          max_queued_requests: 512
          speculation: {compression: on}  # as in the paper
          emulate:
            gpu: H200
            config:
              model_type: qwen3
              vocab_size: 151936
              hidden_size: 5120
              intermediate_size: 25600
              num_hidden_layers: 64
              num_attention_heads: 64
              num_key_value_heads: 8
              max_position_embeddings: 40960
        - name: qwen3-0.6b
          source: HuggingFaceTB/SmolLM2-135M-Instruct
          device: emulated
          emulate:
            gpu: H200
            acceptance: 0.81  # gives `ordinary` an accepted length of 3.4, as in the paper
            config:
              model_type: qwen3
              vocab_size: 151936
              hidden_size: 1024
              intermediate_size: 3072
              num_hidden_layers: 28
              num_attention_heads: 16
              num_key_value_heads: 8
              max_position_embeddings: 40960
              tie_word_embeddings: true
