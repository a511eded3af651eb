// Creating, measuring and serializing inputs and outputs.
#ifndef OSH_RUNTIME_DATUM_H
#define OSH_RUNTIME_DATUM_H

#include "onnxshard/runtime.h"
#include "runtime/collectives/strided_view.h"
#include "support/arena.h"
#include "support/dtype.h"

// These two fail on a negative or overflowing shape.
size_t osh_datum_elements(osh_arena *arena, const osh_datum *tensor);
size_t osh_datum_size(osh_arena *arena, const osh_datum *tensor);

// A zeroed tensor.
osh_datum osh_datum_tensor(osh_arena *arena, osh_dtype type, const int64_t *shape, int64_t rank);
// Uninitialized memory for the elements of `tensor`.
void *osh_datum_allocate_data(osh_arena *arena, const osh_datum *tensor);
// `tensor`, data pointer included, with `size` as dimension `dim` of a new shape.
osh_datum osh_datum_resize(osh_arena *arena, const osh_datum *tensor, int dim, int64_t size);
// Indices [begin, end) of `tensor` along `dim`. Its elements are strings, or have at least 8 bits.
osh_view osh_datum_slice(const osh_datum *tensor, int dim, int64_t begin, int64_t end);
osh_datum osh_datum_sequence(const osh_datum *items, int64_t count);
static inline const osh_datum *osh_datum_items(const osh_datum *container) {
    return container->data;
}
bool osh_datum_same_shape(const osh_datum *a, const osh_datum *b);
// "float[2, 3]"
const char *osh_datum_describe(osh_arena *arena, const osh_datum *datum);

// For another process of the same build. The unpacked datum points into the bytes.
void *osh_datum_pack(osh_arena *arena, const osh_datum *datum, size_t *size);
osh_datum osh_datum_unpack(osh_arena *arena, const void *bytes);

uint64_t osh_datum_hash(osh_arena *arena, const osh_datum *datum);

#endif
