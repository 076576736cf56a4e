# The guard against absurd updates, on Fashion-MNIST. BENCH='--seed 2 --scene Pair' passes options.

.PHONY: bench-guard
bench-guard: build/bench/guard $(FASHION_FILES) ## Refusals of honest peers, and the cost of a bad one
	@$< --idx build/fashion $(BENCH)

build/bench/guard: examples/bench/guard.c $(wildcard examples/bench/guard*.h) $(EXAMPLE_HEADERS) \
		$(wildcard fuzz/sim*.h)
	@mkdir -p $(@D)
	$(BUILD) -DHIVE_STATIC
