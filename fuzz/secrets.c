// Shows that no branch and no address depends on a secret. Memcheck reports just those two uses of
// memory that is undefined, so each check marks its secrets undefined and runs the shipped code.
//
//   cc -O2 -DHIVE_STATIC fuzz/secrets.c -o secrets && valgrind -q ./secrets

#include <valgrind/memcheck.h>

#define HIVEI_REVEAL(variable) VALGRIND_MAKE_MEM_DEFINED(&(variable), sizeof(variable))
#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include <stdio.h>

enum {
    MAX_SIZE = 4099 // several batches of the widest path, and a tail
};

static uint8_t key[32];
static uint8_t other_key[32];
static uint8_t message[MAX_SIZE];
static uint8_t result[MAX_SIZE]; // each check leaves something here that depends on a secret

static const size_t sizes[] = {0, 1, 15, 16, 63, 64, 65, 255, 256, 600, 1024, MAX_SIZE};

static bool run_cipher(hivei_cipher cipher, unsigned features) {
    static uint8_t sealed[MAX_SIZE];
    static const uint8_t header[21] = {1};
    hive_bytes associated = {header, sizeof header};
    hivei_aead aead;
    hivei_aead_init(&aead, cipher, key, features);
    bool sound = true;
    for (size_t i = 0; i < HIVEI_COUNT(sizes); i++) {
        uint8_t tag[HIVEI_TAG_SIZE];
        hivei_aead_seal(&aead, i, associated, message, sizes[i], sealed, tag);
        sound &= !hivei_aead_open(&aead, i + 1, associated, sealed, sizes[i], result, tag);
        sound &= hivei_aead_open(&aead, i, associated, sealed, sizes[i], result, tag);
    }
    return sound;
}

static bool run_chacha(unsigned features) {
    return run_cipher(HIVEI_CHACHA20_POLY1305, features);
}

static bool run_aegis(unsigned features) {
    return run_cipher(HIVEI_AEGIS_128L, features);
}

static bool run_derivations(unsigned features) {
    (void)features;
    hivei_sha256_labelled(result, "label", message, 100);
    hivei_hmac(result, result, message, sizeof message);
    hivei_chacha_stream(result, 0, result + 32, 256);
    return true;
}

static bool run_signing(unsigned features) {
    (void)features;
    hive_identity identity;
    hive_identity_from_seed(&identity, key);
    hive_sign(result, &identity, message, 300);
    return true;
}

// Both sides, so X25519 runs on the base point and on a peer's key.
static bool run_handshake(unsigned features) {
    (void)features;
    hivei_noise sides[2];
    hivei_noise_begin(&sides[0], true, message, hivei_bytes(NULL, 0), key);
    hivei_noise_begin(&sides[1], false, message, hivei_bytes(NULL, 0), other_key);
    bool sound = true;
    for (size_t writer = 0; writer < 2; writer++) {
        uint8_t wire[HIVEI_NOISE_OVERHEAD + 8];
        sound &= hivei_noise_write(&sides[writer], hivei_bytes(message, 8), wire);
        sound &= hivei_noise_read(&sides[1 - writer], hivei_bytes(wire, sizeof wire), result);
    }
    hivei_noise_split(&sides[0], result, result + 32);
    return sound;
}

// Reading a file also asks of each character whether it is base64 at all, which is no secret.
static bool run_base64(unsigned features) {
    (void)features;
    char text[64];
    hivei_base64_encode(text, message, 48);
    for (size_t i = 0; i < sizeof text; i++) {
        result[i] = (uint8_t)hivei_base64_map((uint8_t)text[i], 0);
    }
    return true;
}

typedef struct {
    const char *name;
    bool (*run)(unsigned features);
    unsigned features;
} check;

// A result that Memcheck takes for defined would mean that it had not followed the secrets.
static bool passes(const check *c) {
    unsigned errors = VALGRIND_COUNT_ERRORS;
    uint8_t undefined_bits = 0;
    memset(result, 0, sizeof result);
    return c->run(c->features) && VALGRIND_COUNT_ERRORS == errors &&
           VALGRIND_GET_VBITS(result, &undefined_bits, 1) == 1 && undefined_bits != 0;
}

// valgrind runs AVX2, but hides a feature that hive.h wants along with it.
static unsigned runnable_features(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        return hivei_cpu_features() | HIVEI_CPU_AVX2;
    }
#endif
    return hivei_cpu_features();
}

int main(void) {
    static const check checks[] = {
        {"ChaCha20-Poly1305, portable", run_chacha, 0},
        {"ChaCha20-Poly1305, SSE2", run_chacha, HIVEI_CPU_SSE2},
        {"ChaCha20-Poly1305, AVX2", run_chacha, HIVEI_CPU_AVX2},
        {"ChaCha20-Poly1305, NEON", run_chacha, HIVEI_CPU_NEON},
        {"AEGIS-128L", run_aegis, HIVEI_CPU_AES},
        {"SHA-256, HMAC and the key stream", run_derivations, 0},
        {"Ed25519 keys and signatures", run_signing, 0},
        {"Noise and X25519", run_handshake, 0},
        {"base64", run_base64, 0},
    };
    if (!RUNNING_ON_VALGRIND) {
        fprintf(stderr, "run this under valgrind\n");
        return 2;
    }
    other_key[1] = 1;
    VALGRIND_MAKE_MEM_UNDEFINED(key, sizeof key);
    VALGRIND_MAKE_MEM_UNDEFINED(other_key, sizeof other_key);
    VALGRIND_MAKE_MEM_UNDEFINED(message, sizeof message);
    bool all_pass = true;
    for (const check *c = checks; c < checks + HIVEI_COUNT(checks); c++) {
        bool available = hivei_has_all(runnable_features(), c->features);
        bool failed = available && !passes(c);
        printf("%s %s\n", failed ? "FAIL" : available ? "ok  " : "skip", c->name);
        all_pass &= !failed;
    }
    return !all_pass;
}
