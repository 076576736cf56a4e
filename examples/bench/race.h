// Times the contenders for one number of processes and one size, as a member of a team.
//
// They take turns in the same processes, on the same buffers. An op lasts from the first member's
// start to the last one's finish. Filling and checking happen beyond a barrier on either side.

#ifndef RACE_H
#define RACE_H

#include "roster.h"
#include "system_calls.h"
#include "values.h"

#include <linux/sched.h>

typedef struct {
    int processes;
    size_t bytes;
    int turns;
    int warm_ups;
    bool count_calls;
    double mbps[TEAM_MAX_SIZE]; // set only in the namespaces of links.sh
    bool entered[ROSTER_SIZE];

    // Medians for one op. They are 0 for a contender that didn't run, or dropped out.
    double ms[ROSTER_SIZE];
    double calls[ROSTER_SIZE]; // of all members together
} race;

typedef struct {
    race race;
    label addresses[TEAM_MAX_SIZE];
    struct {
        _Alignas(64) double start;
        double finish;
        double calls;
    } stamps[TEAM_MAX_SIZE];
} race_board;

typedef struct {
    team team;
    race_board *board;
    job work;
    size_t ops;
    int counter;                // of system calls, or -1
    bool running[ROSTER_SIZE];  // entered, and not dropped out
    samples ms[ROSTER_SIZE];    // every member holds the same ones
    samples calls[ROSTER_SIZE]; // likewise
} racer;

static void race_flush(void *user, team_watch *watch) {
    contender *who = user;
    if (who->calls->flush) {
        who->calls->flush(who, watch);
    }
}

static void race_idle_all(void *user, team_watch *watch) {
    (void)user;
    for (int entry = 0; entry < ROSTER_SIZE; entry++) {
        contender *who = &roster[entry];
        if (who->state && who->calls->idle) {
            who->calls->idle(who, watch);
        }
    }
}

static void race_record(racer *self, int entry) {
    double start = self->board->stamps[0].start;
    double finish = 0;
    double calls = 0;
    for (int rank = 0; rank < self->team.size; rank++) {
        start = self->board->stamps[rank].start < start ? self->board->stamps[rank].start : start;
        finish =
            self->board->stamps[rank].finish > finish ? self->board->stamps[rank].finish : finish;
        calls += self->board->stamps[rank].calls;
    }
    samples_add(&self->ms[entry], finish - start);
    samples_add(&self->calls[entry], calls);
}

static void race_op(racer *self, int entry, bool timed) {
    contender *who = &roster[entry];
    size_t op = self->ops++;
    team_note(&self->team, roster_name(entry));
    values_fill(&self->work, op);
    team_meet(&self->team, race_idle_all, NULL);

    double calls = self->counter < 0 ? 0 : system_calls_read(self->counter);
    self->board->stamps[self->team.rank].start = wall_ms();
    who->calls->run(who, &self->work);
    self->board->stamps[self->team.rank].finish = wall_ms();
    self->board->stamps[self->team.rank].calls =
        self->counter < 0 ? 0 : system_calls_read(self->counter) - calls - 1;

    team_meet(&self->team, race_flush, who);
    values_check(who, &self->work, op);
    if (timed) {
        race_record(self, entry);
    }
}

// Small ops come in a batch, after one that warms the caches, as in a steady run.
static void race_turn(racer *self, int entry) {
    size_t bytes = self->board->race.bytes;
    int batch = 1;
    if (bytes <= 16 * MIB) {
        batch = bytes <= 64 * KIB ? 30 : 4;
        race_op(self, entry, false);
    }
    for (int i = 0; i < batch; i++) {
        race_op(self, entry, true);
    }
}

// Of a peer's many algorithms, those that are `margin` times slower than its best drop out.
static void race_drop_losers(racer *self, double margin) {
    for (int loser = 0; loser < ROSTER_SIZE; loser++) {
        for (int rival = 0; rival < ROSTER_SIZE && roster[loser].calls->best_only; rival++) {
            if (self->running[rival] && roster[rival].calls == roster[loser].calls &&
                samples_median(&self->ms[loser]) > margin * samples_median(&self->ms[rival])) {
                self->running[loser] = false;
            }
        }
    }
}

