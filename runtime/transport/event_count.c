#include "runtime/transport/event_count.h"

#include "runtime/transport/transport.h"

#include <sched.h>
#include <unistd.h>

enum { SPIN_COUNT = 256 };
static const double OVERSUBSCRIBED_AWAKE_SECONDS = 1e-3, MAX_SLEEP_SECONDS = 3600;

int osh_count_cores(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? (int)sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&cores);
}

void osh_event_count_init(osh_event_count *event, int thread_count, double awake_seconds) {
    atomic_init(&event->sleeper_count, 0);
    event->spins = thread_count <= osh_count_cores();
    event->awake_seconds = event->spins ? awake_seconds : OVERSUBSCRIBED_AWAKE_SECONDS;
    pthread_mutex_init(&event->mutex, NULL);
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&event->condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void osh_event_count_destroy(osh_event_count *event) {
    pthread_cond_destroy(&event->condition);
    pthread_mutex_destroy(&event->mutex);
}

static bool has_reached(const atomic_uint *counter, unsigned target) {
    return (int)(atomic_load(counter) - target) >= 0;
}

static bool should_wake(const atomic_uint *counter, unsigned target, const atomic_bool *stop) {
    return has_reached(counter, target) || (stop && atomic_load(stop));
}

static void pause_core(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

bool osh_event_count_wait_until(osh_event_count *event, const atomic_uint *counter, unsigned target,
                                const atomic_bool *stop, double timeout) {
    for (int spins = event->spins ? SPIN_COUNT : 1; spins; spins--, pause_core())
        if (has_reached(counter, target))
            return true;
    double start = osh_read_clock(), now = start;
    for (; now < start + event->awake_seconds; now = osh_read_clock()) {
        if (should_wake(counter, target, stop))
            return has_reached(counter, target);
        sched_yield();
    }
    pthread_mutex_lock(&event->mutex);
    atomic_fetch_add(&event->sleeper_count, 1);
    for (; !should_wake(counter, target, stop) && now < start + timeout; now = osh_read_clock()) {
        double until = start + timeout < now + MAX_SLEEP_SECONDS ? start + timeout : now + MAX_SLEEP_SECONDS;
        struct timespec deadline = {(time_t)until, (long)(1e9 * (until - (double)(time_t)until))};
        pthread_cond_timedwait(&event->condition, &event->mutex, &deadline);
    }
    atomic_fetch_sub(&event->sleeper_count, 1);
    pthread_mutex_unlock(&event->mutex);
    return has_reached(counter, target);
}

void osh_event_count_notify_all(osh_event_count *event) {
    if (!atomic_load(&event->sleeper_count))
        return;
    pthread_mutex_lock(&event->mutex);
    pthread_cond_broadcast(&event->condition);
    pthread_mutex_unlock(&event->mutex);
}
