# For an overlay with a replica whose ranks are in several pods. Those in one pod use loopback.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [network-policy.yaml]
