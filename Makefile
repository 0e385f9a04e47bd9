PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --python
LOWEST := .venv/lowest
# A quick cross-section for `test-lowest`, with ONNX export.
LOWEST_TESTS := tests/cli/test_cli.py tests/test_conditions.py tests/manifests/test_excel.py \
	tests/models/test_networks.py tests/models/test_pretrained.py \
	tests/lineage/test_model_export.py::test_an_onnx_file_scores_as_the_workspace_does_without_torch

# glibc would return each large tensor's memory to the kernel, and page faults would take a tenth of the time.
TEST_ENVIRONMENT := OMP_NUM_THREADS=1 MALLOC_MMAP_THRESHOLD_=268435456 MALLOC_TRIM_THRESHOLD_=536870912

# Without a bytecode cache, each worker and subprocess compiles torch and the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install test test-lowest lint demo docs bench bench-labels bench-posters bench-shipping bench-adoption

install: .venv/.installed

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) .venv --editable '.[dev]'
	touch $@ .venv/.runtime

# The demo needs no extra and no development tool.
.venv/.runtime: pyproject.toml | $(BIN)/uv
	$(INSTALL) .venv --editable .
	touch $@

# The lowest version of each required dependency that pyproject.toml allows, and no extra.
$(LOWEST)/.installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(INSTALL) $(LOWEST) --resolution lowest-direct --editable .
	$(INSTALL) $(LOWEST) hypothesis playwright pytest soundfile
	touch $@

# Three workers on two cores, since the server's and the browser's tests mostly wait.
test: install
	$(TEST_ENVIRONMENT) $(BIN)/python -m pytest -n 3 --dist loadgroup

test-lowest: $(LOWEST)/.installed
	$(TEST_ENVIRONMENT) $(LOWEST)/bin/python -m pytest -q -p no:cacheprovider $(LOWEST_TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/.runtime
	$(BIN)/curator demo

docs: install
	$(BIN)/python docs/generate.py

# scikit-activeml is the alternative that selection is timed against.
bench: install
	$(INSTALL) .venv --editable '.[bench]'
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.rounds
	$(BIN)/python -m benchmarks.commands

bench-labels: install
	$(BIN)/python -m benchmarks.weak_labels
	$(BIN)/python -m benchmarks.rare_spoofs

bench-shipping: install
	$(BIN)/python -m benchmarks.shipping
	$(BIN)/python -m benchmarks.partial_spoofs

bench-adoption: install
	$(BIN)/python -m benchmarks.adoption

bench-posters: install
	$(BIN)/python -m benchmarks.posters
