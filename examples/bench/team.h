// Runs copies of this program as a team, with memory in common and a barrier.
//
// The first process calls team_run and sleeps until the members have ended. A member sees that
// team_is_member, and calls team_join. They share a folder, since mpirun passes on no descriptors.

#ifndef TEAM_H
#define TEAM_H

#include "measure.h"

#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define TEAM_VARIABLE "BENCH_TEAM"

enum {
    TEAM_MAX_SIZE = 32,
    TEAM_MAX_WATCHED = 64,
    TEAM_MAX_WAIT_MS = 1000,
    TEAM_PATIENCE_SECONDS = 120 // from one barrier to the next, before SIGALRM ends a member
};

typedef struct {
    int size;
    atomic_int joined;
    atomic_int waiting;
    label note;
    _Alignas(64) char board[];
} team_memory;

typedef struct {
    int rank;
    int size;
    void *board; // the caller's own bytes, in common
    const char *folder;
    team_memory *memory;
    int bells[TEAM_MAX_SIZE]; // a named pipe that wakes each member
} team;

// What ends the sleep of a member at a barrier, besides the barrier itself.
typedef struct {
    struct pollfd descriptors[TEAM_MAX_WATCHED];
    int count;
    int wait_ms;
} team_watch;

// Does what can't be put off while a member waits, and adds to `watch`.
typedef void team_chore(void *user, team_watch *watch);

// `descriptor` may be -1.
static inline void team_watch_add(team_watch *watch, int descriptor, int wait_ms) {
    watch->descriptors[watch->count++] = (struct pollfd){.fd = descriptor, .events = POLLIN};
    watch->wait_ms = wait_ms < watch->wait_ms ? wait_ms : watch->wait_ms;
}

static inline team_memory *team_map(const char *folder, size_t board_size) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/memory", folder);
    size_t size = sizeof(team_memory) + board_size;
    int file = open(path, O_RDWR | O_CREAT, 0600);
    require(file >= 0 && ftruncate(file, (off_t)size) == 0, path);
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(memory != MAP_FAILED, "mmap");
    close(file);
    return memory;
}

// -- The first process --

static inline pid_t team_spawn(const char *launcher, int size) {
    char program[PATH_MAX] = "";
    require(readlink("/proc/self/exe", program, sizeof program - 1) > 0, "/proc/self/exe");
    char count[16];
    snprintf(count, sizeof count, "%d", size);
    pid_t child = fork();
    require(child >= 0, "fork");
    if (child > 0) {
        return child;
    }
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (launcher) {
        execlp(launcher, launcher, "-n", count, program, (char *)NULL);
    } else {
        execl(program, program, (char *)NULL);
    }
    fail("%s: %s", launcher ? launcher : program, strerror(errno));
}

static inline void team_remove_folder(const char *folder) {
    DIR *listing = opendir(folder);
    require(listing != NULL, folder);
    for (struct dirent *entry = readdir(listing); entry; entry = readdir(listing)) {
        unlinkat(dirfd(listing), entry->d_name, 0);
    }
    closedir(listing);
    rmdir(folder);
}

// The members start with a copy of `board`, which comes back as they left it. A `launcher` such as
// mpirun may start them. If one fails, so does this process, and that ends the others.
static inline void team_run(int size, const char *launcher, void *board, size_t board_size) {
    char folder[] = "/dev/shm/hive-bench-XXXXXX";
    require(mkdtemp(folder) && setenv(TEAM_VARIABLE, folder, 1) == 0, folder);
    team_memory *memory = team_map(folder, board_size);
    memory->size = size;
    memory->note = (label){"the team"};
    memcpy(memory->board, board, board_size);
    for (int rank = 0; rank < size; rank++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/bell%d", folder, rank);
        require(mkfifo(path, 0600) == 0, path);
    }
    fflush(stdout);
    for (int i = 0; i < (launcher ? 1 : size); i++) {
        team_spawn(launcher, size);
    }
    int status = 0;
    while (status == 0 && wait(&status) > 0) {
    }
    team_remove_folder(folder);
    if (status != 0) {
        fail("%s: %s", memory->note.text,
             WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "a member failed");
    }
    memcpy(board, memory->board, board_size);
    munmap(memory, sizeof *memory + board_size);
}

// -- Members --

static inline bool team_is_member(void) {
    return getenv(TEAM_VARIABLE) != NULL;
}

static inline team team_join(size_t board_size) {
    team self = {.folder = getenv(TEAM_VARIABLE)};
    self.memory = team_map(self.folder, board_size);
    self.board = self.memory->board;
    self.size = self.memory->size;
    self.rank = atomic_fetch_add(&self.memory->joined, 1);
    for (int rank = 0; rank < self.size; rank++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/bell%d", self.folder, rank);
        self.bells[rank] = open(path, O_RDWR);
        require(self.bells[rank] >= 0, path);
    }
    return self;
}

// Names what the team is doing, for the message if a member fails.
static inline void team_note(const team *self, label note) {
    if (self->rank == 0) {
        self->memory->note = note;
    }
}

static inline team_watch team_prepare_sleep(const team *self, team_chore *chore, void *user) {
    team_watch watch = {.wait_ms = TEAM_MAX_WAIT_MS};
    team_watch_add(&watch, self->bells[self->rank], TEAM_MAX_WAIT_MS);
    if (chore) {
        chore(user, &watch);
    }
    return watch;
}

// A barrier. `chore` may be NULL. It sleeps, since spinning takes the cores from those who still
// work, and sched_yield puts the caller behind its own threads, which is unfair to Gloo.
static inline void team_meet(const team *self, team_chore *chore, void *user) {
    alarm(TEAM_PATIENCE_SECONDS);
    char ring = 0;
    team_watch watch = team_prepare_sleep(self, chore, user);
    if (atomic_fetch_add(&self->memory->waiting, 1) == self->size - 1) {
        atomic_store(&self->memory->waiting, 0);
        for (int i = 1; i < self->size; i++) {
            require(write(self->bells[(self->rank + i) % self->size], &ring, 1) == 1, "write");
        }
        return;
    }
    for (;;) {
        require(poll(watch.descriptors, watch.count, watch.wait_ms) >= 0 || errno == EINTR, "poll");
        if (watch.descriptors[0].revents) {
            require(read(self->bells[self->rank], &ring, 1) == 1, "read");
            return;
        }
        watch = team_prepare_sleep(self, chore, user);
    }
}

#endif
