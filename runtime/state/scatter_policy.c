#include "runtime/state/scatter_policy.h"

#include "runtime/session/datum.h"
#include "runtime/session/shards.h"
#include "support/provider.h"

#include <inttypes.h>
#include <string.h>

static bool has_dimension(const osh_datum *datum, int dim) {
    return (datum->kind == OSH_DATUM_TENSOR || datum->kind == OSH_DATUM_KEPT) && dim < datum->count;
}

// ONNX Runtime's CPU kernel reports an invalid index. Its CUDA kernel clamps it, and overwrites other positions.
static bool clamps_indices(const osh_session *session) {
    return session->options.provider && osh_parse_provider(session->options.provider) == OSH_PROVIDER_CUDA;
}

// The ranges that the run overwrites in the cache `input`. Absent if the operands of its TensorScatter are invalid.
static osh_datum find_ranges(osh_arena *arena, const osh_session *session, const osh_datum *feeds, int input) {
    const osh_scatter_update *update = &session->manifest->feeds.items[input].scatter;
    const osh_datum *cache = &feeds[input], *indices = update->indices < 0 ? NULL : &feeds[update->indices];
    if (!has_dimension(cache, update->axis) ||
        (update->length_input >= 0 && !has_dimension(&feeds[update->length_input], update->length_dim)))
        return (osh_datum){0};
    int64_t row_count = cache->shape[0], capacity = cache->shape[update->axis];
    int64_t length = update->length_input < 0 ? update->length : feeds[update->length_input].shape[update->length_dim];
    if (length > capacity || (indices && (indices->kind != OSH_DATUM_TENSOR || indices->type != OSH_INT64 ||
                                          indices->count != 1 || indices->shape[0] != row_count)))
        return (osh_datum){0};
    osh_datum ranges = osh_datum_tensor(arena, OSH_INT64, (const int64_t[]){row_count, 2}, 2);
    int64_t max_index = update->is_circular ? INT64_MAX : capacity - length;
    for (int64_t row = 0; row < row_count; row++) {
        int64_t index = indices ? ((const int64_t *)indices->data)[row] : 0;
        if (index < 0 || index > max_index) {
            if (!clamps_indices(session))
                return (osh_datum){0};
            osh_fail(arena, "TensorScatter: input '%s' is %" PRId64 " in row %" PRId64 ", expected 0 to %" PRId64,
                     session->ports[update->indices].name, index, row, max_index);
        }
        ((osh_scatter_range *)ranges.data)[row] = (osh_scatter_range){length ? index % capacity : 0, length};
    }
    return ranges;
}

osh_scatter_plan osh_plan_scatter_step(osh_arena *arena, const osh_session *session, const osh_datum *feeds) {
    const osh_manifest *manifest = session->manifest;
    osh_datum *ranges = NULL;
    bool keeps_state = (session->run->flags & OSH_RUN_KEEP_STATE) && !session->is_traced;
    bool is_valid = true, is_resident = true;
    for (int i = 0; i < manifest->input_count; i++) {
        const osh_entry *input = &manifest->feeds.items[i];
        if (!input->scatter.axis)
            continue;
        ranges = ranges ? ranges : OSH_NEW(arena, osh_datum, manifest->input_count);
        ranges[i] = find_ranges(arena, session, feeds, i);
        is_valid &= ranges[i].kind == OSH_DATUM_TENSOR;
        is_resident &= feeds[i].kind == OSH_DATUM_KEPT;
        keeps_state &= session->can_stay_resident[input->pair];
    }
    if (!ranges)
        return (osh_scatter_plan){0};
    if (!keeps_state || !is_valid)
        return (osh_scatter_plan){.obstacle = is_valid ? "the call returns its state"
                                                       : "the call's TensorScatter operands are invalid"};
    int64_t buffer_id = is_resident ? session->state->current.scatter_buffer_id : 0;
    return (osh_scatter_plan){.step = buffer_id ? OSH_SCATTER_IN_PLACE : OSH_SCATTER_REALLOCATE,
                              .buffer_id = buffer_id ? buffer_id : session->run_count,
                              .ranges = ranges};
}

// The layout of `cache` along its batch dimension only.
static osh_entry get_batch_layout(osh_arena *arena, const osh_entry *cache) {
    osh_entry rows = {.port = cache->port};
    OSH_EACH (placement, cache->steps)
        if (placement->kind == OSH_ENTRY_SHARDED && placement->dim == 0)
            OSH_PUSH(arena, &rows.steps, *placement);
    return rows;
}

void osh_add_scatter_step(osh_arena *arena, const osh_manifest *manifest, const osh_scatter_plan *plan,
                          osh_command *commands) {
    for (int rank = 0; rank < manifest->ranks; rank++) {
        osh_command *command = &commands[rank];
        command->header.scatter = plan->step;
        if (plan->step != OSH_SCATTER_IN_PLACE)
            continue;
        command->header.feed_count = manifest->feeds.count + manifest->input_count;
        osh_datum *feeds = OSH_NEW(arena, osh_datum, command->header.feed_count);
        memcpy(feeds, command->feeds, (size_t)manifest->feeds.count * sizeof *feeds);
        for (int i = 0; i < manifest->input_count; i++) {
            if (!plan->ranges[i].kind)
                continue;
            osh_entry rows = get_batch_layout(arena, &manifest->feeds.items[i]);
            feeds[manifest->feeds.count + i] = osh_extract_shard(arena, &rows, &plan->ranges[i], rank);
        }
        command->feeds = feeds;
    }
}
