// Errors, warnings and the results that several verbs print.

#ifndef COMMAND_MESSAGES_H
#define COMMAND_MESSAGES_H

#include "options.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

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
PRINTF_LIKE(2) static int complain(int code, const char *format, ...) {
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

#endif // COMMAND_MESSAGES_H
