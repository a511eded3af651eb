// One rank per MPI process. Rank 0 sends the others their commands, and they send back their responses. A rank that
// fails during a command fails that command. Any other failure of the communicator ends the job.
#include "runtime/executor/executor.h"
#include "runtime/session/datum.h"
#include "runtime/transport/transports.h"
#include "support/text.h"

#include <math.h>
#include <string.h>

static const double GRACE_SECONDS = 5; // for the other ranks to reach a collective, where they learn of a failure

typedef struct process_executor {
    osh_executor base;
    osh_message_comm *comm;
    osh_worker *worker;
    const char *open_error; // set if there is no worker
    double grace_period;
} process_executor;

// Commands and responses travel as sequences of datums, between processes of one build.
enum { COMMAND_HEADER, COMMAND_RELEASED_STATES, COMMAND_REQUESTS, COMMAND_FEEDS, COMMAND_FIELD_COUNT };
enum { RESPONSE_IO_FLAGS, RESPONSE_FETCHES, RESPONSE_FIELD_COUNT };

static osh_datum wrap_bytes(osh_arena *arena, const void *bytes, size_t size) {
    return (osh_datum){OSH_DATUM_TENSOR, OSH_UINT8, 1, OSH_COPY(arena, int64_t, &(int64_t){(int64_t)size}, 1), bytes};
}

static osh_datum encode_command(osh_arena *arena, const osh_command *command) {
    const osh_command_header *header = &command->header;
    osh_datum *fields = OSH_NEW(arena, osh_datum, COMMAND_FIELD_COUNT);
    fields[COMMAND_HEADER] = wrap_bytes(arena, header, sizeof *header);
    fields[COMMAND_RELEASED_STATES] =
        wrap_bytes(arena, command->released_states, (size_t)header->released_count * sizeof(int32_t));
    fields[COMMAND_REQUESTS] = wrap_bytes(arena, command->requests, (size_t)header->fetch_count);
    fields[COMMAND_FEEDS] = osh_datum_sequence(command->feeds, header->feed_count);
    return osh_datum_sequence(fields, COMMAND_FIELD_COUNT);
}

static osh_command decode_command(const osh_datum *encoded) {
    const osh_datum *fields = osh_datum_items(encoded);
    return (osh_command){.header = *(const osh_command_header *)fields[COMMAND_HEADER].data,
                         .released_states = fields[COMMAND_RELEASED_STATES].data,
                         .requests = fields[COMMAND_REQUESTS].data,
                         .feeds = osh_datum_items(&fields[COMMAND_FEEDS])};
}

static osh_datum encode_response(osh_arena *arena, const osh_response *response) {
    osh_datum *fields = OSH_NEW(arena, osh_datum, RESPONSE_FIELD_COUNT);
    fields[RESPONSE_IO_FLAGS] = wrap_bytes(arena, response->io_flags, (size_t)response->io_flag_count);
    fields[RESPONSE_FETCHES] = osh_datum_sequence(response->fetches, response->fetch_count);
    return osh_datum_sequence(fields, RESPONSE_FIELD_COUNT);
}

static osh_response decode_response(const osh_datum *encoded) {
    const osh_datum *fields = osh_datum_items(encoded);
    return (osh_response){.io_flags = fields[RESPONSE_IO_FLAGS].data,
                          .io_flag_count = (int)fields[RESPONSE_IO_FLAGS].shape[0],
                          .fetches = osh_datum_items(&fields[RESPONSE_FETCHES]),
                          .fetch_count = (int)fields[RESPONSE_FETCHES].count};
}

// Sends datums[i] to rank `first_rank + i`, as a size and then that many bytes. A size of 0 says to stop serving.
static void send_datums(osh_arena *arena, osh_message_comm *comm, int first_rank, int count, const osh_datum *datums) {
    osh_message *messages = OSH_NEW(arena, osh_message, 2 * count);
    for (size_t i = 0; i < (size_t)count; i++) {
        osh_message *body = &messages[2 * i + 1];
        *body = (osh_message){.peer = first_rank + (int)i, .outgoing = true};
        body->data = osh_datum_pack(arena, &datums[i], &body->size);
        messages[2 * i] = (osh_message){body->peer, true, &body->size, sizeof body->size};
    }
    comm->exchange(comm, messages, 2 * count);
}

// False if `peer` says to stop.
static bool receive_datum(osh_arena *arena, osh_message_comm *comm, int peer, osh_datum *datum) {
    size_t size;
    comm->exchange(comm, &(osh_message){peer, false, &size, sizeof size}, 1);
    if (!size)
        return false;
    void *bytes = osh_alloc(arena, size, 1);
    comm->exchange(comm, &(osh_message){peer, false, bytes, size}, 1);
    *datum = osh_datum_unpack(arena, bytes);
    return true;
}

// Returns NULL, or the error of the rank that failed.
static const char *execute_locally(osh_arena *arena, const process_executor *self, const osh_command *command,
                                   osh_response *response) {
    osh_comm *comm = &self->comm->base;
    self->comm->set_grace_period(self->comm, self->grace_period);
    if (self->open_error)
        comm->abort(comm, self->open_error);
    else
        osh_worker_execute(self->worker, command, response);
    const char *error = comm->get_error(comm) ? osh_format(arena, "%s", comm->get_error(comm)) : NULL;
    self->comm->set_grace_period(self->comm, 0);
    return error;
}

