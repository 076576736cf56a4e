// A loss curve, written as CSV or SVG.

#ifndef EXAMPLES_CURVE_H
#define EXAMPLES_CURVE_H

#include "flags.h"

#include <errno.h>
#include <inttypes.h>

enum {
    CURVE_MAX_POINTS = 1024,
    CURVE_MAX_LOSS = 1000000,
    CURVE_TICKS = 5,
    // The plot, in pixels.
    CURVE_LEFT = 64,
    CURVE_TOP = 16,
    CURVE_WIDTH = 540,
    CURVE_HEIGHT = 300
};

typedef struct {
    uint64_t step;
    double loss; // below CURVE_MAX_LOSS
    double accuracy_percent;
} curve_point;

typedef struct {
    const char *unit; // such as "step"
    uint64_t steps;   // where the horizontal axis ends; at least 1
    curve_point points[CURVE_MAX_POINTS];
    size_t count;
} curve;

// A run that has gone back to an earlier step loses the points after it.
static inline void curve_add(curve *line, curve_point point) {
    while (line->count == CURVE_MAX_POINTS ||
           (line->count > 0 && line->points[line->count - 1].step >= point.step)) {
        line->count--;
    }
    line->points[line->count++] = point;
}

static inline void curve_print_csv(const curve *line, FILE *file) {
    fprintf(file, "%s,held_out_loss,accuracy_percent\n", line->unit);
    for (const curve_point *point = line->points; point < line->points + line->count; point++) {
        fprintf(file, "%" PRIu64 ",%.4f,%.2f\n", point->step, point->loss, point->accuracy_percent);
    }
}

// The least round number that is above every loss.
static inline double curve_ceiling(const curve *line) {
    double ceiling = 0.5;
    for (size_t i = 0; i < line->count; i++) {
        while (ceiling < line->points[i].loss) {
            ceiling = ceiling < 10 ? ceiling + 0.5 : ceiling * 2;
        }
    }
    return ceiling;
}

static inline void curve_print_axes(const curve *line, FILE *file) {
    const int bottom = CURVE_TOP + CURVE_HEIGHT;
    for (int tick = 0; tick <= CURVE_TICKS; tick++) {
        int x = CURVE_LEFT + CURVE_WIDTH * tick / CURVE_TICKS;
        int y = bottom - CURVE_HEIGHT * tick / CURVE_TICKS;
        fprintf(file, "<path d='M%d %dh%d' stroke='#ddd'/>\n", CURVE_LEFT, y, CURVE_WIDTH);
        fprintf(file, "<text x='%d' y='%d' text-anchor='end'>%.3g</text>\n", CURVE_LEFT - 8, y + 4,
                curve_ceiling(line) * tick / CURVE_TICKS);
        fprintf(file, "<text x='%d' y='%d'>%.9g</text>\n", x, bottom + 18,
                (double)line->steps * tick / CURVE_TICKS);
    }
    fprintf(file, "<text x='%d' y='%d'>%s</text>\n", CURVE_LEFT + CURVE_WIDTH / 2, bottom + 38,
            line->unit);
    fprintf(file, "<text transform='translate(18 %d) rotate(-90)'>held-out loss</text>\n",
            CURVE_TOP + CURVE_HEIGHT / 2);
}

static inline void curve_print_svg(const curve *line, FILE *file) {
    fprintf(file,
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 640 364' "
            "font-family='sans-serif' font-size='12' text-anchor='middle'>\n"
            "<title>Held-out loss by %s</title>\n"
            "<rect width='100%%' height='100%%' fill='white'/>\n",
            line->unit);
    curve_print_axes(line, file);
    double ceiling = curve_ceiling(line);
    fprintf(file, "<polyline fill='none' stroke='#c60' stroke-width='2' points='");
    for (const curve_point *point = line->points; point < line->points + line->count; point++) {
        fprintf(file, "%.1f,%.1f ",
                CURVE_LEFT + CURVE_WIDTH * (double)point->step / (double)line->steps,
                CURVE_TOP + CURVE_HEIGHT * (1 - point->loss / ceiling));
    }
    fprintf(file, "'/>\n</svg>\n");
}

// With no path it does nothing.
static inline bool curve_write(const curve *line, const char *path,
                               void (*print)(const curve *, FILE *)) {
    if (!path) {
        return true;
    }
    FILE *file = system_open(path, "wb");
    if (!file) {
        return complain("%s: %s", path, strerror(errno));
    }
    print(line, file);
    bool written = !ferror(file);
    return (fclose(file) == 0 && written) || complain("%s: %s", path, strerror(errno));
}

#endif
