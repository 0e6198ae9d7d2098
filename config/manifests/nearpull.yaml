# Generated from config/helm/nearpull by scripts/manifests.sh.
---
# Source: nearpull/templates/namespace.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: nearpull
  labels:
    pod-security.kubernetes.io/enforce: privileged
    pod-security.kubernetes.io/warn: privileged
  annotations:
    # The clean-up runs here after everything else is deleted.
    helm.sh/resource-policy: keep

---
# Source: nearpull/templates/priority.yaml
apiVersion: v1
kind: ResourceQuota
metadata:
  name: nearpull
  namespace: nearpull
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.3.0"
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}

---
# Source: nearpull/templates/daemonset.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nearpull
  namespace: nearpull
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.3.0"
---
# Source: nearpull/templates/guard.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nearpull-guard
  namespace: nearpull
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: guard
    app.kubernetes.io/version: "0.3.0"
---
# Source: nearpull/templates/view.yaml
# It has no rights and no pod. Its tokens only show the guard that their holder has the viewer's role.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nearpull-view
  namespace: nearpull
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: view
    app.kubernetes.io/version: "0.3.0"
automountServiceAccountToken: false
---
# Source: nearpull/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: nearpull
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/version: 0.3.0
  name: nearpull
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
# Source: nearpull/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  labels:
    app.kubernetes.io/component: guard
    app.kubernetes.io/instance: nearpull
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/version: 0.3.0
  name: nearpull-guard
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
# Source: nearpull/templates/view.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: nearpull-viewer
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: view
    app.kubernetes.io/version: "0.3.0"
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list]}

---
# Source: nearpull/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: nearpull
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/version: 0.3.0
  name: nearpull
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nearpull}
subjects:
  - {kind: ServiceAccount, name: nearpull, namespace: "nearpull"}
---
# Source: nearpull/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  labels:
    app.kubernetes.io/component: guard
    app.kubernetes.io/instance: nearpull
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/version: 0.3.0
  name: nearpull-guard
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: nearpull-guard}
subjects:
  - {kind: ServiceAccount, name: nearpull-guard, namespace: "nearpull"}
---
# Source: nearpull/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: nearpull
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/version: 0.3.0
  name: nearpull
  namespace: default
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
# Source: nearpull/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: nearpull
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/version: 0.3.0
  name: nearpull
  namespace: nearpull
rules:
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
# Source: nearpull/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: guard
    app.kubernetes.io/instance: nearpull
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/version: 0.3.0
  name: nearpull-guard
  namespace: default
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
# Source: nearpull/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  labels:
    app.kubernetes.io/component: guard
    app.kubernetes.io/instance: nearpull
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/version: 0.3.0
  name: nearpull-guard
  namespace: nearpull
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch], resourceNames: [nearpull-bypass]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, update], resourceNames: ["nearpull-peer"]}
---
# Source: nearpull/templates/view.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: nearpull-viewer
  namespace: nearpull
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: view
    app.kubernetes.io/version: "0.3.0"
rules:
  - {apiGroups: [""], resources: [pods, services], verbs: [list]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list]}
  - {apiGroups: [""], resources: [services/proxy], verbs: [get], resourceNames: ["https:nearpull-view:view"]}
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create], resourceNames: [nearpull-view]}
---
# Source: nearpull/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: nearpull
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/version: 0.3.0
  name: nearpull
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nearpull}
subjects:
  - {kind: ServiceAccount, name: nearpull, namespace: "nearpull"}
---
# Source: nearpull/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: node
    app.kubernetes.io/instance: nearpull
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/version: 0.3.0
  name: nearpull
  namespace: nearpull
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nearpull}
subjects:
  - {kind: ServiceAccount, name: nearpull, namespace: "nearpull"}
---
# Source: nearpull/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: guard
    app.kubernetes.io/instance: nearpull
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/version: 0.3.0
  name: nearpull-guard
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nearpull-guard}
subjects:
  - {kind: ServiceAccount, name: nearpull-guard, namespace: "nearpull"}
