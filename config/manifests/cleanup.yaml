# Generated from config/helm/nearpull by scripts/manifests.sh.
---
# Source: nearpull/templates/cleanup.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: nearpull
  name: nearpull-cleanup
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: cleanup
    app.kubernetes.io/version: "0.3.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
---
# Source: nearpull/templates/cleanup.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nearpull-cleanup
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: cleanup
    app.kubernetes.io/version: "0.3.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
# Source: nearpull/templates/cleanup.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: nearpull-cleanup
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: cleanup
    app.kubernetes.io/version: "0.3.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nearpull-cleanup}
subjects:
  - {kind: ServiceAccount, name: nearpull-cleanup, namespace: nearpull}
---
# Source: nearpull/templates/cleanup.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: nearpull
  name: nearpull-cleanup
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: cleanup
    app.kubernetes.io/version: "0.3.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get, patch], resourceNames: [nearpull-cleanup]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, delete], resourceNames: ["nearpull-peer"]}
---
# Source: nearpull/templates/cleanup.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: nearpull
  name: nearpull-cleanup
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: cleanup
    app.kubernetes.io/version: "0.3.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nearpull-cleanup}
subjects:
  - {kind: ServiceAccount, name: nearpull-cleanup, namespace: nearpull}
---
# Source: nearpull/templates/cleanup.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  namespace: nearpull
  name: nearpull-cleanup
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: cleanup
    app.kubernetes.io/version: "0.3.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nearpull
      app.kubernetes.io/instance: "nearpull"
      app.kubernetes.io/component: cleanup
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nearpull
        app.kubernetes.io/instance: "nearpull"
        app.kubernetes.io/component: cleanup
        app.kubernetes.io/version: "0.3.0"
      annotations:
        nearpull/config: |
          listen = ["127.0.0.1:7439", "[::1]:7439"]
          [agent]
            peer_service = "nearpull-peers"
            taint_key = "startup-taint.cluster-autoscaler.kubernetes.io/nearpull"
            taint_stall_timeout = "2m"
            taint_timeout = "15m"
            taint_while_warming = false
            warm_namespaces = []
            warm_refresh = "5m"
          [cache]
            dir = "/var/lib/nearpull"
            max_size = "20%"
            min_free = "20%"
          [peers]
            private = true
            tls_dir = "/etc/nearpull/peer"
          [runtime]
            export_dir = "/run/nearpull/hosts"
            host_root = "/host"
            hosts_dir = "/etc/containerd/certs.d"
            kind = "containerd"
            mounted = ["/etc/containerd", "/etc/docker/certs.d", "/etc/containerd/certs.d"]
          [upstream]
            hosts_dirs = ["/run/nearpull/hosts"]
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations: [{"operator":"Exists"}]
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      initContainers:
        - name: uninstall
          image: "registry.example/nearpull:0.3.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [uninstall, --config=/etc/nearpull/config/nearpull.toml, --purge]
          resources: {"requests":{"cpu":"5m","memory":"16Mi"}}
          securityContext:
            runAsUser: 0
            runAsGroup: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: ["CHOWN","DAC_OVERRIDE"]}
          volumeMounts:
            - {name: config, mountPath: /etc/nearpull/config, readOnly: true}
            - {name: cache, mountPath: /var/lib/nearpull}
            - {name: host-0, mountPath: "/host/etc/containerd", readOnly: true}
            - {name: host-1, mountPath: "/host/etc/docker/certs.d", readOnly: true}
            - {name: host-mirrors, mountPath: "/host/etc/containerd/certs.d"}
            - {name: host-writable-0, mountPath: "/host/etc/containerd/certs.d:"}
      containers:
        - name: done
          image: "registry.example/nearpull:0.3.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [pod, idle]
          resources: {"requests":{"cpu":"5m","memory":"16Mi"}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: config
          downwardAPI:
            items:
              - {path: nearpull.toml, fieldRef: {fieldPath: "metadata.annotations['nearpull/config']"}}
        - name: cache
          hostPath: {path: "/var/lib/nearpull", type: DirectoryOrCreate}
        - name: host-0
          hostPath: {path: "/etc/containerd", type: DirectoryOrCreate}
        - name: host-1
          hostPath: {path: "/etc/docker/certs.d", type: DirectoryOrCreate}
        - name: host-mirrors
          hostPath: {path: "/etc/containerd/certs.d", type: DirectoryOrCreate}
        - name: host-writable-0
          hostPath: {path: "/etc/containerd/certs.d:", type: DirectoryOrCreate}
---
# Source: nearpull/templates/cleanup.yaml
apiVersion: batch/v1
kind: Job
metadata:
  namespace: nearpull
  name: nearpull-cleanup
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: cleanup
    app.kubernetes.io/version: "0.3.0"
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
    helm.sh/hook-weight: "1"
    helm.sh/hook-output-log-policy: hook-succeeded,hook-failed
spec:
  backoffLimit: 2
  activeDeadlineSeconds: 210
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nearpull
        app.kubernetes.io/instance: "nearpull"
        app.kubernetes.io/component: cleanup-wait
        app.kubernetes.io/version: "0.3.0"
      annotations:
        nearpull/config: |
          listen = ["127.0.0.1:7439", "[::1]:7439"]
          [agent]
            peer_service = "nearpull-peers"
            taint_key = "startup-taint.cluster-autoscaler.kubernetes.io/nearpull"
            taint_stall_timeout = "2m"
            taint_timeout = "15m"
            taint_while_warming = false
            warm_namespaces = []
            warm_refresh = "5m"
          [cache]
            dir = "/var/lib/nearpull"
            max_size = "20%"
            min_free = "20%"
          [peers]
            private = true
            tls_dir = "/etc/nearpull/peer"
          [runtime]
            export_dir = "/run/nearpull/hosts"
            host_root = "/host"
            hosts_dir = "/etc/containerd/certs.d"
            kind = "containerd"
            mounted = ["/etc/containerd", "/etc/docker/certs.d", "/etc/containerd/certs.d"]
          [upstream]
            hosts_dirs = ["/run/nearpull/hosts"]
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations:
        - {key: "startup-taint.cluster-autoscaler.kubernetes.io/nearpull", operator: Exists}
        - {key: "startup-taint.cluster-autoscaler.kubernetes.io/nearpull-warming", operator: Exists}
        - {"key":"CriticalAddonsOnly","operator":"Exists"}
        - {"key":"node-role.kubernetes.io/control-plane","operator":"Exists"}
      restartPolicy: Never
      serviceAccountName: nearpull-cleanup
      containers:
        - name: wait
          image: "registry.example/nearpull:0.3.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - cleanup
            - --config=/etc/nearpull/config/nearpull.toml
            - --daemonset=nearpull-cleanup
            - --secret=nearpull-peer
            - --timeout=90s
          env:
            - name: NEARPULL_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          resources: {"requests":{"cpu":"5m","memory":"16Mi"}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/nearpull/config, readOnly: true}
      volumes:
        - name: config
          downwardAPI:
            items:
              - {path: nearpull.toml, fieldRef: {fieldPath: "metadata.annotations['nearpull/config']"}}


