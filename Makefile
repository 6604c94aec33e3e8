# Needs Python 3.11 or later. To choose one: make test PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
# Tests run side by side, each on one thread: on a few cores that is far faster than threads.
JOBS ?= 2
DEVICE ?= cuda
PYTEST := OMP_NUM_THREADS=1 TQDM_DISABLE=1 $(BIN)/pytest -n $(JOBS)
READY := .venv/.installed

.PHONY: report test test-all lint unit simulated nbval nbval-gpu notebooks

report: $(READY)
	$(BIN)/rgpr report --out report

# mypy uses only one core, so it runs beside the tests.
test: $(READY)
	$(MAKE) --jobs=2 lint unit
	$(MAKE) simulated nbval

# Also needs git, chromium, chromedriver, and micromamba, mamba or conda.
test-all: test
	$(PYTEST) --dist worksteal -m slow
	$(PYTEST) --dist loadgroup tests/slow/test_*.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

unit: $(READY)
	$(PYTEST) --dist worksteal -m "not slow"

# In processes of their own, since the simulated device hides any real one.
simulated: $(READY)
	$(PYTEST) --dist worksteal tests/device/test_*.py

nbval: $(READY)
	$(PYTEST) --dist loadscope --nbval-lax --nbval-current-env notebooks

# On Apple's GPUs: make nbval-gpu DEVICE=mps
nbval-gpu: $(READY)
	$(BIN)/python -m tests.gpu --device $(DEVICE) --seconds 3600
	$(BIN)/pytest tests/slow/test_repeatable.py

# Refreshes the committed outputs, and the README's pictures. For one notebook: make notebooks ONLY=far_away
notebooks: $(READY)
	OMP_NUM_THREADS=1 TQDM_DISABLE=1 $(BIN)/jupyter nbconvert --execute --inplace \
		--ExecutePreprocessor.record_timing=False \
		--ExecutePreprocessor.store_widget_state=False notebooks/*$(ONLY).ipynb
	$(BIN)/python docs/pictures.py

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rgpr needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt -e ".[dev]"
	touch $@
