http_options:
  host: 127.0.0.1
applications:
- name: fleet
  import_path: spectre_ray:build_gateway
  args:
    version: 1
    gateways: 2
  deployments: []
- name: fleet:m
  route_prefix: null
  import_path: spectre_ray:build_model
  args:
    version: 1
    fleet: fleet
    model:
      name: m
      source: SOURCE
      device: emulated
      emulate:
        pass_ms:
          '1': 2.0
          '64': 3.0
  deployments:
  - name: model:m
    user_config:
      stream_interval_s: 0.0
      speculation:
        policy: auto
        gamma: 3
        verification: shared_noise
        compression: auto
        breaker_misses: 3
        breaker_rounds: 100
        drafters: null
      drafting:
        fairness_steps: 10
        max_step_s: 0.05
        session_idle_s: 30.0
        max_own_requests: 3.0
        max_targets: 4
        targets: null
    autoscaling_config:
      min_replicas: 1
      max_replicas: 2
      initial_replicas: null
      target_ongoing_requests: 32.0
      upscale_delay_s: 15
      downscale_delay_s: 300
      look_back_period_s: 10.0
      metrics_interval_s: 2.5
      policy:
        policy_function: spectre_ray.deployments.autoscaling:LendingAwarePolicy
        policy_kwargs:
          model: m
          fleet: fleet
