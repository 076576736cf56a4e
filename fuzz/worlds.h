// The tests that hold runs of each kind to their promises, in seeded worlds. README.md has more.
// Include it in hive_tests.c, after the harness and the swarm.

#ifndef WORLDS_H
#define WORLDS_H

#include "world_faults.h"
#include "world_trainer.h"

#ifndef HIVE_NO_FEDERATED
#include "world_federation.h"
#include "world_server.h"
#include "world_split.h"
#endif

// The fault at that place, counting round and round those that the features allow.
static const world_fault *worlds_fault(unsigned features, uint64_t place) {
    for (size_t i = 0;; i = (i + 1) % HIVEI_COUNT(world_faults)) {
        size_t weight = world_faults[i].features & ~features ? 0 : world_faults[i].weight;
        if (place < weight) {
            return &world_faults[i];
        }
        place -= weight;
    }
}

static void worlds_inject(test_world *world, const world_fault *fault) {
    world->fault = fault->name;
    world_note(world, "-- %s --", fault->name);
    fault_count_steps_from_here(world);
    fault->run(world);
    oracle_review(world);
}

// Seeds take the faults in turn, so that few worlds are needed to see them all. Others follow by
// chance, in what the first has left behind.
static void worlds_run_one(const world_kind *kind) {
    const world_fault *first = worlds_fault(kind->features, test_seed - 1);
    test_world *world = world_open(kind, first->features);
    world->fault = "the start";
    fault_start_members(world, world->members, world_no_file);
    fault_settle(world, ORACLE_SIDES_MEET);
    worlds_inject(world, first);
    for (size_t more = 0; more < 2 && world_one_in(world, 2); more++) {
        worlds_inject(world, worlds_fault(world->features, world_below(world, 1000)));
    }
    world_close(world);
}

static void worlds_check_counts(const world_kind *kind) {
    for (size_t i = 0; i < ORACLE_COUNT; i++) {
        if (oracles[i].features & ~kind->features) {
            continue;
        }
        if (test_soak) {
            printf("     %8zu  %d. %s\n", oracle_counts[i], oracles[i].promise, oracles[i].text);
        }
        if (oracle_counts[i] == 0) {
            FAIL("no world gave \"%s\" anything to judge", oracles[i].text);
        }
    }
}

static void worlds_run(const world_kind *kind) {
    memset(oracle_counts, 0, sizeof oracle_counts);
    FOR_SEEDS(100, 2500) {
        worlds_run_one(kind);
    }
    test_seed = 0;
    if (!test_only_seed()) {
        worlds_check_counts(kind);
    }
}

TEST(worlds_of_trainers_keep_the_promises) {
    worlds_run(&world_trainer);
}

#ifndef HIVE_NO_FEDERATED

TEST(worlds_of_parameter_servers_keep_the_promises) {
    worlds_run(&world_server);
}

TEST(worlds_of_federations_keep_the_promises) {
    worlds_run(&world_federation);
}

TEST(worlds_of_split_learners_keep_the_promises) {
    worlds_run(&world_split);
}

#endif // HIVE_NO_FEDERATED

#endif // WORLDS_H
