// A model of kqueue on epoll, so that the tests of sockets can run that backend on Linux. Build
// with -U__linux__ -D_GNU_SOURCE -isystem fuzz/kqueue. Where the systems differ, it has FreeBSD's
// rules:
//
//   - A change that carries EV_CLEAR takes back a user event's trigger.
//   - A socket's buffer that is over the limit is refused, and not lowered to it.

#ifndef KQUEUE_MODEL_H
#define KQUEUE_MODEL_H

#include <errno.h>
#include <stdint.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

struct kevent {
    uintptr_t ident;
    short filter;
    unsigned short flags;
    unsigned fflags;
    int64_t data;
    void *udata;
};

enum {
    EVFILT_READ = -1,
    EVFILT_WRITE = -2,
    EVFILT_USER = -11,
    EV_ADD = 0x1,
    EV_CLEAR = 0x20,
    EV_ERROR = 0x4000,
    EV_EOF = 0x8000,
    NOTE_TRIGGER = 1 << 24,
    KQUEUE_MAX_DESCRIPTORS = 65536,
    KQUEUE_MAX_EVENTS = 64,
    KQUEUE_MAX_BUFFER = 1 << 17 // below Linux's, so that a test can tell
};

#define EV_SET(event, ident, filter, flags, notes, data, user)                                     \
    (*(event) = (struct kevent){(uintptr_t)(ident), filter, flags, notes, data, user})

// By descriptor. A queue's user event is an eventfd, which is closed when its number comes again.
static struct {
    int user_event;
    void *user;
    int writes;
} kqueue_states[KQUEUE_MAX_DESCRIPTORS];

static inline int kqueue(void) {
    int queue = epoll_create1(0);
    if (queue >= 0 && kqueue_states[queue].user_event) {
        close(kqueue_states[queue].user_event);
        kqueue_states[queue].user_event = 0;
    }
    return queue;
}

static inline int kqueue_change_user_event(int queue, const struct kevent *change) {
    int *event = &kqueue_states[queue].user_event;
    eventfd_t triggers = 0;
    if (change->flags & EV_ADD) {
        *event = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
        return epoll_ctl(queue, EPOLL_CTL_ADD, *event, &(struct epoll_event){EPOLLIN, {.fd = -1}});
    }
    if (change->flags & EV_CLEAR) {
        eventfd_read(*event, &triggers);
        return 0;
    }
    return change->fflags & NOTE_TRIGGER ? eventfd_write(*event, 1) : 0;
}

// The filter for writing is added after that for reading.
static inline int kqueue_watch(int queue, const struct kevent *change) {
    int socket = (int)change->ident;
    int writes = change->filter == EVFILT_WRITE;
    kqueue_states[socket].user = change->udata;
    kqueue_states[socket].writes = writes;
    struct epoll_event wanted = {EPOLLIN | EPOLLRDHUP, {.fd = socket}};
    wanted.events |= (change->flags & EV_CLEAR ? EPOLLET : 0) | (writes ? EPOLLOUT : 0);
    return epoll_ctl(queue, writes ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, socket, &wanted);
}

// Returns how many events it has written: one for each filter that is ready.
static inline int kqueue_report(int queue, struct epoll_event found, struct kevent *out) {
    int socket = found.data.fd;
    if (socket < 0) {
        eventfd_t triggers = 0;
        eventfd_read(kqueue_states[queue].user_event, &triggers);
        EV_SET(out, 0, EVFILT_USER, 0, 0, 0, NULL);
        return 1;
    }
    int count = 0;
    void *user = kqueue_states[socket].user;
    unsigned short failed = found.events & (EPOLLHUP | EPOLLERR) ? EV_EOF : 0;
    unsigned short ended = found.events & EPOLLRDHUP ? EV_EOF : failed;
    if (ended || (found.events & EPOLLIN)) {
        EV_SET(&out[count++], socket, EVFILT_READ, ended, 0, 0, user);
    }
    if (kqueue_states[socket].writes && (failed || (found.events & EPOLLOUT))) {
        EV_SET(&out[count++], socket, EVFILT_WRITE, failed, 0, 0, user);
    }
    return count;
}

static inline int kevent(int queue, const struct kevent *changes, int change_count,
                         struct kevent *out, int room, const struct timespec *wait) {
    for (const struct kevent *change = changes; change_count-- > 0; change++) {
        if ((change->filter == EVFILT_USER ? kqueue_change_user_event : kqueue_watch)(queue,
                                                                                      change)) {
            return -1;
        }
    }
    struct epoll_event found[KQUEUE_MAX_EVENTS];
    int most = room > 2 * KQUEUE_MAX_EVENTS ? KQUEUE_MAX_EVENTS : (room + 1) / 2;
    int found_count = room > 0 ? epoll_pwait2(queue, found, most, wait, NULL) : 0;
    int count = 0;
    for (int i = 0; i < found_count; i++) {
        count += kqueue_report(queue, found[i], out + count);
    }
    return found_count < 0 ? -1 : count;
}

static inline int kqueue_set_option(int socket, int level, int name, const void *value,
                                    socklen_t size) {
    if (level == SOL_SOCKET && name == SO_RCVBUF && *(const int *)value > KQUEUE_MAX_BUFFER) {
        errno = ENOBUFS;
        return -1;
    }
    return setsockopt(socket, level, name, value, size);
}

#define setsockopt kqueue_set_option

#endif
