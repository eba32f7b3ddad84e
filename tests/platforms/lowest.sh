#!/usr/bin/env bash
# Install a wheel of hatvee beside the lowest versions that pyproject.toml allows, and run a short check of it there.
# Those versions have wheels only for Python 3.11 and 3.12.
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
$folder/bin/pip install --quiet --no-deps --force-reinstall .  # through a wheel
$folder/bin/pip check

$folder/bin/pytest -n 2 --quiet tests/groups/test_laws.py::test_law tests/formats/test_{graph_reader,tables,trajectory_files}.py

# The command, on a public graph if HATVEE_DATA names their folder, and else on a simulated one.
if [ -n "${HATVEE_DATA:-}" ]; then
    cp -f "$HATVEE_DATA/pose_graphs/intel.g2o" $folder/graph.g2o
else
    $folder/bin/python examples/make_graph.py $folder/graph.g2o
fi
$folder/bin/hatvee solve $folder/graph.g2o --certify -o $folder/solved.g2o --plot $folder/solved.png
