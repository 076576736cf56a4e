// Parses a verb's command line, and prints its help.

#ifndef COMMAND_ARGUMENTS_H
#define COMMAND_ARGUMENTS_H

#include "messages.h"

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

#endif // COMMAND_ARGUMENTS_H
