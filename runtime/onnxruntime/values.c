// Runs a session: converts datums to ONNX Runtime's values and back.
#include "runtime/onnxruntime/ort_session.h"
#include "runtime/session/datum.h"

static OrtValue *create_empty_sequence(osh_arena *arena, const osh_ort_env *env, osh_dtype type) {
    osh_ort_session_options options = {.threads = 1, .bytes = osh_build_empty_sequence_model(arena, type)};
    const osh_ort_session *producer = osh_ort_session_load(arena, env, "an empty sequence", &options);
    OrtValue *value = NULL;
    OSH_ORT(Run(producer->handle, NULL, NULL, NULL, 0, &producer->outputs.items->name, 1, &value));
    return value;
}

static OrtValue *create_value(osh_arena *arena, const osh_ort_env *env, const osh_datum *datum,
                              const osh_value_info *info, const OrtMemoryInfo *memory) {
    OrtValue *value;
    ONNXTensorElementDataType type = (ONNXTensorElementDataType)datum->type;
    bool strings = datum->kind == OSH_DATUM_TENSOR && datum->type == OSH_STRING;
    if (strings) {
        OSH_ORT(CreateTensorAsOrtValue(env->allocator, datum->shape, (size_t)datum->count, type, &value));
    } else if (datum->kind == OSH_DATUM_TENSOR) {
        OSH_ORT(CreateTensorWithDataAsOrtValue(memory, (void *)datum->data, osh_datum_size(arena, datum), datum->shape,
                                               (size_t)datum->count, type, &value));
    } else if (datum->kind == OSH_DATUM_SEQUENCE && !datum->count) {
        value = create_empty_sequence(arena, env, info->type);
    } else if (datum->kind == OSH_DATUM_SEQUENCE || datum->kind == OSH_DATUM_MAP) {
        const OrtValue **items = OSH_NEW(arena, const OrtValue *, datum->count);
        for (int64_t i = 0; i < datum->count; i++)
            items[i] = create_value(arena, env, &osh_datum_items(datum)[i], info, memory);
        OSH_ORT(CreateValue(items, (size_t)datum->count,
                            datum->kind == OSH_DATUM_MAP ? ONNX_TYPE_MAP : ONNX_TYPE_SEQUENCE, &value));
    } else {
        osh_fail(arena, "input '%s' holds something that has no data", info->name);
    }
    OSH_ORT_OWN(Value, value);
    if (strings)
        OSH_ORT(FillStringTensor(value, (const char *const *)datum->data, osh_datum_elements(arena, datum)));
    return value;
}

static osh_datum read_tensor(osh_arena *arena, const osh_ort_env *env, OrtValue *value) {
    OrtTensorTypeAndShapeInfo *info;
    ONNXTensorElementDataType type;
    size_t rank;
    OSH_ORT(GetTensorTypeAndShape(value, &info));
    OSH_ORT_OWN(TensorTypeAndShapeInfo, info);
    OSH_ORT(GetTensorElementType(info, &type));
    OSH_ORT(GetDimensionsCount(info, &rank));
    int64_t *shape = OSH_NEW(arena, int64_t, rank);
    OSH_ORT(GetDimensions(info, shape, rank));
    osh_datum tensor = {OSH_DATUM_TENSOR, (int32_t)osh_dtype_from_ort(type), (int64_t)rank, shape};
    if (!tensor.type)
        osh_fail(arena, "an output has an unknown element type");
    if (tensor.type != OSH_STRING) {
        OSH_ORT(GetTensorMutableData(value, (void **)&tensor.data));
        return tensor;
    }
    size_t count = osh_datum_elements(arena, &tensor);
    char **strings = OSH_NEW(arena, char *, count);
    for (size_t i = 0, length; i < count; i++) {
        OSH_ORT(GetStringTensorElementLength(value, i, &length));
        strings[i] = OSH_NEW(arena, char, length + 1);
        OSH_ORT(GetStringTensorElement(value, length, i, strings[i]));
    }
    tensor.data = (const void *)strings;
    return tensor;
}

static osh_datum read_value(osh_arena *arena, const osh_ort_env *env, OrtValue *value) {
    int present = 0;
    if (value)
        OSH_ORT(HasValue(value, &present));
    if (!present)
        return (osh_datum){0};
    ONNXType kind;
    OSH_ORT(GetValueType(value, &kind));
    if (kind == ONNX_TYPE_TENSOR)
        return read_tensor(arena, env, value);
    size_t count;
    OSH_ORT(GetValueCount(value, &count));
    osh_datum *items = OSH_NEW(arena, osh_datum, count);
    for (size_t i = 0; i < count; i++) {
        OrtValue *item;
        OSH_ORT(GetValue(value, (int)i, env->allocator, &item));
        OSH_ORT_OWN(Value, item);
        items[i] = read_value(arena, env, item);
    }
    osh_datum container = osh_datum_sequence(items, (int64_t)count);
    container.kind = kind == ONNX_TYPE_MAP ? OSH_DATUM_MAP : OSH_DATUM_SEQUENCE;
    return container;
}

static OrtValue *wrap_binding(osh_arena *arena, const osh_ort_session *session, const osh_ort_binding *binding,
                              const osh_value_info *info) {
    const OrtMemoryInfo *memory = binding->is_on_device ? session->device_memory : session->env->host_memory;
    return create_value(arena, session->env, &binding->datum, info, memory);
}

