// The caller runs rank 0, and each other rank has a thread that lasts as long as the session.
#include "runtime/executor/executor.h"
#include "runtime/transport/event_count.h"
#include "runtime/transport/transports.h"

#include <math.h>
#include <string.h>

static const double GRACE_SECONDS = 2;    // for an interrupted rank to reach its next node
static const double AWAKE_SECONDS = 5e-3; // between commands

typedef struct rank_thread {
    struct thread_executor *executor;
    osh_worker *worker;
    pthread_t thread;
} rank_thread;

typedef struct thread_executor {
    osh_executor base;
    osh_threads *transport;
    osh_fatal_handler *on_fatal;
    int rank_count, started_count;
    rank_thread *ranks;
    const osh_command *commands;
    osh_response *responses;
    osh_event_count command_event, response_event;
    atomic_uint command_count, response_count; // commands to all ranks; responses from any rank
    atomic_bool is_closing, has_failed;
} thread_executor;

static const char *get_error(const thread_executor *self) {
    osh_comm *comm = &osh_threads_get_comm(self->transport, 0)->base;
    return comm->get_error(comm);
}

static void set_interrupted(const thread_executor *self, bool is_interrupted) {
    for (int rank = 0; rank < self->rank_count; rank++)
        osh_worker_set_interrupted(self->ranks[rank].worker, is_interrupted);
}

static void execute_on_rank(thread_executor *self, int rank) {
    unsigned final_count = atomic_load(&self->command_count) * (unsigned)self->rank_count;
    bool is_first_to_fail =
        !osh_worker_execute(self->ranks[rank].worker, &self->commands[rank], &self->responses[rank]) &&
        !atomic_exchange(&self->has_failed, true);
    if (is_first_to_fail) {
        set_interrupted(self, true);
        // A thread cannot be stopped from outside, and the one that is stuck may be the caller's.
        if (!osh_event_count_wait_until(&self->response_event, &self->response_count, final_count - 1, NULL,
                                        GRACE_SECONDS) &&
            self->on_fatal)
            self->on_fatal(get_error(self));
    }
    atomic_fetch_add(&self->response_count, 1);
    osh_event_count_notify_all(&self->response_event);
}

static void *serve_commands(void *data) {
    const rank_thread *rank = data;
    thread_executor *self = rank->executor;
    for (unsigned count = 1;
         osh_event_count_wait_until(&self->command_event, &self->command_count, count, &self->is_closing, INFINITY);
         count++)
        execute_on_rank(self, (int)(rank - self->ranks));
    return NULL;
}

static void execute_commands(osh_executor *base, osh_arena *arena, const osh_command *commands,
                             osh_response *responses) {
    thread_executor *self = (thread_executor *)base;
    self->commands = commands;
    self->responses = responses;
    unsigned final_count = (atomic_fetch_add(&self->command_count, 1) + 1) * (unsigned)self->rank_count;
    osh_event_count_notify_all(&self->command_event);
    execute_on_rank(self, 0);
    osh_event_count_wait_until(&self->response_event, &self->response_count, final_count, NULL, INFINITY);
    if (!atomic_exchange(&self->has_failed, false))
        return;
    char message[OSH_ERROR_SIZE];
    snprintf(message, sizeof message, "%s", get_error(self));
    osh_threads_reset(self->transport);
    set_interrupted(self, false);
    osh_fail(arena, "%s", message);
}

static void free_transport(void *transport) {
    osh_threads_free(transport);
}

static void stop_threads(void *data) {
    thread_executor *self = data;
    atomic_store(&self->is_closing, true);
    osh_event_count_notify_all(&self->command_event);
    for (int rank = 1; rank < self->started_count; rank++)
        pthread_join(self->ranks[rank].thread, NULL);
    osh_event_count_destroy(&self->command_event);
    osh_event_count_destroy(&self->response_event);
}

osh_executor *osh_create_thread_executor(osh_arena *arena, const osh_worker_options *options) {
    thread_executor *self = OSH_NEW(arena, thread_executor, 1);
    self->base.execute = execute_commands;
    self->on_fatal = options->session->on_fatal;
    self->rank_count = options->manifest->ranks;
    self->transport = osh_threads_new(self->rank_count, options->session->timeout);
    if (!self->transport)
        osh_fail(arena, "out of memory");
    osh_arena_defer(arena, free_transport, self->transport);
    const osh_ort_env *env = osh_open_worker_env(arena, options);
    self->ranks = OSH_NEW(arena, rank_thread, self->rank_count);
    for (int rank = 0; rank < self->rank_count; rank++) {
        osh_backend *host = osh_shared_backend_new(osh_threads_get_comm(self->transport, rank));
        self->ranks[rank] = (rank_thread){.executor = self, .worker = osh_worker_new(arena, env, options, host, NULL)};
    }
    osh_event_count_init(&self->command_event, self->rank_count, AWAKE_SECONDS);
    osh_event_count_init(&self->response_event, self->rank_count, AWAKE_SECONDS);
    osh_arena_defer(arena, stop_threads, self);
    for (self->started_count = 1; self->started_count < self->rank_count; self->started_count++) {
        rank_thread *rank = &self->ranks[self->started_count];
        int error = pthread_create(&rank->thread, NULL, serve_commands, rank);
        if (error)
            osh_fail(arena, "cannot start a thread for rank %d: %s", self->started_count, strerror(error));
    }
    return &self->base;
}
