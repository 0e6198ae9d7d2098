# Talos. Patch the machines with the output of `nearpull install --print talos`.
runtime:
  kind: external
  hostsDir: /etc/cri/conf.d/hosts
  readHostsDir: true
# KubePrism, which works before kube-proxy and without it.
apiServer:
  host: 127.0.0.1
  port: 7445
