#!/usr/bin/env bash
# Cross-compile the core for 64-bit Arm, and compare it under QEMU with the installed one, in the
# calls that its tests make: tools/check_arm.sh FOLDER [PYTEST_ARGUMENTS]. fetch_arm.sh fills FOLDER.
set -euo pipefail
folder=$(realpath "$1")
root=$folder/root
cd "$(dirname "$0")/.."

# Through setup.py, so that the flags are those of a user's build.
compiler="aarch64-linux-gnu-gcc --sysroot=$root"
rm -rf "$folder/lib" "$folder/objects"
PATH="$PATH:$root/usr/bin" LD_LIBRARY_PATH="$root/usr/lib/x86_64-linux-gnu" \
    CC=$compiler LDSHARED="$compiler -shared" CPPFLAGS="-I$(echo "$root"/usr/include/python3.*)" \
    python setup.py --quiet build_ext --build-lib "$folder/lib" --build-temp "$folder/objects"
core=$(find "$folder/lib" -name '_core*.so' | grep .)  # setup.py goes on without a core.

trap 'rm -rf "$folder/calls" "$folder/files"' EXIT
export PYTHONHASHSEED=0  # The core may use the hashes of Python.
python -m pytest --quiet -p tests.native.arm.recording --record-calls="$folder/calls" \
    --basetemp="$folder/files" --ignore tests/native/test_stubs.py tests/native "${@:2}"
python -m tests.native.arm "$folder/calls" "$core" \
    "$root/usr/bin/qemu-aarch64-static" -L "$root" "$root/usr/bin/python3"
