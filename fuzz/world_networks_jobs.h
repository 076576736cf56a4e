// The jobs that the peers of a drawn network must finish, written as a user would write them.
// In all but the download, a model starts at zero, and each step adds to it the weighted mean of
// the peers' changes. So one formula says what it should hold.

#ifndef WORLD_NETWORKS_JOBS_H
#define WORLD_NETWORKS_JOBS_H

#include "world_networks_draw.h"

#define NETWORKS_RUN "run"

enum {
    NETWORKS_STEPS_IN_A_STAGE = 2, // of training
    NETWORKS_TRAINING_STAGES = 2,
    NETWORKS_SERVER_ROUNDS = 2
};

typedef struct networks_world networks_world;

typedef struct {
    networks_world *world;
    size_t index;
    char name[16];
    hive_node *node;
    hive_tensor model;
    hive_tensor gradients;

    // Of the job under way.
    void *handle;
    hive_op *op;
    size_t steps; // that its model holds
    size_t samples;

    // Of the stage under way.
    int64_t starts_at;
    bool started;
    bool done;
} networks_peer;

// A job has stages, such as rounds. One begins when every peer is done with the last.
typedef struct {
    const char *name;
    size_t stages;
    void (*prepare)(networks_world *world);                // optional; needs every node open
    void *(*open)(networks_peer *peer, hive_error *error); // optional
    void (*start)(networks_peer *peer);                    // optional; at each stage
    void (*advance)(networks_peer *peer); // sets `done`, and is still called after that
    void (*close)(networks_peer *peer);
    bool same_bits; // after each stage
} networks_job;

struct networks_world {
    networks_layout layout;
    test_swarm *swarm;
    networks_peer assistant;
    networks_peer peers[NETWORKS_MAX_PEERS];
    size_t chosen; // the donor, or the server
    const networks_job *job;
    size_t stage;
    size_t stages_until_upset; // 0 if none is to come
};

