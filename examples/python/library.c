// The shared library that the package loads with ctypes.
#define HIVE_IMPLEMENTATION
#include "hive.h"

#include <stdio.h>
#include <unistd.h>

// A node's log, for _log.py. `user` is a pipe that never blocks, and a line goes into it whole or
// not at all: a digit for its level, and then its text.
void hive_python_log_all(hive_log_level level, const char *line, void *user) {
    dprintf((int)(intptr_t)user, "%d%.500s\n", (int)level, line);
}

void hive_python_log(hive_log_level level, const char *line, void *user) {
    if (level >= HIVE_LOG_INFO) {
        hive_python_log_all(level, line, user);
    }
}
