PYTHON ?= python3
BIN := .venv/bin

# The tests start many processes, and each would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test docs bench bench-peers bench-gpu

demo: .venv/installed
	$(BIN)/edgewise stability look-alikes

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

docs: .venv/installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[docs]'
	$(BIN)/sphinx-build --fresh-env --fail-on-warning --quiet docs build/docs

bench: .venv/installed
	$(BIN)/python -m benchmarks

bench-peers: .venv/installed
	$(BIN)/python -m benchmarks.peers.settled
	$(BIN)/python -m benchmarks.peers
	$(BIN)/python -m benchmarks.peers.notebook

bench-gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
