// average.c inside a libuv loop. Three handles drive a node, and any other event loop has the same
// three: one watches hive_fd, one is a timer, and one sets that timer before the loop sleeps.
//
//   cc -O2 examples/libuv.c -o libuv -pthread -luv
//   ./libuv 1                     prints its address
//   ./libuv 3 127.0.0.1:PORT      both print 2 4 6

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <uv.h>

// -- Driving a node --

typedef struct driver {
    hive_node *node;
    void (*finished)(struct driver *driver, hive_op *op);
    uv_poll_t readable;
    uv_timer_t timer;
    uv_prepare_t before_sleep;
} driver;

static void drive(driver *self) {
    hive_poll(self->node, 0);
    for (hive_op *op; (op = hive_next_done(self->node));) {
        self->finished(self, op);
    }
}

static void on_readable(uv_poll_t *handle, int status, int events) {
    (void)status;
    (void)events;
    drive(handle->data);
}

static void on_timer(uv_timer_t *handle) {
    drive(handle->data);
}

// Any callback may have started an op, which changes the timeout, so it is asked for here.
static void on_before_sleep(uv_prepare_t *handle) {
    driver *self = handle->data;
    uv_timer_start(&self->timer, on_timer, (uint64_t)hive_timeout_ms(self->node), 0);
}

// Returns 0 or libuv's error.
static int driver_start(driver *self, uv_loop_t *loop) {
    int failure = uv_poll_init(loop, &self->readable, hive_fd(self->node));
    if (failure) {
        return failure;
    }
    uv_timer_init(loop, &self->timer);
    uv_prepare_init(loop, &self->before_sleep);
    self->readable.data = self;
    self->timer.data = self;
    self->before_sleep.data = self;
    uv_prepare_start(&self->before_sleep, on_before_sleep);
    return uv_poll_start(&self->readable, UV_READABLE, on_readable);
}

// Close the node only after this, since libuv must not watch a closed descriptor.
static void driver_stop(driver *self) {
    uv_close((uv_handle_t *)&self->readable, NULL);
    uv_close((uv_handle_t *)&self->timer, NULL);
    uv_close((uv_handle_t *)&self->before_sleep, NULL);
}

// -- The program --

static void on_averaged(driver *self, hive_op *op) {
    const float *values = hive_op_user(op);
    if (hive_op_status(op) == HIVE_OK) {
        printf("%g %g %g\n", values[0], values[1], values[2]);
    }
    driver_stop(self);
}

static bool average_in_loop(hive_node *node, hive_averager *averager, float x) {
    float values[3] = {x, 2 * x, 3 * x};
    hive_op *op = hive_average(averager, &(hive_tensor){.data = values, .count = 3}, 1, 1.0, NULL);
    hive_op_set_user(op, values);

    uv_loop_t *loop = uv_default_loop();
    driver self = {.node = node, .finished = on_averaged};
    int failure = op && loop ? driver_start(&self, loop) : UV_ENOMEM;
    if (!failure) {
        uv_run(loop, UV_RUN_DEFAULT);
        uv_loop_close(loop);
    }
    bool averaged = !failure && hive_op_status(op) == HIVE_OK;
    if (!averaged) {
        fprintf(stderr, "%s\n", failure ? uv_strerror(failure) : hive_op_message(op));
    }
    hive_op_free(op);
    return averaged;
}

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
    if (averager) {
        printf("listening on %s\n", hive_address(node));
        fflush(stdout);
    } else {
        fprintf(stderr, "%s\n", error.message);
    }
    bool averaged = averager && average_in_loop(node, averager, x);
    hive_averager_close(averager);
    hive_close(node);
    return !averaged;
}
