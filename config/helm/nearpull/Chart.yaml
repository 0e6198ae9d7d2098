apiVersion: v2
name: nearpull
description: A node-local pull-through registry proxy
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.26.0-0"
keywords: [registry, cache, mirror, containerd, cri-o]
annotations:
  artifacthub.io/license: Apache-2.0
