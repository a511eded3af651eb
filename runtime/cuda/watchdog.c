#include "runtime/cuda/watchdog.h"

#include "runtime/transport/transport.h"

#include <math.h>
#include <unistd.h>

enum { POLL_MICROSECONDS = 50000 };

static void *poll_deadline(void *data) {
    osh_watchdog *watchdog = data;
    for (; watchdog->is_running; usleep(POLL_MICROSECONDS)) {
        if (osh_read_clock() > watchdog->deadline) {
            watchdog->on_timeout(watchdog->context);
            break;
        }
    }
    return NULL;
}

bool osh_watchdog_start(osh_watchdog *watchdog, void (*on_timeout)(void *), void *context) {
    *watchdog = (osh_watchdog){.on_timeout = on_timeout, .context = context, .deadline = INFINITY, .is_running = true};
    if (pthread_create(&watchdog->thread, NULL, poll_deadline, watchdog))
        watchdog->is_running = false;
    return watchdog->is_running;
}

void osh_watchdog_set_timeout(osh_watchdog *watchdog, double timeout) {
    watchdog->deadline = osh_read_clock() + timeout;
}

void osh_watchdog_stop(osh_watchdog *watchdog) {
    if (atomic_exchange(&watchdog->is_running, false))
        pthread_join(watchdog->thread, NULL);
}
