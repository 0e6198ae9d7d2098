name: Release

on:
  push:
    tags: ["v*"]

permissions: {}

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
      packages: write
      # cosign signs with this job's identity.
      id-token: write
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: docker/setup-buildx-action@v3
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba

      - name: Install the tools
        run: |
          sudo apt-get update && sudo apt-get install -y crossbuild-essential-arm64 docker-registry skopeo
          rustup default 1.95 && rustup target add aarch64-unknown-linux-gnu
          "$RUNNER_TEMP/bin/micromamba" create -y -q -p "$RUNNER_TEMP/tools" --override-channels -c conda-forge \
            cosign=3.0.4 kubernetes-helm=4.2.0 syft=1.44.0
          echo "$RUNNER_TEMP/tools/bin" >>"$GITHUB_PATH"

      - name: Build the archives
        run: |
          scripts/check-installs.sh archive
          scripts/archive.sh arm64
          test -f "dist/nearpull-${GITHUB_REF_NAME#v}-linux-amd64.tar.gz"

      - name: Publish and sign the image, the chart and the checksums
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx build --platform linux/amd64,linux/arm64 --build-arg "NEARPULL_COMMIT=$GITHUB_SHA" \
            --tag "$image:${GITHUB_REF_NAME#v}" --metadata-file "$RUNNER_TEMP/image.json" --push .
          scripts/publish.sh "$image@$(jq -r '."containerimage.digest"' "$RUNNER_TEMP/image.json")"

      - name: Create the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --generate-notes
