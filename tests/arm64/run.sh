#!/usr/bin/env bash
# Cross-builds the proxy and the extractor for arm64, and runs this machine's tests against them under qemu-user.
# Run as root on amd64, after `tests/lab/install.sh PREFIX --extras`.
set -euo pipefail
cd "$(dirname "$0")/../.."

rust=${LAB_PREFIX:-/opt/lab}/rust-arm64
built=$PWD/target/arm64/aarch64-unknown-linux-gnu/debug
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Debian's newest compiler needs its own suite's C library.
cat >"$rust/rustc" <<END
#!/bin/sh
lib=$rust/usr/lib/x86_64-linux-gnu
exec "\$lib/ld-linux-x86-64.so.2" --library-path "\$lib:$rust/usr/lib" "$rust/usr/bin/rustc" --sysroot "$rust/usr" "\$@"
END
chmod +x "$rust/rustc"
RUSTC=$rust/rustc CARGO_PROFILE_DEV_DEBUG=false CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
  cargo build --locked --target aarch64-unknown-linux-gnu --target-dir target/arm64 --bin nearpull
aarch64-linux-gnu-gcc -shared -fPIC -Wall -Werror -Wno-builtin-declaration-mismatch -o "$scratch/no_filter.so" tests/arm64/no_filter.c

# The tests find the program at its usual path, in a mount namespace of their own.
under_qemu() {
  local program=$1 qemu_flags=$2 suite=$3 tests
  shift 3
  printf '#!/bin/sh\nexec /usr/bin/qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu %s %s "$@"\n' \
    "$qemu_flags" "$built/nearpull" >"$scratch/$program"
  chmod +x "$scratch/$program"
  tests=$(cargo test --locked --workspace --no-run --test "$suite" 2>&1 | sed -n 's/.*Executable .*(\(.*\))/\1/p')
  # shellcheck disable=SC2016 # The inner shell expands them.
  unshare --mount sh -c 'mount --bind "$1" "$2" && shift 2 && exec "$@"' sh \
    "$scratch/$program" "target/debug/$program" "$tests" --test-threads 2 "$@"
}

# Those that need a real machine's speed are left out.
under_qemu nearpull "" daemon protocol:: manifests:: ranges:: resuming:: bad_bytes:: tokens:: releases:: \
  --skip fetched_in_ranges_again
under_qemu nearpull-layer "-E LD_PRELOAD=$scratch/no_filter.so -strace -D $scratch/%d.trace" layer \
  entries:: escapes:: rebuilding:: streams:: --skip nothing_outside_the_layer_changes

# The build has shown that arm64 has every call that the filter names. This shows that the extractor needs no other there.
# The C library tries clone3 and statx, which the filter refuses, and goes on without them.
made=$(awk 'FNR == 1 { on = 0 } on; /getppid\(/ { on = 1 }' "$scratch"/*.trace | grep -aoP '^\d+ \K\w+(?=\()' | sort -u)
allowed=$({ grep -oP 'libc::SYS_\K\w+' crates/layer/src/child/seccomp.rs && printf 'clone3\nstatx\n'; } | sort -u)
missing=$(comm -23 <(echo "$made") <(echo "$allowed"))
if [[ $missing || $made != *openat* ]]; then
  echo "on arm64, the seccomp filter lacks: ${missing:-(no trace was read)}" >&2
  exit 1
fi
echo "on arm64, the extractor made $(wc -l <<<"$made") kinds of call, and the filter allows them all"
