#include "tools/compare.h"

#include "runtime/collectives/strided_view.h"
#include "support/text.h"

#include <inttypes.h>
#include <string.h>

double osh_rounding_tolerance(osh_dtype type) {
    switch (type) {
    case OSH_FLOAT64:
        return 1e-10;
    case OSH_FLOAT32:
        return 1e-4;
    case OSH_FLOAT16:
        return 1e-2;
    case OSH_BFLOAT16:
        return 5e-2;
    default:
        return 0;
    }
}

long double osh_element(const osh_datum *tensor, size_t i) {
    const void *data = tensor->data;
    switch (tensor->type) {
    case OSH_FLOAT32:
        return ((const float *)data)[i];
    case OSH_FLOAT64:
        return ((const double *)data)[i];
    case OSH_FLOAT16:
        return (float)((const _Float16 *)data)[i];
    case OSH_BFLOAT16:
        return osh_from_bfloat16(((const uint16_t *)data)[i]);
    case OSH_INT8:
        return ((const int8_t *)data)[i];
    case OSH_INT16:
        return ((const int16_t *)data)[i];
    case OSH_INT32:
        return ((const int32_t *)data)[i];
    case OSH_INT64:
        return (long double)((const int64_t *)data)[i];
    case OSH_UINT16:
        return ((const uint16_t *)data)[i];
    case OSH_UINT32:
        return ((const uint32_t *)data)[i];
    case OSH_UINT64:
        return (long double)((const uint64_t *)data)[i];
    default:
        return ((const uint8_t *)data)[i];
    }
}

double osh_largest_magnitude(osh_arena *arena, const osh_datum *tensor) {
    double largest = 0;
    for (size_t i = 0, count = osh_datum_elements(arena, tensor); i < count; i++)
        largest = isfinite(osh_element(tensor, i)) ? fmax(largest, fabs((double)osh_element(tensor, i))) : largest;
    return largest;
}

static const char *position(osh_arena *arena, const osh_datum *tensor, size_t index) {
    const char *text = "";
    for (int64_t d = tensor->count - 1; d >= 0; index /= (size_t)tensor->shape[d--])
        text = osh_format(arena, "%zu%s%s", index % (size_t)tensor->shape[d], *text ? ", " : "", text);
    return osh_format(arena, "[%s]", text);
}

static osh_difference unlike(const osh_datum *expected, const char *where) {
    return (osh_difference){{INFINITY, INFINITY}, expected->type, where, INFINITY};
}

static osh_difference compare_strings(osh_arena *arena, const osh_datum *expected, const osh_datum *actual) {
    const char *const *want = (const char *const *)expected->data, *const *got = (const char *const *)actual->data;
    for (size_t i = 0, count = osh_datum_elements(arena, expected); i < count; i++)
        if (strcmp(want[i], got[i]) != 0)
            return unlike(expected, osh_format(arena, "at %s it is \"%s\", not \"%s\"", position(arena, expected, i),
                                               got[i], want[i]));
    return (osh_difference){0};
}

// What errors are fractions of. Elements that are masked by a huge constant, such as -10000 or the type's lowest value,
// would hide any error in the others, so the two have a scale each.
typedef struct scales {
    long double usual, masked;
} scales;

enum { LEAST_MASK = 5000, MASK_GAP = 16 };

static scales find_scales(const osh_datum *expected, size_t count, double least_scale) {
    long double small = 0, largest = least_scale, least_large = INFINITY;
    for (size_t i = 0; i < count; i++) {
        long double size = fabsl(osh_element(expected, i));
        if (!isfinite(size))
            continue;
        largest = OSH_MAX(largest, size);
        if (size < LEAST_MASK)
            small = OSH_MAX(small, size);
        else
            least_large = OSH_MIN(least_large, size);
    }
    bool has_mask = largest >= least_large && MASK_GAP * small < least_large;
    return (scales){has_mask ? OSH_MAX(small, OSH_MAX(least_scale, 1)) : largest, largest};
}

static osh_difference compare_numbers(osh_arena *arena, const osh_datum *expected, const osh_datum *actual,
                                      double least_scale) {
    bool ordinary = osh_dtype_is_ordinary(expected->type);
    size_t size = osh_datum_size(arena, expected), count = ordinary ? osh_datum_elements(arena, expected) : size;
    osh_difference difference = {.type = expected->type};
    if (!size || !memcmp(expected->data, actual->data, size))
        return difference;
    int bits = osh_dtype_bits(expected->type);
    size_t spare = bits < 8 ? 8 * size - osh_datum_elements(arena, expected) * (size_t)bits : 0, worst_at = 0;
    scales scale = find_scales(expected, count, least_scale);
    long double worst = 0, squares = 0;
    for (size_t i = 0; i < count; i++) {
        long double want = osh_element(expected, i), got = osh_element(actual, i);
        if (spare && i + 1 == count) // the bits after the last element mean nothing
            want = fmodl(want, 256 >> spare), got = fmodl(got, 256 >> spare);

        if (want == got || (isnan(want) && isnan(got)))
            continue;
        long double error = ordinary && isfinite(want) && isfinite(got) ? fabsl(want - got) : INFINITY;
        difference.absolute = fmax(difference.absolute, (double)error);
        error /= fabsl(want) < LEAST_MASK ? scale.usual : scale.masked;
        squares += error * error;
        if (error > worst)
            worst = error, worst_at = i;
    }
    if (worst == 0)
        return difference;
    difference.deviation = (osh_deviation){(double)worst, (double)sqrtl(squares / count)};
    int digits = osh_dtype_is_float(expected->type) ? OSH_MAX(8, bits / 4) : 20;
    difference.where =
        osh_format(arena, "at %s it is %.*Lg, not %.*Lg",
                   ordinary ? position(arena, expected, worst_at) : osh_format(arena, "byte %zu", worst_at), digits,
                   osh_element(actual, worst_at), digits, osh_element(expected, worst_at));
    return difference;
}

osh_difference osh_compare(osh_arena *arena, const osh_datum *expected, const osh_datum *actual) {
    return osh_compare_at_scale(arena, expected, actual, 0);
}

osh_difference osh_compare_at_scale(osh_arena *arena, const osh_datum *expected, const osh_datum *actual,
                                    double least_scale) {
    bool tensor = expected->kind == OSH_DATUM_TENSOR;
    if (expected->kind != actual->kind ||
        (tensor ? !osh_datum_same_shape(expected, actual) : expected->count != actual->count))
        return unlike(expected, osh_format(arena, "it is %s, not %s", osh_datum_describe(arena, actual),
                                           osh_datum_describe(arena, expected)));
    if (tensor)
        return expected->type == OSH_STRING ? compare_strings(arena, expected, actual)
                                            : compare_numbers(arena, expected, actual, least_scale);
    osh_difference furthest = {0};
    for (int64_t i = 0; i < expected->count; i++) {
        osh_difference item = osh_compare(arena, &osh_datum_items(expected)[i], &osh_datum_items(actual)[i]);
        if (item.where && expected->kind == OSH_DATUM_MAP && !osh_dtype_is_float(item.type))
            return unlike(expected, item.where);
        if (item.deviation.worst > furthest.deviation.worst) {
            furthest = item;
            furthest.where = osh_format(arena, "in item %" PRId64 ", %s", i, item.where);
        }
    }
    return furthest;
}
