# The DHT beside OpenDHT. It needs g++ and Debian's libopendht-dev.

DHT_ROUNDS ?= 5

.PHONY: bench-dht
bench-dht: build/bench/dht ## Time puts and gets beside OpenDHT, and a swarm of 1,024 nodes
	@$< $(DHT_ROUNDS)

build/bench/dht: LDLIBS += build/bench/dht_opendht.o -lopendht -lstdc++
build/bench/dht: examples/bench/dht.c examples/bench/dht.h hive.h build/bench/dht_opendht.o
	$(BUILD)

build/bench/dht_opendht.o: examples/bench/dht_opendht.cpp examples/bench/dht.h
	@mkdir -p $(@D)
	$(CXX) -std=c++17 $(WARNINGS) $(CPPFLAGS) $(CFLAGS) -c $< -o $@
