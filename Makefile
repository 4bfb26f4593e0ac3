# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv/transformers-5.17
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadgroup

.PHONY: run test lint test-newest test-oldest browser

run: .venv/.run
	$(BIN)/vlmprune run --compare $(ARGS)

test: lint test-newest test-oldest

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-newest: .venv/.dev browser
	$(PYTEST)

# The oldest transformers that we support, laid over the same environment.
test-oldest: .venv/.dev $(OLDEST)/.done
	PYTHONPATH=$(OLDEST) $(BIN)/python -c "import transformers as t; assert t.__version__.startswith('5.17.')"
	PYTHONPATH=$(OLDEST) $(PYTEST) tests/conformance

# For the demo's tests: the system's Chromium, or else Playwright's own.
browser: .venv/.dev
	command -v chromium || command -v chromium-browser || command -v google-chrome \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -y -qq chromium; } \
		|| $(BIN)/playwright install chromium

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.dev: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev,eval,demo]"
	$(BIN)/python -m pip install --no-deps llava-torch==1.2.2.post1  # its pins are years old
	touch $@

$(OLDEST)/.done: | $(BIN)/python
	$(BIN)/python -m pip install --upgrade --target $(OLDEST) "transformers==5.17.*"
	touch $@
