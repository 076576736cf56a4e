// Fuzzes all that links carry after the handshake. Each scenario runs one protocol, and the input
// edits its frames and records: see scenario.h.

#include "checked.h"

#include "scenario.h"

#define METADATA ((hive_bytes){(const uint8_t *)"\x81\xa4step\x07", 7})

enum {
    MAX_BUNDLE_BYTES = 1 << 20,
    ROUNDS = 2
};

static hive_codec codec_of(const scenario_peer *peer) {
    return (hive_codec)(peer->variant % (HIVE_CODEC_4BIT + 1));
}

static hive_tensors model_of(const scenario_peer *peer) {
    return (hive_tensors){peer->model, HIVEI_COUNT(peer->model)};
}

static hive_tensors spare_of(const scenario_peer *peer) {
    return (hive_tensors){peer->spare, HIVEI_COUNT(peer->spare)};
}

static hive_bundle bundle_of(const scenario_peer *peer) {
    return (hive_bundle){METADATA, peer->model, HIVEI_COUNT(peer->model)};
}

static bool succeeded(const scenario_peer *peer) {
    return peer->op && hive_op_status(peer->op) == HIVE_OK;
}

static void check_bundle(const scenario_peer *peer) {
    const hive_bundle *bundle = hive_op_bundle(peer->op);
    if (!bundle) {
        return;
    }
    SIM_REQUIRE(bundle->metadata.size == 0 || hivei_is_one_value(bundle->metadata),
                "metadata is malformed");
    for (size_t i = 0; i < bundle->tensor_count; i++) {
        const hive_tensor *tensor = &bundle->tensors[i];
        scenario_touch(tensor->data, tensor->count * hive_dtype_size(tensor->dtype));
        scenario_touch(tensor->name, strlen(tensor->name));
        scenario_touch(tensor->shape, (size_t)tensor->dimensions * sizeof *tensor->shape);
    }
    hive_error error = {0};
    hive_bundle_read(bundle, peer->spare, HIVEI_COUNT(peer->spare), &error);
    scenario_check_text(error.message);
}

static void require_finite(const void *values, size_t count) {
    SIM_REQUIRE(hivei_all_finite(hivei_simd_best(), HIVE_F32, values, count),
                "a peer's NaN or infinity got through");
}

static void require_finite_model(const scenario_peer *peer) {
    for (size_t i = 0; i < HIVEI_COUNT(peer->model); i++) {
        require_finite(peer->model[i].data, peer->model[i].count);
    }
}

// -- Calls, services and relays --

static hive_op *serve(scenario_peer *peer) {
    if (peer->turn == 0) {
        hive_service_config config = {.method = "echo", .announce = true, .queue_length = 2};
        config.max_request_bytes = MAX_BUNDLE_BYTES;
        peer->handle = hive_service_open(peer->node, &config, NULL);
    }
    check_bundle(peer);
    hive_bundle reply = bundle_of(peer);
    return hive_op_bundle(peer->op) ? hive_reply(peer->op, &reply)
                                    : hive_service_next(peer->handle, 0);
}

// It gives the server time to announce itself, and then calls anyone, and the server by its id.
static hive_op *call(scenario_peer *peer, const hive_node *server) {
    int turn = peer->turn - 10;
    check_bundle(peer);
    peer->done = turn >= ROUNDS;
    hive_bundle request = bundle_of(peer);
    hive_call_options options = {.peer = turn ? &server->identity.id : NULL};
    options.max_reply_bytes = MAX_BUNDLE_BYTES;
    options.timeout_ms = SCENARIO_TIMEOUT_MS;
    return turn < 0 || peer->done ? NULL : hive_call(peer->node, "echo", &request, &options);
}

static hive_op *use_calls(scenario_peer *peer) {
    peer->model[1].codec = codec_of(peer);
    return peer->index == 0 ? serve(peer) : call(peer, peer->nodes[0]);
}

static hive_op *assist(scenario_peer *peer) {
    hive_assist(peer->node, "run", NULL);
    peer->done = true;
    return NULL;
}

