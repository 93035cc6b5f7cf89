# `make run` and `make test` do all the set-up that they need. Pass options with ARGS="...".
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow mutants lint bench-speed bench-release baseline docs dist setup packages test-packages

run: setup
	$(BIN)/dmagate run $(ARGS)

test: setup test-packages
	$(BIN)/dmagate build
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-slow: setup test-packages
	@sh harness/tools/install-packages.sh clang libclang-rt-dev lld llvm
	$(BIN)/pytest -m slow $(ARGS)

mutants: setup
	$(BIN)/python harness/mutants/score.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python harness/tools/c_cycles.py
	$(BIN)/python harness/tools/checkpatch.py

bench-speed: setup
	$(BIN)/python harness/benchmarks/speed.py $(ARGS)

bench-release: setup
	$(BIN)/python harness/benchmarks/release.py

baseline: setup
	$(BIN)/dmagate run
	$(BIN)/dmagate bench
	$(BIN)/dmagate audit -p hardened
	cp dmagate-out/results.json results/baseline/
	cp dmagate-out/bench.json dmagate-out/audit.json results/
	cp dmagate-out/figures/*.svg results/figures/

docs: setup
	$(BIN)/python harness/tools/catalogue_page.py >docs/catalogue.md
	$(BIN)/python harness/tools/api_page.py >docs/api.md
	$(BIN)/python harness/tools/drivers_page.py
	$(BIN)/python harness/tools/kernels_page.py >docs/kernel-verdicts.md
	for file in results bench audit; do $(BIN)/dmagate schema $$file >docs/$$file.schema.json; done

dist: setup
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
