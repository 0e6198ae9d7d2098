#!/usr/bin/env bash
# Unpacks the Debian packages whose files fill the benchmarks' images. Nothing is installed on the machine.
#
#   packages.sh PREFIX [--huge]
#
# Each group of packages goes in PREFIX/images/files/GROUP. --huge adds PyTorch with CUDA, from its wheels, and the
# weights of two public models from the hub at HF_ENDPOINT. They take 15 GB with the layers that are made of them.
set -euo pipefail

files=$(readlink -m "${1:?usage: packages.sh PREFIX [--huge]}")/images/files

unpack() (
  local group=$1 scratch package
  shift
  [[ ! -d $files/$group ]] || exit 0
  mkdir -p "$files"
  scratch=$(mktemp -d "$files/partial.XXXXXX")
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch"
  apt-get -qq -o APT::Sandbox::User=root download "$@"
  for package in *.deb; do
    dpkg-deb -x "$package" root
  done
  mv root "$files/$group"
)

unpack shell busybox-static
unpack documentation linux-doc-6.1 python3.11-doc postgresql-doc-15
unpack compiler gcc-12 g++-12 cpp-12 libgcc-12-dev libstdc++-12-dev libc6-dev libboost1.74-dev golang-1.19-src
unpack python python3.11-minimal libpython3.11-minimal libpython3.11-stdlib python3-numpy python3-scipy \
  python3-pandas python3-pandas-lib python3-sympy python3-django python3-sphinx python3-matplotlib python3-twisted
unpack database postgresql-15 postgresql-client-15 libicu72 libllvm14 mariadb-server-core mariadb-test-data

# Inflaters to compare with. They stay off PATH, where containerd would find and use igzip.
unpack inflaters isal libisal2 libdeflate-tools libdeflate0

[[ ${2:-} == --huge ]] || exit 0
if [[ ! -d $files/pytorch ]]; then
  python3 -m pip install --quiet --no-compile --no-cache-dir --target "$files/pytorch.partial/opt/site-packages" torch==2.5.1
  mv "$files/pytorch.partial" "$files/pytorch"
fi
if [[ ! -d $files/model ]]; then
  for model in facebook/bart-large-cnn openai-community/gpt2; do
    curl -fsSL --create-dirs -o "$files/model.partial/models/$model/model.safetensors" \
      "${HF_ENDPOINT:-https://huggingface.co}/$model/resolve/main/model.safetensors"
  done
  mv "$files/model.partial" "$files/model"
fi
