// Runs copies of this program, the members, with memory in common and a barrier.
//
// The first process calls processes_run and sleeps until the members have ended. A member, in which
// processes_is_member is true, calls processes_join. They share a folder, since mpirun passes on no
// descriptors.

#ifndef PROCESSES_H
#define PROCESSES_H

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

#define PROCESSES_FOLDER_VARIABLE "BENCH_SHARED_FOLDER"

enum {
    MAX_PROCESSES = 64,
    WAIT_SET_MAX_DESCRIPTORS = 64,
    WAIT_SET_MAX_MS = 1000,
    BARRIER_TIMEOUT_SECONDS = 120 // from one barrier to the next, before SIGALRM ends a member
};

typedef struct {
    int size;
    atomic_int joined;
    atomic_int waiting;
    label note;
    _Alignas(64) char shared[];
} processes_memory;

typedef struct {
    int rank;
    int size;
    void *shared; // the caller's own bytes, in common
    const char *folder;
    processes_memory *memory;
    int wake_pipes[MAX_PROCESSES]; // a named pipe that wakes each member
} process;

// What ends the sleep of a member at a barrier, besides the barrier itself.
typedef struct {
    struct pollfd descriptors[WAIT_SET_MAX_DESCRIPTORS];
    int count;
    int wait_ms;
} wait_set;

// Does what can't be put off while a member waits, and adds to `waits`.
typedef void barrier_callback(void *user, wait_set *waits);

// `descriptor` may be -1.
static inline void wait_set_add(wait_set *waits, int descriptor, int wait_ms) {
    waits->descriptors[waits->count++] = (struct pollfd){.fd = descriptor, .events = POLLIN};
    waits->wait_ms = wait_ms < waits->wait_ms ? wait_ms : waits->wait_ms;
}

static inline processes_memory *processes_map(const char *folder, size_t shared_size) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/memory", folder);
    size_t size = sizeof(processes_memory) + shared_size;
    int file = open(path, O_RDWR | O_CREAT, 0600);
    require(file >= 0 && ftruncate(file, (off_t)size) == 0, path);
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(memory != MAP_FAILED, "mmap");
    close(file);
    return memory;
}

// -- The first process --

static inline pid_t processes_spawn(const char *launcher, int size) {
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

static inline void processes_remove_folder(const char *folder) {
    DIR *listing = opendir(folder);
    require(listing != NULL, folder);
    for (struct dirent *entry = readdir(listing); entry; entry = readdir(listing)) {
        unlinkat(dirfd(listing), entry->d_name, 0);
    }
    closedir(listing);
    rmdir(folder);
}

// The members start with a copy of `shared`, which comes back as they left it. A `launcher` such as
// mpirun may start them. If one fails, so does this process, and that ends the others.
static inline void processes_run(int size, const char *launcher, void *shared, size_t shared_size) {
    char folder[] = "/dev/shm/hive-bench-XXXXXX";
    require(mkdtemp(folder) && setenv(PROCESSES_FOLDER_VARIABLE, folder, 1) == 0, folder);
    processes_memory *memory = processes_map(folder, shared_size);
    memory->size = size;
    memory->note = (label){"the team"};
    memcpy(memory->shared, shared, shared_size);
    for (int rank = 0; rank < size; rank++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/wake%d", folder, rank);
        require(mkfifo(path, 0600) == 0, path);
    }
    fflush(stdout);
    for (int i = 0; i < (launcher ? 1 : size); i++) {
        processes_spawn(launcher, size);
    }
    int status = 0;
    while (status == 0 && wait(&status) > 0) {
    }
    processes_remove_folder(folder);
    if (status != 0) {
        fail("%s: %s", memory->note.text,
             WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "a member failed");
    }
    memcpy(shared, memory->shared, shared_size);
    munmap(memory, sizeof *memory + shared_size);
}

// -- Members --

static inline bool processes_is_member(void) {
    return getenv(PROCESSES_FOLDER_VARIABLE) != NULL;
}

static inline process processes_join(size_t shared_size) {
    process self = {.folder = getenv(PROCESSES_FOLDER_VARIABLE)};
    self.memory = processes_map(self.folder, shared_size);
    self.shared = self.memory->shared;
    self.size = self.memory->size;
    self.rank = atomic_fetch_add(&self.memory->joined, 1);
    for (int rank = 0; rank < self.size; rank++) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/wake%d", self.folder, rank);
        self.wake_pipes[rank] = open(path, O_RDWR);
        require(self.wake_pipes[rank] >= 0, path);
    }
    return self;
}

// Names what the members are doing, for the message if a member fails.
static inline void processes_note(const process *self, label note) {
    if (self->rank == 0) {
        self->memory->note = note;
    }
}

static inline wait_set processes_prepare_sleep(const process *self, barrier_callback *callback,
                                               void *user) {
    wait_set waits = {.wait_ms = WAIT_SET_MAX_MS};
    wait_set_add(&waits, self->wake_pipes[self->rank], WAIT_SET_MAX_MS);
    if (callback) {
        callback(user, &waits);
    }
    return waits;
}

// A barrier. `callback` may be NULL. It sleeps, since spinning takes the cores from those who still
// work, and sched_yield puts the caller behind its own threads, which is unfair to Gloo.
static inline void processes_barrier(const process *self, barrier_callback *callback, void *user) {
    alarm(BARRIER_TIMEOUT_SECONDS);
    char byte = 0;
    wait_set waits = processes_prepare_sleep(self, callback, user);
    if (atomic_fetch_add(&self->memory->waiting, 1) == self->size - 1) {
        atomic_store(&self->memory->waiting, 0);
        for (int i = 1; i < self->size; i++) {
            require(write(self->wake_pipes[(self->rank + i) % self->size], &byte, 1) == 1, "write");
        }
        return;
    }
    for (;;) {
        require(poll(waits.descriptors, waits.count, waits.wait_ms) >= 0 || errno == EINTR, "poll");
        if (waits.descriptors[0].revents) {
            require(read(self->wake_pipes[self->rank], &byte, 1) == 1, "read");
            return;
        }
        waits = processes_prepare_sleep(self, callback, user);
    }
}

#endif
