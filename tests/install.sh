#!/usr/bin/env bash
# Installs plait as a user would, far from the checkout, and runs the demo there.
# usage: install.sh WHEEL_OR_URL
set -euo pipefail

folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"
"${PYTHON:-python3}" -m venv env
env/bin/pip install --quiet "$1"
env/bin/plait demo

env/bin/python - <<'PYTHON'
from importlib.metadata import files

sizes = {str(file): file.locate().stat().st_size for file in files("plait")}
print(f"plait takes {sum(sizes.values()) / 1e6:.1f} MB installed.")
assert sum(sizes.values()) < 10e6
assert {"plait/py.typed", "plait/_core.pyi"} <= sizes.keys()
PYTHON
