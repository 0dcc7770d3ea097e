# Apart from the overlays, because it needs the Prometheus Operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: spectre
resources: [podmonitor.yaml, prometheusrule.yaml]
