PYTHON ?= python3
PEER_WORKERS ?= 5
BIN := .venv/bin
# The tests start thousands of processes, each of which would otherwise compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run demo demo-fleet test test-peers test-guest campaign lint bench deb rpm protos reference clean

run: .venv/.run  ## check this node
	@$(BIN)/nodevet check

demo: .venv/.run  ## a simulated node loses a GPU and gets it back
	@$(BIN)/python tools/demo.py

demo-fleet: .venv/.hub  ## the hub's web page, on a simulated fleet
	@$(BIN)/python tools/demo_fleet.py $(if $(PORT),--port $(PORT))

# With worksteal, no worker is left alone with a file of slow tests.
test: .venv/.test
	$(BIN)/pytest -q -n 4 --dist worksteal

# Five workers keep two cores busy. A file's tests share its cluster; conftest.py orders the files.
test-peers: .venv/.test  ## root, on Debian
	tests/peers/install
	$(BIN)/pytest -q -m 'peer and not guest' -n $(PEER_WORKERS) --dist loadfile --no-loadscope-reorder --durations 10

test-guest: .venv/.test  ## root, on Debian
	tests/peers/install kubernetes containerd guest
	$(BIN)/pytest -q -m guest --durations 5

campaign: .venv/.test  ## root, on Debian; SEED=1 MINUTES=20 DATABASE=sqlite OLD=0; MINUTES=0 is the short form
	tests/peers/install --system
	$(if $(filter postgres,$(DATABASE)),tests/peers/install postgresql)
	$(BIN)/python -m campaign --seed $(or $(SEED),1) --minutes $(or $(MINUTES),20) \
		--database $(or $(DATABASE),sqlite) --old $(or $(OLD),0)

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.test
	$(BIN)/python benchmarks/run.py $(ONLY)

deb rpm: .venv/.made  ## a package in dist/; NODE_PYTHON=/usr/bin/python3.11, RELEASE=2
	@$(BIN)/python packaging/build.py $@ $(if $(NODE_PYTHON),--python $(NODE_PYTHON)) $(if $(RELEASE),--release $(RELEASE))

reference: .venv/.run  ## rewrite the generated pages of docs/
	$(BIN)/python tools/reference.py

# An old generator on purpose: its code runs on every protobuf from 5.26 on. It needs Python 3.11 or 3.12.
protos:
	$(PYTHON) -m venv .venv/protoc && .venv/protoc/bin/pip install -q grpcio-tools==1.64.1 setuptools
	cd src && ../.venv/protoc/bin/python -m grpc_tools.protoc -I . --python_out=. --pyi_out=. $$(find nodevet -name '*.proto')

clean:
	rm -rf .venv .peers

# Debian's Python lacks ensurepip until python3-venv is installed. An old pip writes a slow start-up script.
.venv/.made:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nodevet needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Installing into .venv"
	@$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install -q --upgrade pip
	@touch $@

.venv/.run: pyproject.toml .venv/.made
	@$(BIN)/pip install -q -e .
	@touch $@

.venv/.hub .venv/.test .venv/.lint: .venv/.%: .venv/.run
	@$(BIN)/pip install -q -e '.[$*]'
	@touch $@
