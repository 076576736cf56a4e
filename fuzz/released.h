// >>released: the files that release 0.1.0 wrote still open, with every field in its place
//
// For hive_tests.c to include. released/write.c wrote the files, and each value in one is distinct.

#include "released/model.h"

#define RELEASED_FOLDER "fuzz/released/"

typedef struct {
    const char *path;
    hive_mode mode;
    uint64_t step;
    const char *metadata; // in hex
    released_model model;
    uint64_t hash;
    uint64_t origin;
    uint64_t age_ms;
    uint64_t work_ms; // three peers took every step
} released_run;

static const released_run released_runs[] = {
    {.path = RELEASED_FOLDER "gradients.safetensors",
     .mode = HIVE_MODE_GRADIENTS,
     .step = 7,
     .metadata = "9228a26869",
     .hash = 0x765c1549a4d15c4dU,
     .origin = 0xa70b68bd03caba11U,
     .age_ms = 481,
     .work_ms = 1443,
     .model = {.batches = 107,
               .updates = 207,
               .weights = {9.5625F, 19.34375F, 29.125F, 38.90625F},
               .bias = {0x4107, 0x420e, 0x4315, 0x441c},
               .variance = {51.7500114F, 65.25F},
               .velocity = {80.5F, 95.75F},
               .squares = {91.75F, 113.9375F}}},
    {.path = RELEASED_FOLDER "local.safetensors",
     .mode = HIVE_MODE_LOCAL_STEPS,
     .step = 9,
     .metadata = "9229a26869",
     .hash = 0xa175aea2ab1718a4U,
     .origin = 0x97abca7ce968c33dU,
     .age_ms = 1295,
     .work_ms = 3885,
     .model = {.batches = 1018,
               .updates = 218,
               .weights = {0.375000119F, -4.1875F, 1.25000024F, -7.31250143F},
               .bias = {0x3f92, 0x4024, 0x4076, 0x40c8},
               .variance = {10.0000019F, 20},
               .velocity = {97, 120.5F},
               .squares = {94.5F, 120.125F}}},
    {.path = RELEASED_FOLDER "diloco.safetensors",
     .mode = HIVE_MODE_DILOCO,
     .step = 11,
     .metadata = "922aa26869",
     .hash = 0x5c63b1a56049cacU,
     .origin = 0xecf5e9c92072d557U,
     .age_ms = 1591,
     .work_ms = 4773,
     .model = {.batches = 122,
               .updates = 222,
               .weights = {5.2383666F, 12.8575535F, 20.4767323F, 28.0959206F},
               .bias = {0x414e, 0x428f, 0x43c3, 0x44ff},
               .variance = {55.5000343F, 76.5F},
               .velocity = {103, 129.5F},
               .squares = {95.5F, 122.375F}}}};

// A plain file leaves the optimizer's state alone.
static const released_run released_plain = {.path = RELEASED_FOLDER "plain.safetensors",
                                            .metadata = "",
                                            .model = {.batches = 1000,
                                                      .weights = {1.5F, -2.5F, 3.5F, -4.5F},
                                                      .bias = {0x3f80, 0x4000, 0x4040, 0x4080},
                                                      .variance = {5.5F, 6.5F}}};

enum {
    RELEASED_MORE_STEPS = 3
};

// A lone trainer that has opened one of the files.
typedef struct {
    test_swarm *swarm;
    hive_trainer *trainer;
    released_model model;
    float gradients[8];
} released_peer;

static void released_open(released_peer *peer, const released_run *run) {
    *peer = (released_peer){.swarm = swarm_open(SWARM_SIM, 1, NULL)};
    hive_trainer_config config = {
        .mode = run->mode, .steps = run->step + RELEASED_MORE_STEPS, .checkpoint = run->path};
    hive_error error;
    peer->trainer =
        released_trainer_open(peer->swarm->nodes[0], config, &peer->model, peer->gradients, &error);
    if (!peer->trainer) {
        FAIL("%s", error.message);
    }
}

static void released_close(released_peer *peer) {
    hive_trainer_close(peer->trainer);
    swarm_close(peer->swarm);
}

static hive_advice released_ask(released_peer *peer, size_t samples) {
    hive_advice advice = {0};
    hive_error error;
    hive_status status = hive_trainer_next(peer->trainer, samples, &advice, &error);
    while (status == HIVE_PENDING && swarm_now(peer->swarm) < peer->swarm->timeout) {
        swarm_run(peer->swarm, 10 * HIVEI_MILLISECOND);
        status = hive_trainer_next(peer->trainer, 0, &advice, &error);
    }
    if (status != HIVE_OK) {
        FAIL("%s", status == HIVE_PENDING ? "the trainer gives no answer" : error.message);
    }
    return advice;
}

