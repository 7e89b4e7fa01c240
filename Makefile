# `make demo` and `make test` do all the set-up on a fresh machine.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CURRENT_NATS := $(CURDIR)/build/current-nats
PACKAGES := $(patsubst %/__init__.py,%,$(filter-out tests/%,$(wildcard */__init__.py)))

# Debian puts nats-server in /usr/sbin, which is not on an ordinary user's PATH.
export PATH := $(PATH):/usr/sbin
# Container images often set this. The tests start hundreds of processes, which must not each compile what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test programs pytest bench lint types format constraints clean

demo: $(VENV)/.installed
	@sh scripts/require.sh nats-server || echo "Going on without nats-server."
	$(BIN)/flowstate demo

# Two at a time, to keep both cores of a small machine busy.
test: $(BIN)/pip
	@$(MAKE) --no-print-directory -j2 programs $(VENV)/.installed-extras
	@$(MAKE) --no-print-directory -j2 lint types pytest

programs:
	@sh scripts/require.sh nats-server git openssl postgres redis-server zsh fish dot chromium node npm
	@test -x $(CURRENT_NATS)/nats-server || sh scripts/current_nats.sh $(CURRENT_NATS)/nats-server

# Run again on a current nats-server: what the transport assumes of it, its logins, and the configurations written for it.
VERSIONED_TESTS := tests/sync/nats/test_assumptions.py tests/sync/nats/test_brokers.py \
	$(addprefix tests/cloud/test_broker_,config.py logins.py sites.py)
VERSIONED_ONLY := not (slow_frame or a_file_that or a_mistake_is_named)

pytest: $(VENV)/.installed-extras
	$(BIN)/pytest -n 3 --dist worksteal
	PATH="$(CURRENT_NATS):$$PATH" $(BIN)/pytest -n 3 --dist worksteal $(VERSIONED_TESTS) -k "$(VERSIONED_ONLY)"

# A folder of recorded runs and flights, where the tests look too. Without one the steps are generated.
DATA ?= $(wildcard ../shared/data)
bench: $(VENV)/.installed-extras build/automerge
	@sh scripts/require.sh nats-server
	$(BIN)/python benchmarks/peers/run.py --out build/bench $(if $(DATA),--data "$(DATA)")

build/automerge:
	@command -v npm >/dev/null || { echo "Automerge needs Node and npm: install them."; exit 1; }
	npm install --silent --ignore-scripts --prefix $@.new @automerge/automerge@3.5.0 && mv $@.new $@

lint: $(VENV)/.installed-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# The folders install under the name `flowstate`; mypy needs a link to see them so.
types: $(VENV)/.installed-extras
	@mkdir -p build/typecheck && ln -sfn ../.. build/typecheck/flowstate
	$(BIN)/mypy $(addprefix -p flowstate.,$(PACKAGES))

format: $(VENV)/.installed-extras
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# Pins what is installed for the project and its extras.
constraints: $(VENV)/.installed-extras
	$(BIN)/python scripts/requirements.py pins > constraints.txt.new && mv constraints.txt.new constraints.txt

clean:
	rm -rf build dist *.egg-info .pytest_cache .ruff_cache $(VENV)/.installed $(VENV)/.installed-extras

$(BIN)/pip:
	@sh scripts/venv.sh "$(PYTHON)" "$(VENV)"

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing FlowState into $(VENV)."
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e .
	@touch $@

$(VENV)/.installed-extras: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing FlowState into $(VENV) with every extra, since the tests use the real frameworks."
	$(BIN)/pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt -e ".[$$($(BIN)/python scripts/requirements.py extras)]"
	@touch $@ $(VENV)/.installed
