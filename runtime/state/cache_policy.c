// GroupQueryAttention writes the new positions of a row at its mask's sum minus the token count, or from 0 in a prompt.
// Given separate buffers, it copies the positions before those and zeroes the ones after. So one shared buffer gives
// the same present, and keeps the past, exactly when each row's new positions start where its old ones end. Any other
// call, such as the first step after a padded prompt, runs on separate buffers.
#include "runtime/state/cache_policy.h"

#include "runtime/session/datum.h"

enum { CAPACITY_ALIGNMENT = 256, GROWTH_DIVISOR = 4 };

// The common length of the in-place caches among `feeds`, or -1. Sets whether all of them are resident.
static int64_t find_past_length(const osh_manifest *manifest, const osh_datum *feeds, bool *is_resident) {
    int64_t length = -1;
    *is_resident = true;
    for (int i = 0; i < manifest->input_count; i++) {
        int axis = manifest->feeds.items[i].append_axis;
        if (!manifest->feeds.items[i].is_in_place)
            continue;
        if ((feeds[i].kind != OSH_DATUM_TENSOR && feeds[i].kind != OSH_DATUM_KEPT) || axis >= feeds[i].count ||
            (length >= 0 && feeds[i].shape[axis] != length))
            return -1;
        length = feeds[i].shape[axis];
        *is_resident &= feeds[i].kind == OSH_DATUM_KEPT;
    }
    return length;
}

static bool is_mask(const osh_datum *mask) {
    return mask->kind == OSH_DATUM_TENSOR && mask->count == 2 && mask->shape[0] > 0 &&
           (mask->type == OSH_INT64 || mask->type == OSH_INT32);
}

static int64_t sum_mask_row(const osh_datum *mask, int64_t row) {
    uint64_t sum = 0;
    for (int64_t i = row * mask->shape[1]; i < (row + 1) * mask->shape[1]; i++)
        sum +=
            (uint64_t)(mask->type == OSH_INT64 ? ((const int64_t *)mask->data)[i] : ((const int32_t *)mask->data)[i]);
    return (int64_t)sum;
}

// The spare capacity is a fixed fraction, so copying costs a constant per position. It is a small one because some
// kernels size their scratch memory by the capacity.
static int64_t choose_capacity(int64_t length, int64_t max_length) {
    int64_t aligned = (length + length / GROWTH_DIVISOR + CAPACITY_ALIGNMENT) / CAPACITY_ALIGNMENT * CAPACITY_ALIGNMENT;
    return OSH_MAX(OSH_MIN(aligned, max_length), length);
}

osh_cache_step osh_plan_cache_step(osh_arena *arena, const osh_manifest *manifest, const osh_datum *feeds,
                                   osh_cache_layout *layout, int64_t unused_id) {
    const osh_kv_cache_inputs *inputs = &manifest->kv_cache;
    osh_cache_layout before = *layout;
    *layout = (osh_cache_layout){0};
    if (inputs->mask < 0)
        return (osh_cache_step){0};
    const osh_datum *mask = &feeds[inputs->mask], *tokens = &feeds[inputs->tokens];
    bool is_resident;
    int64_t past_length = find_past_length(manifest, feeds, &is_resident);
    if (past_length < 0 || !is_mask(mask) || tokens->kind != OSH_DATUM_TENSOR || inputs->token_dim >= tokens->count)
        return (osh_cache_step){0};
    int64_t row_count = mask->shape[0], total_length = mask->shape[1], token_count = tokens->shape[inputs->token_dim];
    if (!token_count || total_length != past_length + token_count)
        return (osh_cache_step){0};

    bool knows_rows = is_resident && before.row_lengths && before.row_count == row_count, appends = true;
    int64_t *row_lengths = OSH_NEW(arena, int64_t, row_count);
    for (int64_t row = 0; row < row_count; row++) {
        row_lengths[row] = past_length ? sum_mask_row(mask, row) : token_count;
        if (row_lengths[row] < token_count || row_lengths[row] > total_length)
            return (osh_cache_step){0};
        int64_t old_length = knows_rows ? OSH_MIN(before.row_lengths[row], past_length) : past_length;
        appends &= row_lengths[row] - token_count == old_length;
    }
    *layout = (osh_cache_layout){.row_lengths = row_lengths, .row_count = row_count};
    if (!appends)
        return (osh_cache_step){0};
    bool reallocates = !is_resident || before.capacity < total_length;
    layout->capacity = reallocates ? choose_capacity(total_length, inputs->max_length) : before.capacity;
    layout->buffer_id = reallocates ? unused_id : before.buffer_id;
    return (osh_cache_step){.capacity = layout->capacity,
                            .past_length = past_length,
                            .total_length = total_length,
                            .reallocates = reallocates};
}

void osh_clear_row_padding(const osh_cache_layout *layout, const osh_datum *tensor, int axis) {
    if (!layout->capacity || !axis || tensor->shape[0] != layout->row_count)
        return;
    for (int64_t row = 0; row < layout->row_count; row++) {
        osh_datum one_row = {.type = tensor->type,
                             .count = tensor->count - 1,
                             .shape = tensor->shape + 1,
                             .data = osh_datum_slice(tensor, 0, row, row + 1).data};
        osh_view_clear(osh_datum_slice(&one_row, axis - 1, layout->row_lengths[row], tensor->shape[axis]));
    }
}

bool osh_can_pad_mask(const osh_manifest *manifest, const osh_cache_step *step) {
    return step->past_length > 0 && step->total_length == step->past_length + 1 &&
           step->capacity <= manifest->kv_cache.max_length;
}

osh_datum osh_pad_mask(osh_arena *arena, const osh_datum *mask, int64_t length) {
    osh_datum padded = osh_datum_tensor(arena, (osh_dtype)mask->type, (const int64_t[]){mask->shape[0], length}, 2);
    osh_view_copy(osh_datum_slice(&padded, 1, 0, mask->shape[1]), osh_datum_slice(mask, 1, 0, mask->shape[1]));
    return padded;
}