static hive_op *use_relay(scenario_peer *peer) {
    if (peer->index == 0) {
        return assist(peer);
    }
    return peer->index == 1 ? serve(peer) : call(peer, peer->nodes[1]);
}

static void close_service(scenario_peer *peer) {
    hive_service_close(peer->handle);
}

// -- Matchmaking and the all-reduce --

static void check_round(const scenario_peer *peer) {
    const hive_round *round = hive_op_round(peer->op);
    require_finite_model(peer);
    SIM_REQUIRE(!round || round->own_index < round->member_count, "a peer is not in its round");
    for (size_t i = 0; round && i < round->member_count; i++) {
        hive_bytes gather = round->members[i].gather;
        SIM_REQUIRE(gather.size == 0 || hivei_is_one_value(gather), "a gather is malformed");
    }
}

static hive_op *average(scenario_peer *peer, int group_size) {
    if (peer->turn == 0) {
        hive_averager_config config = {.name = "run", .group_size = group_size, .window_ms = 300};
        config.match_timeout_ms = 2 * SCENARIO_TIMEOUT_MS;
        config.stall_timeout_ms = SCENARIO_TIMEOUT_MS;
        config.error_feedback = peer->variant == 3;
        config.aggregator.rule = peer->variant == 5 ? HIVE_RULE_MEDIAN : HIVE_RULE_MEAN;
        peer->model[1].codec = codec_of(peer);
        peer->handle = hive_averager_open(peer->node, &config, NULL);
    }
    check_round(peer);
    peer->done = peer->turn == ROUNDS;
    hive_round_options options = {.tag = (uint64_t)peer->turn, .gather = METADATA};
    return peer->done ? NULL : hive_average(peer->handle, peer->model, 2, 1, &options);
}

static hive_op *use_averager(scenario_peer *peer) {
    return average(peer, 3);
}

static hive_op *use_assistant(scenario_peer *peer) {
    return peer->index == 0 ? assist(peer) : average(peer, 2);
}

// The variant is the operation, or past those a scattered sum. After a barrier rank 1 is late, so
// that it is asked whether it is there.
static hive_op *collect(scenario_peer *peer, int rank) {
    if (peer->turn == 0) {
        hive_averager_config config = {
            .name = "run", .group_size = 2, .ranked = true, .rank = rank, .needs_all = true};
        config.match_timeout_ms = 2 * SCENARIO_TIMEOUT_MS;
        config.stall_timeout_ms = SCENARIO_TIMEOUT_MS;
        peer->handle = hive_averager_open(peer->node, &config, NULL);
        return hive_collective(peer->handle, HIVE_OPERATION_BARRIER, NULL, 0, NULL);
    }
    peer->done = peer->turn > 30;
    if (peer->done || (rank == 1 ? peer->turn < 29 : peer->turn > 2)) {
        return NULL;
    }
    hive_round_options options = {.root = 1, .scatter = peer->variant > HIVE_OPERATION_BARRIER};
    hive_operation operation = options.scatter ? HIVE_OPERATION_SUM : (hive_operation)peer->variant;
    hive_tensor tensors[2];
    for (size_t i = 0; i < 2; i++) {
        tensors[i] = (hive_tensor){peer->model[i].data, peer->model[i].count / 2 & ~(size_t)1,
                                   .out = peer->spare[i].data};
    }
    return hive_collective(peer->handle, operation, tensors,
                           operation == HIVE_OPERATION_BARRIER ? 0 : 2, &options);
}

static hive_op *use_collectives(scenario_peer *peer) {
    return collect(peer, (int)peer->index);
}

static hive_op *use_assisted_collectives(scenario_peer *peer) {
    return peer->index == 0 ? assist(peer) : collect(peer, (int)peer->index - 1);
}

static void close_averager(scenario_peer *peer) {
    hive_averager_close(peer->handle);
}

// -- State sharing --

