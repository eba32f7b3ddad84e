PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench docs platforms lowest

demo: .venv/plain
	mkdir -p build
	$(BIN)/python examples/make_graph.py build/demo.g2o
	$(BIN)/hatvee solve build/demo.g2o -o build/solved.g2o --certify --plot build/demo.png

test: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile

bench: .venv/bench
	$(BIN)/python -m benchmarks

docs: .venv/docs
	$(BIN)/mkdocs build --strict

platforms: .venv/plain
	PYTHON=$(BIN)/python tests/platforms/emulate.sh

lowest:
	PYTHON=$(PYTHON) tests/platforms/lowest.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each of these files marks that its extra is installed.
.venv/plain .venv/test .venv/bench .venv/docs: .venv/%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter plain,$*),,[$*])"
	touch $@
