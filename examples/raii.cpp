// average.c in C++: every handle is a std::unique_ptr, and every failure an exception.
//
//   c++ -std=c++17 -O2 examples/raii.cpp -o raii -pthread
//   ./raii 1                     prints its address
//   ./raii 3 127.0.0.1:PORT      both print 2 4 6

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace hive {

struct release {
    void operator()(hive_node *node) const {
        hive_close(node);
    }
    void operator()(hive_averager *averager) const {
        hive_averager_close(averager);
    }
    void operator()(hive_op *op) const {
        hive_op_free(op);
    }
};

// Handles may go in any order. An op must go before its tensors, so declare it after them.
template <typename T> using handle = std::unique_ptr<T, release>;

template <typename T> handle<T> own(T *opened, const hive_error &error) {
    if (opened == nullptr) {
        throw std::runtime_error(error.message);
    }
    return handle<T>(opened);
}

handle<hive_node> open_node(const char *peers) {
    hive_config config{};
    config.peers = peers;
    config.secret = std::getenv("HIVE_SECRET");
    hive_error error{};
    return own(hive_open(&config, &error), error);
}

handle<hive_averager> open_averager(hive_node &node, const char *name, int group_size) {
    hive_averager_config config{};
    config.name = name;
    config.group_size = group_size;
    hive_error error{};
    return own(hive_averager_open(&node, &config, &error), error);
}

// If it throws, the values are untouched.
void average(hive_averager &averager, std::vector<float> &values) {
    hive_tensor tensor{};
    tensor.data = values.data();
    tensor.count = values.size();
    handle<hive_op> op(hive_average(&averager, &tensor, 1, 1.0, nullptr));
    if (hive_wait(op.get()) != HIVE_OK) {
        throw std::runtime_error(hive_op_message(op.get()));
    }
}

} // namespace hive

int main(int argc, char **argv) try {
    std::signal(SIGINT,
                std::_Exit); // a container's first process gets only the signals that it handles
    std::signal(SIGTERM, std::_Exit);
    std::istringstream number(argc > 1 ? argv[1] : "");
    float x = 0;
    if (!(number >> x) || !number.eof()) {
        std::cerr << "usage: " << argv[0] << " NUMBER [HOST:PORT]\n";
        return 2;
    }
    auto node = hive::open_node(argv[2]);
    auto averager = hive::open_averager(*node, "example", 2);
    std::cout << "listening on " << hive_address(node.get()) << std::endl;

    std::vector<float> values{x, 2 * x, 3 * x};
    hive::average(*averager, values);
    std::cout << values[0] << ' ' << values[1] << ' ' << values[2] << '\n';
} catch (const std::exception &failure) {
    std::cerr << failure.what() << '\n';
    return 1;
}
