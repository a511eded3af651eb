// Two-dimensional strided views of bytes, and their copies and reductions in host memory.
#ifndef OSH_RUNTIME_COLLECTIVES_STRIDED_VIEW_H
#define OSH_RUNTIME_COLLECTIVES_STRIDED_VIEW_H

#include "support/dtype.h"

#include <math.h>
#include <stddef.h>
#include <stdint.h>

// A slice of a tensor along one axis: rows of `row_size` bytes, `stride` bytes apart. `data` is NULL when it is empty.
typedef struct osh_view {
    char *data;
    size_t row_count, row_size, stride;
} osh_view;

typedef enum osh_reduce_op { OSH_REDUCE_SUM, OSH_REDUCE_MAX, OSH_REDUCE_MIN, OSH_REDUCE_OP_COUNT } osh_reduce_op;

// Indices [begin, end) along `axis`.
osh_view osh_view_slice(const void *data, size_t element_size, const int64_t *dims, int rank, int axis, int64_t begin,
                        int64_t end);
// One row of `size` bytes.
osh_view osh_view_bytes(const void *data, size_t size);
size_t osh_view_size(osh_view view);
bool osh_view_is_dense(osh_view view);
// The rows of `view`, contiguous at `data`.
osh_view osh_view_pack(osh_view view, void *data);
// `to` and `from` have the same size, but their rows may differ.
void osh_view_copy(osh_view to, osh_view from);
void osh_view_clear(osh_view view);

// False if `type` is a float of 16 bits or more, and an element is an infinity or a NaN.
bool osh_view_is_finite(osh_view view, osh_dtype type);

// OSH_REDUCE_OP_COUNT unless `name` is "sum", "max" or "min".
osh_reduce_op osh_parse_reduce_op(const char *name);
// Reduces `count` views that have the rows of `to`, in order. `type` is ordinary, and `to` overlaps none of `from`.
void osh_view_reduce(osh_view to, const osh_view *from, int count, osh_dtype type, osh_reduce_op op);

static inline float osh_from_bfloat16(uint16_t bits) {
    union {
        uint32_t bits;
        float number;
    } wide = {(uint32_t)bits << 16};
    return wide.number;
}

// Rounds to nearest, ties to even.
static inline uint16_t osh_to_bfloat16(float number) {
    union {
        float number;
        uint32_t bits;
    } wide = {number};
    return isnan(number) ? 0x7fc0 : (uint16_t)((wide.bits + 0x7fff + (wide.bits >> 16 & 1)) >> 16);
}

#endif
