// hive.h: programs on unreliable machines find each other and train one model, with no master.
// MIT licence. For C11 and C++17 on Linux. It needs libc and pthreads, and can use liburing.
//
// A FIRST PROGRAM
//
// Define HIVE_IMPLEMENTATION in one file, before the include. Run this once with no argument, and
// within 30 s once more with the address that it prints. Both end with 2 3.
//
//     #define HIVE_IMPLEMENTATION
//     #include "hive.h"
//     #include <stdio.h>
//
//     int main(int argc, char **argv) {
//         float values[2] = {argc > 1 ? 3 : 1, argc > 1 ? 4 : 2};
//         hive_tensor tensor = {.data = values, .count = 2};
//         hive_config config = {.peers = argv[1]};
//         hive_averager_config group = {.name = "first", .group_size = 2};
//         hive_error error;
//         hive_node *node = hive_open(&config, &error);
//         hive_averager *averager = node ? hive_averager_open(node, &group, &error) : NULL;
//         if (!averager) {
//             fprintf(stderr, "%s\n", error.message);
//             return 1;
//         }
//         fprintf(stderr, "listening on %s\n", hive_address(node));
//         hive_op *op = hive_average(averager, &tensor, 1, 1.0, NULL);
//         hive_status status = hive_wait(op);
//         printf("%s: %g %g\n", hive_op_message(op), values[0], values[1]);
//         hive_op_free(op);
//         hive_averager_close(averager);
//         hive_close(node);
//         return status != HIVE_OK;
//     }
//
//     cc -O2 first.c -pthread                              epoll
//     cc -O2 first.c -pthread -DHIVE_IO_URING -luring      io_uring, where the kernel allows it
//
// Without -O2 the ciphers are some twenty times slower. In C++, zero a struct with
// `hive_config config{};` and assign its fields. HIVE_STATIC makes every function static. Under a
// strict -std=c11, include the implementation before any system header, or add -D_DEFAULT_SOURCE.
//
// THE LOOP
//
// A node works only while it is polled: by hive_wait, by hive_poll, or in your own loop over
// hive_fd and hive_timeout_ms. It may go unpolled between ops for as long as you compute, and
// blames nobody for its own pause. During a round it must be polled well within stall_timeout_ms;
// if you can't do that, set `background`, and a thread will.
//
//   Ownership  Calls copy strings, configs and arrays. Only tensor bytes are borrowed, until the op
//              ends. You free every op, and its results live until then. Handles go in any order.
//   Threads    One thread at a time uses a node. With `background` every call is thread-safe, and
//              the log and the allocator may run on that thread. A node doesn't survive fork.
//   Manners    The library never prints, exits, handles a signal, or starts a thread unasked.
//   Clocks     Peers' clocks need not agree: deadlines and lifetimes travel as durations.
//
// JOINING
//
// `peers` names any members of the swarm; there are no built-in ones. One that answers is enough,
// and all are asked again for as long as the node is open, so peers may start in any order and a
// split heals. A node uses one port, for both UDP and TCP. If others can't dial it, it becomes a
// client: it still puts, gets and averages, but only over connections that it opens.
//
// RECORDS
//
// A record holds one MessagePack value: build it with a hive_writer, read it with a hive_reader.
// The DHT keeps it on the 8 nodes nearest to its key, and repairs that as nodes come and go. Every
// record is signed, and every reader verifies it with no set-up. Records are ordered by version,
// writer and value hash, and a put that meets a higher version goes again above it. A delete is a
// signed tombstone that outlives what it replaces.
//
// AVERAGING
//
// Peers with the same name, bits, tag and tensor layout form groups. Each member reduces one share
// of the bytes for everyone, sized by its bandwidth; a small round has one reducer. A group starts
// when it is full, or else `window_ms` after it has reached its minimum. For training in lockstep,
// set min_group_size to group_size, and pass the step as the tag. The promises:
//
//   1. All or nothing. When the op ends, `data` holds the whole result or is untouched.
//   2. The same bits. Members that succeed in a round hold identical bytes, on any CPU and under
//      any codec.
//   3. Survivors agree. If a member is lost, a majority of the round either commits without it or
//      goes again without it, within the same op. Whoever is outside that majority fails,
//      untouched. So a pair can't outlive one of its two.
//   4. No poison, no hang. A NaN, an infinity or another layout fails that peer's op with the
//      tensor's name, and the others go on. Every wait has a bound.
//   5. A steady group is cheap. If it holds everyone under the name, a repeat round waits for no
//      lookup and no window, and newcomers get into a following one. Otherwise groups reshuffle.
//
// An averager announces itself under the key "NAME#BITS", which hive_list can read. It is active
// while it looks for a group or hosts a steady one. A group needs one member that can be dialled;
// if all are behind NAT, run hive_assist on any public host.
//
// An averager keeps a staging copy of the tensors that have no `out`. Beyond that, a round takes at
// most 8 MiB and 1 MiB a member. Only on links with a round trip of 5 ms or more do its windows
// grow past that, to 128 MiB in all. Such links also need large socket buffers: Linux's default
// net.ipv4.tcp_wmem of 4 MiB holds one connection to 4 MiB a round trip.
//
// SECURITY
//
// A peer is its Ed25519 key. All traffic is encrypted under keys that mix in the swarm's secret.
// The cryptography has been checked against public vectors and libsodium, but not audited.
//
//   - Without the secret, nobody can read, write or join. Whoever records traffic can test guesses
//     at the secret offline, so use a random one, such as `hive secret` prints.
//   - Under `plaintext`, tensor bytes can be read and altered in transit. All else stays sealed.
//   - A member can't forge another's records, or touch its owned subkeys. It can overwrite plain
//     values and shared subkeys, and replay an old record once nothing newer is held.
//   - Unless `allowed_ids` is set, a member can make any number of keys: enough to pass the quota
//     for one writer, or to surround a key and hide its records.
//   - A member can deny service. It can use up a node's queues and rates, fill a key's shared
//     subkeys, slow a get, shorten the life of a tombstone, or announce an address that isn't its
//     own. A seed, or two other members, can tell a node falsely that it can't be dialled.
//   - Datagrams show the sender's public key, and lack the forward secrecy that links have.
//   - Averaging survives members that fail, not members that lie: one can send wrong finite values,
//     or disrupt the rounds that it is in.
//
// LIMITS
//
// Past a limit, a call fails with HIVE_E_LIMIT or HIVE_E_INVALID, and a peer is refused.
//
//   Seeds in `peers`             256 addresses
//   Secret; allowed ids          64 KiB; 1,048,576
//   msgpack nesting              128
//   Key or subkey; value         1 KiB; 64 KiB
//   Subkeys under one key        10,000 shared and 10,000 owned
//   Lifetime of a record         366 days
//   Records held for others      256 MiB, and 16 MiB from one writer (both can be set)
//   Items in a bulk op           1,048,576; 2 GiB of records in one key's result
//   An announcement's value      256 bytes
//   Schemas                      1,024, of 64 fields each
//   Datagrams                    1,232 bytes; 20,000 a second from an address, and 5,000 from a
//                                host that hasn't proved its address
//   TCP links                    4,096, of which 512 in their handshake; idle ones make room
//   Calls and rounds             4,096 on a link, 65,536 on a node
//   Queued messages              16 MiB each, 128 MiB on a node
//   DHT calls waiting here       32 MiB
//   Dial-backs for others        64 at a time, 16 to one host, 100 a second
//   Averagers; their names       1,024 on a node; 200 bytes
//   Pending ops of an averager   65,536
//   Members of a group           256
//   Peers under a group key      16,384 known, 4,096 waiting at one leader
//   Tensors in a round           131,072, with 2^44 elements and 8 MiB of names and shapes in all
//   A tensor's name; dimensions  255 bytes; 8
//   Gather                       1 KiB a member
//   Layouts with error feedback  1,024 on an averager; the one unused longest is forgotten
//   Assisting                    64 runs, 1,024 group keys, 1,024 rounds at a time
//
// SECTIONS
//
// The API follows, with each call's contract. Then comes the implementation, in which a section
// uses only those before it, and each protocol opens with its messages. Search for ">>name".
//
//   base       errors, memory, byte order, text and the CPU's features
//   containers a list, a growing buffer and a hash table
//   msgpack    writes and reads MessagePack in the caller's buffers
//   json       prints a MessagePack value as JSON
//   sha2       SHA-256, SHA-512 (FIPS 180-4) and HMAC
//   curve25519 the field, the scalars and the points of Curve25519, and X25519 (RFC 7748)
//   ed25519    signatures (RFC 8032)
//   chacha     the ChaCha20 stream cipher and the Poly1305 authenticator (RFC 8439)
//   aes        AES-256-GCM (NIST SP 800-38D) on the CPU's own AES and carry-less instructions
//   aead       seals and opens messages with ChaCha20-Poly1305 or AES-256-GCM
//   kernels    checks, converts and sums arrays of numbers, with the same bits on every CPU
//   codecs     compresses tensors for the wire
//   tensors    checks, compares, hashes and copies lists of the user's tensors
//   balance    divides the work of a round by bandwidth
//   io         the table of functions through which every protocol meets the outside
//   platform   clocks, randomness, files, signals between threads, and threads
//   address    classifies, prints, parses and encodes addresses
//   sockets    the part of the I/O table that every backend fills with the same system calls
//   epoll      the backend that turns readiness into completions
//   uring      the backend that hands requests to io_uring
//   backend    picks the backend that a node runs on
//   identity   a peer's key as a PKCS#8 PEM file (RFC 8410, RFC 7468)
//   timers     a heap of deadlines that never allocates
//   loop       the node, its clocks and tasks, polling, and the lock
//   ops        the life of an op, from its start to its free
//   noise      the Noise_NNpsk0_25519_ChaChaPoly_SHA256 handshake, with no I/O
//   datagram   sealed requests and replies over UDP
//   handshake  how the two ends of a TCP link agree on keys and prove who they are
//   link       one TCP connection to a peer, carrying sealed frames
//   channel    many conversations over the link to a peer, each with messages and lanes of chunks
//   call       a request and its reply, by method name
//   records    signed records, their order, and the set of them under one key
//   store      the records that this node holds, within quotas and until they expire
//   routing    the table of peers by distance, and queries to them by datagram or by call
//   answers    the messages of the DHT, and what a node answers to them
//   lookup     walks towards a key with FIND, until the nearest nodes have answered
//   batches    runs the keys of puts and gets as jobs, a few at a time
//   schemas    the fields, types and ranges that this node expects of the values under a prefix
//   get        fetches a key's records from the nodes that have them, verifies them and merges them
//   put        signs records and gives them to the nearest nodes
//   handover   keeps each record on the nodes nearest to its key, as nodes come and go
//   upkeep     joins through the seeds, keeps the routing table true, and opens and closes the DHT
//   presence   announcements, each in its peer's owned subkey, and keeping one alive
//   reach      finds out whether others can dial this node, and makes it a client if they can't
//   layout     a list of tensors as peers describe it to each other
//   stream     cuts tensors into chunks for the wire, and puts chunks back
//   conduit    one end of a channel that streams a bundle each way, and watches the other end
//   request    calls a peer's service with a bundle, and takes its reply
//   service    queues the requests for a method, hands them to pulls, and sends the replies
//   plan       who is in a round, and who reduces what
//   allreduce  moves and reduces the tensors of one round
//   round      how the members of an all-reduce agree to commit, or to go again
//   roster     the peers under one group key, and which of them should lead
//   desk       a leader's side of matchmaking, which holds tickets and deals them into groups
//   match      finds a group under a key, by following the best peer there or by leading
//   averager   takes hive_average ops, one at a time, through a match, a round and a commit
//   assist     leads and reduces for every averager of a run, with no tensors of its own
//   progress   the record that each trainer keeps under its run, and the totals of them all
//   model      an f32 model as one flat vector, and a sweep over it that spans many polls
//   node       opens and closes a node

#ifndef HIVE_H
#define HIVE_H

// Strict -std=c11 hides POSIX, and only a macro that precedes every system header brings it back.
#if defined(HIVE_IMPLEMENTATION) && defined(__STRICT_ANSI__) && !defined(_DEFAULT_SOURCE)
#define _DEFAULT_SOURCE 1 // NOLINT(bugprone-reserved-identifier): libc's own switch
#endif

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef HIVE_STATIC
#define HIVE_API static __attribute__((unused))
#else
#define HIVE_API extern
#endif

#ifdef __cplusplus
extern "C" {
#endif

// == Basics ======================================================================================

#define HIVE_VERSION "0.1.0"
#define HIVE_ABI_VERSION 1

// The HIVE_ABI_VERSION that the implementation was compiled with. It rises when a struct grows.
HIVE_API int hive_abi_version(void);

typedef enum {
    HIVE_OK = 0,
    HIVE_PENDING = 1,
    HIVE_E_INVALID = -1,     // an argument or a setting is wrong
    HIVE_E_MEMORY = -2,      // the allocator returned NULL
    HIVE_E_TIMEOUT = -3,     // a deadline passed
    HIVE_E_CANCELLED = -4,   // hive_op_cancel ended the op
    HIVE_E_CLOSED = -5,      // the node or the averager was closed first
    HIVE_E_SYSTEM = -6,      // the operating system refused
    HIVE_E_UNREACHABLE = -7, // nobody answered
    HIVE_E_DENIED = -8,      // a secret, a key or a signature was not accepted
    HIVE_E_FORMAT = -9,      // bytes from a peer or a file are malformed
    HIVE_E_LIMIT = -10,      // a size, count or quota was passed
    HIVE_E_NOT_FOUND = -11,  // no such record, file or method
    HIVE_E_SCHEMA = -12,     // a value breaks the schema of its key
    HIVE_E_NO_GROUP = -13,   // too few peers came to average
    HIVE_E_LAYOUT = -14,     // this peer's tensors differ from the group's
    HIVE_E_NOT_FINITE = -15, // this peer's tensors hold a NaN or an infinity
    HIVE_E_PEER_LOST = -16   // a peer that was needed went away
} hive_status;

// Wherever a call takes a hive_error, it may be NULL. The message is safe to print.
typedef struct {
    hive_status status;
    char message[256];
} hive_error;

// A few words for a status, such as "timed out". Never NULL.
HIVE_API const char *hive_status_text(hive_status status);

// A view of bytes that something else owns. It has no terminating zero.
typedef struct {
    const uint8_t *data;
    size_t size;
} hive_bytes;

// Set both functions or neither. `allocate` aligns as malloc does, and may return NULL.
typedef struct {
    void *(*allocate)(size_t size, void *user);
    void (*release)(void *memory, void *user);
    void *user;
} hive_allocator;

typedef enum {
    HIVE_F32 = 0,
    HIVE_F16 = 1,
    HIVE_BF16 = 2,
    HIVE_F64 = 3,
    // The rest can be sent and stored, but not averaged.
    HIVE_I8 = 4,
    HIVE_U8 = 5,
    HIVE_I16 = 6,
    HIVE_U16 = 7,
    HIVE_I32 = 8,
    HIVE_U32 = 9,
    HIVE_I64 = 10,
    HIVE_U64 = 11,
    HIVE_BOOL = 12, // one byte
    HIVE_F8_E4M3 = 13,
    HIVE_F8_E5M2 = 14,
    HIVE_C64 = 15 // two f32
} hive_dtype;

// How a tensor travels. Every codec but the first loses precision.
typedef enum {
    HIVE_CODEC_NONE = 0,
    HIVE_CODEC_BF16 = 1,  // the upper half of an f32, rounded
    HIVE_CODEC_16BIT = 2, // centred and scaled in blocks of 256
    HIVE_CODEC_8BIT = 3,  // 256 levels from the least to the greatest of each block of 256
    HIVE_CODEC_4BIT = 4   // the same with 16 levels
} hive_codec;

// The vector instructions that arithmetic runs on. Every path gives the same bits.
typedef enum {
    HIVE_SIMD_AUTO = 0,
    HIVE_SIMD_SCALAR = 1,
    HIVE_SIMD_SSE2 = 2,
    HIVE_SIMD_AVX2 = 3,
    HIVE_SIMD_AVX512 = 4,
    HIVE_SIMD_NEON = 5
} hive_simd;

// A peer is its Ed25519 public key.
typedef struct {
    uint8_t bytes[32];
} hive_id;

// == MessagePack =================================================================================
// A writer and a reader over the caller's bytes. They allocate nothing and need no node. The first
// error sticks, so write or read every field, and then check `status` once.

#define HIVE_MAX_DEPTH 128 // arrays and maps inside one another, in a value that is read whole

typedef struct {
    uint8_t *data;
    size_t capacity;
    size_t size; // counts on past `capacity`, so a pass with (NULL, 0) measures
    hive_status
        status; // HIVE_E_LIMIT if something didn't fit; HIVE_E_INVALID if no buffer would do
} hive_writer;

HIVE_API hive_writer hive_writer_make(void *buffer, size_t capacity);

// Each takes the shortest encoding of its type. Sizes and counts go up to 2^32 - 1.
HIVE_API void hive_write_nil(hive_writer *writer);
HIVE_API void hive_write_bool(hive_writer *writer, bool value);
HIVE_API void hive_write_int(hive_writer *writer, int64_t value);
HIVE_API void hive_write_uint(hive_writer *writer, uint64_t value);
HIVE_API void hive_write_float(hive_writer *writer, float value);
HIVE_API void hive_write_double(hive_writer *writer, double value);
HIVE_API void hive_write_string(hive_writer *writer, const char *text, size_t size);
HIVE_API void hive_write_text(hive_writer *writer, const char *text); // a C string; NULL is ""
HIVE_API void hive_write_binary(hive_writer *writer, const void *data, size_t size);
HIVE_API void hive_write_ext(hive_writer *writer, int8_t type, const void *data, size_t size);

// Counted from 1970. `nanoseconds` is below one billion.
HIVE_API void hive_write_timestamp(hive_writer *writer, int64_t seconds, uint32_t nanoseconds);

// Follow these with `count` values, or with `count` pairs of a key and a value.
HIVE_API void hive_write_array(hive_writer *writer, size_t count);
HIVE_API void hive_write_map(hive_writer *writer, size_t count);

// Copies bytes that are MessagePack already, without checking them.
HIVE_API void hive_write_raw(hive_writer *writer, const void *data, size_t size);

typedef enum {
    HIVE_TYPE_NONE = 0, // at the end, or after an error
    HIVE_TYPE_NIL = 1,
    HIVE_TYPE_BOOL = 2,
    HIVE_TYPE_INT = 3,   // below zero
    HIVE_TYPE_UINT = 4,  // zero or above, however it was encoded
    HIVE_TYPE_FLOAT = 5, // of either width
    HIVE_TYPE_STRING = 6,
    HIVE_TYPE_BINARY = 7,
    HIVE_TYPE_ARRAY = 8,
    HIVE_TYPE_MAP = 9,
    HIVE_TYPE_EXT = 10,
    HIVE_TYPE_TIMESTAMP = 11 // a well-formed ext of type -1
} hive_type;

// It is safe on any bytes. To look ahead, read from a copy.
typedef struct {
    const uint8_t *data;
    size_t size;
    size_t offset;       // of the next value; after an error, of the one at fault
    hive_status status;  // HIVE_E_FORMAT, or HIVE_E_LIMIT past HIVE_MAX_DEPTH
    const char *problem; // a static phrase such as "expected a string"; "" while all is well
} hive_reader;

HIVE_API hive_reader hive_reader_make(const void *data, size_t size);

// The type of the next value, which stays unread.
HIVE_API hive_type hive_read_type(hive_reader *reader);

// Each reads one value. Another type, or an integer out of range, is an error. From the first error
// on, results are zero or empty. Views point into the reader's bytes.
HIVE_API void hive_read_nil(hive_reader *reader);
HIVE_API bool hive_read_bool(hive_reader *reader);
HIVE_API int64_t hive_read_int(hive_reader *reader);
HIVE_API uint64_t hive_read_uint(hive_reader *reader);
HIVE_API double hive_read_double(hive_reader *reader);     // any number, integers too
HIVE_API hive_bytes hive_read_string(hive_reader *reader); // not checked to be UTF-8
HIVE_API hive_bytes hive_read_binary(hive_reader *reader);
HIVE_API hive_bytes hive_read_ext(hive_reader *reader, int8_t *type); // `type` may be NULL

// Returns the seconds. `nanoseconds` may be NULL.
HIVE_API int64_t hive_read_timestamp(hive_reader *reader, uint32_t *nanoseconds);

// The number of values, or of pairs, that follow. More than the bytes left can hold is an error.
HIVE_API size_t hive_read_array(hive_reader *reader);
HIVE_API size_t hive_read_map(hive_reader *reader);

// Skips one value with all that it contains, and returns its encoding.
HIVE_API hive_bytes hive_read_raw(hive_reader *reader);

// Reads one whole value and prints it as one line of JSON, which is safe to show in a terminal.
// `out` ends with a zero, and `*length` (which may be NULL) counts the whole text without it. If
// the text doesn't fit, the result is HIVE_E_LIMIT, and the reader stays as it was, so a call with
// (NULL, 0) measures. Any other error is the reader's. After an error `out` is empty.
//
//   float             short, and reads back the same at its own width: 0.1, 2.0, 1e+30
//   not finite        "NaN", "Infinity", "-Infinity"
//   string            controls are escaped, and each byte of broken UTF-8 becomes \ufffd
//   binary            {"$binary":"00ff"}
//   ext               {"$ext":7,"data":"00ff"}
//   timestamp         {"$timestamp":1700000000,"nanoseconds":0}
//   other map keys    nil, booleans and numbers in quotes; the rest as "0x" and their encoding
HIVE_API hive_status hive_read_json(hive_reader *reader, char *out, size_t capacity,
                                    size_t *length);

// == Hashing =====================================================================================

// SHA-256, on the CPU's hash instructions where it has them. `data` may be NULL if `size` is 0, and
// may overlap `digest`. Any thread may call it.
HIVE_API void hive_sha256(uint8_t digest[32], const void *data, size_t size);

// == Signatures ==================================================================================
//
// Ed25519, as in RFC 8032. These calls allocate nothing, and any thread may make them. `message`
// may be NULL if `size` is 0.

// A key pair. `seed` is the secret. Fill it only through the hive_identity_ calls: signing with an
// `id` that doesn't belong to the seed can give the secret away.
typedef struct {
    uint8_t seed[32];
    hive_id id;
} hive_identity;

// The same seed always gives the same identity, so it must be secret and random.
HIVE_API void hive_identity_from_seed(hive_identity *identity, const uint8_t seed[32]);

// Deterministic. Its time depends only on `size`. `message` must not change during the call.
HIVE_API void hive_sign(uint8_t signature[64], const hive_identity *identity, const void *message,
                        size_t size);

// Peers must agree on which signatures count, and libraries differ at the edges, so this is the
// whole rule. With the signature's halves R and S, the key A and k = SHA-512(R, A, message):
//   1. S is below the group's order L.
//   2. A and R are points of the curve in canonical form: y is below 2^255 - 19, and the sign bit
//      is clear if x is 0.
//   3. A is not one of the 8 points of small order, for which anyone could sign. R may be.
//   4. 8 S B = 8 R + 8 k A: the equation with the cofactor.
HIVE_API bool hive_verify(const uint8_t signature[64], const hive_id *id, const void *message,
                          size_t size);

// == Vector instructions =========================================================================

// A word for a path, such as "avx2". Never NULL. Safe on any thread.
HIVE_API const char *hive_simd_name(hive_simd simd);

// == Load balancing ==============================================================================

#define HIVE_BANDWIDTH_UNKNOWN (-1.0)

// Divides `size` elements among the `count` members of a group, as every round of averaging does,
// so that the slowest member finishes as early as it can. Writes `count` shares that add up to
// `size`.
//
// Bandwidths are in any one unit. A member with 0 gets nothing, and HIVE_BANDWIDTH_UNKNOWN counts
// as the mean of the positive ones. Shares under `min_size` go to the others, unless all are under
// it. Two members move the same bytes whatever their shares, so they get half each. Ties go to the
// lower index.
//
// Fails with HIVE_E_INVALID if no member has any bandwidth or if one is negative or not finite, and
// with HIVE_E_LIMIT beyond 256 members or 2^48 elements. Safe on any thread.
HIVE_API hive_status hive_balance(uint64_t size, const double *bandwidths, size_t count,
                                  uint64_t min_size, uint64_t *shares, hive_error *error);

// == Tensors and bundles =========================================================================
// These calls need no node, and any thread may make them.

#define HIVE_MAX_DIMENSIONS 8

// The bytes of one element, or 0 if there is no such dtype.
HIVE_API size_t hive_dtype_size(hive_dtype dtype);

// A word such as "bf16". Never NULL.
HIVE_API const char *hive_dtype_name(hive_dtype dtype);

typedef struct {
    void *data;
    size_t count; // of elements; may be 0
    hive_dtype dtype;
    void *out;            // optional, for averaging: the result goes here, and `data` is only read
    const char *name;     // optional
    const int64_t *shape; // optional: `dimensions` sizes whose product is `count`
    int dimensions;
    hive_codec codec; // only f32, f16, bf16 and f64 can have one
} hive_tensor;

// What a call, a shared state and a checkpoint each carry. Zeroed, or NULL, it is empty.
// In a bundle from the library every tensor has a name, which may be "", and aligned data that you
// may change. Someone else wrote the names, so escape them to print them.
typedef struct {
    hive_bytes metadata; // one msgpack value, or nothing
    const hive_tensor *tensors;
    size_t tensor_count;
} hive_bundle;

// The first tensor of that name, or NULL.
HIVE_API const hive_tensor *hive_bundle_find(const hive_bundle *bundle, const char *name);

// Fills the `data` of each of your tensors from the bundle's tensor of the same name, or from the
// one at the same index if yours has no name. The bundle may hold more. If one is missing, or
// differs in dtype, count or (where both have one) shape, the result is HIVE_E_LAYOUT, and nothing
// is written.
HIVE_API hive_status hive_bundle_read(const hive_bundle *bundle, const hive_tensor *tensors,
                                      size_t count, hive_error *error);

// The SHA-256 of the tensors' bytes, end to end in this order.
HIVE_API void hive_model_hash(uint8_t digest[32], const hive_tensor *tensors, size_t count);

// == Identity files ==============================================================================
//
// The format is PKCS#8 PEM, as `openssl genpkey -algorithm ed25519` writes it. These calls may
// block, and any thread may make them. After a failure `identity` is unchanged.

// A new key pair from the system's randomness.
HIVE_API hive_status hive_identity_generate(hive_identity *identity, hive_error *error);

// Reads the file's first PRIVATE KEY block. Line endings, spaces and text around it don't matter.
// Fails with HIVE_E_NOT_FOUND if there is no such file, HIVE_E_LIMIT if it is over 32 KiB,
// HIVE_E_FORMAT if it holds no unencrypted Ed25519 key, or HIVE_E_SYSTEM.
HIVE_API hive_status hive_identity_load(hive_identity *identity, const char *path,
                                        hive_error *error);

// Creates the file with mode 0600, whole or not at all. It never overwrites: a path that exists
// fails with HIVE_E_SYSTEM, as does any other refusal.
HIVE_API hive_status hive_identity_save(const hive_identity *identity, const char *path,
                                        hive_error *error);

// == Checkpoints =================================================================================
// A checkpoint is a safetensors file. These calls block, and any thread may make them.
//
// Metadata that is a map from strings to strings is the file's __metadata__. Any other value is
// kept there too, in hex under "hive.msgpack", and loads as it was saved.

// Replaces the file whole or not at all, even if the process or the machine dies. Names must be
// distinct and UTF-8, and a tensor with none is named by its index. One with no shape is a scalar
// if its count is 1, and otherwise a vector.
HIVE_API hive_status hive_checkpoint_save(const char *path, const hive_bundle *bundle,
                                          hive_error *error);

// Reads the whole file. The tensors come in the order of its header. NULL on failure, which is
// HIVE_E_NOT_FOUND, HIVE_E_FORMAT, HIVE_E_LIMIT, HIVE_E_MEMORY or HIVE_E_SYSTEM.
HIVE_API hive_bundle *hive_checkpoint_load(const char *path, hive_error *error);

// Frees what hive_checkpoint_load returned. Accepts NULL.
HIVE_API void hive_checkpoint_free(hive_bundle *checkpoint);

// == Nodes =======================================================================================

typedef struct hive_node hive_node;

typedef enum {
    HIVE_BACKEND_AUTO = 0, // io_uring if it was compiled in and the kernel allows it, else epoll
    HIVE_BACKEND_EPOLL = 1,
    HIVE_BACKEND_IO_URING = 2
} hive_backend;

typedef enum {
    HIVE_LOG_DEBUG = 0,
    HIVE_LOG_INFO = 1,
    HIVE_LOG_WARNING = 2
} hive_log_level;

// Zero it, then assign: zero is the default of every field.
typedef struct {
    // "host:port". Port 0 picks one, the same for UDP and TCP. The default is loopback, or every
    // interface if one of `peers` is elsewhere.
    const char *listen;
    const char *peers;  // "host:port,[::1]:port,name:port": any members of the swarm
    const char *secret; // only holders of the same secret can join; outer white space is ignored
    bool background;    // a thread runs the loop, for callers that compute for long
    bool plaintext;     // trusted network: tensor bytes skip the cipher, if both ends ask

    bool open_swarm;           // allows a node beyond loopback to have no secret
    bool client;               // only dials out, and stores no records for others
    const char *announce;      // "host:port" that others dial, if it differs from `listen`
    const char *identity_file; // loaded, or created if absent; the default is a fresh key
    int join_timeout_ms;       // how long an op waits for the join; the default is 10 s
    hive_backend backend;      // hive_open fails if a forced one is not to be had
    hive_simd simd;            // likewise

    const hive_id *allowed_ids; // if any are given, no other peer or writer is accepted
    size_t allowed_id_count;
    size_t storage_bytes;        // the quota for records held here; the default is 256 MiB
    size_t writer_storage_bytes; // one writer's part of it; the default is a sixteenth

    hive_allocator allocator;
    // Gets one printable line, with no newline. It must not call into the node.
    void (*log)(hive_log_level level, const char *line, void *user);
    void *log_user;
} hive_config;

// Binds the sockets and starts to join. Blocks only to resolve host names. NULL on failure.
HIVE_API hive_node *hive_open(const hive_config *config, hive_error *error);

// Ends pending ops with HIVE_E_CLOSED and leaves the swarm. The node's ops and averagers must
// still be freed and closed, before or after this. Accepts NULL.
HIVE_API void hive_close(hive_node *node);

// What others put in `peers`: numeric, and never a wildcard. It lives as long as the node.
HIVE_API const char *hive_address(const hive_node *node);

typedef struct {
    hive_id id;
    hive_backend backend; // the one in use
    hive_simd simd;       // likewise
    bool joined;
    bool client; // by its config, or because nobody could reach it
} hive_node_info;

HIVE_API hive_node_info hive_info(const hive_node *node);

// "epoll", "io_uring" or "auto".
HIVE_API const char *hive_backend_name(hive_backend backend);

// One descriptor for the node's whole life. Watch it for reading, level-triggered, and call
// hive_poll when it is ready or hive_timeout_ms has passed. With io_uring, your own wait may
// return EINTR with no signal. With `background`, it is ready while hive_next_done has an op.
HIVE_API int hive_fd(const hive_node *node);

// The longest that the caller may sleep: 0 while work remains, and never negative. Ask again
// after any other call on the node.
HIVE_API int hive_timeout_ms(const hive_node *node);

// Waits up to `wait_ms` for something to do, and does a bounded amount of it. 0 never blocks, and
// a negative wait gives HIVE_E_INVALID. With `background`, it only waits for a finished op.
HIVE_API hive_status hive_poll(hive_node *node, int wait_ms);

// == Ops =========================================================================================
// Anything that takes time is an op. It ends exactly once, and the caller frees it. A start that
// fails returns an op that has already failed, and a NULL op reads as HIVE_E_MEMORY, so one check
// of the status covers every error. Ops started before the node has joined wait for the join.

typedef struct hive_op hive_op;

// Ends when the node has joined, or says why it couldn't. Other ops don't need this first.
HIVE_API hive_op *hive_join(hive_node *node);

// Each finished op that nobody waited for, once; NULL when there is none.
HIVE_API hive_op *hive_next_done(hive_node *node);

HIVE_API hive_status hive_op_status(const hive_op *op);

// The cause, the peer, and what to do. It is safe to print, and lives as long as the op.
HIVE_API const char *hive_op_message(const hive_op *op);

// Polls until the op ends, and returns its status.
HIVE_API hive_status hive_wait(hive_op *op);

// Never blocks. The op ends with HIVE_E_CANCELLED, unless it has begun to deliver its result.
HIVE_API void hive_op_cancel(hive_op *op);

// Cancels. On return, no buffer of the op is touched again. Accepts NULL.
HIVE_API void hive_op_free(hive_op *op);

typedef struct {
    uint64_t done_bytes;
    uint64_t total_bytes; // 0 while it is unknown; both start again if the op retries
} hive_op_bytes;

HIVE_API hive_op_bytes hive_op_progress(const hive_op *op);

// A pointer of the caller's own, to tell ops apart when hive_next_done returns them.
HIVE_API void hive_op_set_user(hive_op *op, void *user);
HIVE_API void *hive_op_user(const hive_op *op);

// == Records =====================================================================================
// The swarm holds signed records, each on the 8 nodes nearest to its key, until its lifetime ends.
// A key has three kinds of slot, and none wipes another: one plain value, shared subkeys that
// anyone may write, and one owned subkey for each peer, which only that peer can write.

#define HIVE_MAX_KEY_BYTES 1024 // of a key, and of a subkey
#define HIVE_MAX_VALUE_BYTES 65536
#define HIVE_MAX_SUBKEYS 10000 // under one key: this many shared, and as many owned

// Zeroed, or NULL, it means the plain value and a lifetime of 10 minutes.
typedef struct {
    const char *subkey;  // a shared subkey
    bool owned;          // this node's owned subkey; leave `subkey` NULL
    int64_t lifetime_ms; // at most 366 days
} hive_put_options;

// `value` is exactly one msgpack value, and is copied. Of two puts to a slot, the later wins if the
// first had ended or came from the same node. The op succeeds if any replica, which may be this
// node, took the record. It fails with HIVE_E_LIMIT, HIVE_E_SCHEMA or HIVE_E_UNREACHABLE.
HIVE_API hive_op *hive_dht_put(hive_node *node, const char *key, const void *value, size_t size,
                               const hive_put_options *options);

// Empties the one slot that `options` names. It is a put in every other way.
HIVE_API hive_op *hive_dht_delete(hive_node *node, const char *key,
                                  const hive_put_options *options);

typedef struct {
    const char *key;
    const void *value;
    size_t size;
    hive_put_options options;
    bool remove; // delete the slot; `value` is ignored
} hive_put;

// Up to 1,048,576 puts, fastest with those of one key next to each other. If one is invalid, none
// is sent. Otherwise all are tried, and the op fails with the cause of the first that failed.
// A node's puts start in order, so later ones wait for a long list; gets and announcements don't.
HIVE_API hive_op *hive_dht_put_many(hive_node *node, const hive_put *puts, size_t count);

// How many replicas had taken put number `index` (0 for a single one) when the op ended.
HIVE_API int hive_dht_replicas(const hive_op *op, size_t index);

// Zeroed, or NULL, it asks every replica and merges the answers.
typedef struct {
    bool first_hit; // take the first node that has something: faster, but it may lag
} hive_get_options;

// Fetches every slot of a key. Ends with HIVE_E_NOT_FOUND if all are empty.
HIVE_API hive_op *hive_dht_get(hive_node *node, const char *key, const hive_get_options *options);

// Up to 1,048,576 gets. A key that holds nothing has no records, and is not an error here.
HIVE_API hive_op *hive_dht_get_many(hive_node *node, const char *const *keys, size_t count,
                                    const hive_get_options *options);

// Its signature has been verified. It is the plain value if `subkey` is NULL and `owned` false.
typedef struct {
    const char *subkey; // a shared subkey, or NULL; a peer wrote it, so escape it to print it
    bool owned;         // the owned subkey of `writer`
    hive_bytes value;   // one well-formed msgpack value
    hive_id writer;
    uint64_t version;
    int64_t time_left_ms; // when it was fetched
} hive_record;

// The records of key number `index` (0 for a single get): the plain value, then shared subkeys,
// then owned ones, each kind in byte order. They live as long as the op. If there are none, or the
// op is pending, the count is 0.
HIVE_API const hive_record *hive_dht_records(const hive_op *op, size_t index, size_t *count);

// == Schemas =====================================================================================

typedef enum {
    HIVE_FIELD_ANY = 0,
    HIVE_FIELD_BOOL = 1,
    HIVE_FIELD_INTEGER = 2,
    HIVE_FIELD_NUMBER = 3, // an integer or a finite float
    HIVE_FIELD_STRING = 4,
    HIVE_FIELD_BINARY = 5,
    HIVE_FIELD_ARRAY = 6,
    HIVE_FIELD_MAP = 7
} hive_field_type;

typedef struct {
    const char *name; // a key of the map that the value must be; NULL means the whole value
    hive_field_type type;
    bool optional; // it may be absent or nil
    // The range of a number, or of the length of anything else, ends included. Both 0: any.
    double minimum;
    double maximum;
} hive_field;

// Declares up to 64 fields for the values of keys that start with `prefix`; the longest prefix that
// matches counts, and other fields may be present. A put that breaks them fails and names the
// field. Others' records that break them are left out of this node's gets, and counted. Declaring
// a prefix again replaces its fields. Everything is copied.
HIVE_API hive_status hive_dht_schema(hive_node *node, const char *prefix, const hive_field *fields,
                                     size_t count, hive_error *error);

// == Inspecting the swarm ========================================================================

typedef struct {
    hive_id id;
    char address[64];      // the one that it announces
    int64_t round_trip_us; // 0 until it is measured
    bool silent;           // it has not answered lately
} hive_peer;

// Fills in up to `capacity` peers of the routing table, and returns how many it has. That is every
// peer of a small swarm, clients aside, and a sample of a large one.
HIVE_API size_t hive_dht_peers(const hive_node *node, hive_peer *peers, size_t capacity);

typedef struct {
    char address[64];
    // HIVE_OK if it answers over UDP, HIVE_PENDING for the first second or so, and
    // otherwise the likely cause. Seeds are asked again for as long as the node is open.
    hive_error state;
    hive_id id;            // once it has answered; this node's own if the seed is this node
    int64_t round_trip_us; // likewise
} hive_seed;

// Fills in up to `capacity` of the addresses in `peers`, and returns how many there are.
HIVE_API size_t hive_dht_seeds(const hive_node *node, hive_seed *seeds, size_t capacity);

typedef struct {
    uint64_t records;      // held here
    uint64_t stored_bytes; // what they count against `storage_bytes`
    // Since the node opened:
    uint64_t datagrams_sent;
    uint64_t datagrams_over_rate;    // dropped, since their address sent too many
    uint64_t records_invalid;        // malformed, forged, or from a writer who is not allowed
    uint64_t records_over_quota;     // refused for a storage quota or a full dictionary
    uint64_t records_against_schema; // left out of gets
} hive_dht_counters;

HIVE_API hive_dht_counters hive_dht_stats(const hive_node *node);

// == Announcements ===============================================================================
// A peer says "I am here, at this address" under a key, in its owned subkey.

#define HIVE_MAX_ANNOUNCEMENT_BYTES 256

// Announces this node as active, or renews the announcement. `value` is one msgpack value, or NULL
// with a size of 0. A lifetime of 0 means 30 s. The op ends as a put does.
HIVE_API hive_op *hive_announce(hive_node *node, const char *key, const void *value, size_t size,
                                int64_t lifetime_ms);

// Makes the announcement inactive, with no value. It stays in full lists for 30 s.
HIVE_API hive_op *hive_withdraw(hive_node *node, const char *key);

// Lists the announcements under a key. An unknown key lists empty.
HIVE_API hive_op *hive_list(hive_node *node, const char *key, bool active_only);

typedef struct {
    hive_id id;
    char address[64]; // empty for a client
    bool active;
    hive_bytes value; // empty, or one well-formed msgpack value
    int64_t time_left_ms;
} hive_announcement;

// What a hive_list found, in the order of the ids. It lives as long as the op. Unless the op has
// succeeded, the count is 0.
HIVE_API const hive_announcement *hive_announcements(const hive_op *op, size_t *count);

// == Reachability ================================================================================
// After its join, a node beyond loopback asks a few peers to dial it back. If they can't, it
// becomes a client by itself, and logs a warning that says what to change.

// Tests whether a member of the swarm answers over TCP at `address` ("host:port"). That needs no
// join, and blocks only to resolve a host name. With NULL, peers test this node's own address, even
// if it is a client: the op ends with HIVE_OK if one got through, HIVE_E_UNREACHABLE if none could,
// and HIVE_E_TIMEOUT if none could tell. It changes nothing, and its message says what was found.
HIVE_API hive_op *hive_probe(hive_node *node, const char *address);

// == Calls =======================================================================================
// A call sends a bundle to a method of a peer, and gets a bundle back. Tensors are streamed, each
// under its codec: with none any bits pass, and with one a NaN or an infinity fails the op. A
// client serves calls too: over a link that it has opened, or through a relay.
//
// A bundle's size is what it takes of its receiver's memory: the decoded values, the metadata, the
// names and shapes, and 256 bytes for each tensor.

// Zeroed, or NULL, it calls any other peer that has announced the method: one at random, and the
// next if that one can't be reached or no longer serves it. No request is ever pulled twice.
typedef struct {
    const hive_id *peer; // whom to call
    // Where `peer` listens, in numbers, as in its announcement. With "" or NULL the call takes a
    // link that is open, or else the address in the routing table, or else a relay.
    const char *address;
    int timeout_ms;         // bounds the whole op; with 0, the server may take 10 minutes to reply
    size_t max_reply_bytes; // the default is 1 GiB
} hive_call_options;

// The tensors' bytes are borrowed until the op ends; all else is copied. A refusal ends the op with
// the server's status and message. Cancelling it tells the server. Progress counts the tensors'
// bytes on the wire, and its total grows when the reply begins.
HIVE_API hive_op *hive_call(hive_node *node, const char *method, const hive_bundle *request,
                            const hive_call_options *options);

// What an op that succeeded has received: a reply, a request or a state. Otherwise NULL. It lives
// as long as the op.
HIVE_API const hive_bundle *hive_op_bundle(const hive_op *op);

// Who answered that call, or sent that request. Otherwise NULL. It lives as long as the op.
HIVE_API const hive_id *hive_op_peer(const hive_op *op);

typedef struct hive_service hive_service;

typedef struct {
    const char *method; // names that start with "hive." are the library's
    bool announce;      // under the key `method`, for hive_list and for calls with no peer
    // Calls that may wait to be pulled; the default is 64. One more is refused with HIVE_E_LIMIT:
    // the newest of the peer that has the most.
    int queue_length;
    size_t max_request_bytes; // the default is 1 GiB
} hive_service_config;

// NULL on failure. A node has one service of a method at a time.
HIVE_API hive_service *hive_service_open(hive_node *node, const hive_service_config *config,
                                         hive_error *error);

// Refuses the calls that wait with HIVE_E_NOT_FOUND, and ends its pending pulls with HIVE_E_CLOSED.
// Requests that were pulled can still be answered. Accepts NULL.
HIVE_API void hive_service_close(hive_service *service);

// Pulls one request: the op succeeds when one has arrived whole. A request of over 128 KiB moves,
// and takes memory, only once it is pulled. So the number of these ops bounds how many move at a
// time; while one peer's are slow, as many again may pass them. A call that breaks off is passed
// over, and a pull that ends early leaves its call to the next. A timeout of 0 waits until the
// service closes. A NULL service gives NULL.
HIVE_API hive_op *hive_service_next(hive_service *service, int timeout_ms);

// How much longer the caller of a pulled request will wait. It is 0 once the caller has cancelled
// or gone, or the request has its answer, so long work can stop early.
HIVE_API int64_t hive_request_time_left_ms(const hive_op *request);

// Answers a pulled request, once. The op ends when the caller has the reply, and borrows as
// hive_call does; freeing it sooner breaks the reply off. Either op may be freed first, unless the
// reply borrows the request's tensors. A reply that is not valid leaves the request unanswered.
HIVE_API hive_op *hive_reply(hive_op *request, const hive_bundle *reply);

// Answers it with an error instead. HIVE_E_MEMORY and HIVE_E_CLOSED reach the caller as
// HIVE_E_PEER_LOST. A status that is no error, and freeing the request unanswered, give
// HIVE_E_DENIED.
HIVE_API void hive_refuse(hive_op *request, hive_status status, const char *message);

// == Averaging ===================================================================================

typedef struct hive_averager hive_averager;

#define HIVE_MAX_GROUP_SIZE 256
#define HIVE_MAX_GROUP_BITS 32
#define HIVE_MAX_GATHER_BYTES 1024

typedef enum {
    HIVE_ROLE_NODE = 0,   // sends and reduces; on a node that can't be reached, acts as a client
    HIVE_ROLE_CLIENT = 1, // only dials out and sends
    HIVE_ROLE_AUX = 2     // reduces for others, contributes nothing, and keeps its tensors
} hive_role;

typedef struct {
    const char *name; // peers meet under it; the part before any '/' names the run
    int group_size;   // start as soon as this many have met; 0: everyone present
    int timeout_ms;   // bounds the whole op, with HIVE_E_TIMEOUT; 0 bounds only matching and stalls

    int min_group_size;   // the default is 2; with 1, a peer that stays alone keeps its values
    int window_ms;        // how long a group that isn't full waits for more; the default is 3 s
    int match_timeout_ms; // until HIVE_E_NO_GROUP; the default is 30 s, unless timeout_ms is set
    int stall_timeout_ms; // a member that is silent this long is gone; the default is 10 s
    hive_role role;
    double bandwidth_mbps;  // the slower direction, in Mbit/s; the default is to measure it
    const char *group_bits; // such as "0110"; see hive_averager_set_bits
    // Carries what a codec lost into the next op with the same layout, at 8 bytes an element. So
    // give buckets that are otherwise alike different tensor names.
    bool error_feedback;
} hive_averager_config;

typedef struct {
    uint64_t tag;      // only ops with the same tag meet: use the step or the bucket
    hive_bytes gather; // one msgpack value, which every member gets in its result
} hive_round_options;

// NULL on failure. A node has one averager of a name at a time.
HIVE_API hive_averager *hive_averager_open(hive_node *node, const hive_averager_config *config,
                                           hive_error *error);

// Ends its pending ops with HIVE_E_CLOSED. Accepts NULL.
HIVE_API void hive_averager_close(hive_averager *averager);

// Replaces each tensor by its weighted mean over a group. A weight of 0 receives without
// contributing. The tensors' bytes are borrowed until the op ends; all else is copied. When it
// ends, `data` holds the whole result or is untouched; `out` is unspecified after a failure.
// Members must agree on every field of the tensors but those two, and those that succeed hold the
// same bytes. Ops on one averager run in the order of their start.
HIVE_API hive_op *hive_average(hive_averager *averager, const hive_tensor *tensors,
                               size_t tensor_count, double weight,
                               const hive_round_options *options);

typedef struct {
    hive_id id;
    hive_role role;
    double weight;
    hive_bytes gather;
    double share; // the part of the bytes that it reduced, from 0 to 1
} hive_member;

typedef struct {
    uint64_t id; // the same for all members
    const hive_member *members;
    size_t member_count;
    size_t own_index;
    int retries;
    uint64_t sent_bytes; // tensor bytes, after the codec
    uint64_t received_bytes;
    double match_ms;
    double exchange_ms;
    double commit_ms;
} hive_round;

// The round of a hive_average op that succeeded; otherwise NULL. It lives as long as the op.
HIVE_API const hive_round *hive_op_round(const hive_op *op);

// Only peers with the same bits meet. After a round, each member shifts its place in the group
// into its bits, so that former partners part. With no bits, a crowd is shuffled instead.
// `bits` is up to HIVE_MAX_GROUP_BITS of '0' and '1', and holds from the next op that starts.
HIVE_API hive_status hive_averager_set_bits(hive_averager *averager, const char *bits,
                                            hive_error *error);
HIVE_API void hive_averager_bits(const hive_averager *averager, char bits[HIVE_MAX_GROUP_BITS + 1]);

// Makes this node reduce for every averager of a run ("run" or "run/..."), until it closes, so
// that clients can average with no other reachable peer. It holds no model-sized buffer, and
// counts toward no group's size. A node that assists can't open averagers of its own.
HIVE_API hive_status hive_assist(hive_node *node, const char *run, hive_error *error);

// == State sharing ===============================================================================
// A donor offers a bundle under a name. It holds no copy until somebody asks.

typedef struct hive_donor hive_donor;

// It starts to share, with priority 0. NULL on failure. A node has one donor of a name at a time.
HIVE_API hive_donor *hive_donor_open(hive_node *node, const char *name, hive_error *error);

// Ends its pending ops with HIVE_E_CLOSED. Accepts NULL.
HIVE_API void hive_donor_close(hive_donor *donor);

// Downloads prefer the highest priority, such as the latest step. Switching off refuses the
// downloads under way too.
HIVE_API void hive_donor_set(hive_donor *donor, bool sharing, double priority);

// Succeeds when a peer is waiting for a snapshot: then call hive_donor_give. It has no deadline.
HIVE_API hive_op *hive_donor_next(hive_donor *donor);

// Copies the state, and serves all who wait from that copy while you go on. If nobody waits, it
// does nothing, so it may also be called at every point where the state is consistent.
HIVE_API hive_status hive_donor_give(hive_donor *donor, const hive_bundle *state,
                                     hive_error *error);

// Zeroed, or NULL, it has the defaults.
typedef struct {
    int timeout_ms;   // bounds the whole op; 0 bounds only silence and the wait for a snapshot
    size_t max_bytes; // the default is 64 GiB
} hive_download_options;

// Fetches a fresh snapshot from one of the best donors other than this node, and checks it by
// SHA-256. If the donor is lost it goes on from another, and keeps what it has if that one holds
// the same state. hive_op_bundle has the result. With no donor it ends with HIVE_E_NOT_FOUND.
HIVE_API hive_op *hive_download(hive_node *node, const char *name,
                                const hive_download_options *options);

// == Progress ====================================================================================
// Each trainer keeps an owned record under "RUN_progress", which is about a second old at most
// while its node is polled. It is a map with the keys peer_id, epoch (its global step),
// samples_accumulated, samples_per_second, time, client_mode, target_batch_size and address.

#define HIVE_MAX_RUN_BYTES 128 // of a run's name

typedef struct {
    hive_id id;
    uint64_t step;
    uint64_t samples;          // toward its next step
    double samples_per_second; // 0 until it has trained
    bool client;
    int64_t age_ms; // of its record
} hive_peer_progress;

typedef struct {
    uint64_t step;              // the median among those who train, so that no one peer can move it
    uint64_t samples;           // toward the next step, among the peers that are at `step`
    uint64_t target_batch_size; // in the local modes, the samples of the last step
    double samples_per_second;  // without peers that are over 10,000 steps from `step`
    double next_step_ms;        // an estimate; negative if there is none
    const hive_peer_progress *peers; // in the order of their ids
    size_t peer_count;
} hive_run_progress;

// Fetches the progress of a run. Any node may. A run that nobody trains has no peers. Records that
// break the schema are left out.
HIVE_API hive_op *hive_progress(hive_node *node, const char *run);

// What a hive_progress op that succeeded has found; otherwise NULL. It lives as long as the op.
HIVE_API const hive_run_progress *hive_op_run_progress(const hive_op *op);

// == Training ====================================================================================
// A trainer tells your loop what to do next, so that peers of any speed, which come and go, take
// the steps of one large machine. The optimizer stays yours, and your tensors are touched only
// inside trainer calls. One thread at a time uses a trainer. See TRAINING above for the loop.

typedef struct hive_trainer hive_trainer;

#define HIVE_MAX_TRAINER_METADATA_BYTES 65536

typedef enum {
    HIVE_MODE_GRADIENTS = 0,   // a step applies the mean gradient of the swarm's batches
    HIVE_MODE_LOCAL_STEPS = 1, // peers apply their own gradients; a step averages the parameters
    HIVE_MODE_DILOCO = 2       // the same, but a step is a Nesterov step on the mean change
} hive_mode;

typedef struct {
    const hive_tensor *tensors; // their `out` and `codec` are ignored
    size_t count;
} hive_tensors;

// Zero it, then assign. Peers must agree on the tensors, and on the fields from `mode` to `codec`.
typedef struct {
    const char *run;         // peers meet under it, and share their state under it
    hive_tensors parameters; // f32, f16, bf16 or f64
    // One for each parameter, in any of those dtypes: the mean over your last batch. The local
    // modes only check them, so there they may be left out.
    hive_tensors gradients;
    hive_tensors optimizer_state; // any dtype; a joiner gets it
    hive_tensors statistics;      // optimizer state that is also averaged with the parameters
    hive_tensors buffers; // such as running variances: each step averages those that are floats

    hive_mode mode;
    uint64_t target_batch_size; // gradients: the least samples in a step; 0: a batch from each peer
    int repair_steps; // gradients: how often to average the parameters too; 0: 100; negative: never
    int local_steps;  // the local modes: a peer's batches in a step; slow peers do fewer. 0: 1
    bool average_gradients; // the local modes, without overlap: a step averages `gradients` too
    bool overlap;           // exchange during the next batches, and be up to one round stale
    double outer_rate;      // DiLoCo; the default is 0.7, or 0.3 with overlap
    double outer_momentum;  // DiLoCo; the default is 0.9, or 0.5 with overlap; negative: none
    hive_codec codec;       // for gradients, or for the change of the parameters

    bool error_feedback;    // carries what the codec lost into the next step
    uint64_t steps;         // the run ends here, with HIVE_DONE; 0: when you stop
    int min_peers;          // steps wait for this many, this one included; the default is 1
    int timeout_ms;         // the longest wait for min_peers, a batch or a download; 0: 10 minutes
    int stall_timeout_ms;   // a peer that is silent this long is gone; the default is 10 s
    uint64_t seed;          // mixed into the data seeds
    const char *checkpoint; // loaded by hive_trainer_open, if the file exists
    bool nonblocking;       // hive_trainer_next returns HIVE_PENDING rather than wait
} hive_trainer_config;

typedef enum {
    HIVE_GO_ON = 0,  // compute the gradients of a batch
    HIVE_APPLY = 1,  // run your optimizer on `gradients`, before any other trainer call
    HIVE_LOADED = 2, // your tensors and metadata were replaced; go on with a batch
    // `steps` is reached. All who end together hold the same parameters and float buffers, which
    // may have been loaded just now. Later calls give the same answer, and serve latecomers.
    HIVE_DONE = 3
} hive_action;

typedef struct {
    hive_action action;
    uint64_t step;       // the global steps that your tensors hold; an APPLY is not yet among them
    uint64_t seed;       // to draw the next batch with: it differs for each peer and answer
    bool skipped;        // the batch was not finite, and doesn't count
    size_t peers;        // in this peer's last round, itself included; 0 before the first
    uint64_t samples;    // of all peers in that round
    uint64_t sent_bytes; // of tensors, in all of this peer's rounds
} hive_advice;

// The tensors hold their starting values. The descriptors are copied, and the bytes must stay
// where they are. NULL on failure. A node has one trainer of a run at a time.
HIVE_API hive_trainer *hive_trainer_open(hive_node *node, const hive_trainer_config *config,
                                         hive_error *error);

// Leaves the run, and the others go on at once. Accepts NULL.
HIVE_API void hive_trainer_close(hive_trainer *trainer);

// Call it first, after each batch, and after each HIVE_APPLY, though you may go from that straight
// to a batch. `samples` is the size of the batch whose mean gradient is in `gradients`, or 0 if
// there is no new one.
//
// After HIVE_PENDING, leave the tensors alone, and call it again after each hive_poll; `samples` is
// ignored until there is an answer. With `background`, hive_fd is ready when it is time to call.
// HIVE_E_NO_GROUP says that timeout_ms passed with too few peers, and you may call again in the
// same way. After any other failure but a wrong argument, this peer has left the run.
HIVE_API hive_status hive_trainer_next(hive_trainer *trainer, size_t samples, hive_advice *advice,
                                       hive_error *error);

// Your own part of the state, such as a schedule: one msgpack value or nothing, which joiners and
// checkpoints get too. The view lasts until the next trainer call.
HIVE_API hive_status hive_trainer_set_metadata(hive_trainer *trainer, const void *value,
                                               size_t size, hive_error *error);
HIVE_API hive_bytes hive_trainer_metadata(const hive_trainer *trainer);

// Writes a checkpoint, which is also what hive_download gets under the run's name: the tensors,
// the step, the outer momentum and your metadata. Parameters and buffers keep their own names, and
// those of the rest start with "hive.". In the local modes the parameters are the last step's.
// It works after a failure too.
HIVE_API hive_status hive_trainer_save(hive_trainer *trainer, const char *path, hive_error *error);

#ifdef __cplusplus
}
#endif
#endif // HIVE_H

#if defined(HIVE_IMPLEMENTATION) && !defined(HIVEI_IMPLEMENTED)
#define HIVEI_IMPLEMENTED

// >>base: errors, memory, byte order, text and the CPU's features

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#define HIVEI_X86 1
#include <cpuid.h>
#include <immintrin.h>
#elif defined(__aarch64__)
#define HIVEI_ARM 1
#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "hive.h sends tensors as they lie in memory, so it needs a little-endian CPU"
#endif

// clang-format off
#ifdef __cplusplus
#define HIVEI_ZERO {}
#else
#define HIVEI_ZERO {0}
#endif
// clang-format on

#define HIVEI_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define HIVEI_MIN(a, b) ((a) < (b) ? (a) : (b))
#define HIVEI_MAX(a, b) ((a) > (b) ? (a) : (b))
#define HIVEI_KIB ((size_t)1024)
#define HIVEI_MIB (1024 * HIVEI_KIB)
#define HIVEI_PRINTF(position) __attribute__((format(printf, (position), (position) + 1)))
#define HIVEI_TARGET(features) __attribute__((target(features)))

// The struct of `type` whose field `member` is at `pointer`.
#define HIVEI_OWNER(pointer, type, member)                                                         \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

int hive_abi_version(void) {
    return HIVE_ABI_VERSION;
}

const char *hive_status_text(hive_status status) {
    static const char *const texts[] = {"pending",
                                        "ok",
                                        "invalid argument",
                                        "out of memory",
                                        "timed out",
                                        "cancelled",
                                        "closed",
                                        "system error",
                                        "unreachable",
                                        "denied",
                                        "malformed data",
                                        "over a limit",
                                        "not found",
                                        "breaks the schema",
                                        "no group",
                                        "different tensor layout",
                                        "non-finite tensor",
                                        "peer lost"};
    size_t index = (size_t)((int64_t)HIVE_PENDING - (int64_t)status);
    return index < HIVEI_COUNT(texts) ? texts[index] : "unknown status";
}

// -- Text --

// The length of the well-formed UTF-8 character at `text`, or 0 if there is none. `size` is not 0.
static size_t hivei_utf8_next(const uint8_t *text, size_t size, uint32_t *character) {
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    *character = text[0];
    if (text[0] < 0x80) {
        return 1;
    }
    size_t length = text[0] >= 0xf0 ? 4 : text[0] >= 0xe0 ? 3 : 2;
    if (text[0] < 0xc0 || text[0] > 0xf4 || length > size) {
        return 0;
    }
    uint32_t value = text[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80) {
            return 0;
        }
        value = value << 6 | (text[i] & 0x3fU);
    }
    *character = value;
    bool surrogate = value >= 0xd800 && value <= 0xdfff;
    return value < least[length] || value > 0x10ffff || surrogate ? 0 : length;
}

// Controls, line separators and direction overrides: what could make a terminal or a log lie.
static bool hivei_is_control(uint32_t character) {
    return character < 0x20 || (character >= 0x7f && character <= 0x9f) ||
           (character >= 0x2028 && character <= 0x202e) ||
           (character >= 0x2066 && character <= 0x2069);
}

// Copies as much of `text` as fits, with controls and broken UTF-8 written as \xNN.
static void hivei_escape(char *out, size_t capacity, const void *text, size_t size) {
    const uint8_t *bytes = (const uint8_t *)text;
    size_t used = 0;
    for (size_t at = 0; at < size && used + 4 < capacity;) {
        uint32_t character = 0;
        size_t length = hivei_utf8_next(bytes + at, size - at, &character);
        if (length == 0 || hivei_is_control(character)) {
            used += (size_t)snprintf(out + used, capacity - used, "\\x%02x", bytes[at++]);
        } else {
            memcpy(out + used, bytes + at, length);
            used += length;
            at += length;
        }
    }
    out[used] = '\0';
}

// A short string returned by value, to be used within one expression: hivei_id_text(id).text.
typedef struct {
    char text[80];
} hivei_text;

// Enough of a key to tell peers apart in a message.
static hivei_text hivei_id_text(const hive_id *id) {
    hivei_text out;
    const uint8_t *bytes = id->bytes;
    snprintf(out.text, sizeof out.text, "%02x%02x%02x%02x", bytes[0], bytes[1], bytes[2], bytes[3]);
    return out;
}

// -- Errors --

// Every message passes through here, so text from a peer or a file can't reach a terminal raw.
static void hivei_format(hive_error *error, const char *format, va_list arguments) {
    char raw[sizeof error->message];
    vsnprintf(raw, sizeof raw, format, arguments);
    hivei_escape(error->message, sizeof error->message, raw, strlen(raw));
}

// Fills `error` unless it is NULL, and returns `status`.
HIVEI_PRINTF(3)
static hive_status hivei_fail(hive_error *error, hive_status status, const char *format, ...) {
    if (error) {
        va_list arguments;
        va_start(arguments, format);
        hivei_format(error, format, arguments);
        va_end(arguments);
        error->status = status;
    }
    return status;
}

static hive_status hivei_fail_memory(hive_error *error) {
    return hivei_fail(error, HIVE_E_MEMORY, "out of memory");
}

// -- Memory --

// For buffers, which may be large and are written before they are read.
static void *hivei_allocate_raw(const hive_allocator *allocator, size_t size) {
    size = HIVEI_MAX(size, 1);
    return allocator->allocate ? allocator->allocate(size, allocator->user) : malloc(size);
}

// `count` zeroed items, or NULL.
static void *hivei_allocate(const hive_allocator *allocator, size_t count, size_t item_size) {
    size_t size = 0;
    if (__builtin_mul_overflow(count, item_size, &size)) {
        return NULL;
    }
    void *memory = hivei_allocate_raw(allocator, size);
    return memory ? memset(memory, 0, size) : NULL;
}

#define HIVEI_NEW(allocator, type, count) ((type *)hivei_allocate(allocator, count, sizeof(type)))

static void hivei_release(const hive_allocator *allocator, void *memory) {
    if (!allocator->release) {
        free(memory);
    } else if (memory) {
        allocator->release(memory, allocator->user);
    }
}

// Zeroes a secret in a way that the optimizer can't drop.
static void hivei_wipe(void *secret, size_t size) {
    memset(secret, 0, size);
    __asm__ volatile("" : : "r"(secret) : "memory");
}

// Takes the same time wherever the two differ.
static bool hivei_secrets_equal(const void *left, const void *right, size_t size) {
    unsigned difference = 0;
    for (size_t i = 0; i < size; i++) {
        difference |= (unsigned)(((const uint8_t *)left)[i] ^ ((const uint8_t *)right)[i]);
        __asm__("" : "+r"(difference));
    }
    return difference == 0;
}

// -- Bytes --

static hive_bytes hivei_bytes(const void *data, size_t size) {
    hive_bytes bytes = {(const uint8_t *)data, size};
    return bytes;
}

// NULL reads as empty.
static hive_bytes hivei_bytes_of_text(const char *text) {
    return hivei_bytes(text, text ? strlen(text) : 0);
}

// Without the white space at either end.
static hive_bytes hivei_trim(hive_bytes text) {
    static const char spaces[] = {' ', '\t', '\r', '\n'};
    while (text.size > 0 && memchr(spaces, text.data[0], sizeof spaces)) {
        text.data++;
        text.size--;
    }
    while (text.size > 0 && memchr(spaces, text.data[text.size - 1], sizeof spaces)) {
        text.size--;
    }
    return text;
}

static bool hivei_bytes_equal(hive_bytes left, hive_bytes right) {
    return left.size == right.size && (!left.size || !memcmp(left.data, right.data, left.size));
}

// memcpy that accepts NULL with a size of 0.
static void hivei_copy(void *to, const void *from, size_t size) {
    if (size) {
        memcpy(to, from, size);
    }
}

static bool hivei_id_equal(const hive_id *left, const hive_id *right) {
    return memcmp(left, right, sizeof *left) == 0;
}

// Little-endian, at any alignment. Wrap one in __builtin_bswap for big-endian.
static inline uint32_t hivei_load32(const void *from) {
    uint32_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline uint64_t hivei_load64(const void *from) {
    uint64_t value;
    memcpy(&value, from, sizeof value);
    return value;
}

static inline void hivei_store32(void *to, uint32_t value) {
    memcpy(to, &value, sizeof value);
}

static inline void hivei_store64(void *to, uint64_t value) {
    memcpy(to, &value, sizeof value);
}

// Tests the bits, since -ffast-math folds isfinite to true.
static bool hivei_is_finite(double value) {
    uint64_t bits = hivei_load64(&value);
    __asm__("" : "+g"(bits));
    return (bits >> 52 & 0x7ff) != 0x7ff;
}

// A bijection that spreads every input bit over the output (the SplitMix64 finalizer).
static uint64_t hivei_mix(uint64_t value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9U;
    value = (value ^ value >> 27) * 0x94d049bb133111ebU;
    return value ^ value >> 31;
}

// -- The CPU --

// Code with several paths takes a set of these, so that a test can force each one.
enum {
    HIVEI_CPU_SSE2 = 1 << 0,
    HIVEI_CPU_AVX2 = 1 << 1,   // with F16C, BMI2 and ADX
    HIVEI_CPU_AVX512 = 1 << 2, // F, DQ, BW and VL
    HIVEI_CPU_NEON = 1 << 3,
    HIVEI_CPU_AES = 1 << 4,    // AES-NI, PCLMULQDQ and SSE4.1, or ARMv8 AES and PMULL
    HIVEI_CPU_VAES = 1 << 5,   // with VPCLMULQDQ
    HIVEI_CPU_SHA256 = 1 << 6, // SHA-NI and SSE4.1, or ARMv8 SHA2
    HIVEI_CPU_PROBED = 1 << 7
};

static inline bool hivei_has_all(uint64_t bits, uint64_t wanted) {
    return (bits & wanted) == wanted;
}

#if defined(HIVEI_X86)
static unsigned hivei_cpu_probe(void) {
    unsigned basic[4] = HIVEI_ZERO;
    unsigned extended[4] = HIVEI_ZERO;
    __get_cpuid(1, &basic[0], &basic[1], &basic[2], &basic[3]);
    __get_cpuid_count(7, 0, &extended[0], &extended[1], &extended[2], &extended[3]);
    // Wide registers are usable only if the kernel saves them.
    unsigned saved = 0;
    if (basic[2] & bit_OSXSAVE) {
        __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
    }
    bool avx2 = hivei_has_all(saved, 0x06) && (basic[2] & bit_F16C) &&
                hivei_has_all(extended[1], bit_AVX2 | bit_BMI2 | bit_ADX);
    bool avx512 = avx2 && hivei_has_all(saved, 0xe6) &&
                  hivei_has_all(extended[1], (unsigned)bit_AVX512F | bit_AVX512DQ | bit_AVX512BW |
                                                 (unsigned)bit_AVX512VL);
    bool aes = hivei_has_all(basic[2], bit_AES | bit_PCLMUL | bit_SSE4_1);
    bool vaes = aes && avx2 && hivei_has_all(extended[2], bit_VAES | bit_VPCLMULQDQ);
    bool sha256 = (extended[1] & bit_SHA) && (basic[2] & bit_SSE4_1);
    return HIVEI_CPU_SSE2 | (avx2 ? HIVEI_CPU_AVX2 : 0) | (avx512 ? HIVEI_CPU_AVX512 : 0) |
           (aes ? HIVEI_CPU_AES : 0) | (vaes ? HIVEI_CPU_VAES : 0) |
           (sha256 ? HIVEI_CPU_SHA256 : 0);
}
#elif defined(HIVEI_ARM) && defined(__linux__)
static unsigned hivei_cpu_probe(void) {
    unsigned long capabilities = getauxval(AT_HWCAP);
    bool aes = hivei_has_all(capabilities, HWCAP_AES | HWCAP_PMULL);
    return HIVEI_CPU_NEON | (aes ? HIVEI_CPU_AES : 0) |
           (capabilities & HWCAP_SHA2 ? HIVEI_CPU_SHA256 : 0);
}
#elif defined(HIVEI_ARM)
static unsigned hivei_cpu_probe(void) {
    return HIVEI_CPU_NEON;
}
#else
static unsigned hivei_cpu_probe(void) {
    return 0;
}
#endif

// The library's only static variable: cpuid traps in a virtual machine, and its answer is fixed.
static unsigned hivei_cpu_features(void) {
    static unsigned cached;
    unsigned features = __atomic_load_n(&cached, __ATOMIC_RELAXED);
    if (!features) {
        features = hivei_cpu_probe() | HIVEI_CPU_PROBED;
        __atomic_store_n(&cached, features, __ATOMIC_RELAXED);
    }
    return features;
}

// >>containers: a list, a growing buffer and a hash table

// -- List --
// Intrusive and circular, so that adding and removing can't fail. A zeroed head is an empty list,
// and a zeroed item is in none.

typedef struct hivei_list {
    struct hivei_list *next;
    struct hivei_list *previous;
} hivei_list;

// For a head: whether it has items. For an item: whether it is in a list.
static bool hivei_list_linked(const hivei_list *list) {
    return list->next && list->next != list;
}

static void hivei_list_remove(hivei_list *item) {
    if (item->next) {
        item->next->previous = item->previous;
        item->previous->next = item->next;
        item->next = NULL;
        item->previous = NULL;
    }
}

// Moves `item` from wherever it is to the end of `head`.
static void hivei_list_append(hivei_list *head, hivei_list *item) {
    hivei_list_remove(item);
    if (!head->next) {
        head->next = head;
        head->previous = head;
    }
    item->next = head;
    item->previous = head->previous;
    head->previous->next = item;
    head->previous = item;
}

// The struct whose list item, at `offset`, follows `item`; NULL at the end.
static void *hivei_list_after(const hivei_list *head, const hivei_list *item, size_t offset) {
    return item->next && item->next != head ? (char *)item->next - offset : NULL;
}

#define HIVEI_FIRST(head, type, member)                                                            \
    ((type *)hivei_list_after(head, head, offsetof(type, member)))

#define HIVEI_NEXT(head, item, type, member)                                                       \
    ((item) ? (type *)hivei_list_after(head, &(item)->member, offsetof(type, member)) : NULL)

// The body may remove and free `item`, but no other.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are declared here
#define HIVEI_EACH(item, head, type, member)                                                       \
    for (type *item = HIVEI_FIRST(head, type, member),                                             \
              *item##_next = HIVEI_NEXT(head, item, type, member);                                 \
         item; item = item##_next, item##_next = HIVEI_NEXT(head, item, type, member))
// NOLINTEND(bugprone-macro-parentheses)

// -- Buffer --

typedef struct {
    uint8_t *data;
    size_t size;
    size_t capacity;
} hivei_buffer;

// Makes room for `extra` more bytes and returns where they go, or NULL. The size stays.
static uint8_t *hivei_buffer_reserve(const hive_allocator *allocator, hivei_buffer *buffer,
                                     size_t extra) {
    if (buffer->data && extra <= buffer->capacity - buffer->size) {
        return buffer->data + buffer->size;
    }
    if (extra > SIZE_MAX / 2 - buffer->size) {
        return NULL;
    }
    size_t capacity = HIVEI_MAX(buffer->size + extra, 2 * buffer->size + 64);
    uint8_t *data = (uint8_t *)hivei_allocate_raw(allocator, capacity);
    if (!data) {
        return NULL;
    }
    if (buffer->data) {
        memcpy(data, buffer->data, buffer->size);
        hivei_release(allocator, buffer->data);
    }
    buffer->data = data;
    buffer->capacity = capacity;
    return data + buffer->size;
}

static bool hivei_buffer_append(const hive_allocator *allocator, hivei_buffer *buffer,
                                const void *data, size_t size) {
    uint8_t *end = hivei_buffer_reserve(allocator, buffer, size);
    if (end) {
        hivei_copy(end, data, size);
        buffer->size += size;
    }
    return end != NULL;
}

static hive_bytes hivei_buffer_bytes(const hivei_buffer *buffer) {
    return hivei_bytes(buffer->data, buffer->size);
}

static void hivei_buffer_free(const hive_allocator *allocator, hivei_buffer *buffer) {
    hivei_release(allocator, buffer->data);
    memset(buffer, 0, sizeof *buffer);
}

// -- Table --
// Intrusive, with chains. The owner of an entry keeps its key in place while it is in the table.

typedef struct hivei_entry {
    struct hivei_entry *next;
    hive_bytes key;
} hivei_entry;

typedef struct {
    hivei_entry **buckets;
    size_t bucket_count;
    size_t count;
    uint64_t
        seed; // random, so that peers can't pick keys that collide; set it before the first add
} hivei_table;

static hivei_entry **hivei_table_bucket(const hivei_table *table, hive_bytes key) {
    uint64_t hash = table->seed + key.size;
    for (size_t at = 0; at < key.size; at += 8) {
        uint64_t word = 0;
        memcpy(&word, key.data + at, HIVEI_MIN(key.size - at, sizeof word));
        hash = hivei_mix(hash ^ word) + table->seed;
    }
    return &table->buckets[hash & (table->bucket_count - 1)];
}

static void hivei_table_chain(hivei_table *table, hivei_entry *entry) {
    hivei_entry **bucket = hivei_table_bucket(table, entry->key);
    entry->next = *bucket;
    *bucket = entry;
}

static bool hivei_table_grow(const hive_allocator *allocator, hivei_table *table) {
    hivei_table grown = *table;
    grown.bucket_count = HIVEI_MAX(2 * table->bucket_count, 8);
    grown.buckets = HIVEI_NEW(allocator, hivei_entry *, grown.bucket_count);
    if (!grown.buckets) {
        return false;
    }
    for (size_t i = 0; i < table->bucket_count; i++) {
        while (table->buckets[i]) {
            hivei_entry *entry = table->buckets[i];
            table->buckets[i] = entry->next;
            hivei_table_chain(&grown, entry);
        }
    }
    hivei_release(allocator, table->buckets);
    *table = grown;
    return true;
}

// The key must be absent. False means out of memory.
static bool hivei_table_add(const hive_allocator *allocator, hivei_table *table, hivei_entry *entry,
                            hive_bytes key) {
    if (table->count == table->bucket_count && !hivei_table_grow(allocator, table)) {
        return false;
    }
    entry->key = key;
    hivei_table_chain(table, entry);
    table->count++;
    return true;
}

// The struct whose entry, at `offset`, has this key; or NULL.
static void *hivei_table_find(const hivei_table *table, hive_bytes key, size_t offset) {
    hivei_entry *entry = table->count ? *hivei_table_bucket(table, key) : NULL;
    while (entry && !hivei_bytes_equal(entry->key, key)) {
        entry = entry->next;
    }
    return entry ? (char *)entry - offset : NULL;
}

#define HIVEI_FIND(table, key, type, member)                                                       \
    ((type *)hivei_table_find(table, key, offsetof(type, member)))

// The entry must be present.
static void hivei_table_remove(hivei_table *table, hivei_entry *entry) {
    hivei_entry **link = hivei_table_bucket(table, entry->key);
    while (*link != entry) {
        link = &(*link)->next;
    }
    *link = entry->next;
    table->count--;
}

// Frees the buckets. The entries are their owners' to free.
static void hivei_table_free(const hive_allocator *allocator, hivei_table *table) {
    hivei_release(allocator, table->buckets);
    table->buckets = NULL;
    table->bucket_count = 0;
    table->count = 0;
}

// >>msgpack: writes and reads MessagePack in the caller's buffers

// First bytes. Where a type has several widths, the wider ones follow the one named here.
enum {
    HIVEI_MSGPACK_FIXMAP = 0x80,
    HIVEI_MSGPACK_FIXARRAY = 0x90,
    HIVEI_MSGPACK_FIXSTR = 0xa0,
    HIVEI_MSGPACK_NIL = 0xc0,
    HIVEI_MSGPACK_UNUSED = 0xc1,
    HIVEI_MSGPACK_FALSE = 0xc2,
    HIVEI_MSGPACK_TRUE = 0xc3,
    HIVEI_MSGPACK_BIN8 = 0xc4,
    HIVEI_MSGPACK_EXT8 = 0xc7,
    HIVEI_MSGPACK_FLOAT32 = 0xca,
    HIVEI_MSGPACK_FLOAT64 = 0xcb,
    HIVEI_MSGPACK_UINT8 = 0xcc,
    HIVEI_MSGPACK_INT8 = 0xd0,
    HIVEI_MSGPACK_FIXEXT1 = 0xd4,
    HIVEI_MSGPACK_STR8 = 0xd9,
    HIVEI_MSGPACK_ARRAY16 = 0xdc,
    HIVEI_MSGPACK_MAP16 = 0xde,
    HIVEI_MSGPACK_NEGATIVE = 0xe0
};

enum {
    HIVEI_MSGPACK_TIMESTAMP = -1,
    HIVEI_MSGPACK_BILLION = 1000000000
};

// -- Writing --

hive_writer hive_writer_make(void *buffer, size_t capacity) {
    hive_writer writer = {(uint8_t *)buffer, buffer ? capacity : 0, 0, HIVE_OK};
    return writer;
}

// Empty after an error.
static hive_bytes hivei_written(const hive_writer *writer) {
    return hivei_bytes(writer->data, writer->status == HIVE_OK ? writer->size : 0);
}

// Counts `size` more bytes, and says whether they fit.
static inline bool hivei_msgpack_room(hive_writer *writer, size_t size) {
    size_t start = writer->size;
    if (writer->status == HIVE_OK && size <= writer->capacity - start) {
        writer->size = start + size;
        return true;
    }
    writer->size = start + HIVEI_MIN(size, SIZE_MAX - start);
    writer->status = writer->status == HIVE_OK ? HIVE_E_LIMIT : writer->status;
    return false;
}

// A first byte, and then the low `width` bytes of `number`, big-endian.
static inline void hivei_msgpack_put(hive_writer *writer, uint64_t first, uint64_t number,
                                     size_t width) {
    size_t start = writer->size;
    if (hivei_msgpack_room(writer, 1 + width)) {
        uint8_t *out = writer->data + start;
        uint64_t swapped = __builtin_bswap64(number);
        out[0] = (uint8_t)first;
        memcpy(out + 1, (const uint8_t *)&swapped + sizeof swapped - width, width);
    }
}

// A size or a count in two bytes after `first`, or in four after its successor.
static void hivei_msgpack_put_long(hive_writer *writer, unsigned first, uint64_t count) {
    if (count <= UINT16_MAX) {
        hivei_msgpack_put(writer, first, count, 2);
    } else if (count <= UINT32_MAX) {
        hivei_msgpack_put(writer, first + 1, count, 4);
    } else {
        writer->status = HIVE_E_INVALID;
    }
}

static inline void hivei_msgpack_put_size(hive_writer *writer, unsigned first, size_t size) {
    if (size <= UINT8_MAX) {
        hivei_msgpack_put(writer, first, size, 1);
    } else {
        hivei_msgpack_put_long(writer, first + 1, size);
    }
}

void hive_write_raw(hive_writer *writer, const void *data, size_t size) {
    size_t start = writer->size;
    if (size > 0 && hivei_msgpack_room(writer, size)) {
        memcpy(writer->data + start, data, size);
    }
}

void hive_write_nil(hive_writer *writer) {
    hivei_msgpack_put(writer, HIVEI_MSGPACK_NIL, 0, 0);
}

void hive_write_bool(hive_writer *writer, bool value) {
    hivei_msgpack_put(writer, value ? HIVEI_MSGPACK_TRUE : HIVEI_MSGPACK_FALSE, 0, 0);
}

void hive_write_uint(hive_writer *writer, uint64_t value) {
    if (value <= INT8_MAX) {
        hivei_msgpack_put(writer, value, 0, 0);
    } else if (value <= UINT8_MAX) {
        hivei_msgpack_put(writer, HIVEI_MSGPACK_UINT8, value, 1);
    } else if (value <= UINT16_MAX) {
        hivei_msgpack_put(writer, HIVEI_MSGPACK_UINT8 + 1, value, 2);
    } else if (value <= UINT32_MAX) {
        hivei_msgpack_put(writer, HIVEI_MSGPACK_UINT8 + 2, value, 4);
    } else {
        hivei_msgpack_put(writer, HIVEI_MSGPACK_UINT8 + 3, value, 8);
    }
}

void hive_write_int(hive_writer *writer, int64_t value) {
    uint64_t bits = (uint64_t)value;
    if (value >= 0) {
        hive_write_uint(writer, bits);
    } else if (value >= -32) {
        hivei_msgpack_put(writer, bits, 0, 0);
    } else if (value >= INT8_MIN) {
        hivei_msgpack_put(writer, HIVEI_MSGPACK_INT8, bits, 1);
    } else if (value >= INT16_MIN) {
        hivei_msgpack_put(writer, HIVEI_MSGPACK_INT8 + 1, bits, 2);
    } else if (value >= INT32_MIN) {
        hivei_msgpack_put(writer, HIVEI_MSGPACK_INT8 + 2, bits, 4);
    } else {
        hivei_msgpack_put(writer, HIVEI_MSGPACK_INT8 + 3, bits, 8);
    }
}

void hive_write_float(hive_writer *writer, float value) {
    hivei_msgpack_put(writer, HIVEI_MSGPACK_FLOAT32, hivei_load32(&value), 4);
}

void hive_write_double(hive_writer *writer, double value) {
    hivei_msgpack_put(writer, HIVEI_MSGPACK_FLOAT64, hivei_load64(&value), 8);
}

void hive_write_string(hive_writer *writer, const char *text, size_t size) {
    if (size < 32) {
        hivei_msgpack_put(writer, HIVEI_MSGPACK_FIXSTR + size, 0, 0);
    } else {
        hivei_msgpack_put_size(writer, HIVEI_MSGPACK_STR8, size);
    }
    hive_write_raw(writer, text, size);
}

void hive_write_text(hive_writer *writer, const char *text) {
    hive_write_string(writer, text, hivei_bytes_of_text(text).size);
}

void hive_write_binary(hive_writer *writer, const void *data, size_t size) {
    hivei_msgpack_put_size(writer, HIVEI_MSGPACK_BIN8, size);
    hive_write_raw(writer, data, size);
}

void hive_write_ext(hive_writer *writer, int8_t type, const void *data, size_t size) {
    if (size == 1 || size == 2 || size == 4 || size == 8 || size == 16) {
        hivei_msgpack_put(writer, HIVEI_MSGPACK_FIXEXT1 + __builtin_ctz((unsigned)size), 0, 0);
    } else {
        hivei_msgpack_put_size(writer, HIVEI_MSGPACK_EXT8, size);
    }
    hive_write_raw(writer, &type, 1);
    hive_write_raw(writer, data, size);
}

void hive_write_timestamp(hive_writer *writer, int64_t seconds, uint32_t nanoseconds) {
    if (nanoseconds >= HIVEI_MSGPACK_BILLION) {
        writer->status = HIVE_E_INVALID;
        return;
    }
    // The three forms are the last 12, 8 or 4 bytes of one layout.
    uint64_t word = (uint64_t)seconds;
    size_t size = 12;
    if (word >> 34 == 0) {
        word |= (uint64_t)nanoseconds << 34;
        size = word >> 32 ? 8 : 4;
    }
    uint8_t body[12];
    hivei_store32(body, __builtin_bswap32(nanoseconds));
    hivei_store64(body + 4, __builtin_bswap64(word));
    hive_write_ext(writer, HIVEI_MSGPACK_TIMESTAMP, body + sizeof body - size, size);
}

void hive_write_array(hive_writer *writer, size_t count) {
    if (count < 16) {
        hivei_msgpack_put(writer, HIVEI_MSGPACK_FIXARRAY + count, 0, 0);
    } else {
        hivei_msgpack_put_long(writer, HIVEI_MSGPACK_ARRAY16, count);
    }
}

void hive_write_map(hive_writer *writer, size_t count) {
    if (count < 16) {
        hivei_msgpack_put(writer, HIVEI_MSGPACK_FIXMAP + count, 0, 0);
    } else {
        hivei_msgpack_put_long(writer, HIVEI_MSGPACK_MAP16, count);
    }
}

// -- Reading --

hive_reader hive_reader_make(const void *data, size_t size) {
    hive_reader reader = {(const uint8_t *)data, data ? size : 0, 0, HIVE_OK, ""};
    return reader;
}

// `problem` must be static.
static void hivei_reader_fail(hive_reader *reader, const char *problem) {
    if (reader->status == HIVE_OK) {
        reader->status = HIVE_E_FORMAT;
        reader->problem = problem;
    }
}

// What precedes a value's payload or items.
typedef struct {
    hive_type type;
    unsigned size;   // of the head itself, which for an ext ends with its type
    uint64_t number; // a scalar's bits, the size of a payload, or a count
} hivei_msgpack_head;

// The big-endian number of 1, 2, 4 or 8 bytes.
static inline uint64_t hivei_msgpack_number(const uint8_t *bytes, unsigned width) {
    switch (width) {
    case 1:
        return bytes[0];
    case 2:
        return (uint64_t)bytes[0] << 8 | bytes[1];
    case 4:
        return __builtin_bswap32(hivei_load32(bytes));
    default:
        return __builtin_bswap64(hivei_load64(bytes));
    }
}

// A head whose first byte implies its number.
static inline hivei_msgpack_head hivei_msgpack_short(hive_type type, uint64_t number) {
    hivei_msgpack_head head = {type, type == HIVE_TYPE_EXT ? 2U : 1U, number};
    return head;
}

// A head whose number follows in `width` bytes. If they are cut off, its size exceeds `left`.
static inline hivei_msgpack_head hivei_msgpack_wide(hive_type type, unsigned width,
                                                    const uint8_t *bytes, size_t left) {
    hivei_msgpack_head head = hivei_msgpack_short(type, 0);
    head.size += width;
    if (width < left) {
        head.number = hivei_msgpack_number(bytes + 1, width);
        if (type == HIVE_TYPE_INT && bytes[1] <= INT8_MAX) {
            head.type = HIVE_TYPE_UINT;
        } else if (type == HIVE_TYPE_INT) {
            head.number |= UINT64_MAX << (8 * width - 1);
        }
    }
    return head;
}

// Branches, not a table: the CPU predicts them, and so knows early where the next value starts.
static inline hivei_msgpack_head hivei_msgpack_tagged_head(const uint8_t *bytes, size_t left) {
    switch (bytes[0]) {
    case HIVEI_MSGPACK_NIL:
        return hivei_msgpack_short(HIVE_TYPE_NIL, 0);
    case HIVEI_MSGPACK_FALSE:
        return hivei_msgpack_short(HIVE_TYPE_BOOL, 0);
    case HIVEI_MSGPACK_TRUE:
        return hivei_msgpack_short(HIVE_TYPE_BOOL, 1);
    case HIVEI_MSGPACK_BIN8:
        return hivei_msgpack_wide(HIVE_TYPE_BINARY, 1, bytes, left);
    case HIVEI_MSGPACK_BIN8 + 1:
        return hivei_msgpack_wide(HIVE_TYPE_BINARY, 2, bytes, left);
    case HIVEI_MSGPACK_BIN8 + 2:
        return hivei_msgpack_wide(HIVE_TYPE_BINARY, 4, bytes, left);
    case HIVEI_MSGPACK_EXT8:
        return hivei_msgpack_wide(HIVE_TYPE_EXT, 1, bytes, left);
    case HIVEI_MSGPACK_EXT8 + 1:
        return hivei_msgpack_wide(HIVE_TYPE_EXT, 2, bytes, left);
    case HIVEI_MSGPACK_EXT8 + 2:
        return hivei_msgpack_wide(HIVE_TYPE_EXT, 4, bytes, left);
    case HIVEI_MSGPACK_FLOAT32:
        return hivei_msgpack_wide(HIVE_TYPE_FLOAT, 4, bytes, left);
    case HIVEI_MSGPACK_FLOAT64:
        return hivei_msgpack_wide(HIVE_TYPE_FLOAT, 8, bytes, left);
    case HIVEI_MSGPACK_UINT8:
        return hivei_msgpack_wide(HIVE_TYPE_UINT, 1, bytes, left);
    case HIVEI_MSGPACK_UINT8 + 1:
        return hivei_msgpack_wide(HIVE_TYPE_UINT, 2, bytes, left);
    case HIVEI_MSGPACK_UINT8 + 2:
        return hivei_msgpack_wide(HIVE_TYPE_UINT, 4, bytes, left);
    case HIVEI_MSGPACK_UINT8 + 3:
        return hivei_msgpack_wide(HIVE_TYPE_UINT, 8, bytes, left);
    case HIVEI_MSGPACK_INT8:
        return hivei_msgpack_wide(HIVE_TYPE_INT, 1, bytes, left);
    case HIVEI_MSGPACK_INT8 + 1:
        return hivei_msgpack_wide(HIVE_TYPE_INT, 2, bytes, left);
    case HIVEI_MSGPACK_INT8 + 2:
        return hivei_msgpack_wide(HIVE_TYPE_INT, 4, bytes, left);
    case HIVEI_MSGPACK_INT8 + 3:
        return hivei_msgpack_wide(HIVE_TYPE_INT, 8, bytes, left);
    case HIVEI_MSGPACK_STR8:
        return hivei_msgpack_wide(HIVE_TYPE_STRING, 1, bytes, left);
    case HIVEI_MSGPACK_STR8 + 1:
        return hivei_msgpack_wide(HIVE_TYPE_STRING, 2, bytes, left);
    case HIVEI_MSGPACK_STR8 + 2:
        return hivei_msgpack_wide(HIVE_TYPE_STRING, 4, bytes, left);
    case HIVEI_MSGPACK_ARRAY16:
        return hivei_msgpack_wide(HIVE_TYPE_ARRAY, 2, bytes, left);
    case HIVEI_MSGPACK_ARRAY16 + 1:
        return hivei_msgpack_wide(HIVE_TYPE_ARRAY, 4, bytes, left);
    case HIVEI_MSGPACK_MAP16:
        return hivei_msgpack_wide(HIVE_TYPE_MAP, 2, bytes, left);
    case HIVEI_MSGPACK_MAP16 + 1:
        return hivei_msgpack_wide(HIVE_TYPE_MAP, 4, bytes, left);
    case HIVEI_MSGPACK_UNUSED:
        return hivei_msgpack_short(HIVE_TYPE_NONE, 0);
    default:
        return hivei_msgpack_short(HIVE_TYPE_EXT, 1U << (bytes[0] - HIVEI_MSGPACK_FIXEXT1));
    }
}

static inline hivei_msgpack_head hivei_msgpack_decode_head(const uint8_t *bytes, size_t left) {
    uint64_t first = bytes[0];
    if (first < HIVEI_MSGPACK_FIXMAP) {
        return hivei_msgpack_short(HIVE_TYPE_UINT, first);
    }
    if (first < HIVEI_MSGPACK_FIXARRAY) {
        return hivei_msgpack_short(HIVE_TYPE_MAP, first - HIVEI_MSGPACK_FIXMAP);
    }
    if (first < HIVEI_MSGPACK_FIXSTR) {
        return hivei_msgpack_short(HIVE_TYPE_ARRAY, first - HIVEI_MSGPACK_FIXARRAY);
    }
    if (first < HIVEI_MSGPACK_NIL) {
        return hivei_msgpack_short(HIVE_TYPE_STRING, first - HIVEI_MSGPACK_FIXSTR);
    }
    if (first < HIVEI_MSGPACK_NEGATIVE) {
        return hivei_msgpack_tagged_head(bytes, left);
    }
    return hivei_msgpack_short(HIVE_TYPE_INT, first | UINT64_MAX << 8);
}

// How many bytes after the head belong to the value itself.
static inline uint64_t hivei_msgpack_payload(hivei_msgpack_head head) {
    bool sized = head.type == HIVE_TYPE_STRING || head.type == HIVE_TYPE_BINARY ||
                 head.type == HIVE_TYPE_EXT;
    return sized ? head.number : 0;
}

// How many values after the head belong to it.
static inline uint64_t hivei_msgpack_items(hivei_msgpack_head head) {
    uint64_t each = head.type == HIVE_TYPE_MAP ? 2 : head.type == HIVE_TYPE_ARRAY;
    return each * head.number;
}

// The next head, unread, with its claims checked against the bytes left. Zeroed after an error.
static inline hivei_msgpack_head hivei_msgpack_peek(hive_reader *reader) {
    const char *problem = "the data ends too soon";
    if (reader->status == HIVE_OK && reader->offset < reader->size) {
        const uint8_t *bytes = reader->data + reader->offset;
        size_t left = reader->size - reader->offset;
        hivei_msgpack_head head = hivei_msgpack_decode_head(bytes, left);
        if (head.type != HIVE_TYPE_NONE &&
            head.size + hivei_msgpack_payload(head) + hivei_msgpack_items(head) <= left) {
            return head;
        }
        problem = bytes[0] == HIVEI_MSGPACK_UNUSED ? "no value starts with 0xc1" : problem;
    }
    hivei_reader_fail(reader, problem);
    hivei_msgpack_head none = {HIVE_TYPE_NONE, 0, 0};
    return none;
}

// Steps over a peeked head and its payload and returns its number, or else fails and returns 0.
static inline uint64_t hivei_msgpack_accept(hive_reader *reader, hivei_msgpack_head head,
                                            bool acceptable, const char *problem) {
    if (!acceptable) {
        hivei_reader_fail(reader, problem);
        return 0;
    }
    reader->offset += head.size + (size_t)hivei_msgpack_payload(head);
    return head.number;
}

static inline uint64_t hivei_msgpack_take(hive_reader *reader, hive_type type,
                                          const char *problem) {
    hivei_msgpack_head head = hivei_msgpack_peek(reader);
    return hivei_msgpack_accept(reader, head, head.type == type, problem);
}

// The `size` bytes that were read last. Even an empty view can be given to memcpy or printf.
static hive_bytes hivei_msgpack_behind(const hive_reader *reader, uint64_t size) {
    if (reader->status != HIVE_OK) {
        return hivei_bytes("", 0);
    }
    return hivei_bytes(reader->data + reader->offset - (size_t)size, (size_t)size);
}

// Decodes the value of a peeked head if it is a well-formed timestamp.
static bool hivei_msgpack_timestamp(const hive_reader *reader, hivei_msgpack_head head,
                                    int64_t *seconds, uint32_t *nanoseconds) {
    if (head.type != HIVE_TYPE_EXT) {
        return false;
    }
    const uint8_t *body = reader->data + reader->offset + head.size;
    if (head.number == 4 || head.number == 8) {
        uint64_t word = hivei_msgpack_number(body, (unsigned)head.number);
        *seconds = (int64_t)(word << 30 >> 30);
        *nanoseconds = (uint32_t)(word >> 34);
    } else if (head.number == 12) {
        *nanoseconds = (uint32_t)hivei_msgpack_number(body, 4);
        *seconds = (int64_t)hivei_msgpack_number(body + 4, 8);
    } else {
        return false;
    }
    return (int8_t)body[-1] == HIVEI_MSGPACK_TIMESTAMP && *nanoseconds < HIVEI_MSGPACK_BILLION;
}

hive_type hive_read_type(hive_reader *reader) {
    if (reader->offset == reader->size) {
        return HIVE_TYPE_NONE;
    }
    int64_t seconds = 0;
    uint32_t nanoseconds = 0;
    hivei_msgpack_head head = hivei_msgpack_peek(reader);
    bool timestamp = hivei_msgpack_timestamp(reader, head, &seconds, &nanoseconds);
    return timestamp ? HIVE_TYPE_TIMESTAMP : head.type;
}

void hive_read_nil(hive_reader *reader) {
    hivei_msgpack_take(reader, HIVE_TYPE_NIL, "expected nil");
}

bool hive_read_bool(hive_reader *reader) {
    return hivei_msgpack_take(reader, HIVE_TYPE_BOOL, "expected a boolean") != 0;
}

int64_t hive_read_int(hive_reader *reader) {
    hivei_msgpack_head head = hivei_msgpack_peek(reader);
    bool fits =
        head.type == HIVE_TYPE_INT || (head.type == HIVE_TYPE_UINT && head.number <= INT64_MAX);
    return (int64_t)hivei_msgpack_accept(reader, head, fits, "expected a signed 64-bit integer");
}

uint64_t hive_read_uint(hive_reader *reader) {
    return hivei_msgpack_take(reader, HIVE_TYPE_UINT, "expected an unsigned integer");
}

double hive_read_double(hive_reader *reader) {
    hivei_msgpack_head head = hivei_msgpack_peek(reader);
    bool integer = head.type == HIVE_TYPE_INT || head.type == HIVE_TYPE_UINT;
    uint64_t bits = hivei_msgpack_accept(reader, head, integer || head.type == HIVE_TYPE_FLOAT,
                                         "expected a number");
    if (integer) {
        return head.type == HIVE_TYPE_INT ? (double)(int64_t)bits : (double)bits;
    }
    if (head.size == 1 + sizeof(float)) {
        float narrow;
        hivei_store32(&narrow, (uint32_t)bits);
        return narrow;
    }
    double wide;
    hivei_store64(&wide, bits);
    return wide;
}

hive_bytes hive_read_string(hive_reader *reader) {
    uint64_t size = hivei_msgpack_take(reader, HIVE_TYPE_STRING, "expected a string");
    return hivei_msgpack_behind(reader, size);
}

hive_bytes hive_read_binary(hive_reader *reader) {
    uint64_t size = hivei_msgpack_take(reader, HIVE_TYPE_BINARY, "expected binary data");
    return hivei_msgpack_behind(reader, size);
}

hive_bytes hive_read_ext(hive_reader *reader, int8_t *type) {
    uint64_t size = hivei_msgpack_take(reader, HIVE_TYPE_EXT, "expected an ext");
    hive_bytes body = hivei_msgpack_behind(reader, size);
    if (type) {
        *type = (int8_t)(reader->status == HIVE_OK ? body.data[-1] : 0);
    }
    return body;
}

int64_t hive_read_timestamp(hive_reader *reader, uint32_t *nanoseconds) {
    int64_t seconds = 0;
    uint32_t fraction = 0;
    hivei_msgpack_head head = hivei_msgpack_peek(reader);
    bool valid = hivei_msgpack_timestamp(reader, head, &seconds, &fraction);
    hivei_msgpack_accept(reader, head, valid, "expected a timestamp");
    if (nanoseconds) {
        *nanoseconds = valid ? fraction : 0;
    }
    return valid ? seconds : 0;
}

size_t hive_read_array(hive_reader *reader) {
    return (size_t)hivei_msgpack_take(reader, HIVE_TYPE_ARRAY, "expected an array");
}

size_t hive_read_map(hive_reader *reader) {
    return (size_t)hivei_msgpack_take(reader, HIVE_TYPE_MAP, "expected a map");
}

hive_bytes hive_read_raw(hive_reader *reader) {
    size_t outer[HIVE_MAX_DEPTH]; // the values left in each array or map around this one
    size_t depth = 0;
    size_t left = 1;
    size_t start = reader->offset;
    while (left > 0 && reader->status == HIVE_OK) {
        hivei_msgpack_head head = hivei_msgpack_peek(reader);
        left--;
        if (head.type == HIVE_TYPE_ARRAY || head.type == HIVE_TYPE_MAP) {
            if (depth == HIVE_MAX_DEPTH) {
                reader->status = HIVE_E_LIMIT;
                reader->problem = "arrays and maps nest deeper than HIVE_MAX_DEPTH";
                break;
            }
            outer[depth++] = left;
            left = (size_t)hivei_msgpack_items(head);
        }
        reader->offset += head.size + (size_t)hivei_msgpack_payload(head);
        while (left == 0 && depth > 0) {
            left = outer[--depth];
        }
    }
    return hivei_msgpack_behind(reader, reader->offset - start);
}

// -- Protocol messages --
// A message is an array of positional fields, to which later versions append.

// Returns how many fields follow the required ones, for hivei_skip_fields.
static size_t hivei_read_fields(hive_reader *reader, size_t required) {
    size_t count = hive_read_array(reader);
    if (count < required) {
        hivei_reader_fail(reader, "a field is missing");
        return 0;
    }
    return count - required;
}

static void hivei_skip_fields(hive_reader *reader, size_t extra) {
    for (size_t i = 0; i < extra && reader->status == HIVE_OK; i++) {
        hive_read_raw(reader);
    }
}

// A binary of exactly this size. An error zeroes `out`.
static void hivei_read_exact(hive_reader *reader, void *out, size_t size) {
    hive_bytes bytes = hive_read_binary(reader);
    if (bytes.size == size) {
        hivei_copy(out, bytes.data, size);
    } else {
        hivei_reader_fail(reader, "a field has the wrong size");
        memset(out, 0, size);
    }
}

static uint64_t hivei_read_bounded(hive_reader *reader, uint64_t most) {
    uint64_t value = hive_read_uint(reader);
    if (value > most) {
        hivei_reader_fail(reader, "a number is too large");
        return 0;
    }
    return value;
}

static bool hivei_is_one_value(hive_bytes bytes) {
    hive_reader reader = hive_reader_make(bytes.data, bytes.size);
    hive_read_raw(&reader);
    return reader.status == HIVE_OK && reader.offset == bytes.size;
}

// >>json: prints a MessagePack value as JSON

static void hivei_json_put(hive_writer *out, const char *text) {
    hive_write_raw(out, text, strlen(text));
}

HIVEI_PRINTF(2) static void hivei_json_format(hive_writer *out, const char *format, ...) {
    hivei_text piece;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(piece.text, sizeof piece.text, format, arguments);
    va_end(arguments);
    hivei_json_put(out, piece.text);
}

static void hivei_json_hex(hive_writer *out, const char *before, hive_bytes bytes,
                           const char *after) {
    static const char digits[] = "0123456789abcdef";
    hivei_json_put(out, before);
    for (size_t i = 0; i < bytes.size; i++) {
        char pair[2] = {digits[bytes.data[i] >> 4], digits[bytes.data[i] & 15]};
        hive_write_raw(out, pair, sizeof pair);
    }
    hivei_json_put(out, after);
}

static void hivei_json_string(hive_writer *out, hive_bytes text) {
    static const char special[] = {'"', '\\', '\n', '\r', '\t'};
    static const char *const escapes[] = {"\\\"", "\\\\", "\\n", "\\r", "\\t"};
    hivei_json_put(out, "\"");
    for (size_t at = 0; at < text.size;) {
        uint32_t character = 0;
        size_t length = hivei_utf8_next(text.data + at, text.size - at, &character);
        const char *found = (const char *)memchr(special, text.data[at], sizeof special);
        if (found) {
            hivei_json_put(out, escapes[found - special]);
        } else if (length == 0 || hivei_is_control(character)) {
            hivei_json_format(out, "\\u%04x", length ? (unsigned)character : 0xfffdU);
        } else {
            hive_write_raw(out, text.data + at, length);
        }
        at += HIVEI_MAX(length, 1);
    }
    hivei_json_put(out, "\"");
}

// In the current locale. %g drops trailing zeros, so the search starts at the number of digits
// that the type always keeps.
static hivei_text hivei_json_shortest(double value, bool narrow) {
    hivei_text number;
    for (int digits = narrow ? 6 : 15; digits <= 17; digits++) {
        snprintf(number.text, sizeof number.text, "%.*g", digits, value);
        double back = narrow ? (double)strtof(number.text, NULL) : strtod(number.text, NULL);
        if (hivei_load64(&back) == hivei_load64(&value)) {
            break;
        }
    }
    return number;
}

static void hivei_json_float(hive_writer *out, hive_reader *reader, const char *quote) {
    bool narrow = reader->data[reader->offset] == HIVEI_MSGPACK_FLOAT32;
    double value = hive_read_double(reader);
    if (!hivei_is_finite(value)) {
        uint64_t bits = hivei_load64(&value);
        hivei_json_format(out, "\"%s\"",
                          bits << 12   ? "NaN"
                          : bits >> 63 ? "-Infinity"
                                       : "Infinity");
        return;
    }
    // Whatever lies between the whole part and the fraction is the locale's decimal point.
    hivei_text number = hivei_json_shortest(value, narrow);
    int whole = (int)strspn(number.text, "-0123456789");
    const char *rest = number.text + whole;
    const char *point = *rest == '\0' ? ".0" : *rest == 'e' ? "" : ".";
    rest += strcspn(rest, "e0123456789");
    hivei_json_format(out, "%s%.*s%s%s%s", quote, whole, number.text, point, rest, quote);
}

// Prints nil, a boolean or a number between two of `quote`, or a string. False for anything else.
static bool hivei_json_scalar(hive_writer *out, hive_reader *reader, const char *quote) {
    switch (hive_read_type(reader)) {
    case HIVE_TYPE_NIL:
        hive_read_nil(reader);
        hivei_json_format(out, "%snull%s", quote, quote);
        return true;
    case HIVE_TYPE_BOOL:
        hivei_json_format(out, "%s%s%s", quote, hive_read_bool(reader) ? "true" : "false", quote);
        return true;
    case HIVE_TYPE_INT:
        hivei_json_format(out, "%s%lld%s", quote, (long long)hive_read_int(reader), quote);
        return true;
    case HIVE_TYPE_UINT:
        hivei_json_format(out, "%s%llu%s", quote, (unsigned long long)hive_read_uint(reader),
                          quote);
        return true;
    case HIVE_TYPE_FLOAT:
        hivei_json_float(out, reader, quote);
        return true;
    case HIVE_TYPE_STRING:
        hivei_json_string(out, hive_read_string(reader));
        return true;
    default:
        return false;
    }
}

// Binary, timestamp and ext, for which JSON has no form of its own.
static void hivei_json_tagged(hive_writer *out, hive_reader *reader, hive_type type) {
    if (type == HIVE_TYPE_BINARY) {
        hivei_json_hex(out, "{\"$binary\":\"", hive_read_binary(reader), "\"}");
    } else if (type == HIVE_TYPE_TIMESTAMP) {
        uint32_t nanoseconds = 0;
        long long seconds = hive_read_timestamp(reader, &nanoseconds);
        hivei_json_format(out, "{\"$timestamp\":%lld,\"nanoseconds\":%u}", seconds,
                          (unsigned)nanoseconds);
    } else {
        int8_t ext_type = 0;
        hive_bytes body = hive_read_ext(reader, &ext_type);
        hivei_json_format(out, "{\"$ext\":%d", ext_type);
        hivei_json_hex(out, ",\"data\":\"", body, "\"}");
    }
}

// A compound key is not printed as quoted JSON, since escapes would double at each level of keys.
static void hivei_json_key(hive_writer *out, hive_reader *reader) {
    if (!hivei_json_scalar(out, reader, "\"")) {
        hivei_json_hex(out, "\"0x", hive_read_raw(reader), "\"");
    }
    hivei_json_put(out, ":");
}

// NOLINTNEXTLINE(misc-no-recursion): hive_read_raw has checked the value, and so its depth
static void hivei_json_value(hive_writer *out, hive_reader *reader) {
    hive_type type = hive_read_type(reader);
    if (type == HIVE_TYPE_ARRAY || type == HIVE_TYPE_MAP) {
        bool map = type == HIVE_TYPE_MAP;
        size_t count = map ? hive_read_map(reader) : hive_read_array(reader);
        hivei_json_put(out, map ? "{" : "[");
        for (size_t i = 0; i < count; i++) {
            hivei_json_put(out, i ? "," : "");
            if (map) {
                hivei_json_key(out, reader);
            }
            hivei_json_value(out, reader);
        }
        hivei_json_put(out, map ? "}" : "]");
    } else if (!hivei_json_scalar(out, reader, "")) {
        hivei_json_tagged(out, reader, type);
    }
}

hive_status hive_read_json(hive_reader *reader, char *out, size_t capacity, size_t *length) {
    size_t start = reader->offset;
    hive_bytes encoding = hive_read_raw(reader);
    hive_writer text = hive_writer_make(out, capacity ? capacity - 1 : 0);
    if (reader->status == HIVE_OK) {
        hive_reader value = hive_reader_make(encoding.data, encoding.size);
        hivei_json_value(&text, &value);
    }
    if (text.status != HIVE_OK) {
        reader->offset = start;
    }
    if (out && capacity) {
        out[text.status == HIVE_OK ? text.size : 0] = '\0';
    }
    if (length) {
        *length = text.size;
    }
    return reader->status == HIVE_OK ? text.status : reader->status;
}

// >>sha2: SHA-256, SHA-512 (FIPS 180-4) and HMAC

// -- What the two hashes share --

typedef void hivei_sha2_compress(void *words, const uint8_t *blocks, size_t count);

// Cuts a stream into blocks, for a function that folds them into the hash's eight words.
typedef struct {
    hivei_sha2_compress *compress;
    size_t block_size;
    uint64_t size;
    uint8_t block[128];
} hivei_sha2_stream;

static void hivei_sha2_add(hivei_sha2_stream *stream, void *words, const void *data, size_t size) {
    if (size == 0) {
        return;
    }
    const uint8_t *bytes = (const uint8_t *)data;
    size_t held = (size_t)stream->size & (stream->block_size - 1);
    size_t room = stream->block_size - held;
    stream->size += size;
    if (size < room) {
        memcpy(stream->block + held, bytes, size);
        return;
    }
    if (held) {
        memcpy(stream->block + held, bytes, room);
        stream->compress(words, stream->block, 1);
        bytes += room;
        size -= room;
    }
    size_t tail = size % stream->block_size;
    if (size > tail) {
        stream->compress(words, bytes, size / stream->block_size);
    }
    memcpy(stream->block, bytes + size - tail, tail);
}

// A one bit, then zeros, and the length in bits in the last eighth of a block.
static void hivei_sha2_pad(hivei_sha2_stream *stream, void *words) {
    size_t held = (size_t)stream->size & (stream->block_size - 1);
    stream->block[held++] = 0x80;
    memset(stream->block + held, 0, stream->block_size - held);
    if (held > stream->block_size - stream->block_size / 8) {
        stream->compress(words, stream->block, 1);
        memset(stream->block, 0, stream->block_size);
    }
    hivei_store64(stream->block + stream->block_size - 8, __builtin_bswap64(stream->size * 8));
    stream->compress(words, stream->block, 1);
}

// The fractions of the square roots of the first 8 primes. SHA-256 takes the upper halves.
static const uint64_t hivei_sha2_initial[8] = {
    0x6a09e667f3bcc908, 0xbb67ae8584caa73b, 0x3c6ef372fe94f82b, 0xa54ff53a5f1d36f1,
    0x510e527fade682d1, 0x9b05688c2b3e6c1f, 0x1f83d9abfb41bd6b, 0x5be0cd19137e2179};

// -- SHA-256 --

typedef struct {
    uint32_t words[8];
    hivei_sha2_stream stream;
} hivei_sha256;

// The fractions of the cube roots of the first 64 primes.
static const uint32_t hivei_sha256_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

static inline uint32_t hivei_sha256_rotate(uint32_t word, int bits) {
    return word >> bits | word << (32 - bits);
}

static inline uint32_t hivei_sha256_sigma(uint32_t word, int first, int second) {
    return hivei_sha256_rotate(word, first) ^ hivei_sha256_rotate(word, second);
}

// The working variables stay where they are, and their names move: `a` is v[-round % 8].
static inline void hivei_sha256_round(uint32_t v[8], unsigned round, uint32_t input) {
    uint32_t a = v[(0 - round) % 8];
    uint32_t b = v[(1 - round) % 8];
    uint32_t c = v[(2 - round) % 8];
    uint32_t e = v[(4 - round) % 8];
    uint32_t f = v[(5 - round) % 8];
    uint32_t g = v[(6 - round) % 8];
    uint32_t sum = v[(7 - round) % 8] + input + (g ^ (e & (f ^ g)));
    sum += hivei_sha256_sigma(e, 6, 11) ^ hivei_sha256_rotate(e, 25);
    v[(3 - round) % 8] += sum;
    sum += hivei_sha256_sigma(a, 2, 13) ^ hivei_sha256_rotate(a, 22);
    v[(7 - round) % 8] = sum + (b ^ ((a ^ b) & (b ^ c)));
}

static void hivei_sha256_portable(void *state, const uint8_t *blocks, size_t count) {
    uint32_t *words = (uint32_t *)state;
    uint32_t w[64];
    for (; count > 0; count--, blocks += 64) {
        for (size_t i = 0; i < 16; i++) {
            w[i] = __builtin_bswap32(hivei_load32(blocks + 4 * i));
        }
        uint32_t v[8];
        memcpy(v, words, sizeof v);
        for (unsigned first = 0; first < 64; first += 8) {
#pragma GCC unroll 8
            for (unsigned round = 0; round < 8; round++) {
                unsigned i = first + round;
                if (first >= 16) {
                    w[i] = w[i - 16] + (hivei_sha256_sigma(w[i - 15], 7, 18) ^ w[i - 15] >> 3) +
                           w[i - 7] + (hivei_sha256_sigma(w[i - 2], 17, 19) ^ w[i - 2] >> 10);
                }
                hivei_sha256_round(v, round, w[i] + hivei_sha256_constants[i]);
            }
        }
        for (size_t i = 0; i < 8; i++) {
            words[i] += v[i];
        }
    }
    hivei_wipe(w, sizeof w);
}

#if defined(HIVEI_X86)
HIVEI_TARGET("sha,sse4.1")
static void hivei_sha256_hardware(void *state, const uint8_t *blocks, size_t count) {
    const __m128i big_endian = _mm_set_epi64x(0x0c0d0e0f08090a0b, 0x0405060700010203);
    const __m128i *constants = (const __m128i *)(const void *)hivei_sha256_constants;
    __m128i *words = (__m128i *)state;
    // The instructions want the words in another order. These names list the highest lane first.
    __m128i abcd = _mm_shuffle_epi32(_mm_loadu_si128(words), 0x1b);
    __m128i efgh = _mm_shuffle_epi32(_mm_loadu_si128(words + 1), 0x1b);
    __m128i abef = _mm_unpackhi_epi64(efgh, abcd);
    __m128i cdgh = _mm_unpacklo_epi64(efgh, abcd);
    for (; count > 0; count--, blocks += 64) {
        __m128i abef_before = abef;
        __m128i cdgh_before = cdgh;
        __m128i w[4];
#pragma GCC unroll 16
        for (size_t i = 0; i < 16; i++) {
            if (i < 4) {
                __m128i loaded = _mm_loadu_si128((const __m128i *)(const void *)blocks + i);
                w[i] = _mm_shuffle_epi8(loaded, big_endian);
            } else {
                __m128i sum = _mm_add_epi32(_mm_sha256msg1_epu32(w[i % 4], w[(i + 1) % 4]),
                                            _mm_alignr_epi8(w[(i + 3) % 4], w[(i + 2) % 4], 4));
                w[i % 4] = _mm_sha256msg2_epu32(sum, w[(i + 3) % 4]);
            }
            __m128i input = _mm_add_epi32(w[i % 4], _mm_loadu_si128(constants + i));
            cdgh = _mm_sha256rnds2_epu32(cdgh, abef, input);
            abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_shuffle_epi32(input, 0x0e));
        }
        abef = _mm_add_epi32(abef, abef_before);
        cdgh = _mm_add_epi32(cdgh, cdgh_before);
    }
    _mm_storeu_si128(words, _mm_shuffle_epi32(_mm_unpackhi_epi64(cdgh, abef), 0x1b));
    _mm_storeu_si128(words + 1, _mm_shuffle_epi32(_mm_unpacklo_epi64(cdgh, abef), 0x1b));
}
#elif defined(HIVEI_ARM)
// In assembly, because clang before 16 hides the intrinsics unless the whole build targets them.
static void hivei_sha256_hardware(void *state, const uint8_t *blocks, size_t count) {
    uint32_t *words = (uint32_t *)state;
    uint32x4_t abcd = vld1q_u32(words);
    uint32x4_t efgh = vld1q_u32(words + 4);
    for (; count > 0; count--, blocks += 64) {
        uint32x4_t abcd_before = abcd;
        uint32x4_t efgh_before = efgh;
        uint32x4_t w[4];
#pragma GCC unroll 16
        for (size_t i = 0; i < 16; i++) {
            if (i < 4) {
                w[i] = vreinterpretq_u32_u8(vrev32q_u8(vld1q_u8(blocks + 16 * i)));
            } else {
                __asm__(".arch_extension sha2\n"
                        "sha256su0 %0.4s, %1.4s\n"
                        "sha256su1 %0.4s, %2.4s, %3.4s"
                        : "+&w"(w[i % 4])
                        : "w"(w[(i + 1) % 4]), "w"(w[(i + 2) % 4]), "w"(w[(i + 3) % 4]));
            }
            uint32x4_t input = vaddq_u32(w[i % 4], vld1q_u32(hivei_sha256_constants + 4 * i));
            __asm__(".arch_extension sha2\n"
                    "sha256h %q0, %q1, %3.4s\n"
                    "sha256h2 %q1, %q2, %3.4s"
                    : "+&w"(abcd), "+&w"(efgh)
                    : "w"(abcd), "w"(input));
        }
        abcd = vaddq_u32(abcd, abcd_before);
        efgh = vaddq_u32(efgh, efgh_before);
    }
    vst1q_u32(words, abcd);
    vst1q_u32(words + 4, efgh);
}
#endif

static hivei_sha2_compress *hivei_sha256_pick(unsigned features) {
#if defined(HIVEI_X86) || defined(HIVEI_ARM)
    if (features & HIVEI_CPU_SHA256) {
        return hivei_sha256_hardware;
    }
#endif
    (void)features;
    return hivei_sha256_portable;
}

static void hivei_sha256_begin(hivei_sha256 *hash) {
    for (size_t i = 0; i < 8; i++) {
        hash->words[i] = (uint32_t)(hivei_sha2_initial[i] >> 32);
    }
    hash->stream.compress = hivei_sha256_pick(hivei_cpu_features());
    hash->stream.block_size = 64;
    hash->stream.size = 0;
}

static void hivei_sha256_add(hivei_sha256 *hash, const void *data, size_t size) {
    hivei_sha2_add(&hash->stream, hash->words, data, size);
}

// Wipes `hash`.
static void hivei_sha256_end(hivei_sha256 *hash, uint8_t digest[32]) {
    hivei_sha2_pad(&hash->stream, hash->words);
    for (size_t i = 0; i < 8; i++) {
        hivei_store32(digest + 4 * i, __builtin_bswap32(hash->words[i]));
    }
    hivei_wipe(hash, sizeof *hash);
}

// The hash of `head` followed by `tail`. `digest` may overlap either.
static void hivei_sha256_pair(uint8_t digest[32], hive_bytes head, hive_bytes tail) {
    hivei_sha256 hash;
    hivei_sha256_begin(&hash);
    hivei_sha256_add(&hash, head.data, head.size);
    hivei_sha256_add(&hash, tail.data, tail.size);
    hivei_sha256_end(&hash, digest);
}

void hive_sha256(uint8_t digest[32], const void *data, size_t size) {
    hivei_sha256_pair(digest, hivei_bytes(data, size), hivei_bytes(NULL, 0));
}

// Hashes the label's terminating zero too, so that different labels never give the same input.
static void hivei_sha256_labelled(uint8_t out[32], const char *label, const void *data,
                                  size_t size) {
    hivei_sha256_pair(out, hivei_bytes(label, strlen(label) + 1), hivei_bytes(data, size));
}

// HMAC-SHA-256 (RFC 2104). `out` may overlap `key` or `data`.
static void hivei_hmac(uint8_t out[32], const uint8_t key[32], const void *data, size_t size) {
    uint8_t pads[2][64];
    memset(pads[0], 0x36, 64);
    memset(pads[1], 0x5c, 64);
    for (size_t i = 0; i < 32; i++) {
        pads[0][i] ^= key[i];
        pads[1][i] ^= key[i];
    }
    hivei_sha256_pair(out, hivei_bytes(pads[0], 64), hivei_bytes(data, size));
    hivei_sha256_pair(out, hivei_bytes(pads[1], 64), hivei_bytes(out, 32));
    hivei_wipe(pads, sizeof pads);
}

// -- SHA-512 --

typedef struct {
    uint64_t words[8];
    hivei_sha2_stream stream;
} hivei_sha512;

// The fractions of the cube roots of the first 80 primes.
static const uint64_t hivei_sha512_constants[80] = {
    0x428a2f98d728ae22, 0x7137449123ef65cd, 0xb5c0fbcfec4d3b2f, 0xe9b5dba58189dbbc,
    0x3956c25bf348b538, 0x59f111f1b605d019, 0x923f82a4af194f9b, 0xab1c5ed5da6d8118,
    0xd807aa98a3030242, 0x12835b0145706fbe, 0x243185be4ee4b28c, 0x550c7dc3d5ffb4e2,
    0x72be5d74f27b896f, 0x80deb1fe3b1696b1, 0x9bdc06a725c71235, 0xc19bf174cf692694,
    0xe49b69c19ef14ad2, 0xefbe4786384f25e3, 0x0fc19dc68b8cd5b5, 0x240ca1cc77ac9c65,
    0x2de92c6f592b0275, 0x4a7484aa6ea6e483, 0x5cb0a9dcbd41fbd4, 0x76f988da831153b5,
    0x983e5152ee66dfab, 0xa831c66d2db43210, 0xb00327c898fb213f, 0xbf597fc7beef0ee4,
    0xc6e00bf33da88fc2, 0xd5a79147930aa725, 0x06ca6351e003826f, 0x142929670a0e6e70,
    0x27b70a8546d22ffc, 0x2e1b21385c26c926, 0x4d2c6dfc5ac42aed, 0x53380d139d95b3df,
    0x650a73548baf63de, 0x766a0abb3c77b2a8, 0x81c2c92e47edaee6, 0x92722c851482353b,
    0xa2bfe8a14cf10364, 0xa81a664bbc423001, 0xc24b8b70d0f89791, 0xc76c51a30654be30,
    0xd192e819d6ef5218, 0xd69906245565a910, 0xf40e35855771202a, 0x106aa07032bbd1b8,
    0x19a4c116b8d2d0c8, 0x1e376c085141ab53, 0x2748774cdf8eeb99, 0x34b0bcb5e19b48a8,
    0x391c0cb3c5c95a63, 0x4ed8aa4ae3418acb, 0x5b9cca4f7763e373, 0x682e6ff3d6b2b8a3,
    0x748f82ee5defb2fc, 0x78a5636f43172f60, 0x84c87814a1f0ab72, 0x8cc702081a6439ec,
    0x90befffa23631e28, 0xa4506cebde82bde9, 0xbef9a3f7b2c67915, 0xc67178f2e372532b,
    0xca273eceea26619c, 0xd186b8c721c0c207, 0xeada7dd6cde0eb1e, 0xf57d4f7fee6ed178,
    0x06f067aa72176fba, 0x0a637dc5a2c898a6, 0x113f9804bef90dae, 0x1b710b35131c471b,
    0x28db77f523047d84, 0x32caab7b40c72493, 0x3c9ebe0a15c9bebc, 0x431d67c49c100d4c,
    0x4cc5d4becb3e42b6, 0x597f299cfc657e2a, 0x5fcb6fab3ad6faec, 0x6c44198c4a475817};

static inline uint64_t hivei_sha512_rotate(uint64_t word, int bits) {
    return word >> bits | word << (64 - bits);
}

static inline uint64_t hivei_sha512_sigma(uint64_t word, int first, int second) {
    return hivei_sha512_rotate(word, first) ^ hivei_sha512_rotate(word, second);
}

static inline void hivei_sha512_round(uint64_t v[8], unsigned round, uint64_t input) {
    uint64_t a = v[(0 - round) % 8];
    uint64_t b = v[(1 - round) % 8];
    uint64_t c = v[(2 - round) % 8];
    uint64_t e = v[(4 - round) % 8];
    uint64_t f = v[(5 - round) % 8];
    uint64_t g = v[(6 - round) % 8];
    uint64_t sum = v[(7 - round) % 8] + input + (g ^ (e & (f ^ g)));
    sum += hivei_sha512_sigma(e, 14, 18) ^ hivei_sha512_rotate(e, 41);
    v[(3 - round) % 8] += sum;
    sum += hivei_sha512_sigma(a, 28, 34) ^ hivei_sha512_rotate(a, 39);
    v[(7 - round) % 8] = sum + (b ^ ((a ^ b) & (b ^ c)));
}

static void hivei_sha512_portable(void *state, const uint8_t *blocks, size_t count) {
    uint64_t *words = (uint64_t *)state;
    uint64_t w[80];
    for (; count > 0; count--, blocks += 128) {
        for (size_t i = 0; i < 16; i++) {
            w[i] = __builtin_bswap64(hivei_load64(blocks + 8 * i));
        }
        uint64_t v[8];
        memcpy(v, words, sizeof v);
        for (unsigned first = 0; first < 80; first += 8) {
#pragma GCC unroll 8
            for (unsigned round = 0; round < 8; round++) {
                unsigned i = first + round;
                if (first >= 16) {
                    w[i] = w[i - 16] + (hivei_sha512_sigma(w[i - 15], 1, 8) ^ w[i - 15] >> 7) +
                           w[i - 7] + (hivei_sha512_sigma(w[i - 2], 19, 61) ^ w[i - 2] >> 6);
                }
                hivei_sha512_round(v, round, w[i] + hivei_sha512_constants[i]);
            }
        }
        for (size_t i = 0; i < 8; i++) {
            words[i] += v[i];
        }
    }
    hivei_wipe(w, sizeof w);
}

static void hivei_sha512_begin(hivei_sha512 *hash) {
    memcpy(hash->words, hivei_sha2_initial, sizeof hash->words);
    hash->stream.compress = hivei_sha512_portable;
    hash->stream.block_size = 128;
    hash->stream.size = 0;
}

static void hivei_sha512_add(hivei_sha512 *hash, const void *data, size_t size) {
    hivei_sha2_add(&hash->stream, hash->words, data, size);
}

// Wipes `hash`.
static void hivei_sha512_end(hivei_sha512 *hash, uint8_t digest[64]) {
    hivei_sha2_pad(&hash->stream, hash->words);
    for (size_t i = 0; i < 8; i++) {
        hivei_store64(digest + 8 * i, __builtin_bswap64(hash->words[i]));
    }
    hivei_wipe(hash, sizeof *hash);
}

// >>curve25519: the field, the scalars and the points of Curve25519, and X25519 (RFC 7748)
//
// No branch and no address depends on a value, except in functions whose names end in _vartime.
// An output may be the same object as an input.

// -- 128-bit integers: all that differs on a 32-bit CPU --

#ifdef __SIZEOF_INT128__
__extension__ typedef unsigned __int128 hivei_wide;

static inline hivei_wide hivei_wide_product(uint64_t a, uint64_t b) {
    return (hivei_wide)a * b;
}

static inline hivei_wide hivei_wide_add(hivei_wide a, hivei_wide b) {
    return a + b;
}

static inline hivei_wide hivei_wide_of(uint64_t value) {
    return value;
}

// The 64 bits from bit `first` up, where `first` is at most 64.
static inline uint64_t hivei_wide_bits(hivei_wide a, int first) {
    return (uint64_t)(a >> first);
}
#else
typedef struct {
    uint64_t low, high;
} hivei_wide;

static hivei_wide hivei_wide_product(uint64_t a, uint64_t b) {
    uint64_t low = (a & UINT32_MAX) * (b & UINT32_MAX);
    uint64_t first = (a >> 32) * (b & UINT32_MAX) + (low >> 32);
    uint64_t second = (a & UINT32_MAX) * (b >> 32) + (first & UINT32_MAX);
    hivei_wide product = {second << 32 | (low & UINT32_MAX),
                          (a >> 32) * (b >> 32) + (first >> 32) + (second >> 32)};
    return product;
}

static hivei_wide hivei_wide_add(hivei_wide a, hivei_wide b) {
    hivei_wide sum = {a.low + b.low, a.high + b.high};
    sum.high += ((a.low & b.low) | ((a.low | b.low) & ~sum.low)) >> 63;
    return sum;
}

static hivei_wide hivei_wide_of(uint64_t value) {
    hivei_wide wide = {value, 0};
    return wide;
}

static uint64_t hivei_wide_bits(hivei_wide a, int first) {
    return first == 0 ? a.low : first == 64 ? a.high : a.low >> first | a.high << (64 - first);
}
#endif

// All ones if `bit` is 1. The barrier stops a compiler from turning its uses into branches.
static inline uint64_t hivei_curve_mask(uint64_t bit) {
    int32_t mask = -(int32_t)bit;
    __asm__("" : "+r"(mask));
    return (uint64_t)(int64_t)mask;
}

// -- The field of integers modulo p = 2^255 - 19 --

// Five limbs in base 2^51. Call a value *carried* if its limbs are at most a little over 2^51, and
// count sizes in those units: products have size 1, a sum adds the sizes, and a - b has the size
// of `a` plus 4. Factors must stay under 8, and what is subtracted under 4.
typedef struct {
    uint64_t limbs[5];
} hivei_field;

#define HIVEI_FIELD_MASK ((UINT64_C(1) << 51) - 1)

static const hivei_field hivei_field_zero = {{0, 0, 0, 0, 0}};
static const hivei_field hivei_field_one = {{1, 0, 0, 0, 0}};

// From 32 little-endian bytes, ignoring the top bit.
static void hivei_field_decode(hivei_field *out, const void *from) {
    const uint8_t *bytes = (const uint8_t *)from;
    out->limbs[0] = hivei_load64(bytes) & HIVEI_FIELD_MASK;
    out->limbs[1] = hivei_load64(bytes + 6) >> 3 & HIVEI_FIELD_MASK;
    out->limbs[2] = hivei_load64(bytes + 12) >> 6 & HIVEI_FIELD_MASK;
    out->limbs[3] = hivei_load64(bytes + 19) >> 1 & HIVEI_FIELD_MASK;
    out->limbs[4] = hivei_load64(bytes + 24) >> 12 & HIVEI_FIELD_MASK;
}

// Adds `carry` and cuts every limb to 51 bits. Returns how many times 2^255 that left out.
static uint64_t hivei_field_ripple(hivei_field *a, uint64_t carry) {
    for (size_t i = 0; i < 5; i++) {
        carry += a->limbs[i];
        a->limbs[i] = carry & HIVEI_FIELD_MASK;
        carry >>= 51;
    }
    return carry;
}

// The one encoding that is below p.
static void hivei_field_encode(uint8_t bytes[32], const hivei_field *a) {
    hivei_field value = *a;
    uint64_t folded = 19 * hivei_field_ripple(&value, 0);
    // What is left is below 2p, and reaches p exactly if 19 more would reach 2^255.
    hivei_field trial = value;
    hivei_field_ripple(&value, folded + 19 * hivei_field_ripple(&trial, folded + 19));
    for (size_t i = 0; i < 4; i++) {
        hivei_store64(bytes + 8 * i,
                      value.limbs[i] >> (13 * i) | value.limbs[i + 1] << (51 - 13 * i));
    }
}

static bool hivei_field_equal(const hivei_field *a, const hivei_field *b) {
    uint8_t bytes[2][32];
    hivei_field_encode(bytes[0], a);
    hivei_field_encode(bytes[1], b);
    return hivei_secrets_equal(bytes[0], bytes[1], 32);
}

static unsigned hivei_field_parity(const hivei_field *a) {
    uint8_t bytes[32];
    hivei_field_encode(bytes, a);
    return bytes[0] & 1U;
}

// Stores one limb from a general register. Left alone, compilers pair limbs in vector registers,
// and each paired load then stalls on the two separate stores that came just before it.
static inline void hivei_field_set(hivei_field *out, size_t index, uint64_t limb) {
#ifdef __SIZEOF_INT128__
    __asm__("" : "+r"(limb));
#endif
    out->limbs[index] = limb;
}

static inline void hivei_field_add(hivei_field *out, const hivei_field *a, const hivei_field *b) {
#pragma GCC unroll 5
    for (size_t i = 0; i < 5; i++) {
        hivei_field_set(out, i, a->limbs[i] + b->limbs[i]);
    }
}

// Adds 4p, so that no limb goes below zero.
static inline void hivei_field_subtract(hivei_field *out, const hivei_field *a,
                                        const hivei_field *b) {
#pragma GCC unroll 5
    for (size_t i = 0; i < 5; i++) {
        uint64_t four_p = 4 * (i == 0 ? HIVEI_FIELD_MASK - 18 : HIVEI_FIELD_MASK);
        hivei_field_set(out, i, a->limbs[i] + four_p - b->limbs[i]);
    }
}

static inline void hivei_field_swap_if(hivei_field *a, hivei_field *b, uint64_t bit) {
    uint64_t mask = hivei_curve_mask(bit);
#pragma GCC unroll 5
    for (size_t i = 0; i < 5; i++) {
        uint64_t difference = (a->limbs[i] ^ b->limbs[i]) & mask;
        hivei_field_set(a, i, a->limbs[i] ^ difference);
        hivei_field_set(b, i, b->limbs[i] ^ difference);
    }
}

// Turns the five columns of a product into a carried value.
__attribute__((always_inline)) static inline void hivei_field_carry(hivei_field *out,
                                                                    const hivei_wide columns[5]) {
    uint64_t limbs[5];
    uint64_t carry = 0;
#pragma GCC unroll 5
    for (size_t i = 0; i < 5; i++) {
        hivei_wide column = hivei_wide_add(columns[i], hivei_wide_of(carry));
        limbs[i] = hivei_wide_bits(column, 0) & HIVEI_FIELD_MASK;
        carry = hivei_wide_bits(column, 51);
    }
    limbs[0] += 19 * carry;
    limbs[1] += limbs[0] >> 51;
    limbs[0] &= HIVEI_FIELD_MASK;
#pragma GCC unroll 5
    for (size_t i = 0; i < 5; i++) {
        hivei_field_set(out, i, limbs[i]);
    }
}

// A term that passes the top column comes back at the bottom times 19, since 2^255 = 19.
static void hivei_field_multiply(hivei_field *out, const hivei_field *a, const hivei_field *b) {
    hivei_wide columns[5];
#pragma GCC unroll 5
    for (size_t column = 0; column < 5; column++) {
        hivei_wide sum = hivei_wide_product(a->limbs[0], b->limbs[column]);
#pragma GCC unroll 4
        for (size_t i = 1; i < 5; i++) {
            uint64_t factor = i <= column ? b->limbs[column - i] : 19 * b->limbs[column + 5 - i];
            sum = hivei_wide_add(sum, hivei_wide_product(a->limbs[i], factor));
        }
        columns[column] = sum;
    }
    hivei_field_carry(out, columns);
}

static inline hivei_wide hivei_field_dot(uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e,
                                         uint64_t f) {
    hivei_wide sum = hivei_wide_add(hivei_wide_product(a, b), hivei_wide_product(c, d));
    return hivei_wide_add(sum, hivei_wide_product(e, f));
}

static void hivei_field_square(hivei_field *out, const hivei_field *in) {
    const uint64_t *a = in->limbs;
    hivei_wide columns[5] = {hivei_field_dot(a[0], a[0], 2 * a[1], 19 * a[4], 2 * a[2], 19 * a[3]),
                             hivei_field_dot(2 * a[0], a[1], 2 * a[2], 19 * a[4], a[3], 19 * a[3]),
                             hivei_field_dot(2 * a[0], a[2], a[1], a[1], 2 * a[3], 19 * a[4]),
                             hivei_field_dot(2 * a[0], a[3], 2 * a[1], a[2], a[4], 19 * a[4]),
                             hivei_field_dot(2 * a[0], a[4], 2 * a[1], a[3], a[2], a[2])};
    hivei_field_carry(out, columns);
}

static void hivei_field_scale(hivei_field *out, const hivei_field *a, uint32_t factor) {
    hivei_wide columns[5];
#pragma GCC unroll 5
    for (size_t i = 0; i < 5; i++) {
        columns[i] = hivei_wide_product(a->limbs[i], factor);
    }
    hivei_field_carry(out, columns);
}

// a^(2^squarings) * factor
static void hivei_field_raise(hivei_field *out, const hivei_field *a, int squarings,
                              const hivei_field *factor) {
    hivei_field power;
    hivei_field_square(&power, a);
    for (int i = 1; i < squarings; i++) {
        hivei_field_square(&power, &power);
    }
    hivei_field_multiply(out, &power, factor);
}

// a^((p - 5) / 8), from which both inverses and square roots follow. The exponent is 250 one bits
// and then 01. Each step doubles a run of ones or adds one to it: 1, 2, 3, 6, 7, 14, ... 125, 250.
static void hivei_field_root_power(hivei_field *out, const hivei_field *a) {
    hivei_field power = *a;
    for (int shift = 7; shift > 0; shift--) {
        hivei_field_raise(&power, &power, 250 >> shift, &power);
        if (250 >> (shift - 1) & 1) {
            hivei_field_raise(&power, &power, 1, a);
        }
    }
    hivei_field_raise(out, &power, 2, a);
}

// a^(p - 2), which is 0 for 0.
static void hivei_field_invert(hivei_field *out, const hivei_field *a) {
    hivei_field power;
    hivei_field_root_power(&power, a);
    hivei_field_raise(&power, &power, 2, a);
    hivei_field_raise(out, &power, 1, a);
}

// -- Scalars: 256-bit integers, mostly modulo L, the prime order of the base point --

typedef struct {
    uint64_t words[4];
} hivei_scalar;

static const hivei_scalar hivei_scalar_order = {
    {0x5812631a5cf5d3ed, 0x14def9dea2f79cd6, 0x0000000000000000, 0x1000000000000000}};

// Adds the product of `a` and `b` to `sum`, which has a_count + b_count words. All but the first
// b_count of them start as zero.
static void hivei_scalar_accumulate(uint64_t *sum, const uint64_t *a, size_t a_count,
                                    const uint64_t *b, size_t b_count) {
    for (size_t i = 0; i < a_count; i++) {
        uint64_t carry = 0;
        for (size_t j = 0; j < b_count; j++) {
            hivei_wide carried = hivei_wide_add(hivei_wide_of(sum[i + j]), hivei_wide_of(carry));
            hivei_wide word = hivei_wide_add(hivei_wide_product(a[i], b[j]), carried);
            sum[i + j] = hivei_wide_bits(word, 0);
            carry = hivei_wide_bits(word, 64);
        }
        sum[i + b_count] = carry;
    }
}

// a + b modulo 2^256
static inline void hivei_scalar_add(hivei_scalar *out, const hivei_scalar *a,
                                    const hivei_scalar *b) {
    uint64_t carry = 0;
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; i++) {
        uint64_t x = a->words[i];
        uint64_t y = b->words[i];
        out->words[i] = x + y + carry;
        carry = ((x & y) | ((x | y) & ~out->words[i])) >> 63;
    }
}

// a - b modulo 2^256. Returns 1 if `a` is the smaller.
static inline uint64_t hivei_scalar_subtract(hivei_scalar *out, const hivei_scalar *a,
                                             const hivei_scalar *b) {
    uint64_t borrow = 0;
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; i++) {
        uint64_t x = a->words[i];
        uint64_t y = b->words[i];
        out->words[i] = x - y - borrow;
        borrow = ((~x & y) | ((~x | y) & out->words[i])) >> 63;
    }
    return borrow;
}

static bool hivei_scalar_is_below(const hivei_scalar *a, const hivei_scalar *b) {
    hivei_scalar difference;
    return hivei_scalar_subtract(&difference, a, b) != 0;
}

// A 512-bit integer modulo L, by Barrett's method. The estimated quotient is at most 1 too small.
static void hivei_scalar_reduce(hivei_scalar *out, const uint64_t value[8]) {
    static const uint64_t reciprocal[5] = {0xed9ce5a30a2c131b, 0x2106215d086329a7,
                                           0xffffffffffffffeb, 0xffffffffffffffff,
                                           0x000000000000000f}; // 2^512 / L
    struct {
        uint64_t estimate[13], multiple[8];
        hivei_scalar low, less;
    } work;
    memset(&work, 0, sizeof work);
    hivei_scalar_accumulate(work.estimate, reciprocal, 5, value, 8);
    hivei_scalar_accumulate(work.multiple, work.estimate + 8, 4, hivei_scalar_order.words, 4);
    memcpy(&work.low, value, 32);
    memcpy(&work.less, work.multiple, 32);
    hivei_scalar_subtract(&work.low, &work.low, &work.less);
    uint64_t keep =
        hivei_curve_mask(hivei_scalar_subtract(&work.less, &work.low, &hivei_scalar_order));
    for (size_t i = 0; i < 4; i++) {
        out->words[i] = (work.low.words[i] & keep) | (work.less.words[i] & ~keep);
    }
    hivei_wipe(&work, sizeof work);
}

// a * b + c modulo L
static void hivei_scalar_multiply_add(hivei_scalar *out, const hivei_scalar *a,
                                      const hivei_scalar *b, const hivei_scalar *c) {
    uint64_t sum[8] = HIVEI_ZERO;
    memcpy(sum, c, sizeof *c);
    hivei_scalar_accumulate(sum, a->words, 4, b->words, 4);
    hivei_scalar_reduce(out, sum);
    hivei_wipe(sum, sizeof sum);
}

// Makes a secret key of 32 random bytes: a multiple of 8 with 255 bits.
static void hivei_scalar_clamp(hivei_scalar *out, const uint8_t secret[32]) {
    memcpy(out, secret, sizeof *out);
    out->words[0] &= ~UINT64_C(7);
    out->words[3] = (out->words[3] & UINT64_MAX >> 1) | UINT64_C(1) << 62;
}

static inline unsigned hivei_scalar_bit(const hivei_scalar *a, size_t index) {
    return (unsigned)((const uint8_t *)a->words)[index / 8] >> index % 8 & 1U;
}

// -- Points of the Edwards curve y^2 - x^2 = 1 + d x^2 y^2, with the formulas of RFC 8032 --

// The point (x / z, y / z), with t = x y / z. Only addition reads t.
typedef struct {
    hivei_field x, y, z, t;
} hivei_point;

// A point made ready to be added to others: y + x, y - x and 2 d t.
typedef struct {
    hivei_field sum, difference, product;
} hivei_addend;

static const hivei_field hivei_curve_d = {
    {0x34dca135978a3, 0x1a8283b156ebd, 0x5e7a26001c029, 0x739c663a03cbb, 0x52036cee2b6ff}};

static hivei_point hivei_point_neutral(void) {
    hivei_point point = {hivei_field_zero, hivei_field_one, hivei_field_one, hivei_field_zero};
    return point;
}

static void hivei_addend_of(hivei_addend *out, const hivei_point *point) {
    hivei_field_add(&out->sum, &point->y, &point->x);
    hivei_field_subtract(&out->difference, &point->y, &point->x);
    hivei_field_add(&out->product, &point->t, &point->t);
    hivei_field_multiply(&out->product, &out->product, &hivei_curve_d);
}

static void hivei_addend_negate_if(hivei_addend *addend, uint64_t bit) {
    hivei_field negated;
    hivei_field_subtract(&negated, &hivei_field_zero, &addend->product);
    hivei_field_swap_if(&addend->product, &negated, bit);
    hivei_field_swap_if(&addend->sum, &addend->difference, bit);
}

// `z` is the addend's z, or NULL if that is 1.
static void hivei_point_add(hivei_point *point, const hivei_addend *addend, const hivei_field *z) {
    hivei_field a;
    hivei_field b;
    hivei_field c;
    hivei_field d;
    hivei_field e;
    hivei_field f;
    hivei_field g;
    hivei_field h;
    hivei_field_subtract(&a, &point->y, &point->x);
    hivei_field_add(&b, &point->y, &point->x);
    hivei_field_multiply(&a, &a, &addend->difference);
    hivei_field_multiply(&b, &b, &addend->sum);
    hivei_field_multiply(&c, &point->t, &addend->product);
    hivei_field_add(&d, &point->z, &point->z);
    if (z) {
        hivei_field_multiply(&d, &d, z);
    }
    hivei_field_subtract(&e, &b, &a);
    hivei_field_add(&h, &b, &a);
    hivei_field_subtract(&f, &d, &c);
    hivei_field_add(&g, &d, &c);
    hivei_field_multiply(&point->x, &e, &f);
    hivei_field_multiply(&point->y, &g, &h);
    hivei_field_multiply(&point->z, &f, &g);
    hivei_field_multiply(&point->t, &e, &h);
}

// Leaves t stale unless an addition follows.
static void hivei_point_double(hivei_point *point, bool addition_follows) {
    hivei_field xx;
    hivei_field yy;
    hivei_field e;
    hivei_field f;
    hivei_field g;
    hivei_field h;
    hivei_field_add(&e, &point->x, &point->y);
    hivei_field_square(&xx, &point->x);
    hivei_field_square(&yy, &point->y);
    hivei_field_square(&e, &e);
    hivei_field_square(&f, &point->z);
    hivei_field_add(&h, &xx, &yy);
    hivei_field_subtract(&g, &yy, &xx);
    hivei_field_subtract(&e, &e, &h);
    hivei_field_add(&f, &f, &f);
    hivei_field_add(&f, &f, &xx);
    hivei_field_subtract(&f, &f, &yy);
    hivei_field_multiply(&point->y, &g, &h);
    hivei_field_multiply(&point->x, &e, &f);
    hivei_field_multiply(&point->z, &f, &g);
    if (addition_follows) {
        hivei_field_multiply(&point->t, &e, &h);
    }
}

// y, with the parity of x in the top bit.
static void hivei_point_encode(uint8_t bytes[32], const hivei_point *point) {
    hivei_field inverse;
    hivei_field x;
    hivei_field y;
    hivei_field_invert(&inverse, &point->z);
    hivei_field_multiply(&x, &point->x, &inverse);
    hivei_field_multiply(&y, &point->y, &inverse);
    hivei_field_encode(bytes, &y);
    bytes[31] |= (uint8_t)(hivei_field_parity(&x) << 7);
}

// Finds an x with v x^2 = u, if there is one. The candidate u (u v)^((p - 5) / 8)
// is either right, or off by a factor of the square root of -1.
static bool hivei_field_root_of_ratio_vartime(hivei_field *x, const hivei_field *u,
                                              const hivei_field *v) {
    static const hivei_field root_of_minus_one = {
        {0x61b274a0ea0b0, 0x0d5a5fc8f189d, 0x7ef5e9cbd0c60, 0x78595a6804c9e, 0x2b8324804fc1d}};
    hivei_field check;
    hivei_field_multiply(x, u, v);
    hivei_field_root_power(x, x);
    hivei_field_multiply(x, x, u);
    hivei_field_raise(&check, x, 1, v);
    if (hivei_field_equal(&check, u)) {
        return true;
    }
    hivei_field_multiply(x, x, &root_of_minus_one);
    hivei_field_raise(&check, x, 1, v);
    return hivei_field_equal(&check, u);
}

// Accepts exactly the strings that hivei_point_encode writes.
static bool hivei_point_decode_vartime(hivei_point *point, const uint8_t bytes[32]) {
    hivei_field u;
    hivei_field v;
    hivei_field_decode(&point->y, bytes);
    hivei_field_square(&u, &point->y);
    hivei_field_multiply(&v, &u, &hivei_curve_d);
    hivei_field_subtract(&u, &u, &hivei_field_one);
    hivei_field_add(&v, &v, &hivei_field_one);
    if (!hivei_field_root_of_ratio_vartime(&point->x, &u, &v)) {
        return false;
    }
    if (hivei_field_parity(&point->x) != bytes[31] >> 7U) {
        hivei_field_subtract(&point->x, &hivei_field_zero, &point->x);
        hivei_field_scale(&point->x, &point->x, 1); // back to size 1
    }
    point->z = hivei_field_one;
    hivei_field_multiply(&point->t, &point->x, &point->y);
    uint8_t canonical[32];
    hivei_field_encode(canonical, &point->y);
    canonical[31] |= (uint8_t)(hivei_field_parity(&point->x) << 7);
    return memcmp(canonical, bytes, 32) == 0;
}

// -- Multiples of the base point B, by a signed comb (Hamburg, 2012) --
//
// A scalar is written as 255 digits of +1 or -1, in 15 rows of 17 columns. Each of 3 combs covers 5
// rows, and reads a column's 5 digits in one look-up. A product takes 51 additions and 16
// doublings.

enum {
    HIVEI_COMB_COUNT = 3,
    HIVEI_COMB_TEETH = 5,
    HIVEI_COMB_COLUMNS = 17,
    HIVEI_COMB_ENTRIES = 1 << (HIVEI_COMB_TEETH - 1)
};

// Entry i of comb c is the sum over the teeth j of +-2^(17 (5 c + j)) B, with + where bit j of
// 16 + i is set. Each is an addend with z = 1, a field to a line. A test computes them afresh.
// clang-format off
static const uint64_t hivei_comb_table[HIVEI_COMB_COUNT * HIVEI_COMB_ENTRIES][12] = {
    {0x462fdc5f0bb8c165, 0xe224d73be86679ac, 0xa92a67c3a189e988, 0x05e0fd30bc2922cd,
     0x84f09ea49dbbf7ff, 0x67680a06b4fbc095, 0xc6e6b467eb4de446, 0x2461a874ce67fcf3,
     0x6f85db1dfad8fcc9, 0x4839360592536a5c, 0x2cdfbd18627de460, 0x0134ae9ea5987368},
    {0x2403d4df86a8537b, 0x4a0f9035718ca0d0, 0xcb4ecfd21004d139, 0x03ffca24c8043dcd,
     0x2bcd8ddf92f97c7f, 0xa187a8672532373a, 0x28fa28da4b770918, 0x05bb514a846ff2b3,
     0x4560524613bdbb11, 0x216bc7c69fae128e, 0x63030a31abdefdc5, 0x0804a9a208e261dd},
    {0xb952d36dda9ca39f, 0xea97b14413671b5c, 0xdafddfadf9e4b833, 0x2bcf2fa123c5c3a3,
     0x9410d1ee2e1483c0, 0xc3a22ba9bd9c38ec, 0x1ffa643a54b1e31f, 0x6c790ac44ed9c1f5,
     0xf7d23eb33d0f6c9e, 0x73bae2c650819050, 0xf5a7f0d0b804b37d, 0x59f7f5b93a9e1b24},
    {0x868710b6debe3fc1, 0x8894f0ac5968f3c6, 0x5f6f319a5fd4e789, 0x2c0391d95b54a74f,
     0x3ad369118ef91570, 0xbb83aaeda7f59615, 0xa31e1ab68a98ea3f, 0x731f7ec8b680c9be,
     0x16c5c59f104c3bab, 0x4c1446b0620ec733, 0x5d51ce8787a28c80, 0x49bc7738dc1f7a41},
    {0x5dff884078af7c52, 0xb29ca6276d778a09, 0x9b94b22df08e8218, 0x02a4940963cd1596,
     0xff99cde73d1d7b96, 0x2045b4c1cc325f2a, 0x8904cd6e38bfa339, 0x0ff1e2caf7d8e1f9,
     0x538fc442af384f8e, 0xa52f813e27518f65, 0x2e29a0501876d568, 0x0f5ca931b4b3cb02},
    {0xdcf3b06d4288a2c8, 0x877d91b830851c02, 0x70526575af6d7565, 0x45b5b9694fe97f8a,
     0xe37e56fc56239c21, 0x2bda32b1783b819b, 0x670bb270b86120dd, 0x3c5aecfc3ade42e9,
     0xd8160225797817ab, 0x2ebd9c031a770fd6, 0x9103d11f52b72f26, 0x21017b2d2fc4fdd6},
    {0xee003dc474cc7eb2, 0x282564a1712add1c, 0xf06435ed4b398cc3, 0x33d9e76ecfb8ee95,
     0xdad459304f87ddc5, 0x64c7b16c778f4c4c, 0xa03e8a10d7c04ba6, 0x6d1fdb94e985b6a3,
     0x27abc8564e26c3ac, 0x1440446c97239f5e, 0x89d75f532c2c6e1d, 0x72cee8de195cbdaa},
    {0xf1e306a144900dbb, 0x1f96bf0311a56fa5, 0x38f4bf0cb166dec7, 0x3b99067738218fca,
     0x463c36a349e33792, 0xabe0792f7c367095, 0x321bead8d4c244df, 0x33aa2256cb7dca41,
     0xe21498cc91e35769, 0x129a068bc5b9a9f6, 0x95c305d42f3947fc, 0x731aa57288fe2022},
    {0x9f9c9f6967d8dc11, 0x6e570e4b2db5c4dc, 0x9f9b226c05e21770, 0x489c64292eddde6a,
     0x23a61a811827fb66, 0x1f491b879403c5d9, 0xca33a145dc69bdf0, 0x00aca5e2e779e000,
     0x4ef71df2709ad2b5, 0x071ff567618c27f3, 0x9a5b4c05961a18c4, 0x04ee578d6a1b1cce},
    {0x99a4c3f816b073e3, 0xaebae7228539c9be, 0x0741d25dab52a443, 0x3fe9c347307cd3ff,
     0x5eafe93fe0d3b923, 0x7acdfe8e966ae0cc, 0x5778b8532556377f, 0x264c16223603d33d,
     0xb8f0b0e3db8a5cf8, 0xbb295f4a3a658228, 0xf73419a80a39a251, 0x29bb9bfd0764f741},
    {0xfdf73f4d07ed51ba, 0x6ce14433cc05a454, 0xf82f6bf3cd5710ce, 0x0c4ecee6ca1a15cf,
     0x948728f51e7513ca, 0x7abd581608755efd, 0xbcee440f80629950, 0x4ab72f93343142f9,
     0x95523a2451a369a1, 0x79695471e4e098e1, 0x0aa490c238d3028c, 0x6f0674df62972e3d},
    {0x0ddaf1de5ea53703, 0x19df82ba755a684f, 0x3e75b2e58877ed7b, 0x7cb8a5d301e7cdc6,
     0x4df85a0a308623fa, 0x4065da521ec023d5, 0x33f24e5c8fb7537c, 0x3198b4477bff2565,
     0xd12f677345d05cc8, 0xc6879df3521c7818, 0x834b26e03a89400b, 0x7bd31c1df2a95f9e},
    {0x2ef0abfb0c42495a, 0x838393dc81694844, 0xd3ab0c09be1a1fdb, 0x1ed357255a21148b,
     0x455dcee027cf87fd, 0xb40faed03af02496, 0x826cde1a3d36e3cf, 0x18ad052a97202f10,
     0x3c1d56c8369d4d3c, 0xc17e00edbc47012f, 0x8a23fdda5509ec1c, 0x6a638b889db5f469},
    {0x19f8a0bee9e52a52, 0x60cab5d3f4b2722a, 0x7daf1236d0fe2698, 0x7d521e781c0a6e3b,
     0x3ebb5405c71ae3eb, 0xa5091b0978b311bb, 0x3ba5cb77bee2af9d, 0x1e8972f4e06a4fc9,
     0x02a5233ebed1f7aa, 0x0cdca7a02a48b09c, 0x87df2ae57cdc9e84, 0x798777d65cc511fa},
    {0x639a58e6fda13b17, 0xb74fd4c739ca86c4, 0xd83241becfcc8260, 0x0e11393d292f13bf,
     0x3cad66cdd46666d7, 0x9f1f74d8f4757408, 0x807a5cf231cbf71c, 0x5504072a88e28a7d,
     0xdc44db8bc50336eb, 0xba22b87b7364eb80, 0x39c5deaa577cea1c, 0x02044658007afcba},
    {0xdc2694a5236c3088, 0x02e69db80005019f, 0xe0f26821ce1f8b0e, 0x76f8947b0ada04f3,
     0xc1ca05a7c59a0abf, 0xe0b174ad71a6cda0, 0x8656ecc7ca38911d, 0x249a7b2760fbf61d,
     0x71f470a9699e2662, 0x5029b657f5851e9e, 0xd291f6ce25177b19, 0x789cd1d0f3cf4f81},
    {0x4e44981d00c52a92, 0xb9cb2a196cdcaf5e, 0xa441507ecfd6f636, 0x0295e295277387b6,
     0xdf726e88035af1ea, 0xf158f601543be84d, 0x356ba3b5acd7cfba, 0x2a5714da1e048772,
     0x98e7a5a4703e76fa, 0x64283c056d746a72, 0xa98caff068d58bcf, 0x53208aa5101f1694},
    {0x39045af54fe51fab, 0x383938aba6a36246, 0xc8f341c84a4c8a04, 0x6eacc64fbd5585c6,
     0x71f9d5fa18fc5b93, 0x7102acfcbda7b793, 0x32fdb72ecbc601df, 0x4358641b419172b8,
     0x7492f16b57c59ec5, 0xa98e51e823414c08, 0x62f20bceac4158cc, 0x009b5d05dec1db2e},
    {0xeb7a7c96539c7011, 0x75c1007b30a6bb6c, 0xcedbb407e43d5ece, 0x407b70e8d3183e84,
     0x80fb6d6a9412d13e, 0x190588c048f9e4fc, 0x884a2233c824d565, 0x774121b9b70e5e5d,
     0x874d00a7dc8ddf8d, 0x57a5f07f02130ad6, 0xfed7dc5cc1abe6ae, 0x773a7fc5bbb99480},
    {0xa310e559fdc9f0d0, 0xc763f28162651fa2, 0xf91ae28549f331e6, 0x77da98f1ecb0490c,
     0xf13779ad3a56542d, 0x864a15d71c8c9477, 0x6cd06bd2fee4edc2, 0x12dce0a663e7f072,
     0x1903715ccab82853, 0xc331f57a9c4b86ef, 0x3bf10b4f2dd0f750, 0x7f71522ce1733d0d},
    {0x1b46d4141e15fc0d, 0x23f931352757cad3, 0x5019a2d071dd41cf, 0x3e0e4697c22d7e35,
     0xc1ec21ba872c9b87, 0x01d7774a59067b4c, 0xa9d31f816bd8f05b, 0x0d1f16a9b42818b5,
     0x89b7d6810f06e794, 0x269a7809943eab40, 0xfb3608bd4c28dc9a, 0x6c8768ed925ae256},
    {0xf679fb052f9d760a, 0x37401d994e5d012b, 0x035ac1dc50b4a904, 0x76cb1104082a7566,
     0x2906aed638ac58df, 0x1cbb3c4a08f0c7df, 0xdbc4dfa8890ded5e, 0x1ca693da3c5de80f,
     0xb749275cdc35fa02, 0xcbe6728a0306ea55, 0x0eaf36a84e06ede5, 0x0ca19f4354ff8c9f},
    {0xf1b4e476b10e2682, 0xa7b828ab3dd16f66, 0xd12b2ef149bce58f, 0x09fd255a129dc4ba,
     0x7803e4c4dc68cbe2, 0xa7928da79c76fc40, 0xfb5fa756304f5b3f, 0x25f4824f0b363178,
     0xbbeef81e8b905a2c, 0xb45d384f446f85dd, 0xad6845bb50c8c225, 0x7b85c4fe42d99dc1},
    {0x5f65141047a54eb4, 0xd89bc76da2d43ec3, 0xe04669022b1162dd, 0x6c94214148583868,
     0x86d8ca4369f71a53, 0xe5379198d9276410, 0x4cd44878ff70f9e5, 0x4212cb98d34142e3,
     0xe29e79356a5757b7, 0xffd88bf253e89443, 0x1a38db6f382e440d, 0x69f371ed3e2183fe},
    {0x64d982dfd3f15176, 0x0edf1f6e26912767, 0x0d8e595b02a8a925, 0x0fdb1513a0d0fdbf,
     0x623478496a8e862d, 0xba5796c79ffbe55d, 0x6fa338523ad55e9d, 0x45bc7b009ad4cc74,
     0x12e575f936ac64b9, 0x63cfe16b8972a36f, 0x9182bb40c15c7269, 0x1bb6a1611f5587aa},
    {0x36aa3d18977b039e, 0x6721e955bd28e0b3, 0xdf8407e8a81f71dd, 0x2090a0891cad9168,
     0xefd791a58b889b70, 0x7da199d15dedc874, 0x2e293a37b4f7db41, 0x371620d8b763a417,
     0xd0a6fcadc948d8f1, 0x96a12e395e00ac07, 0x84258236c7b34e77, 0x2fae90a19f42ccb8},
    {0x6bfba97aa65277b2, 0x0e02ca366e9ce1a7, 0x28f73db6aaa176be, 0x37d25a09b785af49,
     0x800f32944a9666ee, 0x1d8ec0da57ebd940, 0xa828fcede34ebfae, 0x513aa13cf3933899,
     0x3efb453c09da314e, 0x998c15849b72d64b, 0x305bae31d1761102, 0x1c4a7af6f23df0b8},
    {0xb19ce4d83610122b, 0xe72cea94bf98c651, 0x98dd0df34a4631f2, 0x1c54aa9020bc8b42,
     0x4ffa932b4fade3bf, 0x0baeb15c6f392109, 0x64abbc62362c9438, 0x700fe9bb70b74401,
     0xf69b0080ae1b0c47, 0x5f2da0cb5188d4fc, 0x44d31b8457976cf6, 0x6b87ae2fff9e28e5},
    {0x88e33e3c5bc45647, 0x7a0c768082e63a3d, 0xc55d6662f2704360, 0x5d942822fb83155d,
     0xa7af48e428fb3609, 0x4000aaf06b2c5246, 0x6531f01f2862457b, 0x3a3f95ef6449eec7,
     0x806f15826a14dcfe, 0x4f982ebe2f275d3a, 0x455c6133c105b805, 0x694eccd466ef6671},
    {0xc430182e3b7ab97e, 0x13dc341e348bb9db, 0x7a45dd13111030f6, 0x7950a82e886cfd88,
     0xdd322f5b51d4ff72, 0x193857212ffefb8b, 0x4462ad33cafcc183, 0x3a4bbdc94ac77f62,
     0x8d515dac8f1bc4ab, 0x65532499e3b4e73f, 0x83eb10108e72d4a2, 0x66c2c65693b29fc1},
    {0xa6b1998d3fca6c07, 0x49072ea2a8d2e7b8, 0x440329b0fa230e7f, 0x4e5a62d8dd1ec808,
     0xb28ca205f6406dba, 0xed01d5cf9fdcfb02, 0xb8bed9b866f94ee1, 0x6e5b0fd399e50f84,
     0x6b6bd69d0f09494f, 0xe892b495e6680a55, 0x1c738c07888e27ab, 0x394ce6fbb9b97e7e},
    {0x4eb34e0d7636159d, 0x2383b616157fd490, 0x1b496a2ece758a0c, 0x3cc68bc9dacc9f17,
     0x63fe8a467d5dc1d6, 0x5c178165dfb8b5da, 0x34f78418f5629e4d, 0x62971c53421fefbb,
     0x96064aca7e7bd498, 0x2ee61d144cc946a2, 0xdf2c4f0993412efe, 0x50cdf46cde2b3f0c},
    {0x867fd96b4a58ab01, 0x70e9477fefbfb53a, 0xf444759a4acd0660, 0x7d2b9e29ce4cce04,
     0x53e1712cfeb3742d, 0x174775154a48cf15, 0x28b214586481e544, 0x4c2b4fe74c5217ce,
     0x1e957ebf3cd9ac40, 0x723a2e678b907fed, 0x2d6ac121844fd198, 0x430cf915b08ed0fa},
    {0xab6c0026f0d0e926, 0xe8344a27d5271e1b, 0x103419b2852f5418, 0x6efc32e2e636f273,
     0xcbcddeb9d4a74fa5, 0x40f7b312149fbb32, 0x3009260fda41c4e8, 0x0d1a6dd5d1cb7454,
     0x992ed07e9b3d3746, 0xf07bf0784e25d448, 0xa655ad5b450ccd82, 0x563343f850a8ef4b},
    {0x0ea1d88bc9605f14, 0x888a7943507ed9d1, 0x92d8bebb75245dc7, 0x2cee53d7f4d98db1,
     0x6ff7d8451adb4b32, 0xd4913f1f32077ebe, 0xeaed9d3f0884b902, 0x547a2ddb4bf8d82c,
     0x309fe357c1b7811e, 0xcab1a97d30286715, 0xda702e7d48e30615, 0x2cc2170aded04c12},
    {0x8765c1050bef88b6, 0xc664eef08d1deeca, 0x6e03b12c069e890f, 0x09d47cb8d29bd4fa,
     0x488885151499e07c, 0x4f4076f657dbe363, 0xa463a1fc61e34699, 0x29c762dc61799a19,
     0xd3368a59ff2b74b1, 0xd8d76a0741340e3e, 0x6920ce9c5867548b, 0x1360104489ac15d5},
    {0x6e451f3ca0c1baf6, 0x44d3a47001b89cc1, 0x81d86974f5bb9c1d, 0x7a16b9f222a6bd5d,
     0xb69368759f3113f0, 0xf132f52b2eef9bc6, 0xd3e8044628a3bec5, 0x449549ee781d3e38,
     0x381890c15f67647e, 0x7af87179534c5b24, 0xaa9dfab29ff86866, 0x79fc7250f584b17a},
    {0x351fdf1147f148b5, 0xb8c9ae729f5356a5, 0x709244280bdc6f26, 0x73e46cbdf5ebab2a,
     0xefa51ea175fcd7e2, 0x8e368efd8466831e, 0x3c3e0a5fd7758aa0, 0x2fe0607600bd299f,
     0xc679f0e4a2d630fa, 0x00ac77476daa7d14, 0x8c624bd9d416da27, 0x6f27f6ec0a89660d},
    {0xb7a1f8cc056f1212, 0xeb4f14b46201f012, 0xdafb349ccbdf1f9a, 0x0551496afc6e3b2d,
     0x8d60e37f5644f1fa, 0x40412ac39323eccd, 0xdec863a36e3cacd1, 0x1347e895ecb209db,
     0x7dc9e053a6d4b287, 0xcf78d4c1ccd485b2, 0xb2f9ff6f8ef04bf1, 0x486532ba5e826708},
    {0x5673584ba798189a, 0x4cabfaf3f30aad64, 0x1a7f59820ebd096f, 0x025f513b947c1f83,
     0xf3aa9744cbea4f0b, 0x446a84fd9c6a4f2b, 0xddda2af18155dc6c, 0x65976d0fbc2cbd69,
     0x53f8ba276344b729, 0x7ccb4d70e9312355, 0x5e96bb7593f94531, 0x775baed0e4d6d4c9},
    {0x6f0873fe7fa3aebe, 0xbfd06c8f04f8df0a, 0xa1351cf136358f8c, 0x10e77e054574ebf9,
     0x9810010014dee798, 0x2835ec3d3adf2b2f, 0x0b3ea27fd0b97905, 0x13cb99ad8c57af62,
     0x9013fc33e86e4ea5, 0x08658c5e2b66bee0, 0x1e98dfe336915f60, 0x4e0cff0f9b834271},
    {0x3adbb0909394b85a, 0x4cf066d8380b0992, 0x4015a7e27df3fbc3, 0x0db1a39fb0043854,
     0xaca8bd9df2aec38a, 0x32204acc7fc7a2c7, 0x4a8b7a99c8c97235, 0x1ab322b365e77ae4,
     0x30d3e7bd373523ee, 0x1376f7cdbc25244a, 0xb5b36092b0bbf8d3, 0x4ee4883741d80cfd},
    {0xd0e2904c05d0bace, 0x483bc9b7a4fd33fb, 0x523dad68db62d094, 0x0f9b52104ff1b8ad,
     0x01616a4132fe4be5, 0x200c0df024c8f73d, 0x6b1fc9f5c4f64cad, 0x54d32f7326f07e4f,
     0xa6e945376fe0b060, 0x00beae7ac91cf4c1, 0xa71ada164bfdf774, 0x44d20f93a3470d4c},
    {0x21a15fc1f7cb78b4, 0x53b06e0a2cbbad76, 0x3e07760b5333fe03, 0x12b5a11f9496e95d,
     0xd972b6315244a83b, 0xe7d4a68d4722aad2, 0x21cf9ed50cab9e1b, 0x7c46f635770adb18,
     0x182fa12d7fde8c85, 0x70ade2b65e7ecf85, 0x8cddca77095b665a, 0x553e5b7fe10fdd55},
    {0x007960e979f78945, 0xee4e2e3df4873ca3, 0xb4552ef013807276, 0x16868e033c164272,
     0x6e0ff7c1740195ab, 0x13c85a0cf6edb6a0, 0xdd609335196f04d1, 0x4f5da0ec5615207b,
     0x7a72ece75eba5652, 0xbfc62f327bd07a30, 0x015d4b97a7d64cd6, 0x4ee99dffd681c27b},
    {0xfa406571509ab054, 0x4b934f1d0b875ff7, 0x02be86d64345dde3, 0x5bd84d08d6263082,
     0xf8ddbe797ce5786f, 0xccd13cbb0fe438d2, 0x3005fdcf6b16f92f, 0x1de8184ef5546ed6,
     0x17637a54022df678, 0x0b060af7f25ea51e, 0x9cd5a71ed2c90e1a, 0x381564e39764cea1},
    {0x22bc2d5d27ae2247, 0x66e074f438e167a8, 0xec0813d6942a157a, 0x10a7321277160d24,
     0xe2b2ba5ebde6dcec, 0xefa58261f1408acc, 0x9bd409e61b957f69, 0x4a55ab46eca19f5f,
     0x0c1d3910204470bd, 0x945c5072e80e4f23, 0xbb717024a7cb14d6, 0x04a6fa11bdd46577},
    {0xf93db5cb78dc5d48, 0x391ae589b0a1ef0a, 0x7323820e5a7e0b1f, 0x62b0886863b12ebb,
     0xab1cf7c91bf358df, 0x2dafe91ae7f7846f, 0x9a9eb039bd7b669a, 0x3ee0f166fd99f7e2,
     0xb31bf72de35040c4, 0xf21125a9c5fb635b, 0xd64815e2cacd0e33, 0x6d86440e5c51d025},
};
// clang-format on

// Sets a bit for each digit +1. Such digits add up to an odd number, so an even scalar gains L
// first.
static void hivei_comb_digits(hivei_scalar *digits, const hivei_scalar *scalar) {
    uint64_t sum[8] = HIVEI_ZERO;
    memcpy(sum, scalar, sizeof *scalar);
    hivei_scalar_reduce(digits, sum);
    memcpy(sum, digits, sizeof *digits);
    uint64_t is_even = ~sum[0] & 1;
    hivei_scalar_accumulate(sum, &is_even, 1, hivei_scalar_order.words, 4);
    for (size_t i = 0; i < 4; i++) {
        digits->words[i] = sum[i] >> 1 | sum[i + 1] << 63;
    }
    digits->words[3] |= UINT64_C(1) << 62;
    hivei_wipe(sum, sizeof sum);
}

// Copies the entry at `index` out of one comb's table.
typedef void hivei_comb_fetch(uint64_t entry[12], const uint64_t (*table)[12], unsigned index);

// Reads every entry, so that the cache doesn't show which one was wanted.
static void hivei_comb_scan(uint64_t entry[12], const uint64_t (*table)[12], unsigned index) {
    uint64_t found[12] = HIVEI_ZERO;
    for (unsigned i = 0; i < HIVEI_COMB_ENTRIES; i++) {
        uint64_t mask = hivei_curve_mask(((i ^ index) - 1) >> 31);
#pragma GCC unroll 12
        for (size_t j = 0; j < 12; j++) {
            found[j] |= table[i][j] & mask;
        }
    }
    memcpy(entry, found, sizeof found);
}

static void hivei_comb_index_vartime(uint64_t entry[12], const uint64_t (*table)[12],
                                     unsigned index) {
    memcpy(entry, table[index], sizeof *table);
}

static void hivei_comb_add_column(hivei_point *point, const hivei_scalar *digits, size_t column,
                                  hivei_comb_fetch *fetch) {
    uint64_t entry[12];
    hivei_addend addend;
    for (size_t comb = 0; comb < HIVEI_COMB_COUNT; comb++) {
        unsigned teeth = 0;
        for (size_t tooth = 0; tooth < HIVEI_COMB_TEETH; tooth++) {
            size_t row = comb * HIVEI_COMB_TEETH + tooth;
            teeth |= hivei_scalar_bit(digits, row * HIVEI_COMB_COLUMNS + column) << tooth;
        }
        // The table holds the half whose last digit is +1. The other half are their negatives.
        unsigned negative = (teeth >> (HIVEI_COMB_TEETH - 1)) ^ 1;
        unsigned index = (teeth ^ (0 - negative)) & (HIVEI_COMB_ENTRIES - 1);
        fetch(entry, hivei_comb_table + comb * HIVEI_COMB_ENTRIES, index);
        hivei_field_decode(&addend.sum, entry);
        hivei_field_decode(&addend.difference, entry + 4);
        hivei_field_decode(&addend.product, entry + 8);
        hivei_addend_negate_if(&addend, negative);
        hivei_point_add(point, &addend, NULL);
    }
    hivei_wipe(entry, sizeof entry);
    hivei_wipe(&addend, sizeof addend);
}

static void hivei_point_of_scalar(hivei_point *point, const hivei_scalar *scalar) {
    hivei_scalar digits;
    hivei_comb_digits(&digits, scalar);
    *point = hivei_point_neutral();
    for (size_t column = HIVEI_COMB_COLUMNS; column-- > 0;) {
        hivei_comb_add_column(point, &digits, column, hivei_comb_scan);
        if (column > 0) {
            hivei_point_double(point, true);
        }
    }
    hivei_wipe(&digits, sizeof digits);
}

// -- X25519 --

// Two points of the Montgomery curve, each as the fraction x / z, whose difference is `base`.
typedef struct {
    hivei_field base, x2, z2, x3, z3;
} hivei_x25519_ladder;

// Doubles the first point, and replaces the second with the sum of the two.
static void hivei_x25519_step(hivei_x25519_ladder *ladder) {
    hivei_field a;
    hivei_field b;
    hivei_field c;
    hivei_field d;
    hivei_field e;
    hivei_field_add(&a, &ladder->x2, &ladder->z2);
    hivei_field_subtract(&b, &ladder->x2, &ladder->z2);
    hivei_field_add(&c, &ladder->x3, &ladder->z3);
    hivei_field_subtract(&d, &ladder->x3, &ladder->z3);
    hivei_field_multiply(&d, &d, &a);
    hivei_field_multiply(&c, &c, &b);
    hivei_field_square(&a, &a);
    hivei_field_square(&b, &b);
    hivei_field_add(&ladder->x3, &d, &c);
    hivei_field_subtract(&ladder->z3, &d, &c);
    hivei_field_subtract(&e, &a, &b);
    hivei_field_square(&ladder->z3, &ladder->z3);
    hivei_field_scale(&ladder->z2, &e, 121665);
    hivei_field_square(&ladder->x3, &ladder->x3);
    hivei_field_add(&ladder->z2, &ladder->z2, &a);
    hivei_field_multiply(&ladder->x2, &a, &b);
    hivei_field_multiply(&ladder->z2, &ladder->z2, &e);
    hivei_field_multiply(&ladder->z3, &ladder->z3, &ladder->base);
}

// Writes x / z, and overwrites both.
static void hivei_x25519_encode(uint8_t bytes[32], hivei_field *x, hivei_field *z) {
    hivei_field_invert(z, z);
    hivei_field_multiply(x, x, z);
    hivei_field_encode(bytes, x);
}

// False if `shared` is all zeros: the peer sent a point of small order, and knows the result.
static bool hivei_x25519(uint8_t shared[32], const uint8_t secret[32],
                         const uint8_t their_public[32]) {
    hivei_scalar scalar;
    hivei_scalar_clamp(&scalar, secret);
    hivei_field base;
    hivei_field_decode(&base, their_public);
    hivei_x25519_ladder ladder = {base, hivei_field_one, hivei_field_zero, base, hivei_field_one};
    // The last bit is 0, so the points end in their own places.
    for (size_t i = 255; i-- > 0;) {
        unsigned swap = hivei_scalar_bit(&scalar, i) ^ hivei_scalar_bit(&scalar, i + 1);
        hivei_field_swap_if(&ladder.x2, &ladder.x3, swap);
        hivei_field_swap_if(&ladder.z2, &ladder.z3, swap);
        hivei_x25519_step(&ladder);
    }
    hivei_x25519_encode(shared, &ladder.x2, &ladder.z2);
    hivei_wipe(&scalar, sizeof scalar);
    hivei_wipe(&ladder, sizeof ladder);
    return !hivei_secrets_equal(shared, &hivei_field_zero, 32);
}

// Works on the Edwards curve, which has the table, and maps the result by u = (1 + y) / (1 - y).
static void hivei_x25519_public(uint8_t public_key[32], const uint8_t secret[32]) {
    hivei_scalar scalar;
    hivei_point point;
    hivei_scalar_clamp(&scalar, secret);
    hivei_point_of_scalar(&point, &scalar);
    hivei_field_add(&point.x, &point.z, &point.y);
    hivei_field_subtract(&point.z, &point.z, &point.y);
    hivei_x25519_encode(public_key, &point.x, &point.z);
    hivei_wipe(&scalar, sizeof scalar);
    hivei_wipe(&point, sizeof point);
}

// >>ed25519: signatures (RFC 8032)

// SHA-512 of `head` and then `message`, modulo L.
static void hivei_ed25519_hash(hivei_scalar *out, hive_bytes head, hive_bytes message) {
    hivei_sha512 hash;
    uint64_t digest[8];
    hivei_sha512_begin(&hash);
    hivei_sha512_add(&hash, head.data, head.size);
    hivei_sha512_add(&hash, message.data, message.size);
    hivei_sha512_end(&hash, (uint8_t *)digest);
    hivei_scalar_reduce(out, digest);
    hivei_wipe(digest, sizeof digest);
}

static void hivei_ed25519_challenge(hivei_scalar *out, const uint8_t commitment[32],
                                    const hive_id *id, hive_bytes message) {
    uint8_t head[64];
    memcpy(head, commitment, 32);
    memcpy(head + 32, id->bytes, 32);
    hivei_ed25519_hash(out, hivei_bytes(head, sizeof head), message);
}

// -- Signing --

// What a seed expands to: the secret scalar, and the key from which nonces are derived.
typedef struct {
    hivei_scalar scalar;
    uint8_t prefix[32];
} hivei_ed25519_secret;

static void hivei_ed25519_expand(hivei_ed25519_secret *secret, const uint8_t seed[32]) {
    hivei_sha512 hash;
    uint8_t digest[64];
    hivei_sha512_begin(&hash);
    hivei_sha512_add(&hash, seed, 32);
    hivei_sha512_end(&hash, digest);
    hivei_scalar_clamp(&secret->scalar, digest);
    memcpy(secret->prefix, digest + 32, 32);
    hivei_wipe(digest, sizeof digest);
}

static void hivei_ed25519_public(uint8_t bytes[32], const hivei_scalar *scalar) {
    hivei_point point;
    hivei_point_of_scalar(&point, scalar);
    hivei_point_encode(bytes, &point);
    hivei_wipe(&point, sizeof point);
}

void hive_identity_from_seed(hive_identity *identity, const uint8_t seed[32]) {
    hivei_ed25519_secret secret;
    hivei_ed25519_expand(&secret, seed);
    memmove(identity->seed, seed, 32);
    hivei_ed25519_public(identity->id.bytes, &secret.scalar);
    hivei_wipe(&secret, sizeof secret);
}

void hive_sign(uint8_t signature[64], const hive_identity *identity, const void *message,
               size_t size) {
    hivei_ed25519_secret secret;
    hivei_scalar nonce;
    hivei_scalar response;
    uint8_t commitment[32];
    hivei_ed25519_expand(&secret, identity->seed);
    hivei_ed25519_hash(&nonce, hivei_bytes(secret.prefix, 32), hivei_bytes(message, size));
    hivei_ed25519_public(commitment, &nonce);
    hivei_ed25519_challenge(&response, commitment, &identity->id, hivei_bytes(message, size));
    hivei_scalar_multiply_add(&response, &response, &secret.scalar, &nonce);
    memcpy(signature, commitment, 32);
    memcpy(signature + 32, &response, 32);
    hivei_wipe(&secret, sizeof secret);
    hivei_wipe(&nonce, sizeof nonce);
}

// -- Verifying --
//
// Most of the cost of S B - R - k A is in the 253 doublings for k. Written as a fraction u / v
// modulo L, k needs only 127 bits above and below, and (v S) B - v R - u A takes half as many
// (Antipa et al., 2005). Once the cofactor is cleared, either sum is zero only if the other is.

enum {
    HIVEI_ED25519_HALF_BITS = 126,
    HIVEI_ED25519_DIGITS = 128,
    HIVEI_ED25519_WINDOW = 4,
    HIVEI_ED25519_MULTIPLES = 1 << (HIVEI_ED25519_WINDOW - 2)
};

typedef struct {
    int sign;
    hivei_scalar numerator, denominator;
} hivei_ed25519_fraction;

static int hivei_ed25519_length_vartime(const hivei_scalar *a) {
    for (int i = 3; i >= 0; i--) {
        if (a->words[i]) {
            return 64 * (i + 1) - __builtin_clzll(a->words[i]);
        }
    }
    return 0;
}

// a * 2^bits, where `bits` is below 128.
static inline hivei_scalar hivei_ed25519_shift_vartime(hivei_scalar a, int bits) {
    if (bits >= 64) {
        hivei_scalar moved = {{0, a.words[0], a.words[1], a.words[2]}};
        a = moved;
        bits -= 64;
    }
#pragma GCC unroll 3
    for (size_t i = 3; i > 0; i--) {
        a.words[i] = a.words[i] << bits | a.words[i - 1] >> 1 >> (63 - bits);
    }
    a.words[0] <<= bits;
    return a;
}

// Euclid's algorithm on L and k, stopped halfway. Both fractions always equal k, with opposite
// signs, and their cross products add up to L, which keeps the denominators below 2^127. Each step
// takes at least a quarter off the larger numerator.
static hivei_ed25519_fraction hivei_ed25519_shorten_vartime(const hivei_scalar *k) {
    hivei_ed25519_fraction pair[2] = {{-1, hivei_scalar_order, {{0, 0, 0, 0}}},
                                      {1, *k, {{1, 0, 0, 0}}}};
    for (;;) {
        bool swapped = hivei_scalar_is_below(&pair[0].numerator, &pair[1].numerator);
        hivei_ed25519_fraction *large = &pair[swapped];
        const hivei_ed25519_fraction *small = &pair[!swapped];
        int length = hivei_ed25519_length_vartime(&small->numerator);
        if (length <= HIVEI_ED25519_HALF_BITS) {
            return *small;
        }
        int bits = HIVEI_MAX(hivei_ed25519_length_vartime(&large->numerator) - length - 1, 0);
        hivei_scalar part = hivei_ed25519_shift_vartime(small->numerator, bits);
        hivei_scalar_subtract(&large->numerator, &large->numerator, &part);
        part = hivei_ed25519_shift_vartime(small->denominator, bits);
        hivei_scalar_add(&large->denominator, &large->denominator, &part);
    }
}

// One point and its factor, as signed odd digits with at least 3 zeros between any two.
typedef struct {
    int digits[HIVEI_ED25519_DIGITS];
    hivei_addend multiples[HIVEI_ED25519_MULTIPLES]; // 1, 3, 5 and 7 times the point
    hivei_field z[HIVEI_ED25519_MULTIPLES];
} hivei_ed25519_term;

// `factor` is below 2^127.
static void hivei_ed25519_recode_vartime(int *digits, const hivei_scalar *factor, int sign) {
    memset(digits, 0, HIVEI_ED25519_DIGITS * sizeof *digits);
    unsigned carry = 0;
    for (size_t i = 0; i < HIVEI_ED25519_DIGITS;) {
        unsigned bits = hivei_load32((const uint8_t *)factor + i / 8) >> i % 8;
        unsigned window = (bits & ((1U << HIVEI_ED25519_WINDOW) - 1)) + carry;
        if (window & 1) {
            carry = window >> (HIVEI_ED25519_WINDOW - 1);
            digits[i] = sign * ((int)window - (int)(carry << HIVEI_ED25519_WINDOW));
            i += HIVEI_ED25519_WINDOW;
        } else {
            i++;
        }
    }
}

static void hivei_ed25519_term_vartime(hivei_ed25519_term *term, const hivei_point *point,
                                       const hivei_scalar *factor, int sign) {
    hivei_ed25519_recode_vartime(term->digits, factor, sign);
    hivei_point twice = *point;
    hivei_addend step;
    hivei_point_double(&twice, true);
    hivei_addend_of(&step, &twice);
    hivei_point multiple = *point;
    for (size_t i = 0; i < HIVEI_ED25519_MULTIPLES; i++) {
        if (i > 0) {
            hivei_point_add(&multiple, &step, &twice.z);
        }
        hivei_addend_of(&term->multiples[i], &multiple);
        term->z[i] = multiple.z;
    }
}

static void hivei_ed25519_add_digit_vartime(hivei_point *sum, const hivei_ed25519_term *term,
                                            size_t position) {
    int digit = term->digits[position];
    if (digit != 0) {
        hivei_addend addend = term->multiples[abs(digit) / 2];
        hivei_addend_negate_if(&addend, digit < 0);
        hivei_point_add(sum, &addend, &term->z[abs(digit) / 2]);
    }
}

// base_factor B plus the two terms, on one shared chain of doublings.
static hivei_point hivei_ed25519_sum_vartime(const hivei_scalar *base_factor,
                                             const hivei_ed25519_term terms[2]) {
    hivei_scalar comb_digits;
    hivei_comb_digits(&comb_digits, base_factor);
    hivei_point sum = hivei_point_neutral();
    for (size_t i = HIVEI_ED25519_DIGITS; i-- > 0;) {
        bool in_comb = i < HIVEI_COMB_COLUMNS;
        hivei_point_double(&sum, in_comb || terms[0].digits[i] || terms[1].digits[i]);
        hivei_ed25519_add_digit_vartime(&sum, &terms[0], i);
        hivei_ed25519_add_digit_vartime(&sum, &terms[1], i);
        if (in_comb) {
            hivei_comb_add_column(&sum, &comb_digits, i, hivei_comb_index_vartime);
        }
    }
    return sum;
}

// Whether 8 times the point is neutral. The points with x = 0 are those of order 1 and 2.
static bool hivei_ed25519_has_small_order(hivei_point point) {
    hivei_point_double(&point, false);
    hivei_point_double(&point, false);
    return hivei_field_equal(&point.x, &hivei_field_zero);
}

bool hive_verify(const uint8_t signature[64], const hive_id *id, const void *message, size_t size) {
    hivei_scalar response;
    hivei_scalar challenge;
    hivei_point key;
    hivei_point commitment;
    memcpy(&response, signature + 32, 32);
    if (!hivei_scalar_is_below(&response, &hivei_scalar_order) ||
        !hivei_point_decode_vartime(&key, id->bytes) || hivei_ed25519_has_small_order(key) ||
        !hivei_point_decode_vartime(&commitment, signature)) {
        return false;
    }
    hivei_ed25519_challenge(&challenge, signature, id, hivei_bytes(message, size));
    hivei_ed25519_fraction fraction = hivei_ed25519_shorten_vartime(&challenge);
    hivei_ed25519_term terms[2];
    hivei_ed25519_term_vartime(&terms[0], &commitment, &fraction.denominator, -1);
    hivei_ed25519_term_vartime(&terms[1], &key, &fraction.numerator, -fraction.sign);
    hivei_scalar zero = HIVEI_ZERO;
    hivei_scalar_multiply_add(&response, &response, &fraction.denominator, &zero);
    return hivei_ed25519_has_small_order(hivei_ed25519_sum_vartime(&response, terms));
}

// >>chacha: the ChaCha20 stream cipher and the Poly1305 authenticator (RFC 8439)
//
// Each has one body, which works on as many blocks at once as a register has lanes. A path is that
// body over these few primitives, for plain integers or for vectors of 128, 256 or 512 bits:
//
//   words, limbs     a register as 32-bit lanes, and as 64-bit lanes
//   rotate           turns every word left
//   zip              interleaves the words of two registers
//   unzip            parts two registers of 16-byte blocks into low and high halves; lane 2i gets
//                    block i of the first register, and lane 2i + 1 block i of the second
//   times            multiplies the low 32 bits of every limb

// Arrays of registers stay in registers only if the loops over them are unrolled.
#ifdef __clang__
#define HIVEI_UNROLLED _Pragma("unroll") for
#else
#define HIVEI_UNROLLED _Pragma("GCC unroll 16") for
#endif

enum {
    HIVEI_CHACHA_BLOCK = 64,
    HIVEI_CHACHA_MAX_BATCH = 16 * HIVEI_CHACHA_BLOCK,
    HIVEI_POLY_BLOCK = 16,
    HIVEI_POLY_MAX_LANES = 8,
    HIVEI_POLY_LIMB_MASK = (1 << 26) - 1
};

// A number modulo 2^130 - 5, as five limbs of about 26 bits.
typedef struct {
    uint64_t limbs[5];
} hivei_poly_number;

// -- Primitives --

typedef uint32_t hivei_chacha32_words;
typedef uint64_t hivei_chacha32_limbs;

static inline uint32_t hivei_chacha32_rotate(uint32_t x, int bits) {
    return x << bits | x >> (32 - bits);
}

static inline void hivei_chacha32_zip(uint32_t a, uint32_t b, uint32_t out[2]) {
    out[0] = a;
    out[1] = b;
}

static inline void hivei_chacha32_unzip(uint64_t a, uint64_t b, uint64_t out[2]) {
    out[0] = a;
    out[1] = b;
}

static inline uint64_t hivei_chacha32_times(uint64_t a, uint64_t b) {
    return (uint64_t)(uint32_t)a * (uint32_t)b;
}

#if defined(HIVEI_X86)
typedef uint32_t hivei_chacha128_words __attribute__((vector_size(16)));
typedef uint64_t hivei_chacha128_limbs __attribute__((vector_size(16)));

static inline hivei_chacha128_words hivei_chacha128_rotate(hivei_chacha128_words x, int bits) {
    return x << bits | x >> (32 - bits);
}

static inline void hivei_chacha128_zip(hivei_chacha128_words a, hivei_chacha128_words b,
                                       hivei_chacha128_words out[2]) {
    out[0] = (hivei_chacha128_words)_mm_unpacklo_epi32((__m128i)a, (__m128i)b);
    out[1] = (hivei_chacha128_words)_mm_unpackhi_epi32((__m128i)a, (__m128i)b);
}

static inline void hivei_chacha128_unzip(hivei_chacha128_limbs a, hivei_chacha128_limbs b,
                                         hivei_chacha128_limbs out[2]) {
    out[0] = (hivei_chacha128_limbs)_mm_unpacklo_epi64((__m128i)a, (__m128i)b);
    out[1] = (hivei_chacha128_limbs)_mm_unpackhi_epi64((__m128i)a, (__m128i)b);
}

static inline hivei_chacha128_limbs hivei_chacha128_times(hivei_chacha128_limbs a,
                                                          hivei_chacha128_limbs b) {
    return (hivei_chacha128_limbs)_mm_mul_epu32((__m128i)a, (__m128i)b);
}

#define HIVEI_CHACHA256 HIVEI_TARGET("avx2")
typedef uint32_t hivei_chacha256_words __attribute__((vector_size(32)));
typedef uint64_t hivei_chacha256_limbs __attribute__((vector_size(32)));

// A turn by whole bytes is one shuffle, where any other takes three instructions.
HIVEI_CHACHA256
static inline hivei_chacha256_words hivei_chacha256_rotate(hivei_chacha256_words x, int bits) {
    hivei_chacha256_words order = {0x03020100, 0x07060504, 0x0b0a0908, 0x0f0e0d0c,
                                   0x03020100, 0x07060504, 0x0b0a0908, 0x0f0e0d0c};
    if (bits % 8) {
        return x << bits | x >> (32 - bits);
    }
    order = order << bits | order >> (32 - bits);
    return (hivei_chacha256_words)_mm256_shuffle_epi8((__m256i)x, (__m256i)order);
}

HIVEI_CHACHA256
static inline void hivei_chacha256_zip(hivei_chacha256_words a, hivei_chacha256_words b,
                                       hivei_chacha256_words out[2]) {
    __m256i low = _mm256_unpacklo_epi32((__m256i)a, (__m256i)b);
    __m256i high = _mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
    out[0] = (hivei_chacha256_words)_mm256_permute2x128_si256(low, high, 0x20);
    out[1] = (hivei_chacha256_words)_mm256_permute2x128_si256(low, high, 0x31);
}

HIVEI_CHACHA256
static inline void hivei_chacha256_unzip(hivei_chacha256_limbs a, hivei_chacha256_limbs b,
                                         hivei_chacha256_limbs out[2]) {
    out[0] = (hivei_chacha256_limbs)_mm256_unpacklo_epi64((__m256i)a, (__m256i)b);
    out[1] = (hivei_chacha256_limbs)_mm256_unpackhi_epi64((__m256i)a, (__m256i)b);
}

HIVEI_CHACHA256
static inline hivei_chacha256_limbs hivei_chacha256_times(hivei_chacha256_limbs a,
                                                          hivei_chacha256_limbs b) {
    return (hivei_chacha256_limbs)_mm256_mul_epu32((__m256i)a, (__m256i)b);
}

#define HIVEI_CHACHA512 HIVEI_TARGET("avx512f")
typedef uint32_t hivei_chacha512_words __attribute__((vector_size(64)));
typedef uint64_t hivei_chacha512_limbs __attribute__((vector_size(64)));

HIVEI_CHACHA512
static inline hivei_chacha512_words hivei_chacha512_rotate(hivei_chacha512_words x, int bits) {
    return x << bits | x >> (32 - bits);
}

HIVEI_CHACHA512
static inline void hivei_chacha512_zip(hivei_chacha512_words a, hivei_chacha512_words b,
                                       hivei_chacha512_words out[2]) {
    hivei_chacha512_words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    hivei_chacha512_words high = low + 8;
    out[0] = (hivei_chacha512_words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)low, (__m512i)b);
    out[1] =
        (hivei_chacha512_words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)high, (__m512i)b);
}

// The forms with a full mask are the same instructions, and g++ 12 warns of the plain ones.
HIVEI_CHACHA512
static inline void hivei_chacha512_unzip(hivei_chacha512_limbs a, hivei_chacha512_limbs b,
                                         hivei_chacha512_limbs out[2]) {
    out[0] = (hivei_chacha512_limbs)_mm512_maskz_unpacklo_epi64(0xff, (__m512i)a, (__m512i)b);
    out[1] = (hivei_chacha512_limbs)_mm512_maskz_unpackhi_epi64(0xff, (__m512i)a, (__m512i)b);
}

HIVEI_CHACHA512
static inline hivei_chacha512_limbs hivei_chacha512_times(hivei_chacha512_limbs a,
                                                          hivei_chacha512_limbs b) {
    return (hivei_chacha512_limbs)_mm512_maskz_mul_epu32(0xff, (__m512i)a, (__m512i)b);
}
#elif defined(HIVEI_ARM)
typedef uint32x4_t hivei_chacha128_words;
typedef uint64x2_t hivei_chacha128_limbs;

static inline uint32x4_t hivei_chacha128_rotate(uint32x4_t x, int bits) {
    switch (bits) {
    case 16:
        return vreinterpretq_u32_u16(vrev32q_u16(vreinterpretq_u16_u32(x)));
    case 12:
        return vsriq_n_u32(x << 12, x, 20);
    case 8:
        return vsriq_n_u32(x << 8, x, 24);
    default:
        return vsriq_n_u32(x << 7, x, 25);
    }
}

static inline void hivei_chacha128_zip(uint32x4_t a, uint32x4_t b, uint32x4_t out[2]) {
    out[0] = vzip1q_u32(a, b);
    out[1] = vzip2q_u32(a, b);
}

static inline void hivei_chacha128_unzip(uint64x2_t a, uint64x2_t b, uint64x2_t out[2]) {
    out[0] = vuzp1q_u64(a, b);
    out[1] = vuzp2q_u64(a, b);
}

static inline uint64x2_t hivei_chacha128_times(uint64x2_t a, uint64x2_t b) {
    return vmull_u32(vmovn_u64(a), vmovn_u64(b));
}
#endif

// -- The bodies --

// NOLINTBEGIN(bugprone-macro-parentheses): `target` is an attribute
// clang-format off
#define HIVEI_CHACHA_BODY(path, target)                                                            \
    /* Four quarter rounds: down the columns, or with a `slant` of 1 along the diagonals. */       \
    target __attribute__((always_inline))                                                          \
    static inline void path##_round(path##_words x[16], int slant) {                               \
        HIVEI_UNROLLED (int half = 0; half < 2; half++) {                                          \
            HIVEI_UNROLLED (int a = 0; a < 4; a++) {                                               \
                int b = 4 + (a + slant) % 4;                                                       \
                int c = 8 + (a + 2 * slant) % 4;                                                   \
                int d = 12 + (a + 3 * slant) % 4;                                                  \
                x[a] += x[b];                                                                      \
                x[d] = path##_rotate(x[d] ^ x[a], half ? 8 : 16);                                  \
                x[c] += x[d];                                                                      \
                x[b] = path##_rotate(x[b] ^ x[c], half ? 7 : 12);                                  \
            }                                                                                      \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    /* XORs one batch of key stream, a block to a lane, onto `in`. */                              \
    target static void path##_batch(const uint32_t state[16], const uint8_t *in, uint8_t *out) {   \
        static const uint32_t steps[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};  \
        const path##_words zero = HIVEI_ZERO;                                                      \
        path##_words lane;                                                                         \
        path##_words x[16];                                                                        \
        memcpy(&lane, steps, sizeof lane);                                                         \
        HIVEI_UNROLLED (int i = 0; i < 16; i++) {                                                  \
            x[i] = (i == 12 ? lane : zero) + state[i];                                             \
        }                                                                                          \
        for (int round = 0; round < 20; round += 2) {                                              \
            path##_round(x, 0);                                                                    \
            path##_round(x, 1);                                                                    \
        }                                                                                          \
        HIVEI_UNROLLED (int i = 0; i < 16; i++) {                                                  \
            x[i] += (i == 12 ? lane : zero) + state[i];                                            \
        }                                                                                          \
        /* Four perfect shuffles bring each block's sixteen words together. */                     \
        HIVEI_UNROLLED (int shuffle = 0; shuffle < 4; shuffle++) {                                 \
            path##_words zipped[16];                                                               \
            HIVEI_UNROLLED (size_t i = 0; i < 8; i++) {                                            \
                path##_zip(x[i], x[i + 8], zipped + 2 * i);                                        \
            }                                                                                      \
            HIVEI_UNROLLED (int i = 0; i < 16; i++) {                                              \
                x[i] = zipped[i];                                                                  \
            }                                                                                      \
        }                                                                                          \
        HIVEI_UNROLLED (size_t i = 0; i < 16; i++) {                                               \
            path##_words text;                                                                     \
            memcpy(&text, in + i * sizeof text, sizeof text);                                      \
            text ^= x[i];                                                                          \
            memcpy(out + i * sizeof text, &text, sizeof text);                                     \
        }                                                                                          \
    }

#define HIVEI_POLY_BODY(path, target)                                                              \
    /* x *= factor. Limbs below 2^30 and 2^27 give limbs of at most 2^26 + 2^12. */                \
    target __attribute__((always_inline))                                                          \
    static inline void path##_multiply(path##_limbs x[5], const path##_limbs factor[5]) {          \
        static const int carries[7] = {0, 3, 1, 4, 2, 0, 3}; /* two chains, side by side */        \
        const path##_limbs zero = HIVEI_ZERO;                                                      \
        path##_limbs product[5];                                                                   \
        HIVEI_UNROLLED (int i = 0; i < 5; i++) {                                                   \
            product[i] = zero;                                                                     \
            HIVEI_UNROLLED (int j = 0; j < 5; j++) {                                               \
                path##_limbs limb = factor[(5 + i - j) % 5];                                       \
                product[i] += path##_times(x[j], j > i ? limb + (limb << 2) : limb);               \
            }                                                                                      \
        }                                                                                          \
        HIVEI_UNROLLED (int step = 0; step < 7; step++) {                                          \
            int i = carries[step];                                                                 \
            path##_limbs carry = product[i] >> 26;                                                 \
            product[i] &= (uint64_t)HIVEI_POLY_LIMB_MASK;                                          \
            product[(i + 1) % 5] += i == 4 ? carry + (carry << 2) : carry;                         \
        }                                                                                          \
        HIVEI_UNROLLED (int i = 0; i < 5; i++) {                                                   \
            x[i] = product[i];                                                                     \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    /* Adds a block to each lane of x, with `top` as its bit 128. */                               \
    target __attribute__((always_inline))                                                          \
    static inline void path##_add(path##_limbs x[5], const uint8_t *blocks, uint64_t top) {        \
        const uint64_t mask = HIVEI_POLY_LIMB_MASK;                                                \
        path##_limbs halves[2];                                                                    \
        memcpy(&halves[0], blocks, sizeof *halves);                                                \
        memcpy(&halves[1], blocks + sizeof *halves, sizeof *halves);                               \
        path##_unzip(halves[0], halves[1], halves);                                                \
        x[0] += halves[0] & mask;                                                                  \
        x[1] += halves[0] >> 26 & mask;                                                            \
        x[2] += (halves[0] >> 52 | halves[1] << 12) & mask;                                        \
        x[3] += halves[1] >> 14 & mask;                                                            \
        x[4] += halves[1] >> 40 | top << 24;                                                       \
    }                                                                                              \
                                                                                                   \
    /* Horner's rule in each lane, over whole batches. `factors` holds the limbs, lane by lane, */ \
    /* for every step but the last, and `ends` those for the last. */                              \
    target static void path##_horner(uint64_t *sums, const uint64_t *factors,                      \
                                     const uint64_t *ends, const uint8_t *data, size_t size) {     \
        path##_limbs x[5];                                                                         \
        path##_limbs factor[5];                                                                    \
        memcpy(x, sums, sizeof x);                                                                 \
        memcpy(factor, factors, sizeof factor);                                                    \
        path##_add(x, data, 1);                                                                    \
        for (size_t at = 2 * sizeof *x; at < size; at += 2 * sizeof *x) {                          \
            path##_multiply(x, factor);                                                            \
            path##_add(x, data + at, 1);                                                           \
        }                                                                                          \
        memcpy(factor, ends, sizeof factor);                                                       \
        path##_multiply(x, factor);                                                                \
        memcpy(sums, x, sizeof x);                                                                 \
    }

HIVEI_CHACHA_BODY(hivei_chacha32, )
HIVEI_POLY_BODY(hivei_chacha32, )
#if defined(HIVEI_X86) || defined(HIVEI_ARM)
HIVEI_CHACHA_BODY(hivei_chacha128, )
HIVEI_POLY_BODY(hivei_chacha128, )
#endif
#if defined(HIVEI_X86)
HIVEI_CHACHA_BODY(hivei_chacha256, HIVEI_CHACHA256)
HIVEI_POLY_BODY(hivei_chacha256, HIVEI_CHACHA256)
HIVEI_CHACHA_BODY(hivei_chacha512, HIVEI_CHACHA512)
HIVEI_POLY_BODY(hivei_chacha512, HIVEI_CHACHA512)
#endif
// clang-format on
// NOLINTEND(bugprone-macro-parentheses)

typedef struct {
    unsigned features; // any one of them will do
    size_t least;      // a narrower path is as fast for fewer bytes than this
    size_t chacha_lanes;
    size_t poly_lanes;
    void (*batch)(const uint32_t state[16], const uint8_t *in, uint8_t *out);
    void (*horner)(uint64_t *sums, const uint64_t *factors, const uint64_t *ends,
                   const uint8_t *data, size_t size);
} hivei_chacha_path;

static const hivei_chacha_path *hivei_chacha_choose(unsigned cpu_features, size_t size) {
    static const hivei_chacha_path paths[] = {
#if defined(HIVEI_X86)
        {HIVEI_CPU_AVX512, 513, 16, 8, hivei_chacha512_batch, hivei_chacha512_horner},
        {HIVEI_CPU_AVX2, 129, 8, 4, hivei_chacha256_batch, hivei_chacha256_horner},
#endif
#if defined(HIVEI_X86) || defined(HIVEI_ARM)
        {HIVEI_CPU_SSE2 | HIVEI_CPU_NEON, 129, 4, 2, hivei_chacha128_batch, hivei_chacha128_horner},
#endif
        {0, 0, 1, 1, hivei_chacha32_batch, hivei_chacha32_horner}
    };
    const hivei_chacha_path *path = paths;
    while (path->features && (!(path->features & cpu_features) || size < path->least)) {
        path++;
    }
    return path;
}

// -- ChaCha20 --

// A place in the key stream of one key and nonce, which is 256 GiB long. Wipe it after use.
typedef struct {
    const hivei_chacha_path *path;
    uint32_t state[16];
    size_t spare; // the unused bytes at the end of the batch in `stream`
    uint8_t stream[HIVEI_CHACHA_MAX_BATCH];
} hivei_chacha;

// `size` is how much key stream will be drawn. The nonce follows four zero bytes, little-endian.
static void hivei_chacha_init(hivei_chacha *chacha, const uint8_t key[32], uint64_t nonce,
                              size_t size, unsigned cpu_features) {
    chacha->path = hivei_chacha_choose(cpu_features, size);
    chacha->spare = 0;
    memcpy(chacha->state, "expand 32-byte k", 4 * sizeof *chacha->state);
    memcpy(chacha->state + 4, key, 32);
    hivei_store64(chacha->state + 12, 0);
    hivei_store64(chacha->state + 14, nonce);
}

static void hivei_chacha_combine(const uint8_t *in, const uint8_t *stream, size_t size,
                                 uint8_t *out) {
    size_t at = 0;
    for (; at + 8 <= size; at += 8) {
        hivei_store64(out + at, hivei_load64(in + at) ^ hivei_load64(stream + at));
    }
    for (; at < size; at++) {
        out[at] = in[at] ^ stream[at];
    }
}

// XORs the next `size` bytes of key stream onto `in`, which may be `out`.
static void hivei_chacha_xor(hivei_chacha *chacha, const uint8_t *in, size_t size, uint8_t *out) {
    static const uint8_t zeros[HIVEI_CHACHA_MAX_BATCH] = HIVEI_ZERO;
    const hivei_chacha_path *path = chacha->path;
    size_t batch = path->chacha_lanes * HIVEI_CHACHA_BLOCK;
    for (size_t at = 0; at < size;) {
        if (chacha->spare) {
            size_t part = HIVEI_MIN(chacha->spare, size - at);
            hivei_chacha_combine(in + at, chacha->stream + batch - chacha->spare, part, out + at);
            chacha->spare -= part;
            at += part;
            continue;
        }
        if (size - at >= batch) {
            path->batch(chacha->state, in + at, out + at);
            at += batch;
        } else {
            path->batch(chacha->state, zeros, chacha->stream);
            chacha->spare = batch;
        }
        chacha->state[12] += (uint32_t)path->chacha_lanes;
    }
}

// The raw key stream. `out` may overlap `key`.
static void hivei_chacha_stream(const uint8_t key[32], uint64_t nonce, void *out, size_t size) {
    if (size) {
        hivei_chacha chacha;
        hivei_chacha_init(&chacha, key, nonce, size, hivei_cpu_features());
        memset(out, 0, size);
        hivei_chacha_xor(&chacha, (const uint8_t *)out, size, (uint8_t *)out);
        hivei_wipe(&chacha, sizeof chacha);
    }
}

// -- Poly1305 --

typedef struct {
    hivei_poly_number r;
    hivei_poly_number sum;
    uint8_t pad[16];
    unsigned cpu_features;
} hivei_poly;

static void hivei_poly_init(hivei_poly *poly, const uint8_t key[32], unsigned cpu_features) {
    uint8_t clamped[16];
    hivei_store64(clamped, hivei_load64(key) & 0x0ffffffc0fffffffU);
    hivei_store64(clamped + 8, hivei_load64(key + 8) & 0x0ffffffc0ffffffcU);
    memset(poly, 0, sizeof *poly);
    hivei_chacha32_add(poly->r.limbs, clamped, 0);
    memcpy(poly->pad, key + 16, sizeof poly->pad);
    poly->cpu_features = cpu_features;
    hivei_wipe(clamped, sizeof clamped);
}

static void hivei_poly_blocks(hivei_poly *poly, const uint8_t *data, size_t size) {
    hivei_chacha32_horner(poly->sum.limbs, poly->r.limbs, poly->r.limbs, data, size);
}

// Each of n lanes takes every nth block and steps by r^n. A last step by the power that suits its
// place lines the lanes up to be added.
static void hivei_poly_batches(hivei_poly *poly, const hivei_chacha_path *path, const uint8_t *data,
                               size_t size) {
    struct {
        hivei_poly_number powers[HIVEI_POLY_MAX_LANES]; // r, r^2, ...
        uint64_t sums[5 * HIVEI_POLY_MAX_LANES];
        uint64_t factors[5 * HIVEI_POLY_MAX_LANES];
        uint64_t ends[5 * HIVEI_POLY_MAX_LANES];
    } work = HIVEI_ZERO;
    size_t lanes = path->poly_lanes;
    work.powers[0] = poly->r;
    for (size_t i = 1; i < lanes; i++) {
        work.powers[i] = work.powers[i / 2];
        hivei_chacha32_multiply(work.powers[i].limbs, work.powers[(i - 1) / 2].limbs);
    }
    for (size_t i = 0; i < 5; i++) {
        work.sums[i * lanes] = poly->sum.limbs[i];
        for (size_t lane = 0; lane < lanes; lane++) {
            size_t block = lane / 2 + lane % 2 * (lanes / 2);
            work.factors[i * lanes + lane] = work.powers[lanes - 1].limbs[i];
            work.ends[i * lanes + lane] = work.powers[lanes - 1 - block].limbs[i];
        }
    }
    path->horner(work.sums, work.factors, work.ends, data, size);
    for (size_t i = 0; i < 5; i++) {
        poly->sum.limbs[i] = 0;
        for (size_t lane = 0; lane < lanes; lane++) {
            poly->sum.limbs[i] += work.sums[i * lanes + lane];
        }
    }
    hivei_wipe(&work, sizeof work);
}

// Absorbs `data`, padded with zeros to whole blocks.
static void hivei_poly_absorb(hivei_poly *poly, const uint8_t *data, size_t size) {
    // The powers of r take a while to pay for themselves.
    const hivei_chacha_path *path = hivei_chacha_choose(poly->cpu_features, size / 2);
    size_t batched = path->poly_lanes > 1 ? size & ~(path->poly_lanes * HIVEI_POLY_BLOCK - 1) : 0;
    size_t whole = size - size % HIVEI_POLY_BLOCK;
    if (batched) {
        hivei_poly_batches(poly, path, data, batched);
    }
    if (whole > batched) {
        hivei_poly_blocks(poly, data + batched, whole - batched);
    }
    if (size > whole) {
        uint8_t padded[HIVEI_POLY_BLOCK] = HIVEI_ZERO;
        memcpy(padded, data + whole, size - whole);
        hivei_poly_blocks(poly, padded, sizeof padded);
    }
}

// Writes the tag and wipes `poly`.
static void hivei_poly_finish(hivei_poly *poly, uint8_t tag[16]) {
    // Multiplying by one carries, which leaves the sum below twice the prime. It has reached the
    // prime just if adding 5 carries into bit 130.
    static const uint64_t one[5] = {1, 0, 0, 0, 0};
    uint64_t *sum = poly->sum.limbs;
    hivei_chacha32_multiply(sum, one);
    uint64_t reached = 5;
    for (int i = 0; i < 5; i++) {
        reached = (reached + sum[i]) >> 26;
    }
    uint64_t carry = sum[0] + 5 * reached;
    for (size_t i = 0; i < 4; i++) {
        carry += (sum[i + 1] << (26 - 6 * i)) + hivei_load32(poly->pad + 4 * i);
        hivei_store32(tag + 4 * i, (uint32_t)carry);
        carry >>= 32;
    }
    hivei_wipe(poly, sizeof *poly);
}

// >>aes: AES-256-GCM (NIST SP 800-38D) on the CPU's own AES and carry-less instructions
//
// One body serves registers of one block (AES-NI, ARMv8) and of four (VAES), over these primitives:
//
//   load, store        up to `size` bytes; a load fills the rest with zeros
//   spread, widen      puts a block in every lane, or in the first beside zeros
//   fold               XORs the lanes into one block
//   reverse, swap      the bytes of each block, or its two halves
//   round              step 0 to 14 of the cipher
//   low, high          the carry-less product of the low halves, or of the high halves
//
// Counters and GHASH work on reversed blocks. That makes a counter a little-endian integer, and
// turns GHASH into POLYVAL, which reduces with two multiplications (RFC 8452, appendix A).

#if defined(HIVEI_X86) || defined(HIVEI_ARM)
#define HIVEI_AES 1

enum {
    HIVEI_AES_BLOCK = 16,
    HIVEI_AES_STEPS = 15,
    HIVEI_AES_REGISTERS = 8, // in a batch: enough to keep the AES units busy
    HIVEI_AES_POWERS = 4 * HIVEI_AES_REGISTERS,
    HIVEI_AES_PREFETCH = 4096 // bytes ahead; a tensor in DRAM goes at half the speed without it
};

typedef struct {
    uint8_t keys[HIVEI_AES_STEPS][HIVEI_AES_BLOCK];
    // The hash key's powers, falling to the first, then zeros for a wide load to run into.
    uint8_t powers[HIVEI_AES_POWERS + 3][HIVEI_AES_BLOCK];
    bool wide;
} hivei_aes;

// -- Primitives --

#if defined(HIVEI_X86)
#define HIVEI_AES128 HIVEI_TARGET("aes,pclmul,sse4.1")
typedef __m128i hivei_aes_block;

HIVEI_AES128 static inline __m128i hivei_aes128_spread(const uint8_t *block) {
    return _mm_loadu_si128((const __m128i *)(const void *)block);
}

HIVEI_AES128 static inline __m128i hivei_aes_join(uint64_t low, uint64_t high) {
    return _mm_set_epi64x((long long)high, (long long)low);
}

HIVEI_AES128 static inline __m128i hivei_aes128_reverse(__m128i x) {
    return _mm_shuffle_epi8(x, hivei_aes_join(0x08090a0b0c0d0e0f, 0x0001020304050607));
}

HIVEI_AES128 static inline __m128i hivei_aes128_swap(__m128i x) {
    return _mm_shuffle_epi32(x, 0x4e);
}

HIVEI_AES128 static inline __m128i hivei_aes128_round(__m128i x, __m128i key, int step) {
    if (step == 0) {
        return x ^ key;
    }
    return step < 14 ? _mm_aesenc_si128(x, key) : _mm_aesenclast_si128(x, key);
}

HIVEI_AES128 static inline __m128i hivei_aes128_low(__m128i a, __m128i b) {
    return _mm_clmulepi64_si128(a, b, 0x00);
}

HIVEI_AES128 static inline __m128i hivei_aes128_high(__m128i a, __m128i b) {
    return _mm_clmulepi64_si128(a, b, 0x11);
}

// The S-box on each byte. With four equal columns, shifting the rows changes nothing.
HIVEI_AES128 static inline uint32_t hivei_aes_substitute(uint32_t word) {
    __m128i columns = _mm_set1_epi32((int)word);
    return (uint32_t)_mm_cvtsi128_si32(_mm_aesenclast_si128(columns, _mm_setzero_si128()));
}
#else
#define HIVEI_AES128
typedef uint64x2_t hivei_aes_block;

// Assembly, since clang before 16 hides these intrinsics unless the whole file is built for them.
#define HIVEI_AES_ASSEMBLY(text) ".arch_extension aes\n\t" text

static inline uint64x2_t hivei_aes128_spread(const uint8_t *block) {
    return vreinterpretq_u64_u8(vld1q_u8(block));
}

static inline uint64x2_t hivei_aes_join(uint64_t low, uint64_t high) {
    return vcombine_u64(vcreate_u64(low), vcreate_u64(high));
}

static inline uint64x2_t hivei_aes128_swap(uint64x2_t x) {
    return vextq_u64(x, x, 1);
}

static inline uint64x2_t hivei_aes128_reverse(uint64x2_t x) {
    return hivei_aes128_swap(vreinterpretq_u64_u8(vrev64q_u8(vreinterpretq_u8_u64(x))));
}

// ARM adds the key before a round, where x86 adds it after. Cores fuse the adjacent pair.
static inline uint64x2_t hivei_aes128_round(uint64x2_t x, uint64x2_t key, int step) {
    if (step < 13) {
        __asm__(HIVEI_AES_ASSEMBLY("aese %0.16b, %1.16b\n\taesmc %0.16b, %0.16b")
                : "+w"(x)
                : "w"(key));
    } else if (step == 13) {
        __asm__(HIVEI_AES_ASSEMBLY("aese %0.16b, %1.16b") : "+w"(x) : "w"(key));
    } else {
        x ^= key;
    }
    return x;
}

static inline uint64x2_t hivei_aes128_low(uint64x2_t a, uint64x2_t b) {
    uint64x2_t product;
    __asm__(HIVEI_AES_ASSEMBLY("pmull %0.1q, %1.1d, %2.1d") : "=w"(product) : "w"(a), "w"(b));
    return product;
}

static inline uint64x2_t hivei_aes128_high(uint64x2_t a, uint64x2_t b) {
    uint64x2_t product;
    __asm__(HIVEI_AES_ASSEMBLY("pmull2 %0.1q, %1.2d, %2.2d") : "=w"(product) : "w"(a), "w"(b));
    return product;
}

// The S-box on each byte. With four equal columns, shifting the rows changes nothing.
static inline uint32_t hivei_aes_substitute(uint32_t word) {
    uint64x2_t columns = vreinterpretq_u64_u32(vdupq_n_u32(word));
    return (uint32_t)hivei_aes128_round(columns, vdupq_n_u64(0), 13)[0];
}
#endif

typedef hivei_aes_block hivei_aes128_register;

HIVEI_AES128 static inline hivei_aes_block hivei_aes128_load(const uint8_t *from, size_t size) {
    if (size >= HIVEI_AES_BLOCK) {
        return hivei_aes128_spread(from);
    }
    uint8_t padded[HIVEI_AES_BLOCK] = HIVEI_ZERO;
    memcpy(padded, from, size);
    return hivei_aes128_spread(padded);
}

HIVEI_AES128 static inline void hivei_aes128_store(uint8_t *to, hivei_aes_block x, size_t size) {
    if (size >= sizeof x) {
        memcpy(to, &x, sizeof x);
    } else {
        memcpy(to, &x, size);
    }
}

HIVEI_AES128 static inline hivei_aes_block hivei_aes128_widen(hivei_aes_block x) {
    return x;
}

HIVEI_AES128 static inline hivei_aes_block hivei_aes128_fold(hivei_aes_block x) {
    return x;
}

#if defined(HIVEI_X86)
#define HIVEI_AES512 HIVEI_TARGET("aes,pclmul,vaes,vpclmulqdq,avx512f,avx512bw,avx512vl")
typedef __m512i hivei_aes512_register;

HIVEI_AES512 static inline __m512i hivei_aes512_load(const uint8_t *from, size_t size) {
    return size >= 64 ? _mm512_loadu_si512(from)
                      : _mm512_maskz_loadu_epi8((1ULL << size) - 1, from);
}

HIVEI_AES512 static inline void hivei_aes512_store(uint8_t *to, __m512i x, size_t size) {
    if (size >= 64) {
        _mm512_storeu_si512(to, x);
    } else {
        _mm512_mask_storeu_epi8(to, (1ULL << size) - 1, x);
    }
}

// The forms with a full mask are the same instructions, and g++ 12 warns of the plain ones.
HIVEI_AES512 static inline __m512i hivei_aes512_spread(const uint8_t *block) {
    return _mm512_maskz_broadcast_i32x4(0xffff, hivei_aes128_spread(block));
}

HIVEI_AES512 static inline __m512i hivei_aes512_widen(__m128i x) {
    return _mm512_zextsi128_si512(x);
}

HIVEI_AES512 static inline __m128i hivei_aes512_fold(__m512i x) {
    __m256i half =
        _mm512_maskz_extracti64x4_epi64(0xff, x, 0) ^ _mm512_maskz_extracti64x4_epi64(0xff, x, 1);
    return _mm256_castsi256_si128(half) ^ _mm256_extracti128_si256(half, 1);
}

HIVEI_AES512 static inline __m512i hivei_aes512_reverse(__m512i x) {
    static const uint8_t order[16] = {15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0};
    return _mm512_shuffle_epi8(x, hivei_aes512_spread(order));
}

HIVEI_AES512 static inline __m512i hivei_aes512_swap(__m512i x) {
    return _mm512_maskz_shuffle_epi32(0xffff, x, _MM_PERM_BADC);
}

HIVEI_AES512 static inline __m512i hivei_aes512_round(__m512i x, __m512i key, int step) {
    if (step == 0) {
        return x ^ key;
    }
    return step < 14 ? _mm512_aesenc_epi128(x, key) : _mm512_aesenclast_epi128(x, key);
}

HIVEI_AES512 static inline __m512i hivei_aes512_low(__m512i a, __m512i b) {
    return _mm512_clmulepi64_epi128(a, b, 0x00);
}

HIVEI_AES512 static inline __m512i hivei_aes512_high(__m512i a, __m512i b) {
    return _mm512_clmulepi64_epi128(a, b, 0x11);
}
#endif

// -- The body --

// The GHASH of what has been absorbed, and the counter block that comes next. Both are reversed.
typedef struct {
    hivei_aes_block hash;
    hivei_aes_block counter;
} hivei_aes_state;

// NOLINTBEGIN(bugprone-macro-parentheses): `target` is an attribute
// clang-format off
#define HIVEI_AES_BODY(path, target, lanes)                                                        \
    /* Adds Karatsuba's three products of a and b to `sums`. */                                    \
    target __attribute__((always_inline))                                                          \
    static inline void path##_multiply(path##_register sums[3], path##_register a,                 \
                                       path##_register b) {                                        \
        sums[0] ^= path##_low(a, b);                                                               \
        sums[1] ^= path##_low(a ^ path##_swap(a), b ^ path##_swap(b));                             \
        sums[2] ^= path##_high(a, b);                                                              \
    }                                                                                              \
                                                                                                   \
    target __attribute__((always_inline))                                                          \
    static inline hivei_aes_block path##_reduce(const path##_register sums[3]) {                   \
        static const uint64_t modulus[2] = {0xc200000000000000U, 0};                               \
        path##_register factor = path##_spread((const uint8_t *)modulus);                          \
        path##_register middle = sums[0] ^ sums[1] ^ sums[2];                                      \
        middle ^= path##_swap(sums[0]) ^ path##_low(sums[0], factor);                              \
        return path##_fold(sums[2] ^ path##_swap(middle) ^ path##_low(middle, factor));            \
    }                                                                                              \
                                                                                                   \
    /* The counter blocks for the next register, and the step to the register after it. */         \
    target static inline path##_register path##_counters(const hivei_aes_state *state,             \
                                                         path##_register *step) {                  \
        static const uint64_t offsets[8] = {0, 0, 1, 0, 2, 0, 3, 0};                               \
        static const uint64_t stride[2] = {lanes, 0};                                              \
        *step = path##_spread((const uint8_t *)stride);                                            \
        return path##_spread((const uint8_t *)&state->counter) +                                   \
               path##_load((const uint8_t *)offsets, sizeof offsets);                              \
    }                                                                                              \
                                                                                                   \
    /* Counter mode. Only a message's last piece may end inside a block. */                        \
    target static void path##_crypt(const hivei_aes *aes, hivei_aes_state *state,                  \
                                    const uint8_t *in, size_t size, uint8_t *out) {                \
        path##_register step;                                                                      \
        path##_register counters = path##_counters(state, &step);                                  \
        state->counter += hivei_aes_join(size / HIVEI_AES_BLOCK, 0);                               \
        for (size_t at = 0; at < size; at += sizeof step) {                                        \
            path##_register x = path##_reverse(counters);                                          \
            counters += step;                                                                      \
            HIVEI_UNROLLED (int i = 0; i < HIVEI_AES_STEPS; i++) {                                 \
                x = path##_round(x, path##_spread(aes->keys[i]), i);                               \
            }                                                                                      \
            path##_store(out + at, x ^ path##_load(in + at, size - at), size - at);                \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    /* GHASH, for any size, padded with zeros. The blocks of a batch share one reduction. */       \
    target static void path##_hash(const hivei_aes *aes, hivei_aes_state *state,                   \
                                   const uint8_t *data, size_t size) {                             \
        const path##_register zero = HIVEI_ZERO;                                                   \
        while (size) {                                                                             \
            size_t part = HIVEI_MIN(size, HIVEI_AES_REGISTERS * sizeof zero);                      \
            size_t first = HIVEI_AES_POWERS - (part + HIVEI_AES_BLOCK - 1) / HIVEI_AES_BLOCK;      \
            const uint8_t *powers = (const uint8_t *)aes->powers + first * HIVEI_AES_BLOCK;        \
            path##_register sums[3] = {zero, zero, zero};                                          \
            path##_register hash = path##_widen(state->hash);                                      \
            for (size_t at = 0; at < part; at += sizeof zero) {                                    \
                path##_register x = path##_reverse(path##_load(data + at, part - at));             \
                path##_multiply(sums, x ^ hash, path##_load(powers + at, sizeof x));               \
                hash = zero;                                                                       \
            }                                                                                      \
            state->hash = path##_reduce(sums);                                                     \
            data += part;                                                                          \
            size -= part;                                                                          \
        }                                                                                          \
    }                                                                                              \
                                                                                                   \
    /* Both at once, for whole batches, so that the two kinds of unit work side by side. */        \
    /* Each batch of `hashed` is read before that batch of `out` is written. */                    \
    target static void path##_stitch(const hivei_aes *aes, hivei_aes_state *state,                 \
                                     const uint8_t *in, size_t size, uint8_t *out,                 \
                                     const uint8_t *hashed) {                                      \
        const path##_register zero = HIVEI_ZERO;                                                   \
        const size_t width = sizeof zero;                                                          \
        const size_t batch = HIVEI_AES_REGISTERS * width;                                          \
        const uint8_t *powers = (const uint8_t *)aes->powers +                                     \
                                ((size_t)HIVEI_AES_POWERS * HIVEI_AES_BLOCK - batch);              \
        hivei_aes_block hash = state->hash;                                                        \
        path##_register step;                                                                      \
        path##_register counters = path##_counters(state, &step);                                  \
        state->counter += hivei_aes_join(size / HIVEI_AES_BLOCK, 0);                               \
        for (size_t at = 0; at < size; at += batch) {                                              \
            const uint8_t *ahead = in + HIVEI_MIN(at + HIVEI_AES_PREFETCH, size - batch);          \
            path##_register sums[3] = {zero, zero, zero};                                          \
            path##_register x[HIVEI_AES_REGISTERS];                                                \
            HIVEI_UNROLLED (size_t j = 0; j < HIVEI_AES_REGISTERS; j++) {                          \
                x[j] = path##_reverse(counters);                                                   \
                counters += step;                                                                  \
            }                                                                                      \
            HIVEI_UNROLLED (size_t i = 0; i < HIVEI_AES_STEPS; i++) {                              \
                path##_register key = path##_spread(aes->keys[i]);                                 \
                HIVEI_UNROLLED (size_t j = 0; j < HIVEI_AES_REGISTERS; j++) {                      \
                    x[j] = path##_round(x[j], key, (int)i);                                        \
                }                                                                                  \
                if (i < HIVEI_AES_REGISTERS) {                                                     \
                    if (i * width % 64 == 0) {                                                     \
                        __builtin_prefetch(ahead + i * width);                                     \
                    }                                                                              \
                    path##_register y = path##_load(hashed + at + i * width, width);               \
                    y = path##_reverse(y) ^ (i ? zero : path##_widen(hash));                       \
                    path##_multiply(sums, y, path##_load(powers + i * width, width));              \
                }                                                                                  \
            }                                                                                      \
            hash = path##_reduce(sums);                                                            \
            HIVEI_UNROLLED (size_t j = 0; j < HIVEI_AES_REGISTERS; j++) {                          \
                size_t place = at + j * width;                                                     \
                path##_store(out + place, x[j] ^ path##_load(in + place, width), width);           \
            }                                                                                      \
        }                                                                                          \
        state->hash = hash;                                                                        \
    }

HIVEI_AES_BODY(hivei_aes128, HIVEI_AES128, 1)
#if defined(HIVEI_X86)
HIVEI_AES_BODY(hivei_aes512, HIVEI_AES512, 4)
#endif
// clang-format on
// NOLINTEND(bugprone-macro-parentheses)

typedef struct {
    size_t batch;
    void (*crypt)(const hivei_aes *aes, hivei_aes_state *state, const uint8_t *in, size_t size,
                  uint8_t *out);
    void (*hash)(const hivei_aes *aes, hivei_aes_state *state, const uint8_t *data, size_t size);
    void (*stitch)(const hivei_aes *aes, hivei_aes_state *state, const uint8_t *in, size_t size,
                   uint8_t *out, const uint8_t *hashed);
} hivei_aes_path;

static const hivei_aes_path *hivei_aes_choose(const hivei_aes *aes) {
    static const hivei_aes_path paths[] = {
        {HIVEI_AES_REGISTERS * sizeof(hivei_aes128_register), hivei_aes128_crypt, hivei_aes128_hash,
         hivei_aes128_stitch},
#if defined(HIVEI_X86)
        {HIVEI_AES_REGISTERS * sizeof(hivei_aes512_register), hivei_aes512_crypt, hivei_aes512_hash,
         hivei_aes512_stitch},
#endif
    };
    return &paths[aes->wide ? HIVEI_COUNT(paths) - 1 : 0];
}

// -- Keys --

HIVEI_AES128 static void hivei_aes_expand(hivei_aes *aes, const uint8_t key[32]) {
    uint8_t *words = (uint8_t *)aes->keys;
    memcpy(words, key, 32);
    for (size_t at = 32; at < sizeof aes->keys; at += 4) {
        uint32_t word = hivei_load32(words + at - 4);
        if (at % 16 == 0) {
            word = hivei_aes_substitute(word);
        }
        if (at % 32 == 0) {
            word = (word >> 8 | word << 24) ^ 1U << (at / 32 - 1);
        }
        hivei_store32(words + at, word ^ hivei_load32(words + at - 32));
    }
}

// Only for a CPU with HIVEI_CPU_AES.
HIVEI_AES128 static void hivei_aes_init(hivei_aes *aes, const uint8_t key[32],
                                        unsigned cpu_features) {
    hivei_aes_block zero = hivei_aes_join(0, 0);
    hivei_aes_state state = {zero, zero};
    memset(aes, 0, sizeof *aes);
    aes->wide = hivei_has_all(cpu_features, HIVEI_CPU_VAES | HIVEI_CPU_AVX512);
    hivei_aes_expand(aes, key);

    // The hash key is the cipher of a zero block. POLYVAL wants it reversed and doubled.
    uint8_t *first = aes->powers[HIVEI_AES_POWERS - 1];
    hivei_aes128_crypt(aes, &state, first, HIVEI_AES_BLOCK, first);
    uint64_t high = __builtin_bswap64(hivei_load64(first));
    uint64_t low = __builtin_bswap64(hivei_load64(first + 8));
    uint64_t overflow = 0 - (high >> 63);
    __asm__("" : "+r"(overflow));
    hivei_store64(first, low << 1 ^ (overflow & 1));
    hivei_store64(first + 8, (high << 1 | low >> 63) ^ (overflow & 0xc200000000000000U));

    for (size_t i = HIVEI_AES_POWERS - 1; i > 0; i--) {
        hivei_aes_block sums[3] = {zero, zero, zero};
        hivei_aes128_multiply(sums, hivei_aes128_spread(aes->powers[i]),
                              hivei_aes128_spread(first));
        hivei_aes128_store(aes->powers[i - 1], hivei_aes128_reduce(sums), HIVEI_AES_BLOCK);
    }
}

// -- Messages --

// The hash needs ciphertext, so it runs one batch behind the cipher.
static void hivei_aes_encrypt(const hivei_aes *aes, hivei_aes_state *state, const uint8_t *in,
                              size_t size, uint8_t *out) {
    const hivei_aes_path *path = hivei_aes_choose(aes);
    size_t batch = path->batch;
    size_t hashed = 0;
    size_t done = 0;
    if (size >= 2 * batch) {
        done = size & ~(batch - 1);
        hashed = done - batch;
        path->crypt(aes, state, in, batch, out);
        path->stitch(aes, state, in + batch, hashed, out + batch, out);
    }
    path->crypt(aes, state, in + done, size - done, out + done);
    path->hash(aes, state, out + hashed, size - hashed);
}

static void hivei_aes_decrypt(const hivei_aes *aes, hivei_aes_state *state, const uint8_t *in,
                              size_t size, uint8_t *out) {
    const hivei_aes_path *path = hivei_aes_choose(aes);
    size_t done = size & ~(path->batch - 1);
    if (done) {
        path->stitch(aes, state, in, done, out, in);
    }
    path->hash(aes, state, in + done, size - done);
    path->crypt(aes, state, in + done, size - done, out + done);
}

// Encrypts or decrypts less than 64 GiB, and writes the tag that the ciphertext should have.
// The nonce follows four zero bytes, big-endian.
HIVEI_AES128 static void hivei_aes_gcm(const hivei_aes *aes, bool encrypt, uint64_t nonce,
                                       hive_bytes associated, const uint8_t *in, size_t size,
                                       uint8_t *out, uint8_t tag[16]) {
    hivei_aes_state state = {hivei_aes_join(0, 0), hivei_aes_join(nonce << 32 | 1, nonce >> 32)};
    hivei_aes_block mask = hivei_aes_join(0, 0); // the first block of key stream hides the hash
    hivei_aes128_crypt(aes, &state, (const uint8_t *)&mask, sizeof mask, (uint8_t *)&mask);
    if (associated.size) {
        hivei_aes_choose(aes)->hash(aes, &state, associated.data, associated.size);
    }
    if (size) {
        (encrypt ? hivei_aes_encrypt : hivei_aes_decrypt)(aes, &state, in, size, out);
    }
    hivei_aes_block bits = hivei_aes_join((uint64_t)size * 8, (uint64_t)associated.size * 8);
    hivei_aes_block sums[3] = HIVEI_ZERO;
    hivei_aes128_multiply(sums, state.hash ^ bits,
                          hivei_aes128_spread(aes->powers[HIVEI_AES_POWERS - 1]));
    hivei_aes128_store(tag, hivei_aes128_reverse(hivei_aes128_reduce(sums)) ^ mask, sizeof mask);
    hivei_wipe(&state, sizeof state);
    hivei_wipe(&mask, sizeof mask);
}
#endif

// >>aead: seals and opens messages with ChaCha20-Poly1305 or AES-256-GCM
//
// A nonce is a 64-bit counter laid out as in Noise, and must never repeat under one key. `in` and
// `out` are the same or apart, at any alignment, and hold less than 64 GiB.

typedef enum {
    HIVEI_CHACHA20_POLY1305 = 0,
    HIVEI_AES256_GCM = 1 // only for a CPU with HIVEI_CPU_AES
} hivei_cipher;

enum {
    HIVEI_TAG_SIZE = 16
};

// A key, ready for use. It may be copied, and threads may share it. Wipe it after use.
typedef struct {
    hivei_cipher cipher;
    unsigned cpu_features;
    union {
        uint8_t chacha[32];
#ifdef HIVEI_AES
        hivei_aes aes;
#endif
    } key;
} hivei_aead;

// Takes the fastest paths that `cpu_features` allows. For ChaCha20 it only copies the key.
static void hivei_aead_init(hivei_aead *aead, hivei_cipher cipher, const uint8_t key[32],
                            unsigned cpu_features) {
    aead->cipher = cipher;
    aead->cpu_features = cpu_features;
#ifdef HIVEI_AES
    if (cipher == HIVEI_AES256_GCM) {
        hivei_aes_init(&aead->key.aes, key, cpu_features);
        return;
    }
#endif
    memcpy(aead->key.chacha, key, sizeof aead->key.chacha);
}

// The first block of key stream keys the authenticator, and the rest is for the message.
static void hivei_aead_start(const hivei_aead *aead, uint64_t nonce, size_t size,
                             hivei_chacha *chacha, hivei_poly *poly) {
    uint8_t block[HIVEI_CHACHA_BLOCK] = HIVEI_ZERO;
    hivei_chacha_init(chacha, aead->key.chacha, nonce, sizeof block + size, aead->cpu_features);
    hivei_chacha_xor(chacha, block, sizeof block, block);
    hivei_poly_init(poly, block, aead->cpu_features);
    hivei_wipe(block, sizeof block);
}

static void hivei_aead_authenticate(hivei_poly *poly, hive_bytes associated, const void *sealed,
                                    size_t size, uint8_t tag[16]) {
    uint64_t sizes[2] = {associated.size, size};
    hivei_poly_absorb(poly, associated.data, associated.size);
    hivei_poly_absorb(poly, (const uint8_t *)sealed, size);
    hivei_poly_absorb(poly, (const uint8_t *)sizes, sizeof sizes);
    hivei_poly_finish(poly, tag);
}

static void hivei_aead_seal(const hivei_aead *aead, uint64_t nonce, hive_bytes associated,
                            const void *in, size_t size, void *out, uint8_t tag[16]) {
#ifdef HIVEI_AES
    if (aead->cipher == HIVEI_AES256_GCM) {
        hivei_aes_gcm(&aead->key.aes, true, nonce, associated, (const uint8_t *)in, size,
                      (uint8_t *)out, tag);
        return;
    }
#endif
    hivei_chacha chacha;
    hivei_poly poly;
    hivei_aead_start(aead, nonce, size, &chacha, &poly);
    hivei_chacha_xor(&chacha, (const uint8_t *)in, size, (uint8_t *)out);
    hivei_aead_authenticate(&poly, associated, out, size, tag);
    hivei_wipe(&chacha, sizeof chacha);
}

// The tag that a forgery should have had is a secret too.
static bool hivei_aead_accept(uint8_t expected[16], const uint8_t tag[16]) {
    bool equal = hivei_secrets_equal(expected, tag, HIVEI_TAG_SIZE);
    hivei_wipe(expected, HIVEI_TAG_SIZE);
    return equal;
}

// After a failure `out` holds no plaintext: ChaCha20 has not written it, and AES, which decrypts
// and hashes in one pass, has zeroed it.
static bool hivei_aead_open(const hivei_aead *aead, uint64_t nonce, hive_bytes associated,
                            const void *in, size_t size, void *out, const uint8_t tag[16]) {
    uint8_t expected[HIVEI_TAG_SIZE];
    bool genuine;
#ifdef HIVEI_AES
    if (aead->cipher == HIVEI_AES256_GCM) {
        hivei_aes_gcm(&aead->key.aes, false, nonce, associated, (const uint8_t *)in, size,
                      (uint8_t *)out, expected);
        genuine = hivei_aead_accept(expected, tag);
        if (!genuine && size) {
            hivei_wipe(out, size);
        }
        return genuine;
    }
#endif
    hivei_chacha chacha;
    hivei_poly poly;
    hivei_aead_start(aead, nonce, size, &chacha, &poly);
    hivei_aead_authenticate(&poly, associated, in, size, expected);
    genuine = hivei_aead_accept(expected, tag);
    if (genuine) {
        hivei_chacha_xor(&chacha, (const uint8_t *)in, size, (uint8_t *)out);
    }
    hivei_wipe(&chacha, sizeof chacha);
    return genuine;
}

// >>kernels: checks, converts and sums arrays of numbers, with the same bits on every CPU
//
// Every `simd` here is an available path, never HIVE_SIMD_AUTO. Arrays may have any alignment.

#define HIVEI_MAX_MEMBERS HIVE_MAX_GROUP_SIZE // in one group, and so the most inputs of one sum
#define HIVEI_BLOCK 256 // elements that are worked on together, as f32, in the L1 cache

const char *hive_simd_name(hive_simd simd) {
    static const char *const names[] = {"auto", "scalar", "sse2", "avx2", "avx512", "neon"};
    return (size_t)simd < HIVEI_COUNT(names) ? names[simd] : "unknown";
}

// Whether this CPU can run a path. HIVE_SIMD_AUTO and HIVE_SIMD_SCALAR are always available.
static bool hivei_simd_available(hive_simd simd) {
    static const unsigned needs[] = {
        0, 0, HIVEI_CPU_SSE2, HIVEI_CPU_AVX2, HIVEI_CPU_AVX512, HIVEI_CPU_NEON};
    return (size_t)simd < HIVEI_COUNT(needs) && hivei_has_all(hivei_cpu_features(), needs[simd]);
}

static hive_simd hivei_simd_best(void) {
    int simd = HIVE_SIMD_NEON;
    while (!hivei_simd_available((hive_simd)simd)) {
        simd--;
    }
    return (hive_simd)simd;
}

// 0 if it is not a dtype.
size_t hive_dtype_size(hive_dtype dtype) {
    static const uint8_t sizes[] = {4, 2, 2, 8, 1, 1, 2, 2, 4, 4, 8, 8, 1, 1, 1, 8};
    return (size_t)dtype < HIVEI_COUNT(sizes) ? sizes[dtype] : 0;
}

const char *hive_dtype_name(hive_dtype dtype) {
    static const char *const names[] = {"f32",  "f16",     "bf16",    "f64", "i8",  "u8",
                                        "i16",  "u16",     "i32",     "u32", "i64", "u64",
                                        "bool", "f8_e4m3", "f8_e5m2", "c64"};
    return (size_t)dtype < HIVEI_COUNT(names) ? names[dtype] : "unknown";
}

// Whether kernels and codecs take it.
static bool hivei_dtype_is_float(hive_dtype dtype) {
    return (size_t)dtype <= HIVE_F64;
}

// -- One loop for every path --
//
// A kernel is a loop in the vector extension that gcc and clang share. HIVEI_KERNEL compiles it
// once for each path, and defines
//
//     static bool name(hive_simd simd, parameters..., size_t count);
//
// which runs the chosen path on all but the last few of `count` elements, and the scalar path on
// those. The loop sees vector types of `lanes` elements, and covers vectors `first` up to `end`.
// `lane_size` is the size of its widest element. A kernel that can't fail returns true.

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types, names and lists
#define HIVEI_LIST(...) __VA_ARGS__

#define HIVEI_VECTOR_TYPE(element, name)                                                           \
    typedef element name                                                                           \
        __attribute__((vector_size(lanes * sizeof(element)), aligned(1), may_alias, unused))

#define HIVEI_KERNEL_PATH(name, target, lane_count, parameters, ...)                               \
    target static bool name(HIVEI_LIST parameters, size_t first, size_t end) {                     \
        enum {                                                                                     \
            lanes = (lane_count),                                                                  \
            rows = (lane_count) == 1 ? 1 : HIVEI_ROWS                                              \
        };                                                                                         \
        HIVEI_VECTOR_TYPE(float, floats);                                                          \
        HIVEI_VECTOR_TYPE(double, doubles);                                                        \
        HIVEI_VECTOR_TYPE(uint16_t, halves);                                                       \
        HIVEI_VECTOR_TYPE(uint32_t, words);                                                        \
        HIVEI_VECTOR_TYPE(int32_t, ints);                                                          \
        HIVEI_VECTOR_TYPE(uint64_t, longs);                                                        \
        __attribute__((unused)) const words zeros = {0};                                           \
        first /= lanes;                                                                            \
        end /= lanes;                                                                              \
        __VA_ARGS__                                                                                \
    }

#if defined(HIVEI_X86)
#define HIVEI_VECTOR_REGISTER "+v"
#define HIVEI_VECTOR_PATHS(name, lane_size, ...)                                                   \
    HIVEI_KERNEL_PATH(name##_sse2, , 16 / (lane_size), __VA_ARGS__)                                \
    HIVEI_KERNEL_PATH(name##_avx2, HIVEI_TARGET("avx2"), 32 / (lane_size), __VA_ARGS__)            \
    HIVEI_KERNEL_PATH(name##_avx512, HIVEI_TARGET("avx512f,avx512dq,avx512bw,avx512vl"),           \
                      64 / (lane_size), __VA_ARGS__)
#define HIVEI_CHOOSE_PATH(name, simd)                                                              \
    ((simd) == HIVE_SIMD_AVX512 ? name##_avx512                                                    \
     : (simd) == HIVE_SIMD_AVX2 ? name##_avx2                                                      \
     : (simd) == HIVE_SIMD_SSE2 ? name##_sse2                                                      \
                                : name##_scalar)
#elif defined(HIVEI_ARM)
#define HIVEI_VECTOR_REGISTER "+w"
#define HIVEI_VECTOR_PATHS(name, lane_size, ...)                                                   \
    HIVEI_KERNEL_PATH(name##_neon, , 16 / (lane_size), __VA_ARGS__)
#define HIVEI_CHOOSE_PATH(name, simd) ((simd) == HIVE_SIMD_NEON ? name##_neon : name##_scalar)
#else
#define HIVEI_VECTOR_REGISTER "+m"
#define HIVEI_VECTOR_PATHS(name, lane_size, ...)
#define HIVEI_CHOOSE_PATH(name, simd) ((void)(simd), name##_scalar)
#endif

#define HIVEI_KERNEL_BY(stride, name, lane_size, parameters, arguments, ...)                       \
    HIVEI_KERNEL_PATH(name##_scalar, , 1, parameters, __VA_ARGS__)                                 \
    HIVEI_VECTOR_PATHS(name, lane_size, parameters, __VA_ARGS__)                                   \
    static bool name(hive_simd simd, HIVEI_LIST parameters, size_t count) {                        \
        size_t whole = count - count % ((size_t)64 / (lane_size) * (stride));                      \
        return HIVEI_CHOOSE_PATH(name, simd)(HIVEI_LIST arguments, 0, whole) &&                    \
               (whole == count || name##_scalar(HIVEI_LIST arguments, whole, count));              \
    }

#define HIVEI_KERNEL(...) HIVEI_KERNEL_BY(1, __VA_ARGS__)

// For a loop that takes `rows` vectors at each step.
#define HIVEI_ROWS 4
#define HIVEI_ROW_KERNEL(...) HIVEI_KERNEL_BY(HIVEI_ROWS, __VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)

// Repeats the statements for each `row` below `rows`, since gcc -O2 would not unroll a loop.
#define HIVEI_ROW(number, ...)                                                                     \
    if ((number) < rows) {                                                                         \
        const size_t row = (number);                                                               \
        __VA_ARGS__                                                                                \
    }
#define HIVEI_EACH_ROW(...)                                                                        \
    do {                                                                                           \
        HIVEI_ROW(0, __VA_ARGS__);                                                                 \
        HIVEI_ROW(1, __VA_ARGS__);                                                                 \
        HIVEI_ROW(2, __VA_ARGS__);                                                                 \
        HIVEI_ROW(3, __VA_ARGS__);                                                                 \
    } while (0)

// Hides a value from the optimizer, which could otherwise fuse or reorder the arithmetic around
// it, or assume that it is finite.
#define HIVEI_SETTLE(vector)                                                                       \
    do {                                                                                           \
        if (lanes == 1) {                                                                          \
            __asm__("" : "+m"(vector));                                                            \
        } else {                                                                                   \
            __asm__("" : HIVEI_VECTOR_REGISTER(vector));                                           \
        }                                                                                          \
    } while (0)

// The ?: operator, lane by lane. `mask` is the result of a comparison.
#define HIVEI_SELECT(mask, yes, no) (((mask) & (yes)) | (~(mask) & (no)))
#define HIVEI_LESSER(a, b) HIVEI_SELECT((a) < (b), a, b)
#define HIVEI_GREATER(a, b) HIVEI_SELECT((a) > (b), a, b)
#define HIVEI_CONVERT(vector, type) __builtin_convertvector(vector, type)

// An f32 in every lane, by way of its bits, since x87 would promote the number itself.
#define HIVEI_SPLAT(value) ((floats)(zeros + hivei_f32_bits(value)))

// Numbers are tested and limited as bits, which no compiler flag or flush-to-zero mode changes.
#define HIVEI_F32_SIGN 0x80000000U
#define HIVEI_F32_EXPONENT 0x7f800000U
#define HIVEI_F64_EXPONENT 0x7ff0000000000000U
#define HIVEI_F32_LARGEST 0x7f7fffff
#define HIVEI_BF16_LARGEST 0x7f7f0000 // as an f32
#define HIVEI_F16_LARGEST 0x477fe000  // as an f32

// The bits of an f32's absolute value, or `largest` if that is less.
#define HIVEI_MAGNITUDE(bits, largest)                                                             \
    ((words)HIVEI_LESSER((ints)((bits) & ~HIVEI_F32_SIGN), (ints)zeros + (largest)))
#define HIVEI_SATURATE(bits, largest) (((bits)&HIVEI_F32_SIGN) | HIVEI_MAGNITUDE(bits, largest))

// Adds one to the exponent, so that the sign bit is set for a NaN or an infinity alone.
#define HIVEI_EXPONENT_CARRY(bits, exponent)                                                       \
    (((bits) & (exponent)) + ((exponent) & ~((exponent) << 1)))

static inline uint32_t hivei_f32_bits(float value) {
    return hivei_load32(&value);
}

static inline float hivei_f32_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// -- Checks --

// Reads 8 bytes as one element. `exponents` marks the exponent of each number in them.
HIVEI_ROW_KERNEL(hivei_kernel_finite, 8, (const void *in, uint64_t exponents), (in, exponents), {
    longs carries = {0};
    for (size_t i = first; i < end; i += rows) {
        longs found = {0};
        HIVEI_EACH_ROW({ found |= HIVEI_EXPONENT_CARRY(((const longs *)in)[i + row], exponents); });
        carries |= found;
    }
    uint64_t any = 0;
    for (int lane = 0; lane < lanes; lane++) {
        any |= carries[lane];
    }
    return !(any & ~exponents);
})

static bool hivei_all_finite(hive_simd simd, hive_dtype dtype, const void *data, size_t count) {
    static const uint64_t exponents[] = {0x7f8000007f800000U, 0x7c007c007c007c00U,
                                         0x7f807f807f807f80U, HIVEI_F64_EXPONENT};
    size_t size = count * hive_dtype_size(dtype);
    uint64_t last = 0;
    if (size % 8) {
        memcpy(&last, (const uint8_t *)data + size - size % 8, size % 8);
    }
    return hivei_kernel_finite(simd, data, exponents[dtype], size / 8) &&
           !(HIVEI_EXPONENT_CARRY(last, exponents[dtype]) & ~exponents[dtype]);
}

// -- Conversions --

// For a block, gcc turns memcpy into a string instruction that is far slower than this.
HIVEI_KERNEL(hivei_kernel_copy, 4, (void *out, const void *in), (out, in), {
    for (size_t i = first; i < end; i++) {
        ((words *)out)[i] = ((const words *)in)[i];
    }
    return true;
})

HIVEI_KERNEL(hivei_kernel_from_f16, 4, (float *out, const void *in), (out, in), {
    for (size_t i = first; i < end; i++) {
        words bits = HIVEI_CONVERT(((const halves *)in)[i], words);
        ints magnitude = (ints)(bits & 0x7fff);
        ints normal = (magnitude << 13) + ((127 - 15) << 23);
        normal |= (magnitude >= 0x7c00) & (int32_t)HIVEI_F32_EXPONENT;
        ints subnormal = (ints)(HIVEI_CONVERT(magnitude, floats) * HIVEI_SPLAT(0x1p-24F));
        words sign = bits << 16 & HIVEI_F32_SIGN;
        ((words *)out)[i] = sign | (words)HIVEI_SELECT(magnitude < 0x400, subnormal, normal);
    }
    return true;
})

HIVEI_KERNEL(hivei_kernel_to_f16, 4, (void *out, const float *in), (out, in), {
    for (size_t i = first; i < end; i++) {
        words bits = ((const words *)in)[i];
        words magnitude = HIVEI_MAGNITUDE(bits, HIVEI_F16_LARGEST);
        words normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
        // The last place of 0.5 is worth the least f16, so this addition does the rounding.
        words subnormal = (words)((floats)magnitude + HIVEI_SPLAT(0.5F)) & 0xffff;
        words small = (words)((ints)magnitude < ((127 - 14) << 23));
        words half = (bits >> 16 & 0x8000) | HIVEI_SELECT(small, subnormal, normal);
        ((halves *)out)[i] = HIVEI_CONVERT(half, halves);
    }
    return true;
})

HIVEI_KERNEL(hivei_kernel_from_bf16, 4, (float *out, const void *in), (out, in), {
    for (size_t i = first; i < end; i++) {
        ((words *)out)[i] = HIVEI_CONVERT(((const halves *)in)[i], words) << 16;
    }
    return true;
})

HIVEI_KERNEL(hivei_kernel_to_bf16, 4, (void *out, const float *in), (out, in), {
    for (size_t i = first; i < end; i++) {
        words bits = HIVEI_SATURATE(((const words *)in)[i], HIVEI_BF16_LARGEST);
        ((halves *)out)[i] = HIVEI_CONVERT((bits + 0x7fff + (bits >> 16 & 1)) >> 16, halves);
    }
    return true;
})

HIVEI_KERNEL(hivei_kernel_from_f64, 8, (float *out, const void *in), (out, in), {
    for (size_t i = first; i < end; i++) {
        ((floats *)out)[i] = HIVEI_CONVERT(((const doubles *)in)[i], floats);
    }
    return true;
})

// Subnormals become zero always, since they would under flush-to-zero.
HIVEI_KERNEL(hivei_kernel_to_f64, 8, (void *out, const float *in), (out, in), {
    for (size_t i = first; i < end; i++) {
        words bits = ((const words *)in)[i];
        bits &= (words)((bits & HIVEI_F32_EXPONENT) != 0) | HIVEI_F32_SIGN;
        ((doubles *)out)[i] = HIVEI_CONVERT((floats)bits, doubles);
    }
    return true;
})

// What is not finite stays so, and an f64 beyond the range of f32 becomes infinite.
static void hivei_to_f32(hive_simd simd, hive_dtype dtype, float *out, const void *in,
                         size_t count) {
    if (dtype == HIVE_F16) {
        hivei_kernel_from_f16(simd, out, in, count);
    } else if (dtype == HIVE_BF16) {
        hivei_kernel_from_bf16(simd, out, in, count);
    } else if (dtype == HIVE_F64) {
        hivei_kernel_from_f64(simd, out, in, count);
    } else {
        hivei_kernel_copy(simd, out, in, count);
    }
}

// Rounds finite values to the nearest finite value of `dtype`, ties to even.
static void hivei_from_f32(hive_simd simd, hive_dtype dtype, void *out, const float *in,
                           size_t count) {
    if (dtype == HIVE_F16) {
        hivei_kernel_to_f16(simd, out, in, count);
    } else if (dtype == HIVE_BF16) {
        hivei_kernel_to_bf16(simd, out, in, count);
    } else if (dtype == HIVE_F64) {
        hivei_kernel_to_f64(simd, out, in, count);
    } else {
        hivei_kernel_copy(simd, out, in, count);
    }
}

// -- Weighted sums --
//
// Each product and each sum is rounded, in input order. A sum that overflows saturates. The result
// is false if an input is not finite. Sums start from -0, the only zero that keeps any sign.

typedef struct {
    const void *const *inputs;
    const void *weights; // of the inputs' own type
    size_t count;
} hivei_terms;

static bool hivei_terms_finite(const hivei_terms *terms, hive_dtype dtype, size_t first,
                               size_t end) {
    for (size_t k = 0; k < terms->count; k++) {
        const uint8_t *data = (const uint8_t *)terms->inputs[k] + first * hive_dtype_size(dtype);
        if (!hivei_all_finite(HIVE_SIMD_SCALAR, dtype, data, end - first)) {
            return false;
        }
    }
    return true;
}

// One instruction reads every input in turn, a pattern that the CPU's own prefetcher follows badly.
#define HIVEI_PREFETCH_BYTES 2048

// An input that is not finite makes the sum so, and the inputs are looked at only then. If they are
// finite, the sum has overflowed to an infinity, and one less in the bits is the largest number.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define HIVEI_SUM_KERNEL(name, dtype, numbers, integer, integers, exponent)                        \
    HIVEI_ROW_KERNEL(name, sizeof(integer), (void *out, const hivei_terms *given), (out, given), { \
        const hivei_terms terms = *given;                                                          \
        const int top = 8 * sizeof(integer) - 1;                                                   \
        const size_t lead = HIVEI_PREFETCH_BYTES / sizeof(numbers);                                \
        const integers none = {0};                                                                 \
        integers minus_zero = none + ((integer)1 << top);                                          \
        HIVEI_SETTLE(minus_zero);                                                                  \
        for (size_t i = first; i < end; i += rows) {                                               \
            size_t ahead = HIVEI_MIN(i + lead, end - rows);                                        \
            numbers sums[HIVEI_ROWS] = HIVEI_ZERO;                                                 \
            HIVEI_EACH_ROW({                                                                       \
                sums[row] = (numbers)minus_zero;                                                   \
                __builtin_prefetch((numbers *)out + ahead + row, 1);                               \
            });                                                                                    \
            for (size_t k = 0; k < terms.count; k++) {                                             \
                const numbers *input = (const numbers *)terms.inputs[k];                           \
                integer weight;                                                                    \
                memcpy(&weight, (const integer *)terms.weights + k, sizeof weight);                \
                HIVEI_EACH_ROW({                                                                   \
                    __builtin_prefetch(input + ahead + row);                                       \
                    numbers term = input[i + row] * (numbers)(none + weight);                      \
                    HIVEI_SETTLE(term);                                                            \
                    numbers sum = sums[row] + term;                                                \
                    HIVEI_SETTLE(sum);                                                             \
                    sums[row] = sum;                                                               \
                });                                                                                \
            }                                                                                      \
            integers carries = none;                                                               \
            HIVEI_EACH_ROW({ carries |= HIVEI_EXPONENT_CARRY((integers)sums[row], exponent); });   \
            integer any = 0;                                                                       \
            for (int lane = 0; lane < lanes; lane++) {                                             \
                any |= carries[lane];                                                              \
            }                                                                                      \
            if (__builtin_expect(any >> top, 0)) {                                                 \
                if (!hivei_terms_finite(given, dtype, i * lanes, (i + rows) * lanes)) {            \
                    return false;                                                                  \
                }                                                                                  \
                HIVEI_EACH_ROW({                                                                   \
                    integers bits = (integers)sums[row];                                           \
                    sums[row] = (numbers)(bits - (HIVEI_EXPONENT_CARRY(bits, exponent) >> top));   \
                });                                                                                \
            }                                                                                      \
            HIVEI_EACH_ROW({ ((numbers *)out)[i + row] = sums[row]; });                            \
        }                                                                                          \
        return true;                                                                               \
    })
// NOLINTEND(bugprone-macro-parentheses)

HIVEI_SUM_KERNEL(hivei_kernel_sum_f32, HIVE_F32, floats, uint32_t, words, HIVEI_F32_EXPONENT)
HIVEI_SUM_KERNEL(hivei_kernel_sum_f64, HIVE_F64, doubles, uint64_t, longs, HIVEI_F64_EXPONENT)

// out = base + weight * values, in f32. A NULL `base` adds nothing. `out` may equal either input.
static bool hivei_add_scaled(hive_simd simd, void *out, const void *base, float weight,
                             const void *values, size_t count) {
    const void *inputs[] = {values, base};
    const float weights[] = {weight, 1};
    const hivei_terms terms = {inputs, weights, base ? 2U : 1U};
    return hivei_kernel_sum_f32(simd, out, &terms, count);
}

// f16 and bf16 are summed as f32, a block at a time, and rounded once.
static bool hivei_reduce_halves(hive_simd simd, hive_dtype dtype, void *out,
                                const void *const *inputs, const double *weights,
                                size_t input_count, size_t count) {
    __attribute__((aligned(64))) float values[HIVEI_BLOCK];
    __attribute__((aligned(64))) float sum[HIVEI_BLOCK];
    for (size_t at = 0; at < count; at += HIVEI_BLOCK) {
        size_t length = HIVEI_MIN(count - at, HIVEI_BLOCK);
        for (size_t i = 0; i < input_count; i++) {
            hivei_to_f32(simd, dtype, values, (const uint8_t *)inputs[i] + 2 * at, length);
            if (!hivei_add_scaled(simd, sum, i ? sum : NULL, (float)weights[i], values, length)) {
                return false;
            }
        }
        hivei_from_f32(simd, dtype, (uint8_t *)out + 2 * at, sum, length);
    }
    return true;
}

// The weighted mean of 1 to HIVEI_MAX_MEMBERS inputs, whose weights are positive and add up to 1.
// `out` may equal an input. False if an input is not finite. `out` is then partly written, but
// hivei_all_finite still tells the bad inputs from the good, even one that is `out`.
static bool hivei_reduce(hive_simd simd, hive_dtype dtype, void *out, const void *const *inputs,
                         const double *weights, size_t input_count, size_t count) {
    if (dtype == HIVE_F64) {
        const hivei_terms terms = {inputs, weights, input_count};
        return hivei_kernel_sum_f64(simd, out, &terms, count);
    }
    if (dtype != HIVE_F32) {
        return hivei_reduce_halves(simd, dtype, out, inputs, weights, input_count, count);
    }
    float rounded[HIVEI_MAX_MEMBERS];
    for (size_t i = 0; i < input_count; i++) {
        rounded[i] = (float)weights[i];
    }
    const hivei_terms terms = {inputs, rounded, input_count};
    return hivei_kernel_sum_f32(simd, out, &terms, count);
}

// -- Copying --

// memcpy for a piece of a copy that is too large to stay in cache. libc sees only the piece, and
// would first read every line that it is about to overwrite.
static void hivei_copy_past_cache(uint8_t *to, const uint8_t *from, size_t size) {
    size_t done = 0;
#ifdef HIVEI_X86
    done = HIVEI_MIN(-(uintptr_t)to % 64, size);
    memcpy(to, from, done);
    for (; done + 64 <= size; done += 64) {
        __builtin_prefetch(from + HIVEI_MIN(done + HIVEI_PREFETCH_BYTES, size));
        for (size_t at = done; at < done + 64; at += sizeof(__m128i)) {
            __m128i bytes = _mm_loadu_si128((const __m128i *)(const void *)(from + at));
            _mm_stream_si128((__m128i *)(void *)(to + at), bytes);
        }
    }
    _mm_sfence();
#endif
    memcpy(to + done, from + done, size - done);
}

// >>codecs: compresses tensors for the wire
//
// A tensor travels as blocks of HIVEI_BLOCK elements, of which the last may be short. Every call
// here starts at a block. All numbers are little-endian.
//
//   none             the elements as they are
//   bf16             each element as a bf16
//   16, 8 and 4 bit  for each block of n elements, with b bits to a level:
//                      f32 step     zero or a normal number
//                      i32 offset   at most HIVEI_CODEC_MAX_OFFSET in size
//                      u32 words    w = ceil(n * b / 32) of them
//                    Element i is (offset + level) * step, and its level is in word i % w, from
//                    bit b * (i / w) up. So a vector of any width unpacks with a shift and a mask.
//
// The levels run evenly from the block's least value to its greatest, moved by less than half a
// step so that zero stays zero. Decoding is one f32 product of an exact integer: it has no sum to
// fuse and no subnormal to flush, so it is the same everywhere. A decoded value is then rounded to
// the nearest finite value of the tensor's dtype.

#define HIVEI_CODEC_HEADER 8
#define HIVEI_CODEC_MAX_OFFSET (1 << 23)

// Added to an f32 below 2^22 in size, this leaves the nearest integer in the low bits.
#define HIVEI_CODEC_ROUNDER 0x1.8p23F
#define HIVEI_CODEC_MAX_STEPS 4e6 // from zero to any value, which keeps within that

typedef struct {
    __attribute__((aligned(64))) float values[HIVEI_BLOCK];
} hivei_block;

typedef struct {
    float step;
    int32_t offset;
    float inverse; // of the step; only an encoder has it
    unsigned bits;
    size_t word_count;
} hivei_grid;

// NULL if it is not a codec.
static const char *hivei_codec_name(hive_codec codec) {
    static const char *const names[] = {"none", "bf16", "16-bit", "8-bit", "4-bit"};
    return (size_t)codec < HIVEI_COUNT(names) ? names[codec] : NULL;
}

// The shape of a block of `length` levels, with no step yet.
static hivei_grid hivei_grid_of(hive_codec codec, size_t length) {
    hivei_grid grid = HIVEI_ZERO;
    grid.bits = codec == HIVE_CODEC_16BIT ? 16 : codec == HIVE_CODEC_8BIT ? 8 : 4;
    grid.word_count = (length * grid.bits + 31) / 32;
    return grid;
}

// The bytes that `count` elements take on the wire.
static uint64_t hivei_codec_size(hive_codec codec, hive_dtype dtype, uint64_t count) {
    if (codec == HIVE_CODEC_NONE || codec == HIVE_CODEC_BF16) {
        return count * hive_dtype_size(codec == HIVE_CODEC_NONE ? dtype : HIVE_BF16);
    }
    uint64_t whole = count / HIVEI_BLOCK;
    size_t rest = (size_t)(count % HIVEI_BLOCK);
    uint64_t word_count = whole * hivei_grid_of(codec, HIVEI_BLOCK).word_count +
                          hivei_grid_of(codec, rest).word_count;
    return (whole + (rest > 0)) * HIVEI_CODEC_HEADER + 4 * word_count;
}

// -- Levels --

// Maps the bits of an f32, as a signed integer, to one that sorts as the number does, and back.
// NaNs sort beyond the infinities.
#define HIVEI_SORTABLE(bits) ((bits) ^ ((bits) >> 31 & INT32_MAX))

// Widens `range`, the least and the greatest in sortable form, to take in `values`.
HIVEI_KERNEL(hivei_grid_range, 4, (int32_t range[2], const float *values), (range, values), {
    ints least = (ints)zeros + range[0];
    ints greatest = (ints)zeros + range[1];
    for (size_t i = first; i < end; i++) {
        ints key = HIVEI_SORTABLE(((const ints *)values)[i]);
        least = HIVEI_LESSER(least, key);
        greatest = HIVEI_GREATER(greatest, key);
    }
    int32_t low = INT32_MAX;
    int32_t high = INT32_MIN;
    for (int lane = 0; lane < lanes; lane++) {
        low = HIVEI_MIN(low, least[lane]);
        high = HIVEI_MAX(high, greatest[lane]);
    }
    range[0] = low;
    range[1] = high;
    return true;
})

HIVEI_KERNEL(hivei_grid_pack, 4, (void *out, const float *in, hivei_grid grid), (out, in, grid), {
    const ints top = (ints)zeros + ((1 << grid.bits) - 1);
    const uint32_t bottom = hivei_f32_bits(HIVEI_CODEC_ROUNDER) + (uint32_t)grid.offset;
    for (size_t i = first; i < end; i++) {
        const float *row = in;
        words word = zeros;
        for (unsigned shift = 0; shift < 32; shift += grid.bits) {
            floats steps = ((const floats *)row)[i] * HIVEI_SPLAT(grid.inverse);
            HIVEI_SETTLE(steps);
            steps += HIVEI_SPLAT(HIVEI_CODEC_ROUNDER);
            ints level = (ints)((words)steps - bottom);
            level = HIVEI_GREATER(level, (ints)zeros);
            word |= (words)HIVEI_LESSER(level, top) << shift;
            row += grid.word_count;
        }
        ((words *)out)[i] = word;
    }
    return true;
})

HIVEI_KERNEL(hivei_grid_unpack, 4, (float *out, const void *in, hivei_grid grid), (out, in, grid), {
    const uint32_t top = (1U << grid.bits) - 1;
    for (size_t i = first; i < end; i++) {
        float *row = out;
        words word = ((const words *)in)[i];
        for (unsigned shift = 0; shift < 32; shift += grid.bits) {
            ints steps = (ints)(word >> shift & top) + grid.offset;
            floats value = HIVEI_CONVERT(steps, floats) * HIVEI_SPLAT(grid.step);
            HIVEI_SETTLE(value);
            ((words *)row)[i] = HIVEI_SATURATE((words)value, HIVEI_F32_LARGEST);
            row += grid.word_count;
        }
    }
    return true;
})

// Lays the grid's levels over `values`. False if one of them is not finite.
static bool hivei_grid_fit(hive_simd simd, hivei_grid *grid, const float *values, size_t length) {
    int32_t range[2] = {INT32_MAX, INT32_MIN};
    hivei_grid_range(simd, range, values, length);
    if (range[0] < ~HIVEI_F32_LARGEST || range[1] > HIVEI_F32_LARGEST) {
        return false;
    }
    uint32_t least_bits = (uint32_t)HIVEI_SORTABLE(range[0]);
    if (range[0] == range[1] && (least_bits & HIVEI_F32_EXPONENT)) {
        // A constant block is exact: each element is one step from zero.
        grid->step = hivei_f32_of_bits(least_bits);
        grid->offset = 1;
        return true;
    }
    double least = hivei_f32_of_bits(least_bits);
    double greatest = hivei_f32_of_bits((uint32_t)HIVEI_SORTABLE(range[1]));
    double finest = HIVEI_MAX(HIVEI_MAX(-least, greatest) / HIVEI_CODEC_MAX_STEPS, 0x1p-126);
    double step = (greatest - least) / ((1 << grid->bits) - 1);
    grid->step = (float)HIVEI_MAX(step, finest);
    double inverse = 1.0 / grid->step;
    grid->inverse = (float)inverse;
    grid->offset = (int32_t)(least * inverse + (least < 0 ? -0.5 : 0.5));
    return true;
}

// Takes the step and the offset from a block's header. False if the format forbids them.
static bool hivei_grid_read(hivei_grid *grid, const uint8_t *header) {
    uint32_t step = hivei_load32(header);
    uint32_t exponent = step & HIVEI_F32_EXPONENT;
    grid->step = hivei_f32_of_bits(step);
    grid->offset = (int32_t)hivei_load32(header + 4);
    return (exponent ? exponent != HIVEI_F32_EXPONENT : !(step & ~HIVEI_F32_SIGN)) &&
           grid->offset >= -HIVEI_CODEC_MAX_OFFSET && grid->offset <= HIVEI_CODEC_MAX_OFFSET;
}

// -- One block of a lossy codec --

// False if a value is not finite.
static bool hivei_block_encode(hive_simd simd, hive_codec codec, uint8_t *wire, hivei_block *block,
                               size_t length) {
    if (codec == HIVE_CODEC_BF16) {
        hivei_from_f32(simd, HIVE_BF16, wire, block->values, length);
        return hivei_all_finite(simd, HIVE_F32, block->values, length);
    }
    hivei_grid grid = hivei_grid_of(codec, length);
    if (!hivei_grid_fit(simd, &grid, block->values, length)) {
        return false;
    }
    // A short block's last words have room to spare, which must not carry off old memory.
    for (size_t i = length; i * grid.bits < grid.word_count * 32; i++) {
        block->values[i] = block->values[0];
    }
    hivei_store32(wire, hivei_f32_bits(grid.step));
    hivei_store32(wire + 4, (uint32_t)grid.offset);
    return hivei_grid_pack(simd, wire + HIVEI_CODEC_HEADER, block->values, grid, grid.word_count);
}

// False if the block is not valid.
static bool hivei_block_decode(hive_simd simd, hive_codec codec, hivei_block *block,
                               const uint8_t *wire, size_t length) {
    if (codec == HIVE_CODEC_BF16) {
        hivei_to_f32(simd, HIVE_BF16, block->values, wire, length);
        return hivei_all_finite(simd, HIVE_BF16, wire, length);
    }
    hivei_grid grid = hivei_grid_of(codec, length);
    return hivei_grid_read(&grid, wire) &&
           hivei_grid_unpack(simd, block->values, wire + HIVEI_CODEC_HEADER, grid, grid.word_count);
}

// Decodes to the values that a tensor of `dtype` would hold.
static bool hivei_block_decode_as(hive_simd simd, hive_codec codec, hive_dtype dtype,
                                  hivei_block *block, const uint8_t *wire, size_t length) {
    if (!hivei_block_decode(simd, codec, block, wire, length)) {
        return false;
    }
    if (dtype == HIVE_F16 || dtype == HIVE_BF16) {
        uint16_t rounded[HIVEI_BLOCK];
        hivei_from_f32(simd, dtype, rounded, block->values, length);
        hivei_to_f32(simd, dtype, block->values, rounded, length);
    }
    return true;
}

// Writes what `wire`, the encoding of `block`, has lost of it. `loss` may be the block's values.
static void hivei_block_loss(hive_simd simd, hive_codec codec, hive_dtype dtype, void *loss,
                             const hivei_block *block, const uint8_t *wire, size_t length) {
    hivei_block decoded;
    hivei_block_decode_as(simd, codec, dtype, &decoded, wire, length);
    hivei_add_scaled(simd, loss, block->values, -1, decoded.values, length);
}

// -- Runs of blocks --

// False if a value is not finite, or is beyond the range of f32 under a lossy codec. Given both
// residuals, which may be one array, a lossy codec encodes data + residual and writes what it lost
// to `next_residual`.
static bool hivei_codec_encode(hive_simd simd, hive_codec codec, hive_dtype dtype, void *wire,
                               const void *data, size_t count, const float *residual,
                               float *next_residual) {
    size_t item_size = hive_dtype_size(dtype);
    if (codec == HIVE_CODEC_NONE) {
        hivei_copy(wire, data, count * item_size);
        return hivei_all_finite(simd, dtype, data, count);
    }
    bool feedback = residual && next_residual;
    hivei_block block;
    for (size_t at = 0; at < count; at += HIVEI_BLOCK) {
        size_t length = HIVEI_MIN(count - at, HIVEI_BLOCK);
        uint8_t *out = (uint8_t *)wire + hivei_codec_size(codec, dtype, at);
        hivei_to_f32(simd, dtype, block.values, (const uint8_t *)data + at * item_size, length);
        if (feedback &&
            !hivei_add_scaled(simd, block.values, block.values, 1, residual + at, length)) {
            return false;
        }
        if (!hivei_block_encode(simd, codec, out, &block, length)) {
            return false;
        }
        if (feedback) {
            hivei_block_loss(simd, codec, dtype, next_residual + at, &block, out, length);
        }
    }
    return true;
}

// Whether hivei_codec_decode would succeed.
static bool hivei_codec_valid(hive_simd simd, hive_codec codec, hive_dtype dtype, const void *wire,
                              size_t count) {
    if (codec == HIVE_CODEC_NONE || codec == HIVE_CODEC_BF16) {
        return hivei_all_finite(simd, codec == HIVE_CODEC_NONE ? dtype : HIVE_BF16, wire, count);
    }
    for (size_t at = 0; at < count; at += HIVEI_BLOCK) {
        hivei_grid grid;
        if (!hivei_grid_read(&grid, (const uint8_t *)wire + hivei_codec_size(codec, dtype, at))) {
            return false;
        }
    }
    return true;
}

// Takes any bytes. On success every value is finite; otherwise `data` is unspecified.
static bool hivei_codec_decode(hive_simd simd, hive_codec codec, hive_dtype dtype, void *data,
                               const void *wire, size_t count) {
    size_t item_size = hive_dtype_size(dtype);
    if (codec == HIVE_CODEC_NONE) {
        hivei_copy(data, wire, count * item_size);
        return hivei_all_finite(simd, dtype, wire, count);
    }
    hivei_block block;
    for (size_t at = 0; at < count; at += HIVEI_BLOCK) {
        size_t length = HIVEI_MIN(count - at, HIVEI_BLOCK);
        const uint8_t *in = (const uint8_t *)wire + hivei_codec_size(codec, dtype, at);
        if (!hivei_block_decode(simd, codec, &block, in, length)) {
            return false;
        }
        hivei_from_f32(simd, dtype, (uint8_t *)data + at * item_size, block.values, length);
    }
    return true;
}

// hivei_reduce from wire to wire. False if an input is not valid. Given a `residual`, a lossy codec
// adds to it `residual_scale` times what the output has lost of the mean.
static bool hivei_codec_reduce(hive_simd simd, hive_codec codec, hive_dtype dtype, void *wire_out,
                               const void *const *wire_inputs, const double *weights,
                               size_t input_count, size_t count, float *residual,
                               float residual_scale) {
    if (codec == HIVE_CODEC_NONE) {
        return hivei_reduce(simd, dtype, wire_out, wire_inputs, weights, input_count, count);
    }
    hivei_block block;
    hivei_block mean = HIVEI_ZERO;
    for (size_t at = 0; at < count; at += HIVEI_BLOCK) {
        size_t length = HIVEI_MIN(count - at, HIVEI_BLOCK);
        size_t position = (size_t)hivei_codec_size(codec, dtype, at);
        for (size_t i = 0; i < input_count; i++) {
            const uint8_t *in = (const uint8_t *)wire_inputs[i] + position;
            if (!hivei_block_decode_as(simd, codec, dtype, &block, in, length)) {
                return false;
            }
            hivei_add_scaled(simd, mean.values, i ? mean.values : NULL, (float)weights[i],
                             block.values, length);
        }
        uint8_t *out = (uint8_t *)wire_out + position;
        hivei_block_encode(simd, codec, out, &mean, length);
        if (residual) {
            hivei_block_loss(simd, codec, dtype, block.values, &mean, out, length);
            hivei_add_scaled(simd, residual + at, residual + at, residual_scale, block.values,
                             length);
        }
    }
    return true;
}

// >>tensors: checks, compares, hashes and copies lists of the user's tensors

#define HIVEI_MAX_ELEMENTS ((uint64_t)1 << 44) // in all

enum {
    HIVEI_MAX_TENSORS = 1 << 17,
    HIVEI_MAX_NAME = 255
};

static size_t hivei_data_size(const hive_tensor *tensor) {
    return tensor->count * hive_dtype_size(tensor->dtype);
}

// Such as: tensor 3 ("bias").
static hivei_text hivei_tensor_label(size_t index, hive_bytes name) {
    hivei_text label;
    char shown[48];
    hivei_escape(shown, sizeof shown, name.data, name.size);
    snprintf(label.text, sizeof label.text, name.size ? "tensor %zu (\"%s\")" : "tensor %zu%s",
             index, shown);
    return label;
}

// -- Checking --

static bool hivei_tensor_shape_fits(const hive_tensor *tensor) {
    uint64_t product = 1;
    for (int i = 0; i < tensor->dimensions; i++) {
        if (tensor->shape[i] < 0 ||
            __builtin_mul_overflow(product, (uint64_t)tensor->shape[i], &product)) {
            return false;
        }
    }
    return tensor->dimensions == 0 || product == tensor->count;
}

static bool hivei_tensor_overlaps_out(const hive_tensor *tensor) {
    uintptr_t data = (uintptr_t)tensor->data;
    uintptr_t out = (uintptr_t)tensor->out;
    uint64_t gap = data > out ? data - out : out - data;
    return out && gap > 0 && gap < (uint64_t)tensor->count * hive_dtype_size(tensor->dtype);
}

// What is wrong with it, or NULL.
static const char *hivei_tensor_problem(const hive_tensor *tensor) {
    size_t element_size = hive_dtype_size(tensor->dtype);
    if (element_size == 0) {
        return "has an unknown dtype";
    }
    if (!hivei_codec_name(tensor->codec)) {
        return "has an unknown codec";
    }
    if (tensor->codec != HIVE_CODEC_NONE && !hivei_dtype_is_float(tensor->dtype)) {
        return "has a codec, which only f32, f16, bf16 and f64 can have";
    }
    if (tensor->count > HIVEI_MIN(HIVEI_MAX_ELEMENTS, SIZE_MAX / element_size)) {
        return "is over the limit of 2^44 elements";
    }
    if (tensor->count > 0 && !tensor->data) {
        return "has no data";
    }
    if (hivei_bytes_of_text(tensor->name).size > HIVEI_MAX_NAME) {
        return "has a name over the limit of 255 bytes";
    }
    if (tensor->dimensions < 0 || tensor->dimensions > HIVE_MAX_DIMENSIONS ||
        (tensor->dimensions > 0 && !tensor->shape)) {
        return "needs from 0 to 8 `dimensions`, and a `shape` with that many";
    }
    if (!hivei_tensor_shape_fits(tensor)) {
        return "has a shape whose product is not its count";
    }
    return hivei_tensor_overlaps_out(tensor) ? "has an `out` that overlaps its `data`" : NULL;
}

static hive_status hivei_tensors_check(const hive_tensor *tensors, size_t count,
                                       hive_error *error) {
    if (count > HIVEI_MAX_TENSORS) {
        return hivei_fail(error, HIVE_E_LIMIT, "there are %zu tensors; the limit is %d", count,
                          HIVEI_MAX_TENSORS);
    }
    if (count > 0 && !tensors) {
        return hivei_fail(error, HIVE_E_INVALID, "`tensors` is NULL");
    }
    for (size_t i = 0; i < count; i++) {
        const char *problem = hivei_tensor_problem(&tensors[i]);
        if (problem) {
            return hivei_fail(error, HIVE_E_INVALID, "%s %s",
                              hivei_tensor_label(i, hivei_bytes_of_text(tensors[i].name)).text,
                              problem);
        }
    }
    return HIVE_OK;
}

static hive_status hivei_bundle_check(const hive_bundle *bundle, hive_error *error) {
    hive_bytes metadata = bundle->metadata;
    if (metadata.size > 0 && (!metadata.data || !hivei_is_one_value(metadata))) {
        return hivei_fail(
            error, HIVE_E_INVALID,
            "the metadata is not exactly one msgpack value; build it with a hive_writer");
    }
    return hivei_tensors_check(bundle->tensors, bundle->tensor_count, error);
}

// Tensors that are not floats count as finite.
static hive_status hivei_tensors_check_finite(hive_simd simd, const hive_tensor *tensors,
                                              size_t count, hive_error *error) {
    for (size_t i = 0; i < count; i++) {
        const hive_tensor *tensor = &tensors[i];
        if (hivei_dtype_is_float(tensor->dtype) &&
            !hivei_all_finite(simd, tensor->dtype, tensor->data, tensor->count)) {
            return hivei_fail(error, HIVE_E_NOT_FINITE, "%s holds a NaN or an infinity",
                              hivei_tensor_label(i, hivei_bytes_of_text(tensor->name)).text);
        }
    }
    return HIVE_OK;
}

// -- Comparing --

// Such as: 6 f32 [2,3].
static hivei_text hivei_tensor_form(const hive_tensor *tensor) {
    hivei_text form;
    int used = snprintf(form.text, sizeof form.text, "%zu %s", tensor->count,
                        hive_dtype_name(tensor->dtype));
    for (int i = 0; i < tensor->dimensions && (size_t)used < sizeof form.text; i++) {
        used += snprintf(form.text + used, sizeof form.text - (size_t)used, "%s%lld%s",
                         i == 0 ? " [" : ",", (long long)tensor->shape[i],
                         i + 1 == tensor->dimensions ? "]" : "");
    }
    return form;
}

// Whether `given`, which may be NULL, can fill `wanted`, the tensor at `index` of its list.
static hive_status hivei_tensor_check_fits(const hive_tensor *wanted, size_t index,
                                           const hive_tensor *given, hive_error *error) {
    hivei_text label = hivei_tensor_label(index, hivei_bytes_of_text(wanted->name));
    if (!given) {
        return hivei_fail(error, HIVE_E_LAYOUT, "%s is missing", label.text);
    }
    bool same_shape = wanted->dimensions == 0 || given->dimensions == 0 ||
                      (wanted->dimensions == given->dimensions &&
                       memcmp(wanted->shape, given->shape,
                              (size_t)wanted->dimensions * sizeof *wanted->shape) == 0);
    if (!same_shape || wanted->dtype != given->dtype || wanted->count != given->count) {
        return hivei_fail(error, HIVE_E_LAYOUT, "%s should be %s, but is %s", label.text,
                          hivei_tensor_form(wanted).text, hivei_tensor_form(given).text);
    }
    return HIVE_OK;
}

static int hivei_tensor_name_order(const void *left, const void *right) {
    const char *first = (*(const hive_tensor *const *)left)->name;
    const char *second = (*(const hive_tensor *const *)right)->name;
    return strcmp(first ? first : "", second ? second : "");
}

// Pointers to the tensors in the order of their names, for the caller to release; or NULL.
static const hive_tensor **hivei_tensors_sort(const hive_allocator *allocator,
                                              const hive_tensor *tensors, size_t count) {
    const hive_tensor **sorted = HIVEI_NEW(allocator, const hive_tensor *, count);
    if (sorted) {
        for (size_t i = 0; i < count; i++) {
            sorted[i] = &tensors[i];
        }
        qsort(sorted, count, sizeof(const hive_tensor *), hivei_tensor_name_order);
    }
    return sorted;
}

// -- Bundles --

// The tensor at the same index comes first, so that lists with repeated names match themselves.
static const hive_tensor *hivei_bundle_source(const hive_bundle *bundle, const hive_tensor **sorted,
                                              const hive_tensor *wanted, size_t index) {
    const hive_tensor *beside = index < bundle->tensor_count ? &bundle->tensors[index] : NULL;
    if (hivei_bytes_of_text(wanted->name).size == 0 ||
        (beside && hivei_tensor_name_order(&beside, &wanted) == 0)) {
        return beside;
    }
    const hive_tensor *const *found =
        (const hive_tensor *const *)bsearch(&wanted, sorted, bundle->tensor_count,
                                            sizeof(const hive_tensor *), hivei_tensor_name_order);
    return found ? *found : NULL;
}

// hive_bundle_read, for arguments that have been checked.
static hive_status hivei_bundle_read(const hive_allocator *allocator, const hive_bundle *bundle,
                                     const hive_tensor *tensors, size_t count, hive_error *error) {
    const hive_tensor **sorted =
        hivei_tensors_sort(allocator, bundle->tensors, bundle->tensor_count);
    hive_status status = sorted ? HIVE_OK : hivei_fail_memory(error);
    for (size_t i = 0; i < count && status == HIVE_OK; i++) {
        const hive_tensor *source = hivei_bundle_source(bundle, sorted, &tensors[i], i);
        status = hivei_tensor_check_fits(&tensors[i], i, source, error);
    }
    for (size_t i = 0; i < count && status == HIVE_OK; i++) {
        const hive_tensor *source = hivei_bundle_source(bundle, sorted, &tensors[i], i);
        if (source->data != tensors[i].data) {
            hivei_copy(tensors[i].data, source->data, hivei_data_size(source));
        }
    }
    hivei_release(allocator, sorted);
    return status;
}

static const hive_bundle *hivei_bundle_or_empty(const hive_bundle *bundle) {
    static const hive_bundle empty = HIVEI_ZERO;
    return bundle ? bundle : &empty;
}

hive_status hive_bundle_read(const hive_bundle *bundle, const hive_tensor *tensors, size_t count,
                             hive_error *error) {
    const hive_allocator allocator = HIVEI_ZERO;
    bundle = hivei_bundle_or_empty(bundle);
    hive_status status = hivei_tensors_check(tensors, count, error);
    if (status == HIVE_OK) {
        status = hivei_tensors_check(bundle->tensors, bundle->tensor_count, error);
    }
    return status == HIVE_OK ? hivei_bundle_read(&allocator, bundle, tensors, count, error)
                             : status;
}

const hive_tensor *hive_bundle_find(const hive_bundle *bundle, const char *name) {
    for (size_t i = 0; bundle && i < bundle->tensor_count; i++) {
        if (hivei_bytes_equal(hivei_bytes_of_text(bundle->tensors[i].name),
                              hivei_bytes_of_text(name))) {
            return &bundle->tensors[i];
        }
    }
    return NULL;
}

void hive_model_hash(uint8_t digest[32], const hive_tensor *tensors, size_t count) {
    hivei_sha256 hash;
    hivei_sha256_begin(&hash);
    for (size_t i = 0; i < count; i++) {
        hivei_sha256_add(&hash, tensors[i].data, hivei_data_size(&tensors[i]));
    }
    hivei_sha256_end(&hash, digest);
}

// -- Parcels --
// A parcel is a bundle that owns all that it points to. Open it, describe each tensor, and then
// allocate. It starts zeroed, may be moved, and must be freed whatever the outcome.

enum {
    HIVEI_PARCEL_ALIGNMENT = 8
};

typedef struct {
    hive_bundle bundle;
    hive_tensor *tensors;
    int64_t *shapes;
    uint8_t *text; // the metadata, and then the names
    size_t text_size;
    uint8_t *data; // the tensors in order, each padded with zeros to the alignment
    uint64_t data_size;
} hivei_parcel;

static void hivei_parcel_free(const hive_allocator *allocator, hivei_parcel *parcel) {
    hivei_release(allocator, parcel->tensors);
    hivei_release(allocator, parcel->shapes);
    hivei_release(allocator, parcel->text);
    hivei_release(allocator, parcel->data);
    memset(parcel, 0, sizeof *parcel);
}

// Makes room for `count` tensors whose names take `name_bytes` in all. False means out of memory.
static bool hivei_parcel_open(const hive_allocator *allocator, hivei_parcel *parcel,
                              hive_bytes metadata, size_t count, size_t name_bytes) {
    parcel->tensors = HIVEI_NEW(allocator, hive_tensor, count);
    parcel->shapes = HIVEI_NEW(allocator, int64_t, count * HIVE_MAX_DIMENSIONS);
    parcel->text = HIVEI_NEW(allocator, uint8_t, metadata.size + name_bytes + count);
    if (!parcel->tensors || !parcel->shapes || !parcel->text) {
        return false;
    }
    hivei_copy(parcel->text, metadata.data, metadata.size);
    parcel->text_size = metadata.size;
    parcel->bundle.metadata = hivei_bytes(parcel->text, metadata.size);
    parcel->bundle.tensors = parcel->tensors;
    return true;
}

static uint64_t hivei_parcel_padded(const hive_tensor *tensor) {
    uint64_t size = (uint64_t)tensor->count * hive_dtype_size(tensor->dtype);
    return size + -size % HIVEI_PARCEL_ALIGNMENT;
}

// Appends a tensor with the count, dtype, shape and codec of `like`, which are within the limits.
static void hivei_parcel_describe(hivei_parcel *parcel, const hive_tensor *like, hive_bytes name) {
    int64_t *shape = parcel->shapes + parcel->bundle.tensor_count * HIVE_MAX_DIMENSIONS;
    hive_tensor *tensor = &parcel->tensors[parcel->bundle.tensor_count++];
    hivei_copy(shape, like->shape, (size_t)like->dimensions * sizeof *shape);
    hivei_copy(parcel->text + parcel->text_size, name.data, name.size);
    *tensor = *like;
    tensor->data = NULL;
    tensor->out = NULL;
    tensor->shape = shape;
    tensor->name = (const char *)parcel->text + parcel->text_size;
    parcel->text_size += name.size + 1;
    parcel->data_size += hivei_parcel_padded(tensor);
}

// Gives each tensor its data, unwritten. False means out of memory.
static bool hivei_parcel_allocate(const hive_allocator *allocator, hivei_parcel *parcel) {
    if (parcel->data_size <= SIZE_MAX / 2) {
        parcel->data = (uint8_t *)hivei_allocate_raw(allocator, (size_t)parcel->data_size);
    }
    uint8_t *next = parcel->data;
    for (size_t i = 0; next && i < parcel->bundle.tensor_count; i++) {
        hive_tensor *tensor = &parcel->tensors[i];
        size_t size = hivei_data_size(tensor);
        size_t padded = (size_t)hivei_parcel_padded(tensor);
        tensor->data = next;
        memset(next + size, 0, padded - size);
        next += padded;
    }
    return parcel->data != NULL;
}

// Opens a parcel with the metadata and the forms of a bundle that has been checked.
static bool hivei_parcel_outline(const hive_allocator *allocator, hivei_parcel *parcel,
                                 const hive_bundle *like) {
    size_t name_bytes = 0;
    for (size_t i = 0; i < like->tensor_count; i++) {
        name_bytes += hivei_bytes_of_text(like->tensors[i].name).size;
    }
    if (!hivei_parcel_open(allocator, parcel, like->metadata, like->tensor_count, name_bytes)) {
        return false;
    }
    for (size_t i = 0; i < like->tensor_count; i++) {
        hivei_parcel_describe(parcel, &like->tensors[i],
                              hivei_bytes_of_text(like->tensors[i].name));
    }
    return true;
}

// The same, with room for the values.
static bool hivei_parcel_like(const hive_allocator *allocator, hivei_parcel *parcel,
                              const hive_bundle *like) {
    return hivei_parcel_outline(allocator, parcel, like) &&
           hivei_parcel_allocate(allocator, parcel);
}

// The two lists have the same forms.
static void hivei_tensors_copy(const hive_tensor *to, const hive_tensor *from, size_t count) {
    for (size_t i = 0; i < count; i++) {
        hivei_copy(to[i].data, from[i].data, hivei_data_size(&from[i]));
    }
}

static bool hivei_parcel_copy(const hive_allocator *allocator, hivei_parcel *parcel,
                              const hive_bundle *bundle) {
    bool made = hivei_parcel_like(allocator, parcel, bundle);
    if (made) {
        hivei_tensors_copy(parcel->tensors, bundle->tensors, bundle->tensor_count);
    }
    return made;
}

// >>balance: divides the work of a round by bandwidth
//
// In a group of n, a member with bandwidth b that reduces the fraction f of the tensor takes the
// time (1 + (n - 2) f) / b. Within a time t it can so reduce in proportion to t b - 1, its score.
// The best t is the least at which the scores add up to n - 2, but no less than the slowest member
// needs for its own tensor.
//
// Every member works the shares out for itself and all must agree, so this is done in integers.

#define HIVEI_BANDWIDTH_UNKNOWN UINT32_MAX
#define HIVEI_BALANCE_MAX_SIZE ((uint64_t)1 << 48)

// What an unknown bandwidth counts as.
static uint64_t hivei_balance_mean(const uint32_t *bandwidths, size_t count) {
    uint64_t sum = 0;
    uint64_t known = 0;
    for (size_t i = 0; i < count; i++) {
        if (bandwidths[i] != 0 && bandwidths[i] != HIVEI_BANDWIDTH_UNKNOWN) {
            sum += bandwidths[i];
            known++;
        }
    }
    return known ? (sum + known / 2) / known : 1;
}

// Writes the scores, multiplied through by t's denominator, and returns their sum. A score is
// below 2^41, and the sum is below 2^49.
static uint64_t hivei_balance_score(const uint32_t *bandwidths, size_t count, uint64_t *scores) {
    uint64_t mean = hivei_balance_mean(bandwidths, count);
    uint64_t slowest = UINT32_MAX;
    uint64_t sum = 0;
    uint64_t able = 0;
    for (size_t i = 0; i < count; i++) {
        scores[i] = bandwidths[i] == HIVEI_BANDWIDTH_UNKNOWN ? mean : bandwidths[i];
        if (scores[i]) {
            slowest = HIVEI_MIN(slowest, scores[i]);
            sum += scores[i];
            able++;
        }
    }
    // t is the larger of level / sum and 1 / slowest.
    uint64_t level = count + able - 2;
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        if (scores[i] && count <= 2) {
            scores[i] = 1;
        } else if (scores[i]) {
            scores[i] = level * slowest > sum ? level * scores[i] - sum : scores[i] - slowest;
        }
        total += scores[i];
    }
    return total;
}

// size * score / total, rounded down: long division by 13 bits, since the product is too wide.
static uint64_t hivei_balance_share(uint64_t size, uint64_t score, uint64_t total) {
    uint64_t quotient = 0;
    uint64_t remainder = 0;
    for (int shift = 39; shift >= 0; shift -= 13) {
        remainder = (remainder << 13) + (size >> shift & 0x1fff) * score;
        quotient = (quotient << 13) + remainder / total;
        remainder %= total;
    }
    return quotient;
}

// The member with the highest score / (share + 1). The cross products may wrap, but shares are
// nearly in proportion to scores, so the difference of the products is small and its sign is right.
static size_t hivei_balance_neediest(const uint64_t *scores, const uint64_t *shares, size_t count) {
    size_t best = 0;
    for (size_t i = 1; i < count; i++) {
        if ((int64_t)(scores[i] * (shares[best] + 1) - scores[best] * (shares[i] + 1)) > 0) {
            best = i;
        }
    }
    return best;
}

// As hive_balance, for up to HIVEI_MAX_MEMBERS and HIVEI_BALANCE_MAX_SIZE. False if every bandwidth
// is 0.
static bool hivei_balance(uint64_t size, const uint32_t *bandwidths, size_t count,
                          uint64_t min_size, uint64_t *shares) {
    uint64_t scores[HIVEI_MAX_MEMBERS];
    uint64_t total = hivei_balance_score(bandwidths, count, scores);
    if (total == 0) {
        return false;
    }
    uint64_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        shares[i] = hivei_balance_share(size, scores[i], total);
        kept += shares[i] >= min_size ? scores[i] : 0;
    }
    uint64_t left = size;
    for (size_t i = 0; i < count; i++) {
        if (kept > 0 && kept < total) {
            scores[i] = shares[i] >= min_size ? scores[i] : 0;
            shares[i] = hivei_balance_share(size, scores[i], kept);
        }
        left -= shares[i];
    }
    for (; left > 0; left--) {
        shares[hivei_balance_neediest(scores, shares, count)]++;
    }
    return true;
}

// A checked bandwidth as an integer. Only ratios matter, so the fastest gets nearly all 32 bits.
static uint32_t hivei_balance_scale(double bandwidth, double fastest) {
    if (bandwidth <= 0) {
        return bandwidth < 0 ? HIVEI_BANDWIDTH_UNKNOWN : 0;
    }
    volatile double ratio = bandwidth / fastest; // -ffast-math would divide 4e9, and may overflow
    return (uint32_t)HIVEI_MAX(ratio * 4e9 + 0.5, 1);
}

hive_status hive_balance(uint64_t size, const double *bandwidths, size_t count, uint64_t min_size,
                         uint64_t *shares, hive_error *error) {
    if (!bandwidths || !shares || count == 0) {
        return hivei_fail(error, HIVE_E_INVALID,
                          "balancing needs at least one bandwidth, and room for the shares");
    }
    if (count > HIVEI_MAX_MEMBERS) {
        return hivei_fail(error, HIVE_E_LIMIT, "can't balance %zu members: the limit is %d", count,
                          HIVEI_MAX_MEMBERS);
    }
    if (size > HIVEI_BALANCE_MAX_SIZE) {
        return hivei_fail(error, HIVE_E_LIMIT, "can't balance %llu elements: the limit is 2^48",
                          (unsigned long long)size);
    }
    double fastest = 0;
    for (size_t i = 0; i < count; i++) {
        if (!hivei_is_finite(bandwidths[i]) ||
            (bandwidths[i] < 0 && bandwidths[i] != HIVE_BANDWIDTH_UNKNOWN)) {
            return hivei_fail(error, HIVE_E_INVALID,
                              "bandwidth %zu is %g: it must be finite and at least 0, or "
                              "HIVE_BANDWIDTH_UNKNOWN",
                              i, bandwidths[i]);
        }
        fastest = HIVEI_MAX(fastest, bandwidths[i]);
    }
    uint32_t scaled[HIVEI_MAX_MEMBERS];
    for (size_t i = 0; i < count; i++) {
        scaled[i] = hivei_balance_scale(bandwidths[i], fastest);
    }
    if (!hivei_balance(size, scaled, count, min_size, shares)) {
        return hivei_fail(error, HIVE_E_INVALID, "every bandwidth is 0, so no member can reduce");
    }
    return HIVE_OK;
}

// >>io: the table of functions through which every protocol meets the outside
//
// The backends below fill it with system calls, and the simulator with a virtual network.
// Functions that return int give 0 or an errno. Times are in microseconds.

#define HIVEI_MILLISECOND ((int64_t)1000)
#define HIVEI_SECOND (1000 * HIVEI_MILLISECOND)

// An IPv4 host is held as ::ffff:a.b.c.d. There is no padding, so it can be compared and hashed.
typedef struct {
    uint8_t host[16];
    uint16_t port;
} hivei_address;

// A peer and where to dial it. Port 0 means that it can't be dialled.
typedef struct {
    hive_id id;
    hivei_address address;
} hivei_contact;

// The start of a backend's own struct.
typedef struct {
    int descriptor;
} hivei_socket;

typedef struct {
    void *data;
    size_t size;
} hivei_slice;

typedef enum {
    HIVEI_ACCEPT,      // sets `accepted` and `address`
    HIVEI_CONNECT,     // to `address`
    HIVEI_SEND,        // some of `parts`, at least a byte
    HIVEI_RECEIVE,     // into `parts`; a result of 0 is the end of the stream
    HIVEI_RECEIVE_FROM // one datagram into parts[0], cut to fit; sets `address`
} hivei_request_kind;

enum {
    HIVEI_MAX_PARTS = 8
};

// A socket has at most one request that reads (accept, receive) and one that writes (connect,
// send) at a time. From submit until it is reaped or cancelled, a request belongs to the backend.
typedef struct hivei_request {
    hivei_request_kind kind;
    hivei_socket *socket;
    hivei_slice parts[HIVEI_MAX_PARTS];
    size_t part_count;
    hivei_address address;
    hivei_socket *accepted;
    int64_t result;  // bytes moved, or a negated errno
    hivei_list item; // the backend's, until reap puts it in the list of finished requests
    bool active;     // the loop's: submitted, and `done` has not run
    void (*done)(struct hivei_request *request);
} hivei_request;

typedef struct hivei_io hivei_io;

struct hivei_io {
    hive_backend backend;
    int descriptor; // readable when reap would find something that `busy` doesn't report

    int64_t (*now)(hivei_io *io);        // monotonic
    int64_t (*wall_clock)(hivei_io *io); // since 1970; may be wrong, and may jump
    int (*random)(hivei_io *io, void *out, size_t size);

    // Looks up a host name, and may block. Sets the hosts of up to *count addresses, and *count.
    int (*resolve)(hivei_io *io, const char *name, hivei_address *addresses, size_t *count);
    // The host of this machine that others would best reach it by, for a socket bound to the
    // wildcard `bound`: the one that leads to `peer`, if that isn't NULL. Sends nothing.
    int (*own_host)(hivei_io *io, const hivei_address *bound, const hivei_address *peer,
                    hivei_address *own);

    // Binds TCP and UDP to one port, and writes it back if it was 0. [::] takes IPv4 too.
    int (*listen)(hivei_io *io, hivei_address *address, hivei_socket **stream,
                  hivei_socket **datagram);
    int (*open_stream)(hivei_io *io, const hivei_address *peer, hivei_socket **stream);
    // The socket has no request. Bytes that were sent are still delivered.
    void (*close)(hivei_io *io, hivei_socket *socket);
    // Never blocks: a datagram that doesn't fit is dropped.
    int (*send_datagram)(hivei_io *io, hivei_socket *socket, const hivei_address *to,
                         hive_bytes datagram);

    // May only queue, and can't fail: an error is the request's result.
    void (*submit)(hivei_io *io, hivei_request *request);
    // Takes back a request that was not reaped. On return its memory is untouched for good, and
    // `result` is what it had achieved, or -ECANCELED.
    void (*cancel)(hivei_io *io, hivei_request *request);
    // Starts what is queued, so that sends go out even if the caller never polls again.
    void (*flush)(hivei_io *io);
    // Starts what is queued, waits up to `wait` if nothing has finished, and appends what has.
    void (*reap)(hivei_io *io, int64_t wait, hivei_list *finished);
    // Whether reap has work that `descriptor` doesn't show. Makes no system call.
    bool (*busy)(const hivei_io *io);

    // Optional: a call from the user may have changed hive_timeout_ms.
    void (*touched)(hivei_io *io);
    // Every socket is closed.
    void (*destroy)(hivei_io *io);
};

// >>platform: clocks, randomness, files, signals between threads, and threads
//
// Functions that return int give 0 or an errno.

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

#if !defined(CLOCK_MONOTONIC) || !defined(O_CLOEXEC) || !defined(F_LOCK)
#error "POSIX is hidden: include hive.h before any system header, or compile with -D_DEFAULT_SOURCE"
#endif

enum {
    HIVEI_MAX_PATH = 4096
};

static hivei_text hivei_errno_text(int failure) {
    hivei_text out;
    snprintf(out.text, sizeof out.text, "%s", strerror(failure));
    return out;
}

// For a system call that has just returned `result`.
static int hivei_errno_of(long result) {
    return result < 0 ? errno : 0;
}

static int64_t hivei_system_time(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (int64_t)time.tv_sec * HIVEI_SECOND + time.tv_nsec / 1000;
}

// Rounds up, since a wait that ends early would spin until its timer is due.
static int hivei_wait_milliseconds(int64_t wait) {
    return (int)HIVEI_MIN((wait + HIVEI_MILLISECOND - 1) / HIVEI_MILLISECOND, INT_MAX);
}

static int hivei_system_random(void *out, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = getrandom((uint8_t *)out + done, size - done, 0);
        if (count < 0 && errno != EINTR) {
            return errno;
        }
        done += (size_t)HIVEI_MAX(count, 0);
    }
    return 0;
}

// -- Files --

// Stops short only at the end of the file.
static int hivei_file_fill(int descriptor, void *out, size_t capacity, size_t *size) {
    *size = 0;
    while (*size < capacity) {
        ssize_t count = read(descriptor, (uint8_t *)out + *size, capacity - *size);
        if (count == 0 || (count < 0 && errno != EINTR)) {
            return hivei_errno_of(count);
        }
        *size += (size_t)HIVEI_MAX(count, 0);
    }
    return 0;
}

static int hivei_file_write(int descriptor, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = write(descriptor, (const uint8_t *)data + done, size - done);
        if (count < 0 && errno != EINTR) {
            return errno;
        }
        done += (size_t)HIVEI_MAX(count, 0);
    }
    return 0;
}

// Reads a whole file, or gives EFBIG.
static int hivei_file_read(const char *path, void *out, size_t capacity, size_t *size) {
    *size = 0;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        return errno;
    }
    uint8_t beyond = 0;
    size_t excess = 0;
    int failure = hivei_file_fill(descriptor, out, capacity, size);
    if (!failure && *size == capacity) {
        failure = hivei_file_fill(descriptor, &beyond, 1, &excess);
    }
    close(descriptor);
    return excess > 0 ? EFBIG : failure;
}

// Creates a file that only its owner can read, or gives EEXIST. It is written under another name
// and then linked, so neither a crash nor a racing reader sees a part of it.
static int hivei_file_create(const char *path, const void *data, size_t size) {
    unsigned long long tag = 0;
    int failure = hivei_system_random(&tag, sizeof tag);
    if (failure) {
        return failure;
    }
    char draft[HIVEI_MAX_PATH];
    if ((size_t)snprintf(draft, sizeof draft, "%s.%llx", path, tag) >= sizeof draft) {
        return ENAMETOOLONG;
    }
    int descriptor = open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (descriptor < 0) {
        return errno;
    }
    failure = hivei_file_write(descriptor, data, size);
    if (!failure && (fsync(descriptor) < 0 || link(draft, path) < 0)) {
        failure = errno;
    }
    close(descriptor);
    unlink(draft);
    return failure;
}

// -- Signals: descriptors that are readable from a raise until a clear --

static int hivei_signal_open(int *descriptor) {
    *descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return hivei_errno_of(*descriptor);
}

static void hivei_signal_raise(int descriptor) {
    uint64_t one = 1;
    hivei_file_write(descriptor, &one, sizeof one);
}

static void hivei_signal_clear(int descriptor) {
    uint64_t raises = 0;
    size_t size = 0;
    hivei_file_fill(descriptor, &raises, sizeof raises, &size);
}

static void hivei_signal_close(int descriptor) {
    if (descriptor >= 0) {
        close(descriptor);
    }
}

// Waits for either descriptor, and says whether the first is readable. The second may be -1.
static bool hivei_wait_readable(int first, int second, int64_t wait) {
    struct pollfd watched[2] = {{first, POLLIN, 0}, {second, POLLIN, 0}};
    return poll(watched, 2, hivei_wait_milliseconds(wait)) > 0 && (watched[0].revents & POLLIN);
}

// -- Threads --

// The thread blocks all signals, so that the program's handlers never run on it.
static int hivei_thread_start(pthread_t *thread, void *(*run)(void *), void *argument) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return failure;
}

static void hivei_thread_yield(void) {
    sched_yield();
}

// >>address: classifies, prints, parses and encodes addresses
//
// On the wire, an address is a binary: 4 or 16 bytes of host, then the port, big-endian.

#include <arpa/inet.h>

enum {
    HIVEI_IPV4_OFFSET = 12,
    HIVEI_MAX_HOST_NAME = 253,
    HIVEI_ADDRESSES_PER_NAME = 64,
    HIVEI_QUOTED_ENTRY = 80 // as much of an entry as an error repeats
};

static hivei_address hivei_address_of_ipv4(const void *host, uint16_t port) {
    hivei_address address = {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}, port};
    memcpy(address.host + HIVEI_IPV4_OFFSET, host, 4);
    return address;
}

static bool hivei_address_same_host(const hivei_address *left, const hivei_address *right) {
    return memcmp(left->host, right->host, sizeof left->host) == 0;
}

static bool hivei_address_equal(const hivei_address *left, const hivei_address *right) {
    return left->port == right->port && hivei_address_same_host(left, right);
}

static bool hivei_address_is_ipv4(const hivei_address *address) {
    return hivei_load64(address->host) == 0 && hivei_load32(address->host + 8) == 0xffff0000U;
}

static bool hivei_address_is_loopback(const hivei_address *address) {
    if (hivei_address_is_ipv4(address)) {
        return address->host[HIVEI_IPV4_OFFSET] == 127;
    }
    return hivei_load64(address->host) == 0 && hivei_load64(address->host + 8) == 1ULL << 56;
}

static bool hivei_address_is_wildcard(const hivei_address *address) {
    if (hivei_address_is_ipv4(address)) {
        return hivei_load32(address->host + HIVEI_IPV4_OFFSET) == 0;
    }
    return hivei_load64(address->host) == 0 && hivei_load64(address->host + 8) == 0;
}

// Whether it names one machine. An IPv6 link-local host doesn't, without its interface.
static bool hivei_address_is_unicast(const hivei_address *address) {
    const uint8_t *host = address->host;
    if (hivei_address_is_ipv4(address)) {
        host += HIVEI_IPV4_OFFSET;
        return host[0] != 0 && (host[0] & 0xf0) != 224 && hivei_load32(host) != UINT32_MAX;
    }
    bool link_local = host[0] == 0xfe && (host[1] & 0xc0) == 0x80;
    return host[0] != 0xff && !link_local && !hivei_address_is_wildcard(address);
}

static bool hivei_address_is_dialable(const hivei_address *address) {
    return address->port != 0 && hivei_address_is_unicast(address);
}

static hivei_text hivei_address_text(const hivei_address *address) {
    hivei_text out;
    char host[INET6_ADDRSTRLEN];
    if (hivei_address_is_ipv4(address)) {
        inet_ntop(AF_INET, address->host + HIVEI_IPV4_OFFSET, host, sizeof host);
        snprintf(out.text, sizeof out.text, "%s:%d", host, address->port);
    } else {
        inet_ntop(AF_INET6, address->host, host, sizeof host);
        snprintf(out.text, sizeof out.text, "[%s]:%d", host, address->port);
    }
    return out;
}

// -- The wire --

static void hivei_write_address(hive_writer *writer, const hivei_address *address) {
    uint8_t bytes[18];
    memcpy(bytes, address->host, 16);
    bytes[16] = (uint8_t)(address->port >> 8);
    bytes[17] = (uint8_t)address->port;
    size_t skipped = hivei_address_is_ipv4(address) ? HIVEI_IPV4_OFFSET : 0;
    hive_write_binary(writer, bytes + skipped, sizeof bytes - skipped);
}

// Zeroes `address` on error.
static void hivei_read_address(hive_reader *reader, hivei_address *address) {
    hive_bytes bytes = hive_read_binary(reader);
    memset(address, 0, sizeof *address);
    if (bytes.size == 6) {
        *address = hivei_address_of_ipv4(bytes.data, 0);
    } else if (bytes.size == 18) {
        memcpy(address->host, bytes.data, sizeof address->host);
    } else {
        hivei_reader_fail(reader, "an address is neither 6 nor 18 bytes");
        return;
    }
    address->port = (uint16_t)(bytes.data[bytes.size - 2] << 8 | bytes.data[bytes.size - 1]);
}

// -- Text that people type --

// One "host:port" of a setting.
typedef struct {
    const char *setting;
    hive_bytes text;
    char name[HIVEI_MAX_HOST_NAME + 1]; // empty if the host is numeric
    hivei_address addresses[HIVEI_ADDRESSES_PER_NAME];
    size_t count;
} hivei_address_entry;

static hive_status hivei_address_refuse(const hivei_address_entry *entry, hive_status status,
                                        const char *problem, hive_error *error) {
    bool cut = entry->text.size > HIVEI_QUOTED_ENTRY;
    return hivei_fail(error, status, "`%s`: \"%.*s%s\" %s", entry->setting,
                      cut ? (int)HIVEI_QUOTED_ENTRY : (int)entry->text.size,
                      (const char *)entry->text.data, cut ? "..." : "", problem);
}

static bool hivei_address_parse_port(hive_bytes digits, uint16_t *port) {
    uint32_t value = 0;
    for (size_t i = 0; i < digits.size; i++) {
        uint32_t digit = digits.data[i] - (uint32_t)'0';
        value = value * 10 + digit;
        if (digit > 9 || value > UINT16_MAX) {
            return false;
        }
    }
    *port = (uint16_t)value;
    return digits.size > 0;
}

// Digits and dots alone are a mistyped number, which the resolver would read in surprising ways.
static bool hivei_address_is_name(const char *host) {
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_";
    return !host[strspn(host, allowed)] && host[strspn(host, "0123456789.")];
}

// Sets the entry's name, or its first address. Returns what is wrong with the host, or NULL.
static const char *hivei_address_parse_host(hivei_address_entry *entry, hive_bytes host) {
    if (host.size == 0) {
        return "has no host; 0.0.0.0 means every interface, and 127.0.0.1 this machine alone";
    }
    if (host.size > HIVEI_MAX_HOST_NAME) {
        return "has a host over the limit of 253 characters";
    }
    char text[HIVEI_MAX_HOST_NAME + 1] = HIVEI_ZERO;
    memcpy(text, host.data, host.size);
    uint8_t ipv4[4];
    if (text[0] == '[' && text[host.size - 1] == ']') {
        text[host.size - 1] = '\0';
        bool valid = inet_pton(AF_INET6, text + 1, entry->addresses[0].host) == 1;
        return valid ? NULL : "has no IPv6 address between its brackets";
    }
    if (inet_pton(AF_INET, text, ipv4) == 1) {
        entry->addresses[0] = hivei_address_of_ipv4(ipv4, 0);
        return NULL;
    }
    if (strstr(text, "://")) {
        return "is a URL; write only host:port";
    }
    if (strchr(text, ':')) {
        return "has several colons; write an IPv6 host in brackets, as [::1]:port";
    }
    memcpy(entry->name, text, sizeof text);
    return hivei_address_is_name(text) ? NULL : "has neither an IP address nor a name as its host";
}

// Returns what is wrong with the entry, or NULL.
static const char *hivei_address_parse(hivei_address_entry *entry, uint16_t *port) {
    hive_bytes text = entry->text;
    size_t digits = text.size;
    while (digits > 0 && text.data[digits - 1] != ':' && text.data[digits - 1] != ']') {
        digits--;
    }
    if (digits == 0 || digits == text.size || text.data[digits - 1] != ':') {
        return "has no port; write host:port";
    }
    const char *problem = hivei_address_parse_host(entry, hivei_bytes(text.data, digits - 1));
    if (!problem &&
        !hivei_address_parse_port(hivei_bytes(text.data + digits, text.size - digits), port)) {
        return "has a port that is not a number up to 65535";
    }
    return problem;
}

// Finds the addresses of an entry whose setting and text are set. HIVE_E_UNREACHABLE means that it
// is well formed, but that its name didn't resolve.
static hive_status hivei_address_look_up(hivei_io *io, hivei_address_entry *entry,
                                         hive_error *error) {
    uint16_t port = 0;
    entry->name[0] = '\0';
    const char *problem = hivei_address_parse(entry, &port);
    if (problem) {
        return hivei_address_refuse(entry, HIVE_E_INVALID, problem, error);
    }
    entry->count = entry->name[0] ? HIVEI_COUNT(entry->addresses) : 1;
    int failure =
        entry->name[0] ? io->resolve(io, entry->name, entry->addresses, &entry->count) : 0;
    if (failure || entry->count == 0) {
        char cause[128];
        snprintf(cause, sizeof cause, "doesn't resolve: %s",
                 failure && failure != ENOENT ? hivei_errno_text(failure).text : "no such host");
        return hivei_address_refuse(entry, HIVE_E_UNREACHABLE, cause, error);
    }
    for (size_t i = 0; i < entry->count; i++) {
        entry->addresses[i].port = port;
    }
    return HIVE_OK;
}

// One address, whose port may be 0. Of a name's addresses, IPv4 wins: more peers can reach it.
static hive_status hivei_address_resolve(hivei_io *io, const char *setting, const char *text,
                                         hivei_address *address, hive_error *error) {
    hivei_address_entry entry = HIVEI_ZERO;
    entry.setting = setting;
    entry.text = hivei_trim(hivei_bytes_of_text(text));
    hive_status status = hivei_address_look_up(io, &entry, error);
    if (status != HIVE_OK) {
        return status;
    }
    size_t chosen = 0;
    while (chosen < entry.count && !hivei_address_is_ipv4(&entry.addresses[chosen])) {
        chosen++;
    }
    *address = entry.addresses[chosen < entry.count ? chosen : 0];
    return HIVE_OK;
}

// One address, for a call that must not wait for the resolver.
static hive_status hivei_address_of_numbers(const char *setting, const char *text,
                                            hivei_address *address, hive_error *error) {
    hivei_address_entry entry = HIVEI_ZERO;
    entry.setting = setting;
    entry.text = hivei_trim(hivei_bytes_of_text(text));
    const char *problem = hivei_address_parse(&entry, &entry.addresses[0].port);
    if (!problem && entry.name[0]) {
        problem = "has a name as its host; write the IP address";
    }
    *address = entry.addresses[0];
    return problem ? hivei_address_refuse(&entry, HIVE_E_INVALID, problem, error) : HIVE_OK;
}

// Cuts the next entry off a list. It is empty at the end.
static hive_bytes hivei_address_next_entry(const char **list) {
    static const char separators[] = ", \t\r\n";
    const char *start = *list + strspn(*list, separators);
    *list = start + strcspn(start, separators);
    return hivei_bytes(start, (size_t)(*list - start));
}

// Adds those of the entry's addresses that are new and fit.
static hive_status hivei_address_collect(const hivei_address_entry *entry, hivei_address *addresses,
                                         size_t *count, size_t capacity, hive_error *error) {
    if (entry->addresses[0].port == 0) {
        return hivei_address_refuse(entry, HIVE_E_INVALID, "has port 0, which nobody can dial",
                                    error);
    }
    bool dialable = false;
    for (size_t i = 0; i < entry->count; i++) {
        const hivei_address *address = &entry->addresses[i];
        bool wanted = hivei_address_is_dialable(address);
        dialable = dialable || wanted;
        for (size_t known = 0; wanted && known < *count; known++) {
            wanted = !hivei_address_equal(&addresses[known], address);
        }
        if (wanted && *count < capacity) {
            addresses[(*count)++] = *address;
        }
    }
    return dialable
               ? HIVE_OK
               : hivei_address_refuse(entry, entry->name[0] ? HIVE_E_UNREACHABLE : HIVE_E_INVALID,
                                      "is not one machine's address; use the peer's "
                                      "hive_address",
                                      error);
}

// The distinct addresses of a list, which may be NULL. *count comes in as the capacity. A name that
// doesn't resolve is like a dead peer: an error only if there is no other.
static hive_status hivei_address_resolve_list(hivei_io *io, const char *setting, const char *text,
                                              hivei_address *addresses, size_t *count,
                                              hive_error *error) {
    size_t capacity = *count;
    size_t entry_count = 0;
    *count = 0;
    for (const char *rest = text; rest && hivei_address_next_entry(&rest).size > 0;) {
        if (++entry_count > capacity) {
            return hivei_fail(error, HIVE_E_LIMIT, "`%s` is over the limit of %zu entries", setting,
                              capacity);
        }
    }
    hivei_address_entry entry = HIVEI_ZERO;
    hive_error failure = HIVEI_ZERO;
    entry.setting = setting;
    for (size_t i = 0; i < entry_count && failure.status != HIVE_E_INVALID; i++) {
        entry.text = hivei_address_next_entry(&text);
        if (hivei_address_look_up(io, &entry, &failure) == HIVE_OK) {
            hivei_address_collect(&entry, addresses, count, capacity, &failure);
        }
    }
    if (failure.status == HIVE_E_INVALID || (failure.status != HIVE_OK && *count == 0)) {
        return hivei_fail(error, failure.status, "%s", failure.message);
    }
    return HIVE_OK;
}

// >>sockets: the part of the I/O table that every backend fills with the same system calls

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#define HIVEI_BYTES_PER_REAP ((int64_t)(2 * HIVEI_MIB))

enum {
    HIVEI_LISTEN_BACKLOG = 4096,
    HIVEI_DATAGRAM_BUFFER = 4 << 20, // a ceiling: the kernel allocates only for what is queued
    HIVEI_BIND_ATTEMPTS = 64,
    HIVEI_KEEPALIVE_IDLE_SECONDS = 30,
    HIVEI_KEEPALIVE_INTERVAL_SECONDS = 10,
    HIVEI_DRAIN_PIECE = 16 << 10,
    HIVEI_MAX_DRAIN = 8 << 20
};

typedef enum {
    HIVEI_SOCKET_LISTENER,
    HIVEI_SOCKET_DATAGRAM,
    HIVEI_SOCKET_DIALLED,
    HIVEI_SOCKET_ACCEPTED
} hivei_socket_role;

// The start of a backend's socket.
typedef struct {
    hivei_socket socket;
    hivei_socket_role role;
    bool ipv6;
} hivei_system_socket;

// The start of a backend.
typedef struct {
    hivei_io io;
    hive_allocator allocator;
    size_t socket_size;
    int socket_flags;
    int (*adopt)(hivei_io *io, hivei_system_socket *socket); // optional: sees each new socket
} hivei_system;

typedef union {
    struct sockaddr any;
    struct sockaddr_in ipv4;
    struct sockaddr_in6 ipv6;
} hivei_endpoint;

// An IPv6 socket takes IPv4 hosts as they are held, mapped. Returns the endpoint's size.
static socklen_t hivei_endpoint_make(hivei_endpoint *endpoint, const hivei_address *address,
                                     bool ipv6) {
    memset(endpoint, 0, sizeof *endpoint);
    if (ipv6 || !hivei_address_is_ipv4(address)) {
        endpoint->ipv6.sin6_family = AF_INET6;
        endpoint->ipv6.sin6_port = htons(address->port);
        memcpy(&endpoint->ipv6.sin6_addr, address->host, sizeof address->host);
        return sizeof endpoint->ipv6;
    }
    endpoint->ipv4.sin_family = AF_INET;
    endpoint->ipv4.sin_port = htons(address->port);
    memcpy(&endpoint->ipv4.sin_addr, address->host + HIVEI_IPV4_OFFSET, 4);
    return sizeof endpoint->ipv4;
}

// A wildcard, for another family than IP.
static hivei_address hivei_endpoint_address(const struct sockaddr *any) {
    hivei_address address = HIVEI_ZERO;
    hivei_endpoint endpoint;
    if (any->sa_family == AF_INET) {
        memcpy(&endpoint, any, sizeof endpoint.ipv4);
        address = hivei_address_of_ipv4(&endpoint.ipv4.sin_addr, ntohs(endpoint.ipv4.sin_port));
    } else if (any->sa_family == AF_INET6) {
        memcpy(&endpoint, any, sizeof endpoint.ipv6);
        memcpy(address.host, &endpoint.ipv6.sin6_addr, sizeof address.host);
        address.port = ntohs(endpoint.ipv6.sin6_port);
    }
    return address;
}

static int hivei_socket_family(const hivei_address *address) {
    return hivei_address_is_ipv4(address) ? AF_INET : AF_INET6;
}

static int hivei_socket_own_address(int descriptor, hivei_address *address) {
    hivei_endpoint endpoint = HIVEI_ZERO;
    socklen_t size = sizeof endpoint;
    int failure = hivei_errno_of(getsockname(descriptor, &endpoint.any, &size));
    *address = hivei_endpoint_address(&endpoint.any);
    return failure;
}

// -- Opening and closing --

static void hivei_socket_set(int descriptor, int level, int option, int value) {
    setsockopt(descriptor, level, option, &value, sizeof value);
}

// Accepted sockets inherit their listener's options.
static void hivei_socket_tune(const hivei_system_socket *socket) {
    int descriptor = socket->socket.descriptor;
    if (socket->ipv6) {
        hivei_socket_set(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    }
    if (socket->role == HIVEI_SOCKET_DATAGRAM) {
        hivei_socket_set(descriptor, SOL_SOCKET, SO_RCVBUF, HIVEI_DATAGRAM_BUFFER);
        return;
    }
    // A restart may take a port that old connections linger on. UDP would share a live one.
    hivei_socket_set(descriptor, SOL_SOCKET, SO_REUSEADDR, 1);
    hivei_socket_set(descriptor, SOL_SOCKET, SO_KEEPALIVE, 1);
    hivei_socket_set(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, HIVEI_KEEPALIVE_IDLE_SECONDS);
    hivei_socket_set(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, HIVEI_KEEPALIVE_INTERVAL_SECONDS);
    hivei_socket_set(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
}

// Owns the descriptor, even if it fails.
static int hivei_socket_wrap(hivei_io *io, const hivei_system_socket *fresh, hivei_socket **out) {
    hivei_system *system = (hivei_system *)io;
    hivei_system_socket *socket =
        (hivei_system_socket *)hivei_allocate(&system->allocator, 1, system->socket_size);
    int failure = ENOMEM;
    if (socket) {
        *socket = *fresh;
        failure = system->adopt ? system->adopt(io, socket) : 0;
    }
    if (failure) {
        hivei_release(&system->allocator, socket);
        close(fresh->socket.descriptor);
        return failure;
    }
    *out = &socket->socket;
    return 0;
}

// Closing with unread input resets the connection, which would destroy what has yet to go out.
static void hivei_socket_drain(int descriptor) {
    uint8_t ignored[HIVEI_DRAIN_PIECE];
    for (int drained = 0; drained < HIVEI_MAX_DRAIN; drained += HIVEI_DRAIN_PIECE) {
        if (recv(descriptor, ignored, sizeof ignored, MSG_DONTWAIT | MSG_TRUNC) <= 0) {
            return;
        }
    }
}

static void hivei_socket_close(hivei_io *io, hivei_socket *socket) {
    hivei_socket_role role = ((hivei_system_socket *)socket)->role;
    if (role == HIVEI_SOCKET_DIALLED || role == HIVEI_SOCKET_ACCEPTED) {
        hivei_socket_drain(socket->descriptor);
    }
    close(socket->descriptor);
    hivei_release(&((hivei_system *)io)->allocator, socket);
}

// Binds it, and then listens if that is its role.
static int hivei_socket_bind(const hivei_system_socket *socket, hivei_address *address) {
    int descriptor = socket->socket.descriptor;
    hivei_endpoint endpoint;
    socklen_t size = hivei_endpoint_make(&endpoint, address, socket->ipv6);
    if (bind(descriptor, &endpoint.any, size) < 0 ||
        (socket->role == HIVEI_SOCKET_LISTENER && listen(descriptor, HIVEI_LISTEN_BACKLOG) < 0)) {
        return errno;
    }
    return hivei_socket_own_address(descriptor, address);
}

// `address` is the one to dial, or the one to bind, which gets its port.
static int hivei_socket_open(hivei_io *io, hivei_socket_role role, hivei_address *address,
                             hivei_socket **out) {
    int type = role == HIVEI_SOCKET_DATAGRAM ? SOCK_DGRAM : SOCK_STREAM;
    hivei_system_socket fresh = {{-1}, role, !hivei_address_is_ipv4(address)};
    fresh.socket.descriptor =
        socket(hivei_socket_family(address), type | ((hivei_system *)io)->socket_flags, 0);
    if (fresh.socket.descriptor < 0) {
        return errno;
    }
    hivei_socket_tune(&fresh);
    int failure = role == HIVEI_SOCKET_DIALLED ? 0 : hivei_socket_bind(&fresh, address);
    if (failure) {
        close(fresh.socket.descriptor);
        return failure;
    }
    return hivei_socket_wrap(io, &fresh, out);
}

static int hivei_socket_open_stream(hivei_io *io, const hivei_address *peer,
                                    hivei_socket **stream) {
    hivei_address address = *peer;
    return hivei_socket_open(io, HIVEI_SOCKET_DIALLED, &address, stream);
}

// The port that the kernel picks for TCP may be taken for UDP, so it may take a few attempts.
static int hivei_socket_listen(hivei_io *io, hivei_address *address, hivei_socket **stream,
                               hivei_socket **datagram) {
    int attempts = address->port == 0 ? HIVEI_BIND_ATTEMPTS : 1;
    int failure = EADDRINUSE;
    for (int i = 0; i < attempts && failure == EADDRINUSE; i++) {
        hivei_address bound = *address;
        hivei_socket *listener = NULL;
        failure = hivei_socket_open(io, HIVEI_SOCKET_LISTENER, &bound, &listener);
        if (!failure) {
            failure = hivei_socket_open(io, HIVEI_SOCKET_DATAGRAM, &bound, datagram);
        }
        if (!failure) {
            *address = bound;
            *stream = listener;
        } else if (listener) {
            io->close(io, listener);
        }
    }
    return failure;
}

// -- Requests --

static bool hivei_request_writes(const hivei_request *request) {
    return request->kind == HIVEI_CONNECT || request->kind == HIVEI_SEND;
}

static int64_t hivei_request_size(const hivei_request *request) {
    size_t size = 0;
    for (size_t i = 0; i < request->part_count; i++) {
        size += request->parts[i].size;
    }
    return (int64_t)size;
}

// What the kernel is shown of a request.
typedef struct {
    struct msghdr header;
    struct iovec parts[HIVEI_MAX_PARTS];
    hivei_endpoint peer;
    socklen_t peer_size;
} hivei_socket_call;

static void hivei_socket_prepare(hivei_socket_call *call, const hivei_request *request) {
    memset(&call->header, 0, sizeof call->header);
    call->peer.any.sa_family = AF_UNSPEC;
    call->peer_size = sizeof call->peer;
    size_t part_count = request->part_count;
    if (request->kind == HIVEI_CONNECT) {
        call->peer_size = hivei_endpoint_make(&call->peer, &request->address, false);
    } else if (request->kind == HIVEI_RECEIVE_FROM) {
        call->header.msg_name = &call->peer;
        call->header.msg_namelen = call->peer_size;
        part_count = 1;
    }
    for (size_t i = 0; i < part_count; i++) {
        call->parts[i].iov_base = request->parts[i].data;
        call->parts[i].iov_len = request->parts[i].size;
    }
    call->header.msg_iov = call->parts;
    call->header.msg_iovlen = (uint8_t)part_count; // its type differs between C libraries
}

// Errors that belong to one connection or one datagram, and say nothing of the socket that met it.
static bool hivei_socket_is_noise(const hivei_request *request, int64_t result) {
    switch (-result) {
    case ECONNABORTED:
    case ECONNREFUSED:
    case EHOSTDOWN:
    case EHOSTUNREACH:
    case ENETDOWN:
    case ENETUNREACH:
    case EPROTO:
        return request->kind == HIVEI_ACCEPT || request->kind == HIVEI_RECEIVE_FROM;
    default:
        return result == -EINTR;
    }
}

// Turns what the kernel returned into the request's results.
static void hivei_socket_conclude(hivei_io *io, hivei_request *request,
                                  const hivei_socket_call *call, int64_t result) {
    if (result >= 0 && (request->kind == HIVEI_ACCEPT || request->kind == HIVEI_RECEIVE_FROM)) {
        request->address = hivei_endpoint_address(&call->peer.any);
    }
    if (result >= 0 && request->kind == HIVEI_ACCEPT) {
        hivei_system_socket fresh = {{(int)result}, HIVEI_SOCKET_ACCEPTED, false};
        result = -hivei_socket_wrap(io, &fresh, &request->accepted);
    }
    request->result = result;
}

static int hivei_socket_send_datagram(hivei_io *io, hivei_socket *socket, const hivei_address *to,
                                      hive_bytes datagram) {
    (void)io;
    hivei_endpoint endpoint;
    socklen_t size = hivei_endpoint_make(&endpoint, to, ((hivei_system_socket *)socket)->ipv6);
    int failure = hivei_errno_of(sendto(socket->descriptor, datagram.data, datagram.size,
                                        MSG_DONTWAIT | MSG_NOSIGNAL, &endpoint.any, size));
    return failure == EAGAIN || failure == ENOBUFS ? 0 : failure;
}

// -- Names, and this machine's own address --

static int hivei_socket_resolve(hivei_io *io, const char *name, hivei_address *addresses,
                                size_t *count) {
    (void)io;
    struct addrinfo hints = HIVEI_ZERO;
    struct addrinfo *found = NULL;
    hints.ai_socktype = SOCK_STREAM;
    size_t capacity = *count;
    *count = 0;
    int failure = getaddrinfo(name, NULL, &hints, &found);
    if (failure) {
        return failure == EAI_AGAIN ? EAGAIN : failure == EAI_MEMORY ? ENOMEM : ENOENT;
    }
    for (const struct addrinfo *entry = found; entry && *count < capacity; entry = entry->ai_next) {
        addresses[(*count)++] = hivei_endpoint_address(entry->ai_addr);
    }
    freeaddrinfo(found);
    return 0;
}

// Connecting a datagram socket only consults the routing table.
static bool hivei_socket_route(const hivei_address *peer, hivei_address *own) {
    int descriptor = socket(hivei_socket_family(peer), SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (descriptor < 0) {
        return false;
    }
    hivei_endpoint endpoint;
    socklen_t size = hivei_endpoint_make(&endpoint, peer, false);
    bool routed = connect(descriptor, &endpoint.any, size) == 0 &&
                  hivei_socket_own_address(descriptor, own) == 0 && hivei_address_is_unicast(own);
    close(descriptor);
    return routed;
}

// For a network with no default route. Loopback is the last resort.
static int hivei_socket_any_interface(bool ipv6, hivei_address *own) {
    static const uint8_t loopback[4] = {127, 0, 0, 1};
    struct ifaddrs *interfaces = NULL;
    if (getifaddrs(&interfaces) < 0) {
        return errno;
    }
    *own = hivei_address_of_ipv4(loopback, 0);
    for (const struct ifaddrs *entry = interfaces; entry; entry = entry->ifa_next) {
        if (entry->ifa_addr && hivei_address_is_loopback(own)) {
            hivei_address address = hivei_endpoint_address(entry->ifa_addr);
            if (hivei_address_is_unicast(&address) && !hivei_address_is_loopback(&address) &&
                (ipv6 || hivei_address_is_ipv4(&address))) {
                *own = address;
            }
        }
    }
    freeifaddrs(interfaces);
    return 0;
}

static int hivei_socket_own_host(hivei_io *io, const hivei_address *bound,
                                 const hivei_address *peer, hivei_address *own) {
    (void)io;
    // Hosts reserved for documentation, which only a default route leads to.
    static const uint8_t example[4] = {203, 0, 113, 1};
    const hivei_address far_ipv4 = hivei_address_of_ipv4(example, 9);
    const hivei_address far_ipv6 = {{0x20, 0x01, 0x0d, 0xb8, 1}, 9};
    bool ipv6 = !hivei_address_is_ipv4(bound);
    if ((peer && (ipv6 || hivei_address_is_ipv4(peer)) && hivei_socket_route(peer, own)) ||
        hivei_socket_route(&far_ipv4, own) || (ipv6 && hivei_socket_route(&far_ipv6, own))) {
        return 0;
    }
    return hivei_socket_any_interface(ipv6, own);
}

// -- The table --

static int64_t hivei_system_now(hivei_io *io) {
    (void)io;
    return hivei_system_time(CLOCK_MONOTONIC);
}

static int64_t hivei_system_wall_clock(hivei_io *io) {
    (void)io;
    return hivei_system_time(CLOCK_REALTIME);
}

static int hivei_system_fill_random(hivei_io *io, void *out, size_t size) {
    (void)io;
    return hivei_system_random(out, size);
}

static void hivei_system_init(hivei_system *system, const hive_allocator *allocator) {
    system->allocator = *allocator;
    system->socket_flags = SOCK_CLOEXEC;
    system->io.now = hivei_system_now;
    system->io.wall_clock = hivei_system_wall_clock;
    system->io.random = hivei_system_fill_random;
    system->io.resolve = hivei_socket_resolve;
    system->io.own_host = hivei_socket_own_host;
    system->io.listen = hivei_socket_listen;
    system->io.open_stream = hivei_socket_open_stream;
    system->io.close = hivei_socket_close;
    system->io.send_datagram = hivei_socket_send_datagram;
}

static void hivei_system_free(hivei_system *system) {
    hive_allocator allocator = system->allocator;
    hivei_release(&allocator, system);
}

static void hivei_system_hand_over(hivei_list *from, hivei_list *to) {
    while (hivei_list_linked(from)) {
        hivei_list_append(to, from->next);
    }
}

// >>epoll: the backend that turns readiness into completions
//
// A socket is registered once, edge-triggered, and each of its two sides remembers whether it is
// ready. Requests on ready sides queue in order of arrival, so a busy socket can't starve others.

#include <sys/epoll.h>
#include <sys/syscall.h>

enum {
    HIVEI_EPOLL_EVENTS = 128,
    HIVEI_EPOLL_EAGER_BYTES = 64 << 10
};

typedef struct {
    hivei_request *request;
    bool ready;
} hivei_epoll_side;

typedef struct {
    hivei_system_socket system;
    hivei_epoll_side reading;
    hivei_epoll_side writing;
    bool watched;
    bool ended; // the peer's end or an error waits behind the data, and will make no new edge
} hivei_epoll_socket;

typedef struct {
    hivei_system system;
    hivei_list ready;
    hivei_list finished;
} hivei_epoll;

static hivei_epoll_side *hivei_epoll_side_of(const hivei_request *request) {
    hivei_epoll_socket *socket = (hivei_epoll_socket *)request->socket;
    return hivei_request_writes(request) ? &socket->writing : &socket->reading;
}

static int hivei_epoll_watch(hivei_io *io, hivei_epoll_socket *socket) {
    struct epoll_event event = HIVEI_ZERO;
    // A datagram socket would report room to write after every send.
    bool writes = socket->system.role != HIVEI_SOCKET_DATAGRAM;
    event.events = EPOLLET | EPOLLIN | EPOLLRDHUP | (writes ? (uint32_t)EPOLLOUT : 0);
    event.data.ptr = socket;
    int failure = hivei_errno_of(
        epoll_ctl(io->descriptor, EPOLL_CTL_ADD, socket->system.socket.descriptor, &event));
    socket->watched = !failure;
    return failure;
}

// Before its connect, a socket reads as hung up, so it is watched only after that.
static int hivei_epoll_adopt(hivei_io *io, hivei_system_socket *adopted) {
    hivei_epoll_socket *socket = (hivei_epoll_socket *)adopted;
    socket->writing.ready = true;
    return adopted->role == HIVEI_SOCKET_DIALLED ? 0 : hivei_epoll_watch(io, socket);
}

// Closing alone would leave it registered while a forked child still holds the descriptor.
static void hivei_epoll_close(hivei_io *io, hivei_socket *socket) {
    epoll_ctl(io->descriptor, EPOLL_CTL_DEL, socket->descriptor, NULL);
    hivei_socket_close(io, socket);
}

// Connecting again is how the outcome of the first attempt is read.
static int64_t hivei_epoll_connect(hivei_io *io, hivei_epoll_socket *socket,
                                   const hivei_socket_call *call) {
    int failure =
        hivei_errno_of(connect(socket->system.socket.descriptor, &call->peer.any, call->peer_size));
    if (failure && failure != EINPROGRESS && failure != EALREADY) {
        return -failure;
    }
    int refusal = socket->watched ? 0 : hivei_epoll_watch(io, socket);
    return refusal ? -refusal : failure ? -EAGAIN : 0;
}

// Returns what the kernel did, or a negated errno. A single part needs no header to be copied in.
static int64_t hivei_epoll_call(hivei_io *io, const hivei_request *request,
                                hivei_socket_call *call) {
    int descriptor = request->socket->descriptor;
    const hivei_slice *only = request->part_count == 1 ? request->parts : NULL;
    long result = 0;
    switch (request->kind) {
    case HIVEI_CONNECT:
        return hivei_epoll_connect(io, (hivei_epoll_socket *)request->socket, call);
    case HIVEI_ACCEPT:
        // libc declares accept4 only under _GNU_SOURCE, which is the user's to define.
        result = syscall(SYS_accept4, descriptor, &call->peer.any, &call->peer_size,
                         ((hivei_system *)io)->socket_flags);
        break;
    case HIVEI_SEND:
        result = only ? send(descriptor, only->data, only->size, MSG_NOSIGNAL)
                      : sendmsg(descriptor, &call->header, MSG_NOSIGNAL);
        break;
    case HIVEI_RECEIVE:
        result = only ? recv(descriptor, only->data, only->size, 0)
                      : recvmsg(descriptor, &call->header, 0);
        break;
    case HIVEI_RECEIVE_FROM:
        result = recvmsg(descriptor, &call->header, 0);
        break;
    }
    return result < 0 ? -errno : result;
}

// Tries a request from the ready queue, and returns the bytes that it moved.
static int64_t hivei_epoll_perform(hivei_epoll *epoll, hivei_request *request) {
    hivei_epoll_side *side = hivei_epoll_side_of(request);
    hivei_socket_call call;
    int64_t result = 0;
    do {
        hivei_socket_prepare(&call, request);
        result = hivei_epoll_call(&epoll->system.io, request, &call);
    } while (hivei_socket_is_noise(request, result));
    if (result == -EAGAIN) {
        side->ready = false;
        hivei_list_remove(&request->item);
        return 0;
    }
    // A stream that moved less than was asked is empty or full, which saves asking again.
    bool streams = request->kind == HIVEI_SEND || request->kind == HIVEI_RECEIVE;
    if (streams && result > 0 && result < hivei_request_size(request)) {
        side->ready = ((hivei_epoll_socket *)request->socket)->ended;
    }
    side->request = NULL;
    hivei_socket_conclude(&epoll->system.io, request, &call, result);
    hivei_list_append(&epoll->finished, &request->item);
    return HIVEI_MAX(request->result, 0);
}

// Returns what is left of the budget of bytes.
static int64_t hivei_epoll_perform_ready(hivei_epoll *epoll, int64_t budget) {
    while (budget > 0 && hivei_list_linked(&epoll->ready)) {
        budget -= hivei_epoll_perform(epoll, HIVEI_FIRST(&epoll->ready, hivei_request, item));
    }
    return budget;
}

static void hivei_epoll_wake(hivei_epoll *epoll, hivei_epoll_side *side) {
    if (!side->ready && side->request) {
        hivei_list_append(&epoll->ready, &side->request->item);
    }
    side->ready = true;
}

static void hivei_epoll_wait(hivei_epoll *epoll, int64_t wait) {
    struct epoll_event events[HIVEI_EPOLL_EVENTS];
    int count = epoll_wait(epoll->system.io.descriptor, events, HIVEI_EPOLL_EVENTS,
                           hivei_wait_milliseconds(wait));
    for (int i = 0; i < count; i++) {
        hivei_epoll_socket *socket = (hivei_epoll_socket *)events[i].data.ptr;
        uint32_t flags = events[i].events;
        if (flags & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) {
            socket->ended = true;
        }
        if (flags & (EPOLLOUT | EPOLLHUP | EPOLLERR)) {
            hivei_epoll_wake(epoll, &socket->writing);
        }
        if (flags & (EPOLLIN | EPOLLRDHUP | EPOLLHUP | EPOLLERR)) {
            hivei_epoll_wake(epoll, &socket->reading);
        }
    }
}

// -- The table --

static void hivei_epoll_submit(hivei_io *io, hivei_request *request) {
    hivei_epoll_side *side = hivei_epoll_side_of(request);
    side->request = request;
    request->result = -ECANCELED;
    if (side->ready) {
        hivei_list_append(&((hivei_epoll *)io)->ready, &request->item);
    }
    // Waiting saves no system call here, and a large send's bytes are in cache now.
    if (side->ready && request->kind == HIVEI_SEND &&
        hivei_request_size(request) >= HIVEI_EPOLL_EAGER_BYTES) {
        hivei_epoll_perform((hivei_epoll *)io, request);
    }
}

static void hivei_epoll_cancel(hivei_io *io, hivei_request *request) {
    (void)io;
    hivei_epoll_side_of(request)->request = NULL;
    hivei_list_remove(&request->item);
}

static void hivei_epoll_flush(hivei_io *io) {
    hivei_epoll *epoll = (hivei_epoll *)io;
    HIVEI_EACH (request, &epoll->ready, hivei_request, item) {
        if (hivei_request_writes(request)) {
            hivei_epoll_perform(epoll, request);
        }
    }
}

static bool hivei_epoll_busy(const hivei_io *io) {
    const hivei_epoll *epoll = (const hivei_epoll *)io;
    return hivei_list_linked(&epoll->ready) || hivei_list_linked(&epoll->finished);
}

static void hivei_epoll_reap(hivei_io *io, int64_t wait, hivei_list *finished) {
    hivei_epoll *epoll = (hivei_epoll *)io;
    int64_t budget = hivei_epoll_perform_ready(epoll, HIVEI_BYTES_PER_REAP);
    hivei_epoll_wait(epoll, hivei_epoll_busy(io) ? 0 : wait);
    hivei_epoll_perform_ready(epoll, budget);
    hivei_system_hand_over(&epoll->finished, finished);
}

static void hivei_epoll_destroy(hivei_io *io) {
    close(io->descriptor);
    hivei_system_free((hivei_system *)io);
}

static int hivei_epoll_open(const hive_allocator *allocator, hivei_io **out) {
    hivei_epoll *epoll = HIVEI_NEW(allocator, hivei_epoll, 1);
    if (!epoll) {
        return ENOMEM;
    }
    hivei_io *io = &epoll->system.io;
    io->descriptor = epoll_create1(EPOLL_CLOEXEC);
    if (io->descriptor < 0) {
        int failure = errno;
        hivei_release(allocator, epoll);
        return failure;
    }
    hivei_system_init(&epoll->system, allocator);
    epoll->system.socket_size = sizeof(hivei_epoll_socket);
    epoll->system.socket_flags |= SOCK_NONBLOCK;
    epoll->system.adopt = hivei_epoll_adopt;
    io->backend = HIVE_BACKEND_EPOLL;
    io->close = hivei_epoll_close;
    io->submit = hivei_epoll_submit;
    io->cancel = hivei_epoll_cancel;
    io->flush = hivei_epoll_flush;
    io->reap = hivei_epoll_reap;
    io->busy = hivei_epoll_busy;
    io->destroy = hivei_epoll_destroy;
    *out = io;
    return 0;
}

// >>uring: the backend that hands requests to io_uring
//
// A request is queued, then in flight, then finished. It enters the ring only in a flush or a reap,
// so one system call starts them all, and on the thread that polls.

#ifdef HIVE_IO_URING

#include <liburing.h>

enum {
    HIVEI_URING_ENTRIES = 64 // per system call; the kernel keeps completions that don't fit
};

typedef struct {
    hivei_request *request; // while it is in flight
    hivei_socket_call call;
} hivei_uring_side;

typedef struct {
    hivei_system_socket system;
    hivei_uring_side reading;
    hivei_uring_side writing;
    bool connecting;
} hivei_uring_socket;

typedef struct {
    hivei_system system;
    struct io_uring ring;
    hivei_list queued;
    hivei_list finished;
} hivei_uring;

static hivei_uring_side *hivei_uring_side_of(const hivei_request *request) {
    hivei_uring_socket *socket = (hivei_uring_socket *)request->socket;
    return hivei_request_writes(request) ? &socket->writing : &socket->reading;
}

static void hivei_uring_prepare(hivei_uring *uring, struct io_uring_sqe *entry,
                                hivei_request *request) {
    hivei_uring_side *side = hivei_uring_side_of(request);
    hivei_socket_call *call = &side->call;
    int descriptor = request->socket->descriptor;
    const hivei_slice *only = request->part_count == 1 ? request->parts : NULL;
    hivei_socket_prepare(call, request);
    if (request->kind == HIVEI_ACCEPT) {
        io_uring_prep_accept(entry, descriptor, &call->peer.any, &call->peer_size,
                             uring->system.socket_flags);
    } else if (request->kind == HIVEI_CONNECT &&
               ((hivei_uring_socket *)request->socket)->connecting) {
        io_uring_prep_poll_add(entry, descriptor, POLLOUT);
    } else if (request->kind == HIVEI_CONNECT) {
        io_uring_prep_connect(entry, descriptor, &call->peer.any, call->peer_size);
    } else if (request->kind == HIVEI_SEND && only) {
        io_uring_prep_send(entry, descriptor, only->data, only->size, MSG_NOSIGNAL);
    } else if (request->kind == HIVEI_SEND) {
        io_uring_prep_sendmsg(entry, descriptor, &call->header, MSG_NOSIGNAL);
    } else if (request->kind == HIVEI_RECEIVE && only) {
        io_uring_prep_recv(entry, descriptor, only->data, only->size, 0);
    } else {
        io_uring_prep_recvmsg(entry, descriptor, &call->header, 0);
    }
    io_uring_sqe_set_data(entry, side);
    side->request = request;
    hivei_list_remove(&request->item);
}

// Moves queued requests to the ring, until it is full or they could move `budget` bytes.
static void hivei_uring_fill(hivei_uring *uring, int64_t budget) {
    while (budget > 0 && hivei_list_linked(&uring->queued)) {
        struct io_uring_sqe *entry = io_uring_get_sqe(&uring->ring);
        if (!entry) {
            return;
        }
        hivei_request *request = HIVEI_FIRST(&uring->queued, hivei_request, item);
        budget -= hivei_request_size(request);
        hivei_uring_prepare(uring, entry, request);
    }
}

static int hivei_uring_connect_result(int descriptor) {
    int failure = 0;
    socklen_t size = sizeof failure;
    return getsockopt(descriptor, SOL_SOCKET, SO_ERROR, &failure, &size) < 0 ? -errno : -failure;
}

// The kernel cancels the requests of a thread that has exited, so those are queued again. A connect
// goes on regardless, and is then only waited for.
static void hivei_uring_complete(hivei_uring *uring, hivei_uring_side *side, int result) {
    hivei_request *request = side->request;
    hivei_uring_socket *socket = (hivei_uring_socket *)request->socket;
    side->request = NULL;
    if (result == -ECANCELED || result == -EAGAIN || hivei_socket_is_noise(request, result)) {
        socket->connecting = socket->connecting || request->kind == HIVEI_CONNECT;
        hivei_list_append(&uring->queued, &request->item);
        return;
    }
    if (request->kind == HIVEI_CONNECT && socket->connecting) {
        result = hivei_uring_connect_result(request->socket->descriptor);
    }
    hivei_socket_conclude(&uring->system.io, request, &side->call, result);
    hivei_list_append(&uring->finished, &request->item);
}

static void hivei_uring_harvest(hivei_uring *uring) {
    struct io_uring_cqe *completion = NULL;
    while (io_uring_peek_cqe(&uring->ring, &completion) == 0) {
        hivei_uring_side *side = (hivei_uring_side *)io_uring_cqe_get_data(completion);
        int result = completion->res;
        io_uring_cqe_seen(&uring->ring, completion);
        if (side) {
            hivei_uring_complete(uring, side, result);
        }
    }
}

// -- The table --

static void hivei_uring_submit(hivei_io *io, hivei_request *request) {
    request->result = -ECANCELED;
    hivei_list_append(&((hivei_uring *)io)->queued, &request->item);
}

// The kernel may write to a request's memory until its own completion has arrived.
static void hivei_uring_cancel(hivei_io *io, hivei_request *request) {
    hivei_uring *uring = (hivei_uring *)io;
    hivei_uring_side *side = hivei_uring_side_of(request);
    while (side->request) {
        struct io_uring_sqe *entry = io_uring_get_sqe(&uring->ring);
        if (entry) {
            io_uring_prep_cancel(entry, side, 0);
            io_uring_sqe_set_data(entry, NULL);
        }
        // The cancel's own completion, and then the request's.
        io_uring_submit_and_wait(&uring->ring, 2);
        hivei_uring_harvest(uring);
    }
    hivei_list_remove(&request->item);
}

static void hivei_uring_flush(hivei_io *io) {
    hivei_uring *uring = (hivei_uring *)io;
    while (hivei_list_linked(&uring->queued)) {
        hivei_uring_fill(uring, INT64_MAX);
        if (io_uring_submit(&uring->ring) <= 0) {
            return;
        }
    }
}

static bool hivei_uring_busy(const hivei_io *io) {
    const hivei_uring *uring = (const hivei_uring *)io;
    return hivei_list_linked(&uring->queued) || hivei_list_linked(&uring->finished) ||
           io_uring_sq_ready(&uring->ring) > 0 || io_uring_cq_ready(&uring->ring) > 0;
}

static void hivei_uring_reap(hivei_io *io, int64_t wait, hivei_list *finished) {
    hivei_uring *uring = (hivei_uring *)io;
    bool has_finished = hivei_list_linked(&uring->finished) || io_uring_cq_ready(&uring->ring) > 0;
    hivei_uring_fill(uring, HIVEI_BYTES_PER_REAP);
    if (wait > 0 && !has_finished && !hivei_list_linked(&uring->queued)) {
        struct __kernel_timespec timeout = {wait / HIVEI_SECOND, wait % HIVEI_SECOND * 1000};
        struct io_uring_cqe *first = NULL;
        io_uring_submit_and_wait_timeout(&uring->ring, &first, 1, &timeout, NULL);
    } else if (io_uring_sq_ready(&uring->ring) > 0) {
        io_uring_submit(&uring->ring);
    }
    hivei_uring_harvest(uring);
    hivei_system_hand_over(&uring->finished, finished);
}

static void hivei_uring_destroy(hivei_io *io) {
    io_uring_queue_exit(&((hivei_uring *)io)->ring);
    hivei_system_free((hivei_system *)io);
}

static int hivei_uring_open(const hive_allocator *allocator, hivei_io **out) {
    hivei_uring *uring = HIVEI_NEW(allocator, hivei_uring, 1);
    if (!uring) {
        return ENOMEM;
    }
    // Completions wait for the thread's next system call instead of interrupting it. Kernels before
    // 5.19 refuse these flags, and get epoll.
    unsigned flags =
        IORING_SETUP_SUBMIT_ALL | IORING_SETUP_COOP_TASKRUN | IORING_SETUP_TASKRUN_FLAG;
    int failure = -io_uring_queue_init(HIVEI_URING_ENTRIES, &uring->ring, flags);
    if (failure) {
        hivei_release(allocator, uring);
        return failure;
    }
    hivei_system_init(&uring->system, allocator);
    uring->system.socket_size = sizeof(hivei_uring_socket);
    hivei_io *io = &uring->system.io;
    io->backend = HIVE_BACKEND_IO_URING;
    io->descriptor = uring->ring.ring_fd;
    io->submit = hivei_uring_submit;
    io->cancel = hivei_uring_cancel;
    io->flush = hivei_uring_flush;
    io->reap = hivei_uring_reap;
    io->busy = hivei_uring_busy;
    io->destroy = hivei_uring_destroy;
    *out = io;
    return 0;
}

#endif // HIVE_IO_URING

// >>backend: picks the backend that a node runs on

static hivei_io *hivei_backend_open_uring(const hive_allocator *allocator, hive_error *error) {
    hivei_io *io = NULL;
#ifdef HIVE_IO_URING
    int failure = hivei_uring_open(allocator, &io);
    if (failure) {
        hivei_fail(error, failure == ENOMEM ? HIVE_E_MEMORY : HIVE_E_SYSTEM,
                   "can't start io_uring: %s; it needs Linux 5.19, and containers often forbid it; "
                   "leave `backend` at 0 to fall back to epoll",
                   hivei_errno_text(failure).text);
    }
#else
    (void)allocator;
    hivei_fail(error, HIVE_E_INVALID,
               "io_uring is not compiled in: build with -DHIVE_IO_URING -luring, or leave "
               "`backend` at 0");
#endif
    return io;
}

static hivei_io *hivei_backend_open_epoll(const hive_allocator *allocator, hive_error *error) {
    hivei_io *io = NULL;
    int failure = hivei_epoll_open(allocator, &io);
    if (failure) {
        hivei_fail(error, failure == ENOMEM ? HIVE_E_MEMORY : HIVE_E_SYSTEM,
                   "can't start epoll: %s", hivei_errno_text(failure).text);
    }
    return io;
}

// NULL on failure.
static hivei_io *hivei_backend_open(hive_backend backend, const hive_allocator *allocator,
                                    hive_error *error) {
    switch (backend) {
    case HIVE_BACKEND_AUTO: {
        hivei_io *io = hivei_backend_open_uring(allocator, NULL);
        return io ? io : hivei_backend_open_epoll(allocator, error);
    }
    case HIVE_BACKEND_EPOLL:
        return hivei_backend_open_epoll(allocator, error);
    case HIVE_BACKEND_IO_URING:
        return hivei_backend_open_uring(allocator, error);
    }
    hivei_fail(error, HIVE_E_INVALID, "`backend` is %d, which is no hive_backend", (int)backend);
    return NULL;
}

// >>identity: a peer's key as a PKCS#8 PEM file (RFC 8410, RFC 7468)

#define HIVEI_IDENTITY_MAX_FILE (32 * HIVEI_KIB)
#define HIVEI_IDENTITY_ADVICE "`openssl genpkey -algorithm ed25519` makes a key that works"

// The DER bytes before the seed: SEQUENCE, version 0, the algorithm, and two OCTET STRING headers.
static const uint8_t hivei_identity_header[16] = {0x30, 0x2e, 0x02, 0x01, 0x00, 0x30, 0x05, 0x06,
                                                  0x03, 0x2b, 0x65, 0x70, 0x04, 0x22, 0x04, 0x20};

// -- Base64, by arithmetic: a table look-up would show the key in the cache --

// Runs of the alphabet: the first character, its value, and how many follow in order.
static const uint8_t hivei_base64_runs[5][3] = {
    {'A', 0, 26}, {'a', 26, 26}, {'0', 52, 10}, {'+', 62, 1}, {'/', 63, 1}};

// Maps column `from` of the runs to the other one: 0 decodes and 1 encodes. -1 if no run has it.
static int hivei_base64_map(unsigned symbol, size_t from) {
    unsigned found = 0;
    for (size_t i = 0; i < HIVEI_COUNT(hivei_base64_runs); i++) {
        const uint8_t *run = hivei_base64_runs[i];
        unsigned offset = symbol - run[from];
        unsigned inside = (~offset & (offset - run[2])) >> 31;
        found |= (run[1 - from] + offset + 1) & (unsigned)hivei_curve_mask(inside);
    }
    return (int)found - 1;
}

// `size` is a multiple of 3.
static void hivei_base64_encode(char *out, const uint8_t *bytes, size_t size) {
    for (const uint8_t *end = bytes + size; bytes < end; bytes += 3) {
        unsigned group = (unsigned)(bytes[0] << 16 | bytes[1] << 8 | bytes[2]);
        for (int shift = 18; shift >= 0; shift -= 6) {
            *out++ = (char)hivei_base64_map(group >> shift & 63, 1);
        }
    }
}

// Decodes in place, up to the first character outside the alphabet. Returns where that is.
static const char *hivei_base64_decode(char *text, size_t *size) {
    unsigned bits = 0;
    *size = 0;
    for (size_t i = 0;; i++) {
        int value = hivei_base64_map((uint8_t)text[i], 0);
        if (value < 0) {
            return text + i;
        }
        bits = bits << 6 | (unsigned)value;
        if (i % 4 != 0) {
            text[(*size)++] = (char)(bits >> (6 - 2 * (i % 4)));
        }
    }
}

// -- Reading --

// Keeps only printable ASCII, which disposes of spaces, line endings, byte order marks and UTF-16.
static void hivei_identity_squeeze(char *text, size_t size) {
    size_t kept = 0;
    for (size_t i = 0; i < size; i++) {
        if ((uint8_t)text[i] > ' ' && (uint8_t)text[i] <= '~') {
            text[kept++] = text[i];
        }
    }
    text[kept] = '\0';
}

// What squeezed text with no PRIVATE KEY block seems to be instead.
static const char *hivei_identity_describe_text(const char *text) {
    static const char *const kinds[][2] = {
        {"BEGINENCRYPTEDPRIVATEKEY", "an encrypted key (`openssl pkey` can decrypt it)"},
        {"BEGINOPENSSHPRIVATEKEY", "an OpenSSH key, not a PKCS#8 one"},
        {"BEGINRSAPRIVATEKEY", "an RSA key, not an Ed25519 one"},
        {"BEGINECPRIVATEKEY", "an ECDSA key, not an Ed25519 one"},
        {"PUBLICKEY-----", "only a public key"},
        {"ssh-ed25519", "only an OpenSSH public key"},
        {"BEGINCERTIFICATE", "only a certificate"}};
    for (size_t i = 0; i < HIVEI_COUNT(kinds); i++) {
        if (strstr(text, kinds[i][0])) {
            return kinds[i][1];
        }
    }
    return *text ? "no PEM block called PRIVATE KEY" : "nothing";
}

// Tells PKCS#8 keys apart by the object identifier that follows their first few headers.
static const char *hivei_identity_describe_der(hive_bytes der) {
    static const char *const kinds[][2] = {
        {"\x2a\x86\x48\x86\xf7\x0d\x01\x01", "an RSA key, not an Ed25519 one"},
        {"\x2a\x86\x48\xce\x3d\x02\x01", "an ECDSA key, not an Ed25519 one"},
        {"\x06\x03\x2b\x65\x6e", "an X25519 key, not an Ed25519 one"},
        {"\x06\x03\x2b\x65\x71", "an Ed448 key, not an Ed25519 one"}};
    for (size_t i = 0; i < HIVEI_COUNT(kinds); i++) {
        size_t length = strlen(kinds[i][0]);
        for (size_t at = 0; at < 12 && at + length <= der.size; at++) {
            if (memcmp(der.data + at, kinds[i][0], length) == 0) {
                return kinds[i][1];
            }
        }
    }
    return "a key that is damaged or of an unknown kind";
}

// Returns NULL, or what `der` holds instead. Attributes may follow the seed, and in version 1 the
// public key comes last.
static const char *hivei_identity_parse_der(hive_identity *identity, hive_bytes der) {
    const uint8_t *header = hivei_identity_header;
    if (der.size < sizeof hivei_identity_header + 32) {
        return hivei_identity_describe_der(der);
    }
    size_t start = der.data[1] == 0x81 ? 3 : 2; // a length over 127 takes a second byte
    const uint8_t *body = der.data + start;
    size_t size = der.size - start;
    if (der.data[0] != header[0] || body[-1] != size || size < 14 + 32 ||
        memcmp(body, header + 2, 2) != 0 || body[2] > 1 || memcmp(body + 3, header + 5, 11) != 0) {
        return hivei_identity_describe_der(der);
    }
    hive_identity_from_seed(identity, body + 14);
    if (body[2] == 1 && !hivei_secrets_equal(body + size - 32, &identity->id, 32)) {
        return "a public key that doesn't belong to its private key";
    }
    return NULL;
}

// Returns NULL, or what `text` holds instead. Overwrites `text`, which has room for size + 1 bytes.
static const char *hivei_identity_parse(hive_identity *identity, char *text, size_t size) {
    static const char begin[] = "-----BEGINPRIVATEKEY-----";
    static const char end[] = "-----ENDPRIVATEKEY-----";
    hivei_identity_squeeze(text, size);
    char *block = strstr(text, begin);
    if (!block) {
        return hivei_identity_describe_text(text);
    }
    block += sizeof begin - 1;
    size_t der_size = 0;
    const char *rest = hivei_base64_decode(block, &der_size);
    if (strncmp(rest + strspn(rest, "="), end, sizeof end - 1) != 0) {
        return "a PRIVATE KEY block that is damaged or cut short";
    }
    return hivei_identity_parse_der(identity, hivei_bytes(block, der_size));
}

// -- Files --

// The cause comes first, so that a long path can't push it out of the message.
static hive_status hivei_identity_fail(hive_error *error, hive_status status, const char *verb,
                                       const char *path, int code) {
    return hivei_fail(error, status, "can't %s the identity file (%s): %s", verb,
                      hivei_errno_text(code).text, path);
}

hive_status hive_identity_generate(hive_identity *identity, hive_error *error) {
    if (!identity) {
        return hivei_fail(error, HIVE_E_INVALID, "the identity is NULL");
    }
    uint8_t seed[32];
    int code = hivei_system_random(seed, sizeof seed);
    if (code) {
        return hivei_fail(error, HIVE_E_SYSTEM, "no randomness for a new key: %s",
                          hivei_errno_text(code).text);
    }
    hive_identity_from_seed(identity, seed);
    hivei_wipe(seed, sizeof seed);
    return HIVE_OK;
}

static hive_status hivei_identity_read(hive_identity *identity, const char *path, char *text,
                                       hive_error *error) {
    size_t size = 0;
    int code = hivei_file_read(path, text, HIVEI_IDENTITY_MAX_FILE, &size);
    if (code == EFBIG) {
        return hivei_fail(error, HIVE_E_LIMIT, "an identity file is at most %zu KiB, unlike %s",
                          HIVEI_IDENTITY_MAX_FILE / HIVEI_KIB, path);
    }
    if (code) {
        hive_status status = code == ENOENT ? HIVE_E_NOT_FOUND : HIVE_E_SYSTEM;
        return hivei_identity_fail(error, status, "read", path, code);
    }
    const char *instead = hivei_identity_parse(identity, text, size);
    if (instead) {
        return hivei_fail(error, HIVE_E_FORMAT, "the identity file %.110s holds %s; %s", path,
                          instead, HIVEI_IDENTITY_ADVICE);
    }
    return HIVE_OK;
}

hive_status hive_identity_load(hive_identity *identity, const char *path, hive_error *error) {
    if (!identity || !path || !*path) {
        return hivei_fail(error, HIVE_E_INVALID, "loading needs an identity and a path");
    }
    char text[HIVEI_IDENTITY_MAX_FILE + 1];
    hive_identity loaded;
    hive_status status = hivei_identity_read(&loaded, path, text, error);
    if (status == HIVE_OK) {
        *identity = loaded;
    }
    hivei_wipe(text, sizeof text);
    hivei_wipe(&loaded, sizeof loaded);
    return status;
}

// Returns 0 or an errno.
static int hivei_identity_write(const hive_identity *identity, const char *path) {
    uint8_t der[sizeof hivei_identity_header + 32];
    memcpy(der, hivei_identity_header, sizeof hivei_identity_header);
    memcpy(der + sizeof hivei_identity_header, identity->seed, 32);
    char text[] = "-----BEGIN PRIVATE KEY-----\n"
                  "................................................................\n"
                  "-----END PRIVATE KEY-----\n";
    hivei_base64_encode(strchr(text, '.'), der, sizeof der);
    int code = hivei_file_create(path, text, sizeof text - 1);
    hivei_wipe(der, sizeof der);
    hivei_wipe(text, sizeof text);
    return code;
}

hive_status hive_identity_save(const hive_identity *identity, const char *path, hive_error *error) {
    if (!identity || !path || !*path) {
        return hivei_fail(error, HIVE_E_INVALID, "saving needs an identity and a path");
    }
    int code = hivei_identity_write(identity, path);
    return code ? hivei_identity_fail(error, HIVE_E_SYSTEM, "create", path, code) : HIVE_OK;
}

// Of processes that race, one creates the file, and every one takes its key from the file.
static hive_status hivei_identity_load_or_create(hive_identity *identity, const char *path,
                                                 hive_error *error) {
    if (hive_identity_load(identity, path, NULL) == HIVE_E_NOT_FOUND) {
        hive_identity fresh;
        hive_status status = hive_identity_generate(&fresh, error);
        if (status != HIVE_OK) {
            return status;
        }
        int code = hivei_identity_write(&fresh, path);
        hivei_wipe(&fresh, sizeof fresh);
        if (code && code != EEXIST) {
            return hivei_identity_fail(error, HIVE_E_SYSTEM, "create", path, code);
        }
    }
    return hive_identity_load(identity, path, error);
}

// >>timers: a heap of deadlines that never allocates
//
// A pairing heap: each timer is due no later than its children.

typedef struct hivei_timer hivei_timer;

typedef struct {
    hivei_timer *first;
    int64_t now;
} hivei_clock;

// Zeroed, it is stopped.
struct hivei_timer {
    hivei_clock *clock; // NULL while stopped
    hivei_timer *child;
    hivei_timer *sibling;
    hivei_timer **slot; // the pointer that leads here
    int64_t due;
    void (*expired)(hivei_timer *timer);
};

static void hivei_timer_place(hivei_timer **slot, hivei_timer *timer) {
    *slot = timer;
    if (timer) {
        timer->slot = slot;
    }
}

// Joins two heaps, either of which may be empty.
static hivei_timer *hivei_timer_meld(hivei_timer *left, hivei_timer *right) {
    if (!left || !right) {
        return left ? left : right;
    }
    hivei_timer *parent = right->due < left->due ? right : left;
    hivei_timer *child = parent == left ? right : left;
    hivei_timer_place(&child->sibling, parent->child);
    hivei_timer_place(&parent->child, child);
    return parent;
}

// Melding in pairs first, and then backwards, is what keeps the cost logarithmic.
static hivei_timer *hivei_timer_meld_siblings(hivei_timer *next) {
    hivei_timer *pairs = NULL;
    while (next) {
        hivei_timer *left = next;
        hivei_timer *right = left->sibling;
        next = right ? right->sibling : NULL;
        hivei_timer *pair = hivei_timer_meld(left, right);
        pair->sibling = pairs;
        pairs = pair;
    }
    hivei_timer *heap = NULL;
    while (pairs) {
        hivei_timer *pair = pairs;
        pairs = pair->sibling;
        pair->sibling = NULL;
        heap = hivei_timer_meld(heap, pair);
    }
    return heap;
}

static bool hivei_timer_running(const hivei_timer *timer) {
    return timer->clock != NULL;
}

static void hivei_timer_stop(hivei_timer *timer) {
    hivei_clock *clock = timer->clock;
    if (clock) {
        hivei_timer_place(timer->slot, timer->sibling);
        hivei_timer *orphans = hivei_timer_meld_siblings(timer->child);
        hivei_timer_place(&clock->first, hivei_timer_meld(clock->first, orphans));
        timer->clock = NULL;
    }
}

// Starts it, or starts it again. It expires once, and never in the pass that started it.
static void hivei_timer_start(hivei_clock *clock, hivei_timer *timer, int64_t delay,
                              void (*expired)(hivei_timer *)) {
    hivei_timer_stop(timer);
    timer->clock = clock;
    timer->child = NULL;
    timer->sibling = NULL;
    timer->due = clock->now + HIVEI_MAX(delay, 1);
    timer->expired = expired;
    hivei_timer_place(&clock->first, hivei_timer_meld(clock->first, timer));
}

// The time until the first timer is due, between 0 and `longest`.
static int64_t hivei_clock_sleep(const hivei_clock *clock, int64_t longest) {
    int64_t left = clock->first ? clock->first->due - clock->now : longest;
    return HIVEI_MAX(HIVEI_MIN(left, longest), 0);
}

static void hivei_clock_expire(hivei_clock *clock, int most) {
    for (int i = 0; i < most && clock->first && clock->first->due <= clock->now; i++) {
        hivei_timer *timer = clock->first;
        hivei_timer_stop(timer);
        timer->expired(timer);
    }
}

// >>loop: the node, its clocks and tasks, polling, and the lock
//
// Later sections hang their state off the node, and run only from the requests, timers and tasks
// that they register. Each public call brackets its work with hivei_enter and hivei_leave.

#define HIVEI_LONGEST_SLEEP (60 * HIVEI_SECOND)
// While a timeout runs, the node asks to be polled this often, so a longer gap is its own pause.
#define HIVEI_ATTENTION_SPAN (250 * HIVEI_MILLISECOND)

enum {
    HIVEI_TIMERS_PER_PASS = 256,
    HIVEI_CATCH_UP_PASSES = 256,
    HIVEI_TASKS_PER_PASS = 1024
};

// Work put off until the handlers that are running have returned. Zeroed, it is idle.
typedef struct hivei_task {
    hivei_list item;
    void (*run)(struct hivei_task *task);
} hivei_task;

typedef struct {
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t op_ended;
    int wake_signal;
    int done_signal; // raised while the node has finished ops
    bool done_raised;
    bool stopping;
    int callers_waiting; // for the mutex; atomic
    int64_t wakes_at;
} hivei_background;

struct hive_node {
    hive_allocator allocator;
    hivei_io *io;
    hivei_background *background; // NULL without the thread
    size_t handles;               // the node's own, its ops' and its averagers'; the last frees it
    bool closed;

    hive_identity identity;
    uint8_t swarm_key[32]; // a hash of the secret, from which each protocol derives its own key
    hive_id *allowed_ids;  // sorted
    size_t allowed_id_count;
    hivei_address bound;
    hivei_address address; // what others dial
    hivei_text address_text;
    hivei_socket *stream_socket;
    hivei_socket *datagram_socket;
    bool plaintext;
    bool client;
    bool reach_known; // `client` is settled
    hive_simd simd;
    unsigned cpu_features;
    void (*log)(hive_log_level level, const char *line, void *user);
    void *log_user;

    hivei_clock clock;    // real time: for lifetimes, renewals and the user's deadlines
    hivei_clock patience; // stands still while the node isn't polled: for blaming peers
    int catch_up_passes;
    int64_t spin_banned_until;
    hivei_list finished_requests;
    hivei_list tasks;
    hivei_list slices; // tasks that do a long job piece by piece, one piece a pass

    uint8_t random_key[32];
    uint8_t random_pool[256];
    size_t random_left;
    uint64_t random_refills;

    hivei_list pending_ops;
    hivei_list done_ops;
    uint64_t ended_op_count;
    bool joined;
    int64_t join_timeout;
    hive_error join_error; // why the join has not succeeded so far

    struct hivei_datagrams *datagrams;
    struct hivei_links *links;
    struct hivei_channels *channels;
    struct hivei_dht *dht;
    struct hivei_reach *reach;
    struct hivei_matches *matches;
    struct hivei_assistant *assistant;
    hivei_list closers;
    hivei_list methods;
    hivei_list presences;
    hivei_list averagers;
};

HIVEI_PRINTF(3)
static void hivei_log(const hive_node *node, hive_log_level level, const char *format, ...) {
    if (node->log) {
        hive_error line;
        va_list arguments;
        va_start(arguments, format);
        hivei_format(&line, format, arguments);
        va_end(arguments);
        node->log(level, line.message, node->log_user);
    }
}

// Fit for keys, and can't fail.
static void hivei_random(hive_node *node, void *out, size_t size) {
    for (size_t i = 0; i < size; i++) {
        if (node->random_left == 0) {
            hivei_chacha_stream(node->random_key, node->random_refills++, node->random_pool,
                                sizeof node->random_pool);
            // Each refill replaces the key, so memory that leaks later betrays no earlier key.
            node->random_left = sizeof node->random_pool - sizeof node->random_key;
            memcpy(node->random_key, node->random_pool + node->random_left,
                   sizeof node->random_key);
        }
        ((uint8_t *)out)[i] = node->random_pool[--node->random_left];
        node->random_pool[node->random_left] = 0;
    }
}

static uint64_t hivei_random64(hive_node *node) {
    uint64_t value = 0;
    hivei_random(node, &value, sizeof value);
    return value;
}

static int hivei_id_compare(const void *left, const void *right) {
    return memcmp(left, right, sizeof(hive_id));
}

static bool hivei_is_allowed(const hive_node *node, const hive_id *id) {
    return node->allowed_id_count == 0 || hivei_id_equal(id, &node->identity.id) ||
           bsearch(id, node->allowed_ids, node->allowed_id_count, sizeof *id, hivei_id_compare);
}

// -- Tasks and requests --

static void hivei_task_queue(hivei_list *queue, hivei_task *task, void (*run)(hivei_task *)) {
    task->run = run;
    if (!hivei_list_linked(&task->item)) {
        hivei_list_append(queue, &task->item);
    }
}

// Runs once, however often it is deferred before then.
static void hivei_defer(hive_node *node, hivei_task *task, void (*run)(hivei_task *)) {
    hivei_task_queue(&node->tasks, task, run);
}

static void hivei_task_cancel(hivei_task *task) {
    hivei_list_remove(&task->item);
}

static void hivei_run_tasks(hivei_list *queue, int most) {
    for (int i = 0; i < most && hivei_list_linked(queue); i++) {
        hivei_task *task = HIVEI_FIRST(queue, hivei_task, item);
        hivei_task_cancel(task);
        task->run(task);
    }
}

static void hivei_submit(hive_node *node, hivei_request *request, void (*done)(hivei_request *)) {
    request->done = done;
    request->active = true;
    node->io->submit(node->io, request);
}

// Takes a request back without running `done`. If it was active, `result` says what it achieved.
static bool hivei_retract(hive_node *node, hivei_request *request) {
    if (!request->active) {
        return false;
    }
    request->active = false;
    HIVEI_EACH (finished, &node->finished_requests, hivei_request, item) {
        if (finished == request) {
            hivei_list_remove(&request->item);
            return true;
        }
    }
    node->io->cancel(node->io, request);
    return true;
}

// -- Closers --

// Ends something that is still open when the node closes: after every op has ended, the newest
// first, and before the sections close. It leaves the handle for its owner to free.
typedef struct hivei_closer {
    hivei_list item;
    void (*close)(struct hivei_closer *closer);
} hivei_closer;

static void hivei_closer_add(hive_node *node, hivei_closer *closer, void (*close)(hivei_closer *)) {
    closer->close = close;
    hivei_list_append(&node->closers, &closer->item);
}

// Accepts one that is zeroed, or has run.
static void hivei_closer_remove(hivei_closer *closer) {
    hivei_list_remove(&closer->item);
}

static void hivei_closers_run(hive_node *node) {
    while (hivei_list_linked(&node->closers)) {
        hivei_closer *closer = HIVEI_OWNER(node->closers.previous, hivei_closer, item);
        hivei_closer_remove(closer);
        closer->close(closer);
    }
}

// -- One pass --

static void hivei_read_clock(hive_node *node) {
    int64_t elapsed = node->io->now(node->io) - node->clock.now;
    node->clock.now += elapsed;
    node->patience.now += HIVEI_MIN(elapsed, 2 * HIVEI_ATTENTION_SPAN);
    if (elapsed > 2 * HIVEI_ATTENTION_SPAN && node->catch_up_passes == 0) {
        node->catch_up_passes = HIVEI_CATCH_UP_PASSES;
    }
}

static bool hivei_has_tasks(const hive_node *node) {
    return hivei_list_linked(&node->tasks) || hivei_list_linked(&node->slices);
}

static int64_t hivei_time_to_next_timer(const hive_node *node) {
    int64_t longest = node->patience.first ? HIVEI_ATTENTION_SPAN : HIVEI_LONGEST_SLEEP;
    return hivei_clock_sleep(&node->clock, hivei_clock_sleep(&node->patience, longest));
}

static int64_t hivei_sleep_time(const hive_node *node) {
    return hivei_has_tasks(node) || node->io->busy(node->io) ? 0 : hivei_time_to_next_timer(node);
}

// Sends what is ready to go, since the caller may not poll again for long.
static void hivei_flush(hive_node *node) {
    hivei_run_tasks(&node->tasks, HIVEI_TASKS_PER_PASS);
    node->io->flush(node->io);
}

// Returns whether a request finished or an op ended.
static bool hivei_pass(hive_node *node, int64_t wait) {
    uint64_t ended_before = node->ended_op_count;
    hivei_run_tasks(&node->tasks, HIVEI_TASKS_PER_PASS);
    // A task may have ended the very op that the caller waits for.
    bool hurries = node->ended_op_count != ended_before || hivei_has_tasks(node);
    wait = hurries ? 0 : HIVEI_MIN(wait, hivei_time_to_next_timer(node));
    node->io->reap(node->io, wait, &node->finished_requests);
    hivei_read_clock(node);
    bool reaped = hivei_list_linked(&node->finished_requests);
    // What came during a pause takes several passes to read, and timers wait for that.
    bool catches_up = reaped && node->catch_up_passes > 1;
    node->catch_up_passes = catches_up ? node->catch_up_passes - 1 : 0;
    while (hivei_list_linked(&node->finished_requests)) {
        hivei_request *request = HIVEI_FIRST(&node->finished_requests, hivei_request, item);
        hivei_list_remove(&request->item);
        request->active = false;
        request->done(request);
    }
    hivei_run_tasks(&node->slices, 1);
    if (!catches_up) {
        hivei_clock_expire(&node->clock, HIVEI_TIMERS_PER_PASS);
        hivei_clock_expire(&node->patience, HIVEI_TIMERS_PER_PASS);
    }
    hivei_run_tasks(&node->tasks, HIVEI_TASKS_PER_PASS);
    return reaped || node->ended_op_count != ended_before;
}

// -- The lock and the background thread --

// For calls that only read. Those that act use hivei_enter.
static void hivei_lock(const hive_node *node) {
    hivei_background *background = node->background;
    if (background) {
        __atomic_add_fetch(&background->callers_waiting, 1, __ATOMIC_RELAXED);
        pthread_mutex_lock(&background->mutex);
        __atomic_sub_fetch(&background->callers_waiting, 1, __ATOMIC_RELAXED);
    }
}

static void hivei_unlock(const hive_node *node) {
    hivei_background *background = node->background;
    if (!background) {
        return;
    }
    bool has_done = hivei_list_linked(&node->done_ops);
    if (has_done != background->done_raised) {
        background->done_raised = has_done;
        (has_done ? hivei_signal_raise : hivei_signal_clear)(background->done_signal);
    }
    pthread_mutex_unlock(&background->mutex);
}

static void hivei_enter(hive_node *node) {
    hivei_lock(node);
    if (!node->closed) {
        hivei_read_clock(node);
    }
}

static void hivei_loop_free(hive_node *node) {
    hive_allocator allocator = node->allocator;
    hivei_background *background = node->background;
    if (background) {
        hivei_signal_close(background->wake_signal);
        hivei_signal_close(background->done_signal);
        pthread_cond_destroy(&background->op_ended);
        pthread_mutex_destroy(&background->mutex);
        hivei_release(&allocator, background);
    }
    hivei_release(&allocator, node->allowed_ids);
    hivei_wipe(node, sizeof *node);
    hivei_release(&allocator, node);
}

// Tells whoever polls the node that the call may have given it work.
static void hivei_leave(hive_node *node) {
    hivei_background *background = node->background;
    if (!node->closed && node->io->touched) {
        node->io->touched(node->io);
    }
    if (!node->closed && background &&
        node->clock.now + hivei_sleep_time(node) < background->wakes_at) {
        background->wakes_at = node->clock.now;
        hivei_signal_raise(background->wake_signal);
    }
    hivei_unlock(node);
}

// For a call that gave up a handle, which may have been the node's last.
static void hivei_leave_handle(hive_node *node) {
    bool unused = node->handles == 0;
    hivei_leave(node);
    if (unused) {
        hivei_loop_free(node);
    }
}

static void *hivei_background_run(void *argument) {
    hive_node *node = (hive_node *)argument;
    hivei_background *background = node->background;
    pthread_mutex_lock(&background->mutex);
    while (!background->stopping) {
        hivei_pass(node, 0);
        node->io->flush(node->io);
        int64_t sleep = hivei_sleep_time(node);
        background->wakes_at = node->clock.now + sleep;
        hivei_unlock(node);
        if (sleep > 0 &&
            hivei_wait_readable(background->wake_signal, node->io->descriptor, sleep)) {
            hivei_signal_clear(background->wake_signal);
        }
        // A mutex isn't fair: a busy loop would take it back before a caller woke.
        while (__atomic_load_n(&background->callers_waiting, __ATOMIC_RELAXED) > 0) {
            hivei_thread_yield();
        }
        pthread_mutex_lock(&background->mutex);
    }
    pthread_mutex_unlock(&background->mutex);
    return NULL;
}

static hive_status hivei_background_start(hive_node *node, hive_error *error) {
    hivei_background *background = HIVEI_NEW(&node->allocator, hivei_background, 1);
    if (!background) {
        return hivei_fail_memory(error);
    }
    pthread_mutex_init(&background->mutex, NULL);
    pthread_cond_init(&background->op_ended, NULL);
    background->wake_signal = -1;
    background->done_signal = -1;
    node->background = background;
    int failure = hivei_signal_open(&background->wake_signal);
    if (!failure) {
        failure = hivei_signal_open(&background->done_signal);
    }
    if (!failure) {
        failure = hivei_thread_start(&background->thread, hivei_background_run, node);
    }
    if (failure) {
        background->stopping = true;
        return hivei_fail(error, HIVE_E_SYSTEM, "can't start the background thread: %s",
                          hivei_errno_text(failure).text);
    }
    return HIVE_OK;
}

static void hivei_background_stop(hive_node *node) {
    hivei_background *background = node->background;
    if (background && !background->stopping) {
        hivei_lock(node);
        background->stopping = true;
        hivei_signal_raise(background->wake_signal);
        hivei_unlock(node);
        pthread_join(background->thread, NULL);
    }
}

// -- Public --

const char *hive_address(const hive_node *node) {
    return node->address_text.text;
}

hive_node_info hive_info(const hive_node *node) {
    hivei_lock(node);
    hive_node_info info = {node->identity.id, node->io->backend, node->simd, node->joined,
                           node->client};
    hivei_unlock(node);
    return info;
}

const char *hive_backend_name(hive_backend backend) {
    static const char *const names[] = {"auto", "epoll", "io_uring"};
    return (size_t)backend < HIVEI_COUNT(names) ? names[backend] : "unknown";
}

int hive_fd(const hive_node *node) {
    return node->background ? node->background->done_signal : node->io->descriptor;
}

int hive_timeout_ms(const hive_node *node) {
    if (node->background) {
        return (int)(HIVEI_LONGEST_SLEEP / HIVEI_MILLISECOND);
    }
    int64_t sleep = hivei_sleep_time(node) - (node->io->now(node->io) - node->clock.now);
    return (int)((HIVEI_MAX(sleep, 0) + HIVEI_MILLISECOND - 1) / HIVEI_MILLISECOND);
}

hive_status hive_poll(hive_node *node, int wait_ms) {
    if (!node || wait_ms < 0) {
        return HIVE_E_INVALID;
    }
    if (node->background) {
        hivei_wait_readable(node->background->done_signal, -1, wait_ms * HIVEI_MILLISECOND);
        return HIVE_OK;
    }
    hivei_read_clock(node);
    hivei_pass(node, wait_ms * HIVEI_MILLISECOND);
    node->io->flush(node->io);
    return HIVE_OK;
}

// >>ops: the life of an op, from its start to its free
//
// new -> waits for the join -> started -> ended -> freed. It may end from any earlier state.

// Waking a core takes several times as long as a message takes over loopback or a fast LAN. So
// the wait for a brisk op goes on polling for this long after each event, before it sleeps.
#define HIVEI_SPIN 60
// A yield that took this long went to a thread that computes, and sleeping would have been faster.
#define HIVEI_SLOW_YIELD HIVEI_MILLISECOND
#define HIVEI_SPIN_BAN (100 * HIVEI_MILLISECOND)

// Each kind of op is a struct that begins with a hive_op. Any function here may be NULL.
typedef struct {
    size_t size;
    void (*start)(hive_op *op);   // runs as a task, once the node has joined
    void (*stop)(hive_op *op);    // runs once, as the op ends for any reason, started or not
    void (*destroy)(hive_op *op); // frees its arguments and results
} hivei_op_kind;

struct hive_op {
    hive_node *node;
    const hivei_op_kind *kind;
    hive_error outcome;
    hive_op_bytes progress;
    void *user;
    hivei_list item; // in the node's pending ops, and then in its done ops
    hivei_task task; // starts it, and later runs `then`
    hivei_timer join_timer;
    bool waited_for;
    bool brisk; // it is all latency: a few small messages
    // Set on an op that the library started for itself. Runs as a task after the op has ended.
    void (*then)(hive_op *op);
    // Set once the op can no longer be stopped. Completes it on the spot, for a free or a close.
    void (*finish)(hive_op *op);
    // What it has received and from whom, if anything. Its kind sets these, and owns both.
    hivei_parcel *parcel;
    const hive_id *peer;
};

// A zeroed, pending op of `kind->size` bytes, or NULL.
static hive_op *hivei_op_new(hive_node *node, const hivei_op_kind *kind) {
    hive_op *op = (hive_op *)hivei_allocate(&node->allocator, 1, kind->size);
    if (op) {
        op->node = node;
        op->kind = kind;
        op->outcome.status = HIVE_PENDING;
        hivei_list_append(&node->pending_ops, &op->item);
        node->handles++;
    }
    return op;
}

static bool hivei_op_pending(const hive_op *op) {
    return op->outcome.status == HIVE_PENDING;
}

static void hivei_op_run_then(hivei_task *task) {
    hive_op *op = HIVEI_OWNER(task, hive_op, task);
    op->then(op);
}

static void hivei_op_deliver(hive_op *op) {
    hivei_list_remove(&op->item);
    if (op->then) {
        hivei_defer(op->node, &op->task, hivei_op_run_then);
    } else if (!op->waited_for) {
        hivei_list_append(&op->node->done_ops, &op->item);
    }
}

// Does nothing to an op that has ended.
HIVEI_PRINTF(3)
static void hivei_op_end(hive_op *op, hive_status status, const char *format, ...) {
    if (!hivei_op_pending(op)) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    hivei_format(&op->outcome, format, arguments);
    va_end(arguments);
    op->outcome.status = status;
    op->node->ended_op_count++;
    hivei_task_cancel(&op->task);
    hivei_timer_stop(&op->join_timer);
    if (op->kind->stop) {
        op->kind->stop(op);
    }
    hivei_op_deliver(op);
    if (op->node->background) {
        pthread_cond_broadcast(&op->node->background->op_ended);
    }
}

static void hivei_op_succeed(hive_op *op) {
    hivei_op_end(op, HIVE_OK, "ok");
}

static void hivei_op_fail(hive_op *op, const hive_error *error) {
    hivei_op_end(op, error->status, "%s", error->message);
}

static void hivei_op_fail_memory(hive_op *op) {
    hivei_op_end(op, HIVE_E_MEMORY, "out of memory");
}

// For a start whose arguments are wrong. NULL if memory is out.
static hive_op *hivei_op_failed(hive_node *node, const hive_error *error) {
    static const hivei_op_kind kind = {sizeof(hive_op), NULL, NULL, NULL};
    hive_op *op = hivei_op_new(node, &kind);
    if (op) {
        hivei_op_fail(op, error);
    }
    return op;
}

static const hive_bundle *hivei_op_bundle(const hive_op *op) {
    return op->outcome.status == HIVE_OK && op->parcel ? &op->parcel->bundle : NULL;
}

static const hive_id *hivei_op_peer(const hive_op *op) {
    return op->outcome.status == HIVE_OK ? op->peer : NULL;
}

// The op has a bundle, which is empty from here on.
static hivei_parcel hivei_op_take_parcel(hive_op *op) {
    hivei_parcel parcel = *op->parcel;
    memset(op->parcel, 0, sizeof parcel);
    return parcel;
}

// Keeps an op, ended or not, from the user: `then` gets it, with `user` set, and must free it.
// Its owner may free it sooner, and must by the time the node has closed. Passes NULL through.
static hive_op *hivei_op_then(hive_op *op, void (*then)(hive_op *), void *user) {
    if (op) {
        op->then = then;
        op->user = user;
        if (!hivei_op_pending(op)) {
            hivei_op_deliver(op);
        }
    }
    return op;
}

static void hivei_op_run_start(hivei_task *task) {
    hive_op *op = HIVEI_OWNER(task, hive_op, task);
    op->kind->start(op);
}

static void hivei_op_join_expired(hivei_timer *timer) {
    hive_op *op = HIVEI_OWNER(timer, hive_op, join_timer);
    hivei_op_fail(op, &op->node->join_error);
}

// Has `start` run once the node has joined. Does nothing to an op that has ended.
static void hivei_op_begin(hive_op *op) {
    hive_node *node = op->node;
    if (!hivei_op_pending(op)) {
        return;
    }
    if (node->closed) {
        hivei_op_end(op, HIVE_E_CLOSED, "the node was closed");
    } else if (node->joined) {
        hivei_defer(node, &op->task, hivei_op_run_start);
    } else {
        hivei_timer_start(&node->patience, &op->join_timer, node->join_timeout,
                          hivei_op_join_expired);
    }
}

static void hivei_set_joined(hive_node *node) {
    node->joined = true;
    HIVEI_EACH (op, &node->pending_ops, hive_op, item) {
        if (hivei_timer_running(&op->join_timer)) {
            hivei_timer_stop(&op->join_timer);
            hivei_op_begin(op);
        }
    }
}

// Ends an op now: with its result if it is past stopping, and otherwise with `status`.
static void hivei_op_abandon(hive_op *op, hive_status status, const char *message) {
    if (hivei_op_pending(op) && op->finish) {
        op->finish(op);
    }
    hivei_op_end(op, status, "%s", message);
}

// Accepts NULL.
static void hivei_op_free(hive_op *op) {
    if (op) {
        hive_node *node = op->node;
        hivei_op_abandon(op, HIVE_E_CANCELLED, "cancelled");
        hivei_task_cancel(&op->task);
        hivei_list_remove(&op->item);
        if (op->kind->destroy) {
            op->kind->destroy(op);
        }
        hivei_release(&node->allocator, op);
        node->handles--;
    }
}

// -- Public --

hive_op *hive_join(hive_node *node) {
    static const hivei_op_kind kind = {sizeof(hive_op), hivei_op_succeed, NULL, NULL};
    hivei_enter(node);
    hive_op *op = hivei_op_new(node, &kind);
    if (op) {
        hivei_op_begin(op);
    }
    hivei_leave(node);
    return op;
}

hive_op *hive_next_done(hive_node *node) {
    hivei_lock(node);
    hive_op *op = HIVEI_FIRST(&node->done_ops, hive_op, item);
    if (op) {
        hivei_list_remove(&op->item);
    }
    hivei_unlock(node);
    return op;
}

hive_status hive_op_status(const hive_op *op) {
    if (!op) {
        return HIVE_E_MEMORY;
    }
    hivei_lock(op->node);
    hive_status status = op->outcome.status;
    hivei_unlock(op->node);
    return status;
}

const char *hive_op_message(const hive_op *op) {
    hive_status status = hive_op_status(op);
    return op && status != HIVE_PENDING ? op->outcome.message : hive_status_text(status);
}

// Returns whether anything happened.
static bool hivei_spin(hive_node *node) {
    int64_t until = node->clock.now + HIVEI_SPIN;
    while (node->clock.now < until && node->clock.now >= node->spin_banned_until) {
        if (hivei_pass(node, 0)) {
            return true;
        }
        hivei_thread_yield();
        if (node->io->now(node->io) - node->clock.now > HIVEI_SLOW_YIELD) {
            node->spin_banned_until = node->clock.now + HIVEI_SPIN_BAN;
        }
    }
    return false;
}

hive_status hive_wait(hive_op *op) {
    if (!op) {
        return HIVE_E_MEMORY;
    }
    hive_node *node = op->node;
    hivei_enter(node);
    op->waited_for = true;
    while (hivei_op_pending(op)) {
        if (node->background) {
            pthread_cond_wait(&node->background->op_ended, &node->background->mutex);
        } else if (!op->brisk || !hivei_spin(node)) {
            hivei_pass(node, HIVEI_LONGEST_SLEEP);
        }
    }
    hivei_list_remove(&op->item);
    if (!node->background && !node->closed) {
        node->io->flush(node->io);
    }
    hive_status status = op->outcome.status;
    hivei_leave(node);
    return status;
}

// Tells the peers of an op that was stopped, so that they don't wait for a timeout.
static void hivei_op_flush_stopped(hive_node *node, bool stopped) {
    if (stopped && !node->background) {
        hivei_flush(node);
    }
}

void hive_op_cancel(hive_op *op) {
    if (op) {
        hivei_enter(op->node);
        bool stopped = hivei_op_pending(op) && !op->finish;
        if (stopped) {
            hivei_op_end(op, HIVE_E_CANCELLED, "cancelled");
        }
        hivei_op_flush_stopped(op->node, stopped);
        hivei_leave(op->node);
    }
}

void hive_op_free(hive_op *op) {
    if (op) {
        hive_node *node = op->node;
        hivei_enter(node);
        bool stopped = hivei_op_pending(op);
        hivei_op_free(op);
        hivei_op_flush_stopped(node, stopped);
        hivei_leave_handle(node);
    }
}

hive_op_bytes hive_op_progress(const hive_op *op) {
    hive_op_bytes progress = HIVEI_ZERO;
    if (op) {
        hivei_lock(op->node);
        progress = op->progress;
        hivei_unlock(op->node);
    }
    return progress;
}

void hive_op_set_user(hive_op *op, void *user) {
    if (op) {
        __atomic_store_n(&op->user, user, __ATOMIC_RELEASE);
    }
}

void *hive_op_user(const hive_op *op) {
    return op ? __atomic_load_n(&op->user, __ATOMIC_ACQUIRE) : NULL;
}

// >>noise: the Noise_NNpsk0_25519_ChaChaPoly_SHA256 handshake, with no I/O
//
// States: the initiator writes, then reads. The responder reads, then writes. Then both split.
// Messages:
//   -> psk, e    ephemeral public key (32) | sealed payload | tag (16)
//   <- e, ee     the same layout
// The first payload is protected only by the pre-shared key, and can be replayed.

enum {
    HIVEI_NOISE_OVERHEAD = 48,
    HIVEI_NOISE_MAX_MESSAGE = 65535 // set by the Noise specification
};

typedef enum {
    HIVEI_NOISE_CLOSED, // zero, so that a wiped state accepts nothing
    HIVEI_NOISE_WRITE_FIRST,
    HIVEI_NOISE_READ_FIRST,
    HIVEI_NOISE_WRITE_SECOND,
    HIVEI_NOISE_READ_SECOND,
    HIVEI_NOISE_INITIATOR_DONE,
    HIVEI_NOISE_RESPONDER_DONE
} hivei_noise_stage;

typedef struct {
    hivei_noise_stage stage;
    uint8_t hash[32]; // of everything so far; at the end it names this handshake, on both sides
    uint8_t chaining_key[32];
    uint8_t key[32];
    uint8_t secret[32];
    uint8_t their_public[32];
} hivei_noise;

static void hivei_noise_mix_hash(hivei_noise *noise, hive_bytes data) {
    hivei_sha256_pair(noise->hash, hivei_bytes(noise->hash, 32), data);
}

// HKDF with two outputs, either of which may be the chaining key.
static void hivei_noise_derive(const hivei_noise *noise, hive_bytes input, uint8_t first[32],
                               uint8_t second[32]) {
    uint8_t key[32];
    uint8_t block[33] = {1};
    hivei_hmac(key, noise->chaining_key, input.data, input.size);
    hivei_hmac(block, key, block, 1);
    memcpy(first, block, 32);
    block[32] = 2;
    hivei_hmac(second, key, block, sizeof block);
    hivei_wipe(key, sizeof key);
    hivei_wipe(block, sizeof block);
}

static void hivei_noise_mix_key(hivei_noise *noise, const uint8_t input[32]) {
    hivei_noise_derive(noise, hivei_bytes(input, 32), noise->chaining_key, noise->key);
}

// Does no curve work, so a responder turns away a wrong `psk` for the price of a few hashes.
// `ephemeral_secret` is 32 fresh random bytes.
static void hivei_noise_begin(hivei_noise *noise, bool initiator, const uint8_t psk[32],
                              hive_bytes prologue, const uint8_t ephemeral_secret[32]) {
    static const char name[] = "Noise_NNpsk0_25519_ChaChaPoly_SHA256";
    memset(noise, 0, sizeof *noise);
    noise->stage = initiator ? HIVEI_NOISE_WRITE_FIRST : HIVEI_NOISE_READ_FIRST;
    memcpy(noise->secret, ephemeral_secret, 32);
    hive_sha256(noise->hash, name, sizeof name - 1);
    memcpy(noise->chaining_key, noise->hash, 32);
    hivei_noise_mix_hash(noise, prologue);
    // The `psk` token has a third output, a cipher key, but `e` replaces that before any use.
    hivei_noise_mix_key(noise, psk);
    hivei_noise_mix_hash(noise, hivei_bytes(noise->key, 32));
}

// A message's tokens: `e`, and in the second message `ee`. False for a key of small order.
static bool hivei_noise_mix_tokens(hivei_noise *noise, const uint8_t ephemeral[32], bool second) {
    hivei_noise_mix_hash(noise, hivei_bytes(ephemeral, 32));
    hivei_noise_mix_key(noise, ephemeral);
    if (!second) {
        return true;
    }
    uint8_t shared[32];
    bool sound = hivei_x25519(shared, noise->secret, noise->their_public);
    hivei_noise_mix_key(noise, shared);
    hivei_wipe(shared, sizeof shared);
    return sound;
}

// Writes payload.size + HIVEI_NOISE_OVERHEAD bytes. The payload may already lie at `out + 32`.
// False out of turn, past the size limit, or if the peer's key has small order.
static bool hivei_noise_write(hivei_noise *noise, hive_bytes payload, uint8_t *out) {
    bool second = noise->stage == HIVEI_NOISE_WRITE_SECOND;
    if ((!second && noise->stage != HIVEI_NOISE_WRITE_FIRST) ||
        payload.size > HIVEI_NOISE_MAX_MESSAGE - HIVEI_NOISE_OVERHEAD) {
        return false;
    }
    hivei_x25519_public(out, noise->secret);
    if (!hivei_noise_mix_tokens(noise, out, second)) {
        hivei_wipe(noise, sizeof *noise);
        return false;
    }
    hivei_aead cipher;
    hivei_aead_init(&cipher, HIVEI_CHACHA20_POLY1305, noise->key, hivei_cpu_features());
    hivei_aead_seal(&cipher, 0, hivei_bytes(noise->hash, 32), payload.data, payload.size, out + 32,
                    out + 32 + payload.size);
    hivei_wipe(&cipher, sizeof cipher);
    hivei_noise_mix_hash(noise, hivei_bytes(out + 32, payload.size + 16));
    noise->stage = second ? HIVEI_NOISE_RESPONDER_DONE : HIVEI_NOISE_READ_SECOND;
    return true;
}

static bool hivei_noise_open_payload(hivei_noise *noise, hive_bytes sealed, uint8_t *payload) {
    uint8_t associated[32];
    memcpy(associated, noise->hash, 32);
    hivei_noise_mix_hash(noise, sealed); // first, since the payload may overwrite it
    size_t size = sealed.size - 16;
    hivei_aead cipher;
    hivei_aead_init(&cipher, HIVEI_CHACHA20_POLY1305, noise->key, hivei_cpu_features());
    bool genuine = hivei_aead_open(&cipher, 0, hivei_bytes(associated, 32), sealed.data, size,
                                   payload, sealed.data + size);
    hivei_wipe(&cipher, sizeof cipher);
    return genuine;
}

// Writes message.size - HIVEI_NOISE_OVERHEAD bytes to `payload`, which may be message.data + 32.
// A failure leaves the state as it was, so a forged message can't spoil the real one.
static bool hivei_noise_read(hivei_noise *noise, hive_bytes message, uint8_t *payload) {
    bool second = noise->stage == HIVEI_NOISE_READ_SECOND;
    if ((!second && noise->stage != HIVEI_NOISE_READ_FIRST) ||
        message.size < HIVEI_NOISE_OVERHEAD || message.size > HIVEI_NOISE_MAX_MESSAGE) {
        return false;
    }
    hivei_noise next = *noise;
    next.stage = second ? HIVEI_NOISE_INITIATOR_DONE : HIVEI_NOISE_WRITE_SECOND;
    memcpy(next.their_public, message.data, 32);
    hive_bytes sealed = hivei_bytes(message.data + 32, message.size - 32);
    bool genuine = hivei_noise_mix_tokens(&next, next.their_public, second) &&
                   hivei_noise_open_payload(&next, sealed, payload);
    if (genuine) {
        *noise = next;
    }
    hivei_wipe(&next, sizeof next);
    return genuine;
}

// Call it once both messages have succeeded. Wipes all but the hash.
static void hivei_noise_split(hivei_noise *noise, uint8_t send_key[32], uint8_t receive_key[32]) {
    bool initiator = noise->stage == HIVEI_NOISE_INITIATOR_DONE;
    hivei_noise_derive(noise, hivei_bytes(NULL, 0), initiator ? send_key : receive_key,
                       initiator ? receive_key : send_key);
    uint8_t hash[32];
    memcpy(hash, noise->hash, 32);
    hivei_wipe(noise, sizeof *noise);
    memcpy(noise->hash, hash, 32);
}

// >>datagram: sealed requests and replies over UDP
//
// Each direction of asking is a session of its own, so two peers that start at once never collide.
//
//   asker:     no ticket --REPLY--> has a ticket --RESET--> no ticket
//   answerer:  knows nothing --REQUEST with a good ticket--> the address is proved
//
//   HELLO    a request with no ticket, padded to the largest size. It may only read.
//   REQUEST  carries the ticket, which only someone who receives at its address can have.
//   REPLY    answers either, and carries the ticket. So first contact costs no extra round trip.
//   RESET    "I don't know that ticket": the answerer has restarted, or has forgotten the asker.
//   WHO      asks a seed, of which only the address is known, for its id. `ticket` and `counter`
//            come back in HERE, NOT_ALLOWED, OTHER_SECRET or OTHER_VERSION, of the same size.
//
// Every datagram starts with hivei_datagram_header, which no version may change. The first three
// kinds go on with a body and a tag, sealed with ChaCha20-Poly1305: the nonce is `counter`, and the
// header is the associated data.
//
//   pair key  HMAC(the swarm's datagram key, X25519 of the two identities | lesser id | greater id)
//   key       HMAC(pair key, kind | sender | the asker's run | ticket)
//   ticket    HMAC(the answerer's salt for this peer, the asker's address | the asker's run). The
//             salt is random, and changes when a ticket is first used, so no session comes back.
//   request   [announced address, message]
//   reply     [announced address, message, the request's counter, please prove your address]
//
// A message is a binary, empty for a ping. A client, and a node that is closing, announce port 0.
// The announced address is the sender's word, since a forwarded port can't be told from a lie.

enum {
    HIVEI_DATAGRAM_VERSION = 1,
    HIVEI_DATAGRAM_BYTES = 1232,
    HIVEI_DATAGRAM_MESSAGE_BYTES = 1100,
    HIVEI_DATAGRAM_FRESH_BYTES = 12,
    HIVEI_DATAGRAM_IDLE_PEERS = 2048, // past this, the least recently used is forgotten
    HIVEI_DATAGRAM_SENDS = 8,         // of one exchange, with those for a new ticket
    HIVEI_DATAGRAM_WINDOW = 64,
    HIVEI_DATAGRAM_PER_PASS = 64,
    HIVEI_DATAGRAM_BACKLOG_PASSES = 64,
    HIVEI_DATAGRAM_RATE_SLOTS = 64,
    HIVEI_DATAGRAM_STRANGER_RATE = 5000, // a second, from one host, without a proved address
    HIVEI_DATAGRAM_REQUEST_RATE = 20000  // a second, from one proved address
};

#define HIVEI_DATAGRAM_FIRST_ROUND_TRIP (200 * HIVEI_MILLISECOND)
#define HIVEI_DATAGRAM_SLACK (10 * HIVEI_MILLISECOND) // for the peer's scheduler
#define HIVEI_DATAGRAM_PATIENCE HIVEI_SECOND          // no exchange is given up sooner
#define HIVEI_DATAGRAM_FIRST_BACKOFF (250 * HIVEI_MILLISECOND)
#define HIVEI_DATAGRAM_LONGEST_BACKOFF (30 * HIVEI_SECOND)
#define HIVEI_DATAGRAM_FORGERY_COST HIVEI_MILLISECOND // of its sender's rate, for each bad record

typedef enum {
    HIVEI_DATAGRAM_WHO = 0,
    HIVEI_DATAGRAM_OTHER_VERSION = 1,
    HIVEI_DATAGRAM_OTHER_SECRET = 2,
    HIVEI_DATAGRAM_NOT_ALLOWED = 3,
    HIVEI_DATAGRAM_HERE = 4,
    HIVEI_DATAGRAM_RESET = 5,
    HIVEI_DATAGRAM_HELLO = 6,
    HIVEI_DATAGRAM_REQUEST = 7,
    HIVEI_DATAGRAM_REPLY = 8
} hivei_datagram_kind;

// Each has rates of its own, so that those before can't crowd out those after.
typedef enum {
    HIVEI_SENDER_OUTSIDER,
    HIVEI_SENDER_SEEKER,   // sends a member's WHO, which anyone can replay
    HIVEI_SENDER_STRANGER, // holds the secret
    HIVEI_SENDER_PROVED
} hivei_sender_class;

typedef struct {
    uint8_t bytes[HIVEI_DATAGRAM_FRESH_BYTES];
} hivei_fresh;

typedef struct {
    uint8_t version;
    uint8_t kind;
    hive_id sender;
    hivei_fresh run; // the sender's: random each time a node opens
    hivei_fresh ticket;
    uint8_t counter[8]; // little-endian
    uint8_t check[8];   // HMAC(the swarm's datagram key, all above): outsiders cost no curve work
} hivei_datagram_header;

typedef struct {
    hivei_entry entry;
    hivei_list item; // in the idle peers, while nothing holds it
    hivei_list exchanges;
    hive_id id;
    uint8_t pair_key[32];
    hivei_address address;   // where it last answered
    hivei_address announced; // where it says that it is
    uint32_t run;            // enough of its run to notice a restart
    uint32_t holds;
    int32_t round_trip; // 0 until it is measured
    uint16_t failures;  // since it was last heard
    int64_t rose_at;    // the round trip, by the patience clock
    int64_t heard_at;
    int64_t retry_at; // the end of the back-off after a failure

    bool has_ticket;
    hivei_fresh ticket;
    uint64_t sent;     // the counter of the last request to it
    uint64_t answered; // the highest that it has answered

    hivei_fresh salt;
    hivei_fresh proved_ticket;
    hivei_address proved_address;
    uint64_t highest; // of the counters of its requests
    uint64_t window;  // bit n: `highest` - n has been seen
} hivei_peer;

// What an asker learns, in this order. It may stop waiting at any step.
typedef enum {
    HIVEI_ASKED,
    HIVEI_LATE,    // a little over a round trip has passed
    HIVEI_SILENT,  // a second try has had no answer either
    HIVEI_LOST,    // final
    HIVEI_ANSWERED // final
} hivei_news;

// One request, sent until it is answered. Set the first five fields and zero the rest.
typedef struct hivei_exchange {
    hivei_peer *peer;   // held by the owner
    hivei_address hint; // where the peer is said to be; tried in turn with where it last answered
    hive_bytes message; // borrowed
    bool writes;        // so it must wait for a ticket
    void (*notify)(struct hivei_exchange *exchange, hivei_news news, hive_bytes reply);

    hive_node *node;
    hivei_list item;
    hivei_timer timer;
    int64_t started;
    int timeouts;
    int postponed;
    int send_count;
    struct {
        uint64_t counter;
        int64_t time;
        bool whole; // the message went with it
    } sends[HIVEI_DATAGRAM_SENDS];
} hivei_exchange;

typedef struct {
    // Writes the reply to a message that is not empty, and returns how many records were invalid.
    int (*serve)(hive_node *node, hivei_peer *peer, bool proved, hive_bytes message,
                 hive_writer *reply);
    // Whether the sender of a hello should prove its address, so that it can be `heard`.
    bool (*wants)(hive_node *node, const hivei_peer *peer);
    // `anew`: it had failed, or it has restarted. `introduce`: it wants a request from this node.
    void (*heard)(hive_node *node, hivei_peer *peer, bool anew, bool introduce);
    void (*failed)(hive_node *node, hivei_peer *peer);
    void (*seed_answered)(hive_node *node, const hivei_datagram_header *header);
} hivei_datagram_hooks;

typedef struct hivei_datagrams {
    hive_node *node;
    const hivei_datagram_hooks *hooks;
    uint8_t key[32];
    uint8_t curve_secret[32];
    hivei_fresh run;
    uint64_t sent; // no counter is above it, so a peer that was forgotten repeats no nonce
    uint64_t over_rate;
    hivei_table peers;
    hivei_list idle_peers;
    size_t idle_count;
    int64_t round_trip; // of the swarm, for peers that have not been measured
    int64_t rates[HIVEI_SENDER_PROVED + 1][HIVEI_DATAGRAM_RATE_SLOTS];
    int64_t received_at; // by the patience clock, which is read once a pass
    int received_in_pass;
    bool leaving;
    hivei_request request;
    uint8_t buffer[HIVEI_DATAGRAM_BYTES + 1]; // one more shows that a datagram was too long
} hivei_datagrams;

// -- Peers --

static hive_bytes hivei_id_bytes(const hive_id *id) {
    return hivei_bytes(id->bytes, sizeof id->bytes);
}

static bool hivei_fresh_equal(const hivei_fresh *left, const hivei_fresh *right) {
    return hivei_secrets_equal(left, right, sizeof *left);
}

static hivei_peer *hivei_peer_find(const hive_node *node, const hive_id *id) {
    return HIVEI_FIND(&node->datagrams->peers, hivei_id_bytes(id), hivei_peer, entry);
}

// Goes through every peer that is known, from NULL to NULL.
static hivei_peer *hivei_peer_next(const hive_node *node, const hivei_peer *peer) {
    const hivei_table *peers = &node->datagrams->peers;
    hivei_entry *entry = peer ? peer->entry.next : NULL;
    size_t at =
        peer ? (size_t)(hivei_table_bucket(peers, peer->entry.key) - peers->buckets) + 1 : 0;
    for (; !entry && at < peers->bucket_count; at++) {
        entry = peers->buckets[at];
    }
    return entry ? HIVEI_OWNER(entry, hivei_peer, entry) : NULL;
}

static void hivei_peer_forget(hive_node *node, hivei_peer *peer) {
    hivei_table_remove(&node->datagrams->peers, &peer->entry);
    hivei_list_remove(&peer->item);
    node->datagrams->idle_count--;
    hivei_wipe(peer, sizeof *peer);
    hivei_release(&node->allocator, peer);
}

// An identity is a point of the Edwards curve, and u = (1 + y) / (1 - y) is its X25519 key.
static void hivei_peer_agree(hive_node *node, const hive_id *id, uint8_t pair_key[32]) {
    uint8_t input[96];
    hivei_field y;
    hivei_field above;
    hivei_field below;
    hivei_field_decode(&y, id->bytes);
    hivei_field_add(&above, &hivei_field_one, &y);
    hivei_field_subtract(&below, &hivei_field_one, &y);
    hivei_x25519_encode(pair_key, &above, &below);
    if (!hivei_x25519(input, node->datagrams->curve_secret, pair_key)) {
        // Anyone could pose as a key of small order, so it gets a secret that nobody has.
        hivei_random(node, input, 32);
    }
    bool lesser = hivei_id_compare(id, &node->identity.id) < 0;
    memcpy(input + (lesser ? 32 : 64), id->bytes, 32);
    memcpy(input + (lesser ? 64 : 32), node->identity.id.bytes, 32);
    hivei_hmac(pair_key, node->datagrams->key, input, sizeof input);
    hivei_wipe(input, sizeof input);
}

static hivei_peer *hivei_peer_new(hive_node *node, const hivei_contact *contact) {
    hivei_datagrams *datagrams = node->datagrams;
    hivei_peer *peer = HIVEI_NEW(&node->allocator, hivei_peer, 1);
    if (!peer) {
        return NULL;
    }
    peer->id = contact->id;
    if (!hivei_table_add(&node->allocator, &datagrams->peers, &peer->entry,
                         hivei_id_bytes(&peer->id))) {
        hivei_release(&node->allocator, peer);
        return NULL;
    }
    hivei_peer_agree(node, &peer->id, peer->pair_key);
    peer->sent = datagrams->sent;
    peer->answered = datagrams->sent;
    peer->heard_at = INT64_MIN;
    hivei_random(node, &peer->salt, sizeof peer->salt);
    datagrams->idle_count++;
    return peer;
}

static void hivei_peer_hold(hive_node *node, hivei_peer *peer) {
    if (peer->holds++ == 0) {
        hivei_list_remove(&peer->item);
        node->datagrams->idle_count--;
    }
}

// The peer, held. NULL if it is this node, is not allowed, or memory is out.
static hivei_peer *hivei_peer_obtain(hive_node *node, const hivei_contact *contact) {
    hivei_peer *peer = hivei_peer_find(node, &contact->id);
    if (!peer && !hivei_id_equal(&contact->id, &node->identity.id) &&
        hivei_is_allowed(node, &contact->id)) {
        peer = hivei_peer_new(node, contact);
    }
    if (!peer) {
        return NULL;
    }
    if (peer->address.port == 0) {
        peer->address = contact->address;
        peer->announced = contact->address;
    }
    hivei_peer_hold(node, peer);
    return peer;
}

static void hivei_peer_release(hive_node *node, hivei_peer *peer) {
    hivei_datagrams *datagrams = node->datagrams;
    if (--peer->holds == 0) {
        hivei_list_append(&datagrams->idle_peers, &peer->item);
        if (++datagrams->idle_count > HIVEI_DATAGRAM_IDLE_PEERS) {
            hivei_peer_forget(node, HIVEI_FIRST(&datagrams->idle_peers, hivei_peer, item));
        }
    }
}

// Whether it has failed, and there is no word of a new address.
static bool hivei_peer_is_suspect(const hivei_peer *peer, const hivei_address *hint) {
    return peer->failures > 0 && hivei_address_equal(hint, &peer->announced);
}

// How long after a request the reply is late.
static int64_t hivei_peer_timeout(const hive_node *node, const hivei_peer *peer) {
    int64_t round_trip = peer->round_trip ? peer->round_trip : node->datagrams->round_trip;
    round_trip = round_trip ? round_trip : HIVEI_DATAGRAM_FIRST_ROUND_TRIP;
    return round_trip + round_trip / 2 + HIVEI_DATAGRAM_SLACK;
}

// The estimate falls fast and rises slowly, since a slow reply mostly means a peer that was busy
// computing, and the wait for such a peer should stay short. All the requests that waited
// through one pause raise it once.
static void hivei_peer_measure(hive_node *node, hivei_peer *peer, int64_t sent_at) {
    int64_t known = peer->round_trip;
    int64_t sample =
        HIVEI_MAX(HIVEI_MIN(node->patience.now - sent_at, HIVEI_DATAGRAM_LONGEST_BACKOFF), 1);
    if (known == 0) {
        known = sample;
    } else if (sample < known) {
        known = HIVEI_MIN((known + sample) / 2, 3 * sample);
    } else if (sent_at >= peer->rose_at) {
        peer->rose_at = node->patience.now;
        known += HIVEI_MIN(sample - known, hivei_peer_timeout(node, peer)) / 8;
    }
    peer->round_trip = (int32_t)known;
    int64_t swarm = node->datagrams->round_trip;
    node->datagrams->round_trip = swarm ? swarm + (known - swarm) / 8 : known;
}

static void hivei_peer_hear(hive_node *node, hivei_peer *peer, const hivei_datagram_header *header,
                            bool introduce) {
    uint32_t run = hivei_load32(header->run.bytes);
    bool anew = peer->failures > 0 || run != peer->run;
    peer->run = run;
    peer->failures = 0;
    peer->retry_at = 0;
    peer->heard_at = node->clock.now;
    node->datagrams->hooks->heard(node, peer, anew, introduce);
}

static void hivei_peer_fail(hive_node *node, hivei_peer *peer) {
    if (peer->failures > 0 && node->clock.now < peer->retry_at) {
        return;
    }
    int64_t backoff = HIVEI_DATAGRAM_FIRST_BACKOFF << HIVEI_MIN(peer->failures, 16);
    peer->retry_at = node->clock.now + HIVEI_MIN(backoff, HIVEI_DATAGRAM_LONGEST_BACKOFF);
    peer->failures += peer->failures < UINT16_MAX;
    node->datagrams->hooks->failed(node, peer);
}

// -- Sending --

typedef struct {
    hivei_datagram_header header;
    uint8_t body[HIVEI_DATAGRAM_BYTES - sizeof(hivei_datagram_header)];
} hivei_datagram;

static void hivei_datagram_check(const hivei_datagrams *datagrams,
                                 const hivei_datagram_header *header, uint8_t check[8]) {
    uint8_t digest[32];
    hivei_hmac(digest, datagrams->key, header, offsetof(hivei_datagram_header, check));
    memcpy(check, digest, 8);
}

static hivei_datagram_header hivei_datagram_begin(const hive_node *node, hivei_datagram_kind kind,
                                                  const hivei_fresh *ticket, uint64_t counter) {
    hivei_datagram_header header = HIVEI_ZERO;
    header.version = HIVEI_DATAGRAM_VERSION;
    header.kind = (uint8_t)kind;
    header.ticket = *ticket;
    hivei_store64(header.counter, counter);
    // An outsider gets nothing to guess the secret from, or to know this node by.
    if (kind != HIVEI_DATAGRAM_OTHER_VERSION && kind != HIVEI_DATAGRAM_OTHER_SECRET) {
        header.sender = node->identity.id;
        header.run = node->datagrams->run;
        hivei_datagram_check(node->datagrams, &header, header.check);
    }
    return header;
}

// A datagram that the system refuses is as good as lost, and is sent again like one.
static void hivei_datagram_emit(hive_node *node, const hivei_address *to, const void *data,
                                size_t size) {
    node->datagrams->sent++;
    node->io->send_datagram(node->io, node->datagram_socket, to, hivei_bytes(data, size));
}

static void hivei_datagram_signal(hive_node *node, const hivei_address *to,
                                  hivei_datagram_kind kind, const hivei_fresh *ticket,
                                  uint64_t counter) {
    hivei_datagram_header header = hivei_datagram_begin(node, kind, ticket, counter);
    hivei_datagram_emit(node, to, &header, sizeof header);
}

static void hivei_datagram_cipher(const hive_node *node, const hivei_peer *peer,
                                  const hivei_datagram_header *header,
                                  const hivei_fresh *askers_run, hivei_aead *aead) {
    struct {
        uint8_t kind;
        hive_id sender;
        hivei_fresh run;
        hivei_fresh ticket;
    } input = {header->kind, header->sender, *askers_run, header->ticket};
    uint8_t key[32];
    hivei_hmac(key, peer->pair_key, &input, sizeof input);
    hivei_aead_init(aead, HIVEI_CHACHA20_POLY1305, key, node->cpu_features);
    hivei_wipe(key, sizeof key);
}

// Writes the fields that requests and replies share.
static hive_writer hivei_datagram_body(const hive_node *node, hivei_datagram *datagram,
                                       size_t field_count, hive_bytes message) {
    hive_writer writer = hive_writer_make(datagram->body, sizeof datagram->body - HIVEI_TAG_SIZE);
    hivei_address announced = node->address;
    announced.port = node->client || node->datagrams->leaving ? 0 : announced.port;
    hive_write_array(&writer, field_count);
    hivei_write_address(&writer, &announced);
    hive_write_binary(&writer, message.data, message.size);
    return writer;
}

static void hivei_datagram_seal(hive_node *node, const hivei_peer *peer, hivei_datagram *datagram,
                                size_t size, const hivei_fresh *askers_run,
                                const hivei_address *to) {
    const hivei_datagram_header *header = &datagram->header;
    hivei_aead aead;
    hivei_datagram_cipher(node, peer, header, askers_run, &aead);
    hivei_aead_seal(&aead, hivei_load64(header->counter), hivei_bytes(header, sizeof *header),
                    datagram->body, size, datagram->body, datagram->body + size);
    hivei_wipe(aead.key.chacha, sizeof aead.key.chacha);
    hivei_datagram_emit(node, to, datagram, sizeof *header + size + HIVEI_TAG_SIZE);
}

// One request, or a hello if there is no ticket.
static void hivei_datagram_ask(hive_node *node, hivei_peer *peer, const hivei_address *to,
                               hive_bytes message) {
    hivei_datagram datagram;
    hivei_datagram_kind kind = peer->has_ticket ? HIVEI_DATAGRAM_REQUEST : HIVEI_DATAGRAM_HELLO;
    datagram.header = hivei_datagram_begin(node, kind, &peer->ticket, ++peer->sent);
    hive_writer body = hivei_datagram_body(node, &datagram, 2, message);
    size_t size = peer->has_ticket ? body.size : body.capacity;
    memset(datagram.body + body.size, 0, size - body.size);
    hivei_datagram_seal(node, peer, &datagram, size, &node->datagrams->run, to);
}

// Gives this node's announced address to every peer that one datagram can give it to.
static void hivei_datagram_tell_all(hive_node *node) {
    for (hivei_peer *peer = hivei_peer_next(node, NULL); peer; peer = hivei_peer_next(node, peer)) {
        if (peer->has_ticket) {
            hivei_datagram_ask(node, peer, &peer->address, hivei_bytes(NULL, 0));
        }
    }
}

// -- Exchanges --

static const hivei_address *hivei_exchange_destination(const hivei_exchange *exchange) {
    const hivei_peer *peer = exchange->peer;
    bool other_turn = (exchange->timeouts + peer->failures) % 2 == 1;
    if (!other_turn) {
        return &peer->address;
    }
    bool hint_is_new = !hivei_address_equal(&exchange->hint, &peer->address);
    return hint_is_new || peer->proved_address.port == 0 ? &exchange->hint : &peer->proved_address;
}

// False once the sends are used up.
static bool hivei_exchange_send(hivei_exchange *exchange) {
    hivei_peer *peer = exchange->peer;
    bool may_send = exchange->send_count < HIVEI_DATAGRAM_SENDS;
    if (may_send) {
        bool whole = peer->has_ticket || !exchange->writes;
        hivei_datagram_ask(exchange->node, peer, hivei_exchange_destination(exchange),
                           whole ? exchange->message : hivei_bytes(NULL, 0));
        exchange->sends[exchange->send_count].counter = peer->sent;
        exchange->sends[exchange->send_count].time = exchange->node->patience.now;
        exchange->sends[exchange->send_count++].whole = whole;
    }
    return may_send;
}

static void hivei_exchange_stop(hivei_exchange *exchange) {
    hivei_timer_stop(&exchange->timer);
    hivei_list_remove(&exchange->item);
}

static void hivei_exchange_expired(hivei_timer *timer);

// The waits are 1, 2 and 4 timeouts, and then what is left of the patience.
static void hivei_exchange_wait(hivei_exchange *exchange) {
    hive_node *node = exchange->node;
    int64_t timeout = hivei_peer_timeout(node, exchange->peer);
    int64_t left = exchange->sends[0].time + HIVEI_DATAGRAM_PATIENCE - node->patience.now;
    int64_t wait =
        exchange->timeouts < 3 ? timeout << exchange->timeouts : HIVEI_MAX(left, timeout);
    hivei_timer_start(&node->patience, &exchange->timer, wait, hivei_exchange_expired);
}

static void hivei_exchange_expired(hivei_timer *timer) {
    hivei_exchange *exchange = HIVEI_OWNER(timer, hivei_exchange, timer);
    hive_node *node = exchange->node;
    hivei_peer *peer = exchange->peer;
    // The reply may be in the socket, behind the datagrams that this pass had time for.
    if (node->datagrams->received_at == node->patience.now &&
        exchange->postponed++ < HIVEI_DATAGRAM_BACKLOG_PASSES) {
        hivei_timer_start(&node->patience, timer, 1, hivei_exchange_expired);
        return;
    }
    if (++exchange->timeouts > 3) {
        hivei_exchange_stop(exchange);
        if (peer->heard_at <= exchange->started) {
            hivei_peer_fail(node, peer);
        }
        exchange->notify(exchange, HIVEI_LOST, hivei_bytes(NULL, 0));
        return;
    }
    if (!hivei_peer_is_suspect(peer, &exchange->hint)) {
        hivei_exchange_send(exchange);
    }
    hivei_exchange_wait(exchange);
    if (exchange->timeouts <= 2) {
        hivei_news news = exchange->timeouts == 1 ? HIVEI_LATE : HIVEI_SILENT;
        exchange->notify(exchange, news, hivei_bytes(NULL, 0));
    }
}

// `notify` never runs inside this call. The message has at most HIVEI_DATAGRAM_MESSAGE_BYTES.
static void hivei_exchange_start(hive_node *node, hivei_exchange *exchange) {
    exchange->node = node;
    exchange->started = node->clock.now;
    hivei_list_append(&exchange->peer->exchanges, &exchange->item);
    hivei_exchange_send(exchange);
    hivei_exchange_wait(exchange);
}

// The exchange that sent `counter`, and which of its sends that was; or NULL.
static hivei_exchange *hivei_exchange_find(hivei_peer *peer, uint64_t counter, int *send) {
    HIVEI_EACH (exchange, &peer->exchanges, hivei_exchange, item) {
        for (*send = 0; *send < exchange->send_count; ++*send) {
            if (exchange->sends[*send].counter == counter) {
                return exchange;
            }
        }
    }
    return NULL;
}

// -- Receiving --

// A datagram in the receive buffer.
typedef struct {
    const hivei_datagram_header *header;
    uint64_t counter;
    hivei_address from;
    size_t size;
    hivei_address announced;
    hive_bytes message;
    uint64_t answers; // of a reply, as is the next
    bool introduce;
} hivei_arrival;

// A slot holds the time at which its senders will have earned what they have sent, which may be up
// to a second ahead.
static int64_t *hivei_datagram_rate_slot(hivei_datagrams *datagrams, const hivei_address *from,
                                         hivei_sender_class sender) {
    bool proved = sender == HIVEI_SENDER_PROVED;
    uint64_t hash = hivei_mix(datagrams->peers.seed ^ hivei_load64(from->host));
    hash = hivei_mix(hivei_mix(hash ^ hivei_load64(from->host + 8)) + (proved ? from->port : 0));
    return &datagrams->rates[sender][hash % HIVEI_DATAGRAM_RATE_SLOTS];
}

static bool hivei_datagram_admit(hive_node *node, const hivei_address *from,
                                 hivei_sender_class sender) {
    hivei_datagrams *datagrams = node->datagrams;
    bool proved = sender == HIVEI_SENDER_PROVED;
    int64_t *earned = hivei_datagram_rate_slot(datagrams, from, sender);
    if (*earned > node->clock.now + HIVEI_SECOND) {
        datagrams->over_rate++;
        return false;
    }
    int64_t rate = proved ? HIVEI_DATAGRAM_REQUEST_RATE : HIVEI_DATAGRAM_STRANGER_RATE;
    *earned = HIVEI_MAX(*earned, node->clock.now) + HIVEI_SECOND / rate;
    return true;
}

static bool hivei_datagram_open(hive_node *node, const hivei_peer *peer, hivei_arrival *arrival) {
    const hivei_datagram_header *header = arrival->header;
    bool is_reply = header->kind == HIVEI_DATAGRAM_REPLY;
    if (arrival->size < sizeof *header + HIVEI_TAG_SIZE) {
        return false;
    }
    uint8_t *body = node->datagrams->buffer + sizeof *header;
    size_t size = arrival->size - sizeof *header - HIVEI_TAG_SIZE;
    hivei_aead aead;
    hivei_datagram_cipher(node, peer, header, is_reply ? &node->datagrams->run : &header->run,
                          &aead);
    bool genuine = hivei_aead_open(&aead, arrival->counter, hivei_bytes(header, sizeof *header),
                                   body, size, body, body + size);
    hivei_wipe(aead.key.chacha, sizeof aead.key.chacha);
    hive_reader reader = hive_reader_make(body, genuine ? size : 0);
    hivei_read_fields(&reader, is_reply ? 4 : 2);
    hivei_read_address(&reader, &arrival->announced);
    arrival->message = hive_read_binary(&reader);
    if (is_reply) {
        arrival->answers = hive_read_uint(&reader);
        arrival->introduce = hive_read_bool(&reader);
    }
    if (!hivei_address_is_dialable(&arrival->announced)) {
        arrival->announced.port = 0;
    }
    return reader.status == HIVE_OK;
}

static hivei_fresh hivei_datagram_ticket(const hivei_peer *peer, const hivei_arrival *arrival) {
    uint8_t key[32] = HIVEI_ZERO;
    uint8_t input[sizeof arrival->from + sizeof arrival->header->run];
    memcpy(key, &peer->salt, sizeof peer->salt);
    memcpy(input, &arrival->from, sizeof arrival->from);
    memcpy(input + sizeof arrival->from, &arrival->header->run, sizeof arrival->header->run);
    hivei_hmac(key, key, input, sizeof input);
    hivei_fresh ticket;
    memcpy(&ticket, key, sizeof ticket);
    return ticket;
}

static void hivei_datagram_reply(hive_node *node, hivei_peer *peer, const hivei_arrival *arrival,
                                 const hivei_fresh *ticket) {
    hivei_datagrams *datagrams = node->datagrams;
    bool proved = arrival->header->kind == HIVEI_DATAGRAM_REQUEST;
    uint8_t message[HIVEI_DATAGRAM_MESSAGE_BYTES];
    hive_writer reply = hive_writer_make(message, sizeof message);
    if (arrival->message.size > 0) {
        int invalid = datagrams->hooks->serve(node, peer, proved, arrival->message, &reply);
        *hivei_datagram_rate_slot(datagrams, &arrival->from, HIVEI_SENDER_PROVED) +=
            invalid * HIVEI_DATAGRAM_FORGERY_COST;
    }
    hivei_datagram datagram;
    datagram.header = hivei_datagram_begin(node, HIVEI_DATAGRAM_REPLY, ticket, datagrams->sent);
    hive_writer body = hivei_datagram_body(node, &datagram, 4, hivei_written(&reply));
    hive_write_uint(&body, arrival->counter);
    hive_write_bool(&body,
                    !proved && arrival->announced.port != 0 && datagrams->hooks->wants(node, peer));
    hivei_datagram_seal(node, peer, &datagram, body.size, &arrival->header->run, &arrival->from);
}

static void hivei_datagram_on_hello(hive_node *node, hivei_arrival *arrival) {
    if (arrival->size != HIVEI_DATAGRAM_BYTES ||
        !hivei_datagram_admit(node, &arrival->from, HIVEI_SENDER_STRANGER)) {
        return;
    }
    hivei_contact contact = HIVEI_ZERO;
    contact.id = arrival->header->sender;
    bool known = hivei_peer_find(node, &contact.id) != NULL;
    hivei_peer *peer = hivei_peer_obtain(node, &contact);
    if (!peer) {
        return;
    }
    if (hivei_datagram_open(node, peer, arrival)) {
        hivei_fresh ticket = hivei_datagram_ticket(peer, arrival);
        hivei_datagram_reply(node, peer, arrival, &ticket);
    } else if (!known) {
        // Releasing it would push out a real session.
        node->datagrams->idle_count++;
        hivei_peer_forget(node, peer);
        return;
    }
    hivei_peer_release(node, peer);
}

// Marks a counter as seen. False if it was, or is too old to tell.
static bool hivei_datagram_is_first(hivei_peer *peer, uint64_t counter) {
    if (counter > peer->highest) {
        uint64_t ahead = counter - peer->highest;
        peer->window = ahead < HIVEI_DATAGRAM_WINDOW ? peer->window << ahead : 0;
        peer->highest = counter;
    }
    uint64_t age = peer->highest - counter;
    if (age >= HIVEI_DATAGRAM_WINDOW || (peer->window >> age & 1)) {
        return false;
    }
    peer->window |= (uint64_t)1 << age;
    return true;
}

static void hivei_datagram_reset(hive_node *node, const hivei_arrival *arrival) {
    if (hivei_datagram_admit(node, &arrival->from, HIVEI_SENDER_STRANGER)) {
        hivei_datagram_signal(node, &arrival->from, HIVEI_DATAGRAM_RESET, &arrival->header->ticket,
                              arrival->counter);
    }
}

static void hivei_datagram_on_request(hive_node *node, hivei_peer *peer, hivei_arrival *arrival) {
    const hivei_datagram_header *header = arrival->header;
    bool current = hivei_fresh_equal(&header->ticket, &peer->proved_ticket) &&
                   hivei_address_equal(&arrival->from, &peer->proved_address);
    hivei_fresh expected = current ? peer->proved_ticket : hivei_datagram_ticket(peer, arrival);
    if (!hivei_fresh_equal(&header->ticket, &expected)) {
        hivei_datagram_reset(node, arrival);
        return;
    }
    if (!hivei_datagram_open(node, peer, arrival)) {
        return;
    }
    if (!current) {
        hivei_random(node, &peer->salt, sizeof peer->salt);
        peer->proved_ticket = expected;
        peer->proved_address = arrival->from;
        peer->highest = 0;
        peer->window = 0;
    }
    if (!hivei_datagram_is_first(peer, arrival->counter) ||
        !hivei_datagram_admit(node, &arrival->from, HIVEI_SENDER_PROVED)) {
        return;
    }
    if (arrival->announced.port != 0 &&
        !hivei_address_equal(&arrival->announced, &peer->announced)) {
        peer->address = arrival->announced;
    }
    peer->announced = arrival->announced;
    hivei_peer_hear(node, peer, header, false);
    hivei_datagram_reply(node, peer, arrival, &expected);
}

// A reply that comes after its exchange was given up still shows that the peer is back, but it
// causes no traffic: its source may be forged. An exchange that writes proves the address by
// itself.
static void hivei_datagram_on_reply(hive_node *node, hivei_peer *peer, hivei_arrival *arrival) {
    if (!hivei_datagram_open(node, peer, arrival) || arrival->answers == 0 ||
        arrival->answers > peer->sent) {
        return;
    }
    int send = 0;
    hivei_exchange *exchange = hivei_exchange_find(peer, arrival->answers, &send);
    if (exchange) {
        hivei_peer_measure(node, peer, exchange->sends[send].time);
    }
    if (arrival->answers > peer->answered) {
        peer->answered = arrival->answers;
        peer->address = exchange ? arrival->from : peer->address;
        peer->announced = arrival->announced;
        if (!peer->has_ticket) {
            peer->has_ticket = true;
            peer->ticket = arrival->header->ticket;
        }
        hivei_peer_hear(node, peer, arrival->header,
                        arrival->introduce && exchange && !exchange->writes);
    }
    if (exchange && exchange->sends[send].whole) {
        hivei_exchange_stop(exchange);
        exchange->notify(exchange, HIVEI_ANSWERED, arrival->message);
    } else if (exchange) {
        exchange->sends[send].counter = 0;
        if (hivei_exchange_send(exchange)) {
            hivei_exchange_wait(exchange);
        }
    }
}

static void hivei_datagram_on_reset(hivei_peer *peer, const hivei_arrival *arrival) {
    if (peer->has_ticket && hivei_fresh_equal(&arrival->header->ticket, &peer->ticket)) {
        peer->has_ticket = false;
        memset(&peer->ticket, 0, sizeof peer->ticket);
        HIVEI_EACH (exchange, &peer->exchanges, hivei_exchange, item) {
            if (hivei_exchange_send(exchange)) {
                hivei_exchange_wait(exchange);
            }
        }
    }
}

static void hivei_datagram_on_session(hive_node *node, hivei_arrival *arrival) {
    uint8_t kind = arrival->header->kind;
    hivei_peer *peer = hivei_peer_find(node, &arrival->header->sender);
    if (!peer) {
        if (kind == HIVEI_DATAGRAM_REQUEST) {
            hivei_datagram_reset(node, arrival);
        }
        return;
    }
    hivei_peer_hold(node, peer);
    if (kind == HIVEI_DATAGRAM_REQUEST) {
        hivei_datagram_on_request(node, peer, arrival);
    } else if (kind == HIVEI_DATAGRAM_REPLY) {
        hivei_datagram_on_reply(node, peer, arrival);
    } else if (kind == HIVEI_DATAGRAM_RESET) {
        hivei_datagram_on_reset(peer, arrival);
    }
    hivei_peer_release(node, peer);
}

static void hivei_datagram_on_who(hive_node *node, const hivei_arrival *arrival, bool is_member) {
    const hivei_datagram_header *header = arrival->header;
    hivei_datagram_kind answer = HIVEI_DATAGRAM_HERE;
    if (header->version != HIVEI_DATAGRAM_VERSION) {
        answer = HIVEI_DATAGRAM_OTHER_VERSION;
    } else if (!is_member) {
        answer = HIVEI_DATAGRAM_OTHER_SECRET;
    } else if (!hivei_is_allowed(node, &header->sender)) {
        answer = HIVEI_DATAGRAM_NOT_ALLOWED;
    }
    if (hivei_datagram_admit(node, &arrival->from,
                             is_member ? HIVEI_SENDER_SEEKER : HIVEI_SENDER_OUTSIDER)) {
        hivei_datagram_signal(node, &arrival->from, answer, &header->ticket, arrival->counter);
    }
}

static void hivei_datagram_dispatch(hive_node *node, const hivei_address *from, size_t size) {
    const hivei_datagram_header *header = (const hivei_datagram_header *)node->datagrams->buffer;
    hivei_arrival arrival = HIVEI_ZERO;
    arrival.header = header;
    arrival.counter = hivei_load64(header->counter);
    arrival.from = *from;
    arrival.size = size;
    uint8_t check[sizeof header->check];
    hivei_datagram_check(node->datagrams, header, check);
    bool is_member = hivei_secrets_equal(check, header->check, sizeof check) &&
                     header->version == HIVEI_DATAGRAM_VERSION;
    if (header->kind == HIVEI_DATAGRAM_WHO) {
        hivei_datagram_on_who(node, &arrival, is_member);
    } else if (header->kind <= (is_member ? HIVEI_DATAGRAM_HERE : HIVEI_DATAGRAM_OTHER_SECRET)) {
        node->datagrams->hooks->seed_answered(node, header);
    } else if (is_member && header->kind == HIVEI_DATAGRAM_HELLO) {
        hivei_datagram_on_hello(node, &arrival);
    } else if (is_member) {
        hivei_datagram_on_session(node, &arrival);
    }
}

static void hivei_datagram_received(hivei_request *request) {
    hivei_datagrams *datagrams = HIVEI_OWNER(request, hivei_datagrams, request);
    hive_node *node = datagrams->node;
    bool same_pass = datagrams->received_at == node->patience.now;
    datagrams->received_in_pass = same_pass ? datagrams->received_in_pass + 1 : 1;
    datagrams->received_at = node->patience.now;
    if (request->result >= (int64_t)sizeof(hivei_datagram_header) &&
        request->result <= HIVEI_DATAGRAM_BYTES) {
        hivei_datagram_dispatch(node, &request->address, (size_t)request->result);
    }
    hivei_submit(node, request, hivei_datagram_received);
    // A caller that polls once a training step must get through more than one datagram a poll.
    if (datagrams->received_in_pass < HIVEI_DATAGRAM_PER_PASS &&
        !hivei_list_linked(&node->finished_requests) &&
        node->io->now(node->io) - node->clock.now < HIVEI_MILLISECOND) {
        node->io->reap(node->io, 0, &node->finished_requests);
    }
}

// -- Opening and closing --

static bool hivei_datagrams_open(hive_node *node, const hivei_datagram_hooks *hooks) {
    hivei_datagrams *datagrams = HIVEI_NEW(&node->allocator, hivei_datagrams, 1);
    if (!datagrams) {
        return false;
    }
    node->datagrams = datagrams;
    datagrams->node = node;
    datagrams->hooks = hooks;
    datagrams->received_at = -1;
    datagrams->peers.seed = hivei_random64(node);
    hivei_random(node, &datagrams->run, sizeof datagrams->run);
    hivei_sha256_labelled(datagrams->key, "hive datagram key", node->swarm_key,
                          sizeof node->swarm_key);
    hivei_ed25519_secret secret;
    hivei_ed25519_expand(&secret, node->identity.seed);
    memcpy(datagrams->curve_secret, &secret.scalar, sizeof datagrams->curve_secret);
    hivei_wipe(&secret, sizeof secret);
    datagrams->request.kind = HIVEI_RECEIVE_FROM;
    datagrams->request.socket = node->datagram_socket;
    datagrams->request.parts[0].data = datagrams->buffer;
    datagrams->request.parts[0].size = sizeof datagrams->buffer;
    datagrams->request.part_count = 1;
    hivei_submit(node, &datagrams->request, hivei_datagram_received);
    return true;
}

// No peer is held any more.
static void hivei_datagrams_close(hive_node *node) {
    hivei_datagrams *datagrams = node->datagrams;
    if (!datagrams) {
        return;
    }
    hivei_retract(node, &datagrams->request);
    if (!node->client) {
        datagrams->leaving = true;
        hivei_datagram_tell_all(node);
    }
    HIVEI_EACH (peer, &datagrams->idle_peers, hivei_peer, item) {
        hivei_peer_forget(node, peer);
    }
    hivei_table_free(&node->allocator, &datagrams->peers);
    hivei_wipe(datagrams, sizeof *datagrams);
    hivei_release(&node->allocator, datagrams);
    node->datagrams = NULL;
}

// >>handshake: how the two ends of a TCP link agree on keys and prove who they are
//
//   dialler  -> Noise message 1 around [newest version, ciphers as a bit set, plaintext]
//   listener -> Noise message 2 around [version, cipher, plaintext]
//   listener -> a proof, as its first frame: [id, signature of its role and the handshake hash]
//   dialler  -> its own proof, once it has accepted the listener's
//
// A Noise message follows its size, a little-endian u16. The pre-shared key comes from the swarm's
// secret. Frame keys are HMACs under Noise's two transport keys.

enum {
    HIVEI_WIRE_VERSION = 1,
    HIVEI_MAX_HANDSHAKE = 1024,
    // At most 256 GiB pass under one key, which keeps AES-GCM within the margin that TLS keeps.
    HIVEI_FRAMES_PER_KEY = 1 << 20
};

// One direction of a link.
typedef struct {
    hivei_aead aead;
    uint8_t key[32];
    uint64_t frames;
} hivei_frame_key;

typedef struct {
    hivei_noise noise;
    bool dialler;
    bool plaintext;
    hivei_cipher cipher;
    unsigned cpu_features;
    hivei_frame_key send_key;
    hivei_frame_key receive_key;
} hivei_handshake;

static void hivei_handshake_begin(hivei_handshake *handshake, hive_node *node, bool dialler) {
    uint8_t shared_key[32];
    uint8_t ephemeral[32];
    hivei_sha256_labelled(shared_key, "hive link key", node->swarm_key, sizeof node->swarm_key);
    hivei_random(node, ephemeral, sizeof ephemeral);
    hivei_noise_begin(&handshake->noise, dialler, shared_key, hivei_bytes_of_text("hive link"),
                      ephemeral);
    hivei_wipe(shared_key, sizeof shared_key);
    hivei_wipe(ephemeral, sizeof ephemeral);
    handshake->dialler = dialler;
    handshake->plaintext = node->plaintext;
    handshake->cpu_features = node->cpu_features;
}

static uint64_t hivei_handshake_ciphers(const hivei_handshake *handshake) {
    bool has_aes = (handshake->cpu_features & HIVEI_CPU_AES) != 0;
    return 1U << HIVEI_CHACHA20_POLY1305 | (has_aes ? 1U << HIVEI_AES256_GCM : 0);
}

// Writes this end's Noise message with its size, and returns the bytes written; 0 if it failed.
static size_t hivei_handshake_write(hivei_handshake *handshake, uint8_t out[HIVEI_MAX_HANDSHAKE]) {
    uint8_t payload[32];
    hive_writer writer = hive_writer_make(payload, sizeof payload);
    hive_write_array(&writer, 3);
    hive_write_uint(&writer, HIVEI_WIRE_VERSION);
    hive_write_uint(&writer, handshake->dialler ? hivei_handshake_ciphers(handshake)
                                                : (uint64_t)handshake->cipher);
    hive_write_bool(&writer, handshake->plaintext);
    uint16_t size = (uint16_t)(writer.size + HIVEI_NOISE_OVERHEAD);
    memcpy(out, &size, sizeof size);
    bool written = hivei_noise_write(&handshake->noise, hivei_written(&writer), out + sizeof size);
    return written ? sizeof size + size : 0;
}

// Takes the other end's Noise message, of at most HIVEI_MAX_HANDSHAKE. Returns a problem or NULL.
static const char *hivei_handshake_read(hivei_handshake *handshake, hive_bytes message) {
    uint8_t payload[HIVEI_MAX_HANDSHAKE];
    if (message.size < HIVEI_NOISE_OVERHEAD ||
        !hivei_noise_read(&handshake->noise, message, payload)) {
        return "it has a different secret, or is not a hive node";
    }
    hive_reader reader = hive_reader_make(payload, message.size - HIVEI_NOISE_OVERHEAD);
    hivei_read_fields(&reader, 3);
    uint64_t version = hive_read_uint(&reader);
    uint64_t ciphers = hive_read_uint(&reader);
    bool plaintext = hive_read_bool(&reader);
    if (handshake->dialler) {
        ciphers = ciphers < 64 && version == HIVEI_WIRE_VERSION ? (uint64_t)1 << ciphers : 0;
    }
    ciphers &= hivei_handshake_ciphers(handshake);
    if (reader.status != HIVE_OK || version < HIVEI_WIRE_VERSION || ciphers == 0) {
        return "it speaks no version or cipher that this node does";
    }
    bool use_aes = (ciphers >> HIVEI_AES256_GCM & 1) != 0;
    handshake->cipher = use_aes ? HIVEI_AES256_GCM : HIVEI_CHACHA20_POLY1305;
    handshake->plaintext = handshake->plaintext && plaintext;
    return NULL;
}

// Once both messages have passed.
static void hivei_handshake_split(hivei_handshake *handshake) {
    hivei_noise_split(&handshake->noise, handshake->send_key.key, handshake->receive_key.key);
}

// Moves on to the next frame. Its header is sealed under the nonce returned, its body under the
// one after that.
static uint64_t hivei_handshake_next_nonce(const hivei_handshake *handshake, hivei_frame_key *key) {
    static const char label[] = "hive frame key";
    if (key->frames % HIVEI_FRAMES_PER_KEY == 0) {
        hivei_hmac(key->key, key->key, label, sizeof label - 1);
        hivei_aead_init(&key->aead, handshake->cipher, key->key, handshake->cpu_features);
    }
    return 2 * key->frames++;
}

// What an end signs. The role keeps a proof from being sent back to its maker.
static void hivei_handshake_claim(const hivei_handshake *handshake, bool dialler,
                                  uint8_t claim[32]) {
    hivei_sha256_labelled(claim, dialler ? "hive link dialler" : "hive link listener",
                          handshake->noise.hash, sizeof handshake->noise.hash);
}

static void hivei_handshake_prove(const hivei_handshake *handshake, const hive_identity *identity,
                                  hive_writer *proof) {
    uint8_t claim[32];
    uint8_t signature[64];
    hivei_handshake_claim(handshake, handshake->dialler, claim);
    hive_sign(signature, identity, claim, sizeof claim);
    hive_write_array(proof, 2);
    hive_write_binary(proof, &identity->id, sizeof identity->id);
    hive_write_binary(proof, signature, sizeof signature);
}

static bool hivei_handshake_verify(const hivei_handshake *handshake, hive_bytes proof,
                                   hive_id *id) {
    uint8_t claim[32];
    uint8_t signature[64];
    hive_reader reader = hive_reader_make(proof.data, proof.size);
    hivei_read_fields(&reader, 2);
    hivei_read_exact(&reader, id, sizeof *id);
    hivei_read_exact(&reader, signature, sizeof signature);
    hivei_handshake_claim(handshake, !handshake->dialler, claim);
    return reader.status == HIVE_OK && hive_verify(signature, id, claim, sizeof claim);
}

// >>link: one TCP connection to a peer, carrying sealed frames
//
// States: connecting -> greeting -> proving -> open -> dead. A listener starts at greeting.
//
// A frame is a sealed header and, if the header's size is not 0, a sealed body:
//
//   header  type u8, lane u8, 0 u16, size u32, channel u64 (little-endian), then a 16-byte tag
//   body    `size` bytes, then a 16-byte tag
//
// Under `plaintext` the body of a chunk is bare, with no tag: it is sent straight from the tensor.
// Chunks are always received straight into their place. Every other body fits the link's inbox.
// A frame of an unknown type is skipped.

#define HIVEI_MAX_CHUNK (256 * HIVEI_KIB)
#define HIVEI_HANDSHAKE_TIMEOUT (30 * HIVEI_SECOND)
// Nobody picks up a link that has been idle for long, so closing it a while later races no one.
#define HIVEI_LINK_STALE_AFTER (600 * HIVEI_SECOND)
#define HIVEI_LINK_CLOSED_AFTER (720 * HIVEI_SECOND)
#define HIVEI_LINK_SWEEP_PERIOD (15 * HIVEI_SECOND)
#define HIVEI_ACCEPT_PAUSE (100 * HIVEI_MILLISECOND)
// Under pressure, a stranger that hasn't proved itself in this long makes room for the next.
#define HIVEI_STRANGER_GRACE HIVEI_SECOND

enum {
    HIVEI_MAX_LINKS = 4096,
    HIVEI_MAX_STRANGERS = 512,
    HIVEI_HEADER_SIZE = 16,
    HIVEI_INBOX_SIZE = 8192,
    HIVEI_MAX_SMALL_BODY = HIVEI_INBOX_SIZE - HIVEI_TAG_SIZE,
    HIVEI_MAX_LOANS = (HIVEI_MAX_PARTS - 1) / 2
};

typedef enum {
    HIVEI_FRAME_PROOF = 0,
    HIVEI_FRAME_CHUNK = 1,
    HIVEI_FRAME_CREDIT = 2,
    HIVEI_FRAME_PART = 3,
    HIVEI_FRAME_MESSAGE = 4,
    HIVEI_FRAME_CLOSE = 5,
    HIVEI_FRAME_CLOSED = 6
} hivei_frame_type;

// Laid out as on the wire.
typedef struct {
    uint8_t type;
    uint8_t lane;
    uint16_t reserved;
    uint32_t size;
    uint64_t channel;
} hivei_frame;

typedef enum {
    HIVEI_LINK_CONNECTING,
    HIVEI_LINK_GREETING,
    HIVEI_LINK_PROVING,
    HIVEI_LINK_OPEN,
    HIVEI_LINK_DEAD
} hivei_link_state;

typedef struct hivei_link hivei_link;

// The layer above. None of these runs inside a call into this section.
typedef struct {
    void (*opened)(hivei_link *link);
    // Puts frames while the link has room.
    void (*fill)(hivei_link *link);
    // Where the chunk in `link->frame` goes; NULL skips it.
    uint8_t *(*place)(hivei_link *link);
    // The frame in `link->frame` is whole.
    void (*received)(hivei_link *link, hive_bytes body);
    // `link->error` says why. The link is freed on return.
    void (*died)(hivei_link *link);
} hivei_link_user;

// Bytes that are sent from their owner's memory, before the outbox's byte at `offset`.
typedef struct {
    size_t offset;
    hive_bytes bytes;
} hivei_loan;

struct hivei_link {
    hive_node *node;
    const hivei_link_user *user;
    void *owner;
    hivei_link_state state;
    hive_error error;
    hivei_socket *socket;
    hivei_contact peer; // the address is the socket's
    bool expects_id;
    bool listed; // it is the link to use for this peer
    bool stranger;
    hivei_entry entry;
    hivei_list item;
    hivei_task task;
    hivei_handshake handshake;
    int64_t used_at;  // on the real clock
    int64_t heard_at; // on the patient clock, as are the next two
    int64_t chunk_heard_at;
    int64_t created_at;

    hivei_request send;
    hivei_buffer outbox;
    hivei_loan loans[HIVEI_MAX_LOANS];
    size_t loan_count;
    size_t batch_size; // of the outbox and the loans together
    size_t batch_sent;

    hivei_request receive;
    bool in_frame; // `frame` is a header whose body is still due
    hivei_frame frame;
    uint64_t nonce;
    uint8_t *place;
    size_t placed;
    size_t inbox_start;
    size_t inbox_end;

    // For the layers above.
    hivei_list senders;
    size_t channel_count;
    size_t window_bytes;
    int64_t least_delay;

    uint8_t inbox[HIVEI_INBOX_SIZE];
};

typedef struct hivei_links {
    hive_node *node;
    const hivei_link_user *user;
    hivei_list all; // oldest first
    hivei_table by_peer;
    size_t count;
    size_t stranger_count;
    hivei_request accept;
    hivei_timer accept_pause;
    hivei_timer sweep;
} hivei_links;

static void hivei_link_run(hivei_task *task);

// Has the link look for something to do.
static void hivei_link_wake(hivei_link *link) {
    hivei_defer(link->node, &link->task, hivei_link_run);
}

// -- Choosing and ending --

static hivei_link *hivei_link_listed(const hive_node *node, const hive_id *id) {
    return HIVEI_FIND(&node->links->by_peer, hivei_id_bytes(id), hivei_link, entry);
}

// The link to use for a peer, open or on its way; or NULL.
static hivei_link *hivei_link_find(const hive_node *node, const hive_id *id) {
    hivei_link *link = hivei_link_listed(node, id);
    return link && node->clock.now - link->used_at < HIVEI_LINK_STALE_AFTER ? link : NULL;
}

// The link goes on carrying what it has, but the next need dials afresh.
static void hivei_link_unlist(hivei_link *link) {
    if (link->listed) {
        hivei_table_remove(&link->node->links->by_peer, &link->entry);
        link->listed = false;
    }
}

// The newest link wins, since an older one may lead to a process that has gone. Out of memory,
// the link stays unlisted, which costs only another dial.
static void hivei_link_list(hivei_link *link) {
    hive_node *node = link->node;
    hivei_link *older = hivei_link_listed(node, &link->peer.id);
    if (older) {
        hivei_link_unlist(older);
    }
    link->listed = hivei_table_add(&node->allocator, &node->links->by_peer, &link->entry,
                                   hivei_id_bytes(&link->peer.id));
}

static void hivei_link_end_strangeness(hivei_link *link) {
    link->node->links->stranger_count -= link->stranger;
    link->stranger = false;
}

// Stops all I/O at once. The user hears of it from a task.
static void hivei_link_fail(hivei_link *link, hive_status status, const char *problem) {
    hive_node *node = link->node;
    if (link->state == HIVEI_LINK_DEAD) {
        return;
    }
    hivei_fail(&link->error, status, "%s: %s", hivei_address_text(&link->peer.address).text,
               problem);
    link->state = HIVEI_LINK_DEAD;
    hivei_retract(node, &link->send);
    hivei_retract(node, &link->receive);
    if (link->socket) {
        node->io->close(node->io, link->socket);
    }
    hivei_link_unlist(link);
    hivei_link_end_strangeness(link);
    node->links->count--;
    hivei_link_wake(link);
}

static void hivei_link_fail_memory(hivei_link *link) {
    hivei_link_fail(link, HIVE_E_MEMORY, "out of memory");
}

// `result` is a request's: a negated errno, or 0 for the end of the stream.
static void hivei_link_fail_io(hivei_link *link, int64_t result) {
    if (link->state == HIVEI_LINK_GREETING) {
        hivei_link_fail(link, HIVE_E_DENIED, "it hung up: it may have a different secret");
    } else if (link->state == HIVEI_LINK_PROVING) {
        hivei_link_fail(link, HIVE_E_PEER_LOST, "it hung up before it said who it is");
    } else {
        hivei_link_fail(link,
                        link->state == HIVEI_LINK_OPEN ? HIVE_E_PEER_LOST : HIVE_E_UNREACHABLE,
                        result ? hivei_errno_text((int)-result).text : "it closed the connection");
    }
}

static void hivei_link_free(hivei_link *link) {
    const hive_allocator *allocator = &link->node->allocator;
    link->user->died(link);
    hivei_task_cancel(&link->task);
    hivei_list_remove(&link->item);
    hivei_buffer_free(allocator, &link->outbox);
    hivei_wipe(&link->handshake, sizeof link->handshake);
    hivei_release(allocator, link);
}

// -- Sending --
// Frames gather into a batch, and the next batch begins when this one is wholly in the kernel.

static bool hivei_link_has_room(const hivei_link *link) {
    return link->state == HIVEI_LINK_OPEN && link->outbox.size < HIVEI_MAX_CHUNK / 2 &&
           link->loan_count < HIVEI_MAX_LOANS;
}

// With `lend`, the body may be read until the batch is sent or hivei_link_end_loans is called.
static void hivei_link_put(hivei_link *link, hivei_frame frame, hive_bytes body, bool lend) {
    hivei_frame_key *key = &link->handshake.send_key;
    bool bare = frame.type == HIVEI_FRAME_CHUNK && link->handshake.plaintext;
    bool lent = bare && lend && body.size > HIVEI_INBOX_SIZE;
    size_t head_size = HIVEI_HEADER_SIZE + HIVEI_TAG_SIZE;
    size_t size = head_size + (lent ? 0 : body.size) + (bare || !body.size ? 0 : HIVEI_TAG_SIZE);
    uint8_t *out = hivei_buffer_reserve(&link->node->allocator, &link->outbox, size);
    if (!out) {
        hivei_link_fail_memory(link);
        return;
    }
    frame.size = (uint32_t)body.size;
    uint64_t nonce = hivei_handshake_next_nonce(&link->handshake, key);
    hive_bytes nothing = HIVEI_ZERO;
    hivei_aead_seal(&key->aead, nonce, nothing, &frame, sizeof frame, out, out + sizeof frame);
    link->outbox.size += size;
    link->batch_size += size;
    if (lent) {
        hivei_loan loan = {link->outbox.size, body};
        link->loans[link->loan_count++] = loan;
        link->batch_size += body.size;
    } else if (bare) {
        hivei_copy(out + head_size, body.data, body.size);
    } else if (body.size > 0) {
        hivei_aead_seal(&key->aead, nonce + 1, nothing, body.data, body.size, out + head_size,
                        out + head_size + body.size);
    }
}

// Adds what lies past the first *skip bytes.
static void hivei_link_add_part(hivei_request *request, size_t *skip, const uint8_t *data,
                                size_t size) {
    size_t skipped = HIVEI_MIN(*skip, size);
    *skip -= skipped;
    if (skipped < size) {
        hivei_slice part = {(void *)(data + skipped), size - skipped};
        request->parts[request->part_count++] = part;
    }
}

// Points the send request at the rest of the batch.
static void hivei_link_aim_send(hivei_link *link) {
    size_t skip = link->batch_sent;
    size_t offset = 0;
    link->send.part_count = 0;
    for (size_t i = 0; i < link->loan_count; i++) {
        const hivei_loan *loan = &link->loans[i];
        hivei_link_add_part(&link->send, &skip, link->outbox.data + offset, loan->offset - offset);
        hivei_link_add_part(&link->send, &skip, loan->bytes.data, loan->bytes.size);
        offset = loan->offset;
    }
    hivei_link_add_part(&link->send, &skip, link->outbox.data + offset, link->outbox.size - offset);
}

static void hivei_link_count_sent(hivei_link *link) {
    int64_t result = link->send.result;
    if (result == -EPIPE || result == -ECONNRESET) {
        // The peer's last words may still be unread, so it is the receive that ends the link.
        result = (int64_t)(link->batch_size - link->batch_sent);
    }
    if (result < 0) {
        hivei_link_fail_io(link, result);
        return;
    }
    link->batch_sent += (size_t)result;
    link->used_at = link->node->clock.now;
    if (link->batch_sent == link->batch_size) {
        link->outbox.size = 0;
        link->loan_count = 0;
        link->batch_size = 0;
        link->batch_sent = 0;
    }
}

static void hivei_link_sent(hivei_request *request) {
    hivei_link *link = HIVEI_OWNER(request, hivei_link, send);
    hivei_link_count_sent(link);
    hivei_link_wake(link);
}

static void hivei_link_send_more(hivei_link *link) {
    if (link->send.active) {
        return;
    }
    if (link->state == HIVEI_LINK_OPEN && link->batch_sent == 0) {
        link->user->fill(link);
    }
    if (link->state != HIVEI_LINK_DEAD && link->batch_size > 0) {
        link->send.kind = HIVEI_SEND;
        hivei_link_aim_send(link);
        hivei_submit(link->node, &link->send, hivei_link_sent);
    }
}

// Takes back the send request, so that the batch can be changed. Returns whether it had finished.
static bool hivei_link_pause_send(hivei_link *link) {
    bool finished = hivei_retract(link->node, &link->send) && link->send.result != -ECANCELED;
    if (finished) {
        hivei_link_count_sent(link);
    }
    hivei_link_wake(link);
    return finished;
}

// Copies what is still unsent of the loans, so that their owners can go and no frame is torn.
static void hivei_link_end_loans(hivei_link *link) {
    if (link->state == HIVEI_LINK_OPEN && link->loan_count > 0) {
        hivei_link_pause_send(link);
    }
    if (link->state != HIVEI_LINK_OPEN || link->loan_count == 0) {
        return;
    }
    const hive_allocator *allocator = &link->node->allocator;
    hivei_buffer rest = HIVEI_ZERO;
    if (!hivei_buffer_reserve(allocator, &rest, link->batch_size - link->batch_sent)) {
        hivei_link_fail_memory(link);
        return;
    }
    hivei_link_aim_send(link);
    for (size_t i = 0; i < link->send.part_count; i++) {
        hivei_buffer_append(allocator, &rest, link->send.parts[i].data, link->send.parts[i].size);
    }
    hivei_buffer_free(allocator, &link->outbox);
    link->outbox = rest;
    link->loan_count = 0;
    link->batch_size = rest.size;
    link->batch_sent = 0;
}

// -- Greeting --

static void hivei_link_greet(hivei_link *link) {
    uint8_t message[HIVEI_MAX_HANDSHAKE];
    size_t size = hivei_handshake_write(&link->handshake, message);
    if (size == 0) {
        hivei_link_fail(link, HIVE_E_DENIED, "its handshake key is not valid");
    } else if (!hivei_buffer_append(&link->node->allocator, &link->outbox, message, size)) {
        hivei_link_fail_memory(link);
    }
    link->batch_size += size;
}

static void hivei_link_prove(hivei_link *link) {
    uint8_t proof[128];
    hive_writer writer = hive_writer_make(proof, sizeof proof);
    hivei_handshake_prove(&link->handshake, &link->node->identity, &writer);
    hivei_frame frame = {HIVEI_FRAME_PROOF, 0, 0, 0, 0};
    hivei_link_pause_send(link);
    hivei_link_put(link, frame, hivei_written(&writer), false);
}

static void hivei_link_take_greeting(hivei_link *link, hive_bytes message) {
    const char *problem = hivei_handshake_read(&link->handshake, message);
    if (problem) {
        hivei_link_fail(link, HIVE_E_DENIED, problem);
        return;
    }
    if (!link->handshake.dialler) {
        hivei_link_greet(link);
    }
    if (link->state == HIVEI_LINK_DEAD) {
        return;
    }
    link->state = HIVEI_LINK_PROVING;
    hivei_handshake_split(&link->handshake);
    if (!link->handshake.dialler) {
        hivei_link_prove(link);
    }
}

static void hivei_link_take_proof(hivei_link *link, hive_bytes proof) {
    hive_id id = HIVEI_ZERO;
    if (link->frame.type != HIVEI_FRAME_PROOF ||
        !hivei_handshake_verify(&link->handshake, proof, &id)) {
        hivei_link_fail(link, HIVE_E_DENIED, "it could not prove who it is");
    } else if (link->expects_id && !hivei_id_equal(&id, &link->peer.id)) {
        hivei_link_fail(link, HIVE_E_UNREACHABLE, "another peer is at that address now");
    } else if (!hivei_is_allowed(link->node, &id)) {
        hivei_link_fail(link, HIVE_E_DENIED, "its key is not in allowed_ids");
    } else if (link->handshake.dialler) {
        // Only now, so that a listener never takes up a link that its dialler is about to drop.
        hivei_link_prove(link);
    }
    if (link->state != HIVEI_LINK_DEAD) {
        link->peer.id = id;
        link->state = HIVEI_LINK_OPEN;
        hivei_link_end_strangeness(link);
        link->user->opened(link);
        hivei_link_wake(link);
    }
}

// -- Receiving --
// Each hivei_link_read_ function returns whether it got any further.

static size_t hivei_link_unread(const hivei_link *link) {
    return link->inbox_end - link->inbox_start;
}

// The next `size` bytes of the inbox, or NULL if they have not all come.
static uint8_t *hivei_link_take(hivei_link *link, size_t size) {
    if (hivei_link_unread(link) < size) {
        return NULL;
    }
    link->inbox_start += size;
    return link->inbox + link->inbox_start - size;
}

static bool hivei_link_read_greeting(hivei_link *link) {
    uint16_t size = 0;
    if (hivei_link_unread(link) < sizeof size) {
        return false;
    }
    memcpy(&size, link->inbox + link->inbox_start, sizeof size);
    if (size > HIVEI_MAX_HANDSHAKE) {
        hivei_link_fail(link, HIVE_E_FORMAT, "it is not a hive node");
        return false;
    }
    const uint8_t *message = hivei_link_take(link, sizeof size + size);
    if (message) {
        hivei_link_take_greeting(link, hivei_bytes(message + sizeof size, size));
    }
    return message != NULL;
}

static bool hivei_link_unseal(hivei_link *link, uint8_t *data, size_t size, const uint8_t *tag) {
    hive_bytes nothing = HIVEI_ZERO;
    const hivei_aead *aead = &link->handshake.receive_key.aead;
    if (!hivei_aead_open(aead, link->nonce++, nothing, data, size, data, tag)) {
        hivei_link_fail(link, HIVE_E_FORMAT, "a frame was damaged or forged on its way");
    }
    return link->state != HIVEI_LINK_DEAD;
}

static bool hivei_link_in_chunk(const hivei_link *link) {
    return link->in_frame && link->frame.type == HIVEI_FRAME_CHUNK;
}

static bool hivei_link_read_header(hivei_link *link) {
    uint8_t *header = hivei_link_take(link, HIVEI_HEADER_SIZE + HIVEI_TAG_SIZE);
    if (!header) {
        return false;
    }
    link->nonce = hivei_handshake_next_nonce(&link->handshake, &link->handshake.receive_key);
    if (!hivei_link_unseal(link, header, HIVEI_HEADER_SIZE, header + HIVEI_HEADER_SIZE)) {
        return false;
    }
    memcpy(&link->frame, header, sizeof link->frame);
    link->in_frame = true;
    link->placed = 0;
    link->place = NULL;
    if (!hivei_link_in_chunk(link)) {
        if (link->frame.size > HIVEI_MAX_SMALL_BODY) {
            hivei_link_fail(link, HIVE_E_FORMAT, "it sent a frame that is too large");
        }
    } else if (link->state != HIVEI_LINK_OPEN || link->frame.size == 0 ||
               link->frame.size > HIVEI_MAX_CHUNK) {
        hivei_link_fail(link, HIVE_E_FORMAT, "it sent a chunk out of turn or of a wrong size");
    } else {
        link->chunk_heard_at = link->heard_at;
        link->place = link->user->place(link);
    }
    return true;
}

static bool hivei_link_read_small_body(hivei_link *link) {
    size_t size = link->frame.size;
    uint8_t *body = hivei_link_take(link, size ? size + HIVEI_TAG_SIZE : 0);
    if (!body || (size && !hivei_link_unseal(link, body, size, body + size))) {
        return false;
    }
    link->in_frame = false;
    if (link->state == HIVEI_LINK_PROVING) {
        hivei_link_take_proof(link, hivei_bytes(body, size));
    } else {
        link->user->received(link, hivei_bytes(body, size));
    }
    return true;
}

static bool hivei_link_read_chunk(hivei_link *link) {
    size_t size = link->frame.size;
    size_t early = HIVEI_MIN(size - link->placed, hivei_link_unread(link));
    const uint8_t *early_bytes = hivei_link_take(link, early);
    if (link->place) {
        hivei_copy(link->place + link->placed, early_bytes, early);
    }
    link->placed += early;
    bool bare = link->handshake.plaintext;
    const uint8_t *tag = hivei_link_take(link, bare || link->placed < size ? 0 : HIVEI_TAG_SIZE);
    if (link->placed < size || !tag) {
        return false;
    }
    link->in_frame = false;
    if (link->place && (bare || hivei_link_unseal(link, link->place, size, tag))) {
        link->user->received(link, hivei_bytes(link->place, size));
    }
    return true;
}

static bool hivei_link_read(hivei_link *link) {
    if (link->state == HIVEI_LINK_DEAD) {
        return false;
    }
    if (link->state == HIVEI_LINK_GREETING) {
        return hivei_link_read_greeting(link);
    }
    if (!link->in_frame) {
        return hivei_link_read_header(link);
    }
    return hivei_link_in_chunk(link) ? hivei_link_read_chunk(link)
                                     : hivei_link_read_small_body(link);
}

// How much of the next receive goes straight to a chunk's place.
static size_t hivei_link_direct_size(const hivei_link *link) {
    return hivei_link_in_chunk(link) && link->place ? link->frame.size - link->placed : 0;
}

static void hivei_link_count_received(hivei_link *link) {
    if (link->receive.result <= 0) {
        hivei_link_fail_io(link, link->receive.result);
        return;
    }
    size_t direct = HIVEI_MIN((size_t)link->receive.result, hivei_link_direct_size(link));
    link->placed += direct;
    link->inbox_end += (size_t)link->receive.result - direct;
    link->used_at = link->node->clock.now;
    link->heard_at = link->node->patience.now;
    if (hivei_link_in_chunk(link)) {
        link->chunk_heard_at = link->heard_at;
    }
}

static void hivei_link_receive_more(hivei_link *link);

static void hivei_link_received(hivei_request *request) {
    hivei_link *link = HIVEI_OWNER(request, hivei_link, receive);
    hivei_link_count_received(link);
    hivei_link_receive_more(link);
}

static void hivei_link_receive_more(hivei_link *link) {
    hivei_request *request = &link->receive;
    while (!request->active && hivei_link_read(link)) {
    }
    if (request->active || link->state == HIVEI_LINK_DEAD) {
        return;
    }
    size_t unread = hivei_link_unread(link);
    memmove(link->inbox, link->inbox + link->inbox_start, unread);
    link->inbox_start = 0;
    link->inbox_end = unread;
    size_t skip = 0;
    size_t direct = hivei_link_direct_size(link);
    request->kind = HIVEI_RECEIVE;
    request->part_count = 0;
    if (direct > 0) {
        hivei_link_add_part(request, &skip, link->place + link->placed, direct);
    }
    hivei_link_add_part(request, &skip, link->inbox + unread, HIVEI_INBOX_SIZE - unread);
    hivei_submit(link->node, request, hivei_link_received);
}

// Skips the rest of a chunk that is arriving for `channel`, so that its place can go.
static void hivei_link_unplace(hivei_link *link, uint64_t channel) {
    if (hivei_link_in_chunk(link) && link->frame.channel == channel && link->place) {
        if (hivei_retract(link->node, &link->receive) && link->receive.result != -ECANCELED) {
            hivei_link_count_received(link);
        }
        link->place = NULL;
        hivei_link_wake(link);
    }
}

static void hivei_link_run(hivei_task *task) {
    hivei_link *link = HIVEI_OWNER(task, hivei_link, task);
    if (link->state == HIVEI_LINK_DEAD) {
        hivei_link_free(link);
    } else if (link->state != HIVEI_LINK_CONNECTING) {
        hivei_link_receive_more(link);
        hivei_link_send_more(link);
    }
}

// -- Dialling and accepting --

static void hivei_links_sweep(hivei_timer *timer) {
    hivei_links *links = HIVEI_OWNER(timer, hivei_links, sweep);
    hive_node *node = links->node;
    bool waiting = false;
    HIVEI_EACH (link, &links->all, hivei_link, item) {
        int64_t idle = node->clock.now - link->used_at;
        if (link->state != HIVEI_LINK_OPEN &&
            node->patience.now - link->created_at > HIVEI_HANDSHAKE_TIMEOUT) {
            hivei_link_fail(link, HIVE_E_UNREACHABLE, "no answer over TCP");
        } else if (idle > HIVEI_LINK_CLOSED_AFTER && link->channel_count == 0) {
            hivei_link_fail(link, HIVE_E_PEER_LOST, "the link was idle");
        } else if (idle > HIVEI_LINK_SWEEP_PERIOD && link->batch_size == 0) {
            hivei_buffer_free(&node->allocator, &link->outbox);
        }
        waiting = waiting || link->state < HIVEI_LINK_OPEN;
    }
    if (links->count > 0) {
        // The patient clock keeps time only while one of its timers runs.
        hivei_timer_start(waiting ? &node->patience : &node->clock, timer, HIVEI_LINK_SWEEP_PERIOD,
                          hivei_links_sweep);
    }
}

// Ends the link that will be missed least. False if none can go.
static bool hivei_links_evict(hivei_links *links, bool only_strangers) {
    hivei_link *victim = NULL;
    HIVEI_EACH (link, &links->all, hivei_link, item) {
        if (link->stranger && links->node->patience.now - link->created_at > HIVEI_STRANGER_GRACE) {
            victim = link;
            break;
        }
        bool spare = !only_strangers && link->state == HIVEI_LINK_OPEN && link->channel_count == 0;
        if (spare && (!victim || link->used_at < victim->used_at)) {
            victim = link;
        }
    }
    if (victim) {
        hivei_link_fail(victim, HIVE_E_LIMIT, "closed to make room for another link");
    }
    return victim != NULL;
}

static bool hivei_links_make_room(hivei_links *links, bool for_stranger) {
    bool crowded = for_stranger && links->stranger_count >= HIVEI_MAX_STRANGERS;
    return (!crowded && links->count < HIVEI_MAX_LINKS) || hivei_links_evict(links, crowded);
}

static hivei_link *hivei_link_new(hive_node *node, const hivei_address *address, bool dialler) {
    hivei_links *links = node->links;
    hivei_link *link = HIVEI_NEW(&node->allocator, hivei_link, 1);
    if (!link) {
        return NULL;
    }
    link->node = node;
    link->user = links->user;
    link->peer.address = *address;
    link->used_at = node->clock.now;
    link->created_at = node->patience.now;
    hivei_handshake_begin(&link->handshake, node, dialler);
    hivei_list_append(&links->all, &link->item);
    links->count++;
    if (!hivei_timer_running(&links->sweep)) {
        hivei_timer_start(&node->clock, &links->sweep, HIVEI_LINK_SWEEP_PERIOD, hivei_links_sweep);
    }
    return link;
}

static void hivei_link_attach(hivei_link *link, hivei_socket *socket) {
    link->socket = socket;
    link->send.socket = socket;
    link->receive.socket = socket;
}

static void hivei_link_connected(hivei_request *request) {
    hivei_link *link = HIVEI_OWNER(request, hivei_link, send);
    if (request->result < 0) {
        hivei_link_fail_io(link, request->result);
        return;
    }
    link->state = HIVEI_LINK_GREETING;
    hivei_link_greet(link);
    hivei_link_wake(link);
}

// With an `id`, only that peer is accepted. NULL means out of memory; the link reports the rest.
static hivei_link *hivei_link_dial(hive_node *node, const hivei_address *address,
                                   const hive_id *id) {
    bool has_room = hivei_links_make_room(node->links, false);
    hivei_link *link = hivei_link_new(node, address, true);
    if (!link) {
        return NULL;
    }
    if (id) {
        link->expects_id = true;
        link->peer.id = *id;
        hivei_link_list(link);
    }
    hivei_socket *socket = NULL;
    int failure = has_room ? node->io->open_stream(node->io, address, &socket) : EMFILE;
    if (failure) {
        hivei_link_fail(link, failure == ENOMEM ? HIVE_E_MEMORY : HIVE_E_SYSTEM,
                        hivei_errno_text(failure).text);
        return link;
    }
    hivei_link_attach(link, socket);
    link->send.kind = HIVEI_CONNECT;
    link->send.address = *address;
    hivei_submit(node, &link->send, hivei_link_connected);
    return link;
}

static void hivei_links_accepted(hivei_request *request);

static void hivei_links_accept(hivei_timer *timer) {
    hivei_links *links = HIVEI_OWNER(timer, hivei_links, accept_pause);
    if (hivei_links_make_room(links, true)) {
        hivei_submit(links->node, &links->accept, hivei_links_accepted);
    } else {
        hivei_timer_start(&links->node->clock, timer, HIVEI_ACCEPT_PAUSE, hivei_links_accept);
    }
}

static void hivei_links_accepted(hivei_request *request) {
    hivei_links *links = HIVEI_OWNER(request, hivei_links, accept);
    hive_node *node = links->node;
    if (request->result < 0) {
        // Unless a descriptor can be freed, trying again at once would spin.
        bool freed = request->result == -EMFILE && hivei_links_evict(links, true);
        hivei_timer_start(&node->clock, &links->accept_pause, freed ? 0 : HIVEI_ACCEPT_PAUSE,
                          hivei_links_accept);
        return;
    }
    hivei_link *link = hivei_link_new(node, &request->address, false);
    if (link) {
        link->state = HIVEI_LINK_GREETING;
        link->stranger = true;
        links->stranger_count++;
        hivei_link_attach(link, request->accepted);
        hivei_link_wake(link);
    } else {
        node->io->close(node->io, request->accepted);
    }
    hivei_links_accept(&links->accept_pause);
}

static hive_status hivei_links_open(hive_node *node, const hivei_link_user *user,
                                    hive_error *error) {
    hivei_links *links = HIVEI_NEW(&node->allocator, hivei_links, 1);
    if (!links) {
        return hivei_fail_memory(error);
    }
    node->links = links;
    links->node = node;
    links->user = user;
    links->by_peer.seed = hivei_random64(node);
    links->accept.kind = HIVEI_ACCEPT;
    links->accept.socket = node->stream_socket;
    // From the first pass, which with `background` is on the thread that stays.
    hivei_timer_start(&node->clock, &links->accept_pause, 0, hivei_links_accept);
    return HIVE_OK;
}

// Hands the kernel all that it will take without waiting.
static void hivei_link_send_last_words(hivei_link *link) {
    hivei_link_pause_send(link);
    do {
        hivei_link_send_more(link);
        if (link->send.active) {
            link->node->io->flush(link->node->io);
        }
    } while (hivei_link_pause_send(link));
}

static void hivei_links_close(hive_node *node) {
    hivei_links *links = node->links;
    if (!links) {
        return;
    }
    HIVEI_EACH (link, &links->all, hivei_link, item) {
        if (link->state == HIVEI_LINK_OPEN) {
            hivei_link_send_last_words(link);
        }
    }
    HIVEI_EACH (link, &links->all, hivei_link, item) {
        hivei_link_fail(link, HIVE_E_CLOSED, "the node was closed");
        hivei_link_free(link);
    }
    if (hivei_retract(node, &links->accept) && links->accept.result >= 0) {
        node->io->close(node->io, links->accept.accepted);
    }
    hivei_timer_stop(&links->accept_pause);
    hivei_timer_stop(&links->sweep);
    hivei_table_free(&node->allocator, &links->by_peer);
    hivei_release(&node->allocator, links);
    node->links = NULL;
}

// >>channel: many conversations over the link to a peer, each with messages and lanes of chunks
//
// A channel is named by the peer and a 64-bit id, and either end may open it first: what comes
// before the other end has opened it is kept for a moment. It is gone once both ends have closed.
//
//   PART     a piece of the message or close that follows
//   MESSAGE  the last piece of a message
//   CLOSE    the same, and the sender's last frame. `lane` is its status, negated
//   CLOSED   the last frame of an end that has had a CLOSE. It is never answered
//   CREDIT   a little-endian u64: how many chunks the lane may carry in all
//   CHUNK    the lane's next chunk, whose size both ends know
//
// A chunk is sent only against credit, so a receiver never has to stop reading the link. Messages
// keep their order and overtake chunks, and channels take turns at sending chunks.

#define HIVEI_MAX_MESSAGE (16 * HIVEI_MIB)
#define HIVEI_MAX_QUEUED_BYTES (128 * HIVEI_MIB) // of messages, in and out, on one node
#define HIVEI_UNCLAIMED_TIMEOUT (3 * HIVEI_SECOND)
// How long a request that is arriving, or a close, may get no further.
#define HIVEI_CHANNEL_STALL_TIMEOUT (120 * HIVEI_SECOND)
// Marks the id of a channel that the other end doesn't open, but serves.
#define HIVEI_CHANNEL_SERVED ((uint64_t)1 << 63)

enum {
    HIVEI_LANES = 2,
    HIVEI_DISOWNED_IDS = 32,
    HIVEI_MAX_LINK_CHANNELS = 4096, // to open one; a peer that brings twice as many loses its link
    HIVEI_MAX_CHANNELS = 65536
};

typedef struct hivei_channel hivei_channel;

// A function that isn't needed may be NULL. All may close the channel, except that `produce` never
// sends, offers, grants or closes.
typedef struct {
    void (*message)(hivei_channel *channel, hive_bytes message);
    // The other end closed, or the link failed. `failure` is NULL after a close with HIVE_OK.
    // The owner must forget the channel.
    void (*closed)(hivei_channel *channel, const hive_error *failure, hive_bytes last);
    // The next chunk to send; empty if there is none after all. *lend says that it stays as it is
    // until the channel closes.
    hive_bytes (*produce)(hivei_channel *channel, size_t lane, bool *lend);
    // Where the next chunk goes; NULL skips it, which still uses its credit. The bytes there can't
    // be trusted until `arrived`.
    uint8_t *(*place)(hivei_channel *channel, size_t lane, size_t size);
    void (*arrived)(hivei_channel *channel, size_t lane, hive_bytes chunk);
} hivei_channel_handler;

// Counts of chunks.
typedef struct {
    uint64_t offered; // by the owner
    uint64_t allowed; // by the other end
    uint64_t sent;
    uint64_t granted; // to the other end
    uint64_t granted_on_wire;
    uint64_t received;
} hivei_lane;

typedef struct {
    hive_id peer;
    uint64_t id;
} hivei_channel_name;

struct hivei_channel {
    hive_node *node;
    hivei_channel_name name;
    const hivei_channel_handler *handler; // NULL before it is claimed, and after it is closed
    void *owner;
    hivei_entry entry;
    hivei_list item;
    hivei_list sender_item;
    hivei_task task;
    hivei_timer expiry;
    // When both ends dial at once, each direction may take a link of its own.
    hivei_link *out; // NULL while waiting for the peer to dial
    hivei_link *in;
    hivei_address address; // of `in`, which it outlives
    hivei_lane lanes[HIVEI_LANES];

    // Both hold frames as a hivei_frame followed by its body.
    hivei_buffer outbox;
    size_t outbox_sent;
    hivei_buffer held; // frames that have come and are not yet delivered
    hivei_buffer parts;

    bool closed_here;
    bool close_sent;
    bool closed_there;
    bool broken;        // its link has died, or its close has stalled
    hive_error failure; // to tell the owner, unless the status is HIVE_OK
};

typedef struct hivei_channels {
    hivei_table by_name;
    hivei_list all;
    size_t queued_bytes;
    uint64_t disowned[HIVEI_DISOWNED_IDS];
    size_t disowned_count;
    void (*serve)(hivei_channel *channel, hive_bytes first_message);
} hivei_channels;

static const hive_id *hivei_channel_peer(const hivei_channel *channel) {
    return &channel->name.peer;
}

// As seen on the socket. Only for a channel on which something has come.
static const hivei_address *hivei_channel_address(const hivei_channel *channel) {
    return &channel->address;
}

// Whether it has an owner that expects chunks to move.
static bool hivei_channel_in_use(const hivei_channel *channel) {
    return channel->handler && !channel->closed_here && channel->failure.status == HIVE_OK;
}

// -- Buffers --

static void hivei_channel_drop(hivei_channel *channel, hivei_buffer *buffer) {
    channel->node->channels->queued_bytes -= buffer->size;
    hivei_buffer_free(&channel->node->allocator, buffer);
}

static void hivei_channel_run(hivei_task *task);

static void hivei_channel_wake(hivei_channel *channel) {
    hivei_defer(channel->node, &channel->task, hivei_channel_run);
}

// The owner hears of it from a task, and of nothing else from then on.
static void hivei_channel_fail(hivei_channel *channel, hive_status status, const char *problem) {
    if (channel->failure.status == HIVE_OK) {
        hivei_fail(&channel->failure, status, "%s", problem);
    }
    hivei_channel_wake(channel);
}

// Appends a frame, or only the body if `frame` is NULL. A failure fails the channel.
static bool hivei_channel_store(hivei_channel *channel, hivei_buffer *buffer,
                                const hivei_frame *frame, hive_bytes body) {
    hivei_channels *channels = channel->node->channels;
    size_t head_size = frame ? sizeof *frame : 0;
    size_t size = head_size + body.size;
    if (buffer->size + size > HIVEI_MAX_MESSAGE + HIVEI_MIB ||
        channels->queued_bytes + size > HIVEI_MAX_QUEUED_BYTES) {
        hivei_channel_fail(channel, HIVE_E_LIMIT, "too many bytes of messages are queued");
        return false;
    }
    uint8_t *end = hivei_buffer_reserve(&channel->node->allocator, buffer, size);
    if (!end) {
        hivei_channel_fail(channel, HIVE_E_MEMORY, "out of memory");
        return false;
    }
    hivei_copy(end, frame, head_size);
    hivei_copy(end + head_size, body.data, body.size);
    buffer->size += size;
    channels->queued_bytes += size;
    return true;
}

// The stored frame at *offset, which moves past it.
static hive_bytes hivei_channel_load(const hivei_buffer *buffer, size_t *offset,
                                     hivei_frame *frame) {
    memcpy(frame, buffer->data + *offset, sizeof *frame);
    *offset += sizeof *frame + frame->size;
    return hivei_bytes(buffer->data + *offset - frame->size, frame->size);
}

// -- Sending --

static void hivei_channel_give_up(hivei_timer *timer) {
    hivei_channel *channel = HIVEI_OWNER(timer, hivei_channel, expiry);
    channel->broken = true;
    hivei_channel_wake(channel);
}

static void hivei_channel_await_close(hivei_channel *channel) {
    hivei_timer_start(&channel->node->patience, &channel->expiry, HIVEI_CHANNEL_STALL_TIMEOUT,
                      hivei_channel_give_up);
}

static void hivei_channel_forget_sent(hivei_channel *channel) {
    hivei_buffer *outbox = &channel->outbox;
    size_t sent = channel->outbox_sent;
    if (sent == outbox->size) {
        hivei_channel_drop(channel, outbox);
        channel->outbox_sent = 0;
    } else if (sent > outbox->size / 2) {
        outbox->size -= sent;
        memmove(outbox->data, outbox->data + sent, outbox->size);
        channel->node->channels->queued_bytes -= sent;
        channel->outbox_sent = 0;
    }
}

static hivei_frame hivei_channel_frame(const hivei_channel *channel, hivei_frame_type type,
                                       size_t lane) {
    hivei_frame frame = {(uint8_t)type, (uint8_t)lane, 0, 0, channel->name.id};
    return frame;
}

static void hivei_channel_want_turn(hivei_channel *channel) {
    if (channel->out && !hivei_list_linked(&channel->sender_item)) {
        hivei_list_append(&channel->out->senders, &channel->sender_item);
        hivei_link_wake(channel->out);
    }
}

static void hivei_channel_queue(hivei_channel *channel, hivei_frame last, hive_bytes message) {
    size_t size_before = channel->outbox.size;
    bool stored = channel->failure.status == HIVE_OK && !channel->closed_there;
    for (bool more = true; more && stored;) {
        more = message.size > HIVEI_MAX_SMALL_BODY;
        hivei_frame frame = more ? hivei_channel_frame(channel, HIVEI_FRAME_PART, 0) : last;
        frame.size = (uint32_t)HIVEI_MIN(message.size, (size_t)HIVEI_MAX_SMALL_BODY);
        stored = hivei_channel_store(channel, &channel->outbox, &frame,
                                     hivei_bytes(message.data, frame.size));
        if (more) {
            message = hivei_bytes(message.data + frame.size, message.size - frame.size);
        }
    }
    if (!stored) {
        channel->node->channels->queued_bytes -= channel->outbox.size - size_before;
        channel->outbox.size = size_before;
    }
    hivei_channel_want_turn(channel);
}

// Copies the message. If that fails, so does the channel.
static void hivei_channel_send(hivei_channel *channel, hive_bytes message) {
    hivei_channel_queue(channel, hivei_channel_frame(channel, HIVEI_FRAME_MESSAGE, 0), message);
}

// The lane has `total` chunks to send, counted from its first.
static void hivei_channel_offer(hivei_channel *channel, size_t lane, uint64_t total) {
    channel->lanes[lane].offered = total;
    if (channel->lanes[lane].sent < HIVEI_MIN(total, channel->lanes[lane].allowed)) {
        hivei_channel_want_turn(channel);
    }
}

// The lane has places for `total` chunks, counted from its first.
static void hivei_channel_grant(hivei_channel *channel, size_t lane, uint64_t total) {
    if (total > channel->lanes[lane].granted) {
        channel->lanes[lane].granted = total;
        hivei_channel_want_turn(channel);
    }
}

// For a channel whose CLOSE was not queued.
static void hivei_channel_put_last_frame(hivei_channel *channel, hivei_link *link) {
    hivei_frame frame = hivei_channel_frame(channel, HIVEI_FRAME_CLOSED, 0);
    hive_error excuse = HIVEI_ZERO;
    if (!channel->closed_there) {
        frame = hivei_channel_frame(channel, HIVEI_FRAME_CLOSE, (size_t)-channel->failure.status);
        hivei_fail(&excuse, channel->failure.status, "it gave up: %s", channel->failure.message);
    }
    hivei_link_put(link, frame, hivei_bytes_of_text(excuse.message), false);
    channel->close_sent = true;
}

static void hivei_channel_put_messages(hivei_channel *channel, hivei_link *link) {
    for (size_t i = 0; i < HIVEI_LANES && hivei_channel_in_use(channel); i++) {
        hivei_lane *lane = &channel->lanes[i];
        if (lane->granted_on_wire < lane->granted && hivei_link_has_room(link)) {
            lane->granted_on_wire = lane->granted;
            hivei_link_put(link, hivei_channel_frame(channel, HIVEI_FRAME_CREDIT, i),
                           hivei_bytes(&lane->granted, sizeof lane->granted), false);
        }
    }
    while (channel->outbox_sent < channel->outbox.size && hivei_link_has_room(link)) {
        hivei_frame frame;
        hive_bytes body = hivei_channel_load(&channel->outbox, &channel->outbox_sent, &frame);
        hivei_link_put(link, frame, body, false);
        channel->close_sent = frame.type == HIVEI_FRAME_CLOSE;
    }
    hivei_channel_forget_sent(channel);
    if (channel->closed_here) {
        if (!channel->close_sent && hivei_link_has_room(link)) {
            hivei_channel_put_last_frame(channel, link);
        }
        hivei_channel_await_close(channel);
        hivei_channel_wake(channel);
    }
}

// Later lanes go first: they carry what earlier ones asked for. Returns whether it put one.
static bool hivei_channel_put_chunk(hivei_channel *channel, hivei_link *link) {
    for (size_t i = HIVEI_LANES; i-- > 0 && hivei_channel_in_use(channel);) {
        hivei_lane *lane = &channel->lanes[i];
        if (lane->sent < HIVEI_MIN(lane->offered, lane->allowed)) {
            bool lend = false;
            hive_bytes chunk = channel->handler->produce(channel, i, &lend);
            if (chunk.size > 0) {
                lane->sent++;
                hivei_link_put(link, hivei_channel_frame(channel, HIVEI_FRAME_CHUNK, i), chunk,
                               lend);
                return true;
            }
        }
    }
    return false;
}

static void hivei_channel_fill_link(hivei_link *link) {
    HIVEI_EACH (channel, &link->senders, hivei_channel, sender_item) {
        if (!hivei_link_has_room(link)) {
            return;
        }
        hivei_channel_put_messages(channel, link);
        if (!hivei_link_has_room(link)) {
            // So that a long message holds up nobody else's.
            hivei_list_append(&link->senders, &channel->sender_item);
        }
    }
    while (hivei_list_linked(&link->senders) && hivei_link_has_room(link)) {
        hivei_channel *channel = HIVEI_FIRST(&link->senders, hivei_channel, sender_item);
        if (hivei_channel_put_chunk(channel, link)) {
            hivei_list_append(&link->senders, &channel->sender_item);
        } else {
            hivei_list_remove(&channel->sender_item);
        }
    }
}

// -- Opening and closing --

// A link counts each channel that goes out on it, and each that only comes in on it.
static void hivei_channel_set_links(hivei_channel *channel, hivei_link *out, hivei_link *in) {
    if (channel->out) {
        channel->out->channel_count--;
    }
    if (channel->in && channel->in != channel->out) {
        channel->in->channel_count--;
    }
    if (out != channel->out) {
        hivei_list_remove(&channel->sender_item);
    }
    channel->out = out;
    channel->in = in;
    if (out) {
        out->channel_count++;
    }
    if (in && in != out) {
        in->channel_count++;
    }
}

// Nothing has gone out on a link that isn't open yet, and it may never be: another is as good.
static void hivei_channel_take_link(hivei_channel *channel, hivei_link *link) {
    if (!channel->out || channel->out->state < HIVEI_LINK_OPEN) {
        hivei_channel_set_links(channel, link, channel->in);
        hivei_channel_want_turn(channel);
    }
}

static void hivei_channel_free(hivei_channel *channel) {
    hive_node *node = channel->node;
    hivei_channel_set_links(channel, NULL, NULL);
    hivei_channel_drop(channel, &channel->outbox);
    hivei_channel_drop(channel, &channel->held);
    hivei_channel_drop(channel, &channel->parts);
    hivei_table_remove(&node->channels->by_name, &channel->entry);
    hivei_list_remove(&channel->item);
    hivei_task_cancel(&channel->task);
    hivei_timer_stop(&channel->expiry);
    hivei_release(&node->allocator, channel);
}

// Gives back all memory that the owner lent to the channel's chunks.
static void hivei_channel_end_chunks(hivei_channel *channel) {
    if (channel->in) {
        hivei_link_unplace(channel->in, channel->name.id);
    }
    if (channel->out && channel->lanes[0].sent + channel->lanes[1].sent > 0) {
        hivei_link_end_loans(channel->out);
    }
}

// `last` is a message with HIVE_OK, and otherwise the text of the error. From here on the handler
// isn't called and no chunk is touched. Accepts NULL.
static void hivei_channel_close(hivei_channel *channel, hive_status status, hive_bytes last) {
    if (!channel) {
        return;
    }
    channel->handler = NULL;
    if (channel->closed_here) {
        return;
    }
    channel->closed_here = true;
    hivei_channel_end_chunks(channel);
    size_t negated = (size_t) - (int)status;
    hivei_channel_queue(channel, hivei_channel_frame(channel, HIVEI_FRAME_CLOSE, negated), last);
    if (channel->out && channel->out->state == HIVEI_LINK_OPEN && !channel->closed_there) {
        // A send that has finished unseen would hold the close back until the next poll.
        hivei_link_pause_send(channel->out);
    }
    hivei_channel_await_close(channel);
    hivei_channel_wake(channel);
}

// Closes both ways, and tells the owner if there is one.
static void hivei_channel_end(hivei_channel *channel, const hive_error *failure, hive_bytes last) {
    const hivei_channel_handler *handler = channel->handler;
    hivei_channel_close(channel, HIVE_E_CANCELLED, hivei_bytes(NULL, 0));
    if (handler && handler->closed) {
        handler->closed(channel, failure, last);
    }
}

// Whether this node has lately told any peer that it never opened a channel with this id.
static bool hivei_channel_was_disowned(const hive_node *node, uint64_t id) {
    const hivei_channels *channels = node->channels;
    for (size_t i = 0; i < HIVEI_MIN(channels->disowned_count, (size_t)HIVEI_DISOWNED_IDS); i++) {
        if (channels->disowned[i] == id) {
            return true;
        }
    }
    return false;
}

static void hivei_channel_unclaimed(hivei_timer *timer) {
    hivei_channel *channel = HIVEI_OWNER(timer, hivei_channel, expiry);
    hivei_channels *channels = channel->node->channels;
    if (!hivei_channel_was_disowned(channel->node, channel->name.id)) {
        channels->disowned[channels->disowned_count++ % HIVEI_DISOWNED_IDS] = channel->name.id;
    }
    hivei_channel_close(channel, HIVE_E_NOT_FOUND, hivei_bytes_of_text("it never took part"));
}

static void hivei_channel_await_claim(hivei_channel *channel) {
    bool served = (channel->name.id & HIVEI_CHANNEL_SERVED) != 0;
    hivei_timer_start(&channel->node->patience, &channel->expiry,
                      served ? HIVEI_CHANNEL_STALL_TIMEOUT : HIVEI_UNCLAIMED_TIMEOUT,
                      hivei_channel_unclaimed);
}

static hivei_channel *hivei_channel_find(hive_node *node, const hive_id *peer, uint64_t id) {
    hivei_channel_name name = {*peer, id};
    return HIVEI_FIND(&node->channels->by_name, hivei_bytes(&name, sizeof name), hivei_channel,
                      entry);
}

static hivei_channel *hivei_channel_new(hive_node *node, const hive_id *peer, uint64_t id) {
    hivei_channel *channel = HIVEI_NEW(&node->allocator, hivei_channel, 1);
    if (!channel) {
        return NULL;
    }
    channel->node = node;
    channel->name.peer = *peer;
    channel->name.id = id;
    if (!hivei_table_add(&node->allocator, &node->channels->by_name, &channel->entry,
                         hivei_bytes(&channel->name, sizeof channel->name))) {
        hivei_release(&node->allocator, channel);
        return NULL;
    }
    hivei_list_append(&node->channels->all, &channel->item);
    return channel;
}

static void hivei_channel_claim(hivei_channel *channel, const hivei_channel_handler *handler,
                                void *owner) {
    channel->handler = handler;
    channel->owner = owner;
    if (!channel->closed_here) {
        hivei_timer_stop(&channel->expiry);
    }
}

// Takes the link to the peer. With none, it dials, or if the contact's port is 0 it waits for the
// peer to. NULL means that memory ran out, or that the channel is open here already.
static hivei_channel *hivei_channel_open(hive_node *node, const hivei_contact *peer, uint64_t id,
                                         const hivei_channel_handler *handler, void *owner) {
    hivei_channel *channel = hivei_channel_find(node, &peer->id, id);
    if (channel && channel->handler) {
        return NULL;
    }
    if (channel) {
        if (channel->closed_here) {
            hivei_channel_fail(channel, HIVE_E_PEER_LOST, "this node came too late");
        }
        hivei_channel_claim(channel, handler, owner);
        hivei_channel_wake(channel);
        return channel;
    }
    channel = hivei_channel_new(node, &peer->id, id);
    if (!channel) {
        return NULL;
    }
    hivei_channel_claim(channel, handler, owner);
    bool can_dial = peer->address.port != 0;
    hivei_link *link =
        can_dial ? hivei_link_find(node, &peer->id) : hivei_link_listed(node, &peer->id);
    bool moved = link && link->state != HIVEI_LINK_OPEN &&
                 !hivei_address_equal(&link->peer.address, &peer->address);
    if (can_dial && (!link || moved)) {
        link = hivei_link_dial(node, &peer->address, &peer->id);
        if (!link) {
            hivei_channel_free(channel);
            return NULL;
        }
    }
    if (link && link->channel_count >= HIVEI_MAX_LINK_CHANNELS) {
        hivei_channel_fail(channel, HIVE_E_LIMIT, "too many calls and rounds are open to one peer");
    } else if (link && (can_dial || link->state == HIVEI_LINK_OPEN)) {
        hivei_channel_take_link(channel, link);
    }
    return channel;
}

// When the peer last sent anything, on the patient clock; 0 if never.
static int64_t hivei_channel_heard_at(const hivei_channel *channel) {
    const hivei_link *link = channel->in ? channel->in : channel->out;
    return link ? link->heard_at : 0;
}

// After a silence: the link may lead nowhere, so the next channel dials afresh.
static void hivei_channel_doubt_link(hivei_channel *channel) {
    if (channel->out) {
        hivei_link_unlist(channel->out);
    }
}

// -- Receiving --

static void hivei_channel_deliver_close(hivei_channel *channel, hivei_frame frame,
                                        hive_bytes last) {
    if (frame.lane == 0) {
        hivei_channel_end(channel, NULL, last);
        return;
    }
    // These two would read as this node's own trouble.
    bool passes = frame.lane <= -HIVE_E_PEER_LOST && frame.lane != -HIVE_E_MEMORY &&
                  frame.lane != -HIVE_E_CLOSED;
    hive_error failure;
    failure.status = passes ? (hive_status)-frame.lane : HIVE_E_PEER_LOST;
    hivei_escape(failure.message, sizeof failure.message, last.data, last.size);
    hivei_channel_end(channel, &failure, hivei_bytes(NULL, 0));
}

// False if the frame was lost, after which no later one makes sense.
static bool hivei_channel_deliver(hivei_channel *channel, hivei_frame frame, hive_bytes body) {
    if (frame.type == HIVEI_FRAME_PART) {
        if (!channel->handler) {
            hivei_channel_await_claim(channel);
        }
        return hivei_channel_store(channel, &channel->parts, NULL, body);
    }
    if (channel->parts.size > 0) {
        if (!hivei_channel_store(channel, &channel->parts, NULL, body)) {
            return false;
        }
        body = hivei_buffer_bytes(&channel->parts);
    }
    if (frame.type == HIVEI_FRAME_CLOSE) {
        hivei_channel_deliver_close(channel, frame, body);
    } else if (!channel->handler) {
        channel->node->channels->serve(channel, body);
    } else if (channel->handler->message) {
        channel->handler->message(channel, body);
    }
    hivei_channel_drop(channel, &channel->parts);
    return true;
}

static bool hivei_channel_listening(const hivei_channel *channel) {
    return !channel->closed_here && (channel->handler || channel->name.id & HIVEI_CHANNEL_SERVED);
}

static void hivei_channel_deliver_held(hivei_channel *channel) {
    if (!hivei_channel_listening(channel)) {
        return;
    }
    for (size_t offset = 0; offset < channel->held.size && !channel->closed_here;) {
        hivei_frame frame;
        hive_bytes body = hivei_channel_load(&channel->held, &offset, &frame);
        if (!hivei_channel_deliver(channel, frame, body)) {
            break;
        }
    }
    hivei_channel_drop(channel, &channel->held);
}

static void hivei_channel_run(hivei_task *task) {
    hivei_channel *channel = HIVEI_OWNER(task, hivei_channel, task);
    hivei_channel_deliver_held(channel);
    bool awaited = channel->handler || hivei_channel_listening(channel);
    if (channel->failure.status != HIVE_OK && awaited) {
        hivei_channel_end(channel, &channel->failure, hivei_bytes(NULL, 0));
    }
    // An owner that has just opened it again has yet to hear that it came too late.
    if (!channel->closed_here || channel->handler) {
        return;
    }
    hivei_channel_drop(channel, &channel->held);
    hivei_channel_drop(channel, &channel->parts);
    if (channel->broken || !channel->out || (channel->close_sent && channel->closed_there)) {
        hivei_channel_free(channel);
    }
}

// For a frame that names no channel. Chunks and a CLOSED can only be left over from an old one.
static hivei_channel *hivei_channel_admit(hivei_link *link) {
    hive_node *node = link->node;
    if (link->frame.type == HIVEI_FRAME_CHUNK || link->frame.type == HIVEI_FRAME_CLOSED) {
        return NULL;
    }
    if (link->channel_count >= 2 * (size_t)HIVEI_MAX_LINK_CHANNELS ||
        node->channels->by_name.count >= HIVEI_MAX_CHANNELS) {
        hivei_link_fail(link, HIVE_E_LIMIT, "it has too many calls and rounds open");
        return NULL;
    }
    hivei_channel *channel = hivei_channel_new(node, &link->peer.id, link->frame.channel);
    if (channel) {
        hivei_channel_await_claim(channel);
    } else {
        hivei_link_fail_memory(link);
    }
    return channel;
}

// The channel of the link's frame; NULL if the frame is to be ignored.
static hivei_channel *hivei_channel_of_frame(hivei_link *link) {
    hivei_channel *channel = hivei_channel_find(link->node, &link->peer.id, link->frame.channel);
    channel = channel ? channel : hivei_channel_admit(link);
    if (!channel || channel->broken || channel->closed_there) {
        return NULL;
    }
    if (!channel->in) {
        channel->address = link->peer.address;
        hivei_channel_set_links(channel, channel->out, link);
        hivei_channel_take_link(channel, link);
    }
    return channel->in == link ? channel : NULL;
}

static uint8_t *hivei_channel_place(hivei_link *link) {
    hivei_channel *channel = hivei_channel_of_frame(link);
    size_t lane = link->frame.lane;
    if (!channel || !hivei_channel_in_use(channel)) {
        return NULL;
    }
    if (lane >= HIVEI_LANES || channel->lanes[lane].received >= channel->lanes[lane].granted) {
        hivei_link_fail(link, HIVE_E_FORMAT, "it sent a chunk without credit");
        return NULL;
    }
    uint8_t *place = channel->handler->place(channel, lane, link->frame.size);
    channel->lanes[lane].received += !place;
    return channel->closed_here ? NULL : place;
}

// Makes it the link to its peer, also for the channels that wait for one.
static void hivei_channel_adopt_link(hivei_link *link) {
    hivei_link_list(link);
    HIVEI_EACH (channel, &link->node->channels->all, hivei_channel, item) {
        if (channel->failure.status == HIVE_OK && !channel->broken &&
            hivei_id_equal(&channel->name.peer, &link->peer.id)) {
            hivei_channel_take_link(channel, link);
        }
    }
}

static void hivei_channel_take_credit(hivei_channel *channel, size_t lane, hive_bytes body) {
    if (lane < HIVEI_LANES && body.size >= sizeof(uint64_t)) {
        channel->lanes[lane].allowed = hivei_load64(body.data);
        hivei_channel_offer(channel, lane, channel->lanes[lane].offered);
    }
}

static void hivei_channel_take_frame(hivei_link *link, hive_bytes body) {
    hivei_frame frame = link->frame;
    // A link that was doubted, or that outlived a newer one, has just shown that it works.
    const hivei_link *listed = link->listed ? link : hivei_link_listed(link->node, &link->peer.id);
    if (!listed || listed->state != HIVEI_LINK_OPEN) {
        hivei_channel_adopt_link(link);
    }
    bool known = frame.type >= HIVEI_FRAME_CHUNK && frame.type <= HIVEI_FRAME_CLOSED;
    hivei_channel *channel = known ? hivei_channel_of_frame(link) : NULL;
    if (!channel || (frame.type == HIVEI_FRAME_CLOSED && !channel->close_sent)) {
        return;
    }
    if (frame.type == HIVEI_FRAME_CLOSE || frame.type == HIVEI_FRAME_CLOSED) {
        channel->closed_there = true;
        channel->outbox_sent = channel->outbox.size;
        hivei_channel_forget_sent(channel);
        hivei_channel_wake(channel);
    }
    if (channel->closed_here || channel->failure.status != HIVE_OK) {
        return;
    }
    if (frame.type == HIVEI_FRAME_CREDIT) {
        hivei_channel_take_credit(channel, frame.lane, body);
    } else if (frame.type == HIVEI_FRAME_CHUNK) {
        channel->lanes[frame.lane].received++;
        channel->handler->arrived(channel, frame.lane, body);
    } else if (hivei_channel_listening(channel) && channel->held.size == 0) {
        hivei_channel_deliver(channel, frame, body);
    } else {
        hivei_channel_store(channel, &channel->held, &frame, body);
    }
}

// -- The links below --

static void hivei_channel_link_died(hivei_link *link) {
    if (link->channel_count == 0) {
        return;
    }
    HIVEI_EACH (channel, &link->node->channels->all, hivei_channel, item) {
        if (channel->out == link || channel->in == link) {
            hivei_channel_end_chunks(channel);
            hivei_channel_set_links(channel, NULL, NULL);
            channel->broken = true;
            hivei_channel_fail(channel, link->error.status, link->error.message);
        }
    }
}

static hive_status hivei_channels_open(hive_node *node, void (*serve)(hivei_channel *, hive_bytes),
                                       hive_error *error) {
    static const hivei_link_user user = {hivei_channel_adopt_link, hivei_channel_fill_link,
                                         hivei_channel_place, hivei_channel_take_frame,
                                         hivei_channel_link_died};
    node->channels = HIVEI_NEW(&node->allocator, hivei_channels, 1);
    if (!node->channels) {
        return hivei_fail_memory(error);
    }
    node->channels->by_name.seed = hivei_random64(node);
    node->channels->serve = serve;
    return hivei_links_open(node, &user, error);
}

// Every owner has closed its channels.
static void hivei_channels_close(hive_node *node) {
    hivei_links_close(node);
    if (node->channels) {
        HIVEI_EACH (channel, &node->channels->all, hivei_channel, item) {
            hivei_channel_free(channel);
        }
        hivei_table_free(&node->allocator, &node->channels->by_name);
        hivei_release(&node->allocator, node->channels);
    }
}

// >>call: a request and its reply, by method name
//
// A call is a channel that the other end serves. Its first message is [method, request], and the
// server's close carries the reply or the error. A close from the caller cancels it. Until then,
// either end may send more messages.

enum {
    HIVEI_MAX_METHOD_NAME = 255
};

// Fails the channel if a request or a reply is over the limit.
static bool hivei_call_fits(hivei_channel *channel, size_t size) {
    if (size > HIVEI_MAX_MESSAGE) {
        hive_error problem;
        hivei_fail(&problem, HIVE_E_LIMIT, "a message of %zu bytes is over the limit of %zu", size,
                   HIVEI_MAX_MESSAGE);
        hivei_channel_fail(channel, problem.status, problem.message);
    }
    return size <= HIVEI_MAX_MESSAGE;
}

// -- Calling --

// Opens a call's channel and sends its request. NULL means out of memory.
static hivei_channel *hivei_call_open(hive_node *node, const hivei_contact *peer,
                                      const char *method, hive_bytes request,
                                      const hivei_channel_handler *handler, void *owner) {
    size_t capacity = HIVEI_MAX_METHOD_NAME + HIVEI_MIN(request.size, HIVEI_MAX_MESSAGE) + 16;
    void *message = hivei_allocate_raw(&node->allocator, capacity);
    uint64_t id = hivei_random64(node) | HIVEI_CHANNEL_SERVED;
    hivei_channel *channel = message ? hivei_channel_open(node, peer, id, handler, owner) : NULL;
    if (channel && hivei_call_fits(channel, request.size)) {
        hive_writer writer = hive_writer_make(message, capacity);
        hive_write_array(&writer, 2);
        hive_write_text(&writer, method);
        hive_write_binary(&writer, request.data, request.size);
        hivei_channel_send(channel, hivei_written(&writer));
    }
    hivei_release(&node->allocator, message);
    return channel;
}

// Zeroed, it is idle.
typedef struct hivei_call {
    hivei_channel *channel;
    hivei_timer timer;
    void (*done)(struct hivei_call *call, const hive_error *failure, hive_bytes reply);
    void (*noted)(struct hivei_call *call, hive_bytes message); // optional: before the reply
} hivei_call;

static void hivei_call_cancel(hivei_call *call) {
    hivei_timer_stop(&call->timer);
    hivei_channel_close(call->channel, HIVE_E_CANCELLED, hivei_bytes_of_text("cancelled"));
    call->channel = NULL;
}

static void hivei_call_closed(hivei_channel *channel, const hive_error *failure, hive_bytes last) {
    hivei_call *call = (hivei_call *)channel->owner;
    hivei_call_cancel(call);
    call->done(call, failure, last);
}

static void hivei_call_noted(hivei_channel *channel, hive_bytes message) {
    hivei_call *call = (hivei_call *)channel->owner;
    if (call->noted) {
        call->noted(call, message);
    }
}

static void hivei_call_expired(hivei_timer *timer) {
    hivei_call *call = HIVEI_OWNER(timer, hivei_call, timer);
    hive_error failure;
    hivei_fail(&failure, HIVE_E_TIMEOUT, "peer %s did not answer in time",
               hivei_id_text(hivei_channel_peer(call->channel)).text);
    hivei_channel_doubt_link(call->channel);
    hivei_call_closed(call->channel, &failure, hivei_bytes(NULL, 0));
}

// Gives a call that is under way `timeout` from now.
static void hivei_call_extend(hivei_call *call, int64_t timeout) {
    hivei_timer_start(&call->channel->node->patience, &call->timer, timeout, hivei_call_expired);
}

// `done` runs once, never in here and not after a cancel, with a NULL failure on success. A contact
// whose port is 0 is reached only over a link that it opens. False means out of memory.
static bool hivei_call_start(hive_node *node, hivei_call *call, const hivei_contact *peer,
                             const char *method, hive_bytes request, int64_t timeout,
                             void (*done)(hivei_call *, const hive_error *, hive_bytes)) {
    static const hivei_channel_handler handler = {hivei_call_noted, hivei_call_closed, NULL, NULL,
                                                  NULL};
    call->channel = hivei_call_open(node, peer, method, request, &handler, call);
    if (call->channel) {
        call->done = done;
        hivei_call_extend(call, timeout);
    }
    return call->channel != NULL;
}

// -- Serving --

// `serve` must reply, refuse or hold. Taking `item` out of its list ends the service.
typedef struct hivei_method {
    hivei_list item;
    const char *name;
    void (*serve)(struct hivei_method *method, hivei_channel *channel, hive_bytes request);
} hivei_method;

static void hivei_method_register(hive_node *node, hivei_method *method, const char *name,
                                  void (*serve)(hivei_method *, hivei_channel *, hive_bytes)) {
    method->name = name;
    method->serve = serve;
    hivei_list_append(&node->methods, &method->item);
}

static void hivei_call_reply(hivei_channel *channel, hive_bytes reply) {
    hivei_call_fits(channel, reply.size);
    hivei_channel_close(channel, HIVE_OK, reply);
}

HIVEI_PRINTF(3)
static void hivei_call_refuse(hivei_channel *channel, hive_status status, const char *format, ...) {
    hive_error refusal;
    va_list arguments;
    va_start(arguments, format);
    hivei_format(&refusal, format, arguments);
    va_end(arguments);
    hivei_channel_close(channel, status, hivei_bytes_of_text(refusal.message));
}

// To answer later. If the caller goes away first, the handler's `closed` runs.
static void hivei_call_hold(hivei_channel *channel, const hivei_channel_handler *handler,
                            void *owner) {
    hivei_channel_claim(channel, handler, owner);
}

static void hivei_call_serve(hivei_channel *channel, hive_bytes message) {
    hive_reader reader = hive_reader_make(message.data, message.size);
    hivei_read_fields(&reader, 2);
    hive_bytes name = hive_read_string(&reader);
    hive_bytes request = hive_read_binary(&reader);
    if (reader.status != HIVE_OK || name.size > HIVEI_MAX_METHOD_NAME) {
        hivei_call_refuse(channel, HIVE_E_FORMAT, "the call is malformed");
        return;
    }
    HIVEI_EACH (method, &channel->node->methods, hivei_method, item) {
        if (hivei_bytes_equal(name, hivei_bytes_of_text(method->name))) {
            method->serve(method, channel, request);
            return;
        }
    }
    hivei_call_refuse(channel, HIVE_E_NOT_FOUND, "it has no method \"%.*s\"", (int)name.size,
                      (const char *)name.data);
}

// -- Probing --
// A fresh connection to whoever is at an address, dropped as soon as it has proved who it is.

typedef struct hivei_probe {
    hivei_link *link;
    hivei_timer timer;
    void (*done)(struct hivei_probe *probe, const hive_error *failure, const hive_id *who);
} hivei_probe;

static void hivei_probe_cancel(hivei_probe *probe) {
    hivei_timer_stop(&probe->timer);
    if (probe->link) {
        probe->link->owner = NULL;
        hivei_link_fail(probe->link, HIVE_E_CANCELLED, "the probe is over");
        probe->link = NULL;
    }
}

// The link has opened or died.
static void hivei_probe_report(hivei_link *link) {
    hivei_probe *probe = (hivei_probe *)link->owner;
    if (probe) {
        bool opened = link->state == HIVEI_LINK_OPEN;
        hivei_probe_cancel(probe);
        probe->done(probe, opened ? NULL : &link->error, opened ? &link->peer.id : NULL);
    }
}

static void hivei_probe_expired(hivei_timer *timer) {
    hivei_link_fail(HIVEI_OWNER(timer, hivei_probe, timer)->link, HIVE_E_TIMEOUT,
                    "no answer over TCP");
}

// As hivei_call_start.
static bool hivei_probe_start(hive_node *node, hivei_probe *probe, const hivei_address *address,
                              int64_t timeout,
                              void (*done)(hivei_probe *, const hive_error *, const hive_id *)) {
    static const hivei_link_user user = {hivei_probe_report, NULL, NULL, NULL, hivei_probe_report};
    probe->link = hivei_link_dial(node, address, NULL);
    if (probe->link) {
        probe->link->user = &user;
        probe->link->owner = probe;
        probe->done = done;
        hivei_timer_start(&node->patience, &probe->timer, timeout, hivei_probe_expired);
    }
    return probe->link != NULL;
}

// >>records: signed records, their order, and the set of them under one key
//
// A key travels as its labelled SHA-256, once a message. On the wire:
//
//   record  [slot kind, subkey, value, version, lifetime, writer, signature, time left, time kept]
//   proof   [value's SHA-256, version, lifetime, writer, signature], of a slot that both sides know
//
// Times are in milliseconds. The subkey is empty unless it is shared; an owned subkey is `writer`.
// The value is a binary that holds one msgpack value, or nothing for a tombstone. After its time
// left, a record is hidden, but until the time kept it still outranks older ones: that is how a
// tombstone or a short-lived value outlives what it replaced. Neither time is signed, but the time
// left is cut to the lifetime. The signature is over
//
//   "hive record" 0 | the swarm's record key | key | slot kind | subkey's SHA-256 |
//   value's SHA-256 | version | lifetime                        (8 bytes each, little-endian)

#define HIVEI_RECORD_LONGEST_LIFETIME_MS ((int64_t)366 * 24 * 3600 * 1000)
#define HIVEI_RECORD_LONGEST_STEP ((uint64_t)1 << 62)

enum {
    HIVEI_SHELF_SLOTS = 2 * HIVE_MAX_SUBKEYS // of one kind, with tombstones
};

typedef enum {
    HIVEI_SLOT_PLAIN = 0,
    HIVEI_SLOT_SHARED = 1,
    HIVEI_SLOT_OWNED = 2
} hivei_slot_kind;

typedef struct {
    uint8_t bytes[32];
} hivei_digest;

typedef struct {
    hivei_slot_kind kind;
    hive_bytes subkey;
    hive_bytes value;
    uint64_t version;
    int64_t lifetime_ms;
    hive_id writer;
    uint8_t signature[64];
    int64_t expires; // by this node's clock, as is the next
    int64_t kept;
} hivei_record;

static hivei_digest hivei_digest_of(hive_bytes bytes) {
    hivei_digest digest;
    hive_sha256(digest.bytes, bytes.data, bytes.size);
    return digest;
}

static hivei_digest hivei_record_key(hive_bytes name) {
    hivei_digest key;
    hivei_sha256_labelled(key.bytes, "hive key", name.data, name.size);
    return key;
}

static hive_bytes hivei_digest_bytes(const hivei_digest *digest) {
    return hivei_bytes(digest->bytes, sizeof digest->bytes);
}

// -- Signatures --

typedef struct {
    char label[12];
    hivei_digest swarm, key;
    uint8_t kind;
    hivei_digest subkey, value;
    uint8_t version[8], lifetime[8];
} hivei_record_claim;

static hivei_record_claim hivei_record_claim_of(const hive_node *node, const hivei_digest *key,
                                                const hivei_record *record, hivei_digest value) {
    hivei_record_claim claim;
    memcpy(claim.label, "hive record", sizeof claim.label);
    hivei_sha256_labelled(claim.swarm.bytes, "hive record key", node->swarm_key,
                          sizeof node->swarm_key);
    claim.key = *key;
    claim.kind = (uint8_t)record->kind;
    claim.subkey = hivei_digest_of(record->subkey);
    claim.value = value;
    hivei_store64(claim.version, record->version);
    hivei_store64(claim.lifetime, (uint64_t)record->lifetime_ms);
    return claim;
}

// The slot, the value, the version and the lifetime are set. The lifetime starts now.
static void hivei_record_sign(const hive_node *node, const hivei_digest *key,
                              hivei_record *record) {
    record->writer = node->identity.id;
    record->expires = node->clock.now + record->lifetime_ms * HIVEI_MILLISECOND;
    record->kept = record->expires;
    hivei_record_claim claim =
        hivei_record_claim_of(node, key, record, hivei_digest_of(record->value));
    hive_sign(record->signature, &node->identity, &claim, sizeof claim);
}

static bool hivei_record_is_signed(const hive_node *node, const hivei_digest *key,
                                   const hivei_record *record, hivei_digest value) {
    hivei_record_claim claim = hivei_record_claim_of(node, key, record, value);
    return hivei_is_allowed(node, &record->writer) &&
           hive_verify(record->signature, &record->writer, &claim, sizeof claim);
}

static bool hivei_record_verify(const hive_node *node, const hivei_digest *key,
                                const hivei_record *record) {
    return (record->value.size == 0 || hivei_is_one_value(record->value)) &&
           hivei_record_is_signed(node, key, record, hivei_digest_of(record->value));
}

// -- Order --

// Versions lie on a circle, and the half that is ahead of one is above it. So each has a successor,
// and no writer can lock a slot.
static bool hivei_version_is_above(uint64_t version, uint64_t other) {
    return version != other && version - other <= (uint64_t)INT64_MAX;
}

// For two records of one slot.
static bool hivei_record_is_same(const hivei_record *left, const hivei_record *right) {
    return left->version == right->version && left->lifetime_ms == right->lifetime_ms &&
           hivei_id_equal(&left->writer, &right->writer) &&
           memcmp(left->signature, right->signature, sizeof left->signature) == 0 &&
           hivei_bytes_equal(left->value, right->value);
}

static bool hivei_record_outranks(const hivei_record *record, const hivei_record *other) {
    if (record->version != other->version) {
        return hivei_version_is_above(record->version, other->version);
    }
    int order = hivei_id_compare(&record->writer, &other->writer);
    if (order == 0) {
        hivei_digest values[2] = {hivei_digest_of(record->value), hivei_digest_of(other->value)};
        order = memcmp(&values[0], &values[1], sizeof values[0]);
    }
    if (order == 0) {
        order = memcmp(record->signature, other->signature, sizeof record->signature);
    }
    return order > 0;
}

static bool hivei_record_is_visible(const hivei_record *record, int64_t now) {
    return record->value.size > 0 && record->expires > now;
}

// The sum of these over a set of records tells whether two nodes hold the same set.
static uint64_t hivei_record_fingerprint(const hivei_record *record) {
    return hivei_mix(hivei_load64(record->signature));
}

// -- The wire --

// Rounds down, so that handing a record on never lengthens its life by more than the trip.
static void hivei_record_write_time(hive_writer *writer, int64_t left) {
    hive_write_int(writer, HIVEI_MAX(left, 0) / HIVEI_MILLISECOND);
}

static void hivei_record_write_origin(hive_writer *writer, const hivei_record *record) {
    hive_write_uint(writer, record->version);
    hive_write_int(writer, record->lifetime_ms);
    hive_write_binary(writer, &record->writer, sizeof record->writer);
    hive_write_binary(writer, record->signature, sizeof record->signature);
}

static int64_t hivei_record_read_time(hive_reader *reader) {
    return (int64_t)hivei_read_bounded(reader, HIVEI_RECORD_LONGEST_LIFETIME_MS);
}

static void hivei_record_read_origin(hive_reader *reader, hivei_record *record) {
    record->version = hive_read_uint(reader);
    record->lifetime_ms = hivei_record_read_time(reader);
    hivei_read_exact(reader, &record->writer, sizeof record->writer);
    hivei_read_exact(reader, record->signature, sizeof record->signature);
}

static void hivei_record_write(hive_writer *writer, const hivei_record *record, int64_t now) {
    hive_write_array(writer, 9);
    hive_write_uint(writer, record->kind);
    hive_write_binary(writer, record->subkey.data, record->subkey.size);
    hive_write_binary(writer, record->value.data, record->value.size);
    hivei_record_write_origin(writer, record);
    hivei_record_write_time(writer, record->expires - now);
    hivei_record_write_time(writer, record->kept - now);
}

// Steps over one value. False if that is no record, which leaves the reader fit for the next.
static bool hivei_record_read(hive_reader *outer, hivei_record *record, int64_t now) {
    hive_bytes bytes = hive_read_raw(outer);
    hive_reader reader = hive_reader_make(bytes.data, bytes.size);
    hivei_read_fields(&reader, 9);
    record->kind = (hivei_slot_kind)hivei_read_bounded(&reader, HIVEI_SLOT_OWNED);
    record->subkey = hive_read_binary(&reader);
    record->value = hive_read_binary(&reader);
    hivei_record_read_origin(&reader, record);
    int64_t left = hivei_record_read_time(&reader);
    int64_t kept = hivei_record_read_time(&reader);
    left = HIVEI_MIN(left, record->lifetime_ms);
    record->expires = now + left * HIVEI_MILLISECOND;
    record->kept = now + HIVEI_MAX(left, kept) * HIVEI_MILLISECOND;
    size_t longest_subkey = record->kind == HIVEI_SLOT_SHARED ? HIVE_MAX_KEY_BYTES : 0;
    return reader.status == HIVE_OK && record->value.size <= HIVE_MAX_VALUE_BYTES &&
           record->subkey.size <= longest_subkey &&
           !memchr(record->subkey.data, 0, record->subkey.size);
}

static void hivei_record_write_proof(hive_writer *writer, const hivei_record *record) {
    hivei_digest value = hivei_digest_of(record->value);
    hive_write_array(writer, 5);
    hive_write_binary(writer, &value, sizeof value);
    hivei_record_write_origin(writer, record);
}

// Whether `proof` shows a record in the slot of `own` whose version `own` is not above. Without
// proof, a replica could lead a writer round the circle until its old records looked new.
static bool hivei_record_check_proof(const hive_node *node, const hivei_digest *key,
                                     const hivei_record *own, hive_bytes proof, uint64_t *version) {
    hive_reader reader = hive_reader_make(proof.data, proof.size);
    hivei_record other = *own;
    hivei_digest value;
    hivei_read_fields(&reader, 5);
    hivei_read_exact(&reader, &value, sizeof value);
    hivei_record_read_origin(&reader, &other);
    *version = other.version;
    return reader.status == HIVE_OK && !hivei_version_is_above(own->version, other.version) &&
           (own->kind != HIVEI_SLOT_OWNED || hivei_id_equal(&other.writer, &own->writer)) &&
           hivei_record_is_signed(node, key, &other, value);
}

// -- Shelves --

// A record with its own copy of the subkey, a terminating zero, and the value behind it.
typedef struct {
    hivei_entry entry;
    hivei_list item;
    hivei_record record;
} hivei_held;

// The records of one key, at most one a slot. Zeroed, it is empty.
typedef struct {
    hivei_list records; // in order of arrival
    hivei_held *plain;
    hivei_table *subkeys; // two, shared and owned; NULL until there is a subkey
    uint64_t fingerprint;
} hivei_shelf;

// `size` is that of a struct which begins with a hivei_held.
static hivei_held *hivei_held_new(const hive_node *node, const hivei_record *record, size_t size) {
    size_t total = size + record->subkey.size + 1 + record->value.size;
    uint8_t *memory = (uint8_t *)hivei_allocate_raw(&node->allocator, total);
    if (!memory) {
        return NULL;
    }
    hivei_held *held = (hivei_held *)memset(memory, 0, size);
    uint8_t *subkey = memory + size;
    uint8_t *value = subkey + record->subkey.size + 1;
    hivei_copy(subkey, record->subkey.data, record->subkey.size);
    subkey[record->subkey.size] = 0;
    hivei_copy(value, record->value.data, record->value.size);
    held->record = *record;
    held->record.subkey.data = subkey;
    held->record.value.data = value;
    return held;
}

static hive_bytes hivei_record_slot(const hivei_record *record) {
    return record->kind == HIVEI_SLOT_OWNED ? hivei_id_bytes(&record->writer) : record->subkey;
}

static size_t hivei_shelf_count(const hivei_shelf *shelf) {
    size_t subkeys = shelf->subkeys ? shelf->subkeys[0].count + shelf->subkeys[1].count : 0;
    return (shelf->plain != NULL) + subkeys;
}

// What is in the slot of `record`, or NULL.
static hivei_held *hivei_shelf_find(const hivei_shelf *shelf, const hivei_record *record) {
    if (record->kind == HIVEI_SLOT_PLAIN) {
        return shelf->plain;
    }
    if (!shelf->subkeys) {
        return NULL;
    }
    return HIVEI_FIND(&shelf->subkeys[record->kind - 1], hivei_record_slot(record), hivei_held,
                      entry);
}

// Whether there is room for one more slot of this kind.
static bool hivei_shelf_has_room(const hivei_shelf *shelf, hivei_slot_kind kind) {
    return kind == HIVEI_SLOT_PLAIN || !shelf->subkeys ||
           shelf->subkeys[kind - 1].count < HIVEI_SHELF_SLOTS;
}

static void hivei_shelf_remove(hivei_shelf *shelf, hivei_held *held) {
    if (held->record.kind == HIVEI_SLOT_PLAIN) {
        shelf->plain = NULL;
    } else {
        hivei_table_remove(&shelf->subkeys[held->record.kind - 1], &held->entry);
    }
    hivei_list_remove(&held->item);
    shelf->fingerprint -= hivei_record_fingerprint(&held->record);
}

// The slot is empty. False means out of memory, which can't be if it has just been emptied.
static bool hivei_shelf_add(hive_node *node, hivei_shelf *shelf, hivei_held *held) {
    if (held->record.kind == HIVEI_SLOT_PLAIN) {
        shelf->plain = held;
    } else {
        shelf->subkeys =
            shelf->subkeys ? shelf->subkeys : HIVEI_NEW(&node->allocator, hivei_table, 2);
        if (!shelf->subkeys) {
            return false;
        }
        hivei_table *table = &shelf->subkeys[held->record.kind - 1];
        table->seed = table->buckets ? table->seed : hivei_random64(node);
        if (!hivei_table_add(&node->allocator, table, &held->entry,
                             hivei_record_slot(&held->record))) {
            return false;
        }
    }
    hivei_list_append(&shelf->records, &held->item);
    shelf->fingerprint += hivei_record_fingerprint(&held->record);
    return true;
}

static void hivei_shelf_free(const hive_node *node, hivei_shelf *shelf) {
    HIVEI_EACH (held, &shelf->records, hivei_held, item) {
        hivei_release(&node->allocator, held);
    }
    if (shelf->subkeys) {
        hivei_table_free(&node->allocator, &shelf->subkeys[0]);
        hivei_table_free(&node->allocator, &shelf->subkeys[1]);
        hivei_release(&node->allocator, shelf->subkeys);
    }
    memset(shelf, 0, sizeof *shelf);
}

// >>store: the records that this node holds, within quotas and until they expire
//
// A full quota refuses the newcomer and evicts nothing, so a flood can't push out others' records.
//
// A writer pays for a record only while a lifetime that it signed for that slot lasts. The rest of
// the time kept is another's word, so it is charged to one common account, with the quota of one
// writer. A record that finds no room there is dropped.

#define HIVEI_STORE_DEFAULT_BYTES (256 * HIVEI_MIB)

enum {
    HIVEI_STORE_WRITER_SHARE = 16,
    HIVEI_STORE_RECORD_OVERHEAD = 640 // what a record counts for beyond its subkey and value
};

// These travel.
typedef enum {
    HIVEI_VERDICT_TAKEN = 0,
    HIVEI_VERDICT_OUTRANKED = 1,
    HIVEI_VERDICT_INVALID = 2,
    HIVEI_VERDICT_STORE_FULL = 3,
    HIVEI_VERDICT_WRITER_FULL = 4,
    HIVEI_VERDICT_KEY_FULL = 5,
    HIVEI_VERDICT_UNABLE = 6 // out of memory, or a client
} hivei_verdict;

typedef struct {
    hivei_entry entry;
    hive_id writer;
    size_t bytes;
} hivei_account;

typedef struct hivei_store hivei_store;

// What is held under one key.
typedef struct {
    hivei_entry entry;
    hivei_list item;
    hivei_store *store;
    hivei_digest key;
    hivei_shelf shelf;

    // For hand-over: peers that were within `radius` of the key at `synced_at` have its records.
    int64_t synced_at;
    uint64_t radius;
    bool displaced; // nearer nodes have taken over
    bool unshared;  // a hand-over has brought news that the other replicas may lack

    uint16_t values[3]; // of each kind of slot, without tombstones
} hivei_stock;

typedef struct {
    hivei_held held;
    hivei_timer timer; // until its account stops paying
    hivei_stock *stock;
    hivei_account *account;
    uint64_t sequence;
} hivei_stored;

struct hivei_store {
    hive_node *node;
    hivei_table stocks_by_key;
    hivei_list stocks;
    hivei_table accounts;
    hivei_account common;
    size_t quota;
    size_t writer_quota;
    size_t bytes;
    size_t record_count;
    uint64_t sequence; // rises with every change
    uint64_t invalid;
    uint64_t over_quota;
};

static void hivei_store_init(hive_node *node, hivei_store *store, const hive_config *config) {
    store->node = node;
    store->stocks_by_key.seed = hivei_random64(node);
    store->accounts.seed = hivei_random64(node);
    store->quota = config->storage_bytes ? config->storage_bytes : HIVEI_STORE_DEFAULT_BYTES;
    store->writer_quota = config->writer_storage_bytes ? config->writer_storage_bytes
                                                       : store->quota / HIVEI_STORE_WRITER_SHARE;
}

static hivei_stock *hivei_store_find(const hivei_store *store, const hivei_digest *key) {
    return HIVEI_FIND(&store->stocks_by_key, hivei_digest_bytes(key), hivei_stock, entry);
}

// What is held in the slot of `record`, or NULL.
static hivei_held *hivei_store_held(const hivei_store *store, const hivei_digest *key,
                                    const hivei_record *record) {
    const hivei_stock *stock = hivei_store_find(store, key);
    return stock ? hivei_shelf_find(&stock->shelf, record) : NULL;
}

static hivei_account *hivei_store_account(const hivei_store *store, const hive_id *writer) {
    return HIVEI_FIND(&store->accounts, hivei_id_bytes(writer), hivei_account, entry);
}

static size_t hivei_store_cost(const hivei_record *record) {
    return HIVEI_STORE_RECORD_OVERHEAD + record->subkey.size + record->value.size;
}

// -- Adding and removing --

static hivei_stock *hivei_store_obtain_stock(hivei_store *store, const hivei_digest *key) {
    const hive_allocator *allocator = &store->node->allocator;
    hivei_stock *stock = hivei_store_find(store, key);
    if (stock) {
        return stock;
    }
    stock = HIVEI_NEW(allocator, hivei_stock, 1);
    if (!stock) {
        return NULL;
    }
    stock->store = store;
    stock->key = *key;
    if (!hivei_table_add(allocator, &store->stocks_by_key, &stock->entry,
                         hivei_digest_bytes(&stock->key))) {
        hivei_release(allocator, stock);
        return NULL;
    }
    hivei_list_append(&store->stocks, &stock->item);
    return stock;
}

static hivei_account *hivei_store_obtain_account(hivei_store *store, const hive_id *writer) {
    const hive_allocator *allocator = &store->node->allocator;
    hivei_account *account = hivei_store_account(store, writer);
    if (account) {
        return account;
    }
    account = HIVEI_NEW(allocator, hivei_account, 1);
    if (!account) {
        return NULL;
    }
    account->writer = *writer;
    if (!hivei_table_add(allocator, &store->accounts, &account->entry,
                         hivei_id_bytes(&account->writer))) {
        hivei_release(allocator, account);
        return NULL;
    }
    return account;
}

// Frees whichever of the two is empty. Either may be NULL.
static void hivei_store_tidy(hivei_store *store, hivei_stock *stock, hivei_account *account) {
    if (stock && hivei_shelf_count(&stock->shelf) == 0) {
        hivei_table_remove(&store->stocks_by_key, &stock->entry);
        hivei_list_remove(&stock->item);
        hivei_shelf_free(store->node, &stock->shelf);
        hivei_release(&store->node->allocator, stock);
    }
    if (account && account != &store->common && account->bytes == 0) {
        hivei_table_remove(&store->accounts, &account->entry);
        hivei_release(&store->node->allocator, account);
    }
}

// The record is off its shelf.
static void hivei_store_discard(hivei_stored *stored) {
    hivei_store *store = stored->stock->store;
    const hivei_record *record = &stored->held.record;
    hivei_timer_stop(&stored->timer);
    stored->stock->values[record->kind] -= record->value.size > 0;
    stored->account->bytes -= hivei_store_cost(record);
    store->bytes -= hivei_store_cost(record);
    store->record_count--;
    hivei_store_tidy(store, stored->stock, stored->account);
    hivei_release(&store->node->allocator, stored);
}

static void hivei_store_expired(hivei_timer *timer) {
    hivei_stored *stored = HIVEI_OWNER(timer, hivei_stored, timer);
    hivei_shelf_remove(&stored->stock->shelf, &stored->held);
    hivei_store_discard(stored);
}

static void hivei_store_unpaid(hivei_timer *timer) {
    hivei_stored *stored = HIVEI_OWNER(timer, hivei_stored, timer);
    hivei_store *store = stored->stock->store;
    int64_t left = stored->held.record.kept - store->node->clock.now;
    size_t cost = hivei_store_cost(&stored->held.record);
    if (left <= 0 || store->common.bytes + cost > store->writer_quota) {
        hivei_store_expired(timer);
        return;
    }
    stored->account->bytes -= cost;
    hivei_store_tidy(store, NULL, stored->account);
    stored->account = &store->common;
    stored->account->bytes += cost;
    hivei_timer_start(&store->node->clock, timer, left, hivei_store_expired);
}

// The record is on its shelf, in the place of `old`, which may be NULL.
static void hivei_store_enter(hivei_stored *stored, hivei_stock *stock, hivei_account *account,
                              const hivei_stored *old) {
    hivei_store *store = stock->store;
    hivei_clock *clock = &store->node->clock;
    const hivei_record *record = &stored->held.record;
    stored->stock = stock;
    stored->account = account;
    stored->sequence = ++store->sequence;
    int64_t paid = old && old->account == account ? old->timer.due : record->expires;
    hivei_timer_start(clock, &stored->timer, HIVEI_MAX(paid, record->expires) - clock->now,
                      hivei_store_unpaid);
    stock->values[record->kind] += record->value.size > 0;
    account->bytes += hivei_store_cost(record);
    store->bytes += hivei_store_cost(record);
    store->record_count++;
}

static bool hivei_store_replace(hivei_store *store, const hivei_digest *key,
                                const hivei_record *record, hivei_held *old) {
    hive_node *node = store->node;
    hivei_stock *stock = hivei_store_obtain_stock(store, key);
    hivei_account *account = hivei_store_obtain_account(store, &record->writer);
    hivei_held *held = stock && account ? hivei_held_new(node, record, sizeof(hivei_stored)) : NULL;
    if (held && old) {
        held->record.kept = HIVEI_MAX(record->kept, old->record.kept);
        hivei_shelf_remove(&stock->shelf, old);
    }
    if (!held || !hivei_shelf_add(node, &stock->shelf, held)) {
        hivei_release(&node->allocator, held);
        hivei_store_tidy(store, stock, account);
        return false;
    }
    hivei_store_enter((hivei_stored *)held, stock, account, (hivei_stored *)old);
    if (old) {
        hivei_store_discard((hivei_stored *)old);
    }
    return true;
}

static hivei_verdict hivei_store_check_room(const hivei_store *store, const hivei_digest *key,
                                            const hivei_record *record, const hivei_held *old) {
    const hivei_stock *stock = hivei_store_find(store, key);
    const hivei_account *account = hivei_store_account(store, &record->writer);
    bool adds_value = record->value.size > 0 && (!old || old->record.value.size == 0);
    if (stock && ((adds_value && stock->values[record->kind] >= HIVE_MAX_SUBKEYS) ||
                  (!old && !hivei_shelf_has_room(&stock->shelf, record->kind)))) {
        return HIVEI_VERDICT_KEY_FULL;
    }
    size_t cost = hivei_store_cost(record);
    size_t freed = old ? hivei_store_cost(&old->record) : 0;
    size_t own_freed = old && ((const hivei_stored *)old)->account == account ? freed : 0;
    if ((account ? account->bytes : 0) - own_freed + cost > store->writer_quota) {
        return HIVEI_VERDICT_WRITER_FULL;
    }
    return store->bytes - freed + cost > store->quota ? HIVEI_VERDICT_STORE_FULL
                                                      : HIVEI_VERDICT_TAKEN;
}

// The signature is checked last, since that is the dear part, and not at all if `is_own`.
static hivei_verdict hivei_store_offer(hivei_store *store, const hivei_digest *key,
                                       const hivei_record *record, bool is_own) {
    hivei_held *old = hivei_store_held(store, key, record);
    if (old && hivei_record_is_same(record, &old->record)) {
        return HIVEI_VERDICT_TAKEN;
    }
    if (old && !hivei_record_outranks(record, &old->record)) {
        return HIVEI_VERDICT_OUTRANKED;
    }
    hivei_verdict verdict = hivei_store_check_room(store, key, record, old);
    if (verdict != HIVEI_VERDICT_TAKEN) {
        store->over_quota++;
        return verdict;
    }
    if (!is_own && !hivei_record_verify(store->node, key, record)) {
        store->invalid++;
        return HIVEI_VERDICT_INVALID;
    }
    return hivei_store_replace(store, key, record, old) ? verdict : HIVEI_VERDICT_UNABLE;
}

static void hivei_store_free(hivei_store *store) {
    HIVEI_EACH (stock, &store->stocks, hivei_stock, item) {
        HIVEI_EACH (stored, &stock->shelf.records, hivei_stored, held.item) {
            hivei_store_expired(&stored->timer);
        }
    }
    hivei_table_free(&store->node->allocator, &store->stocks_by_key);
    hivei_table_free(&store->node->allocator, &store->accounts);
}

// -- Pages --

// A run of a key's records. One that is replaced moves to the end, so paging misses no slot.
typedef struct {
    const hivei_stock *stock;
    const hivei_stored *first;
    size_t count;
    size_t bytes;  // of their encodings
    uint64_t next; // the cursor of the next page, or 0 after the last
} hivei_page;

// The records from `cursor` on, within both limits. `stock` may be NULL.
static hivei_page hivei_store_page(const hivei_stock *stock, uint64_t cursor, size_t most_bytes,
                                   size_t most_records) {
    hivei_page page = {stock, NULL, 0, 0, 0};
    if (!stock) {
        return page;
    }
    HIVEI_EACH (stored, &stock->shelf.records, const hivei_stored, held.item) {
        if (stored->sequence < cursor) {
            continue;
        }
        hive_writer measure = hive_writer_make(NULL, 0);
        hivei_record_write(&measure, &stored->held.record, stock->store->node->clock.now);
        if (page.count == most_records || page.bytes + measure.size > most_bytes) {
            page.next = stored->sequence;
            break;
        }
        page.first = page.first ? page.first : stored;
        page.count++;
        page.bytes += measure.size;
    }
    return page;
}

// As an array, of at most 5 bytes more than `bytes`.
static void hivei_store_write_page(hive_writer *writer, const hivei_page *page) {
    const hivei_stored *stored = page->first;
    hive_write_array(writer, page->count);
    for (size_t i = 0; i < page->count; i++) {
        hivei_record_write(writer, &stored->held.record, page->stock->store->node->clock.now);
        stored = HIVEI_NEXT(&page->stock->shelf.records, stored, const hivei_stored, held.item);
    }
}

// >>routing: the table of peers by distance, and queries to them by datagram or by call
//
// A node's position is the first 64 bits of its public key, and a key's those of its hash. Distance
// is their exclusive or, and a bucket is the peers that share exactly so many leading bits with
// this node. A peer enters the table only after it has proved its key and its address.
//
//   absent --heard--> live --an exchange is lost--> silent --heard--> live
//   A silent peer is not passed on to others. It leaves when a newcomer needs its place, or after
//   HIVEI_ROUTING_FAILURES probes. Any peer leaves when it announces port 0.

#define HIVEI_DHT_METHOD "hive.dht"
#define HIVEI_QUERY_CALL_TIMEOUT (20 * HIVEI_SECOND)
#define HIVEI_QUERY_CALL_CHECK (300 * HIVEI_MILLISECOND)

enum {
    HIVEI_REPLICAS = 8,
    HIVEI_ROUTING_BUCKET = 16,
    HIVEI_ROUTING_FAILURES = 64,   // over half an hour
    HIVEI_QUERY_CALL_LATENESS = 8, // timeouts: a call may have to connect and shake hands first
    HIVEI_QUERY_ORPHANED_CALLS = 64
};

typedef struct {
    uint64_t position;
    hivei_peer *peer;
    int64_t since; // when it last became live
} hivei_route;

typedef struct hivei_dht {
    hivei_store store;
    uint64_t position;
    hivei_buffer routes; // of hivei_route, in no order: a scan of a few hundred beats any index
    int64_t changed_at;  // when a peer last became live
    int64_t joined_at;
    hivei_list queries;
    size_t orphaned_calls;
    void (*unsettled)(hive_node *node); // some replica may lack records that this node has

    hivei_method method;
    hivei_list held_calls;
    size_t held_call_bytes;
    hivei_task held_call_task;
    hivei_list schemas;
    uint64_t against_schema;
    hivei_list waiting_batches[3]; // the user's gets, the user's puts, and the library's own
    bool puts_turn;
    hivei_list jobs;
    size_t job_count;
    hivei_task job_task;
    uint64_t last_version;
    struct hivei_handover *handover;
    struct hivei_upkeep *upkeep;
    void (*became_client)(hive_node *node);
} hivei_dht;

// -- Queries --

// A request to one peer. It frees itself after the final news.
typedef struct hivei_query {
    hivei_exchange exchange; // for a call, only its node, peer and timer are used
    hivei_call call;
    hivei_list item;
    bool by_call;
    void *owner; // NULL if nobody waits for it
    void (*notify)(void *owner, const hivei_peer *peer, hivei_news news, hive_bytes reply);
} hivei_query;

static void hivei_query_free(hivei_query *query) {
    hive_node *node = query->exchange.node;
    node->dht->orphaned_calls -= query->by_call && !query->owner;
    hivei_exchange_stop(&query->exchange);
    hivei_call_cancel(&query->call);
    hivei_list_remove(&query->item);
    hivei_peer_release(node, query->exchange.peer);
    hivei_release(&node->allocator, query);
}

// Stops the news, and clears `*slot`, which may be NULL already. The query goes on, so that a slow
// peer still gets its records and a dead one is still found out.
static void hivei_query_abandon(hivei_query **slot) {
    hivei_query *query = *slot;
    *slot = NULL;
    if (query) {
        hivei_dht *dht = query->exchange.node->dht;
        query->owner = NULL;
        if (query->by_call && ++dht->orphaned_calls > HIVEI_QUERY_ORPHANED_CALLS) {
            hivei_query_free(query);
        }
    }
}

// On final news, the owner must drop its pointer to the query first.
static void hivei_query_report(hivei_exchange *exchange, hivei_news news, hive_bytes reply) {
    hivei_query *query = HIVEI_OWNER(exchange, hivei_query, exchange);
    if (query->owner) {
        query->notify(query->owner, exchange->peer, news, reply);
    }
    if (news >= HIVEI_LOST) {
        hivei_query_free(query);
    }
}

static void hivei_query_called(hivei_call *call, const hive_error *failure, hive_bytes reply) {
    hivei_query *query = HIVEI_OWNER(call, hivei_query, call);
    if (failure) {
        hivei_log(query->exchange.node, HIVE_LOG_DEBUG, "records: %s", failure->message);
    }
    hivei_query_report(&query->exchange, failure ? HIVEI_LOST : HIVEI_ANSWERED, reply);
}

typedef enum {
    HIVEI_QUERY_READS,
    HIVEI_QUERY_WRITES,
    HIVEI_QUERY_CALLS
} hivei_query_way;

static void hivei_query_ping(hive_node *node, const hivei_contact *contact, hivei_query_way way);

// A slow link makes a call late, but only a peer that ignores pings too is silent.
static void hivei_query_call_expired(hivei_timer *timer) {
    hivei_exchange *exchange = HIVEI_OWNER(timer, hivei_exchange, timer);
    const hivei_peer *peer = exchange->peer;
    if (peer->failures > 0) {
        hivei_query_report(exchange, HIVEI_SILENT, hivei_bytes(NULL, 0));
        return;
    }
    if (!hivei_list_linked(&peer->exchanges)) {
        hivei_contact contact = {peer->id, exchange->hint};
        hivei_query_ping(exchange->node, &contact, HIVEI_QUERY_READS);
    }
    hivei_timer_start(&exchange->node->patience, timer, HIVEI_QUERY_CALL_CHECK,
                      hivei_query_call_expired);
    if (exchange->timeouts++ == 0) {
        hivei_query_report(exchange, HIVEI_LATE, hivei_bytes(NULL, 0));
    }
}

static bool hivei_query_call(hive_node *node, hivei_query *query, hive_bytes message) {
    const hivei_peer *peer = query->exchange.peer;
    hivei_contact contact = {peer->id, peer->address};
    hivei_timer_start(&node->patience, &query->exchange.timer,
                      HIVEI_QUERY_CALL_LATENESS * hivei_peer_timeout(node, peer),
                      hivei_query_call_expired);
    return hivei_call_start(node, &query->call, &contact, HIVEI_DHT_METHOD, message,
                            HIVEI_QUERY_CALL_TIMEOUT, hivei_query_called);
}

// Copies the message. `owner` may be NULL, unless it is a call. NULL if it could not start.
static hivei_query *hivei_query_start(hive_node *node, const hivei_contact *contact,
                                      hivei_query_way way, hive_bytes message, void *owner,
                                      void (*notify)(void *, const hivei_peer *, hivei_news,
                                                     hive_bytes)) {
    bool by_call = way == HIVEI_QUERY_CALLS;
    size_t size = sizeof(hivei_query) + (by_call ? 0 : message.size);
    hivei_query *query = (hivei_query *)hivei_allocate(&node->allocator, 1, size);
    hivei_peer *peer = query ? hivei_peer_obtain(node, contact) : NULL;
    if (!peer) {
        hivei_release(&node->allocator, query);
        return NULL;
    }
    hivei_list_append(&node->dht->queries, &query->item);
    query->by_call = by_call;
    query->owner = owner;
    query->notify = notify;
    query->exchange.node = node;
    query->exchange.peer = peer;
    query->exchange.hint = contact->address;
    if (!by_call) {
        hivei_copy(query + 1, message.data, message.size);
        query->exchange.message = hivei_bytes(query + 1, message.size);
        query->exchange.writes = way == HIVEI_QUERY_WRITES;
        query->exchange.notify = hivei_query_report;
        hivei_exchange_start(node, &query->exchange);
    } else if (!hivei_query_call(node, query, message)) {
        hivei_query_free(query);
        return NULL;
    }
    return query;
}

static void hivei_query_ping(hive_node *node, const hivei_contact *contact, hivei_query_way way) {
    hivei_query_start(node, contact, way, hivei_bytes(NULL, 0), NULL, NULL);
}

// -- The table --

static uint64_t hivei_position(const uint8_t bytes[32]) {
    return __builtin_bswap64(hivei_load64(bytes));
}

static hivei_contact hivei_peer_contact(const hivei_peer *peer) {
    hivei_contact contact = {peer->id, peer->announced};
    return contact;
}

static hivei_route *hivei_routes(const hivei_dht *dht, size_t *count) {
    *count = dht->routes.size / sizeof(hivei_route);
    return (hivei_route *)(void *)dht->routes.data;
}

static int hivei_routing_bucket(const hivei_dht *dht, uint64_t position) {
    return __builtin_clzll((position ^ dht->position) | 1);
}

// Fills `nearest` with up to `most` routes, the nearest to `target` first.
static size_t hivei_routing_nearest(const hivei_dht *dht, uint64_t target, bool silent_too,
                                    const hivei_route **nearest, size_t most) {
    size_t count = 0;
    size_t found = 0;
    const hivei_route *routes = hivei_routes(dht, &count);
    for (size_t i = 0; i < count; i++) {
        uint64_t distance = routes[i].position ^ target;
        if ((found == most && distance >= (nearest[most - 1]->position ^ target)) ||
            (!silent_too && routes[i].peer->failures > 0)) {
            continue;
        }
        size_t at = found < most ? found++ : most - 1;
        for (; at > 0 && distance < (nearest[at - 1]->position ^ target); at--) {
            nearest[at] = nearest[at - 1];
        }
        nearest[at] = &routes[i];
    }
    return found;
}

// The nodes that should hold a key, as far as the table knows.
typedef struct {
    const hivei_route *routes[HIVEI_REPLICAS];
    size_t count;
    bool has_self;
    uint64_t radius; // the distance of the farthest, or the greatest there is if there are few
} hivei_replica_set;

static hivei_replica_set hivei_routing_replicas(const hive_node *node, const hivei_digest *key) {
    hivei_replica_set set;
    uint64_t target = hivei_position(key->bytes);
    uint64_t own = node->dht->position ^ target;
    set.count = hivei_routing_nearest(node->dht, target, false, set.routes, HIVEI_REPLICAS);
    set.radius = UINT64_MAX;
    set.has_self = !node->client;
    if (set.count == HIVEI_REPLICAS) {
        set.radius = set.routes[set.count - 1]->position ^ target;
        set.has_self = set.has_self && own < set.radius;
        if (set.has_self) {
            set.count--;
            set.radius = HIVEI_MAX(own, set.routes[set.count - 1]->position ^ target);
        }
    }
    return set;
}

static hivei_route *hivei_routing_find(const hivei_dht *dht, const hivei_peer *peer) {
    size_t count = 0;
    hivei_route *routes = hivei_routes(dht, &count);
    for (size_t i = 0; i < count; i++) {
        if (routes[i].peer == peer) {
            return &routes[i];
        }
    }
    return NULL;
}

// How many live peers a bucket has. `*spare` is the one that must leave for another to enter.
static size_t hivei_routing_survey(const hivei_dht *dht, int bucket, hivei_route **spare) {
    size_t count = 0;
    size_t members = 0;
    size_t live = 0;
    hivei_route *routes = hivei_routes(dht, &count);
    hivei_route *worst = NULL;
    for (size_t i = 0; i < count; i++) {
        if (hivei_routing_bucket(dht, routes[i].position) == bucket) {
            members++;
            live += routes[i].peer->failures == 0;
            if (!worst || routes[i].peer->failures > worst->peer->failures) {
                worst = &routes[i];
            }
        }
    }
    *spare = members >= HIVEI_ROUTING_BUCKET ? worst : NULL;
    return live;
}

static bool hivei_routing_has_room(const hivei_dht *dht, const hivei_peer *peer,
                                   hivei_route **spare) {
    int bucket = hivei_routing_bucket(dht, hivei_position(peer->id.bytes));
    return hivei_routing_survey(dht, bucket, spare) < HIVEI_ROUTING_BUCKET;
}

static void hivei_routing_remove(hive_node *node, hivei_route *route) {
    size_t count = 0;
    hivei_peer *peer = route->peer;
    hivei_route *routes = hivei_routes(node->dht, &count);
    *route = routes[count - 1];
    node->dht->routes.size -= sizeof *route;
    hivei_peer_release(node, peer);
}

static hivei_route *hivei_routing_add(hive_node *node, hivei_peer *peer) {
    hivei_dht *dht = node->dht;
    hivei_route *spare = NULL;
    if (!hivei_routing_has_room(dht, peer, &spare)) {
        return NULL;
    }
    if (spare) {
        hivei_routing_remove(node, spare);
    }
    hivei_route route = {hivei_position(peer->id.bytes), peer, 0};
    if (!hivei_buffer_append(&node->allocator, &dht->routes, &route, sizeof route)) {
        return NULL;
    }
    hivei_peer_hold(node, peer);
    return hivei_routing_find(dht, peer);
}

// -- What the datagram section reports --

static bool hivei_routing_wants(hive_node *node, const hivei_peer *peer) {
    hivei_route *spare = NULL;
    return hivei_routing_find(node->dht, peer) || hivei_routing_has_room(node->dht, peer, &spare);
}

static void hivei_routing_heard(hive_node *node, hivei_peer *peer, bool anew, bool introduce) {
    hivei_dht *dht = node->dht;
    hivei_route *route = hivei_routing_find(dht, peer);
    if (introduce) {
        hivei_contact contact = {peer->id, peer->address};
        hivei_query_ping(node, &contact, HIVEI_QUERY_WRITES);
    }
    if (peer->announced.port == 0) {
        if (route) {
            hivei_routing_remove(node, route);
            dht->unsettled(node);
        }
    } else if (!route || anew) {
        route = route ? route : hivei_routing_add(node, peer);
        if (route) {
            route->since = node->clock.now;
            dht->changed_at = node->clock.now;
            dht->unsettled(node);
        }
    }
}

// Returns whether a live peer of the table has just turned silent.
static bool hivei_routing_failed(hive_node *node, const hivei_peer *peer) {
    hivei_route *route = hivei_routing_find(node->dht, peer);
    if (route && peer->failures >= HIVEI_ROUTING_FAILURES) {
        hivei_routing_remove(node, route);
        return false;
    }
    return route && peer->failures == 1;
}

static void hivei_routing_close(hive_node *node) {
    HIVEI_EACH (query, &node->dht->queries, hivei_query, item) {
        hivei_query_free(query);
    }
    size_t count = 0;
    hivei_route *routes = hivei_routes(node->dht, &count);
    for (size_t i = 0; i < count; i++) {
        hivei_peer_release(node, routes[i].peer);
    }
    hivei_buffer_free(&node->allocator, &node->dht->routes);
}

// -- Public --

// For the fields of the public structs, which all have 64 bytes.
static void hivei_copy_address_text(char out[64], const hivei_address *address) {
    snprintf(out, 64, "%.63s", address->port ? hivei_address_text(address).text : "");
}

size_t hive_dht_peers(const hive_node *node, hive_peer *peers, size_t capacity) {
    size_t count = 0;
    hivei_lock(node);
    const hivei_route *routes = hivei_routes(node->dht, &count);
    for (size_t i = 0; i < count && i < capacity; i++) {
        const hivei_peer *peer = routes[i].peer;
        peers[i].id = peer->id;
        hivei_copy_address_text(peers[i].address, &peer->announced);
        peers[i].round_trip_us = peer->round_trip;
        peers[i].silent = peer->failures > 0;
    }
    hivei_unlock(node);
    return count;
}

hive_dht_counters hive_dht_stats(const hive_node *node) {
    hivei_lock(node);
    const hivei_store *store = &node->dht->store;
    hive_dht_counters counters = {store->record_count,        store->bytes,   node->datagrams->sent,
                                  node->datagrams->over_rate, store->invalid, store->over_quota,
                                  node->dht->against_schema};
    hivei_unlock(node);
    return counters;
}

// >>answers: the messages of the DHT, and what a node answers to them
//
// A node keeps no state between messages. One that doesn't fit a datagram goes by call.
//
//   FIND   [0, key, with records]
//       -> [[[id, address]...], records held, their fingerprint, [record...] or nil]
//          The contacts are the nearest live ones. Records come only if all of them fit.
//   STORE  [1, key, errand, [record...]]
//       -> [[[verdict, detail]...]], one for each record. The detail is a proof for OUTRANKED, and
//          otherwise the limit that was met, or 0. It needs a proved address.
//   FETCH  [2, key, cursor]
//       -> [next cursor or 0, [record...]], by call. The first cursor is 0.

#define HIVEI_PAGE_BYTES (256 * HIVEI_KIB)
#define HIVEI_HELD_CALL_BYTES (32 * HIVEI_MIB) // of all the calls that wait for their turn
// A writer's lookup may have ended this long before its records arrive, and missed a newcomer.
#define HIVEI_ANSWER_RACE (2 * HIVEI_SECOND)

enum {
    HIVEI_STORE_RECORDS = 16, // in one STORE, so that verifying it takes under a millisecond
    HIVEI_STORE_DATAGRAM_RECORDS = 6, // so that the proofs fit in the reply
    HIVEI_VERDICT_BYTES = 160,
    HIVEI_MESSAGE_HEAD_BYTES = 64 // enough for all but the records of a STORE or a page
};

typedef enum {
    HIVEI_MESSAGE_FIND = 0,
    HIVEI_MESSAGE_STORE = 1,
    HIVEI_MESSAGE_FETCH = 2
} hivei_message_kind;

typedef enum {
    HIVEI_ERRAND_PUT = 0,
    HIVEI_ERRAND_HANDOVER = 1,
    HIVEI_ERRAND_HANDOVER_END = 2
} hivei_errand;

// -- Asking --

static void hivei_message_begin(hive_writer *writer, hivei_message_kind kind,
                                const hivei_digest *key) {
    hive_write_array(writer, kind == HIVEI_MESSAGE_STORE ? 4 : 3);
    hive_write_uint(writer, kind);
    hive_write_binary(writer, key, sizeof *key);
}

static hive_bytes hivei_message_find(uint8_t buffer[HIVEI_MESSAGE_HEAD_BYTES],
                                     const hivei_digest *key, bool with_records) {
    hive_writer writer = hive_writer_make(buffer, HIVEI_MESSAGE_HEAD_BYTES);
    hivei_message_begin(&writer, HIVEI_MESSAGE_FIND, key);
    hive_write_bool(&writer, with_records);
    return hivei_written(&writer);
}

// A writer over new memory for a message with `record_bytes` of records. `data` is NULL if there is
// none, and is the caller's to release.
static hive_writer hivei_message_allocate(const hive_node *node, size_t record_bytes) {
    size_t capacity = HIVEI_MESSAGE_HEAD_BYTES + record_bytes;
    void *memory = hivei_allocate_raw(&node->allocator, capacity);
    return hive_writer_make(memory, memory ? capacity : 0);
}

static hivei_query_way hivei_message_store_way(hive_bytes message, size_t record_count) {
    bool fits = message.size <= HIVEI_DATAGRAM_MESSAGE_BYTES &&
                record_count <= HIVEI_STORE_DATAGRAM_RECORDS;
    return fits ? HIVEI_QUERY_WRITES : HIVEI_QUERY_CALLS;
}

// The reply to a FIND.
typedef struct {
    hivei_contact contacts[HIVEI_REPLICAS];
    size_t contact_count;
    uint64_t record_count;
    uint64_t fingerprint;
    hive_bytes records; // an array, or empty
} hivei_finding;

static bool hivei_finding_read(hive_bytes reply, hivei_finding *finding) {
    hive_reader reader = hive_reader_make(reply.data, reply.size);
    hivei_read_fields(&reader, 4);
    size_t count = hive_read_array(&reader);
    finding->contact_count = HIVEI_MIN(count, (size_t)HIVEI_REPLICAS);
    for (size_t i = 0; i < finding->contact_count; i++) {
        size_t extra = hivei_read_fields(&reader, 2);
        hivei_read_exact(&reader, &finding->contacts[i].id, sizeof(hive_id));
        hivei_read_address(&reader, &finding->contacts[i].address);
        hivei_skip_fields(&reader, extra);
    }
    hivei_skip_fields(&reader, count - finding->contact_count);
    finding->record_count = hive_read_uint(&reader);
    finding->fingerprint = hive_read_uint(&reader);
    bool has_records = hive_read_type(&reader) == HIVE_TYPE_ARRAY;
    finding->records = hive_read_raw(&reader);
    finding->records.size = has_records ? finding->records.size : 0;
    return reader.status == HIVE_OK;
}

// -- Answering --

static void hivei_answer_contacts(const hive_node *node, const hivei_peer *asker,
                                  const hivei_digest *key, hive_writer *reply) {
    const hivei_route *nearest[HIVEI_REPLICAS + 1];
    size_t found = hivei_routing_nearest(node->dht, hivei_position(key->bytes), false, nearest,
                                         HIVEI_COUNT(nearest));
    size_t count = 0;
    for (size_t i = 0; i < found && count < HIVEI_REPLICAS; i++) {
        if (nearest[i]->peer != asker) {
            nearest[count++] = nearest[i];
        }
    }
    hive_write_array(reply, count);
    for (size_t i = 0; i < count; i++) {
        hive_write_array(reply, 2);
        hive_write_binary(reply, &nearest[i]->peer->id, sizeof(hive_id));
        hivei_write_address(reply, &nearest[i]->peer->announced);
    }
}

static void hivei_answer_find(const hive_node *node, const hivei_peer *asker,
                              const hivei_digest *key, bool with_records, hive_writer *reply) {
    const hivei_stock *stock = hivei_store_find(&node->dht->store, key);
    hive_write_array(reply, 4);
    hivei_answer_contacts(node, asker, key, reply);
    hive_write_uint(reply, stock ? hivei_shelf_count(&stock->shelf) : 0);
    hive_write_uint(reply, stock ? stock->shelf.fingerprint : 0);
    size_t room = reply->capacity - reply->size - 1;
    hivei_page page = hivei_store_page(with_records ? stock : NULL, 0, room, 15);
    if (page.count > 0 && page.next == 0) {
        hivei_store_write_page(reply, &page);
    } else {
        hive_write_nil(reply);
    }
}

static void hivei_answer_verdict(const hivei_store *store, const hivei_digest *key,
                                 const hivei_record *record, hivei_verdict verdict,
                                 hive_writer *reply) {
    hive_write_array(reply, 2);
    hive_write_uint(reply, verdict);
    if (verdict == HIVEI_VERDICT_OUTRANKED) {
        hivei_record_write_proof(reply, &hivei_store_held(store, key, record)->record);
    } else {
        hive_write_uint(reply, verdict == HIVEI_VERDICT_STORE_FULL    ? store->quota
                               : verdict == HIVEI_VERDICT_WRITER_FULL ? store->writer_quota
                               : verdict == HIVEI_VERDICT_KEY_FULL    ? HIVE_MAX_SUBKEYS
                                                                      : 0);
    }
}

// Notes which replicas may lack what a STORE brought. A writer sends to all that it found, so only
// recent arrivals may. A hand-over came from one node's view, so any may.
static void hivei_answer_note_change(hive_node *node, hivei_stock *stock, bool is_new, bool changed,
                                     hivei_errand errand) {
    hivei_dht *dht = node->dht;
    if (is_new) {
        stock->synced_at = node->clock.now;
        stock->radius = hivei_routing_replicas(node, &stock->key).radius;
    }
    if (changed) {
        stock->displaced = false;
        stock->unshared = stock->unshared || errand != HIVEI_ERRAND_PUT;
    }
    int64_t raced = node->clock.now - HIVEI_ANSWER_RACE;
    if (errand == HIVEI_ERRAND_HANDOVER_END && stock->unshared) {
        stock->unshared = false;
        stock->synced_at = INT64_MIN;
        dht->unsettled(node);
    } else if (errand == HIVEI_ERRAND_PUT && changed && dht->changed_at >= raced) {
        stock->synced_at = HIVEI_MIN(stock->synced_at, raced);
        dht->unsettled(node);
    }
}

// `reader` is at the errand. `is_own`: this node has just signed the records.
static void hivei_answer_store(hive_node *node, const hivei_digest *key, hive_reader *reader,
                               bool is_own, hive_writer *reply) {
    hivei_store *store = &node->dht->store;
    hivei_errand errand = (hivei_errand)hivei_read_bounded(reader, HIVEI_ERRAND_HANDOVER_END);
    size_t count = hive_read_array(reader);
    if (reader->status != HIVE_OK || count > HIVEI_STORE_RECORDS) {
        return;
    }
    bool is_new = !hivei_store_find(store, key);
    uint64_t sequence = store->sequence;
    hive_write_array(reply, 1);
    hive_write_array(reply, count);
    for (size_t i = 0; i < count; i++) {
        hivei_record record;
        hivei_verdict verdict = HIVEI_VERDICT_UNABLE;
        if (!hivei_record_read(reader, &record, node->clock.now)) {
            store->invalid++;
            verdict = HIVEI_VERDICT_INVALID;
        } else if (!node->client) {
            verdict = hivei_store_offer(store, key, &record, is_own);
        }
        hivei_answer_verdict(store, key, &record, verdict, reply);
    }
    hivei_stock *stock = hivei_store_find(store, key);
    if (stock) {
        hivei_answer_note_change(node, stock, is_new, store->sequence != sequence, errand);
    }
}

// Reads up to the first field of the kind's own, and returns the kind.
static uint64_t hivei_message_open(hive_reader *reader, hive_bytes message, hivei_digest *key) {
    *reader = hive_reader_make(message.data, message.size);
    hivei_read_fields(reader, 3);
    uint64_t kind = hive_read_uint(reader);
    hivei_read_exact(reader, key, sizeof *key);
    return reader->status == HIVE_OK ? kind : UINT64_MAX;
}

// A message that makes no sense gets an empty reply.
static int hivei_answer_datagram(hive_node *node, hivei_peer *peer, bool proved, hive_bytes message,
                                 hive_writer *reply) {
    hive_reader reader;
    hivei_digest key;
    uint64_t kind = hivei_message_open(&reader, message, &key);
    uint64_t invalid = node->dht->store.invalid;
    if (kind == HIVEI_MESSAGE_FIND) {
        hivei_answer_find(node, peer, &key, hive_read_bool(&reader), reply);
    } else if (kind == HIVEI_MESSAGE_STORE && proved) {
        hivei_answer_store(node, &key, &reader, false, reply);
    }
    return (int)(node->dht->store.invalid - invalid);
}

typedef struct {
    uint8_t bytes[HIVEI_MESSAGE_HEAD_BYTES + HIVEI_STORE_RECORDS * HIVEI_VERDICT_BYTES];
} hivei_verdicts;

// Answers a whole STORE message into `verdicts`.
static hive_bytes hivei_answer_store_message(hive_node *node, hive_bytes message, bool is_own,
                                             hivei_verdicts *verdicts) {
    hive_reader reader;
    hivei_digest key;
    hive_writer reply = hive_writer_make(verdicts->bytes, sizeof verdicts->bytes);
    hivei_message_open(&reader, message, &key);
    hivei_answer_store(node, &key, &reader, is_own, &reply);
    return hivei_written(&reply);
}

// The reply to a FETCH, as from hivei_message_allocate.
static hive_writer hivei_answer_fetch(const hive_node *node, const hivei_digest *key,
                                      uint64_t cursor) {
    const hivei_stock *stock = hivei_store_find(&node->dht->store, key);
    hivei_page page = hivei_store_page(stock, cursor, HIVEI_PAGE_BYTES, SIZE_MAX);
    hive_writer reply = hivei_message_allocate(node, page.bytes);
    hive_write_array(&reply, 2);
    hive_write_uint(&reply, page.next);
    hivei_store_write_page(&reply, &page);
    return reply;
}

// -- Calls --
// Each takes up to a millisecond, and many can arrive together, so they are answered one a pass.

typedef struct {
    hivei_list item;
    hive_node *node;
    hivei_channel *channel;
    size_t size; // of the message that follows
} hivei_held_call;

static void hivei_held_call_free(hivei_held_call *held) {
    held->node->dht->held_call_bytes -= sizeof *held + held->size;
    hivei_list_remove(&held->item);
    hivei_release(&held->node->allocator, held);
}

static void hivei_answer_call(hive_node *node, hivei_channel *channel, hive_bytes message) {
    hive_reader reader;
    hivei_digest key;
    uint64_t kind = hivei_message_open(&reader, message, &key);
    if (kind == HIVEI_MESSAGE_STORE) {
        hivei_verdicts verdicts;
        hivei_call_reply(channel, hivei_answer_store_message(node, message, false, &verdicts));
    } else if (kind == HIVEI_MESSAGE_FETCH) {
        hive_writer reply = hivei_answer_fetch(node, &key, hive_read_uint(&reader));
        if (reply.data) {
            hivei_call_reply(channel, hivei_written(&reply));
        } else {
            hivei_call_refuse(channel, HIVE_E_MEMORY, "out of memory");
        }
        hivei_release(&node->allocator, reply.data);
    } else {
        hivei_call_refuse(channel, HIVE_E_FORMAT, "that is no message of the DHT");
    }
}

static void hivei_answer_next_call(hivei_task *task) {
    hivei_dht *dht = HIVEI_OWNER(task, hivei_dht, held_call_task);
    hivei_held_call *held = HIVEI_FIRST(&dht->held_calls, hivei_held_call, item);
    if (!held) {
        return;
    }
    hive_node *node = held->node;
    hivei_answer_call(node, held->channel, hivei_bytes(held + 1, held->size));
    hivei_held_call_free(held);
    if (hivei_list_linked(&dht->held_calls)) {
        hivei_task_queue(&node->slices, task, hivei_answer_next_call);
    }
}

static void hivei_answer_caller_left(hivei_channel *channel, const hive_error *failure,
                                     hive_bytes last) {
    (void)failure;
    (void)last;
    hivei_held_call_free((hivei_held_call *)channel->owner);
}

static void hivei_answer_hold_call(hivei_method *method, hivei_channel *channel,
                                   hive_bytes message) {
    static const hivei_channel_handler handler = {NULL, hivei_answer_caller_left, NULL, NULL, NULL};
    hivei_dht *dht = HIVEI_OWNER(method, hivei_dht, method);
    hive_node *node = dht->store.node;
    if (message.size > HIVEI_MESSAGE_HEAD_BYTES + HIVEI_PAGE_BYTES) {
        hivei_call_refuse(channel, HIVE_E_LIMIT, "records come in pages of at most %zu bytes",
                          HIVEI_PAGE_BYTES);
        return;
    }
    size_t bytes = sizeof(hivei_held_call) + message.size;
    if (dht->held_call_bytes + bytes > HIVEI_HELD_CALL_BYTES) {
        hivei_call_refuse(channel, HIVE_E_LIMIT,
                          "its limit of %zu bytes of waiting calls is reached",
                          HIVEI_HELD_CALL_BYTES);
        return;
    }
    hivei_held_call *held = (hivei_held_call *)hivei_allocate(&node->allocator, 1, bytes);
    if (!held) {
        hivei_call_refuse(channel, HIVE_E_MEMORY, "out of memory");
        return;
    }
    dht->held_call_bytes += bytes;
    held->node = node;
    held->channel = channel;
    held->size = message.size;
    hivei_copy(held + 1, message.data, message.size);
    hivei_list_append(&dht->held_calls, &held->item);
    hivei_call_hold(channel, &handler, held);
    hivei_task_queue(&node->slices, &dht->held_call_task, hivei_answer_next_call);
}

static void hivei_answers_close(hive_node *node) {
    hivei_list_remove(&node->dht->method.item);
    hivei_task_cancel(&node->dht->held_call_task);
    HIVEI_EACH (held, &node->dht->held_calls, hivei_held_call, item) {
        hivei_call_refuse(held->channel, HIVE_E_CLOSED, "the node is closing");
        hivei_held_call_free(held);
    }
}

// >>lookup: walks towards a key with FIND, until the nearest nodes have answered
//
// A candidate is fresh, and then goes through the states of hivei_news. One that is late gives its
// place to the next. The walk ends without it once as many of the nearest have answered as are
// late, so a dead peer costs one timeout. One that had failed before costs no wait at all.

enum {
    HIVEI_LOOKUP_CANDIDATES = 40,
    HIVEI_LOOKUP_PARALLEL = 3, // while the nearest candidate has yet to answer
    HIVEI_LOOKUP_QUERIES = 256
};

typedef struct {
    uint64_t distance;
    hivei_query *query;
    hivei_contact contact;
    bool fresh;
    bool suspect;
    hivei_news state;
} hivei_candidate;

// Set the first six fields. Neither callback may free the lookup, but either may stop it.
typedef struct hivei_lookup {
    hive_node *node;
    hivei_digest key;
    bool with_records;
    bool unsatisfied; // nothing has been found, so silent peers are worth a longer wait
    void (*found)(struct hivei_lookup *lookup, const hivei_contact *from,
                  const hivei_finding *finding);
    void (*done)(struct hivei_lookup *lookup);

    bool running;
    bool directed; // at one peer first, which is asked whatever its past
    bool out_of_memory;
    int queries;
    int replies;
    size_t count;
    hivei_candidate candidates[HIVEI_LOOKUP_CANDIDATES]; // the nearest first; this node may be one
} hivei_lookup;

static bool hivei_lookup_is_self(const hivei_lookup *lookup, const hivei_candidate *candidate) {
    return hivei_id_equal(&candidate->contact.id, &lookup->node->identity.id);
}

static hivei_candidate *hivei_lookup_find(hivei_lookup *lookup, const hive_id *id) {
    for (size_t i = 0; i < lookup->count; i++) {
        if (hivei_id_equal(&lookup->candidates[i].contact.id, id)) {
            return &lookup->candidates[i];
        }
    }
    return NULL;
}

// NULL if it is too far to matter.
static hivei_candidate *hivei_lookup_insert(hivei_lookup *lookup, const hivei_contact *contact) {
    hivei_candidate *candidates = lookup->candidates;
    uint64_t distance = hivei_position(contact->id.bytes) ^ hivei_position(lookup->key.bytes);
    if (lookup->count == HIVEI_LOOKUP_CANDIDATES) {
        if (distance >= candidates[lookup->count - 1].distance) {
            return NULL;
        }
        hivei_query_abandon(&candidates[--lookup->count].query);
    }
    size_t at = lookup->count++;
    for (; at > 0 && distance < candidates[at - 1].distance; at--) {
        candidates[at] = candidates[at - 1];
    }
    hivei_candidate candidate = {distance, NULL, *contact, true, false, HIVEI_ASKED};
    candidates[at] = candidate;
    return &candidates[at];
}

static void hivei_lookup_consider(hivei_lookup *lookup, const hivei_contact *contact) {
    if (!hivei_id_equal(&contact->id, &lookup->node->identity.id) &&
        !hivei_lookup_find(lookup, &contact->id) && hivei_is_allowed(lookup->node, &contact->id)) {
        hivei_lookup_insert(lookup, contact);
    }
}

static void hivei_lookup_stop(hivei_lookup *lookup) {
    lookup->running = false;
    for (size_t i = 0; i < lookup->count; i++) {
        hivei_query_abandon(&lookup->candidates[i].query);
    }
}

static void hivei_lookup_step(hivei_lookup *lookup);

static void hivei_lookup_learn(hivei_lookup *lookup, const hivei_peer *peer,
                               const hivei_finding *finding) {
    hivei_contact from = hivei_peer_contact(peer);
    lookup->replies++;
    for (size_t i = 0; i < finding->contact_count; i++) {
        // Another machine's loopback is not this one's.
        const hivei_address *address = &finding->contacts[i].address;
        if (hivei_address_is_dialable(address) &&
            (!hivei_address_is_loopback(address) || hivei_address_is_loopback(&peer->address))) {
            hivei_lookup_consider(lookup, &finding->contacts[i]);
        }
    }
    if (lookup->found && from.address.port != 0) {
        lookup->found(lookup, &from, finding);
    }
}

static void hivei_lookup_notify(void *owner, const hivei_peer *peer, hivei_news news,
                                hive_bytes reply) {
    hivei_lookup *lookup = (hivei_lookup *)owner;
    hivei_candidate *candidate = hivei_lookup_find(lookup, &peer->id);
    hivei_finding finding;
    bool understood = news == HIVEI_ANSWERED && hivei_finding_read(reply, &finding);
    if (news >= HIVEI_LOST) {
        candidate->query = NULL;
        // A client may point the way, but it is no replica.
        news = understood && peer->announced.port != 0 ? HIVEI_ANSWERED : HIVEI_LOST;
    }
    candidate->state = HIVEI_MAX(candidate->state, news);
    if (understood) {
        hivei_lookup_learn(lookup, peer, &finding);
    }
    hivei_lookup_step(lookup);
}

// A suspect is asked only when its back-off has passed, unless there is nobody else.
static void hivei_lookup_ask(hivei_lookup *lookup, hivei_candidate *candidate) {
    hive_node *node = lookup->node;
    const hivei_peer *peer = hivei_peer_find(node, &candidate->contact.id);
    const hivei_route *any = NULL;
    candidate->fresh = false;
    candidate->suspect = peer && !(lookup->directed && lookup->queries == 0) &&
                         hivei_peer_is_suspect(peer, &candidate->contact.address);
    bool rests = candidate->suspect && node->clock.now < peer->retry_at &&
                 hivei_routing_nearest(node->dht, 0, false, &any, 1) > 0;
    // The table would have noticed its own peer's return. For any other, a peer's word is news.
    candidate->suspect = candidate->suspect && (rests || hivei_routing_find(node->dht, peer));
    if (!rests && lookup->queries++ < HIVEI_LOOKUP_QUERIES) {
        uint8_t buffer[HIVEI_MESSAGE_HEAD_BYTES];
        hive_bytes message = hivei_message_find(buffer, &lookup->key, lookup->with_records);
        candidate->query = hivei_query_start(node, &candidate->contact, HIVEI_QUERY_READS, message,
                                             lookup, hivei_lookup_notify);
        lookup->out_of_memory |= !candidate->query;
    }
    candidate->state = !candidate->query    ? HIVEI_LOST
                       : candidate->suspect ? HIVEI_SILENT
                                            : HIVEI_ASKED;
}

// Asks the nearest candidates that are due, and returns whether any of them has yet to answer.
static bool hivei_lookup_advance(hivei_lookup *lookup) {
    size_t places = 0;
    int waiting = 0;
    bool arrived = false;
    for (size_t i = 0; i < lookup->count && i < HIVEI_REPLICAS; i++) {
        arrived = arrived || hivei_lookup_is_self(lookup, &lookup->candidates[i]);
    }
    for (size_t i = 0; i < lookup->count && places < HIVEI_REPLICAS; i++) {
        hivei_candidate *candidate = &lookup->candidates[i];
        if (candidate->fresh && (arrived || waiting < HIVEI_LOOKUP_PARALLEL)) {
            hivei_lookup_ask(lookup, candidate);
        }
        arrived = arrived || (places == 0 && candidate->state == HIVEI_ANSWERED);
        waiting += candidate->state == HIVEI_ASKED;
        places += candidate->state == HIVEI_ASKED || candidate->state == HIVEI_ANSWERED;
    }
    return waiting > 0;
}

// Whether the nearest peers that are overdue outnumber those that have answered. This node makes up
// for one that is silent, unless it is too new to have been handed its records.
static bool hivei_lookup_is_thin(const hivei_lookup *lookup) {
    const hive_node *node = lookup->node;
    int states[HIVEI_ANSWERED + 1] = HIVEI_ZERO;
    int counted = 0;
    bool any_answer = false;
    bool any_hope = false;
    for (size_t i = 0; i < lookup->count; i++) {
        const hivei_candidate *candidate = &lookup->candidates[i];
        any_answer = any_answer || candidate->state == HIVEI_ANSWERED;
        any_hope = any_hope || candidate->query;
        bool ignored = candidate->suspect && candidate->state == HIVEI_SILENT;
        if (ignored || candidate->state == HIVEI_LOST || counted++ >= HIVEI_REPLICAS) {
            continue;
        }
        if (!hivei_lookup_is_self(lookup, candidate)) {
            states[candidate->state]++;
        } else if (node->clock.now - node->dht->joined_at > HIVEI_ANSWER_RACE) {
            states[HIVEI_SILENT]--;
        }
    }
    int silent = lookup->unsatisfied ? HIVEI_MAX(states[HIVEI_SILENT], 0) : 0;
    return states[HIVEI_LATE] + silent > states[HIVEI_ANSWERED] || (any_hope && !any_answer);
}

static void hivei_lookup_step(hivei_lookup *lookup) {
    if (lookup->running && !hivei_lookup_advance(lookup) && !hivei_lookup_is_thin(lookup)) {
        hivei_lookup_stop(lookup);
        lookup->done(lookup);
    }
}

// Starts from the table, or from `only`. It may be done before this returns.
static void hivei_lookup_start(hivei_lookup *lookup, const hivei_contact *only) {
    hive_node *node = lookup->node;
    lookup->running = true;
    lookup->directed = only != NULL;
    lookup->queries = 0;
    lookup->replies = 0;
    lookup->count = 0;
    if (!node->client) {
        hivei_contact self = {node->identity.id, node->address};
        hivei_candidate *candidate = hivei_lookup_insert(lookup, &self);
        candidate->fresh = false;
        candidate->state = HIVEI_ANSWERED;
    }
    // The second round makes sure of live ones, where the nearest are all silent.
    for (int round = 0; round < 2 && !only; round++) {
        const hivei_route *nearest[2 * HIVEI_REPLICAS];
        size_t count = hivei_routing_nearest(node->dht, hivei_position(lookup->key.bytes),
                                             round == 0, nearest, HIVEI_COUNT(nearest));
        for (size_t i = 0; i < count; i++) {
            hivei_contact contact = hivei_peer_contact(nearest[i]->peer);
            hivei_lookup_consider(lookup, &contact);
        }
    }
    if (only) {
        hivei_lookup_consider(lookup, only);
    }
    hivei_lookup_step(lookup);
}

static bool hivei_lookup_has_answer(const hivei_lookup *lookup) {
    for (size_t i = 0; i < lookup->count; i++) {
        if (lookup->candidates[i].state == HIVEI_ANSWERED) {
            return true;
        }
    }
    return false;
}

// >>batches: runs the keys of puts and gets as jobs, a few at a time
//
// A batch is an op over many items. A job is a lookup and what follows, for a run of items under
// one key. The library's own batches go first. The user's gets take turns with each other and with
// the oldest put, so no put overtakes another. A job's heavy work runs in slices.

#define HIVEI_JOB_RETRY_DELAY (250 * HIVEI_MILLISECOND)

enum {
    HIVEI_MAX_JOBS = 20,      // so that their replies fit in the socket's buffer
    HIVEI_MAX_USER_JOBS = 16, // so that a bulk op can't hold up announcements
    HIVEI_JOBS_PER_SLICE = 2, // each may have to agree on keys with 8 peers
    HIVEI_MAX_BATCH = 1 << 20
};

typedef struct hivei_batch hivei_batch;
typedef struct hivei_job hivei_job;

typedef struct {
    size_t size; // of a struct that begins with a hivei_job
    // How many items from `next` on make the next job; 0 if it must wait for one that is running.
    size_t (*plan)(const hivei_batch *batch);
    void (*begin)(hivei_job *job);   // sets the key and the lookup's options
    void (*advance)(hivei_job *job); // a slice, after each wake and after the lookup
    void (*cleanup)(hivei_job *job); // may be NULL
} hivei_job_kind;

struct hivei_batch {
    hive_op op;
    const hivei_job_kind *job_kind;
    hivei_list item;
    bool internal; // goes first, and knows no schemas
    bool writes;
    size_t count;
    size_t next;
    size_t finished;
    int64_t progress_at; // by the patience clock
    hive_error failure;  // the first
};

struct hivei_job {
    hivei_list item;
    hivei_batch *batch;
    size_t first;
    size_t count;
    hivei_task task;
    hivei_timer retry_timer;
    hivei_lookup lookup;
};

static void hivei_job_run(hivei_task *task) {
    hivei_job *job = HIVEI_OWNER(task, hivei_job, task);
    if (job->lookup.out_of_memory) {
        hivei_op_fail_memory(&job->batch->op);
    } else if (!hivei_timer_running(&job->retry_timer)) {
        job->batch->job_kind->advance(job);
    }
}

static void hivei_job_wake(hivei_job *job) {
    hivei_task_queue(&job->lookup.node->slices, &job->task, hivei_job_run);
}

static void hivei_job_looked_up(hivei_lookup *lookup) {
    hivei_job_wake(HIVEI_OWNER(lookup, hivei_job, lookup));
}

static hivei_list *hivei_batches_waiting(hivei_dht *dht, bool internal, bool writes) {
    return &dht->waiting_batches[internal ? 2 : writes];
}

static void hivei_batch_queue(hivei_batch *batch) {
    hivei_list_append(hivei_batches_waiting(batch->op.node->dht, batch->internal, batch->writes),
                      &batch->item);
}

static void hivei_job_start(hivei_batch *batch, size_t count) {
    hive_node *node = batch->op.node;
    hivei_job *job = (hivei_job *)hivei_allocate(&node->allocator, 1, batch->job_kind->size);
    if (!job) {
        hivei_op_fail_memory(&batch->op);
        return;
    }
    hivei_list_append(&node->dht->jobs, &job->item);
    node->dht->job_count++;
    job->batch = batch;
    job->first = batch->next;
    job->count = count;
    job->lookup.node = node;
    job->lookup.done = hivei_job_looked_up;
    batch->progress_at = batch->next == 0 ? node->patience.now : batch->progress_at;
    batch->next += count;
    node->dht->puts_turn = batch->internal ? node->dht->puts_turn : !batch->writes;
    if (batch->next == batch->count) {
        hivei_list_remove(&batch->item);
    } else if (!batch->writes) {
        hivei_batch_queue(batch);
    }
    batch->job_kind->begin(job);
    hivei_lookup_start(&job->lookup, NULL);
}

// A batch that must wait holds up those behind it, which is what keeps puts to a slot in order.
static bool hivei_batches_start_next(hivei_dht *dht, bool internal, bool writes) {
    const hivei_list *waiting = hivei_batches_waiting(dht, internal, writes);
    hivei_batch *batch = HIVEI_FIRST(waiting, hivei_batch, item);
    bool has_room = dht->job_count < (internal ? HIVEI_MAX_JOBS : HIVEI_MAX_USER_JOBS);
    size_t count = batch && has_room ? batch->job_kind->plan(batch) : 0;
    if (count > 0) {
        hivei_job_start(batch, count);
    }
    return count > 0;
}

static void hivei_batches_pump(hivei_task *task) {
    hivei_dht *dht = HIVEI_OWNER(task, hivei_dht, job_task);
    for (int i = 0; i < HIVEI_JOBS_PER_SLICE; i++) {
        if (!hivei_batches_start_next(dht, true, false) &&
            !hivei_batches_start_next(dht, false, dht->puts_turn) &&
            !hivei_batches_start_next(dht, false, !dht->puts_turn)) {
            return;
        }
    }
    hivei_task_queue(&dht->store.node->slices, task, hivei_batches_pump);
}

static void hivei_batches_wake(hive_node *node) {
    hivei_defer(node, &node->dht->job_task, hivei_batches_pump);
}

static void hivei_job_free(hivei_job *job) {
    hive_node *node = job->lookup.node;
    hivei_lookup_stop(&job->lookup);
    if (job->batch->job_kind->cleanup) {
        job->batch->job_kind->cleanup(job);
    }
    hivei_task_cancel(&job->task);
    hivei_timer_stop(&job->retry_timer);
    hivei_list_remove(&job->item);
    node->dht->job_count--;
    hivei_release(&node->allocator, job);
    hivei_batches_wake(node);
}

// Frees the job. What went wrong, if anything, is in the batch's `failure`.
static void hivei_job_finish(hivei_job *job) {
    hivei_batch *batch = job->batch;
    batch->finished += job->count;
    batch->progress_at = batch->op.node->patience.now;
    hivei_job_free(job);
    if (batch->finished == batch->count && batch->failure.status != HIVE_OK) {
        hivei_op_fail(&batch->op, &batch->failure);
    } else if (batch->finished == batch->count) {
        hivei_op_succeed(&batch->op);
    }
}

// Where to write a job's failure: NULL, unless it is the batch's first.
static hive_error *hivei_job_failure(hivei_job *job) {
    return job->batch->failure.status == HIVE_OK ? &job->batch->failure : NULL;
}

static void hivei_job_retry_due(hivei_timer *timer) {
    hivei_lookup_start(&HIVEI_OWNER(timer, hivei_job, retry_timer)->lookup, NULL);
}

// Looks again, since the replicas may only be busy; or ends the op, which frees the job.
static void hivei_job_retry(hivei_job *job, const char *problem) {
    hive_node *node = job->lookup.node;
    if (node->patience.now - job->batch->progress_at < node->join_timeout) {
        hivei_timer_start(&node->patience, &job->retry_timer, HIVEI_JOB_RETRY_DELAY,
                          hivei_job_retry_due);
        return;
    }
    const hivei_contact *nearest = &job->lookup.candidates[0].contact;
    if (job->lookup.count == 0) {
        hivei_op_end(&job->batch->op, HIVE_E_UNREACHABLE,
                     "this node is a client and knows no peer that holds records; put the address "
                     "of one in `peers`");
    } else {
        hivei_op_end(&job->batch->op, HIVE_E_UNREACHABLE, "%s; the nearest is peer %s at %s",
                     problem, hivei_id_text(&nearest->id).text,
                     hivei_address_text(&nearest->address).text);
    }
}

// -- The op --

static void hivei_batch_start(hive_op *op) {
    hivei_batch *batch = (hivei_batch *)op;
    if (batch->count == 0) {
        hivei_op_succeed(op);
        return;
    }
    hivei_batch_queue(batch);
    hivei_batches_wake(op->node);
}

static void hivei_batch_stop(hive_op *op) {
    hivei_batch *batch = (hivei_batch *)op;
    hivei_list_remove(&batch->item);
    if (op->node->dht) {
        HIVEI_EACH (job, &op->node->dht->jobs, hivei_job, item) {
            if (job->batch == batch) {
                hivei_job_free(job);
            }
        }
        hivei_batches_wake(op->node);
    }
}

// Enough of a key for a message.
static hivei_text hivei_key_text(hive_bytes key) {
    hivei_text out;
    size_t shown = HIVEI_MIN(key.size, (size_t)48);
    snprintf(out.text, sizeof out.text, "\"%.*s%s\"", (int)shown,
             shown ? (const char *)key.data : "", shown < key.size ? "..." : "");
    return out;
}

static hive_status hivei_key_check(hive_bytes key, hive_error *error) {
    if (key.size == 0) {
        return hivei_fail(error, HIVE_E_INVALID, "the key is empty");
    }
    if (key.size > HIVE_MAX_KEY_BYTES) {
        return hivei_fail(error, HIVE_E_LIMIT, "the key %s has %zu bytes; the limit is %d",
                          hivei_key_text(key).text, key.size, HIVE_MAX_KEY_BYTES);
    }
    return HIVE_OK;
}

static hive_status hivei_batch_check(const void *items, size_t count, hive_error *error) {
    if (count > 0 && !items) {
        return hivei_fail(error, HIVE_E_INVALID, "the list is NULL, but its count is %zu", count);
    }
    if (count > HIVEI_MAX_BATCH) {
        return hivei_fail(error, HIVE_E_LIMIT, "the list has %zu items; the limit is %d", count,
                          HIVEI_MAX_BATCH);
    }
    return HIVE_OK;
}

// Begins the op, or fails it with what its preparation left in `failure`.
static hive_op *hivei_batch_launch(hivei_batch *batch) {
    if (batch->failure.status != HIVE_OK) {
        hivei_op_fail(&batch->op, &batch->failure);
    }
    hivei_op_begin(&batch->op);
    return &batch->op;
}

// >>schemas: the fields, types and ranges that this node expects of the values under a prefix

enum {
    HIVEI_MAX_SCHEMAS = 1024,
    HIVEI_MAX_FIELDS = 64
};

// One allocation: this, the fields, the prefix, and the fields' names.
typedef struct {
    hivei_list item;
    hive_bytes prefix;
    const hive_field *fields;
    size_t count;
} hivei_schema;

// The schema with the longest prefix of `key`, or NULL.
static hivei_schema *hivei_schema_find(const hive_node *node, hive_bytes key) {
    hivei_schema *best = NULL;
    HIVEI_EACH (schema, &node->dht->schemas, hivei_schema, item) {
        hive_bytes start = hivei_bytes(key.data, HIVEI_MIN(key.size, schema->prefix.size));
        if (hivei_bytes_equal(start, schema->prefix) &&
            (!best || schema->prefix.size > best->prefix.size)) {
            best = schema;
        }
    }
    return best;
}

static hivei_text hivei_field_text(const hive_field *field) {
    hivei_text out;
    snprintf(out.text, sizeof out.text, field->name ? "the field \"%.60s\"" : "the value%s",
             field->name ? field->name : "");
    return out;
}

// The field type that a value has, at its narrowest, and the number or length that ranges apply to.
static hive_field_type hivei_field_measure(hive_reader reader, double *measure) {
    *measure = 0;
    switch (hive_read_type(&reader)) {
    case HIVE_TYPE_BOOL:
        return HIVE_FIELD_BOOL;
    case HIVE_TYPE_INT:
    case HIVE_TYPE_UINT:
        *measure = hive_read_double(&reader);
        return HIVE_FIELD_INTEGER;
    case HIVE_TYPE_FLOAT:
        *measure = hive_read_double(&reader);
        return hivei_is_finite(*measure) ? HIVE_FIELD_NUMBER : HIVE_FIELD_ANY;
    case HIVE_TYPE_STRING:
        *measure = (double)hive_read_string(&reader).size;
        return HIVE_FIELD_STRING;
    case HIVE_TYPE_BINARY:
        *measure = (double)hive_read_binary(&reader).size;
        return HIVE_FIELD_BINARY;
    case HIVE_TYPE_ARRAY:
        *measure = (double)hive_read_array(&reader);
        return HIVE_FIELD_ARRAY;
    case HIVE_TYPE_MAP:
        *measure = (double)hive_read_map(&reader);
        return HIVE_FIELD_MAP;
    default:
        return HIVE_FIELD_ANY;
    }
}

static bool hivei_field_has_range(const hive_field *field) {
    return field->minimum != 0 || field->maximum != 0;
}

// `reader` is at the field's value.
static hive_status hivei_field_check(const hive_field *field, hive_reader reader,
                                     hive_error *error) {
    static const char *const names[] = {"anything", "a boolean", "an integer", "a finite number",
                                        "a string", "a binary",  "an array",   "a map"};
    if (field->type == HIVE_FIELD_ANY ||
        (field->optional && hive_read_type(&reader) == HIVE_TYPE_NIL)) {
        return HIVE_OK;
    }
    double measure = 0;
    hive_field_type type = hivei_field_measure(reader, &measure);
    bool is_number = type == HIVE_FIELD_INTEGER || type == HIVE_FIELD_NUMBER;
    if (type != field->type && !(is_number && field->type == HIVE_FIELD_NUMBER)) {
        return hivei_fail(error, HIVE_E_SCHEMA, "%s is not %s", hivei_field_text(field).text,
                          names[field->type]);
    }
    if (hivei_field_has_range(field) && (measure < field->minimum || measure > field->maximum)) {
        return hivei_fail(error, HIVE_E_SCHEMA, "%s %s %.15g, outside %.15g to %.15g",
                          hivei_field_text(field).text, is_number ? "is" : "has a length of",
                          measure, field->minimum, field->maximum);
    }
    return HIVE_OK;
}

// Checks each pair of a map, so a repeated key hides nothing. Sets bit i of `*seen` for field i.
static hive_status hivei_schema_check_pairs(const hivei_schema *schema, hive_reader reader,
                                            uint64_t *seen, hive_error *error) {
    for (size_t pairs = hive_read_map(&reader); pairs > 0; pairs--) {
        bool is_named = hive_read_type(&reader) == HIVE_TYPE_STRING;
        hive_bytes name = is_named ? hive_read_string(&reader) : hive_read_raw(&reader);
        for (size_t i = 0; is_named && i < schema->count; i++) {
            const hive_field *field = &schema->fields[i];
            if (field->name && hivei_bytes_equal(name, hivei_bytes_of_text(field->name))) {
                *seen |= (uint64_t)1 << i;
                if (hivei_field_check(field, reader, error) != HIVE_OK) {
                    return HIVE_E_SCHEMA;
                }
            }
        }
        hive_read_raw(&reader);
    }
    return HIVE_OK;
}

// `value` is well-formed. `schema` may be NULL.
static hive_status hivei_schema_check(const hivei_schema *schema, hive_bytes value,
                                      hive_error *error) {
    if (!schema) {
        return HIVE_OK;
    }
    hive_reader reader = hive_reader_make(value.data, value.size);
    bool is_map = hive_read_type(&reader) == HIVE_TYPE_MAP;
    uint64_t seen = 0;
    hive_status status = is_map ? hivei_schema_check_pairs(schema, reader, &seen, error) : HIVE_OK;
    for (size_t i = 0; i < schema->count && status == HIVE_OK; i++) {
        const hive_field *field = &schema->fields[i];
        if (!field->name) {
            status = hivei_field_check(field, reader, error);
        } else if (!is_map) {
            status = hivei_fail(error, HIVE_E_SCHEMA, "the value is not a map with %s",
                                hivei_field_text(field).text);
        } else if (!field->optional && !(seen >> i & 1)) {
            status =
                hivei_fail(error, HIVE_E_SCHEMA, "%s is missing", hivei_field_text(field).text);
        }
    }
    return status;
}

// -- Declaring --

static bool hivei_field_is_nan(double bound) {
    return !hivei_is_finite(bound) && hivei_load64(&bound) << 12 != 0;
}

static hive_status hivei_field_validate(const hive_field *field, hive_error *error) {
    if (hivei_bytes_of_text(field->name).size > HIVE_MAX_KEY_BYTES) {
        return hivei_fail(error, HIVE_E_LIMIT, "the name of %s is over the limit of %d bytes",
                          hivei_field_text(field).text, HIVE_MAX_KEY_BYTES);
    }
    if ((unsigned)field->type > HIVE_FIELD_MAP) {
        return hivei_fail(error, HIVE_E_INVALID, "%s has an unknown type",
                          hivei_field_text(field).text);
    }
    if (hivei_field_is_nan(field->minimum) || hivei_field_is_nan(field->maximum) ||
        field->minimum > field->maximum) {
        return hivei_fail(error, HIVE_E_INVALID, "%s has an empty range; set both of its ends",
                          hivei_field_text(field).text);
    }
    if (hivei_field_has_range(field) && field->type <= HIVE_FIELD_BOOL) {
        return hivei_fail(error, HIVE_E_INVALID, "%s has a range, but a type that has none",
                          hivei_field_text(field).text);
    }
    return HIVE_OK;
}

static hive_status hivei_schema_validate(hive_bytes prefix, const hive_field *fields, size_t count,
                                         hive_error *error) {
    if (count > 0 && !fields) {
        return hivei_fail(error, HIVE_E_INVALID, "`fields` is NULL, but its count is %zu", count);
    }
    if (count > HIVEI_MAX_FIELDS) {
        return hivei_fail(error, HIVE_E_LIMIT, "the schema has %zu fields; the limit is %d", count,
                          HIVEI_MAX_FIELDS);
    }
    hive_status status = prefix.size ? hivei_key_check(prefix, error) : HIVE_OK;
    for (size_t i = 0; i < count && status == HIVE_OK; i++) {
        status = hivei_field_validate(&fields[i], error);
    }
    return status;
}

static hivei_schema *hivei_schema_new(const hive_node *node, hive_bytes prefix,
                                      const hive_field *fields, size_t count) {
    size_t size = sizeof(hivei_schema) + count * sizeof *fields + prefix.size;
    for (size_t i = 0; i < count; i++) {
        size += hivei_bytes_of_text(fields[i].name).size + 1;
    }
    hivei_schema *schema = (hivei_schema *)hivei_allocate(&node->allocator, 1, size);
    if (!schema) {
        return NULL;
    }
    hive_field *copies = (hive_field *)(void *)(schema + 1);
    schema->fields = copies;
    schema->count = count;
    char *text = (char *)(copies + count);
    hivei_copy(text, prefix.data, prefix.size);
    schema->prefix = hivei_bytes(text, prefix.size);
    text += prefix.size;
    for (size_t i = 0; i < count; i++) {
        hive_bytes name = hivei_bytes_of_text(fields[i].name);
        hivei_copy(text, name.data, name.size);
        copies[i] = fields[i];
        copies[i].name = fields[i].name ? text : NULL;
        text += name.size + 1;
    }
    return schema;
}

static void hivei_schema_free(const hive_node *node, hivei_schema *schema) {
    hivei_list_remove(&schema->item);
    hivei_release(&node->allocator, schema);
}

static hive_status hivei_schema_declare(hive_node *node, hive_bytes prefix,
                                        const hive_field *fields, size_t count, hive_error *error) {
    hivei_schema *old = NULL;
    size_t declared = 0;
    HIVEI_EACH (schema, &node->dht->schemas, hivei_schema, item) {
        old = hivei_bytes_equal(schema->prefix, prefix) ? schema : old;
        declared++;
    }
    if (!old && declared == HIVEI_MAX_SCHEMAS) {
        return hivei_fail(error, HIVE_E_LIMIT, "the limit is %d schemas", HIVEI_MAX_SCHEMAS);
    }
    hivei_schema *schema = hivei_schema_new(node, prefix, fields, count);
    if (!schema) {
        return hivei_fail_memory(error);
    }
    if (old) {
        hivei_schema_free(node, old);
    }
    hivei_list_append(&node->dht->schemas, &schema->item);
    return hivei_fail(error, HIVE_OK, "ok");
}

hive_status hive_dht_schema(hive_node *node, const char *prefix, const hive_field *fields,
                            size_t count, hive_error *error) {
    hive_status status = hivei_schema_validate(hivei_bytes_of_text(prefix), fields, count, error);
    if (status == HIVE_OK) {
        hivei_enter(node);
        status = hivei_schema_declare(node, hivei_bytes_of_text(prefix), fields, count, error);
        hivei_leave(node);
    }
    return status;
}

// >>get: fetches a key's records from the nodes that have them, verifies them and merges them
//
// This node, and each peer of the lookup that holds something, is a source:
//
//   waiting --FETCH--> fetching --a page--> merging --the last page--> merged
//   A source whose records came with its FIND starts as merging. One that claims the fingerprint of
//   what a merged source really gave is spared the fetch. A source can understate the time left, so
//   it takes two such sources if a value is about to expire.
//
// The replicas are the nearest 8 that answered. Puts don't reach the other sources, so those only
// fill slots that the replicas left empty. A first-hit get can't wait to learn which is which.
//
// A record is verified only if it would change the result and the store lacks it.

#define HIVEI_GET_MAX_BYTES ((uint64_t)2048 * HIVEI_MIB) // of one source, and of one key's result
#define HIVEI_GET_EXPIRY_MARGIN HIVEI_SECOND             // longer than listing a result takes

enum {
    // A slice's work, in units of about a microsecond.
    HIVEI_GET_SLICE = 1000,
    HIVEI_GET_VERIFY_COST = 50,
    HIVEI_GET_BYTES_PER_UNIT = 256,
    HIVEI_GET_SOURCE_RECORDS = 8 * HIVEI_SHELF_SLOTS // with those that change during the fetch
};

typedef struct {
    hivei_shelf shelf;
    hive_record *records;
    size_t count;
    size_t name_offset;
    size_t name_size;
} hivei_get_item;

typedef struct {
    hivei_batch batch;
    bool first_hit;
    hivei_get_item *items;
    hivei_buffer names;
    bool single; // an empty key is an error
} hivei_get;

typedef enum {
    HIVEI_SOURCE_WAITING,
    HIVEI_SOURCE_FETCHING,
    HIVEI_SOURCE_MERGING,
    HIVEI_SOURCE_MERGED,
    HIVEI_SOURCE_FAILED
} hivei_source_state;

typedef struct {
    hivei_list item;
    hivei_job *job;
    hivei_contact contact;
    bool local;
    bool is_replica;
    hivei_source_state state;
    bool late;
    bool spared;          // it counts as merged, on the word of others
    int64_t first_expiry; // of the values that it has given
    uint64_t claimed;     // its fingerprint, by its own word
    uint64_t fingerprint; // of what it has given that is genuine, so a liar stands in for nobody
    uint64_t cursor;
    uint64_t bytes;
    size_t record_count;
    hivei_query *query;
    uint8_t *page;
    hive_reader reader;
    size_t left; // of the page's records
    int64_t page_time;
    bool page_is_sound; // it has a genuine record
} hivei_source;

typedef struct {
    hivei_held held;
    bool from_replica;
} hivei_merged;

typedef struct {
    hivei_job job;
    hivei_list sources;
    uint64_t bytes;
    size_t visible; // records that were when they were merged
    bool listing;
    const hivei_held *unlisted;
} hivei_get_job;

static hive_bytes hivei_get_name(const hivei_get *get, size_t index) {
    return hivei_bytes(get->names.data + get->items[index].name_offset,
                       get->items[index].name_size);
}

static hivei_get_item *hivei_get_item_of(const hivei_get_job *job) {
    return &((hivei_get *)job->job.batch)->items[job->job.first];
}

// -- Merging --

static void hivei_get_keep(hivei_get_job *job, const hivei_record *record, bool from_replica,
                           hivei_held *old) {
    hive_node *node = job->job.lookup.node;
    hivei_shelf *shelf = &hivei_get_item_of(job)->shelf;
    hivei_held *held = hivei_held_new(node, record, sizeof(hivei_merged));
    if (held && old) {
        job->bytes -= old->record.value.size;
        hivei_shelf_remove(shelf, old);
        hivei_release(&node->allocator, old);
    }
    if (held && hivei_shelf_add(node, shelf, held)) {
        ((hivei_merged *)held)->from_replica = from_replica;
        job->bytes += record->value.size;
        job->visible += hivei_record_is_visible(record, node->clock.now);
    } else {
        hivei_release(&node->allocator, held);
        job->job.lookup.out_of_memory = true;
    }
}

// Returns whether the result has this very record afterwards.
static bool hivei_get_merge(const hivei_source *source, const hivei_record *record, size_t *cost) {
    hivei_get_job *job = (hivei_get_job *)source->job;
    hive_node *node = job->job.lookup.node;
    const hivei_digest *key = &job->job.lookup.key;
    const hivei_shelf *shelf = &hivei_get_item_of(job)->shelf;
    hivei_held *old = hivei_shelf_find(shelf, record);
    int standing = old ? source->is_replica - ((hivei_merged *)old)->from_replica : 0;
    if (old && hivei_record_is_same(record, &old->record)) {
        ((hivei_merged *)old)->from_replica |= source->is_replica;
        old->record.expires = HIVEI_MAX(old->record.expires, record->expires);
        return true;
    }
    if (old ? standing < 0 || (standing == 0 && !hivei_record_outranks(record, &old->record))
            : !hivei_shelf_has_room(shelf, record->kind) || job->bytes > HIVEI_GET_MAX_BYTES) {
        return false;
    }
    const hivei_held *stored = hivei_store_held(&node->dht->store, key, record);
    if (!source->local && !(stored && hivei_record_is_same(record, &stored->record))) {
        *cost += HIVEI_GET_VERIFY_COST;
        if (!hivei_record_verify(node, key, record)) {
            node->dht->store.invalid++;
            return false;
        }
    }
    hivei_get_keep(job, record, source->is_replica, old);
    return true;
}

static void hivei_source_drop_page(hivei_source *source, hivei_source_state state) {
    hivei_release(&source->job->lookup.node->allocator, source->page);
    source->page = NULL;
    source->state = state;
}

// Returns the cost, which stops soon after `budget`.
static size_t hivei_source_merge(hivei_source *source, size_t budget) {
    hive_node *node = source->job->lookup.node;
    size_t cost = 0;
    for (; source->left > 0 && cost < budget; source->left--) {
        hivei_record record;
        size_t offset = source->reader.offset;
        if (!hivei_record_read(&source->reader, &record, source->page_time)) {
            node->dht->store.invalid++;
        } else if (hivei_get_merge(source, &record, &cost)) {
            source->fingerprint += hivei_record_fingerprint(&record);
            source->page_is_sound = true;
            if (record.value.size > 0) {
                source->first_expiry = HIVEI_MIN(source->first_expiry, record.expires);
            }
        } else if (source->left == 1 && !source->page_is_sound) {
            // An honest source's whole page may be out of date.
            source->page_is_sound = hivei_record_verify(node, &source->job->lookup.key, &record);
        }
        cost += 1 + (source->reader.offset - offset) / HIVEI_GET_BYTES_PER_UNIT;
    }
    if (source->reader.status != HIVE_OK || (source->left == 0 && !source->page_is_sound)) {
        hivei_source_drop_page(source, HIVEI_SOURCE_FAILED);
    } else if (source->left == 0) {
        hivei_source_drop_page(source, source->cursor ? HIVEI_SOURCE_WAITING : HIVEI_SOURCE_MERGED);
    }
    return cost;
}

// -- Fetching --

// `records` is an array. Only the last page may be short, so no source can go on for ever.
static void hivei_source_take_page(hivei_source *source, hive_bytes records, uint64_t cursor) {
    const hive_allocator *allocator = &source->job->lookup.node->allocator;
    source->page = (uint8_t *)hivei_allocate_raw(allocator, records.size);
    if (!source->page) {
        source->job->lookup.out_of_memory = true;
        source->state = HIVEI_SOURCE_FAILED;
        return;
    }
    hivei_copy(source->page, records.data, records.size);
    source->reader = hive_reader_make(source->page, records.size);
    source->left = hive_read_array(&source->reader);
    source->cursor = cursor;
    source->page_time = source->job->lookup.node->clock.now;
    source->page_is_sound = cursor == 0; // only a page that leads to another must show it
    source->state = HIVEI_SOURCE_MERGING;
    source->bytes += records.size;
    source->record_count += source->left;
    if ((cursor != 0 && records.size < HIVEI_PAGE_BYTES / 2) ||
        source->bytes > HIVEI_GET_MAX_BYTES || source->record_count > HIVEI_GET_SOURCE_RECORDS) {
        hivei_source_drop_page(source, HIVEI_SOURCE_FAILED);
    }
}

static void hivei_source_take_reply(hivei_source *source, hive_bytes reply) {
    hive_reader reader = hive_reader_make(reply.data, reply.size);
    hivei_read_fields(&reader, 2);
    uint64_t cursor = hive_read_uint(&reader);
    if (reader.status == HIVE_OK && reply.size <= HIVEI_MESSAGE_HEAD_BYTES + HIVEI_PAGE_BYTES) {
        hive_bytes records = hivei_bytes(reply.data + reader.offset, reply.size - reader.offset);
        hivei_source_take_page(source, records, cursor);
    } else {
        source->state = HIVEI_SOURCE_FAILED;
    }
}

static void hivei_source_notify(void *owner, const hivei_peer *peer, hivei_news news,
                                hive_bytes reply) {
    (void)peer;
    hivei_source *source = (hivei_source *)owner;
    source->late = news < HIVEI_LOST;
    if (news >= HIVEI_LOST) {
        source->query = NULL;
        hivei_source_take_reply(source, reply);
    }
    hivei_job_wake(source->job);
}

static void hivei_source_fetch(hivei_source *source) {
    hive_node *node = source->job->lookup.node;
    const hivei_digest *key = &source->job->lookup.key;
    bool started = false;
    if (source->local) {
        hive_writer reply = hivei_answer_fetch(node, key, source->cursor);
        started = reply.data != NULL;
        hivei_source_take_reply(source, hivei_written(&reply));
        hivei_release(&node->allocator, reply.data);
    } else {
        uint8_t buffer[HIVEI_MESSAGE_HEAD_BYTES];
        hive_writer message = hive_writer_make(buffer, sizeof buffer);
        hivei_message_begin(&message, HIVEI_MESSAGE_FETCH, key);
        hive_write_uint(&message, source->cursor);
        source->query = hivei_query_start(node, &source->contact, HIVEI_QUERY_CALLS,
                                          hivei_written(&message), source, hivei_source_notify);
        started = source->query != NULL;
        source->state = started ? HIVEI_SOURCE_FETCHING : HIVEI_SOURCE_FAILED;
    }
    source->job->lookup.out_of_memory |= !started;
}

// Fetches the next page, unless another source has given the same records or is about to. One
// that is late gets one stand-in, since more would only share a slow link.
static void hivei_source_pursue(hivei_get_job *job, hivei_source *source) {
    int64_t soon = job->job.lookup.node->clock.now + HIVEI_GET_EXPIRY_MARGIN;
    int given = 0;
    int cover = 0;
    HIVEI_EACH (other, &job->sources, hivei_source, item) {
        if (source->is_replica && !other->is_replica) {
            continue;
        }
        if (other->state == HIVEI_SOURCE_MERGED && !other->spared &&
            other->fingerprint == source->claimed) {
            given += other->first_expiry > soon ? 2 : 1;
        }
        bool under_way = other->state == HIVEI_SOURCE_FETCHING ||
                         other->state == HIVEI_SOURCE_MERGING ||
                         (other->state == HIVEI_SOURCE_WAITING && other->cursor != 0);
        if (under_way && other->claimed == source->claimed) {
            cover += other->late ? 1 : 2;
        }
    }
    source->spared = given >= 2;
    source->state = source->spared ? HIVEI_SOURCE_MERGED : HIVEI_SOURCE_WAITING;
    if (!source->spared && (source->cursor != 0 || cover < 2)) {
        hivei_source_fetch(source);
    }
}

static hivei_source *hivei_source_new(hivei_get_job *job, uint64_t claimed) {
    hivei_source *source = HIVEI_NEW(&job->job.lookup.node->allocator, hivei_source, 1);
    job->job.lookup.out_of_memory |= !source;
    if (source) {
        source->job = &job->job;
        source->claimed = claimed;
        source->is_replica = ((const hivei_get *)job->job.batch)->first_hit;
        source->first_expiry = INT64_MAX;
        hivei_list_append(&job->sources, &source->item);
    }
    job->job.lookup.unsatisfied = false;
    return source;
}

static void hivei_get_found(hivei_lookup *lookup, const hivei_contact *from,
                            const hivei_finding *finding) {
    hivei_get_job *job = HIVEI_OWNER(lookup, hivei_get_job, job.lookup);
    hivei_source *source =
        finding->record_count ? hivei_source_new(job, finding->fingerprint) : NULL;
    if (source) {
        source->contact = *from;
        if (finding->records.size > 0) {
            hivei_source_take_page(source, finding->records, 0);
        }
        hivei_job_wake(&job->job);
    }
}

// -- The result --

static int hivei_get_compare(const void *left_record, const void *right_record) {
    const hive_record *left = (const hive_record *)left_record;
    const hive_record *right = (const hive_record *)right_record;
    if (left->subkey && right->subkey) {
        return strcmp(left->subkey, right->subkey);
    }
    if (left->owned && right->owned) {
        return hivei_id_compare(&left->writer, &right->writer);
    }
    return (2 * left->owned + !!left->subkey) - (2 * right->owned + !!right->subkey);
}

// Lists a slice's worth of the merged records.
static void hivei_get_list_some(hivei_get_job *job) {
    hive_node *node = job->job.lookup.node;
    const hivei_get *get = (const hivei_get *)job->job.batch;
    hivei_get_item *item = hivei_get_item_of(job);
    const hivei_schema *schema =
        get->batch.internal ? NULL : hivei_schema_find(node, hivei_get_name(get, job->job.first));
    for (size_t cost = 0; job->unlisted && cost < HIVEI_GET_SLICE; cost++) {
        const hivei_record *record = &job->unlisted->record;
        job->unlisted = HIVEI_NEXT(&item->shelf.records, job->unlisted, const hivei_held, item);
        cost += schema ? record->value.size * (1 + schema->count) / HIVEI_GET_BYTES_PER_UNIT : 0;
        if (!hivei_record_is_visible(record, node->clock.now)) {
            continue;
        }
        if (hivei_schema_check(schema, record->value, NULL) != HIVE_OK) {
            node->dht->against_schema++;
            continue;
        }
        hive_record *out = &item->records[item->count++];
        out->subkey = record->kind == HIVEI_SLOT_SHARED ? (const char *)record->subkey.data : NULL;
        out->owned = record->kind == HIVEI_SLOT_OWNED;
        out->value = record->value;
        out->writer = record->writer;
        out->version = record->version;
        out->time_left_ms = (record->expires - node->clock.now + 999) / HIVEI_MILLISECOND;
    }
}

static void hivei_get_list(hivei_get_job *job) {
    const hivei_get *get = (const hivei_get *)job->job.batch;
    hivei_get_item *item = hivei_get_item_of(job);
    hivei_get_list_some(job);
    if (job->unlisted) {
        hivei_job_wake(&job->job);
        return;
    }
    qsort(item->records, item->count, sizeof *item->records, hivei_get_compare);
    if (get->single && item->count == 0) {
        bool hidden =
            job->visible > 0 && hivei_schema_find(get->batch.op.node, hivei_get_name(get, 0));
        hivei_fail(hivei_job_failure(&job->job), HIVE_E_NOT_FOUND, "there is no record under %s%s",
                   hivei_key_text(hivei_get_name(get, 0)).text,
                   hidden ? " that fits its schema" : "");
    }
    hivei_job_finish(&job->job);
}

static void hivei_get_cleanup(hivei_job *base) {
    HIVEI_EACH (source, &((hivei_get_job *)base)->sources, hivei_source, item) {
        if (source->query) {
            hivei_query_free(source->query);
        }
        hivei_source_drop_page(source, HIVEI_SOURCE_FAILED);
        hivei_list_remove(&source->item);
        hivei_release(&base->lookup.node->allocator, source);
    }
}

static void hivei_get_conclude(hivei_get_job *job) {
    hivei_get_item *item = hivei_get_item_of(job);
    hivei_lookup_stop(&job->job.lookup);
    hivei_get_cleanup(&job->job);
    item->records =
        HIVEI_NEW(&job->job.lookup.node->allocator, hive_record, hivei_shelf_count(&item->shelf));
    if (!item->records) {
        hivei_op_fail_memory(&job->job.batch->op);
        return;
    }
    job->listing = true;
    job->unlisted = HIVEI_FIRST(&item->shelf.records, const hivei_held, item);
    hivei_get_list(job);
}

// -- Jobs --

typedef struct {
    int states[HIVEI_SOURCE_FAILED + 1]; // without those that are late
    int late;
    int merged_peers;
    bool can_go_on; // without any news
} hivei_get_census;

// Marks the sources that are replicas, and returns how many peers among the replicas hold nothing.
static int hivei_get_rank(hivei_get_job *job) {
    const hivei_lookup *lookup = &job->job.lookup;
    int empty = 0;
    for (size_t i = 0, replicas = 0; i < lookup->count && replicas < HIVEI_REPLICAS; i++) {
        const hivei_candidate *candidate = &lookup->candidates[i];
        if (candidate->state != HIVEI_ANSWERED) {
            continue;
        }
        bool holds = false;
        HIVEI_EACH (source, &job->sources, hivei_source, item) {
            if (hivei_id_equal(&source->contact.id, &candidate->contact.id)) {
                source->is_replica = true;
                holds = true;
            }
        }
        replicas++;
        empty += !holds && !hivei_lookup_is_self(lookup, candidate);
    }
    return empty;
}

static hivei_get_census hivei_get_work(hivei_get_job *job) {
    hivei_get_census census = HIVEI_ZERO;
    size_t cost = 0;
    HIVEI_EACH (source, &job->sources, hivei_source, item) {
        if (source->state == HIVEI_SOURCE_WAITING || source->spared) {
            hivei_source_pursue(job, source);
        }
        if (source->state == HIVEI_SOURCE_MERGING && cost < HIVEI_GET_SLICE) {
            cost += hivei_source_merge(source, HIVEI_GET_SLICE - cost);
        }
        census.late += source->late;
        census.states[source->state] += !source->late;
        census.merged_peers += source->state == HIVEI_SOURCE_MERGED && !source->local;
    }
    census.can_go_on = census.states[HIVEI_SOURCE_MERGING] > 0 ||
                       (census.states[HIVEI_SOURCE_WAITING] > 0 &&
                        (cost > 0 || census.states[HIVEI_SOURCE_FETCHING] + census.late == 0));
    return census;
}

static void hivei_get_advance(hivei_job *base) {
    hivei_get_job *job = (hivei_get_job *)base;
    if (job->listing) {
        hivei_get_list(job);
        return;
    }
    bool first_hit = ((hivei_get *)base->batch)->first_hit;
    if (base->lookup.running && !first_hit) {
        return;
    }
    int empty = hivei_get_rank(job);
    hivei_get_census census = hivei_get_work(job);
    const int *states = census.states;
    bool hit = first_hit && states[HIVEI_SOURCE_MERGED] > 0 && job->visible > 0;
    bool awaited = base->lookup.running || states[HIVEI_SOURCE_FETCHING] > 0 ||
                   states[HIVEI_SOURCE_WAITING] > 0 || census.late > census.merged_peers;
    if (base->lookup.out_of_memory) {
        hivei_op_fail_memory(&base->batch->op);
    } else if (!hit && census.can_go_on) {
        hivei_job_wake(base);
    } else if (!hit && awaited) {
        return;
    } else if (states[HIVEI_SOURCE_MERGED] == 0 && states[HIVEI_SOURCE_FAILED] > empty) {
        hivei_get_cleanup(base);
        hivei_job_retry(base, "the records are too large for UDP, and no replica sent them by TCP");
    } else if (!hit && !hivei_lookup_has_answer(&base->lookup)) {
        hivei_get_cleanup(base);
        hivei_job_retry(base, "no peer that holds records answers");
    } else {
        hivei_get_conclude(job);
    }
}

static size_t hivei_get_plan(const hivei_batch *batch) {
    (void)batch;
    return 1;
}

static void hivei_get_begin(hivei_job *base) {
    const hivei_get *get = (const hivei_get *)base->batch;
    hivei_lookup *lookup = &base->lookup;
    lookup->key = hivei_record_key(hivei_get_name(get, base->first));
    lookup->with_records = true;
    lookup->unsatisfied = true;
    lookup->found = hivei_get_found;
    const hivei_stock *stock = hivei_store_find(&lookup->node->dht->store, &lookup->key);
    // What nearer nodes have taken over is no longer kept up to date here.
    if (stock && (!get->first_hit || hivei_routing_replicas(lookup->node, &lookup->key).has_self)) {
        hivei_source *source = hivei_source_new((hivei_get_job *)base, stock->shelf.fingerprint);
        if (source) {
            source->local = true;
            source->contact.id = lookup->node->identity.id;
        }
        hivei_job_wake(base);
    }
}

// -- The op --

static void hivei_get_destroy(hive_op *op) {
    hivei_get *get = (hivei_get *)op;
    for (size_t i = 0; i < get->batch.count; i++) {
        hivei_shelf_free(op->node, &get->items[i].shelf);
        hivei_release(&op->node->allocator, get->items[i].records);
    }
    hivei_release(&op->node->allocator, get->items);
    hivei_buffer_free(&op->node->allocator, &get->names);
}

static const hivei_op_kind hivei_get_kind = {sizeof(hivei_get), hivei_batch_start, hivei_batch_stop,
                                             hivei_get_destroy};

// An op with room for `count` keys, to be added and then launched. NULL if memory is out.
static hivei_get *hivei_get_new(hive_node *node, const void *list, size_t count) {
    static const hivei_job_kind job_kind = {sizeof(hivei_get_job), hivei_get_plan, hivei_get_begin,
                                            hivei_get_advance, hivei_get_cleanup};
    hivei_get *get = (hivei_get *)hivei_op_new(node, &hivei_get_kind);
    if (get && hivei_batch_check(list, count, &get->batch.failure) == HIVE_OK) {
        get->batch.job_kind = &job_kind;
        get->items = HIVEI_NEW(&node->allocator, hivei_get_item, count);
        if (!get->items) {
            hivei_fail_memory(&get->batch.failure);
        }
    }
    return get;
}

// A failure is left in the batch.
static void hivei_get_add(hivei_get *get, hive_bytes key) {
    hive_error *error = &get->batch.failure;
    if (error->status != HIVE_OK || hivei_key_check(key, error) != HIVE_OK) {
        return;
    }
    hivei_get_item *item = &get->items[get->batch.count++];
    item->name_offset = get->names.size;
    item->name_size = key.size;
    if (!hivei_buffer_append(&get->batch.op.node->allocator, &get->names, key.data, key.size)) {
        hivei_fail_memory(error);
    }
}

static hive_op *hivei_get_keys(hive_node *node, const char *const *keys, size_t count,
                               const hive_get_options *options, bool single) {
    hivei_enter(node);
    hivei_get *get = hivei_get_new(node, keys, count);
    for (size_t i = 0; get && i < count && get->batch.failure.status == HIVE_OK; i++) {
        hivei_get_add(get, hivei_bytes_of_text(keys[i]));
    }
    if (get) {
        get->single = single;
        get->first_hit = options && options->first_hit;
    }
    hive_op *op = get ? hivei_batch_launch(&get->batch) : NULL;
    hivei_leave(node);
    return op;
}

// -- Public --

hive_op *hive_dht_get(hive_node *node, const char *key, const hive_get_options *options) {
    return hivei_get_keys(node, &key, 1, options, true);
}

hive_op *hive_dht_get_many(hive_node *node, const char *const *keys, size_t count,
                           const hive_get_options *options) {
    return hivei_get_keys(node, keys, count, options, false);
}

const hive_record *hive_dht_records(const hive_op *op, size_t index, size_t *count) {
    const hivei_get *get = (const hivei_get *)op;
    bool known = hive_op_status(op) == HIVE_OK && op->kind == &hivei_get_kind &&
                 index < get->batch.count && get->items[index].count > 0;
    if (count) {
        *count = known ? get->items[index].count : 0;
    }
    return known ? get->items[index].records : NULL;
}

// >>put: signs records and gives them to the nearest nodes
//
//   lookup --> round: STORE to every replica --> done
//                 ^------ a replica proves a higher version: sign again, above it
//
// The first version is the wall clock's time, which is only a guess that mostly saves a round.

#define HIVEI_PUT_DEFAULT_LIFETIME_MS ((int64_t)10 * 60 * 1000)

enum {
    HIVEI_PUT_ROUNDS = 8,
    HIVEI_PUT_RECORD_BYTES = 160 // of a record's encoding, without its subkey and value
};

typedef struct {
    hivei_digest key;
    size_t offset; // in the op's bytes, of the key's name; the subkey and the value follow
    uint32_t name_size;
    uint32_t subkey_size;
    uint32_t value_size;
    hivei_slot_kind kind;
    int64_t lifetime_ms;
    int replicas;
} hivei_put_item;

typedef struct {
    hivei_batch batch;
    hivei_put_item *items;
    hivei_buffer bytes;
} hivei_put;

// What the replicas have said of one record in this round.
typedef struct {
    hivei_record record;
    size_t item;
    int taken;
    uint64_t step; // to a version above those that were proved, or 0
    hivei_verdict refusal;
    uint64_t limit;
    hive_id refuser;
} hivei_ballot;

// After the lookup, its candidates are the replicas, and their states follow the STORE.
typedef struct {
    hivei_job job;
    int rounds;
    bool sent;
    size_t ballot_count;
    hivei_ballot ballots[HIVEI_STORE_RECORDS];
} hivei_put_job;

static hivei_record hivei_put_record(const hivei_put *put, size_t index) {
    const hivei_put_item *item = &put->items[index];
    hivei_record record;
    memset(&record, 0, sizeof record);
    record.kind = item->kind;
    record.subkey =
        hivei_bytes(put->bytes.data + item->offset + item->name_size, item->subkey_size);
    record.value = hivei_bytes(record.subkey.data + item->subkey_size, item->value_size);
    record.lifetime_ms = item->lifetime_ms;
    return record;
}

static hivei_text hivei_put_key_text(const hivei_put *put, size_t index) {
    const hivei_put_item *item = &put->items[index];
    return hivei_key_text(hivei_bytes(put->bytes.data + item->offset, item->name_size));
}

static uint64_t hivei_put_next_version(const hive_node *node) {
    hivei_dht *dht = node->dht;
    uint64_t guess = (uint64_t)node->io->wall_clock(node->io);
    dht->last_version =
        hivei_version_is_above(guess, dht->last_version) ? guess : dht->last_version + 1;
    return dht->last_version;
}

// -- Rounds --

static void hivei_put_weigh(hivei_put_job *job, hivei_ballot *ballot, const hive_id *replica,
                            hivei_verdict verdict, hive_bytes detail) {
    const hivei_lookup *lookup = &job->job.lookup;
    uint64_t version = 0;
    if (verdict == HIVEI_VERDICT_TAKEN) {
        ballot->taken++;
    } else if (verdict == HIVEI_VERDICT_OUTRANKED &&
               hivei_record_check_proof(lookup->node, &lookup->key, &ballot->record, detail,
                                        &version)) {
        // Short steps keep the replicas that took this round behind the next one.
        uint64_t step = HIVEI_MIN(version - ballot->record.version + 1, HIVEI_RECORD_LONGEST_STEP);
        ballot->step = HIVEI_MAX(ballot->step, step);
    } else {
        hive_reader reader = hive_reader_make(detail.data, detail.size);
        ballot->refusal = verdict;
        ballot->limit = hive_read_uint(&reader);
        ballot->refuser = *replica;
    }
}

static bool hivei_put_read_verdicts(hivei_put_job *job, const hive_id *replica, hive_bytes reply) {
    hive_reader reader = hive_reader_make(reply.data, reply.size);
    hivei_read_fields(&reader, 1);
    if (hive_read_array(&reader) != job->ballot_count) {
        return false;
    }
    for (size_t i = 0; i < job->ballot_count; i++) {
        size_t extra = hivei_read_fields(&reader, 2);
        uint64_t verdict = hive_read_uint(&reader);
        hive_bytes detail = hive_read_raw(&reader);
        hivei_skip_fields(&reader, extra);
        if (reader.status != HIVE_OK) {
            return false;
        }
        verdict = HIVEI_MIN(verdict, (uint64_t)HIVEI_VERDICT_UNABLE);
        hivei_put_weigh(job, &job->ballots[i], replica, (hivei_verdict)verdict, detail);
    }
    return true;
}

// A replica that is late is done without if as many have answered, and one that is silent if every
// record has been taken somewhere.
static bool hivei_put_is_settled(const hivei_put_job *job) {
    const hivei_lookup *lookup = &job->job.lookup;
    int states[HIVEI_ANSWERED + 1] = HIVEI_ZERO;
    for (size_t i = 0; i < lookup->count; i++) {
        states[lookup->candidates[i].state] +=
            !hivei_lookup_is_self(lookup, &lookup->candidates[i]);
    }
    bool decided = true;
    for (size_t i = 0; i < job->ballot_count; i++) {
        const hivei_ballot *ballot = &job->ballots[i];
        decided =
            decided && (ballot->taken > 0 || ballot->step > 0 ||
                        (ballot->refusal != HIVEI_VERDICT_TAKEN && states[HIVEI_ANSWERED] > 0));
    }
    return states[HIVEI_ASKED] == 0 && states[HIVEI_LATE] <= states[HIVEI_ANSWERED] &&
           (decided || states[HIVEI_LATE] + states[HIVEI_SILENT] == 0);
}

static void hivei_put_notify(void *owner, const hivei_peer *peer, hivei_news news,
                             hive_bytes reply) {
    hivei_put_job *job = (hivei_put_job *)owner;
    hivei_candidate *replica = hivei_lookup_find(&job->job.lookup, &peer->id);
    if (news >= HIVEI_LOST) {
        replica->query = NULL;
    }
    if (news == HIVEI_ANSWERED && !hivei_put_read_verdicts(job, &peer->id, reply)) {
        news = HIVEI_LOST;
    }
    replica->state = HIVEI_MAX(replica->state, news);
    if (hivei_put_is_settled(job)) {
        hivei_job_wake(&job->job);
    }
}

// Keeps the nearest that answered, and those among them that are overdue: they may only be busy.
static void hivei_put_choose_replicas(hivei_lookup *lookup) {
    size_t kept = 0;
    size_t answered = 0;
    for (size_t i = 0; i < lookup->count && answered < HIVEI_REPLICAS; i++) {
        hivei_candidate *candidate = &lookup->candidates[i];
        answered += candidate->state == HIVEI_ANSWERED;
        if (candidate->suspect && candidate->state != HIVEI_ANSWERED) {
            candidate->state = HIVEI_LOST;
        }
        kept = i + 1;
    }
    lookup->count = kept;
}

// Signs the records. The writer is as from hivei_message_allocate.
static hive_writer hivei_put_compose(hive_node *node, const hivei_digest *key,
                                     hivei_ballot *ballots, size_t count) {
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        bytes +=
            HIVEI_PUT_RECORD_BYTES + ballots[i].record.subkey.size + ballots[i].record.value.size;
    }
    hive_writer writer = hivei_message_allocate(node, bytes);
    hivei_message_begin(&writer, HIVEI_MESSAGE_STORE, key);
    hive_write_uint(&writer, HIVEI_ERRAND_PUT);
    hive_write_array(&writer, count);
    for (size_t i = 0; i < count; i++) {
        hivei_record *record = &ballots[i].record;
        record->version =
            ballots[i].step ? record->version + ballots[i].step : hivei_put_next_version(node);
        // Only this node's own past can have raised an owned version, so it is safe to go on from.
        if (record->kind == HIVEI_SLOT_OWNED &&
            hivei_version_is_above(record->version, node->dht->last_version)) {
            node->dht->last_version = record->version;
        }
        ballots[i].step = 0;
        ballots[i].taken = 0;
        hivei_record_sign(node, key, record);
        hivei_record_write(&writer, record, node->clock.now);
    }
    return writer;
}

static void hivei_put_send(hivei_put_job *job, hivei_candidate *replica, hive_bytes message) {
    hive_node *node = job->job.lookup.node;
    if (hivei_lookup_is_self(&job->job.lookup, replica)) {
        hivei_verdicts verdicts;
        hivei_put_read_verdicts(job, &node->identity.id,
                                hivei_answer_store_message(node, message, true, &verdicts));
        return;
    }
    hivei_query_way way = hivei_message_store_way(message, job->ballot_count);
    replica->query =
        hivei_query_start(node, &replica->contact, way, message, job, hivei_put_notify);
    replica->state = !replica->query                    ? HIVEI_LOST
                     : replica->state == HIVEI_ANSWERED ? HIVEI_ASKED
                                                        : HIVEI_SILENT;
}

static void hivei_put_round(hivei_put_job *job) {
    hivei_lookup *lookup = &job->job.lookup;
    hive_node *node = lookup->node;
    hivei_lookup_stop(lookup);
    hivei_put_choose_replicas(lookup);
    hive_writer message = hivei_put_compose(node, &lookup->key, job->ballots, job->ballot_count);
    if (!message.data) {
        hivei_op_fail_memory(&job->job.batch->op);
        return;
    }
    job->sent = true;
    job->rounds++;
    for (size_t i = 0; i < lookup->count; i++) {
        if (lookup->candidates[i].state != HIVEI_LOST) {
            hivei_put_send(job, &lookup->candidates[i], hivei_written(&message));
        }
    }
    hivei_release(&node->allocator, message.data);
    if (hivei_put_is_settled(job)) {
        hivei_job_wake(&job->job);
    }
}

static void hivei_put_explain(hivei_put_job *job, const hivei_ballot *ballot) {
    static const char *const limits[] = {"bytes in all (`storage_bytes`)",
                                         "bytes from one writer (`writer_storage_bytes`)",
                                         "subkeys under one key"};
    hive_error *error = hivei_job_failure(&job->job);
    hivei_text key = hivei_put_key_text((hivei_put *)job->job.batch, ballot->item);
    hivei_text peer = hivei_id_text(&ballot->refuser);
    if (ballot->step > 0) {
        hivei_fail(error, HIVE_E_LIMIT, "%s was overwritten %d times while it was being put",
                   key.text, HIVEI_PUT_ROUNDS);
    } else if (ballot->refusal == HIVEI_VERDICT_UNABLE) {
        hivei_fail(error, HIVE_E_MEMORY, "no replica took %s: peer %s is out of memory", key.text,
                   peer.text);
    } else if (ballot->refusal >= HIVEI_VERDICT_STORE_FULL) {
        hivei_fail(error, HIVE_E_LIMIT, "no replica took %s: peer %s has a limit of %llu %s",
                   key.text, peer.text, (unsigned long long)ballot->limit,
                   limits[ballot->refusal - HIVEI_VERDICT_STORE_FULL]);
    } else {
        hivei_fail(error, HIVE_E_DENIED,
                   "no replica took %s: peer %s refused it; is this node in its `allowed_ids`?",
                   key.text, peer.text);
    }
}

// Keeps the ballots that need another round, and returns whether one of them got no answer.
static bool hivei_put_tally(hivei_put_job *job) {
    hivei_put *put = (hivei_put *)job->job.batch;
    bool unanswered = false;
    size_t kept = 0;
    for (size_t i = 0; i < job->ballot_count; i++) {
        hivei_ballot *ballot = &job->ballots[i];
        int *replicas = &put->items[ballot->item].replicas;
        *replicas = ballot->taken > 0 ? ballot->taken : *replicas;
        bool ignored =
            *replicas == 0 && ballot->step == 0 && ballot->refusal == HIVEI_VERDICT_TAKEN;
        if (ignored || (ballot->step > 0 && job->rounds < HIVEI_PUT_ROUNDS)) {
            unanswered = unanswered || ignored;
            job->ballots[kept++] = *ballot;
        } else if (*replicas == 0) {
            hivei_put_explain(job, ballot);
        }
    }
    job->ballot_count = kept;
    return unanswered;
}

static void hivei_put_advance(hivei_job *base) {
    hivei_put_job *job = (hivei_put_job *)base;
    if (!job->sent && !hivei_lookup_has_answer(&base->lookup)) {
        hivei_job_retry(base, "no peer that holds records answers");
    } else if (!job->sent) {
        hivei_put_round(job);
    } else if (hivei_put_is_settled(job)) {
        bool unanswered = hivei_put_tally(job);
        if (job->ballot_count == 0) {
            hivei_job_finish(base);
        } else if (unanswered) {
            job->sent = false;
            job->rounds = 0;
            hivei_lookup_stop(&base->lookup);
            hivei_job_retry(base, "no replica answered the put; large records need TCP");
        } else {
            hivei_put_round(job);
        }
    }
}

// -- Jobs --

static bool hivei_put_same_key(const hivei_put_item *left, const hivei_put_item *right) {
    return memcmp(&left->key, &right->key, sizeof left->key) == 0;
}

// Whether any of `count` items from `first`, all of one key, is in the slot of item `index`.
static bool hivei_put_overlaps(const hivei_put *put, size_t index, const hivei_put *other,
                               size_t first, size_t count) {
    if (!hivei_put_same_key(&put->items[index], &other->items[first])) {
        return false;
    }
    hivei_record record = hivei_put_record(put, index);
    for (size_t i = first; i < first + count; i++) {
        hivei_record rival = hivei_put_record(other, i);
        if (rival.kind == record.kind && hivei_bytes_equal(rival.subkey, record.subkey)) {
            return true;
        }
    }
    return false;
}

static bool hivei_put_is_blocked(const hivei_put *put, size_t index) {
    HIVEI_EACH (job, &put->batch.op.node->dht->jobs, hivei_job, item) {
        if (job->batch->job_kind == put->batch.job_kind &&
            hivei_put_overlaps(put, index, (const hivei_put *)job->batch, job->first, job->count)) {
            return true;
        }
    }
    return false;
}

static size_t hivei_put_bytes(const hivei_put *put, size_t first, size_t count) {
    size_t bytes = 0;
    for (size_t i = first; i < first + count; i++) {
        bytes += HIVEI_PUT_RECORD_BYTES + put->items[i].subkey_size + put->items[i].value_size;
    }
    return bytes;
}

// Large records go a page's worth at a time, so that on a slow link no call runs out of time.
static size_t hivei_put_allowance(const hivei_batch *batch) {
    size_t bytes = 0;
    HIVEI_EACH (job, &batch->op.node->dht->jobs, hivei_job, item) {
        if (job->batch->job_kind == batch->job_kind) {
            bytes += hivei_put_bytes((const hivei_put *)job->batch, job->first, job->count);
        }
    }
    return HIVEI_PAGE_BYTES - HIVEI_MIN(bytes, HIVEI_PAGE_BYTES - HIVEI_DATAGRAM_MESSAGE_BYTES);
}

static size_t hivei_put_plan(const hivei_batch *batch) {
    const hivei_put *put = (const hivei_put *)batch;
    size_t first = batch->next;
    size_t allowance = hivei_put_allowance(batch);
    size_t count = 0;
    for (; count < HIVEI_STORE_RECORDS && first + count < batch->count; count++) {
        const hivei_put_item *item = &put->items[first + count];
        if (hivei_put_bytes(put, first, count + 1) > allowance ||
            !hivei_put_same_key(item, &put->items[first]) ||
            hivei_put_overlaps(put, first + count, put, first, count) ||
            hivei_put_is_blocked(put, first + count)) {
            break;
        }
    }
    return count;
}

static void hivei_put_begin(hivei_job *base) {
    hivei_put_job *job = (hivei_put_job *)base;
    const hivei_put *put = (const hivei_put *)base->batch;
    base->lookup.key = put->items[base->first].key;
    job->ballot_count = base->count;
    for (size_t i = 0; i < base->count; i++) {
        job->ballots[i].item = base->first + i;
        job->ballots[i].record = hivei_put_record(put, base->first + i);
    }
}

static const hivei_job_kind hivei_put_job_kind = {sizeof(hivei_put_job), hivei_put_plan,
                                                  hivei_put_begin, hivei_put_advance, NULL};

// -- The op --

static void hivei_put_destroy(hive_op *op) {
    hivei_release(&op->node->allocator, ((hivei_put *)op)->items);
    hivei_buffer_free(&op->node->allocator, &((hivei_put *)op)->bytes);
}

static const hivei_op_kind hivei_put_kind = {sizeof(hivei_put), hivei_batch_start, hivei_batch_stop,
                                             hivei_put_destroy};

static hive_status hivei_put_check(hive_bytes key, const hive_put *one, hive_error *error) {
    const hive_put_options *options = &one->options;
    size_t subkey_size = hivei_bytes_of_text(options->subkey).size;
    if (options->owned && options->subkey) {
        return hivei_fail(error, HIVE_E_INVALID, "%s: set `subkey` or `owned`, but not both",
                          hivei_key_text(key).text);
    }
    if (subkey_size > HIVE_MAX_KEY_BYTES) {
        return hivei_fail(error, HIVE_E_LIMIT, "%s: the subkey has %zu bytes; the limit is %d",
                          hivei_key_text(key).text, subkey_size, HIVE_MAX_KEY_BYTES);
    }
    if (options->lifetime_ms < 0) {
        return hivei_fail(error, HIVE_E_INVALID, "%s: the lifetime is negative",
                          hivei_key_text(key).text);
    }
    if (options->lifetime_ms > HIVEI_RECORD_LONGEST_LIFETIME_MS) {
        return hivei_fail(error, HIVE_E_LIMIT, "%s: the lifetime is over the limit of 366 days",
                          hivei_key_text(key).text);
    }
    if (!one->remove && one->size > HIVE_MAX_VALUE_BYTES) {
        return hivei_fail(error, HIVE_E_LIMIT, "%s: the value has %zu bytes; the limit is %d",
                          hivei_key_text(key).text, one->size, HIVE_MAX_VALUE_BYTES);
    }
    if (!one->remove && (!one->value || !hivei_is_one_value(hivei_bytes(one->value, one->size)))) {
        return hivei_fail(error, HIVE_E_INVALID,
                          "%s: the value is not exactly one msgpack value; build it with a "
                          "hive_writer",
                          hivei_key_text(key).text);
    }
    return HIVE_OK;
}

// `one->key` is ignored. A failure is left in the batch.
static void hivei_put_add(hivei_put *put, hive_bytes key, const hive_put *one) {
    hive_node *node = put->batch.op.node;
    hive_error *error = &put->batch.failure;
    hive_bytes subkey = hivei_bytes_of_text(one->options.subkey);
    hive_bytes value = hivei_bytes(one->value, one->remove ? 0 : one->size);
    if (error->status != HIVE_OK || hivei_key_check(key, error) != HIVE_OK ||
        hivei_put_check(key, one, error) != HIVE_OK) {
        return;
    }
    hive_error breach;
    if (!put->batch.internal && !one->remove &&
        hivei_schema_check(hivei_schema_find(node, key), value, &breach) != HIVE_OK) {
        hivei_fail(error, HIVE_E_SCHEMA, "%s breaks its schema: %s", hivei_key_text(key).text,
                   breach.message);
        return;
    }
    hivei_put_item *item = &put->items[put->batch.count];
    item->key = hivei_record_key(key);
    item->offset = put->bytes.size;
    item->name_size = (uint32_t)key.size;
    item->subkey_size = (uint32_t)subkey.size;
    item->value_size = (uint32_t)value.size;
    item->kind = one->options.owned    ? HIVEI_SLOT_OWNED
                 : one->options.subkey ? HIVEI_SLOT_SHARED
                                       : HIVEI_SLOT_PLAIN;
    item->lifetime_ms =
        one->options.lifetime_ms ? one->options.lifetime_ms : HIVEI_PUT_DEFAULT_LIFETIME_MS;
    if (hivei_buffer_append(&node->allocator, &put->bytes, key.data, key.size) &&
        hivei_buffer_append(&node->allocator, &put->bytes, subkey.data, subkey.size) &&
        hivei_buffer_append(&node->allocator, &put->bytes, value.data, value.size)) {
        put->batch.count++;
    } else {
        hivei_fail_memory(error);
    }
}

// Refuses a list that by itself has too many subkeys under one key.
static void hivei_put_check_subkeys(hivei_put *put) {
    typedef struct {
        hivei_entry entry;
        size_t subkeys;
    } tally;
    const hive_allocator *allocator = &put->batch.op.node->allocator;
    hive_error *error = &put->batch.failure;
    hivei_table table = HIVEI_ZERO;
    tally *tallies = HIVEI_NEW(allocator, tally, put->batch.count);
    for (size_t i = 0; i < put->batch.count && error->status == HIVE_OK; i++) {
        const hivei_put_item *item = &put->items[i];
        hive_bytes key = hivei_digest_bytes(&item->key);
        tally *found = HIVEI_FIND(&table, key, tally, entry);
        if (!tallies || (!found && !hivei_table_add(allocator, &table, &tallies[i].entry, key))) {
            hivei_fail_memory(error);
        } else if (item->kind == HIVEI_SLOT_SHARED && item->value_size > 0 &&
                   ++(found ? found : &tallies[i])->subkeys > HIVE_MAX_SUBKEYS) {
            hivei_fail(error, HIVE_E_LIMIT, "%s is given more subkeys than the limit of %d",
                       hivei_put_key_text(put, i).text, HIVE_MAX_SUBKEYS);
        }
    }
    hivei_table_free(allocator, &table);
    hivei_release(allocator, tallies);
}

// An op with room for `count` items, to be added and then launched. NULL if memory is out.
static hivei_put *hivei_put_new(hive_node *node, const void *list, size_t count) {
    hivei_put *put = (hivei_put *)hivei_op_new(node, &hivei_put_kind);
    if (put && hivei_batch_check(list, count, &put->batch.failure) == HIVE_OK) {
        put->batch.job_kind = &hivei_put_job_kind;
        put->batch.writes = true;
        put->items = HIVEI_NEW(&node->allocator, hivei_put_item, count);
        if (!put->items) {
            hivei_fail_memory(&put->batch.failure);
        }
    }
    return put;
}

// -- Public --

hive_op *hive_dht_put_many(hive_node *node, const hive_put *puts, size_t count) {
    hivei_enter(node);
    hivei_put *put = hivei_put_new(node, puts, count);
    for (size_t i = 0; put && i < count && put->batch.failure.status == HIVE_OK; i++) {
        hivei_put_add(put, hivei_bytes_of_text(puts[i].key), &puts[i]);
    }
    if (put && put->batch.count > HIVE_MAX_SUBKEYS) {
        hivei_put_check_subkeys(put);
    }
    hive_op *op = put ? hivei_batch_launch(&put->batch) : NULL;
    hivei_leave(node);
    return op;
}

hive_op *hive_dht_put(hive_node *node, const char *key, const void *value, size_t size,
                      const hive_put_options *options) {
    hive_put_options defaults = HIVEI_ZERO;
    hive_put one = {key, value, size, options ? *options : defaults, false};
    return hive_dht_put_many(node, &one, 1);
}

hive_op *hive_dht_delete(hive_node *node, const char *key, const hive_put_options *options) {
    hive_put_options defaults = HIVEI_ZERO;
    hive_put one = {key, NULL, 0, options ? *options : defaults, true};
    return hive_dht_put_many(node, &one, 1);
}

int hive_dht_replicas(const hive_op *op, size_t index) {
    const hivei_put *put = (const hivei_put *)op;
    bool known = op && op->kind == &hivei_put_kind && hive_op_status(op) != HIVE_PENDING;
    return known && index < put->batch.count ? put->items[index].replicas : 0;
}

// >>handover: keeps each record on the nodes nearest to its key, as nodes come and go
//
// Soon after the table changes, a sweep visits every key held here. Each peer that has become a
// replica of it since the last sweep, or is back after a silence, gets a transfer:
//
//   FIND --the same fingerprint--> done
//        --another--> STORE, page by page --> done
//
// A receiver that learns something passes it on in its own next sweep, so records reach the nearest
// nodes even if the first holder doesn't know them. A holder that is displaced hands over once, and
// keeps its copy until that expires.

#define HIVEI_HANDOVER_DELAY (20 * HIVEI_MILLISECOND) // up to thrice this, so holders take turns

enum {
    HIVEI_HANDOVER_TRANSFERS = 16,
    HIVEI_HANDOVER_SLICE = 256 // keys
};

typedef struct hivei_handover {
    hive_node *node;
    hivei_timer timer;
    hivei_task task;
    size_t unvisited;   // keys, at the front of the store's list
    int64_t doubted_at; // what was in step until then is compared again
    hivei_list transfers;
    size_t transfer_count;
} hivei_handover;

typedef struct {
    hivei_list item;
    hivei_handover *handover;
    hivei_digest key;
    hivei_contact contact;
    bool compared;
    uint64_t cursor;
} hivei_transfer;

static void hivei_handover_sweep(hivei_task *task);

static void hivei_handover_resume(hivei_handover *handover) {
    if (handover->unvisited > 0) {
        hivei_task_queue(&handover->node->slices, &handover->task, hivei_handover_sweep);
    }
}

// -- Transfers --

// One that failed is tried again by the next sweep.
static void hivei_transfer_end(hivei_transfer *transfer, bool succeeded) {
    hivei_handover *handover = transfer->handover;
    hivei_stock *stock = hivei_store_find(&handover->node->dht->store, &transfer->key);
    if (stock && !succeeded) {
        stock->synced_at = INT64_MIN;
        stock->displaced = false;
    }
    hivei_list_remove(&transfer->item);
    hivei_release(&handover->node->allocator, transfer);
    handover->transfer_count--;
    hivei_handover_resume(handover);
}

static void hivei_transfer_notify(void *owner, const hivei_peer *peer, hivei_news news,
                                  hive_bytes reply);

static bool hivei_transfer_send_page(hivei_transfer *transfer, const hivei_stock *stock) {
    hive_node *node = transfer->handover->node;
    hivei_page page =
        hivei_store_page(stock, transfer->cursor, HIVEI_PAGE_BYTES, HIVEI_STORE_RECORDS);
    transfer->cursor = page.next;
    hive_writer writer = hivei_message_allocate(node, page.bytes);
    hivei_message_begin(&writer, HIVEI_MESSAGE_STORE, &transfer->key);
    hive_write_uint(&writer, page.next ? HIVEI_ERRAND_HANDOVER : HIVEI_ERRAND_HANDOVER_END);
    hivei_store_write_page(&writer, &page);
    hive_bytes message = hivei_written(&writer);
    bool sent = writer.data && hivei_query_start(node, &transfer->contact,
                                                 hivei_message_store_way(message, page.count),
                                                 message, transfer, hivei_transfer_notify);
    hivei_release(&node->allocator, writer.data);
    return sent;
}

static void hivei_transfer_notify(void *owner, const hivei_peer *peer, hivei_news news,
                                  hive_bytes reply) {
    hivei_transfer *transfer = (hivei_transfer *)owner;
    const hivei_stock *stock =
        hivei_store_find(&transfer->handover->node->dht->store, &transfer->key);
    if (news < HIVEI_LOST) {
        return;
    }
    hivei_finding finding;
    if (news == HIVEI_LOST || peer->announced.port == 0 ||
        (!transfer->compared && !hivei_finding_read(reply, &finding))) {
        hivei_transfer_end(transfer, false);
        return;
    }
    bool complete =
        !stock || (transfer->compared ? transfer->cursor == 0
                                      : finding.fingerprint == stock->shelf.fingerprint);
    transfer->compared = true;
    if (complete || !hivei_transfer_send_page(transfer, stock)) {
        hivei_transfer_end(transfer, complete);
    }
}

static void hivei_transfer_start(hivei_handover *handover, hivei_stock *stock,
                                 const hivei_peer *peer) {
    hive_node *node = handover->node;
    hivei_transfer *transfer = HIVEI_NEW(&node->allocator, hivei_transfer, 1);
    if (!transfer) {
        stock->synced_at = INT64_MIN;
        return;
    }
    transfer->handover = handover;
    transfer->key = stock->key;
    transfer->contact = hivei_peer_contact(peer);
    hivei_list_append(&handover->transfers, &transfer->item);
    handover->transfer_count++;
    uint8_t buffer[HIVEI_MESSAGE_HEAD_BYTES];
    if (!hivei_query_start(node, &transfer->contact, HIVEI_QUERY_READS,
                           hivei_message_find(buffer, &stock->key, false), transfer,
                           hivei_transfer_notify)) {
        hivei_transfer_end(transfer, false);
    }
}

// -- Sweeps --

static void hivei_handover_visit(hivei_handover *handover, hivei_stock *stock) {
    hive_node *node = handover->node;
    hivei_replica_set set = hivei_routing_replicas(node, &stock->key);
    if (stock->displaced && !set.has_self) {
        return;
    }
    int64_t synced_at = stock->synced_at > handover->doubted_at ? stock->synced_at : INT64_MIN;
    uint64_t radius = stock->radius;
    stock->synced_at = node->clock.now;
    stock->radius = set.radius;
    stock->displaced = !set.has_self && set.count > 0;
    for (size_t i = 0; i < set.count; i++) {
        const hivei_route *route = set.routes[i];
        if (route->since >= synced_at ||
            (route->position ^ hivei_position(stock->key.bytes)) > radius) {
            hivei_transfer_start(handover, stock, route->peer);
        }
    }
}

// Keys go to the back of the list as they are visited, so the store may change in between.
static void hivei_handover_sweep(hivei_task *task) {
    hivei_handover *handover = HIVEI_OWNER(task, hivei_handover, task);
    hivei_store *store = &handover->node->dht->store;
    handover->unvisited = HIVEI_MIN(handover->unvisited, store->stocks_by_key.count);
    for (int i = 0; i < HIVEI_HANDOVER_SLICE && handover->unvisited > 0; i++) {
        if (handover->transfer_count + HIVEI_REPLICAS > HIVEI_HANDOVER_TRANSFERS) {
            return;
        }
        hivei_stock *stock = HIVEI_FIRST(&store->stocks, hivei_stock, item);
        hivei_list_append(&store->stocks, &stock->item);
        handover->unvisited--;
        hivei_handover_visit(handover, stock);
    }
    hivei_handover_resume(handover);
}

static void hivei_handover_due(hivei_timer *timer) {
    hivei_handover *handover = HIVEI_OWNER(timer, hivei_handover, timer);
    handover->unvisited = handover->node->dht->store.stocks_by_key.count;
    hivei_handover_resume(handover);
}

static void hivei_handover_schedule(hive_node *node) {
    hivei_handover *handover = node->dht->handover;
    if (node->dht->store.record_count > 0 && !hivei_timer_running(&handover->timer)) {
        int64_t jitter = (int64_t)(hivei_random64(node) % (2 * HIVEI_HANDOVER_DELAY));
        hivei_timer_start(&node->clock, &handover->timer, HIVEI_HANDOVER_DELAY + jitter,
                          hivei_handover_due);
    }
}

// Compares every key with every replica, for what went wrong with no change to the table.
static void hivei_handover_compare_all(hive_node *node) {
    node->dht->handover->doubted_at = node->clock.now;
    hivei_handover_schedule(node);
}

// The queries go with the routing table, and give no more news.
static void hivei_handover_close(hive_node *node) {
    hivei_handover *handover = node->dht->handover;
    if (handover) {
        hivei_timer_stop(&handover->timer);
        hivei_task_cancel(&handover->task);
        HIVEI_EACH (transfer, &handover->transfers, hivei_transfer, item) {
            hivei_release(&node->allocator, transfer);
        }
        hivei_release(&node->allocator, handover);
    }
}

// >>upkeep: joins through the seeds, keeps the routing table true, and opens and closes the DHT
//
//   seed   asked with WHO --HERE--> answering --no HERE for a second--> asked, with back-off
//   walk   Each time a seed starts to answer, a lookup of this node's own position starts from that
//          seed alone. The first is the join, and a later one mends a split.
//          A refresh is the same lookup from any peer, and then short ones into thin buckets.
//   tick   pings the peers that have not been heard for long, or whose back-off has passed.

#define HIVEI_SEED_FIRST_RETRY (50 * HIVEI_MILLISECOND)
#define HIVEI_SEED_GRACE (250 * HIVEI_MILLISECOND) // for other seeds, once one is this node itself
// The longest waits between two WHOs: before the join, in a small swarm, and in a large one.
#define HIVEI_SEED_JOINING_PERIOD (500 * HIVEI_MILLISECOND)
#define HIVEI_SEED_SMALL_PERIOD (5 * HIVEI_SECOND)
#define HIVEI_SEED_LARGE_PERIOD (60 * HIVEI_SECOND)
#define HIVEI_UPKEEP_TICK (2 * HIVEI_SECOND)
#define HIVEI_UPKEEP_NEAR_PING (60 * HIVEI_SECOND)
#define HIVEI_UPKEEP_FAR_PING (900 * HIVEI_SECOND)
#define HIVEI_UPKEEP_FIRST_REFRESH (500 * HIVEI_MILLISECOND) // grows while the neighbours stay
#define HIVEI_UPKEEP_LONGEST_REFRESH (600 * HIVEI_SECOND)
#define HIVEI_UPKEEP_REFRESH_AFTER_LOSS (5 * HIVEI_SECOND)
#define HIVEI_UPKEEP_COMPARE_PERIOD (3600 * HIVEI_SECOND)

enum {
    HIVEI_UPKEEP_NEIGHBOURS = 2 * HIVEI_REPLICAS, // those that share keys with this node
    HIVEI_UPKEEP_SMALL_TABLE = 32,
    HIVEI_UPKEEP_PINGS_PER_TICK = 16,
    // Short walks to different points spread a bucket's peers, which saves hops later.
    HIVEI_UPKEEP_PEERS_PER_WALK = 2,
    HIVEI_UPKEEP_DETOURS = 12 // in one refresh, into buckets that are empty
};

typedef struct {
    hive_node *node;
    hivei_contact contact;
    hivei_fresh token;
    hivei_timer timer;
    hive_status status;
    uint8_t refusal; // the hivei_datagram_kind behind HIVE_E_DENIED
    bool is_self;
    bool needs_walk;
    int unanswered;
    int64_t first_unanswered; // by the patience clock
    int64_t round_trip;
} hivei_seed;

typedef struct hivei_upkeep {
    hive_node *node;
    hivei_seed *seeds;
    size_t seed_count;
    hivei_timer grace_timer;

    hivei_lookup *walk; // NULL between walks
    hivei_seed *walk_seed;
    int walk_bucket;      // or -1, for this node's own position
    uint64_t walk_before; // the bucket's live peers, or a fingerprint of the neighbours
    hivei_task walk_task;
    bool needs_refresh;
    int next_bucket; // or -1
    int detours;
    bool needs_detour;
    int64_t refresh_period;
    hivei_timer refresh_timer;

    hivei_timer tick_timer;
    int64_t compared_at;
    bool was_client;
} hivei_upkeep;

// -- Walks --

static uint64_t hivei_upkeep_neighbours(const hivei_dht *dht, int *farthest_bucket) {
    const hivei_route *nearest[HIVEI_REPLICAS];
    size_t count = hivei_routing_nearest(dht, dht->position, false, nearest, HIVEI_REPLICAS);
    uint64_t fingerprint = 0;
    for (size_t i = 0; i < count; i++) {
        fingerprint += nearest[i]->position;
    }
    *farthest_bucket =
        count == HIVEI_REPLICAS ? hivei_routing_bucket(dht, nearest[count - 1]->position) : -1;
    return fingerprint;
}

static size_t hivei_upkeep_live(const hivei_dht *dht, int bucket) {
    hivei_route *spare = NULL;
    return hivei_routing_survey(dht, bucket, &spare);
}

static void hivei_upkeep_next_walk(hivei_task *task);

static void hivei_upkeep_wake(hivei_upkeep *upkeep) {
    hivei_defer(upkeep->node, &upkeep->walk_task, hivei_upkeep_next_walk);
}

static void hivei_upkeep_walked(hivei_lookup *lookup) {
    hivei_upkeep_wake(lookup->node->dht->upkeep);
}

static void hivei_upkeep_bucket_grew(hivei_lookup *lookup, const hivei_contact *from,
                                     const hivei_finding *finding) {
    (void)from;
    (void)finding;
    hivei_upkeep *upkeep = lookup->node->dht->upkeep;
    size_t live = hivei_upkeep_live(lookup->node->dht, upkeep->walk_bucket);
    if (live >= upkeep->walk_before + HIVEI_UPKEEP_PEERS_PER_WALK) {
        hivei_lookup_stop(lookup);
        hivei_upkeep_wake(upkeep);
    }
}

static void hivei_upkeep_refresh_due(hivei_timer *timer) {
    hivei_upkeep *upkeep = HIVEI_OWNER(timer, hivei_upkeep, refresh_timer);
    upkeep->needs_refresh = true;
    hivei_upkeep_wake(upkeep);
}

static void hivei_upkeep_refresh_within(hivei_upkeep *upkeep, int64_t delay) {
    hive_node *node = upkeep->node;
    hivei_timer *timer = &upkeep->refresh_timer;
    if (!hivei_timer_running(timer) || timer->due > node->clock.now + delay) {
        delay -= (int64_t)(hivei_random64(node) % (uint64_t)(delay / 4));
        hivei_timer_start(&node->clock, timer, delay, hivei_upkeep_refresh_due);
    }
}

// Any live peer. Nodes that join at the same moment can form a group that knows only itself, and a
// walk that starts among the neighbours would never get out of it.
static bool hivei_upkeep_pick_start(hive_node *node, hivei_contact *start) {
    const hivei_route *route = NULL;
    if (hivei_routing_nearest(node->dht, hivei_random64(node), false, &route, 1) > 0) {
        *start = hivei_peer_contact(route->peer);
    }
    return route != NULL;
}

static void hivei_upkeep_walk(hivei_upkeep *upkeep, hivei_seed *seed, int bucket) {
    hive_node *node = upkeep->node;
    hivei_lookup *walk = HIVEI_NEW(&node->allocator, hivei_lookup, 1);
    if (!walk) {
        hivei_upkeep_refresh_within(upkeep, HIVEI_UPKEEP_FIRST_REFRESH);
        return;
    }
    int farthest = 0;
    uint64_t target = node->dht->position;
    upkeep->walk_before = hivei_upkeep_neighbours(node->dht, &farthest);
    if (bucket >= 0) {
        target ^= (hivei_random64(node) | (uint64_t)1 << 63) >> bucket;
        upkeep->walk_before = hivei_upkeep_live(node->dht, bucket);
        walk->found = hivei_upkeep_bucket_grew;
    }
    hivei_contact start;
    bool has_start = seed != NULL;
    if (seed) {
        seed->needs_walk = false;
        start = seed->contact;
    } else if (bucket < 0 || upkeep->needs_detour) {
        has_start = hivei_upkeep_pick_start(node, &start);
    }
    hivei_store64(walk->key.bytes, __builtin_bswap64(target));
    walk->node = node;
    walk->done = hivei_upkeep_walked;
    upkeep->walk = walk;
    upkeep->walk_seed = seed;
    upkeep->walk_bucket = bucket;
    hivei_lookup_start(walk, has_start ? &start : NULL);
}

static void hivei_upkeep_join(hivei_upkeep *upkeep) {
    hivei_timer_stop(&upkeep->grace_timer);
    if (!upkeep->node->joined) {
        hivei_log(upkeep->node, HIVE_LOG_INFO, "joined as %s at %s",
                  hivei_id_text(&upkeep->node->identity.id).text, upkeep->node->address_text.text);
        upkeep->node->dht->joined_at = upkeep->node->clock.now;
        hivei_set_joined(upkeep->node);
    }
}

static void hivei_seed_ask(hivei_timer *timer);

// A bucket outside the neighbourhood is hardly ever empty by chance.
static void hivei_upkeep_end_bucket_walk(hivei_upkeep *upkeep) {
    size_t live = hivei_upkeep_live(upkeep->node->dht, upkeep->walk_bucket);
    upkeep->needs_detour = live == 0 && upkeep->detours++ < HIVEI_UPKEEP_DETOURS;
    upkeep->next_bucket -= live <= upkeep->walk_before && !upkeep->needs_detour;
}

static void hivei_upkeep_end_own_walk(hivei_upkeep *upkeep) {
    hive_node *node = upkeep->node;
    bool stayed = hivei_upkeep_neighbours(node->dht, &upkeep->next_bucket) == upkeep->walk_before;
    int64_t longer = HIVEI_MIN(4 * upkeep->refresh_period, HIVEI_UPKEEP_LONGEST_REFRESH);
    upkeep->refresh_period = stayed ? longer : HIVEI_UPKEEP_FIRST_REFRESH;
    hivei_upkeep_refresh_within(upkeep, upkeep->refresh_period);
    upkeep->detours = 0;
    // A client may be gone in a moment, and nobody routes through it.
    if (node->client && upkeep->walk_seed) {
        upkeep->next_bucket = -1;
    }
}

static void hivei_upkeep_end_walk(hivei_upkeep *upkeep) {
    hive_node *node = upkeep->node;
    hivei_seed *seed = upkeep->walk_seed;
    (upkeep->walk_bucket < 0 ? hivei_upkeep_end_own_walk : hivei_upkeep_end_bucket_walk)(upkeep);
    // A walk that fills no place in the table has failed, or has met only clients so far.
    if (seed && upkeep->walk->replies > 0 && node->dht->routes.size > 0) {
        hivei_upkeep_join(upkeep);
    } else if (seed) {
        if (upkeep->walk->replies > 0) {
            hivei_fail(&node->join_error, HIVE_E_UNREACHABLE,
                       "can't join: the peer at %s is a client and leads to no other; put a node "
                       "that is not one in `peers`",
                       hivei_address_text(&seed->contact.address).text);
        }
        seed->status = HIVE_E_UNREACHABLE;
        hivei_timer_start(&node->clock, &seed->timer, HIVEI_SEED_JOINING_PERIOD, hivei_seed_ask);
    }
    hivei_release(&node->allocator, upkeep->walk);
    upkeep->walk = NULL;
}

static void hivei_upkeep_next_walk(hivei_task *task) {
    hivei_upkeep *upkeep = HIVEI_OWNER(task, hivei_upkeep, walk_task);
    if (upkeep->walk && upkeep->walk->running) {
        return;
    }
    if (upkeep->walk) {
        hivei_upkeep_end_walk(upkeep);
    }
    for (size_t i = 0; i < upkeep->seed_count; i++) {
        if (upkeep->seeds[i].needs_walk) {
            hivei_upkeep_walk(upkeep, &upkeep->seeds[i], -1);
            return;
        }
    }
    while (upkeep->next_bucket >= 0 &&
           hivei_upkeep_live(upkeep->node->dht, upkeep->next_bucket) >= HIVEI_REPLICAS) {
        upkeep->next_bucket--;
    }
    if (upkeep->next_bucket >= 0) {
        hivei_upkeep_walk(upkeep, NULL, upkeep->next_bucket);
    } else if (upkeep->needs_refresh) {
        upkeep->needs_refresh = false;
        hivei_upkeep_walk(upkeep, NULL, -1);
    }
}

// -- Seeds --

static void hivei_seed_describe(const hivei_seed *seed, hive_error *state) {
    const char *cause = "does not answer: check that a node runs there, and that no firewall "
                        "blocks UDP to that port";
    if (seed->status == HIVE_OK) {
        cause = seed->is_self ? "is this node" : "answers";
    } else if (seed->status == HIVE_PENDING) {
        cause = "has not answered yet";
    } else if (seed->status == HIVE_E_DENIED) {
        static const char *const refusals[] = {
            "is not in this node's `allowed_ids`", "speaks another version of the protocol",
            "has a different secret: give every peer the same `secret`",
            "does not have this node in its `allowed_ids`",
            "has this node's identity: give each node an `identity_file` of its own"};
        cause = refusals[seed->refusal];
    }
    hivei_fail(state, seed->status, "the peer at %s %s",
               hivei_address_text(&seed->contact.address).text, cause);
}

// A refusal says more than a silence, so it is the one that is named.
static void hivei_upkeep_explain(hivei_upkeep *upkeep) {
    hivei_seed named = upkeep->seeds[0];
    for (size_t i = upkeep->seed_count; i-- > 0;) {
        named = upkeep->seeds[i].status == HIVE_E_DENIED ? upkeep->seeds[i] : named;
    }
    named.status = named.status == HIVE_E_DENIED ? HIVE_E_DENIED : HIVE_E_UNREACHABLE;
    hive_error state;
    hivei_seed_describe(&named, &state);
    if (upkeep->seed_count == 1) {
        hivei_fail(&upkeep->node->join_error, named.status, "can't join: %s", state.message);
    } else {
        hivei_fail(&upkeep->node->join_error, named.status,
                   "can't join through any of %zu peers: %s", upkeep->seed_count, state.message);
    }
}

static int64_t hivei_seed_period(const hive_node *node) {
    size_t count = 0;
    hivei_routes(node->dht, &count);
    return !node->joined                      ? HIVEI_SEED_JOINING_PERIOD
           : count < HIVEI_UPKEEP_SMALL_TABLE ? HIVEI_SEED_SMALL_PERIOD
                                              : HIVEI_SEED_LARGE_PERIOD;
}

static void hivei_seed_ask(hivei_timer *timer) {
    hivei_seed *seed = HIVEI_OWNER(timer, hivei_seed, timer);
    hive_node *node = seed->node;
    if (seed->unanswered == 0) {
        seed->first_unanswered = node->patience.now;
    } else if (node->patience.now - seed->first_unanswered >= HIVEI_DATAGRAM_PATIENCE &&
               seed->status != HIVE_E_UNREACHABLE) {
        seed->status = HIVE_E_UNREACHABLE;
        hivei_upkeep_explain(node->dht->upkeep);
    }
    hivei_datagram_signal(node, &seed->contact.address, HIVEI_DATAGRAM_WHO, &seed->token,
                          (uint64_t)node->patience.now);
    int64_t delay = (HIVEI_SEED_FIRST_RETRY + seed->round_trip) << seed->unanswered;
    seed->unanswered += seed->unanswered < 16;
    hivei_timer_start(&node->clock, timer, HIVEI_MIN(delay, hivei_seed_period(node)),
                      hivei_seed_ask);
}

static void hivei_upkeep_grace_over(hivei_timer *timer) {
    hivei_upkeep *upkeep = HIVEI_OWNER(timer, hivei_upkeep, grace_timer);
    if (upkeep->walk && upkeep->walk_seed && upkeep->walk->replies > 0) {
        hivei_timer_start(&upkeep->node->patience, timer, HIVEI_SEED_GRACE,
                          hivei_upkeep_grace_over);
    } else {
        hivei_upkeep_join(upkeep);
    }
}

// Anyone can reflect this node's WHO and HERE, so a seed that has said so is still asked again.
static void hivei_seed_is_self(hivei_seed *seed) {
    hivei_upkeep *upkeep = seed->node->dht->upkeep;
    seed->is_self = true;
    seed->status = HIVE_OK;
    seed->contact.id = seed->node->identity.id;
    if (upkeep->seed_count == 1) {
        hivei_upkeep_join(upkeep);
    } else if (!seed->node->joined) {
        hivei_timer_start(&seed->node->patience, &upkeep->grace_timer, HIVEI_SEED_GRACE,
                          hivei_upkeep_grace_over);
    }
}

// A seed that has restarted knows nobody, so that too calls for a walk.
static void hivei_seed_is_here(hivei_seed *seed, const hivei_datagram_header *header) {
    hive_node *node = seed->node;
    const hivei_peer *peer = hivei_peer_find(node, &header->sender);
    bool known = peer && peer->failures == 0 && peer->run == hivei_load32(header->run.bytes);
    bool in_table = known && hivei_routing_find(node->dht, peer);
    if (!known || (seed->status != HIVE_OK && !(in_table && node->joined))) {
        seed->needs_walk = node->dht->upkeep->walk == NULL || node->dht->upkeep->walk_seed != seed;
        hivei_upkeep_wake(node->dht->upkeep);
    }
    seed->status = HIVE_OK;
    seed->contact.id = header->sender;
    int64_t sample = node->patience.now - (int64_t)hivei_load64(header->counter);
    seed->round_trip = HIVEI_MAX(HIVEI_MIN(sample, HIVEI_DATAGRAM_LONGEST_BACKOFF), 1);
    if (node->datagrams->round_trip == 0) {
        node->datagrams->round_trip = seed->round_trip;
    }
}

static void hivei_seed_refused(hivei_seed *seed, uint8_t refusal) {
    bool is_news = seed->status != HIVE_E_DENIED || seed->refusal != refusal;
    seed->status = HIVE_E_DENIED;
    seed->refusal = refusal;
    if (is_news) {
        hive_error state;
        hivei_seed_describe(seed, &state);
        hivei_log(seed->node, HIVE_LOG_WARNING, "%s", state.message);
        hivei_upkeep_explain(seed->node->dht->upkeep);
    }
}

static void hivei_seed_answered(hive_node *node, const hivei_datagram_header *header) {
    hivei_upkeep *upkeep = node->dht->upkeep;
    hivei_seed *seed = NULL;
    for (size_t i = 0; i < upkeep->seed_count; i++) {
        seed =
            hivei_fresh_equal(&upkeep->seeds[i].token, &header->ticket) ? &upkeep->seeds[i] : seed;
    }
    if (!seed || seed->unanswered == 0 ||
        hivei_load64(header->counter) > (uint64_t)node->patience.now) {
        return;
    }
    seed->unanswered = 0;
    seed->status = seed->is_self ? HIVE_PENDING : seed->status;
    seed->is_self = false;
    hivei_random(node, &seed->token, sizeof seed->token);
    hivei_timer_start(&node->clock, &seed->timer, hivei_seed_period(node), hivei_seed_ask);
    if (header->kind == HIVEI_DATAGRAM_HERE &&
        hivei_fresh_equal(&header->run, &node->datagrams->run)) {
        hivei_seed_is_self(seed);
    } else if (header->kind != HIVEI_DATAGRAM_HERE ||
               hivei_id_equal(&header->sender, &node->identity.id)) {
        hivei_seed_refused(seed, header->kind);
    } else if (!hivei_is_allowed(node, &header->sender)) {
        hivei_seed_refused(seed, HIVEI_DATAGRAM_WHO);
    } else {
        hivei_seed_is_here(seed, header);
    }
}

// -- Ticks --

// The distance of the farthest neighbour.
static uint64_t hivei_upkeep_reach(const hivei_dht *dht) {
    const hivei_route *nearest[HIVEI_UPKEEP_NEIGHBOURS];
    size_t count = hivei_routing_nearest(dht, dht->position, false, nearest, HIVEI_COUNT(nearest));
    return count == HIVEI_COUNT(nearest) ? nearest[count - 1]->position ^ dht->position
                                         : UINT64_MAX;
}

static void hivei_upkeep_ping(hive_node *node, bool everyone) {
    const hivei_dht *dht = node->dht;
    uint64_t reach = hivei_upkeep_reach(dht);
    size_t count = 0;
    const hivei_route *routes = hivei_routes(dht, &count);
    int pings = 0;
    for (size_t i = 0; i < count && (everyone || pings < HIVEI_UPKEEP_PINGS_PER_TICK); i++) {
        const hivei_peer *peer = routes[i].peer;
        bool near = (routes[i].position ^ dht->position) <= reach;
        int64_t due = peer->failures > 0 ? peer->retry_at
                                         : peer->heard_at + (near ? HIVEI_UPKEEP_NEAR_PING
                                                                  : HIVEI_UPKEEP_FAR_PING);
        if (everyone || (node->clock.now >= due && !hivei_list_linked(&peer->exchanges))) {
            hivei_contact contact = hivei_peer_contact(peer);
            hivei_query_ping(node, &contact, everyone ? HIVEI_QUERY_WRITES : HIVEI_QUERY_READS);
            pings++;
        }
    }
}

// Leaves the others' tables, and hands over what is held here, if the node has become a client.
// The next tick does this too, so calling it is only quicker.
static void hivei_dht_notice_client(hive_node *node) {
    hivei_upkeep *upkeep = node->dht->upkeep;
    if (node->client && !upkeep->was_client) {
        upkeep->was_client = true;
        hivei_datagram_tell_all(node);
        hivei_upkeep_ping(node, true);
        hivei_handover_compare_all(node);
        if (node->dht->became_client) {
            node->dht->became_client(node);
        }
    }
}

static void hivei_upkeep_tick(hivei_timer *timer) {
    hivei_upkeep *upkeep = HIVEI_OWNER(timer, hivei_upkeep, tick_timer);
    hive_node *node = upkeep->node;
    hivei_timer_start(&node->clock, timer, HIVEI_UPKEEP_TICK, hivei_upkeep_tick);
    hivei_dht_notice_client(node);
    hivei_upkeep_ping(node, false);
    if (node->clock.now - upkeep->compared_at >= HIVEI_UPKEEP_COMPARE_PERIOD) {
        upkeep->compared_at = node->clock.now;
        hivei_handover_compare_all(node);
    }
}

static void hivei_upkeep_peer_failed(hive_node *node, hivei_peer *peer) {
    hivei_dht *dht = node->dht;
    if (hivei_routing_failed(node, peer)) {
        hivei_log(node, HIVE_LOG_DEBUG, "peer %s at %s is silent", hivei_id_text(&peer->id).text,
                  hivei_address_text(&peer->announced).text);
        hivei_handover_schedule(node);
        if ((hivei_position(peer->id.bytes) ^ dht->position) <= hivei_upkeep_reach(dht)) {
            hivei_upkeep_refresh_within(dht->upkeep, HIVEI_UPKEEP_REFRESH_AFTER_LOSS);
        }
    }
}

// -- Opening and closing --

static void hivei_upkeep_start(hivei_upkeep *upkeep, const hivei_address *seeds) {
    hive_node *node = upkeep->node;
    upkeep->next_bucket = -1;
    upkeep->refresh_period = HIVEI_UPKEEP_FIRST_REFRESH;
    upkeep->compared_at = node->clock.now;
    upkeep->was_client = node->client;
    hivei_timer_start(&node->clock, &upkeep->tick_timer, HIVEI_UPKEEP_TICK, hivei_upkeep_tick);
    hivei_upkeep_refresh_within(upkeep, HIVEI_UPKEEP_REFRESH_AFTER_LOSS);
    for (size_t i = 0; i < upkeep->seed_count; i++) {
        hivei_seed *seed = &upkeep->seeds[i];
        seed->node = node;
        seed->contact.address = seeds[i];
        seed->status = HIVE_PENDING;
        hivei_random(node, &seed->token, sizeof seed->token);
        if (hivei_address_equal(&seeds[i], &node->address)) {
            hivei_seed_is_self(seed);
        } else {
            hivei_seed_ask(&seed->timer);
        }
    }
    if (upkeep->seed_count == 0) {
        hivei_upkeep_join(upkeep);
    } else {
        hivei_upkeep_explain(upkeep);
    }
}

static hive_status hivei_dht_open(hive_node *node, const hive_config *config,
                                  const hivei_address *seeds, size_t seed_count,
                                  hive_error *error) {
    static const hivei_datagram_hooks hooks = {hivei_answer_datagram, hivei_routing_wants,
                                               hivei_routing_heard, hivei_upkeep_peer_failed,
                                               hivei_seed_answered};
    hivei_dht *dht = HIVEI_NEW(&node->allocator, hivei_dht, 1);
    node->dht = dht;
    if (!dht) {
        return hivei_fail_memory(error);
    }
    hivei_store_init(node, &dht->store, config);
    dht->position = hivei_position(node->identity.id.bytes);
    dht->changed_at = INT64_MIN;
    dht->unsettled = hivei_handover_schedule;
    dht->handover = HIVEI_NEW(&node->allocator, hivei_handover, 1);
    dht->upkeep = HIVEI_NEW(&node->allocator, hivei_upkeep, 1);
    if (!dht->handover || !dht->upkeep || !hivei_datagrams_open(node, &hooks)) {
        return hivei_fail_memory(error);
    }
    dht->handover->node = node;
    dht->handover->doubted_at = INT64_MIN;
    dht->upkeep->node = node;
    dht->upkeep->seeds = HIVEI_NEW(&node->allocator, hivei_seed, seed_count);
    if (!dht->upkeep->seeds) {
        return hivei_fail_memory(error);
    }
    dht->upkeep->seed_count = seed_count;
    hivei_method_register(node, &dht->method, HIVEI_DHT_METHOD, hivei_answer_hold_call);
    hivei_upkeep_start(dht->upkeep, seeds);
    return HIVE_OK;
}

static void hivei_upkeep_close(hive_node *node) {
    hivei_upkeep *upkeep = node->dht->upkeep;
    if (!upkeep) {
        return;
    }
    for (size_t i = 0; i < upkeep->seed_count; i++) {
        hivei_timer_stop(&upkeep->seeds[i].timer);
    }
    hivei_timer_stop(&upkeep->grace_timer);
    hivei_timer_stop(&upkeep->refresh_timer);
    hivei_timer_stop(&upkeep->tick_timer);
    hivei_task_cancel(&upkeep->walk_task);
    hivei_release(&node->allocator, upkeep->walk);
    hivei_release(&node->allocator, upkeep->seeds);
    hivei_release(&node->allocator, upkeep);
}

// Every op has ended.
static void hivei_dht_close(hive_node *node) {
    hivei_dht *dht = node->dht;
    if (!dht) {
        return;
    }
    hivei_task_cancel(&dht->job_task);
    hivei_upkeep_close(node);
    hivei_handover_close(node);
    hivei_answers_close(node);
    hivei_routing_close(node);
    hivei_datagrams_close(node);
    hivei_store_free(&dht->store);
    HIVEI_EACH (schema, &dht->schemas, hivei_schema, item) {
        hivei_schema_free(node, schema);
    }
    hivei_release(&node->allocator, dht);
    node->dht = NULL;
}

// -- Public --

size_t hive_dht_seeds(const hive_node *node, hive_seed *seeds, size_t capacity) {
    hivei_lock(node);
    const hivei_upkeep *upkeep = node->dht->upkeep;
    for (size_t i = 0; i < upkeep->seed_count && i < capacity; i++) {
        const hivei_seed *seed = &upkeep->seeds[i];
        hivei_copy_address_text(seeds[i].address, &seed->contact.address);
        hivei_seed_describe(seed, &seeds[i].state);
        seeds[i].id = seed->contact.id;
        seeds[i].round_trip_us = seed->round_trip;
    }
    size_t count = upkeep->seed_count;
    hivei_unlock(node);
    return count;
}

// >>presence: announcements, each in its peer's owned subkey, and keeping one alive
//
//   announcement  [address, active, value], where port 0 marks a client, and the value is a binary
//                 that holds one msgpack value or nothing
//
//   A presence:   idle --set, or its timer--> putting --> idle
//                 It has one put at a time, and a change during that put causes one more. Closing
//                 is a change to a tombstone, after which it frees itself.

#define HIVEI_PRESENCE_LIFETIME_MS 30000
#define HIVEI_PRESENCE_RENEWAL (8 * HIVEI_SECOND)
#define HIVEI_PRESENCE_RETRY HIVEI_SECOND

enum {
    HIVEI_ANNOUNCEMENT_BYTES = HIVE_MAX_ANNOUNCEMENT_BYTES + 32,
    HIVEI_LIST_SLICE = 1000 // announcements
};

// A put of this node's announcement, or of a tombstone if `value` is NULL. A `bare` record is the
// value alone. NULL if memory is out.
static hive_op *hivei_announcement_put(hive_node *node, hive_bytes key, bool active, bool bare,
                                       const hive_bytes *value, int64_t lifetime_ms) {
    hive_put one = HIVEI_ZERO;
    hivei_put *put = hivei_put_new(node, &one, 1);
    if (!put) {
        return NULL;
    }
    uint8_t buffer[HIVEI_ANNOUNCEMENT_BYTES];
    hive_writer writer = hive_writer_make(buffer, sizeof buffer);
    hivei_address address = node->address;
    address.port = node->client ? 0 : address.port;
    if (value && value->size > HIVE_MAX_ANNOUNCEMENT_BYTES) {
        hivei_fail(&put->batch.failure, HIVE_E_LIMIT, "the value has %zu bytes; the limit is %d",
                   value->size, HIVE_MAX_ANNOUNCEMENT_BYTES);
    } else if (value && value->size > 0 && (!value->data || !hivei_is_one_value(*value))) {
        hivei_fail(&put->batch.failure, HIVE_E_INVALID,
                   "the value is not exactly one msgpack value; build it with a hive_writer");
    } else if (value && bare) {
        hive_write_raw(&writer, value->data, value->size);
    } else if (value) {
        hive_write_array(&writer, 3);
        hivei_write_address(&writer, &address);
        hive_write_bool(&writer, active);
        hive_write_binary(&writer, value->data, value->size);
    }
    one.value = buffer;
    one.size = writer.size;
    one.remove = !value;
    one.options.owned = true;
    one.options.lifetime_ms = lifetime_ms ? lifetime_ms : HIVEI_PRESENCE_LIFETIME_MS;
    put->batch.internal = true;
    hivei_put_add(put, key, &one);
    return hivei_batch_launch(&put->batch);
}

// -- Listing --

typedef struct {
    hivei_contact contact;
    bool active;
    hive_bytes value;
    int64_t time_left;
} hivei_announcement;

typedef struct {
    hive_op op;
    bool active_only;
    hive_op *get;
    hivei_task task;
    size_t read; // of the get's records
    hivei_announcement *announcements;
    hive_announcement *shown; // the same for the user, unless the op is the library's own
    size_t count;
} hivei_listing;

static bool hivei_announcement_read(const hive_record *record, hivei_announcement *out) {
    hive_reader reader = hive_reader_make(record->value.data, record->value.size);
    hivei_read_fields(&reader, 3);
    hivei_read_address(&reader, &out->contact.address);
    out->contact.id = record->writer;
    out->active = hive_read_bool(&reader);
    out->value = hive_read_binary(&reader);
    out->time_left = record->time_left_ms * HIVEI_MILLISECOND;
    if (!hivei_address_is_dialable(&out->contact.address)) {
        out->contact.address.port = 0;
    }
    return record->owned && reader.status == HIVE_OK &&
           out->value.size <= HIVE_MAX_ANNOUNCEMENT_BYTES &&
           (out->value.size == 0 || hivei_is_one_value(out->value));
}

static void hivei_announcement_show(const hivei_announcement *announcement,
                                    hive_announcement *out) {
    out->id = announcement->contact.id;
    hivei_copy_address_text(out->address, &announcement->contact.address);
    out->active = announcement->active;
    out->value = announcement->value;
    out->time_left_ms = announcement->time_left / HIVEI_MILLISECOND;
}

static void hivei_listing_read(hivei_task *task) {
    hivei_listing *listing = HIVEI_OWNER(task, hivei_listing, task);
    const hivei_get_item *item = ((const hivei_get *)listing->get)->items;
    size_t end = HIVEI_MIN(item->count, listing->read + HIVEI_LIST_SLICE);
    for (; listing->read < end; listing->read++) {
        hivei_announcement *announcement = &listing->announcements[listing->count];
        if (hivei_announcement_read(&item->records[listing->read], announcement) &&
            (announcement->active || !listing->active_only)) {
            if (listing->shown) {
                hivei_announcement_show(announcement, &listing->shown[listing->count]);
            }
            listing->count++;
        }
    }
    if (end < item->count) {
        hivei_task_queue(&listing->op.node->slices, task, hivei_listing_read);
    } else {
        hivei_op_succeed(&listing->op);
    }
}

static void hivei_listing_got(hive_op *get) {
    hivei_listing *listing = (hivei_listing *)get->user;
    const hive_allocator *allocator = &get->node->allocator;
    if (get->outcome.status != HIVE_OK) {
        hivei_op_fail(&listing->op, &get->outcome);
        return;
    }
    size_t count = ((const hivei_get *)get)->items->count;
    bool for_user = !listing->op.then;
    listing->announcements = HIVEI_NEW(allocator, hivei_announcement, count);
    listing->shown = for_user ? HIVEI_NEW(allocator, hive_announcement, count) : NULL;
    if (!listing->announcements || (for_user && !listing->shown)) {
        hivei_op_fail_memory(&listing->op);
    } else {
        hivei_listing_read(&listing->task);
    }
}

// The results point into the get, so one that succeeded stays until the listing is freed.
static void hivei_listing_stop(hive_op *op) {
    hivei_listing *listing = (hivei_listing *)op;
    hivei_task_cancel(&listing->task);
    if (op->outcome.status != HIVE_OK) {
        hivei_op_free(listing->get);
        listing->get = NULL;
        listing->count = 0;
    }
}

static void hivei_listing_destroy(hive_op *op) {
    hivei_listing *listing = (hivei_listing *)op;
    hivei_op_free(listing->get);
    hivei_release(&op->node->allocator, listing->announcements);
    hivei_release(&op->node->allocator, listing->shown);
}

static const hivei_op_kind hivei_listing_kind = {sizeof(hivei_listing), NULL, hivei_listing_stop,
                                                 hivei_listing_destroy};

// An unknown key lists empty. NULL if memory is out.
static hive_op *hivei_presence_list(hive_node *node, hive_bytes key, bool active_only) {
    hivei_listing *listing = (hivei_listing *)hivei_op_new(node, &hivei_listing_kind);
    hivei_get *get = listing ? hivei_get_new(node, &key, 1) : NULL;
    if (!get) {
        hivei_op_free((hive_op *)listing);
        return NULL;
    }
    get->batch.internal = true;
    hivei_get_add(get, key);
    listing->active_only = active_only;
    listing->get = hivei_op_then(hivei_batch_launch(&get->batch), hivei_listing_got, listing);
    if (!hivei_op_pending(listing->get)) {
        hivei_op_fail(&listing->op, &listing->get->outcome);
    }
    return &listing->op;
}

// In the order of the ids. The op has ended.
static const hivei_announcement *hivei_presence_results(const hive_op *op, size_t *count) {
    *count = ((const hivei_listing *)op)->count;
    return ((const hivei_listing *)op)->announcements;
}

// -- Keeping an announcement alive --

typedef struct {
    hivei_list item;
    hive_node *node;
    hive_op *put;
    hivei_timer timer;
    hivei_task task;
    bool is_set;
    bool was_put; // so there may be something to withdraw
    bool changed;
    bool closed;
    bool active;
    bool bare; // set by the owner: its record is its value alone, which no listing shows
    size_t value_size;
    uint8_t value[HIVE_MAX_ANNOUNCEMENT_BYTES];
    hive_bytes key; // follows the struct
} hivei_presence;

static void hivei_presence_free(hivei_presence *presence) {
    hivei_op_free(presence->put);
    hivei_timer_stop(&presence->timer);
    hivei_task_cancel(&presence->task);
    hivei_list_remove(&presence->item);
    hivei_release(&presence->node->allocator, presence);
}

static void hivei_presence_publish(hivei_task *task);

static void hivei_presence_touch(hivei_presence *presence) {
    presence->changed = true;
    hivei_timer_stop(&presence->timer);
    if (!presence->put) {
        hivei_defer(presence->node, &presence->task, hivei_presence_publish);
    }
}

static void hivei_presence_due(hivei_timer *timer) {
    hivei_presence_touch(HIVEI_OWNER(timer, hivei_presence, timer));
}

// A withdrawal that failed is not tried again: the announcement expires by itself.
static void hivei_presence_settle(hivei_presence *presence, bool succeeded) {
    if (presence->changed) {
        hivei_presence_touch(presence);
    } else if (presence->closed) {
        hivei_presence_free(presence);
    } else if (presence->is_set) {
        hivei_timer_start(&presence->node->clock, &presence->timer,
                          succeeded ? HIVEI_PRESENCE_RENEWAL : HIVEI_PRESENCE_RETRY,
                          hivei_presence_due);
    }
}

static void hivei_presence_published(hive_op *put) {
    hivei_presence *presence = (hivei_presence *)put->user;
    bool succeeded = put->outcome.status == HIVE_OK;
    if (!succeeded) {
        hivei_log(put->node, HIVE_LOG_DEBUG, "can't announce: %s", put->outcome.message);
    }
    hivei_op_free(put);
    presence->put = NULL;
    hivei_presence_settle(presence, succeeded);
}

static void hivei_presence_publish(hivei_task *task) {
    hivei_presence *presence = HIVEI_OWNER(task, hivei_presence, task);
    hive_bytes value = hivei_bytes(presence->value, presence->value_size);
    presence->changed = false;
    presence->was_put = true;
    hive_op *put = hivei_announcement_put(presence->node, presence->key, presence->active,
                                          presence->bare, presence->is_set ? &value : NULL, 0);
    presence->put = hivei_op_then(put, hivei_presence_published, presence);
    if (!put) {
        hivei_presence_settle(presence, false);
    }
}

static void hivei_presences_republish(hive_node *node) {
    HIVEI_EACH (presence, &node->presences, hivei_presence, item) {
        if (presence->is_set) {
            hivei_presence_touch(presence);
        }
    }
}

// Nothing is put until the first set. NULL if memory is out.
static hivei_presence *hivei_presence_open(hive_node *node, hive_bytes key) {
    // One that is still withdrawing is taken up again, so that its tombstone can't come last.
    HIVEI_EACH (old, &node->presences, hivei_presence, item) {
        if (old->closed && hivei_bytes_equal(old->key, key)) {
            old->closed = false;
            return old;
        }
    }
    hivei_presence *presence =
        (hivei_presence *)hivei_allocate(&node->allocator, 1, sizeof *presence + key.size);
    if (presence) {
        presence->node = node;
        hivei_copy(presence + 1, key.data, key.size);
        presence->key = hivei_bytes(presence + 1, key.size);
        hivei_list_append(&node->presences, &presence->item);
        node->dht->became_client = hivei_presences_republish;
    }
    return presence;
}

// `value` is one msgpack value or empty, and has at most HIVE_MAX_ANNOUNCEMENT_BYTES.
static void hivei_presence_set(hivei_presence *presence, bool active, hive_bytes value) {
    if (presence->is_set && presence->active == active &&
        hivei_bytes_equal(value, hivei_bytes(presence->value, presence->value_size))) {
        return;
    }
    presence->is_set = true;
    presence->active = active;
    presence->value_size = HIVEI_MIN(value.size, sizeof presence->value);
    hivei_copy(presence->value, value.data, presence->value_size);
    hivei_presence_touch(presence);
}

// Withdraws in the background. Accepts NULL.
static void hivei_presence_close(hivei_presence *presence) {
    if (presence && !presence->was_put) {
        hivei_presence_free(presence);
    } else if (presence) {
        presence->closed = true;
        presence->is_set = false;
        hivei_presence_touch(presence);
    }
}

// The nearest peer beyond `after` that one datagram can take a record to, or NULL. The replicas of
// the last put are among those, though the routing table may lack them.
static hivei_peer *hivei_presence_next_nearest(const hive_node *node, uint64_t target,
                                               const hivei_peer *after) {
    uint64_t least = after ? hivei_position(after->id.bytes) ^ target : 0;
    uint64_t best_distance = UINT64_MAX;
    hivei_peer *best = NULL;
    for (hivei_peer *peer = hivei_peer_next(node, NULL); peer; peer = hivei_peer_next(node, peer)) {
        uint64_t distance = hivei_position(peer->id.bytes) ^ target;
        if (peer->has_ticket && peer->announced.port != 0 && peer->failures == 0 &&
            distance > least && distance < best_distance) {
            best = peer;
            best_distance = distance;
        }
    }
    return best;
}

// Sends the tombstone once, and waits for nothing.
static void hivei_presence_withdraw_now(hivei_presence *presence) {
    hive_node *node = presence->node;
    hivei_digest key = hivei_record_key(presence->key);
    hivei_ballot tombstone;
    memset(&tombstone, 0, sizeof tombstone);
    tombstone.record.kind = HIVEI_SLOT_OWNED;
    tombstone.record.lifetime_ms = HIVEI_PRESENCE_LIFETIME_MS;
    hive_writer message = hivei_put_compose(node, &key, &tombstone, 1);
    hivei_peer *peer = NULL;
    for (int i = 0; message.data && i < HIVEI_REPLICAS; i++) {
        peer = hivei_presence_next_nearest(node, hivei_position(key.bytes), peer);
        if (!peer) {
            break;
        }
        hivei_datagram_ask(node, peer, &peer->address, hivei_written(&message));
    }
    hivei_release(&node->allocator, message.data);
}

static void hivei_presences_close(hive_node *node) {
    HIVEI_EACH (presence, &node->presences, hivei_presence, item) {
        if (presence->was_put) {
            hivei_presence_withdraw_now(presence);
        }
        hivei_presence_free(presence);
    }
}

// -- Public --

hive_op *hive_announce(hive_node *node, const char *key, const void *value, size_t size,
                       int64_t lifetime_ms) {
    hive_bytes bytes = hivei_bytes(value, size);
    hivei_enter(node);
    hive_op *op =
        hivei_announcement_put(node, hivei_bytes_of_text(key), true, false, &bytes, lifetime_ms);
    hivei_leave(node);
    return op;
}

hive_op *hive_withdraw(hive_node *node, const char *key) {
    hive_bytes nothing = HIVEI_ZERO;
    hivei_enter(node);
    hive_op *op = hivei_announcement_put(node, hivei_bytes_of_text(key), false, false, &nothing, 0);
    hivei_leave(node);
    return op;
}

hive_op *hive_list(hive_node *node, const char *key, bool active_only) {
    hivei_enter(node);
    hive_op *op = hivei_presence_list(node, hivei_bytes_of_text(key), active_only);
    hivei_leave(node);
    return op;
}

const hive_announcement *hive_announcements(const hive_op *op, size_t *count) {
    const hivei_listing *listing = (const hivei_listing *)op;
    bool known = hive_op_status(op) == HIVE_OK && op->kind == &hivei_listing_kind;
    if (count) {
        *count = known ? listing->count : 0;
    }
    return known ? listing->shown : NULL;
}

// >>reach: finds out whether others can dial this node, and makes it a client if they can't
//
//   request  [the port that the asker announces]
//   reply    [the address that was dialled, whether it connected, the key there or an empty binary]
//
// The witness dials only the host that it sees on the asker's socket. One witness is asked first,
// and a few more unless it soon says yes. One yes settles the matter. Noes count once the others
// have had their time, and it takes two, unless the witness is the only one or a seed: all others
// may be behind firewalls themselves. Anything less proves nothing, so the node asks again later.

#define HIVEI_REACH_METHOD "hive.reach"
#define HIVEI_REACH_TIMEOUT (5 * HIVEI_SECOND)
#define HIVEI_REACH_HEAD_START (500 * HIVEI_MILLISECOND)
#define HIVEI_REACH_DIAL_TIMEOUT (2500 * HIVEI_MILLISECOND) // outlasts one lost SYN
#define HIVEI_REACH_FIRST_RETRY (5 * HIVEI_SECOND)
#define HIVEI_REACH_LONGEST_RETRY (600 * HIVEI_SECOND)

enum {
    HIVEI_REACH_WITNESSES = 4,
    HIVEI_REACH_MAX_DIALS = 64, // at a time
    HIVEI_REACH_MAX_HOST_DIALS = 16,
    HIVEI_REACH_DIAL_RATE = 100 // a second
};

typedef struct hivei_reach {
    hive_node *node;
    hivei_method method;
    hivei_list dials;
    int64_t earned_at; // when the dials so far will be within the rate
    hive_op *check;
    hivei_timer retry_timer;
    int64_t retry_period;
} hivei_reach;

// -- Dialling back --

typedef struct {
    hivei_list item;
    hivei_channel *channel;
    hivei_address address;
    hivei_probe probe;
    hivei_timer timer;
} hivei_reach_dial;

static void hivei_reach_dial_free(hive_node *node, hivei_reach_dial *dial) {
    hivei_probe_cancel(&dial->probe);
    hivei_timer_stop(&dial->timer);
    hivei_list_remove(&dial->item);
    hivei_release(&node->allocator, dial);
}

static void hivei_reach_dial_refuse(hivei_reach_dial *dial, hive_status status, const char *why) {
    hivei_call_refuse(dial->channel, status, "%s", why);
    hivei_reach_dial_free(dial->channel->node, dial);
}

static void hivei_reach_dial_reply(hivei_reach_dial *dial, bool connected, const hive_id *who) {
    uint8_t reply[128];
    hive_writer writer = hive_writer_make(reply, sizeof reply);
    hive_write_array(&writer, 3);
    hivei_write_address(&writer, &dial->address);
    hive_write_bool(&writer, connected);
    hive_write_binary(&writer, who, who ? sizeof *who : 0);
    hivei_call_reply(dial->channel, hivei_written(&writer));
    hivei_reach_dial_free(dial->channel->node, dial);
}

static void hivei_reach_dialled(hivei_probe *probe, const hive_error *failure, const hive_id *who) {
    hivei_reach_dial *dial = HIVEI_OWNER(probe, hivei_reach_dial, probe);
    if (failure && (failure->status == HIVE_E_MEMORY || failure->status == HIVE_E_SYSTEM ||
                    failure->status == HIVE_E_LIMIT)) {
        hivei_reach_dial_refuse(dial, HIVE_E_LIMIT, "it has no means to dial back");
    } else {
        hivei_reach_dial_reply(dial, !failure || failure->status != HIVE_E_UNREACHABLE, who);
    }
}

static void hivei_reach_dial_expired(hivei_timer *timer) {
    hivei_reach_dial *dial = HIVEI_OWNER(timer, hivei_reach_dial, timer);
    hivei_reach_dial_reply(dial, dial->probe.link->state != HIVEI_LINK_CONNECTING, NULL);
}

static void hivei_reach_asker_left(hivei_channel *channel, const hive_error *failure,
                                   hive_bytes last) {
    (void)failure;
    (void)last;
    hivei_reach_dial_free(channel->node, (hivei_reach_dial *)channel->owner);
}

static bool hivei_reach_admit(hivei_reach *reach, const hivei_address *address) {
    int64_t now = reach->node->clock.now;
    size_t count = 0;
    size_t to_host = 0;
    HIVEI_EACH (dial, &reach->dials, hivei_reach_dial, item) {
        count++;
        to_host += hivei_address_same_host(&dial->address, address);
    }
    if (count >= HIVEI_REACH_MAX_DIALS || to_host >= HIVEI_REACH_MAX_HOST_DIALS ||
        reach->earned_at >= now + HIVEI_SECOND) {
        return false;
    }
    reach->earned_at = HIVEI_MAX(reach->earned_at, now) + HIVEI_SECOND / HIVEI_REACH_DIAL_RATE;
    return true;
}

static void hivei_reach_serve(hivei_method *method, hivei_channel *channel, hive_bytes request) {
    static const hivei_channel_handler handler = {NULL, hivei_reach_asker_left, NULL, NULL, NULL};
    hivei_reach *reach = HIVEI_OWNER(method, hivei_reach, method);
    hive_node *node = reach->node;
    hive_reader reader = hive_reader_make(request.data, request.size);
    hivei_address address = *hivei_channel_address(channel);
    hivei_read_fields(&reader, 1);
    address.port = (uint16_t)hivei_read_bounded(&reader, UINT16_MAX);
    if (reader.status != HIVE_OK || !hivei_address_is_dialable(&address)) {
        hivei_call_refuse(channel, HIVE_E_FORMAT, "the request to dial back names no port");
        return;
    }
    if (!hivei_reach_admit(reach, &address)) {
        hivei_call_refuse(channel, HIVE_E_LIMIT, "it is asked to dial back too often");
        return;
    }
    hivei_reach_dial *dial = HIVEI_NEW(&node->allocator, hivei_reach_dial, 1);
    if (!dial || !hivei_probe_start(node, &dial->probe, &address, HIVEI_REACH_TIMEOUT,
                                    hivei_reach_dialled)) {
        hivei_release(&node->allocator, dial);
        hivei_call_refuse(channel, HIVE_E_MEMORY, "it is out of memory");
        return;
    }
    dial->channel = channel;
    dial->address = address;
    hivei_list_append(&reach->dials, &dial->item);
    hivei_timer_start(&node->patience, &dial->timer, HIVEI_REACH_DIAL_TIMEOUT,
                      hivei_reach_dial_expired);
    hivei_call_hold(channel, &handler, dial);
}

// -- Asking --

typedef struct {
    struct hivei_reach_op *check;
    hivei_contact contact;
    bool is_seed;
    hivei_call call;
} hivei_reach_witness;

typedef struct hivei_reach_op {
    hive_op op;
    hivei_probe probe; // for another's address; the rest is for this node's own
    hivei_reach_witness witnesses[HIVEI_REACH_WITNESSES];
    size_t count;
    size_t asked;
    size_t answered;
    size_t noes; // a seed's counts twice
    hivei_timer timer;
    hive_error finding; // the outcome, unless somebody gets through
} hivei_reach_op;

static void hivei_reach_stop(hive_op *op) {
    hivei_reach_op *check = (hivei_reach_op *)op;
    hivei_probe_cancel(&check->probe);
    hivei_timer_stop(&check->timer);
    for (size_t i = 0; i < check->asked; i++) {
        hivei_call_cancel(&check->witnesses[i].call);
    }
}

// Whether packets for the witness leave from the host that this node announces. If they do, and
// the witness sees another, then a NAT lies between, and that host means nothing on the far side.
static bool hivei_reach_sends_as_announced(hive_node *node, const hivei_address *witness) {
    hivei_address source;
    return node->io->own_host(node->io, &node->bound, witness, &source) == 0 &&
           hivei_address_same_host(&source, &node->address);
}

// Returns whether the answer is a no.
static bool hivei_reach_weigh(hivei_reach_witness *witness, const hivei_address *dialled,
                              bool connected, hive_bytes who) {
    hivei_reach_op *check = witness->check;
    hive_node *node = check->op.node;
    const char *own = node->address_text.text;
    hivei_text seen = hivei_address_text(dialled);
    bool as_announced = hivei_address_equal(dialled, &node->address);
    bool got_through = hivei_bytes_equal(who, hivei_id_bytes(&node->identity.id));
    if (as_announced && got_through) {
        hivei_op_end(&check->op, HIVE_OK, "peer %s reached this node at %s",
                     hivei_id_text(&witness->contact.id).text, own);
        return false;
    }
    if (as_announced && !connected) {
        hivei_fail(&check->finding, HIVE_E_UNREACHABLE,
                   "peers can't reach this node at %s: open that port for TCP and UDP in the "
                   "firewall, or correct `announce`",
                   own);
    } else if (as_announced && who.size > 0) {
        hivei_fail(&check->finding, HIVE_E_UNREACHABLE,
                   "another node answers at %s: correct `announce`", own);
    } else if (!as_announced && !hivei_address_is_loopback(dialled) &&
               hivei_reach_sends_as_announced(node, &witness->contact.address)) {
        hivei_fail(&check->finding, HIVE_E_UNREACHABLE,
                   "this node's address %s is behind a NAT: %s set `announce` to %s", own,
                   got_through ? "its port is forwarded, so"
                               : "forward a fixed port for TCP and UDP, and",
                   seen.text);
    } else if (check->finding.status == HIVE_E_UNREACHABLE) {
        return false;
    } else if (as_announced) {
        // The kernel takes connections even while this node is computing.
        hivei_fail(&check->finding, HIVE_E_TIMEOUT,
                   "a peer connected to %s, but could not tell who is there", own);
    } else {
        hivei_fail(&check->finding, HIVE_E_TIMEOUT,
                   "%s can't be tested: peers dial back only the host that they see, and %s %s",
                   own, seen.text, got_through ? "leads to this node" : "does not lead here");
    }
    return check->finding.status == HIVE_E_UNREACHABLE;
}

static void hivei_reach_ask(hivei_reach_op *check, size_t count);

static void hivei_reach_answered(hivei_call *call, const hive_error *failure, hive_bytes reply) {
    hivei_reach_witness *witness = HIVEI_OWNER(call, hivei_reach_witness, call);
    hivei_reach_op *check = witness->check;
    hive_reader reader = hive_reader_make(reply.data, reply.size);
    hivei_address dialled;
    hivei_read_fields(&reader, 3);
    hivei_read_address(&reader, &dialled);
    bool connected = hive_read_bool(&reader);
    hive_bytes who = hive_read_binary(&reader);
    if (!failure && reader.status == HIVE_OK) {
        if (hivei_reach_weigh(witness, &dialled, connected, who)) {
            check->noes += witness->is_seed ? 2 : 1;
        }
    } else if (failure && check->finding.status != HIVE_E_UNREACHABLE) {
        hivei_fail(&check->finding, HIVE_E_TIMEOUT, "no peer would dial back: %s",
                   failure->message);
    }
    if (++check->answered == check->count) {
        if (check->noes == 1 && check->count > 1) {
            hive_error lone = check->finding;
            hivei_fail(&check->finding, HIVE_E_TIMEOUT, "only one peer says that %s", lone.message);
        }
        hivei_op_fail(&check->op, &check->finding);
    }
    hivei_reach_ask(check, check->count);
}

// Has the first `count` witnesses asked.
static void hivei_reach_ask(hivei_reach_op *check, size_t count) {
    hive_node *node = check->op.node;
    uint8_t request[8];
    hive_writer writer = hive_writer_make(request, sizeof request);
    hive_write_array(&writer, 1);
    hive_write_uint(&writer, node->address.port);
    while (check->asked < count && hivei_op_pending(&check->op)) {
        hivei_reach_witness *witness = &check->witnesses[check->asked++];
        if (!hivei_call_start(node, &witness->call, &witness->contact, HIVEI_REACH_METHOD,
                              hivei_written(&writer), HIVEI_REACH_TIMEOUT, hivei_reach_answered)) {
            hivei_op_fail_memory(&check->op);
        }
    }
}

static void hivei_reach_ask_all(hivei_timer *timer) {
    hivei_reach_op *check = HIVEI_OWNER(timer, hivei_reach_op, timer);
    hivei_reach_ask(check, check->count);
}

static void hivei_reach_add_witness(hivei_reach_op *check, const hive_id *id,
                                    const hivei_address *address, bool is_seed) {
    for (size_t i = 0; i < check->count; i++) {
        if (hivei_id_equal(&check->witnesses[i].contact.id, id)) {
            check->witnesses[i].is_seed |= is_seed;
            return;
        }
    }
    hivei_reach_witness *witness = &check->witnesses[check->count++];
    witness->check = check;
    witness->is_seed = is_seed;
    witness->contact.id = *id;
    witness->contact.address = *address;
}

// Random peers spread the load. A seed comes last, for when those can't be dialled themselves.
static void hivei_reach_start(hive_op *op) {
    hivei_reach_op *check = (hivei_reach_op *)op;
    hive_node *node = op->node;
    const hivei_route *routes[HIVEI_REACH_WITNESSES - 1];
    size_t count =
        hivei_routing_nearest(node->dht, hivei_random64(node), false, routes, HIVEI_COUNT(routes));
    for (size_t i = 0; i < count; i++) {
        hivei_reach_add_witness(check, &routes[i]->peer->id, &routes[i]->peer->address, false);
    }
    const hivei_upkeep *upkeep = node->dht->upkeep;
    for (size_t i = 0; i < upkeep->seed_count && check->count < HIVEI_REACH_WITNESSES; i++) {
        const hivei_seed *seed = &upkeep->seeds[i];
        if (seed->status == HIVE_OK && !seed->is_self) {
            hivei_reach_add_witness(check, &seed->contact.id, &seed->contact.address, true);
        }
    }
    if (check->count == 0) {
        hivei_op_end(op, HIVE_E_TIMEOUT, "this node knows no peer that could dial it back");
        return;
    }
    hivei_fail(&check->finding, HIVE_E_TIMEOUT, "no peer gave a usable answer");
    hivei_timer_start(&node->patience, &check->timer, HIVEI_REACH_HEAD_START, hivei_reach_ask_all);
    hivei_reach_ask(check, 1);
}

static hive_op *hivei_reach_op_new(hive_node *node) {
    static const hivei_op_kind kind = {sizeof(hivei_reach_op), hivei_reach_start, hivei_reach_stop,
                                       NULL};
    return hivei_op_new(node, &kind);
}

// -- The node's own check --

static void hivei_reach_check(hivei_timer *timer);

static void hivei_reach_retry(hivei_reach *reach) {
    hivei_timer_start(&reach->node->clock, &reach->retry_timer, reach->retry_period,
                      hivei_reach_check);
    reach->retry_period = HIVEI_MIN(2 * reach->retry_period, HIVEI_REACH_LONGEST_RETRY);
}

static void hivei_reach_checked(hive_op *op) {
    hive_node *node = op->node;
    hivei_reach *reach = node->reach;
    hive_error outcome = op->outcome;
    bool started = ((hivei_reach_op *)op)->count > 0;
    hivei_op_free(op);
    reach->check = NULL;
    if (!node->joined) {
        hivei_reach_check(&reach->retry_timer);
        return;
    }
    node->reach_known = true;
    if (started && outcome.status == HIVE_E_UNREACHABLE) {
        hivei_log(node, HIVE_LOG_WARNING, "going on as a client, since %s", outcome.message);
        node->client = true;
        hivei_dht_notice_client(node);
        return;
    }
    hivei_log(node, HIVE_LOG_DEBUG, "%s", outcome.message);
    if (outcome.status != HIVE_OK) {
        hivei_reach_retry(reach);
    }
}

static void hivei_reach_check(hivei_timer *timer) {
    hivei_reach *reach = HIVEI_OWNER(timer, hivei_reach, retry_timer);
    reach->check = hivei_op_then(hivei_reach_op_new(reach->node), hivei_reach_checked, NULL);
    if (reach->check) {
        hivei_op_begin(reach->check);
    } else {
        reach->node->reach_known = true;
        hivei_reach_retry(reach);
    }
}

// Others are told to dial a seed, and if it were a client they would have nobody to ask.
static bool hivei_reach_is_first(const hive_node *node) {
    const hivei_upkeep *upkeep = node->dht->upkeep;
    bool first = upkeep->seed_count == 0;
    for (size_t i = 0; i < upkeep->seed_count; i++) {
        first = first || upkeep->seeds[i].is_self;
    }
    return first;
}

static hive_status hivei_reach_open(hive_node *node, hive_error *error) {
    hivei_reach *reach = HIVEI_NEW(&node->allocator, hivei_reach, 1);
    if (!reach) {
        return hivei_fail_memory(error);
    }
    node->reach = reach;
    reach->node = node;
    reach->retry_period = HIVEI_REACH_FIRST_RETRY;
    hivei_method_register(node, &reach->method, HIVEI_REACH_METHOD, hivei_reach_serve);
    node->reach_known =
        node->client || hivei_address_is_loopback(&node->bound) || hivei_reach_is_first(node);
    if (node->reach_known) {
        return HIVE_OK;
    }
    hivei_reach_check(&reach->retry_timer);
    return reach->check ? HIVE_OK : hivei_fail_memory(error);
}

static void hivei_reach_close(hive_node *node) {
    hivei_reach *reach = node->reach;
    if (!reach) {
        return;
    }
    HIVEI_EACH (dial, &reach->dials, hivei_reach_dial, item) {
        hivei_reach_dial_refuse(dial, HIVE_E_CLOSED, "it is closing");
    }
    hivei_op_free(reach->check);
    hivei_timer_stop(&reach->retry_timer);
    hivei_list_remove(&reach->method.item);
    hivei_release(&node->allocator, reach);
    node->reach = NULL;
}

// -- Public --

static void hivei_reach_probed(hivei_probe *probe, const hive_error *failure, const hive_id *who) {
    hive_op *op = &HIVEI_OWNER(probe, hivei_reach_op, probe)->op;
    if (failure) {
        hivei_op_fail(op, failure);
    } else {
        hivei_op_end(op, HIVE_OK, "peer %s answers over TCP", hivei_id_text(who).text);
    }
}

static void hivei_reach_probe(hive_op *op, const hivei_address *address) {
    if (!hivei_address_is_dialable(address)) {
        hivei_op_end(op, HIVE_E_INVALID, "nobody can dial %s", hivei_address_text(address).text);
    } else if (!hivei_probe_start(op->node, &((hivei_reach_op *)op)->probe, address,
                                  HIVEI_REACH_TIMEOUT, hivei_reach_probed)) {
        hivei_op_fail_memory(op);
    }
}

hive_op *hive_probe(hive_node *node, const char *address) {
    hivei_address target = HIVEI_ZERO;
    hive_error error;
    // Before the lock, since a name server may be slow.
    bool resolved =
        !address || hivei_address_resolve(node->io, "address", address, &target, &error) == HIVE_OK;
    hivei_enter(node);
    hive_op *op = hivei_reach_op_new(node);
    if (op && !resolved) {
        hivei_op_fail(op, &error);
    } else if (op && address) {
        hivei_reach_probe(op, &target);
    } else if (op) {
        hivei_op_begin(op);
    }
    hivei_leave(node);
    return op;
}

// >>layout: a list of tensors as peers describe it to each other
//
//   layout  [[count, dtype, codec, name, [size of each dimension]], ...]
//
// On the wire the tensors lie end to end, each under its codec, so one offset names any place in
// them. Peers compare layouts by their SHA-256.

#define HIVEI_MAX_LAYOUT_BYTES (8 * HIVEI_MIB)

typedef struct {
    uint64_t count;
    hive_dtype dtype;
    hive_codec codec;
    hive_bytes name;
    hive_bytes shape; // as msgpack
    uint64_t wire_start;
    uint64_t wire_end;

    // Where it lies on this node. All are NULL for a layout that came from a peer.
    uint8_t *data;
    uint8_t *out;
    uint8_t *target; // where results go: `out`, or the staging copy
    const float *residual;
    float *next_residual;
} hivei_tensor;

typedef struct {
    hivei_buffer encoded;
    uint8_t hash[32];
    hivei_tensor *tensors;
    size_t count;
    uint64_t wire_size;
    bool verbatim; // tensors with no codec may hold any bits, finite or not
} hivei_layout;

static void hivei_layout_free(const hive_allocator *allocator, hivei_layout *layout) {
    hivei_buffer_free(allocator, &layout->encoded);
    hivei_release(allocator, layout->tensors);
    memset(layout, 0, sizeof *layout);
}

static uint64_t hivei_tensor_bytes(const hivei_tensor *tensor) {
    return tensor->count * hive_dtype_size(tensor->dtype);
}

// -- From the wire --

static void hivei_tensor_read(hive_reader *reader, hivei_tensor *tensor) {
    size_t extra = hivei_read_fields(reader, 5);
    tensor->count = hivei_read_bounded(reader, HIVEI_MAX_ELEMENTS);
    tensor->dtype = (hive_dtype)hivei_read_bounded(reader, HIVE_C64);
    hive_codec last_codec = hivei_dtype_is_float(tensor->dtype) ? HIVE_CODEC_4BIT : HIVE_CODEC_NONE;
    tensor->codec = (hive_codec)hivei_read_bounded(reader, last_codec);
    tensor->name = hive_read_string(reader);
    tensor->shape = hive_read_raw(reader);
    hivei_skip_fields(reader, extra);
}

// Fills in the rest of a layout from `encoded`.
static hive_status hivei_layout_index(const hive_allocator *allocator, hivei_layout *layout,
                                      hive_error *error) {
    hive_reader reader = hive_reader_make(layout->encoded.data, layout->encoded.size);
    size_t count = hive_read_array(&reader);
    if (count > HIVEI_MAX_TENSORS) {
        return hivei_fail(error, HIVE_E_LIMIT, "a peer's layout has too many tensors");
    }
    layout->tensors = HIVEI_NEW(allocator, hivei_tensor, count);
    if (!layout->tensors) {
        return hivei_fail_memory(error);
    }
    layout->count = count;
    uint64_t elements = 0;
    for (size_t i = 0; i < count; i++) {
        hivei_tensor *tensor = &layout->tensors[i];
        hivei_tensor_read(&reader, tensor);
        elements += tensor->count;
        tensor->wire_start = layout->wire_size;
        layout->wire_size += hivei_codec_size(tensor->codec, tensor->dtype, tensor->count);
        tensor->wire_end = layout->wire_size;
        if (elements > HIVEI_MAX_ELEMENTS) {
            return hivei_fail(error, HIVE_E_LIMIT,
                              "the tensors are over the limit of 2^44 elements");
        }
    }
    if (reader.status != HIVE_OK) {
        return hivei_fail(error, HIVE_E_FORMAT, "a peer's layout is malformed");
    }
    hive_sha256(layout->hash, layout->encoded.data, layout->encoded.size);
    return HIVE_OK;
}

// `layout` is zeroed, and must be freed whatever the outcome.
static hive_status hivei_layout_parse(const hive_allocator *allocator, hivei_layout *layout,
                                      hive_bytes encoded, hive_error *error) {
    if (encoded.size > HIVEI_MAX_LAYOUT_BYTES) {
        return hivei_fail(error, HIVE_E_LIMIT, "a peer's layout is too large");
    }
    if (!hivei_buffer_append(allocator, &layout->encoded, encoded.data, encoded.size)) {
        return hivei_fail_memory(error);
    }
    return hivei_layout_index(allocator, layout, error);
}

// -- From the user --

static void hivei_layout_write(hive_writer *writer, const hive_tensor *tensors, size_t count) {
    hive_write_array(writer, count);
    for (size_t i = 0; i < count; i++) {
        const hive_tensor *tensor = &tensors[i];
        hive_write_array(writer, 5);
        hive_write_uint(writer, tensor->count);
        hive_write_uint(writer, tensor->dtype);
        hive_write_uint(writer, tensor->codec);
        hive_write_text(writer, tensor->name ? tensor->name : "");
        hive_write_array(writer, (size_t)tensor->dimensions);
        for (int dimension = 0; dimension < tensor->dimensions; dimension++) {
            hive_write_int(writer, tensor->shape[dimension]);
        }
    }
}

// As hivei_layout_parse.
static hive_status hivei_layout_describe(const hive_allocator *allocator, hivei_layout *layout,
                                         const hive_tensor *tensors, size_t count,
                                         hive_error *error) {
    hive_status status = hivei_tensors_check(tensors, count, error);
    if (status != HIVE_OK) {
        return status;
    }
    hive_writer writer = hive_writer_make(NULL, 0);
    hivei_layout_write(&writer, tensors, count);
    if (writer.size > HIVEI_MAX_LAYOUT_BYTES) {
        return hivei_fail(error, HIVE_E_LIMIT, "the names and shapes are over the limit of 8 MiB");
    }
    if (!hivei_buffer_reserve(allocator, &layout->encoded, writer.size)) {
        return hivei_fail_memory(error);
    }
    layout->encoded.size = writer.size;
    writer = hive_writer_make(layout->encoded.data, layout->encoded.size);
    hivei_layout_write(&writer, tensors, count);
    status = hivei_layout_index(allocator, layout, error);
    for (size_t i = 0; i < layout->count; i++) {
        layout->tensors[i].data = (uint8_t *)tensors[i].data;
        layout->tensors[i].out =
            tensors[i].out == tensors[i].data ? NULL : (uint8_t *)tensors[i].out;
    }
    return status;
}

// A round takes only these.
static hive_status hivei_layout_check_floats(const hivei_layout *layout, hive_error *error) {
    for (size_t i = 0; i < layout->count; i++) {
        const hivei_tensor *tensor = &layout->tensors[i];
        if (!hivei_dtype_is_float(tensor->dtype)) {
            return hivei_fail(error, HIVE_E_INVALID, "%s is %s, which can't be averaged",
                              hivei_tensor_label(i, tensor->name).text,
                              hive_dtype_name(tensor->dtype));
        }
    }
    return HIVE_OK;
}

// -- Saying how two differ --

// Such as: 6 f32, shape [2,3], codec none.
static hivei_text hivei_tensor_summary(const hivei_tensor *tensor) {
    char shape[40];
    size_t length = 0;
    hive_reader reader = hive_reader_make(tensor->shape.data, tensor->shape.size);
    hive_read_json(&reader, shape, sizeof shape, &length);
    hivei_text summary;
    snprintf(summary.text, sizeof summary.text, "%llu %s%s%.30s, codec %s",
             (unsigned long long)tensor->count, hive_dtype_name(tensor->dtype),
             strlen(shape) > 2 ? ", shape " : "", strlen(shape) > 2 ? shape : "",
             hivei_codec_name(tensor->codec));
    return summary;
}

static void hivei_layout_explain(const hivei_layout *own, const hivei_layout *group,
                                 hive_error *error) {
    size_t common = HIVEI_MIN(own->count, group->count);
    for (size_t i = 0; i < common; i++) {
        const hivei_tensor *here = &own->tensors[i];
        const hivei_tensor *there = &group->tensors[i];
        hivei_text label = hivei_tensor_label(i, here->name);
        if (!hivei_bytes_equal(here->name, there->name)) {
            hivei_fail(error, HIVE_E_LAYOUT, "%s here is %s in the group", label.text,
                       hivei_tensor_label(i, there->name).text);
            return;
        }
        if (here->count != there->count || here->dtype != there->dtype ||
            here->codec != there->codec || !hivei_bytes_equal(here->shape, there->shape)) {
            hivei_fail(error, HIVE_E_LAYOUT, "%s is %s here, but %s in the group", label.text,
                       hivei_tensor_summary(here).text, hivei_tensor_summary(there).text);
            return;
        }
    }
    const hivei_layout *longer = own->count > common ? own : group;
    hive_bytes name = longer->count > common ? longer->tensors[common].name : hivei_bytes(NULL, 0);
    hivei_fail(error, HIVE_E_LAYOUT, "there are %zu tensors here and %zu in the group: see %s",
               own->count, group->count, hivei_tensor_label(common, name).text);
}

// >>stream: cuts tensors into chunks for the wire, and puts chunks back
//
// A chunk is a range of a layout's wire bytes that begins and ends on a block. Most chunks lie in
// one tensor with no codec, and so travel straight from and to its memory. The others, which are
// encoded or pack small tensors together, pass through a buffer from a pool.

typedef struct {
    uint64_t start;
    uint64_t end;
} hivei_range;

// The part of a chunk that lies in one tensor.
typedef struct {
    const hivei_tensor *tensor; // NULL past the chunk's end
    hivei_range range;
    size_t first; // element
    size_t count;
    size_t chunk_offset;
    size_t memory_offset;
} hivei_piece;

static size_t hivei_range_size(hivei_range range) {
    return (size_t)(range.end - range.start);
}

// The tensor that holds the byte at `offset`, which is within the layout.
static const hivei_tensor *hivei_stream_tensor(const hivei_layout *layout, uint64_t offset) {
    size_t low = 0;
    size_t high = layout->count - 1;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (layout->tensors[middle].wire_end > offset) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return &layout->tensors[low];
}

static uint64_t hivei_stream_block_size(const hivei_tensor *tensor) {
    uint64_t size = hivei_codec_size(tensor->codec, tensor->dtype, HIVEI_BLOCK);
    return HIVEI_MAX(size, 1);
}

// The last edge of a block at or before `offset`.
static uint64_t hivei_stream_align(const hivei_layout *layout, uint64_t offset) {
    if (offset >= layout->wire_size) {
        return layout->wire_size;
    }
    const hivei_tensor *tensor = hivei_stream_tensor(layout, offset);
    return offset - (offset - tensor->wire_start) % hivei_stream_block_size(tensor);
}

// The first chunk of `rest`, which is not empty. `most` is larger than any block.
static hivei_range hivei_stream_chunk(const hivei_layout *layout, hivei_range rest, size_t most) {
    hivei_range chunk = {rest.start,
                         hivei_stream_align(layout, HIVEI_MIN(rest.start + most, rest.end))};
    const hivei_tensor *first = hivei_stream_tensor(layout, chunk.start);
    const hivei_tensor *last = hivei_stream_tensor(layout, chunk.end - 1);
    // Packing costs a copy, so large tensors get chunks of their own.
    if (first != last && first->wire_end - chunk.start >= most / 4) {
        chunk.end = first->wire_end;
    } else if (first != last && last->wire_end - last->wire_start >= most) {
        chunk.end = last->wire_start;
    }
    return chunk;
}

static uint64_t hivei_stream_count_chunks(const hivei_layout *layout, hivei_range rest,
                                          size_t most) {
    uint64_t count = 0;
    for (; rest.start < rest.end; count++) {
        rest.start = hivei_stream_chunk(layout, rest, most).end;
    }
    return count;
}

static size_t hivei_stream_element(const hivei_tensor *tensor, uint64_t offset) {
    uint64_t blocks = (offset - tensor->wire_start) / hivei_stream_block_size(tensor);
    return (size_t)(offset == tensor->wire_end ? tensor->count : blocks * HIVEI_BLOCK);
}

static hivei_piece hivei_stream_piece(const hivei_layout *layout, hivei_range chunk,
                                      uint64_t start) {
    hivei_piece piece = HIVEI_ZERO;
    if (start < chunk.end) {
        piece.tensor = hivei_stream_tensor(layout, start);
        piece.range.start = start;
        piece.range.end = HIVEI_MIN(chunk.end, piece.tensor->wire_end);
        piece.first = hivei_stream_element(piece.tensor, start);
        piece.count = hivei_stream_element(piece.tensor, piece.range.end) - piece.first;
        piece.chunk_offset = (size_t)(start - chunk.start);
        piece.memory_offset = piece.first * hive_dtype_size(piece.tensor->dtype);
    }
    return piece;
}

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is declared here
#define HIVEI_EACH_PIECE(piece, layout, chunk)                                                     \
    for (hivei_piece piece = hivei_stream_piece(layout, chunk, (chunk).start); piece.tensor;       \
         piece = hivei_stream_piece(layout, chunk, piece.range.end))
// NOLINTEND(bugprone-macro-parentheses)

// The chunk's bytes within its tensor's `target`, or else `data`; NULL if it needs a buffer.
static uint8_t *hivei_stream_direct(const hivei_layout *layout, hivei_range chunk, bool target) {
    const hivei_tensor *tensor = hivei_stream_tensor(layout, chunk.start);
    uint8_t *memory = target ? tensor->target : tensor->data;
    bool direct = memory && tensor->codec == HIVE_CODEC_NONE && chunk.end <= tensor->wire_end;
    return direct ? memory + (chunk.start - tensor->wire_start) : NULL;
}

// Encodes the chunk from `data`. Returns a tensor that is not finite, or NULL.
static const hivei_tensor *hivei_stream_pack(hive_simd simd, const hivei_layout *layout,
                                             hivei_range chunk, uint8_t *wire) {
    HIVEI_EACH_PIECE (piece, layout, chunk) {
        const hivei_tensor *tensor = piece.tensor;
        bool feeds_back = tensor->residual != NULL;
        if (layout->verbatim && tensor->codec == HIVE_CODEC_NONE) {
            memcpy(wire + piece.chunk_offset, tensor->data + piece.memory_offset,
                   hivei_range_size(piece.range));
        } else if (!hivei_codec_encode(simd, tensor->codec, tensor->dtype,
                                       wire + piece.chunk_offset,
                                       tensor->data + piece.memory_offset, piece.count,
                                       feeds_back ? tensor->residual + piece.first : NULL,
                                       feeds_back ? tensor->next_residual + piece.first : NULL)) {
            return tensor;
        }
    }
    return NULL;
}

// Decodes the chunk into `target`, unless it is there already. False if it is not finite.
static bool hivei_stream_unpack(hive_simd simd, const hivei_layout *layout, hivei_range chunk,
                                const uint8_t *wire) {
    HIVEI_EACH_PIECE (piece, layout, chunk) {
        const hivei_tensor *tensor = piece.tensor;
        uint8_t *target = tensor->target + piece.memory_offset;
        const uint8_t *source = wire + piece.chunk_offset;
        if (layout->verbatim && tensor->codec == HIVE_CODEC_NONE) {
            hivei_copy(target, source, source == target ? 0 : hivei_range_size(piece.range));
        } else if (source == target ? !hivei_all_finite(simd, tensor->dtype, target, piece.count)
                                    : !hivei_codec_decode(simd, tensor->codec, tensor->dtype,
                                                          target, source, piece.count)) {
            return false;
        }
    }
    return true;
}

// -- The pool --
// The buffer given back last is the next one taken, as it is the likeliest to be in cache.

enum {
    HIVEI_CACHE_LINE = 64
};

// Lies just before its buffer.
typedef struct hivei_pooled {
    struct hivei_pooled *next;
    void *allocation;
} hivei_pooled;

typedef struct {
    hivei_pooled *spare;
    size_t buffer_size;
} hivei_pool;

static void hivei_pool_free(const hive_allocator *allocator, hivei_pool *pool) {
    while (pool->spare) {
        void *allocation = pool->spare->allocation;
        pool->spare = pool->spare->next;
        hivei_release(allocator, allocation);
    }
}

// No buffer is out.
static void hivei_pool_fit(const hive_allocator *allocator, hivei_pool *pool, size_t buffer_size) {
    if (buffer_size > pool->buffer_size || buffer_size < pool->buffer_size / 2) {
        hivei_pool_free(allocator, pool);
        pool->buffer_size = buffer_size;
    }
}

// NULL if memory is out.
static uint8_t *hivei_pool_take(const hive_allocator *allocator, hivei_pool *pool) {
    hivei_pooled *pooled = pool->spare;
    if (pooled) {
        pool->spare = pooled->next;
        return (uint8_t *)(pooled + 1);
    }
    uint8_t *allocation = (uint8_t *)hivei_allocate_raw(
        allocator, sizeof *pooled + HIVEI_CACHE_LINE + pool->buffer_size);
    if (!allocation) {
        return NULL;
    }
    uint8_t *buffer = allocation + sizeof *pooled;
    buffer += -(uintptr_t)buffer % HIVEI_CACHE_LINE;
    ((hivei_pooled *)(void *)buffer - 1)->allocation = allocation;
    return buffer;
}

// Accepts a NULL buffer, and leaves one.
static void hivei_pool_give(hivei_pool *pool, uint8_t **buffer) {
    if (*buffer) {
        hivei_pooled *pooled = (hivei_pooled *)(void *)*buffer - 1;
        pooled->next = pool->spare;
        pool->spare = pooled;
        *buffer = NULL;
    }
}

// >>conduit: one end of a channel that streams a bundle each way, and watches the other end
//
//   BEAT    [0], every few seconds, so that a peer that computes is told from one that is gone
//   BUNDLE  [1, metadata, layout, values]. Unless `values` holds them all, it is empty, and they
//           follow as chunks, each of which ends on a block
//
// Higher kinds of message are the owner's. The receiver has a place for every value before the
// first comes, so it grants all credit at once: TCP is the only window, and holds the sender back.

#define HIVEI_MAX_METADATA (8 * HIVEI_MIB)
#define HIVEI_CONDUIT_BEAT (5 * HIVEI_SECOND)
#define HIVEI_CONDUIT_SILENCE (30 * HIVEI_SECOND)
// A transfer may fall this far behind a pace of one byte a millisecond.
#define HIVEI_CONDUIT_SLACK (300 * HIVEI_SECOND)

enum {
    HIVEI_CONDUIT_LANE = 0,
    HIVEI_DESCRIPTOR_BYTES = 256 // what a tensor costs its receiver, beyond its name and values
};

enum {
    HIVEI_CONDUIT_NOTE_BEAT = 0,
    HIVEI_CONDUIT_NOTE_BUNDLE = 1
};

typedef enum {
    HIVEI_WATCH_NOTHING,
    HIVEI_WATCH_SILENCE,
    HIVEI_WATCH_PACE // and silence
} hivei_watch;

typedef struct hivei_conduit hivei_conduit;

// All but `moved` may close the conduit, and free it.
typedef struct {
    void (*noted)(hivei_conduit *conduit, uint64_t kind); // after BUNDLE, only if values follow
    void (*moved)(hivei_conduit *conduit);
    void (*received)(hivei_conduit *conduit); // the parcel is whole
    void (*beat)(hivei_conduit *conduit);
    // It must close the conduit. `failure` is NULL if the other end closed with HIVE_OK.
    void (*ended)(hivei_conduit *conduit, const hive_error *failure);
} hivei_conduit_handler;

// Set `node` and `handler`, and zero the rest.
struct hivei_conduit {
    hive_node *node;
    const hivei_conduit_handler *handler;
    hivei_channel *channel;
    hivei_timer timer;
    hivei_watch watch;
    int64_t watched_since;
    int64_t earned; // by the bytes that have moved since then

    hivei_layout outgoing;
    uint64_t outgoing_size; // as limits count it
    hivei_buffer manifest;  // its BUNDLE message
    hivei_buffer packed;
    uint64_t sent;

    bool expecting;
    uint64_t most_size;
    const hive_bundle *into; // optional: tensors that take the values in place of the parcel
    hivei_layout incoming;
    hivei_parcel parcel;
    hivei_buffer landing;
    uint64_t received;
};

// What a bundle takes of its receiver's memory. Limits apply to this.
static uint64_t hivei_bundle_size(hive_bytes metadata, hive_bytes layout, size_t tensor_count,
                                  uint64_t value_bytes) {
    return value_bytes + metadata.size + layout.size +
           (uint64_t)tensor_count * HIVEI_DESCRIPTOR_BYTES;
}

// The handler's `ended` runs from a task.
static void hivei_conduit_fail(hivei_conduit *conduit, const hive_error *failure) {
    hivei_channel_fail(conduit->channel, failure->status, failure->message);
}

static void hivei_conduit_count(hivei_conduit *conduit, uint64_t *total, size_t size) {
    *total += size;
    conduit->earned += (int64_t)size * HIVEI_MILLISECOND;
    conduit->handler->moved(conduit);
}

// -- Sending --

static void hivei_conduit_note(hivei_conduit *conduit, unsigned kind) {
    uint8_t message[8];
    hive_writer writer = hive_writer_make(message, sizeof message);
    hive_write_array(&writer, 1);
    hive_write_uint(&writer, kind);
    hivei_channel_send(conduit->channel, hivei_written(&writer));
}

// A range of the outgoing values as wire bytes, which last until the next call.
static hive_status hivei_conduit_pack(hivei_conduit *conduit, hivei_range range, hive_bytes *wire,
                                      hive_error *error) {
    const hivei_layout *layout = &conduit->outgoing;
    size_t size = hivei_range_size(range);
    *wire = hivei_bytes(hivei_stream_direct(layout, range, false), size);
    if (wire->data) {
        return HIVE_OK;
    }
    uint8_t *packed = hivei_buffer_reserve(&conduit->node->allocator, &conduit->packed, size);
    if (!packed) {
        return hivei_fail_memory(error);
    }
    wire->data = packed;
    const hivei_tensor *poisoned = hivei_stream_pack(conduit->node->simd, layout, range, packed);
    if (poisoned) {
        return hivei_fail(
            error, HIVE_E_NOT_FINITE, "%s holds a NaN or an infinity, which a codec can't carry",
            hivei_tensor_label((size_t)(poisoned - layout->tensors), poisoned->name).text);
    }
    return HIVE_OK;
}

static hive_status hivei_conduit_write_manifest(hivei_conduit *conduit, hive_bytes metadata,
                                                hive_bytes values, hive_error *error) {
    const hivei_buffer *layout = &conduit->outgoing.encoded;
    size_t capacity = metadata.size + layout->size + values.size + 32;
    if (!hivei_buffer_reserve(&conduit->node->allocator, &conduit->manifest, capacity)) {
        return hivei_fail_memory(error);
    }
    hive_writer writer = hive_writer_make(conduit->manifest.data, capacity);
    hive_write_array(&writer, 4);
    hive_write_uint(&writer, HIVEI_CONDUIT_NOTE_BUNDLE);
    hive_write_binary(&writer, metadata.data, metadata.size);
    hive_write_binary(&writer, layout->data, layout->size);
    hive_write_binary(&writer, values.data, values.size);
    conduit->manifest.size = writer.size;
    return HIVE_OK;
}

// Makes a bundle ready to go, and borrows its values. Up to a size of `small`, the manifest holds
// them too.
static hive_status hivei_conduit_load(hivei_conduit *conduit, const hive_bundle *bundle,
                                      uint64_t small, hive_error *error) {
    hivei_layout *layout = &conduit->outgoing;
    hivei_layout_free(&conduit->node->allocator, layout);
    if (bundle->metadata.size > HIVEI_MAX_METADATA) {
        return hivei_fail(error, HIVE_E_LIMIT,
                          "the metadata has %zu bytes; the limit is 8 MiB, so send it as a tensor",
                          bundle->metadata.size);
    }
    hive_status status = hivei_bundle_check(bundle, error);
    if (status == HIVE_OK) {
        status = hivei_layout_describe(&conduit->node->allocator, layout, bundle->tensors,
                                       bundle->tensor_count, error);
    }
    if (status != HIVE_OK) {
        return status;
    }
    layout->verbatim = true;
    uint64_t value_bytes = 0;
    for (size_t i = 0; i < layout->count; i++) {
        value_bytes += hivei_tensor_bytes(&layout->tensors[i]);
    }
    conduit->outgoing_size = hivei_bundle_size(
        bundle->metadata, hivei_buffer_bytes(&layout->encoded), layout->count, value_bytes);
    hive_bytes values = HIVEI_ZERO;
    if (conduit->outgoing_size <= small && layout->wire_size > 0) {
        hivei_range all = {0, layout->wire_size};
        status = hivei_conduit_pack(conduit, all, &values, error);
    }
    return status == HIVE_OK
               ? hivei_conduit_write_manifest(conduit, bundle->metadata, values, error)
               : status;
}

// Sends the manifest, and then the values as the other end allows.
static void hivei_conduit_send(hivei_conduit *conduit) {
    conduit->sent = 0;
    hivei_channel_send(conduit->channel, hivei_buffer_bytes(&conduit->manifest));
    hivei_channel_offer(conduit->channel, HIVEI_CONDUIT_LANE, UINT64_MAX);
}

static hive_bytes hivei_conduit_produce(hivei_channel *channel, size_t lane, bool *lend) {
    (void)lane;
    hivei_conduit *conduit = (hivei_conduit *)channel->owner;
    hivei_range rest = {conduit->sent, conduit->outgoing.wire_size};
    hive_bytes wire = HIVEI_ZERO;
    if (rest.start == rest.end) {
        return wire;
    }
    hive_error error;
    hivei_range chunk = hivei_stream_chunk(&conduit->outgoing, rest, HIVEI_MAX_CHUNK);
    if (hivei_conduit_pack(conduit, chunk, &wire, &error) != HIVE_OK) {
        hivei_conduit_fail(conduit, &error);
        return hivei_bytes(NULL, 0);
    }
    *lend = wire.data != conduit->packed.data;
    hivei_conduit_count(conduit, &conduit->sent, wire.size);
    return wire;
}

// -- Reading a manifest --

// Fills in a peer's tensor as the user sees one, but for its name. False if it is not valid.
static bool hivei_conduit_read_form(const hivei_tensor *tensor, hive_tensor *form,
                                    int64_t shape[HIVE_MAX_DIMENSIONS]) {
    hive_bytes name = tensor->name;
    hive_reader reader = hive_reader_make(tensor->shape.data, tensor->shape.size);
    size_t dimensions = hive_read_array(&reader);
    if (dimensions > HIVE_MAX_DIMENSIONS || name.size > HIVEI_MAX_NAME ||
        (name.size > 0 && memchr(name.data, 0, name.size))) {
        return false;
    }
    for (size_t i = 0; i < dimensions; i++) {
        shape[i] = hive_read_int(&reader);
    }
    memset(form, 0, sizeof *form);
    form->count = (size_t)tensor->count;
    form->dtype = tensor->dtype;
    form->codec = tensor->codec;
    form->shape = shape;
    form->dimensions = (int)dimensions;
    return reader.status == HIVE_OK && form->count == tensor->count &&
           hivei_tensor_shape_fits(form);
}

static hive_status hivei_conduit_fail_format(hive_error *error) {
    return hivei_fail(error, HIVE_E_FORMAT, "a malformed bundle came");
}

// Checks all that the manifest says, and allocates nothing.
static hive_status hivei_conduit_inspect(const hivei_conduit *conduit, hive_bytes metadata,
                                         hive_bytes layout, hive_error *error) {
    hive_reader reader = hive_reader_make(layout.data, layout.size);
    size_t count = hive_read_array(&reader);
    bool valid = reader.status == HIVE_OK && count <= HIVEI_MAX_TENSORS &&
                 metadata.size <= HIVEI_MAX_METADATA &&
                 (metadata.size == 0 || hivei_is_one_value(metadata));
    uint64_t value_bytes = 0;
    for (size_t i = 0; i < count && valid; i++) {
        hivei_tensor tensor;
        hive_tensor form;
        int64_t shape[HIVE_MAX_DIMENSIONS];
        hivei_tensor_read(&reader, &tensor);
        value_bytes += hivei_tensor_bytes(&tensor);
        valid = reader.status == HIVE_OK && hivei_conduit_read_form(&tensor, &form, shape) &&
                value_bytes <= sizeof(double) * HIVEI_MAX_ELEMENTS;
    }
    if (!valid) {
        return hivei_conduit_fail_format(error);
    }
    uint64_t size = hivei_bundle_size(metadata, layout, count, value_bytes);
    if (size > conduit->most_size) {
        return hivei_fail(error, HIVE_E_LIMIT, "a bundle of %llu bytes came; the limit is %llu",
                          (unsigned long long)size, (unsigned long long)conduit->most_size);
    }
    return HIVE_OK;
}

// Points the parcel's tensors at the memory of `into`.
static hive_status hivei_conduit_aim(hivei_parcel *parcel, const hive_bundle *into,
                                     hive_error *error) {
    size_t count = parcel->bundle.tensor_count;
    if (count > into->tensor_count) {
        return hivei_fail(error, HIVE_E_LAYOUT, "%zu tensors came, but there should be %zu", count,
                          into->tensor_count);
    }
    for (size_t i = 0; i < into->tensor_count; i++) {
        hive_tensor *given = i < count ? &parcel->tensors[i] : NULL;
        if (hivei_tensor_check_fits(&into->tensors[i], i, given, error) != HIVE_OK || !given) {
            return HIVE_E_LAYOUT;
        }
        given->data = into->tensors[i].data;
    }
    return HIVE_OK;
}

// Gives each incoming tensor its place.
static hive_status hivei_conduit_make_room(hivei_conduit *conduit, hive_bytes metadata,
                                           hive_error *error) {
    const hive_allocator *allocator = &conduit->node->allocator;
    hivei_layout *layout = &conduit->incoming;
    hivei_parcel *parcel = &conduit->parcel;
    if (!hivei_parcel_open(allocator, parcel, metadata, layout->count, layout->encoded.size)) {
        return hivei_fail_memory(error);
    }
    for (size_t i = 0; i < layout->count; i++) {
        hive_tensor form = HIVEI_ZERO;
        int64_t shape[HIVE_MAX_DIMENSIONS];
        hivei_conduit_read_form(&layout->tensors[i], &form, shape);
        hivei_parcel_describe(parcel, &form, layout->tensors[i].name);
    }
    if (!conduit->into && !hivei_parcel_allocate(allocator, parcel)) {
        return hivei_fail_memory(error);
    }
    hive_status status = conduit->into ? hivei_conduit_aim(parcel, conduit->into, error) : HIVE_OK;
    for (size_t i = 0; i < layout->count; i++) {
        layout->tensors[i].target = (uint8_t *)parcel->tensors[i].data;
    }
    layout->verbatim = true;
    return status;
}

// Puts the next wire bytes in their place, unless they came straight to it.
static hive_status hivei_conduit_unpack(hivei_conduit *conduit, hive_bytes wire,
                                        hive_error *error) {
    hivei_range chunk = {conduit->received, conduit->received + wire.size};
    if (!hivei_stream_unpack(conduit->node->simd, &conduit->incoming, chunk, wire.data)) {
        return hivei_fail(error, HIVE_E_FORMAT, "values came that their codec can't have made");
    }
    hivei_conduit_count(conduit, &conduit->received, wire.size);
    return HIVE_OK;
}

static hive_status hivei_conduit_read_manifest(hivei_conduit *conduit, hive_bytes message,
                                               hive_error *error) {
    hive_reader reader = hive_reader_make(message.data, message.size);
    hivei_read_fields(&reader, 4);
    uint64_t kind = hive_read_uint(&reader);
    hive_bytes metadata = hive_read_binary(&reader);
    hive_bytes layout = hive_read_binary(&reader);
    hive_bytes values = hive_read_binary(&reader);
    if (reader.status != HIVE_OK || kind != HIVEI_CONDUIT_NOTE_BUNDLE || !conduit->expecting) {
        return hivei_conduit_fail_format(error);
    }
    conduit->expecting = false;
    hive_status status = hivei_conduit_inspect(conduit, metadata, layout, error);
    if (status == HIVE_OK) {
        status = hivei_layout_parse(&conduit->node->allocator, &conduit->incoming, layout, error);
    }
    if (status == HIVE_OK) {
        status = hivei_conduit_make_room(conduit, metadata, error);
    }
    if (status != HIVE_OK || values.size == 0) {
        return status;
    }
    return values.size == conduit->incoming.wire_size ? hivei_conduit_unpack(conduit, values, error)
                                                      : hivei_conduit_fail_format(error);
}

// -- Receiving --

// Only once a manifest has been read.
static bool hivei_conduit_whole(const hivei_conduit *conduit) {
    return conduit->received == conduit->incoming.wire_size;
}

// Lets the other end send one bundle, of at most `most_size`.
static void hivei_conduit_expect(hivei_conduit *conduit) {
    conduit->expecting = true;
    hivei_channel_grant(conduit->channel, HIVEI_CONDUIT_LANE, UINT64_MAX);
}

static void hivei_conduit_message(hivei_channel *channel, hive_bytes message) {
    hivei_conduit *conduit = (hivei_conduit *)channel->owner;
    hive_reader reader = hive_reader_make(message.data, message.size);
    hivei_read_fields(&reader, 1);
    uint64_t kind = hive_read_uint(&reader);
    hive_error error;
    if (reader.status != HIVE_OK) {
        hivei_channel_fail(channel, HIVE_E_FORMAT, "a malformed message came");
    } else if (kind == HIVEI_CONDUIT_NOTE_BUNDLE &&
               hivei_conduit_read_manifest(conduit, message, &error) != HIVE_OK) {
        hivei_conduit_fail(conduit, &error);
    } else if (kind == HIVEI_CONDUIT_NOTE_BUNDLE && hivei_conduit_whole(conduit)) {
        conduit->handler->received(conduit);
    } else {
        conduit->handler->noted(conduit, kind);
    }
}

static uint8_t *hivei_conduit_place(hivei_channel *channel, size_t lane, size_t size) {
    (void)lane;
    hivei_conduit *conduit = (hivei_conduit *)channel->owner;
    hivei_range chunk = {conduit->received, conduit->received + size};
    if (hivei_stream_align(&conduit->incoming, chunk.end) != chunk.end) {
        hivei_channel_fail(channel, HIVE_E_FORMAT, "a chunk came that fits no tensor");
        return NULL;
    }
    uint8_t *place = hivei_stream_direct(&conduit->incoming, chunk, true);
    if (!place) {
        place = hivei_buffer_reserve(&conduit->node->allocator, &conduit->landing, size);
    }
    if (!place) {
        hivei_channel_fail(channel, HIVE_E_MEMORY, "out of memory");
    }
    return place;
}

static void hivei_conduit_arrived(hivei_channel *channel, size_t lane, hive_bytes chunk) {
    (void)lane;
    hivei_conduit *conduit = (hivei_conduit *)channel->owner;
    hive_error error;
    if (hivei_conduit_unpack(conduit, chunk, &error) != HIVE_OK) {
        hivei_conduit_fail(conduit, &error);
    } else if (hivei_conduit_whole(conduit)) {
        conduit->handler->received(conduit);
    }
}

// Moves the parcel, which is whole, out of the conduit.
static hivei_parcel hivei_conduit_take(hivei_conduit *conduit) {
    hivei_parcel parcel = conduit->parcel;
    memset(&conduit->parcel, 0, sizeof parcel);
    hivei_buffer_free(&conduit->node->allocator, &conduit->landing);
    return parcel;
}

// -- Watching, opening and closing --

static void hivei_conduit_watch(hivei_conduit *conduit, hivei_watch watch) {
    conduit->watch = watch;
    conduit->watched_since = conduit->node->patience.now;
    conduit->earned = 0;
}

static bool hivei_conduit_silent(const hivei_conduit *conduit) {
    int64_t heard_at = hivei_channel_heard_at(conduit->channel);
    return conduit->watch >= HIVEI_WATCH_SILENCE &&
           conduit->node->patience.now - HIVEI_MAX(heard_at, conduit->watched_since) >=
               HIVEI_CONDUIT_SILENCE;
}

static void hivei_conduit_beat(hivei_timer *timer) {
    hivei_conduit *conduit = HIVEI_OWNER(timer, hivei_conduit, timer);
    hivei_clock *clock = &conduit->node->patience;
    hivei_timer_start(clock, timer, HIVEI_CONDUIT_BEAT, hivei_conduit_beat);
    if (hivei_conduit_silent(conduit)) {
        hivei_channel_fail(conduit->channel, HIVE_E_TIMEOUT,
                           "no word came for 30 s; a node that computes for longer than that "
                           "between polls needs `background`");
    } else if (conduit->watch == HIVEI_WATCH_PACE &&
               clock->now - conduit->watched_since > conduit->earned + HIVEI_CONDUIT_SLACK) {
        hivei_channel_fail(conduit->channel, HIVE_E_TIMEOUT, "the tensors moved at under 1 kB/s");
    } else {
        if (conduit->channel->outbox.size == 0) {
            hivei_conduit_note(conduit, HIVEI_CONDUIT_NOTE_BEAT);
        }
        conduit->handler->beat(conduit);
    }
}

static void hivei_conduit_closed(hivei_channel *channel, const hive_error *failure,
                                 hive_bytes last) {
    (void)last;
    hivei_conduit *conduit = (hivei_conduit *)channel->owner;
    hive_error named;
    if (failure) {
        hivei_fail(&named, failure->status, "peer %s: %s",
                   hivei_id_text(hivei_channel_peer(channel)).text, failure->message);
    }
    conduit->handler->ended(conduit, failure ? &named : NULL);
}

static const hivei_channel_handler hivei_conduit_channel_handler = {
    hivei_conduit_message, hivei_conduit_closed, hivei_conduit_produce, hivei_conduit_place,
    hivei_conduit_arrived};

static void hivei_conduit_open(hivei_conduit *conduit, hivei_channel *channel, hivei_watch watch) {
    conduit->channel = channel;
    hivei_channel_claim(channel, &hivei_conduit_channel_handler, conduit);
    hivei_conduit_watch(conduit, watch);
    hivei_timer_start(&conduit->node->patience, &conduit->timer, HIVEI_CONDUIT_BEAT,
                      hivei_conduit_beat);
}

// No borrowed memory is touched from here on. If no bundle has begun to come, it may open again.
static void hivei_conduit_close(hivei_conduit *conduit, hive_status status, const char *message) {
    hivei_timer_stop(&conduit->timer);
    hivei_channel_close(conduit->channel, status,
                        hivei_bytes_of_text(status == HIVE_OK ? NULL : message));
    conduit->channel = NULL;
}

// It is closed.
static void hivei_conduit_free(hivei_conduit *conduit) {
    const hive_allocator *allocator = &conduit->node->allocator;
    hivei_layout_free(allocator, &conduit->outgoing);
    hivei_layout_free(allocator, &conduit->incoming);
    hivei_buffer_free(allocator, &conduit->manifest);
    hivei_buffer_free(allocator, &conduit->packed);
    hivei_buffer_free(allocator, &conduit->landing);
    hivei_parcel_free(allocator, &conduit->parcel);
}

// >>request: calls a peer's service with a bundle, and takes its reply
//
// A call whose channel is a conduit. Its request is a header, and the rest are the server's notes:
//
//   header    [size, timeout_ms, patience_ms, max_reply_bytes, manifest]. A timeout of 0 is none.
//             Only a small request has its manifest here, with all of its values
//   FETCH     [2]: send the bundle now
//   RECEIVED  [3]: it has come whole. Also before a refusal of a request that was pulled
//
// The reply is a bundle, on which the caller closes with HIVE_OK. Any other close is a refusal or
// a cancellation.
//
//   listing -> queued -> sending -> waiting -> receiving
//
// A small request goes from queued to receiving. A request for any announcer goes back to queued,
// at the next one, as long as no server can have pulled it.

#define HIVEI_SMALL_REQUEST (128 * HIVEI_KIB)
#define HIVEI_DEFAULT_BUNDLE_BYTES (1024 * HIVEI_MIB)
#define HIVEI_DEFAULT_PATIENCE (600 * HIVEI_SECOND)
#define HIVEI_RESERVED_METHODS "hive."

enum {
    HIVEI_REQUEST_NOTE_FETCH = 2,
    HIVEI_REQUEST_NOTE_RECEIVED = 3,
    HIVEI_MAX_ANNOUNCERS_TRIED = 16
};

// Zero is the default of each.
typedef struct {
    hivei_contact peer; // a zero id is any announcer; port 0 is a client, or an unknown address
    int64_t timeout;    // of the whole op
    // The longest wait in the queue, and for the reply to begin. The default is the timeout, or
    // with none HIVEI_DEFAULT_PATIENCE.
    int64_t patience;
    size_t max_reply_bytes;
    // Optional. The reply's tensors must fit these one for one, and their values land here, where
    // the op's bundle then points. After a failure the values are unspecified.
    const hive_tensor *into;
    size_t into_count;
} hivei_request_terms;

typedef enum {
    HIVEI_REQUEST_QUEUED,
    HIVEI_REQUEST_SENDING,
    HIVEI_REQUEST_WAITING,
    HIVEI_REQUEST_RECEIVING
} hivei_request_state;

typedef struct {
    hive_op op;
    char method[HIVEI_MAX_METHOD_NAME + 1];
    hivei_request_state state;
    hivei_conduit conduit;
    hivei_parcel into; // has no data of its own
    hivei_parcel reply;
    int64_t patience;
    hivei_timer deadline;
    hivei_timer patience_timer;
    hive_op *listing;
    hivei_contact servers[HIVEI_MAX_ANNOUNCERS_TRIED];
    size_t server_count;
    size_t tried;
} hivei_request_op;

static hive_status hivei_method_check(const char *method, hive_error *error) {
    size_t size = hivei_bytes_of_text(method).size;
    if (size == 0 || size > HIVEI_MAX_METHOD_NAME) {
        return hivei_fail(error, HIVE_E_INVALID, "a method's name needs from 1 to %d bytes",
                          HIVEI_MAX_METHOD_NAME);
    }
    return HIVE_OK;
}

static hive_status hivei_method_check_public(const char *method, hive_error *error) {
    if (method && strncmp(method, HIVEI_RESERVED_METHODS, strlen(HIVEI_RESERVED_METHODS)) == 0) {
        return hivei_fail(error, HIVE_E_INVALID,
                          "methods that start with \"%s\" are the library's; pick another name",
                          HIVEI_RESERVED_METHODS);
    }
    return HIVE_OK;
}

static hivei_request_op *hivei_request_of(hivei_conduit *conduit) {
    return HIVEI_OWNER(conduit, hivei_request_op, conduit);
}

static bool hivei_request_is_small(const hivei_request_op *request) {
    return request->conduit.outgoing_size <= HIVEI_SMALL_REQUEST;
}

// Whether anything has left for the server. The credit for the reply goes first.
static bool hivei_request_has_left(const hivei_request_op *request) {
    return request->conduit.channel->lanes[HIVEI_CONDUIT_LANE].granted_on_wire > 0;
}

// -- One attempt --

static void hivei_request_moved(hivei_conduit *conduit) {
    hive_op_bytes *progress = &hivei_request_of(conduit)->op.progress;
    progress->done_bytes = conduit->sent + conduit->received;
    progress->total_bytes = conduit->outgoing.wire_size + conduit->incoming.wire_size;
}

static void hivei_request_lose_patience(hivei_timer *timer) {
    hivei_request_op *request = HIVEI_OWNER(timer, hivei_request_op, patience_timer);
    hivei_op_end(&request->op, HIVE_E_TIMEOUT, "peer %s did not answer \"%s\" in %lld ms",
                 hivei_id_text(request->op.peer).text, request->method,
                 (long long)(request->patience / HIVEI_MILLISECOND));
}

static void hivei_request_enter(hivei_request_op *request, hivei_request_state state) {
    bool moving = state == HIVEI_REQUEST_SENDING || state == HIVEI_REQUEST_RECEIVING;
    request->state = state;
    hivei_conduit_watch(&request->conduit, moving ? HIVEI_WATCH_PACE : HIVEI_WATCH_SILENCE);
    hivei_request_moved(&request->conduit);
    if (moving) {
        hivei_timer_stop(&request->patience_timer);
    } else {
        hivei_timer_start(&request->op.node->patience, &request->patience_timer, request->patience,
                          hivei_request_lose_patience);
    }
}

static uint64_t hivei_request_milliseconds(int64_t duration) {
    return (uint64_t)(HIVEI_MAX(duration, 1) - 1) / HIVEI_MILLISECOND + 1;
}

// NULL if memory is out.
static hivei_channel *hivei_request_send_header(hivei_request_op *request,
                                                const hivei_contact *server) {
    hive_node *node = request->op.node;
    hivei_conduit *conduit = &request->conduit;
    size_t manifest_size = hivei_request_is_small(request) ? conduit->manifest.size : 0;
    size_t capacity = manifest_size + 64;
    void *header = hivei_allocate_raw(&node->allocator, capacity);
    if (!header) {
        return NULL;
    }
    hive_writer writer = hive_writer_make(header, capacity);
    hive_write_array(&writer, 5);
    hive_write_uint(&writer, conduit->outgoing_size);
    hive_write_uint(&writer,
                    hivei_timer_running(&request->deadline)
                        ? hivei_request_milliseconds(request->deadline.due - node->clock.now)
                        : 0);
    hive_write_uint(&writer, hivei_request_milliseconds(request->patience));
    hive_write_uint(&writer, conduit->most_size);
    hive_write_binary(&writer, conduit->manifest.data, manifest_size);
    hivei_channel *channel = hivei_call_open(node, server, request->method, hivei_written(&writer),
                                             &hivei_conduit_channel_handler, conduit);
    hivei_release(&node->allocator, header);
    return channel;
}

// Finds a way to a server that came with no address.
static void hivei_request_locate(hive_node *node, hivei_contact *server) {
    const hivei_peer *known = hivei_peer_find(node, &server->id);
    const hivei_link *link = hivei_link_find(node, &server->id);
    if (known && hivei_address_is_dialable(&known->announced) &&
        !(link && link->state == HIVEI_LINK_OPEN)) {
        server->address = known->announced;
    }
}

static void hivei_request_try_next(hivei_request_op *request) {
    hivei_conduit *conduit = &request->conduit;
    hivei_contact *server = &request->servers[request->tried++];
    hivei_conduit_close(conduit, HIVE_E_CANCELLED, "cancelled");
    if (server->address.port == 0) {
        hivei_request_locate(request->op.node, server);
    }
    request->op.peer = &server->id;
    hivei_channel *channel = hivei_request_send_header(request, server);
    if (!channel) {
        hivei_op_fail_memory(&request->op);
        return;
    }
    hivei_conduit_open(conduit, channel, HIVEI_WATCH_SILENCE);
    hivei_conduit_expect(conduit);
    conduit->sent = hivei_request_is_small(request) ? conduit->outgoing.wire_size : 0;
    hivei_request_enter(request, HIVEI_REQUEST_QUEUED);
}

static void hivei_request_noted(hivei_conduit *conduit, uint64_t kind) {
    hivei_request_op *request = hivei_request_of(conduit);
    if (kind == HIVEI_REQUEST_NOTE_FETCH && request->state == HIVEI_REQUEST_QUEUED &&
        !hivei_request_is_small(request)) {
        hivei_conduit_send(conduit);
        hivei_request_enter(request, HIVEI_REQUEST_SENDING);
    } else if (kind == HIVEI_REQUEST_NOTE_RECEIVED && request->state < HIVEI_REQUEST_WAITING) {
        hivei_request_enter(request, HIVEI_REQUEST_WAITING);
    } else if (kind == HIVEI_CONDUIT_NOTE_BUNDLE) {
        hivei_request_enter(request, HIVEI_REQUEST_RECEIVING);
    }
}

static void hivei_request_received(hivei_conduit *conduit) {
    hivei_request_op *request = hivei_request_of(conduit);
    request->reply = hivei_conduit_take(conduit);
    request->op.parcel = &request->reply;
    hivei_op_succeed(&request->op);
}

// While there are others to try, a server gets one beat to take the call.
static void hivei_request_beat(hivei_conduit *conduit) {
    hivei_request_op *request = hivei_request_of(conduit);
    if (!hivei_request_has_left(request) && request->tried < request->server_count) {
        hivei_request_try_next(request);
    }
}

static void hivei_request_ended(hivei_conduit *conduit, const hive_error *failure) {
    hivei_request_op *request = hivei_request_of(conduit);
    hivei_text peer = hivei_id_text(request->op.peer);
    if (!failure) {
        hivei_op_end(&request->op, HIVE_E_FORMAT, "peer %s closed with no reply", peer.text);
        return;
    }
    bool has_left = hivei_request_has_left(request);
    bool silent = failure->status == HIVE_E_TIMEOUT && hivei_conduit_silent(conduit);
    bool unserved =
        has_left ? failure->status == HIVE_E_NOT_FOUND : failure->status != HIVE_E_MEMORY;
    if (silent) {
        hivei_channel_doubt_link(conduit->channel);
    }
    if (unserved && request->state < HIVEI_REQUEST_WAITING &&
        request->tried < request->server_count) {
        hivei_request_try_next(request);
    } else if (silent && !has_left) {
        hivei_op_end(&request->op, HIVE_E_UNREACHABLE,
                     "no link to peer %s came about in 30 s; a client needs a link of its own to "
                     "this node, or a relay",
                     peer.text);
    } else {
        hivei_op_fail(&request->op, failure);
    }
}

// -- The op --

// Keeps a random few of the announcers, in random order.
static void hivei_request_consider(hivei_request_op *request, const hivei_contact *server,
                                   size_t seen) {
    size_t place = (size_t)(hivei_random64(request->op.node) % (seen + 1));
    if (seen < HIVEI_MAX_ANNOUNCERS_TRIED) {
        request->servers[request->server_count++] = request->servers[place];
    }
    if (place < HIVEI_MAX_ANNOUNCERS_TRIED) {
        request->servers[place] = *server;
    }
}

static void hivei_request_listed(hive_op *listing) {
    hivei_request_op *request = (hivei_request_op *)listing->user;
    hive_error outcome = listing->outcome;
    size_t count = 0;
    const hivei_announcement *announcements = hivei_presence_results(listing, &count);
    for (size_t i = 0, seen = 0; i < count; i++) {
        if (!hivei_id_equal(&announcements[i].contact.id, &listing->node->identity.id)) {
            hivei_request_consider(request, &announcements[i].contact, seen++);
        }
    }
    hivei_op_free(listing);
    request->listing = NULL;
    if (outcome.status != HIVE_OK) {
        hivei_op_fail(&request->op, &outcome);
    } else if (request->server_count == 0) {
        hivei_op_end(&request->op, HIVE_E_NOT_FOUND, "no other peer has announced \"%s\"",
                     request->method);
    } else {
        hivei_request_try_next(request);
    }
}

static void hivei_request_begin(hive_op *op) {
    hivei_request_op *request = (hivei_request_op *)op;
    if (request->server_count > 0) {
        hivei_request_try_next(request);
        return;
    }
    hive_op *listing = hivei_presence_list(op->node, hivei_bytes_of_text(request->method), true);
    request->listing = hivei_op_then(listing, hivei_request_listed, request);
    if (!listing) {
        hivei_op_fail_memory(op);
    }
}

static void hivei_request_expired(hivei_timer *timer) {
    hivei_request_op *request = HIVEI_OWNER(timer, hivei_request_op, deadline);
    if (request->op.peer) {
        hivei_op_end(&request->op, HIVE_E_TIMEOUT, "peer %s did not answer \"%s\" in time",
                     hivei_id_text(request->op.peer).text, request->method);
    } else {
        hivei_op_end(&request->op, HIVE_E_TIMEOUT, "no peer was found for \"%s\" in time",
                     request->method);
    }
}

static void hivei_request_stop(hive_op *op) {
    hivei_request_op *request = (hivei_request_op *)op;
    hivei_timer_stop(&request->deadline);
    hivei_timer_stop(&request->patience_timer);
    hivei_op_free(request->listing);
    hivei_conduit_close(&request->conduit, op->outcome.status,
                        op->outcome.status == HIVE_E_TIMEOUT ? "its deadline has passed"
                                                             : op->outcome.message);
    hivei_conduit_free(&request->conduit);
    hivei_parcel_free(&op->node->allocator, &request->into);
}

static void hivei_request_destroy(hive_op *op) {
    hivei_parcel_free(&op->node->allocator, &((hivei_request_op *)op)->reply);
}

// Copies the descriptors of the tensors that the reply goes into.
static hive_status hivei_request_aim(hivei_request_op *request, const hive_tensor *tensors,
                                     size_t count, hive_error *error) {
    hive_status status = hivei_tensors_check(tensors, count, error);
    if (status != HIVE_OK) {
        return status;
    }
    hive_bundle like = {hivei_bytes(NULL, 0), tensors, count};
    if (!hivei_parcel_outline(&request->op.node->allocator, &request->into, &like)) {
        return hivei_fail_memory(error);
    }
    for (size_t i = 0; i < count; i++) {
        request->into.tensors[i].data = tensors[i].data;
    }
    request->conduit.into = &request->into.bundle;
    return HIVE_OK;
}

static hive_status hivei_request_take_terms(hivei_request_op *request,
                                            const hivei_request_terms *terms, hive_error *error) {
    const hive_id anyone = HIVEI_ZERO;
    hive_node *node = request->op.node;
    if (hivei_id_equal(&terms->peer.id, &node->identity.id)) {
        return hivei_fail(error, HIVE_E_INVALID, "a node can't call itself");
    }
    hive_status status =
        terms->into ? hivei_request_aim(request, terms->into, terms->into_count, error) : HIVE_OK;
    request->servers[0] = terms->peer;
    request->server_count = hivei_id_equal(&terms->peer.id, &anyone) ? 0 : 1;
    request->conduit.most_size = terms->max_reply_bytes
                                     ? terms->max_reply_bytes
                                     : HIVEI_DEFAULT_BUNDLE_BYTES + request->into.data_size;
    request->patience = terms->patience  ? terms->patience
                        : terms->timeout ? terms->timeout
                                         : HIVEI_DEFAULT_PATIENCE;
    if (terms->timeout) {
        hivei_timer_start(&node->clock, &request->deadline, terms->timeout, hivei_request_expired);
    }
    return status;
}

// As hive_call, for any method. NULL if memory is out.
static hive_op *hivei_request_start(hive_node *node, const char *method, const hive_bundle *bundle,
                                    const hivei_request_terms *terms) {
    static const hivei_op_kind kind = {sizeof(hivei_request_op), hivei_request_begin,
                                       hivei_request_stop, hivei_request_destroy};
    static const hivei_conduit_handler handler = {hivei_request_noted, hivei_request_moved,
                                                  hivei_request_received, hivei_request_beat,
                                                  hivei_request_ended};
    hivei_request_op *request = (hivei_request_op *)hivei_op_new(node, &kind);
    if (!request) {
        return NULL;
    }
    request->conduit.node = node;
    request->conduit.handler = &handler;
    hive_error error;
    if (hivei_method_check(method, &error) != HIVE_OK ||
        hivei_request_take_terms(request, terms, &error) != HIVE_OK ||
        hivei_conduit_load(&request->conduit, hivei_bundle_or_empty(bundle), HIVEI_SMALL_REQUEST,
                           &error) != HIVE_OK) {
        hivei_op_fail(&request->op, &error);
        return &request->op;
    }
    memcpy(request->method, method, strlen(method) + 1);
    request->op.brisk = hivei_request_is_small(request);
    hivei_op_begin(&request->op);
    return &request->op;
}

// -- Public --

static hive_status hivei_request_read_options(const hive_call_options *options,
                                              hivei_request_terms *terms, hive_error *error) {
    bool has_address = hivei_trim(hivei_bytes_of_text(options->address)).size > 0;
    if (options->timeout_ms < 0) {
        return hivei_fail(error, HIVE_E_INVALID, "timeout_ms is negative");
    }
    if (has_address && !options->peer) {
        return hivei_fail(error, HIVE_E_INVALID, "`address` needs `peer`, the id of who is there");
    }
    if (options->peer) {
        terms->peer.id = *options->peer;
    }
    terms->timeout = options->timeout_ms * HIVEI_MILLISECOND;
    terms->max_reply_bytes = options->max_reply_bytes;
    return has_address
               ? hivei_address_of_numbers("address", options->address, &terms->peer.address, error)
               : HIVE_OK;
}

hive_op *hive_call(hive_node *node, const char *method, const hive_bundle *request,
                   const hive_call_options *options) {
    hivei_request_terms terms;
    memset(&terms, 0, sizeof terms);
    hive_error error;
    bool valid = hivei_method_check_public(method, &error) == HIVE_OK &&
                 (!options || hivei_request_read_options(options, &terms, &error) == HIVE_OK);
    hivei_enter(node);
    hive_op *op =
        valid ? hivei_request_start(node, method, request, &terms) : hivei_op_failed(node, &error);
    hivei_leave(node);
    return op;
}

const hive_bundle *hive_op_bundle(const hive_op *op) {
    return hive_op_status(op) == HIVE_OK ? hivei_op_bundle(op) : NULL;
}

const hive_id *hive_op_peer(const hive_op *op) {
    return hive_op_status(op) == HIVE_OK ? hivei_op_peer(op) : NULL;
}

// >>service: queues the requests for a method, hands them to pulls, and sends the replies
//
// A visit is one call as its server sees it. The messages are in `request`.
//
//   announced --a pull has room--> fetching --> whole --a pull--> held --> replying
//
// A small request is whole at once. Until it is held, a visit is in its service's queue and belongs
// to no pull: whichever is whole first goes to the oldest, and a pull that ends loses nothing.

#define HIVEI_MAX_VISIT_MS ((uint64_t)1 << 40)

enum {
    HIVEI_DEFAULT_QUEUE_LENGTH = 64,
    HIVEI_MAX_QUEUE_LENGTH = 4096,
    HIVEI_MAX_METHODS = 1024
};

typedef enum {
    HIVEI_VISIT_ANNOUNCED,
    HIVEI_VISIT_FETCHING,
    HIVEI_VISIT_WHOLE,
    HIVEI_VISIT_HELD,
    HIVEI_VISIT_REPLYING
} hivei_visit_state;

typedef struct hivei_visit hivei_visit;

typedef struct {
    hive_op op;
    hive_service *service; // while it is pending
    hivei_list item;
    hivei_timer timer;
    hivei_visit *visit;      // while it can be answered
    hive_error unanswerable; // why it no longer can
    hivei_parcel request;
    hive_id caller;
} hivei_pull;

typedef struct {
    hive_op op;
    hivei_visit *visit;
} hivei_reply_op;

struct hivei_visit {
    hivei_conduit conduit;
    hivei_visit_state state;
    hive_id caller;
    hivei_closer closer;
    hivei_timer timer;
    int64_t deadline; // on the real clock; 0 for none
    int64_t patience;
    uint64_t max_reply_bytes;

    hive_service *service; // while it is in the queue
    hivei_list item;
    size_t share; // how many in the queue are its caller's
    bool fetched;
    bool slow; // it was still being fetched a beat later

    hivei_pull *pull;      // while it is held
    hivei_reply_op *reply; // while it is replying
};

struct hive_service {
    hive_node *node;
    hivei_method method;
    char name[HIVEI_MAX_METHOD_NAME + 1];
    hivei_closer closer;
    hivei_presence *presence;
    bool shut;
    size_t queue_length;
    uint64_t max_request_bytes;
    hivei_list queue; // oldest first, as are the pulls
    hivei_list pulls;
    size_t pull_count;
};

// -- Visits --

static hivei_visit *hivei_visit_of(hivei_conduit *conduit) {
    return HIVEI_OWNER(conduit, hivei_visit, conduit);
}

static void hivei_visit_enqueue(hivei_visit *visit, hive_service *service) {
    visit->share = 1;
    HIVEI_EACH (other, &service->queue, hivei_visit, item) {
        if (hivei_id_equal(&other->caller, &visit->caller)) {
            visit->share = ++other->share;
        }
    }
    visit->service = service;
    hivei_list_append(&service->queue, &visit->item);
}

static void hivei_visit_dequeue(hivei_visit *visit) {
    hive_service *service = visit->service;
    if (service) {
        hivei_list_remove(&visit->item);
        visit->service = NULL;
        HIVEI_EACH (other, &service->queue, hivei_visit, item) {
            other->share -= hivei_id_equal(&other->caller, &visit->caller);
        }
    }
}

// Frees it. The caller, if it is still there, is told `outcome`, as is whoever here would answer.
static void hivei_visit_end(hivei_visit *visit, const hive_error *outcome) {
    hive_error kept = *outcome;
    hivei_reply_op *reply = visit->reply;
    hivei_visit_dequeue(visit);
    hivei_timer_stop(&visit->timer);
    hivei_closer_remove(&visit->closer);
    hivei_conduit_close(&visit->conduit, kept.status, kept.message);
    hivei_conduit_free(&visit->conduit);
    if (visit->pull) {
        visit->pull->visit = NULL;
        visit->pull->unanswerable = kept;
    }
    hivei_release(&visit->conduit.node->allocator, visit);
    if (reply) {
        reply->visit = NULL;
        hivei_op_fail(&reply->op, &kept);
    }
}

static void hivei_visit_refuse(hivei_visit *visit, hive_status status, const char *message) {
    hive_error refusal;
    hivei_fail(&refusal, status, "%s", message);
    hivei_visit_end(visit, &refusal);
}

static void hivei_visit_node_closed(hivei_closer *closer) {
    hivei_visit_refuse(HIVEI_OWNER(closer, hivei_visit, closer), HIVE_E_CLOSED,
                       "the node was closed");
}

static void hivei_service_dispatch(hive_service *service);

static void hivei_visit_ended(hivei_conduit *conduit, const hive_error *failure) {
    hivei_visit *visit = hivei_visit_of(conduit);
    hive_service *service = visit->service;
    if (failure) {
        hivei_visit_end(visit, failure);
    } else if (visit->reply && conduit->sent == conduit->outgoing.wire_size) {
        hivei_visit_refuse(visit, HIVE_OK, "ok");
    } else {
        hivei_visit_refuse(visit, HIVE_E_CANCELLED, "the caller did not wait for the reply");
    }
    if (service) {
        hivei_service_dispatch(service);
    }
}

static void hivei_visit_expired(hivei_timer *timer) {
    hive_error failure;
    hivei_fail(&failure, HIVE_E_TIMEOUT, "the call's deadline has passed");
    hivei_visit_ended(&HIVEI_OWNER(timer, hivei_visit, timer)->conduit, &failure);
}

// The caller's patience runs only while nothing moves, and this node's only while something should.
static void hivei_visit_enter(hivei_visit *visit, hivei_visit_state state) {
    hivei_clock *clock = &visit->conduit.node->clock;
    bool moving = state == HIVEI_VISIT_FETCHING || state == HIVEI_VISIT_REPLYING;
    int64_t left = visit->deadline ? visit->deadline - clock->now : INT64_MAX;
    left = moving ? left : HIVEI_MIN(left, visit->patience);
    visit->state = state;
    hivei_conduit_watch(&visit->conduit, moving ? HIVEI_WATCH_PACE : HIVEI_WATCH_NOTHING);
    hivei_timer_stop(&visit->timer);
    if (left < INT64_MAX) {
        hivei_timer_start(clock, &visit->timer, left, hivei_visit_expired);
    }
}

// The oldest request that is on its way, or NULL.
static const hivei_visit *hivei_service_first_fetching(const hive_service *service) {
    HIVEI_EACH (visit, &service->queue, hivei_visit, item) {
        if (visit->state == HIVEI_VISIT_FETCHING) {
            return visit;
        }
    }
    return NULL;
}

static void hivei_visit_moved(hivei_conduit *conduit) {
    hivei_visit *visit = hivei_visit_of(conduit);
    const hive_service *service = visit->service;
    hivei_pull *pull = service ? HIVEI_FIRST(&service->pulls, hivei_pull, item) : NULL;
    if (visit->reply) {
        visit->reply->op.progress.done_bytes = conduit->sent;
    } else if (pull && visit == hivei_service_first_fetching(service)) {
        pull->op.progress.done_bytes = conduit->received;
        pull->op.progress.total_bytes = conduit->incoming.wire_size;
    }
}

static void hivei_visit_noted(hivei_conduit *conduit, uint64_t kind) {
    if (kind == HIVEI_CONDUIT_NOTE_BUNDLE) {
        hivei_visit_moved(conduit);
    }
}

static void hivei_visit_received(hivei_conduit *conduit) {
    hivei_visit *visit = hivei_visit_of(conduit);
    hivei_conduit_note(conduit, HIVEI_REQUEST_NOTE_RECEIVED);
    hivei_visit_enter(visit, HIVEI_VISIT_WHOLE);
    hivei_service_dispatch(visit->service);
}

static void hivei_visit_beat(hivei_conduit *conduit) {
    hivei_visit *visit = hivei_visit_of(conduit);
    if (visit->state == HIVEI_VISIT_FETCHING && !visit->slow) {
        visit->slow = conduit->node->patience.now - conduit->watched_since >= HIVEI_CONDUIT_BEAT;
        hivei_service_dispatch(visit->service);
    }
}

// -- The queue --

static void hivei_visit_fetch(hivei_visit *visit) {
    visit->fetched = true;
    hivei_conduit_expect(&visit->conduit);
    hivei_conduit_note(&visit->conduit, HIVEI_REQUEST_NOTE_FETCH);
    hivei_visit_enter(visit, HIVEI_VISIT_FETCHING);
}

static void hivei_visit_deliver(hivei_visit *visit, hivei_pull *pull) {
    hivei_visit_dequeue(visit);
    visit->state = HIVEI_VISIT_HELD;
    visit->pull = pull;
    pull->visit = visit;
    pull->caller = visit->caller;
    pull->request = hivei_conduit_take(&visit->conduit);
    pull->op.parcel = &pull->request;
    pull->op.peer = &pull->caller;
    pull->op.progress.done_bytes = visit->conduit.received;
    pull->op.progress.total_bytes = visit->conduit.received;
    hivei_op_succeed(&pull->op);
}

// Each pull makes room for one large request. So that no one peer can sit on them all, those of
// the caller that has been slow for longest are not in the way of another's.
static void hivei_service_dispatch(hive_service *service) {
    const hivei_visit *first = hivei_service_first_fetching(service);
    const hive_id *laggard = first && first->slow ? &first->caller : NULL;
    size_t fetched = 0;
    size_t excused = 0;
    HIVEI_EACH (visit, &service->queue, hivei_visit, item) {
        fetched += visit->fetched;
        excused += visit->state == HIVEI_VISIT_FETCHING && laggard &&
                   hivei_id_equal(&visit->caller, laggard);
    }
    HIVEI_EACH (visit, &service->queue, hivei_visit, item) {
        bool lags = laggard && hivei_id_equal(&visit->caller, laggard);
        if (visit->state == HIVEI_VISIT_WHOLE && service->pull_count > 0) {
            fetched -= visit->fetched;
            hivei_visit_deliver(visit, HIVEI_FIRST(&service->pulls, hivei_pull, item));
        } else if (visit->state == HIVEI_VISIT_ANNOUNCED &&
                   fetched - (lags ? 0 : excused) < service->pull_count) {
            fetched++;
            hivei_visit_fetch(visit);
        }
    }
}

// A queue that is too long loses the newest call of the peer that has the most in it.
static void hivei_service_trim(hive_service *service) {
    hivei_visit *victim = NULL;
    size_t waiting = 0;
    HIVEI_EACH (visit, &service->queue, hivei_visit, item) {
        waiting += !visit->fetched;
        if (!visit->fetched && (!victim || visit->share >= victim->share)) {
            victim = visit;
        }
    }
    if (victim && waiting > service->queue_length) {
        hivei_visit_refuse(victim, HIVE_E_LIMIT, "its queue of calls is full; try again later");
    }
}

typedef struct {
    uint64_t size;
    int64_t timeout;
    int64_t patience;
    uint64_t max_reply_bytes;
    hive_bytes manifest;
} hivei_visit_header;

static bool hivei_visit_read_header(hive_bytes message, hivei_visit_header *header) {
    hive_reader reader = hive_reader_make(message.data, message.size);
    hivei_read_fields(&reader, 5);
    header->size = hive_read_uint(&reader);
    header->timeout = (int64_t)hivei_read_bounded(&reader, HIVEI_MAX_VISIT_MS) * HIVEI_MILLISECOND;
    header->patience = (int64_t)hivei_read_bounded(&reader, HIVEI_MAX_VISIT_MS) * HIVEI_MILLISECOND;
    header->max_reply_bytes = hive_read_uint(&reader);
    header->manifest = hive_read_binary(&reader);
    return reader.status == HIVE_OK &&
           (header->manifest.size == 0 || header->size <= HIVEI_SMALL_REQUEST);
}

// NULL if memory is out.
static hivei_visit *hivei_visit_open(hivei_channel *channel, const hivei_visit_header *header) {
    static const hivei_conduit_handler handler = {hivei_visit_noted, hivei_visit_moved,
                                                  hivei_visit_received, hivei_visit_beat,
                                                  hivei_visit_ended};
    hive_node *node = channel->node;
    hivei_visit *visit = HIVEI_NEW(&node->allocator, hivei_visit, 1);
    if (visit) {
        visit->conduit.node = node;
        visit->conduit.handler = &handler;
        visit->conduit.most_size = header->size;
        visit->caller = *hivei_channel_peer(channel);
        visit->deadline = header->timeout ? node->clock.now + header->timeout : 0;
        visit->patience = header->patience;
        visit->max_reply_bytes = header->max_reply_bytes;
        hivei_conduit_open(&visit->conduit, channel, HIVEI_WATCH_NOTHING);
        hivei_closer_add(node, &visit->closer, hivei_visit_node_closed);
        hivei_visit_enter(visit, HIVEI_VISIT_ANNOUNCED);
    }
    return visit;
}

static hive_status hivei_visit_take_small(hivei_visit *visit, hive_bytes manifest,
                                          hive_error *error) {
    visit->state = HIVEI_VISIT_WHOLE;
    visit->conduit.expecting = true;
    hive_status status = hivei_conduit_read_manifest(&visit->conduit, manifest, error);
    if (status == HIVE_OK && !hivei_conduit_whole(&visit->conduit)) {
        return hivei_conduit_fail_format(error);
    }
    return status;
}

static void hivei_service_serve(hivei_method *method, hivei_channel *channel, hive_bytes request) {
    hive_service *service = HIVEI_OWNER(method, hive_service, method);
    hivei_visit_header header;
    if (!hivei_visit_read_header(request, &header)) {
        hivei_call_refuse(channel, HIVE_E_FORMAT, "the call is malformed");
        return;
    }
    if (header.size > service->max_request_bytes) {
        hivei_call_refuse(channel, HIVE_E_LIMIT,
                          "the request takes %llu bytes, and its max_request_bytes is %llu",
                          (unsigned long long)header.size,
                          (unsigned long long)service->max_request_bytes);
        return;
    }
    hivei_visit *visit = hivei_visit_open(channel, &header);
    hive_error error;
    if (!visit) {
        hivei_call_refuse(channel, HIVE_E_MEMORY, "out of memory");
    } else if (header.manifest.size > 0 &&
               hivei_visit_take_small(visit, header.manifest, &error) != HIVE_OK) {
        hivei_visit_end(visit, &error);
    } else {
        hivei_visit_enqueue(visit, service);
        hivei_service_dispatch(service);
        hivei_service_trim(service);
    }
}

// -- Pulling and answering --

static void hivei_pull_stop(hive_op *op) {
    hivei_pull *pull = (hivei_pull *)op;
    hivei_timer_stop(&pull->timer);
    if (pull->service) {
        hivei_list_remove(&pull->item);
        pull->service->pull_count--;
        pull->service = NULL;
    }
}

// Lets go of the visit, which is about to get its one answer.
static hivei_visit *hivei_pull_release(hivei_pull *pull) {
    hivei_visit *visit = pull->visit;
    visit->pull = NULL;
    pull->visit = NULL;
    hivei_fail(&pull->unanswerable, HIVE_E_INVALID, "the request has been answered already");
    return visit;
}

static void hivei_pull_refuse(hivei_pull *pull, hive_status status, const char *message) {
    if (pull && pull->visit) {
        hivei_visit *visit = hivei_pull_release(pull);
        hivei_conduit_note(&visit->conduit, HIVEI_REQUEST_NOTE_RECEIVED);
        bool is_error = status < HIVE_OK && status >= HIVE_E_PEER_LOST;
        hivei_visit_refuse(visit, is_error ? status : HIVE_E_DENIED, message);
    }
}

static void hivei_pull_destroy(hive_op *op) {
    hivei_pull *pull = (hivei_pull *)op;
    hivei_pull_refuse(pull, HIVE_E_DENIED, "it dropped the request without an answer");
    hivei_parcel_free(&op->node->allocator, &pull->request);
}

static const hivei_op_kind hivei_pull_kind = {sizeof(hivei_pull), NULL, hivei_pull_stop,
                                              hivei_pull_destroy};

// NULL unless the op is a pull that has succeeded.
static hivei_pull *hivei_pull_of(const hive_op *op) {
    return op && op->kind == &hivei_pull_kind && op->outcome.status == HIVE_OK ? (hivei_pull *)op
                                                                               : NULL;
}

static void hivei_pull_expired(hivei_timer *timer) {
    hivei_pull *pull = HIVEI_OWNER(timer, hivei_pull, timer);
    hivei_op_end(&pull->op, HIVE_E_TIMEOUT, "no call to \"%s\" came in time", pull->service->name);
}

static hive_op *hivei_service_next(hive_service *service, int64_t timeout) {
    hivei_pull *pull = (hivei_pull *)hivei_op_new(service->node, &hivei_pull_kind);
    if (!pull) {
        return NULL;
    }
    if (service->shut) {
        hivei_op_end(&pull->op, HIVE_E_CLOSED, "the node was closed");
    } else if (timeout < 0) {
        hivei_op_end(&pull->op, HIVE_E_INVALID, "timeout_ms is negative");
    } else {
        pull->service = service;
        hivei_list_append(&service->pulls, &pull->item);
        service->pull_count++;
        if (timeout > 0) {
            hivei_timer_start(&service->node->clock, &pull->timer, timeout, hivei_pull_expired);
        }
        hivei_service_dispatch(service);
    }
    return &pull->op;
}

static void hivei_reply_stop(hive_op *op) {
    hivei_visit *visit = ((hivei_reply_op *)op)->visit;
    if (visit) {
        visit->reply = NULL;
        hivei_visit_refuse(visit, HIVE_E_PEER_LOST, "it broke off its reply");
    }
}

// A reply that is not valid leaves the request unanswered.
static void hivei_reply_send(hivei_reply_op *reply, hivei_pull *pull, const hive_bundle *bundle) {
    hivei_conduit *conduit = &pull->visit->conduit;
    hive_error error;
    if (hivei_conduit_load(conduit, bundle, 0, &error) != HIVE_OK) {
        hivei_op_fail(&reply->op, &error);
        return;
    }
    hivei_visit *visit = hivei_pull_release(pull);
    visit->reply = reply;
    reply->visit = visit;
    if (conduit->outgoing_size > visit->max_reply_bytes) {
        hivei_fail(&error, HIVE_E_LIMIT,
                   "the reply takes %llu bytes, and the caller's max_reply_bytes is %llu",
                   (unsigned long long)conduit->outgoing_size,
                   (unsigned long long)visit->max_reply_bytes);
        hivei_visit_end(visit, &error);
        return;
    }
    reply->op.progress.total_bytes = conduit->outgoing.wire_size;
    hivei_visit_enter(visit, HIVEI_VISIT_REPLYING);
    hivei_conduit_send(conduit);
}

static hive_op *hivei_reply(hive_op *request, const hive_bundle *bundle) {
    static const hivei_op_kind kind = {sizeof(hivei_reply_op), NULL, hivei_reply_stop, NULL};
    hivei_pull *pull = hivei_pull_of(request);
    hive_op *op = hivei_op_new(request->node, &kind);
    if (!op) {
        return NULL;
    }
    if (!pull) {
        hivei_op_end(op, HIVE_E_INVALID, "only a hive_service_next that succeeded has a request");
    } else if (!pull->visit) {
        hivei_op_fail(op, &pull->unanswerable);
    } else {
        hivei_reply_send((hivei_reply_op *)op, pull, hivei_bundle_or_empty(bundle));
    }
    return op;
}

HIVEI_PRINTF(3)
static void hivei_refuse(hive_op *request, hive_status status, const char *format, ...) {
    hive_error refusal;
    va_list arguments;
    va_start(arguments, format);
    hivei_format(&refusal, format, arguments);
    va_end(arguments);
    hivei_pull_refuse(hivei_pull_of(request), status, refusal.message);
}

// How much longer the caller waits for the reply to begin; 0 if it no longer does.
static int64_t hivei_request_time_left(const hive_op *request) {
    const hivei_pull *pull = hivei_pull_of(request);
    int64_t left = pull && pull->visit ? pull->visit->timer.due - request->node->clock.now : 0;
    return HIVEI_MAX(left, 0);
}

// -- Opening and closing --

// Requests that have been pulled can still be answered.
static void hivei_service_shut(hivei_closer *closer) {
    hive_service *service = HIVEI_OWNER(closer, hive_service, closer);
    service->shut = true;
    hivei_closer_remove(closer);
    hivei_list_remove(&service->method.item);
    hivei_presence_close(service->presence);
    HIVEI_EACH (pull, &service->pulls, hivei_pull, item) {
        hivei_op_end(&pull->op, HIVE_E_CLOSED, "the service was closed");
    }
    HIVEI_EACH (visit, &service->queue, hivei_visit, item) {
        hivei_visit_refuse(visit, HIVE_E_NOT_FOUND, "it has closed the service");
    }
}

static hive_status hivei_service_check(const hive_node *node, const hive_service_config *config,
                                       hive_error *error) {
    if (hivei_method_check(config->method, error) != HIVE_OK) {
        return HIVE_E_INVALID;
    }
    if (config->queue_length < 0 || config->queue_length > HIVEI_MAX_QUEUE_LENGTH) {
        return hivei_fail(error, HIVE_E_INVALID, "queue_length is %d; it can be from 0 to %d",
                          config->queue_length, HIVEI_MAX_QUEUE_LENGTH);
    }
    size_t count = 0;
    HIVEI_EACH (method, &node->methods, hivei_method, item) {
        if (strcmp(method->name, config->method) == 0) {
            return hivei_fail(error, HIVE_E_INVALID, "this node serves \"%s\" already",
                              method->name);
        }
        count++;
    }
    if (count >= HIVEI_MAX_METHODS) {
        return hivei_fail(error, HIVE_E_LIMIT, "a node can serve at most %d methods",
                          HIVEI_MAX_METHODS);
    }
    return HIVE_OK;
}

// As hive_service_open, for any method. Its owner closes it, before or after the node.
static hive_service *hivei_service_open(hive_node *node, const hive_service_config *config,
                                        hive_error *error) {
    if (hivei_service_check(node, config, error) != HIVE_OK) {
        return NULL;
    }
    hive_bytes name = hivei_bytes_of_text(config->method);
    hive_service *service = HIVEI_NEW(&node->allocator, hive_service, 1);
    if (service && config->announce) {
        service->presence = hivei_presence_open(node, name);
    }
    if (!service || (config->announce && !service->presence)) {
        hivei_release(&node->allocator, service);
        hivei_fail_memory(error);
        return NULL;
    }
    service->node = node;
    hivei_copy(service->name, name.data, name.size);
    service->queue_length =
        (size_t)(config->queue_length ? config->queue_length : HIVEI_DEFAULT_QUEUE_LENGTH);
    service->max_request_bytes =
        config->max_request_bytes ? config->max_request_bytes : HIVEI_DEFAULT_BUNDLE_BYTES;
    if (service->presence) {
        hivei_presence_set(service->presence, true, hivei_bytes(NULL, 0));
    }
    hivei_method_register(node, &service->method, service->name, hivei_service_serve);
    hivei_closer_add(node, &service->closer, hivei_service_shut);
    node->handles++;
    hivei_fail(error, HIVE_OK, "ok");
    return service;
}

// Accepts NULL.
static void hivei_service_close(hive_service *service) {
    if (service) {
        hive_node *node = service->node;
        if (!service->shut) {
            hivei_service_shut(&service->closer);
        }
        hivei_release(&node->allocator, service);
        node->handles--;
    }
}

// -- Public --

hive_service *hive_service_open(hive_node *node, const hive_service_config *config,
                                hive_error *error) {
    const hive_service_config defaults = HIVEI_ZERO;
    config = config ? config : &defaults;
    if (hivei_method_check_public(config->method, error) != HIVE_OK) {
        return NULL;
    }
    hivei_enter(node);
    hive_service *service = hivei_service_open(node, config, error);
    hivei_leave(node);
    return service;
}

void hive_service_close(hive_service *service) {
    if (service) {
        hive_node *node = service->node;
        hivei_enter(node);
        hivei_service_close(service);
        hivei_op_flush_stopped(node, !node->closed);
        hivei_leave_handle(node);
    }
}

hive_op *hive_service_next(hive_service *service, int timeout_ms) {
    if (!service) {
        return NULL;
    }
    hivei_enter(service->node);
    hive_op *op = hivei_service_next(service, timeout_ms * HIVEI_MILLISECOND);
    hivei_leave(service->node);
    return op;
}

int64_t hive_request_time_left_ms(const hive_op *request) {
    if (!request) {
        return 0;
    }
    hivei_enter(request->node);
    int64_t left = hivei_request_time_left(request);
    hivei_leave(request->node);
    return (left + HIVEI_MILLISECOND - 1) / HIVEI_MILLISECOND;
}

hive_op *hive_reply(hive_op *request, const hive_bundle *reply) {
    if (!request) {
        return NULL;
    }
    hivei_enter(request->node);
    hive_op *op = hivei_reply(request, reply);
    hivei_leave(request->node);
    return op;
}

void hive_refuse(hive_op *request, hive_status status, const char *message) {
    if (request) {
        hive_node *node = request->node;
        hivei_enter(node);
        hivei_refuse(request, status, "%s", message ? message : "refused");
        hivei_op_flush_stopped(node, !node->closed);
        hivei_leave(node);
    }
}

// >>plan: who is in a round, and who reduces what
//
//   seat  [id, address, role, weight, bandwidth in kbit/s, whether that was measured, gather]
//   plan  [round id, generation, least members, stall timeout in ms, [seat, ...]]
//
// A client's port is 0. Each member works out the shares and the chunk size for itself, in
// integers, so that the survivors of a round can go again with no leader.

#define HIVEI_ROUND_ID_MASK (HIVEI_CHANNEL_SERVED - 1)
#define HIVEI_MAX_TIMEOUT_MS INT_MAX
// One more reducer adds two messages for each member, which a smaller share doesn't repay.
#define HIVEI_LEAST_SHARE (64 * HIVEI_KIB)
#define HIVEI_LEAST_CHUNK (16 * HIVEI_KIB)
// A measured rate is capped here, in kbit/s: beyond it, what is measured is the CPU.
#define HIVEI_FASTEST_MEASURED 2000000U

enum {
    HIVEI_ROLE_ASSISTANT = 3, // an aux that counts toward no group's size
    HIVEI_SEAT_BYTES = 96,    // at most, without the gather
    // On a slow link, one chunk to every member takes about this long, so the pipeline fills fast.
    HIVEI_CHUNK_MILLISECONDS = 4
};

typedef struct {
    hivei_contact contact;
    unsigned role;
    double weight;
    uint32_t bandwidth; // or HIVEI_BANDWIDTH_UNKNOWN
    bool measured;
    hive_bytes gather;
    hivei_range share;
} hivei_seat;

typedef struct {
    uint64_t id;
    uint64_t generation; // of the leader, if the group is steady; otherwise 0
    size_t least_members;
    int64_t stall_timeout;
    hivei_seat *seats;
    size_t count;
    size_t own;
    size_t chunk_size;
    hivei_buffer encoded;
} hivei_plan;

static bool hivei_seat_reduces(const hivei_seat *seat) {
    return seat->contact.address.port != 0;
}

static bool hivei_seat_receives(const hivei_seat *seat) {
    return seat->role == HIVE_ROLE_NODE || seat->role == HIVE_ROLE_CLIENT;
}

static bool hivei_seat_contributes(const hivei_seat *seat) {
    return hivei_seat_receives(seat) && seat->weight > 0;
}

static void hivei_seat_write(hive_writer *writer, const hivei_seat *seat) {
    hive_write_array(writer, 7);
    hive_write_binary(writer, &seat->contact.id, sizeof seat->contact.id);
    hivei_write_address(writer, &seat->contact.address);
    hive_write_uint(writer, seat->role);
    hive_write_double(writer, seat->weight);
    hive_write_uint(writer, seat->bandwidth);
    hive_write_bool(writer, seat->measured);
    hive_write_binary(writer, seat->gather.data, seat->gather.size);
}

static void hivei_seat_read(hive_reader *reader, hivei_seat *seat) {
    size_t extra = hivei_read_fields(reader, 7);
    hivei_read_exact(reader, &seat->contact.id, sizeof seat->contact.id);
    hivei_read_address(reader, &seat->contact.address);
    seat->role = (unsigned)hivei_read_bounded(reader, HIVEI_ROLE_ASSISTANT);
    seat->weight = hive_read_double(reader);
    seat->bandwidth = (uint32_t)hivei_read_bounded(reader, UINT32_MAX);
    seat->measured = hive_read_bool(reader);
    seat->gather = hive_read_binary(reader);
    hivei_skip_fields(reader, extra);
    if (!hivei_is_finite(seat->weight) || seat->weight < 0 || seat->bandwidth == 0 ||
        seat->gather.size > HIVE_MAX_GATHER_BYTES ||
        (seat->gather.size > 0 && !hivei_is_one_value(seat->gather)) ||
        (hivei_seat_reduces(seat) && !hivei_address_is_dialable(&seat->contact.address))) {
        hivei_reader_fail(reader, "a member's weight, bandwidth, gather or address is not valid");
    }
}

static void hivei_plan_free(const hive_allocator *allocator, hivei_plan *plan) {
    hivei_release(allocator, plan->seats);
    hivei_buffer_free(allocator, &plan->encoded);
    memset(plan, 0, sizeof *plan);
}

// Members, in the sense of a group's size.
static size_t hivei_plan_members(const hivei_plan *plan) {
    size_t members = 0;
    for (size_t i = 0; i < plan->count; i++) {
        members += plan->seats[i].role != HIVEI_ROLE_ASSISTANT;
    }
    return members;
}

static bool hivei_plan_can_run(const hivei_plan *plan) {
    bool has_reducer = plan->count == 1;
    for (size_t i = 0; i < plan->count; i++) {
        has_reducer |= hivei_seat_reduces(&plan->seats[i]);
    }
    return has_reducer && hivei_plan_members(plan) >= plan->least_members;
}

// Whether the round leaves every tensor as it is: one member is alone, or nobody has any weight.
static bool hivei_plan_changes_nothing(const hivei_plan *plan) {
    bool has_weight = false;
    for (size_t i = 0; i < plan->count; i++) {
        has_weight |= hivei_seat_contributes(&plan->seats[i]);
    }
    return !has_weight || hivei_plan_members(plan) == 1;
}

// Finds this node's seat. False if there is none, or if a peer is there twice or isn't allowed.
static bool hivei_plan_find_own(const hive_node *node, hivei_plan *plan) {
    plan->own = plan->count;
    for (size_t i = 0; i < plan->count; i++) {
        const hive_id *id = &plan->seats[i].contact.id;
        for (size_t earlier = 0; earlier < i; earlier++) {
            if (hivei_id_equal(id, &plan->seats[earlier].contact.id)) {
                return false;
            }
        }
        if (!hivei_is_allowed(node, id)) {
            return false;
        }
        plan->own = hivei_id_equal(id, &node->identity.id) ? i : plan->own;
    }
    return plan->own < plan->count;
}

// `plan` is zeroed, and must be freed whatever the outcome.
static hive_status hivei_plan_parse(const hive_node *node, hivei_plan *plan, hive_bytes encoded) {
    if (!hivei_buffer_append(&node->allocator, &plan->encoded, encoded.data, encoded.size)) {
        return HIVE_E_MEMORY;
    }
    hive_reader reader = hive_reader_make(plan->encoded.data, plan->encoded.size);
    hivei_read_fields(&reader, 5);
    plan->id = hivei_read_bounded(&reader, HIVEI_ROUND_ID_MASK);
    plan->generation = hive_read_uint(&reader);
    plan->least_members = (size_t)hivei_read_bounded(&reader, HIVEI_MAX_MEMBERS);
    plan->stall_timeout =
        (int64_t)hivei_read_bounded(&reader, HIVEI_MAX_TIMEOUT_MS) * HIVEI_MILLISECOND;
    size_t count = hive_read_array(&reader);
    if (count > HIVEI_MAX_MEMBERS) {
        return HIVE_E_FORMAT;
    }
    plan->seats = HIVEI_NEW(&node->allocator, hivei_seat, count);
    if (!plan->seats) {
        return HIVE_E_MEMORY;
    }
    plan->count = count;
    for (size_t i = 0; i < count; i++) {
        hivei_seat_read(&reader, &plan->seats[i]);
    }
    bool valid = reader.status == HIVE_OK && plan->stall_timeout > 0 &&
                 hivei_plan_find_own(node, plan) && hivei_plan_can_run(plan);
    return valid ? HIVE_OK : HIVE_E_FORMAT;
}

// -- Shares --

// A measurement is rough, and shares are very sensitive to it: near the best counts as the best.
static void hivei_plan_bandwidths(const hivei_plan *plan, uint32_t *bandwidths) {
    uint32_t best = 0;
    for (size_t i = 0; i < plan->count; i++) {
        const hivei_seat *seat = &plan->seats[i];
        bandwidths[i] = hivei_seat_reduces(seat) ? seat->bandwidth : 0;
        best = bandwidths[i] == HIVEI_BANDWIDTH_UNKNOWN ? best : HIVEI_MAX(best, bandwidths[i]);
    }
    for (size_t i = 0; i < plan->count; i++) {
        if (plan->seats[i].measured && bandwidths[i] > best / 2 && bandwidths[i] < best) {
            bandwidths[i] = best;
        }
    }
}

// Zeroes all but the `most` highest. Ties go to the lower index, which is the leader's.
static void hivei_plan_keep_fastest(uint32_t *bandwidths, size_t count, uint64_t most) {
    for (size_t left = count; left > most; left--) {
        size_t slowest = count;
        size_t positive = 0;
        for (size_t i = 0; i < count; i++) {
            if (bandwidths[i] > 0) {
                positive++;
                slowest = slowest == count || bandwidths[i] <= bandwidths[slowest] ? i : slowest;
            }
        }
        if (positive > most) {
            bandwidths[slowest] = 0;
        }
    }
}

static size_t hivei_plan_chunk_size(const hivei_plan *plan) {
    uint64_t slowest = HIVEI_BANDWIDTH_UNKNOWN;
    for (size_t i = 0; i < plan->count; i++) {
        const hivei_seat *seat = &plan->seats[i];
        bool is_capped = seat->measured && seat->bandwidth > HIVEI_FASTEST_MEASURED / 2;
        slowest = is_capped ? slowest : HIVEI_MIN(slowest, seat->bandwidth);
    }
    uint64_t size = slowest * HIVEI_CHUNK_MILLISECONDS / 8 / HIVEI_MAX(plan->count, 1);
    return (size_t)HIVEI_MAX(HIVEI_MIN(size, HIVEI_MAX_CHUNK), HIVEI_LEAST_CHUNK);
}

// Sets the chunk size and every seat's share.
static void hivei_plan_divide(hivei_plan *plan, const hivei_layout *layout) {
    uint32_t bandwidths[HIVEI_MAX_MEMBERS] = HIVEI_ZERO;
    uint64_t sizes[HIVEI_MAX_MEMBERS];
    uint64_t total = hivei_plan_changes_nothing(plan) ? 0 : layout->wire_size;
    hivei_plan_bandwidths(plan, bandwidths);
    hivei_plan_keep_fastest(bandwidths, plan->count, HIVEI_MAX(total / HIVEI_LEAST_SHARE, 1));
    bool divided =
        total > 0 && hivei_balance(total, bandwidths, plan->count, HIVEI_LEAST_CHUNK, sizes);
    uint64_t edge = 0;
    for (size_t i = 0; i < plan->count; i++) {
        plan->seats[i].share.start = hivei_stream_align(layout, edge);
        edge += divided ? sizes[i] : 0;
        plan->seats[i].share.end = hivei_stream_align(layout, edge);
    }
    plan->chunk_size = hivei_plan_chunk_size(plan);
}

// >>allreduce: moves and reduces the tensors of one round
//
// Each member has a channel to every other that it can reach, with two lanes. Contributions go to
// the member whose share they lie in, against credit for a window of chunks. Once a reducer holds a
// chunk from everyone, it sums them in one pass, in member order, and sends the result to all.
// Results need no window: they go straight to their place.

// Two chunks in flight for each sender keep a short link busy, and the buffers in cache.
#define HIVEI_LEAST_WINDOW (2 * HIVEI_MAX_CHUNK)
// Where credit takes this long to be answered, the window grows to fill the path.
#define HIVEI_LONG_LINK (5 * HIVEI_MILLISECOND)
#define HIVEI_MAX_WINDOWS (128 * HIVEI_MIB) // of one round together

enum {
    HIVEI_LANE_CONTRIBUTION = 0,
    HIVEI_LANE_RESULT = 1,
    HIVEI_MAX_WINDOW_CHUNKS = 256,
    HIVEI_RESULT_BUFFERS = 4,
    HIVEI_REDUCTIONS_PER_PASS = 4
};

typedef struct hivei_allreduce hivei_allreduce;

typedef struct {
    uint8_t *buffer;
    int64_t granted_at;
} hivei_window_slot;

// What passes between this node and one member. The ranges are what is still to come or go.
typedef struct {
    hivei_allreduce *allreduce;
    size_t index;
    hivei_channel *channel; // the round's to open and close; NULL if there is none
    hivei_range contribution_out;
    hivei_range contribution_in;
    hivei_range result_out;
    hivei_range result_in;
    hivei_window_slot *window;
    uint8_t *result_buffer;

    int64_t chunk_began_at;
    uint64_t timed_bytes;
    int64_t timed_duration; // while a chunk from it was arriving
} hivei_flow;

typedef struct {
    uint8_t *buffer;
    uint64_t free_after; // this many results have gone to everyone
} hivei_result_slot;

struct hivei_allreduce {
    hive_node *node;
    const hivei_layout *layout;
    const hivei_plan *plan;
    hivei_pool *pool;
    hive_op_bytes *progress;
    // Deferred when it becomes whole, or stops by itself.
    hivei_task *listener;

    hivei_flow *flows;
    hivei_window_slot *windows;
    size_t window_capacity; // of each flow
    double *weights;        // of those who contribute, summing to 1
    float feedback_scale;
    hivei_range unreduced;
    uint64_t chunk_count; // of the own share
    uint64_t reduced_count;
    uint64_t missing_bytes; // of the others' results
    uint8_t *scratch;
    hivei_result_slot results[HIVEI_RESULT_BUFFERS];
    hivei_task task;
    uint64_t sent_bytes;
    uint64_t received_bytes;

    bool stopped;
    hive_status fault;            // why it stopped by itself: memory, format or not finite
    size_t culprit;               // for the last two
    const hivei_tensor *poisoned; // for the last
};

static const hivei_seat *hivei_allreduce_seat(const hivei_allreduce *allreduce, size_t index) {
    return &allreduce->plan->seats[index];
}

// This node has reduced its share and, unless it only reduces, has every other result.
static bool hivei_allreduce_whole(const hivei_allreduce *allreduce) {
    return allreduce->reduced_count == allreduce->chunk_count && allreduce->missing_bytes == 0 &&
           !allreduce->stopped;
}

static void hivei_allreduce_tell(hivei_allreduce *allreduce) {
    hivei_defer(allreduce->node, allreduce->listener, allreduce->listener->run);
}

static void hivei_allreduce_stop(hivei_allreduce *allreduce) {
    allreduce->stopped = true;
    hivei_task_cancel(&allreduce->task);
}

static void hivei_allreduce_fail(hivei_allreduce *allreduce, hive_status fault, size_t culprit,
                                 const hivei_tensor *poisoned) {
    allreduce->fault = fault;
    allreduce->culprit = culprit;
    allreduce->poisoned = poisoned;
    hivei_allreduce_stop(allreduce);
    hivei_allreduce_tell(allreduce);
}

// Gives *buffer one from the pool unless it has one. NULL if that failed, as has the all-reduce.
static uint8_t *hivei_allreduce_borrow(hivei_allreduce *allreduce, uint8_t **buffer) {
    if (!*buffer) {
        *buffer = hivei_pool_take(&allreduce->node->allocator, allreduce->pool);
    }
    if (!*buffer) {
        hivei_allreduce_fail(allreduce, HIVE_E_MEMORY, allreduce->plan->own, NULL);
    }
    return *buffer;
}

static hivei_range hivei_allreduce_next(const hivei_allreduce *allreduce, hivei_range rest) {
    return hivei_stream_chunk(allreduce->layout, rest, allreduce->plan->chunk_size);
}

// This node's contribution as wire bytes, which last until the next call; NULL on failure.
static const uint8_t *hivei_allreduce_own_chunk(hivei_allreduce *allreduce, hivei_range chunk) {
    const uint8_t *direct = hivei_stream_direct(allreduce->layout, chunk, false);
    if (direct || !hivei_allreduce_borrow(allreduce, &allreduce->scratch)) {
        return direct;
    }
    const hivei_tensor *poisoned =
        hivei_stream_pack(allreduce->node->simd, allreduce->layout, chunk, allreduce->scratch);
    if (poisoned) {
        hivei_allreduce_fail(allreduce, HIVE_E_NOT_FINITE, allreduce->plan->own, poisoned);
    }
    return poisoned ? NULL : allreduce->scratch;
}

// -- Windows --

static hivei_window_slot *hivei_flow_slot(const hivei_flow *flow, uint64_t chunk) {
    return &flow->window[chunk % flow->allreduce->window_capacity];
}

static void hivei_flow_grant(hivei_flow *flow) {
    hivei_allreduce *allreduce = flow->allreduce;
    const hivei_link *link = flow->channel->out;
    size_t bytes = HIVEI_MAX(link ? link->window_bytes : 0, HIVEI_LEAST_WINDOW);
    size_t chunks = HIVEI_MIN(bytes / allreduce->plan->chunk_size, allreduce->window_capacity);
    uint64_t total = HIVEI_MIN(allreduce->reduced_count + chunks, allreduce->chunk_count);
    for (uint64_t i = flow->channel->lanes[HIVEI_LANE_CONTRIBUTION].granted; i < total; i++) {
        hivei_flow_slot(flow, i)->granted_at = allreduce->node->clock.now;
    }
    hivei_channel_grant(flow->channel, HIVEI_LANE_CONTRIBUTION, total);
}

// The link keeps the least delay from a credit to its chunk, which is about its round trip.
static void hivei_flow_note_delay(hivei_flow *flow, const hivei_window_slot *slot) {
    hivei_link *link = flow->channel->out;
    int64_t delay = HIVEI_MAX(flow->allreduce->node->clock.now - slot->granted_at, 1);
    if (link && (link->least_delay == 0 || delay < link->least_delay)) {
        link->least_delay = delay;
    }
}

// A chunk that was reduced within two round trips of its credit met no queue, so there is room for
// one more. That doubles the window each round trip. The link keeps it for the next round.
static void hivei_flow_adapt_window(hivei_flow *flow, const hivei_window_slot *slot) {
    const hivei_plan *plan = flow->allreduce->plan;
    hivei_link *link = flow->channel->out;
    if (!link) {
        return;
    }
    size_t window = HIVEI_MAX(link->window_bytes, HIVEI_LEAST_WINDOW);
    if (link->least_delay < HIVEI_LONG_LINK) {
        window = 0;
    } else if (flow->allreduce->node->clock.now - slot->granted_at < 2 * link->least_delay) {
        window += plan->chunk_size;
    }
    link->window_bytes = HIVEI_MIN(window, HIVEI_MAX_WINDOWS / plan->count);
}

// -- Reducing --

static bool hivei_allreduce_has_inputs(const hivei_allreduce *allreduce) {
    for (size_t i = 0; i < allreduce->plan->count; i++) {
        const hivei_flow *flow = &allreduce->flows[i];
        if (flow->window && flow->contribution_in.start == allreduce->unreduced.start) {
            return false;
        }
    }
    return true;
}

// Where the next result goes; NULL if no buffer is free yet, or on failure.
static uint8_t *hivei_allreduce_output(hivei_allreduce *allreduce, hivei_range chunk) {
    uint8_t *direct = hivei_stream_direct(allreduce->layout, chunk, true);
    if (direct) {
        return direct;
    }
    hivei_result_slot *slot = &allreduce->results[allreduce->reduced_count % HIVEI_RESULT_BUFFERS];
    for (size_t i = 0; i < allreduce->plan->count; i++) {
        const hivei_flow *flow = &allreduce->flows[i];
        if (flow->result_out.start < flow->result_out.end &&
            flow->channel->lanes[HIVEI_LANE_RESULT].sent < slot->free_after) {
            return NULL;
        }
    }
    slot->free_after = allreduce->reduced_count + 1;
    return hivei_allreduce_borrow(allreduce, &slot->buffer);
}

// The next chunk from each contributor. Returns how many those are, or 0 on failure.
static size_t hivei_allreduce_inputs(hivei_allreduce *allreduce, hivei_range chunk,
                                     const uint8_t **inputs) {
    size_t count = 0;
    for (size_t i = 0; i < allreduce->plan->count; i++) {
        const hivei_flow *flow = &allreduce->flows[i];
        if (hivei_seat_contributes(hivei_allreduce_seat(allreduce, i))) {
            inputs[count++] = flow->window ? hivei_flow_slot(flow, allreduce->reduced_count)->buffer
                                           : hivei_allreduce_own_chunk(allreduce, chunk);
        }
    }
    return allreduce->stopped ? 0 : count;
}

// Finds whose input spoiled a piece.
static void hivei_allreduce_blame(hivei_allreduce *allreduce, const hivei_piece *piece,
                                  const void *const *inputs, size_t count) {
    const hivei_tensor *tensor = piece->tensor;
    size_t culprit = allreduce->plan->own;
    for (size_t member = 0, input = 0; input < count; member++) {
        if (hivei_seat_contributes(hivei_allreduce_seat(allreduce, member)) &&
            !hivei_codec_valid(allreduce->node->simd, tensor->codec, tensor->dtype, inputs[input++],
                               piece->count)) {
            culprit = member;
            if (member == allreduce->plan->own) {
                break;
            }
        }
    }
    hivei_allreduce_fail(allreduce, HIVE_E_NOT_FINITE, culprit, tensor);
}

static bool hivei_allreduce_sum(hivei_allreduce *allreduce, hivei_range chunk, uint8_t *output) {
    const uint8_t *chunks[HIVEI_MAX_MEMBERS];
    const void *inputs[HIVEI_MAX_MEMBERS];
    size_t count = hivei_allreduce_inputs(allreduce, chunk, chunks);
    if (count == 0) {
        return false;
    }
    HIVEI_EACH_PIECE (piece, allreduce->layout, chunk) {
        const hivei_tensor *tensor = piece.tensor;
        for (size_t i = 0; i < count; i++) {
            inputs[i] = chunks[i] + piece.chunk_offset;
        }
        bool feeds_back = tensor->residual && allreduce->feedback_scale > 0;
        if (!hivei_codec_reduce(allreduce->node->simd, tensor->codec, tensor->dtype,
                                output + piece.chunk_offset, inputs, allreduce->weights, count,
                                piece.count,
                                feeds_back ? tensor->next_residual + piece.first : NULL,
                                allreduce->feedback_scale)) {
            hivei_allreduce_blame(allreduce, &piece, inputs, count);
            return false;
        }
    }
    return true;
}

// Frees the inputs' places and offers the result.
static void hivei_allreduce_publish(hivei_allreduce *allreduce, hivei_range chunk) {
    uint64_t index = allreduce->reduced_count++;
    allreduce->unreduced.start = chunk.end;
    allreduce->progress->done_bytes += hivei_range_size(chunk);
    for (size_t i = 0; i < allreduce->plan->count; i++) {
        hivei_flow *flow = &allreduce->flows[i];
        if (flow->window) {
            hivei_window_slot *slot = hivei_flow_slot(flow, index);
            hivei_pool_give(allreduce->pool, &slot->buffer);
            hivei_flow_adapt_window(flow, slot);
            hivei_flow_grant(flow);
        }
        if (flow->result_out.start < flow->result_out.end) {
            hivei_channel_offer(flow->channel, HIVEI_LANE_RESULT, allreduce->reduced_count);
        }
    }
}

// Returns whether there was a chunk to reduce.
static bool hivei_allreduce_step(hivei_allreduce *allreduce) {
    if (allreduce->stopped || allreduce->reduced_count == allreduce->chunk_count ||
        !hivei_allreduce_has_inputs(allreduce)) {
        return false;
    }
    hivei_range chunk = hivei_allreduce_next(allreduce, allreduce->unreduced);
    uint8_t *output = hivei_allreduce_output(allreduce, chunk);
    if (!output || !hivei_allreduce_sum(allreduce, chunk, output)) {
        return false;
    }
    // The reducer takes what the others will decode, not what it summed.
    if (hivei_seat_receives(hivei_allreduce_seat(allreduce, allreduce->plan->own)) &&
        !hivei_stream_direct(allreduce->layout, chunk, true)) {
        hivei_stream_unpack(allreduce->node->simd, allreduce->layout, chunk, output);
    }
    hivei_allreduce_publish(allreduce, chunk);
    if (hivei_allreduce_whole(allreduce)) {
        hivei_allreduce_tell(allreduce);
    }
    return true;
}

static void hivei_allreduce_run(hivei_task *task) {
    hivei_allreduce *allreduce = HIVEI_OWNER(task, hivei_allreduce, task);
    for (int i = 0; i < HIVEI_REDUCTIONS_PER_PASS; i++) {
        if (!hivei_allreduce_step(allreduce)) {
            return;
        }
    }
    hivei_task_queue(&allreduce->node->slices, task, hivei_allreduce_run);
}

// -- The channels' handlers, whose owner is a flow --

static hive_bytes hivei_allreduce_produce(hivei_channel *channel, size_t lane, bool *lend) {
    hivei_flow *flow = (hivei_flow *)channel->owner;
    hivei_allreduce *allreduce = flow->allreduce;
    if (allreduce->stopped) {
        return hivei_bytes(NULL, 0);
    }
    bool is_result = lane == HIVEI_LANE_RESULT;
    hivei_range *rest = is_result ? &flow->result_out : &flow->contribution_out;
    hivei_range chunk = hivei_allreduce_next(allreduce, *rest);
    const uint8_t *bytes = hivei_stream_direct(allreduce->layout, chunk, is_result);
    *lend = bytes != NULL;
    if (!bytes && is_result) {
        bytes = allreduce->results[channel->lanes[lane].sent % HIVEI_RESULT_BUFFERS].buffer;
        hivei_defer(allreduce->node, &allreduce->task, hivei_allreduce_run);
    } else if (!bytes) {
        bytes = hivei_allreduce_own_chunk(allreduce, chunk);
    }
    size_t size = bytes ? hivei_range_size(chunk) : 0;
    rest->start += size;
    allreduce->sent_bytes += size;
    return hivei_bytes(bytes, size);
}

static uint8_t *hivei_allreduce_place(hivei_channel *channel, size_t lane, size_t size) {
    hivei_flow *flow = (hivei_flow *)channel->owner;
    hivei_allreduce *allreduce = flow->allreduce;
    if (allreduce->stopped) {
        return NULL;
    }
    bool is_result = lane == HIVEI_LANE_RESULT;
    hivei_range chunk =
        hivei_allreduce_next(allreduce, is_result ? flow->result_in : flow->contribution_in);
    if (size != hivei_range_size(chunk)) {
        hivei_allreduce_fail(allreduce, HIVE_E_FORMAT, flow->index, NULL);
        return NULL;
    }
    flow->chunk_began_at = allreduce->node->clock.now;
    if (is_result) {
        uint8_t *direct = hivei_stream_direct(allreduce->layout, chunk, true);
        return direct ? direct : hivei_allreduce_borrow(allreduce, &flow->result_buffer);
    }
    hivei_window_slot *slot = hivei_flow_slot(flow, channel->lanes[lane].received);
    hivei_flow_note_delay(flow, slot);
    return hivei_allreduce_borrow(allreduce, &slot->buffer);
}

static void hivei_allreduce_take_result(hivei_flow *flow, hive_bytes bytes) {
    hivei_allreduce *allreduce = flow->allreduce;
    hivei_range chunk = {flow->result_in.start, flow->result_in.start + bytes.size};
    if (!hivei_stream_unpack(allreduce->node->simd, allreduce->layout, chunk, bytes.data)) {
        hivei_allreduce_fail(allreduce, HIVE_E_FORMAT, flow->index, NULL);
        return;
    }
    hivei_pool_give(allreduce->pool, &flow->result_buffer);
    flow->result_in.start = chunk.end;
    allreduce->missing_bytes -= bytes.size;
    allreduce->progress->done_bytes += bytes.size;
    if (hivei_allreduce_whole(allreduce)) {
        hivei_allreduce_tell(allreduce);
    }
}

static void hivei_allreduce_arrived(hivei_channel *channel, size_t lane, hive_bytes bytes) {
    hivei_flow *flow = (hivei_flow *)channel->owner;
    hivei_allreduce *allreduce = flow->allreduce;
    if (allreduce->stopped) {
        return;
    }
    allreduce->received_bytes += bytes.size;
    flow->timed_bytes += bytes.size;
    flow->timed_duration += allreduce->node->clock.now - flow->chunk_began_at;
    if (lane == HIVEI_LANE_RESULT) {
        hivei_allreduce_take_result(flow, bytes);
    } else {
        flow->contribution_in.start += bytes.size;
        hivei_allreduce_run(&allreduce->task);
    }
}

// -- Opening and closing --

static void hivei_allreduce_weigh(hivei_allreduce *allreduce) {
    const hivei_plan *plan = allreduce->plan;
    double *weights = allreduce->weights;
    size_t count = 0;
    size_t own = plan->count;
    double heaviest = 0;
    for (size_t i = 0; i < plan->count; i++) {
        if (hivei_seat_contributes(&plan->seats[i])) {
            own = i == plan->own ? count : own;
            weights[count++] = plan->seats[i].weight;
            heaviest = HIVEI_MAX(heaviest, plan->seats[i].weight);
        }
    }
    // In two steps, so that the sum can't overflow.
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        weights[i] /= heaviest;
        total += weights[i];
    }
    for (size_t i = 0; i < count; i++) {
        weights[i] /= total;
    }
    // A reducer makes up what the result's codec lost through its own next contribution, unless
    // its weight is so small that the correction would swamp that.
    if (own < count && weights[own] * (double)count > 0.25) {
        allreduce->feedback_scale = (float)(1 / weights[own]);
    }
}

static void hivei_allreduce_lay_flow(hivei_allreduce *allreduce, size_t index) {
    const hivei_seat *own = hivei_allreduce_seat(allreduce, allreduce->plan->own);
    const hivei_seat *other = hivei_allreduce_seat(allreduce, index);
    hivei_flow *flow = &allreduce->flows[index];
    hivei_range none = HIVEI_ZERO;
    flow->allreduce = allreduce;
    flow->index = index;
    if (other == own) {
        return;
    }
    flow->contribution_out = hivei_seat_contributes(own) ? other->share : none;
    flow->contribution_in = hivei_seat_contributes(other) ? own->share : none;
    flow->result_out = hivei_seat_receives(other) ? own->share : none;
    flow->result_in = hivei_seat_receives(own) ? other->share : none;
    allreduce->missing_bytes += flow->result_in.end - flow->result_in.start;
    if (hivei_seat_contributes(other) && allreduce->chunk_count > 0) {
        flow->window = allreduce->windows + index * allreduce->window_capacity;
    }
}

// The fields up to `listener` are set, and the rest are zero. False means out of memory.
static bool hivei_allreduce_open(hivei_allreduce *allreduce) {
    const hive_allocator *allocator = &allreduce->node->allocator;
    const hivei_plan *plan = allreduce->plan;
    allreduce->unreduced = plan->seats[plan->own].share;
    allreduce->chunk_count =
        hivei_stream_count_chunks(allreduce->layout, allreduce->unreduced, plan->chunk_size);
    allreduce->window_capacity =
        (size_t)HIVEI_MIN(allreduce->chunk_count, (uint64_t)HIVEI_MAX_WINDOW_CHUNKS);
    allreduce->windows =
        HIVEI_NEW(allocator, hivei_window_slot, plan->count * allreduce->window_capacity);
    allreduce->weights = HIVEI_NEW(allocator, double, plan->count);
    if (allreduce->windows && allreduce->weights) {
        allreduce->flows = HIVEI_NEW(allocator, hivei_flow, plan->count);
    }
    if (!allreduce->flows) {
        return false;
    }
    hivei_pool_fit(allocator, allreduce->pool,
                   (size_t)HIVEI_MIN(plan->chunk_size, allreduce->layout->wire_size));
    hivei_allreduce_weigh(allreduce);
    for (size_t i = 0; i < plan->count; i++) {
        hivei_allreduce_lay_flow(allreduce, i);
    }
    allreduce->progress->done_bytes = 0;
    allreduce->progress->total_bytes =
        allreduce->missing_bytes + (allreduce->unreduced.end - allreduce->unreduced.start);
    return true;
}

// The flows have their channels.
static void hivei_allreduce_start(hivei_allreduce *allreduce) {
    const hivei_plan *plan = allreduce->plan;
    for (size_t i = 0; i < plan->count; i++) {
        hivei_flow *flow = &allreduce->flows[i];
        if (flow->window) {
            hivei_flow_grant(flow);
        }
        if (flow->channel) {
            hivei_channel_offer(flow->channel, HIVEI_LANE_CONTRIBUTION,
                                hivei_stream_count_chunks(allreduce->layout, flow->contribution_out,
                                                          plan->chunk_size));
            hivei_channel_grant(
                flow->channel, HIVEI_LANE_RESULT,
                hivei_stream_count_chunks(allreduce->layout, flow->result_in, plan->chunk_size));
        }
    }
    hivei_defer(allreduce->node, &allreduce->task, hivei_allreduce_run);
}

// The channels are closed. Leaves it zeroed, and accepts one that is.
static void hivei_allreduce_close(hivei_allreduce *allreduce) {
    if (!allreduce->node) {
        return;
    }
    const hive_allocator *allocator = &allreduce->node->allocator;
    hivei_task_cancel(&allreduce->task);
    for (size_t i = 0; allreduce->flows && i < allreduce->plan->count; i++) {
        hivei_flow *flow = &allreduce->flows[i];
        hivei_pool_give(allreduce->pool, &flow->result_buffer);
        for (size_t slot = 0; flow->window && slot < allreduce->window_capacity; slot++) {
            hivei_pool_give(allreduce->pool, &flow->window[slot].buffer);
        }
    }
    for (size_t i = 0; i < HIVEI_RESULT_BUFFERS; i++) {
        hivei_pool_give(allreduce->pool, &allreduce->results[i].buffer);
    }
    hivei_pool_give(allreduce->pool, &allreduce->scratch);
    hivei_release(allocator, allreduce->flows);
    hivei_release(allocator, allreduce->windows);
    hivei_release(allocator, allreduce->weights);
    memset(allreduce, 0, sizeof *allreduce);
}

// >>round: how the members of an all-reduce agree to commit, or to go again
//
// States: running -> committed, or failed, or running again with fewer members under a new id.
//
//   view     [member, whole, again, moving, pass on, rate, blames]   a message
//   decision  [commit | again | out, blames]                          the last words on a channel
//   blames   [member, blame, member, blame, ...]
//
// A view says whether its member has the whole result, whether it wants to go again, and whom it
// has named gone. It is sent on every change and as a heartbeat, and it only ever grows. Members
// merge the views that they hear, and stop listening to whoever they have named. Clients can't hear
// each other, so the first member that can be dialled passes their views on.
//
// Only a member that lacks the result starts a wish to go again, and it never says `whole` after.
// When the members not named are a majority, and all name the same others:
//
//   - if all are whole and none wants to go again, they commit;
//   - if all want to go again, they do.
//
// Those who commit listen only to each other, so the wish can never reach one of them, and any
// majority holds one of them: no member commits while a majority goes again. A decision is sent to
// all, and whoever hears one from a member not named follows it.
//
// Two kinds of member count toward no majority, since neither can be part of a commit: one whose
// chunk was refused, which leaves the result incomplete for all, and one that has said it never
// began the round. That happens when a plan crosses the withdrawal of a ticket.

#define HIVEI_LONGEST_BEAT HIVEI_SECOND
#define HIVEI_LEAST_MEASURED_BYTES (64 * HIVEI_KIB)

enum {
    HIVEI_BLAME_NONE = 0,
    HIVEI_BLAME_GONE = 1,
    HIVEI_BLAME_ABSENT = 2, // it has said that it never began the round
    HIVEI_BLAME_POISON = 3, // plus the index of the tensor that was not finite
    // With all members alive but no tensor byte moving for this many stall timeouts, it fails.
    HIVEI_STUCK_STALLS = 3,
    HIVEI_VIEW_BYTES = 32 + 8 * HIVEI_MAX_MEMBERS
};

typedef enum {
    HIVEI_DECISION_COMMIT = 0,
    HIVEI_DECISION_AGAIN = 1,
    HIVEI_DECISION_OUT = 2, // the receiver is out of the round; or the sender is, if it is blamed
    HIVEI_DECISION_NONE = 3
} hivei_decision;

typedef enum {
    HIVEI_ROUND_COMMITTED,
    HIVEI_ROUND_FAILED,
    HIVEI_ROUND_DISSOLVED // nobody can have committed, and this node may look for another group
} hivei_round_outcome;

// What is known of a member. For this node, what it says itself.
typedef struct {
    uint32_t blame;
    size_t named_count; // this node names all that the member does, so equal counts mean equal sets
    bool whole;
    bool again;
    uint32_t rate; // at which it received from this node, in kbit/s
} hivei_voter;

typedef struct hivei_round hivei_round;

struct hivei_round {
    // Set by the owner.
    hive_node *node;
    const hivei_layout *layout;
    hivei_pool *pool;
    hive_op_bytes *progress;
    hivei_plan plan; // shrinks when it goes again
    // Runs once, from a task. The channels are closed, and the owner may close the round.
    void (*ended)(hivei_round *round, hivei_round_outcome outcome);
    void (*lost)(hivei_round *round, const hive_id *id); // optional

    hive_error error; // why it failed, or last went again
    int retries;
    uint64_t sent_bytes;
    uint64_t received_bytes;
    uint32_t measured_bandwidth; // 0 if too few bytes passed
    int64_t whole_at;

    hivei_allreduce allreduce;
    hivei_voter *voters;
    hivei_task task;
    hivei_timer beat;
    hivei_decision decision; // heard from another member
    bool failed;
    bool view_changed;
    bool heard_anyone;
    int64_t began_at; // on the patient clock, as are the next two
    int64_t beat_at;
    int64_t moved_at;
};

static hivei_voter *hivei_round_own(const hivei_round *round) {
    return &round->voters[round->plan.own];
}

static hivei_channel *hivei_round_channel(const hivei_round *round, size_t member) {
    return round->allreduce.flows[member].channel;
}

static hivei_text hivei_round_member_text(const hivei_round *round, size_t member) {
    const hivei_contact *contact = &round->plan.seats[member].contact;
    hivei_text text;
    snprintf(text.text, sizeof text.text, "peer %.8s (%.56s)", hivei_id_text(&contact->id).text,
             contact->address.port ? hivei_address_text(&contact->address).text : "a client");
    return text;
}

static void hivei_round_wake(hivei_round *round) {
    hivei_defer(round->node, &round->task, round->task.run);
}

// The first cause stands. The round ends in its task.
static void hivei_round_fail(hivei_round *round, hive_status status, const char *message) {
    if (!round->failed) {
        round->failed = true;
        hivei_fail(&round->error, status, "%s", message);
        hivei_allreduce_stop(&round->allreduce);
        hivei_round_wake(round);
    }
}

// -- Speaking --

static void hivei_round_write_blames(const hivei_round *round, hive_writer *writer) {
    hive_write_array(writer, 2 * hivei_round_own(round)->named_count);
    for (size_t i = 0; i < round->plan.count; i++) {
        if (round->voters[i].blame != HIVEI_BLAME_NONE) {
            hive_write_uint(writer, i);
            hive_write_uint(writer, round->voters[i].blame);
        }
    }
}

static void hivei_round_close_channel(hivei_round *round, size_t member, hivei_decision decision) {
    hivei_flow *flow = &round->allreduce.flows[member];
    if (flow->channel) {
        uint8_t buffer[HIVEI_VIEW_BYTES];
        hive_writer writer = hive_writer_make(buffer, sizeof buffer);
        hive_write_array(&writer, 2);
        hive_write_uint(&writer, decision);
        hivei_round_write_blames(round, &writer);
        hivei_channel_close(flow->channel, HIVE_OK, hivei_written(&writer));
        flow->channel = NULL;
    }
}

// In kbit/s; 0 if too few bytes have come to tell.
static uint32_t hivei_round_rate_from(const hivei_round *round, size_t member) {
    const hivei_flow *flow = &round->allreduce.flows[member];
    uint64_t rate = flow->timed_bytes * 8000 / (uint64_t)HIVEI_MAX(flow->timed_duration, 1);
    bool known = flow->timed_bytes >= HIVEI_LEAST_MEASURED_BYTES;
    return known ? (uint32_t)HIVEI_MIN(rate + 1, HIVEI_FASTEST_MEASURED) : 0;
}

// The first member not named that can be dialled; the count if there is none.
static size_t hivei_round_hub(const hivei_round *round) {
    size_t hub = 0;
    while (hub < round->plan.count &&
           (round->voters[hub].blame || !hivei_seat_reduces(&round->plan.seats[hub]))) {
        hub++;
    }
    return hub;
}

static void hivei_round_send_view(hivei_round *round, bool moving) {
    const hivei_voter *own = hivei_round_own(round);
    bool is_client = !hivei_seat_reduces(&round->plan.seats[round->plan.own]);
    size_t hub = hivei_round_hub(round);
    round->view_changed = false;
    for (size_t i = 0; i < round->plan.count; i++) {
        if (hivei_round_channel(round, i)) {
            uint8_t buffer[HIVEI_VIEW_BYTES];
            hive_writer writer = hive_writer_make(buffer, sizeof buffer);
            hive_write_array(&writer, 7);
            hive_write_uint(&writer, round->plan.own);
            hive_write_bool(&writer, own->whole);
            hive_write_bool(&writer, own->again);
            hive_write_bool(&writer, moving);
            hive_write_bool(&writer, is_client && i == hub);
            hive_write_uint(&writer, hivei_round_rate_from(round, i));
            hivei_round_write_blames(round, &writer);
            hivei_channel_send(hivei_round_channel(round, i), hivei_written(&writer));
        }
    }
}

// -- Naming members --

static void hivei_round_wish_again(hivei_round *round) {
    round->view_changed |= !hivei_round_own(round)->again;
    hivei_round_own(round)->again = true;
    hivei_allreduce_stop(&round->allreduce);
}

static void hivei_round_take_blame(hivei_round *round, uint32_t blame) {
    size_t tensor = blame - HIVEI_BLAME_POISON;
    hive_error error;
    if (blame >= HIVEI_BLAME_POISON && tensor < round->layout->count) {
        hivei_fail(&error, HIVE_E_NOT_FINITE, "%s holds a NaN or an infinity",
                   hivei_tensor_label(tensor, round->layout->tensors[tensor].name).text);
    } else {
        hivei_fail(&error, HIVE_E_PEER_LOST,
                   "the group lost touch with this node and went on; poll it more often, set "
                   "`background`, or raise stall_timeout_ms");
    }
    hivei_round_fail(round, error.status, error.message);
}

// Its channel closes in the round's task, if the round goes on.
static void hivei_round_name(hivei_round *round, size_t member, uint32_t blame, const char *cause) {
    hivei_voter *voter = &round->voters[member];
    hivei_voter *own = hivei_round_own(round);
    if (voter->blame == HIVEI_BLAME_NONE) {
        own->named_count++;
        round->view_changed = true;
        if (voter == own) {
            hivei_round_take_blame(round, blame);
        } else if (!round->failed) {
            hivei_fail(&round->error, HIVE_E_PEER_LOST, "%s %s",
                       hivei_round_member_text(round, member).text,
                       blame < HIVEI_BLAME_POISON ? cause : "sent a NaN or an infinity");
            hivei_log(round->node, HIVE_LOG_INFO, "%s", round->error.message);
        }
    }
    voter->blame = HIVEI_MAX(voter->blame, blame);
    // Those who have the result may still commit, if nobody that is left lacks it.
    own->whole |= hivei_allreduce_whole(&round->allreduce);
    if (!own->whole) {
        hivei_round_wish_again(round);
    }
    hivei_round_wake(round);
}

// -- Listening --

typedef struct {
    uint32_t of[HIVEI_MAX_MEMBERS];
    size_t count;
} hivei_blames;

static void hivei_round_read_blames(const hivei_round *round, hive_reader *reader,
                                    hivei_blames *blames) {
    memset(blames->of, 0, round->plan.count * sizeof *blames->of);
    blames->count = hive_read_array(reader) / 2;
    for (size_t i = 0; i < blames->count && reader->status == HIVE_OK; i++) {
        size_t member = (size_t)hivei_read_bounded(reader, round->plan.count - 1);
        uint32_t blame = (uint32_t)hivei_read_bounded(reader, UINT32_MAX);
        if (blame == HIVEI_BLAME_NONE || blames->of[member] != HIVEI_BLAME_NONE) {
            hivei_reader_fail(reader, "a member is named twice, or for nothing");
        }
        blames->of[member] = blame;
    }
}

static void hivei_round_merge(hivei_round *round, const hivei_blames *blames) {
    for (size_t i = 0; i < round->plan.count && blames->count > 0; i++) {
        if (blames->of[i] != HIVEI_BLAME_NONE) {
            hivei_round_name(round, i, blames->of[i], "was named gone by another member");
        }
    }
}

static void hivei_round_pass_on(hivei_round *round, size_t author, hive_bytes view) {
    for (size_t i = 0; i < round->plan.count; i++) {
        if (i != author && hivei_round_channel(round, i) &&
            !hivei_seat_reduces(&round->plan.seats[i])) {
            hivei_channel_send(hivei_round_channel(round, i), view);
        }
    }
}

static hivei_round *hivei_round_of(const hivei_flow *flow) {
    return HIVEI_OWNER(flow->allreduce, hivei_round, allreduce);
}

static bool hivei_round_listens_to(const hivei_round *round, size_t member) {
    return !round->failed && round->decision == HIVEI_DECISION_NONE &&
           round->voters[member].blame == HIVEI_BLAME_NONE;
}

static void hivei_round_hear_view(hivei_channel *channel, hive_bytes message) {
    const hivei_flow *flow = (const hivei_flow *)channel->owner;
    hivei_round *round = hivei_round_of(flow);
    hivei_blames blames;
    hive_reader reader = hive_reader_make(message.data, message.size);
    hivei_read_fields(&reader, 7);
    size_t author = (size_t)hivei_read_bounded(&reader, round->plan.count - 1);
    bool whole = hive_read_bool(&reader);
    bool again = hive_read_bool(&reader);
    bool moving = hive_read_bool(&reader);
    bool pass_on = hive_read_bool(&reader);
    uint32_t rate = (uint32_t)hivei_read_bounded(&reader, HIVEI_FASTEST_MEASURED);
    hivei_round_read_blames(round, &reader, &blames);
    bool direct = author == flow->index;
    bool from_afar = author != round->plan.own && !hivei_seat_reduces(&round->plan.seats[author]) &&
                     !hivei_seat_reduces(&round->plan.seats[round->plan.own]);
    if (!hivei_round_listens_to(round, flow->index)) {
        return;
    }
    if (reader.status != HIVE_OK || !(direct || from_afar) || (again && blames.count == 0)) {
        hivei_round_name(round, flow->index, HIVEI_BLAME_GONE, "sent a malformed message");
    } else if (hivei_round_listens_to(round, author)) {
        hivei_voter *voter = &round->voters[author];
        round->heard_anyone = true;
        round->moved_at = moving ? round->node->patience.now : round->moved_at;
        voter->whole |= whole;
        voter->again |= again;
        voter->rate = direct ? rate : 0;
        voter->named_count = HIVEI_MAX(voter->named_count, blames.count);
        hivei_round_merge(round, &blames);
        if (again) {
            hivei_round_wish_again(round);
        }
        if (direct && pass_on) {
            hivei_round_pass_on(round, author, message);
        }
        hivei_round_wake(round);
    }
}

// Takes over the blames of a decision to go again, so that all go on with the same members.
static void hivei_round_adopt(hivei_round *round, const hivei_blames *blames) {
    hivei_round_merge(round, blames);
    for (size_t i = 0; i < round->plan.count; i++) {
        round->voters[i].blame = blames->of[i];
    }
    hivei_round_own(round)->named_count = blames->count;
}

static void hivei_round_hear_decision(hivei_round *round, size_t author, hive_bytes last) {
    hivei_blames blames;
    hive_reader reader = hive_reader_make(last.data, last.size);
    hivei_read_fields(&reader, 2);
    hivei_decision decision = (hivei_decision)hivei_read_bounded(&reader, HIVEI_DECISION_OUT);
    hivei_round_read_blames(round, &reader, &blames);
    uint32_t own_blame = blames.of[round->plan.own];
    bool valid = reader.status == HIVE_OK;
    round->heard_anyone = true;
    if (valid && blames.of[author] != HIVEI_BLAME_NONE) {
        hivei_round_name(round, author, blames.of[author], "left the round");
    } else if (valid && own_blame != HIVEI_BLAME_NONE) {
        hivei_round_name(round, round->plan.own, own_blame, "");
    } else if (valid && decision == HIVEI_DECISION_COMMIT && hivei_round_own(round)->whole) {
        round->decision = decision;
    } else if (valid && decision == HIVEI_DECISION_AGAIN && blames.count > 0) {
        hivei_round_adopt(round, &blames);
        round->decision = decision;
    } else {
        hivei_round_name(round, author, HIVEI_BLAME_GONE, "sent a malformed message");
    }
    hivei_round_wake(round);
}

static void hivei_round_hear_close(hivei_channel *channel, const hive_error *failure,
                                   hive_bytes last) {
    hivei_flow *flow = (hivei_flow *)channel->owner;
    hivei_round *round = hivei_round_of(flow);
    flow->channel = NULL;
    if (!hivei_round_listens_to(round, flow->index)) {
        hivei_allreduce_stop(&round->allreduce);
    } else if (!failure) {
        hivei_round_hear_decision(round, flow->index, last);
    } else if (failure->status == HIVE_E_MEMORY) {
        hivei_round_fail(round, failure->status, "out of memory");
    } else {
        hive_error cause;
        hivei_fail(&cause, HIVE_E_PEER_LOST, "was lost: %s", failure->message);
        bool absent = failure->status == HIVE_E_NOT_FOUND;
        hivei_round_name(round, flow->index, absent ? HIVEI_BLAME_ABSENT : HIVEI_BLAME_GONE,
                         cause.message);
    }
}

// -- The heartbeat --

static int64_t hivei_round_silence(const hivei_round *round, size_t member) {
    const hivei_channel *channel = hivei_round_channel(round, member);
    int64_t heard_at = channel ? hivei_channel_heard_at(channel) : round->node->patience.now;
    return round->node->patience.now - HIVEI_MAX(heard_at, round->began_at);
}

static int64_t hivei_round_beat_period(const hivei_round *round) {
    return HIVEI_MIN(round->plan.stall_timeout / 5, HIVEI_LONGEST_BEAT);
}

// Naming all who are nearly as silent together lets a node that is cut off see that it is the one.
// Of two that can't hear each other, the later in the plan holds back, or both would be put out.
static void hivei_round_name_silent(hivei_round *round) {
    int64_t longest = 0;
    for (size_t i = 0; i < round->plan.count; i++) {
        int64_t restraint = i < round->plan.own ? 3 * hivei_round_beat_period(round) : 0;
        longest = HIVEI_MAX(longest, hivei_round_silence(round, i) - restraint);
    }
    for (size_t i = 0; i < round->plan.count && longest > round->plan.stall_timeout; i++) {
        if (hivei_round_silence(round, i) > round->plan.stall_timeout / 2) {
            hivei_channel_doubt_link(hivei_round_channel(round, i));
            hivei_round_name(round, i, HIVEI_BLAME_GONE, "fell silent");
        }
    }
}

static bool hivei_round_is_moving(const hivei_round *round) {
    for (size_t i = 0; i < round->plan.count; i++) {
        const hivei_channel *channel = hivei_round_channel(round, i);
        if (channel && channel->in && channel->in->chunk_heard_at > round->beat_at) {
            return true;
        }
    }
    return false;
}

static void hivei_round_beat(hivei_timer *timer);

static void hivei_round_await_beat(hivei_round *round) {
    round->beat_at = round->node->patience.now;
    hivei_timer_start(&round->node->patience, &round->beat, hivei_round_beat_period(round),
                      hivei_round_beat);
}

static void hivei_round_beat(hivei_timer *timer) {
    hivei_round *round = HIVEI_OWNER(timer, hivei_round, beat);
    int64_t now = round->node->patience.now;
    bool moving = hivei_round_is_moving(round);
    round->moved_at = moving ? now : round->moved_at;
    hivei_round_name_silent(round);
    if (round->view_changed) {
        round->moved_at = now;
    } else if (now - round->moved_at > HIVEI_STUCK_STALLS * round->plan.stall_timeout) {
        hivei_round_fail(round, HIVE_E_TIMEOUT, "the round is stuck, though its members answer");
    } else if (!hivei_list_linked(&round->task.item)) {
        hivei_round_send_view(round, moving);
    }
    hivei_round_await_beat(round);
}

// -- Deciding --

static void hivei_round_heed_allreduce(hivei_round *round) {
    hivei_allreduce *allreduce = &round->allreduce;
    hivei_voter *own = hivei_round_own(round);
    if (allreduce->fault == HIVE_E_MEMORY) {
        hivei_round_fail(round, HIVE_E_MEMORY, "out of memory");
    } else if (allreduce->fault != HIVE_OK) {
        const hivei_tensor *poisoned = allreduce->poisoned;
        uint32_t blame = poisoned
                             ? HIVEI_BLAME_POISON + (uint32_t)(poisoned - round->layout->tensors)
                             : (uint32_t)HIVEI_BLAME_GONE;
        hivei_round_name(round, allreduce->culprit, blame, "sent a malformed chunk");
    } else if (!own->whole && hivei_allreduce_whole(allreduce)) {
        own->whole = true;
        round->view_changed = true;
        round->whole_at = round->node->clock.now;
    }
    allreduce->fault = HIVE_OK;
}

typedef struct {
    size_t present;
    size_t votes;
    size_t whole_ever; // named or not
    size_t ready;      // present, in step with this node, whole, and with no wish to go again
    size_t again;      // present, in step with this node, and with that wish
} hivei_tally;

static hivei_tally hivei_round_tally(const hivei_round *round) {
    hivei_tally tally = HIVEI_ZERO;
    for (size_t i = 0; i < round->plan.count; i++) {
        const hivei_voter *voter = &round->voters[i];
        bool present = voter->blame == HIVEI_BLAME_NONE;
        bool in_step = present && voter->named_count == hivei_round_own(round)->named_count;
        tally.present += present;
        tally.votes += voter->blame <= HIVEI_BLAME_GONE;
        tally.whole_ever += voter->whole;
        tally.ready += in_step && voter->whole && !voter->again;
        tally.again += in_step && voter->again;
    }
    return tally;
}

static hivei_decision hivei_round_judge(const hivei_round *round) {
    hivei_tally tally = hivei_round_tally(round);
    size_t count = round->plan.count;
    bool majority = 2 * tally.present > tally.votes;
    if (tally.whole_ever == count || (majority && tally.ready == tally.present)) {
        return HIVEI_DECISION_COMMIT;
    }
    if (!majority || (tally.present > 1 && hivei_round_hub(round) == count)) {
        return HIVEI_DECISION_OUT;
    }
    return tally.again == tally.present ? HIVEI_DECISION_AGAIN : HIVEI_DECISION_NONE;
}

// The slower direction, each being the sum over the members that shared it.
static void hivei_round_measure(hivei_round *round) {
    uint64_t down = 0;
    uint64_t up = 0;
    for (size_t i = 0; i < round->plan.count; i++) {
        // The member whose decision ended the round may never have sent its rate.
        uint32_t rate = hivei_round_rate_from(round, i);
        down += rate;
        up += round->voters[i].rate ? round->voters[i].rate : rate;
    }
    round->measured_bandwidth = (uint32_t)HIVEI_MIN(HIVEI_MIN(down, up), HIVEI_FASTEST_MEASURED);
}

// Ends one attempt. With OUT, it tells the others that this node has left.
static void hivei_round_wind_up(hivei_round *round, hivei_decision decision) {
    hivei_timer_stop(&round->beat);
    if (round->allreduce.flows && round->voters) {
        hivei_voter *own = hivei_round_own(round);
        if (decision == HIVEI_DECISION_OUT && own->blame == HIVEI_BLAME_NONE) {
            own->blame = HIVEI_BLAME_GONE;
            own->named_count++;
        }
        for (size_t i = 0; i < round->plan.count; i++) {
            hivei_round_close_channel(round, i, decision);
        }
        hivei_round_measure(round);
    }
    round->sent_bytes += round->allreduce.sent_bytes;
    round->received_bytes += round->allreduce.received_bytes;
    hivei_allreduce_close(&round->allreduce);
    hivei_task_cancel(&round->task);
}

static void hivei_round_report_lost(hivei_round *round) {
    for (size_t i = 0; i < round->plan.count && round->lost; i++) {
        if (i != round->plan.own && round->voters[i].blame == HIVEI_BLAME_GONE) {
            round->lost(round, &round->plan.seats[i].contact.id);
        }
    }
}

// Takes the members that were named out of the plan, which gets a new id.
static void hivei_round_shrink(hivei_round *round) {
    hivei_plan *plan = &round->plan;
    size_t count = 0;
    size_t own = 0;
    for (size_t i = 0; i < plan->count; i++) {
        if (round->voters[i].blame != HIVEI_BLAME_NONE) {
            plan->id = hivei_mix(plan->id + i + 1) & HIVEI_ROUND_ID_MASK;
        } else {
            own = i == plan->own ? count : own;
            plan->seats[count++] = plan->seats[i];
        }
    }
    plan->count = count;
    plan->own = own;
}

static void hivei_round_begin(hivei_round *round);

static void hivei_round_conclude(hivei_round *round, hivei_decision decision) {
    // Nobody can count on a node that has said nothing of a result and heard from no one.
    bool took_part = round->heard_anyone || hivei_round_own(round)->whole ||
                     round->allreduce.sent_bytes + round->allreduce.received_bytes > 0;
    hivei_round_wind_up(round, decision);
    if (decision != HIVEI_DECISION_OUT) {
        hivei_round_report_lost(round);
    }
    if (decision == HIVEI_DECISION_COMMIT) {
        round->ended(round, HIVEI_ROUND_COMMITTED);
    } else if (decision == HIVEI_DECISION_AGAIN) {
        hivei_round_shrink(round);
        round->retries++;
        if (hivei_plan_can_run(&round->plan)) {
            hivei_round_begin(round);
        } else {
            round->ended(round, HIVEI_ROUND_DISSOLVED);
        }
    } else if (round->failed) {
        round->ended(round, HIVEI_ROUND_FAILED);
    } else {
        hive_error cause = round->error;
        hivei_fail(&round->error, HIVE_E_PEER_LOST, "no majority of the group is left: %s",
                   cause.message);
        round->ended(round,
                     took_part || round->retries ? HIVEI_ROUND_FAILED : HIVEI_ROUND_DISSOLVED);
    }
}

static void hivei_round_run(hivei_task *task) {
    hivei_round *round = HIVEI_OWNER(task, hivei_round, task);
    if (round->failed && (!round->voters || !round->allreduce.flows)) {
        hivei_round_wind_up(round, HIVEI_DECISION_OUT);
        round->ended(round, HIVEI_ROUND_FAILED);
        return;
    }
    if (round->decision == HIVEI_DECISION_NONE) {
        hivei_round_heed_allreduce(round);
    }
    hivei_decision decision = round->failed ? HIVEI_DECISION_OUT : round->decision;
    decision = decision == HIVEI_DECISION_NONE ? hivei_round_judge(round) : decision;
    if (decision != HIVEI_DECISION_NONE) {
        hivei_round_conclude(round, decision);
        return;
    }
    for (size_t i = 0; i < round->plan.count; i++) {
        if (round->voters[i].blame != HIVEI_BLAME_NONE) {
            hivei_round_close_channel(round, i, HIVEI_DECISION_OUT);
        }
    }
    if (round->view_changed) {
        hivei_round_send_view(round, false);
    }
}

// -- Opening and closing --

// Of two members, a client dials; otherwise the later one does. False means out of memory.
static bool hivei_round_connect(hivei_round *round, size_t member) {
    static const hivei_channel_handler handler = {hivei_round_hear_view, hivei_round_hear_close,
                                                  hivei_allreduce_produce, hivei_allreduce_place,
                                                  hivei_allreduce_arrived};
    const hivei_plan *plan = &round->plan;
    bool is_client = !hivei_seat_reduces(&plan->seats[plan->own]);
    if (member == plan->own || (is_client && !hivei_seat_reduces(&plan->seats[member]))) {
        return true;
    }
    hivei_contact contact = plan->seats[member].contact;
    contact.address.port = is_client || member < plan->own ? contact.address.port : 0;
    hivei_flow *flow = &round->allreduce.flows[member];
    flow->channel = hivei_channel_open(round->node, &contact, plan->id, &handler, flow);
    return flow->channel != NULL;
}

// The owner's fields are set. A failure comes through `ended`.
static void hivei_round_begin(hivei_round *round) {
    hive_node *node = round->node;
    hivei_allreduce *allreduce = &round->allreduce;
    hivei_plan_divide(&round->plan, round->layout);
    allreduce->node = node;
    allreduce->layout = round->layout;
    allreduce->plan = &round->plan;
    allreduce->pool = round->pool;
    allreduce->progress = round->progress;
    allreduce->listener = &round->task;
    round->decision = HIVEI_DECISION_NONE;
    round->view_changed = false;
    round->began_at = node->patience.now;
    round->moved_at = node->patience.now;
    hivei_defer(node, &round->task, hivei_round_run);
    hivei_round_await_beat(round);
    hivei_release(&node->allocator, round->voters);
    round->voters = HIVEI_NEW(&node->allocator, hivei_voter, round->plan.count);
    bool ready = round->voters && hivei_allreduce_open(allreduce);
    for (size_t i = 0; i < round->plan.count && ready; i++) {
        ready = hivei_round_connect(round, i);
    }
    if (ready) {
        hivei_allreduce_start(allreduce);
    } else {
        hivei_timer_stop(&round->beat);
        hivei_round_fail(round, HIVE_E_MEMORY, "out of memory");
    }
}

// Leaves a round that is running. Leaves it zeroed, and accepts one that is.
static void hivei_round_close(hivei_round *round) {
    if (round->node) {
        hivei_round_wind_up(round, HIVEI_DECISION_OUT);
        hivei_release(&round->node->allocator, round->voters);
        hivei_plan_free(&round->node->allocator, &round->plan);
        memset(round, 0, sizeof *round);
    }
}

// >>roster: the peers under one group key, and which of them should lead
//
//   standing  [generation, serial, tag, whether it can lead]    the value of an announcement
//
// A peer is active while it looks for a group, and for as long as it leads a steady one. Such a
// host has a generation above every one that it has seen, and so outranks all; an assistant has the
// highest there is. Among equals, a hash of the key and the id decides. The serial changes with
// each search, which tells those who gave up on a peer that it is back.

#define HIVEI_ASSISTANT_GENERATION ((uint64_t)1 << 62)
// A peer that was heard from since this long before the search stays, though a listing lacks it.
#define HIVEI_ROSTER_GRACE (5 * HIVEI_SECOND)

enum {
    HIVEI_MAX_ROSTER = 16384,
    HIVEI_STANDING_BYTES = 32
};

// Why a peer is not in this node's group. Declines carry these numbers.
typedef enum {
    HIVEI_REASON_IDLE = 0,
    HIVEI_REASON_FOLLOWING = 1,
    HIVEI_REASON_LEFT_OVER = 2,
    HIVEI_REASON_TAG = 3,
    HIVEI_REASON_LAYOUT = 4,
    HIVEI_REASON_WAITING = 5,
    HIVEI_REASON_SILENT = 6,
    HIVEI_REASON_UNREACHABLE = 7,
    HIVEI_REASON_CLIENT = 8,
    HIVEI_REASON_COUNT = 9
} hivei_reason;

typedef struct {
    uint64_t generation;
    uint64_t serial;
    uint64_t tag;
    bool can_lead;
} hivei_standing;

typedef struct {
    hivei_entry entry;
    hivei_list item;
    hivei_contact contact;
    hivei_standing standing;
    bool active;
    bool absent;  // not worth waiting for
    bool partner; // it has been in touch directly, so it had a link
    bool listed;
    size_t tickets; // at this node's desk
    hivei_reason reason;
    int64_t heard_at;
    int64_t retry_at; // it isn't followed before then
    unsigned failures;
} hivei_acquaintance;

// Times are on the real clock.
typedef struct {
    hive_node *node;
    hivei_table by_id;
    hivei_list all;
    uint64_t salt; // from the key
    int64_t search_began_at;
    bool fresh; // it has been listed since this search began
} hivei_roster;

static void hivei_standing_write(hive_writer *writer, const hivei_standing *standing) {
    hive_write_array(writer, 4);
    hive_write_uint(writer, standing->generation);
    hive_write_uint(writer, standing->serial);
    hive_write_uint(writer, standing->tag);
    hive_write_bool(writer, standing->can_lead);
}

static bool hivei_standing_read(hive_bytes value, hivei_standing *standing) {
    hive_reader reader = hive_reader_make(value.data, value.size);
    hivei_read_fields(&reader, 4);
    standing->generation = hive_read_uint(&reader);
    standing->serial = hive_read_uint(&reader);
    standing->tag = hive_read_uint(&reader);
    standing->can_lead = hive_read_bool(&reader);
    return reader.status == HIVE_OK;
}

static bool hivei_is_assistant(const hivei_acquaintance *peer) {
    return peer->standing.generation >= HIVEI_ASSISTANT_GENERATION;
}

static hivei_acquaintance *hivei_roster_find(const hivei_roster *roster, const hive_id *id) {
    return HIVEI_FIND(&roster->by_id, hivei_id_bytes(id), hivei_acquaintance, entry);
}

// Finds or adds a peer, and updates its address. NULL for this node, and if there is no room.
static hivei_acquaintance *hivei_roster_meet(hivei_roster *roster, const hivei_contact *contact) {
    const hive_allocator *allocator = &roster->node->allocator;
    hivei_acquaintance *peer = hivei_roster_find(roster, &contact->id);
    if (peer) {
        peer->contact.address = contact->address;
        return peer;
    }
    if (roster->by_id.count >= HIVEI_MAX_ROSTER ||
        hivei_id_equal(&contact->id, &roster->node->identity.id)) {
        return NULL;
    }
    peer = HIVEI_NEW(allocator, hivei_acquaintance, 1);
    if (!peer) {
        return NULL;
    }
    peer->contact = *contact;
    peer->heard_at = INT64_MIN / 2;
    peer->retry_at = INT64_MIN;
    if (!hivei_table_add(allocator, &roster->by_id, &peer->entry,
                         hivei_id_bytes(&peer->contact.id))) {
        hivei_release(allocator, peer);
        return NULL;
    }
    hivei_list_append(&roster->all, &peer->item);
    return peer;
}

static void hivei_acquaintance_revive(hivei_acquaintance *peer) {
    peer->absent = false;
    peer->failures = 0;
    peer->retry_at = INT64_MIN;
    peer->reason = HIVEI_REASON_IDLE;
}

// The peer has come to this node's desk, or shares a round with it. Returns as hivei_roster_meet.
static hivei_acquaintance *hivei_roster_greet(hivei_roster *roster, const hivei_contact *contact) {
    hivei_acquaintance *peer = hivei_roster_meet(roster, contact);
    if (peer) {
        hivei_acquaintance_revive(peer);
        peer->partner = true;
        peer->heard_at = roster->node->clock.now;
    }
    return peer;
}

static void hivei_roster_forget(hivei_roster *roster, hivei_acquaintance *peer) {
    hivei_table_remove(&roster->by_id, &peer->entry);
    hivei_list_remove(&peer->item);
    hivei_release(&roster->node->allocator, peer);
}

// No ticket is at the desk.
static void hivei_roster_clear(hivei_roster *roster) {
    HIVEI_EACH (peer, &roster->all, hivei_acquaintance, item) {
        hivei_roster_forget(roster, peer);
    }
    hivei_table_free(&roster->node->allocator, &roster->by_id);
    roster->fresh = false;
}

static void hivei_roster_hear_of(hivei_roster *roster, const hivei_announcement *announcement) {
    hivei_standing standing;
    if (!hivei_standing_read(announcement->value, &standing)) {
        return;
    }
    hivei_acquaintance *peer = hivei_roster_meet(roster, &announcement->contact);
    if (!peer) {
        return;
    }
    peer->listed = true;
    // Under an old serial, what the peer said directly since then is the newer word.
    if (standing.serial != peer->standing.serial) {
        peer->standing = standing;
        peer->active = announcement->active;
        if (peer->active) {
            hivei_acquaintance_revive(peer);
        }
    } else if (peer->standing.generation == 0) {
        peer->active = announcement->active && standing.generation == 0;
    }
}

// Takes in a listing of the group key. A partner stays until it is missed: it may be computing, and
// so not renewing its announcement.
static void hivei_roster_merge(hivei_roster *roster, const hivei_announcement *announcements,
                               size_t count) {
    for (size_t i = 0; i < count; i++) {
        hivei_roster_hear_of(roster, &announcements[i]);
    }
    HIVEI_EACH (peer, &roster->all, hivei_acquaintance, item) {
        bool recent = peer->heard_at >= roster->search_began_at - HIVEI_ROSTER_GRACE;
        if (!peer->listed && !recent && peer->tickets == 0 && (peer->absent || !peer->partner)) {
            hivei_roster_forget(roster, peer);
        } else {
            peer->listed = false;
        }
    }
    roster->fresh = true;
}

// -- Choosing a leader --

static bool hivei_roster_outranks(const hivei_roster *roster, const hive_id *left,
                                  uint64_t left_generation, const hive_id *right,
                                  uint64_t right_generation) {
    if (left_generation != right_generation) {
        return left_generation > right_generation;
    }
    uint64_t left_rank = hivei_mix(hivei_load64(left->bytes) ^ roster->salt);
    uint64_t right_rank = hivei_mix(hivei_load64(right->bytes) ^ roster->salt);
    return left_rank != right_rank ? left_rank < right_rank : hivei_id_compare(left, right) < 0;
}

static bool hivei_roster_may_follow(const hivei_roster *roster, const hivei_acquaintance *peer,
                                    uint64_t tag) {
    return peer->active && peer->standing.can_lead && peer->contact.address.port != 0 &&
           roster->node->clock.now >= peer->retry_at &&
           (peer->standing.generation > 0 || (roster->fresh && peer->standing.tag == tag));
}

// The best peer to follow; NULL if there is none, or none better than this node.
static hivei_acquaintance *hivei_roster_leader(const hivei_roster *roster,
                                               const hivei_standing *own) {
    const hive_id *best_id = own->can_lead ? &roster->node->identity.id : NULL;
    uint64_t best_generation = own->generation;
    hivei_acquaintance *best = NULL;
    HIVEI_EACH (peer, &roster->all, hivei_acquaintance, item) {
        if (hivei_roster_may_follow(roster, peer, own->tag) &&
            (!best_id || hivei_roster_outranks(roster, &peer->contact.id, peer->standing.generation,
                                               best_id, best_generation))) {
            best = peer;
            best_id = &peer->contact.id;
            best_generation = peer->standing.generation;
        }
    }
    return best;
}

static uint64_t hivei_roster_next_generation(const hivei_roster *roster) {
    uint64_t highest = 0;
    HIVEI_EACH (peer, &roster->all, hivei_acquaintance, item) {
        highest =
            hivei_is_assistant(peer) ? highest : HIVEI_MAX(highest, peer->standing.generation);
    }
    return HIVEI_MIN(highest + 1, HIVEI_ASSISTANT_GENERATION - 1);
}

// -- Counting --

// A partner whose link has closed, and not for being idle, has exited. Two clients never had one.
static bool hivei_roster_has_exited(const hivei_roster *roster, const hivei_acquaintance *peer,
                                    bool can_lead) {
    bool had_link = peer->partner && (can_lead || peer->contact.address.port != 0);
    return had_link && roster->node->clock.now - peer->heard_at < HIVEI_LINK_STALE_AFTER &&
           !hivei_link_listed(roster->node, &peer->contact.id);
}

// How many peers are worth waiting for and are not at the desk.
static size_t hivei_roster_missing(hivei_roster *roster, bool can_lead) {
    size_t missing = 0;
    HIVEI_EACH (peer, &roster->all, hivei_acquaintance, item) {
        if (!peer->absent && peer->tickets == 0 &&
            hivei_roster_has_exited(roster, peer, can_lead)) {
            peer->absent = true;
            peer->partner = false;
            peer->reason = HIVEI_REASON_UNREACHABLE;
        }
        missing += !peer->absent && peer->tickets == 0 && !hivei_is_assistant(peer);
    }
    return missing;
}

static void hivei_roster_give_up_on_missing(hivei_roster *roster) {
    HIVEI_EACH (peer, &roster->all, hivei_acquaintance, item) {
        peer->absent |= peer->tickets == 0;
    }
}

static size_t hivei_roster_present(const hivei_roster *roster) {
    size_t present = 0;
    HIVEI_EACH (peer, &roster->all, hivei_acquaintance, item) {
        present += !peer->absent && !hivei_is_assistant(peer);
    }
    return present;
}

// -- Saying why there is no group --

static hivei_reason hivei_roster_reason(const hivei_acquaintance *peer, const hivei_standing *own) {
    if (peer->reason != HIVEI_REASON_IDLE || !peer->active || peer->standing.generation > 0) {
        return peer->reason;
    }
    if (peer->standing.tag != own->tag) {
        return HIVEI_REASON_TAG;
    }
    return own->can_lead || peer->standing.can_lead ? HIVEI_REASON_SILENT : HIVEI_REASON_CLIENT;
}

static hivei_text hivei_roster_reason_text(const hivei_acquaintance *peer, hivei_reason reason) {
    static const char *const texts[HIVEI_REASON_COUNT] = {
        "not averaging",           "following another peer",
        "in a full group",         "with another tag",
        "with other tensors",      "waiting too",
        "not answering",           "unreachable",
        "not to be dialled either"};
    hivei_text text;
    char tag[32] = "";
    if (reason == HIVEI_REASON_TAG) {
        snprintf(tag, sizeof tag, " has %llu", (unsigned long long)peer->standing.tag);
    }
    snprintf(text.text, sizeof text.text, "%s (%.8s%s)", texts[reason],
             hivei_id_text(&peer->contact.id).text, tag);
    return text;
}

static const char *hivei_roster_advice(const hivei_roster *roster, size_t client_count) {
    size_t node_count = 0;
    hivei_routes(roster->node->dht, &node_count);
    if (client_count > 0) {
        return "; run hive_assist or `hive node --assist` for this run on a public host";
    }
    if (roster->by_id.count > 0) {
        return "";
    }
    return node_count > 0 ? "; check that the others are running, with the same name and bits"
                          : "; no other node has joined, so check their `peers` and `secret`";
}

// Such as: saw 3 other peers: 2 not averaging (1a2b3c4d), 1 with another tag (5e6f7a8b has 7).
// That names one peer for each reason; the log gets a line for every peer.
static void hivei_roster_explain(const hivei_roster *roster, const hivei_standing *own, char *out,
                                 size_t capacity) {
    size_t counts[HIVEI_REASON_COUNT] = HIVEI_ZERO;
    hivei_text examples[HIVEI_REASON_COUNT];
    HIVEI_EACH (peer, &roster->all, hivei_acquaintance, item) {
        hivei_reason reason = hivei_roster_reason(peer, own);
        counts[reason]++;
        examples[reason] = hivei_roster_reason_text(peer, reason);
        hivei_log(roster->node, HIVE_LOG_INFO, "passed over a peer: %s", examples[reason].text);
    }
    size_t seen = roster->by_id.count;
    size_t used =
        (size_t)snprintf(out, capacity, "saw %zu other peer%s", seen, seen == 1 ? "" : "s");
    const char *separator = ":";
    for (size_t i = 0; i < HIVEI_REASON_COUNT && used < capacity; i++) {
        if (counts[i] > 0) {
            used += (size_t)snprintf(out + used, capacity - used, "%s %zu %s", separator, counts[i],
                                     examples[i].text);
            separator = ",";
        }
    }
    if (used < capacity) {
        snprintf(out + used, capacity - used, "%s",
                 hivei_roster_advice(roster, counts[HIVEI_REASON_CLIENT]));
    }
}

// >>desk: a leader's side of matchmaking, which holds tickets and deals them into groups
//
// A ticket is a call to "hive.match" that the leader holds:
//
//   request  [key, terms, seat]
//   terms    [tag, layout hash, group size, least members, window ms, stall ms, settled]
//   note     [waiting | other tag | send layout, the leader's tag]; the last is answered with one
//   answer   [plan, plan] or [differs, the group's layout]
//            or [decline, reason, own generation, and maybe whom to follow: id, address,
//            generation]
//
// Tickets with the same tag and layout are a class. The largest class is dealt when its group is
// full, when all of a settled swarm have come, or when the window has passed. A crowd is shuffled
// and split into full groups at once. The leader's own ticket is answered like any other.

enum {
    HIVEI_MAX_TICKETS = 4096,
    // A full group waits for the rest of a crowd until none has come for this part of the window,
    // since peers dealt in the order of their arrival would meet their former partners again.
    HIVEI_QUIET_FRACTION = 10,
    HIVEI_ANSWER_BYTES = 96 // at most, without seats or a layout
};

typedef enum {
    HIVEI_NOTE_WAITING = 0,
    HIVEI_NOTE_OTHER_TAG = 1,
    HIVEI_NOTE_SEND_LAYOUT = 2
} hivei_note;

typedef enum {
    HIVEI_ANSWER_PLAN = 0,
    HIVEI_ANSWER_DIFFERS = 1,
    HIVEI_ANSWER_DECLINE = 2
} hivei_answer;

typedef struct {
    uint64_t tag;
    uint8_t layout_hash[32];
    size_t group_size; // 0: everyone
    size_t least_members;
    int64_t window;
    int64_t stall_timeout;
    bool settled; // it has had a round under this key, so those who start together have met
} hivei_group_terms;

typedef struct hivei_desk hivei_desk;

typedef struct {
    hivei_list item;
    hivei_desk *desk;
    hivei_channel *channel;   // NULL for this node's own
    hivei_acquaintance *peer; // likewise
    hivei_group_terms terms;
    hivei_seat seat; // its gather follows the struct
    bool asked_for_layout;
} hivei_ticket;

// Times are on the patient clock.
struct hivei_desk {
    hive_node *node;
    hivei_roster roster;
    hivei_task task; // the owner's; deferred when tickets come or go
    // Gets the answer to this node's ticket; or on an assistant, each plan.
    void (*answered)(hivei_desk *desk, hive_bytes answer);
    const hivei_seat *assistant; // joins every group
    bool can_be_steady;
    uint64_t generation;

    hivei_list tickets;
    size_t count;
    hivei_ticket *own;
    const hivei_layout *own_layout;
    hivei_layout layout; // the last that was asked for
    bool window_open;
    int64_t window_opened_at;
    int64_t last_arrival;
};

static void hivei_group_terms_write(hive_writer *writer, const hivei_group_terms *terms) {
    hive_write_array(writer, 7);
    hive_write_uint(writer, terms->tag);
    hive_write_binary(writer, terms->layout_hash, sizeof terms->layout_hash);
    hive_write_uint(writer, terms->group_size);
    hive_write_uint(writer, terms->least_members);
    hive_write_int(writer, terms->window / HIVEI_MILLISECOND);
    hive_write_int(writer, terms->stall_timeout / HIVEI_MILLISECOND);
    hive_write_bool(writer, terms->settled);
}

static void hivei_group_terms_read(hive_reader *reader, hivei_group_terms *terms) {
    size_t extra = hivei_read_fields(reader, 7);
    terms->tag = hive_read_uint(reader);
    hivei_read_exact(reader, terms->layout_hash, sizeof terms->layout_hash);
    terms->group_size = (size_t)hivei_read_bounded(reader, HIVEI_MAX_MEMBERS);
    terms->least_members = (size_t)hivei_read_bounded(reader, HIVEI_MAX_MEMBERS);
    terms->window = (int64_t)hivei_read_bounded(reader, HIVEI_MAX_TIMEOUT_MS) * HIVEI_MILLISECOND;
    terms->stall_timeout =
        (int64_t)hivei_read_bounded(reader, HIVEI_MAX_TIMEOUT_MS) * HIVEI_MILLISECOND;
    terms->settled = hive_read_bool(reader);
    hivei_skip_fields(reader, extra);
    if (terms->least_members == 0 || terms->stall_timeout == 0) {
        hivei_reader_fail(reader, "a group needs members and a stall timeout");
    }
}

static void hivei_desk_wake(hivei_desk *desk) {
    hivei_defer(desk->node, &desk->task, desk->task.run);
}

// -- Tickets --

static void hivei_ticket_free(hivei_ticket *ticket) {
    hivei_desk *desk = ticket->desk;
    if (ticket->peer) {
        ticket->peer->tickets--;
    } else {
        desk->own = NULL;
    }
    desk->count--;
    hivei_list_remove(&ticket->item);
    hivei_release(&desk->node->allocator, ticket);
}

// Frees the ticket. The own one's answer is for the caller to deliver, once the desk is in order.
static void hivei_ticket_answer(hivei_ticket *ticket, hive_bytes answer) {
    hivei_call_reply(ticket->channel, answer);
    hivei_ticket_free(ticket);
}

static void hivei_ticket_note(hivei_ticket *ticket, hivei_note note) {
    const hivei_ticket *own = ticket->desk->own;
    uint8_t buffer[16];
    hive_writer writer = hive_writer_make(buffer, sizeof buffer);
    hive_write_array(&writer, 2);
    hive_write_uint(&writer, note);
    hive_write_uint(&writer, (own ? own : ticket)->terms.tag);
    hivei_channel_send(ticket->channel, hivei_written(&writer));
}

static bool hivei_ticket_has_other_tag(const hivei_ticket *ticket) {
    const hivei_ticket *own = ticket->desk->own;
    return own && own->terms.tag != ticket->terms.tag;
}

static void hivei_ticket_withdrawn(hivei_channel *channel, const hive_error *failure,
                                   hive_bytes last) {
    (void)failure;
    (void)last;
    hivei_ticket *ticket = (hivei_ticket *)channel->owner;
    ticket->peer->absent = ticket->peer->reason == HIVEI_REASON_TAG;
    ticket->peer->reason = ticket->peer->absent ? HIVEI_REASON_TAG : HIVEI_REASON_IDLE;
    hivei_desk_wake(ticket->desk);
    hivei_ticket_free(ticket);
}

static void hivei_ticket_take_layout(hivei_channel *channel, hive_bytes message) {
    hivei_ticket *ticket = (hivei_ticket *)channel->owner;
    hivei_desk *desk = ticket->desk;
    const hive_allocator *allocator = &desk->node->allocator;
    if (!ticket->asked_for_layout) {
        return;
    }
    ticket->asked_for_layout = false;
    hivei_layout_free(allocator, &desk->layout);
    if (hivei_layout_parse(allocator, &desk->layout, message, NULL) != HIVE_OK ||
        hivei_layout_check_floats(&desk->layout, NULL) != HIVE_OK ||
        memcmp(desk->layout.hash, ticket->terms.layout_hash, sizeof desk->layout.hash) != 0) {
        hivei_layout_free(allocator, &desk->layout);
        hivei_call_refuse(channel, HIVE_E_FORMAT, "it could not take this node's layout");
        hivei_ticket_free(ticket);
    }
    hivei_desk_wake(desk);
}

// With no channel, the ticket is this node's own. False if there is no room.
static bool hivei_desk_admit(hivei_desk *desk, hivei_channel *channel,
                             const hivei_group_terms *terms, const hivei_seat *seat) {
    static const hivei_channel_handler handler = {hivei_ticket_take_layout, hivei_ticket_withdrawn,
                                                  NULL, NULL, NULL};
    hivei_acquaintance *peer = channel ? hivei_roster_greet(&desk->roster, &seat->contact) : NULL;
    if (channel && (!peer || desk->count >= HIVEI_MAX_TICKETS)) {
        return false;
    }
    // A peer that has restarted may come again before its old call is known to be dead.
    HIVEI_EACH (old, &desk->tickets, hivei_ticket, item) {
        if (!peer || peer->tickets == 0) {
            break;
        }
        if (old->peer == peer) {
            hivei_call_refuse(old->channel, HIVE_E_CANCELLED, "this peer has come again");
            hivei_ticket_free(old);
        }
    }
    hivei_ticket *ticket = (hivei_ticket *)hivei_allocate(&desk->node->allocator, 1,
                                                          sizeof *ticket + seat->gather.size);
    if (!ticket) {
        return false;
    }
    ticket->desk = desk;
    ticket->channel = channel;
    ticket->peer = peer;
    ticket->terms = *terms;
    ticket->seat = *seat;
    hivei_copy(ticket + 1, seat->gather.data, seat->gather.size);
    ticket->seat.gather.data = (const uint8_t *)(ticket + 1);
    hivei_list_append(&desk->tickets, &ticket->item);
    desk->count++;
    desk->last_arrival = desk->node->patience.now;
    if (peer) {
        peer->tickets++;
        peer->reason = HIVEI_REASON_WAITING;
        peer->standing.tag = terms->tag;
        hivei_call_hold(channel, &handler, ticket);
    } else {
        desk->own = ticket;
    }
    return true;
}

// `better` is whom to follow instead, or NULL.
static void hivei_desk_decline(hivei_channel *channel, hivei_reason reason, uint64_t generation,
                               const hivei_acquaintance *better) {
    uint8_t buffer[HIVEI_ANSWER_BYTES];
    hive_writer writer = hive_writer_make(buffer, sizeof buffer);
    hive_write_array(&writer, 4);
    hive_write_uint(&writer, HIVEI_ANSWER_DECLINE);
    hive_write_uint(&writer, reason);
    hive_write_uint(&writer, generation);
    hive_write_array(&writer, better ? 3 : 0);
    if (better) {
        hive_write_binary(&writer, &better->contact.id, sizeof better->contact.id);
        hivei_write_address(&writer, &better->contact.address);
        hive_write_uint(&writer, better->standing.generation);
    }
    hivei_call_reply(channel, hivei_written(&writer));
}

static void hivei_desk_withdraw_own(hivei_desk *desk) {
    if (desk->own) {
        hivei_ticket_free(desk->own);
    }
    desk->window_open = false;
}

static void hivei_desk_dismiss_all(hivei_desk *desk, hivei_reason reason,
                                   const hivei_acquaintance *better) {
    hivei_desk_withdraw_own(desk);
    HIVEI_EACH (ticket, &desk->tickets, hivei_ticket, item) {
        hivei_desk_decline(ticket->channel, reason, desk->generation, better);
        hivei_ticket_free(ticket);
    }
}

// Tells those who wait that this node is alive, and whether waiting is of any use.
static void hivei_desk_reassure(hivei_desk *desk) {
    HIVEI_EACH (ticket, &desk->tickets, hivei_ticket, item) {
        if (ticket->channel) {
            bool other_tag = hivei_ticket_has_other_tag(ticket);
            hivei_ticket_note(ticket, other_tag ? HIVEI_NOTE_OTHER_TAG : HIVEI_NOTE_WAITING);
        }
    }
}

// -- Choosing a class --

typedef struct {
    hivei_group_terms terms; // of its first ticket, made strict enough for all
    hivei_ticket *first;
    size_t count;
    size_t reducers;
    size_t tag_count; // whatever their layout
} hivei_class;

static bool hivei_class_holds(const hivei_class *chosen, const hivei_ticket *ticket) {
    return ticket->terms.tag == chosen->terms.tag &&
           memcmp(ticket->terms.layout_hash, chosen->terms.layout_hash, 32) == 0;
}

static hivei_class hivei_desk_class_of(const hivei_desk *desk, hivei_ticket *first) {
    hivei_class found = HIVEI_ZERO;
    hivei_group_terms *terms = &found.terms;
    found.first = first;
    *terms = first->terms;
    HIVEI_EACH (ticket, &desk->tickets, hivei_ticket, item) {
        found.tag_count += ticket->terms.tag == terms->tag;
        if (hivei_class_holds(&found, ticket)) {
            found.count++;
            found.reducers += hivei_seat_reduces(&ticket->seat);
            terms->least_members = HIVEI_MAX(terms->least_members, ticket->terms.least_members);
            terms->stall_timeout = HIVEI_MAX(terms->stall_timeout, ticket->terms.stall_timeout);
            terms->settled |= ticket->terms.settled;
        }
    }
    size_t most = HIVEI_MAX_MEMBERS - (desk->assistant != NULL);
    terms->group_size = terms->group_size ? terms->group_size : most;
    terms->group_size = HIVEI_MIN(HIVEI_MAX(terms->group_size, terms->least_members), most);
    return found;
}

// The largest with this node's tag, if it has one. A tie goes to this node, then to the earliest.
static hivei_class hivei_desk_choose(const hivei_desk *desk) {
    hivei_class best = hivei_desk_class_of(
        desk, desk->own ? desk->own : HIVEI_FIRST(&desk->tickets, hivei_ticket, item));
    size_t tried = 0;
    HIVEI_EACH (ticket, &desk->tickets, hivei_ticket, item) {
        if (hivei_ticket_has_other_tag(ticket)) {
            ticket->peer->reason = HIVEI_REASON_TAG;
        } else if (2 * best.count < desk->count && !hivei_class_holds(&best, ticket) &&
                   tried++ < HIVEI_MAX_MEMBERS) {
            hivei_class other = hivei_desk_class_of(desk, ticket);
            best = other.count > best.count ? other : best;
        }
    }
    return best;
}

// NULL until one of the class has sent it.
static const hivei_layout *hivei_desk_layout_of(hivei_desk *desk, const hivei_class *chosen) {
    if (desk->own && hivei_class_holds(chosen, desk->own)) {
        return desk->own_layout;
    }
    if (memcmp(desk->layout.hash, chosen->terms.layout_hash, sizeof desk->layout.hash) == 0) {
        return desk->layout.tensors ? &desk->layout : NULL;
    }
    // All are asked, so that one that has stopped polling holds up nobody.
    HIVEI_EACH (ticket, &desk->tickets, hivei_ticket, item) {
        if (hivei_class_holds(chosen, ticket) && !ticket->asked_for_layout) {
            ticket->asked_for_layout = true;
            hivei_ticket_note(ticket, HIVEI_NOTE_SEND_LAYOUT);
        }
    }
    return NULL;
}

// -- Dealing --

// Answers those with the class's tag and another layout. *own_answer is filled if this node is one.
static bool hivei_desk_turn_away(hivei_desk *desk, const hivei_class *chosen,
                                 const hivei_layout *layout, hivei_buffer *own_answer) {
    const hive_allocator *allocator = &desk->node->allocator;
    hivei_buffer answer = HIVEI_ZERO;
    if (!hivei_buffer_reserve(allocator, &answer, HIVEI_ANSWER_BYTES + layout->encoded.size)) {
        return false;
    }
    hive_writer writer = hive_writer_make(answer.data, answer.capacity);
    hive_write_array(&writer, 2);
    hive_write_uint(&writer, HIVEI_ANSWER_DIFFERS);
    hive_write_binary(&writer, layout->encoded.data, layout->encoded.size);
    answer.size = writer.size;
    bool is_odd = desk->own && !hivei_class_holds(chosen, desk->own);
    HIVEI_EACH (ticket, &desk->tickets, hivei_ticket, item) {
        if (ticket->terms.tag == chosen->terms.tag && !hivei_class_holds(chosen, ticket)) {
            if (ticket->peer) {
                ticket->peer->absent = true;
                ticket->peer->reason = HIVEI_REASON_LAYOUT;
            }
            hivei_ticket_answer(ticket, hivei_buffer_bytes(&answer));
        }
    }
    if (is_odd) {
        *own_answer = answer;
    } else {
        hivei_buffer_free(allocator, &answer);
    }
    return true;
}

// Lines the class up at random, but for one reducer at the head of each group, this node first.
static void hivei_desk_shuffle(hivei_desk *desk, const hivei_class *chosen, size_t group_count,
                               hivei_ticket **line) {
    size_t count = 0;
    HIVEI_EACH (ticket, &desk->tickets, hivei_ticket, item) {
        if (hivei_class_holds(chosen, ticket)) {
            size_t place = (size_t)(hivei_random64(desk->node) % (count + 1));
            line[count++] = line[place];
            line[place] = ticket;
        }
    }
    size_t size = chosen->terms.group_size;
    for (size_t group = 0; group < group_count; group++) {
        for (size_t i = count; i-- > 0;) {
            bool is_head = i % size == 0 && i / size < group;
            bool suits =
                group == 0 && desk->own ? line[i] == desk->own : hivei_seat_reduces(&line[i]->seat);
            if (suits && !is_head) {
                hivei_ticket *head = line[i];
                line[i] = line[group * size];
                line[group * size] = head;
                break;
            }
        }
    }
}

// Answers a group with its plan, which is left in `answer`. False means out of memory.
static bool hivei_desk_seat_group(hivei_desk *desk, const hivei_group_terms *terms,
                                  hivei_ticket **group, size_t count, hivei_buffer *answer) {
    size_t capacity = HIVEI_ANSWER_BYTES + HIVEI_SEAT_BYTES;
    for (size_t i = 0; i < count; i++) {
        capacity += HIVEI_SEAT_BYTES + group[i]->seat.gather.size;
    }
    answer->size = 0;
    if (!hivei_buffer_reserve(&desk->node->allocator, answer, capacity)) {
        return false;
    }
    hive_writer writer = hive_writer_make(answer->data, capacity);
    hive_write_array(&writer, 2);
    hive_write_uint(&writer, HIVEI_ANSWER_PLAN);
    hive_write_array(&writer, 5);
    hive_write_uint(&writer, hivei_random64(desk->node) & HIVEI_ROUND_ID_MASK);
    hive_write_uint(&writer, desk->generation);
    hive_write_uint(&writer, terms->least_members);
    hive_write_int(&writer, terms->stall_timeout / HIVEI_MILLISECOND);
    hive_write_array(&writer, count + (desk->assistant != NULL));
    for (size_t i = 0; i < count; i++) {
        hivei_seat_write(&writer, &group[i]->seat);
    }
    if (desk->assistant) {
        hivei_seat_write(&writer, desk->assistant);
    }
    answer->size = writer.size;
    for (size_t i = 0; i < count; i++) {
        hivei_ticket_answer(group[i], hivei_buffer_bytes(answer));
    }
    return true;
}

// Out of memory, tickets stay for the next try.
static void hivei_desk_deal(hivei_desk *desk, const hivei_class *chosen, size_t group_count,
                            hivei_buffer *own_answer) {
    const hive_allocator *allocator = &desk->node->allocator;
    hivei_ticket **line = HIVEI_NEW(allocator, hivei_ticket *, chosen->count);
    if (!line) {
        return;
    }
    hivei_desk_shuffle(desk, chosen, group_count, line);
    hivei_buffer answer = HIVEI_ZERO;
    size_t size = chosen->terms.group_size;
    for (size_t first = 0; first < group_count * size; first += size) {
        hivei_buffer *into = line[first] == desk->own ? own_answer : &answer;
        size_t count = HIVEI_MIN(size, chosen->count - first);
        if (hivei_desk_seat_group(desk, &chosen->terms, line + first, count, into) &&
            desk->assistant) {
            desk->answered(desk, hivei_buffer_bytes(into));
        }
    }
    hivei_buffer_free(allocator, &answer);
    hivei_release(allocator, line);
}

// `final` says that nobody else is to be waited for, so that a group need not be full.
static size_t hivei_desk_count_groups(const hivei_desk *desk, const hivei_class *chosen,
                                      bool final) {
    size_t size = chosen->terms.group_size;
    size_t groups = chosen->count / size;
    groups += final && chosen->count % size >= chosen->terms.least_members;
    bool alone = chosen->count == 1;
    return desk->assistant || alone ? groups : HIVEI_MIN(groups, chosen->reducers);
}

// Hosts a group that holds everyone who has its tag, and steps down from any other.
static void hivei_desk_set_generation(hivei_desk *desk, const hivei_class *chosen, bool everyone) {
    if (desk->assistant) {
        return;
    }
    if (!everyone || !desk->can_be_steady || !desk->own || !hivei_seat_reduces(&desk->own->seat) ||
        chosen->count > chosen->terms.group_size) {
        desk->generation = 0;
    } else if (desk->generation == 0) {
        desk->generation = hivei_roster_next_generation(&desk->roster);
    }
}

// Whether the window, which opens once there are enough for a group, has passed.
static bool hivei_desk_window_passed(hivei_desk *desk, const hivei_class *chosen) {
    int64_t now = desk->node->patience.now;
    bool enough = chosen->tag_count >= chosen->terms.least_members;
    if (enough && !desk->window_open) {
        desk->window_opened_at = now;
    }
    desk->window_open = enough;
    return enough && now - desk->window_opened_at >= chosen->terms.window;
}

// Deals if it is time to. There is at least one ticket.
static void hivei_desk_decide(hivei_desk *desk) {
    hivei_class chosen = hivei_desk_choose(desk);
    const hivei_group_terms *terms = &chosen.terms;
    bool passed = hivei_desk_window_passed(desk, &chosen);
    if (passed) {
        hivei_roster_give_up_on_missing(&desk->roster);
    }
    bool can_lead = !desk->own || hivei_seat_reduces(&desk->own->seat);
    bool everyone = hivei_roster_missing(&desk->roster, can_lead) == 0;
    bool final = passed || (everyone && terms->settled && desk->window_open);
    bool quiet =
        desk->node->patience.now - desk->last_arrival >= terms->window / HIVEI_QUIET_FRACTION;
    if (!final && !(chosen.tag_count >= terms->group_size && (everyone || quiet))) {
        return;
    }
    // One against one, or two against two, may yet be settled by those still to come.
    bool outvotes = final || 2 * chosen.count > chosen.tag_count;
    const hivei_layout *layout = outvotes ? hivei_desk_layout_of(desk, &chosen) : NULL;
    hivei_buffer own_answer = HIVEI_ZERO;
    bool has_odd = chosen.count < chosen.tag_count;
    if (!layout || (has_odd && !hivei_desk_turn_away(desk, &chosen, layout, &own_answer))) {
        return;
    }
    size_t group_count = hivei_desk_count_groups(desk, &chosen, final || (has_odd && everyone));
    if (group_count > 0) {
        desk->window_open = false;
        hivei_desk_set_generation(desk, &chosen, everyone);
        hivei_desk_deal(desk, &chosen, group_count, &own_answer);
    }
    if (own_answer.size > 0) {
        desk->answered(desk, hivei_buffer_bytes(&own_answer));
    }
    hivei_buffer_free(&desk->node->allocator, &own_answer);
}

// >>match: finds a group under a key, by following the best peer there or by leading
//
// States: idle -> looking -> seated (in a round) -> idle. While looking, it follows or it leads.
//
// A group key is the averager's name, '#', and its bits. A peer announces itself there, lists the
// others, and hands its ticket to the one that outranks all. If that is itself, it leads, and keeps
// listing in case a better one turns up. Only leaders change their mind, so a plan doesn't cross a
// withdrawal. In a steady group all remember the host, so a round costs one call and no lookup.

#define HIVEI_MATCH_METHOD "hive.match"
#define HIVEI_MATCH_TICK (20 * HIVEI_MILLISECOND)
#define HIVEI_FIRST_LISTING_PAUSE (20 * HIVEI_MILLISECOND)
#define HIVEI_LONGEST_LISTING_PAUSE (500 * HIVEI_MILLISECOND)
// A host lists this often, beside its rounds, to learn of peers that can't find it.
#define HIVEI_HOST_LISTING_PAUSE (2 * HIVEI_SECOND)
// A host that has waited this long says so, for those who have given up on it.
#define HIVEI_HOST_CALLS_AFTER (250 * HIVEI_MILLISECOND)
#define HIVEI_RETRY_DECLINED (250 * HIVEI_MILLISECOND)
#define HIVEI_RETRY_FAILED HIVEI_SECOND
#define HIVEI_RETRY_SILENT (30 * HIVEI_SECOND)
#define HIVEI_LEAST_LEADER_PATIENCE (500 * HIVEI_MILLISECOND)

enum {
    HIVEI_MAX_AVERAGER_NAME = 200,
    HIVEI_GROUP_KEY_BYTES = HIVEI_MAX_AVERAGER_NAME + HIVE_MAX_GROUP_BITS + 16,
    HIVEI_REQUEST_BYTES = HIVEI_GROUP_KEY_BYTES + 96 + HIVEI_SEAT_BYTES + HIVE_MAX_GATHER_BYTES
};

typedef enum {
    HIVEI_MATCH_IDLE,
    HIVEI_MATCH_LOOKING,
    HIVEI_MATCH_SEATED
} hivei_match_state;

typedef struct hivei_match hivei_match;

// Times are on the patient clock.
struct hivei_match {
    // Set by the owner. Both run from a task or a channel, with the match no longer looking.
    void (*seated)(hivei_match *match, hivei_plan *plan); // takes the plan
    void (*failed)(hivei_match *match, const hive_error *error);

    hive_node *node;
    hivei_list item;
    hivei_desk desk;
    char key[HIVEI_GROUP_KEY_BYTES];
    size_t name_size;
    hivei_match_state state;
    hivei_group_terms terms;
    hivei_seat seat;

    hivei_presence *presence;
    hivei_standing standing;
    bool announced; // as active, in this search
    hive_op *listing;
    bool lists_assistants;
    int64_t listed_at; // on the real clock
    int64_t listing_pause;

    hivei_call call;
    hive_id leader;
    hivei_timer tick;
    int64_t key_since;
    int64_t reassured_at;
};

typedef struct hivei_matches {
    hive_node *node;
    hivei_method method;
    hivei_list all;
    // Optional: makes a match for a key that has none, or returns NULL.
    hivei_match *(*adopt)(hive_node *node, hive_bytes key);
} hivei_matches;

static hivei_match *hivei_match_of(hivei_desk *desk) {
    return HIVEI_OWNER(desk, hivei_match, desk);
}

static const char *hivei_match_bits(const hivei_match *match) {
    return match->key + match->name_size + 1;
}

// The part of a name, or of a group key, that names the run.
static hive_bytes hivei_run_of(hive_bytes name) {
    size_t size = 0;
    while (size < name.size && name.data[size] != '/' && name.data[size] != '#') {
        size++;
    }
    return hivei_bytes(name.data, size);
}

// Where the assistants of a run announce themselves.
static hive_bytes hivei_assistants_key(char key[HIVEI_GROUP_KEY_BYTES], hive_bytes run) {
    snprintf(key, HIVEI_GROUP_KEY_BYTES, "%.*s#assistants", (int)run.size, (const char *)run.data);
    return hivei_bytes_of_text(key);
}

// -- Announcing and listing --

// Out of memory, this node can still follow, and the next tick tries again.
static void hivei_match_publish(hivei_match *match, bool active) {
    if (!match->presence) {
        match->presence = hivei_presence_open(match->node, hivei_bytes_of_text(match->key));
    }
    if (match->presence) {
        uint8_t buffer[HIVEI_STANDING_BYTES];
        hive_writer writer = hive_writer_make(buffer, sizeof buffer);
        match->standing.serial++;
        match->standing.generation = match->desk.generation;
        hivei_standing_write(&writer, &match->standing);
        hivei_presence_set(match->presence, active, hivei_written(&writer));
    }
    match->announced = active && match->presence;
}

// Between searches: a host stays active, others stay present, and under bits nobody stays.
static void hivei_match_publish_rest(hivei_match *match) {
    bool is_host = match->desk.generation > 0;
    if (*hivei_match_bits(match)) {
        hivei_presence_close(match->presence);
        match->presence = NULL;
    } else if (match->standing.generation != match->desk.generation ||
               (match->announced && !is_host)) {
        hivei_match_publish(match, is_host);
    }
    match->announced = false;
}

static void hivei_match_listed(hive_op *listing) {
    hivei_match *match = (hivei_match *)listing->user;
    hivei_roster *roster = &match->desk.roster;
    size_t count = 0;
    const hivei_announcement *announcements = hivei_presence_results(listing, &count);
    for (size_t i = 0; i < count && match->lists_assistants; i++) {
        hivei_roster_hear_of(roster, &announcements[i]);
    }
    if (listing->outcome.status == HIVE_OK && !match->lists_assistants) {
        hivei_roster_merge(roster, announcements, count);
    }
    hivei_op_free(listing);
    match->listing = NULL;
    match->listed_at = match->node->clock.now;
    hivei_desk_wake(&match->desk);
}

// A peer that can't lead, and has found nobody who can, looks for the run's assistants in between.
static void hivei_match_list(hivei_match *match, int64_t pause) {
    hive_node *node = match->node;
    if (match->listing || node->clock.now - match->listed_at < pause) {
        return;
    }
    char assistants[HIVEI_GROUP_KEY_BYTES];
    hive_bytes key = hivei_bytes_of_text(match->key);
    match->lists_assistants =
        !match->standing.can_lead && match->desk.roster.fresh && !match->lists_assistants;
    if (match->lists_assistants) {
        key = hivei_assistants_key(assistants, hivei_run_of(key));
    }
    match->listing =
        hivei_op_then(hivei_presence_list(node, key, false), hivei_match_listed, match);
    match->listing_pause = HIVEI_MIN(HIVEI_MAX(2 * match->listing_pause, HIVEI_FIRST_LISTING_PAUSE),
                                     HIVEI_LONGEST_LISTING_PAUSE);
}

// -- Starting and stopping --

static void hivei_match_begin_search(hivei_match *match) {
    match->desk.roster.fresh = false;
    match->desk.roster.search_began_at = match->node->clock.now;
    match->listing_pause = 0;
    match->key_since = match->node->patience.now;
    hivei_desk_wake(&match->desk);
}

// Leaves the key, and all that was known under it.
static void hivei_match_leave_key(hivei_match *match) {
    hivei_call_cancel(&match->call);
    match->desk.generation = 0;
    match->standing.generation = 0;
    match->terms.settled = false;
    match->announced = false;
    hivei_desk_dismiss_all(&match->desk, HIVEI_REASON_IDLE, NULL);
    hivei_roster_clear(&match->desk.roster);
    hivei_presence_close(match->presence);
    match->presence = NULL;
    hivei_op_free(match->listing);
    match->listing = NULL;
}

static void hivei_match_set_bits(hivei_match *match, hive_bytes bits) {
    char *own_bits = match->key + match->name_size + 1;
    if (match->desk.roster.salt && hivei_bytes_equal(bits, hivei_bytes_of_text(own_bits))) {
        return;
    }
    hivei_match_leave_key(match);
    memmove(own_bits, bits.data, bits.size);
    own_bits[bits.size] = '\0';
    uint8_t digest[32];
    hive_sha256(digest, match->key, strlen(match->key));
    match->desk.roster.salt = hivei_load64(digest) | 1;
}

// Starts to look. The layout and the seat's gather must last until it stops.
static void hivei_match_look(hivei_match *match, const hivei_group_terms *terms,
                             const hivei_seat *seat, const hivei_layout *layout) {
    bool settled = match->terms.settled;
    match->terms = *terms;
    match->terms.settled = settled;
    match->seat = *seat;
    match->standing.tag = terms->tag;
    match->desk.own_layout = layout;
    match->state = HIVEI_MATCH_LOOKING;
    hivei_match_begin_search(match);
}

// Stops looking, or notes that the round is over.
static void hivei_match_rest(hivei_match *match, hivei_match_state state) {
    match->state = state;
    hivei_call_cancel(&match->call);
    hivei_desk_withdraw_own(&match->desk);
    hivei_match_publish_rest(match);
    hivei_desk_wake(&match->desk);
}

static void hivei_match_fail(hivei_match *match, const hive_error *error) {
    hivei_match_rest(match, HIVEI_MATCH_IDLE);
    match->failed(match, error);
}

static void hivei_match_fail_memory(hivei_match *match) {
    hive_error error;
    hivei_fail_memory(&error);
    hivei_match_fail(match, &error);
}

// A member was lost in a round, so the next one doesn't wait for it.
static void hivei_match_lose(hivei_match *match, const hive_id *id) {
    hivei_acquaintance *peer = hivei_roster_find(&match->desk.roster, id);
    if (peer && peer->tickets == 0) {
        peer->absent = true;
        peer->reason = HIVEI_REASON_SILENT;
        peer->retry_at = match->node->clock.now + HIVEI_RETRY_SILENT;
    }
}

// -- Answers --

static void hivei_match_pass_over(hivei_match *match, hivei_reason reason, int64_t pause) {
    hivei_acquaintance *leader = hivei_roster_find(&match->desk.roster, &match->leader);
    if (leader) {
        leader->reason = reason;
        leader->absent |= reason == HIVEI_REASON_SILENT || reason == HIVEI_REASON_UNREACHABLE;
        leader->failures += reason == HIVEI_REASON_UNREACHABLE && leader->failures < 5;
        leader->retry_at = match->node->clock.now + (pause << leader->failures);
    }
}

static void hivei_match_note_generation(hivei_match *match, uint64_t generation) {
    hivei_acquaintance *leader = hivei_roster_find(&match->desk.roster, &match->leader);
    if (leader) {
        leader->standing.generation = generation;
        leader->standing.can_lead = true;
        leader->active |= generation > 0;
    }
}

// A plan may come so late that this node has told the others that it isn't in the round.
static bool hivei_match_accepts(const hivei_match *match, const hivei_plan *plan) {
    const hivei_seat *seat = &plan->seats[plan->own];
    return seat->role == match->seat.role &&
           hivei_load64(&seat->weight) == hivei_load64(&match->seat.weight) &&
           hivei_seat_reduces(seat) == hivei_seat_reduces(&match->seat) &&
           plan->least_members >= match->terms.least_members &&
           !hivei_channel_was_disowned(match->node, plan->id);
}

// Each hivei_match_take_ function returns false if the answer is malformed.
static bool hivei_match_take_plan(hivei_match *match, hive_bytes encoded) {
    hivei_plan plan = HIVEI_ZERO;
    hive_status status = hivei_plan_parse(match->node, &plan, encoded);
    if (status != HIVE_OK || !hivei_match_accepts(match, &plan)) {
        hivei_plan_free(&match->node->allocator, &plan);
        if (status == HIVE_E_MEMORY && !match->desk.assistant) {
            hivei_match_fail_memory(match);
        }
        return status == HIVE_E_MEMORY;
    }
    if (!match->desk.assistant) {
        for (size_t i = 0; i < plan.count; i++) {
            hivei_acquaintance *peer =
                hivei_roster_greet(&match->desk.roster, &plan.seats[i].contact);
            if (peer && !hivei_is_assistant(peer)) {
                peer->standing.generation = 0;
            }
        }
        hivei_match_note_generation(match, plan.generation);
        match->desk.generation =
            hivei_id_equal(&match->leader, &match->node->identity.id) ? plan.generation : 0;
        match->terms.settled = !*hivei_match_bits(match);
        hivei_match_rest(match, HIVEI_MATCH_SEATED);
    }
    match->seated(match, &plan);
    return true;
}

static bool hivei_match_take_difference(hivei_match *match, hive_bytes encoded) {
    hivei_layout layout = HIVEI_ZERO;
    hive_error error;
    hive_status status = hivei_layout_parse(&match->node->allocator, &layout, encoded, &error);
    if (status == HIVE_OK) {
        hivei_layout_explain(match->desk.own_layout, &layout, &error);
    }
    hivei_layout_free(&match->node->allocator, &layout);
    if (status != HIVE_OK && status != HIVE_E_MEMORY) {
        return false;
    }
    match->desk.generation = 0;
    hivei_match_fail(match, &error);
    return true;
}

static bool hivei_match_take_decline(hivei_match *match, hive_reader *reader) {
    uint64_t reason = hive_read_uint(reader);
    uint64_t generation = hive_read_uint(reader);
    bool suggests = hive_read_array(reader) >= 3;
    hivei_contact contact = HIVEI_ZERO;
    uint64_t better_generation = 0;
    if (suggests) {
        hivei_read_exact(reader, &contact.id, sizeof contact.id);
        hivei_read_address(reader, &contact.address);
        better_generation = hive_read_uint(reader);
    }
    if (reader->status != HIVE_OK) {
        return false;
    }
    hivei_match_note_generation(match, generation);
    hivei_match_pass_over(match,
                          reason < HIVEI_REASON_COUNT ? (hivei_reason)reason : HIVEI_REASON_IDLE,
                          HIVEI_RETRY_DECLINED);
    suggests = suggests && hivei_address_is_dialable(&contact.address);
    hivei_acquaintance *better = suggests ? hivei_roster_meet(&match->desk.roster, &contact) : NULL;
    if (better) {
        better->active = true;
        better->standing.generation = better_generation;
        better->standing.tag = match->terms.tag;
        better->standing.can_lead = true;
    }
    return true;
}

static void hivei_match_take_answer(hivei_match *match, hive_bytes answer) {
    hive_reader reader = hive_reader_make(answer.data, answer.size);
    hivei_read_fields(&reader, 2);
    uint64_t kind = hive_read_uint(&reader);
    hivei_desk_wake(&match->desk);
    bool valid = kind == HIVEI_ANSWER_PLAN ? hivei_match_take_plan(match, hive_read_raw(&reader))
                 : kind == HIVEI_ANSWER_DIFFERS
                     ? hivei_match_take_difference(match, hive_read_binary(&reader))
                     : hivei_match_take_decline(match, &reader);
    if (!valid) {
        hivei_match_pass_over(match, HIVEI_REASON_UNREACHABLE, HIVEI_RETRY_FAILED);
    }
}

static void hivei_match_answered_here(hivei_desk *desk, hive_bytes answer) {
    hivei_match *match = hivei_match_of(desk);
    match->leader = match->node->identity.id;
    hivei_match_take_answer(match, answer);
}

// -- Following --

static int64_t hivei_match_leader_patience(const hivei_match *match) {
    return HIVEI_MAX(match->terms.window, HIVEI_LEAST_LEADER_PATIENCE);
}

static void hivei_match_answered(hivei_call *call, const hive_error *failure, hive_bytes answer) {
    hivei_match *match = HIVEI_OWNER(call, hivei_match, call);
    const hivei_acquaintance *leader = hivei_roster_find(&match->desk.roster, &match->leader);
    hivei_desk_wake(&match->desk);
    if (!failure) {
        hivei_match_take_answer(match, answer);
    } else if (failure->status == HIVE_E_MEMORY) {
        hivei_match_fail_memory(match);
    } else if (failure->status != HIVE_E_TIMEOUT) {
        hivei_log(match->node, HIVE_LOG_DEBUG, "can't follow a leader: %s", failure->message);
        hivei_match_pass_over(match, HIVEI_REASON_UNREACHABLE, HIVEI_RETRY_FAILED);
    } else if (leader && leader->reason == HIVEI_REASON_TAG) {
        // Long enough for those with this node's tag to get through a window of their own.
        hivei_match_pass_over(match, HIVEI_REASON_TAG, 3 * hivei_match_leader_patience(match));
    } else {
        hivei_match_pass_over(match, HIVEI_REASON_SILENT, HIVEI_RETRY_SILENT);
    }
}

static void hivei_match_noted(hivei_call *call, hive_bytes message) {
    hivei_match *match = HIVEI_OWNER(call, hivei_match, call);
    hivei_acquaintance *leader = hivei_roster_find(&match->desk.roster, &match->leader);
    hive_reader reader = hive_reader_make(message.data, message.size);
    hivei_read_fields(&reader, 2);
    uint64_t note = hive_read_uint(&reader);
    if (leader) {
        leader->standing.tag = hive_read_uint(&reader);
        leader->reason = note == HIVEI_NOTE_OTHER_TAG ? HIVEI_REASON_TAG : HIVEI_REASON_WAITING;
    }
    if (note == HIVEI_NOTE_WAITING) {
        hivei_call_extend(call, hivei_match_leader_patience(match));
    } else if (note == HIVEI_NOTE_SEND_LAYOUT) {
        hivei_channel_send(call->channel, hivei_buffer_bytes(&match->desk.own_layout->encoded));
    }
}

static void hivei_match_follow(hivei_match *match, hivei_acquaintance *leader) {
    uint8_t buffer[HIVEI_REQUEST_BYTES];
    hive_writer writer = hive_writer_make(buffer, sizeof buffer);
    hive_write_array(&writer, 3);
    hive_write_text(&writer, match->key);
    hivei_group_terms_write(&writer, &match->terms);
    hivei_seat_write(&writer, &match->seat);
    match->leader = leader->contact.id;
    leader->reason = HIVEI_REASON_SILENT;
    match->call.noted = hivei_match_noted;
    if (!hivei_call_start(match->node, &match->call, &leader->contact, HIVEI_MATCH_METHOD,
                          hivei_written(&writer), hivei_match_leader_patience(match),
                          hivei_match_answered)) {
        hivei_match_fail_memory(match);
    }
}

// -- Leading --

// Alone for a window under some bits, a peer drops the oldest, and so looks among twice as many.
static bool hivei_match_widen(hivei_match *match) {
    hive_bytes bits = hivei_bytes_of_text(hivei_match_bits(match));
    if (bits.size == 0 || match->desk.window_open ||
        match->node->patience.now - match->key_since < match->terms.window) {
        return false;
    }
    hivei_match_set_bits(match, hivei_bytes(bits.data + 1, bits.size - 1));
    hivei_match_begin_search(match);
    return true;
}

static void hivei_match_reassure(hivei_match *match) {
    int64_t now = match->node->patience.now;
    if (match->desk.count == (match->desk.own != NULL)) {
        match->reassured_at = now;
    } else if (now - match->reassured_at >= HIVEI_LEAST_LEADER_PATIENCE / 2) {
        match->reassured_at = now;
        hivei_desk_reassure(&match->desk);
    }
}

static void hivei_match_lead(hivei_match *match) {
    hivei_desk *desk = &match->desk;
    bool is_host = desk->generation > 0;
    bool searches =
        !is_host || match->node->patience.now - match->key_since > HIVEI_HOST_CALLS_AFTER;
    if (searches && !match->announced) {
        hivei_match_publish(match, true);
    }
    hivei_match_list(match, searches ? match->listing_pause : HIVEI_HOST_LISTING_PAUSE);
    if (!desk->own && !hivei_desk_admit(desk, NULL, &match->terms, &match->seat)) {
        hivei_match_fail_memory(match);
        return;
    }
    desk->can_be_steady = !*hivei_match_bits(match);
    if (is_host || desk->roster.fresh) {
        hivei_desk_decide(desk);
    }
    if (match->state == HIVEI_MATCH_LOOKING && !hivei_match_widen(match)) {
        hivei_match_reassure(match);
    }
}

static void hivei_match_search(hivei_match *match) {
    hivei_desk *desk = &match->desk;
    if (!match->call.channel) {
        if (match->node->client || match->seat.role == HIVE_ROLE_CLIENT) {
            match->seat.role = match->seat.role == HIVE_ROLE_AUX ? HIVE_ROLE_AUX : HIVE_ROLE_CLIENT;
            match->seat.contact.address.port = 0;
        }
        match->standing.can_lead = hivei_seat_reduces(&match->seat);
        hivei_acquaintance *leader = hivei_roster_leader(&desk->roster, &match->standing);
        if (!leader) {
            hivei_match_lead(match);
            return;
        }
        if (leader->standing.generation == 0 && !match->announced) {
            hivei_match_publish(match, true);
        }
        hivei_match_follow(match, leader);
    }
    hivei_desk_dismiss_all(desk, HIVEI_REASON_FOLLOWING,
                           hivei_roster_find(&desk->roster, &match->leader));
}

// Between its own ops, a host keeps tickets for the next, unless they are more than a group.
static void hivei_match_keep_tickets(hivei_match *match) {
    hivei_desk *desk = &match->desk;
    size_t size = match->terms.group_size ? match->terms.group_size : (size_t)HIVEI_MAX_MEMBERS;
    if (desk->generation > 0 && hivei_roster_present(&desk->roster) >= size) {
        desk->generation = 0;
        hivei_match_publish_rest(match);
    }
    if (desk->generation == 0) {
        hivei_desk_dismiss_all(desk, HIVEI_REASON_IDLE, NULL);
    } else if (match->state == HIVEI_MATCH_SEATED) {
        hivei_match_reassure(match);
    }
}

static void hivei_match_assist(hivei_match *match) {
    hivei_desk *desk = &match->desk;
    if (desk->count > 0) {
        bool waited = match->node->patience.now - desk->last_arrival > HIVEI_HOST_CALLS_AFTER;
        hivei_match_list(match, waited || !desk->roster.fresh ? match->listing_pause
                                                              : HIVEI_HOST_LISTING_PAUSE);
        if (desk->roster.fresh) {
            hivei_desk_decide(desk);
        }
    }
    hivei_match_reassure(match);
}

static void hivei_match_tick(hivei_timer *timer) {
    hivei_desk_wake(&HIVEI_OWNER(timer, hivei_match, tick)->desk);
}

static void hivei_match_run(hivei_task *task) {
    hivei_match *match = hivei_match_of(HIVEI_OWNER(task, hivei_desk, task));
    if (match->node->catch_up_passes > 0 && match->desk.count > 0) {
        // Tickets that were held through a pause may have been withdrawn since.
        hivei_task_queue(&match->node->slices, task, hivei_match_run);
    } else if (match->desk.assistant) {
        hivei_match_assist(match);
    } else if (match->state != HIVEI_MATCH_LOOKING) {
        hivei_match_keep_tickets(match);
    } else if (match->node->reach_known) {
        hivei_match_search(match);
    }
    bool leads = match->state == HIVEI_MATCH_LOOKING && !match->call.channel;
    bool holds =
        match->desk.count > 0 && (match->state != HIVEI_MATCH_IDLE || match->desk.assistant);
    if (!leads && !holds) {
        hivei_timer_stop(&match->tick);
    } else if (!hivei_timer_running(&match->tick)) {
        hivei_timer_start(&match->node->patience, &match->tick, HIVEI_MATCH_TICK, hivei_match_tick);
    }
}

// -- Opening and closing --

static hivei_match *hivei_match_find(hive_node *node, hive_bytes key) {
    HIVEI_EACH (match, &node->matches->all, hivei_match, item) {
        if (hivei_bytes_equal(key, hivei_bytes_of_text(match->key))) {
            return match;
        }
    }
    return node->matches->adopt ? node->matches->adopt(node, key) : NULL;
}

static void hivei_match_serve(hivei_method *method, hivei_channel *channel, hive_bytes request) {
    hive_node *node = HIVEI_OWNER(method, hivei_matches, method)->node;
    hivei_group_terms terms;
    hivei_seat seat = HIVEI_ZERO;
    hive_reader reader = hive_reader_make(request.data, request.size);
    hivei_read_fields(&reader, 3);
    hive_bytes key = hive_read_string(&reader);
    hivei_group_terms_read(&reader, &terms);
    hivei_seat_read(&reader, &seat);
    if (reader.status != HIVE_OK || seat.role == HIVEI_ROLE_ASSISTANT ||
        !hivei_id_equal(&seat.contact.id, hivei_channel_peer(channel))) {
        hivei_call_refuse(channel, HIVE_E_FORMAT, "the ticket is malformed");
        return;
    }
    hivei_match *match = hivei_match_find(node, key);
    if (!match || !match->standing.can_lead) {
        hivei_desk_decline(channel, match ? HIVEI_REASON_FOLLOWING : HIVEI_REASON_IDLE, 0, NULL);
    } else if (hivei_desk_admit(&match->desk, channel, &terms, &seat)) {
        hivei_desk_wake(&match->desk);
    } else {
        hivei_desk_decline(channel, HIVEI_REASON_LEFT_OVER, match->desk.generation, NULL);
    }
}

// `match` is zeroed but for the owner's fields. The name and the bits are within their limits.
static void hivei_match_open(hive_node *node, hivei_match *match, hive_bytes name,
                             hive_bytes bits) {
    match->node = node;
    match->desk.node = node;
    match->desk.task.run = hivei_match_run;
    match->desk.answered = hivei_match_answered_here;
    match->desk.roster.node = node;
    match->desk.roster.by_id.seed = hivei_random64(node);
    match->standing.serial = hivei_random64(node) >> 32 | 1;
    match->listed_at = INT64_MIN / 2;
    match->name_size = name.size;
    memcpy(match->key, name.data, name.size);
    match->key[name.size] = '#';
    hivei_match_set_bits(match, bits);
    hivei_list_append(&node->matches->all, &match->item);
}

static void hivei_match_close(hivei_match *match) {
    hivei_match_leave_key(match);
    hivei_layout_free(&match->node->allocator, &match->desk.layout);
    hivei_timer_stop(&match->tick);
    hivei_task_cancel(&match->desk.task);
    hivei_list_remove(&match->item);
}

static hive_status hivei_matches_open(hive_node *node, hive_error *error) {
    node->matches = HIVEI_NEW(&node->allocator, hivei_matches, 1);
    if (!node->matches) {
        return hivei_fail_memory(error);
    }
    node->matches->node = node;
    hivei_method_register(node, &node->matches->method, HIVEI_MATCH_METHOD, hivei_match_serve);
    return HIVE_OK;
}

// Every match is closed.
static void hivei_matches_close(hive_node *node) {
    if (node->matches) {
        hivei_list_remove(&node->matches->method.item);
        hivei_release(&node->allocator, node->matches);
    }
}

// >>averager: takes hive_average ops, one at a time, through a match, a round and a commit
//
// An op: queued -> matching -> in a round (-> matching, if the group dissolved) -> committing.
// Results gather in `out`, or in a staging copy that the commit moves into `data` piece by piece.

#define HIVEI_DEFAULT_WINDOW_MS 3000
#define HIVEI_DEFAULT_MATCH_TIMEOUT_MS 30000
#define HIVEI_DEFAULT_STALL_TIMEOUT_MS 10000
#define HIVEI_COMMIT_SLICE (2 * HIVEI_MIB)

enum {
    HIVEI_MAX_REMATCHES = 8,
    HIVEI_MAX_AVERAGERS = 1024,
    HIVEI_MAX_QUEUED_OPS = 65536,
    HIVEI_MAX_RESIDUALS = 1024 // layouts with error feedback; the one unused longest is dropped
};

// What codecs have lost of one layout's tensors. A round reads one half and writes the other, and
// only a commit swaps them.
typedef struct {
    hivei_list item;
    uint8_t layout_hash[32];
    float *values;
    size_t half;
} hivei_residual;

typedef struct {
    hive_op op;
    hive_averager *averager; // NULL once the op has ended
    hivei_list item;
    bool started;
    hivei_layout layout;
    double weight;
    uint64_t tag;
    hivei_buffer gather;
    hivei_timer deadline;
    hivei_residual *residual;
    hive_error setback; // why its last group dissolved
    int rematches;
    int64_t phase_began_at;

    bool keeps_values; // so the commit copies `data` to `out`, and not the staging copy to `data`
    size_t commit_tensor;
    size_t commit_offset;
    hivei_plan plan;
    hive_member *members;
    hive_round report;
} hivei_average;

struct hive_averager {
    hive_node *node;
    hivei_list item; // unlinked once the node has closed
    hivei_group_terms terms;
    hive_role role;
    int64_t timeout;
    int64_t match_timeout;
    uint32_t bandwidth;
    bool measures;
    bool error_feedback;
    char bits[HIVE_MAX_GROUP_BITS + 1];
    size_t bit_count; // as set; fewer are in use for a while after some were dropped
    bool bits_were_set;

    hivei_list queue;
    size_t queued;
    hivei_average *current;
    hivei_task task;
    hivei_task commit;
    hivei_timer match_timer;
    hivei_match match;
    hivei_round round;

    // Kept between ops, since fresh pages cost more than the copy into them.
    hivei_pool pool;
    hivei_buffer staging;
    hivei_list residuals;
    size_t residual_count;
};

// Ends a phase of the op, and returns its length.
static double hivei_average_lap_ms(hivei_average *average, int64_t now) {
    int64_t length = HIVEI_MAX(now - average->phase_began_at, 0);
    average->phase_began_at += length;
    return (double)length / (double)HIVEI_MILLISECOND;
}

// -- Memory for an op --

// It asks for no huge pages: their first touch can hold up a poll for many milliseconds.
static bool hivei_averager_grow_staging(hive_averager *averager, uint64_t size) {
    const hive_allocator *allocator = &averager->node->allocator;
    hivei_buffer_free(allocator, &averager->staging);
    return size <= SIZE_MAX / 2 &&
           hivei_buffer_reserve(allocator, &averager->staging, (size_t)size);
}

// Gives each tensor its target. False means out of memory.
static bool hivei_averager_stage(hive_averager *averager, hivei_layout *layout) {
    uint64_t size = 1;
    for (size_t i = 0; i < layout->count; i++) {
        size += layout->tensors[i].out ? 0 : hivei_tensor_bytes(&layout->tensors[i]);
    }
    if (size > averager->staging.capacity && !hivei_averager_grow_staging(averager, size)) {
        return false;
    }
    uint8_t *next = averager->staging.data;
    for (size_t i = 0; i < layout->count; i++) {
        hivei_tensor *tensor = &layout->tensors[i];
        tensor->target = tensor->out ? tensor->out : next;
        next += tensor->out ? 0 : hivei_tensor_bytes(tensor);
    }
    return true;
}

static void hivei_residual_free(hive_averager *averager, hivei_residual *residual) {
    averager->residual_count--;
    hivei_list_remove(&residual->item);
    hivei_release(&averager->node->allocator, residual->values);
    hivei_release(&averager->node->allocator, residual);
}

static hivei_residual *hivei_residual_for(hive_averager *averager, const hivei_layout *layout,
                                          size_t count) {
    const hive_allocator *allocator = &averager->node->allocator;
    HIVEI_EACH (known, &averager->residuals, hivei_residual, item) {
        if (memcmp(known->layout_hash, layout->hash, sizeof layout->hash) == 0) {
            return known;
        }
    }
    if (averager->residual_count == HIVEI_MAX_RESIDUALS) {
        hivei_residual_free(averager, HIVEI_FIRST(&averager->residuals, hivei_residual, item));
    }
    hivei_residual *residual = HIVEI_NEW(allocator, hivei_residual, 1);
    if (!residual) {
        return NULL;
    }
    averager->residual_count++;
    memcpy(residual->layout_hash, layout->hash, sizeof layout->hash);
    residual->values = (float *)hivei_allocate(allocator, count, 2 * sizeof(float));
    if (!residual->values) {
        hivei_residual_free(averager, residual);
        return NULL;
    }
    return residual;
}

static bool hivei_averager_feed_back(hive_averager *averager, hivei_average *average) {
    hivei_layout *layout = &average->layout;
    size_t count = 0;
    for (size_t i = 0; i < layout->count; i++) {
        count += layout->tensors[i].codec == HIVE_CODEC_NONE ? 0 : (size_t)layout->tensors[i].count;
    }
    if (!averager->error_feedback || count == 0 || !(average->weight > 0)) {
        return true;
    }
    hivei_residual *residual = hivei_residual_for(averager, layout, count);
    if (!residual) {
        return false;
    }
    hivei_list_append(&averager->residuals, &residual->item);
    average->residual = residual;
    size_t first = 0;
    for (size_t i = 0; i < layout->count; i++) {
        hivei_tensor *tensor = &layout->tensors[i];
        if (tensor->codec != HIVE_CODEC_NONE) {
            tensor->residual = residual->values + residual->half * count + first;
            tensor->next_residual = residual->values + (1 - residual->half) * count + first;
            first += (size_t)tensor->count;
        }
    }
    return true;
}

// -- Committing --

static void hivei_tensor_commit(const hivei_tensor *tensor, size_t offset, size_t size) {
    uint8_t *to = (tensor->out ? tensor->out : tensor->data) + offset;
    const uint8_t *from = (tensor->out ? tensor->data : tensor->target) + offset;
    if (hivei_tensor_bytes(tensor) > HIVEI_COMMIT_SLICE) {
        hivei_copy_past_cache(to, from, size);
    } else {
        memcpy(to, from, size);
    }
}

// Copies about `budget` bytes, and ends the op if that was all.
static void hivei_average_commit(hivei_average *average, size_t budget) {
    for (; average->commit_tensor < average->layout.count; average->commit_tensor++) {
        const hivei_tensor *tensor = &average->layout.tensors[average->commit_tensor];
        bool copies = average->keeps_values == (tensor->out != NULL);
        size_t left = copies ? (size_t)hivei_tensor_bytes(tensor) - average->commit_offset : 0;
        size_t size = HIVEI_MIN(left, budget);
        if (size > 0) {
            hivei_tensor_commit(tensor, average->commit_offset, size);
        }
        budget -= size;
        average->commit_offset = size < left ? average->commit_offset + size : 0;
        if (size < left) {
            return;
        }
    }
    hive_node *node = average->op.node;
    average->report.commit_ms = hivei_average_lap_ms(average, node->io->now(node->io));
    hivei_op_succeed(&average->op);
}

static void hivei_average_finish(hive_op *op) {
    hivei_average_commit((hivei_average *)op, SIZE_MAX);
}

static void hivei_averager_commit_slice(hivei_task *task) {
    hive_averager *averager = HIVEI_OWNER(task, hive_averager, commit);
    hivei_task_queue(&averager->node->slices, task, hivei_averager_commit_slice);
    hivei_average_commit(averager->current, HIVEI_COMMIT_SLICE);
}

static void hivei_average_report(hivei_average *average) {
    const hivei_plan *plan = &average->plan;
    for (size_t i = 0; i < plan->count; i++) {
        const hivei_seat *seat = &plan->seats[i];
        hive_member *member = &average->members[i];
        member->id = seat->contact.id;
        member->role = hivei_seat_receives(seat) ? (hive_role)seat->role : HIVE_ROLE_AUX;
        member->weight = hivei_seat_receives(seat) ? seat->weight : 0;
        member->gather = seat->gather;
        member->share = (double)(seat->share.end - seat->share.start) /
                        (double)HIVEI_MAX(average->layout.wire_size, 1);
    }
    average->report.id = plan->id;
    average->report.members = average->members;
    average->report.member_count = plan->count;
    average->report.own_index = plan->own;
}

// Shifts this node's place in the group into the bits under which the group met.
static void hivei_averager_shift_bits(hive_averager *averager, const hivei_plan *plan) {
    char bits[2 * HIVE_MAX_GROUP_BITS];
    size_t count = (size_t)snprintf(bits, sizeof bits, "%s", hivei_match_bits(&averager->match));
    size_t size = HIVEI_MAX(averager->terms.group_size, hivei_plan_members(plan));
    for (size_t bit = HIVEI_MAX_MEMBERS; bit > 0; bit /= 2) {
        if (bit < size) {
            bits[count++] = plan->own & bit ? '1' : '0';
        }
    }
    size_t kept = HIVEI_MIN(count, averager->bit_count);
    memcpy(averager->bits, bits + count - kept, kept);
    averager->bits[kept] = '\0';
}

static void hivei_averager_committed(hive_averager *averager) {
    hivei_average *average = averager->current;
    hivei_round *round = &averager->round;
    average->plan = round->plan;
    memset(&round->plan, 0, sizeof round->plan);
    average->keeps_values =
        averager->role == HIVE_ROLE_AUX || hivei_plan_changes_nothing(&average->plan);
    if (average->residual && !average->keeps_values) {
        average->residual->half ^= 1;
    }
    if (averager->measures && round->measured_bandwidth > 0) {
        bool first = averager->bandwidth == HIVEI_BANDWIDTH_UNKNOWN;
        averager->bandwidth = first ? round->measured_bandwidth
                                    : (averager->bandwidth + round->measured_bandwidth) / 2;
    }
    if (averager->bit_count > 0 && !averager->bits_were_set) {
        hivei_averager_shift_bits(averager, &average->plan);
    }
    hivei_average_report(average);
    hivei_timer_stop(&average->deadline);
    average->op.finish = hivei_average_finish;
    hivei_averager_commit_slice(&averager->commit);
}

// -- Matching, and the round --

static void hivei_averager_explain(hive_averager *averager, hive_status status) {
    hivei_average *average = averager->current;
    const hivei_match *match = &averager->match;
    char seen[sizeof average->setback.message];
    hivei_roster_explain(&match->desk.roster, &match->standing, seen, sizeof seen);
    hivei_op_end(&average->op, status, "no group of %zu for \"%.*s\", tag %llu: %s%s%s",
                 averager->terms.least_members, (int)HIVEI_MIN(match->name_size, 40), match->key,
                 (unsigned long long)average->tag, seen, average->rematches ? "; earlier, " : "",
                 average->setback.message);
}

static void hivei_averager_match_expired(hivei_timer *timer) {
    hivei_averager_explain(HIVEI_OWNER(timer, hive_averager, match_timer), HIVE_E_NO_GROUP);
}

static void hivei_averager_look(hive_averager *averager) {
    hive_node *node = averager->node;
    hivei_average *average = averager->current;
    hivei_group_terms terms = averager->terms;
    terms.tag = average->tag;
    memcpy(terms.layout_hash, average->layout.hash, sizeof terms.layout_hash);
    hivei_seat seat = HIVEI_ZERO;
    seat.contact.id = node->identity.id;
    seat.contact.address = node->address;
    seat.role = averager->role;
    seat.weight = average->weight;
    seat.bandwidth = averager->bandwidth;
    seat.measured = averager->measures;
    seat.gather = hivei_buffer_bytes(&average->gather);
    hivei_match_look(&averager->match, &terms, &seat, &average->layout);
    if (averager->match_timeout > 0) {
        hivei_timer_start(&node->patience, &averager->match_timer, averager->match_timeout,
                          hivei_averager_match_expired);
    }
}

static void hivei_averager_round_ended(hivei_round *round, hivei_round_outcome outcome) {
    hive_averager *averager = HIVEI_OWNER(round, hive_averager, round);
    hivei_average *average = averager->current;
    bool committed = outcome == HIVEI_ROUND_COMMITTED;
    average->report.retries += round->retries;
    average->report.sent_bytes += round->sent_bytes;
    average->report.received_bytes += round->received_bytes;
    average->report.exchange_ms +=
        hivei_average_lap_ms(average, committed ? round->whole_at : round->node->clock.now);
    average->setback = round->error;
    if (committed) {
        hivei_averager_committed(averager);
    } else if (outcome == HIVEI_ROUND_DISSOLVED && average->rematches++ < HIVEI_MAX_REMATCHES) {
        hivei_round_close(round);
        hivei_averager_look(averager);
    } else {
        hivei_op_fail(&average->op, &average->setback);
    }
}

static void hivei_averager_lost(hivei_round *round, const hive_id *id) {
    hivei_match_lose(&HIVEI_OWNER(round, hive_averager, round)->match, id);
}

static void hivei_averager_seated(hivei_match *match, hivei_plan *plan) {
    hive_averager *averager = HIVEI_OWNER(match, hive_averager, match);
    hive_node *node = averager->node;
    hivei_average *average = averager->current;
    hivei_round *round = &averager->round;
    hivei_timer_stop(&averager->match_timer);
    average->report.match_ms += hivei_average_lap_ms(average, node->clock.now);
    round->node = node;
    round->layout = &average->layout;
    round->pool = &averager->pool;
    round->progress = &average->op.progress;
    round->plan = *plan;
    round->ended = hivei_averager_round_ended;
    round->lost = hivei_averager_lost;
    hivei_round_begin(round);
    // Now, because nothing may fail after the commit.
    hivei_release(&node->allocator, average->members);
    average->members = HIVEI_NEW(&node->allocator, hive_member, round->plan.count);
    if (!average->members) {
        hivei_op_fail_memory(&average->op);
    }
}

static void hivei_averager_match_failed(hivei_match *match, const hive_error *error) {
    hivei_op_fail(&HIVEI_OWNER(match, hive_averager, match)->current->op, error);
}

static void hivei_averager_take_next(hivei_task *task) {
    hive_averager *averager = HIVEI_OWNER(task, hive_averager, task);
    hivei_average *average = HIVEI_FIRST(&averager->queue, hivei_average, item);
    if (averager->current || !average || !average->started) {
        return;
    }
    averager->current = average;
    average->phase_began_at = averager->node->clock.now;
    if (averager->role != HIVE_ROLE_AUX && (!hivei_averager_stage(averager, &average->layout) ||
                                            !hivei_averager_feed_back(averager, average))) {
        hivei_op_fail_memory(&average->op);
        return;
    }
    averager->bits_were_set = false;
    hivei_match_set_bits(&averager->match, hivei_bytes_of_text(averager->bits));
    hivei_averager_look(averager);
}

// -- The op --

static void hivei_average_start(hive_op *op) {
    hivei_average *average = (hivei_average *)op;
    average->started = true;
    hivei_defer(op->node, &average->averager->task, hivei_averager_take_next);
}

static void hivei_average_stop(hive_op *op) {
    hivei_average *average = (hivei_average *)op;
    hive_averager *averager = average->averager;
    hivei_timer_stop(&average->deadline);
    if (!averager) {
        return;
    }
    average->averager = NULL;
    hivei_list_remove(&average->item);
    averager->queued--;
    if (averager->current == average) {
        averager->current = NULL;
        hivei_timer_stop(&averager->match_timer);
        hivei_task_cancel(&averager->commit);
        hivei_round_close(&averager->round);
        hivei_match_rest(&averager->match, HIVEI_MATCH_IDLE);
    }
    if (averager->queued > 0) {
        hivei_defer(op->node, &averager->task, hivei_averager_take_next);
    }
}

static void hivei_average_destroy(hive_op *op) {
    hivei_average *average = (hivei_average *)op;
    const hive_allocator *allocator = &op->node->allocator;
    hivei_layout_free(allocator, &average->layout);
    hivei_buffer_free(allocator, &average->gather);
    hivei_plan_free(allocator, &average->plan);
    hivei_release(allocator, average->members);
}

static const hivei_op_kind hivei_average_kind = {sizeof(hivei_average), hivei_average_start,
                                                 hivei_average_stop, hivei_average_destroy};

static void hivei_average_expired(hivei_timer *timer) {
    hivei_average *average = HIVEI_OWNER(timer, hivei_average, deadline);
    hive_averager *averager = average->averager;
    hive_op *op = &average->op;
    if (!op->node->joined) {
        hivei_op_fail(op, &op->node->join_error);
    } else if (averager->current != average) {
        hivei_op_end(op, HIVE_E_TIMEOUT, "timeout_ms passed while earlier ops were running");
    } else if (averager->match.state == HIVEI_MATCH_LOOKING) {
        hivei_averager_explain(averager, HIVE_E_TIMEOUT);
    } else {
        hivei_op_end(op, HIVE_E_TIMEOUT, "timeout_ms passed in a round, at %llu of %llu bytes",
                     (unsigned long long)op->progress.done_bytes,
                     (unsigned long long)op->progress.total_bytes);
    }
}

static hive_status hivei_average_take_options(hivei_average *average, double weight,
                                              const hive_round_options *options,
                                              hive_error *error) {
    hive_bytes gather = options ? options->gather : hivei_bytes(NULL, 0);
    if (!hivei_is_finite(weight) || weight < 0) {
        return hivei_fail(error, HIVE_E_INVALID, "the weight must be finite and not negative");
    }
    if (gather.size > HIVE_MAX_GATHER_BYTES) {
        return hivei_fail(error, HIVE_E_LIMIT, "`gather` has %zu bytes; the limit is %d",
                          gather.size, HIVE_MAX_GATHER_BYTES);
    }
    if (gather.size > 0 && (!gather.data || !hivei_is_one_value(gather))) {
        return hivei_fail(error, HIVE_E_INVALID,
                          "`gather` is not exactly one msgpack value; build it with a hive_writer");
    }
    average->weight = weight;
    average->tag = options ? options->tag : 0;
    if (gather.size > 0 && !hivei_buffer_append(&average->op.node->allocator, &average->gather,
                                                gather.data, gather.size)) {
        return hivei_fail_memory(error);
    }
    return HIVE_OK;
}

static void hivei_averager_enqueue(hive_averager *averager, hivei_average *average) {
    hive_node *node = averager->node;
    if (averager->queued == HIVEI_MAX_QUEUED_OPS) {
        hivei_op_end(&average->op, HIVE_E_LIMIT, "the averager is at its limit of %d pending ops",
                     HIVEI_MAX_QUEUED_OPS);
    } else if (!node->closed) {
        average->averager = averager;
        average->op.brisk = average->layout.wire_size <= HIVEI_LEAST_SHARE;
        averager->queued++;
        hivei_list_append(&averager->queue, &average->item);
        if (averager->timeout > 0) {
            hivei_timer_start(&node->clock, &average->deadline, averager->timeout,
                              hivei_average_expired);
        }
    }
    hivei_op_begin(&average->op);
}

hive_op *hive_average(hive_averager *averager, const hive_tensor *tensors, size_t tensor_count,
                      double weight, const hive_round_options *options) {
    hive_node *node = averager->node;
    hivei_enter(node);
    hivei_average *average = (hivei_average *)hivei_op_new(node, &hivei_average_kind);
    hive_error error;
    if (average && hivei_average_take_options(average, weight, options, &error) == HIVE_OK &&
        hivei_layout_describe(&node->allocator, &average->layout, tensors, tensor_count, &error) ==
            HIVE_OK &&
        hivei_layout_check_floats(&average->layout, &error) == HIVE_OK) {
        hivei_averager_enqueue(averager, average);
    } else if (average) {
        hivei_op_fail(&average->op, &error);
    }
    hivei_leave(node);
    return (hive_op *)average;
}

const hive_round *hive_op_round(const hive_op *op) {
    bool has_round = hive_op_status(op) == HIVE_OK && op->kind == &hivei_average_kind;
    return has_round ? &((const hivei_average *)op)->report : NULL;
}

// -- Opening and closing --

static hive_status hivei_averager_check_name(const char *what, hive_bytes name, hive_error *error) {
    if (name.size == 0 || memchr(name.data, '#', name.size) || hivei_run_of(name).size == 0) {
        return hivei_fail(error, HIVE_E_INVALID,
                          "%s must not be empty, begin with '/' or hold a '#'", what);
    }
    if (name.size > HIVEI_MAX_AVERAGER_NAME) {
        return hivei_fail(error, HIVE_E_LIMIT, "%s has %zu bytes; the limit is %d", what, name.size,
                          HIVEI_MAX_AVERAGER_NAME);
    }
    return HIVE_OK;
}

static hive_status hivei_averager_check_bits(hive_bytes bits, hive_error *error) {
    for (size_t i = 0; i < bits.size; i++) {
        if (i == HIVE_MAX_GROUP_BITS || (bits.data[i] != '0' && bits.data[i] != '1')) {
            return hivei_fail(error, HIVE_E_INVALID, "group bits are up to %d of '0' and '1'",
                              HIVE_MAX_GROUP_BITS);
        }
    }
    return HIVE_OK;
}

static const char *hivei_averager_config_problem(const hive_averager_config *config) {
    if (config->group_size < 0 || config->group_size > HIVE_MAX_GROUP_SIZE ||
        config->min_group_size < 0 || config->min_group_size > HIVE_MAX_GROUP_SIZE) {
        return "group_size and min_group_size go from 0 to 256";
    }
    if (config->group_size > 0 && config->min_group_size > config->group_size) {
        return "min_group_size is above group_size";
    }
    if (config->timeout_ms < 0 || config->window_ms < 0 || config->match_timeout_ms < 0 ||
        config->stall_timeout_ms < 0) {
        return "a timeout or the window is negative";
    }
    if ((unsigned)config->role > HIVE_ROLE_AUX) {
        return "the role is unknown";
    }
    bool valid_bandwidth = hivei_is_finite(config->bandwidth_mbps) && config->bandwidth_mbps >= 0;
    return valid_bandwidth ? NULL : "bandwidth_mbps must be finite and not negative";
}

static hive_status hivei_averager_check(hive_node *node, const hive_averager_config *config,
                                        hive_error *error) {
    hive_bytes name = hivei_trim(hivei_bytes_of_text(config->name));
    const char *problem = hivei_averager_config_problem(config);
    if (problem) {
        return hivei_fail(error, HIVE_E_INVALID, "%s", problem);
    }
    size_t count = 0;
    HIVEI_EACH (other, &node->averagers, hive_averager, item) {
        if (hivei_bytes_equal(name, hivei_bytes(other->match.key, other->match.name_size))) {
            return hivei_fail(error, HIVE_E_INVALID, "this node already has an averager \"%s\"",
                              config->name);
        }
        count++;
    }
    if (count == HIVEI_MAX_AVERAGERS) {
        return hivei_fail(error, HIVE_E_LIMIT, "this node is at its limit of %d averagers",
                          HIVEI_MAX_AVERAGERS);
    }
    if (node->matches->adopt) {
        return hivei_fail(error, HIVE_E_INVALID, "a node that assists can't average; open another");
    }
    hive_status status = hivei_averager_check_name("an averager's name", name, error);
    return status != HIVE_OK ? status
                             : hivei_averager_check_bits(
                                   hivei_trim(hivei_bytes_of_text(config->group_bits)), error);
}

static void hivei_averager_take_bits(hive_averager *averager, hive_bytes bits) {
    hivei_copy(averager->bits, bits.data, bits.size);
    averager->bits[bits.size] = '\0';
    averager->bit_count = bits.size;
    averager->bits_were_set = true;
}

static int64_t hivei_milliseconds_or(int milliseconds, int otherwise) {
    return (milliseconds ? milliseconds : otherwise) * HIVEI_MILLISECOND;
}

static void hivei_averager_configure(hive_averager *averager, const hive_averager_config *config) {
    hivei_group_terms *terms = &averager->terms;
    int least = config->group_size == 1 ? 1 : 2;
    terms->group_size = (size_t)config->group_size;
    terms->least_members = (size_t)(config->min_group_size ? config->min_group_size : least);
    terms->window = hivei_milliseconds_or(config->window_ms, HIVEI_DEFAULT_WINDOW_MS);
    terms->stall_timeout =
        hivei_milliseconds_or(config->stall_timeout_ms, HIVEI_DEFAULT_STALL_TIMEOUT_MS);
    averager->timeout = config->timeout_ms * HIVEI_MILLISECOND;
    averager->match_timeout = hivei_milliseconds_or(
        config->match_timeout_ms, config->timeout_ms ? 0 : HIVEI_DEFAULT_MATCH_TIMEOUT_MS);
    // A short timeout must leave time for the round that the window ends in.
    int64_t limit = averager->match_timeout ? averager->match_timeout : averager->timeout;
    if (!config->window_ms) {
        terms->window = HIVEI_MIN(terms->window, limit / 2);
    }
    averager->role = config->role;
    averager->error_feedback = config->error_feedback;
    averager->measures = !(config->bandwidth_mbps > 0);
    double declared = HIVEI_MIN(config->bandwidth_mbps, 4e6) * 1000;
    averager->bandwidth =
        averager->measures ? HIVEI_BANDWIDTH_UNKNOWN : (uint32_t)HIVEI_MAX(declared, 1);
    hivei_averager_take_bits(averager, hivei_trim(hivei_bytes_of_text(config->group_bits)));
}

static hive_averager *hivei_averager_open(hive_node *node, const hive_averager_config *config,
                                          hive_error *error) {
    if (hivei_averager_check(node, config, error) != HIVE_OK) {
        return NULL;
    }
    hive_averager *averager = HIVEI_NEW(&node->allocator, hive_averager, 1);
    if (!averager) {
        hivei_fail_memory(error);
        return NULL;
    }
    averager->node = node;
    node->handles++;
    hivei_list_append(&node->averagers, &averager->item);
    hivei_averager_configure(averager, config);
    averager->match.seated = hivei_averager_seated;
    averager->match.failed = hivei_averager_match_failed;
    hivei_match_open(node, &averager->match, hivei_trim(hivei_bytes_of_text(config->name)),
                     hivei_bytes_of_text(averager->bits));
    hivei_fail(error, HIVE_OK, "ok");
    return averager;
}

hive_averager *hive_averager_open(hive_node *node, const hive_averager_config *config,
                                  hive_error *error) {
    if (!node || !config) {
        hivei_fail(error, HIVE_E_INVALID, "an averager needs a node and a config");
        return NULL;
    }
    hivei_enter(node);
    hive_averager *averager = hivei_averager_open(node, config, error);
    hivei_leave(node);
    return averager;
}

// Gives up everything but the handle.
static void hivei_averager_shut(hive_averager *averager) {
    const hive_allocator *allocator = &averager->node->allocator;
    HIVEI_EACH (average, &averager->queue, hivei_average, item) {
        hivei_op_abandon(&average->op, HIVE_E_CLOSED, "the averager was closed");
    }
    hivei_match_close(&averager->match);
    hivei_task_cancel(&averager->task);
    hivei_pool_free(allocator, &averager->pool);
    hivei_buffer_free(allocator, &averager->staging);
    HIVEI_EACH (residual, &averager->residuals, hivei_residual, item) {
        hivei_residual_free(averager, residual);
    }
    hivei_list_remove(&averager->item);
}

static void hivei_averagers_close(hive_node *node) {
    HIVEI_EACH (averager, &node->averagers, hive_averager, item) {
        hivei_averager_shut(averager);
    }
}

void hive_averager_close(hive_averager *averager) {
    if (averager) {
        hive_node *node = averager->node;
        hivei_enter(node);
        if (!node->closed) {
            hivei_averager_shut(averager);
        }
        hivei_release(&node->allocator, averager);
        node->handles--;
        hivei_op_flush_stopped(node, !node->closed);
        hivei_leave_handle(node);
    }
}

hive_status hive_averager_set_bits(hive_averager *averager, const char *bits, hive_error *error) {
    hive_bytes trimmed = hivei_trim(hivei_bytes_of_text(bits));
    hive_status status = hivei_averager_check_bits(trimmed, error);
    if (status == HIVE_OK) {
        hivei_lock(averager->node);
        hivei_averager_take_bits(averager, trimmed);
        hivei_unlock(averager->node);
    }
    return status;
}

void hive_averager_bits(const hive_averager *averager, char bits[HIVE_MAX_GROUP_BITS + 1]) {
    hivei_lock(averager->node);
    memcpy(bits, averager->bits, sizeof averager->bits);
    hivei_unlock(averager->node);
}

// >>assist: leads and reduces for every averager of a run, with no tensors of its own
//
// An assistant announces itself under the run. The first ticket for a group key opens a post there:
// a match that always leads, learns the layout from the members, and sits in each group it deals.

#define HIVEI_POST_IDLE_TIMEOUT (600 * HIVEI_SECOND)

enum {
    HIVEI_MAX_ASSISTED_RUNS = 64,
    HIVEI_MAX_POSTS = 1024,
    HIVEI_MAX_ASSISTED_ROUNDS = 1024
};

typedef struct {
    hivei_list item;
    hivei_presence *presence;
    size_t size;
    char name[HIVEI_MAX_AVERAGER_NAME];
} hivei_assisted_run;

typedef struct hivei_assistant {
    hivei_list runs;
    size_t run_count;
    hivei_list posts; // the one unused longest comes first
    size_t post_count;
    hivei_list rounds;
    size_t round_count;
} hivei_assistant;

typedef struct {
    hivei_list item;
    hivei_match match;
    hivei_timer idle;
} hivei_post;

typedef struct {
    hivei_list item;
    hivei_round round;
    hivei_layout layout;
    hivei_pool pool;
    hive_op_bytes progress;
} hivei_assisted_round;

static void hivei_assisted_round_free(hivei_assisted_round *assisted) {
    hive_node *node = assisted->round.node;
    node->assistant->round_count--;
    hivei_list_remove(&assisted->item);
    hivei_round_close(&assisted->round);
    hivei_layout_free(&node->allocator, &assisted->layout);
    hivei_pool_free(&node->allocator, &assisted->pool);
    hivei_release(&node->allocator, assisted);
}

static void hivei_assisted_round_ended(hivei_round *round, hivei_round_outcome outcome) {
    if (outcome != HIVEI_ROUND_COMMITTED) {
        hivei_log(round->node, HIVE_LOG_INFO, "an assisted round ended: %s", round->error.message);
    }
    hivei_assisted_round_free(HIVEI_OWNER(round, hivei_assisted_round, round));
}

static void hivei_post_free(hivei_post *post) {
    hive_node *node = post->match.node;
    node->assistant->post_count--;
    hivei_list_remove(&post->item);
    hivei_timer_stop(&post->idle);
    hivei_match_close(&post->match);
    hivei_release(&node->allocator, post);
}

static void hivei_post_expired(hivei_timer *timer) {
    hivei_post_free(HIVEI_OWNER(timer, hivei_post, idle));
}

static void hivei_post_touch(hivei_post *post) {
    hive_node *node = post->match.node;
    hivei_list_append(&node->assistant->posts, &post->item);
    hivei_timer_start(&node->clock, &post->idle, HIVEI_POST_IDLE_TIMEOUT, hivei_post_expired);
}

// If there is no room, the members find the assistant absent, and look again.
static void hivei_post_seated(hivei_match *match, hivei_plan *plan) {
    hive_node *node = match->node;
    hivei_post_touch(HIVEI_OWNER(match, hivei_post, match));
    match->desk.roster.search_began_at = node->clock.now;
    hivei_assisted_round *assisted = node->assistant->round_count < HIVEI_MAX_ASSISTED_ROUNDS
                                         ? HIVEI_NEW(&node->allocator, hivei_assisted_round, 1)
                                         : NULL;
    if (!assisted) {
        hivei_plan_free(&node->allocator, plan);
        return;
    }
    hivei_list_append(&node->assistant->rounds, &assisted->item);
    node->assistant->round_count++;
    hivei_round *round = &assisted->round;
    round->node = node;
    round->layout = &assisted->layout;
    round->pool = &assisted->pool;
    round->progress = &assisted->progress;
    round->plan = *plan;
    round->ended = hivei_assisted_round_ended;
    if (hivei_layout_parse(&node->allocator, &assisted->layout,
                           hivei_buffer_bytes(&match->desk.layout.encoded), NULL) == HIVE_OK) {
        hivei_round_begin(round);
    } else {
        hivei_assisted_round_free(assisted);
    }
}

static bool hivei_assists(const hive_node *node, hive_bytes name) {
    HIVEI_EACH (run, &node->assistant->runs, hivei_assisted_run, item) {
        if (hivei_bytes_equal(hivei_run_of(name), hivei_bytes(run->name, run->size))) {
            return true;
        }
    }
    return false;
}

static hivei_match *hivei_post_open(hive_node *node, hive_bytes key) {
    const uint8_t *mark = key.size ? (const uint8_t *)memchr(key.data, '#', key.size) : NULL;
    if (!mark || memchr(key.data, '\0', key.size) || node->client) {
        return NULL;
    }
    hive_bytes name = hivei_bytes(key.data, (size_t)(mark - key.data));
    hive_bytes bits = hivei_bytes(mark + 1, key.size - name.size - 1);
    if (!hivei_assists(node, name) || hivei_averager_check_name("", name, NULL) != HIVE_OK ||
        hivei_averager_check_bits(bits, NULL) != HIVE_OK) {
        return NULL;
    }
    if (node->assistant->post_count == HIVEI_MAX_POSTS) {
        hivei_post_free(HIVEI_FIRST(&node->assistant->posts, hivei_post, item));
    }
    hivei_post *post = HIVEI_NEW(&node->allocator, hivei_post, 1);
    if (!post) {
        return NULL;
    }
    hivei_match *match = &post->match;
    match->seated = hivei_post_seated;
    hivei_match_open(node, match, name, bits);
    match->seat.contact.id = node->identity.id;
    match->seat.contact.address = node->address;
    match->seat.role = HIVEI_ROLE_ASSISTANT;
    match->seat.bandwidth = HIVEI_BANDWIDTH_UNKNOWN;
    match->standing.can_lead = true;
    match->desk.assistant = &match->seat;
    match->desk.generation = HIVEI_ASSISTANT_GENERATION;
    hivei_match_publish(match, true);
    node->assistant->post_count++;
    hivei_post_touch(post);
    return match;
}

static hive_status hivei_assist_check(const hive_node *node, hive_bytes run, hive_error *error) {
    if (node->client) {
        return hivei_fail(error, HIVE_E_INVALID, "a client can't assist: nobody can dial it");
    }
    if (hivei_list_linked(&node->averagers)) {
        return hivei_fail(error, HIVE_E_INVALID, "a node that averages can't assist; open another");
    }
    if (node->assistant && node->assistant->run_count == HIVEI_MAX_ASSISTED_RUNS) {
        return hivei_fail(error, HIVE_E_LIMIT, "this node is at its limit of %d assisted runs",
                          HIVEI_MAX_ASSISTED_RUNS);
    }
    return hivei_averager_check_name("a run's name", run, error);
}

static hive_status hivei_assist(hive_node *node, hive_bytes name, hive_error *error) {
    hive_status status = hivei_assist_check(node, name, error);
    if (status != HIVE_OK || (node->assistant && hivei_assists(node, name))) {
        return status;
    }
    name = hivei_run_of(name);
    if (!node->assistant) {
        node->assistant = HIVEI_NEW(&node->allocator, hivei_assistant, 1);
    }
    char key[HIVEI_GROUP_KEY_BYTES];
    hivei_assisted_run *run = HIVEI_NEW(&node->allocator, hivei_assisted_run, 1);
    if (run && node->assistant) {
        run->presence = hivei_presence_open(node, hivei_assistants_key(key, name));
    }
    if (!run || !run->presence) {
        hivei_release(&node->allocator, run);
        return hivei_fail_memory(error);
    }
    run->size = name.size;
    memcpy(run->name, name.data, name.size);
    hivei_list_append(&node->assistant->runs, &run->item);
    node->assistant->run_count++;
    node->matches->adopt = hivei_post_open;
    uint8_t buffer[HIVEI_STANDING_BYTES];
    hive_writer writer = hive_writer_make(buffer, sizeof buffer);
    hivei_standing standing = {HIVEI_ASSISTANT_GENERATION, hivei_random64(node) | 1, 0, true};
    hivei_standing_write(&writer, &standing);
    hivei_presence_set(run->presence, true, hivei_written(&writer));
    return HIVE_OK;
}

hive_status hive_assist(hive_node *node, const char *run, hive_error *error) {
    hivei_enter(node);
    hive_status status = hivei_assist(node, hivei_trim(hivei_bytes_of_text(run)), error);
    hivei_leave(node);
    return status;
}

static void hivei_assistant_close(hive_node *node) {
    hivei_assistant *assistant = node->assistant;
    if (!assistant) {
        return;
    }
    HIVEI_EACH (assisted, &assistant->rounds, hivei_assisted_round, item) {
        hivei_assisted_round_free(assisted);
    }
    HIVEI_EACH (post, &assistant->posts, hivei_post, item) {
        hivei_post_free(post);
    }
    HIVEI_EACH (run, &assistant->runs, hivei_assisted_run, item) {
        hivei_presence_close(run->presence);
        hivei_release(&node->allocator, run);
    }
    hivei_release(&node->allocator, assistant);
}

// >>progress: the record that each trainer keeps under its run, and the totals of them all

#define HIVEI_MAX_COUNT ((uint64_t)1 << 48) // of steps, and of the samples in one

enum {
    HIVEI_PROGRESS_KEY_BYTES = HIVE_MAX_RUN_BYTES + 16,
    // Records are written at different times, so in a fast run their steps differ, but not by more.
    HIVEI_PROGRESS_SPREAD = 10000
};

typedef struct {
    hive_peer_progress peer;
    uint64_t target;
    hivei_address address;
} hivei_progress_record;

static hive_status hivei_run_check(hive_bytes run, hive_error *error) {
    if (run.size > HIVE_MAX_RUN_BYTES) {
        return hivei_fail(error, HIVE_E_LIMIT, "a run's name has %zu bytes; the limit is %d",
                          run.size, HIVE_MAX_RUN_BYTES);
    }
    return hivei_averager_check_name("a run's name", run, error);
}

static hive_bytes hivei_progress_key(char key[HIVEI_PROGRESS_KEY_BYTES], hive_bytes run) {
    snprintf(key, HIVEI_PROGRESS_KEY_BYTES, "%.*s_progress", (int)run.size, (const char *)run.data);
    return hivei_bytes_of_text(key);
}

static hivei_schema hivei_progress_schema(void) {
    static const hive_field fields[] = {
        {"peer_id", HIVE_FIELD_BINARY, false, sizeof(hive_id), sizeof(hive_id)},
        {"epoch", HIVE_FIELD_INTEGER, false, 0, (double)HIVEI_MAX_COUNT},
        {"samples_accumulated", HIVE_FIELD_INTEGER, false, 0, (double)HIVEI_MAX_COUNT},
        {"samples_per_second", HIVE_FIELD_NUMBER, false, 0, (double)HIVEI_MAX_COUNT},
        {"time", HIVE_FIELD_NUMBER, false, 0, 0},
        {"client_mode", HIVE_FIELD_BOOL, false, 0, 0},
        {"target_batch_size", HIVE_FIELD_INTEGER, true, 0, (double)HIVEI_MAX_COUNT}};
    hivei_schema schema = HIVEI_ZERO;
    schema.fields = fields;
    schema.count = HIVEI_COUNT(fields);
    return schema;
}

// -- Writing --

// Declares the schema too, for the user's own puts and gets. NULL on failure.
static hivei_presence *hivei_progress_open(hive_node *node, hive_bytes run, hive_error *error) {
    char text[HIVEI_PROGRESS_KEY_BYTES];
    hive_bytes key = hivei_progress_key(text, run);
    hivei_schema schema = hivei_progress_schema();
    if (hivei_schema_declare(node, key, schema.fields, schema.count, error) != HIVE_OK) {
        return NULL;
    }
    hivei_presence *presence = hivei_presence_open(node, key);
    if (!presence) {
        hivei_fail_memory(error);
        return NULL;
    }
    presence->bare = true;
    return presence;
}

static void hivei_progress_publish(hivei_presence *presence, uint64_t step, uint64_t samples,
                                   double samples_per_second, uint64_t target) {
    hive_node *node = presence->node;
    hivei_address address = node->address;
    address.port = node->client ? 0 : address.port;
    uint8_t buffer[HIVE_MAX_ANNOUNCEMENT_BYTES];
    hive_writer writer = hive_writer_make(buffer, sizeof buffer);
    hive_write_map(&writer, 8);
    hive_write_text(&writer, "peer_id");
    hive_write_binary(&writer, &node->identity.id, sizeof node->identity.id);
    hive_write_text(&writer, "epoch");
    hive_write_uint(&writer, step);
    hive_write_text(&writer, "samples_accumulated");
    hive_write_uint(&writer, HIVEI_MIN(samples, HIVEI_MAX_COUNT));
    hive_write_text(&writer, "samples_per_second");
    hive_write_double(&writer, HIVEI_MIN(samples_per_second, (double)HIVEI_MAX_COUNT));
    hive_write_text(&writer, "time");
    hive_write_double(&writer, (double)node->io->wall_clock(node->io) / (double)HIVEI_SECOND);
    hive_write_text(&writer, "client_mode");
    hive_write_bool(&writer, node->client);
    hive_write_text(&writer, "target_batch_size");
    hive_write_uint(&writer, HIVEI_MIN(target, HIVEI_MAX_COUNT));
    hive_write_text(&writer, "address");
    hivei_write_address(&writer, &address);
    hivei_presence_set(presence, true, hivei_written(&writer));
}

// -- Reading --

static void hivei_progress_read_field(hive_bytes name, hive_bytes value,
                                      hivei_progress_record *out) {
    hive_reader reader = hive_reader_make(value.data, value.size);
    if (hivei_bytes_equal(name, hivei_bytes_of_text("epoch"))) {
        out->peer.step = hive_read_uint(&reader);
    } else if (hivei_bytes_equal(name, hivei_bytes_of_text("samples_accumulated"))) {
        out->peer.samples = hive_read_uint(&reader);
    } else if (hivei_bytes_equal(name, hivei_bytes_of_text("samples_per_second"))) {
        out->peer.samples_per_second = hive_read_double(&reader);
    } else if (hivei_bytes_equal(name, hivei_bytes_of_text("client_mode"))) {
        out->peer.client = hive_read_bool(&reader);
    } else if (hivei_bytes_equal(name, hivei_bytes_of_text("target_batch_size"))) {
        out->target = hive_read_uint(&reader);
    } else if (hivei_bytes_equal(name, hivei_bytes_of_text("address"))) {
        hivei_read_address(&reader, &out->address);
    }
}

static bool hivei_progress_read(const hive_record *record, hivei_progress_record *out) {
    hivei_schema schema = hivei_progress_schema();
    if (!record->owned || hivei_schema_check(&schema, record->value, NULL) != HIVE_OK) {
        return false;
    }
    hive_reader reader = hive_reader_make(record->value.data, record->value.size);
    for (size_t pairs = hive_read_map(&reader); pairs > 0; pairs--) {
        hive_reader key = reader;
        hive_read_raw(&reader);
        hive_bytes value = hive_read_raw(&reader);
        hivei_progress_read_field(hive_read_string(&key), value, out);
    }
    out->peer.id = record->writer;
    out->peer.age_ms = HIVEI_MAX(HIVEI_PRESENCE_LIFETIME_MS - record->time_left_ms, 0);
    if (!hivei_address_is_dialable(&out->address)) {
        out->address.port = 0;
    }
    return true;
}

// -- The totals --

typedef struct {
    hive_op op;
    hive_op *get;
    hivei_progress_record *records; // totals.peer_count of them
    hive_peer_progress *peers;
    hive_run_progress totals;
} hivei_progress;

// Those who train come first, and then the lower steps.
static int hivei_progress_order(const void *left, const void *right) {
    const hive_peer_progress *first = &((const hivei_progress_record *)left)->peer;
    const hive_peer_progress *second = &((const hivei_progress_record *)right)->peer;
    int idle = (second->samples_per_second > 0) - (first->samples_per_second > 0);
    return idle ? idle : (first->step > second->step) - (first->step < second->step);
}

// The lower median. Sorts the records, of which there is at least one.
static const hivei_progress_record *hivei_progress_median(hivei_progress_record *records,
                                                          size_t count) {
    qsort(records, count, sizeof *records, hivei_progress_order);
    size_t training = 0;
    while (training < count && records[training].peer.samples_per_second > 0) {
        training++;
    }
    return &records[((training ? training : count) - 1) / 2];
}

static void hivei_progress_add_up(hivei_progress *progress) {
    hive_run_progress *totals = &progress->totals;
    const hivei_progress_record *median =
        hivei_progress_median(progress->records, totals->peer_count);
    totals->step = median->peer.step;
    totals->target_batch_size = median->target;
    double since = 0; // the samples that have come since the records were written
    for (size_t i = 0; i < totals->peer_count; i++) {
        const hive_peer_progress *peer = &totals->peers[i];
        uint64_t gap = HIVEI_MAX(peer->step, totals->step) - HIVEI_MIN(peer->step, totals->step);
        totals->samples_per_second += gap <= HIVEI_PROGRESS_SPREAD ? peer->samples_per_second : 0;
        totals->samples += gap == 0 ? peer->samples : 0;
        since += gap == 0 ? peer->samples_per_second * (double)peer->age_ms / 1000 : 0;
    }
    if (totals->target_batch_size > 0 && totals->samples_per_second > 1e-9) {
        double missing = (double)totals->target_batch_size - (double)totals->samples - since;
        totals->next_step_ms = 1000 * HIVEI_MAX(missing, 0) / totals->samples_per_second;
    }
}

static void hivei_progress_got(hive_op *get) {
    hivei_progress *progress = (hivei_progress *)get->user;
    hive_run_progress *totals = &progress->totals;
    if (get->outcome.status != HIVE_OK) {
        hivei_op_fail(&progress->op, &get->outcome);
        return;
    }
    const hivei_get_item *item = ((const hivei_get *)get)->items;
    progress->records = HIVEI_NEW(&get->node->allocator, hivei_progress_record, item->count);
    progress->peers = HIVEI_NEW(&get->node->allocator, hive_peer_progress, item->count);
    if (!progress->records || !progress->peers) {
        hivei_op_fail_memory(&progress->op);
        return;
    }
    for (size_t i = 0; i < item->count; i++) {
        hivei_progress_record *record = &progress->records[totals->peer_count];
        if (hivei_progress_read(&item->records[i], record)) {
            progress->peers[totals->peer_count++] = record->peer;
        }
    }
    totals->peers = progress->peers;
    totals->next_step_ms = -1;
    if (totals->peer_count > 0) {
        hivei_progress_add_up(progress);
    }
    hivei_op_succeed(&progress->op);
}

// -- The op --

static void hivei_progress_stop(hive_op *op) {
    hivei_progress *progress = (hivei_progress *)op;
    hivei_op_free(progress->get);
    progress->get = NULL;
}

static void hivei_progress_destroy(hive_op *op) {
    hivei_progress *progress = (hivei_progress *)op;
    hivei_release(&op->node->allocator, progress->records);
    hivei_release(&op->node->allocator, progress->peers);
}

static const hivei_op_kind hivei_progress_kind = {sizeof(hivei_progress), NULL, hivei_progress_stop,
                                                  hivei_progress_destroy};

// NULL if memory is out.
static hive_op *hivei_progress_start(hive_node *node, hive_bytes run) {
    hivei_progress *progress = (hivei_progress *)hivei_op_new(node, &hivei_progress_kind);
    if (!progress) {
        return NULL;
    }
    hive_error error;
    if (hivei_run_check(run, &error) != HIVE_OK) {
        hivei_op_fail(&progress->op, &error);
        return &progress->op;
    }
    char text[HIVEI_PROGRESS_KEY_BYTES];
    hive_bytes key = hivei_progress_key(text, run);
    hivei_get *get = hivei_get_new(node, &key, 1);
    if (!get) {
        hivei_op_fail_memory(&progress->op);
        return &progress->op;
    }
    get->batch.internal = true;
    hivei_get_add(get, key);
    progress->get = hivei_op_then(hivei_batch_launch(&get->batch), hivei_progress_got, progress);
    return &progress->op;
}

// -- Public --

hive_op *hive_progress(hive_node *node, const char *run) {
    hivei_enter(node);
    hive_op *op = hivei_progress_start(node, hivei_trim(hivei_bytes_of_text(run)));
    hivei_leave(node);
    return op;
}

const hive_run_progress *hive_op_run_progress(const hive_op *op) {
    bool known = hive_op_status(op) == HIVE_OK && op->kind == &hivei_progress_kind;
    return known ? &((const hivei_progress *)op)->totals : NULL;
}

// >>model: an f32 model as one flat vector, and a sweep over it that spans many polls

enum {
    HIVEI_MAX_RUN_NAME = 200,
    HIVEI_SWEEP_ELEMENTS = 1 << 17, // in one pass
    HIVEI_SWEEP_TENSOR_COST = 32    // in elements, so that many tiny tensors take passes too
};

// Checks the fields that every config of a federation has, and counts the model's elements.
static hive_status hivei_model_check(const char *name, hive_tensors model, hive_codec codec,
                                     size_t *elements, hive_error *error) {
    size_t name_size = hivei_bytes_of_text(name).size;
    if (name_size == 0 || name_size > HIVEI_MAX_RUN_NAME) {
        return hivei_fail(error, HIVE_E_INVALID, "`name` must have from 1 to %d bytes",
                          HIVEI_MAX_RUN_NAME);
    }
    if (!hivei_codec_name(codec)) {
        return hivei_fail(error, HIVE_E_INVALID, "`codec` is unknown");
    }
    hive_status status = hivei_tensors_check(model.tensors, model.count, error);
    uint64_t total = 0;
    for (size_t i = 0; i < model.count && status == HIVE_OK; i++) {
        const hive_tensor *tensor = &model.tensors[i];
        total += tensor->count;
        if (tensor->dtype != HIVE_F32) {
            status = hivei_fail(error, HIVE_E_INVALID, "%s is %s, but a model must be f32",
                                hivei_tensor_label(i, hivei_bytes_of_text(tensor->name)).text,
                                hive_dtype_name(tensor->dtype));
        }
    }
    if (status == HIVE_OK && total == 0) {
        return hivei_fail(error, HIVE_E_INVALID, "`model` is empty");
    }
    if (status == HIVE_OK && total > HIVEI_MIN(HIVEI_MAX_ELEMENTS, SIZE_MAX / sizeof(double))) {
        return hivei_fail(error, HIVE_E_LIMIT, "`model` has too many elements, with %llu",
                          (unsigned long long)total);
    }
    *elements = (size_t)total;
    return status;
}

// A parcel with the model's forms and no values yet. `codec` goes to the tensors that have none.
static bool hivei_model_like(const hive_allocator *allocator, hivei_parcel *parcel,
                             hive_tensors model, hive_codec codec) {
    hive_bundle like = {hivei_bytes(NULL, 0), model.tensors, model.count};
    bool made = hivei_parcel_like(allocator, parcel, &like);
    for (size_t i = 0; made && i < model.count; i++) {
        hive_tensor *tensor = &parcel->tensors[i];
        tensor->codec = tensor->codec == HIVE_CODEC_NONE ? codec : tensor->codec;
    }
    return made;
}

// Copies of the user's descriptors, for the caller to release; or NULL. Their names and shapes are
// those of `like`, which must outlive them.
static hive_tensor *hivei_model_borrow(const hive_allocator *allocator, hive_tensors model,
                                       const hivei_parcel *like) {
    hive_tensor *tensors = HIVEI_NEW(allocator, hive_tensor, model.count);
    for (size_t i = 0; tensors && i < model.count; i++) {
        tensors[i] = like->tensors[i];
        tensors[i].data = model.tensors[i].data;
    }
    return tensors;
}

// Whether a peer's bundle has the model's tensors, in the same order.
static hive_status hivei_model_check_fits(const hive_bundle *model, const hive_bundle *given,
                                          hive_error *error) {
    for (size_t i = 0; i < model->tensor_count; i++) {
        const hive_tensor *tensor = i < given->tensor_count ? &given->tensors[i] : NULL;
        if (hivei_tensor_check_fits(&model->tensors[i], i, tensor, error) != HIVE_OK) {
            return HIVE_E_LAYOUT;
        }
        hive_bytes name = hivei_bytes_of_text(model->tensors[i].name);
        hive_bytes given_name = hivei_bytes_of_text(tensor->name);
        if (name.size > 0 && given_name.size > 0 && !hivei_bytes_equal(name, given_name)) {
            return hivei_fail(error, HIVE_E_LAYOUT, "%s stands where %s should",
                              hivei_tensor_label(i, given_name).text,
                              hivei_tensor_label(i, name).text);
        }
    }
    size_t count = model->tensor_count;
    if (given->tensor_count > count) {
        hive_bytes name = hivei_bytes_of_text(given->tensors[count].name);
        return hivei_fail(error, HIVE_E_LAYOUT, "%s is not in the model",
                          hivei_tensor_label(count, name).text);
    }
    return HIVE_OK;
}

// -- Sweeps --

// Some elements of one tensor.
typedef struct {
    size_t tensor;
    size_t first; // within the tensor
    size_t flat;  // within the model
    size_t count;
} hivei_span;

// Where the span lies in any list of tensors with the model's forms.
static float *hivei_span_in(const hive_tensor *tensors, hivei_span span) {
    return (float *)tensors[span.tensor].data + span.first;
}

typedef struct hivei_sweep hivei_sweep;

// False stops the sweep, and says that a value in the span is not finite.
typedef bool hivei_sweep_visit(hivei_sweep *sweep, hivei_span span);
// `failure` is NULL, or names the tensor at which the sweep stopped. It may start the next sweep.
typedef void hivei_sweep_done(hivei_sweep *sweep, const hive_error *failure);

// Zeroed, it is idle.
struct hivei_sweep {
    hivei_task task;
    hive_node *node;
    const hive_bundle *model;
    hivei_span span;
    hivei_sweep_visit *visit;
    hivei_sweep_done *done;
};

static bool hivei_sweep_running(const hivei_sweep *sweep) {
    return hivei_list_linked(&sweep->task.item);
}

// `done` doesn't run.
static void hivei_sweep_stop(hivei_sweep *sweep) {
    hivei_task_cancel(&sweep->task);
}

// Goes on for about `budget` elements. False if more is left.
static bool hivei_sweep_go(hivei_sweep *sweep, size_t budget) {
    hivei_span *span = &sweep->span;
    while (span->tensor < sweep->model->tensor_count) {
        if (budget == 0) {
            return false;
        }
        const hive_tensor *tensor = &sweep->model->tensors[span->tensor];
        span->count = HIVEI_MIN(tensor->count - span->first, budget);
        if (span->count > 0 && !sweep->visit(sweep, *span)) {
            hive_error failure;
            hivei_fail(&failure, HIVE_E_NOT_FINITE, "%s holds a NaN or an infinity",
                       hivei_tensor_label(span->tensor, hivei_bytes_of_text(tensor->name)).text);
            sweep->done(sweep, &failure);
            return true;
        }
        budget -= HIVEI_MIN(budget, span->count + HIVEI_SWEEP_TENSOR_COST);
        span->flat += span->count;
        span->first += span->count;
        if (span->first == tensor->count) {
            span->tensor++;
            span->first = 0;
        }
    }
    sweep->done(sweep, NULL);
    return true;
}

static void hivei_sweep_slice(hivei_task *task) {
    hivei_sweep *sweep = HIVEI_OWNER(task, hivei_sweep, task);
    if (!hivei_sweep_go(sweep, HIVEI_SWEEP_ELEMENTS)) {
        hivei_task_queue(&sweep->node->slices, task, hivei_sweep_slice);
    }
}

// Visits every element once, in order, and never in here. `model` gives only the forms and names.
static void hivei_sweep_start(hive_node *node, hivei_sweep *sweep, const hive_bundle *model,
                              hivei_sweep_visit *visit, hivei_sweep_done *done) {
    memset(&sweep->span, 0, sizeof sweep->span);
    sweep->node = node;
    sweep->model = model;
    sweep->visit = visit;
    sweep->done = done;
    hivei_task_queue(&node->slices, &sweep->task, hivei_sweep_slice);
}

// Does the rest of a running sweep on the spot, `done` included.
static void hivei_sweep_finish(hivei_sweep *sweep) {
    hivei_sweep_stop(sweep);
    hivei_sweep_go(sweep, SIZE_MAX);
}

// >>node: opens and closes a node

#define HIVEI_JOIN_TIMEOUT (10 * HIVEI_SECOND)

enum {
    HIVEI_MAX_SEEDS = 256,
    HIVEI_MAX_SECRET_BYTES = 65536,
    HIVEI_MAX_ALLOWED_IDS = 1 << 20
};

typedef struct {
    hivei_address addresses[HIVEI_MAX_SEEDS];
    size_t count;
} hivei_seeds;

static hive_status hivei_node_check(const hive_config *config, hive_error *error) {
    if (config->join_timeout_ms < 0) {
        return hivei_fail(error, HIVE_E_INVALID, "join_timeout_ms is negative");
    }
    if (config->simd != HIVE_SIMD_AUTO && !hivei_simd_available(config->simd)) {
        return hivei_fail(error, HIVE_E_INVALID, "this CPU has no %s; leave `simd` at 0",
                          hive_simd_name(config->simd));
    }
    if (config->allowed_id_count > 0 && !config->allowed_ids) {
        return hivei_fail(error, HIVE_E_INVALID, "allowed_id_count is set, but not allowed_ids");
    }
    if (config->allowed_id_count > HIVEI_MAX_ALLOWED_IDS) {
        return hivei_fail(error, HIVE_E_LIMIT, "there are %zu allowed ids; the limit is %d",
                          config->allowed_id_count, HIVEI_MAX_ALLOWED_IDS);
    }
    if (hivei_bytes_of_text(config->secret).size > HIVEI_MAX_SECRET_BYTES) {
        return hivei_fail(error, HIVE_E_LIMIT, "the secret is over the limit of %d bytes",
                          HIVEI_MAX_SECRET_BYTES);
    }
    return HIVE_OK;
}

static hive_status hivei_node_configure(hive_node *node, const hive_config *config,
                                        hive_error *error) {
    node->plaintext = config->plaintext;
    node->client = config->client;
    node->simd = config->simd == HIVE_SIMD_AUTO ? hivei_simd_best() : config->simd;
    node->cpu_features = hivei_cpu_features();
    node->log = config->log;
    node->log_user = config->log_user;
    node->join_timeout =
        config->join_timeout_ms ? config->join_timeout_ms * HIVEI_MILLISECOND : HIVEI_JOIN_TIMEOUT;
    node->clock.now = node->io->now(node->io);
    if (config->allowed_id_count == 0) {
        return HIVE_OK;
    }
    node->allowed_ids = HIVEI_NEW(&node->allocator, hive_id, config->allowed_id_count);
    if (!node->allowed_ids) {
        return hivei_fail_memory(error);
    }
    node->allowed_id_count = config->allowed_id_count;
    memcpy(node->allowed_ids, config->allowed_ids, node->allowed_id_count * sizeof(hive_id));
    qsort(node->allowed_ids, node->allowed_id_count, sizeof(hive_id), hivei_id_compare);
    return HIVE_OK;
}

static hive_status hivei_node_make_keys(hive_node *node, const hive_config *config,
                                        hive_error *error) {
    int failure = node->io->random(node->io, node->random_key, sizeof node->random_key);
    if (failure) {
        return hivei_fail(error, HIVE_E_SYSTEM, "the system gives no randomness: %s",
                          hivei_errno_text(failure).text);
    }
    hive_bytes secret = hivei_trim(hivei_bytes_of_text(config->secret));
    hivei_sha256_labelled(node->swarm_key, "hive swarm key", secret.data, secret.size);
    if (config->identity_file) {
        return hivei_identity_load_or_create(&node->identity, config->identity_file, error);
    }
    uint8_t seed[32];
    hivei_random(node, seed, sizeof seed);
    hive_identity_from_seed(&node->identity, seed);
    hivei_wipe(seed, sizeof seed);
    return HIVE_OK;
}

// The first seed that is not on this machine, or NULL.
static const hivei_address *hivei_node_remote_seed(const hivei_seeds *seeds) {
    for (size_t i = 0; i < seeds->count; i++) {
        if (!hivei_address_is_loopback(&seeds->addresses[i])) {
            return &seeds->addresses[i];
        }
    }
    return NULL;
}

// With no `listen`: an address that can talk to the seeds, and to no more of the world than that.
static const char *hivei_node_default_listen(const hivei_seeds *seeds) {
    bool remote = hivei_node_remote_seed(seeds) != NULL;
    for (size_t i = 0; i < seeds->count; i++) {
        const hivei_address *seed = &seeds->addresses[i];
        if (remote && !hivei_address_is_ipv4(seed)) {
            return "[::]:0";
        }
        if (!remote && hivei_address_is_ipv4(seed)) {
            return "127.0.0.1:0";
        }
    }
    return remote ? "0.0.0.0:0" : seeds->count > 0 ? "[::1]:0" : "127.0.0.1:0";
}

// Only [::] speaks both IPv4 and IPv6.
static bool hivei_node_can_reach_a_seed(const hivei_address *bound, const hivei_seeds *seeds) {
    bool is_ipv4 = hivei_address_is_ipv4(bound);
    bool reaches = seeds->count == 0 || (!is_ipv4 && hivei_address_is_wildcard(bound));
    for (size_t i = 0; i < seeds->count; i++) {
        reaches |= hivei_address_is_ipv4(&seeds->addresses[i]) == is_ipv4;
    }
    return reaches;
}

static const char *hivei_node_bind_advice(int failure) {
    switch (failure) {
    case EADDRINUSE:
        return "another program has that port: stop it, or pick another port (0 picks a free one)";
    case EADDRNOTAVAIL:
        return "that host is not this machine: listen on 0.0.0.0, and put the host in `announce`";
    case EACCES:
        return "ports under 1024 need privileges";
    default:
        return "check `listen`";
    }
}

static hive_status hivei_node_bind(hive_node *node, const hive_config *config,
                                   const hivei_seeds *seeds, hive_error *error) {
    bool chosen = hivei_trim(hivei_bytes_of_text(config->listen)).size > 0;
    const char *text = chosen ? config->listen : hivei_node_default_listen(seeds);
    hive_status status = hivei_address_resolve(node->io, "listen", text, &node->bound, error);
    if (status != HIVE_OK) {
        return status;
    }
    if (!hivei_node_can_reach_a_seed(&node->bound, seeds)) {
        return hivei_fail(
            error, HIVE_E_INVALID,
            "a node on %s can't reach %s: one is IPv4 and the other IPv6; change `listen`",
            hivei_address_text(&node->bound).text, hivei_address_text(seeds->addresses).text);
    }
    bool has_secret = hivei_trim(hivei_bytes_of_text(config->secret)).size > 0;
    if (!hivei_address_is_loopback(&node->bound) && !has_secret && !config->open_swarm) {
        return hivei_fail(error, HIVE_E_INVALID,
                          "a node on %s can be reached from other machines: set `secret`, or "
                          "`open_swarm` to let anyone join",
                          hivei_address_text(&node->bound).text);
    }
    int failure =
        node->io->listen(node->io, &node->bound, &node->stream_socket, &node->datagram_socket);
    if (failure == ENOMEM) {
        return hivei_fail_memory(error);
    }
    if (failure) {
        return hivei_fail(error, HIVE_E_SYSTEM, "can't listen on %s: %s; %s",
                          hivei_address_text(&node->bound).text, hivei_errno_text(failure).text,
                          hivei_node_bind_advice(failure));
    }
    return HIVE_OK;
}

static hive_status hivei_node_pick_address(hive_node *node, const hive_config *config,
                                           const hivei_seeds *seeds, hive_error *error) {
    node->address = node->bound;
    if (hivei_trim(hivei_bytes_of_text(config->announce)).size > 0) {
        hive_status status =
            hivei_address_resolve(node->io, "announce", config->announce, &node->address, error);
        if (status != HIVE_OK) {
            return status;
        }
        if (hivei_address_is_wildcard(&node->address)) {
            return hivei_fail(error, HIVE_E_INVALID, "`announce` is %s, which nobody can dial",
                              hivei_address_text(&node->address).text);
        }
    } else if (hivei_address_is_wildcard(&node->bound)) {
        int failure = node->io->own_host(node->io, &node->bound, hivei_node_remote_seed(seeds),
                                         &node->address);
        if (failure) {
            return hivei_fail(error, HIVE_E_SYSTEM,
                              "can't tell this machine's address: %s; set `announce`",
                              hivei_errno_text(failure).text);
        }
        node->address.port = 0;
    }
    if (node->address.port == 0) {
        node->address.port = node->bound.port;
    }
    node->address_text = hivei_address_text(&node->address);
    return HIVE_OK;
}

// Each step runs only if those before it succeeded.
static bool hivei_node_start(hive_node *node, const hive_config *config, hive_error *error) {
    hivei_seeds seeds;
    seeds.count = HIVEI_MAX_SEEDS;
    return hivei_node_check(config, error) == HIVE_OK &&
           hivei_node_configure(node, config, error) == HIVE_OK &&
           hivei_address_resolve_list(node->io, "peers", config->peers, seeds.addresses,
                                      &seeds.count, error) == HIVE_OK &&
           hivei_node_bind(node, config, &seeds, error) == HIVE_OK &&
           hivei_node_pick_address(node, config, &seeds, error) == HIVE_OK &&
           hivei_node_make_keys(node, config, error) == HIVE_OK &&
           hivei_channels_open(node, hivei_call_serve, error) == HIVE_OK &&
           hivei_dht_open(node, config, seeds.addresses, seeds.count, error) == HIVE_OK &&
           hivei_reach_open(node, error) == HIVE_OK && hivei_matches_open(node, error) == HIVE_OK &&
           (!config->background || hivei_background_start(node, error) == HIVE_OK);
}

// The node owns `io` from here on, even if it fails to open.
static hive_node *hivei_node_open(const hive_config *config, hivei_io *io, hive_error *error) {
    hive_node *node = HIVEI_NEW(&config->allocator, hive_node, 1);
    if (!node) {
        io->destroy(io);
        hivei_fail_memory(error);
        return NULL;
    }
    node->allocator = config->allocator;
    node->io = io;
    node->handles = 1;
    hivei_fail(&node->join_error, HIVE_E_UNREACHABLE, "no peer has answered");
    if (!hivei_node_start(node, config, error)) {
        hive_close(node);
        return NULL;
    }
    hivei_fail(error, HIVE_OK, "ok");
    return node;
}

hive_node *hive_open(const hive_config *config, hive_error *error) {
    hive_config defaults = HIVEI_ZERO;
    config = config ? config : &defaults;
    if (!config->allocator.allocate != !config->allocator.release) {
        hivei_fail(error, HIVE_E_INVALID, "an allocator needs both `allocate` and `release`");
        return NULL;
    }
    hivei_io *io = hivei_backend_open(config->backend, &config->allocator, error);
    return io ? hivei_node_open(config, io, error) : NULL;
}

// Each section's close accepts a node on which it never opened.
static void hivei_node_stop(hive_node *node) {
    node->closed = true;
    while (hivei_list_linked(&node->pending_ops)) {
        hivei_op_abandon(HIVEI_FIRST(&node->pending_ops, hive_op, item), HIVE_E_CLOSED,
                         "the node was closed");
    }
    hivei_closers_run(node);
    hivei_averagers_close(node);
    hivei_assistant_close(node);
    hivei_matches_close(node);
    hivei_presences_close(node);
    hivei_reach_close(node);
    hivei_dht_close(node);
    hivei_channels_close(node);
    if (node->stream_socket) {
        node->io->close(node->io, node->stream_socket);
        node->io->close(node->io, node->datagram_socket);
    }
    node->io->destroy(node->io);
}

void hive_close(hive_node *node) {
    if (node) {
        hivei_background_stop(node);
        hivei_enter(node);
        hivei_node_stop(node);
        node->handles--;
        hivei_leave_handle(node);
    }
}

#endif // HIVE_IMPLEMENTATION
