# The application. Install this chart in a namespace that nearpull's warm.namespaces names.
image: docker.io/library/nginx:1.27
command: []
# The nodes that run it, and so the nodes to warm.
nodeSelector: {kubernetes.io/os: linux}

nearpull:
  namespace: nearpull
  image: registry.example/nearpull:0.3.0
  # Keep it below helm's own --timeout, which is 5m by default.
  timeout: 4m
