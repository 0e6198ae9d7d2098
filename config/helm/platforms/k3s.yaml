# k3s. For RKE2, write rke2 in place of k3s in the paths under /var/lib.
runtime:
  hostsDir: /var/lib/rancher/k3s/agent/etc/containerd/certs.d
warm:
  runtimeSocket: /run/k3s/containerd/containerd.sock
unpack:
  snapshotDir: /var/lib/rancher/k3s/agent/containerd/io.containerd.snapshotter.v1.overlayfs
