#include "tools/launch.h"

#include "runtime/transport/transports.h"

#include <malloc.h>
#include <string.h>
#include <unistd.h>

enum { MOST_THREADS = 1024 };

const osh_option osh_launch_options[] = {
    {"threads", 0, "T", "threads per rank (default: the ranks share the cores)"},
    {"timeout", 0, "SECONDS", "fail when a rank waits this long for another (default 300)"},
    {"provider", 0, "NAME", "an ONNX Runtime execution provider, such as CUDA"},
    {"custom-ops", 0, "LIB", "an ONNX Runtime library of custom operators that the model uses; repeatable"},
    {"devices", 0, "N", "that provider's devices on each machine (default: all of them)"},
    {"provider-library", 0, "LIB", "a plugin execution provider to register; repeatable"},
    {"no-cuda-graph", 0, NULL, "never capture repeated calls as a CUDA graph"},
    {0}};

const char *const *osh_custom_ops(const osh_arguments *arguments) {
    const char **paths = OSH_NEW(arguments->arena, const char *, arguments->options.count + 1), **next = paths;
    OSH_EACH (given, arguments->options)
        if (!strcmp(given->name, "custom-ops"))
            *next++ = given->value;
    return paths;
}

static const char *const *build_config(const osh_arguments *arguments) {
    const char **config = OSH_NEW(arguments->arena, const char *, 2 * arguments->options.count + 1), **next = config;
    OSH_EACH (option, arguments->options) {
        if (!strcmp(option->name, "provider-library"))
            *next++ = "provider_library", *next++ = option->value;
        else if (!strcmp(option->name, "no-cuda-graph"))
            *next++ = "cuda_graph", *next++ = "0";
    }
    return config;
}

static void end_process(const char *message) {
    osh_complain(message);
    if (!osh_is_mpi_launched()) // the transport aborts the whole job
        _exit(OSH_EXIT_FAILURE);
}

static void close_session(void *session) {
    osh_session_close(*(osh_session **)session);
}

// ONNX Runtime frees several copies of each convolution's kernel as it loads, and glibc cannot use that memory again
// unless it was mapped apart. Afterwards what one call frees is kept for the next, which saves its page faults.
static const char *open_leanly(const char *folder, const osh_session_options *options, const char *const *config,
                               osh_session **session) {
    enum { WHILE_LOADING = 256 << 10, AFTERWARDS = 32 << 20 };
    mallopt(M_MMAP_THRESHOLD, WHILE_LOADING);
    const char *error = osh_session_open_with_config(folder, options, config, session);
    mallopt(M_MMAP_THRESHOLD, AFTERWARDS);
    mallopt(M_TRIM_THRESHOLD, -1);
    return error;
}

osh_session *osh_launch(const osh_arguments *arguments, const char *folder) {
    osh_session_options options = {.threads = (int32_t)osh_integer_argument(arguments, "threads", 0, 1, MOST_THREADS),
                                   .use_mpi = osh_is_mpi_launched(),
                                   .timeout = osh_positive_argument(arguments, "timeout", 0),
                                   .provider = osh_argument(arguments, "provider"),
                                   .devices =
                                       (int32_t)osh_integer_argument(arguments, "devices", 0, 1, OSH_MAX_RUNTIME_RANKS),
                                   .custom_ops = osh_custom_ops(arguments),
                                   .on_fatal = end_process};
    osh_session **session = OSH_NEW(arguments->arena, osh_session *, 1);
    osh_arena_defer(arguments->arena, close_session, (void *)session);
    const char *error = open_leanly(folder, &options, build_config(arguments), session);
    if (!error && osh_session_leads(*session))
        return *session;
    if (error || (error = osh_session_follow(*session, false)))
        osh_fail(arguments->arena, "%s", error);
    return NULL;
}
