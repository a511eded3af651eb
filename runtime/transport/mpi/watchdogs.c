#include "runtime/transport/mpi/watchdogs.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

// Waits until the process is gone. A launcher ends the surviving ranks by process group, watchers and all, so only
// the rank that died first is reported.
static _Noreturn void watch_parent(int parent_pipe, const osh_rank_status *status, osh_fatal_handler *on_fatal) {
    prctl(PR_SET_NAME, "rank-watcher");
    while (read(parent_pipe, &(char){0}, 1) < 0 && errno == EINTR)
        ;
    char message[OSH_ERROR_SIZE];
    snprintf(message, sizeof message, "rank %d was killed %s %s", status->rank, status->is_waiting ? "at" : "after",
             status->activity);
    if (!status->has_reported)
        on_fatal(message);
    _exit(0);
}

osh_rank_status *osh_start_watcher(osh_fatal_handler *on_fatal) {
    osh_rank_status *status = mmap(NULL, sizeof *status, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int parent_pipe[2];
    if (status == MAP_FAILED || pipe2(parent_pipe, O_CLOEXEC))
        return NULL;
    *status = (osh_rank_status){.has_reported = true, .activity = "joining the job"};
    fflush(NULL);
    if (!fork()) {
        close(parent_pipe[1]);
        watch_parent(parent_pipe[0], status, on_fatal);
    }
    close(parent_pipe[0]);
    return status;
}

static void *run_alarm(void *data) {
    const osh_alarm *deadline_alarm = data;
    for (double end = osh_read_clock() + deadline_alarm->seconds; osh_read_clock() < end; usleep(2000))
        if (atomic_load(&deadline_alarm->is_stopped))
            return NULL;
    if (deadline_alarm->on_fatal)
        deadline_alarm->on_fatal("a rank stalled before it joined the job");
    raise(SIGKILL); // after a mere exit, MPICH's launcher may go on is_waiting for the others
    return NULL;
}

bool osh_start_alarm(osh_alarm *deadline_alarm) {
    return !pthread_create(&deadline_alarm->thread, NULL, run_alarm, deadline_alarm);
}

void osh_stop_alarm(osh_alarm *deadline_alarm) {
    atomic_store(&deadline_alarm->is_stopped, true);
    pthread_join(deadline_alarm->thread, NULL);
}
