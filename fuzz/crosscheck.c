// Compares hive.h's cryptography with libsodium's on seeded random input, on every path that this
// CPU has. Prints one line a check, and exits non-zero on any difference.
//
//   cc -O2 fuzz/crosscheck.c -o crosscheck -pthread -lsodium && ./crosscheck [SEED]

#define HIVE_IMPLEMENTATION
#include "../hive.h"

#include <sodium.h>

enum {
    TRIALS = 2000,
    MAX_OFFSET = 64,
    MAX_SIZE = 300000 // more than a frame
};

typedef struct {
    uint8_t key[32];
    uint8_t other_key[32];
    uint64_t nonce;
    hive_bytes associated;
    const uint8_t *message;
    size_t size;
    uint64_t choice;   // which bit to damage, and where to cut
    unsigned features; // the path to force
    uint8_t *ours;     // room for `size` bytes
    uint8_t *theirs;
} trial;

typedef struct {
    const char *name;
    bool (*agrees)(const trial *);
    unsigned features;
} check;

static void flip_bit(uint8_t *bytes, size_t size, uint64_t choice) {
    bytes[choice / 8 % size] ^= (uint8_t)(1 << choice % 8);
}

// Whether ours seals as `theirs` shows, opens that, and refuses it once damaged. Sets the tag.
static bool cipher_agrees(const trial *t, hivei_cipher cipher, uint8_t tag[HIVEI_TAG_SIZE]) {
    hivei_aead aead;
    hivei_aead_init(&aead, cipher, t->key, t->features);
    hivei_aead_seal(&aead, t->nonce, t->associated, t->message, t->size, t->ours, tag);
    if (memcmp(t->ours, t->theirs, t->size) != 0 ||
        !hivei_aead_open(&aead, t->nonce, t->associated, t->ours, t->size, t->ours, tag) ||
        memcmp(t->ours, t->message, t->size) != 0) {
        return false;
    }
    uint8_t sent[HIVEI_TAG_SIZE];
    memcpy(sent, tag, sizeof sent);
    flip_bit(t->size ? t->theirs : sent, t->size ? t->size : sizeof sent, t->choice);
    return !hivei_aead_open(&aead, t->nonce, t->associated, t->theirs, t->size, t->ours, sent);
}

static bool chacha_agrees(const trial *t) {
    uint8_t nonce[12] = {0};
    uint8_t tags[2][HIVEI_TAG_SIZE];
    hivei_store64(nonce + 4, t->nonce);
    crypto_aead_chacha20poly1305_ietf_encrypt_detached(t->theirs, tags[0], NULL, t->message,
                                                       t->size, t->associated.data,
                                                       t->associated.size, NULL, nonce, t->key);
    return cipher_agrees(t, HIVEI_CHACHA20_POLY1305, tags[1]) &&
           memcmp(tags[0], tags[1], HIVEI_TAG_SIZE) == 0;
}

#if defined(HIVEI_AEGIS) && defined(crypto_aead_aegis128l_ABYTES)
// libsodium has only the long tag. Its halves XOR to the short one and the state's last word.
static bool aegis_agrees(const trial *t) {
    uint8_t nonce[16];
    uint8_t long_tag[32];
    uint8_t tag[HIVEI_TAG_SIZE];
    memcpy(nonce, t->key + 16, sizeof nonce);
    hivei_store64(nonce, hivei_load64(nonce) ^ t->nonce);
    crypto_aead_aegis128l_encrypt_detached(t->theirs, long_tag, NULL, t->message, t->size,
                                           t->associated.data, t->associated.size, NULL, nonce,
                                           t->key);
    hivei_aegis aegis;
    hivei_aegis_begin(&aegis, hivei_aegis_variants, t->key, nonce);
    hivei_aegis_absorb(&aegis, t->associated);
    hivei_aegis_crypt(&aegis, true, t->message, t->size, t->ours);
    hivei_aegis_end(&aegis, t->associated.size, t->size, tag);
    hivei_aegis_xor(long_tag, long_tag, long_tag + 16);
    hivei_aegis_xor(long_tag, long_tag, aegis.state.words[7]);
    return cipher_agrees(t, HIVEI_AEGIS_128L, tag) && memcmp(tag, long_tag, sizeof tag) == 0;
}
#else
#define aegis_agrees NULL
#endif

static bool stream_agrees(const trial *t) {
    uint8_t nonce[12] = {0};
    hivei_store64(nonce + 4, t->nonce);
    hivei_chacha_stream(t->key, t->nonce, t->ours, t->size);
    crypto_stream_chacha20_ietf(t->theirs, t->size, nonce, t->key);
    return memcmp(t->ours, t->theirs, t->size) == 0;
}

static bool sha256_agrees(const trial *t) {
    size_t cut = (size_t)(t->choice % (t->size + 1));
    hivei_sha256 hash;
    hivei_sha256_begin(&hash);
    hash.stream.compress = hivei_sha256_pick(t->features);
    hivei_sha256_add(&hash, t->message, cut);
    hivei_sha256_add(&hash, t->message + cut, t->size - cut);
    hivei_sha256_end(&hash, t->ours);
    crypto_hash_sha256(t->theirs, t->message, t->size);
    return memcmp(t->ours, t->theirs, crypto_hash_sha256_BYTES) == 0;
}

