#!/usr/bin/env bash
# Installs torch into .venv, so that ci/test.sh skips nothing that needs it.
# Where the default build of torch brings CUDA along, point pip at an index of CPU builds.
set -euo pipefail
cd "$(dirname "$0")/.."
python3 -m venv .venv
.venv/bin/python -m pip install --quiet torch==2.13.0
