// Averaging over a long link on the real kernel, with Linux's default socket buffers. Each of two
// members is a thread in a network namespace of its own, and the main thread holds back the packets
// between their TUN devices. It needs the right to make namespaces, which isolate.sh gives.

#define _GNU_SOURCE // NOLINT(bugprone-reserved-identifier): for unshare
#define HIVE_IMPLEMENTATION
#include "../../hive.h"

#include "values.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define ROUND_TRIP_MS 100.0
#define BYTES_PER_MS (1e9 / 8 / 1e3)
#define TENSOR_BYTES (256 * MIB)

enum {
    ROUNDS = 5,
    PACKET_BYTES = 65000 // so that the line itself takes little of a core
};

typedef struct packet {
    struct packet *next;
    double due_ms;
    size_t size;
    uint8_t bytes[];
} packet;

// A member, and the packets that are on their way from it.
typedef struct {
    int rank;
    int device;
    samples times;
    packet *first;
    packet **end;
    double sent_until_ms;
} member;

static pthread_barrier_t all_have_devices;
static int members_done;

// -- A member --

static void set_tcp_option(const char *name, const char *value) {
    char path[96];
    snprintf(path, sizeof path, "/proc/sys/net/ipv4/tcp_%s", name);
    FILE *file = fopen(path, "w");
    require(file && fputs(value, file) >= 0 && fclose(file) == 0, path);
}

static void set_host(int control, unsigned long request, uint32_t host) {
    struct ifreq interface = {.ifr_name = "line"};
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(host)};
    memcpy(&interface.ifr_addr, &address, sizeof address);
    require(ioctl(control, request, &interface) == 0, "setting the line's address");
}

// The member is 10.0.0.1 or 10.0.0.2.
static void enter_namespace(member *self) {
    require(unshare(CLONE_NEWNET) == 0, "making a network namespace");
    struct ifreq interface = {.ifr_name = "line", .ifr_flags = IFF_TUN | IFF_NO_PI};
    self->device = open("/dev/net/tun", O_RDWR | O_NONBLOCK);
    require(self->device >= 0 && ioctl(self->device, TUNSETIFF, &interface) == 0, "/dev/net/tun");
    int control = socket(AF_INET, SOCK_DGRAM, 0);
    set_host(control, SIOCSIFADDR, 0x0a000001U + (uint32_t)self->rank);
    set_host(control, SIOCSIFDSTADDR, 0x0a000002U - (uint32_t)self->rank);
    interface.ifr_mtu = PACKET_BYTES;
    require(ioctl(control, SIOCSIFMTU, &interface) == 0, "setting the line's MTU");
    interface.ifr_flags = IFF_UP;
    require(ioctl(control, SIOCSIFFLAGS, &interface) == 0, "starting the line");
    close(control);
    set_tcp_option("wmem", "4096 16384 4194304");
    set_tcp_option("rmem", "4096 131072 6291456");
    set_tcp_option("congestion_control", "reno");
}

static void average_rounds(member *self, hive_averager *averager) {
    static const library means = {.result = RESULT_MEAN};
    static const method used = {.family = "encrypted", .variant = "long", .calls = &means};
    job work = {.rank = self->rank, .size = 2, .count = TENSOR_BYTES / sizeof(float)};
    work.data = allocate(TENSOR_BYTES);
    work.out = work.data;
    for (size_t round = 0; round < ROUNDS; round++) {
        values_fill(&work, round);
        hive_tensor tensor = {.data = work.data, .count = work.count};
        double start_ms = wall_ms();
        hive_op *op = hive_average(averager, &tensor, 1, 1, NULL);
        if (hive_wait(op) != HIVE_OK) {
            fail("%s", hive_op_message(op));
        }
        samples_add(&self->times, wall_ms() - start_ms);
        hive_op_free(op);
        values_check(&used, &work, round);
    }
    free(work.data);
}

static void *run_member(void *argument) {
    member *self = argument;
    enter_namespace(self);
    pthread_barrier_wait(&all_have_devices);
    hive_config config = {
        .listen = "0.0.0.0:4000", .peers = self->rank ? "10.0.0.1:4000" : NULL, .secret = "bench"};
    hive_averager_config meeting = {.name = "bench", .group_size = 2, .min_group_size = 2};
    hive_error error;
    hive_node *node = hive_open(&config, &error);
    hive_averager *averager = node ? hive_averager_open(node, &meeting, &error) : NULL;
    if (!averager) {
        fail("%s", error.message);
    }
    average_rounds(self, averager);
    hive_averager_close(averager);
    hive_close(node);
    __atomic_add_fetch(&members_done, 1, __ATOMIC_RELEASE);
    return NULL;
}

// -- The line --

// Like a router, it queues for a round trip at most, and drops the rest.
static void take_packets(member *sender) {
    static uint8_t bytes[PACKET_BYTES];
    ssize_t size = 0;
    while ((size = read(sender->device, bytes, sizeof bytes)) > 0) {
        double now_ms = wall_ms();
        double start_ms = sender->sent_until_ms > now_ms ? sender->sent_until_ms : now_ms;
        if (start_ms - now_ms > ROUND_TRIP_MS) {
            continue;
        }
        sender->sent_until_ms = start_ms + (double)size / BYTES_PER_MS;
        packet *held = malloc(sizeof *held + (size_t)size);
        require(held != NULL, "malloc");
        *held = (packet){NULL, sender->sent_until_ms + ROUND_TRIP_MS / 2, (size_t)size};
        memcpy(held->bytes, bytes, held->size);
        *sender->end = held;
        sender->end = &held->next;
    }
}

static void deliver_packets(member *sender, const member *receiver) {
    while (sender->first && sender->first->due_ms <= wall_ms()) {
        packet *due = sender->first;
        require(write(receiver->device, due->bytes, due->size) > 0, "delivering a packet");
        sender->first = due->next;
        sender->end = due->next ? sender->end : &sender->first;
        free(due);
    }
}

int main(void) {
    static member members[2];
    pthread_t threads[2];
    pthread_barrier_init(&all_have_devices, NULL, 3);
    for (int rank = 0; rank < 2; rank++) {
        members[rank] = (member){.rank = rank, .end = &members[rank].first};
        errno = pthread_create(&threads[rank], NULL, run_member, &members[rank]);
        require(errno == 0, "pthread_create");
    }
    pthread_barrier_wait(&all_have_devices);
    struct pollfd devices[2] = {{members[0].device, POLLIN, 0}, {members[1].device, POLLIN, 0}};
    while (__atomic_load_n(&members_done, __ATOMIC_ACQUIRE) < 2) {
        poll(devices, 2, 1);
        for (int rank = 0; rank < 2; rank++) {
            take_packets(&members[rank]);
            deliver_packets(&members[rank], &members[1 - rank]);
        }
    }
    for (int rank = 0; rank < 2; rank++) {
        pthread_join(threads[rank], NULL);
    }
    double first_ms = members[1].times.values[0];
    double median_ms = samples_median(&members[1].times);
    printf("A real link: %.0f ms round trip, 1 Gbit/s each way, default buffers; encrypted\n\n",
           ROUND_TRIP_MS);
    printf("%s in place\n  members  first, ms  median, ms   part of the link's rate\n",
           size_label(TENSOR_BYTES).text);
    printf("  %7d %10.0f %11.0f   %s\n", 2, first_ms, median_ms,
           verdict(TENSOR_BYTES / BYTES_PER_MS / median_ms, AT_LEAST, 0.8).text);
    return 0;
}
