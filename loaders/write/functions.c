// The model-local function that defines WideMatMul. ONNX Runtime inlines it unless a kernel of that name is registered.
#include "ir/ops/wide_matmul.h"
#include "loaders/write/writer.h"

enum { FIRST_IR_WITH_FUNCTIONS = 8 };

// Appends a standard operator with one output, and room for one attribute. `second_input` may be NULL.
static Onnx__NodeProto *add_node(osh_arena *arena, Onnx__FunctionProto *function, char *op_type, char *first_input,
                                 char *second_input, char *output) {
    Onnx__NodeProto *node = OSH_MESSAGE(arena, Onnx__NodeProto, ONNX__NODE_PROTO__INIT);
    node->op_type = op_type;
    OSH_RESERVE(arena, node, input, 2);
    OSH_RESERVE(arena, node, output, 1);
    OSH_RESERVE(arena, node, attribute, 1);
    OSH_ADD(node, input, first_input);
    if (second_input)
        OSH_ADD(node, input, second_input);
    OSH_ADD(node, output, output);
    OSH_ADD(function, node, node);
    return node;
}

static Onnx__AttributeProto *add_attribute(osh_arena *arena, Onnx__NodeProto *node, char *name,
                                           Onnx__AttributeProto__AttributeType type) {
    Onnx__AttributeProto *attribute = OSH_MESSAGE(arena, Onnx__AttributeProto, ONNX__ATTRIBUTE_PROTO__INIT);
    attribute->name = name;
    attribute->has_type = true;
    attribute->type = type;
    OSH_ADD(node, attribute, attribute);
    return attribute;
}

static void add_upcast(osh_arena *arena, Onnx__FunctionProto *function, char *input, char *output) {
    Onnx__AttributeProto *type = add_attribute(arena, add_node(arena, function, "Cast", input, NULL, output), "to",
                                               ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INT);
    type->has_i = true;
    type->i = OSH_FLOAT32;
}

static Onnx__FunctionProto *encode_wide_matmul(osh_arena *arena, int opset) {
    Onnx__FunctionProto *function = OSH_MESSAGE(arena, Onnx__FunctionProto, ONNX__FUNCTION_PROTO__INIT);
    function->name = OSH_WIDE_MATMUL;
    function->domain = OSH_DOMAIN;
    OSH_RESERVE(arena, function, input, 2);
    OSH_ADD(function, input, "a");
    OSH_ADD(function, input, "b");
    OSH_RESERVE(arena, function, output, 1);
    OSH_ADD(function, output, "y");
    OSH_RESERVE(arena, function, attribute, 2);
    OSH_ADD(function, attribute, "transpose_b");
    OSH_ADD(function, attribute, "b_perm");

    Onnx__OperatorSetIdProto *import = OSH_MESSAGE(arena, Onnx__OperatorSetIdProto, ONNX__OPERATOR_SET_ID_PROTO__INIT);
    import->domain = "";
    import->has_version = true;
    import->version = opset;
    OSH_RESERVE(arena, function, opset_import, 1);
    OSH_ADD(function, opset_import, import);

    OSH_RESERVE(arena, function, node, 4);
    add_upcast(arena, function, "a", "a_float");
    add_upcast(arena, function, "b", "b_float");
    add_attribute(arena, add_node(arena, function, "Transpose", "b_float", NULL, "b_permuted"), "perm",
                  ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INTS)
        ->ref_attr_name = "b_perm";
    add_node(arena, function, "MatMul", "a_float", "b_permuted", "y");
    return function;
}

void osh_encode_functions(const osh_rank_writer *writer, Onnx__ModelProto *model) {
    bool has_wide_matmul = false;
    OSH_EACH (node, writer->all.nodes)
        has_wide_matmul |= osh_is_wide_matmul(*node);
    if (!has_wide_matmul)
        return;
    model->ir_version = OSH_MAX(model->ir_version, FIRST_IR_WITH_FUNCTIONS);
    OSH_RESERVE(writer->arena, model, functions, 1);
    OSH_ADD(model, functions, encode_wide_matmul(writer->arena, writer->writer->cx->opset));
}
