apiVersion: upgrade.cattle.io/v1
kind: Plan
metadata: {name: prole-servers, namespace: "$NAMESPACE"}
spec:
  version: "$VERSION"
  concurrency: 1
  cordon: true
  serviceAccountName: "$ACCOUNT"
  tolerations: [{operator: Exists}]
  nodeSelector:
    matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
  upgrade: {image: rancher/k3s-upgrade}
---
apiVersion: upgrade.cattle.io/v1
kind: Plan
metadata: {name: prole-agents, namespace: "$NAMESPACE"}
spec:
  version: "$VERSION"
  concurrency: 1
  cordon: true
  serviceAccountName: "$ACCOUNT"
  tolerations: [{operator: Exists}]
  nodeSelector:
    matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: DoesNotExist}]
  # This waits until the servers' Plan is done.
  prepare: {image: rancher/k3s-upgrade, args: [prepare, prole-servers]}
  upgrade: {image: rancher/k3s-upgrade}
