// The operators' signatures, and their registration.
#include "runtime/onnxruntime/operators/kernel.h"

#include <stdlib.h>

#define ANY ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED
#define RANGE ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64
#define TOKEN ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL

static const struct signature {
    size_t input_count, output_count;
    ONNXTensorElementDataType inputs[3], outputs[2];
} SIGNATURES[] = {
    [OSH_KIND_ALL_REDUCE] = {2, 2, {ANY, TOKEN}, {ANY, TOKEN}},
    [OSH_KIND_ALL_GATHER] = {2, 2, {ANY, TOKEN}, {ANY, TOKEN}},
    [OSH_KIND_REDUCE_SCATTER] = {3, 2, {ANY, RANGE, TOKEN}, {ANY, TOKEN}},
    [OSH_KIND_ALL_TO_ALL] = {3, 2, {ANY, RANGE, TOKEN}, {ANY, TOKEN}},
    [OSH_KIND_HALO_EXCHANGE] = {3, 2, {ANY, RANGE, TOKEN}, {ANY, TOKEN}},
    [OSH_KIND_SEND] = {2, 1, {ANY, TOKEN}, {TOKEN}},
    [OSH_KIND_RECV] = {1, 1, {TOKEN}, {ANY}},
    [OSH_OPERATOR_MIRROR] = {1, 1, {ANY}, {ANY}},
    [OSH_OPERATOR_WIDE_MATMUL] = {2, 1, {ANY, ANY}, {ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT}},
};

static int get_kind(const OrtCustomOp *op) {
    return ((const osh_operator *)op)->kind;
}

const char *osh_get_operator_name(const OrtCustomOp *op) {
    if (get_kind(op) >= OSH_OPERATOR_MIRROR)
        return get_kind(op) == OSH_OPERATOR_MIRROR ? "Mirror" : "WideMatMul";
    return osh_get_collective_name((osh_collective_opcode)get_kind(op));
}

static const char *get_provider(const OrtCustomOp *op) {
    return ((const osh_operator *)op)->is_on_device ? OSH_CUDA_PROVIDER : NULL;
}

static size_t count_inputs(const OrtCustomOp *op) {
    return SIGNATURES[get_kind(op)].input_count;
}

static ONNXTensorElementDataType get_input_type(const OrtCustomOp *op, size_t index) {
    return SIGNATURES[get_kind(op)].inputs[index];
}

static size_t count_outputs(const OrtCustomOp *op) {
    return SIGNATURES[get_kind(op)].output_count;
}

static ONNXTensorElementDataType get_output_type(const OrtCustomOp *op, size_t index) {
    return SIGNATURES[get_kind(op)].outputs[index];
}

static OrtMemType get_input_memory_type(const OrtCustomOp *op, size_t index) {
    bool is_on_device = ((const osh_operator *)op)->is_on_device;
    return is_on_device && get_input_type(op, index) == RANGE ? OrtMemTypeCPUInput : OrtMemTypeDefault;
}

static OrtCustomOpInputOutputCharacteristic get_input_characteristic(const OrtCustomOp *op, size_t index) {
    (void)op, (void)index;
    return INPUT_OUTPUT_REQUIRED;
}

// A shape function cannot give a type without also giving a rank, which Recv may not know. Declaring its two outputs
// as one list of mixed types makes ONNX Runtime take the type from the graph's value_info.
static OrtCustomOpInputOutputCharacteristic get_output_characteristic(const OrtCustomOp *op, size_t index) {
    (void)index;
    return get_kind(op) == OSH_KIND_RECV ? INPUT_OUTPUT_VARIADIC : INPUT_OUTPUT_REQUIRED;
}

static int get_variadic_output_min_arity(const OrtCustomOp *op) {
    (void)op;
    return 2;
}

static int is_variadic_output_homogeneous(const OrtCustomOp *op) {
    (void)op;
    return false;
}

static OrtStatus *add_operators(osh_operators *set, osh_operator *operators, int count, bool is_on_device) {
    for (int kind = 0; kind < count; kind++) {
        bool is_product = kind == OSH_OPERATOR_WIDE_MATMUL;
        OrtCustomOp base = {.version = OSH_OPERATOR_API,
                            .GetName = osh_get_operator_name,
                            .GetExecutionProviderType = get_provider,
                            .GetInputType = get_input_type,
                            .GetInputTypeCount = count_inputs,
                            .GetOutputType = get_output_type,
                            .GetOutputTypeCount = count_outputs,
                            .GetInputCharacteristic = get_input_characteristic,
                            .GetOutputCharacteristic = get_output_characteristic,
                            .GetInputMemoryType = get_input_memory_type,
                            .GetVariadicOutputMinArity = get_variadic_output_min_arity,
                            .GetVariadicOutputHomogeneity = is_variadic_output_homogeneous,
                            .CreateKernelV2 = is_product ? osh_create_wide_matmul_kernel : osh_create_collective_kernel,
                            .KernelComputeV2 = is_product ? osh_compute_wide_matmul : osh_compute_collective,
                            .KernelDestroy = free,
                            .InferOutputShapeFn = osh_infer_operator_shapes};
        operators[kind] = (osh_operator){.base = base, .set = set, .kind = kind, .is_on_device = is_on_device};
        OSH_RETURN_IF_FAILED(set->ort->CustomOpDomain_Add(set->domain, &operators[kind].base));
    }
    return NULL;
}

OrtStatus *osh_operators_register(osh_operators *set, const OrtApi *ort, OrtSessionOptions *options) {
    if (!set->domain) {
        set->ort = ort;
        OSH_RETURN_IF_FAILED(ort->CreateCustomOpDomain("ai.onnxshard", &set->domain));
        OSH_RETURN_IF_FAILED(add_operators(set, set->host_operators, OSH_COUNT(set->host_operators), false));
        if (set->device)
            OSH_RETURN_IF_FAILED(add_operators(set, set->device_operators, OSH_COUNT(set->device_operators), true));
    }
    return ort->AddCustomOpDomain(options, set->domain);
}

void osh_operators_release(osh_operators *set) {
    if (set->domain)
        set->ort->ReleaseCustomOpDomain(set->domain);
    set->domain = NULL;
}
