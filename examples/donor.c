// Shares a checkpoint under a name until it is killed, for hive_download and `hive pull` to fetch.
//   ./donor NAME FILE                           prints its address
//   ./hive pull NAME -o COPY --peers ADDRESS
#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include "common/system.h"

// Returns only after a failure.
static void serve(hive_donor *donor, const hive_bundle *state, hive_error *error) {
    for (hive_status status = HIVE_OK; status == HIVE_OK;) {
        hive_op *asked = hive_donor_next(donor);
        status = hive_wait(asked);
        snprintf(error->message, sizeof error->message, "%s", hive_op_message(asked));
        hive_op_free(asked);
        status = status == HIVE_OK ? hive_donor_give(donor, state, error) : status;
    }
}

int main(int argc, char **argv) {
    system_start(argc, argv);
    if (argc != 3) {
        fprintf(stderr, "usage: %s NAME FILE\n", argv[0]);
        return 2;
    }
    hive_error error;
    hive_config config = {.peers = system_variable("HIVE_PEERS"),
                          .secret = system_variable("HIVE_SECRET")};
    hive_bundle *state = hive_checkpoint_load(argv[2], &error);
    hive_node *node = state ? hive_open(&config, &error) : NULL;
    hive_donor *donor = node ? hive_donor_open(node, argv[1], &error) : NULL;
    if (donor) {
        printf("listening on %s\n", hive_address(node));
        fflush(stdout);
        serve(donor, state, &error);
    }
    fprintf(stderr, "%s\n", error.message);
    hive_donor_close(donor);
    hive_close(node);
    hive_checkpoint_free(state);
    return 1;
}
