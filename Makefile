# Everything is installed inside this folder: uv in .tools if it is missing, the rest in .venv.
UV := $(shell command -v uv || echo .tools/bin/uv)
# .python-version is for hosts that read the Procfile. Here, any Python that is new enough will do.
SYNC := $(UV) sync --quiet --frozen --inexact --python '>=3.11'

.PHONY: dev check test test-installs lint bench soak

dev: $(UV)
	@$(SYNC) --no-default-groups
	@exec .venv/bin/taskflow dev

# The quick tier. tests/support/tiers.py knows which tests start a process.
check: export PYTHONDONTWRITEBYTECODE =
check: lint
	.venv/bin/pytest -m 'not processes and not installs' --numprocesses auto --maxprocesses 6 --dist worksteal $(ARGS)

# Most tests start and wait on other processes, so more run at once than there are cores.
# The code is compiled once beforehand, and collecting does that for the tests and their libraries.
# Files are handed out whole, in the order of tests/support/ordering.py.
test: export PYTHONDONTWRITEBYTECODE =
test: $(UV)
	@$(SYNC)
	@.venv/bin/python -m compileall -q engine/taskflow api beat cli shared workers tests/support
	@.venv/bin/pytest --collect-only >/dev/null || true
	.venv/bin/pytest -m 'not installs' --numprocesses 6 --dist loadfile --no-loadscope-reorder $(ARGS)

# Those that build a wheel or an environment.
test-installs: export PYTHONDONTWRITEBYTECODE =
test-installs: $(UV)
	@$(SYNC)
	.venv/bin/pytest -m installs --numprocesses 3 --dist worksteal $(ARGS)

lint: $(UV)
	@$(SYNC)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

bench: $(UV)
	@$(SYNC) --group bench
	.venv/bin/python -m benchmarks $(ARGS)

soak: $(UV)
	@$(SYNC)
	.venv/bin/python -m benchmarks.soak $(ARGS)

.tools/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.tools" # from where pyenv does not read .python-version
	.tools/bin/pip install --quiet uv
