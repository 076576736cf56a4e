# `make help` lists the targets. Everything that is built goes to build/.

MAKEFLAGS += --no-builtin-rules
.DELETE_ON_ERROR:

CFLAGS ?= -O2
WARNINGS := -Wall -Wextra -Wpedantic -Wshadow
FUZZ_SECONDS ?= 60
FASHION_MNIST ?= /usr/share/datasets/fashion-mnist

# io_uring is compiled in wherever liburing is installed. `make URING_LIBS=` leaves it out.
URING_LIBS := $(shell echo 'int main(void) { return 0; }' | \
	$(CC) -include liburing.h -x c - -luring -o /dev/null 2>/dev/null && echo -luring)
URING_FLAGS := $(if $(URING_LIBS),-DHIVE_IO_URING)

# For a rule whose first prerequisite is the program's one source file.
BUILD = $(CC) $(WARNINGS) $(URING_FLAGS) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) $< -o $@ \
	-pthread $(URING_LIBS) $(LDLIBS)

EXAMPLES := $(wildcard examples/*.c)
EXAMPLE_HEADERS := hive.h $(wildcard examples/*.h)
FUZZ_HEADERS := hive.h $(wildcard fuzz/*.h)
FUZZERS := $(patsubst fuzz/%.c,%,$(shell grep -l LLVMFuzzerTestOneInput fuzz/*.c))
SOURCES := hive_tests.c $(EXAMPLES) $(wildcard fuzz/*.c examples/bench/*.c)
FORMATTED := hive.h $(SOURCES) $(wildcard fuzz/*.h examples/*.h examples/*.cpp \
	examples/bench/*.h examples/bench/*.cpp)

.PHONY: all help test soak demo demo-fashion fuzz toc format clean

all: $(EXAMPLES:examples/%.c=build/%) ## Build each examples/NAME.c as build/NAME

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: build/train ## Train a model of hive.h's text in four processes
	@sh examples/demo.sh build/train

FASHION_FILES := $(foreach split,train t10k,$(foreach kind,images-idx3 labels-idx1, \
	build/fashion/$(split)-$(kind)-ubyte))

demo-fashion: build/train $(FASHION_FILES) ## The same on Fashion-MNIST, to at least 87% accuracy
	@MIN_ACCURACY=87 sh examples/demo.sh build/train --idx build/fashion \
		--hidden 128 --steps 400 --batches 16 --batch-size 64 --rate 0.08

test: build/hive_tests ## Run the tests; `build/hive_tests NAME` runs those that match
	@build/hive_tests

soak: build/hive_tests ## Run them with more seeds and larger swarms
	@build/hive_tests --soak

fuzz: $(FUZZERS:%=fuzz-%) ## Run each fuzz target for FUZZ_SECONDS; fuzz-NAME runs one

toc: ## List the sections of hive.h and their sizes
	@awk -f .ci/toc.awk hive.h

format: ## Format all C code
	clang-format -i $(FORMATTED)

clean: ## Remove build/
	rm -rf build

$(EXAMPLES:examples/%.c=build/%): build/%: examples/%.c $(EXAMPLE_HEADERS)
	@mkdir -p $(@D)
	$(BUILD)

build/hive_tests: hive_tests.c $(FUZZ_HEADERS)
	@mkdir -p $(@D)
	$(BUILD)

build/fashion/%: $(FASHION_MNIST)/%.gz
	@mkdir -p $(@D)
	gzip -dc $< >$@

$(FASHION_FILES:build/fashion/%=$(FASHION_MNIST)/%.gz):
	@echo "$@ is missing: install dataset-fashion-mnist, or set FASHION_MNIST" >&2; exit 1

SANITIZE := -O1 -g -fno-omit-frame-pointer -fno-sanitize-recover=all

build/fuzz/%: fuzz/%.c $(FUZZ_HEADERS)
	@mkdir -p $(@D)
	clang $(SANITIZE) -fsanitize=fuzzer,address,undefined $< -o $@ -pthread

# libFuzzer writes what it finds to the first folder, so the committed corpus stays as it is.
.PHONY: $(FUZZERS:%=fuzz-%)
$(FUZZERS:%=fuzz-%): fuzz-%: build/fuzz/%
	@mkdir -p $<-corpus
	$< -max_total_time=$(FUZZ_SECONDS) -timeout=25 -artifact_prefix=$<- $<-corpus \
		$(wildcard fuzz/corpus/$*)

include .ci/checks.mk $(wildcard examples/*.mk examples/bench/*.mk)
