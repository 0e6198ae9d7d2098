# nearpull's own image, which nodes pull directly.
image:
  # Where you pushed the image built from the Dockerfile. A released chart names its own.
  repository: registry.example/nearpull
  # The tag, which may end in a digest. Empty means the chart's appVersion.
  tag: ""
  # When the kubelet pulls it.
  pullPolicy: IfNotPresent
  # The names of Secrets with which the kubelet pulls it.
  pullSecrets: []

# The loopback port on which the runtime reaches nearpull.
port: 7439

# The cache directory on each node (docs/requirements.md).
cache:
  # A directory on the node that holds nothing else. `helm uninstall` empties it.
  hostPath: /var/lib/nearpull
  # The most that the cache may hold, as a size or a share of that disk.
  maxSize: 20%
  # The cache shrinks to keep this much of the disk free. Keep it above the kubelet's thresholds of 15%.
  minFree: 20%

# What a node may use (docs/limits.md).
limits:
  # Bytes a second for all that a node downloads from registries, mirrors and the bucket, such as 50MiB. Empty means no limit.
  bandwidth: ""

# The container runtime, and how nearpull becomes its mirror (docs/runtimes.md).
runtime:
  # containerd, crio, or external where the platform owns the runtime's configuration.
  kind: containerd
  # containerd's config_path. It is the only directory of the runtime that nearpull writes to.
  hostsDir: /etc/containerd/certs.d
  # With kind: external, mount hostsDir read-only, so that nearpull uses the platform's mirrors and certificates.
  readHostsDir: false
  # More of the node's directories to read: for imports of config.toml, or certificates that a hosts.toml names.
  # A name that ends in .toml, .crt, .cert, .pem or .key is a single file, which must exist.
  readOnlyPaths: []
  # CRI-O has no catch-all: the registries to mirror. Empty means the well-known public ones.
  registries: []
  # Registries that never go through nearpull, such as the one that holds the CNI's images.
  direct: []

# Unpack images while they download (docs/unpacking.md). The agent gets the runtime's socket and its layers, which
# makes it root on the node.
unpack:
  # Turns unpacking on.
  enabled: false
  # With runtime.kind crio it takes this too, since the agent then gets other mounts and capabilities.
  crio: false
  # The runtime's socket. Defaults to warm.runtimeSocket, and else to the runtime's own default.
  socket: ""
  # The overlayfs snapshotter's directory, exactly as containerd spells it. For CRI-O, its storage root if that is not the usual one.
  snapshotDir: /var/lib/containerd/io.containerd.snapshotter.v1.overlayfs
  # Threads for all layers together. 0 chooses by the number of cores.
  threads: 0
  # Unpacking stops before it leaves that disk with less.
  minFree: 5%
  # The agent's resources, in place of agentResources. On a busy node the CPU request decides how fast images are unpacked.
  resources:
    # What the agent requests.
    requests: {cpu: 250m, memory: 64Mi}

# Fetch pods' images before the kubelet asks for them (docs/prefetch.md).
prefetch:
  # Turns prefetch on, and lets the agent list and watch pods in every namespace.
  enabled: false
  # How long a new node also fetches for unscheduled pods that it would admit; 0s turns that off.
  guessFor: 5m
  # The compressed size of all that a node may fetch for unscheduled pods, and for Deployments that are rolling out.
  guessBudget: 10GiB
  # When a DaemonSet, StatefulSet or Deployment changes, fetch its new images on the nodes that run its old pods. The
  # guard may then read those workloads in every namespace, and write one ConfigMap. It needs guard.enabled.
  rollouts: false
  # Keys of taints that are lifted as a node starts, besides the well-known ones.
  startupTaints: []
  # Names of pull secrets with which private images may be fetched ahead, such as [regcred]. The agent may then read
  # Secrets of those names in every namespace (docs/private-registries.md).
  pullSecrets: []
  # Images are unpacked ahead of their pulls only while containerd's disk has this much free.
  minFree: 20%

# Images that nodes fetch in advance (docs/warming.md).
warm:
  # Images to keep on every node. Other warm lists are ConfigMaps labelled nearpull/warm=true.
  images: []
  # Namespaces to read such lists from, besides this one. Each must exist.
  namespaces: []
  # How often tags are resolved again.
  refresh: 5m
  # Also pull them into the runtime, so that they are unpacked before their pods arrive.
  runtime: false
  # The runtime's CRI socket, if it is not where containerd or CRI-O put it by default.
  runtimeSocket: ""

