# Checks of the Python package. PYTHON needs pip, setuptools, numpy, torch, safetensors, accelerate,
# transformers, ruff and mypy.

CHECKS += check-python

PYTHON_CONFIG := examples/python/pyproject.toml
PYTHON_MODULES := $(wildcard examples/python/src/hive/*.py examples/python/src/hive/torch/*.py)
PYTHON_PACKAGE := $(addprefix examples/python/,pyproject.toml setup.py library.c README.md) \
	$(PYTHON_MODULES)
PYTHON_SOURCES := $(wildcard .ci/*.py fuzz/*.py examples/*/*.py) $(PYTHON_MODULES)
PYTHON_TESTS := $(wildcard examples/python/tests/*.py)
RUFF_FLAGS := --no-cache --config $(PYTHON_CONFIG) $(PYTHON_SOURCES) $(PYTHON_TESTS)

.PHONY: check-python lint-python
check-python: lint-python build/python/site $(addprefix build/,average server neighbours split) \
		## The Python package passes its tests
	PYTHONPATH='$(CURDIR)/build/python/site' FASHION_MNIST='$(FASHION_MNIST)' \
		$(PYTHON) -B -m unittest discover examples/python/tests

lint-python: ## ruff and mypy pass all Python code
	@$(PYTHON) -m ruff check $(RUFF_FLAGS)
	@$(PYTHON) -m ruff format --check $(RUFF_FLAGS)
	@$(PYTHON) -m mypy --config-file $(PYTHON_CONFIG) --cache-dir build/python/mypy $(PYTHON_SOURCES)

# Through a source distribution, so that a file that it lacks is missed here.
build/python/site: PYTHON_CFLAGS = -O0
build/python/optimized: PYTHON_CFLAGS = -O2
build/python/site build/python/optimized: hive.h $(PYTHON_PACKAGE)
	rm -rf $@ $@-source
	mkdir -p $@-source/examples
	cp hive.h $@-source
	cp -R examples/python $@-source/examples
	cd $@-source/examples/python && \
		$(PYTHON) -c 'from setuptools import build_meta; build_meta.build_sdist("../..")' >/dev/null
	CFLAGS=$(PYTHON_CFLAGS) $(PYTHON) -m pip install --quiet --no-build-isolation --no-index --no-cache-dir \
		--root-user-action=ignore --target $@ $@-source/*.tar.gz
