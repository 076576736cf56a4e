// Signatures and hashing against libsodium, and MessagePack against msgpack-c. Each pair must agree
// on the bytes. Link with -lsodium -lmsgpackc.

#define HIVE_IMPLEMENTATION
#include "../../hive.h"

#include "measure.h"

#include <msgpack.h>
#include <sodium.h>

enum {
    TURNS = 31,
    KEYS = 64, // so that no branch predictor learns one signature
    MESSAGE_SIZE = 100,
    HASHED_SIZE = 16384,
    RECORDS = 100,
    MAX_DOCUMENT = 16384
};

// Each function does one piece of work, and returns a digest that its rival must match.
typedef struct {
    const char *name;
    uint64_t (*ours)(int key);
    uint64_t (*theirs)(int key);
    const char *rival;
    double limit; // on our time over theirs; 0 if there is none
} pairing;

static struct {
    hive_identity identity;
    uint8_t sodium_secret[crypto_sign_SECRETKEYBYTES];
    uint8_t message[MESSAGE_SIZE];
    uint8_t signature[64];
} keys[KEYS];

static uint8_t hashed[HASHED_SIZE];
static uint8_t document[MAX_DOCUMENT];
static size_t document_size;

// These last from call to call, so that msgpack-c allocates no more than hive.h does.
static msgpack_sbuffer packed;
static msgpack_zone zone;

static uint64_t last_word(const void *bytes, size_t size) {
    uint64_t word;
    memcpy(&word, (const uint8_t *)bytes + size - sizeof word, sizeof word);
    return word;
}

// -- Crypto --

static uint64_t our_sign(int key) {
    uint8_t signature[64];
    hive_sign(signature, &keys[key].identity, keys[key].message, MESSAGE_SIZE);
    return last_word(signature, sizeof signature);
}

static uint64_t their_sign(int key) {
    uint8_t signature[64];
    crypto_sign_detached(signature, NULL, keys[key].message, MESSAGE_SIZE, keys[key].sodium_secret);
    return last_word(signature, sizeof signature);
}

static uint64_t our_verify(int key) {
    return hive_verify(keys[key].signature, &keys[key].identity.id, keys[key].message,
                       MESSAGE_SIZE);
}

static uint64_t their_verify(int key) {
    return crypto_sign_verify_detached(keys[key].signature, keys[key].message, MESSAGE_SIZE,
                                       keys[key].identity.id.bytes) == 0;
}

static uint64_t our_hash(int key) {
    uint8_t digest[32];
    hive_sha256(digest, hashed, HASHED_SIZE - key);
    return last_word(digest, sizeof digest);
}

static uint64_t their_hash(int key) {
    uint8_t digest[32];
    crypto_hash_sha256(digest, hashed, HASHED_SIZE - key);
    return last_word(digest, sizeof digest);
}

// -- MessagePack: an array of records, each a name, an id, a version, a change, a weight, a flag --

static const char record_name[] = "layers.0.attention.weight";

static size_t name_size(int record) {
    return sizeof record_name - 1 - record % 16;
}

static uint64_t our_write(int key) {
    hive_writer writer = hive_writer_make(document, sizeof document);
    hive_write_array(&writer, RECORDS);
    for (int i = 0; i < RECORDS; i++) {
        hive_write_array(&writer, 6);
        hive_write_string(&writer, record_name, name_size(i));
        hive_write_binary(&writer, keys[key].identity.id.bytes, sizeof(hive_id));
        hive_write_uint(&writer, (uint64_t)key << i % 40);
        hive_write_int(&writer, -1 - (int64_t)i * i);
        hive_write_double(&writer, i + 0.1);
        hive_write_bool(&writer, i % 2);
    }
    document_size = writer.size;
    return writer.status == HIVE_OK ? last_word(document, writer.size) + writer.size : 0;
}

static uint64_t their_write(int key) {
    msgpack_packer packer;
    msgpack_sbuffer_clear(&packed);
    msgpack_packer_init(&packer, &packed, msgpack_sbuffer_write);
    msgpack_pack_array(&packer, RECORDS);
    for (int i = 0; i < RECORDS; i++) {
        msgpack_pack_array(&packer, 6);
        msgpack_pack_str_with_body(&packer, record_name, name_size(i));
        msgpack_pack_bin_with_body(&packer, keys[key].identity.id.bytes, sizeof(hive_id));
        msgpack_pack_uint64(&packer, (uint64_t)key << i % 40);
        msgpack_pack_int64(&packer, -1 - (int64_t)i * i);
        msgpack_pack_double(&packer, i + 0.1);
        if (i % 2) {
            msgpack_pack_true(&packer);
        } else {
            msgpack_pack_false(&packer);
        }
    }
    return last_word(packed.data, packed.size) + packed.size;
}

