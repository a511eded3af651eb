// The ONNX Runtime execution provider that a plan is made for.
#ifndef OSH_SUPPORT_PROVIDER_H
#define OSH_SUPPORT_PROVIDER_H

typedef enum osh_provider {
    OSH_PROVIDER_CPU,
    OSH_PROVIDER_CUDA,
    OSH_PROVIDER_GENERIC, // any other: the planner assumes nothing about its kernels
} osh_provider;

// Ignores the case of `name`, and its suffix "ExecutionProvider". An unknown name is OSH_PROVIDER_GENERIC.
osh_provider osh_parse_provider(const char *name);
// "CPU", "CUDA" or "generic", as files and reports spell it.
const char *osh_get_provider_name(osh_provider provider);

#endif
