version: 1
fleet: study_1_fleet.yaml
traffic:
  source: {rates: [2], duration_s: 5, prompt_tokens: 20, answer_tokens: 20}
  models: ["h*", tail]
  zipf: 2
  seed: 7
latency_target: {first_token_s: 1, per_token_s: 0.05, share: 0.8}
seeds: 1
groups: {heads: "h*"}
prices: {head: {output: 3, input: 1}}
gpus: 4
start_s: {"*": 2, tail: 1}
host: {round_s: 0.001}
acceptance: 0.7
arms:
  - name: plain
    set: {"*": {speculation.policy: off}}
    sweep: {head: {replicas.max: [1, 2]}}
    placement: default
