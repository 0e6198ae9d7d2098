# What most clusters want beyond the chart's defaults. Each item gives nearpull more access to the node, so it has
# to be asked for.

# Unpack images while they download (docs/unpacking.md). The agent gets containerd's socket, which is root on the node.
unpack:
  enabled: true
