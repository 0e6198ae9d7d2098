#!/usr/bin/env bash
# Builds a nearpull that needs no libraries.
#
#   build-static.sh FILE [amd64|arm64]
#
# Another architecture needs its Rust target and Debian's crossbuild-essential-ARCH. PROFILE picks cargo's profile.
set -euo pipefail

output=$(readlink -m "${1:?usage: build-static.sh FILE [amd64|arm64]}")
case ${2:-$(uname -m)} in
  amd64 | x86_64) cpu=x86_64 ;;
  arm64 | aarch64) cpu=aarch64 ;;
  *) echo "build-static.sh: the architecture must be amd64 or arm64" >&2; exit 2 ;;
esac
target=$cpu-unknown-linux-gnu
profile=${PROFILE:-dist}
if [[ $cpu != "$(uname -m)" ]]; then
  export "CARGO_TARGET_${cpu^^}_UNKNOWN_LINUX_GNU_LINKER=$cpu-linux-gnu-gcc"
fi

cd "$(dirname "$0")/.."
"${CARGO:-cargo}" rustc --locked --profile "$profile" --target "$target" --bin nearpull -- \
  -C target-feature=+crt-static -C strip=symbols
install -D -m 755 "${CARGO_TARGET_DIR:-target}/$target/${profile/#dev/debug}/nearpull" "$output"
