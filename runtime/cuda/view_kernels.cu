// Copies and reductions of strided views, which may be in a peer's memory.
#include "runtime/cuda/elements.cuh"

#include <algorithm>

enum { THREAD_COUNT = 256, MAX_BLOCK_COUNT = 4096, VECTOR_SIZE = 16, MAX_VIEW_COUNT = 64 };

static unsigned count_blocks(size_t item_count) {
    return (unsigned)std::min<size_t>((item_count + THREAD_COUNT - 1) / THREAD_COUNT, MAX_BLOCK_COUNT);
}

static osh_view flatten_view(osh_view view) {
    return osh_view_bytes(view.data, osh_view_size(view));
}

// The lowest set bit of the result is the alignment of every row of `view`.
static size_t get_alignment_bits(osh_view view) {
    return (size_t)view.data | view.row_size | view.stride;
}

static __device__ char *get_address(const osh_view &view, size_t offset) {
    return view.row_count == 1 ? view.data + offset
                               : view.data + offset / view.row_size * view.stride + offset % view.row_size;
}

template <class Word> __global__ void osh_copy_kernel(osh_view to, osh_view from, size_t word_count) {
    size_t step = (size_t)gridDim.x * THREAD_COUNT;
    for (size_t i = (size_t)blockIdx.x * THREAD_COUNT + threadIdx.x; i < word_count; i += step)
        *(Word *)get_address(to, i * sizeof(Word)) = *(const Word *)get_address(from, i * sizeof(Word));
}

template <class Word> static cudaError_t launch_copy(cudaStream_t stream, osh_view to, osh_view from) {
    size_t word_count = osh_view_size(to) / sizeof(Word);
    osh_copy_kernel<Word><<<count_blocks(word_count), THREAD_COUNT, 0, stream>>>(to, from, word_count);
    return cudaGetLastError();
}

cudaError_t osh_launch_copy(cudaStream_t stream, osh_view to, osh_view from) {
    to = osh_view_is_dense(to) ? flatten_view(to) : to;
    from = osh_view_is_dense(from) ? flatten_view(from) : from;
    size_t bits = get_alignment_bits(to) | get_alignment_bits(from);
    if (bits % sizeof(uint4) == 0)
        return launch_copy<uint4>(stream, to, from);
    if (bits % sizeof(uint32_t) == 0)
        return launch_copy<uint32_t>(stream, to, from);
    return bits % sizeof(uint16_t) ? launch_copy<uint8_t>(stream, to, from) : launch_copy<uint16_t>(stream, to, from);
}

struct reduce_operands {
    size_t row_count, row_size;
    int target_count, term_count;
    struct {
        char *data;
        size_t stride;
    } targets[MAX_VIEW_COUNT], terms[MAX_VIEW_COUNT];
};

template <class T, int WIDTH> struct alignas(sizeof(T) * WIDTH) element_vector { T elements[WIDTH]; };

template <class T, int WIDTH>
__global__ void osh_reduce_kernel(const __grid_constant__ reduce_operands operands, osh_reduction reduction) {
    using vector = element_vector<T, WIDTH>;
    size_t size = operands.row_count * operands.row_size, step = (size_t)gridDim.x * THREAD_COUNT * sizeof(vector);
    for (size_t offset = ((size_t)blockIdx.x * THREAD_COUNT + threadIdx.x) * sizeof(vector); offset < size;
         offset += step) {
        size_t row = operands.row_count == 1 ? 0 : offset / operands.row_size;
        size_t column = offset - row * operands.row_size;
        osh_accumulator<T> totals[WIDTH] = {};
#pragma unroll 2
        for (int term = 0; term < operands.term_count; term++) {
            vector x = *(const vector *)(operands.terms[term].data + row * operands.terms[term].stride + column);
            for (int i = 0; i < WIDTH; i++) {
                osh_accumulator<T> element = x.elements[i];
                totals[i] = term ? osh_combine(totals[i], element, reduction.op) : element;
            }
        }
        vector y;
        for (int i = 0; i < WIDTH; i++) {
            y.elements[i] = (T)totals[i];
            osh_check_finite(y.elements[i], reduction);
        }
        for (int target = 0; target < operands.target_count; target++)
            *(vector *)(operands.targets[target].data + row * operands.targets[target].stride + column) = y;
    }
}

// At most MAX_VIEW_COUNT targets and terms.
static cudaError_t launch_reduce(cudaStream_t stream, const osh_reduction *reduction, const osh_view *targets,
                                 int target_count, const osh_view *terms, int term_count) {
    bool is_dense = std::all_of(targets, targets + target_count, osh_view_is_dense) &&
                    std::all_of(terms, terms + term_count, osh_view_is_dense);
    osh_view shape = is_dense ? flatten_view(*targets) : *targets;
    reduce_operands operands = {shape.row_count, shape.row_size, target_count, term_count, {}, {}};
    size_t bits = 0;
    for (int i = 0; i < target_count + term_count; i++) {
        osh_view view = i < target_count ? targets[i] : terms[i - target_count];
        (i < target_count ? operands.targets[i] : operands.terms[i - target_count]) = {view.data, view.stride};
        bits |= get_alignment_bits(is_dense ? flatten_view(view) : view);
    }
    size_t size = osh_view_size(shape);
    return osh_dispatch_reduction(*reduction, [&](auto element, osh_reduction typed) {
        using T = decltype(element);
        if (bits % VECTOR_SIZE)
            osh_reduce_kernel<T, 1><<<count_blocks(size / sizeof(T)), THREAD_COUNT, 0, stream>>>(operands, typed);
        else
            osh_reduce_kernel<T, VECTOR_SIZE / sizeof(T)>
                <<<count_blocks(size / VECTOR_SIZE), THREAD_COUNT, 0, stream>>>(operands, typed);
    });
}

cudaError_t osh_launch_reduce(cudaStream_t stream, const osh_reduction *reduction, const osh_view *targets,
                              int target_count, const osh_view *terms, int term_count) {
    int direct_count = std::min<int>(target_count, MAX_VIEW_COUNT), done = std::min<int>(term_count, MAX_VIEW_COUNT);
    cudaError_t error = launch_reduce(stream, reduction, targets, direct_count, terms, done);
    // Further terms are added to the first target, which rounds a half-precision total once per kernel.
    while (!error && done < term_count) {
        osh_view batch[MAX_VIEW_COUNT] = {*targets};
        int count = std::min<int>(term_count - done, MAX_VIEW_COUNT - 1);
        std::copy_n(terms + done, count, batch + 1);
        error = launch_reduce(stream, reduction, targets, direct_count, batch, count + 1);
        done += count;
    }
    for (int i = direct_count; !error && i < target_count; i++)
        error = osh_launch_copy(stream, targets[i], *targets);
    return error;
}
