// OpenDHT for dht.c: unsigned values, IPv4 loopback only, a private network id, and no discovery.

#include "dht.h"

#include <opendht.h>

#include <algorithm>
#include <cstdio>
#include <future>

namespace {

// Starts something that takes a callback, and waits for its result.
template <typename Start> bool await(Start start) {
    auto done = std::make_shared<std::promise<bool>>();
    auto result = done->get_future();
    start(dht::DoneCallbackSimple([done](bool succeeded) { done->set_value(succeeded); }));
    return result.get();
}

void *open_node(void *seed) try {
    dht::DhtRunner::Config config;
    config.dht_config.node_config.network = 4711;
    // All nodes share one host, so its limits for one address would throttle the whole swarm.
    config.dht_config.node_config.max_req_per_sec = -1;
    config.dht_config.node_config.max_peer_req_per_sec = -1;
    config.bind4 = dht::SockAddr::resolve("127.0.0.1", "0").at(0);
    dht::DhtRunner::Context context;
    context.sock = std::make_unique<dht::net::UdpSocket>(config.bind4, dht::SockAddr());
    auto node = std::make_unique<dht::DhtRunner>();
    node->run(config, std::move(context));
    bool joined =
        seed == nullptr || await([&](dht::DoneCallbackSimple done) {
            node->bootstrap(static_cast<dht::DhtRunner *>(seed)->getBound(), std::move(done));
        });
    return joined ? node.release() : nullptr;
} catch (const std::exception &error) {
    std::fprintf(stderr, "OpenDHT: %s\n", error.what());
    return nullptr;
}

bool put(void *node, const char *key, const uint8_t *value) {
    return await([&](dht::DoneCallbackSimple done) {
        static_cast<dht::DhtRunner *>(node)->put(dht::InfoHash::get(std::string(key)),
                                                 dht::Value(value, DHT_VALUE_BYTES),
                                                 std::move(done));
    });
}

bool get(void *node, const char *key, const uint8_t *value) {
    size_t right = 0;
    size_t all = 0;
    dht::GetCallbackSimple check = [&](const std::shared_ptr<dht::Value> &found) {
        if (std::equal(found->data.begin(), found->data.end(), value, value + DHT_VALUE_BYTES)) {
            right++;
        }
        all++;
        return true;
    };
    await([&](dht::DoneCallbackSimple done) {
        static_cast<dht::DhtRunner *>(node)->get(dht::InfoHash::get(std::string(key)), check,
                                                 std::move(done));
    });
    return right > 0 && right == all;
}

} // namespace

const dht_library opendht_library = {"OpenDHT", open_node, put, get};
