# The usual three arms: the fleet as it is, with stock scaling, and without speculation.
version: 1
fleet: serve.yaml
traffic:
  source: {rates: [1, 8, 8, 1], duration_s: 600, prompt_tokens: 512, answer_tokens: 256}
  models: [qwen3-32b, qwen3-1.7b, qwen3-0.6b] # most popular first
  zipf: 1.5
latency_target: {first_token_s: 2, per_token_s: 0.03}
seeds: 3
