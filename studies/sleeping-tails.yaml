# Tails are seldom asked, and could sleep. docs/autoscaling.md has the command and the result.
version: 1
fleet: long-tail-fleet.yaml
traffic: {source: {}, zipf: 5}
latency_target: {first_token_s: 2, per_token_s: 0.05, share: 0.9}
seeds: 5
groups: {heads: "head-*"}
arms:
  - name: ours
    sweep: &looser {"head-*": {latency_target.per_token_s: [0.05, 0.075]}}
  - name: no speculation
    set: {"head-*": {speculation.policy: off}}
    sweep: *looser
  - name: stock scaling
    set: {"*": {replicas.policy: stock}}
    sweep: {"head-*": {replicas.target_requests: [10, 12, 16, 24]}}
  - name: stock scaling, no speculation
    set: {"*": {replicas.policy: stock}, "head-*": {speculation.policy: off}}
    sweep: {"head-*": {replicas.target_requests: [16, 24, 32]}}
