# Every tail has users. Give it a trace: docs/autoscaling.md has the command and the result.
version: 1
fleet: long-tail-fleet.yaml
traffic: {source: {time_scale: 0.5}, zipf: 1.5}
latency_target: {first_token_s: 2, per_token_s: 0.05, share: 0.9}
seeds: 5
groups: {heads: "head-*"}
arms:
  - name: ours
    set: &awake {"tail-*": {replicas.initial: 1}}
    sweep: &looser {"head-*": {latency_target.per_token_s: [0.05, 0.075, 0.1]}}
  - name: no speculation
    set: {<<: *awake, "head-*": {speculation.policy: off}}
    sweep: *looser
  - name: stock scaling
    set: {<<: *awake, "*": {replicas.policy: stock}}
    sweep: {"head-*": {replicas.target_requests: [8, 12, 16, 24]}}
  - name: stock scaling, no speculation
    set: {<<: *awake, "*": {replicas.policy: stock}, "head-*": {speculation.policy: off}}
    sweep: {"head-*": {replicas.target_requests: [16, 24, 32]}}
