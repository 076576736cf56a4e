// Fuzzes addresses, as people type them and as they travel. Whatever is accepted must survive
// printing and encoding. Names are looked up in the simulator.

#include "checked.h"

#include "sim.h"

static void check_round_trips(hivei_io *io, const hivei_address *address) {
    hivei_address again;
    hive_status status =
        hivei_address_resolve(io, "text", hivei_address_text(address).text, &again, NULL);
    SIM_REQUIRE(status == HIVE_OK, "text changed it");
    SIM_REQUIRE(hivei_address_equal(address, &again), "text changed it");
    uint8_t bytes[20];
    hive_writer writer = hive_writer_make(bytes, sizeof bytes);
    hivei_write_address(&writer, address);
    hive_reader reader = hive_reader_make(bytes, writer.size);
    hivei_read_address(&reader, &again);
    SIM_REQUIRE(hivei_address_equal(address, &again), "the wire changed it");
}

static void check_text(hivei_io *io, const char *text) {
    static hivei_seeds seeds;
    hivei_address *addresses = seeds.addresses;
    hive_error error;
    if (hivei_address_resolve(io, "listen", text, addresses, &error) == HIVE_OK) {
        check_round_trips(io, addresses);
    }
    if (hivei_seeds_resolve(io, text, &seeds, &error) != HIVE_OK) {
        SIM_REQUIRE(strstr(error.message, "`peers`") != NULL, "the error names no setting");
        return;
    }
    for (size_t i = 0; i < seeds.count; i++) {
        bool is_unresolved = addresses[i].port == 0 && seeds.names[i].size > 0;
        SIM_REQUIRE(is_unresolved || hivei_address_is_dialable(&addresses[i]),
                    "a peer can't be dialled");
        check_round_trips(io, &addresses[i]);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    sim_world *world = sim_world_open(1);
    sim_host_name(sim_host_add(world), "seed");
    sim_host_name(sim_host_add(world), "seed");
    hivei_io *io = sim_io_open(world->hosts[0]);

    hive_reader reader = hive_reader_make(data, size);
    hivei_address address;
    hivei_read_address(&reader, &address);
    check_round_trips(io, &address);

    hivei_contact contact;
    reader = hive_reader_make(data, size);
    hivei_read_addresses(&reader, &contact);
    for (size_t i = 0; i < contact.others.count; i++) {
        SIM_REQUIRE(hivei_address_is_dialable(&contact.others.items[i]), "a list holds a dud");
    }

    char *text = sim_allocate(size + 1);
    hivei_copy(text, data, size);
    check_text(io, text);
    free(text);
    io->destroy(io);
    sim_world_close(world);
    return 0;
}
