// The MPI transport, a library of its own so that nothing else needs MPI. It uses only nonblocking messages between
// two ranks: unlike a wait in one of MPI's collectives, such a wait can time out and say who is late.
#include "runtime/transport/mpi/watchdogs.h"

#include <mpi.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { DATA, PING, PONG, FAILURE };
enum { CHUNK = 1 << 30, SPINS = 200 };
static const double YIELD_SECONDS = 0.05, PING_SECONDS = 1, JOIN_SECONDS = 5, FINALIZE_SECONDS = 2;

typedef struct process {
    osh_message_comm endpoint;
    osh_fatal_handler *on_fatal;
    osh_rank_status *status; // NULL without a watcher
    MPI_Comm world;
    MPI_Request *requests;
    size_t capacity, pending; // of the requests; those of the exchange in progress
    double grace_period;
    char failure[OSH_ERROR_SIZE]; // empty if there is none
} process;

static _Noreturn void terminate_job(osh_message_comm *comm, const char *message) {
    process *self = (process *)comm;
    if (self->status)
        self->status->has_reported = true;
    if (self->on_fatal)
        self->on_fatal(message);
    usleep(100000); // a launcher drops the output that it has not read yet
    MPI_Abort(MPI_COMM_WORLD, 1);
    abort();
}

static const char *get_error(osh_comm *comm) {
    const process *self = (process *)comm;
    return *self->failure ? self->failure : NULL;
}

static void set_grace_period(osh_message_comm *comm, double seconds) {
    process *self = (process *)comm;
    self->grace_period = seconds;
    *self->failure = 0;
}

static void check_code(process *self, int code, int peer) {
    if (code == MPI_SUCCESS)
        return;
    char reason[MPI_MAX_ERROR_STRING], message[OSH_ERROR_SIZE];
    MPI_Error_class(code, &code);
    MPI_Error_string(code, reason, &(int){0});
    snprintf(message, sizeof message, "rank %d lost rank %d at %s: %s", self->endpoint.base.rank, peer,
             self->endpoint.base.activity, reason);
    terminate_job(&self->endpoint, message);
}

static void send_notice(process *self, int peer, int tag) {
    MPI_Request request;
    check_code(self, MPI_Isend(NULL, 0, MPI_BYTE, peer, tag, self->world, &request), peer);
    MPI_Request_free(&request); // NOLINT(clang-analyzer-optin.mpi.MPI-Checker)
}

// The rank that sent such a notice, or -1.
static int receive_notice(process *self, int peer, int tag) {
    int found = 0;
    MPI_Status status;
    MPI_Iprobe(peer, tag, self->world, &found, &status);
    if (!found)
        return -1;
    MPI_Recv(NULL, 0, MPI_BYTE, status.MPI_SOURCE, tag, self->world, MPI_STATUS_IGNORE);
    return status.MPI_SOURCE;
}

static void pause_until(process *self, double deadline) {
    if (osh_read_clock() > deadline)
        terminate_job(&self->endpoint, *self->failure ? self->failure : "a rank failed, and another did not stop");
    usleep(20);
}

