# SmolLM2 on two cores that the models take turns on. The profile is of an AMD EPYC (Zen 3).
# For your machine: spectre profile SOURCE SOURCE --json mine.json, and then --profile mine.json.
version: 1
profile: two-cores.profile.json
acceptance: 0.71  # from `spectre advise`, on answers to 67 Spec-Bench prompts
models:
  - {name: smollm2-1.7b, source: HuggingFaceTB/SmolLM2-1.7B-Instruct}
  - {name: smollm2-135m, source: HuggingFaceTB/SmolLM2-135M-Instruct}
pair:
  target: smollm2-1.7b
  drafter: smollm2-135m
  shares_cores: true
  prompt_tokens: 50
  answer_tokens: 32
  concurrency: [1, 4, 8]
  requests: 32
