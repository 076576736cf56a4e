# The trainer's demos and checks, for the Makefile to include.

.PHONY: demo demo-fashion bench-training check-train
CHECKS += demo check-train

demo: build/train ## Train a model of hive.h's text in four processes; kill one, and add another
	@sh examples/demo.sh $<

demo-fashion: build/train $(FASHION_FILES) ## The same on Fashion-MNIST, to at least 87% accuracy
	@MIN_ACCURACY=87 sh examples/demo.sh $< --idx build/fashion --steps 4096 --batch-size 64 \
		--rate 0.05

bench-training: build/train $(FASHION_FILES) ## Accuracy and bytes of each mode on Fashion-MNIST
	@sh examples/bench/training.sh $< build/fashion

# With the one command that the guide promises.
build/check/train-plain: TRAIN_FLAGS = -O0
build/check/train-fast: TRAIN_FLAGS = -Ofast -march=native
build/check/train-plain build/check/train-fast: examples/train.c $(EXAMPLE_HEADERS)
	@mkdir -p $(@D)
	$(CC) $(STRICT) $(TRAIN_FLAGS) $< -o $@ -pthread

check-train: build/check/train-plain build/check/train-fast \
		## Peers built with -O0 and -Ofast train together; checkpoints resume; curves are written
	sh examples/train_test.sh $^
