# Each target makes the environment that it needs. TORCH picks the version: make check TORCH=2.16.0
TORCH ?= 2.13.0
PYTHON ?= python3
VENV ?= .venv-$(TORCH)
BIN := $(VENV)/bin
# One worker for each core that this process may use. If memory is short, give fewer: make test JOBS=2
JOBS ?= $(shell $(PYTHON) -c "import os; print(len(os.sched_getaffinity(0)))")

.PHONY: check quick unit test lint periodic report test-lowest test-device test-gpu test-xla
check: $(VENV)/ready
	$(BIN)/pytest --no-header -k test_2d_fsdp_tp_ac_compile $(ARGS)

quick: $(VENV)/ready
	$(MAKE) --no-print-directory --jobs=2 --output-sync unit lint

unit: $(VENV)/ready
	$(BIN)/pytest --quiet tests/unit $(ARGS)

test: $(VENV)/ready
	$(BIN)/pytest -n $(JOBS) --dist worksteal $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

periodic: $(VENV)/ready
	PATH="$(abspath $(BIN)):$$PATH" tools/periodic.sh $(ARGS)

report: $(VENV)/ready
	PATH="$(abspath $(BIN)):$$PATH" tools/report.sh

test-lowest: .venv-lowest/ready
	.venv-lowest/bin/pytest --quiet tests/lowest $(ARGS)

test-device: $(VENV)/ready
	$(BIN)/python tests/device/run.py $(ARGS)

# This one installs nothing: it uses the Python and the torch that are there.
test-gpu:
	$(PYTHON) tools/gpu_acceptance.py $(ARGS)

test-xla: .venv-xla/ready
	PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 .venv-xla/bin/pytest tests/xla -m xla $(ARGS)

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet torch==$(TORCH) --editable '.[dev]'
	touch $@

.venv-lowest/ready: pyproject.toml
	$(PYTHON) -m venv --clear .venv-lowest
	$(PYTHON) tools/lowest_versions.py > .venv-lowest/constraints.txt
	.venv-lowest/bin/pip install --quiet --constraint .venv-lowest/constraints.txt torch==$(TORCH) --editable .
	touch $@

.venv-xla/ready: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install --quiet uv
	.venv-xla/bin/uv pip install --quiet --python .venv-xla/bin/python torch==2.9.0 --editable '.[xla]'
	touch $@
