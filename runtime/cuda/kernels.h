// The device kernels. Each function enqueues its kernels on `stream`, and returns the error of the launch.
#ifndef OSH_RUNTIME_CUDA_KERNELS_H
#define OSH_RUNTIME_CUDA_KERNELS_H

#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "runtime/collectives/strided_view.h"

// Errors that kernels report, in host memory that is mapped on the device. All zeros is no error.
typedef struct osh_kernel_status {
    int is_not_finite, has_timed_out;
    int late_rank;
    int64_t collective_id;
} osh_kernel_status;

typedef struct osh_reduction {
    osh_dtype type;
    osh_reduce_op op;
    bool check_finite;
    int64_t collective_id;
    osh_kernel_status *status;
} osh_reduction;

// `to` and `from` have the same size, which is not 0, but their rows may differ.
cudaError_t osh_launch_copy(cudaStream_t stream, osh_view to, osh_view from);
// Reduces `terms` in order into each of `targets`, as osh_view_reduce does. All views have the same rows.
cudaError_t osh_launch_reduce(cudaStream_t stream, const osh_reduction *reduction, const osh_view *targets,
                              int target_count, const osh_view *terms, int term_count);

// The kernels below synchronize ranks through flags in device memory, with no host, so a CUDA graph can replay them.
// A flag is the sum of the replay's epoch, a multiple of OSH_EPOCH_STRIDE, and a sequence number below that.
enum {
    OSH_MAX_CAPTURED_RANKS = 16,
    OSH_MAX_ONE_SHOT_SIZE = 64 << 10, // bytes
    OSH_PACKET_PAYLOAD = 8,           // bytes
    OSH_EPOCH_STRIDE = 1 << 16,
};

// What one rank sends another. Each half of a packet, four bytes of data and a flag, is written atomically, so the
// receiver needs no separate barrier. Consecutive AllReduces between two ranks alternate between the two buffers.
typedef struct osh_mailbox {
    uint4 packets[2][OSH_MAX_ONE_SHOT_SIZE / OSH_PACKET_PAYLOAD];
    unsigned barrier_flag;
} osh_mailbox;

// One rank's memory for those kernels.
typedef struct osh_peer_memory {
    unsigned epoch;
    unsigned has_timed_out;                      // the remaining kernels of this replay do not wait
    osh_mailbox inboxes[OSH_MAX_CAPTURED_RANKS]; // by sending rank; only those of existing ranks are allocated
} osh_peer_memory;

typedef struct osh_peer_group {
    osh_peer_memory *own;
    int member, member_count;
    struct osh_peer_member {
        osh_mailbox *outbox; // this rank's inbox in the member's memory
        int rank;
        unsigned sequence_number;
        unsigned buffer_index;
    } members[OSH_MAX_CAPTURED_RANKS];
} osh_peer_group;

cudaError_t osh_launch_set_epoch(cudaStream_t stream, osh_peer_memory *memory, unsigned epoch);
// The work before it on each member's stream completes before the work after it on any member's.
cudaError_t osh_launch_barrier(cudaStream_t stream, const osh_peer_group *group, osh_kernel_status *status);
// An AllReduce of 1 to OSH_MAX_ONE_SHOT_SIZE bytes, in one kernel.
cudaError_t osh_launch_one_shot(cudaStream_t stream, const osh_peer_group *group, const osh_reduction *reduction,
                                const void *input, void *result, size_t size);

#ifdef __cplusplus
}
#endif

#endif
