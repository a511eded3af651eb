#include "runtime/collectives/strided_view.h"

#include "support/arena.h"

#include <assert.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

osh_view osh_view_slice(const void *data, size_t element_size, const int64_t *dims, int rank, int axis, int64_t begin,
                        int64_t end) {
    size_t row_count = 1, inner = element_size;
    for (int d = 0; d < axis; d++)
        row_count *= (size_t)dims[d];
    for (int d = axis + 1; d < rank; d++)
        inner *= (size_t)dims[d];
    if (!row_count || !inner || begin >= end)
        return (osh_view){0};
    return (osh_view){(char *)data + (size_t)begin * inner, row_count, (size_t)(end - begin) * inner,
                      (size_t)dims[axis] * inner};
}

osh_view osh_view_bytes(const void *data, size_t size) {
    return (osh_view){size ? (char *)data : NULL, size > 0, size, size};
}

size_t osh_view_size(osh_view view) {
    return view.row_count * view.row_size;
}

bool osh_view_is_dense(osh_view view) {
    return view.row_count <= 1 || view.row_size == view.stride;
}

osh_view osh_view_pack(osh_view view, void *data) {
    return (osh_view){view.row_count ? data : NULL, view.row_count, view.row_size, view.row_size};
}

static osh_view flatten_view(osh_view view) {
    return (osh_view){view.data, 1, osh_view_size(view), osh_view_size(view)};
}

// What would not stay in the cache anyway is written past it, which saves reading the lines first.
static void copy_bytes(char *to, const char *from, size_t size) {
#ifdef __SSE2__
    enum { UNCACHED_SIZE = 8 << 20, LINE = 64 };
    if (size >= UNCACHED_SIZE) {
        size_t done = -(uintptr_t)to % LINE;
        memcpy(to, from, done);
        for (; done + LINE <= size; done += LINE)
            for (size_t i = done; i < done + LINE; i += sizeof(__m128i))
                _mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
        _mm_sfence();
        to += done, from += done, size -= done;
    }
#endif
    memcpy(to, from, size);
}

void osh_view_copy(osh_view to, osh_view from) {
    assert(osh_view_size(to) == osh_view_size(from));
    if (!osh_view_size(to))
        return;
    to = osh_view_is_dense(to) ? flatten_view(to) : to;
    from = osh_view_is_dense(from) ? flatten_view(from) : from;
    for (size_t to_row = 0, from_row = 0, written = 0, read = 0; to_row < to.row_count;) {
        size_t size = OSH_MIN(to.row_size - written, from.row_size - read);
        copy_bytes(to.data + to_row * to.stride + written, from.data + from_row * from.stride + read, size);
        written += size;
        read += size;
        if (written == to.row_size)
            to_row++, written = 0;
        if (read == from.row_size)
            from_row++, read = 0;
    }
}

void osh_view_clear(osh_view view) {
    for (size_t row = 0; row < view.row_count; row++)
        memset(view.data + row * view.stride, 0, view.row_size);
}

// An infinity or a NaN has every bit of its exponent set, and the exponent lies in an element's last 16 bits.
bool osh_view_is_finite(osh_view view, osh_dtype type) {
    static const uint16_t exponent_masks[OSH_DTYPE_COUNT] = {
        [OSH_FLOAT16] = 0x7c00, [OSH_BFLOAT16] = 0x7f80, [OSH_FLOAT32] = 0x7f80, [OSH_FLOAT64] = 0x7ff0};
    uint16_t mask = exponent_masks[type], bits;
    size_t element_size = (size_t)osh_dtype_bits(type) / 8;
    bool is_finite = true;
    for (size_t row = 0; mask && row < view.row_count; row++) {
        for (size_t end = element_size; end <= view.row_size; end += element_size) {
            memcpy(&bits, view.data + row * view.stride + end - sizeof bits, sizeof bits);
            is_finite &= (bits & mask) != mask;
        }
    }
    return is_finite;
}

osh_reduce_op osh_parse_reduce_op(const char *name) {
    static const char *const names[] = {"sum", "max", "min"};
    osh_reduce_op op = OSH_REDUCE_SUM;
    while (op < OSH_REDUCE_OP_COUNT && strcmp(name, names[op]) != 0)
        op++;
    return op;
}

// Sets out[i] to a[i] op b[i]; `out` may be `a`. Integer sums wrap, and a NaN wins a comparison.
typedef void combine_function(void *out, const void *a, const void *b, size_t count, osh_reduce_op op);

// Wide loads matter most for data in another core's cache. ThreadSanitizer cannot start with such clones.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
#define WIDEST_VECTORS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_VECTORS
#endif

