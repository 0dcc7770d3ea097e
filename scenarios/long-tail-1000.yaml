# Ten minutes of 1,000 replicas: 200 of six Qwen3-32B heads, and one each of 800 small models.
# The heads get three quarters of the requests and may scale; the tails stay awake.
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
    replicas: {min: 106, max: 212, target_requests: 48}
  - {<<: *head, name: head-b, replicas: {min: 38, max: 76, target_requests: 48}}
  - {<<: *head, name: head-c, replicas: {min: 21, max: 42, target_requests: 48}}
  - {<<: *head, name: head-d, replicas: {min: 14, max: 28, target_requests: 48}}
  - {<<: *head, name: head-e, replicas: {min: 11, max: 22, target_requests: 48}}
  - {<<: *head, name: head-f, replicas: {min: 10, max: 20, target_requests: 48}}
  - &tail
    name: tail-1.7b
    copies: 200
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
    speculation: {policy: off}
  - <<: *tail
    name: tail-0.6b
    copies: 600
    config: {<<: *tail-shape, hidden_size: 1024, intermediate_size: 3072}
fleet:
  traffic:
    source: {rates: [190, 280, 190], duration_s: 600, prompt_tokens: 1000, answer_tokens: 1000}
    zipf: 1.5
  latency_target: {first_token_s: 2, per_token_s: 0.025}
  prices:
    head-a: &price {input: 0.5, output: 3}
    head-b: *price
    head-c: *price
    head-d: *price
    head-e: *price
    head-f: *price
    "*": {input: 0.05, output: 0.2}
  decision_period_s: 2
