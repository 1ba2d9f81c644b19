PYTHON ?= python3

.PHONY: demo test lint

demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py

test: .venv/installed
	.venv/bin/python -m compileall -q dataloader cli workers  # hundreds of processes import it
	.venv/bin/pytest -n 3 --dist loadfile

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

.venv-demo/installed: EXTRA = demo
.venv/installed: EXTRA = dev
.venv-demo/installed .venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --disable-pip-version-check -c constraints.txt -e ".[$(EXTRA)]"
	touch $@
