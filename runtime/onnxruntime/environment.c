#include "runtime/onnxruntime/environment.h"

#include "support/text.h"

#include <ctype.h>
#include <dlfcn.h>
#include <stdlib.h>

void osh_ort_check_status(osh_arena *arena, const osh_ort_env *env, OrtStatus *status, const char *context) {
    if (!status)
        return;
    char line[OSH_ERROR_SIZE];
    size_t length = 0;
    for (const char *c = env->ort->GetErrorMessage(status); *c && length + 1 < sizeof line; c++) {
        if (!isspace((unsigned char)*c))
            line[length++] = *c;
        else if (length && c[1] && !isspace((unsigned char)c[1]))
            line[length++] = ' ';
    }
    line[length] = 0;
    env->ort->ReleaseStatus(status);
    osh_fail(arena, "%s%s%s", context ? context : "", context ? ": " : "", line);
}

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
// ONNX Runtime never frees its description of the CPU. Suppressing that by name would double the time of a short run.
#define WITHOUT_LEAK_CHECK(call) (__lsan_disable(), (call), __lsan_enable())
#else
#define WITHOUT_LEAK_CHECK(call) (call)
#endif

const osh_ort_env *osh_ort_env_open(osh_arena *arena) {
    // ONNX Runtime reads this as it initializes; its API for the same comes after the first event.
    if (setenv("ORT_DISABLE_TELEMETRY", "1", false))
        osh_fail(arena, "out of memory");
    const char *path = getenv("ONNXSHARD_ONNXRUNTIME");
    void *library;
    WITHOUT_LEAK_CHECK(library = dlopen(path && *path ? path : "libonnxruntime.so.1", RTLD_NOW));
    const OrtApiBase *(*get_base)(void) = library ? (const OrtApiBase *(*)(void))dlsym(library, "OrtGetApiBase") : NULL;
    if (!get_base)
        osh_fail(arena, "cannot load ONNX Runtime: %s", dlerror());
    osh_ort_env *env = OSH_NEW(arena, osh_ort_env, 1);
    env->ort = get_base()->GetApi(ORT_API_VERSION);
    if (!env->ort)
        osh_fail(arena, "ONNX Runtime %s is older than the 1.%d that onnxshard was built with",
                 get_base()->GetVersionString(), ORT_API_VERSION);
    OrtStatus *status;
    WITHOUT_LEAK_CHECK(status = env->ort->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "onnxshard", &env->handle));
    osh_ort_check_status(arena, env, status, NULL);
    OSH_ORT_OWN(Env, env->handle);
    OSH_ORT(CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &env->host_memory));
    OSH_ORT_OWN(MemoryInfo, env->host_memory);
    OSH_ORT(GetAllocatorWithDefaultOptions(&env->allocator));
    return env;
}

const osh_ort_env *osh_ort_env_add_custom_ops(osh_arena *arena, const osh_ort_env *env, const char *const *paths) {
    osh_ort_env *extended = OSH_COPY(arena, osh_ort_env, env, 1);
    for (; paths && *paths; paths++)
        OSH_PUSH(arena, &extended->custom_ops, osh_library_path(arena, *paths));
    return extended;
}
