// The operators' shape functions.
#include "runtime/onnxruntime/operators/kernel.h"

#include <inttypes.h>

// A size of -1 is not fixed, and may have a name; other names are empty.
typedef struct symbolic_shape {
    osh_operand tensor;
    const char *names[OSH_MAX_RUNTIME_DIMS];
} symbolic_shape;

static OrtStatus *set_output_shape(const OrtApi *ort, OrtShapeInferContext *context, size_t index,
                                   symbolic_shape *shape) {
    OrtTensorTypeAndShapeInfo *info;
    OSH_RETURN_IF_FAILED(ort->CreateTensorTypeAndShapeInfo(&info));
    OrtStatus *status = ort->SetTensorElementType(info, (ONNXTensorElementDataType)shape->tensor.type);
    if (!status)
        status = ort->SetDimensions(info, shape->tensor.dims, shape->tensor.rank);
    if (!status)
        status = ort->SetSymbolicDimensions(info, shape->names, shape->tensor.rank);
    if (!status)
        status = ort->ShapeInferContext_SetOutputTypeShape(context, index, info);
    ort->ReleaseTensorTypeAndShapeInfo(info);
    return status;
}

static int64_t get_attribute(const OrtApi *ort, const OrtShapeInferContext *context, const char *name,
                             int64_t default_value) {
    const OrtOpAttr *attribute;
    int64_t value = default_value;
    OrtStatus *status = ort->ShapeInferContext_GetAttribute(context, name, &attribute);
    if (!status)
        status = ort->ReadOpAttr(attribute, ORT_OP_ATTR_INT, &value, sizeof value, &(size_t){0});
    ort->ReleaseStatus(status);
    return value;
}

static OrtStatus *get_input_shape(const OrtApi *ort, const OrtShapeInferContext *context, size_t index,
                                  symbolic_shape *shape) {
    OrtTensorTypeAndShapeInfo *info;
    OSH_RETURN_IF_FAILED(ort->ShapeInferContext_GetInputTypeShape(context, index, &info));
    OSH_RETURN_IF_FAILED(osh_read_operand_shape(ort, info, &shape->tensor));
    return ort->GetSymbolicDimensions(info, shape->names, shape->tensor.rank);
}

static bool is_size_anonymous(const symbolic_shape *shape, size_t dim) {
    return shape->tensor.dims[dim] < 0 && !*shape->names[dim];
}

// The graph's value_info is not enough: where ONNX Runtime moves a QuantizeLinear up to a Recv, it renames the result.
static void get_received_shape(const OrtApi *ort, const OrtShapeInferContext *context, symbolic_shape *shape) {
    int64_t rank = get_attribute(ort, context, "dimensions", 0);
    shape->tensor = (osh_operand){.type = (osh_dtype)get_attribute(ort, context, "dtype", 0),
                                  .rank = rank > 0 && rank <= OSH_MAX_RUNTIME_DIMS ? (size_t)rank : 0};
    for (size_t dim = 0; dim < shape->tensor.rank; dim++)
        shape->tensor.dims[dim] = -1, shape->names[dim] = "";
}

// The result has the shape of the input, except along the axes that the attributes name.
static OrtStatus *infer_collective(const osh_operator *op, OrtShapeInferContext *context) {
    const OrtApi *ort = op->set->ort;
    if (op->kind != OSH_OPERATOR_MIRROR) {
        symbolic_shape token = {.tensor = {.type = OSH_BOOL, .rank = 1}, .names = {""}};
        OSH_RETURN_IF_FAILED(set_output_shape(ort, context, op->kind != OSH_KIND_SEND, &token));
    }
    if (op->kind == OSH_KIND_SEND)
        return NULL;
    symbolic_shape shape;
    if (op->kind == OSH_KIND_RECV)
        get_received_shape(ort, context, &shape);
    else
        OSH_RETURN_IF_FAILED(get_input_shape(ort, context, 0, &shape));
    int64_t rank = (int64_t)shape.tensor.rank;
    if (!rank)
        return NULL; // an unknown shape is reported like a scalar's
    static const char *const axis_attributes[] = {"axis", "split_axis", "concat_axis"};
    for (int i = 0; i < OSH_COUNT(axis_attributes); i++) {
        int64_t axis = get_attribute(ort, context, axis_attributes[i], rank);
        if (axis >= -rank && axis < rank)
            shape.tensor.dims[(axis + rank) % rank] = -1, shape.names[(axis + rank) % rank] = "";
    }
    // An unknown size needs a unique name, because equal names assert equal sizes.
    char unique_names[OSH_MAX_RUNTIME_DIMS][64];
    for (size_t dim = 0; dim < shape.tensor.rank; dim++) {
        if (!is_size_anonymous(&shape, dim))
            continue;
        if (op->kind == OSH_OPERATOR_MIRROR)
            return NULL;
        snprintf(unique_names[dim], sizeof unique_names[dim], "onnxshard.%" PRId64 ".%zu",
                 get_attribute(ort, context, "id", 0), dim);
        shape.names[dim] = unique_names[dim];
    }
    return set_output_shape(ort, context, 0, &shape);
}

static OrtStatus *infer_wide_matmul(const OrtApi *ort, OrtShapeInferContext *context) {
    symbolic_shape shape, b;
    OSH_RETURN_IF_FAILED(get_input_shape(ort, context, 0, &shape));
    OSH_RETURN_IF_FAILED(get_input_shape(ort, context, 1, &b));
    if (shape.tensor.rank < 2 || b.tensor.rank < 2)
        return NULL;
    size_t last = shape.tensor.rank - 1,
           column = b.tensor.rank - (get_attribute(ort, context, "transpose_b", 0) ? 2 : 1);
    shape.tensor.type = OSH_FLOAT32;
    shape.tensor.dims[last] = b.tensor.dims[column], shape.names[last] = b.names[column];
    for (size_t dim = 0; dim <= last; dim++)
        if (is_size_anonymous(&shape, dim))
            return NULL;
    return set_output_shape(ort, context, 0, &shape);
}

// ONNX Runtime ignores the status, and any error recurs when the kernel runs.
OrtStatus *osh_infer_operator_shapes(const OrtCustomOp *op, OrtShapeInferContext *context) {
    const osh_operator *self = (const osh_operator *)op;
    const OrtApi *ort = self->set->ort;
    ort->ReleaseStatus(self->kind == OSH_OPERATOR_WIDE_MATMUL ? infer_wide_matmul(ort, context)
                                                              : infer_collective(self, context));
    return NULL;
}
