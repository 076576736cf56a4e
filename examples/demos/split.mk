# Split learning's demos and checks, for the Makefile to include.

.PHONY: demo-split demo-split-fashion check-split

demo-split: build/split ## Train a split model in turns, in parallel, and with a server that moves
	@sh examples/demos/split.sh $< --rounds 6 --batches 10 --batch-size 64 --width 16

SPLIT_FASHION := --idx build/fashion --hidden 256 --batch-size 64 --rate 0.06

demo-split-fashion: build/split $(FASHION_FILES) ## The same on Fashion-MNIST, to at least 85%
	@MIN_ACCURACY=85 TRIALS='sequential parallel swarm' sh examples/demos/split.sh $< $(SPLIT_FASHION) \
		--rounds 12 --batches 100
	@TRIALS=battery sh examples/demos/split.sh $< $(SPLIT_FASHION) --parallel --batches 10 --battery 8

CHECKS += demo-split check-split

check-split: build/split ## The split example saves on a signal, and resumes
	@TRIALS=resume sh examples/demos/split.sh $< --batches 2 --batch-size 16 --width 8 --hidden 8
