PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# pip skips byte-compiling to install sooner, so Python must cache the modules that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test benchmark gpu

run: .venv/.has-test
	$(BIN)/psd-train
	$(BIN)/psd-evaluate

test: .venv/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy & $(BIN)/pytest && wait $$!

gpu: .venv/.has-test
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

benchmark: .venv/.has-peers
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.has-%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
