// Loads a model, and reads its interface.
#include "runtime/onnxruntime/ort_session.h"

#include "runtime/onnxruntime/providers.h"
#include "support/provider.h"
#include "support/recognize.h"
#include "support/text.h"

#include <libgen.h>

static void read_type(osh_arena *arena, const osh_ort_env *env, OrtTypeInfo *type, osh_value_info *info) {
    OSH_ORT_OWN(TypeInfo, type);
    ONNXType kind;
    OSH_ORT(GetOnnxTypeFromTypeInfo(type, &kind));
    OrtTypeInfo *inner;
    if (kind == ONNX_TYPE_OPTIONAL) {
        const OrtOptionalTypeInfo *optional;
        OSH_ORT(CastTypeInfoToOptionalTypeInfo(type, &optional));
        OSH_ORT(GetOptionalContainedTypeInfo(optional, &inner));
        read_type(arena, env, inner, info);
        info->optional = true;
    } else if (kind == ONNX_TYPE_SEQUENCE) {
        const OrtSequenceTypeInfo *sequence;
        OSH_ORT(CastTypeInfoToSequenceTypeInfo(type, &sequence));
        OSH_ORT(GetSequenceElementType(sequence, &inner));
        read_type(arena, env, inner, info);
        info->kind = OSH_DATUM_SEQUENCE;
    } else if (kind == ONNX_TYPE_MAP) {
        info->kind = OSH_DATUM_MAP;
    } else if (kind == ONNX_TYPE_TENSOR) {
        const OrtTensorTypeAndShapeInfo *tensor;
        ONNXTensorElementDataType element;
        size_t rank;
        OSH_ORT(CastTypeInfoToTensorInfo(type, &tensor));
        OSH_ORT(GetTensorElementType(tensor, &element));
        OSH_ORT(GetDimensionsCount(tensor, &rank));
        info->kind = OSH_DATUM_TENSOR;
        info->type = osh_dtype_from_ort(element);
        info->rank = env->ort->TensorTypeAndShape_HasShape(tensor) ? (int)rank : -1;
        info->sizes = OSH_NEW(arena, int64_t, rank);
        info->names = OSH_NEW(arena, const char *, rank);
        OSH_ORT(GetDimensions(tensor, info->sizes, rank));
        OSH_ORT(GetSymbolicDimensions(tensor, info->names, rank));
        for (size_t d = 0; d < rank; d++)
            info->names[d] = info->names[d] && *info->names[d] ? info->names[d] : NULL;
    }
}

// Moves a string of ONNX Runtime's allocator into the arena.
static const char *move_string(osh_arena *arena, const osh_ort_env *env, char *string) {
    const char *copy = osh_format(arena, "%s", string);
    env->allocator->Free(env->allocator, string);
    return copy;
}

static void read_interface(osh_arena *arena, osh_ort_session *session) {
    const osh_ort_env *env = session->env;
    const OrtApi *ort = env->ort;
    const struct {
        OrtStatus *(*count)(const OrtSession *, size_t *);
        OrtStatus *(*name)(const OrtSession *, size_t, OrtAllocator *, char **);
        OrtStatus *(*type)(const OrtSession *, size_t, OrtTypeInfo **);
        __typeof__(session->inputs) *infos;
        bool has_default;
    } lists[] = {
        {ort->SessionGetInputCount, ort->SessionGetInputName, ort->SessionGetInputTypeInfo, &session->inputs},
        {ort->SessionGetOverridableInitializerCount, ort->SessionGetOverridableInitializerName,
         ort->SessionGetOverridableInitializerTypeInfo, &session->inputs, true},
        {ort->SessionGetOutputCount, ort->SessionGetOutputName, ort->SessionGetOutputTypeInfo, &session->outputs}};
    for (int list = 0; list < OSH_COUNT(lists); list++) {
        size_t count;
        osh_ort_check_status(arena, env, lists[list].count(session->handle, &count), NULL);
        for (size_t i = 0; i < count; i++) {
            char *name;
            OrtTypeInfo *type;
            osh_ort_check_status(arena, env, lists[list].name(session->handle, i, env->allocator, &name), NULL);
            osh_value_info info = {
                .name = move_string(arena, env, name), .has_default = lists[list].has_default, .rank = -1};
            osh_ort_check_status(arena, env, lists[list].type(session->handle, i, &type), info.name);
            read_type(arena, env, type, &info);
            OSH_PUSH(arena, lists[list].infos, info);
        }
    }
}

