// Layouts as people read and write them.
#include "ir/layout.h"
#include "support/text.h"

#include <stdlib.h>
#include <string.h>

const char *osh_reduction_name(osh_reduction reduction) {
    return reduction == OSH_SUM ? "sum" : reduction == OSH_MAXIMUM ? "max" : "min";
}

const char *osh_layout_text(osh_context *cx, osh_layout layout) {
    if (layout.kind == OSH_WHOLE)
        return "whole";
    if (layout.kind == OSH_PARTIAL)
        return osh_format(cx->arena, "partial %s", osh_reduction_name(layout.reduction));
    if (layout.kind == OSH_ON)
        return osh_format(cx->arena, "on %d", layout.coord);
    osh_text text = {.arena = cx->arena};
    osh_append(&text, "split %d", layout.dim);
    for (int i = 0; i < layout.cut->count; i++) {
        const osh_segment *segment = &layout.cut->segments[i];
        if (segment->whole)
            osh_append(&text, " [whole %s]", osh_expr_text(cx, segment->grain));
        else
            osh_append(&text, " [%s, %s, %s]", osh_expr_text(cx, segment->outer), osh_expr_text(cx, layout.cut->units),
                       osh_expr_text(cx, segment->grain));
    }
    return text.bytes;
}

// Moves past `expected` if the text goes on so, spaces aside.
static bool skip(const char **text, const char *expected) {
    const char *next = *text;
    for (;; next++, expected++) {
        next += strspn(next, " ");
        expected += strspn(expected, " ");
        if (!*expected || *next != *expected)
            break;
    }
    *text = *expected ? *text : next;
    return !*expected;
}

// NULL unless a number comes next, and then `after`.
static osh_expr read_size(osh_context *cx, const char **text, const char *after) {
    char *end;
    long long size = strtoll(*text, &end, 10);
    bool read = end != *text && size >= 0 && size <= INT32_MAX;
    *text = end;
    return read && skip(text, after) ? osh_const(cx, size) : NULL;
}

// The segments of a dimension of `size`, or NULL.
static const osh_cut *read_cut(osh_context *cx, const char *text, osh_axis axis, osh_expr size) {
    osh_segment segments[OSH_MAX_SEGMENTS];
    osh_expr units = NULL;
    double total = 0;
    int count = 0;
    for (; count < OSH_MAX_SEGMENTS && skip(&text, "["); count++) {
        bool whole = skip(&text, "whole");
        osh_expr outer = whole ? cx->one : read_size(cx, &text, ","),
                 own_units = whole ? cx->one : read_size(cx, &text, ",");
        osh_expr grain = read_size(cx, &text, "]");
        if (!outer || !own_units || !grain || (!whole && units && units != own_units))
            return NULL;
        units = whole ? units : own_units;
        segments[count] = (osh_segment){outer, grain, whole};
        total += (double)osh_const_value(outer) * (double)osh_const_value(own_units) * (double)osh_const_value(grain);
    }
    bool adds_up = units && osh_is_const(size) && total == (double)osh_const_value(size);
    return adds_up && !*text ? osh_cut_new(cx, axis, units, segments, count) : NULL;
}

bool osh_parse_split(osh_context *cx, const char *text, osh_axis axis, const osh_expr *dims, int rank,
                     osh_layout *layout) {
    osh_expr given = skip(&text, "split") ? read_size(cx, &text, "") : NULL;
    if (!given || osh_const_value(given) >= rank)
        return false;
    int dim = (int)osh_const_value(given);
    *layout = osh_split(dim, *text ? read_cut(cx, text, axis, dims[dim]) : osh_cut_plain(cx, axis, dims[dim]));
    return layout->cut;
}

bool osh_parse_stage(const char *text, int *stage) {
    char *end;
    if (!skip(&text, "on"))
        return false;
    long long number = strtoll(text, &end, 10);
    *stage = (int)number;
    return end != text && number >= 0 && number <= INT32_MAX && !end[strspn(end, " ")];
}

bool osh_layout_matches(osh_context *cx, osh_layout layout, const char *text) {
    const char *rest = text;
    if (skip(&rest, osh_layout_text(cx, layout)) && !*rest)
        return true;
    rest = text;
    if (layout.kind != OSH_SPLIT || !skip(&rest, "split") || read_size(cx, &rest, "") != osh_const(cx, layout.dim))
        return false;
    return !*rest || read_cut(cx, rest, layout.cut->axis, osh_cut_size(cx, layout.cut)) == layout.cut;
}