static void race_enter_namespace(job *work) {
    char path[64];
    snprintf(path, sizeof path, "/run/netns/hive-bench-%d", work->rank + 1);
    int file = open(path, O_RDONLY);
    require(file >= 0 && syscall(SYS_setns, file, CLONE_NEWNET) == 0, path);
    close(file);
    snprintf(work->host, sizeof work->host, "10.77.0.%d", (uint8_t)(work->rank + 1));
}

static void race_prepare(racer *self) {
    const race *plan = &self->board->race;
    self->work = (job){.rank = self->team.rank,
                       .size = self->team.size,
                       .count = plan->bytes / sizeof(float),
                       .data = allocate(plan->bytes),
                       .out = allocate(plan->bytes),
                       .host = "127.0.0.1",
                       .mbps = plan->mbps[self->team.rank],
                       .folder = self->team.folder};
    if (self->work.mbps > 0) {
        race_enter_namespace(&self->work);
    }
    self->counter = plan->count_calls ? system_calls_open() : -1;
    require(self->counter >= 0 || !plan->count_calls, "perf_event_open");
    memcpy(self->running, plan->entered, sizeof self->running);
    for (int entry = 0; entry < ROSTER_SIZE; entry++) {
        contender *who = &roster[entry];
        if (!plan->entered[entry]) {
            continue;
        }
        if (who->calls->listen) {
            who->calls->listen(who, &self->work, &self->board->addresses[self->team.rank]);
        }
        team_meet(&self->team, race_idle_all, NULL);
        who->calls->connect(who, &self->work, self->board->addresses);
        team_meet(&self->team, race_idle_all, NULL);
        for (int i = 0; i < plan->warm_ups; i++) {
            race_op(self, entry, false);
        }
    }
}

static void race_finish(racer *self) {
    race *result = &self->board->race;
    for (int entry = 0; entry < ROSTER_SIZE; entry++) {
        if (self->team.rank == 0 && self->running[entry]) {
            result->ms[entry] = samples_median(&self->ms[entry]);
            result->calls[entry] = samples_median(&self->calls[entry]);
        }
        samples_free(&self->ms[entry]);
        samples_free(&self->calls[entry]);
        if (result->entered[entry]) {
            team_meet(&self->team, NULL, NULL);
            roster[entry].calls->close(&roster[entry]);
        }
    }
    free(self->work.data);
    free(self->work.out);
}

static void race_as_member(void) {
    racer self = {.team = team_join(sizeof(race_board))};
    self.board = self.team.board;
    race_prepare(&self);
    for (int turn = 0; turn < self.board->race.turns; turn++) {
        // Every other turn runs backwards, so that nobody always follows the same contender.
        for (int i = 0; i < ROSTER_SIZE; i++) {
            int entry = turn % 2 ? ROSTER_SIZE - 1 - i : i;
            if (self.running[entry]) {
                race_turn(&self, entry);
            }
        }
        race_drop_losers(&self, turn < 2 ? 1.5 : 1.15);
    }
    race_finish(&self);
}

// Fills in the medians.
static void race_run(race *plan) {
    const char *launcher = NULL;
    for (int entry = 0; entry < ROSTER_SIZE; entry++) {
        if (plan->entered[entry] && roster[entry].calls->launcher) {
            launcher = roster[entry].calls->launcher;
        }
    }
    race_board board = {.race = *plan};
    team_run(plan->processes, launcher, &board, sizeof board);
    *plan = board.race;
}

// The fastest finisher with a name or of a family, or -1.
static int race_best(const race *run, const char *name) {
    int best = -1;
    for (int entry = 0; entry < ROSTER_SIZE; entry++) {
        if (run->ms[entry] > 0 && roster_matches(entry, name) &&
            (best < 0 || run->ms[entry] < run->ms[best])) {
            best = entry;
        }
    }
    return best;
}

// Its time, or 0.
static double race_ms(const race *run, const char *name) {
    int best = race_best(run, name);
    return best < 0 ? 0 : run->ms[best];
}

#endif
