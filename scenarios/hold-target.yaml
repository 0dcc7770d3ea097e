# What it costs to hold a latency target, with two Qwen3-32B heads and twelve tails that may sleep.
# The prices are examples.
version: 1
acceptance: 0.75
models:  # most popular first
  - &head
    name: head-a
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
    start_s: 90
    replicas: 12
  - {<<: *head, name: head-b, replicas: 4}
  - &tail
    name: tail-1.7b
    copies: 2
    gpu: H200
    config: &tail-shape
      model_type: qwen3
      vocab_size: 151936
      hidden_size: 2048
      intermediate_size: 6144
      num_hidden_layers: 28
      num_attention_heads: 16
      num_key_value_heads: 8
      max_position_embeddings: 40960
      tie_word_embeddings: true
    start_s: 20
    replicas: {min: 0, initial: 1, max: 4, down_delay_s: 60}
    speculation: {policy: off}
  - <<: *tail
    name: tail-0.6b
    copies: 10
    config: {<<: *tail-shape, hidden_size: 1024, intermediate_size: 3072}
fleet:
  traffic:
    source: {rates: [15], duration_s: 600, prompt_tokens: 1000, answer_tokens: 500}
    zipf: 2
  latency_target: {first_token_s: 2, per_token_s: 0.025, share: 0.9}
  prices:
    head-a: &price {input: 0.5, output: 3}
    head-b: *price
    "*": {input: 0.05, output: 0.2}
  hold: true
