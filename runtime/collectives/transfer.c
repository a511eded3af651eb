#include "runtime/collectives/transfer.h"

#include "runtime/collectives/routing.h"

#include <inttypes.h>

enum { SCRATCH_ALIGNMENT = 64 };

// Fills the result in runs of positions that the same members own.
static bool fill_halo(osh_backend *backend, const osh_collective_state *state, const osh_memory_ops *memory) {
    const osh_workspace *workspace = state->workspace;
    const osh_descriptor *own = &state->descriptor;
    int64_t begin = own->range[OSH_HALO_BEGIN], end = own->range[OSH_HALO_END];
    int64_t need_begin = own->range[OSH_HALO_NEED_BEGIN], need_end = own->range[OSH_HALO_NEED_END];
    size_t position_size = osh_slice_result(state, own->axis, (osh_interval){0, 1}).row_size;
    bool succeeded = true;
    for (int64_t position = begin, next; succeeded && position < end; position = next) {
        next = position < need_begin ? OSH_MIN(need_begin, end) : end;
        int owner_count = 0;
        for (int member = 0; member < state->group.size; member++) {
            osh_interval owned = osh_intersect_halo(workspace->descriptors[member], own);
            if (owned.begin >= owned.end || owned.end <= position)
                continue;
            next = OSH_MIN(next, owned.begin > position ? owned.begin : owned.end);
            if (owned.begin <= position) {
                workspace->terms[owner_count] = workspace->sources[member];
                workspace->terms[owner_count++].data += (size_t)(position - owned.begin) * position_size;
            }
        }
        osh_view target = osh_slice_result(state, own->axis, (osh_interval){position - begin, next - begin});
        for (int i = 0; i < owner_count; i++)
            workspace->terms[i].row_size = target.row_size;
        if (owner_count && state->args->accumulate)
            succeeded = memory->reduce(backend, state, &target, 1, workspace->terms, owner_count);
        else if (owner_count)
            succeeded = memory->copy(backend, state, target, workspace->terms[0]);
        else if (position >= need_begin && position < need_end && !state->args->accumulate)
            succeeded = osh_abort_collective(state, "no member holds position %" PRId64, position);
        else
            succeeded = memory->clear(backend, state, target);
    }
    return succeeded;
}

// Copies or reduces the sources into the result, for all but a two-shot AllReduce.
static bool fill_result(osh_backend *backend, const osh_collective_state *state, const osh_memory_ops *memory) {
    const osh_workspace *workspace = state->workspace;
    if (state->descriptor.kind == OSH_KIND_SEND || !osh_get_result_size(state))
        return true;
    if (state->descriptor.kind == OSH_KIND_HALO_EXCHANGE)
        return fill_halo(backend, state, memory);
    if (osh_is_reduction(state->args)) {
        osh_view target = osh_view_pack(workspace->sources[state->member], state->result);
        return memory->reduce(backend, state, &target, 1, workspace->sources, state->group.size);
    }
    // Each member starts with its own chunk, so that the members do not all read from one at the same time.
    for (int i = 0; i < state->group.size; i++) {
        int member = (state->member + i) % state->group.size;
        osh_view target = workspace->targets[member], source = workspace->sources[member];
        if (target.data && target.data != source.data && !memory->copy(backend, state, target, source))
            return false;
    }
    return true;
}

bool osh_transfer_directly(osh_backend *backend, osh_collective_state *state, const osh_memory_ops *memory) {
    const osh_workspace *workspace = state->workspace;
    if (!osh_is_two_shot(state))
        return fill_result(backend, state, memory);
    int member_count = state->group.size;
    for (int i = 0; i < member_count; i++) {
        void *result = workspace->descriptors[(state->member + i) % member_count]->result;
        workspace->targets[i] = osh_get_two_shot_chunk(state, result, state->member);
    }
    return !workspace->targets->data ||
           memory->reduce(backend, state, workspace->targets, member_count, workspace->sources, member_count);
}

static size_t get_scratch_size(osh_view view) {
    return (osh_view_size(view) + SCRATCH_ALIGNMENT - 1) / SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT;
}

static osh_view allocate_scratch(osh_view view, char **cursor) {
    osh_view packed = osh_view_pack(view, *cursor);
    *cursor += get_scratch_size(view);
    return packed;
}

// Whether a message can arrive in the result, without a copy from the scratch buffer.
static bool is_received_in_place(osh_view target) {
    return target.data && osh_view_is_dense(target);
}

static size_t count_scratch_bytes(const osh_collective_state *state) {
    size_t size = 0;
    for (int member = 0; member < state->group.size; member++) {
        if (member == state->member)
            continue;
        osh_view outgoing = osh_get_chunk(state, state->member, member);
        size += osh_view_is_dense(outgoing) ? 0 : get_scratch_size(outgoing);
        if (!is_received_in_place(state->workspace->targets[member]))
            size += get_scratch_size(state->workspace->sources[member]);
    }
    return size;
}

// Appends a message for a `dense` view unless it is empty, and returns the new `count`.
static int add_message(const osh_collective_state *state, int count, int member, bool outgoing, osh_view dense) {
    if (osh_view_size(dense))
        state->workspace->messages[count++] =
            (osh_message){osh_get_member_rank(state->group, member), outgoing, dense.data, osh_view_size(dense)};
    return count;
}

// Sends each member its chunk, and points the sources at the chunks that arrive.
static bool exchange_chunks(osh_backend *backend, const osh_collective_state *state, const osh_memory_ops *memory,
                            const osh_message_ops *messages) {
    const osh_workspace *workspace = state->workspace;
    char *cursor = messages->reserve_scratch(backend, state, OSH_MAX(count_scratch_bytes(state), (size_t)1));
    if (!cursor)
        return false;
    int count = 0;
    for (int member = 0; member < state->group.size; member++) {
        if (member == state->member)
            continue;
        osh_view *source = &workspace->sources[member], target = workspace->targets[member];
        *source = is_received_in_place(target) ? target : allocate_scratch(*source, &cursor);
        count = add_message(state, count, member, false, *source);

        osh_view chunk = osh_get_chunk(state, state->member, member);
        osh_view packed = osh_view_is_dense(chunk) ? chunk : allocate_scratch(chunk, &cursor);
        if (packed.data != chunk.data && !memory->copy(backend, state, packed, chunk))
            return false;
        count = add_message(state, count, member, true, packed);
    }
    return messages->exchange(backend, state, workspace->messages, count);
}

bool osh_transfer_by_messages(osh_backend *backend, osh_collective_state *state, const osh_memory_ops *memory,
                              const osh_message_ops *messages) {
    if (!exchange_chunks(backend, state, memory, messages))
        return false;
    if (!osh_is_two_shot(state))
        return fill_result(backend, state, memory);
    osh_view chunk = osh_get_two_shot_chunk(state, state->result, state->member);
    if (chunk.data && !memory->reduce(backend, state, &chunk, 1, state->workspace->sources, state->group.size))
        return false;
    int count = 0;
    for (int member = 0; member < state->group.size; member++) {
        if (member != state->member) {
            count = add_message(state, count, member, false, osh_get_two_shot_chunk(state, state->result, member));
            count = add_message(state, count, member, true, chunk);
        }
    }
    return messages->exchange(backend, state, state->workspace->messages, count);
}
