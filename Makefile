# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
NATIVE_SOURCES := CMakeLists.txt $(shell find csrc -type f)
CPP_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h')

# Rebuilds only what changed. Test builds emulate the instruction sets that a processor may lack.
INSTALL := $(BIN)/pip install -q --no-build-isolation -Cbuild-dir=build
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test fuzz bench gpu-check gpu-wheels neon-check lint format install dev browser clean

demo: install
	$(BIN)/forerun generate HuggingFaceTB/SmolLM2-1.7B-Instruct \
		--speculative-model HuggingFaceTB/SmolLM2-135M-Instruct \
		--prompt "Explain how a bicycle gear works."

# Tests start hundreds of interpreters, which need cached bytecode. Files go in their own order,
# since xdist's would leave those with a few long tests to one worker at the end.
test: dev browser
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n logical --maxprocesses 4 \
		--dist loadfile --no-loadscope-reorder --durations 15

.PHONY: soak
soak: dev
	OMP_NUM_THREADS=1 SOAK_MINUTES=$(or $(SOAK_MINUTES),20) $(BIN)/pytest -s tests/soak

# ARGS names the prompts and the peers' servers; see docs/performance.md.
bench: install
	$(BIN)/python benchmarks/peers.py $(or $(ARGS),--help)

# ARGS may name targets, and --seconds for each; see docs/contributing.md.
fuzz: dev
	$(BIN)/pip install -q atheris
	OMP_NUM_THREADS=1 PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
neon-check:
	mkdir -p build
	aarch64-linux-gnu-g++ -std=c++20 -O2 -static -march=armv8.2-a+dotprod -Icsrc -ffp-contract=off \
		-fno-math-errno tests/native/cross_check.cpp csrc/core/*.cpp csrc/ops/*.cpp csrc/weights/*.cpp \
		csrc/kernels/*.cpp csrc/kernels/portable/*.cpp csrc/kernels/neon/*.cpp -o build/neon-check
	qemu-aarch64 -cpu neoverse-n1 build/neon-check neon
	qemu-aarch64 -cpu max build/neon-check i8mm

# WHEELS names a folder that gpu-wheels has filled, so that no network is needed; see docs/gpu.md.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(if $(WHEELS),--wheels "$(WHEELS)") $(ARGS)

gpu-wheels:
	$(PYTHON) scripts/gpu_check.py --download $(if $(WHEELS),--wheels "$(WHEELS)")

# The tests of the C++, with every report fatal. The interpreter is not instrumented, so its leaks
# are not looked for. ThreadSanitizer cannot start threads after a fork.
SANITIZED_TESTS := -m pytest -q --capture=sys -m 'not gpu' tests/native \
	--deselect tests/native/test_sampler.py::test_samples_follow_the_distribution \
	$(addprefix tests/engine/test_same_tokens.py::,test_on_every_instruction_set test_random_trees \
		test_planned_trees_from_several_drafters)
preload = LD_PRELOAD="$$($(CXX) -print-file-name=$(1)) $$($(CXX) -print-file-name=libstdc++.so)"

.PHONY: sanitize sanitize-address sanitize-thread package-check emulator
sanitize: sanitize-address sanitize-thread

sanitize-address: build/sanitize-address/.installed
	OMP_NUM_THREADS=1 PYTHONMALLOC=malloc UBSAN_OPTIONS=print_stacktrace=1 \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:malloc_context_size=6 \
		$(call preload,libasan.so) $(<D)/bin/python $(SANITIZED_TESTS) $(ARGS)

# ThreadSanitizer cannot see the locks of the tokenizers library, so that stays on one thread.
sanitize-thread: build/sanitize-thread/.installed
	OMP_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false \
		TSAN_OPTIONS=halt_on_error=1:allocator_may_return_null=1 \
		$(call preload,libtsan.so) $(<D)/bin/python $(SANITIZED_TESTS) -k 'not fork' $(ARGS)

build/sanitize-address/.installed: SANITIZERS := address,undefined,float-cast-overflow
build/sanitize-thread/.installed: SANITIZERS := thread
# An environment with its own build of the module, which sees the packages of .venv.
build/sanitize-%/.installed: .venv/.dev pyproject.toml $(NATIVE_SOURCES)
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/python -c 'import sys; print(*sys.path[1:], sep="\n")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
	$(@D)/bin/python -m pip install -q --no-build-isolation --no-deps --ignore-installed \
		-Cbuild-dir=$(@D)/native -Ccmake.build-type=Debug -Cinstall.strip=false \
		-Ccmake.define.FORERUN_SANITIZERS=$(SANITIZERS) -e .
	touch $@

# ARGS='-k wheel' picks some of the installs; see docs/contributing.md.
package-check: dev emulator
	$(BIN)/pytest --durations 5 tests/installs/check_installs.py $(ARGS)

emulator:
	@command -v qemu-x86_64 > /dev/null \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
			apt-get install -qq --no-install-recommends qemu-user > /dev/null; } \
		|| echo "qemu-user could not be installed, so old processors will not be tried."

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)

format: dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CPP_FILES)

# For the playground's tests, which skip without it. Only root can use apt.
browser:
	@command -v chromium > /dev/null || command -v google-chrome > /dev/null \
		|| { [ "$$(id -u)" = 0 ] && apt-get update -qq && DEBIAN_FRONTEND=noninteractive \
			apt-get install -qq --no-install-recommends chromium fonts-dejavu-core > /dev/null; } \
		|| echo "Chromium could not be installed, so the playground's tests will be skipped."

install: .venv/.installed
dev: .venv/.dev

.venv/.tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --upgrade pip scikit-build-core nanobind cmake ninja
	touch $@

.venv/.installed: .venv/.tools pyproject.toml $(NATIVE_SOURCES)
	$(INSTALL) -e .
	touch $@

# torch serves only the tests, where transformers is the oracle.
.venv/.dev: .venv/.tools pyproject.toml $(NATIVE_SOURCES)
	$(BIN)/pip install -q torch==2.13.0
	$(INSTALL) -Ccmake.define.FORERUN_EMULATED_SETS=ON -e '.[dev]'
	touch $@ .venv/.installed

clean:
	rm -rf .venv build
