# nearpull on a containerd node, with no API server. Set the image, and put this in the kubelet's staticPodPath.
apiVersion: v1
kind: Pod
metadata:
  name: nearpull
  namespace: kube-system
  annotations:
    kubectl.kubernetes.io/default-container: serve
    # A static pod cannot use a ConfigMap.
    nearpull/config: |
      [cache]
      dir = "/var/lib/nearpull"
      max_size = "20%"
      min_free = "20%"

      [runtime]
      kind = "containerd"
      host_root = "/host"
      mounted = ["/etc/containerd", "/etc/docker/certs.d"]
      hosts_dir = "/etc/containerd/certs.d"
      export_dir = "/run/nearpull/hosts"

      [upstream]
      hosts_dirs = ["/run/nearpull/hosts"]
spec:
  hostNetwork: true
  dnsPolicy: Default
  enableServiceLinks: false
  priorityClassName: system-node-critical
  priority: 2000001000
  securityContext:
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: agent
      image: &image registry.example/nearpull:0.3.0
      args: [agent, --prepare-for=65532, --prepared=/run/nearpull/hosts/.prepared]
      terminationMessagePolicy: FallbackToLogsOnError
      env: &env
        - {name: NEARPULL_CONFIG, value: /etc/nearpull/config/nearpull.toml}
      resources:
        requests: {cpu: 5m, memory: 16Mi}
      securityContext:
        runAsUser: 0
        runAsGroup: 0
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE]}
      volumeMounts:
        - {name: config, mountPath: /etc/nearpull/config, readOnly: true}
        - {name: cache, mountPath: /var/lib/nearpull}
        - {name: hosts, mountPath: /run/nearpull/hosts}
        - {name: host-containerd, mountPath: /host/etc/containerd, readOnly: true}
        - {name: host-docker, mountPath: /host/etc/docker/certs.d, readOnly: true}
        - {name: host-mirrors, mountPath: /host/etc/containerd/certs.d}
    - name: serve
      image: *image
      args: [serve, --wait-for=/run/nearpull/hosts/.prepared]
      terminationMessagePolicy: FallbackToLogsOnError
      env: *env
      livenessProbe:
        exec: {command: [/nearpull, probe]}
        timeoutSeconds: 10
        terminationGracePeriodSeconds: 1
      resources:
        requests: {cpu: 50m, memory: 32Mi}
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
  volumes:
    - name: config
      downwardAPI:
        items:
          - {path: nearpull.toml, fieldRef: {fieldPath: "metadata.annotations['nearpull/config']"}}
    - {name: cache, hostPath: {path: /var/lib/nearpull, type: DirectoryOrCreate}}
    - {name: hosts, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
    - {name: host-containerd, hostPath: {path: /etc/containerd, type: DirectoryOrCreate}}
    - {name: host-docker, hostPath: {path: /etc/docker/certs.d, type: DirectoryOrCreate}}
    - {name: host-mirrors, hostPath: {path: /etc/containerd/certs.d, type: DirectoryOrCreate}}
