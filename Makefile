# Every target runs in .venv, which the first one creates. To use another environment: make test VENV=path/to/venv
VENV ?= .venv
PYTHON ?= python3
INSTALLED = $(VENV)/.nanoweather

.PHONY: demo test lint bench install

demo: $(INSTALLED)
	$(VENV)/bin/python train.py --model veincast --demo
	$(VENV)/bin/python evaluate.py runs/veincast-demo --leads 6,12,24,48,72 --baselines anomaly_persistence

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest -n 2 --dist worksteal

lint: $(INSTALLED)
	$(VENV)/bin/python -m pip install --quiet ruff mypy
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# BENCH passes options: make bench BENCH="--sections speed --models veincast"
bench: $(INSTALLED)
	$(VENV)/bin/python benchmarks/gpu_check.py $(BENCH)

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --editable ".[plot,test]"
	touch $@
