# Ten minutes that two cores can run live. docs/study.md compares that with the simulation.
version: 1
fleet: small-fleet.yaml
traffic: {source: {start_s: 1200, duration_s: 600, sample: 0.7}, zipf: 2}
latency_target: {first_token_s: 2, per_token_s: 0.05, share: 0.9}
seeds: 1
start_s: 20
groups: {heads: "head-*"}
arms:
  - name: ours
  - name: no speculation
    set: {"head-*": {speculation.policy: off}}
