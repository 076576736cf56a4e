# The parameter server's demos and checks, for the Makefile to include.

.PHONY: demo-server demo-server-fashion check-server

demo-server: build/server ## Train with a parameter server, synchronously and with overlap
	@sh examples/demos/server.sh $< --rounds 6 --epochs 0.015

demo-server-fashion: build/server $(FASHION_FILES) ## The same on Fashion-MNIST, to within 1.5 points
	@MIN_ACCURACY=85 MAX_GAP=1.5 sh examples/demos/server.sh $< --idx build/fashion --rounds 15 \
		--batch-size 64 --rate 0.04

CHECKS += check-server demo-server

check-server: build/server ## The server example stops early, outlives its workers, and resumes
	sh .ci/server_test.sh $<
