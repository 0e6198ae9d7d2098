# k0s. It sets no config_path by itself: `nearpull doctor` prints the file to add.
runtime:
  readOnlyPaths: [/etc/k0s/containerd.toml, /run/k0s/containerd-cri.toml]
warm:
  runtimeSocket: /run/k0s/containerd.sock
unpack:
  snapshotDir: /var/lib/k0s/containerd/io.containerd.snapshotter.v1.overlayfs
