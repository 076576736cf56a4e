// Draws the network of a world: one assistant, and peers that can each reach it, but maybe not one
// another. It also says in words what it has drawn.

#ifndef WORLD_NETWORKS_DRAW_H
#define WORLD_NETWORKS_DRAW_H

#define NETWORKS_NAME "assistant.example"

enum {
    NETWORKS_MAX_PEERS = 5,
    NETWORKS_PORT = 4000
};

typedef enum {
    NETWORKS_PUBLIC,
    NETWORKS_FIREWALLED,
    NETWORKS_CLOUD, // behind a router that forwards its port, which it is not told of
    NETWORKS_HOME
} networks_site;

typedef struct {
    sim_host *host;
    networks_site site;
    const char *listen;
    hivei_text peers;
    bool map_port;
} networks_machine;

typedef struct {
    sim_world *world;
    uint64_t random;
    networks_machine assistant;
    networks_machine machines[NETWORKS_MAX_PEERS];
    size_t peer_count;
    sim_router *routers[NETWORKS_MAX_PEERS + 1];
    size_t router_count;
    char text[4096]; // what was drawn, and what has happened since
} networks_layout;

static size_t networks_below(networks_layout *layout, size_t limit) {
    return (size_t)(random_next(&layout->random) % limit);
}

static bool networks_one_in(networks_layout *layout, size_t odds) {
    return networks_below(layout, odds) == 0;
}

