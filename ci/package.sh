#!/usr/bin/env bash
# Installs from a wheel and from the last commit's git URL, and runs each outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

python3 -m venv venv
cp "$root/examples/attention.py" .
venv/bin/python -m pip wheel --quiet --no-deps --wheel-dir wheels "$root"
for source in wheels/*.whl "git+file://$root"; do
    venv/bin/python -m pip install --quiet "$source"
    test -f venv/lib/python*/site-packages/relax_cse/py.typed
    venv/bin/relax-cse optimize attention.py -o smaller.py --html report.html 2>&1 | tail -n 1
    venv/bin/relax-cse build attention.py -o attention.so --check 2>&1 | tail -n 2
    venv/bin/python -m pip uninstall --quiet --yes relax-cse
done
