apiVersion: v1
kind: Namespace
metadata:
  name: rollfarm
  # For the workers, which make sandboxes.
  labels: {pod-security.kubernetes.io/enforce: privileged}
