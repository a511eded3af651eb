// A thread that calls a function when a deadline passes. NCCL's calls and kernels have no timeout of their own.
#ifndef OSH_RUNTIME_CUDA_WATCHDOG_H
#define OSH_RUNTIME_CUDA_WATCHDOG_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

typedef struct osh_watchdog {
    void (*on_timeout)(void *context); // called once, on the watchdog's thread
    void *context;
    _Atomic double deadline;
    atomic_bool is_running;
    pthread_t thread;
} osh_watchdog;

// Starts with no deadline. False if the thread cannot be created.
bool osh_watchdog_start(osh_watchdog *watchdog, void (*on_timeout)(void *), void *context);
// Replaces the deadline with one `timeout` seconds from now, which may be infinite.
void osh_watchdog_set_timeout(osh_watchdog *watchdog, double timeout);
// Does nothing to a watchdog that is all zeros.
void osh_watchdog_stop(osh_watchdog *watchdog);

#endif