HIVEI_PRINTF(2) static void networks_note(networks_layout *layout, const char *format, ...) {
    size_t used = strlen(layout->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(layout->text + used, sizeof layout->text - used, format, arguments);
    va_end(arguments);
}

// -- Drawing --

static sim_router *networks_add_router(networks_layout *layout) {
    sim_router *router = sim_router_add(layout->world);
    router->hairpin = networks_one_in(layout, 2);
    router->rejects = networks_one_in(layout, 4);
    router->stream_timeout = networks_one_in(layout, 2) ? 0 : 240 * HIVEI_SECOND;
    router->datagram_timeout = (int64_t)(30 + networks_below(layout, 91)) * HIVEI_SECOND;
    layout->routers[layout->router_count++] = router;
    return router;
}

static sim_router *networks_draw_home_router(networks_layout *layout) {
    if (layout->router_count > 0 && networks_one_in(layout, 3)) {
        return layout->routers[networks_below(layout, layout->router_count)];
    }
    sim_router *router = networks_add_router(layout);
    router->mapping = (sim_port_choice)networks_below(layout, 3);
    router->filtering =
        networks_one_in(layout, 2) ? SIM_ADMIT_ANSWERS : (sim_filtering)networks_below(layout, 3);
    router->port_mapping = (sim_port_mapping)networks_below(layout, 3);
    router->longest_mapping = networks_one_in(layout, 2) ? 0 : 120 * HIVEI_SECOND;
    return router;
}

static void networks_draw_site(networks_layout *layout, networks_machine *machine) {
    sim_host *host = machine->host;
    if (machine->site == NETWORKS_FIREWALLED) {
        size_t blocked = 1 + networks_below(layout, 3);
        host->traits.blocks_streams = blocked & 1;
        host->traits.blocks_datagrams = blocked & 2;
    } else if (machine->site == NETWORKS_CLOUD) {
        sim_host_put_behind(host, networks_add_router(layout));
        sim_router_forward(host->router, NETWORKS_PORT, host, NETWORKS_PORT);
    } else if (machine->site == NETWORKS_HOME) {
        sim_host_put_behind(host, networks_draw_home_router(layout));
        machine->map_port = networks_one_in(layout, 3);
    }
}

// Its site is set, and so are the families of its host.
static void networks_draw_machine(networks_layout *layout, networks_machine *machine) {
    sim_host *host = machine->host;
    host->traits.delay = (int64_t)(1 + networks_below(layout, 80)) * HIVEI_MILLISECOND;
    networks_draw_site(layout, machine);
    if (networks_one_in(layout, 4)) {
        sim_host_add_address(host, false);
    }
    if (!host->router && !host->traits.ipv6 && networks_one_in(layout, 3)) {
        sim_host_add_address(host, true);
    }
    bool ipv6 = host->traits.ipv6 || (host->traits.dual_stack && networks_one_in(layout, 2));
    machine->listen = ipv6 ? "[::]:4000" : "0.0.0.0:4000";
}

static void networks_draw_assistant(networks_layout *layout) {
    networks_machine *assistant = &layout->assistant;
    assistant->host = sim_host_add(layout->world);
    assistant->site = networks_one_in(layout, 4) ? NETWORKS_CLOUD : NETWORKS_PUBLIC;
    sim_traits *traits = &assistant->host->traits;
    traits->dual_stack = networks_one_in(layout, 2);
    traits->ipv6 =
        !traits->dual_stack && assistant->site == NETWORKS_PUBLIC && networks_one_in(layout, 6);
    networks_draw_machine(layout, assistant);
    sim_host_name(assistant->host, NETWORKS_NAME);
}

// Sets what the peer is given to join by, which is one of the ways that work from where it is.
static void networks_draw_seed(networks_layout *layout, networks_machine *machine) {
    const sim_host *host = machine->host;
    const sim_host *assistant = layout->assistant.host;
    bool same_lan = assistant->router && assistant->router == host->router;
    hivei_address ways[SIM_MAX_ADDRESSES + 1];
    size_t count = 0;
    if (sim_has_ipv4(host) && sim_has_ipv4(assistant) && (!same_lan || host->router->hairpin)) {
        ways[count++] = sim_address(assistant, NETWORKS_PORT);
    }
    if (sim_has_ipv6(host) && sim_has_ipv6(assistant) && (!assistant->router || same_lan)) {
        ways[count++] = sim_ipv6_address(assistant, NETWORKS_PORT);
    }
    if (count > 0 && networks_one_in(layout, 5)) {
        snprintf(machine->peers.text, sizeof machine->peers.text, NETWORKS_NAME ":4000");
        return;
    }
    for (size_t i = 0; i < assistant->further_count; i++) {
        if (sim_has_ipv4(host) && !sim_is_private(&assistant->further[i])) {
            ways[count++] = sim_with_port(assistant->further[i], NETWORKS_PORT);
        }
    }
    if (same_lan) {
        ways[count++] = sim_own_address(assistant, NETWORKS_PORT);
    }
    CHECK_COMPARE(count, >, 0);
    machine->peers = hivei_address_text(&ways[networks_below(layout, HIVEI_MAX(count, 1))]);
}

static void networks_draw_peer(networks_layout *layout, networks_machine *machine) {
    const sim_host *assistant = layout->assistant.host;
    machine->host = sim_host_add(layout->world);
    machine->site = networks_one_in(layout, 2)
                        ? NETWORKS_HOME
                        : (networks_site)networks_below(layout, NETWORKS_HOME);
    sim_traits *traits = &machine->host->traits;
    traits->ipv6 = sim_has_ipv6(assistant) && !assistant->router &&
                   machine->site != NETWORKS_CLOUD && networks_one_in(layout, 4);
    traits->dual_stack = !traits->ipv6 && (assistant->traits.ipv6 || networks_one_in(layout, 3));
    networks_draw_machine(layout, machine);
    if (machine->site != NETWORKS_CLOUD && networks_one_in(layout, 2)) {
        machine->listen = NULL;
    }
    networks_draw_seed(layout, machine);
}

// -- In words --

static size_t networks_router_index(const networks_layout *layout, const sim_router *router) {
    size_t index = 0;
    while (layout->routers[index] != router) {
        index++;
    }
    return index;
}

static void networks_note_router(networks_layout *layout, size_t index) {
    static const char *const ports[] = {"keeps", "changes", "draws random"};
    static const char *const admitted[] = {"answers", "known hosts", "all"};
    static const char *const protocols[] = {"", ", has PCP", ", has NAT-PMP"};
    const sim_router *router = layout->routers[index];
    hivei_address address = sim_router_address(router, 0);
    hivei_text text = hivei_address_text(&address);
    networks_note(layout, "     router %zu at %.*s %s ports, admits %s%s%s%s\n", index,
                  (int)strlen(text.text) - 2, text.text, ports[router->mapping],
                  admitted[router->filtering], router->rejects ? ", rejects" : "",
                  router->hairpin ? ", hairpins" : "", protocols[router->port_mapping]);
}

static void networks_note_machine(networks_layout *layout, const networks_machine *machine) {
    static const char *const sites[] = {"public", "firewalled", "a cloud VM", "at home"};
    const sim_host *host = machine->host;
    networks_note(layout, "%s%s%s", sites[machine->site],
                  host->traits.blocks_streams ? ", no TCP in" : "",
                  host->traits.blocks_datagrams ? ", no UDP in" : "");
    if (host->router) {
        networks_note(layout, " behind router %zu", networks_router_index(layout, host->router));
    }
    networks_note(layout, ", %d ms, at", (int)(host->traits.delay / HIVEI_MILLISECOND));
    hivei_address own[SIM_MAX_ADDRESSES];
    size_t count = sim_own_addresses(host, own);
    for (size_t i = 0; i < count; i++) {
        hivei_text text = hivei_address_text(&own[i]);
        networks_note(layout, " %.*s", (int)strlen(text.text) - 2, text.text);
    }
    networks_note(layout, "; listen %s%s%s%s\n", machine->listen ? machine->listen : "unset",
                  machine->map_port ? ", map_port" : "", machine->peers.text[0] ? ", peers " : "",
                  machine->peers.text);
}

// -- The whole --

static void networks_draw_cuts(networks_layout *layout) {
    for (size_t i = 0; i < layout->peer_count; i++) {
        for (size_t j = 0; j < i; j++) {
            if (networks_one_in(layout, 3)) {
                sim_cut(layout->machines[i].host, layout->machines[j].host, true);
                sim_cut(layout->machines[j].host, layout->machines[i].host, true);
                networks_note(layout, "     peers %zu and %zu are cut from each other\n", j, i);
            }
        }
    }
}

static void networks_draw(networks_layout *layout, sim_world *world, uint64_t seed) {
    *layout = (networks_layout){.world = world, .random = hivei_mix(~seed)};
    layout->peer_count = 2 + networks_below(layout, NETWORKS_MAX_PEERS - 1);
    networks_draw_assistant(layout);
    networks_note(layout, "     assistant: ");
    networks_note_machine(layout, &layout->assistant);
    for (size_t i = 0; i < layout->peer_count; i++) {
        networks_draw_peer(layout, &layout->machines[i]);
        networks_note(layout, "     peer %zu: ", i);
        networks_note_machine(layout, &layout->machines[i]);
    }
    for (size_t i = 0; i < layout->router_count; i++) {
        networks_note_router(layout, i);
    }
    if (networks_one_in(layout, 4)) {
        networks_draw_cuts(layout);
    }
}

// A router forgets its flows, and may get a new address. The assistant's keeps the one that the
// peers were given.
static void networks_upset_a_router(networks_layout *layout) {
    size_t index = networks_below(layout, layout->router_count);
    sim_router *router = layout->routers[index];
    bool renumbered = router != layout->assistant.host->router && networks_one_in(layout, 3);
    (renumbered ? sim_router_renumber : sim_router_forget)(router);
    networks_note(layout, "     at %.3f s, router %zu %s\n", (double)sim_now(layout->world) / 1e6,
                  index, renumbered ? "is renumbered:" : "forgets its flows");
    if (renumbered) {
        networks_note_router(layout, index);
    }
}

#endif // WORLD_NETWORKS_DRAW_H
