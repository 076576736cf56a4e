// The guard against absurd updates, on Fashion-MNIST and the simulator: how often it refuses an
// honest peer, and what one bad peer costs.
//
//   guard --idx FOLDER [--seed N] [--scene TEXT]

#define HIVE_IMPLEMENTATION
#include "../../hive.h"

#include "../common/flags.h"
#include "guard_server.h"
#include "guard_trainer.h"

#include <inttypes.h>

#define MAX_LOST_POINTS 1.0

static const training_mode modes[] = {
    {"gradients", .mode = HIVE_MODE_GRADIENTS, .step_batches = 1},
    {"gradients", .mode = HIVE_MODE_GRADIENTS, .overlap = true, .step_batches = 1},
    {"local", .mode = HIVE_MODE_LOCAL_STEPS, .step_batches = 8},
    {"local", .mode = HIVE_MODE_LOCAL_STEPS, .overlap = true, .step_batches = 8},
    {"DiLoCo", .mode = HIVE_MODE_DILOCO, .step_batches = 32},
    {"DiLoCo", .mode = HIVE_MODE_DILOCO, .overlap = true, .step_batches = 32},
    {"server", .server = true, .step_batches = 32},
    {"server", .server = true, .overlap = true, .step_batches = 32}};

enum {
    MODE_COUNT = sizeof modes / sizeof *modes
};

static const scene clean = {"Plain shards", .batches = 4096};
static const scene one_bad_peer = {"One bad peer", .batches = 4096, .bad_peer = true};

static const scene honest_scenes[] = {
    {"Skewed shards", 1024, .skewed = true},
    {"Batches of 1", 4096, .step_batches = 16, .single_peers = MAX_PEERS},
    {"Batches of 1 on one peer", 512, .single_peers = 1},
    {"One sample a step", 2048, .step_batches = 1, .single_peers = MAX_PEERS},
    {"One sample a step, skewed", 2048, .step_batches = 1, .single_peers = MAX_PEERS,
     .skewed = true},
    {"One fast peer", 4000, .step_batches = UNEVEN, .slow_peers = 3},
    {"One slow peer", 2000, .step_batches = UNEVEN, .slow_peers = 1},
    {"One large shard", 2000, .step_batches = UNEVEN, .small_shards = 3},
    {"One small shard", 2000, .step_batches = UNEVEN, .small_shards = 1},
    {"Pair", 1024, .pair = true},
    {"Pair, skewed", 1024, .pair = true, .skewed = true},
    {"Pair, one sample a step", 2048, .step_batches = 1, .pair = true, .single_peers = MAX_PEERS},
    {"Pair, one slow", 4000, .step_batches = UNEVEN, .pair = true, .slow_peers = 1},
    {"Pair, one small shard", 2000, .step_batches = UNEVEN, .pair = true, .small_shards = 1},
    {"Resumed, skewed", 1024, .skewed = true, .resume = RESUME_CHECKPOINT},
    {"Resumed, one sample a step", 1024, .step_batches = 1, .single_peers = MAX_PEERS,
     .resume = RESUME_CHECKPOINT},
    {"From weights, skewed", 1024, .skewed = true, .resume = RESUME_WEIGHTS},
    {"From weights, one sample a step", 1024, .step_batches = 1, .single_peers = MAX_PEERS,
     .resume = RESUME_WEIGHTS}};

// -- One run --

static void train_up_to(trial *run, uint64_t step) {
    open_world(run, hivei_mix(run->seed) + step + run->forgotten_steps);
    const model *trained = run->mode->server ? run_server(run, step) : run_trainers(run, step);
    run->result.accuracy_percent = accuracy_percent(run->data, trained);
    close_world(run);
}

static void make_plain_weights(const trial *run, const char *path) {
    hive_error error;
    hive_bundle *file = hive_checkpoint_load(path, &error);
    if (file) {
        hive_bundle plain = {.tensors = hive_bundle_find(file, "weights"), .tensor_count = 1};
        require(run, hive_checkpoint_save(path, &plain, &error) == HIVE_OK, error.message);
    }
    hive_checkpoint_free(file);
}

