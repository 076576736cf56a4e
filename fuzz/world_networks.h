// Seeded worlds in which peers on real kinds of networks, who all reach one assistant, must finish
// a job of every kind. Include it in hive_tests.c, after the harness and the swarm.
// With HIVE_LOG set, it prints each world and every node's log.

#ifndef WORLD_NETWORKS_H
#define WORLD_NETWORKS_H

#include "world_networks_jobs.h"

#define NETWORKS_TICK (10 * HIVEI_MILLISECOND) // how often each peer's program looks at its job
#define NETWORKS_STAGE_LIMIT (180 * HIVEI_SECOND)

static void networks_log(hive_log_level level, const char *line, void *user) {
    const networks_peer *peer = user;
    printf("%9.3f %-9s %s%s\n", (double)swarm_now(peer->world->swarm) / 1e6, peer->name,
           level == HIVE_LOG_WARNING ? "warning: " : "", line);
}

static void networks_open_node(networks_peer *peer, const networks_machine *machine) {
    hive_config config = peer->world->swarm->config;
    config.listen = machine->listen;
    config.peers = machine->peers.text[0] ? machine->peers.text : NULL;
    config.map_port = machine->map_port;
    config.log = getenv("HIVE_LOG") ? networks_log : NULL;
    config.log_user = peer;
    hive_error error;
    peer->node = sim_open(machine->host, &config, &error);
    if (!peer->node) {
        networks_fail(peer, "%s", error.message);
    }
}

static void networks_open_assistant(void *user) {
    networks_peer *assistant = user;
    hive_error error;
    networks_open_node(assistant, &assistant->world->layout.assistant);
    if (hive_assist(assistant->node, NETWORKS_RUN, &error) != HIVE_OK) {
        networks_fail(assistant, "%s", error.message);
    }
}

static int64_t networks_draw_time(networks_world *world, size_t most_ms) {
    return (int64_t)networks_below(&world->layout, most_ms + 1) * HIVEI_MILLISECOND;
}

// -- Stages --

// A peer's node opens with its first job, as a program's does.
static void networks_start_peer(networks_peer *peer) {
    const networks_job *job = peer->world->job;
    if (!peer->node) {
        networks_open_node(peer, &peer->world->layout.machines[peer->index]);
    }
    if (job->open && !peer->handle) {
        hive_error error;
        peer->handle = job->open(peer, &error);
        if (!peer->handle) {
            networks_fail(peer, "%s", error.message);
        }
    }
    if (job->start) {
        job->start(peer);
    }
    peer->started = true;
}

// Gives the first peer that is not done, or NULL.
static const networks_peer *networks_advance(networks_world *world) {
    const networks_peer *waiting = NULL;
    for (size_t i = 0; i < world->layout.peer_count; i++) {
        networks_peer *peer = &world->peers[i];
        if (!peer->started && swarm_now(world->swarm) >= peer->starts_at) {
            networks_start_peer(peer);
        }
        if (peer->started) {
            world->job->advance(peer);
        }
        waiting = waiting || peer->done ? waiting : peer;
    }
    return waiting;
}

static void networks_check_bits(const networks_world *world) {
    const hive_tensor *model = &world->peers[world->chosen].model;
    for (size_t i = 0; i < world->layout.peer_count; i++) {
        if (memcmp(world->peers[i].model.data, model->data, model->count * sizeof(float)) != 0) {
            networks_fail(&world->peers[i], "its bits are not those of peer %zu", world->chosen);
        }
    }
}

static void networks_run_stage(networks_world *world) {
    int64_t now = swarm_now(world->swarm);
    networks_note(&world->layout, "     at %.3f s, stage %zu of %s\n", (double)now / 1e6,
                  world->stage, world->job->name);
    for (size_t i = 0; i < world->layout.peer_count; i++) {
        networks_peer *peer = &world->peers[i];
        peer->starts_at = now + networks_draw_time(world, world->stage == 0 ? 2000 : 200);
        peer->started = false;
        peer->done = false;
    }
    for (const networks_peer *late = networks_advance(world); late;
         late = networks_advance(world)) {
        if (swarm_now(world->swarm) > now + NETWORKS_STAGE_LIMIT) {
            networks_fail(late, "not done after %d s", (int)(NETWORKS_STAGE_LIMIT / HIVEI_SECOND));
        }
        swarm_run(world->swarm, NETWORKS_TICK);
    }
    if (world->job->same_bits) {
        networks_check_bits(world);
    }
}