---
# Source: nearpull/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  labels:
    app.kubernetes.io/component: guard
    app.kubernetes.io/instance: nearpull
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/version: 0.3.0
  name: nearpull-guard
  namespace: nearpull
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: nearpull-guard}
subjects:
  - {kind: ServiceAccount, name: nearpull-guard, namespace: "nearpull"}

---
# Source: nearpull/templates/peers.yaml
# Only for its EndpointSlices, from which each agent learns the other nodes.
apiVersion: v1
kind: Service
metadata:
  name: nearpull-peers
  namespace: nearpull
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.3.0"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: node
---
# Source: nearpull/templates/peers.yaml
# Only for its EndpointSlice, from which each agent learns that the guard has started and made the peers' Secret.
apiVersion: v1
kind: Service
metadata:
  name: nearpull-guard
  namespace: nearpull
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: guard
    app.kubernetes.io/version: "0.3.0"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: guard

---
# Source: nearpull/templates/view.yaml
# The --cluster commands reach the guard here, through the API server's proxy.
apiVersion: v1
kind: Service
metadata:
  name: nearpull-view
  namespace: nearpull
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: view
    app.kubernetes.io/version: "0.3.0"
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: guard
  ports:
    - {name: view, port: 7443}
---
# Source: nearpull/templates/daemonset.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nearpull
  namespace: nearpull
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.3.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nearpull
      app.kubernetes.io/instance: "nearpull"
      app.kubernetes.io/component: node
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nearpull
        app.kubernetes.io/instance: "nearpull"
        app.kubernetes.io/component: node
        app.kubernetes.io/version: "0.3.0"
      annotations:
        kubectl.kubernetes.io/default-container: serve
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
      priorityClassName: "system-node-critical"
      serviceAccountName: nearpull
      automountServiceAccountToken: false
      containers:
        - name: agent
          image: "registry.example/nearpull:0.3.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - agent
            - --config=/etc/nearpull/config/nearpull.toml
            - --heartbeat=/run/agent/heartbeat
            - --prepare-for=65532
            - --prepared=/run/nearpull/hosts/.prepared
            - --guard-service=nearpull-guard
          env:
            - name: NEARPULL_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NEARPULL_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          startupProbe:
            exec: {command: [/nearpull, agent, --check, --heartbeat=/run/agent/heartbeat]}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 90
          livenessProbe:
            exec: {command: [/nearpull, agent, --check, --heartbeat=/run/agent/heartbeat]}
            periodSeconds: 30
            timeoutSeconds: 10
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
            - {name: hosts, mountPath: /run/nearpull/hosts}
            - {name: agent, mountPath: /run/agent}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
        - name: serve
          image: "registry.example/nearpull:0.3.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args: [serve, --config=/etc/nearpull/config/nearpull.toml, --wait-for=/run/nearpull/hosts/.prepared]
          env:
            - {name: NEARPULL_CONFIG, value: /etc/nearpull/config/nearpull.toml}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - {name: NEARPULL_PEERS_LISTEN, value: "[$(NODE_IP)]:7440"}
          startupProbe:
            exec: {command: ["/nearpull","probe","--config=/etc/nearpull/config/nearpull.toml"]}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            exec: {command: ["/nearpull","probe","--config=/etc/nearpull/config/nearpull.toml"]}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
            terminationGracePeriodSeconds: 1
          readinessProbe:
            httpGet: {host: 127.0.0.1, port: 7439, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {"requests":{"cpu":"50m","memory":"32Mi"}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/nearpull/config, readOnly: true}
            - {name: cache, mountPath: /var/lib/nearpull}
            - {name: hosts, mountPath: /run/nearpull/hosts, readOnly: true}
            - {name: serve-0, mountPath: "/etc/nearpull/peer", readOnly: true}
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
        - name: hosts
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        - name: serve-0
          secret:
            optional: true
            secretName: nearpull-peer
        - name: agent
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}

