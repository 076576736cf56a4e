# The federation's demos and checks, for the Makefile to include.

.PHONY: demo-neighbours demo-neighbours-fashion check-neighbours

NEIGHBOURS_FASHION := build/neighbours --idx build/fashion --batch-size 64 --rate 0.04 \
	--report-every 20

demo-neighbours: build/neighbours ## Train with no server, on a ring and with two stages
	@sh examples/demos/neighbours.sh demo $< --rounds 6 --epochs 0.015 --report-every 3

demo-neighbours-fashion: build/neighbours $(FASHION_FILES) ## Fashion-MNIST: a ring, noise, uneven shards
	@MIN_ACCURACY=85 sh examples/demos/neighbours.sh ring $(NEIGHBOURS_FASHION) --rounds 20
	@sh examples/demos/neighbours.sh noise $(NEIGHBOURS_FASHION) --rounds 10
	@sh examples/demos/neighbours.sh dirichlet $(NEIGHBOURS_FASHION) --rounds 10

CHECKS += check-neighbours demo-neighbours

check-neighbours: build/neighbours ## The neighbours example outlives its peers, and resumes
	sh examples/demos/neighbours.sh resume $< --epochs 0.001 --hidden 8
	sh examples/demos/neighbours.sh faults $< --epochs 0.003 --report-every 3