static void released_check_resumes(const released_run *run) {
    released_peer peer;
    released_open(&peer, run);
    CHECK(same_bytes(&peer.model, &run->model, sizeof peer.model));
    hive_bytes metadata = hive_trainer_metadata(peer.trainer);
    CHECK(equals_hex(metadata.data, metadata.size, run->metadata));
    hive_advice advice = released_ask(&peer, 0);
    CHECK_EQUAL(advice.step, run->step);
    while (advice.action != HIVE_DONE) {
        CHECK_COMPARE(advice.action, !=, HIVE_LOADED);
        advice =
            released_ask(&peer, released_model_obey(&peer.model, peer.gradients, advice.action));
    }
    CHECK_EQUAL(advice.step, run->step + RELEASED_MORE_STEPS);
    CHECK_EQUAL(peer.model.updates, run->model.updates + RELEASED_MORE_STEPS);
    CHECK_COMPARE(peer.model.weights[0], <, run->model.weights[0]);
    released_close(&peer);
}

TEST(released_identity_file_holds_its_keys) {
    hive_identity identity;
    CHECK_EQUAL(hive_identity_load(&identity, RELEASED_FOLDER "identity.pem", NULL), HIVE_OK);
    CHECK(equals_hex(identity.seed, sizeof identity.seed,
                     "0102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f20"));
    CHECK(equals_hex(identity.id.bytes, sizeof identity.id.bytes,
                     "79b5562e8fe654f94078b112e8a98ba7901f853ae695bed7e0e3910bad049664"));
}

TEST(released_plain_checkpoint_holds_its_metadata_and_starts_a_run) {
    hive_bundle *file = hive_checkpoint_load(released_plain.path, NULL);
    CHECK(file);
    CHECK_EQUAL(file->tensor_count, 4);
    CHECK(equals_hex(file->metadata.data, file->metadata.size, "9207c3"));
    const hive_tensor *weights = hive_bundle_find(file, "weights");
    CHECK(weights);
    CHECK_EQUAL(weights->dimensions, 2);
    CHECK_EQUAL(weights->shape[0], 2);
    CHECK_EQUAL(weights->shape[1], 2);
    hive_checkpoint_free(file);
    released_check_resumes(&released_plain);
}

TEST(released_checkpoint_of_each_mode_resumes_with_its_tensors_step_and_metadata) {
    for (size_t i = 0; i < HIVEI_COUNT(released_runs); i++) {
        released_check_resumes(&released_runs[i]);
    }
}

TEST(released_checkpoint_of_each_mode_keeps_its_history) {
    for (size_t i = 0; i < HIVEI_COUNT(released_runs); i++) {
        const released_run *run = &released_runs[i];
        released_peer peer;
        released_open(&peer, run);
        const hivei_history *history = &peer.trainer->replica.history;
        CHECK_EQUAL(history->step, run->step);
        CHECK_EQUAL(history->hash, run->hash);
        CHECK_EQUAL(history->origin, hivei_origin_of(run->origin, HIVEI_ORIGIN_FILE));
        CHECK_EQUAL(history->age, run->age_ms * HIVEI_MILLISECOND);
        CHECK_EQUAL(history->work, run->work_ms * HIVEI_MILLISECOND);
        CHECK(history->from_file);
        released_close(&peer);
    }
}

static bool released_holds(const hive_bundle *file, const char *name, const float values[4]) {
    const hive_tensor *tensor = hive_bundle_find(file, name);
    return tensor && tensor->dtype == HIVE_F32 && tensor->count == 4 &&
           same_bytes(tensor->data, values, 4 * sizeof *values);
}

// The momentum is the trainer's own, so only a save shows it.
TEST(released_checkpoint_keeps_its_outer_momentum) {
    const float of_weights[] = {-0.857736647F, -1.28660512F, -1.71547329F, -2.14434147F};
    const float of_bias[] = {0.857736647F, 7.86189318F, 57.4313583F, 337.50177F};
    checkpoint_temp temp = checkpoint_temp_open();
    released_peer peer;
    released_open(&peer, &released_runs[HIVE_MODE_DILOCO]);
    CHECK_EQUAL(unlink(temp.path), 0);
    CHECK_EQUAL(hive_trainer_save(peer.trainer, temp.path, NULL), HIVE_OK);
    hive_bundle *file = hive_checkpoint_load(temp.path, NULL);
    CHECK(file);
    CHECK(released_holds(file, "hive.outer_momentum.0.weights", of_weights));
    CHECK(released_holds(file, "hive.outer_momentum.1", of_bias));
    hive_checkpoint_free(file);
    released_close(&peer);
    checkpoint_temp_close(&temp);
}
