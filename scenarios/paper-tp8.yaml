# The paper's TP8 set-up: Qwen3-235B-A22B on eight H200s, and its drafter on a ninth.
# It is charged our own Python's time; add `host: {round_s: 0, row_s: 0, drafted_row_s: 0}` for none.
version: 1
acceptance: 0.81  # gives `ordinary` an accepted length of 3.4, the middle of the paper's range
models:
  - name: qwen3-235b-a22b
    gpu: H200
    tensor_parallel: 8
    config:
      model_type: qwen3_moe
      vocab_size: 151936
      hidden_size: 4096
      intermediate_size: 12288
      moe_intermediate_size: 1536
      num_experts: 128
      num_experts_per_tok: 8
      num_hidden_layers: 94
      num_attention_heads: 64
      num_key_value_heads: 4
      head_dim: 128
      max_position_embeddings: 40960
  - name: qwen3-0.6b
    gpu: H200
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
pair:
  target: qwen3-235b-a22b
  drafter: qwen3-0.6b
  prompt_tokens: 4000
  answer_tokens: 1000
  concurrency: [1, 32, 64, 128]
  requests: 4  # or one wave, if that is more
  policies: [ordinary, parallel, hybrid]  # `auto` takes as long again to rehearse
  compression: [off, on]
