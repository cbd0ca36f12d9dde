# Every target sets up what it needs in .venv. PYTHON is the interpreter that .venv is made from.
PYTHON ?= python3

BIN := .venv/bin
ACTIVATED := PATH="$(CURDIR)/$(BIN):$$PATH"
CXX_FILES := $(shell find csrc benchmarks tests -name '*.cpp' -o -name '*.cu' -o -name '*.h')
# Folders too, so that removing a file counts as a change.
BUILD_INPUTS := $(shell find csrc cmake) CMakeLists.txt pyproject.toml setup.py .venv/.requirements
ifeq ($(wildcard gradcomp/_native*.so),)
BUILD_INPUTS += missing-extension
endif
INSTALL := $(ACTIVATED) pip install --quiet --no-deps --no-build-isolation --editable .
# Each architecture takes about a minute to compile. These are the oldest, and the one tuned for.
TORCH_CUDA_ARCH_LIST ?= 7.5+PTX 9.0
# A file's tests share its builds and launches, so each file stays in one process.
IN_PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Ranks wait for each other all the time, and take four times as long beside other work.
IN_TURN := tests/test_horovod.py tests/test_ddp.py tests/test_mpi.py
# pip is told not to compile modules, most of which nothing imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test test-cuda-emulated gpu-check lint format check-arm clean test-packages \
  missing-extension
.NOTPARALLEL:

help:
	@echo "make demo                train on 8 Horovod ranks, dense and with DGC"
	@echo "make test                run all tests; with ARGS='-k dgc', pytest alone with those"
	@echo "make test-cuda-emulated  run the CUDA kernels' tests on this processor"
	@echo "make gpu-check           build, test and time the CUDA kernels on a GPU"
	@echo "make lint                ruff, mypy and clang-format"
	@echo "make format              apply ruff and clang-format"
	@echo "make check-arm           cross-compile the kernels for 64-bit Arm"
	@echo "make clean               remove .venv and all that was built here"

demo: .venv/.built
	$(BIN)/python -m gradcomp install-horovod
	$(ACTIVATED) horovodrun -np 8 --gloo python examples/digits.py

test: test-packages .venv/.built-strictly $(if $(ARGS),,test-cuda-emulated)
	$(BIN)/python -m gradcomp install-horovod
	$(ACTIVATED) pytest $(or $(ARGS),$(IN_PARALLEL) $(IN_TURN:%=--ignore=%))
	$(if $(ARGS),,$(ACTIVATED) pytest $(IN_TURN))

test-cuda-emulated: .venv/.built-strictly
	$(ACTIVATED) tests/emulator/run --numprocesses 2 $(ARGS)

# In the Python that it finds, since a GPU machine has a torch of its own and may be offline.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(ARGS)

lint: .venv/.built-strictly
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(CXX_FILES)

format: .venv/.requirements
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

# The flags are those of CMakeLists.txt.
check-arm:
	@command -v aarch64-linux-gnu-g++ >/dev/null || $(call apt-install,g++-aarch64-linux-gnu)
	for file in csrc/cpu/*.cpp; do \
	  aarch64-linux-gnu-g++ -std=gnu++17 -O3 -DNDEBUG -fPIC -fvisibility=hidden -fopenmp \
	    -Wall -Wextra -Werror -ffp-contract=off -fno-strict-aliasing -fno-math-errno \
	    -Icsrc -DGRADCOMP_ISA=baseline -c $$file -o /dev/null || exit 1; \
	done

clean:
	rm -rf .venv build dist *.egg-info gradcomp/*.so .mypy_cache .pytest_cache .ruff_cache
	find . -name __pycache__ -prune -exec rm -rf {} +

.venv/.requirements: requirements-dev.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --requirement requirements-dev.txt
	@touch $@

# A new compiler's warning should stop a developer, and not someone who is trying the demo.
.venv/.built: $(BUILD_INPUTS)
	GRADCOMP_CUDA=OFF $(INSTALL)
	@touch $@

.venv/.built-strictly: $(BUILD_INPUTS)
	GRADCOMP_WERROR=ON TORCH_CUDA_ARCH_LIST="$(TORCH_CUDA_ARCH_LIST)" $(INSTALL)
	@touch $@ .venv/.built

test-packages:
	@{ echo '#include <mpi.h>' | mpicxx -E -x c++ - && command -v mpirun && command -v ip; } \
	  >/dev/null 2>&1 || $(call apt-install,libopenmpi-dev openmpi-bin iproute2)

# Installs the packages $(1) if that takes no password. Otherwise prints the command, and fails.
define apt-install
{ [ "$$(id -u)" = 0 ] && sudo= || sudo="sudo -n"; \
  $$sudo apt-get --version >/dev/null 2>&1 || \
    { echo "Packages are missing. Run: sudo apt-get install $(1)" >&2; exit 1; }; \
  echo "Installing $(1)"; \
  $$sudo apt-get update -qq; \
  $$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(1); }
endef
