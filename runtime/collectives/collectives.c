// The protocol of every collective on every backend: exchange descriptors, check them, allocate the result, compute the
// routes, and transfer the data.
#include "runtime/collectives/collectives.h"

#include "runtime/collectives/routing.h"

static bool allocate_result(osh_collective_state *state) {
    osh_compute_result_shape(state);
    state->result = state->args->allocate(state->args->context, state->result_dims, state->result_rank);
    bool is_empty = false;
    for (int dim = 0; dim < state->result_rank; dim++)
        is_empty |= !state->result_dims[dim];
    return state->result || is_empty ||
           osh_abort_collective(state, "out of memory for a result of %zu bytes", osh_get_result_size(state));
}

static bool check_and_transfer(osh_backend *backend, osh_collective_state *state) {
    osh_collective_opcode kind = state->args->kind;
    if (!osh_check_descriptors(state))
        return false;
    if (kind == OSH_KIND_BARRIER)
        return true;
    if (kind != OSH_KIND_SEND && kind != OSH_KIND_ALL_REDUCE && !allocate_result(state))
        return false;
    osh_compute_routes(state);
    return backend->transfer(backend, state);
}

const char *osh_run_collective(osh_backend *backend, const osh_collective_args *args) {
    osh_comm *comm = backend->comm;
    osh_collective_state state = {.comm = comm, .workspace = backend->workspace, .args = args};
    comm->activity = args->name;
    // The other members write into an AllReduce's result, so its address is part of the descriptor.
    if (!osh_build_descriptor(&state) || (args->kind == OSH_KIND_ALL_REDUCE && !allocate_result(&state)))
        return comm->get_error(comm);
    state.descriptor.result = state.result;
    state.descriptor.backend = backend;
    if (!backend->begin(backend, &state))
        return comm->get_error(comm);
    bool succeeded = check_and_transfer(backend, &state);
    succeeded &= backend->end(backend, &state);
    return succeeded ? NULL : comm->get_error(comm);
}

const char *osh_run_barrier(osh_backend *backend, const char *name) {
    osh_collective_args args = {.kind = OSH_KIND_BARRIER, .name = name, .group = {0, 1, backend->comm->rank_count}};
    return osh_run_collective(backend, &args);
}

void *osh_use_context_as_result(void *context, const int64_t *dims, int rank) {
    (void)dims, (void)rank;
    return context;
}
