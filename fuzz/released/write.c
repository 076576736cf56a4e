// Writes the files of this folder into the current one. Those that are kept here come from the
// hive.h and the sim.h of release 0.1.0, commit c9c123e, and must never be written again.
//
//   cc fuzz/released/write.c -o write -pthread

#define HIVE_IMPLEMENTATION
#include "../../hive.h"

#include "../sim.h"
#include "model.h"

enum {
    PEERS = 3,
    BATCH_MS = 37
};

static hive_error error;

static void require(bool succeeded) {
    if (!succeeded) {
        fprintf(stderr, "%s\n", error.message);
        exit(1);
    }
}

// Its seed is the bytes 1 to 32, so it is no secret.
static void write_identity(void) {
    uint8_t seed[32];
    for (size_t i = 0; i < sizeof seed; i++) {
        seed[i] = (uint8_t)(i + 1);
    }
    hive_identity identity;
    hive_identity_from_seed(&identity, seed);
    require(hive_identity_save(&identity, "identity.pem", &error) == HIVE_OK);
}

static void write_plain(void) {
    float weights[] = {1.5F, -2.5F, 3.5F, -4.5F};
    uint16_t bias[] = {0x3f80, 0x4000, 0x4040, 0x4080};
    float variance[] = {5.5F, 6.5F};
    int64_t batches = 1000;
    const int64_t shape[] = {2, 2};
    const hive_tensor tensors[] = {
        {.data = weights, .count = 4, .name = "weights", .shape = shape, .dimensions = 2},
        {.data = bias, .count = 4, .dtype = HIVE_BF16, .name = "parameter.1"},
        {.data = variance, .count = 2, .name = "variance"},
        {.data = &batches, .count = 1, .dtype = HIVE_I64, .name = "buffer.1"}};
    const uint8_t metadata[] = {0x92, 0x07, 0xc3}; // [7, true]
    hive_bundle bundle = {{metadata, sizeof metadata}, tensors, 4};
    require(hive_checkpoint_save("plain.safetensors", &bundle, &error) == HIVE_OK);
}

typedef struct {
    hive_node *node;
    hive_trainer *trainer;
    released_model model;
    float gradients[8];
    size_t samples;
} peer;

static bool is_done_after_a_turn(peer *self) {
    hive_advice advice;
    hive_status status = hive_trainer_next(self->trainer, self->samples, &advice, &error);
    require(status >= HIVE_OK);
    if (status == HIVE_OK && advice.action != HIVE_DONE) {
        self->samples = released_model_obey(&self->model, self->gradients, advice.action);
    }
    return status == HIVE_OK && advice.action == HIVE_DONE;
}

// `start` is the file that the run begins from, or NULL.
static void write_run(const char *path, hive_mode mode, uint64_t steps, const char *start) {
    sim_world *world = sim_world_open(steps);
    peer peers[PEERS] = {0};
    hive_trainer_config config = {
        .mode = mode, .steps = steps, .local_steps = 2, .min_peers = PEERS, .checkpoint = start};
    for (peer *self = peers; self < peers + PEERS; self++) {
        hive_config network = {.listen = "0.0.0.0:0", .secret = "released"};
        network.peers = self > peers ? hive_address(peers->node) : NULL;
        self->node = sim_open(sim_host_add(world), &network, &error);
        require(self->node);
        self->model =
            (released_model){100,      200,      {10, 20, 30, 40}, {0x4100, 0x4200, 0x4300, 0x4400},
                             {50, 60}, {70, 80}, {90, 110}};
        self->trainer =
            released_trainer_open(self->node, config, &self->model, self->gradients, &error);
        require(self->trainer);
    }
    for (size_t done = 0; done < PEERS; sim_run(world, BATCH_MS * HIVEI_MILLISECOND)) {
        done = 0;
        for (peer *self = peers; self < peers + PEERS; self++) {
            done += is_done_after_a_turn(self);
        }
    }
    const uint8_t metadata[] = {0x92, (uint8_t)(40 + mode), 0xa2, 'h', 'i'};
    require(hive_trainer_set_metadata(peers->trainer, metadata, sizeof metadata, &error) ==
            HIVE_OK);
    require(hive_trainer_save(peers->trainer, path, &error) == HIVE_OK);
    for (peer *self = peers; self < peers + PEERS; self++) {
        hive_trainer_close(self->trainer);
        hive_close(self->node);
    }
    sim_world_close(world);
}

int main(void) {
    write_identity();
    write_plain();
    write_run("gradients.safetensors", HIVE_MODE_GRADIENTS, 7, NULL);
    write_run("local.safetensors", HIVE_MODE_LOCAL_STEPS, 9, "plain.safetensors");
    write_run("diloco.safetensors", HIVE_MODE_DILOCO, 11, NULL);
    return 0;
}
