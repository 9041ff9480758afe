PYTHON ?= python3
ON_TWO_CORES = --numprocesses 2 --dist worksteal
# These depend least on the libraries' versions, and CI has no time to run them twice.
ON_ANY_STACK = tests/importers tests/test_cli.py tests/test_doc_examples.py \
	tests/notebook/test_examples.py tests/inference/test_scoring.py \
	$(foreach each,damage rewards sweep travelling worker,tests/runs/test_$(each).py)
WITH_GPU_TESTS = $(shell grep -rl --include 'test_*.py' mark.gpu tests)

.PHONY: wheel demo test test-slow test-cuda test-wheel test-hosts lint compat compat-slow docs screenshots benchmarks gpu-report

demo: .venv/.runtime
	.venv/bin/ftmagic demo

# Compiled first, for where Python is told to keep no bytecode: tests start hundreds of processes.
test: .venv/.dev
	.venv/bin/python -m compileall -q ftmagic tests/support
	.venv/bin/python -m pytest $(ON_TWO_CORES) -m "not slow"

test-slow: .venv/.dev
	.venv/bin/python -m pytest $(ON_TWO_CORES) -m slow

# `fp16]` would repeat a T4's `auto`, and only a real card has kernels that differ by precision.
test-cuda: test-cuda-T4 test-cuda-A10G

test-cuda-%: .venv/.dev
	.venv/bin/python -m pytest -m gpu -k "not fp16]" --simulate $* $(WITH_GPU_TESTS)

wheel: .venv/.runtime
	rm -rf dist
	.venv/bin/python -m pip wheel --quiet --no-deps --wheel-dir dist .

# Only torch is pinned, to the development stack's, since a host brings its own.
test-wheel: wheel
	$(PYTHON) -m venv --clear .venv-wheel
	.venv-wheel/bin/python -m pip install --quiet $$(grep ^torch== constraints/dev.txt) \
		"$$(ls dist/*.whl)[mlflow]" pytest
	.venv-wheel/bin/python -P -m pytest -o pythonpath= tests/install/test_wheel.py

test-hosts: wheel .venv/.dev
	.venv/bin/python -m pytest tests/install/test_hosts.py

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/python lint/structure.py

compat: .venv-compat/.test
	.venv-compat/bin/python -m compileall -q ftmagic tests/support
	.venv-compat/bin/python -m pytest $(ON_TWO_CORES) --kills 3 -m "not full_stack and not slow" \
		$(addprefix --ignore ,$(ON_ANY_STACK))
	.venv-compat/bin/python -m pytest $(ON_TWO_CORES) --simulate T4 tests/engine/test_gpu.py \
		-k "users_path or overflows"

compat-slow: .venv-compat/.test
	.venv-compat/bin/python -m pytest $(ON_TWO_CORES) -m "slow and not full_stack"
	.venv-compat/bin/python -m pytest $(ON_TWO_CORES) -m "not slow and not full_stack" $(ON_ANY_STACK)

docs: .venv/.dev
	.venv/bin/python docs/generate.py

screenshots: .venv/.dev
	.venv/bin/python docs/screenshots.py

benchmarks: .venv/.runtime
	for each in speed techniques memory preflight; do .venv/bin/python benchmarks/$$each.py || exit; done

# In the environment that has the GPU's torch, after `pip install ".[test]"`.
gpu-report:
	$(PYTHON) benchmarks/gpu_report.py

.venv/.runtime: pyproject.toml constraints/dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet --constraint constraints/dev.txt --editable .
	touch $@

.venv/.dev: .venv/.runtime
	.venv/bin/python -m pip install --quiet --constraint constraints/dev.txt --editable ".[dev]"
	touch $@

.venv-compat/.test: pyproject.toml constraints/compat.txt
	$(PYTHON) -m venv .venv-compat
	.venv-compat/bin/python -m pip install --quiet --constraint constraints/compat.txt --editable ".[test]"
	touch $@
