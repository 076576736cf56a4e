// What the verbs of hive.c share: options, help, messages, input files, and opening a node.
// Functions that return int give an exit code, and have said why if it is not 0.

#ifndef COMMAND_H
#define COMMAND_H

#include <ctype.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

enum {
    EXIT_USAGE = 2,
    MAX_OPERANDS = 4,
    MAX_ASSISTS = 64,
    MAX_WAIT_SECONDS = 24 * 3600,
    MAX_SECRET_FILE_BYTES = 64 << 10,
    MAX_ALLOW_FILE_BYTES = 64 << 20
};

// -- Options --

#define CODEC_NAMES "none, bf16, 16-bit, 8-bit or 4-bit"

typedef enum {
    OPTION_OUTPUT,
    OPTION_NAME,
    OPTION_GROUP_SIZE,
    OPTION_WEIGHT,
    OPTION_CODEC,
    OPTION_WAIT,
    OPTION_WATCH,
    OPTION_JSON,
    OPTION_PEERS,
    OPTION_SECRET_FILE,
    OPTION_OPEN_SWARM,
    OPTION_IDENTITY,
    OPTION_ALLOW,
    OPTION_TIMEOUT,
    OPTION_LISTEN,
    OPTION_ANNOUNCE,
    OPTION_ASSIST,
    OPTION_RELAY_RATE,
    OPTION_MSGPACK,
    OPTION_SUBKEY,
    OPTION_OWNED,
    OPTION_TTL,
    OPTION_SHOW,
    OPTION_VERBOSE,
    OPTION_COUNT
} option;

#define TAKES(name) ((uint64_t)1 << OPTION_##name)
#define TAKES_SWARM                                                                                \
    (TAKES(PEERS) | TAKES(SECRET_FILE) | TAKES(OPEN_SWARM) | TAKES(IDENTITY) | TAKES(ALLOW) |      \
     TAKES(TIMEOUT))

static const struct {
    const char *name;
    const char *value; // what it is called in the help; empty for a switch
    const char *help;
    const char *setting; // what the library's messages call it, or NULL
} options[OPTION_COUNT] = {
    [OPTION_OUTPUT] = {"--output", "FILE", "the safetensors file to write; -o for short", NULL},
    [OPTION_NAME] = {"--name", "NAME", "what the group meets under", "`name`"},
    [OPTION_GROUP_SIZE] = {"--group-size", "N", "how many peers average, this one included",
                           "`group_size`"},
    [OPTION_WEIGHT] = {"--weight", "W", "this file's weight; 0 only receives (default: 1)", NULL},
    [OPTION_CODEC] = {"--codec", "CODEC", CODEC_NAMES " (default: none)", NULL},
    [OPTION_WAIT] = {"--wait", "SECONDS", "how long to wait for the group (default: 600)",
                     "`match_timeout_ms`"},
    [OPTION_WATCH] = {"--watch", "", "print again every second, until SIGINT or SIGTERM", NULL},
    [OPTION_JSON] = {"--json", "", "one line of JSON in place of the table", NULL},
    [OPTION_PEERS] = {"--peers", "ADDR,...", "any members of the swarm (default: HIVE_PEERS)",
                      "`peers`"},
    [OPTION_SECRET_FILE] = {"--secret-file", "FILE", "the swarm's secret (default: HIVE_SECRET)",
                            "`secret`"},
    [OPTION_OPEN_SWARM] = {"--open-swarm", "", "go beyond loopback with no secret", "`open_swarm`"},
    [OPTION_IDENTITY] = {"--identity", "FILE", "a key, created if absent (default: a fresh one)",
                         "`identity_file`"},
    [OPTION_ALLOW] = {"--allow", "FILE", "accept only the ids in this file", "`allowed_ids`"},
    [OPTION_TIMEOUT] = {"--timeout", "SECONDS", "how long to wait for the join (default: 10)",
                        NULL},
    [OPTION_LISTEN] = {"--listen", "ADDR", "host:port to bind; 0.0.0.0 is every interface",
                       "`listen`"},
    [OPTION_ANNOUNCE] = {"--announce", "ADDR", "host:port that others dial, if it differs",
                         "`announce`"},
    [OPTION_ASSIST] = {"--assist", "NAME", "reduce for this run, and relay calls; repeatable",
                       NULL},
    [OPTION_RELAY_RATE] = {"--relay-rate", "MB", "megabytes a second to relay (default: 100)",
                           NULL},
    [OPTION_MSGPACK] = {"--msgpack", "FILE", "one MessagePack value in place of TEXT; - is stdin",
                        NULL},
    [OPTION_SUBKEY] = {"--subkey", "SUBKEY", "one entry of the key's dictionary", NULL},
    [OPTION_OWNED] = {"--owned", "", "the entry that only this --identity can write", NULL},
    [OPTION_TTL] = {"--ttl", "SECONDS", "how long the record lives (default: 600)", NULL},
    [OPTION_SHOW] = {"--show", "", "print the id of a key that exists", NULL},
    [OPTION_VERBOSE] = {"--verbose", "", "say more", NULL},
};