static void execute_commands(osh_executor *base, osh_arena *arena, const osh_command *commands,
                             osh_response *responses) {
    const process_executor *self = (process_executor *)base;
    osh_message_comm *comm = self->comm;
    int rank_count = comm->base.rank_count;
    osh_arena *scratch = osh_arena_child(arena);
    osh_datum *encoded = OSH_NEW(scratch, osh_datum, rank_count);
    for (int peer = 1; peer < rank_count; peer++)
        encoded[peer] = encode_command(scratch, &commands[peer]);
    comm->base.activity = "the start of a call";
    send_datums(scratch, comm, 1, rank_count - 1, encoded + 1);
    osh_arena_free(scratch);
    const char *error = execute_locally(arena, self, &commands[0], &responses[0]);
    if (error)
        osh_fail(arena, "%s", error);
    comm->base.activity = "the collection of the outputs";
    for (int peer = 1; peer < rank_count; peer++) {
        osh_datum response;
        if (!receive_datum(arena, comm, peer, &response))
            osh_fail(arena, "rank %d sent no response", peer);
        responses[peer] = decode_response(&response);
    }
}

static void serve_commands(osh_executor *base, osh_arena *arena, bool wait_forever) {
    const process_executor *self = (process_executor *)base;
    osh_message_comm *comm = self->comm;
    double timeout = comm->base.timeout;
    for (bool has_command = true; has_command;) {
        osh_arena *scratch = osh_arena_child(arena);
        osh_datum message;
        comm->base.activity = "the start of a call";
        comm->base.timeout = wait_forever ? INFINITY : timeout;
        has_command = receive_datum(scratch, comm, 0, &message);
        comm->base.timeout = timeout;
        osh_command command = has_command ? decode_command(&message) : (osh_command){0};
        osh_response response = {0};
        if (has_command && !execute_locally(scratch, self, &command, &response)) {
            comm->base.activity = "the collection of the outputs";
            message = encode_response(scratch, &response);
            send_datums(scratch, comm, 0, 1, &message);
        }
        osh_arena_free(scratch);
    }
}

static void stop_serving_ranks(osh_message_comm *comm) {
    for (int peer = 1; !comm->base.rank && peer < comm->base.rank_count; peer++)
        comm->exchange(comm, &(osh_message){peer, true, &(size_t){0}, sizeof(size_t)}, 1);
}

osh_datum osh_broadcast_datum(osh_arena *arena, osh_message_comm *comm, osh_executor *executor, osh_datum message) {
    if (comm->base.rank)
        serve_commands(executor, arena, false);
    comm->base.activity = "the sharing of a call's result";
    stop_serving_ranks(comm);
    if (comm->base.rank)
        receive_datum(arena, comm, 0, &message);
    for (int peer = 1; !comm->base.rank && peer < comm->base.rank_count; peer++)
        send_datums(arena, comm, peer, 1, &message);
    return message;
}

static void close_comm(void *resource) {
    osh_message_comm *comm = resource;
    comm->close(comm);
}

static void stop_ranks_and_close(void *resource) {
    osh_message_comm *comm = resource;
    comm->base.activity = "the end of the session";
    stop_serving_ranks(comm);
    comm->close(comm);
}

osh_message_comm *osh_join_processes(osh_arena *arena, const osh_session_options *options) {
    char error[OSH_ERROR_SIZE];
    osh_message_comm *comm = osh_open_mpi_comm(options->timeout, options->on_fatal, error);
    if (!comm)
        osh_fail(arena, "%s", error);
    osh_arena_defer(arena, options->lockstep ? close_comm : stop_ranks_and_close, comm);
    return comm;
}

static process_executor *create_executor(osh_arena *arena, osh_message_comm *comm, double grace_period) {
    process_executor self = {.base = {.execute = execute_commands, .serve = comm->base.rank ? serve_commands : NULL},
                             .comm = comm,
                             .grace_period = grace_period};
    return OSH_COPY(arena, process_executor, &self, 1);
}

osh_executor *osh_create_process_executor(osh_arena *arena, const osh_worker_options *options, osh_message_comm *comm) {
    const osh_manifest *manifest = options->manifest;
    int process_count = comm->base.rank_count;
    // Another rank whose manifest differs finds out from its first command.
    if (!comm->base.rank && process_count != manifest->ranks)
        osh_fail(arena, "%s has %d ranks, but the MPI job has %d process%s", manifest->path, manifest->ranks,
                 process_count, process_count == 1 ? "" : "es");
    process_executor *self =
        create_executor(arena, comm, options->session->lockstep ? comm->base.timeout : GRACE_SECONDS);
    const osh_ort_env *env = osh_open_worker_env(arena, options);
    self->worker = osh_worker_new(arena, env, options, osh_message_backend_new(comm), comm);
    return &self->base;
}

osh_executor *osh_create_failing_executor(osh_arena *arena, osh_message_comm *comm, const char *reason) {
    process_executor *self = create_executor(arena, comm, comm->base.timeout);
    self->open_error = osh_format(arena, "rank %d: %s", comm->base.rank, reason);
    return &self->base;
}
