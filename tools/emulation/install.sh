#!/usr/bin/env bash
# On Debian 12, unpack QEMU and a Python for aarch64, with NumPy and IREE's runtime, into a folder. It installs nothing.
set -euo pipefail
root=$(realpath -m "$1")
mkdir -p "$root"/apt/{lists/partial,cache}
cd "$root/apt"
touch status
apt=(apt-get -qq -o APT::Architectures::=arm64 -o APT::Sandbox::User=root -o Acquire::Languages=none
    -o Dir::State::Lists="$PWD/lists" -o Dir::State::status="$PWD/status" -o Dir::Cache="$PWD/cache")
"${apt[@]}" update
"${apt[@]}" download qemu-user-static \
    {python3.11-minimal,libpython3.11-minimal,libpython3.11-stdlib,libc6,libgcc-s1,libstdc++6}:arm64 \
    {libexpat1,zlib1g,libffi8,libssl3,libbz2-1.0,liblzma5}:arm64
for package in qemu*.deb; do dpkg-deb --fsys-tarfile "$package" | tar -x -C "$root" ./usr/bin/qemu-aarch64-static; done
for package in *_arm64.deb; do dpkg-deb --extract "$package" "$root"; done
pip install --quiet --root-user-action=ignore --target "$root/packages" --python-version 3.11 --only-binary :all: \
    --platform manylinux_2_28_aarch64 --no-compile numpy ml_dtypes "iree-base-runtime~=3.14.0"
