#include "runtime/onnxruntime/providers.h"

#include "support/provider.h"
#include "support/text.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

void osh_ort_register_provider_library(osh_arena *arena, const osh_ort_env *env, const char *path) {
    path = osh_library_path(arena, path);
    OrtStatus *status = env->ort->RegisterExecutionProviderLibrary(env->handle, path, path);
    // The environment is shared by the process, and its API has no other way to ask what is registered.
    if (status && strstr(env->ort->GetErrorMessage(status), "already registered under")) {
        env->ort->ReleaseStatus(status);
        return;
    }
    osh_ort_check_status(arena, env, status, osh_format(arena, "cannot register the provider library %s", path));
}

// "cuda" and "CUDAExecutionProvider" are one name.
static bool is_provider_name(osh_arena *arena, const char *name, const char *full_name) {
    return !strcasecmp(name, full_name) || !strcasecmp(osh_format(arena, "%sExecutionProvider", name), full_name);
}

// NULL if the environment lists no such device. Appends the providers of all devices to `known`.
static const OrtEpDevice *find_device(osh_arena *arena, const osh_ort_env *env, const char *name, int device_index,
                                      osh_text *known) {
    const OrtEpDevice *const *devices, *found = NULL;
    size_t device_count;
    OSH_ORT(GetEpDevices(env->handle, &devices, &device_count));
    for (size_t i = 0; i < device_count; i++) {
        const char *provider = env->ort->EpDevice_EpName(devices[i]);
        osh_append(known, "%s%s", i ? ", " : "", provider);
        if (is_provider_name(arena, name, provider) && !device_index--)
            found = devices[i];
    }
    return found;
}

int osh_ort_count_devices(osh_arena *arena, const osh_ort_env *env, const char *name) {
    int count = 0;
    while (find_device(arena, env, name, count, &(osh_text){.arena = arena}))
        count++;
    return count;
}

void osh_ort_add_provider(osh_arena *arena, const osh_ort_env *env, OrtSessionOptions *options, const char *name,
                          int device_index, void *cuda_stream) {
    // TF32 would round the operands of every float32 product to 10 bits.
    const char *keys[] = {"device_id", "use_tf32", "has_user_compute_stream", "user_compute_stream"};
    const char *values[] = {osh_format(arena, "%d", device_index), "0", "1",
                            osh_format(arena, "%" PRIuPTR, (uintptr_t)cuda_stream)};
    bool is_cuda = osh_parse_provider(name) == OSH_PROVIDER_CUDA;
    size_t key_count = !is_cuda ? 0 : cuda_stream ? 4 : 2;
    const char *context = osh_format(arena, "cannot use device %d of the provider %s", device_index, name);
    osh_text known = {.arena = arena};
    const OrtEpDevice *device = find_device(arena, env, name, device_index, &known);
    // Releasing the last reference to the environment shuts CUDA's provider library down, even while another copy of
    // ONNX Runtime in the process, such as Python's, uses it. So this reference is never released.
    if (is_cuda && cuda_stream)
        OSH_ORT(CreateEnv(ORT_LOGGING_LEVEL_FATAL, "onnxshard", &(OrtEnv *){NULL}));
    OrtStatus *status;
    if (device) {
        status = env->ort->SessionOptionsAppendExecutionProvider_V2(options, env->handle, &device, 1, keys, values,
                                                                    key_count);
    } else if (is_cuda) { // the built-in provider lists no devices
        OrtCUDAProviderOptionsV2 *cuda;
        osh_ort_check_status(arena, env, env->ort->CreateCUDAProviderOptions(&cuda), context);
        OSH_ORT_OWN(CUDAProviderOptions, cuda);
        osh_ort_check_status(arena, env, env->ort->UpdateCUDAProviderOptions(cuda, keys, values, key_count), context);
        status = env->ort->SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda);
    } else {
        osh_fail(arena, "this ONNX Runtime has no device %d of the provider %s; its devices are: %s", device_index,
                 name, osh_text_string(&known));
    }
    osh_ort_check_status(arena, env, status, context);
}