// The named values on one side of a run.
typedef struct value_list {
    const char **names;
    OrtValue **values;
    int *indices; // among the session's inputs or outputs
    size_t count;
} value_list;

static value_list create_list(osh_arena *arena, int capacity) {
    return (value_list){.names = OSH_NEW(arena, const char *, capacity),
                        .values = OSH_NEW(arena, OrtValue *, capacity),
                        .indices = OSH_NEW(arena, int, capacity)};
}

static void append_value(value_list *list, int index, const char *name, OrtValue *value) {
    list->indices[list->count] = index;
    list->names[list->count] = name;
    list->values[list->count++] = value;
}

// Only an IOBinding can leave an output that ONNX Runtime allocates on the device.
static void run_with_io_binding(osh_arena *arena, const osh_ort_session *session, const OrtRunOptions *options,
                                value_list feeds, value_list fetches, const osh_ort_binding *outputs) {
    const osh_ort_env *env = session->env;
    OrtIoBinding *binding;
    OSH_ORT(CreateIoBinding(session->handle, &binding));
    OSH_ORT_OWN(IoBinding, binding);
    for (size_t i = 0; i < feeds.count; i++)
        OSH_ORT(BindInput(binding, feeds.names[i], feeds.values[i]));
    for (size_t i = 0; i < fetches.count; i++) {
        if (fetches.values[i])
            OSH_ORT(BindOutput(binding, fetches.names[i], fetches.values[i]));
        else
            OSH_ORT(BindOutputToDevice(binding, fetches.names[i],
                                       outputs[fetches.indices[i]].is_on_device ? session->device_memory
                                                                                : env->host_memory));
    }
    OSH_ORT(RunWithBinding(session->handle, options, binding));
    OrtValue **results;
    OSH_ORT(GetBoundOutputValues(binding, env->allocator, &results, &(size_t){0}));
    for (size_t i = 0; i < fetches.count; i++) {
        if (fetches.values[i])
            env->ort->ReleaseValue(results[i]);
        else
            fetches.values[i] = results[i];
    }
    env->allocator->Free(env->allocator, (void *)results);
}

// ONNX Runtime returns an input's own buffer when the input is also an output.
static void copy_aliased_output(osh_ort_binding *output, const osh_ort_binding *inputs, int input_count) {
    osh_datum *tensor = &output->datum;
    for (int i = 0; tensor->kind == OSH_DATUM_TENSOR && !output->is_on_device && i < input_count; i++)
        if (inputs[i].datum.kind == OSH_DATUM_TENSOR && tensor->data == inputs[i].datum.data)
            tensor->data = osh_copy(output->arena, tensor->data, osh_datum_size(output->arena, tensor), 1);
}

void osh_ort_session_run_bound(osh_arena *arena, const osh_ort_session *session, const OrtRunOptions *options,
                               const osh_ort_binding *inputs, osh_ort_binding *outputs) {
    const osh_ort_env *env = session->env;
    int input_count = session->inputs.count, output_count = session->outputs.count;
    value_list feeds = create_list(arena, input_count), fetches = create_list(arena, output_count);
    for (int i = 0; i < input_count; i++) {
        const osh_value_info *info = &session->inputs.items[i];
        if (inputs[i].datum.kind)
            append_value(&feeds, i, info->name, wrap_binding(arena, session, &inputs[i], info));
    }
    for (int i = 0; i < output_count; i++) {
        const osh_value_info *info = &session->outputs.items[i];
        if (outputs[i].arena || (!fetches.count && i + 1 == output_count)) // ONNX Runtime requires one output
            append_value(&fetches, i, info->name,
                         outputs[i].datum.kind ? wrap_binding(arena, session, &outputs[i], info) : NULL);
    }
    if (fetches.count && session->device_memory)
        run_with_io_binding(arena, session, options, feeds, fetches, outputs);
    else if (fetches.count)
        OSH_ORT(Run(session->handle, options, feeds.names, (const OrtValue *const *)feeds.values, feeds.count,
                    fetches.names, fetches.count, fetches.values));
    for (size_t i = 0; i < fetches.count; i++) {
        const osh_ort_binding *output = &outputs[fetches.indices[i]];
        if (!output->datum.kind)
            osh_arena_defer(output->arena ? output->arena : arena, (void (*)(void *))env->ort->ReleaseValue,
                            fetches.values[i]);
    }
    for (size_t i = 0; i < fetches.count; i++) {
        osh_ort_binding *output = &outputs[fetches.indices[i]];
        if (output->arena && !output->datum.kind) {
            output->datum = read_value(output->arena, env, fetches.values[i]);
            copy_aliased_output(output, inputs, input_count);
        }
    }
}

osh_datum *osh_ort_session_run(osh_arena *arena, const osh_ort_session *session, const osh_datum *inputs) {
    osh_ort_binding *feeds = OSH_NEW(arena, osh_ort_binding, session->inputs.count);
    osh_ort_binding *fetches = OSH_NEW(arena, osh_ort_binding, session->outputs.count);
    for (int i = 0; i < session->inputs.count; i++)
        feeds[i].datum = inputs[i];
    for (int i = 0; i < session->outputs.count; i++)
        fetches[i].arena = arena;
    osh_ort_session_run_bound(arena, session, NULL, feeds, fetches);
    osh_datum *outputs = OSH_NEW(arena, osh_datum, session->outputs.count);
    for (int i = 0; i < session->outputs.count; i++)
        outputs[i] = fetches[i].datum;
    return outputs;
}