static void networks_leave_job(networks_peer *peer) {
    networks_free_op(peer);
    peer->world->job->close(peer);
    peer->handle = NULL;
    peer->steps = 0;
    memset(peer->model.data, 0, peer->model.count * sizeof(float));
}

static void networks_run_job(networks_world *world, const networks_job *job) {
    world->job = job;
    world->stage = 0;
    if (job->prepare) {
        job->prepare(world);
    }
    for (; world->stage < job->stages; world->stage++) {
        if (world->stages_until_upset > 0 && --world->stages_until_upset == 0) {
            networks_upset_a_router(&world->layout);
        }
        networks_run_stage(world);
    }
    for (size_t i = 0; i < world->layout.peer_count; i++) {
        networks_leave_job(&world->peers[i]);
    }
}

// -- Worlds --

static networks_world *networks_open(void) {
    networks_world *world = sim_allocate(sizeof *world);
    networks_layout *layout = &world->layout;
    world->swarm = swarm_open(SWARM_SIM, 0, NULL);
    networks_draw(layout, world->swarm->world, test_seed);
    world->chosen = networks_below(layout, layout->peer_count);
    size_t count = 500 + networks_below(layout, networks_one_in(layout, 5) ? 37000 : 3000);
    networks_note(layout, "     a model has %zu bytes; peer %zu is the donor, and any server\n",
                  count * sizeof(float), world->chosen);
    for (size_t i = 0; i < layout->peer_count; i++) {
        networks_peer *peer = &world->peers[i];
        *peer = (networks_peer){.world = world, .index = i};
        snprintf(peer->name, sizeof peer->name, "peer %d", (int)(uint8_t)i);
        peer->model = (hive_tensor){.data = sim_allocate(count * sizeof(float)), .count = count};
        peer->gradients = peer->model;
        peer->gradients.data = sim_allocate(count * sizeof(float));
    }
    world->assistant = (networks_peer){.world = world, .name = "assistant"};
    int64_t delay = networks_one_in(layout, 2) ? 0 : networks_draw_time(world, 2500);
    sim_after(layout->world, delay, networks_open_assistant, &world->assistant);
    return world;
}

static void networks_close(networks_world *world) {
    for (size_t i = 0; i < world->layout.peer_count; i++) {
        hive_close(world->peers[i].node);
        free(world->peers[i].model.data);
        free(world->peers[i].gradients.data);
    }
    hive_close(world->assistant.node);
    if (getenv("HIVE_LOG")) {
        printf("%s", world->layout.text);
    }
    swarm_close(world->swarm);
    free(world);
}

// Any job but the download may be the first, and so meet nodes that have yet to join.
static size_t networks_draw_jobs(networks_world *world, const networks_job *jobs[4]) {
    size_t count = 0;
    jobs[count++] = &networks_averaging;
    jobs[count++] = &networks_training;
#ifndef HIVE_NO_FEDERATED
    jobs[count++] = networks_one_in(&world->layout, 2) ? &networks_server : &networks_federation;
#endif
    size_t first = networks_below(&world->layout, count);
    const networks_job *job = jobs[first];
    jobs[first] = jobs[0];
    jobs[0] = job;
    jobs[count++] = &networks_download;
    return count;
}

// The world of test_seed.
static void networks_run_world(void) {
    networks_world *world = networks_open();
    const networks_job *jobs[4];
    size_t count = networks_draw_jobs(world, jobs);
    size_t stages = 0;
    for (size_t i = 0; i < count; i++) {
        stages += jobs[i]->stages;
    }
    if (test_seed % 3 == 0 && world->layout.router_count > 0) {
        world->stages_until_upset = 2 + networks_below(&world->layout, stages - 1);
    }
    for (size_t i = 0; i < count; i++) {
        networks_run_job(world, jobs[i]);
    }
    networks_close(world);
}

#endif // WORLD_NETWORKS_H
