keys:
  - name: search
    secrets: [search-old-0123456789, search-new-0123456789]
    priority: high
    models: [smollm2-1.7b, support-bot]
  - name: nightly-evals
    secrets: evals-0123456789abcdef
    priority: low
  - name: on-call
    secrets: [admin-0123456789abcdef]
    admin: true
version: 1
