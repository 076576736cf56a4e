# `make check` and its parts, for the Makefile to include. .ci/run installs the tools.

STRICT := $(WARNINGS) -Werror
CXX_SOURCES := $(wildcard examples/bench/*.cpp)
# A file that needs flags of its own sets LINT_FLAGS on its warnings/ and tidy/ targets.
LINTED := $(SOURCES) $(CXX_SOURCES)
# The implementation alone, as a user's file would include it.
LIBRARY := -DHIVE_IMPLEMENTATION -include hive.h /dev/null

# The quick ones come first, to fail early, and then the slowest, to keep every core busy.
CHECKS := format shell toc exports sections asan tidy warnings cxx musl tsan neon fuzz crypto \
	examples $(if $(wildcard examples/hive_test.sh),command)

.PHONY: check $(CHECKS:%=check-%)
check: $(CHECKS:%=check-%) demo ## Run the demo and every check below

check-format: ## All C code is formatted
	clang-format --dry-run -Werror $(FORMATTED)

check-shell: ## shellcheck passes every script
	shellcheck -x .ci/run $(wildcard .ci/*.sh examples/*.sh examples/bench/*.sh)

check-toc: ## The manual's table of contents matches the banners
	awk -v check=1 -f .ci/toc.awk hive.h

# Unoptimized, so that it imports every libc function that the source calls, by that name.
build/check/hive.o: hive.h
	@mkdir -p $(@D)
	gcc -O0 $(URING_FLAGS) -c -x c $(LIBRARY) -o $@

check-exports: build/check/hive.o ## Only hive_ symbols are exported
	nm -gP --defined-only $< | \
		awk '$$1 !~ /^hive_/ { print "hive.h exports " $$1; bad = 1 } END { exit bad || !NR }'

check-sections: build/check/hive.o ## Sections call only earlier ones, and few call the system
	nm -uP $< >build/check/imports
	awk -f .ci/sections.awk build/check/imports hive.h

# -- The tests, built in other ways --

build/check/asan: TEST_CC = clang $(SANITIZE) -fsanitize=address,undefined $(URING_FLAGS)
build/check/tsan: TEST_CC = clang $(SANITIZE) -fsanitize=thread $(URING_FLAGS)
build/check/asan build/check/tsan: TEST_LIBS = $(URING_LIBS)
build/check/musl: TEST_CC = musl-gcc -O2 -static
build/check/neon: TEST_CC = aarch64-linux-gnu-gcc -O2 -static

$(addprefix build/check/,asan tsan musl neon): hive_tests.c $(FUZZ_HEADERS)
	@mkdir -p $(@D)
	$(TEST_CC) $(STRICT) $< -o $@ -pthread $(TEST_LIBS)

check-asan: build/check/asan ## The tests pass under ASan and UBSan
	$<

check-tsan: build/check/tsan ## The tests of the background thread pass under TSan
	$< background

check-musl: build/check/musl ## The tests pass in a static musl build
	$<

check-neon: build/check/neon ## The tests of vector code pass on aarch64, under qemu
	qemu-aarch64 $< sha2 chacha aes aead kernels codecs simd

# -- Warnings --

check-cxx: ## hive.h compiles as C++17 with g++ and clang++
	g++ -std=c++17 -O2 $(STRICT) $(URING_FLAGS) -c -x c++ $(LIBRARY) -o /dev/null
	clang++ -std=c++17 $(STRICT) $(URING_FLAGS) -c -x c++ $(LIBRARY) -o /dev/null

check-warnings: $(LINTED:%=warnings/%) ## gcc and clang have no warning on any source
	gcc -std=c11 -O2 $(STRICT) $(URING_FLAGS) -c -x c $(LIBRARY) -o /dev/null
	clang -std=c11 $(STRICT) $(URING_FLAGS) -c -x c $(LIBRARY) -o /dev/null

# An example is linked too, with no flag but -pthread, as the guide promises.
.PHONY: $(SOURCES:%=warnings/%)
$(SOURCES:%=warnings/%): warnings/%:
	gcc $(STRICT) $(LINT_FLAGS) $(if $(filter $*,$(EXAMPLES)),,-c) $* -o /dev/null -pthread
	clang $(STRICT) $(LINT_FLAGS) -fsyntax-only $*

.PHONY: $(CXX_SOURCES:%=warnings/%)
$(CXX_SOURCES:%=warnings/%): warnings/%:
	g++ -std=c++17 $(STRICT) -fsyntax-only $*

check-tidy: tidy/hive.h $(LINTED:%=tidy/%) ## clang-tidy passes all C and C++ code

.PHONY: tidy/hive.h $(LINTED:%=tidy/%)
tidy/hive.h:
	clang-tidy --quiet hive.h -- -x c -DHIVE_IMPLEMENTATION $(URING_FLAGS)

$(CXX_SOURCES:%=tidy/%): LINT_FLAGS = -std=c++17

# The analyzer has been through the library above, so here it follows only calls of small functions.
$(LINTED:%=tidy/%): tidy/%:
	clang-tidy --quiet --header-filter='(examples|bench|fuzz)/[^/]*$$' $* -- $(URING_FLAGS) \
		$(LINT_FLAGS) -Xclang -analyzer-config -Xclang mode=shallow

# -- Other programs --

check-fuzz: $(FUZZERS:%=replay/%) ## Each fuzz target passes its corpus

.PHONY: $(FUZZERS:%=replay/%)
$(FUZZERS:%=replay/%): replay/%: build/fuzz/%
	$< -runs=0 -artifact_prefix=$<- $(wildcard fuzz/corpus/$*)

build/check/crosscheck: fuzz/crosscheck.c $(FUZZ_HEADERS)
	@mkdir -p $(@D)
	$(BUILD) -lsodium

check-crypto: build/check/crosscheck ## The crypto agrees with libsodium on random input
	$<

check-examples: build/average build/train ## average averages, and train explains bad input
	sh .ci/examples.sh

check-command: build/hive ## The hive command works from a shell
	sh examples/hive_test.sh $<
