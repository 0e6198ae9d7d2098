#!/usr/bin/env bash
# Unpacks the Debian packages whose files fill the benchmarks' images. Nothing is installed on the machine.
#
#   packages.sh PREFIX
#
# Each group of packages goes in PREFIX/images/files/GROUP.
set -euo pipefail

files=$(readlink -m "${1:?usage: packages.sh PREFIX}")/images/files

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
