# The trainer's demos and checks, for the Makefile to include.

.PHONY: demo demo-fashion check-train check-adam
CHECKS += demo check-train check-adam

demo: build/train ## Train a model of hive.h's text in four processes; kill one, and add another
	@sh examples/demos/train.sh $<

demo-fashion: build/train $(FASHION_FILES) ## The same on Fashion-MNIST, to at least 87% accuracy
	@MIN_ACCURACY=87 sh examples/demos/train.sh $< --idx build/fashion --steps 4096 --batch-size 64 \
		--rate 0.05

# Two builds that round differently, of the library and of the programs alike.
$(addprefix build/check/,hive-plain.o train-plain adam-plain): TRAIN_FLAGS = -O0
$(addprefix build/check/,hive-fast.o train-fast adam-fast): TRAIN_FLAGS = -Ofast -march=native

build/check/hive-plain.o build/check/hive-fast.o: hive.h
	@mkdir -p $(@D)
	$(CC) $(STRICT) $(TRAIN_FLAGS) -c -x c $(LIBRARY) -o $@

build/check/train-plain build/check/train-fast: build/check/train-%: examples/train.c \
		build/check/hive-%.o $(EXAMPLE_HEADERS)
	$(CC) $(STRICT) $(TRAIN_FLAGS) $(WITHOUT_LIBRARY) $(filter-out %.h,$^) -o $@ -pthread

build/check/adam-plain build/check/adam-fast: build/check/adam-%: .ci/adam.c \
		build/check/hive-%.o examples/common/model.h
	$(CC) $(STRICT) $(TRAIN_FLAGS) $(WITHOUT_LIBRARY) $(filter-out %.h,$^) -o $@ -pthread -lm

check-train: build/check/train-plain build/check/train-fast \
		## Peers built with -O0 and -Ofast train together; checkpoints resume; curves are written
	sh .ci/train_test.sh $^

check-adam: build/check/adam-plain build/check/adam-fast \
		## Such peers take 10,000 Adam steps, in f32 and in bf16, with no reload
	sh .ci/adam.sh $^
