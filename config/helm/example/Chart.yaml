apiVersion: v2
name: example
description: An application whose install and upgrade wait until its image is on the nodes
version: 0.3.0
