PYTHON ?= python3
KERNEL = dataloader/transforms/kernel
FUZZ_SECONDS ?= 1200
# Installing compiles the kernel.
INSTALLED_FROM = pyproject.toml constraints.txt setup.py $(wildcard $(KERNEL)/*)

.PHONY: demo test test-slow test-vision lint fuzz

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

test: TESTS = not slow
test-slow: TESTS = slow
test test-slow: .venv/installed
	.venv/bin/python -m compileall -q dataloader cli workers benchmarks tests  # hundreds of processes import them
	.venv/bin/pytest -n 3 --dist loadfile --no-loadscope-reorder -m "$(TESTS)"

# torchvision, and the libraries that are built on it, need a build of torch of several GB.
test-vision: .venv-vision/installed
	.venv-vision/bin/pytest tests/transforms/test_foreign.py tests/test_image_examples.py \
		tests/torch/test_subclasses.py \
		'tests/test_docs.py::test_examples_run[augmentation.md]'

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/clang-format --dry-run --Werror $(KERNEL)/* tests/kernel/*.c
	$(CC) -std=gnu11 -O3 -Wall -Wextra -Wshadow -Werror -DPy_LIMITED_API=0x030B0000 -fPIC -shared \
		-isystem "$$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		$(KERNEL)/*.c -o .venv/checked.so

# It needs clang with its sanitizers, and libjpeg-turbo's headers.
fuzz: .venv/installed
	.venv/bin/python -m tests.kernel.samples build/fuzz/inputs
	clang -g -O2 -ffp-contract=off -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
		-DEXACT_BUFFERS -I$(KERNEL) tests/kernel/fuzz.c \
		$(filter-out %/module.c,$(wildcard $(KERNEL)/*.c)) -ljpeg -o build/fuzz/fuzzer
	cd build/fuzz && ./fuzzer -max_total_time=$(FUZZ_SECONDS) -max_len=20000 inputs

.venv-demo/installed: EXTRA = demo
.venv/installed: EXTRA = dev
.venv/installed: export DATALOADER_REQUIRE_KERNEL = 1
.venv-demo/installed .venv/installed: $(INSTALLED_FROM)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --disable-pip-version-check -c constraints.txt -e ".[$(EXTRA)]"
	touch $@

.venv-vision/installed: $(INSTALLED_FROM)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --disable-pip-version-check -e ".[images,tables]" \
		albumentations hypothesis pytest pytest-timeout monai timm torch-geometric torchvision ultralytics
	touch $@
