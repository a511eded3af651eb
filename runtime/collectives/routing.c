#include "runtime/collectives/routing.h"

#include <string.h>

enum {
    MIN_TWO_SHOT_SIZE = 32 << 10, // bytes
    CHUNK_ALIGNMENT = 64,         // bytes, so that no two members write one cache line
};

static size_t count_bytes(const osh_collective_state *state, const int64_t *dims, int rank) {
    size_t size = state->element_size;
    for (int dim = 0; dim < rank; dim++)
        size *= (size_t)dims[dim];
    return size;
}

size_t osh_get_input_size(const osh_collective_state *state) {
    return count_bytes(state, state->descriptor.dims, state->descriptor.rank);
}

size_t osh_get_result_size(const osh_collective_state *state) {
    return count_bytes(state, state->result_dims, state->result_rank);
}

osh_view osh_slice_result(const osh_collective_state *state, int axis, osh_interval interval) {
    return osh_view_slice(state->result, state->element_size, state->result_dims, state->result_rank, axis,
                          interval.begin, interval.end);
}

bool osh_is_two_shot(const osh_collective_state *state) {
    return state->descriptor.kind == OSH_KIND_ALL_REDUCE && state->group.size > 1 &&
           osh_get_input_size(state) >= MIN_TWO_SHOT_SIZE;
}

osh_view osh_get_two_shot_chunk(const osh_collective_state *state, const void *data, int member) {
    int64_t size = (int64_t)osh_get_input_size(state), block_count = (size + CHUNK_ALIGNMENT - 1) / CHUNK_ALIGNMENT;
    int64_t begin = block_count * member / state->group.size * CHUNK_ALIGNMENT;
    int64_t end = block_count * (member + 1) / state->group.size * CHUNK_ALIGNMENT;
    return osh_view_slice(data, 1, &size, 1, 0, begin, OSH_MIN(end, size));
}

osh_interval osh_intersect_halo(const osh_descriptor *sender, const osh_descriptor *receiver) {
    const int64_t *range = receiver->range;
    int64_t local_begin = sender->range[OSH_HALO_LOCAL_BEGIN], local_end = local_begin + sender->dims[sender->axis];
    return (osh_interval){OSH_MAX(OSH_MAX(range[OSH_HALO_BEGIN], range[OSH_HALO_NEED_BEGIN]), local_begin),
                          OSH_MIN(OSH_MIN(range[OSH_HALO_END], range[OSH_HALO_NEED_END]), local_end)};
}

osh_view osh_get_chunk(const osh_collective_state *state, int sender, int receiver) {
    const osh_descriptor *from = state->workspace->descriptors[sender], *to = state->workspace->descriptors[receiver];
    osh_view input = osh_view_bytes(from->data, count_bytes(state, from->dims, from->rank));
    osh_interval local;
    switch (from->kind) {
    case OSH_KIND_ALL_REDUCE:
        return osh_is_two_shot(state) ? osh_get_two_shot_chunk(state, from->data, receiver) : input;
    case OSH_KIND_ALL_GATHER:
        return input;
    case OSH_KIND_SEND:
        return sender == receiver ? (osh_view){0} : input;
    case OSH_KIND_REDUCE_SCATTER:
    case OSH_KIND_ALL_TO_ALL:
        local = (osh_interval){to->range[0], to->range[1]};
        break;
    case OSH_KIND_HALO_EXCHANGE:
        local = osh_intersect_halo(from, to);
        local.begin -= from->range[OSH_HALO_LOCAL_BEGIN];
        local.end -= from->range[OSH_HALO_LOCAL_BEGIN];
        break;
    default:
        return (osh_view){0};
    }
    return osh_view_slice(from->data, state->element_size, from->dims, from->rank, from->axis, local.begin, local.end);
}

static bool is_concatenation(const osh_descriptor *descriptor) {
    return descriptor->kind == OSH_KIND_ALL_GATHER || descriptor->kind == OSH_KIND_ALL_TO_ALL;
}

// The size of the chunk from `member` along the axis of concatenation.
static int64_t get_chunk_length(const osh_collective_state *state, int member) {
    const osh_descriptor *own = &state->descriptor;
    if (own->kind == OSH_KIND_ALL_TO_ALL && own->axis == own->concat_axis)
        return own->range[1] - own->range[0];
    return state->workspace->descriptors[member]->dims[own->kind == OSH_KIND_ALL_TO_ALL ? own->concat_axis : own->axis];
}

void osh_compute_result_shape(osh_collective_state *state) {
    const osh_descriptor *own = &state->descriptor;
    const osh_descriptor *input = own->kind == OSH_KIND_RECV ? state->workspace->descriptors[!state->member] : own;
    int64_t *dims = state->result_dims;
    state->result_rank = input->rank;
    memcpy(dims, input->dims, (size_t)input->rank * sizeof *dims);
    if (own->kind == OSH_KIND_HALO_EXCHANGE)
        dims[own->axis] = own->range[OSH_HALO_END] - own->range[OSH_HALO_BEGIN];
    else if (osh_get_range_length(own->kind))
        dims[own->axis] = own->range[1] - own->range[0];
    if (is_concatenation(own)) {
        dims[osh_get_ragged_axis(own)] = 0;
        for (int member = 0; member < state->group.size; member++)
            dims[osh_get_ragged_axis(own)] += get_chunk_length(state, member);
    }
}

void osh_compute_routes(osh_collective_state *state) {
    const osh_descriptor *own = &state->descriptor;
    osh_interval interval = {0};
    for (int member = 0; member < state->group.size; member++) {
        osh_view *target = &state->workspace->targets[member];
        state->workspace->sources[member] = osh_get_chunk(state, member, state->member);
        *target = (osh_view){0};
        if (is_concatenation(own)) {
            interval = (osh_interval){interval.end, interval.end + get_chunk_length(state, member)};
            *target = osh_slice_result(state, osh_get_ragged_axis(own), interval);
        } else if (own->kind == OSH_KIND_RECV && member != state->member) {
            *target = osh_view_bytes(state->result, osh_get_result_size(state));
        }
    }
}
