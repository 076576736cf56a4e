// hive_average as a method, through the public API alone. Each has a swarm of its own, and its
// `algorithm` is a hive_backend.

#ifndef WITH_HIVE_H
#define WITH_HIVE_H

#include "../../hive.h"
#include "method.h"

enum {
    SWARM_PLAINTEXT = 1,
    SWARM_8BIT = 2,
    SWARM_MEASURED = 4, // the link's bandwidth is not declared
    // A node isn't polled during another method's op, which on a slow link is long.
    SWARM_STALL_MS = BARRIER_TIMEOUT_SECONDS * 1000
};

typedef struct {
    hive_node *node;
    hive_averager *averager;
    uint64_t step;
} swarm;

// io_uring may have been left out of the build, or the kernel may refuse it.
static inline bool swarm_has_backend(hive_backend backend) {
    hive_node *node = hive_open(&(hive_config){.backend = backend}, NULL);
    bool opened = node != NULL;
    hive_close(node);
    return opened;
}

static inline void swarm_finish(hive_op *op) {
    if (hive_wait(op) != HIVE_OK) {
        fail("%s", hive_op_message(op));
    }
    hive_op_free(op);
}

static inline swarm *swarm_open(method *self, const job *work, const char *peers) {
    char listen[32];
    snprintf(listen, sizeof listen, "%s:0", work->host);
    hive_config config = {.listen = listen,
                          .peers = peers,
                          .secret = work->folder,
                          .plaintext = self->options & SWARM_PLAINTEXT,
                          .backend = (hive_backend)self->algorithm};
    hive_averager_config group = {.name = "bench",
                                  .group_size = work->size,
                                  .min_group_size = work->size,
                                  .stall_timeout_ms = SWARM_STALL_MS,
                                  .bandwidth_mbps =
                                      self->options & SWARM_MEASURED ? 0 : work->mbps};
    hive_error error;
    swarm *own = allocate(sizeof *own);
    self->state = own;
    own->node = hive_open(&config, &error);
    own->averager = own->node ? hive_averager_open(own->node, &group, &error) : NULL;
    if (!own->averager) {
        fail("%s", error.message);
    }
    return own;
}

static inline void swarm_listen(method *self, const job *work, label *address) {
    if (work->rank == 0) {
        const swarm *own = swarm_open(self, work, NULL);
        snprintf(address->text, sizeof address->text, "%s", hive_address(own->node));
    }
}

static inline void swarm_connect(method *self, const job *work, const label *addresses) {
    if (work->rank > 0) {
        swarm_finish(hive_join(swarm_open(self, work, addresses[0].text)->node));
    }
}

static inline hive_op *swarm_start(method *self, const job *work) {
    swarm *own = self->state;
    hive_tensor tensor = {.data = work->data,
                          .count = work->count,
                          .out = self->in_place ? NULL : work->out,
                          .codec = self->options & SWARM_8BIT ? HIVE_CODEC_8BIT : HIVE_CODEC_NONE};
    return hive_average(own->averager, &tensor, 1, 1.0, &(hive_round_options){.tag = own->step++});
}

static inline void swarm_run(method *self, const job *work) {
    swarm_finish(swarm_start(self, work));
}

static inline void swarm_idle(method *self, wait_set *waits) {
    const swarm *own = self->state;
    hive_poll(own->node, 0);
    wait_set_add(waits, hive_fd(own->node), hive_timeout_ms(own->node));
}

static inline void swarm_close(method *self) {
    swarm *own = self->state;
    hive_averager_close(own->averager);
    hive_close(own->node);
    free(own);
}

static const library swarm_library = {.listen = swarm_listen,
                                      .connect = swarm_connect,
                                      .run = swarm_run,
                                      .flush = swarm_idle,
                                      .idle = swarm_idle,
                                      .close = swarm_close,
                                      .result = RESULT_MEAN};

#endif
