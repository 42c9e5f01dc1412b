#!/usr/bin/env bash
# Checks style and types, in the .venv that ci/test.sh makes.
set -euo pipefail
cd "$(dirname "$0")/.."
.venv/bin/python -m pip install --quiet --editable ".[lint]"
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
