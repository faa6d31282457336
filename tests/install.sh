#!/usr/bin/env bash
# Installs plait as a user would, far from the checkout, and runs the demo there.
# usage: install.sh WHEEL
set -euo pipefail

root=$(realpath "$(dirname "$0")/..")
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

# A package that requires DyNet gets plait. nagisa has wheels only for x86-64.
if [[ $(uname -m) == x86_64 ]]; then
  env/bin/pip install --quiet "$root"/stand-ins/*
  env/bin/pip install --quiet nagisa
  env/bin/python - <<'PYTHON'
import importlib.metadata

import dynet
import nagisa

assert dynet.__name__ == "plait.dynet"
assert importlib.metadata.version("dynet38").endswith("+plait")
data = f"{nagisa.__path__[0]}/data/sample_datasets/sample"
nagisa.fit(f"{data}.train", f"{data}.dev", f"{data}.test", "model", epoch=1)
PYTHON
fi
