# The experiment's Job, made to run the study in ../overlays/emulated.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../experiment]
patches:
  - {path: job.yaml, target: {kind: Job}}
