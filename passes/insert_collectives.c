// Turns a change of layout into a local slice or a collective. Collectives know contiguous ranges only, so segments
// become Slice, Reshape and Concat around them.
#include "passes/cut.h"

#include <assert.h>
#include <string.h>

osh_move osh_choose_move(osh_layout from, osh_layout to) {
    if (osh_same_layout(from, to))
        return OSH_MOVE_NOTHING;
    if (from.kind == OSH_WHOLE) // equal copies are already their own maximum and minimum
        return to.kind == OSH_SPLIT      ? OSH_MOVE_SLICE
               : to.reduction == OSH_SUM ? OSH_MOVE_KEEP_ON_LAST
                                         : OSH_MOVE_NOTHING;
    if (to.kind == OSH_WHOLE)
        return from.kind == OSH_SPLIT ? OSH_MOVE_ALL_GATHER : OSH_MOVE_ALL_REDUCE;
    if (to.kind != OSH_SPLIT || !osh_cut_is_contiguous(to.cut))
        return OSH_MOVE_THROUGH_WHOLE;
    if (from.kind == OSH_PARTIAL)
        return OSH_MOVE_REDUCE_SCATTER;
    return !osh_cut_is_contiguous(from.cut) ? OSH_MOVE_THROUGH_WHOLE
           : from.dim == to.dim             ? OSH_MOVE_REBALANCE
                                            : OSH_MOVE_ALL_TO_ALL;
}

osh_value *osh_local_part(osh_context *cx, const osh_value *value, osh_axis axis, osh_layout layout) {
    osh_value *part = osh_value_copy(cx, value);
    part->pin = NULL;
    if (layout.kind != OSH_WHOLE)
        part->steps = OSH_COPY(cx->arena, osh_step, (&(osh_step){value->steps, axis, layout}), 1);
    if (layout.kind == OSH_SPLIT) {
        part->dims[layout.dim] = layout.cut->local_size;
        part->contents = NULL;
    }
    return part;
}

// Sees `dim` as [outer, inner], unless outer is 1. Returns the dimension that is then `inner`.
static int unfold(osh_builder *builder, osh_value **x, int dim, osh_expr outer, osh_expr inner) {
    if (outer == builder->cx->one)
        return dim;
    osh_expr dims[OSH_MAX_RANK];
    for (int i = 0; i <= (*x)->rank; i++)
        dims[i] = i == dim ? outer : i == dim + 1 ? inner : (*x)->dims[i - (i > dim)];
    *x = osh_emit_reshape(builder, *x, (*x)->rank + 1, dims);
    return dim + 1;
}

// Slices or gathers one segment, which is all of `x` along `dim`.
static osh_value *move_segment(osh_builder *builder, osh_value *x, int dim, const osh_cut *cut,
                               const osh_segment *segment, bool gathers) {
    osh_context *cx = builder->cx;
    osh_expr full = osh_mul(cx, cut->units, segment->grain),
             own = osh_mul(cx, osh_share(cx, cut->units, cut->axis), segment->grain);
    osh_expr begin = osh_mul(cx, osh_share_begin(cx, cut->units, cut->axis), segment->grain), dims[OSH_MAX_RANK];
    int rank = x->rank;
    memcpy((void *)dims, (void *)x->dims, (size_t)rank * sizeof(osh_expr));
    dims[dim] = osh_mul(cx, segment->outer, gathers ? full : own);
    int inner = unfold(builder, &x, dim, segment->outer, gathers ? own : full);
    x = gathers ? osh_emit_all_gather(builder, x, cut->axis, inner, full)
                : osh_emit_slice(builder, x, inner, (osh_range){begin, osh_add(cx, begin, own)});
    return inner == dim ? x : osh_emit_reshape(builder, x, rank, dims);
}

static osh_value *move_segments(osh_builder *builder, osh_value *x, osh_layout split, bool gathers) {
    osh_context *cx = builder->cx;
    const osh_cut *cut = split.cut;
    osh_expr units = gathers ? osh_share(cx, cut->units, cut->axis) : cut->units, offset = cx->zero;
    osh_value *parts[OSH_MAX_SEGMENTS];
    for (int i = 0; i < cut->count; i++) {
        const osh_segment *segment = &cut->segments[i];
        osh_expr repeats = segment->whole ? cx->one : osh_mul(cx, segment->outer, units);
        osh_expr end = osh_add(cx, offset, osh_mul(cx, repeats, segment->grain));
        parts[i] = cut->count == 1 ? x : osh_emit_slice(builder, x, split.dim, (osh_range){offset, end});
        if (!segment->whole)
            parts[i] = move_segment(builder, parts[i], split.dim, cut, segment, gathers);
        offset = end;
    }
    return osh_emit_concat(builder, parts, cut->count, split.dim);
}

static osh_value *emit_move(osh_builder *builder, osh_axis axis, const osh_value *value, osh_value *local,
                            osh_layout from, osh_layout to) {
    osh_context *cx = builder->cx;
    switch (osh_choose_move(from, to)) {
    case OSH_MOVE_SLICE:
        return move_segments(builder, local, to, false);
    case OSH_MOVE_ALL_GATHER:
        return move_segments(builder, local, from, true);
    case OSH_MOVE_KEEP_ON_LAST:
        return osh_emit_keep_on_last(builder, local, axis);
    case OSH_MOVE_ALL_REDUCE:
        return osh_emit_all_reduce(builder, local, axis, from.reduction);
    case OSH_MOVE_REDUCE_SCATTER:
        return osh_emit_reduce_scatter(builder, local, axis, from.reduction, to.dim, osh_cut_range(cx, to.cut));
    case OSH_MOVE_ALL_TO_ALL:
        return osh_emit_all_to_all(builder, local, axis, to.dim, osh_cut_range(cx, to.cut), from.dim,
                                   value->dims[from.dim]);
    case OSH_MOVE_REBALANCE:
        return osh_exchange_halo(builder, value, local, from, to.dim,
                                 (osh_tile){osh_cut_range(cx, to.cut), osh_cut_range(cx, to.cut)});
    default:
        assert(osh_choose_move(from, to) == OSH_MOVE_NOTHING);
        return local;
    }
}

osh_value *osh_insert_collective(osh_builder *builder, osh_axis axis, const osh_value *value, osh_value *local,
                                 osh_layout from, osh_layout to) {
    if (local->weight && !local->role && osh_choose_move(from, to) == OSH_MOVE_SLICE)
        return osh_local_part(builder->cx, value, axis, to);
    builder->cause = value->original ? value->original->name : value->name;
    osh_value *moved = emit_move(builder, axis, value, local, from, to),
              *part = osh_local_part(builder->cx, value, axis, to);
    if (moved == local)
        return local;
    moved->dims = part->dims;
    moved = osh_emit_cast(builder, moved, value->type); // a partial sum may be wider
    moved->steps = part->steps;
    moved->original = osh_is_constant(value) || to.kind == OSH_PARTIAL ? NULL : value->original;
    return moved;
}
