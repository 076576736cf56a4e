# The demos of a mixture of experts, for the Makefile to include.

.PHONY: demo-experts demo-experts-fashion

demo-experts: build/hive build/experts ## A trainer and three hosts of experts, of which one is killed
	@sh examples/demos/experts.sh $< "$(word 2,$^) --host --save-every 0.2" \
		"$(word 2,$^) --steps 1500 --batch-size 32 --rate 0.03"

PYTHON_EXPERTS = $(PYTHON) -B examples/python/experts.py

demo-experts-fashion: build/hive build/python/optimized ## The same from Python, on Fashion-MNIST to 85%
	@MIN_ACCURACY=85 PYTHONPATH=$(word 2,$^) FASHION_MNIST='$(FASHION_MNIST)' \
		sh examples/demos/experts.sh $< "$(PYTHON_EXPERTS) host --save-every 1" "$(PYTHON_EXPERTS) trainer"

CHECKS += demo-experts
