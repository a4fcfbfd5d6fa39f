# Each target sets up its own virtual environment. Choose another Python with PYTHON=python3.13.
PYTHON ?= python3
VENV ?= .venv-$(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

# The extra that lets JAX use this machine's accelerators. Override it with ACCELERATOR=cuda, cuda12,
# tpu or nothing. CUDA 13 needs driver 580 and a GPU from the T4 on. 0x1ae0 is Google's PCI vendor id.
ACCELERATOR ?= $(shell if nvidia-smi -L >/dev/null 2>&1; then \
	nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader \
	| awk -F, '$$1 + 0 < 580 || $$2 + 0 < 7.5 { old = 12 } END { print "cuda" old }'; \
	elif [ -e /dev/accel0 -o -e /dev/vfio/0 ] && grep -qs 0x1ae0 /sys/bus/pci/devices/*/vendor; \
	then echo tpu; fi)

.PHONY: demo test test-long test-upgrade test-sweep test-compilers test-notebooks test-install
.PHONY: reference lint bench bench-kernels check-hardware

# Pass options with ARGS, as in: make demo ARGS="--text book.txt"
demo: $(VENV)/.examples $(addprefix $(VENV)/.,$(ACCELERATOR))
	$(BIN)/python examples/train_gpt.py $(ARGS)

test: $(VENV)/.test
	$(PYTEST) -m "not long and not sweep" $(ARGS)

# Whole examples, DeepSpeed's recordings, killed processes, large programs and wide sweeps.
test-long: $(VENV)/.test
	$(PYTEST) -m long $(ARGS)

# The core tests, under the flags that are JAX's next defaults.
CORE := jaxpr passes sharding/test_memory.py planning/test_report.py \
	activations/test_budgets.py::test_offloaded_activations activations/test_tiles.py \
	$(patsubst %,grad/test_%.py,plain_jax microbatches microbatch_losses)
test-upgrade: $(VENV)/.test
	$(PYTEST) --upgrade -m "not long" $(CORE:%=tests/%) $(ARGS)

# Each public function of JAX, against one device.
test-sweep: $(VENV)/.test
	$(PYTEST) -m sweep tests/grad/test_sweep.py $(ARGS)

# Compiles for TPUs, an H100 and a T4, and needs none. The compilers get an environment of their own,
# because JAX loads an installed one unless it is told not to. The tests of a compiler that is not
# installed are listed as skipped.
COMPILERS ?= tpu gpu-compiler
test-compilers:
	$(MAKE) VENV=$(VENV)-compilers $(addprefix $(VENV)-compilers/.,test $(COMPILERS))
	$(VENV)-compilers/bin/python -m pytest tests/compilers tests/notebooks/test_compiled_*.py \
		--numprocesses=2 --dist=worksteal $(ARGS)

test-notebooks: $(VENV)/.test $(VENV)/.notebooks
	$(BIN)/python -m pytest tests/notebooks --ignore-glob='*/test_compiled_*' $(ARGS)

# Installs a copy of the checkout into clean environments, in each way that the manual gives.
test-install: $(VENV)/.test
	$(BIN)/python -m pytest tests/install $(ARGS)

# Writes docs/api.md from the docstrings.
reference: $(VENV)/.test
	$(BIN)/python docs/reference.py

# Downloads SmolLM2-135M. ARGS="--parts small" leaves it out.
# DeepSpeed and FSDP2 take part unless PEERS is set to nothing. They do not run on TPUs.
PEERS ?= $(if $(filter tpu,$(ACCELERATOR)),,peers)
bench: $(addprefix $(VENV)/.,benchmarks $(ACCELERATOR) $(PEERS))
	PYTHONPATH=benchmarks:examples $(BIN)/python -m side_by_side $(ARGS)

bench-kernels: $(VENV)/.examples $(addprefix $(VENV)/.,$(ACCELERATOR))
	$(BIN)/python benchmarks/kernels.py $(ARGS)

# It downloads nothing if PYTHON can already run zero_jax on this machine's accelerators. Otherwise
# it uses the virtual environment, like the other targets.
READY = import jax, zero_jax; assert not "$(ACCELERATOR)" or jax.default_backend() != "cpu"
check-hardware:
	@python=$(PYTHON); \
	if ! $$python -c '$(READY)' 2>/dev/null; then \
		echo "$$python cannot run zero_jax on this machine's devices, so $(VENV) is used."; \
		$(MAKE) $(VENV)/.$(or $(ACCELERATOR),examples) && python=$(BIN)/python || exit; \
	fi; \
	PYTHONPATH=.:benchmarks:examples$${PYTHONPATH:+:$$PYTHONPATH} \
		exec $$python -m check_hardware $(if $(ACCELERATOR),--accelerator) $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("zero_jax needs Python 3.11 or later. Choose one with: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each dependency group in pyproject.toml. pip reads those from 25.1 on.
GROUPS := benchmarks lint peers test
$(GROUPS:%=$(VENV)/.%): $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --editable . --group $*
	touch $@

# And one for each extra.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
