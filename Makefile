# Each target makes the virtual environment that it needs. PYTHON chooses the interpreter.
PYTHON ?= python3
METADATA := pyproject.toml requirements.txt

# Packages are compiled as they are first imported. Without that cache, which many containers turn
# off, each process that a test starts would compile scikit-learn and PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test differential lint docs bench bench-defaults

demo: .venv-demo/ready
	.venv-demo/bin/python _doc/examples/digits.py

test: .venv-test/ready .venv-test/models .venv-test/vision
	.venv-test/bin/python -m pytest -n auto --dist loadfile --no-loadscope-reorder --cov
	PYTHONPATH=.venv-test/vision .venv-test/bin/python -m pytest -n auto _unittests/bundle/check_preprocessing.py

differential: .venv-test/ready
	.venv-test/bin/python -m pytest -n auto _unittests/compiler/test_differential.py --every-case

lint: .venv-lint/ready
	.venv-lint/bin/ruff check .
	.venv-lint/bin/ruff format --check .
	.venv-lint/bin/mypy
	.venv-lint/bin/lint-imports

docs: .venv-docs/ready
	.venv-docs/bin/python -m sphinx --fail-on-warning --keep-going --quiet _doc build/manual

bench: .venv-bench/ready .venv-bench-ort-training/ready
	.venv-bench/bin/python _doc/bench/compare.py --ort-training .venv-bench-ort-training/bin/python $(CASES)
ifndef CASES
	.venv-bench/bin/python _doc/bench/search.py
	bash .ci/servers --collect-only  # which installs optimum and Ultralytics
	.venv-bench/bin/python _doc/bench/transcripts.py
	.venv-servers/bin/pip install --quiet pandas  # which the data sets need
	.venv-servers/bin/python _doc/bench/detection.py
endif

bench-defaults: .venv-bench-defaults/ready
	.venv-bench-defaults/bin/python _doc/bench/defaults/run.py $(OPTIONS)

.venv-demo/ready: $(METADATA)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable .
	touch $@

.venv-test/models: _unittests/published-models.txt .venv-test/ready
	$(@D)/bin/pip install --quiet --no-compile --no-deps --ignore-requires-python --requirement $<
	touch $@

# Kept off the path of the other tests: wherever transformers finds torchvision it imports it, and
# PyPI's build fails to import beside PyTorch's build for the CPU.
.venv-test/vision: .venv-test/ready
	$(@D)/bin/pip install --quiet --no-compile --no-deps --upgrade --target $@ timm torchvision==0.28.0
	touch $@

# It replaces onnxruntime, so it cannot share an environment with the other peers.
.venv-bench-ort-training/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile onnxruntime-training-cpu==1.19.2 onnx==1.16.2 torch==2.13.0
	touch $@

.venv-%/ready: $(METADATA)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable '.[$*]'
	touch $@
