# GKE Standard. Give the node pools the output of `nearpull install --print gke`.
runtime:
  kind: external
credentials:
  provider:
    config: /etc/srv/kubernetes/cri_auth_config.yaml
    binDir: /home/kubernetes/bin
# GKE's nodes ask this mirror before Docker Hub. nearpull comes first and cannot see that setting, so it is repeated.
config:
  registry:
    docker.io:
      mirror:
        - {url: "https://mirror.gcr.io", resolve: true}
