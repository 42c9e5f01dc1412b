#!/usr/bin/env bash
# Installs the package into .venv and runs the tests on every core. Arguments go to pytest.
# The tests and the tutorial that need torch are skipped unless it is installed there too.
set -euo pipefail
cd "$(dirname "$0")/.."
python3 -m venv .venv
.venv/bin/python -m pip install --quiet --editable ".[test]"
.venv/bin/python -m pytest -q --numprocesses=auto --dist=worksteal "$@"
