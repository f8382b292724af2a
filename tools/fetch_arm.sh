#!/usr/bin/env bash
# Unpack Debian's cross compiler, QEMU, and Python and libjpeg-turbo for 64-bit Arm into a folder:
# tools/fetch_arm.sh FOLDER. It needs no root, and the system's packages stay as they are.
set -euo pipefail
rm -rf "${1:?Name the folder}/root"
mkdir -p "$1/root"
root=$(realpath "$1/root")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch"/{lists,archives}/partial
touch "$scratch/status"

private_apt() {
    apt-get -qq -o Dir::State="$scratch" -o Dir::State::status="$scratch/status" \
        -o Dir::Cache="$scratch" -o APT::Architectures::=amd64 -o APT::Architectures::=arm64 \
        -o APT::Sandbox::User="$(id -un)" --no-install-recommends "$@"
}
private_apt update
private_apt install --download-only gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user-static
private_apt install --download-only -o APT::Architecture=arm64 python3 libpython3-dev libjpeg-dev libstdc++6
# The compiler's own libraries for x86 are left out, since the system's GCC has brought them.
for package in "$scratch"/archives/{*_arm64,*_all,*aarch64*_amd64,qemu*_amd64}.deb; do
    dpkg-deb --extract "$package" "$root"
done

# NumPy in the release that the tests use, since the recorded calls hold its types.
version=$("$root/usr/bin/qemu-aarch64-static" -L "$root" "$root/usr/bin/python3" -c \
    'import sysconfig; print(sysconfig.get_python_version())')
pip install --quiet --no-compile --only-binary :all: --platform manylinux_2_28_aarch64 \
    --python-version "$version" --target "$root/usr/lib/python3/dist-packages" \
    "numpy==$(python -c 'import numpy; print(numpy.__version__)')"