# The optional taint that keeps pods off a new node until nearpull is ready there (docs/warming.md).
taint:
  # The startup taint that your node pools carry.
  key: startup-taint.cluster-autoscaler.kubernetes.io/nearpull
  # It is removed after this long without progress.
  stallTimeout: 2m
  # It is removed at the latest after this long in all.
  timeout: 15m
  # For node pools that cannot carry a taint: the agent taints a new, empty node itself while it warms.
  whileWarming: false

# Nodes share downloads, over mutual TLS on this port of each node's address.
peers:
  # Turns sharing on, and opens the port.
  enabled: true
  # The port. Allow it between nodes.
  port: 7440
  # false keeps private images on the node that pulled them.
  private: true
  # While a registry is down, take a peer's word for what a tag meant, which lets one node decide a tag for others.
  tagsInOutage: false
  # Bytes a second for all that a node sends to its peers, such as 100MiB. Empty means no limit.
  bandwidth: ""
  # The Secret with the peers' certificate. The guard creates and renews it, unless you have created it.
  secretName: nearpull-peer

# Images that keep starting after their registry has deleted them (docs/outages.md).
keep:
  # The repositories to keep, such as docker.io/bitnami/*, where * in the path spans slashes.
  images: []
  # Also serve kept private images, to pods whose pull secret the registry has accepted in the last seven days.
  private: false

# Object storage that keeps images when no node has them (docs/bucket.md). Whoever can write to it chooses which
# images run while a registry is down.
bucket:
  # s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX. Empty means no bucket.
  url: ""
  # The address of a store that is compatible with S3.
  endpoint: ""
  # The region of an S3 bucket.
  region: ""
  # Also upload private images.
  private: false
  # A Secret in this namespace whose keys are variables such as AWS_ACCESS_KEY_ID.
  secret: ""
  # Annotations for the ServiceAccount of nearpull's pods, to give them a workload identity.
  serviceAccountAnnotations: {}

# One pod in the cluster. It removes the taint where an agent fails to, and renews the peers' certificate.
guard:
  # Runs the guard.
  enabled: true
  # How long a tainted node may wait for its agent's first report.
  agentWait: 5m
  # How long a node may be without a running agent before its NearpullReady condition turns Unknown.
  agentLostAfter: 1m
  # The guard's resources.
  resources:
    # What the guard requests.
    requests: {cpu: 5m, memory: 32Mi}
  # The nodes on which the guard may run.
  nodeSelector: {kubernetes.io/os: linux}
  # The taints that the guard tolerates, besides nearpull's own.
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists}

# The --cluster commands and `kubectl nearpull` (docs/operating.md).
clusterView:
  # The guard answers the commands, and asks the nodes on their peer port. It needs guard.enabled and peers.enabled.
  enabled: true
  # The port on the guard's node at which the API server reaches the guard.
  port: 7443
  # The users, groups and service accounts that get the read-only role, written as the subjects of a RoleBinding.
  viewers: []
  # Let the guard write one ConfigMap, so that the totals of nodes that have left survive its restarts.
  keepTotals: false

# Confine each agent to its own Node's taint and condition. Left out before Kubernetes 1.30.
admissionPolicy:
  # Installs the ValidatingAdmissionPolicy.
  enabled: true

# A Service for Docker and BuildKit inside pods: plain HTTP on each node's address.
pods:
  # Opens the port, and creates the Service.
  enabled: false
  # The port on each node's address.
  port: 7441
  # The registries or repository patterns that pods may pull from.
  registries: [docker.io]
  # The networks that may connect, such as the pod network. Empty means any.
  allowedSources: []

# Prometheus metrics, alerts and a dashboard (docs/metrics.md).
metrics:
  # Serve /metrics, /healthz and /readyz on the node's address. The pull port stays on loopback.
  enabled: false
  # The port on each node's address.
  port: 7442
  # A PodMonitor for the Prometheus Operator, whose selectors may need labels. It also opens the port.
  podMonitor: {enabled: false, interval: 30s, labels: {}}
  # A PrometheusRule with nearpull's alerts.
  alerts: {enabled: false, labels: {}}
  # A ConfigMap for Grafana's sidecar.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}

