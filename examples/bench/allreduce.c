// Times hive_average against bare sockets and, with -DBENCH_PEERS, against Gloo and Open MPI.
// This file reads the options, of which --contenders selects methods; comparison.h does the timing.

#define HIVE_IMPLEMENTATION
#include "../../hive.h"

#include "chart.h"
#include "tables.h"

#include <getopt.h>

#define MAX_BYTES (4096.0 * MIB) // Gloo and MPI count elements in an int

enum {
    MAX_LIST = MAX_PROCESSES,
    MAX_TURNS = 100000
};

typedef struct {
    double items[MAX_LIST];
    int count;
} list;

typedef struct {
    list processes;
    list sizes;
    const char *chart;
    comparison plan;
} settings;

static void print_usage(FILE *file) {
    fputs("usage: allreduce [OPTION]...\n"
          "  -p, --processes LIST   the default is 2,4,8\n"
          "  -s, --sizes LIST       in bytes, K (KiB) or M (MiB); the default is 4K,4M,100M\n"
          "  -c, --contenders LIST  whole names or families, from those below\n"
          "  -r, --repeats N        turns for each contender; the default is 7\n"
          "  -w, --warm-ups N       ops before the first turn; the default is 1\n"
          "      --system-calls     count those in place of time; needs root\n"
          "      --chart FILE       draw the last size as an SVG\n"
          "      --links LIST       Mbit/s of each namespace; links.sh passes this\n"
          "contenders:",
          file);
    for (int entry = 0; entry < METHOD_COUNT; entry++) {
        bool same = entry > 0 && method_matches(entry - 1, all_methods[entry].family);
        fprintf(file, "%s%s", same ? " " : "\n  ",
                same ? all_methods[entry].variant : method_name(entry).text);
    }
    fputs("\n", file);
}

// Whole numbers between commas.
static list parse_list(const char *option, char *text, double least, double most) {
    list parsed = {0};
    for (char *item = strtok(text, ", "); item; item = strtok(NULL, ", ")) {
        char *unit;
        double value = (double)strtol(item, &unit, 10);
        if (strcasecmp(unit, "K") == 0 || strcasecmp(unit, "KiB") == 0) {
            value *= KIB;
        } else if (strcasecmp(unit, "M") == 0 || strcasecmp(unit, "MiB") == 0) {
            value *= MIB;
        } else if (*unit) {
            value = 0;
        }
        if (value < least || value > most) {
            fail("%s: '%s' is not a whole number from %.0f to %.0f", option, item, least, most);
        }
        if (parsed.count == MAX_LIST) {
            fail("%s takes at most %d values", option, MAX_LIST);
        }
        parsed.items[parsed.count++] = value;
    }
    if (parsed.count == 0) {
        fail("%s needs a value", option);
    }
    return parsed;
}

static void select_method(comparison *plan, const char *name, bool has_uring) {
    bool known = false;
    for (int entry = 0; entry < METHOD_COUNT; entry++) {
        if (method_matches(entry, name) &&
            (has_uring || strcmp(all_methods[entry].variant, "io_uring") != 0)) {
            plan->selected[entry] = true;
            known = true;
        }
    }
    if (!known) {
        fail("'%s' is not a contender that can run here; see --help", name);
    }
}

static void select_methods(comparison *plan, char *names) {
    bool has_uring = swarm_has_backend(HIVE_BACKEND_IO_URING);
    if (!has_uring) {
        puts("io_uring is not compiled in, or the kernel refuses it.");
    }
    for (char *name = strtok(names, ", "); name; name = strtok(NULL, ", ")) {
        select_method(plan, name, has_uring);
    }
}

