# `make run` and `make test` do all the set-up that they need. Pass options with ARGS="...".
PYTHON ?= python3
BIN := .venv/bin
ARM64_PACKAGES := gcc-aarch64-linux-gnu libc6-dev-arm64-cross

.PHONY: run test-quick test test-slow list-slow soak mutants history lint bench-speed bench-waits bench-monitor bench-values bench-release results docs dist
.PHONY: setup packages test-packages

run: setup
	$(BIN)/dmagate run $(ARGS)

test-quick: setup
	$(BIN)/pytest -n 2 --dist loadfile harness/tests/quick $(ARGS)

test: setup test-packages
	$(BIN)/dmagate build
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# JOB names some of those that `make list-slow` shows. AGAIN=1 also runs those that have passed on this code.
test-slow: setup
	$(BIN)/python harness/tools/slow_jobs.py $(if $(AGAIN),--again) $(JOB) -- $(ARGS)

list-slow: setup
	@$(BIN)/python harness/tools/slow_jobs.py --list

soak: setup
	@sh harness/tools/install-packages.sh $(ARM64_PACKAGES)
	$(BIN)/pytest harness/tests/soak $(ARGS)

mutants: setup
	$(BIN)/python harness/mutants/score.py $(ARGS)

history: setup
	$(BIN)/python harness/history/fixes.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python harness/tools/c_cycles.py
	$(BIN)/python harness/tools/checkpatch.py

bench-speed: setup
	$(BIN)/python harness/benchmarks/speed.py $(ARGS)

bench-waits: setup
	$(BIN)/python harness/benchmarks/waits.py $(ARGS)

bench-monitor: setup
	$(BIN)/python harness/benchmarks/monitor.py $(ARGS)

bench-values: setup
	$(BIN)/python harness/benchmarks/values.py

bench-release: setup
	$(BIN)/python harness/benchmarks/release.py

# Renews results/ and the pages: from a new default run, or from what the --out folders in FROM hold.
results: setup
	$(if $(FROM),,$(BIN)/dmagate run --out dmagate-out/matrix)
	$(BIN)/python harness/tools/record.py $(or $(FROM),dmagate-out/matrix)
	$(MAKE) docs

docs: setup
	$(BIN)/python harness/tools/catalogue_page.py >docs/catalogue.md
	$(BIN)/python harness/tools/api_page.py >docs/api.md
	$(BIN)/python harness/tools/bugs_page.py >docs/bugs.md
	$(BIN)/python harness/tools/drivers_page.py
	$(BIN)/python harness/tools/kernels_page.py >docs/kernel-verdicts.md
	$(BIN)/python harness/tools/picture.py
	for file in results bench audit; do $(BIN)/dmagate schema $$file >docs/$$file.schema.json; done

dist: setup
	@sh harness/tools/install-packages.sh $(ARM64_PACKAGES)
	$(BIN)/python harness/tools/dist.py $(ARGS)

# Under PYTHONDONTWRITEBYTECODE, which many containers set, each worker would compile each changed file again.
setup: packages .venv/installed
	@$(BIN)/python -m compileall -q harness/dmagate

packages:
	@sh harness/tools/install-packages.sh

test-packages: packages
	@sh harness/tools/install-packages.sh chromium npm

.venv/installed: pyproject.toml | packages
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