// `run` has only its data, folder and seed.
static outcome run_scene(trial run, const scene *chosen, const training_mode *mode) {
    run.scene = chosen;
    run.mode = mode;
    run.peer_count = chosen->pair ? 2 : MAX_PEERS;
    run.step_batches = chosen->step_batches ? chosen->step_batches : mode->step_batches;
    run.steps = (uint64_t)(chosen->batches / run.step_batches);
    order_examples(&run);
    share_examples(&run);
    if (chosen->resume != RESUME_NEVER) {
        train_up_to(&run, run.steps / 2);
    }
    for (int i = 0; i <= SERVER && chosen->resume == RESUME_WEIGHTS; i++) {
        make_plain_weights(&run, run.peers[i].checkpoint);
        run.forgotten_steps = run.steps / 2;
    }
    train_up_to(&run, run.steps - run.forgotten_steps);
    for (int i = 0; i <= SERVER; i++) {
        remove(run.peers[i].checkpoint);
    }
    free(run.order);
    return run.result;
}

// -- The tables --

static void print_heading(const char *title) {
    printf("%-32s", title);
    for (size_t i = 0; i < MODE_COUNT; i++) {
        printf(" %9s", modes[i].overlap ? "+overlap" : modes[i].title);
    }
    printf("\n");
}

// Runs the scene in every mode, and adds to the total.
static void print_refusals(const trial *common, const scene *chosen, outcome row[MODE_COUNT],
                           outcome *total) {
    printf("%-32s", chosen->title);
    for (size_t i = 0; i < MODE_COUNT; i++) {
        row[i] = run_scene(*common, chosen, &modes[i]);
        total->updates += row[i].updates;
        total->honest_refusals += row[i].honest_refusals;
        printf(" %9" PRIu64, row[i].honest_refusals);
        fflush(stdout);
    }
    printf("\n");
}

static void print_accuracies(const char *title, const outcome row[MODE_COUNT]) {
    printf("%-32s", title);
    for (size_t i = 0; i < MODE_COUNT; i++) {
        printf(" %8.2f%%", row[i].accuracy_percent);
    }
    printf("\n");
}

static bool print_cost_of_bad_peer(const outcome *without, const outcome *with) {
    printf("\n");
    print_heading("Test accuracy");
    print_accuracies(clean.title, without);
    print_accuracies(one_bad_peer.title, with);
    printf("%-32s", "Refusals of that peer");
    double worst = 0;
    for (size_t i = 0; i < MODE_COUNT; i++) {
        printf(" %9" PRIu64, with[i].bad_refusals);
        worst = HIVEI_MAX(worst, without[i].accuracy_percent - with[i].accuracy_percent);
    }
    bool met = worst <= MAX_LOST_POINTS;
    printf("\nA bad peer costs at most %.2f points; the target is %g: %s\n", worst, MAX_LOST_POINTS,
           met ? "met" : "MISSED");
    return met;
}

static bool print_tables(const trial *common, const char *only) {
    outcome total = {0};
    outcome without[MODE_COUNT];
    outcome with[MODE_COUNT];
    print_heading("Refusals of honest peers");
    for (size_t i = 0; i < sizeof honest_scenes / sizeof *honest_scenes; i++) {
        if (strstr(honest_scenes[i].title, only)) {
            print_refusals(common, &honest_scenes[i], without, &total);
        }
    }
    bool compares = strstr(clean.title, only) || strstr(one_bad_peer.title, only);
    if (compares) {
        print_refusals(common, &clean, without, &total);
        print_refusals(common, &one_bad_peer, with, &total);
    }
    bool met = total.honest_refusals == 0 && total.updates > 0;
    printf("%" PRIu64 " of %" PRIu64 " honest updates were refused; the target is none: %s\n",
           total.honest_refusals, total.updates, met ? "met" : "MISSED");
    return (!compares || print_cost_of_bad_peer(without, with)) && met;
}

int main(int argc, char **argv) {
    const char *images = "build/fashion";
    const char *only = "";
    long seed = 1;
    const flag flags[] = {{"--idx", "the folder of Fashion-MNIST's IDX files", .text = &images},
                          {"--scene", "only those whose title holds this", .text = &only},
                          {"--seed", "of the weights, the batches and the network",
                           .integer = &seed, .most = INT32_MAX},
                          {0}};
    flags_parse("guard", "Counts the guard's refusals in every mode.", flags, argv + (argc > 0));
    static data_set data;
    char folder[] = "/tmp/hive-guard-XXXXXX";
    bool ready = (data_load_idx(&data, images) || complain("%s", data.error)) &&
                 (mkdtemp(folder) || complain("%s: %s", folder, strerror(errno)));
    trial common = {.data = &data, .folder = folder, .seed = (uint64_t)seed};
    bool met = ready && print_tables(&common, only);
    rmdir(folder);
    data_close(&data);
    return met ? EXIT_SUCCESS : EXIT_FAILURE;
}
