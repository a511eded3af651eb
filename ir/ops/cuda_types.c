#include "ir/ops/cuda_types.h"

#include "ir/ops/shield.h"
#include "ir/ops/sources.h"

#define TYPE(name) (1U << OSH_##name)

enum {
    FLOATS = TYPE(FLOAT16) | TYPE(FLOAT32) | TYPE(FLOAT64),
    LONG_INTEGERS = TYPE(INT32) | TYPE(INT64) | TYPE(UINT32) | TYPE(UINT64),
    BYTES = TYPE(INT8) | TYPE(UINT8),
    COMPARABLE = FLOATS | LONG_INTEGERS,
    REDUCIBLE = FLOATS | TYPE(INT32) | TYPE(INT64),
};

// As registered in ONNX Runtime 1.32, at every opset from 14. An operator that is not listed has a kernel for each type
// that the partitioner gives it.
static const struct {
    const char *op_type;
    unsigned types;  // bit t: the kernel accepts element type t
    int typed_input; // the input that has this type
} KERNELS[] = {
    {"ArgMax", FLOATS},
    {"ArgMin", FLOATS},
    {"AveragePool", FLOATS},
    {"Clip", FLOATS | BYTES | TYPE(INT64) | TYPE(UINT64)},
    {"Conv", FLOATS},
    {"ConvTranspose", FLOATS},
    {"Cos", FLOATS},
    {"CumSum", COMPARABLE},
    {"Einsum", FLOATS},
    {"Equal", COMPARABLE | TYPE(BOOL)},
    {"Greater", COMPARABLE},
    {"GreaterOrEqual", COMPARABLE},
    {"IsInf", TYPE(FLOAT32) | TYPE(FLOAT64)},
    {"Less", COMPARABLE},
    {"LessOrEqual", COMPARABLE},
    {"Log", FLOATS},
    {"LogSoftmax", FLOATS},
    {"Max", COMPARABLE | TYPE(BFLOAT16)},
    {"MaxPool", FLOATS | BYTES},
    {"Min", COMPARABLE | TYPE(BFLOAT16)},
    {"Mod", COMPARABLE | TYPE(BFLOAT16)},
    {"Pad", FLOATS | TYPE(BOOL)},
    {"Reciprocal", FLOATS},
    {"ReduceMax", REDUCIBLE | BYTES},
    {"ReduceMin", REDUCIBLE | BYTES},
    {"ReduceProd", FLOATS | TYPE(INT32)},
    {"ReduceSum", REDUCIBLE | TYPE(BFLOAT16)},
    {"ReduceSumSquare", FLOATS},
    {"Sin", FLOATS},
    {"Softplus", FLOATS},
    {"TopK", REDUCIBLE | BYTES | TYPE(INT16)},
    {"Where", REDUCIBLE | TYPE(UINT8), .typed_input = 1},
};

// Returns the first type in the mask `accepted` that holds every value of `type`, or `type` if there is none.
static osh_dtype find_wider_type(osh_dtype type, unsigned accepted) {
    static const struct {
        osh_dtype type;
        int max_integer_bits;
    } candidates[] = {{OSH_INT32, 16}, {OSH_INT64, 32}, {OSH_FLOAT32, 16}, {OSH_FLOAT64, 32}};
    if (osh_dtype_is_float(type))
        return osh_dtype_bits(type) == 16 ? OSH_FLOAT32 : type;
    for (int i = 0; i < OSH_COUNT(candidates); i++)
        if (accepted >> candidates[i].type & 1 && osh_dtype_bits(type) <= candidates[i].max_integer_bits)
            return candidates[i].type;
    return type;
}

// Appends a copy of `node` that computes in `wide_type`, and turns `node` into the Cast of its first output.
static void widen_node(osh_builder *builder, osh_node *node, int first_input, osh_dtype wide_type) {
    osh_dtype type = osh_input(node, first_input)->type;
    osh_value *result = osh_output(node, 0);
    for (int i = first_input; i < node->inputs.count; i++)
        if (osh_input(node, i) && osh_input(node, i)->type == type)
            osh_set_input(node, i, osh_emit_cast(builder, osh_input(node, i), wide_type));
    if (result->type != type) // a comparison, or an index
        return;
    osh_node *wide_node = osh_node_copy(node);
    osh_value *wide_result = osh_finish_as(builder, wide_node, wide_type, result->rank, result->dims);
    for (int i = 1; i < node->outputs.count; i++) // indices
        osh_add_output(wide_node, osh_output(node, i));
    *node = *OSH_DRAFT(builder, "Cast", wide_result);
    osh_set_int(node, "to", type);
    osh_add_output(node, result);
}

static void legalize_node(osh_builder *builder, osh_node *node, const void *data) {
    (void)data;
    for (int row = 0; !node->loaded && osh_output(node, 0) && row < OSH_COUNT(KERNELS); row++) {
        const osh_value *input = osh_input(node, KERNELS[row].typed_input);
        if (!osh_is_op(node, KERNELS[row].op_type) || !input || !osh_dtype_is_ordinary(input->type) ||
            KERNELS[row].types >> input->type & 1)
            continue;
        osh_dtype wide_type = find_wider_type(input->type, KERNELS[row].types);
        if (wide_type != input->type)
            widen_node(builder, node, KERNELS[row].typed_input, wide_type);
        return;
    }
}

void osh_legalize_cuda_types(osh_context *cx, osh_graph *graph) {
    osh_shield_each(cx, graph, legalize_node, NULL);
}
