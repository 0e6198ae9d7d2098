#!/usr/bin/env bash
# Builds dist/nearpull-VERSION-linux-ARCH.tar.gz and its checksum, and prints the archive's path.
#
#   archive.sh [amd64|arm64]
set -euo pipefail

cd "$(dirname "$0")/.."
arch=${1:-$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')}
name=nearpull-$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)-linux-$arch
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

scripts/build-static.sh "$stage/$name/nearpull" "$arch" >&2
ln -s nearpull "$stage/$name/kubectl-nearpull"
cp -r CHANGELOG.md CONTRIBUTING.md LICENSE README.md SECURITY.md config docs "$stage/$name"
mkdir -p dist
tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner --mtime="@${SOURCE_DATE_EPOCH:-0}" -c "$name" |
  gzip -n >"dist/$name.tar.gz"
(cd dist && sha256sum "$name.tar.gz" >"$name.tar.gz.sha256")
echo "dist/$name.tar.gz"
