# Checks of checkpoints. PYTHON needs the packages safetensors, torch and numpy.

PYTHON ?= python3

.PHONY: check-safetensors
check-safetensors: build/check/resave build/hive ## Checkpoints agree with the safetensors package
	$(PYTHON) fuzz/check_safetensors.py $^

build/check/resave: fuzz/resave.c hive.h
	@mkdir -p $(@D)
	$(BUILD)

# The test of `hive pull` fetches from it.
check-command: build/donor
