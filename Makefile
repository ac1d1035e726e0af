# Everything is installed inside this folder: uv in .tools if it is missing, the rest in .venv.
UV := $(shell command -v uv || echo .tools/bin/uv)
# .python-version is for hosts that read the Procfile. Here, any Python that is new enough will do.
SYNC := $(UV) sync --quiet --frozen --inexact --python '>=3.11'

.PHONY: dev check test test-slow test-lowest test-newest lint bench soak

dev: $(UV)
	@$(SYNC) --no-default-groups
	@exec .venv/bin/taskflow dev

# The quick tier. tests/support/tiers.py knows which tests start a process.
check: export PYTHONDONTWRITEBYTECODE =
check: lint
	.venv/bin/pytest -m 'not processes and not slow' --numprocesses auto --maxprocesses 6 --dist worksteal $(ARGS)

# Most tests start and wait on other processes, so more run at once than there are cores.
# The code is compiled once beforehand, and collecting does that for the tests and their libraries.
# Files are handed out whole, in the order of tests/support/ordering.py.
test: export PYTHONDONTWRITEBYTECODE =
test: $(UV)
	@$(SYNC)
	@.venv/bin/python -m compileall -q engine/taskflow api beat cli shared workers tests/support
	@.venv/bin/pytest --collect-only >/dev/null || true
	.venv/bin/pytest -m 'not slow' --numprocesses 6 --dist loadfile --no-loadscope-reorder $(ARGS)

# Those that take far longer than most.
test-slow: export PYTHONDONTWRITEBYTECODE =
test-slow: $(UV)
	@$(SYNC)
	.venv/bin/pytest -m slow --numprocesses 4 --dist worksteal $(ARGS)

# What runs on other versions too: every host, on PostgreSQL and with real workers.
OF_EVERY_HOST := -m 'not slow' --numprocesses 4 --dist loadfile --no-loadscope-reorder \
	$(addprefix tests/engine/,asgi django operations test_*.py dashboard/test_asgi.py dashboard/test_django.py) \
	$(addprefix tests/engine/,dashboard/test_loopback.py jobs/test_values.py jobs/workflow/test_parts.py) \
	tests/acceptance/test_lifespan.py tests/acceptance/test_beats.py::test_schedule_run_with_work_needs_no_daemon
# What leans most on the libraries. redis 5.0 itself cannot log in with both protocol=3 and health_check_interval.
OF_THE_LIBRARIES := $(addprefix tests/engine/,admission cli database hosting ledger jobs/test_tracing.py) \
	$(addprefix tests/engine/,monitoring/test_job_metrics.py schedule/test_planner.py schedule/test_timing.py) \
	tests/cli/test_commands.py tests/acceptance/test_pgbouncer.py \
	--deselect 'tests/engine/hosting/test_urls.py::test_redis_works_with_an_odd_password_and_the_allowed_options[3]'
# What leans most on Python's internals: annotations, asyncio, threads and forks.
OF_THE_INTERPRETER := $(addprefix tests/engine/,base jobs/test_executor.py worker/test_forking.py) \
	$(addprefix tests/engine/jobs/workflow/,test_faithful_replay.py test_side_by_side.py) \
	tests/acceptance/test_runners.py

# The engine on the floors of engine/pyproject.toml. The other libraries stay as they are locked, where they can.
test-lowest: export PYTHONDONTWRITEBYTECODE =
test-lowest: $(UV)
	@$(SYNC)
	@$(UV) venv --quiet --allow-existing --python .venv/bin/python .tools/lowest
	@$(UV) export --quiet --frozen --no-hashes --no-emit-project --output-file .tools/lowest.txt
	@.venv/bin/python -m tests.support.floors | $(UV) pip compile --quiet --python .tools/lowest --output-file .tools/lowest.txt -
	@echo '--editable .' | $(UV) pip sync --quiet --python .tools/lowest .tools/lowest.txt -
	.tools/lowest/bin/pytest $(OF_EVERY_HOST) $(OF_THE_LIBRARIES) $(ARGS)

# On the newest Python of this machine, which has the newest Django.
test-newest: export PYTHONDONTWRITEBYTECODE =
test-newest: $(UV)
	@UV_PROJECT_ENVIRONMENT=.tools/newest $(UV) sync --quiet --frozen --python "$$(.ci/newest-python)" --no-dev --group test
	.tools/newest/bin/pytest $(OF_EVERY_HOST) $(OF_THE_INTERPRETER) $(ARGS)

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