HIVEI_PRINTF(2)
_Noreturn static void networks_fail(const networks_peer *peer, const char *format, ...) {
    const networks_world *world = peer->world;
    char problem[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    printf("%s", world->layout.text);
    test_end(TEST_FAILED, "at %.3f s, in stage %zu of %s, %s: %s",
             (double)swarm_now(world->swarm) / 1e6, world->stage, world->job->name, peer->name,
             problem);
}

// Whether it has an op that has succeeded.
static bool networks_op_has_ended(const networks_peer *peer) {
    hive_status status = peer->op ? hive_op_status(peer->op) : HIVE_PENDING;
    if (status < 0) {
        networks_fail(peer, "%s (status %d)", hive_op_message(peer->op), status);
    }
    return status == HIVE_OK;
}

static void networks_free_op(networks_peer *peer) {
    hive_op_free(peer->op);
    peer->op = NULL;
}

// -- The model --

static size_t networks_weight(size_t peer) {
    return peer + 1;
}

static float networks_change(size_t peer, size_t step, size_t element) {
    return (float)((element * (2 * peer + 3) + 37 * step + 11 * peer) % 251) / 256;
}

static void networks_add_change(const networks_peer *peer, const hive_tensor *tensor) {
    float *values = tensor->data;
    for (size_t i = 0; i < tensor->count; i++) {
        values[i] += networks_change(peer->index, peer->steps, i);
    }
}

static double networks_expected(const networks_world *world, size_t steps, size_t element,
                                size_t left_out) {
    double sum = 0;
    double weights = 0;
    for (size_t peer = 0; peer < world->layout.peer_count; peer++) {
        double weight = peer == left_out ? 0 : (double)networks_weight(peer);
        weights += weight;
        for (size_t step = 0; step < steps; step++) {
            sum += weight * networks_change(peer, step, element);
        }
    }
    return sum / weights;
}

// `left_out` is the peer that makes no changes, or SIZE_MAX. Changes repeat every 251 elements.
static void networks_check_model(const networks_peer *peer, size_t left_out) {
    const float *values = peer->model.data;
    for (size_t first = 0; first < 251; first++) {
        double expected = networks_expected(peer->world, peer->steps, first, left_out);
        for (size_t i = first; i < peer->model.count; i += 251) {
            if (!(distance(values[i], expected) < 1e-4)) {
                networks_fail(peer, "after %zu steps, element %zu is %g, and not %g", peer->steps,
                              i, (double)values[i], expected);
            }
        }
    }
}

// -- Averaging --

static void *networks_averager_open(networks_peer *peer, hive_error *error) {
    int size = (int)peer->world->layout.peer_count;
    hive_averager_config config = {
        .name = NETWORKS_RUN "/mean", .group_size = size, .min_group_size = size};
    return hive_averager_open(peer->node, &config, error);
}

static void networks_averager_start(networks_peer *peer) {
    networks_add_change(peer, &peer->model);
    peer->op = hive_average(peer->handle, &peer->model, 1, (double)networks_weight(peer->index),
                            &(hive_round_options){.tag = peer->steps});
}

static void networks_averager_advance(networks_peer *peer) {
    if (networks_op_has_ended(peer)) {
        networks_free_op(peer);
        peer->steps++;
        networks_check_model(peer, SIZE_MAX);
        peer->done = true;
    }
}

static void networks_averager_close(networks_peer *peer) {
    hive_averager_close(peer->handle);
}

static const networks_job networks_averaging = {.name = "averaging",
                                                .stages = 3,
                                                .open = networks_averager_open,
                                                .start = networks_averager_start,
                                                .advance = networks_averager_advance,
                                                .close = networks_averager_close,
                                                .same_bits = true};

// -- Training --

static void *networks_trainer_open(networks_peer *peer, hive_error *error) {
    hive_trainer_config config = {.run = NETWORKS_RUN, .nonblocking = true};
    config.parameters = (hive_tensors){&peer->model, 1};
    config.gradients = (hive_tensors){&peer->gradients, 1};
    config.steps = NETWORKS_STEPS_IN_A_STAGE * NETWORKS_TRAINING_STAGES;
    config.min_peers = (int)peer->world->layout.peer_count;
    return hive_trainer_open(peer->node, &config, error);
}

static void networks_trainer_apply(const networks_peer *peer) {
    float *values = peer->model.data;
    const float *gradients = peer->gradients.data;
    for (size_t i = 0; i < peer->model.count; i++) {
        values[i] += gradients[i];
    }
}

// At the end of a stage it has no batch to give, but goes on asking, so that it can serve others.
static void networks_trainer_obey(networks_peer *peer, const hive_advice *advice) {
    size_t stages = peer->world->stage + 1;
    peer->steps = (size_t)advice->step;
    if (advice->action == HIVE_APPLY) {
        networks_trainer_apply(peer);
    } else if (advice->step < stages * NETWORKS_STEPS_IN_A_STAGE) {
        memset(peer->gradients.data, 0, peer->gradients.count * sizeof(float));
        networks_add_change(peer, &peer->gradients);
        peer->samples = networks_weight(peer->index);
    } else if (!peer->done && (advice->action == HIVE_DONE || stages < NETWORKS_TRAINING_STAGES)) {
        networks_check_model(peer, SIZE_MAX);
        peer->done = true;
    }
}

static void networks_trainer_advance(networks_peer *peer) {
    hive_advice advice;
    hive_error error;
    hive_status status = hive_trainer_next(peer->handle, peer->samples, &advice, &error);
    peer->samples = 0;
    if (status == HIVE_OK) {
        networks_trainer_obey(peer, &advice);
    } else if (status != HIVE_PENDING) {
        networks_fail(peer, "%s (status %d)", error.message, status);
    }
}

static void networks_trainer_close(networks_peer *peer) {
    hive_trainer_close(peer->handle);
}

static const networks_job networks_training = {.name = "training",
                                               .stages = NETWORKS_TRAINING_STAGES,
                                               .open = networks_trainer_open,
                                               .advance = networks_trainer_advance,
                                               .close = networks_trainer_close,
                                               .same_bits = true};

// -- A download --

// A download that finds no donor fails at once, so the donor is given time to announce itself.
static void networks_donor_prepare(networks_world *world) {
    networks_peer *donor = &world->peers[world->chosen];
    hive_error error;
    networks_add_change(donor, &donor->model);
    donor->handle = hive_donor_open(donor->node, "state", &error);
    if (!donor->handle) {
        networks_fail(donor, "%s", error.message);
    }
    swarm_run(world->swarm, 10 * HIVEI_SECOND);
}

static void networks_download_start(networks_peer *peer) {
    peer->op =
        peer->handle ? hive_donor_next(peer->handle) : hive_download(peer->node, "state", NULL);
    peer->done = peer->handle != NULL;
}

static void networks_download_advance(networks_peer *peer) {
    if (!networks_op_has_ended(peer)) {
        return;
    }
    hive_error error;
    hive_bundle state = {.tensors = &peer->model, .tensor_count = 1};
    hive_status status = peer->handle
                             ? hive_donor_give(peer->handle, &state, &error)
                             : hive_bundle_read(hive_op_bundle(peer->op), &peer->model, 1, &error);
    if (status != HIVE_OK) {
        networks_fail(peer, "%s", error.message);
    }
    networks_free_op(peer);
    peer->op = peer->handle ? hive_donor_next(peer->handle) : NULL;
    peer->done = true;
}

static void networks_download_close(networks_peer *peer) {
    hive_donor_close(peer->handle);
}

static const networks_job networks_download = {.name = "the download",
                                               .stages = 1,
                                               .prepare = networks_donor_prepare,
                                               .start = networks_download_start,
                                               .advance = networks_download_advance,
                                               .close = networks_download_close,
                                               .same_bits = true};

#ifndef HIVE_NO_FEDERATED

static void networks_check_count(const networks_peer *peer, const char *what, size_t actual,
                                 size_t expected) {
    if (actual != expected) {
        networks_fail(peer, "%s: %zu, and not %zu", what, actual, expected);
    }
}

// -- A parameter server: its rounds, and then its finish --

static bool networks_serves(const networks_peer *peer) {
    return peer->index == peer->world->chosen;
}

static void *networks_server_open(networks_peer *peer, hive_error *error) {
    int workers = (int)peer->world->layout.peer_count - 1;
    hive_server_config server = {.name = NETWORKS_RUN "/server", .model = {&peer->model, 1}};
    hive_worker_config worker = {.name = server.name, .model = server.model};
    server.workers = workers;
    server.quorum = workers;
    if (networks_serves(peer)) {
        return hive_server_open(peer->node, &server, error);
    }
    return hive_worker_open(peer->node, &worker, error);
}

static void networks_server_start(networks_peer *peer) {
    size_t stage = peer->world->stage;
    if (networks_serves(peer)) {
        peer->op = stage < NETWORKS_SERVER_ROUNDS ? hive_server_round(peer->handle)
                                                  : hive_server_finish(peer->handle);
    } else if (stage == 0) {
        peer->op = hive_worker_next(peer->handle, 0);
    }
}

static void networks_server_take_report(networks_peer *peer) {
    const hive_server_report *report = hive_op_server_report(peer->op);
    networks_check_count(peer, "workers", report->workers, peer->world->layout.peer_count - 1);
    networks_free_op(peer);
    peer->steps = HIVEI_MIN(peer->world->stage + 1, NETWORKS_SERVER_ROUNDS);
    networks_check_model(peer, peer->index);
}

static void networks_server_take_instruction(networks_peer *peer) {
    bool finished = hive_op_instruction(peer->op)->finished;
    networks_free_op(peer);
    peer->steps = peer->world->stage;
    networks_check_count(peer, "finished", finished, peer->steps == NETWORKS_SERVER_ROUNDS);
    networks_check_model(peer, peer->world->chosen);
    if (!finished) {
        networks_add_change(peer, &peer->model);
        peer->op = hive_worker_next(peer->handle, networks_weight(peer->index));
    }
}

static void networks_server_advance(networks_peer *peer) {
    if (networks_op_has_ended(peer)) {
        (networks_serves(peer) ? networks_server_take_report
                               : networks_server_take_instruction)(peer);
        peer->done = true;
    }
}

static void networks_server_close(networks_peer *peer) {
    if (networks_serves(peer)) {
        hive_server_close(peer->handle);
    } else {
        hive_worker_close(peer->handle);
    }
}

static const networks_job networks_server = {.name = "the parameter server",
                                             .stages = NETWORKS_SERVER_ROUNDS + 1,
                                             .open = networks_server_open,
                                             .start = networks_server_start,
                                             .advance = networks_server_advance,
                                             .close = networks_server_close};

// -- A federation: its join, and then its rounds --

static void *networks_federation_open(networks_peer *peer, hive_error *error) {
    hive_federation_config config = {.name = NETWORKS_RUN "/federation"};
    config.model = (hive_tensors){&peer->model, 1};
    config.size = (int)peer->world->layout.peer_count;
    config.rank = (int)peer->index;
    return hive_federation_open(peer->node, &config, error);
}

static void networks_federation_start(networks_peer *peer) {
    if (peer->world->stage == 0) {
        peer->op = hive_federation_join(peer->handle);
        return;
    }
    networks_add_change(peer, &peer->model);
    peer->op = hive_federation_round(peer->handle, networks_weight(peer->index));
}

static void networks_federation_advance(networks_peer *peer) {
    if (!networks_op_has_ended(peer)) {
        return;
    }
    peer->steps = peer->world->stage;
    if (peer->steps > 0) {
        networks_check_count(peer, "models received", hive_op_federation_report(peer->op)->received,
                             peer->world->layout.peer_count - 1);
    }
    networks_free_op(peer);
    networks_check_model(peer, SIZE_MAX);
    peer->done = true;
}

static void networks_federation_close(networks_peer *peer) {
    hive_federation_close(peer->handle);
}

static const networks_job networks_federation = {.name = "the federation",
                                                 .stages = 3,
                                                 .open = networks_federation_open,
                                                 .start = networks_federation_start,
                                                 .advance = networks_federation_advance,
                                                 .close = networks_federation_close};

#endif // HIVE_NO_FEDERATED

#endif // WORLD_NETWORKS_JOBS_H
