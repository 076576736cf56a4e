// Opens a node as the options say.

#ifndef COMMAND_OPEN_NODE_H
#define COMMAND_OPEN_NODE_H

#include "input.h"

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
    config.peers = values[OPTION_PEERS] ? values[OPTION_PEERS] : system_variable("HIVE_PEERS");
    config.listen = values[OPTION_LISTEN];
    config.announce = values[OPTION_ANNOUNCE];
    config.map_port = values[OPTION_MAP_PORT] != NULL;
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
        config.secret = secret ? secret : system_variable("HIVE_SECRET");
        config.allowed_ids = ids;
        hive_error error;
        given->node = hive_open(&config, &error);
        code = given->node ? 0 : complain_of(error.status, error.message);
    }
    free(secret);
    free(ids);
    return code;
}

#endif // COMMAND_OPEN_NODE_H