typedef struct {
    const char *operands[MAX_OPERANDS]; // NULL past the last
    size_t operand_count;
    const char *values[OPTION_COUNT]; // NULL if the option was not given
    const char *assists[MAX_ASSISTS];
    size_t assist_count;
    bool wants_help;
    hive_log_level log_level;
    hive_node *node; // once it is open; main closes it
} command;

typedef struct {
    const char *name;
    const char *operands; // for the help
    size_t least_operands;
    size_t most_operands;
    uint64_t options;
    int (*run)(command *given);
    const char *summary;
} verb;

// -- Messages --

// The option whose setting `text` starts with, or OPTION_COUNT.
static size_t option_of_setting(const char *text) {
    size_t i = 0;
    while (i < OPTION_COUNT && !(options[i].setting && strncmp(text, options[i].setting,
                                                               strlen(options[i].setting)) == 0)) {
        i++;
    }
    return i;
}

// Ends a line with a message, in which the library's settings go by their options' names.
static void print_message(FILE *stream, const char *text) {
    while (*text) {
        size_t named = option_of_setting(text);
        if (named < OPTION_COUNT) {
            fputs(options[named].name, stream);
            text += strlen(options[named].setting);
        } else {
            unsigned char byte = (unsigned char)*text++;
            fprintf(stream, iscntrl(byte) ? "\\x%02x" : "%c", byte);
        }
    }
    fputc('\n', stream);
}

static bool line_is_open; // stderr ends with a progress bar, and no newline

static void close_line(void) {
    fputs(line_is_open ? "\n" : "", stderr);
    line_is_open = false;
}