// NOLINTBEGIN(bugprone-macro-parentheses,misc-redundant-expression): types as arguments, and NaN tests
#define DEFINE_COMBINE(name, type, sum_type)                                                                           \
    WIDEST_VECTORS static void name(void *out, const void *a, const void *b, size_t count, osh_reduce_op op) {         \
        type *result = out;                                                                                            \
        const type *x = a, *y = b;                                                                                     \
        if (op == OSH_REDUCE_SUM)                                                                                      \
            for (size_t i = 0; i < count; i++)                                                                         \
                result[i] = (type)((sum_type)x[i] + (sum_type)y[i]);                                                   \
        else if (op == OSH_REDUCE_MAX)                                                                                 \
            for (size_t i = 0; i < count; i++)                                                                         \
                result[i] = (type)(((x[i] >= y[i]) | (x[i] != x[i])) ? x[i] : y[i]);                                   \
        else                                                                                                           \
            for (size_t i = 0; i < count; i++)                                                                         \
                result[i] = (type)(((x[i] <= y[i]) | (x[i] != x[i])) ? x[i] : y[i]);                                   \
    }
DEFINE_COMBINE(combine_float, float, float)
DEFINE_COMBINE(combine_double, double, double)
DEFINE_COMBINE(combine_int8, int8_t, uint8_t)
DEFINE_COMBINE(combine_int16, int16_t, uint16_t)
DEFINE_COMBINE(combine_int32, int32_t, uint32_t)
DEFINE_COMBINE(combine_int64, int64_t, uint64_t)
DEFINE_COMBINE(combine_uint8, uint8_t, uint8_t)
DEFINE_COMBINE(combine_uint16, uint16_t, uint16_t)
DEFINE_COMBINE(combine_uint32, uint32_t, uint32_t)
DEFINE_COMBINE(combine_uint64, uint64_t, uint64_t)
// NOLINTEND(bugprone-macro-parentheses,misc-redundant-expression)

static combine_function *const combine_functions[OSH_DTYPE_COUNT] = {
    [OSH_FLOAT32] = combine_float, [OSH_FLOAT64] = combine_double, [OSH_INT8] = combine_int8,
    [OSH_INT16] = combine_int16,   [OSH_INT32] = combine_int32,    [OSH_INT64] = combine_int64,
    [OSH_UINT8] = combine_uint8,   [OSH_UINT16] = combine_uint16,  [OSH_UINT32] = combine_uint32,
    [OSH_UINT64] = combine_uint64, [OSH_BOOL] = combine_uint8};

// Elements at a time, so that the running result stays in the first-level cache.
enum { BLOCK = 2048 };

static void convert_to_float(float *to, const char *from, size_t count, osh_dtype type) {
    if (type == OSH_FLOAT16)
        for (size_t i = 0; i < count; i++)
            to[i] = (float)((const _Float16 *)from)[i];
    else
        for (size_t i = 0; i < count; i++)
            to[i] = osh_from_bfloat16(((const uint16_t *)from)[i]);
}

static void convert_from_float(char *to, const float *from, size_t count, osh_dtype type) {
    if (type == OSH_FLOAT16)
        for (size_t i = 0; i < count; i++)
            ((_Float16 *)to)[i] = (_Float16)from[i];
    else
        for (size_t i = 0; i < count; i++)
            ((uint16_t *)to)[i] = osh_to_bfloat16(from[i]);
}

static const char *get_address(osh_view view, size_t row, size_t offset) {
    return view.data + row * view.stride + offset;
}

void osh_view_reduce(osh_view to, const osh_view *from, int count, osh_dtype type, osh_reduce_op op) {
    assert(osh_dtype_is_ordinary(type) && count > 0);
    if (count == 1) {
        osh_view_copy(to, from[0]);
        return;
    }
    if (type == OSH_BOOL && op == OSH_REDUCE_SUM)
        op = OSH_REDUCE_MAX;
    bool dense = osh_view_is_dense(to);
    for (int k = 0; k < count; k++)
        dense &= osh_view_is_dense(from[k]);
    to = dense ? flatten_view(to) : to;

    size_t element_size = (size_t)osh_dtype_bits(type) / 8;
    for (size_t row = 0; row < to.row_count; row++) {
        for (size_t offset = 0; offset < to.row_size; offset += BLOCK * element_size) {
            size_t length = OSH_MIN((size_t)BLOCK, (to.row_size - offset) / element_size);
            char *out = to.data + row * to.stride + offset;
            if (combine_functions[type]) {
                for (int k = 1; k < count; k++)
                    combine_functions[type](out, k == 1 ? get_address(from[0], row, offset) : out,
                                            get_address(from[k], row, offset), length, op);
                continue;
            }
            float total[BLOCK], term[BLOCK];
            convert_to_float(total, get_address(from[0], row, offset), length, type);
            for (int k = 1; k < count; k++) {
                convert_to_float(term, get_address(from[k], row, offset), length, type);
                combine_float(total, total, term, length, op);
            }
            convert_from_float(out, total, length, type);
        }
    }
}