---
# Source: nearpull/templates/guard.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nearpull-guard
  namespace: nearpull
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: guard
    app.kubernetes.io/version: "0.3.0"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: nearpull
      app.kubernetes.io/instance: "nearpull"
      app.kubernetes.io/component: guard
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  minReadySeconds: 5
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nearpull
        app.kubernetes.io/instance: "nearpull"
        app.kubernetes.io/component: guard
        app.kubernetes.io/version: "0.3.0"
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "true"
    spec:
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      serviceAccountName: nearpull-guard
      nodeSelector: {"kubernetes.io/os":"linux"}
      tolerations:
        - {key: "startup-taint.cluster-autoscaler.kubernetes.io/nearpull", operator: Exists}
        - {key: "startup-taint.cluster-autoscaler.kubernetes.io/nearpull-warming", operator: Exists}
        - {"key":"CriticalAddonsOnly","operator":"Exists"}
        - {"key":"node-role.kubernetes.io/control-plane","operator":"Exists"}
      containers:
        - name: guard
          image: "registry.example/nearpull:0.3.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          args:
            - guard
            - --taint-key=startup-taint.cluster-autoscaler.kubernetes.io/nearpull
            - --taint-timeout=15m
            - --agent-wait=5m
            - --agent-lost-after=1m
            - --peer-secret=nearpull-peer
            - --view-listen=[$(POD_IP)]:7443
            - --view-account=nearpull-view
            - --peer-port=7440
          env:
            - name: NEARPULL_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          resources: {"requests":{"cpu":"5m","memory":"32Mi"}}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}

---
# Source: nearpull/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: nearpull
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.3.0"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: is-nearpull
      expression: request.userInfo.username in ['system:serviceaccount:nearpull:nearpull', 'system:serviceaccount:nearpull:nearpull-guard']
  variables:
    - {name: keys, expression: "[\"startup-taint.cluster-autoscaler.kubernetes.io/nearpull\",\"startup-taint.cluster-autoscaler.kubernetes.io/nearpull-warming\"]"}
    - {name: isAgent, expression: "request.userInfo.username == 'system:serviceaccount:nearpull:nearpull'"}
    - {name: new, expression: dyn(object)}
    - {name: old, expression: dyn(oldObject)}
    - {name: newTaints, expression: "object.spec.?taints.orValue([])"}
    - {name: oldTaints, expression: "oldObject.spec.?taints.orValue([])"}
  validations:
    - message: nearpull's agent may change only the node that its pod runs on
      expression: >-
        !variables.isAgent ||
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [request.name]
    - message: nearpull may not change a node's metadata
      expression: >-
        [variables.new.metadata, variables.old.metadata].all(m, m.all(k, k == 'managedFields' ||
          variables.new.metadata[?k] == variables.old.metadata[?k]))
    - message: nearpull may change nothing in a node's spec but taints
      expression: >-
        [variables.new.spec, variables.old.spec].all(m, m.all(k, k == 'taints' ||
          variables.new.spec[?k] == variables.old.spec[?k]))
    - message: nearpull may change only its own taints
      expression: >-
        variables.newTaints.filter(t, !(t.key in variables.keys)) ==
        variables.oldTaints.filter(t, !(t.key in variables.keys))
    - message: nearpull may only lift taints
      expression: >-
        variables.newTaints.all(t, t in variables.oldTaints)
    - message: nearpull may change nothing in a node's status but conditions
      expression: >-
        [variables.new.status, variables.old.status].all(m, m.all(k, k == 'conditions' ||
          variables.new.status[?k] == variables.old.status[?k]))
    - message: nearpull may change only the NearpullReady condition
      expression: >-
        object.status.?conditions.orValue([]).filter(c, c.type != 'NearpullReady') ==
        oldObject.status.?conditions.orValue([]).filter(c, c.type != 'NearpullReady')
---
# Source: nearpull/templates/admission.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: nearpull
  labels:
    app.kubernetes.io/name: nearpull
    app.kubernetes.io/instance: "nearpull"
    app.kubernetes.io/component: node
    app.kubernetes.io/version: "0.3.0"
spec:
  policyName: nearpull
  validationActions: [Deny]
