apiVersion: v1
kind: Namespace
metadata:
  name: spectre
  labels:
    pod-security.kubernetes.io/enforce: restricted
