# `make portability`, and the parts of it that `make check` runs. Warnings are errors throughout.

ZIG ?= zig

# -- The implementation alone: build/check/COMPILER_STANDARD_LEVEL.o --

DIALECTS := gcc_c11 gcc_c17 clang_c11 clang_c17 g++_c++17 g++_c++20 clang++_c++17 clang++_c++20
MATRIX := $(foreach level,O0 O2 Os fast,$(DIALECTS:%=%_$(level)))
CROSS_OBJECTS := $(foreach cpu,aarch64 i686,build/check/$(cpu)-linux-gnu-gcc_c11_O2.o)

cell = $(word $1,$(subst _, ,$*))
LANGUAGE = -x $(if $(findstring ++,$*),c++,c) -std=$(call cell,2)
LEVEL = $(subst -fast,-O2 -ffast-math,-$(call cell,3))

# Names with a dot are the compiler's own, and weak ones are the templates in liburing's header.
$(MATRIX:%=build/check/%.o) $(CROSS_OBJECTS): build/check/%.o: hive.h
	@mkdir -p $(@D)
	$(call cell,1) $(LANGUAGE) $(LEVEL) $(STRICT) $(if $(findstring linux,$*),,$(URING_FLAGS)) \
		-c $(LIBRARY) -o $@
	@nm -gP --defined-only $@ | \
		awk '$$2 == "W" && !/hive/ { next } \
			$$1 !~ /^hive_|\./ { print "$@ exports " $$1; bad = 1 } END { exit bad || !NR }'

# The other builds of `make check` optimize C with gcc and clang.
check-compilers: $(patsubst %,build/check/%.o,gcc_c17_O0 g++_c++17_O2 clang++_c++20_O0) \
		## C and C++ compile, and export only hive_ symbols
	clang -std=c11 $(STRICT) -fsyntax-only -x c $(LIBRARY)
	g++ -std=c++20 $(STRICT) -fsyntax-only -x c++ $(LIBRARY)
	musl-gcc $(STRICT) -fsyntax-only hive_tests.c

check-include: ## hive.h can be included twice, from several files, and with HIVE_STATIC
	sh .ci/include.sh $(STRICT)

# -- Other systems: linked, and never run --

SYSTEMS := aarch64-macos x86_64-macos x86_64-freebsd x86_64-netbsd

$(SYSTEMS:%=build/check/hive-%): build/check/hive-%: examples/hive.c $(EXAMPLE_HEADERS)
	@mkdir -p $(@D)
	$(ZIG) cc -target $* -std=c11 -O0 -fno-sanitize=undefined $(STRICT) $< -o $@ -pthread

check-macos: build/check/hive-aarch64-macos ## The hive command links for macOS, with zig

# -- The BSDs' backend, on a model of kqueue --

build/check/kqueue: TEST_CC = gcc -O0 -U__linux__ -D_GNU_SOURCE -isystem fuzz/kqueue
build/check/kqueue: fuzz/kqueue/sys/event.h

check-kqueue: build/check/kqueue ## The tests of sockets and threads pass on a model of kqueue
	$< platform_ io_table_ event_loop_ background real_sockets

# -- Windows, under Wine --

WINDOWS_CC ?= x86_64-w64-mingw32-gcc-posix
WINDOWS_CXX ?= x86_64-w64-mingw32-g++-posix
WINDOWS_LIBS := -lws2_32 -lbcrypt -liphlpapi -luserenv
WINDOWS_PROGRAMS := $(patsubst build/%,build/windows/%.exe,$(filter-out build/libuv,$(PROGRAMS)))
WINE := WINEPREFIX='$(CURDIR)/build/windows/wine' WINEDEBUG=-all WINEDLLOVERRIDES='mscoree=;mshtml=' \
	LC_ALL=C.UTF-8

build/windows/hive.o: hive.h
	@mkdir -p $(@D)
	$(WINDOWS_CC) $(STRICT) $(CFLAGS) -c -x c $(LIBRARY) -o $@

BUILD_FOR_WINDOWS = $(WINDOWS_CC) $(STRICT) $(CFLAGS) $(WITHOUT_LIBRARY) $< build/windows/hive.o \
	-o $@ $(WINDOWS_LIBS)

$(WINDOWS_PROGRAMS): build/windows/%.exe: examples/%.c $(EXAMPLE_HEADERS) build/windows/hive.o
	$(BUILD_FOR_WINDOWS)

build/windows/bits.exe: .ci/bits.c build/windows/hive.o
	$(BUILD_FOR_WINDOWS)

# The tests' own threads are pthreads, and their stack is as large as on Linux.
build/windows/hive_tests.exe: hive_tests.c $(FUZZ_HEADERS)
	@mkdir -p $(@D)
	$(WINDOWS_CC) $(STRICT) -O1 -static -Wl,--stack,8388608 $< -o $@ -pthread $(WINDOWS_LIBS)

.PHONY: check-windows
check-windows-builds: $(WINDOWS_PROGRAMS) ## The examples link for Windows, and all else compiles
	$(WINDOWS_CC) $(STRICT) -fsyntax-only hive_tests.c
	$(WINDOWS_CXX) -std=c++17 $(STRICT) -fsyntax-only examples/raii.cpp

check-windows: check-windows-builds build/windows/hive_tests.exe build/windows/bits.exe \
		build/check/bits build/train build/hive \
		## The tests pass under Wine, and its peers work with Linux's
	$(WINE) wine build/windows/hive_tests.exe $(TESTS)
	$(WINE) sh .ci/windows.sh build build/windows

# -- Other CPUs --

build/check/bits-%: .ci/bits.c build/check/%-linux-gnu-gcc_c11_O2.o
	$*-linux-gnu-gcc -O2 -static $(STRICT) $(WITHOUT_LIBRARY) $^ -o $@ -pthread

check-bits: build/check/bits build/check/bits-aarch64 build/check/bits-i686 \
		## x86-64, aarch64 and 32-bit x86 average to the same bits under every codec
	sh .ci/bits.sh $< 'qemu-aarch64 $<-aarch64' 'qemu-i386 $<-i686'

# -- The tests --

build/check/musl: TEST_CC = musl-gcc -O2 -ffast-math -static
build/check/i686: TEST_CC = i686-linux-gnu-gcc -O2 -static
build/check/neon: TEST_CC = aarch64-linux-gnu-gcc -O2 -static

.PHONY: portability check-musl check-i686
check-musl: build/check/musl ## The tests pass in a static musl build with -ffast-math
	$<

check-i686: build/check/i686 ## The tests pass on 32-bit x86
	$<

check-neon: build/check/neon ## The tests of vector code pass on aarch64, under qemu
	qemu-aarch64 $< sha2 chacha aegis aead kernels codecs simd

portability: $(MATRIX:%=build/check/%.o) $(SYSTEMS:%=build/check/hive-%) check-include check-bits \
		check-neon check-musl check-i686 \
		## Build with every compiler, standard, level and system; test musl, 32 bits, -ffast-math
