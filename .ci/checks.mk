# `make check` and its parts, for the Makefile to include. .ci/run installs the tools.
#
# Compiling the library is most of the cost. So a program that keeps to the API is built and analysed
# without it, and only a build that needs the optimizer gets it.

PYTHON ?= python3
STRICT := $(WARNINGS) -Werror
CXX_SOURCES := $(wildcard examples/*.cpp examples/bench/*.cpp)
# A file that needs flags of its own sets LINT_FLAGS on its warnings/ and tidy/ targets.
LINTED := $(SOURCES) $(CXX_SOURCES)
API_USERS := $(EXAMPLES) $(wildcard examples/*.cpp .ci/*.c) fuzz/resave.c
INSIDERS := $(filter-out $(API_USERS),$(SOURCES))

# The quick ones come first, to fail early, and then the slowest, to keep every core busy.
CHECKS := $(addprefix check-,format shell toc sections asan tidy omissions) $(CHECKS) \
	$(addprefix check-,warnings compilers include macos kqueue windows-builds bits neon tsan fuzz crypto examples \
	command networks safetensors docs package compat)

.PHONY: check compat $(CHECKS)
check: $(CHECKS) ## Run the short demos and the checks, with the tools that .ci/run installs

check-format: ## All C code is formatted
	clang-format --dry-run -Werror $(FORMATTED)

check-shell: ## shellcheck passes every script
	shellcheck -x .ci/run $(wildcard .ci/*.sh examples/*/*.sh fuzz/*.sh)

check-toc: ## The manual's map matches the banners
	awk -v check=1 -f .ci/toc.awk hive.h

# Unoptimized, so that it imports every libc function that the source calls, by that name.
check-sections: build/check/gcc_c17_O0.o \
		## Sections call only earlier ones, few call the system, and no part reaches into another
	nm -uP $< >build/check/imports
	awk -f .ci/sections.awk build/check/imports hive.h
	clang -fsyntax-only -fno-color-diagnostics -Xclang -ast-dump $(URING_FLAGS) -x c $(LIBRARY) | \
		awk -f .ci/parts.awk hive.h -

# -- Leaving parts out --

OMISSIONS := $(addprefix omit/HIVE_NO_,NODE AVERAGING TRAINING FEDERATED EXPERTS)

check-omissions: $(OMISSIONS) build/check/no_federated \
		## Each HIVE_NO_ macro builds and links, and a node works under two
	build/check/no_federated node_ service_ averager_ trainer_

# With no main, only a shared object shows that nothing is left undefined.
.PHONY: $(OMISSIONS)
$(OMISSIONS): omit/%:
	@mkdir -p build/check
	gcc $(STRICT) -D$* -shared -fPIC -Wl,--no-undefined -x c $(LIBRARY) -o build/check/$*.so -pthread
	clang++ $(STRICT) -D$* -DHIVE_STATIC -std=c++17 -fsyntax-only -x c++ $(LIBRARY)

# -- The tests, built in other ways --

build/check/asan: TEST_CC = clang $(SANITIZE) -gline-tables-only -fsanitize=address,undefined $(URING_FLAGS)
build/check/tsan: TEST_CC = clang $(SANITIZE) -O0 -fsanitize=thread $(URING_FLAGS)
build/check/no_federated: TEST_CC = gcc -O0 -DHIVE_NO_FEDERATED -DHIVE_NO_EXPERTS \
	-Wno-unused-function
build/check/asan build/check/tsan: TEST_LIBS = $(URING_LIBS)

$(addprefix build/check/,asan tsan musl i686 neon no_federated kqueue): hive_tests.c $(FUZZ_HEADERS)
	@mkdir -p $(@D)
	$(TEST_CC) $(STRICT) $< -o $@ -pthread $(TEST_LIBS)

check-asan: build/check/asan ## The tests pass under ASan and UBSan
	$<

check-tsan: build/check/tsan ## The tests of the background thread pass under TSan
	$< background

# -- Warnings --

check-warnings: $(LINTED:%=warnings/%) ## gcc and clang have no warning on any source

.PHONY: $(LINTED:%=warnings/%)
$(SOURCES:%=warnings/%): warnings/%:
	gcc $(STRICT) $(LINT_FLAGS) -fsyntax-only $*
	clang $(STRICT) $(LINT_FLAGS) -fsyntax-only $*

$(CXX_SOURCES:%=warnings/%): warnings/%:
	g++ -std=c++17 $(STRICT) -fsyntax-only $*

check-tidy: tidy/hive.h $(LINTED:%=tidy/%) ## clang-tidy passes all C and C++ code

.PHONY: tidy/hive.h $(LINTED:%=tidy/%)
# The analyzer's own budget for a function is 225000 nodes, with which this takes many minutes.
ANALYZER_NODES ?= 15000
tidy/hive.h:
	clang-tidy --quiet hive.h -- -x c -DHIVE_IMPLEMENTATION $(URING_FLAGS) \
		-Xclang -analyzer-config -Xclang max-nodes=$(ANALYZER_NODES)

$(CXX_SOURCES:%=tidy/%): LINT_FLAGS += -std=c++17
$(API_USERS:%=tidy/%): LINT_FLAGS += $(WITHOUT_LIBRARY)
$(INSIDERS:%=tidy/%): LINT_FLAGS += -DHIVE_IMPLEMENTATION= -include build/check/outline.h

# The library has been analysed above, so programs that use its insides get only their declarations.
build/check/outline.h: .ci/outline.awk hive.h
	@mkdir -p $(@D)
	awk -f $^ >$@

$(LINTED:%=tidy/%): tidy/%: build/check/outline.h
	clang-tidy --quiet --header-filter='(examples|common|command|bench|fuzz)/[^/]*$$' $* -- \
		$(URING_FLAGS) $(LINT_FLAGS) -Xclang -analyzer-config -Xclang mode=shallow

# -- Other programs --

check-fuzz: $(FUZZERS:%=replay/%) ## Each fuzz target passes its corpus

# A corpus is small, so this build is unoptimized.
build/replay/%: fuzz/%.c $(FUZZ_HEADERS) fuzz/ignore.txt
	@mkdir -p $(@D)
	clang $(FUZZ_FLAGS) -O0 -fno-sanitize-coverage=trace-cmp $< -o $@ -pthread

.PHONY: $(FUZZERS:%=replay/%)
$(FUZZERS:%=replay/%): replay/%: build/replay/%
	$< -runs=0 -artifact_prefix=$<- $(wildcard fuzz/corpus/$*)

.PHONY: coverage $(FUZZERS:%=coverage-%)
coverage: build/coverage/tests ## The tests run 90% of hive.h's lines; coverage-NAME is for a corpus
	rm -f $<*.gcda
	$<
	gcov --stdout $<*.gcda | awk -v least=90 -v listing=$<.txt -f .ci/coverage.awk

build/coverage/tests: hive_tests.c $(FUZZ_HEADERS)
	@mkdir -p $(@D)
	gcc -Og --coverage $(URING_FLAGS) $< -o $@ -pthread $(URING_LIBS)

$(FUZZERS:%=coverage-%): coverage-%: build/coverage/fuzz-%
	rm -f $<.gcda
	$< -runs=0 -close_fd_mask=2 fuzz/corpus/$*
	llvm-cov gcov --stdout $<.gcda | awk -v listing=$<.txt -f .ci/coverage.awk

build/coverage/fuzz-%: fuzz/%.c $(FUZZ_HEADERS)
	@mkdir -p $(@D)
	clang --coverage -fsanitize=fuzzer -fno-sanitize-coverage=trace-cmp -c $< -o $@.o
	clang --coverage -fsanitize=fuzzer $@.o -o $@ -pthread

# SODIUM is the prefix of a libsodium that has AEGIS, if the system's is too old for that.
build/check/crosscheck: fuzz/crosscheck.c $(FUZZ_HEADERS)
	@mkdir -p $(@D)
	$(BUILD) -DHIVE_STATIC $(if $(SODIUM),-isystem $(SODIUM)/include $(SODIUM)/lib/libsodium.so \
		-Xlinker -rpath=$(SODIUM)/lib,-lsodium)

check-crypto: build/check/crosscheck ## The crypto agrees with libsodium on random input
	$<

check-examples: $(PROGRAMS) build/raii ## The small examples average, and train explains bad input
	sh .ci/examples.sh

check-command: build/hive build/donor ## The hive command works from a shell
	sh examples/command/test.sh $<

check-networks: build/hive build/train build/check/miniupnpd build/python/site \
		## Peers meet through real NATs, in namespaces; it needs root, and SCENES picks some
	PYTHON='$(PYTHON)' sh .ci/networks.sh $(SCENES)

# Unpacked, since installing it would start a service.
build/check/miniupnpd:
	rm -rf $@-package
	mkdir -p $@-package
	cd $@-package && apt-get -qq download miniupnpd-nftables && dpkg -x ./*.deb .
	cp $@-package/usr/sbin/miniupnpd $@

# PYTHON needs the packages safetensors, transformers, torch and numpy.
check-safetensors: build/check/resave build/hive ## Checkpoints agree with the safetensors package
	$(PYTHON) fuzz/check_safetensors.py $^

build/check/resave: fuzz/resave.c hive.h
	@mkdir -p $(@D)
	$(BUILD) -O0 -DHIVE_NO_AVERAGING -DHIVE_NO_FEDERATED -DHIVEI_SHARD_BYTES=4096

check-docs: $(PROGRAMS) build/raii build/hive_tests build/check/checkpoint \
		## The docs' code blocks compile, or run
	$(PYTHON) .ci/docs.py hive.h $(wildcard README.md */README.md examples/*/README.md)

check-package: dist ## The tarball and a clone install, and projects build with pkg-config and CMake
	sh .ci/package.sh $(TARBALL)

build/check/bits build/check/checkpoint: build/check/%: .ci/%.c build/hive.o
	@mkdir -p $(@D)
	$(BUILD_EXAMPLE)

COMPARED := build/hive build/average build/check/bits build/check/checkpoint

compat: $(COMPARED) ## The examples, peers and files of the commit REV work with today's
	sh .ci/compat.sh '$(REV)' $(URING_LIBS)

check-compat: $(COMPARED) ## The same for the last commit
	sh .ci/compat.sh HEAD $(URING_LIBS)
