# Checks against other implementations, and of timing. They need valgrind, openssl, and the msgpack
# package in SYSTEM_PYTHON.

SYSTEM_PYTHON ?= /usr/bin/python3
SECRET_BUILDS := $(foreach compiler,gcc clang,$(addprefix $(compiler)-,O1 O2 Os))

CHECKS += check-formats check-secrets
.PHONY: check-formats check-secrets $(SECRET_BUILDS:%=secrets/%)

check-formats: build/check/formats ## msgpack agrees with Python's, and identity files with openssl
	$(SYSTEM_PYTHON) fuzz/check_formats.py $<

build/check/formats: fuzz/formats.c $(FUZZ_HEADERS)
	@mkdir -p $(@D)
	$(BUILD) -DHIVE_STATIC

check-secrets: $(SECRET_BUILDS:%=secrets/%) ## Under valgrind, nothing branches on a secret

$(SECRET_BUILDS:%=secrets/%): secrets/%: build/check/secrets-%
	valgrind --quiet --error-exitcode=1 $<

# HIVE_STATIC leaves only the cryptography to compile. valgrind 3.19 can't read clang's DWARF 5.
build/check/secrets-%: fuzz/secrets.c hive.h
	@mkdir -p $(@D)
	$(subst -, -,$*) -gdwarf-4 -DHIVE_STATIC $< -o $@ -pthread
