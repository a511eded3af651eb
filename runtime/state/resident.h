// Values that stay in a rank between runs, in host or device memory.
#ifndef OSH_RUNTIME_STATE_RESIDENT_H
#define OSH_RUNTIME_STATE_RESIDENT_H

#include "onnxshard/runtime.h"
#include "runtime/device/device.h"

// A reference-counted arena, since a later run's results may share memory with an earlier one's.
typedef struct osh_storage {
    osh_arena *arena; // holds this too
    int reference_count;
    int64_t written_length; // of a KV cache: the positions from here on are zeros
} osh_storage;

// Has one reference, which must be released before `parent` is freed.
osh_storage *osh_storage_new(osh_arena *parent);
// Keeps `retained` alive for as long as `storage` is.
void osh_storage_retain(osh_storage *storage, osh_storage *retained);
// `storage` may be NULL.
void osh_storage_release(osh_storage *storage);
// Sets the data of each of `buffers` to zeros in `storage`, on `device` unless it is NULL. They share one allocation,
// because allocating device memory is slow.
void osh_storage_allocate_buffers(osh_storage *storage, osh_device *device, osh_datum *buffers, int count);

typedef struct osh_resident {
    osh_datum datum;
    bool is_on_device;
    int axis;
    int64_t capacity;     // the buffer's size along `axis`, of which the tensor is the start; 0 if it is dense
    osh_storage *storage; // owns the data; NULL for the caller's memory
} osh_resident;

// The first `length` positions along `axis`, in the same buffer. The new shape is in `arena`.
osh_resident osh_resident_truncate(osh_arena *arena, const osh_resident *value, int axis, int64_t length);
// The full buffer as a tensor, whose shape is in `arena`.
osh_datum osh_resident_get_buffer(osh_arena *arena, const osh_resident *value);
// Positions [begin, end) of the buffer along `axis`, which is the value's own if it has a `capacity`.
osh_view osh_resident_slice(osh_arena *arena, const osh_resident *value, int axis, int64_t begin, int64_t end);
// A dense copy, whose data is in `arena` and which shares the shape. A copy to or from `device` is only enqueued.
osh_resident osh_resident_copy(osh_arena *arena, osh_device *device, const osh_resident *value, bool to_device);

#endif
