// The baseline: bare sockets that move an all-reduce's bytes over a full mesh, and do nothing else.
//
// A member sends each peer that peer's share of `data`, and then its own share. It receives into
// `out`. Nothing is summed or framed, and the second half doesn't wait for the first to arrive.

#ifndef WITH_SOCKETS_H
#define WITH_SOCKETS_H

#include "method.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

// The most that one call moves. Peers take turns, so bytes are read while they are in cache.
#define SOCKETS_CHUNK (256 * KIB)

typedef struct {
    int listener;
    int peers[MAX_PROCESSES];
} sockets_mesh;

// What is left to move in one direction.
typedef struct {
    struct iovec parts[2];
} sockets_flow;

static void sockets_listen(method *self, const job *work, label *address) {
    sockets_mesh *mesh = allocate(sizeof *mesh);
    self->state = mesh;
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(work->host)};
    socklen_t size = sizeof own;
    mesh->listener = socket(AF_INET, SOCK_STREAM, 0);
    require(bind(mesh->listener, (struct sockaddr *)&own, size) == 0 &&
                listen(mesh->listener, MAX_PROCESSES) == 0 &&
                getsockname(mesh->listener, (struct sockaddr *)&own, &size) == 0,
            "listen");
    memcpy(address, &own, sizeof own);
}

// Each member dials those before it, and says who it is.
static void sockets_connect(method *self, const job *work, const label *addresses) {
    sockets_mesh *mesh = self->state;
    for (int i = 0; i < work->size - 1; i++) {
        int peer = i;
        int link;
        if (i < work->rank) {
            struct sockaddr_in address;
            memcpy(&address, &addresses[peer], sizeof address);
            link = socket(AF_INET, SOCK_STREAM, 0);
            require(connect(link, (struct sockaddr *)&address, sizeof address) == 0, "connect");
            require(write(link, &work->rank, sizeof work->rank) == sizeof work->rank, "write");
        } else {
            link = accept(mesh->listener, NULL, NULL);
            require(recv(link, &peer, sizeof peer, MSG_WAITALL) == sizeof peer, "accept");
            require(peer > work->rank && peer < work->size, "a stranger connected");
        }
        int on = 1;
        require(setsockopt(link, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "TCP_NODELAY");
        mesh->peers[peer] = link;
    }
    close(mesh->listener);
}

static struct iovec sockets_share(const job *work, float *tensor, int rank) {
    size_t start = share_start(work, rank);
    return (struct iovec){tensor + start, (share_start(work, rank + 1) - start) * sizeof(float)};
}

static bool sockets_pending(const sockets_flow *flow) {
    return flow->parts[0].iov_len + flow->parts[1].iov_len > 0;
}

static void sockets_move(int link, sockets_flow *flow, bool sending) {
    sockets_flow chunk = *flow;
    size_t room = SOCKETS_CHUNK;
    for (int i = 0; i < 2; i++) {
        chunk.parts[i].iov_len = chunk.parts[i].iov_len < room ? chunk.parts[i].iov_len : room;
        room -= chunk.parts[i].iov_len;
    }
    struct msghdr message = {.msg_iov = chunk.parts, .msg_iovlen = 2};
    ssize_t result = sending ? sendmsg(link, &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                             : recvmsg(link, &message, MSG_DONTWAIT);
    if (result == 0) {
        fail("a peer closed its socket");
    }
    require(result > 0 || errno == EAGAIN, sending ? "sendmsg" : "recvmsg");
    size_t moved = result > 0 ? (size_t)result : 0;
    for (int i = 0; i < 2; i++) {
        size_t part = moved < flow->parts[i].iov_len ? moved : flow->parts[i].iov_len;
        flow->parts[i].iov_base = (char *)flow->parts[i].iov_base + part;
        flow->parts[i].iov_len -= part;
        moved -= part;
    }
}

static void sockets_run(method *self, const job *work) {
    const sockets_mesh *mesh = self->state;
    int peer_count = work->size - 1;
    struct pollfd links[MAX_PROCESSES];
    sockets_flow sends[MAX_PROCESSES];
    sockets_flow receives[MAX_PROCESSES];
    for (int i = 0; i < peer_count; i++) {
        int peer = (work->rank + 1 + i) % work->size;
        links[i] = (struct pollfd){.fd = mesh->peers[peer], .revents = POLLOUT};
        sends[i].parts[0] = sockets_share(work, work->data, peer);
        sends[i].parts[1] = sockets_share(work, work->data, work->rank);
        receives[i].parts[0] = sockets_share(work, work->out, work->rank);
        receives[i].parts[1] = sockets_share(work, work->out, peer);
    }
    for (;;) {
        int wanted = 0;
        for (int i = 0; i < peer_count; i++) {
            if (links[i].revents & POLLOUT) {
                sockets_move(links[i].fd, &sends[i], true);
            }
            if (links[i].revents & ~POLLOUT) {
                sockets_move(links[i].fd, &receives[i], false);
            }
            links[i].events = (short)((sockets_pending(&sends[i]) ? POLLOUT : 0) |
                                      (sockets_pending(&receives[i]) ? POLLIN : 0));
            wanted |= links[i].events;
        }
        if (!wanted) {
            return;
        }
        while (poll(links, peer_count, -1) < 0) {
            require(errno == EINTR, "poll");
        }
    }
}

// The sockets close with the process.
static void sockets_close(method *self) {
    free(self->state);
}

static const library sockets_library = {.listen = sockets_listen,
                                        .connect = sockets_connect,
                                        .run = sockets_run,
                                        .close = sockets_close,
                                        .result = RESULT_COPIES};

#endif