static hive_op *use_state(scenario_peer *peer) {
    if (peer->index == 2) {
        check_bundle(peer);
        peer->done = succeeded(peer);
        hive_download_options options = {.max_bytes = MAX_BUNDLE_BYTES};
        options.patience_ms = SCENARIO_TIMEOUT_MS;
        return peer->done ? NULL : hive_download(peer->node, "run", &options);
    }
    if (peer->turn == 0) {
        peer->handle = hive_donor_open(peer->node, "run", NULL);
        hive_donor_set(peer->handle, true, peer->variant % 2 ? (double)peer->index : 1);
    }
    hive_bundle state = bundle_of(peer);
    hive_donor_give(peer->handle, &state, NULL);
    return hive_donor_next(peer->handle);
}

static void close_donor(scenario_peer *peer) {
    hive_donor_close(peer->handle);
}

// -- The trainer --

static hive_trainer *open_trainer(const scenario_peer *peer) {
    hive_trainer_config config = {.run = "run", .steps = 5, .min_peers = 2, .nonblocking = true};
    config.parameters = model_of(peer);
    config.gradients = spare_of(peer);
    config.mode = (hive_mode)(peer->variant % 3);
    config.overlap = peer->variant / 3 == 1;
    config.codec = codec_of(peer);
    config.stall_timeout_ms = SCENARIO_TIMEOUT_MS;
    config.timeout_ms = 3 * SCENARIO_TIMEOUT_MS;
    return hive_trainer_open(peer->node, &config, NULL);
}

// The third peer only watches the run's progress, and the fourth joins it under way.
static hive_op *use_trainer(scenario_peer *peer) {
    if (peer->index == 2) {
        return peer->turn % 50 == 0 ? hive_progress(peer->node, "run") : NULL;
    }
    if (peer->turn % 4 != 0) {
        return NULL;
    }
    peer->handle = peer->turn ? peer->handle : open_trainer(peer);
    hive_advice advice = {0};
    hive_error error = {0};
    hive_status status = hive_trainer_next(peer->handle, peer->turn ? 8 : 0, &advice, &error);
    scenario_note(peer, status, error.message);
    peer->done |= peer->index == 3 && status == HIVE_OK && advice.action == HIVE_DONE;
    return NULL;
}

static void close_trainer(scenario_peer *peer) {
    hive_trainer_close(peer->handle);
}

// -- The parameter server --

// The second tensor may be a buffer, and a frozen one may differ between the peers.
static hivei_model_lists lists_of(const scenario_peer *peer) {
    static uint8_t values[3][5];
    static hive_tensor frozen[3];
    frozen[peer->index] = (hive_tensor){values[peer->index], 5, HIVE_U8, .name = "frozen"};
    memset(values[peer->index], peer->index == 1, 5);
    bool has_more = peer->variant % 3 == 2;
    return (hivei_model_lists){
        {peer->model, 2 - has_more}, {peer->model + 1, has_more}, {&frozen[peer->index], has_more}};
}

static hive_op *run_server(scenario_peer *peer) {
    if (peer->turn == 0) {
        hivei_model_lists lists = lists_of(peer);
        hive_server_config config = {.name = "run",
                                     .model = lists.weights,
                                     .workers = 2,
                                     .buffers = lists.buffers,
                                     .frozen = lists.frozen};
        config.optimizer = (hive_server_optimizer)(peer->variant / 3 % 3);
        config.deadline_ms = SCENARIO_TIMEOUT_MS;
        config.codec = codec_of(peer);
        config.overlap = peer->variant & 1;
        config.extra_work = peer->variant & 2;
        config.momentum = peer->variant & 4 ? 0.5 : 0;
        peer->handle = hive_server_open(peer->node, &config, NULL);
    }
    const hive_server_report *report = hive_op_server_report(peer->op);
    scenario_check_text(report ? report->refusal.message : "");
    peer->done = peer->turn > ROUNDS;
    if (peer->done) {
        return NULL;
    }
    return peer->turn < ROUNDS ? hive_server_round(peer->handle) : hive_server_finish(peer->handle);
}

