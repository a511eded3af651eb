// The kernels of the collectives and of Mirror. ONNX Runtime treats the operators of an unknown domain as
// nondeterministic, so it neither folds nor merges them, even when all their inputs are constant.
#include "runtime/onnxruntime/operators/kernel.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum { NAME_SIZE = 256 };

typedef struct collective_kernel {
    const osh_operator *op;
    osh_collective_args args;
    char name[NAME_SIZE];
} collective_kernel;

static OrtStatus *read_int(const OrtApi *ort, const OrtKernelInfo *info, const char *name, int *value) {
    int64_t attribute;
    OSH_RETURN_IF_FAILED(ort->KernelInfoGetAttribute_int64(info, name, &attribute));
    *value = (int)attribute;
    return *value == attribute ? NULL : ort->CreateStatus(ORT_INVALID_GRAPH, "an attribute is out of range");
}

// False if the attribute is absent.
static bool read_flag(const OrtApi *ort, const OrtKernelInfo *info, const char *name) {
    int value = 0;
    ort->ReleaseStatus(read_int(ort, info, name, &value));
    return value;
}

static OrtStatus *read_attributes(const OrtApi *ort, const OrtKernelInfo *info, osh_collective_args *args) {
    OSH_RETURN_IF_FAILED(ort->KernelInfoGetAttribute_int64(info, "id", &args->id));
    OSH_RETURN_IF_FAILED(read_int(ort, info, "group_start", &args->group.start));
    OSH_RETURN_IF_FAILED(read_int(ort, info, "group_stride", &args->group.stride));
    OSH_RETURN_IF_FAILED(read_int(ort, info, "group_size", &args->group.size));
    if (args->kind == OSH_KIND_ALL_REDUCE || args->kind == OSH_KIND_REDUCE_SCATTER) {
        char name[8];
        OSH_RETURN_IF_FAILED(ort->KernelInfoGetAttribute_string(info, "op", name, &(size_t){sizeof name}));
        args->op = osh_parse_reduce_op(name);
        if (args->op == OSH_REDUCE_OP_COUNT)
            return ort->CreateStatus(ORT_INVALID_GRAPH, "the attribute op must be sum, max or min");
        args->check_finite = read_flag(ort, info, "check_finite");
    }
    int type = 0;
    switch (args->kind) {
    case OSH_KIND_HALO_EXCHANGE:
        args->accumulate = read_flag(ort, info, "accumulate");
        return read_int(ort, info, "axis", &args->axis);
    case OSH_KIND_ALL_GATHER:
    case OSH_KIND_REDUCE_SCATTER:
        return read_int(ort, info, "axis", &args->axis);
    case OSH_KIND_ALL_TO_ALL:
        OSH_RETURN_IF_FAILED(read_int(ort, info, "split_axis", &args->axis));
        return read_int(ort, info, "concat_axis", &args->concat_axis);
    case OSH_KIND_RECV:
        OSH_RETURN_IF_FAILED(read_int(ort, info, "dtype", &type));
        args->type = (osh_dtype)type;
        return read_int(ort, info, "peer", &args->peer);
    case OSH_KIND_SEND:
        return read_int(ort, info, "peer", &args->peer);
    default:
        return NULL;
    }
}

OrtStatus *osh_create_collective_kernel(const OrtCustomOp *op, const OrtApi *ort, const OrtKernelInfo *info,
                                        void **kernel) {
    int kind = ((const osh_operator *)op)->kind;
    osh_collective_args args = {.kind = (osh_collective_opcode)kind};
    if (kind != OSH_OPERATOR_MIRROR)
        OSH_RETURN_IF_FAILED(read_attributes(ort, info, &args));
    collective_kernel *self = malloc(sizeof *self);
    if (!self)
        return ort->CreateStatus(ORT_FAIL, "out of memory");
    *self = (collective_kernel){.op = (const osh_operator *)op, .args = args};
    char node_name[NAME_SIZE - 64] = ""; // a longer name is left out
    ort->ReleaseStatus(ort->KernelInfo_GetNodeName(info, node_name, &(size_t){sizeof node_name}));
    snprintf(self->name, sizeof self->name, "%s '%s' (id %" PRId64 ")", osh_get_operator_name(op), node_name, args.id);
    self->args.name = self->name;
    *kernel = self;
    return NULL;
}