static void wait_for_request(process *self, MPI_Request *request, double deadline) {
    for (int done = 0; MPI_Test(request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && !done;)
        pause_until(self, deadline);
}

// Takes a peer's next message, if it has come. True if that was its last; `first` is the lowest rank with a reason.
static bool discard_message(process *self, int peer, int *first, double deadline) {
    int found = 0, size;
    MPI_Status status;
    check_code(self, MPI_Iprobe(peer, MPI_ANY_TAG, self->world, &found, &status), peer);
    if (!found)
        return false;
    MPI_Get_count(&status, MPI_BYTE, &size);
    char *bytes = calloc((size_t)size + 1, 1);
    if (!bytes)
        terminate_job(&self->endpoint, "out of memory");
    MPI_Request request;
    check_code(self, MPI_Irecv(bytes, size, MPI_BYTE, peer, status.MPI_TAG, self->world, &request), peer);
    wait_for_request(self, &request, deadline);
    if (status.MPI_TAG == FAILURE && size && peer < *first) { // NOLINT(clang-analyzer-optin.mpi.MPI-Checker)
        *first = peer;
        snprintf(self->failure, sizeof self->failure, "%s", bytes);
    }
    free(bytes);
    return status.MPI_TAG == FAILURE;
}

// MPI cannot cancel a send. So each rank, with no receive pending, sends the others its reason or an empty one,
// and discards all that they sent before theirs. That leaves the comm as if the call had not been made.
static void drain_messages(process *self, const char *reason) {
    int me = self->endpoint.base.rank, ranks = self->endpoint.base.rank_count, first = *reason ? me : ranks;
    double deadline = osh_read_clock() + self->grace_period;
    snprintf(self->failure, sizeof self->failure, "%s", reason);
    struct {
        MPI_Request request;
        bool has_replied;
    } *peers = calloc((size_t)ranks, sizeof *peers);
    if (!peers)
        terminate_job(&self->endpoint, "out of memory");
    for (int peer = 0; peer < ranks; peer++)
        check_code(self,
                   MPI_Isend(reason, (int)strlen(reason), MPI_BYTE, peer, FAILURE, self->world, &peers[peer].request),
                   peer);
    for (int left = ranks; left; pause_until(self, deadline))
        for (int peer = 0; peer < ranks; peer++)
            left -=
                !peers[peer].has_replied && (peers[peer].has_replied = discard_message(self, peer, &first, deadline));
    for (int peer = 0; peer < ranks; peer++)
        wait_for_request(self, &peers[peer].request, deadline);
    for (size_t i = 0; i < self->pending; i++)
        wait_for_request(self, &self->requests[i], deadline);
    free(peers);
}

static void abort_job(osh_comm *comm, const char *message) {
    process *self = (process *)comm;
    if (!self->grace_period)
        terminate_job(&self->endpoint, message);
    if (!get_error(comm))
        drain_messages(self, message);
}

static bool has_peer_failed(const process *self) {
    int found = 0;
    if (self->grace_period)
        MPI_Iprobe(MPI_ANY_SOURCE, FAILURE, self->world, &found, MPI_STATUS_IGNORE);
    return found;
}

// False when another rank has failed. A late peer that answers a ping is itself is_waiting, and gets one more timeout
// to report the rank that really stalled.
static bool wait_for_peer(process *self, MPI_Request *request, int peer) {
    int done = 0;
    for (int spins = 0; !done && spins < SPINS; spins++)
        check_code(self, MPI_Test(request, &done, MPI_STATUS_IGNORE), peer);
    double since = done ? 0 : osh_read_clock(), deadline = since + self->endpoint.base.timeout;
    for (bool pinged = false, answered = false; !done;
         check_code(self, MPI_Test(request, &done, MPI_STATUS_IGNORE), peer)) {
        double now = osh_read_clock();
        if (now < since + YIELD_SECONDS) {
            sched_yield();
            continue;
        }
        usleep(20);
        if (has_peer_failed(self))
            return false;
        int requester = receive_notice(self, MPI_ANY_SOURCE, PING);
        if (requester >= 0)
            send_notice(self, requester, PONG);
        if (pinged && !answered && receive_notice(self, peer, PONG) >= 0) {
            answered = true;
            deadline += self->endpoint.base.timeout + PING_SECONDS;
        }
        if (now > deadline && !pinged) {
            pinged = true;
            deadline = now + PING_SECONDS;
            send_notice(self, peer, PING);
        } else if (now > deadline) {
            char message[OSH_ERROR_SIZE];
            osh_describe_stall(&self->endpoint.base, peer, message);
            terminate_job(&self->endpoint, message);
        }
    }
    return true;
}

// A count is an int, so a large message goes in chunks.
static size_t count_chunks(const osh_message *message) {
    return (message->size + CHUNK - 1) / CHUNK;
}

// The last receive is cancelled first, so that no message lands in the place of a later one.
static void cancel_exchange(process *self, const osh_message *messages, int count) {
    double deadline = osh_read_clock() + self->grace_period;
    MPI_Request *request = self->requests + self->pending;
    for (int i = count - 1; i >= 0; i--) {
        for (size_t chunks = count_chunks(&messages[i]); chunks; chunks--) {
            if (*--request != MPI_REQUEST_NULL && !messages[i].outgoing) {
                MPI_Cancel(request);
                wait_for_request(self, request, deadline);
            }
        }
    }
    drain_messages(self, "");
}

static bool exchange(osh_message_comm *comm, const osh_message *messages, int count) {
    process *self = (process *)comm;
    if (get_error(&comm->base))
        return false;
    size_t total = 0;
    for (int i = 0; i < count; i++)
        total += count_chunks(&messages[i]);
    if (total > self->capacity) {
        free(self->requests);
        self->requests = calloc(self->capacity = total, sizeof(MPI_Request));
        if (!self->requests)
            terminate_job(&self->endpoint, "out of memory");
    }
    if (self->status) {
        memccpy(self->status->activity, comm->base.activity, 0, sizeof self->status->activity - 1);
        self->status->is_waiting = true;
    }
    MPI_Request *request = self->requests;
    for (const osh_message *message = messages; message < messages + count; message++) {
        for (size_t offset = 0; offset < message->size; offset += CHUNK, request++) {
            int size = (int)(message->size - offset < CHUNK ? message->size - offset : CHUNK), peer = message->peer;
            char *data = (char *)message->data + offset;
            check_code(self,
                       message->outgoing ? MPI_Isend(data, size, MPI_BYTE, peer, DATA, self->world, request)
                                         : MPI_Irecv(data, size, MPI_BYTE, peer, DATA, self->world, request),
                       peer);
        }
    }
    request = self->requests;
    self->pending = total;
    bool done = true;
    for (const osh_message *message = messages; message < messages + count; message++)
        for (size_t chunks = count_chunks(message); done && chunks; chunks--)
            done = wait_for_peer(self, request++, message->peer);
    if (!done)
        cancel_exchange(self, messages, count);
    self->pending = 0;
    if (self->status)
        self->status->is_waiting = false;
    return done;
}

static void close_comm(osh_message_comm *comm) {
    process *self = (process *)comm;
    int finalized;
    MPI_Finalized(&finalized);
    if (!finalized)
        MPI_Comm_free(&self->world);
    free(self->requests);
    free(self);
}

// MPI starts once in a process, so it ends with the process. Finalizing waits for the other ranks, which after a
// failure may never come; the launcher ends them when one leaves without it.
static void finalize_at_exit(int status, void *rank_status) {
    if (rank_status)
        ((osh_rank_status *)rank_status)->has_reported = true;
    int finalized;
    MPI_Finalized(&finalized);
    osh_alarm deadline_alarm = {FINALIZE_SECONDS};
    if (finalized || (status && !osh_start_alarm(&deadline_alarm)))
        return;
    MPI_Finalize();
    if (status)
        osh_stop_alarm(&deadline_alarm);
}

static bool initialize_mpi(process *self) {
    int started;
    MPI_Initialized(&started);
    if (!started && MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &(int){0}) != MPI_SUCCESS)
        return false;
    MPI_Comm host;
    MPI_Comm_dup(MPI_COMM_WORLD, &self->world);
    MPI_Comm_rank(self->world, &self->endpoint.base.rank);
    MPI_Comm_size(self->world, &self->endpoint.base.rank_count);
    MPI_Comm_split_type(self->world, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_rank(host, &self->endpoint.base.host_rank);
    MPI_Comm_size(host, &self->endpoint.base.host_rank_count);
    MPI_Comm_free(&host);
    MPI_Comm_set_errhandler(self->world, MPI_ERRORS_RETURN);
    return started || !on_exit(finalize_at_exit, self->status);
}

__attribute__((visibility("default"))) osh_join_function osh_mpi_join;

osh_message_comm *osh_mpi_join(double timeout, osh_fatal_handler *on_fatal) {
    process *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    self->endpoint = (osh_message_comm){.base = {.timeout = timeout, .abort = abort_job, .get_error = get_error},
                                        .exchange = exchange,
                                        .set_grace_period = set_grace_period,
                                        .terminate = terminate_job,
                                        .close = close_comm};
    self->on_fatal = on_fatal;
    int started;
    MPI_Initialized(&started);
    self->status = on_fatal && !started ? osh_start_watcher(on_fatal) : NULL;
    osh_alarm deadline_alarm = {timeout + JOIN_SECONDS, on_fatal};
    bool joined = osh_start_alarm(&deadline_alarm);
    if (joined) {
        joined = initialize_mpi(self);
        osh_stop_alarm(&deadline_alarm);
    }
    if (!joined) {
        free(self);
        return NULL;
    }
    if (self->status) {
        self->status->rank = self->endpoint.base.rank;
        self->status->has_reported = false;
    }
    return &self->endpoint;
}
