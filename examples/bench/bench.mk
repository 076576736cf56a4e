# The benchmarks, for the Makefile to include. BENCH='-p 4 -s 4M' passes options to
# build/bench/allreduce, whose --help lists them. .ci/run installs the other libraries.

BENCH_HEADERS := hive.h $(wildcard examples/bench/*.h)
ISOLATE := sh examples/bench/isolate.sh
MPI_FLAGS = $(addprefix -isystem ,$(shell mpicc --showme:incdirs))
PEER_FLAGS = -DBENCH_PEERS $(MPI_FLAGS)

PEER_TABLES := allreduce collectives calls kernels primitives polling scaling
LINK_TABLES := shaped distance long

.PHONY: bench bench-peers bench-links bench-steps bench-training bench-language bench-sizes \
	bench-backend bench-experts $(addprefix bench-,$(PEER_TABLES) $(LINK_TABLES))

# One after another, even under -j.
IN_TURN = @for table in $1; do $(MAKE) -s bench-$$table || exit; echo; done

bench: build/bench/allreduce ## Time averaging against bare sockets
	@$(ISOLATE) $< $(BENCH)

bench-peers: ## Run the next seven, of which three need Gloo, Open MPI, libsodium and msgpack-c
	$(call IN_TURN,$(PEER_TABLES))

bench-allreduce: build/bench/allreduce-peers ## Against Gloo and Open MPI; draws build/bench/chart.svg
	@$(ISOLATE) $< --chart build/bench/chart.svg $(BENCH)

bench-collectives: build/bench/collectives ## Each collective against Gloo's
	@$(ISOLATE) $<

bench-calls: build/bench/allreduce ## System calls on io_uring against epoll; needs root
	@$(ISOLATE) $< --system-calls -s 4M,100M -c plaintext,encrypted -r 3 $(BENCH)

bench-kernels: build/bench/kernels ## Sums and codecs against memcpy
	@$<

bench-primitives: build/bench/primitives ## Ed25519 against libsodium; msgpack against msgpack-c
	@$<

bench-polling: build/bench/polling ## CPU time of hive_poll in a round of 1 GiB, and when idle
	@$(ISOLATE) $<

bench-scaling: build/bench/allreduce ## The time that ten times the bytes take
	@$(ISOLATE) $< -p 2 -s 10M,100M,1000M -c bare,encrypted -r 3 $(BENCH)

bench-links: ## Run the next three
	$(call IN_TURN,$(LINK_TABLES))

# Open MPI is held to loopback, and Gloo's other algorithms send as much as these or more.
SHAPED_METHODS := bare,gloo/ring,gloo/halving-doubling,$\
	encrypted/epoll,8-bit/epoll,measured/epoll,measured-8-bit/epoll
SHAPED_RATES ?= 200,200,200,200 200,200,200,50

bench-shaped: build/bench/allreduce-peers ## Against Gloo on slow links, in network namespaces
	@for rates in $(SHAPED_RATES); do \
		$(ISOLATE) sh examples/bench/links.sh $< $$rates -s 25000000 -r 3 \
			-c $(SHAPED_METHODS) $(BENCH) || exit; \
	done

bench-distance: build/bench/distance ## On simulated links with a round trip of 100 ms
	@$<

bench-long: build/bench/long_link ## On a real link of that length, between two TUN devices
	@$(ISOLATE) $<

bench-steps: build/bench/steps ## A trainer's step: CPU time among 64 peers, time, and memory
	@$(ISOLATE) $< $(BENCH)

bench-training: build/train $(FASHION_FILES) ## Accuracy and bytes of each mode on Fashion-MNIST
	@sh examples/bench/training.sh $< build/fashion

bench-backend: build/python/optimized ## A step of DistributedDataParallel, against Gloo's
	@PYTHONPATH=$< $(ISOLATE) $(PYTHON) -B examples/bench/backend.py

bench-experts: build/python/optimized ## Rows a second that a host serves, against local ones
	@OMP_NUM_THREADS=1 PYTHONPATH=$< $(ISOLATE) $(PYTHON) -B examples/bench/expert_host.py

bench-language: build/python/optimized build/bench/bible.txt ## Loss and bytes of each mode on a transformer
	@OMP_NUM_THREADS=1 PYTHONPATH=$< $(PYTHON) -B examples/bench/language.py build/bench/bible.txt \
		build/bench/language.svg $(BENCH)

# From Debian's bible-kjv, without the numbers of the verses.
build/bench/bible.txt:
	@mkdir -p $(@D)
	bible -f gen1:1-rev22:21 >$@.numbered
	cut -d ' ' -f 2- $@.numbered >$@

bench-sizes: ## Size of the code and time to compile it, whole and with parts left out
	@sh examples/bench/sizes.sh $(CC)

build/bench/primitives: LDLIBS += -lsodium -lmsgpackc
build/bench/distance: $(wildcard fuzz/sim*.h)

$(addprefix build/bench/,allreduce kernels primitives polling distance long_link steps): \
		build/bench/%: examples/bench/%.c $(BENCH_HEADERS)
	@mkdir -p $(@D)
	$(BUILD)

build/bench/allreduce-peers: examples/bench/allreduce.c build/bench/gloo_wrapper.o $(BENCH_HEADERS)
	$(BUILD) $(PEER_FLAGS) build/bench/gloo_wrapper.o -lgloo -lstdc++ -lm \
		$(shell mpicc --showme:link)

build/bench/collectives: examples/bench/collectives.c build/bench/gloo_wrapper.o $(BENCH_HEADERS)
	$(BUILD) build/bench/gloo_wrapper.o -lgloo -lstdc++ -lm

build/bench/gloo_wrapper.o: examples/bench/gloo_wrapper.cpp examples/bench/gloo_wrapper.h \
		examples/bench/job.h
	@mkdir -p $(@D)
	$(CXX) $(WARNINGS) -O3 -march=native -c $< -o $@

# `make check` sees the code for Gloo and Open MPI too.
warnings/examples/bench/allreduce.c tidy/examples/bench/allreduce.c: LINT_FLAGS = $(PEER_FLAGS)

# clang-tidy includes libc before the file can ask for this.
tidy/examples/bench/long_link.c: LINT_FLAGS += -D_GNU_SOURCE=
