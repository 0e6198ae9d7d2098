#!/usr/bin/env bash
# Follows the README outside the checkout: installs nearpull with its commands, and pulls an image through the result.
#
#   check-installs.sh [archive | cargo | FILE.tar.gz | FILE]...
#
#   archive      builds the release archive and installs from it
#   cargo        installs this repository's HEAD from a file:// URL
#   FILE.tar.gz  installs from an archive that is already built
#   FILE         checks a binary from elsewhere, such as the image
#
# The default is "archive cargo". PROFILE picks cargo's profile. It needs docker-registry, skopeo and helm.
# The commands are read from the README. Only their port and install directory are changed, and a registry on loopback
# stands in for Docker Hub.
set -euo pipefail

repository=$(readlink -f "$(dirname "$0")/..")
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$scratch"' EXIT

# Prints the README's command that starts with these words, on one line and without its comment.
readme() {
  grep -m1 "^$1" <(sed -e ':join' -e '/\\$/{N; s/ *\\\n */ /; b join}' -e 's/  *# .*//' "$repository/README.md") ||
    { echo "check-installs.sh: the README has no command that starts with \"$1\"" >&2; return 1; }
}

# Runs a command in the user's directory, with the user's nearpull first on PATH.
as_user() {
  echo "+ $1" >&2
  env -C "$home" PATH="$home/bin:$PATH" bash -euc "$1"
}

# Waits for a server to log the loopback address that it listens on, and prints that.
address_in() {
  local deadline=$((SECONDS + 30))
  until grep -soPm1 'listening (on |address=)\K127\.0\.0\.1:\d+' "$1"; do
    ((SECONDS < deadline)) || { cat "$1" >&2; return 1; }
    sleep 0.1
  done
}

start_registry() {
  local address
  printf 'version: 0.1\nstorage: {inmemory: {}}\nhttp: {addr: "127.0.0.1:0"}\n' >"$scratch/registry.yaml"
  docker-registry serve "$scratch/registry.yaml" >"$scratch/registry.log" 2>&1 &
  address=$(address_in "$scratch/registry.log")
  tar -C "$repository" -czf "$scratch/layer.tar.gz" LICENSE
  skopeo copy --quiet --dest-tls-verify=false "tarball:$scratch/layer.tar.gz" "docker://$address/library/alpine:3"
  printf 'listen = "127.0.0.1:0"\n[registry."docker.io"]\nurl = "http://%s"\n' "$address" >"$scratch/nearpull.toml"
  export NEARPULL_CONFIG=$scratch/nearpull.toml
}

install_archive() {
  local name command
  name=$(basename "$1" .tar.gz)
  cp "$1" "$home"
  command=$(readme 'tar -xzf')
  command+=" && $(readme 'sudo cp')"
  command=${command//linux-amd64/linux-${name##*-}}
  command=${command/sudo /}
  as_user "${command/\/usr\/local/.}"
  as_user "kubectl-nearpull --version"
  command=$(readme 'helm install')
  as_user "cd $name && KUBECONFIG=/dev/null $command --dry-run=client >/dev/null"
}

install_with_cargo() {
  local command
  command=$(readme 'cargo install')
  command+=" --rev $(git -C "$repository" rev-parse HEAD) --profile ${PROFILE:-release} --root ."
  as_user "${command/URL/${url@Q}}"
}

pull_twice() {
  local serve pull status address
  serve=$(readme 'nearpull serve')
  pull=$(readme 'skopeo copy')
  status=$(readme 'nearpull status')
  export NEARPULL_CACHE_DIR=$home/cache
  env -C "$home" PATH="$home/bin:$PATH" bash -c "exec ${serve% &}" >"$home/log" 2>&1 &
  address=$(address_in "$home/log")
  as_user "${pull/localhost:7439/$address} && rm -r alpine && ${pull/localhost:7439/$address}"
  as_user "$status"
  kill $! && wait $!
  cmp "$scratch/layer.tar.gz" "$home/alpine/$(sha256sum <"$scratch/layer.tar.gz" | cut -d' ' -f1)"
  grep -q 'served a blob.*source=cache' "$home/log"
  echo "$("$home/bin/nearpull" --version) serves"
}

url=file://$repository
(($#)) || set -- archive cargo
start_registry
for source; do
  home=$(mktemp -d -p "$scratch")
  mkdir "$home/bin"
  case $source in
    archive)
      archive=$("$repository/scripts/archive.sh")
      install_archive "$repository/$archive"
      ;;
    cargo) install_with_cargo ;;
    *.tar.gz) install_archive "$source" ;;
    *) install "$source" "$home/bin/nearpull" ;;
  esac
  pull_twice
done
