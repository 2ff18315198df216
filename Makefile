PYTHON ?= python3
CHAOS ?= --seeds 1 2 3 4 5
VENV := .venv
LOCK := uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header

# Last on PATH, so that a `temporal` of your own wins over the development copy.
export PATH := $(PATH):$(CURDIR)/$(VENV)/bin

# Tests start hundreds of Python processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint chaos simulate bench histories lock

demo: $(VENV)/installed
	$(VENV)/bin/sluicegate demo

# The tests that use no Temporal server and are not marked `slow`.
quick: $(VENV)/installed
	$(VENV)/bin/pytest --quick -n 3

# More processes than cores, since a test mostly waits.
test: $(VENV)/installed .venv-pygeoapi/installed
	$(VENV)/bin/pytest -n 8 --maxschedchunk 1

lint: $(VENV)/installed
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-logo

chaos: $(VENV)/installed
	$(VENV)/bin/python -m tests.chaos $(CHAOS)

simulate: $(VENV)/installed
	$(VENV)/bin/python -m tests.simulation --steps 1000000

bench: $(VENV)/installed .venv-bench/installed .venv-curator/installed
	$(VENV)/bin/python -m benchmarks $(BENCH)

histories: $(VENV)/installed
	$(VENV)/bin/python -m tests.replay.record

lock:
	$(LOCK) --all-extras pyproject.toml requirements/dev.in -o requirements/dev.txt
	$(LOCK) requirements/pygeoapi.in -o requirements/pygeoapi.txt
	$(LOCK) requirements/bench.in -o requirements/bench.txt
	$(LOCK) requirements/curator.in -o requirements/curator.txt

$(VENV)/installed: requirements/dev.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --require-hashes -r requirements/dev.txt
	$(VENV)/bin/pip install --quiet --no-deps --no-build-isolation -e .
	touch $@

# Programs that we test or measure against, each apart from our own dependencies.
# Without --no-deps, an older pip takes a pinned package that is wanted with extras for unpinned.
.venv-%/installed: requirements/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --require-hashes --no-deps -r $<
	touch $@
