# Development in a checkout. Each target sets up what it needs in .venv; see CONTRIBUTING.md.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
WERROR ?= OFF

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
CPU_ONLY_TORCH = $(shell find $(VENV)/lib -maxdepth 3 -name 'torch-*+cpu.dist-info')

.PHONY: run test test-slow test-windows test-arm test-free-threaded wheels bench lint build build-tests clean
.NOTPARALLEL:

run: build
	$(BIN)/python -m fused_gru $(ARGS)

test: build-tests $(VENV)/test.stamp
	$(BIN)/python -m pytest -m "not slow" $(ARGS)

test-slow: build-tests $(VENV)/test.stamp
	$(BIN)/python -m pytest -m slow $(ARGS)

wheels: $(VENV)/build.stamp $(VENV)/wheel.stamp
	$(BIN)/python -m platforms.wheels $(if $(PYTHONS),--pythons $(PYTHONS)) $(ARGS)

test-windows test-arm: test-%: $(VENV)/build.stamp $(VENV)/wheel.stamp
	$(BIN)/python -m platforms.wheel_tests $* $(ARGS)

test-free-threaded: $(VENV)/build.stamp $(VENV)/wheel.stamp
	$(BIN)/python -m platforms.wheel_tests linux --python "$$(cat .python-version)t" \
	  $(patsubst %,tests/test_%.py,concurrency enable freeze pool stream) $(ARGS)

bench: build $(VENV)/bench.stamp
	$(BIN)/python -m bench $(ARGS)

lint: $(VENV)/build.stamp $(VENV)/lint.stamp $(VENV)/wheel.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(wildcard fused_gru bench examples platforms)
	find csrc tests bench examples -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' \
	  | xargs $(BIN)/clang-format --dry-run --Werror

# Both put the extension modules in fused_gru/. Those that only the tests load stay in build/.
# Beside a CPU-only torch, CUDA kernels would take minutes to compile and could never run.
build build-tests: $(VENV)/build.stamp
	FUSED_GRU_CUDA=$(or $(FUSED_GRU_CUDA),$(if $(CPU_ONLY_TORCH),0)) \
	$(BIN)/cmake -B build -G Ninja --log-level=WARNING -DPython_EXECUTABLE=$(BIN)/python \
	  -DFUSED_GRU_WERROR=$(WERROR) -DFUSED_GRU_TESTS=$(if $(filter build-tests,$@),ON,OFF)
	$(BIN)/cmake --build build
	$(BIN)/cmake --install build --prefix .

clean:
	rm -rf build dist *.egg-info fused_gru/*.so fused_gru/c

# The .pth file lets this environment import the checkout from any directory.
$(VENV)/torch.stamp:
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install "$(TORCH)"
	pwd > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/fused_gru.pth"
	touch $@

# One dependency group of pyproject.toml.
$(VENV)/%.stamp: pyproject.toml $(VENV)/torch.stamp
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
