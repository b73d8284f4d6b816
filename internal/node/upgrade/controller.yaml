apiVersion: v1
kind: Namespace
metadata:
  name: "$NAMESPACE"
  # Its jobs replace a file on the host.
  labels: {pod-security.kubernetes.io/enforce: privileged}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: "$ACCOUNT", namespace: "$NAMESPACE"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: "prole:system-upgrade"}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects:
  - {kind: ServiceAccount, name: "$ACCOUNT", namespace: "$NAMESPACE"}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: system-upgrade-controller, namespace: "$NAMESPACE"}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {upgrade.cattle.io/controller: system-upgrade-controller}
  template:
    metadata:
      labels: {upgrade.cattle.io/controller: system-upgrade-controller}
    spec:
      serviceAccountName: "$ACCOUNT"
      nodeSelector: {node-role.kubernetes.io/control-plane: "true"}
      tolerations:
        - {key: CriticalAddonsOnly, operator: Exists}
        - {effect: NoSchedule, operator: Exists}
      containers:
        - name: controller
          image: "$IMAGE"
          env:
            - {name: SYSTEM_UPGRADE_CONTROLLER_NAME, value: system-upgrade-controller}
            - {name: SYSTEM_UPGRADE_CONTROLLER_NAMESPACE, value: "$NAMESPACE"}
            - {name: SYSTEM_UPGRADE_JOB_KUBECTL_IMAGE, value: "rancher/kubectl:v1.30.3"}
            - {name: SYSTEM_UPGRADE_JOB_ACTIVE_DEADLINE_SECONDS, value: "900"}
            - {name: SYSTEM_UPGRADE_JOB_BACKOFF_LIMIT, value: "20"}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