static void parse_options(settings *chosen, int argc, char **argv) {
    static const struct option options[] = {{"processes", required_argument, NULL, 'p'},
                                            {"sizes", required_argument, NULL, 's'},
                                            {"contenders", required_argument, NULL, 'c'},
                                            {"repeats", required_argument, NULL, 'r'},
                                            {"warm-ups", required_argument, NULL, 'w'},
                                            {"system-calls", no_argument, NULL, 'S'},
                                            {"chart", required_argument, NULL, 'C'},
                                            {"links", required_argument, NULL, 'L'},
                                            {"help", no_argument, NULL, 'h'},
                                            {0}};
#ifdef BENCH_PEERS
    char defaults[] = "bare,gloo,mpi,plaintext,in-place,encrypted,default";
#else
    char defaults[] = "bare,plaintext,in-place,encrypted,default";
#endif
    char *names = defaults;
    list links = {0};
    for (int option; (option = getopt_long(argc, argv, "p:s:c:r:w:h", options, NULL)) != -1;) {
        if (option == 'p') {
            chosen->processes = parse_list("--processes", optarg, 2, MAX_PROCESSES);
        } else if (option == 's') {
            chosen->sizes = parse_list("--sizes", optarg, KIB, MAX_BYTES);
        } else if (option == 'c') {
            names = optarg;
        } else if (option == 'r') {
            chosen->plan.turns = (int)parse_list("--repeats", optarg, 1, MAX_TURNS).items[0];
        } else if (option == 'w') {
            chosen->plan.warm_ups = (int)parse_list("--warm-ups", optarg, 1, MAX_TURNS).items[0];
        } else if (option == 'S') {
            chosen->plan.count_calls = true;
        } else if (option == 'C') {
            chosen->chart = optarg;
        } else if (option == 'L') {
            links = parse_list("--links", optarg, 1, 1e6);
        } else {
            print_usage(option == 'h' ? stdout : stderr);
            exit(option == 'h' ? 0 : 2);
        }
    }
    if (optind < argc) {
        fail("'%s' is not an option; see --help", argv[optind]);
    }
    if (links.count > 0) {
        chosen->processes = (list){{links.count}, 1};
        memcpy(chosen->plan.mbps, links.items, sizeof chosen->plan.mbps);
    }
    select_methods(&chosen->plan, names);
}

static void print_conditions(const comparison *plan) {
    char congestion[17] = "";
    socklen_t size = sizeof congestion - 1;
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    require(getsockopt(probe, IPPROTO_TCP, TCP_CONGESTION, congestion, &size) == 0, "getsockopt");
    close(probe);
    printf("Medians over %d turns; f32; %ld cores; %s congestion control; %s", plan->turns,
           sysconf(_SC_NPROCESSORS_ONLN), congestion, plan->mbps[0] > 0 ? "Mbit/s:" : "loopback");
    for (int rank = 0; rank < MAX_PROCESSES && plan->mbps[rank] > 0; rank++) {
        printf(" %.0f", plan->mbps[rank]);
    }
    printf("\n");
}

int main(int argc, char **argv) {
    if (processes_is_member()) {
        comparison_as_member();
        return 0;
    }
    settings chosen = {.processes = {{2, 4, 8}, 3},
                       .sizes = {{4 * KIB, 4 * MIB, 100 * MIB}, 3},
                       .plan = {.turns = 7, .warm_ups = 1}};
    parse_options(&chosen, argc, argv);
    if (chosen.plan.count_calls && close(system_calls_open()) != 0) {
        puts("System calls are not counted: that needs root, and tracefs on /sys/kernel/tracing.");
        return 0;
    }
#ifdef BENCH_PEERS
    mpi_set_environment();
#endif
    print_conditions(&chosen.plan);

    static comparison comparisons[MAX_LIST][MAX_LIST];
    int columns = chosen.processes.count;
    for (int row = 0; row < chosen.sizes.count; row++) {
        for (int column = 0; column < columns; column++) {
            comparison *plan = &comparisons[row][column];
            *plan = chosen.plan;
            plan->processes = (int)chosen.processes.items[column];
            plan->bytes = (size_t)chosen.sizes.items[row];
            comparison_run(plan);
        }
        tables_print(comparisons[row], columns, row > 0 ? comparisons[row - 1] : NULL);
    }
    if (chosen.chart) {
        chart_write(chosen.chart, comparisons[chosen.sizes.count - 1], columns);
    }
    return 0;
}
