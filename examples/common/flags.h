// Command-line flags, from a table that ends with a zeroed flag.

#ifndef EXAMPLES_FLAGS_H
#define EXAMPLES_FLAGS_H

#include "system.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    EXIT_USAGE = 2
};

// One of the four pointers is set, and what it points to holds the default.
typedef struct {
    const char *name;
    const char *help;
    const char **text;
    long *integer;
    double *real;
    double least;
    double most;
    bool *on;            // a switch, which takes no value
    const char *choices; // such as "ring|star": `integer` gets the index of the word
} flag;

static const char *flags_program = "";

// Says one line on stderr, after the program's name, with controls escaped. Returns false.
PRINTF_LIKE(1) static inline bool complain(const char *format, ...) {
    char line[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    system_hold_stream(stderr, true); // the node's thread says lines too
    fprintf(stderr, "%s: ", flags_program);
    for (const unsigned char *byte = (const unsigned char *)line; *byte; byte++) {
        fprintf(stderr, iscntrl(*byte) ? "\\x%02x" : "%c", *byte);
    }
    fputc('\n', stderr);
    system_hold_stream(stderr, false);
    return false;
}

// The word at `index`, up to its `*length`; empty past the last.
static inline const char *flag_choice(const char *choices, long index, size_t *length) {
    for (; index > 0; index--) {
        choices += strcspn(choices, "|");
        choices += *choices == '|';
    }
    *length = strcspn(choices, "|");
    return choices;
}

static inline void flag_print(const flag *shown) {
    printf("  %-16s %s", shown->name, shown->help);
    if (shown->choices) {
        size_t length = 0;
        const char *word = flag_choice(shown->choices, *shown->integer, &length);
        printf(": %s (%.*s)", shown->choices, (int)length, word);
    } else if (shown->text && *shown->text) {
        printf(" (%s)", *shown->text);
    } else if (shown->integer || shown->real) {
        printf(" (%.10g)", shown->integer ? (double)*shown->integer : *shown->real);
    }
    printf("\n");
}

static inline bool flag_is_blank(const char *text) {
    return !text[strspn(text, " \t\r\n")];
}

static inline bool flag_set_choice(const flag *chosen, const char *value) {
    value += strspn(value, " \t");
    for (long index = 0;; index++) {
        size_t length = 0;
        const char *word = flag_choice(chosen->choices, index, &length);
        if (length == 0) {
            return complain("%s takes %s, not \"%s\"", chosen->name, chosen->choices, value);
        }
        if (strncasecmp(value, word, length) == 0 && flag_is_blank(value + length)) {
            *chosen->integer = index;
            return true;
        }
    }
}

static inline bool flag_set_number(const flag *chosen, const char *value) {
    char *end = NULL;
    double number = chosen->integer ? (double)strtoll(value, &end, 10) : strtod(value, &end);
    bool in_range = number >= chosen->least && number <= chosen->most;
    if (end == value || !flag_is_blank(end) || !in_range) {
        return complain("%s takes %s from %.10g to %.10g, not \"%s\"", chosen->name,
                        chosen->integer ? "a whole number" : "a number", chosen->least,
                        chosen->most, value);
    }
    if (chosen->integer) {
        *chosen->integer = (long)number;
    } else {
        *chosen->real = number;
    }
    return true;
}

// Takes `--flag value` or `--flag=value`, and moves *arguments to the last word that it took.
static inline bool flag_take(const flag *flags, char ***arguments) {
    const char *argument = **arguments;
    size_t length = strcspn(argument, "=");
    const flag *chosen = flags;
    while (chosen->name && (strncmp(chosen->name, argument, length) != 0 || chosen->name[length])) {
        chosen++;
    }
    if (!chosen->name) {
        return complain("%s is not a flag; see --help", argument);
    }
    if (chosen->on) {
        *chosen->on = true;
        return !argument[length] || complain("%s takes no value", chosen->name);
    }
    const char *value = argument[length] ? argument + length + 1 : *++*arguments;
    if (!value) {
        return complain("%s needs a value; see --help", argument);
    }
    if (chosen->text) {
        *chosen->text = value;
        return true;
    }
    return chosen->choices ? flag_set_choice(chosen, value) : flag_set_number(chosen, value);
}

// `arguments` follow the program's name in argv. Exits after --help or a mistake.
static inline void flags_parse(const char *program, const char *summary, const flag *flags,
                               char **arguments) {
    flags_program = program;
    for (; *arguments; arguments++) {
        if (strcmp(*arguments, "--help") == 0 || strcmp(*arguments, "-h") == 0) {
            printf("usage: %s [--FLAG VALUE]...\n\n%s\n\n", program, summary);
            for (const flag *each = flags; each->name; each++) {
                flag_print(each);
            }
            exit(EXIT_SUCCESS);
        }
        if (!flag_take(flags, &arguments)) {
            exit(EXIT_USAGE);
        }
    }
}

#endif
