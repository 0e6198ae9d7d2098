# MicroK8s.
runtime:
  hostsDir: /var/snap/microk8s/current/args/certs.d
warm:
  runtimeSocket: /var/snap/microk8s/common/run/containerd.sock
unpack:
  snapshotDir: /var/snap/microk8s/common/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs
