// What the tests use of POSIX, and mingw-w64 lacks.

#ifndef WINDOWS_TESTS_H
#define WINDOWS_TESTS_H

#include <direct.h>
#include <fcntl.h>
#include <io.h>
#include <process.h>

// Names that windows.h has taken.
#undef near
#undef far
#define byte one_byte
#define SIZE TEST_SIZE

static char *mkdtemp(char *template) {
    unsigned tag = 0;
    hivei_system_random(&tag, sizeof tag);
    snprintf(template + strlen(template) - 6, 7, "%06x", tag & 0xffffff);
    _mkdir("/tmp");
    return _mkdir(template) == 0 ? template : NULL;
}

enum {
    F_GETFD = 1,
    FD_CLOEXEC = 1
};

// Of a handle, such as a socket or an event.
static int fcntl(int descriptor, int command) {
    (void)command;
    DWORD flags = 0;
    if (!GetHandleInformation(LongToHandle(descriptor), &flags)) {
        return -1;
    }
    return flags & HANDLE_FLAG_INHERIT ? 0 : FD_CLOEXEC;
}

// -- Patterns with wildcards in their last part --

typedef struct {
    size_t gl_pathc;
    char *gl_pathv[16];
} glob_t;

static int glob(const char *pattern, int flags, const void *on_error, glob_t *found) {
    (void)flags, (void)on_error;
    struct _finddata_t entry;
    intptr_t search = _findfirst(pattern, &entry);
    found->gl_pathc = 0;
    for (bool has_one = search != -1; has_one && found->gl_pathc < HIVEI_COUNT(found->gl_pathv);
         has_one = _findnext(search, &entry) == 0) {
        hivei_path path;
        snprintf(path.text, sizeof path.text, "%.*s%s", (int)hivei_path_folder_size(pattern),
                 pattern, entry.name);
        found->gl_pathv[found->gl_pathc++] = _strdup(path.text);
    }
    return search == -1 ? -1 : _findclose(search);
}

static void globfree(glob_t *found) {
    while (found->gl_pathc > 0) {
        free(found->gl_pathv[--found->gl_pathc]);
    }
}

// -- Memory that can be made unreadable --

enum {
    PROT_NONE = 0,
    PROT_READ = 1,
    PROT_WRITE = 2,
    MAP_PRIVATE = 1,
    MAP_ANONYMOUS = 2
};

#define MAP_FAILED NULL

static void *mmap(void *place, size_t size, int protection, int flags, int file, long offset) {
    (void)flags, (void)file, (void)offset;
    return VirtualAlloc(place, size, MEM_RESERVE | MEM_COMMIT,
                        protection ? PAGE_READWRITE : PAGE_NOACCESS);
}

static int mprotect(void *memory, size_t size, int protection) {
    DWORD before = 0;
    return VirtualProtect(memory, size, protection ? PAGE_READWRITE : PAGE_NOACCESS, &before) ? 0
                                                                                              : -1;
}

static int munmap(void *memory, size_t size) {
    (void)size;
    return VirtualFree(memory, 0, MEM_RELEASE) ? 0 : -1;
}

// -- Waiting for nodes' descriptors --

struct test_pollfd {
    int fd;
    short events;
    short revents;
};

// Beyond the most that one wait takes, it looks at all each millisecond.
static int test_poll(struct test_pollfd *watched, size_t count, int wait_ms) {
    HANDLE events[MAXIMUM_WAIT_OBJECTS] = {GetCurrentThread()};
    DWORD used = 1;
    for (size_t i = 0; i < count && used < MAXIMUM_WAIT_OBJECTS; i++) {
        events[used] = LongToHandle(watched[i].fd);
        used += watched[i].fd >= 0;
    }
    WaitForMultipleObjects(used, events, FALSE,
                           used < MAXIMUM_WAIT_OBJECTS ? (DWORD)wait_ms : wait_ms != 0);
    int ready = 0;
    for (size_t i = 0; i < count; i++) {
        watched[i].revents =
            watched[i].fd >= 0 && hivei_wait_readable(watched[i].fd, -1, 0) ? POLLIN : 0;
        ready += watched[i].revents != 0;
    }
    return ready;
}

#define pollfd test_pollfd
#define poll test_poll

#endif
