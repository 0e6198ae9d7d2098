# MicroK8s.
runtime:
  hostsDir: /var/snap/microk8s/current/args/certs.d
warm:
  runtimeSocket: /var/snap/microk8s/common/run/containerd.sock
