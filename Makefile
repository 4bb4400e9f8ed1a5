PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: test lint test-install demo bench setup proto lock
.NOTPARALLEL:

test: lint test-install
	pytest

lint: setup
	ruff check
	ruff format --check
	mypy
	lint-imports --no-logo

test-install: setup
	tests/install.sh

demo: setup
	numafit lab demo

bench: setup
	python -m benchmarks.agent

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml requirements/dev.txt
	$(PYTHON) -c 'import sys; sys.exit("numafit needs Python 3.11 or later; try make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet -r requirements/dev.txt
	$(VENV)/bin/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

proto: setup
	proto/generate.sh

# Needs uv. The locks name versions only, so they work with any package index.
LOCK := uv pip compile pyproject.toml --quiet --universal --python-version 3.11 --no-header --no-annotate
lock:
	$(LOCK) --extra lab --extra dev -o requirements/dev.txt
	$(LOCK) --constraint requirements/dev.txt -o requirements/runtime.txt