static bool sha512_agrees(const trial *t) {
    size_t cut = (size_t)(t->choice % (t->size + 1));
    hivei_sha512 hash;
    hivei_sha512_begin(&hash);
    hivei_sha512_add(&hash, t->message, cut);
    hivei_sha512_add(&hash, t->message + cut, t->size - cut);
    hivei_sha512_end(&hash, t->ours);
    crypto_hash_sha512(t->theirs, t->message, t->size);
    return memcmp(t->ours, t->theirs, crypto_hash_sha512_BYTES) == 0;
}

// Random bytes as the other side's key reach the twist and the unused top bit too.
static bool x25519_agrees(const trial *t) {
    hivei_x25519_public(t->ours, t->key);
    return crypto_scalarmult_base(t->theirs, t->key) == 0 &&
           hivei_x25519(t->ours + 32, t->key, t->other_key) &&
           crypto_scalarmult(t->theirs + 32, t->key, t->other_key) == 0 &&
           memcmp(t->ours, t->theirs, 64) == 0;
}

static bool ed25519_agrees(const trial *t) {
    hive_identity identity;
    hive_id id;
    uint8_t secret[crypto_sign_SECRETKEYBYTES];
    hive_identity_from_seed(&identity, t->key);
    hive_sign(t->ours, &identity, t->message, t->size);
    crypto_sign_seed_keypair(id.bytes, secret, t->key);
    crypto_sign_detached(t->theirs, NULL, t->message, t->size, secret);
    if (!hivei_id_equal(&identity.id, &id) || memcmp(t->ours, t->theirs, crypto_sign_BYTES) != 0 ||
        !hive_verify(t->theirs, &id, t->message, t->size)) {
        return false;
    }
    flip_bit(t->theirs, crypto_sign_BYTES, t->choice);
    return hive_verify(t->theirs, &id, t->message, t->size) ==
           (crypto_sign_verify_detached(t->theirs, t->message, t->size, id.bytes) == 0);
}

static uint64_t draw(uint64_t *state) {
    *state += 0x9e3779b97f4a7c15U;
    return hivei_mix(*state);
}

static void fill(uint64_t *state, uint8_t *out, size_t size) {
    for (size_t i = 0; i < size; i++) {
        out[i] = (uint8_t)draw(state);
    }
}

// The first half of the trials take each size in turn, and the rest random ones, a few of them
// long.
static bool run(const check *c, uint64_t seed) {
    static uint8_t buffers[3][MAX_OFFSET + MAX_SIZE];
    uint64_t state = seed;
    fill(&state, buffers[0], sizeof buffers[0]);
    for (size_t i = 0; i < TRIALS; i++) {
        trial t = {.features = c->features};
        fill(&state, t.key, sizeof t.key);
        fill(&state, t.other_key, sizeof t.other_key);
        t.nonce = draw(&state);
        t.choice = draw(&state);
        t.size = i < TRIALS / 2 ? i : (size_t)(draw(&state) % (i % 20 ? 10000 : MAX_SIZE));
        t.message = buffers[0] + draw(&state) % MAX_OFFSET;
        t.associated.data = buffers[0] + draw(&state) % (MAX_SIZE / 2);
        t.associated.size = (size_t)(draw(&state) % (i % 10 ? 50 : 3000));
        t.ours = buffers[1] + draw(&state) % MAX_OFFSET;
        t.theirs = buffers[2] + draw(&state) % MAX_OFFSET;
        if (!c->agrees(&t)) {
            printf("FAIL %s: trial %zu of seed %llu differs, at %zu bytes\n", c->name, i,
                   (unsigned long long)seed, t.size);
            return false;
        }
    }
    printf("ok   %s: %d trials\n", c->name, TRIALS);
    return true;
}

int main(int argc, char **argv) {
    static const check checks[] = {
        {"ChaCha20-Poly1305, portable", chacha_agrees, 0},
        {"ChaCha20-Poly1305, SSE2", chacha_agrees, HIVEI_CPU_SSE2},
        {"ChaCha20-Poly1305, AVX2", chacha_agrees, HIVEI_CPU_AVX2},
        {"ChaCha20-Poly1305, AVX-512", chacha_agrees, HIVEI_CPU_AVX2 | HIVEI_CPU_AVX512},
        {"ChaCha20-Poly1305, NEON", chacha_agrees, HIVEI_CPU_NEON},
        {"ChaCha20 key stream", stream_agrees, 0},
        {"AEGIS-128L", aegis_agrees, HIVEI_CPU_AES},
        {"SHA-256, portable", sha256_agrees, 0},
        {"SHA-256, SHA-NI or ARMv8", sha256_agrees, HIVEI_CPU_SHA256},
        {"SHA-512", sha512_agrees, 0},
        {"X25519", x25519_agrees, 0},
        {"Ed25519", ed25519_agrees, 0},
    };
    char *end = NULL;
    uint64_t seed = argc > 1 ? strtoull(argv[1], &end, 10) : 1;
    if (argc > 2 || (end && (end == argv[1] || *end))) {
        fprintf(stderr, "usage: crosscheck [SEED], where SEED is a whole number\n");
        return 2;
    }
    if (sodium_init() < 0) {
        fprintf(stderr, "libsodium failed to start\n");
        return 2;
    }
    bool agreed = true;
    for (const check *c = checks; c < checks + HIVEI_COUNT(checks); c++) {
        if (!hivei_has_all(hivei_cpu_features(), c->features)) {
            printf("skip %s: not on this CPU\n", c->name);
        } else if (!c->agrees) {
            printf("skip %s: it needs libsodium 1.0.19\n", c->name);
        } else {
            agreed &= run(c, seed);
        }
    }
    return agreed ? 0 : 1;
}
