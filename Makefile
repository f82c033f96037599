# Short names for what CMake does. Each target first installs the system packages that it lacks;
# PACKAGES=no skips that. See docs/contributing.md.

BUILD ?= build
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
FUZZ_SECONDS ?= 600
export CMAKE_GENERATOR ?= Ninja
export PACKAGES

# $(call configure,FOLDER,FLAGS), $(call compile,FOLDER,TARGETS), $(call check,FOLDER,FLAGS)
configure = cmake -S . -B $(1) --log-level=WARNING $(2) $(CMAKE_FLAGS)
compile = cmake --build $(1) -j $(JOBS) $(if $(2),--target $(2))
check = ctest --test-dir $(1) -j $(JOBS) --output-on-failure --no-tests=error $(2)

# For the builds that only tests use.
CHECKED = -DEBBKV_ASSERTIONS=ON -DCMAKE_C_FLAGS_RELEASE=-O1

.PHONY: all test test-all test-c quick demo compare gpu-bundle lint sanitize asan tsan asan-build \
        tsan-build fuzz install clean
.NOTPARALLEL:

all:
	@.ci/packages build mpi
	$(call configure,$(BUILD))
	$(call compile,$(BUILD),products)

test-c: LEFT_OUT = -LE 'ci_only|python'
test: LEFT_OUT = -LE ci_only
test: export PYTEST_ADDOPTS += -m 'not ci_only'
test-all: LEFT_OUT = -LE in_bundle
test test-all test-c:
	@.ci/packages build mpi test python
	$(if $(filter-out test-c,$@),@tests/tbe/python/venv.sh >/dev/null)
	$(call configure,$(BUILD))
	$(call compile,$(BUILD))
	$(call check,$(BUILD),$(LEFT_OUT) $(CTEST_FLAGS))
	@sed -nE '/^(SKIPPED|=+ .* passed)/p' $(BUILD)/Testing/Temporary/LastTest.log

# The Python tests that need no PyTorch.
quick: PYTHON_TESTS = $(patsubst %,tests/tbe/python/test_%.py,store communicator signals stats_text cli)
quick:
	@.ci/packages build mpi test python
	$(call configure,$(BUILD)-$@,$(CHECKED) -DEBBKV_CUDA=OFF)
	$(call compile,$(BUILD)-$@)
	$(call check,$(BUILD)-$@,-LE slow $(CTEST_FLAGS))
	tests/tbe/python/run.sh $(abspath $(BUILD)-$@) -q $(PYTHON_TESTS)

demo:
	@.ci/packages build mpi
	$(call configure,$(BUILD))
	$(call compile,$(BUILD),ebbkv-bench)
	bench/demo.sh $(BUILD) $(if $(DATA),"$(DATA)")

compare:
	@.ci/packages build mpi python
	$(call configure,$(BUILD))
	$(call compile,$(BUILD),ebbkv-bench)
	bench/compare.sh $(BUILD)

gpu-bundle:
	@.ci/packages build mpi test
	$(call configure,$(BUILD))
	$(call compile,$(BUILD),gpu-bundle)

lint:
	@.ci/packages build mpi test python lint
	$(call configure,$(BUILD))
	.ci/lint $(BUILD) $(JOBS)

sanitize: asan tsan

asan-build: SANITIZERS = address,undefined
tsan-build: SANITIZERS = thread
asan-build tsan-build: %-build:
	@.ci/packages build mpi test
	$(call configure,$(BUILD)-$*,$(CHECKED) -DEBBKV_SANITIZE=$(SANITIZERS))
	$(call compile,$(BUILD)-$*)

# Tests that start no thread, spend their time on killing processes, or only repeat the threads of
# other tests.
tsan: NO_THREADS = meminfo|decide|row_set|simulation
tsan: REPEATS = through_the_api|together|schedule|compete|rounds|test_disk|bad_bits|reshard|example_trainer|convert|probation|test_faults|test_writes
tsan: LEFT_OUT = -LE 'bench|config|kernels|fuzz' -E '$(NO_THREADS)|kills|kill_points|$(REPEATS)'
tsan: export TSAN_OPTIONS = suppressions=$(CURDIR)/tests/tsan.supp
asan tsan: %: %-build
	$(call check,$(BUILD)-$@,$(LEFT_OUT) $(CTEST_FLAGS))

fuzz: SANITIZERS = address,undefined,fuzzer-no-link
fuzz:
	@.ci/packages build mpi test fuzz
	$(call configure,$(BUILD)-$@,-DCMAKE_C_COMPILER=clang -DEBBKV_SANITIZE=$(SANITIZERS) \
	    $(CHECKED) -DEBBKV_FUZZ_SECONDS=$(FUZZ_SECONDS))
	$(call compile,$(BUILD)-$@,fuzzers)
	$(call check,$(BUILD)-$@,-L fuzz $(CTEST_FLAGS))

install: all
	cmake --install $(BUILD) --prefix "$(PREFIX)"

clean:
	rm -rf $(BUILD) $(BUILD)-quick $(BUILD)-asan $(BUILD)-tsan $(BUILD)-fuzz $(BUILD)-lint
