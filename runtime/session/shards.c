#include "runtime/session/shards.h"

#include "runtime/session/datum.h"

#include <inttypes.h>

static int get_coordinate(const osh_entry_placement *step, int rank) {
    return rank / step->stride % step->size;
}

static int replace_coordinate(const osh_entry_placement *step, int rank, int coord) {
    return rank + (coord - get_coordinate(step, rank)) * step->stride;
}

// A dimension of `replicated + block_count * block_size` positions.
typedef struct dimension_blocks {
    int64_t replicated, block_size, block_count;
} dimension_blocks;

static dimension_blocks measure_dimension(osh_arena *arena, const osh_entry *entry, const osh_entry_placement *step,
                                          const osh_datum *tensor) {
    bool fits = (tensor->kind == OSH_DATUM_TENSOR || tensor->kind == OSH_DATUM_KEPT) && step->dim < tensor->count &&
                (tensor->type == OSH_STRING || osh_dtype_bits(tensor->type) >= 8);
    dimension_blocks result = {0};
    OSH_EACH (segment, step->segments) {
        int64_t block_size;
        fits &= !__builtin_mul_overflow(segment->outer, segment->grain, &block_size) &&
                !__builtin_add_overflow(result.block_size, block_size, &result.block_size) &&
                !__builtin_add_overflow(result.replicated, segment->whole, &result.replicated);
    }
    int64_t shared = fits ? tensor->shape[step->dim] - result.replicated : -1;
    if (shared < 0 || !result.block_size || shared % result.block_size)
        osh_fail(arena, "'%s' is %s, which does not fit its layout: dimension %d is split in units of %" PRId64,
                 entry->port.name, osh_datum_describe(arena, tensor), step->dim, result.block_size);
    result.block_count = shared / result.block_size;
    return result;
}

// The blocks [first, first + count) of `block_count`.
typedef struct block_range {
    int64_t first, count, block_count;
} block_range;

typedef enum { TO_SHARD, TO_GLOBAL, TO_GLOBAL_WITHOUT_REPLICAS } direction;

static void copy_blocks(const osh_entry_placement *step, const osh_datum *global, const osh_datum *shard,
                        block_range range, direction copy_direction) {
    if (!osh_datum_slice(shard, step->dim, 0, shard->shape[step->dim]).data)
        return;
    int64_t global_offset = 0, shard_offset = 0;
    OSH_EACH (segment, step->segments) {
        int64_t length = segment->outer ? range.count * segment->grain : segment->whole;
        for (int64_t run = 0; length && run < OSH_MAX(segment->outer, 1); run++) {
            int64_t begin = global_offset + (run * range.block_count + range.first) * segment->grain;
            osh_view global_view = osh_datum_slice(global, step->dim, begin, begin + length);
            osh_view shard_view = osh_datum_slice(shard, step->dim, shard_offset, shard_offset + length);
            if (copy_direction == TO_SHARD)
                osh_view_copy(shard_view, global_view);
            else if (segment->outer || copy_direction == TO_GLOBAL)
                osh_view_copy(global_view, shard_view);
            shard_offset += length;
        }
        global_offset += segment->whole + segment->outer * range.block_count * segment->grain;
    }
}

static int64_t get_first_block(int64_t block_count, int coord, int size) {
    return block_count / size * coord + block_count % size * coord / size;
}

osh_datum osh_extract_shard(osh_arena *arena, const osh_entry *entry, const osh_datum *global, int rank) {
    osh_datum tensor = *global;
    OSH_EACH (step, entry->steps) {
        bool keeps = step->op != OSH_REDUCE_SUM || get_coordinate(step, rank) == step->size - 1;
        if (step->kind == OSH_ENTRY_PARTIAL && tensor.kind == OSH_DATUM_TENSOR && !keeps)
            tensor = osh_datum_tensor(arena, tensor.type, tensor.shape, tensor.count);
        if (step->kind != OSH_ENTRY_SHARDED || tensor.kind == OSH_DATUM_ABSENT || tensor.kind == OSH_DATUM_KEPT)
            continue;
        dimension_blocks size = measure_dimension(arena, entry, step, &tensor);
        int coord = get_coordinate(step, rank);
        int64_t first = get_first_block(size.block_count, coord, step->size);
        block_range range = {first, get_first_block(size.block_count, coord + 1, step->size) - first, size.block_count};
        osh_datum shard = osh_datum_resize(arena, &tensor, step->dim, size.replicated + range.count * size.block_size);
        osh_view run =
            osh_datum_slice(&tensor, step->dim, first * size.block_size, (first + range.count) * size.block_size);
        if (step->segments.count == 1 && step->segments.items->outer == 1 && osh_view_is_dense(run)) {
            shard.data = run.data;
        } else {
            shard.data = osh_datum_allocate_data(arena, &shard);
            copy_blocks(step, &tensor, &shard, range, TO_SHARD);
        }
        tensor = shard;
    }
    return tensor;
}

