# Each target builds .venv from the versions pinned in requirements.txt.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs

demo: $(VENV)/.package
	$(BIN)/abcdnn demo -o out/demo

test: $(VENV)/.tools
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.tools
	$(BIN)/mkdocs build

$(VENV)/.package: pyproject.toml requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint requirements.txt --editable .
	touch $@

$(VENV)/.tools: $(VENV)/.package
	$(BIN)/pip install --quiet --constraint requirements.txt --editable '.[dev]'
	touch $@
