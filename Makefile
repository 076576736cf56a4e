# `make help` lists the targets. Everything that is built goes to build/.

MAKEFLAGS += --no-builtin-rules
.DELETE_ON_ERROR:

CFLAGS ?= -O2
WARNINGS := -Wall -Wextra -Wpedantic -Wshadow
PREFIX ?= /usr/local
FUZZ_SECONDS ?= 60
FASHION_MNIST ?= /usr/share/datasets/fashion-mnist

# io_uring is compiled in wherever liburing is installed. `make URING_LIBS=` leaves it out.
URING_LIBS := $(shell echo 'int main(void) { return 0; }' | \
	$(CC) -include liburing.h -x c - -luring -o /dev/null 2>/dev/null && echo -luring)
URING_FLAGS := $(if $(URING_LIBS),-DHIVE_IO_URING)

# For a rule whose first prerequisite is the program's one source file.
BUILD = $(CC) $(WARNINGS) $(URING_FLAGS) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) $< -o $@ \
	-pthread $(URING_LIBS) $(LDLIBS)

# Each example builds alone with one command. Here they skip their copy of the implementation, and
# share one that is compiled once.
LIBRARY := -DHIVE_IMPLEMENTATION -include hive.h /dev/null
WITHOUT_LIBRARY := -DHIVEI_IMPLEMENTED
BUILD_EXAMPLE = $(CC) $(WARNINGS) $(WITHOUT_LIBRARY) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) $< build/hive.o \
	-o $@ -pthread $(URING_LIBS) $(LDLIBS)

# Whether the compiler finds a header.
has_header = $(shell $(CC) -E -include $1 -x c /dev/null >/dev/null 2>&1 && echo yes)

VERSION := $(shell sed -n 's/^.define HIVE_VERSION "\(.*\)"/\1/p' hive.h)
EXAMPLES := $(wildcard examples/*.c)
PROGRAMS := $(EXAMPLES:examples/%.c=build/%)
EXAMPLE_HEADERS := hive.h $(wildcard examples/common/*.h examples/command/*.h)
FUZZ_HEADERS := hive.h examples/common/contrast.h $(wildcard fuzz/*.h fuzz/released/*.h)
FUZZERS := $(patsubst fuzz/%.c,%,$(shell grep -l LLVMFuzzerTestOneInput fuzz/*.c))
SOURCES := hive_tests.c $(EXAMPLES) $(wildcard fuzz/*.c examples/bench/*.c .ci/*.c)
FORMATTED := hive.h $(SOURCES) $(wildcard fuzz/*.h .ci/*.h examples/*.cpp \
	fuzz/kqueue/sys/*.h examples/*/*.h examples/*/*.cpp fuzz/released/*.[ch])

.PHONY: all help test soak fuzz install uninstall dist toc format clean

all: $(filter-out $(if $(call has_header,uv.h),,build/libuv),$(PROGRAMS)) \
		## Build each examples/NAME.c as build/NAME

help: ## List these targets
	@awk -F '## ' '/^[^\t]/ { name = $$0; sub(/:.*/, "", name) } \
		NF == 2 && name ~ /^[a-z0-9-]+$$/ && !/^\t@/ { printf "  %-20s %s\n", name, $$2 }' $(MAKEFILE_LIST)

FASHION_FILES := $(foreach split,train t10k,$(foreach kind,images-idx3 labels-idx1, \
	build/fashion/$(split)-$(kind)-ubyte))

test: build/hive_tests ## Run the tests; `build/hive_tests NAME` runs those that match
	@build/hive_tests

soak: build/hive_tests ## Run them with more seeds and larger swarms
	@build/hive_tests --soak

fuzz: $(FUZZERS:%=fuzz-%) ## Run each fuzz target for FUZZ_SECONDS; fuzz-NAME runs one

PACKAGE_FILES := pkgconfig/hive.pc cmake/hive/hive-config.cmake cmake/hive/hive-config-version.cmake
ROOT = $(DESTDIR)$(PREFIX)

