# Takes requests on pods of their own, and none on the Ray head. The overlay's serve.yaml must put
# its gateways there, as overlays/gpu/serve.yaml does.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [network-policy.yaml, disruption-budget.yaml]
patches:
  - {path: group.yaml, target: {kind: RayService}}
