# Each target builds .venv from the versions pinned in requirements.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lazy lint docs lowest

demo: $(VENV)/.package
	$(BIN)/abcdnn demo -o out/demo

test: $(VENV)/.tools
	$(BIN)/pytest -n 2 --dist loadfile

# The plugin's tests under dask-awkward. It needs an older dask, which a folder of its own puts ahead of .venv's.
lazy: $(VENV)/.lazy
	PYTHONPATH=$(abspath $(VENV))/lazy $(BIN)/python -c "import dask_awkward"
	PYTHONPATH=$(abspath $(VENV))/lazy $(BIN)/pytest tests/test_plugin.py -W "ignore:Passing a dict to preprocess"

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.tools
	$(BIN)/mkdocs build

# The tests, with every dependency at its lower bound. dask-awkward joins them, since it needs so old a dask.
lowest:
	$(PYTHON) -m venv --clear build/lowest
	sed -nE '/^dependencies/,/^\]/s/ *"([a-z0-9-]+)[^>]*>=([0-9.]+).*/\1==\2/p' pyproject.toml > build/lowest/bounds.txt
	build/lowest/bin/pip install --quiet --constraint build/lowest/bounds.txt --editable '.[onnx,xrootd]' \
		fsspec-xrootd==0.5.3 cabinetry dask-awkward hatchling hypothesis mkdocstrings-python onnx pytest pytest-xdist
	build/lowest/bin/pytest -n 2 --dist loadfile -W ignore::DeprecationWarning -W ignore::FutureWarning \
		-W "ignore:Values in x were outside bounds"

$(VENV)/.package: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint requirements.txt --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.package
	$(BIN)/pip install --quiet --constraint requirements.txt --editable '.[dev]'
	touch $@

$(VENV)/.lazy: $(VENV)/.tools
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/lazy \
		dask==2025.3.0 distributed==2025.3.0 dask-awkward==2026.2.1 dask-histogram==2026.2.0
	touch $@