static hive_op *run_worker(scenario_peer *peer) {
    if (peer->turn == 0) {
        hivei_model_lists lists = lists_of(peer);
        hive_worker_config config = {.name = "run",
                                     .model = lists.weights,
                                     .codec = codec_of(peer),
                                     .buffers = lists.buffers,
                                     .frozen = lists.frozen};
        config.timeout_ms = 2 * SCENARIO_TIMEOUT_MS;
        peer->handle = hive_worker_open(peer->node, &config, NULL);
    }
    const hive_instruction *instruction = hive_op_instruction(peer->op);
    peer->done = instruction && instruction->finished;
    return peer->done ? NULL : hive_worker_next(peer->handle, 8);
}

static hive_op *use_server(scenario_peer *peer) {
    require_finite_model(peer);
    return peer->index == 0 ? run_server(peer) : run_worker(peer);
}

static void close_server(scenario_peer *peer) {
    hive_server_close(peer->index == 0 ? peer->handle : NULL);
    hive_worker_close(peer->index == 0 ? NULL : peer->handle);
}

// -- Neighbours --

static hive_op *use_federation(scenario_peer *peer) {
    if (peer->turn == 0) {
        hivei_model_lists lists = lists_of(peer);
        hive_federation_config config = {.name = "run",
                                         .model = lists.weights,
                                         .size = 3,
                                         .buffers = lists.buffers,
                                         .frozen = lists.frozen};
        config.rank = (int)peer->index;
        config.deadline_ms = 2 * SCENARIO_TIMEOUT_MS;
        config.aggregator.rule = (hive_rule)(peer->variant % (HIVE_RULE_TWO_STAGE + 1));
        config.topology = (hive_topology)(peer->variant % HIVE_TOPOLOGY_LIST);
        peer->handle = hive_federation_open(peer->node, &config, NULL);
        return hive_federation_join(peer->handle);
    }
    const hive_federation_report *report = hive_op_federation_report(peer->op);
    scenario_check_text(report ? report->refusal.message : "");
    require_finite_model(peer);
    peer->done = peer->turn > ROUNDS;
    return peer->done ? NULL : hive_federation_round(peer->handle, 8);
}

static void close_federation(scenario_peer *peer) {
    hive_federation_close(peer->handle);
}

// -- Split learning --

enum {
    ROWS = 2,
    WIDTH = 4
};

static hive_split *open_split(const scenario_peer *peer) {
    hive_split_config config = {.name = "run", .server = peer->index == 0, .clients = 2};
    config.front = (hive_tensors){peer->model, 1};
    config.gradients = (hive_tensors){peer->spare, 1};
    config.width = WIDTH;
    config.codec = codec_of(peer);
    config.deadline_ms = SCENARIO_TIMEOUT_MS;
    config.parallel = peer->variant & 1;
    config.rotate = peer->variant & 2;
    config.rounds = config.rotate ? ROUNDS : 1;
    config.back = (hive_tensors){peer->model + 1, config.rotate};
    config.frozen = lists_of(peer).frozen;
    return hive_split_open(peer->node, &config, NULL);
}

static void do_task(const hive_split_task *task) {
    if (task->action == HIVE_SPLIT_SERVE) {
        require_finite(task->activations, task->rows * WIDTH);
        scenario_touch(task->labels, task->rows * sizeof(float));
        memset(task->losses, 0, task->rows * sizeof(float));
        if (task->pass == HIVE_SPLIT_TRAINING) {
            memset(task->gradient, 0, task->rows * WIDTH * sizeof(float));
        }
    } else if (task->action == HIVE_SPLIT_BACKWARD) {
        SIM_REQUIRE(task->rows == ROWS, "a gradient is for rows that were not handed in");
        require_finite(task->gradient, task->rows * WIDTH);
    } else if (task->action == HIVE_SPLIT_REPORT) {
        scenario_check_text(task->report->refusal.message);
        scenario_touch(task->report->clients,
                       task->report->client_count * sizeof(hive_split_client));
    }
}