install: build/hive ## Install hive.h, the hive command, and files for pkg-config and CMake in PREFIX
	umask 022 && mkdir -p "$(ROOT)/bin" "$(ROOT)/include" "$(ROOT)/share/pkgconfig" \
		"$(ROOT)/share/cmake/hive"
	install -m 755 build/hive "$(ROOT)/bin"
	install -m 644 hive.h "$(ROOT)/include"
	umask 022 && for file in $(PACKAGE_FILES); do \
		sed 's/@VERSION@/$(VERSION)/' ".ci/package/$${file##*/}" >"$(ROOT)/share/$$file" || exit; \
	done

uninstall: ## Remove those files
	rm -f "$(ROOT)/bin/hive" "$(ROOT)/include/hive.h" $(PACKAGE_FILES:%="$(ROOT)/share/%")

TARBALL := build/hive-$(VERSION).tar.gz

dist: ## Pack the last commit as build/hive-VERSION.tar.gz
	@mkdir -p build
	git archive --prefix=hive-$(VERSION)/ --output=$(TARBALL) HEAD

toc: ## List the parts and sections of hive.h and their sizes
	@awk -f .ci/toc.awk hive.h

format: ## Format all C code
	clang-format -i $(FORMATTED)

clean: ## Remove build/
	rm -rf build

build/hive.o: hive.h
	@mkdir -p $(@D)
	$(CC) $(WARNINGS) $(URING_FLAGS) $(CPPFLAGS) $(CFLAGS) -c -x c $(LIBRARY) -o $@

$(PROGRAMS): build/%: examples/%.c $(EXAMPLE_HEADERS) build/hive.o
	$(BUILD_EXAMPLE)

build/libuv: LDLIBS += -luv

build/raii: examples/raii.cpp build/hive.o
	$(CXX) -std=c++17 $(WARNINGS) $(WITHOUT_LIBRARY) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) $^ -o $@ \
		-pthread $(URING_LIBS) $(LDLIBS)

# They run nearly as fast as at -O2, and compile in a fraction of the time, on every core.
TEST_FLAGS ?= -O1 -flto=auto

build/hive_tests: hive_tests.c $(FUZZ_HEADERS)
	@mkdir -p $(@D)
	$(BUILD) $(TEST_FLAGS)

build/fashion/%: $(FASHION_MNIST)/%.gz
	@mkdir -p $(@D)
	gzip -dc $< >$@

$(FASHION_FILES:build/fashion/%=$(FASHION_MNIST)/%.gz):
	@echo "$@ is missing: install dataset-fashion-mnist, or set FASHION_MNIST" >&2; exit 1

SANITIZE := -O1 -g -fno-omit-frame-pointer -fno-sanitize-recover=all

# HIVE_STATIC drops what a target can't reach.
FUZZ_FLAGS = $(SANITIZE) -DHIVE_STATIC -fsanitize=fuzzer,address,undefined \
	-fsanitize-ignorelist=fuzz/ignore.txt -fsanitize-coverage-ignorelist=fuzz/ignore.txt

# Their inputs are edits, which the operands of a comparison say nothing about.
build/fuzz/link build/fuzz/datagram: FUZZ_FLAGS += -fno-sanitize-coverage=trace-cmp

build/fuzz/%: fuzz/%.c $(FUZZ_HEADERS) fuzz/ignore.txt
	@mkdir -p $(@D)
	clang $(FUZZ_FLAGS) $< -o $@ -pthread

# libFuzzer writes what it finds to the first folder, so the committed corpus stays as it is.
.PHONY: $(FUZZERS:%=fuzz-%)
$(FUZZERS:%=fuzz-%): fuzz-%: build/fuzz/%
	@mkdir -p $<-corpus
	$< -max_total_time=$(FUZZ_SECONDS) -timeout=25 -artifact_prefix=$<- $<-corpus \
		$(wildcard fuzz/corpus/$*)

# One of these adds a target to `make check` with CHECKS += TARGET.
include $(wildcard examples/*/*.mk fuzz/*.mk)
include .ci/checks.mk .ci/portability.mk
