# AKS on Ubuntu or Azure Linux. A start-up taint must be a node initialization taint there: see docs/platforms.md.
credentials:
  provider:
    config: /var/lib/kubelet/credential-provider-config.yaml
    binDir: /var/lib/kubelet/credential-provider
    # The plug-in reads the node's identity here.
    rootFiles: [/etc/kubernetes/azure.json]
