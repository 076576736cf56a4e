// A member that averages every dtype under every codec, and prints a hash of each result.
// `make compat` builds it with earlier headers too, so it keeps to the first release's API.
//
//   [HIVE_PEERS=ADDR] bits INDEX GROUP_SIZE

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    COUNT = 600011 // large enough that every member reduces a share, and no multiple of a block
};

static const size_t element_sizes[] = {
    [HIVE_F32] = 4, [HIVE_F16] = 2, [HIVE_BF16] = 2, [HIVE_F64] = 8};
static uint64_t elements[COUNT];

// Random bits, but for the exponent's highest, which keeps the values finite. Those of the first
// half are also held near 1; the others go down to subnormal numbers.
static void fill(size_t element_size, uint64_t *state) {
    for (size_t i = 0; i < COUNT; i++) {
        *state = *state * 6364136223846793005U + 1442695040888963407U;
        uint64_t bits = (*state & ~(1ULL << 62)) | (i < COUNT / 2 ? 0x3fULL << 56 : 0);
        bits >>= 64 - 8 * element_size;
        memcpy((uint8_t *)elements + i * element_size, &bits, element_size);
    }
}

static bool average(hive_averager *averager, const hive_tensor *tensor, double weight) {
    hive_op *op = hive_average(averager, tensor, 1, weight, NULL);
    const hive_round *round = hive_wait(op) == HIVE_OK ? hive_op_round(op) : NULL;
    bool reduced = round && round->members[round->own_index].share > 0;
    if (!reduced) {
        fprintf(stderr, "%s\n", round ? "this member reduced nothing" : hive_op_message(op));
    }
    hive_op_free(op);
    return reduced;
}

static bool average_all(hive_averager *averager, int index) {
    uint64_t state = (uint64_t)index;
    for (hive_dtype dtype = HIVE_F32; dtype <= HIVE_F64; dtype++) {
        for (hive_codec codec = HIVE_CODEC_NONE; codec <= HIVE_CODEC_4BIT; codec++) {
            hive_tensor tensor = {.data = elements, .count = COUNT, .dtype = dtype, .codec = codec};
            fill(element_sizes[dtype], &state);
            if (!average(averager, &tensor, 1.0 + 0.3 * index)) {
                return false;
            }
            uint8_t digest[32];
            hive_sha256(digest, elements, COUNT * element_sizes[dtype]);
            printf("dtype %d codec %d: ", (int)dtype, (int)codec);
            for (size_t i = 0; i < sizeof digest; i++) {
                printf("%02x", digest[i]);
            }
            printf("\n");
        }
    }
    return true;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s INDEX GROUP_SIZE\n", argv[0]);
        return 2;
    }
    int size = (int)strtol(argv[2], NULL, 10);
    hive_error error;
    hive_config config = {.peers = getenv("HIVE_PEERS"), .secret = getenv("HIVE_SECRET")};
    hive_averager_config group = {.name = "bits",
                                  .group_size = size,
                                  .min_group_size = size,
                                  .stall_timeout_ms = 60000, // an emulator is slow
                                  .bandwidth_mbps = 1000};
    hive_node *node = hive_open(&config, &error);
    hive_averager *averager = node ? hive_averager_open(node, &group, &error) : NULL;
    if (averager) {
        printf("listening on %s\n", hive_address(node));
        fflush(stdout);
    } else {
        fprintf(stderr, "%s\n", error.message);
    }
    bool averaged = averager && average_all(averager, (int)strtol(argv[1], NULL, 10));
    hive_averager_close(averager);
    hive_close(node);
    return !averaged;
}
