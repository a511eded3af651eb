// Creates the communicators of each transport.
#ifndef OSH_RUNTIME_TRANSPORT_TRANSPORTS_H
#define OSH_RUNTIME_TRANSPORT_TRANSPORTS_H

#include "runtime/transport/transport.h"

// The communicators of ranks that are threads of this process.
typedef struct osh_threads osh_threads;

// NULL when out of memory.
osh_threads *osh_threads_new(int rank_count, double timeout);
void osh_threads_free(osh_threads *threads);
osh_shared_comm *osh_threads_get_comm(osh_threads *threads, int rank);
// Clears the error of an aborted job. No rank may be in a collective.
void osh_threads_reset(osh_threads *threads);

// Whether an MPI launcher started this process.
bool osh_is_mpi_launched(void);
// Loads the MPI module that matches the launcher, and joins the job. On failure returns NULL and fills `error`.
osh_message_comm *osh_open_mpi_comm(double timeout, osh_fatal_handler *on_fatal, char error[OSH_ERROR_SIZE]);

#endif