typedef struct output_request {
    const OrtApi *ort;
    OrtKernelContext *context;
    osh_dtype expected_type; // of a Recv
    OrtStatus *status;
} output_request;

static OrtStatus *create_output(const output_request *request, const int64_t *dims, int rank, void **data) {
    const OrtApi *ort = request->ort;
    OrtValue *value;
    OSH_RETURN_IF_FAILED(ort->KernelContext_GetOutput(request->context, 0, dims, (size_t)rank, &value));
    if (request->expected_type) {
        osh_operand result;
        OSH_RETURN_IF_FAILED(osh_read_operand(ort, value, &result));
        if (result.type != request->expected_type)
            return ort->CreateStatus(ORT_INVALID_GRAPH, "dtype is not the type of the output");
    }
    return ort->GetTensorMutableData(value, data);
}

static void *allocate_output(void *context, const int64_t *dims, int rank) {
    output_request *request = context;
    void *data = NULL;
    request->status = create_output(request, dims, rank, &data);
    return data;
}

static OrtStatus *compute_mirror(const osh_operator *op, const output_request *request, const osh_operand *x) {
    int bits = osh_dtype_bits(x->type);
    if (!bits)
        return request->ort->CreateStatus(ORT_INVALID_ARGUMENT, "Mirror does not take strings");
    void *result = NULL;
    OSH_RETURN_IF_FAILED(create_output(request, x->dims, (int)x->rank, &result));
    size_t size = (x->element_count * (size_t)bits + 7) / 8;
    osh_view to = osh_view_bytes(result, size), from = osh_view_bytes(x->data, size);
    if (!op->is_on_device) {
        osh_view_copy(to, from);
        return NULL;
    }
    const char *error = op->set->device->copy(op->set->device, to, from);
    return error ? request->ort->CreateStatus(ORT_FAIL, error) : NULL;
}

// ONNX Runtime may place a collective on the CPU in one rank and on the device in another.
static const char *dispatch_collective(const osh_operator *op, const osh_collective_args *args) {
    osh_device *device = op->set->device;
    if (!op->set->host)
        return "set onnxshard.communicator before registering the operator library";
    if (device && !op->is_on_device)
        return osh_device_run_host_collective(device, args);
    return osh_run_collective(device ? device->backend : op->set->host, args);
}

OrtStatus *osh_compute_collective(void *kernel, OrtKernelContext *context) {
    const collective_kernel *self = kernel;
    const OrtApi *ort = self->op->set->ort;
    osh_collective_args args = self->args;
    output_request request = {.ort = ort, .context = context, .expected_type = args.type};
    osh_operand x, range;
    OSH_RETURN_IF_FAILED(osh_check_kernel_stream(self->op, context));
    if (args.kind != OSH_KIND_RECV) {
        OSH_RETURN_IF_FAILED(osh_read_kernel_input(ort, context, 0, &x));
        if (self->op->kind == OSH_OPERATOR_MIRROR)
            return compute_mirror(self->op, &request, &x);
        args.type = x.type, args.rank = (int)x.rank, args.dims = x.dims, args.data = x.data;
    }
    if (osh_get_range_length(args.kind)) {
        OSH_RETURN_IF_FAILED(osh_read_kernel_input(ort, context, 1, &range));
        if (range.element_count != (size_t)osh_get_range_length(args.kind))
            return ort->CreateStatus(ORT_INVALID_ARGUMENT, "the range has the wrong number of elements");
        args.range = range.data;
    }
    args.allocate = allocate_output, args.context = &request;
    const char *error = dispatch_collective(self->op, &args);
    OSH_RETURN_IF_FAILED(request.status);
    if (error)
        return ort->CreateStatus(ORT_FAIL, error);
    OrtValue *token;
    return ort->KernelContext_GetOutput(context, args.kind != OSH_KIND_SEND, (const int64_t[]){0}, 1, &token);
}
