# Needs Python 3.11 or later. To choose one: make test PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: report test lint unit nbval notebooks

report: $(READY)
	$(BIN)/rgpr report --out report

test: lint unit nbval

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

unit: $(READY)
	$(BIN)/pytest

nbval: $(READY)
	TQDM_DISABLE=1 $(BIN)/pytest --nbval-lax --nbval-current-env notebooks

# Refreshes the committed outputs. For one notebook: make notebooks ONLY=far_away
notebooks: $(READY)
	TQDM_DISABLE=1 $(BIN)/jupyter nbconvert --execute --inplace \
		--ExecutePreprocessor.record_timing=False \
		--ExecutePreprocessor.store_widget_state=False notebooks/*$(ONLY).ipynb

$(READY): requirements.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("rgpr needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt -e ".[dev]"
	touch $@
