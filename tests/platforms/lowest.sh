#!/usr/bin/env bash
# Install a wheel of hatvee beside the lowest versions that pyproject.toml allows, and run a short check of it there.
# Arguments replace the short check, and go to pytest. Those versions have wheels only for Python 3.11 and 3.12.
set -euo pipefail
cd "$(dirname "$0")/../.."
unset PYTHONPATH
folder=build/lowest
[ -d $folder ] || "${PYTHON:-python3}" -m venv $folder

floors=$($folder/bin/python -c '
import tomllib
with open("pyproject.toml", "rb") as file:
    print(*(name.replace(">=", "==") for name in tomllib.load(file)["project"]["dependencies"]))')
$folder/bin/pip install --quiet --only-binary :all: $floors mpmath pytest pytest-xdist
$folder/bin/pip install --quiet --no-deps --force-reinstall .
$folder/bin/pip check

[ $# -gt 0 ] || set -- tests/groups/test_laws.py tests/test_compare.py
$folder/bin/pytest --quiet "$@"