static uint64_t our_read(int key) {
    uint64_t sum = key;
    hive_reader reader = hive_reader_make(document, document_size);
    for (size_t left = hive_read_array(&reader); left > 0; left--) {
        sum += hive_read_array(&reader);
        sum += hive_read_string(&reader).size;
        sum += hive_read_binary(&reader).size;
        sum += hive_read_uint(&reader);
        sum += (uint64_t)hive_read_int(&reader);
        sum += (uint64_t)hive_read_double(&reader);
        sum += hive_read_bool(&reader);
    }
    return reader.status == HIVE_OK ? sum : 0;
}

static uint64_t their_read(int key) {
    uint64_t sum = key;
    msgpack_object root;
    msgpack_zone_clear(&zone);
    if (msgpack_unpack((const char *)document, document_size, NULL, &zone, &root) !=
        MSGPACK_UNPACK_SUCCESS) {
        return 0;
    }
    for (size_t i = 0; i < root.via.array.size; i++) {
        const msgpack_object_array *record = &root.via.array.ptr[i].via.array;
        sum += record->size;
        sum += record->ptr[0].via.str.size;
        sum += record->ptr[1].via.bin.size;
        sum += record->ptr[2].via.u64;
        sum += (uint64_t)record->ptr[3].via.i64;
        sum += (uint64_t)record->ptr[4].via.f64;
        sum += record->ptr[5].via.boolean;
    }
    return sum;
}

// -- Timing --

static const pairing pairings[] = {
    {"Ed25519 sign", our_sign, their_sign, "libsodium", 1.25},
    {"Ed25519 verify", our_verify, their_verify, "libsodium", 1.25},
    {"SHA-256 of 16 KiB", our_hash, their_hash, "libsodium", 0},
    {"write 100 records", our_write, their_write, "msgpack-c", 1},
    {"read 100 records", our_read, their_read, "msgpack-c", 1},
};

static void prepare(void) {
    if (sodium_init() < 0 || !msgpack_zone_init(&zone, 64 * KIB)) {
        fail("libsodium or msgpack-c can't start");
    }
    msgpack_sbuffer_init(&packed);
    randombytes_buf(hashed, sizeof hashed);
    for (int key = 0; key < KEYS; key++) {
        uint8_t seed[32];
        uint8_t public_key[crypto_sign_PUBLICKEYBYTES];
        randombytes_buf(seed, sizeof seed);
        randombytes_buf(keys[key].message, MESSAGE_SIZE);
        hive_identity_from_seed(&keys[key].identity, seed);
        crypto_sign_seed_keypair(public_key, keys[key].sodium_secret, seed);
        crypto_sign_detached(keys[key].signature, NULL, keys[key].message, MESSAGE_SIZE,
                             keys[key].sodium_secret);
    }
    our_write(1);
    their_write(1);
    if (packed.size != document_size || memcmp(packed.data, document, document_size) != 0) {
        fail("the two MessagePack writers disagree");
    }
}

static uint64_t time_calls(uint64_t (*work)(int key), samples *microseconds) {
    uint64_t digest = 0;
    double start = cpu_ms();
    for (int key = 0; key < KEYS; key++) {
        digest += work(key);
    }
    samples_add(microseconds, (cpu_ms() - start) * 1e3 / KEYS);
    return digest;
}

static void measure(const pairing *pair) {
    samples ours = {0};
    samples theirs = {0};
    for (int turn = 0; turn < TURNS; turn++) {
        uint64_t digest = time_calls(pair->ours, &ours);
        if (digest != time_calls(pair->theirs, &theirs) || digest == 0) {
            fail("%s: hive.h and %s disagree", pair->name, pair->rival);
        }
    }
    double ratio = samples_median(&ours) / samples_median(&theirs);
    printf("  %-18s %6s %6s %-10s %6s\n", pair->name, figure_label(samples_median(&ours)).text,
           figure_label(samples_median(&theirs)).text, pair->rival,
           (pair->limit > 0 ? verdict(ratio, AT_MOST, pair->limit) : figure_label(ratio)).text);
    samples_free(&ours);
    samples_free(&theirs);
}

int main(void) {
    prepare();
    printf("Microseconds of CPU; medians of %d\n", TURNS);
    printf("  %-18s %6s %6s %-10s %6s\n", "", "hive.h", "rival", "", "ratio");
    for (int i = 0; i < COUNT_OF(pairings); i++) {
        measure(&pairings[i]);
    }
    return 0;
}
