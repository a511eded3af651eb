// An event count: a waiter spins, then yields, then sleeps until a counter reaches a target.
#ifndef OSH_RUNTIME_TRANSPORT_EVENT_COUNT_H
#define OSH_RUNTIME_TRANSPORT_EVENT_COUNT_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>

typedef struct osh_event_count {
    atomic_int sleeper_count;
    bool spins;
    double awake_seconds;
    pthread_mutex_t mutex;
    pthread_cond_t condition;
} osh_event_count;

// The number of cores in this process's affinity mask.
int osh_count_cores(void);

// Waiters spin only if each of `thread_count` competing threads has a core. A waiter sleeps after `awake_seconds`,
// and not earlier, because the scheduler often wakes a sleeping thread on a busy core.
void osh_event_count_init(osh_event_count *event, int thread_count, double awake_seconds);
void osh_event_count_destroy(osh_event_count *event);
// Waits until `counter`, which may wrap, reaches `target`. Returns false if `timeout` seconds (possibly infinite)
// elapse first, or if `stop` (possibly NULL) is set.
bool osh_event_count_wait_until(osh_event_count *event, const atomic_uint *counter, unsigned target,
                                const atomic_bool *stop, double timeout);
// Call it after changing a `counter` or `stop` flag that a thread may be waiting for.
void osh_event_count_notify_all(osh_event_count *event);

#endif