// Records which inputs ONNX Runtime's kernels read from device memory, and which outputs they write there.
static void read_locations(osh_arena *arena, osh_ort_session *session) {
    const osh_ort_env *env = session->env;
    size_t input_count;
    OSH_ORT(SessionGetInputCount(session->handle, &input_count));
    size_t count = input_count + (size_t)session->outputs.count;
    const OrtMemoryInfo **locations = OSH_NEW(arena, const OrtMemoryInfo *, count);
    OSH_ORT(SessionGetMemoryInfoForInputs(session->handle, locations, input_count));
    OSH_ORT(SessionGetMemoryInfoForOutputs(session->handle, locations + input_count, count - input_count));
    for (size_t i = 0; i < count; i++) {
        osh_value_info *info = i < input_count ? &session->inputs.items[i] : &session->outputs.items[i - input_count];
        OrtMemoryInfoDeviceType type;
        env->ort->MemoryInfoGetDeviceType(locations[i], &type);
        info->is_on_device = type == OrtMemoryInfoDeviceType_GPU && info->kind == OSH_DATUM_TENSOR && !info->optional &&
                             info->type != OSH_STRING &&
                             env->ort->MemoryInfoGetDeviceMemType(locations[i]) == OrtDeviceMemoryType_DEFAULT;
    }
}

const osh_ort_session *osh_ort_session_load(osh_arena *arena, const osh_ort_env *env, const char *path,
                                            const osh_ort_session_options *options) {
    const OrtApi *ort = env->ort;
    OrtSessionOptions *session_options;
    OSH_ORT(CreateSessionOptions(&session_options));
    OSH_ORT_OWN(SessionOptions, session_options);
    OSH_ORT(SetSessionLogSeverityLevel(session_options, ORT_LOGGING_LEVEL_FATAL));
    OSH_ORT(SetIntraOpNumThreads(session_options, options->threads));
    if (options->is_oversubscribed)
        OSH_ORT(AddSessionConfigEntry(session_options, "session.intra_op.allow_spinning", "0"));
    if (options->is_stage) {
        OSH_ORT(AddSessionConfigEntry(session_options, "session.force_spinning_stop", "1"));
        OSH_ORT(DisableCpuMemArena(session_options));
    }
    if (options->is_unoptimized)
        OSH_ORT(SetSessionGraphOptimizationLevel(session_options, ORT_DISABLE_ALL));
    bool is_cpu = !options->provider || osh_parse_provider(options->provider) == OSH_PROVIDER_CPU;
    if (!is_cpu)
        osh_ort_add_provider(arena, env, session_options, options->provider, options->device_index,
                             options->device ? options->device->stream : NULL);
    // A pattern allocates all tensors a second time in the second run, which a CUDA graph's capture also forbids.
    if (is_cpu || options->device)
        OSH_ORT(DisableMemPattern(session_options));
    OSH_EACH (library, env->custom_ops)
        OSH_ORT(RegisterCustomOpsLibrary_V2(session_options, *library));
    if (options->operators)
        osh_ort_check_status(arena, env, osh_operators_register(options->operators, ort, session_options), NULL);

    osh_ort_session *session = OSH_NEW(arena, osh_ort_session, 1);
    session->env = env;
    OrtStatus *status;
    if (options->bytes.data) {
        OSH_ORT(AddSessionConfigEntry(session_options, "session.model_external_initializers_file_folder_path",
                                      dirname(osh_format(arena, "%s", path))));
        status = ort->CreateSessionFromArray(env->handle, options->bytes.data, options->bytes.len, session_options,
                                             &session->handle);
    } else {
        osh_proto_map(arena, path); // for a clear error if the file is missing
        osh_refuse_placeholder(arena, path);
        osh_refuse_placeholder(arena, osh_format(arena, "%s.data", path));
        status = ort->CreateSession(env->handle, path, session_options, &session->handle);
    }
    osh_ort_check_status(arena, env, status, osh_format(arena, "ONNX Runtime cannot load %s", path));
    OSH_ORT_OWN(Session, session->handle);
    read_interface(arena, session);
    if (options->device) {
        OSH_ORT(CreateMemoryInfo("Cuda", OrtDeviceAllocator, options->device_index, OrtMemTypeDefault,
                                 &session->device_memory));
        OSH_ORT_OWN(MemoryInfo, session->device_memory);
        read_locations(arena, session);
    }
    return session;
}

const char *osh_ort_session_get_metadata(osh_arena *arena, const osh_ort_session *session, const char *key) {
    const osh_ort_env *env = session->env;
    OrtModelMetadata *metadata;
    char *value;
    OSH_ORT(SessionGetModelMetadata(session->handle, &metadata));
    OSH_ORT_OWN(ModelMetadata, metadata);
    OSH_ORT(ModelMetadataLookupCustomMetadataMap(metadata, env->allocator, key, &value));
    return value ? move_string(arena, env, value) : NULL;
}

ProtobufCBinaryData osh_build_empty_sequence_model(osh_arena *arena, osh_dtype type) {
    Onnx__NodeProto *node = osh_proto_node(arena, "SequenceEmpty", NULL, NULL, "empty");
    osh_proto_attribute(arena, node, "dtype", ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__INT)->i = type;
    Onnx__ValueInfoProto *output = osh_proto_new(arena, &onnx__value_info_proto__descriptor);
    output->name = node->output[0];
    Onnx__GraphProto graph = ONNX__GRAPH_PROTO__INIT;
    graph.name = output->name;
    graph.node = &node, graph.n_node = 1;
    graph.output = &output, graph.n_output = 1;
    return osh_proto_pack_graph(arena, &graph);
}