// Says one line on stderr, and returns `code`.
__attribute__((format(printf, 2, 3))) static int complain(int code, const char *format, ...) {
    char line[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    close_line();
    fputs("hive: ", stderr);
    print_message(stderr, line);
    return code;
}

static int complain_of(hive_status status, const char *message) {
    return complain(status == HIVE_E_INVALID ? EXIT_USAGE : EXIT_FAILURE, "%s", message);
}

// Waits for an op, which the caller still frees.
static int await(hive_op *op) {
    hive_status status = hive_wait(op);
    return status == HIVE_OK ? 0 : complain_of(status, hive_op_message(op));
}

static void print_hex(const uint8_t bytes[32]) {
    for (size_t i = 0; i < 32; i++) {
        printf("%02x", bytes[i]);
    }
}

static const char *plural(size_t count, const char *one, const char *several) {
    return count == 1 ? one : several;
}

// Scripts wait for this line.
static void print_address(const hive_node *node) {
    printf("listening on %s\n", hive_address(node));
    fflush(stdout);
}

// -- The command line --

static void print_verb_help(const verb *chosen) {
    printf("usage: hive %s%s%s%s\n\n%s.\n\n", chosen->name, *chosen->operands ? " " : "",
           chosen->operands, chosen->options ? " [OPTION]..." : "", chosen->summary);
    for (size_t i = 0; i < OPTION_COUNT; i++) {
        if (chosen->options >> i & 1) {
            printf("  %s %-*s %s\n", options[i].name, 19 - (int)strlen(options[i].name),
                   options[i].value, options[i].help);
        }
    }
    printf("  %-20s %s\n", "--help", "print this");
}

// To a verb with no --output, -o is a word like any other.
static const char *spell_out(const verb *chosen, const char *word) {
    bool is_short = (chosen->options & TAKES(OUTPUT)) && strcmp(word, "-o") == 0;
    return is_short ? options[OPTION_OUTPUT].name : word;
}

// Takes "--name", "--name=value" or "--name value", and moves *words to the last word that it took.
static int parse_option(const verb *chosen, char ***words, command *given) {
    const char *word = spell_out(chosen, **words);
    size_t length = strcspn(word, "=");
    size_t i = 0;
    while (i < OPTION_COUNT &&
           (strlen(options[i].name) != length || strncmp(word, options[i].name, length) != 0)) {
        i++;
    }
    if (i == OPTION_COUNT || !(chosen->options >> i & 1)) {
        return complain(EXIT_USAGE, "%s has no option %.*s; see hive %s --help", chosen->name,
                        (int)length, word, chosen->name);
    }
    const char *value = word[length] ? word + length + 1 : NULL;
    if (!*options[i].value && value) {
        return complain(EXIT_USAGE, "%s takes no value", options[i].name);
    }
    if (!value) {
        value = *options[i].value ? *++*words : "";
    }
    if (!value) {
        return complain(EXIT_USAGE, "%s needs a value: %s", options[i].name, options[i].value);
    }
    if (i == OPTION_ASSIST && given->assist_count == MAX_ASSISTS) {
        return complain(EXIT_USAGE, "--assist is given more than the limit of %d times",
                        MAX_ASSISTS);
    }
    if (i == OPTION_ASSIST) {
        given->assists[given->assist_count++] = value;
    } else if (given->values[i]) {
        return complain(EXIT_USAGE, "%s is given twice", options[i].name);
    }
    given->values[i] = value;
    return 0;
}

static bool is_help(const char *word) {
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

// `words` are those after the verb, and end with NULL.
static int parse_command(const verb *chosen, char **words, command *given) {
    bool options_ended = false;
    for (; *words; words++) {
        if (!options_ended && is_help(*words)) {
            given->wants_help = true;
            return 0;
        }
        if (!options_ended && strcmp(*words, "--") == 0) {
            options_ended = true;
        } else if (!options_ended && strncmp(spell_out(chosen, *words), "--", 2) == 0) {
            if (parse_option(chosen, &words, given)) {
                return EXIT_USAGE;
            }
        } else if (given->operand_count < chosen->most_operands) {
            given->operands[given->operand_count++] = *words;
        } else {
            return complain(EXIT_USAGE, "\"%s\" is one word too many; see hive %s --help", *words,
                            chosen->name);
        }
    }
    if (given->operand_count < chosen->least_operands) {
        return complain(EXIT_USAGE, "usage: hive %s %s", chosen->name, chosen->operands);
    }
    return 0;
}

static bool is_blank(const char *text) {
    return !text || text[strspn(text, " \t\r\n")] == '\0';
}

static int require(const command *given, option which) {
    if (given->values[which]) {
        return 0;
    }
    return complain(EXIT_USAGE, "%s %s is missing", options[which].name, options[which].value);
}

// Leaves *number alone if the option was not given.
static int parse_number(const command *given, option which, double least, double most,
                        double *number) {
    const char *text = given->values[which];
    if (!text) {
        return 0;
    }
    char *end = NULL;
    *number = strtod(text, &end);
    bool in_range = *number >= least && *number <= most;
    if (!in_range || end == text || !is_blank(end)) {
        return complain(EXIT_USAGE, "%s is \"%s\", but %s must be a number from %.10g to %.10g",
                        options[which].name, text, options[which].value, least, most);
    }
    return 0;
}

// Likewise.
static int parse_seconds(const command *given, option which, int most, int64_t *milliseconds) {
    double seconds = 0;
    int code = parse_number(given, which, 0.001, most, &seconds);
    if (!code && given->values[which]) {
        *milliseconds = (int64_t)(seconds * 1000);
    }
    return code;
}

// -- Files --

// The whole file and then a zero, for the caller to free; or NULL, having said why. "-" is stdin.
static char *read_file(const char *path, size_t limit, size_t *size) {
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");
    char *data = file ? malloc(limit + 1) : NULL;
    *size = data ? fread(data, 1, limit + 1, file) : 0;
    bool failed = !data || ferror(file);
    if (failed) {
        complain(0, "can't read %s: %s", path, strerror(errno));
    } else if (*size > limit) {
        complain(0, "%s is over the limit of %zu bytes", path, limit);
    }
    if (file && file != stdin) {
        fclose(file);
    }
    if (failed || *size > limit) {
        free(data);
        return NULL;
    }
    data[*size] = '\0';
    return data;
}

// The same, with no byte-order mark, and with every line ending in LF alone.
static char *read_text(const char *path, size_t limit) {
    size_t size = 0;
    char *text = read_file(path, limit, &size);
    if (!text) {
        return NULL;
    }
    if (strlen(text) < size) {
        complain(0, "%s holds a zero byte: it must be text, saved as UTF-8", path);
        free(text);
        return NULL;
    }
    char *out = text;
    for (size_t i = strncmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0; i < size; i++) {
        if (text[i] != '\r') {
            *out++ = text[i];
        } else if (text[i + 1] != '\n') {
            *out++ = '\n';
        }
    }
    *out = '\0';
    return text;
}

static bool parse_id(const char *text, size_t length, hive_id *id) {
    if (length != 2 * sizeof id->bytes || strspn(text, "0123456789abcdefABCDEF") != length) {
        return false;
    }
    for (size_t i = 0; i < sizeof id->bytes; i++) {
        char pair[3] = {text[2 * i], text[2 * i + 1], '\0'};
        id->bytes[i] = (uint8_t)strtoul(pair, NULL, 16);
    }
    return true;
}

// `ids` has room for all that the text can hold.
static int parse_ids(const char *path, const char *text, hive_id *ids, size_t *count) {
    for (size_t line = 1; *text;) {
        size_t length = strcspn(text, *text == '#' ? "\n" : " \t\n,#");
        if (length > 0 && *text != '#' && !parse_id(text, length, &ids[(*count)++])) {
            return complain(EXIT_FAILURE,
                            "%s, line %zu: expected an id of 64 hex digits, as hive keygen prints "
                            "it, or a comment after #",
                            path, line);
        }
        line += *text == '\n';
        text += length > 0 ? length : 1;
    }
    // To the library, an empty list means everyone.
    return *count > 0 ? 0 : complain(EXIT_FAILURE, "%s lists no id", path);
}

// The caller frees *ids, even after a failure.
static int read_ids(const char *path, hive_id **ids, size_t *count) {
    char *text = read_text(path, MAX_ALLOW_FILE_BYTES);
    if (!text) {
        return EXIT_FAILURE;
    }
    *ids = calloc(strlen(text) / (2 * sizeof **ids) + 1, sizeof **ids);
    int code = *ids ? parse_ids(path, text, *ids, count) : complain(EXIT_FAILURE, "out of memory");
    free(text);
    return code;
}

// The caller frees *secret, even after a failure.
static int read_secret(const char *path, char **secret) {
    *secret = read_text(path, MAX_SECRET_FILE_BYTES);
    if (*secret && is_blank(*secret)) {
        return complain(EXIT_FAILURE, "%s is empty; hive secret prints a secret for it", path);
    }
    return *secret ? 0 : EXIT_FAILURE;
}

// -- The checkpoint at --output --

static int probe_output(const command *given, const hive_bundle *bundle) {
    hive_error error;
    hive_status status = hive_checkpoint_probe(given->values[OPTION_OUTPUT], bundle, &error);
    return status == HIVE_OK ? 0 : complain_of(status, error.message);
}

// Leaves the swarm first, since the node would be silent for as long as the disk takes.
static int save_output(command *given, const hive_bundle *bundle) {
    hive_close(given->node);
    given->node = NULL;
    hive_error error;
    hive_status status = hive_checkpoint_save(given->values[OPTION_OUTPUT], bundle, &error);
    return status == HIVE_OK ? 0 : complain(EXIT_FAILURE, "%s", error.message);
}

static void print_model_hash(const hive_tensor *tensors, size_t count) {
    uint8_t digest[32];
    hive_model_hash(digest, tensors, count);
    printf("sha256 ");
    print_hex(digest);
    putchar('\n');
}

// -- Opening a node --

static void print_log_line(hive_log_level level, const char *line, void *user) {
    const command *given = user;
    if (level >= given->log_level) {
        complain(0, "%s%s", level == HIVE_LOG_WARNING ? "warning: " : "", line);
    }
}

// Sets given->node. A client leaves no entry in others' routing tables, so it may exit at once.
static int open_node(command *given, bool client) {
    const char *const *values = given->values;
    hive_config config = {0};
    config.client = client;
    config.peers = values[OPTION_PEERS] ? values[OPTION_PEERS] : getenv("HIVE_PEERS");
    config.listen = values[OPTION_LISTEN];
    config.announce = values[OPTION_ANNOUNCE];
    config.identity_file = values[OPTION_IDENTITY];
    config.open_swarm = values[OPTION_OPEN_SWARM] != NULL;
    config.log = print_log_line;
    config.log_user = given;
    if (client && is_blank(config.peers)) {
        return complain(EXIT_USAGE, "give --peers or HIVE_PEERS the address that hive node prints");
    }
    int64_t timeout_ms = 0;
    char *secret = NULL;
    hive_id *ids = NULL;
    double megabytes = 0;
    int code = parse_seconds(given, OPTION_TIMEOUT, MAX_WAIT_SECONDS, &timeout_ms);
    code = code ? code : parse_number(given, OPTION_RELAY_RATE, 0.01, 4000, &megabytes);
    if (!code && values[OPTION_SECRET_FILE]) {
        code = read_secret(values[OPTION_SECRET_FILE], &secret);
    }
    if (!code && values[OPTION_ALLOW]) {
        code = read_ids(values[OPTION_ALLOW], &ids, &config.allowed_id_count);
    }
    if (!code) {
        config.relay_bytes_per_second = (size_t)(megabytes * 1e6);
        config.join_timeout_ms = (int)timeout_ms;
        config.secret = secret ? secret : getenv("HIVE_SECRET");
        config.allowed_ids = ids;
        hive_error error;
        given->node = hive_open(&config, &error);
        code = given->node ? 0 : complain_of(error.status, error.message);
    }
    free(secret);
    free(ids);
    return code;
}

#endif // COMMAND_H
