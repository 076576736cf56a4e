// Open MPI as a method, over TCP on loopback. Each has a communicator of its own, and its
// `algorithm` is a value of coll_tuned_allreduce_algorithm.

#ifndef WITH_MPI_H
#define WITH_MPI_H

#include "method.h"

#include <mpi.h>

static int mpi_users;

// For mpirun and the members to inherit. Open MPI spins while it waits, so it is told to yield.
static void mpi_set_environment(void) {
    static const char *const settings[][2] = {{"OMPI_MCA_pml", "ob1"},
                                              {"OMPI_MCA_btl", "tcp,self"},
                                              {"OMPI_MCA_btl_tcp_if_include", "lo"},
                                              {"OMPI_MCA_oob_tcp_if_include", "lo"},
                                              {"OMPI_MCA_coll", "tuned,basic,libnbc,self"},
                                              {"OMPI_MCA_coll_tuned_use_dynamic_rules", "1"},
                                              {"OMPI_MCA_mpi_yield_when_idle", "1"},
                                              {"OMPI_MCA_rmaps_base_oversubscribe", "1"},
                                              {"OMPI_MCA_hwloc_base_binding_policy", "none"},
                                              {"OMPI_ALLOW_RUN_AS_ROOT", "1"},
                                              {"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"}};
    for (int i = 0; i < COUNT_OF(settings); i++) {
        require(setenv(settings[i][0], settings[i][1], 1) == 0, "setenv");
    }
}

// A communicator keeps the algorithm that was set when it was made.
static void mpi_set_algorithm(int algorithm) {
    int index;
    int count;
    MPI_T_cvar_handle handle;
    if (MPI_T_cvar_get_index("coll_tuned_allreduce_algorithm", &index) != MPI_SUCCESS ||
        MPI_T_cvar_handle_alloc(index, NULL, &handle, &count) != MPI_SUCCESS ||
        MPI_T_cvar_write(handle, &algorithm) != MPI_SUCCESS) {
        fail("Open MPI refuses all-reduce algorithm %d", algorithm);
    }
    MPI_T_cvar_handle_free(&handle);
}

static void mpi_connect(method *self, const job *work, const label *addresses) {
    (void)work;
    (void)addresses;
    if (mpi_users++ == 0) {
        int threads;
        MPI_Init(NULL, NULL);
        MPI_T_init_thread(MPI_THREAD_SINGLE, &threads);
    }
    mpi_set_algorithm(self->algorithm);
    MPI_Comm communicator;
    MPI_Comm_dup(MPI_COMM_WORLD, &communicator);
    self->state = communicator;
}

static void mpi_run(method *self, const job *work) {
    MPI_Allreduce(self->in_place ? MPI_IN_PLACE : work->data,
                  self->in_place ? work->data : work->out, (int)work->count, MPI_FLOAT, MPI_SUM,
                  self->state);
}

// Open MPI sends only inside its calls, and has no descriptor to wait for.
static void mpi_flush(method *self, wait_set *waits) {
    int found;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, self->state, &found, MPI_STATUS_IGNORE);
    wait_set_add(waits, -1, 1);
}

static void mpi_close(method *self) {
    MPI_Comm communicator = self->state;
    MPI_Comm_free(&communicator);
    if (--mpi_users == 0) {
        MPI_T_finalize();
        MPI_Finalize();
    }
}

static const library mpi_library = {.connect = mpi_connect,
                                    .run = mpi_run,
                                    .flush = mpi_flush,
                                    .close = mpi_close,
                                    .result = RESULT_SUM,
                                    .launcher = "mpirun",
                                    .best_only = true};

#endif
