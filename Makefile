# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL ?= $(BIN)/python -m pip install --disable-pip-version-check
INSTALL := $(PIP_INSTALL) --quiet -c constraints.txt

.PHONY: install demo test lint docs test-trainers test-cluster test-prism test-flink clean

install: .venv/.installed

demo: .venv/.installed
	$(BIN)/genobeam demo

# Three workers keep two cores busy, since many tests wait for a process of their own. As in
# a build's workers, glibc keeps freed memory, and is spared faulting it in again.
test: export MALLOC_MMAP_THRESHOLD_ = 33554432
test: export MALLOC_TRIM_THRESHOLD_ = 134217728
test: .venv/.tools
	bash -c 'source .ci/torch || echo "PyTorch could not be installed, so its tests are skipped."; \
	    OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 3 --dist loadfile'
	@echo "Not run: any test listed above as SKIPPED; Slurm, Dask, object stores and Beam's other" \
	    "runners (make test-cluster); and the training frameworks (make test-trainers)."

lint: .venv/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.tools
	$(BIN)/mkdocs build --strict

# enformer-pytorch pins an old transformers, of which it uses only the base class.
# alphagenome-pytorch asks for Python 3.12, though what the tests use of it runs on 3.11.
test-trainers: .venv/.tools
	bash -c 'source .ci/torch && $(INSTALL) -r tests/trainers/requirements.txt \
	    && $(INSTALL) --no-deps enformer-pytorch==0.8.12 \
	    && $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-deps \
	        --ignore-requires-python alphagenome-pytorch==0.3.1 \
	    && $(BIN)/python -m pytest -q tests/trainers'

test-cluster: .venv/.dask .cluster/prism
	tests/cluster/run $(BIN)/python
	tests/cluster/isolated/run $(BIN)/python

test-prism: .venv/.dask .cluster/prism
	tests/cluster/isolated/run $(BIN)/python -k test_prism

test-flink: .venv/.tools
	tests/cluster/run --flink $(BIN)/python

clean:
	rm -rf .venv .cluster build dist site *.egg-info

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 14) else "genobeam needs Python 3.11, 3.12 or 3.13, for which its dependencies have wheels. This is " + sys.version.split()[0] + ". Name another: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: setup.py requirements-light.txt constraints.txt | $(BIN)/python
	@echo "Installing genobeam in .venv. The first time, this takes a few minutes."
	$(INSTALL) -e .
	touch $@

.venv/.tools: .venv/.installed
	$(INSTALL) -e '.[test,lint]'
	touch $@

.venv/.dask: .venv/.tools
	$(INSTALL) -e '.[dask]'
	touch $@

.cluster/prism:
	.ci/prism