int osh_find_first_replica(const osh_entry *entry, int replica) {
    OSH_EACH (step, entry->steps) {
        bool repeats = false;
        OSH_EACH (segment, step->segments)
            repeats |= !segment->outer;
        replica = repeats ? replica : replace_coordinate(step, replica, 0);
    }
    return replica;
}

bool osh_is_shard_in_replica(const osh_entry *entry, int rank, int replica) {
    OSH_EACH (step, entry->steps) {
        if (step->kind == OSH_ENTRY_SINGLE_RANK && get_coordinate(step, rank) != step->coord)
            return false;
        rank = replace_coordinate(step, rank, get_coordinate(step, replica));
    }
    return rank == replica;
}

static _Noreturn void report_mismatch(osh_arena *arena, const osh_entry *entry, const osh_datum *a,
                                      const osh_datum *b) {
    osh_fail(arena, "the parts of '%s' do not fit together: one is %s and another is %s", entry->port.name,
             osh_datum_describe(arena, a), osh_datum_describe(arena, b));
}

// The shards' own sizes say how many blocks each has.
static osh_datum concatenate_shards(osh_arena *arena, const osh_entry *entry, const osh_entry_placement *step,
                                    const osh_datum *shards, int replica) {
    dimension_blocks size = measure_dimension(arena, entry, step, &shards[0]);
    osh_datum common = osh_datum_resize(arena, &shards[0], step->dim, 0);
    block_range range = {0};
    for (int coord = 0; coord < step->size; coord++) {
        range.block_count += measure_dimension(arena, entry, step, &shards[coord]).block_count;
        osh_datum other = osh_datum_resize(arena, &shards[coord], step->dim, 0);
        if (other.kind != common.kind || !osh_datum_same_shape(&common, &other))
            report_mismatch(arena, entry, &shards[0], &shards[coord]);
    }
    osh_datum global =
        osh_datum_resize(arena, &shards[0], step->dim, size.replicated + range.block_count * size.block_size);
    if (global.kind == OSH_DATUM_KEPT)
        return global;
    global.data = osh_datum_allocate_data(arena, &global);
    for (int coord = 0; coord < step->size; coord++, range.first += range.count) {
        range.count = (shards[coord].shape[step->dim] - size.replicated) / size.block_size;
        copy_blocks(step, &global, &shards[coord], range, coord == replica ? TO_GLOBAL : TO_GLOBAL_WITHOUT_REPLICAS);
    }
    return global;
}

static osh_datum reduce_shards(osh_arena *arena, const osh_entry *entry, const osh_entry_placement *step,
                               const osh_datum *shards) {
    if (shards->kind == OSH_DATUM_KEPT)
        return shards[0];
    osh_view *terms = OSH_NEW(arena, osh_view, step->size);
    for (int coord = 0; coord < step->size; coord++) {
        const osh_datum *shard = &shards[coord];
        if (shard->kind != OSH_DATUM_TENSOR || !osh_dtype_is_ordinary(shard->type) ||
            !osh_datum_same_shape(shards, shard))
            report_mismatch(arena, entry, shards, shard);
        terms[coord] = osh_view_bytes(shard->data, osh_datum_size(arena, shard));
    }
    osh_datum global = osh_datum_tensor(arena, shards->type, shards->shape, shards->count);
    osh_view_reduce(osh_view_pack(terms[0], (void *)global.data), terms, step->size, global.type, step->op);
    return global;
}

static osh_datum undo_placements(osh_arena *arena, const osh_entry *entry, int index, const osh_datum *shards,
                                 int rank) {
    if (index == entry->steps.count)
        return shards[rank];
    const osh_entry_placement *step = &entry->steps.items[index];
    if (step->kind == OSH_ENTRY_SINGLE_RANK)
        return undo_placements(arena, entry, index + 1, shards, replace_coordinate(step, rank, step->coord));
    osh_datum *inner = OSH_NEW(arena, osh_datum, step->size);
    for (int coord = 0; coord < step->size; coord++)
        inner[coord] = undo_placements(arena, entry, index + 1, shards, replace_coordinate(step, rank, coord));
    return step->kind == OSH_ENTRY_SHARDED ? concatenate_shards(arena, entry, step, inner, get_coordinate(step, rank))
                                           : reduce_shards(arena, entry, step, inner);
}

osh_datum osh_assemble_shards(osh_arena *arena, const osh_entry *entry, const osh_datum *shards, int replica) {
    return undo_placements(arena, entry, 0, shards, replica);
}
