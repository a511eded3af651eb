// Operators that run along time: the recurrent ones, ReverseSequence, DFT and STFT.
#include "ir/ops/common.h"
#include "ir/scratch.h"

static void recurrent_rule(osh_rule *rule, const osh_node *node) {
    enum { X, LENGTHS = 4, INITIAL_HIDDEN, INITIAL_CELL };
    int dim = !osh_get_int(node, "layout", 0);
    osh_factor *batch = osh_dim_factor(rule, "batch", OSH_PARALLEL, X, dim);
    osh_place_at(batch, LENGTHS, 0);
    osh_place_at(batch, INITIAL_HIDDEN, dim);
    osh_place_at(batch, INITIAL_CELL, dim);
    for (int i = 0; i < node->outputs.count; i++)
        osh_place_at(batch, OSH_OUT(i), i ? dim : 2 * dim);
}

static double recurrent_work(osh_valuation *at, const osh_node *node) {
    const osh_value *x = osh_required(node, 0);
    double weights = osh_typical_elements(at, osh_required(node, 1)) + osh_typical_elements(at, osh_required(node, 2));
    return x->rank == 3 ? 2 * weights * osh_evaluate(at, x->dims[0]) * osh_evaluate(at, x->dims[1]) : 0;
}

static void reverse_rule(osh_rule *rule, const osh_node *node) {
    int dim = osh_get_int(node, "batch_axis", 1) != 0;
    osh_factor *batch = osh_dim_factor(rule, "batch", OSH_PARALLEL, 0, dim);
    osh_place_at(batch, 1, 0);
    osh_place_at(batch, OSH_OUT(0), dim);
    osh_parallel_except(rule, osh_dims_between(0, 2));
    osh_add_movement(rule, 1);
}

// To the standard a matrix is one signal, but ONNX Runtime takes it for real ones and adds a dimension.
static bool infer_transform(osh_node *node) {
    const osh_value *x = osh_required(node, 0);
    return x->rank == 2 && osh_result(node, x->type, -1, NULL);
}

static void transform_rule(osh_rule *rule, const osh_node *node) {
    int rank = osh_input(node, 0)->rank;
    int64_t axis[OSH_MAX_CONTENTS] = {osh_get_int(node, "axis", rule->cx->opset < 20 ? 1 : -2)};
    if (osh_const_ints(osh_input(node, 2), axis) < 0)
        rule->limit = "its axis is known only at run time";
    else if (rank > 1)
        osh_parallel_except(rule, 1U << osh_checked_axis(node, axis[0], rank) | 1U << (rank - 1));
}

enum { SIGNAL, FRAME_STEP, WINDOW, FRAME_LENGTH };

// Each is 0 unless it is a positive constant.
typedef struct framing {
    int64_t step, length;
} framing;

static int64_t positive_constant(osh_expr size) {
    return osh_is_const(size) ? OSH_MAX(osh_const_value(size), 0) : 0;
}

static int64_t positive_scalar(const osh_value *value) {
    return value && value->contents && osh_contents_count(value) == 1 ? positive_constant(value->contents[0]) : 0;
}

static framing read_framing(const osh_node *node) {
    const osh_value *window = osh_input(node, WINDOW);
    return (framing){positive_scalar(osh_input(node, FRAME_STEP)),
                     window && window->rank == 1 ? positive_constant(window->dims[0])
                                                 : positive_scalar(osh_input(node, FRAME_LENGTH))};
}

static bool infer_frames(osh_node *node) {
    osh_context *cx = node->cx;
    const osh_value *signal = osh_required(node, SIGNAL);
    if (signal->rank < 2)
        osh_reject(node, "its signal has no batch");
    framing frame = read_framing(node);
    osh_expr dims[] = {signal->dims[0], NULL, NULL, osh_const(cx, 2)};
    if (frame.length)
        dims[2] = osh_const(cx, osh_get_int(node, "onesided", 1) ? frame.length / 2 + 1 : frame.length);
    if (frame.length && frame.step)
        dims[1] =
            osh_div_floor(cx, osh_affine(cx, signal->dims[1], 1, frame.step - frame.length), osh_const(cx, frame.step));
    osh_result(node, signal->type, OSH_COUNT(dims), dims);
    return true;
}

static osh_tile reach_samples(const osh_factor *factor, int input, osh_range owned) {
    (void)input;
    osh_context *cx = factor->rule->cx;
    framing frame = read_framing(factor->rule->node);
    osh_expr frames = osh_sub(cx, owned.end, owned.begin), begin = osh_affine(cx, owned.begin, frame.step, 0);
    osh_expr length = osh_max(cx, osh_affine(cx, frames, frame.step, frame.length - frame.step), cx->zero);
    osh_range range = {begin, osh_add(cx, begin, length)};
    return (osh_tile){range, range};
}

static void frames_rule(osh_rule *rule, const osh_node *node) {
    osh_place_at(osh_dim_factor(rule, "batch", OSH_PARALLEL, SIGNAL, 0), OSH_OUT(0), 0);
    framing frame = read_framing(node);
    if (!frame.step || !frame.length)
        return;
    osh_factor *frames = osh_dim_factor(rule, "frames", OSH_WINDOW, OSH_OUT(0), 1);
    osh_place_window(frames, SIGNAL, 1);
    frames->reach = reach_samples;
    frames->spatial = true;
}

// The inputs of every gate are worked out for all steps at once.
static void recurrent_scratch(osh_scratch *scratch) {
    double steps = osh_local_size(scratch, 0, 0) * osh_local_size(scratch, 0, 1);
    for (int direction = 0; direction < OSH_MIN(osh_local_size(scratch, 1, 0), 2); direction++)
        osh_take(scratch, steps * osh_local_size(scratch, 1, 1) * osh_element_bytes(scratch, 0));
}

const osh_op osh_temporal_ops[] = {
    {"RNN", .rule = recurrent_rule, .work = recurrent_work, .splits = "batch", .scratch = recurrent_scratch},
    {"GRU", .rule = recurrent_rule, .work = recurrent_work, .scratch = recurrent_scratch},
    {"LSTM", .rule = recurrent_rule, .work = recurrent_work, .scratch = recurrent_scratch},
    {"ReverseSequence", .infer = osh_infer_like_input, .rule = reverse_rule, .splits = "any dimension but time"},
    {"DFT", .infer = infer_transform, .rule = transform_rule, .splits = "any dimension but the transformed one"},
    {"STFT", .infer = infer_frames, .rule = frames_rule, .splits = "batch; frames, with halos"},
    {0},
};
