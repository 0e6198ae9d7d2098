#!/usr/bin/env bash
# Completes a release whose image is pushed and whose archives are in dist/. It pushes the chart, adds the chart's
# package, an SBOM and checksums to dist/, and signs everything. SECURITY.md says how to verify the result.
#
#   publish.sh REPOSITORY@DIGEST [COSIGN FLAG...]
#
# It needs helm, syft and cosign. Without flags, cosign signs with the identity of the CI job.
set -euo pipefail

if [[ ${1:-} != ?*@sha256:* ]]; then
  echo "usage: publish.sh REPOSITORY@DIGEST [COSIGN FLAG...]" >&2
  exit 2
fi
image=$1 repository=${1%@*}
shift

cd "$(dirname "$0")/.."
version=$(sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
chart=nearpull-$version.tgz sbom=nearpull-$version.spdx.json
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# The binary is stripped and carries no list of its crates, so a scan of the image would find none.
SYFT_CHECK_FOR_APP_UPDATE=false syft scan file:Cargo.lock --source-name nearpull --source-version "$version" \
  --output "spdx-json=dist/$sbom"

cp -r config/helm/nearpull "$stage"
sed -i "s|registry.example/nearpull|$repository|" "$stage/nearpull/values.yaml"
helm package "$stage/nearpull" --version "$version" --app-version "$version" --destination dist

cd dist
sha256sum nearpull-"$version"-linux-*.tar.gz "$chart" "$sbom" >SHA256SUMS

# Sign digests and not tags, which someone could move between the push and the signature.
helm push "$chart" "oci://$repository/charts" 2>&1 | tee "$stage/pushed"
chart_digest=$(sed -n 's/^Digest: //p' "$stage/pushed")
cosign sign --yes "$@" "$repository/charts/nearpull@${chart_digest:?helm printed no digest}"
cosign sign --yes "$@" --recursive "$image"
cosign attest --yes "$@" --type spdxjson --predicate "$sbom" "$image"
cosign sign-blob --yes "$@" --bundle SHA256SUMS.sigstore.json SHA256SUMS
