// Averages three numbers with another process.
//   ./average 1                     prints its address
//   ./average 3 127.0.0.1:PORT      joins it, and both print 2 4 6
#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef _WIN32
#include <windows.h>
#define SLEEP_ON(fd, ms) WaitForSingleObject(LongToHandle(fd), (DWORD)(ms))
#else
#include <poll.h>
#define SLEEP_ON(fd, ms) poll(&(struct pollfd){fd, POLLIN, 0}, 1, ms)
#endif

int main(int argc, char **argv) {
    signal(SIGINT, _Exit); // a container's first process gets only the signals that it handles
    signal(SIGTERM, _Exit);
    char *end = NULL;
    float x = argc > 1 ? strtof(argv[1], &end) : 0;
    if (argc < 2 || end == argv[1] || *end) {
        fprintf(stderr, "usage: %s NUMBER [HOST:PORT]\n", argv[0]);
        return 2;
    }
    hive_error error;
    hive_config config = {.peers = argv[2], .secret = getenv("HIVE_SECRET")};
    hive_averager_config group = {.name = "example", .group_size = 2};
    hive_node *node = hive_open(&config, &error);
    hive_averager *averager = node ? hive_averager_open(node, &group, &error) : NULL;
    if (!averager) {
        fprintf(stderr, "%s\n", error.message);
        hive_close(node);
        return 1;
    }
    printf("listening on %s\n", hive_address(node));
    fflush(stdout);

    float values[3] = {x, 2 * x, 3 * x};
    hive_op *op = hive_average(averager, &(hive_tensor){.data = values, .count = 3}, 1, 1.0, NULL);
    while (hive_op_status(op) == HIVE_PENDING) { // your own loop, with your own descriptors too
        SLEEP_ON(hive_fd(node), hive_timeout_ms(node));
        hive_poll(node, 0);
    }
    bool failed = hive_op_status(op) != HIVE_OK;
    if (failed) {
        fprintf(stderr, "%s\n", hive_op_message(op));
    } else {
        printf("%g %g %g\n", values[0], values[1], values[2]);
    }
    hive_op_free(op);
    hive_averager_close(averager);
    hive_close(node);
    return failed;
}
