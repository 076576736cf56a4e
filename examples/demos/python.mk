# The demo of federated and split learning from Python, for the Makefile to include.

.PHONY: demo-python-fashion

demo-python-fashion: build/hive build/python/site ## From Python: server, peers and split, through kills
	@MIN_ACCURACY=87 PYTHONPATH=build/python/site FASHION_MNIST='$(FASHION_MNIST)' \
		sh examples/demos/python.sh $< $(PYTHON)
