// Builds a member's descriptor, and checks it against the other members'. It reads no tensor data.
#include "runtime/collectives/collective_state.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

static const int64_t MAX_POSITION = INT64_C(1) << 48;

const char *osh_get_collective_name(osh_collective_opcode kind) {
    static const char *const names[OSH_KIND_COUNT] = {
        "AllReduce", "AllGather", "ReduceScatter", "AllToAll", "HaloExchange", "Send", "Recv", "the end of its graph"};
    return (unsigned)kind < OSH_KIND_COUNT ? names[kind] : "an unknown operator";
}

int osh_get_range_length(osh_collective_opcode kind) {
    if (kind == OSH_KIND_HALO_EXCHANGE)
        return 5;
    return kind == OSH_KIND_REDUCE_SCATTER || kind == OSH_KIND_ALL_TO_ALL ? 2 : 0;
}

bool osh_abort_collective(const osh_collective_state *state, const char *format, ...) {
    char reason[OSH_ERROR_SIZE / 2], message[OSH_ERROR_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    snprintf(message, sizeof message, "rank %d at %s: %s", state->comm->rank, state->args->name, reason);
    state->comm->abort(state->comm, message);
    return false;
}

static bool is_point_to_point(int kind) {
    return kind == OSH_KIND_SEND || kind == OSH_KIND_RECV;
}

static bool has_axis(int kind) {
    return kind >= OSH_KIND_ALL_GATHER && kind <= OSH_KIND_HALO_EXCHANGE;
}

static bool find_member_index(osh_collective_state *state) {
    const osh_collective_args *args = state->args;
    osh_group group = args->group;
    int rank = state->comm->rank;
    group.stride = group.size == 1 ? 1 : group.stride;
    if (group.start < 0 || group.stride < 1 || group.size < 1 ||
        group.start + (int64_t)(group.size - 1) * group.stride >= state->comm->rank_count)
        return osh_abort_collective(state, "its group does not fit in %d ranks", state->comm->rank_count);
    state->member = (rank - group.start) / group.stride;
    if (rank < group.start || state->member >= group.size || osh_get_member_rank(group, state->member) != rank)
        return osh_abort_collective(state, "the rank is not in the group");
    if (is_point_to_point(args->kind)) {
        if (args->peer < 0 || args->peer >= group.size || args->peer == state->member)
            return osh_abort_collective(state, "peer %d is not another member of the group", args->peer);
        int peer = osh_get_member_rank(group, args->peer);
        group = (osh_group){OSH_MIN(rank, peer), abs(rank - peer), 2};
        state->member = rank > peer;
    }
    state->group = group;
    return true;
}

static bool normalize_axis(const osh_collective_state *state, int axis, int32_t *normalized) {
    int rank = state->args->rank;
    *normalized = axis < 0 ? axis + rank : axis;
    return (*normalized >= 0 && *normalized < rank) ||
           osh_abort_collective(state, "axis %d is outside a tensor of %d dimensions", axis, rank);
}

bool osh_build_descriptor(osh_collective_state *state) {
    const osh_collective_args *args = state->args;
    osh_descriptor *own = &state->descriptor;
    if (!find_member_index(state))
        return false;
    *own = (osh_descriptor){.id = args->id,
                            .kind = (int32_t)args->kind,
                            .op = args->kind == OSH_KIND_HALO_EXCHANGE ? args->accumulate : (int32_t)args->op,
                            .group = state->group,
                            .type = (int32_t)args->type,
                            .rank = args->rank,
                            .data = args->data};
    if (args->kind == OSH_KIND_BARRIER)
        return true;
    state->element_size = (size_t)osh_dtype_bits(args->type) / 8;
    if (!state->element_size || (osh_is_reduction(args) && !osh_dtype_is_ordinary(args->type)))
        return osh_abort_collective(state, "it does not take %s", osh_dtype_name(args->type));
    if (args->rank > OSH_MAX_RUNTIME_DIMS)
        return osh_abort_collective(state, "the tensor has more than %d dimensions", OSH_MAX_RUNTIME_DIMS);
    for (int dim = 0; dim < args->rank; dim++)
        own->dims[dim] = args->dims[dim];
    for (int i = 0; i < osh_get_range_length(args->kind); i++) {
        own->range[i] = args->range[i];
        if (args->range[i] < -MAX_POSITION || args->range[i] > MAX_POSITION)
            return osh_abort_collective(state, "position %" PRId64 " is out of range", args->range[i]);
    }
    return (!has_axis(args->kind) || normalize_axis(state, args->axis, &own->axis)) &&
           (args->kind != OSH_KIND_ALL_TO_ALL || normalize_axis(state, args->concat_axis, &own->concat_axis));
}

static bool check_attributes(const osh_collective_state *state, const osh_descriptor *other, int rank) {
    const osh_descriptor *own = &state->descriptor;
    const struct {
        const char *name;
        int found, expected;
    } attributes[] = {{"group_start", other->group.start, own->group.start},
                      {"group_stride", other->group.stride, own->group.stride},
                      {"group_size", other->group.size, own->group.size},
                      {own->kind == OSH_KIND_HALO_EXCHANGE ? "accumulate" : "op", other->op, own->op},
                      {own->kind == OSH_KIND_ALL_TO_ALL ? "split_axis" : "axis", other->axis, own->axis},
                      {"concat_axis", other->concat_axis, own->concat_axis}};
    for (int i = 0; i < OSH_COUNT(attributes); i++)
        if (attributes[i].found != attributes[i].expected)
            return osh_abort_collective(state, "attribute '%s' is %d on rank %d, expected %d", attributes[i].name,
                                        attributes[i].found, rank, attributes[i].expected);
    return true;
}

static bool check_descriptor(const osh_collective_state *state, int member) {
    const osh_descriptor *own = &state->descriptor, *other = state->workspace->descriptors[member];
    int rank = osh_get_member_rank(state->group, member);
    bool is_counterpart = is_point_to_point(own->kind) && member != state->member;
    int expected_kind = is_counterpart ? OSH_KIND_SEND + OSH_KIND_RECV - own->kind : own->kind;
    if (other->kind == OSH_KIND_BARRIER && expected_kind != OSH_KIND_BARRIER)
        return osh_abort_collective(state, "rank %d reached the end of its graph without it", rank);
    if (other->kind != expected_kind || other->id != own->id)
        return osh_abort_collective(state, "rank %d is at %s with id %" PRId64 " instead", rank,
                                    osh_get_collective_name(other->kind), other->id);
    if (other->type != own->type)
        return osh_abort_collective(state, "rank %d has %s, not %s", rank, osh_dtype_name(other->type),
                                    osh_dtype_name(own->type));
    if (!check_attributes(state, other, rank))
        return false;
    if (is_counterpart)
        return true;
    if (other->rank != own->rank)
        return osh_abort_collective(state, "rank %d has %d dimensions, not %d", rank, other->rank, own->rank);
    for (int dim = 0; dim < own->rank; dim++)
        if (other->dims[dim] != own->dims[dim] && dim != osh_get_ragged_axis(own))
            return osh_abort_collective(state, "rank %d has size %" PRId64 " in dimension %d, not %" PRId64, rank,
                                        other->dims[dim], dim, own->dims[dim]);
    if (own->kind == OSH_KIND_HALO_EXCHANGE && other->range[OSH_HALO_BEGIN] > other->range[OSH_HALO_END])
        return osh_abort_collective(state, "the range of rank %d ends before it begins", rank);
    if (osh_get_range_length(own->kind) == 2 &&
        (other->range[0] < 0 || other->range[0] > other->range[1] || other->range[1] > own->dims[own->axis]))
        return osh_abort_collective(state,
                                    "the range [%" PRId64 ", %" PRId64 ") of rank %d does not fit in size %" PRId64,
                                    other->range[0], other->range[1], rank, own->dims[own->axis]);
    return true;
}

bool osh_check_descriptors(const osh_collective_state *state) {
    for (int member = 0; member < state->group.size; member++)
        if (!check_descriptor(state, member))
            return false;
    return true;
}
