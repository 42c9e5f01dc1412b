#!/usr/bin/env bash
# Installs the package into .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python3 -m venv .venv
.venv/bin/python -m pip install --quiet --editable ".[test]"
.venv/bin/python -m pytest -q "$@"