static hive_op *use_split(scenario_peer *peer) {
    static const float values[ROWS * WIDTH] = {1, 2, 3};
    peer->handle = peer->turn ? peer->handle : open_split(peer);
    const hive_split_task *task = hive_op_split_task(peer->op);
    hive_split_result result = {.activations = values, .labels = values};
    result.battery = (double)peer->index;
    result.evaluate = peer->variant & 4 && peer->turn == 1;
    if (task) {
        do_task(task);
        result.rows = task->action == HIVE_SPLIT_FORWARD && task->batch == 0 ? ROWS : 0;
        peer->done = task->action == HIVE_SPLIT_REPORT && task->report->finished;
    }
    return peer->done ? NULL : hive_split_next(peer->handle, &result);
}

static void close_split(scenario_peer *peer) {
    hive_split_close(peer->handle);
}

// -- Experts --

enum {
    TAKEOVER_TURN = 10
};

// The second host takes one of the first's two experts over.
static hive_op *host_experts(scenario_peer *peer) {
    if (peer->turn == (peer->index == 0 ? 0 : TAKEOVER_TURN)) {
        const hive_expert experts[] = {{.cell = {1, 0}, .state = model_of(peer)}, {.cell = {0, 1}}};
        const hive_expert_host_config config = {"grid", 2,     experts,           2 - peer->index,
                                                WIDTH,  WIDTH, 1 + peer->variant, MAX_BUNDLE_BYTES};
        peer->handle = hive_expert_host_open(peer->node, &config, NULL);
    }
    const hive_expert_batch *batch = hive_op_expert_batch(peer->op);
    if (batch) {
        require_finite(batch->inputs, batch->rows * WIDTH);
        require_finite(batch->gradients, batch->gradients ? batch->rows * WIDTH : 0);
        memcpy(batch->results, batch->inputs, batch->rows * WIDTH * sizeof(float));
    }
    return hive_expert_host_next(peer->handle);
}

static hive_op *use_experts(scenario_peer *peer) {
    static const float values[ROWS * (WIDTH + 4)] = {1, 2, 3};
    if (peer->index < 2) {
        return host_experts(peer);
    }
    if (peer->turn == 0) {
        const hive_mixture_config config = {
            "grid", {2, 2}, WIDTH, WIDTH, 2, 1, 100, SCENARIO_TIMEOUT_MS, codec_of(peer)};
        peer->handle = hive_mixture_open(peer->node, &config, NULL);
    }
    float *results = peer->spare[1].data;
    const hive_mixture_report *report = hive_op_mixture_report(peer->op);
    if (report && peer->turn % 2) {
        require_finite(results, (size_t)ROWS * WIDTH);
        scenario_check_text(report->absence.message);
        return hive_mixture_backward(peer->handle, peer->op, values, results,
                                     results + (size_t)ROWS * WIDTH);
    }
    peer->turn += peer->turn % 2;
    peer->done = peer->turn >= 2 * ROUNDS;
    return peer->done ? NULL : hive_mixture_forward(peer->handle, ROWS, values, values, results);
}

static void close_experts(scenario_peer *peer) {
    peer->index < 2 ? hive_expert_host_close(peer->handle) : hive_mixture_close(peer->handle);
}

// Inputs name these by their place, so a new one goes last.
static const scenario scenarios[] = {
    {"calls", "Nnc", use_calls, close_service, false},
    {"relay", "NCl", use_relay, close_service, false},
    {"averager", "nnc", use_averager, close_averager, false},
    {"assistant", "Ncc", use_assistant, close_averager, false},
    {"state", "NNl", use_state, close_donor, false},
    {"trainer", "NNCl", use_trainer, close_trainer, false},
    {"server", "nnc", use_server, close_server, false},
    {"federation", "nnn", use_federation, close_federation, false},
    {"split", "nnc", use_split, close_split, false},
    {"collectives", "nn", use_collectives, close_averager, false},
    {"assisted collectives", "Ncc", use_assisted_collectives, close_averager, false},
    {"experts", "NNl", use_experts, close_experts, false}};

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
    return scenario_mutate(HIVEI_COUNT(scenarios), data, size, most, seed);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scenario_fuzz(scenarios, HIVEI_COUNT(scenarios), NULL, hivei_bytes(data, size));
    return 0;
}
