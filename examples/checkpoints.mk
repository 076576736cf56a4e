# Checks of checkpoints. PYTHON needs the packages safetensors, torch and numpy.

CHECKS += check-safetensors

.PHONY: check-safetensors
check-safetensors: build/check/resave build/hive ## Checkpoints agree with the safetensors package
	$(PYTHON) fuzz/check_safetensors.py $^

build/check/resave: fuzz/resave.c build/hive.o
	@mkdir -p $(@D)
	$(BUILD_EXAMPLE)

# The test of `hive pull` fetches from it.
check-command: build/donor