# Any key of nearpull.toml, as YAML; it wins over what the chart sets. Everyone who can read pods can read it.
config: {}
#  registry:
#    registry.example: {username: robot, password_file: /etc/nearpull/secrets/robot/password}

# Registry credentials for nearpull itself. Pods' own pull secrets work with none of these.
credentials:
  # Secrets of type kubernetes.io/dockerconfigjson, in this namespace.
  pullSecrets: []
  # Other Secrets, each mounted at /etc/nearpull/secrets/NAME for `config` to name.
  secrets: []
  # The kubelet's credential provider plug-ins (ECR, GAR, ACR), as its two flags name them.
  provider:
    # The path of the plug-ins' configuration file on the node.
    config: ""
    # The directory of the plug-ins on the node.
    binDir: ""
    # What else the plug-ins need from the node, mounted read-only: the image has no libraries.
    hostPaths: [/usr, /lib, /lib64]
    # Files that the plug-ins read and only root may. They get a copy, made when the pod starts.
    rootFiles: []

# Certificate authorities to trust besides the image's, and besides those in containerd's hosts directory.
ca:
  # A ConfigMap in this namespace with the key ca.crt.
  configMap: ""
  # The node's own bundle, such as /etc/ssl/certs/ca-certificates.crt or /etc/pki/tls/certs/ca-bundle.crt.
  hostBundle: ""

# An HTTP proxy through which nearpull reaches registries and the bucket.
proxy:
  # The value of HTTP_PROXY.
  http: ""
  # The value of HTTPS_PROXY.
  https: ""
  # The value of NO_PROXY.
  noProxy: ""
  # For a proxy with a password: a Secret with the keys HTTP_PROXY, HTTPS_PROXY and NO_PROXY.
  secret: ""

# The API server's own address, for nodes where kube-proxy starts late or never.
apiServer:
  # Its name or address. Empty means the Service named kubernetes.
  host: ""
  # Its port.
  port: 443

# How nearpull replaces its pods (docs/upgrading.md).
upgrade:
  # true: the new pod starts beside the old one and takes over its sockets, which needs a free pod slot.
  # false: the old pod stops first, and the runtime pulls from the registry meanwhile.
  # auto: true, unless `helm upgrade` finds a node with no free slot, or the chart cannot see the cluster.
  surge: auto
  # How many nodes upgrade at once.
  nodesAtOnce: 10%
  # How long a new pod must be ready before the old one is stopped.
  minReadySeconds: 5

# The priority of nearpull's pods.
priority:
  # The PriorityClass.
  className: system-node-critical
  # false: use the chart's own class instead, whose pods wait for room and never evict another.
  preempt: true
  # Some platforms admit system-node-critical outside kube-system only under a ResourceQuota.
  quota: true

# nearpull's namespace.
namespace:
  # Render the Namespace, with the Pod Security label that host access needs. For Argo CD, Flux and kubectl.
  create: false

# The proxy's resources. A limit would slow every pull on the node.
resources:
  # What the proxy requests.
  requests: {cpu: 50m, memory: 32Mi}
# The agent's resources, while unpacking is off.
agentResources:
  # What the agent requests.
  requests: {cpu: 5m, memory: 16Mi}

# Where SELinux is enforced, {type: spc_t} lets the pods use the node's files.
seLinuxOptions: {}
# The nodes that run nearpull.
nodeSelector: {kubernetes.io/os: linux}
# The affinity of nearpull's pods.
affinity: {}
# The tolerations of nearpull's pods. By default they run on every node.
tolerations: [{operator: Exists}]
# More labels for nearpull's pods.
podLabels: {}
# More annotations for nearpull's pods.
podAnnotations: {}
# More variables for the proxy and its credential plug-ins.
env: []

# What `helm uninstall` does on the nodes (docs/upgrading.md).
cleanup:
  # On `helm uninstall`, restore the nodes' files and empty the cache. A Job waits for that, placed like the guard.
  enabled: true
  # Nodes that have not finished by then are named and left.
  timeoutSeconds: 90
