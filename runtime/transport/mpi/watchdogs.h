// Reports a rank that cannot report itself: one that was killed, or that hangs inside MPI.
#ifndef OSH_RUNTIME_TRANSPORT_MPI_WATCHDOGS_H
#define OSH_RUNTIME_TRANSPORT_MPI_WATCHDOGS_H

#include "runtime/transport/transport.h"

#include <pthread.h>
#include <stdatomic.h>

// The latest activity of a rank, in memory that it shares with its watcher.
typedef struct osh_rank_status {
    int rank;
    bool has_reported; // the process has given its own reason for ending
    bool is_waiting;
    char activity[OSH_ERROR_SIZE / 2];
} osh_rank_status;

// Forks a child that calls `on_fatal` with the status if this process is killed. NULL on failure.
osh_rank_status *osh_start_watcher(osh_fatal_handler *on_fatal);

// A time deadline_alarm on MPI's own blocking calls.
typedef struct osh_alarm {
    double seconds;
    osh_fatal_handler *on_fatal;
    pthread_t thread;
    atomic_bool is_stopped;
} osh_alarm;

// Kills the process unless it is is_stopped in time. False if it could not be started.
bool osh_start_alarm(osh_alarm *deadline_alarm);
void osh_stop_alarm(osh_alarm *deadline_alarm);

#endif
