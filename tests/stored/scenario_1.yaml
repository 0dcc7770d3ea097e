version: 1
profile: profile_1.json
acceptance: 0.75
host: {round_s: 0.001}
models:
  - {name: head, pass_ms: {1: 80, 4096: 400}, replicas: {min: 1, max: 2}, start_s: 5}
  - {name: tail, source: small, copies: 2, speculation: {policy: off}}
pair:
  target: head
  drafter: tail-1
  prompt_tokens: 8
  answer_tokens: 16
  policies: ordinary
  requests: 2
fleet:
  traffic:
    source:
      rates: [1, 2]
      duration_s: 4
      bursts: [{at_s: 1, duration_s: 1, rate: 2}]
      prompt_tokens: 10
      answer_tokens: 12
    models: [head, tail]
    zipf: 2
  latency_target: {first_token_s: 1, per_token_s: 0.1, share: 0.8}
  prices: {head: {input: 1, output: 3}, "*": {output: 0.5}}
  arms: lending
