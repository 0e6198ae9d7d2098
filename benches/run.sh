#!/usr/bin/env bash
# Installs the programs that nearpull is measured beside, and runs the benchmarks. Run as root on Debian 12.
#
#   run.sh [--write] [--rounds N] [CASE]...
#
#   LAB_PREFIX   where the programs that Debian 12 lacks go (default /opt/lab)
set -euo pipefail

cd "$(dirname "$0")/.."
prefix=${LAB_PREFIX:-/opt/lab}
if [[ ! -x $prefix/containerd/forky/usr/bin/containerd ]] || ! hash /usr/sbin/nginx docker-registry containerd wrk; then
  tests/lab/install.sh "$prefix" --extras
fi
huge=()
if [[ " $* " == *" huge-"* ]]; then huge=(--huge); fi
benches/packages.sh "$prefix" "${huge[@]}"
exec cargo bench --locked --profile dist --bench pulls -- "$@"
