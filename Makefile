PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint api-docs bytecode

demo: .venv/installed bytecode
	$(BIN)/posteriori example

test: .venv/installed-dev bytecode
	$(BIN)/python -m pytest -q

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api-docs: .venv/installed-dev
	$(BIN)/python docs/build_api_reference.py

# An editable install is not compiled, and without bytecode every start would compile the package again.
bytecode: | $(BIN)/python
	$(BIN)/python -m compileall -q src

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# An environment that another tool made may lack pip.
$(BIN)/pip: | $(BIN)/python
	$(BIN)/python -m ensurepip --default-pip

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -q --disable-pip-version-check -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install -q --disable-pip-version-check -e '.[dev]'
	touch .venv/installed $@
