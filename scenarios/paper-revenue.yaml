# The paper's economics: a saturated Qwen3-32B, beside a Qwen3-0.6B with 8 requests/s of its own.
# The head refuses what it cannot take, so its revenue is its throughput. The prices are examples.
version: 1
acceptance: 0.81  # gives `ordinary` an accepted length of 3.4, the middle of the paper's range
models:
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
  - name: qwen3-32b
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
    max_running_requests: 32
    max_queued_requests: 8
fleet:
  traffic:
    source: {rates: [12], duration_s: 300, prompt_tokens: 1000, answer_tokens: 1000}
    zipf: 1  # two thirds go to the first model
  latency_target: {first_token_s: 10, per_token_s: 0.05}
  prices:
    qwen3-32b: {output: 3}
    qwen3-0.6b: {output: 0.1}
