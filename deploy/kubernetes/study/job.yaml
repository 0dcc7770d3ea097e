- {op: replace, path: /metadata/name, value: spectre-study}
# Not the fleet's own label, which would open all of Ray's ports to it.
- op: add
  path: /spec/template/metadata/labels
  value: {app.kubernetes.io/instance: spectre-study}
- {op: replace, path: /spec/template/spec/containers/0/name, value: study}
- {op: replace, path: /spec/template/spec/containers/0/command, value: [spectre, study]}
- op: replace
  path: /spec/template/spec/containers/0/args
  value:
    - /study/study.yaml
    - --live
    - --url=http://spectre-serve-svc:8000
    - --address=http://spectre-head-svc:8265
    - --api-key-env=EXPERIMENT_KEY
    - --out=/reports/$(RUN)
- op: add
  path: /spec/template/spec/containers/0/env/-
  value: {name: RAY_AUTH_MODE, value: token}
- op: add
  path: /spec/template/spec/containers/0/env/-
  value:
    name: RAY_AUTH_TOKEN
    valueFrom:
      secretKeyRef: {name: spectre-ray-token, key: auth_token}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: study, mountPath: /study}
- op: add
  path: /spec/template/spec/volumes/-
  value: {name: study, configMap: {name: serve-config}}
# It reads the models' small files before it deploys them.
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: cache, mountPath: /cache}
- op: add
  path: /spec/template/spec/volumes/-
  value: {name: cache, persistentVolumeClaim: {claimName: spectre-cache}}
