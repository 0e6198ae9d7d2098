# What most clusters want beyond the chart's defaults. Each item gives nearpull more access, so it has to
# be asked for.

# Unpack images while they download (docs/unpacking.md). The agent gets the runtime's socket, which is root on the node.
unpack:
  enabled: true
  crio: true

# Fetch pods' images before the kubelet asks for them (docs/prefetch.md). The agent may read every pod's spec.
prefetch:
  enabled: true
  # Fetch a workload's new images before its old pods stop. The guard may read every workload, and write one ConfigMap.
  rollouts: true

# New nodes start pods by tag while the registry is down (docs/outages.md). In that time one node can decide what a tag
# means for the others.
peers:
  tagsInOutage: true

# Keep the totals of nodes that have left when the guard restarts (docs/operating.md). The guard may write one ConfigMap.
clusterView:
  keepTotals: true
