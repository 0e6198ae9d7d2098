name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container:
      image: rust:1.95-bookworm
      # The lab makes network namespaces and runs containerd, whose overlays cannot sit on the container's own.
      options: --privileged --cgroupns=host --init --volume /tmp
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - run: rustup component add clippy rustfmt
      - run: .ci/run

  installs:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - run: sudo apt-get update && sudo apt-get install -y docker-registry skopeo
      - run: rustup default 1.95
      - run: scripts/check-installs.sh archive cargo
      - run: docker build -t nearpull .
      - run: docker cp "$(docker create nearpull):/nearpull" from-image && scripts/check-installs.sh from-image
