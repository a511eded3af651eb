// Kernels that wait for their peers on flags in device memory. They take few blocks, so that a peer on the same device
// always finds free multiprocessors.
#include "runtime/cuda/elements.cuh"

enum { THREAD_COUNT = 256, POLLS_PER_CLOCK_READ = 1024 };
// The ranks pass a host barrier before a replay, so only a stream that cannot run concurrently is this late. The
// session then repeats the call without a graph.
static constexpr uint64_t TIMEOUT_NANOSECONDS = 2'000'000'000;

static __device__ uint64_t read_clock() {
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

// Polls `has_arrived` until it is true or the timeout expires, which is reported in `status`.
template <class Predicate>
static __device__ void wait_until(Predicate has_arrived, osh_peer_memory *own, int peer_rank,
                                  osh_kernel_status *status) {
    volatile unsigned *has_timed_out = &own->has_timed_out;
    uint64_t start = 0;
    for (unsigned poll = 1; !has_arrived(); poll++) {
        if (poll % POLLS_PER_CLOCK_READ)
            continue;
        if (*has_timed_out)
            return;
        start = start ? start : read_clock();
        if (read_clock() - start > TIMEOUT_NANOSECONDS) {
            status->late_rank = peer_rank;
            status->has_timed_out = 1;
            *has_timed_out = 1;
        }
    }
}

__global__ void osh_set_epoch_kernel(osh_peer_memory *memory, unsigned epoch) {
    memory->epoch = epoch;
    memory->has_timed_out = 0;
}

cudaError_t osh_launch_set_epoch(cudaStream_t stream, osh_peer_memory *memory, unsigned epoch) {
    osh_set_epoch_kernel<<<1, 1, 0, stream>>>(memory, epoch);
    return cudaGetLastError();
}

// One thread per member.
__global__ void osh_barrier_kernel(const __grid_constant__ osh_peer_group group, osh_kernel_status *status) {
    if ((int)threadIdx.x == group.member)
        return;
    const auto &peer = group.members[threadIdx.x];
    unsigned flag = group.own->epoch + peer.sequence_number;
    volatile unsigned *incoming = &group.own->inboxes[peer.rank].barrier_flag;
    __threadfence_system();
    *(volatile unsigned *)&peer.outbox->barrier_flag = flag;
    wait_until([&] { return *incoming >= flag; }, group.own, peer.rank, status);
    __threadfence_system();
}

cudaError_t osh_launch_barrier(cudaStream_t stream, const osh_peer_group *group, osh_kernel_status *status) {
    osh_barrier_kernel<<<1, group->member_count, 0, stream>>>(*group, status);
    return cudaGetLastError();
}

static __device__ void store_packet(uint4 *packet, uint2 payload, unsigned flag) {
    asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(packet), "r"(payload.x), "r"(flag),
                 "r"(payload.y), "r"(flag)
                 : "memory");
}

// Whether both halves of the packet carry `flag`.
static __device__ bool load_packet(const uint4 *packet, uint2 *payload, unsigned flag) {
    unsigned first_flag, second_flag;
    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(payload->x), "=r"(first_flag), "=r"(payload->y), "=r"(second_flag)
                 : "l"(packet)
                 : "memory");
    return first_flag == flag && second_flag == flag;
}

// One thread per packet: it sends its elements to every member, and reduces theirs in member order.
template <class T>
__global__ void osh_one_shot_kernel(const __grid_constant__ osh_peer_group group, osh_reduction reduction,
                                    const T *input, T *result, unsigned element_count) {
    constexpr unsigned WIDTH = OSH_PACKET_PAYLOAD / sizeof(T);
    unsigned index = blockIdx.x * THREAD_COUNT + threadIdx.x, first = index * WIDTH;
    if (first >= element_count)
        return;
    unsigned epoch = group.own->epoch;
    T elements[WIDTH] = {};
    for (unsigned i = 0; i < WIDTH; i++)
        if (first + i < element_count)
            elements[i] = input[first + i];
    uint2 own_payload;
    memcpy(&own_payload, elements, sizeof own_payload);
    for (int member = 0; member < group.member_count; member++) {
        const auto &peer = group.members[member];
        if (member != group.member)
            store_packet(&peer.outbox->packets[peer.buffer_index][index], own_payload, epoch + peer.sequence_number);
    }
    osh_accumulator<T> totals[WIDTH] = {};
    for (int member = 0; member < group.member_count; member++) {
        const auto &peer = group.members[member];
        const uint4 *packet = &group.own->inboxes[peer.rank].packets[peer.buffer_index][index];
        uint2 payload = own_payload;
        if (member != group.member)
            wait_until([&] { return load_packet(packet, &payload, epoch + peer.sequence_number); }, group.own,
                       peer.rank, reduction.status);
        memcpy((void *)elements, &payload, sizeof payload);
        for (unsigned i = 0; i < WIDTH; i++) {
            osh_accumulator<T> element = elements[i];
            totals[i] = member ? osh_combine(totals[i], element, reduction.op) : element;
        }
    }
    for (unsigned i = 0; i < WIDTH; i++) {
        if (first + i < element_count) {
            osh_check_finite((T)totals[i], reduction);
            result[first + i] = (T)totals[i];
        }
    }
}

cudaError_t osh_launch_one_shot(cudaStream_t stream, const osh_peer_group *group, const osh_reduction *reduction,
                                const void *input, void *result, size_t size) {
    constexpr size_t BLOCK_SIZE = (size_t)THREAD_COUNT * OSH_PACKET_PAYLOAD;
    auto block_count = (unsigned)((size + BLOCK_SIZE - 1) / BLOCK_SIZE);
    return osh_dispatch_reduction(*reduction, [&](auto element, osh_reduction typed) {
        using T = decltype(element);
        osh_one_shot_kernel<T><<<block_count, THREAD_COUNT, 0, stream>>>(*group, typed, (const T *)input, (T *)result,
                                                                         (unsigned)(size / sizeof(T)));
    });
}
