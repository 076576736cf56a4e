// Draws a row of comparisons as an SVG bar chart. It has no background, and its colours suit light
// and dark pages alike. Each number of processes is a panel with a scale of its own.

#ifndef CHART_H
#define CHART_H

#include "comparison.h"

#define CHART_TEXT "#737d88"
#define CHART_OURS "#d98a00"
#define CHART_OTHERS "#8f99a5"

enum {
    CHART_NAMES = 136, // widths, in pixels
    CHART_PANEL = 190,
    CHART_LONGEST_BAR = 140,
    CHART_TOP = 54, // heights
    CHART_LINE = 24
};

typedef struct {
    const char *family;
    const char *title;
    const char *colour;
} chart_series;

static const chart_series chart_all[] = {{"bare", "Bare sockets", CHART_OTHERS},
                                         {"plaintext", "hive.h, plaintext", CHART_OURS},
                                         {"encrypted", "hive.h, encrypted", CHART_OURS},
                                         {"8-bit", "hive.h, 8-bit", CHART_OURS},
                                         {"gloo", "Gloo", CHART_OTHERS},
                                         {"mpi", "Open MPI", CHART_OTHERS}};

// For hive, the backend that a node takes by default, whether or not it was the faster.
static double chart_ms(const comparison *run, const chart_series *series) {
    char name[64];
    snprintf(name, sizeof name, "%s/io_uring", series->family);
    return comparison_ms(run, comparison_best(run, name) < 0 ? series->family : name);
}

static void chart_panel(FILE *file, const comparison *run, int x, const chart_series *shown,
                        int count) {
    double longest = 0;
    for (int i = 0; i < count; i++) {
        longest = chart_ms(run, &shown[i]) > longest ? chart_ms(run, &shown[i]) : longest;
    }
    fprintf(file, "<text x='%d' y='%d'>%d processes</text>\n", x, CHART_TOP - 9, run->processes);
    for (int i = 0; i < count; i++) {
        double ms = chart_ms(run, &shown[i]);
        double width = CHART_LONGEST_BAR * ms / longest;
        int y = CHART_TOP + i * CHART_LINE;
        fprintf(file, "<rect x='%d' y='%d' width='%.1f' height='16' fill='%s'/>\n", x, y, width,
                shown[i].colour);
        fprintf(file, "<text x='%.1f' y='%d'>%s</text>\n", x + width + 5, y + 13,
                figure_label(ms).text);
    }
}

static void chart_write(const char *path, const comparison *row, int columns) {
    chart_series shown[COUNT_OF(chart_all)];
    int count = 0;
    for (int i = 0; i < COUNT_OF(chart_all); i++) {
        if (chart_ms(row, &chart_all[i]) > 0) {
            shown[count++] = chart_all[i];
        }
    }
    FILE *file = fopen(path, "w");
    require(file != NULL, path);
    int width = CHART_NAMES + (columns < 2 ? 2 : columns) * CHART_PANEL;
    int height = CHART_TOP + count * CHART_LINE;
    fprintf(file,
            "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' viewBox='0 0 %d %d' "
            "font-family='sans-serif' font-size='13' fill='" CHART_TEXT "'>\n",
            width, height, width, height);
    fprintf(file,
            "<text y='16' font-weight='bold'>Milliseconds to all-reduce %s %s (shorter is "
            "better)</text>\n",
            size_label(row->bytes).text, row->mbps[0] > 0 ? "on shaped links" : "on loopback");
    for (int i = 0; i < count; i++) {
        fprintf(file, "<text y='%d'>%s</text>\n", CHART_TOP + i * CHART_LINE + 13, shown[i].title);
    }
    for (int i = 0; i < columns; i++) {
        chart_panel(file, &row[i], CHART_NAMES + i * CHART_PANEL, shown, count);
    }
    fprintf(file, "</svg>\n");
    require(fclose(file) == 0, path);
}

#endif
