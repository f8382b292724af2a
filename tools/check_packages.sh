#!/usr/bin/env bash
# Install the wheel, the source package and the last commit into a clean environment outside the
# checkout, one after another, and run the main job with each.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"${PYTHON:-python3}" -m venv env
for package in "$root"/dist/*.whl "$root"/dist/*.tar.gz "git+file://$root"; do
    echo "$package"
    env/bin/pip install --quiet "$package"
    env/bin/shards --version
    env/bin/python -I "$root/tools/check_install.py"
    env/bin/pip uninstall --quiet --yes shardstream
done
