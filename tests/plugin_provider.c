// A plugin execution provider that claims no nodes. It reports each session and each run on standard output.
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

#define PROVIDER_NAME "ExampleExecutionProvider"
#define EXPORT __attribute__((visibility("default")))

typedef struct provider_factory {
    OrtEpFactory base;
    const OrtApi *ort;
} provider_factory;

static void report_event(const char *event) {
    printf("example provider: %s\n", event);
    fflush(stdout);
}

static const char *get_provider_name(const OrtEp *provider) {
    (void)provider;
    return PROVIDER_NAME;
}

static OrtStatus *get_capability(OrtEp *provider, const OrtGraph *graph, OrtEpGraphSupportInfo *support) {
    (void)provider, (void)graph, (void)support;
    return NULL;
}

static OrtStatus *start_run(OrtEp *provider, const OrtRunOptions *options) {
    (void)provider, (void)options;
    report_event("run");
    return NULL;
}

static const char *get_factory_name(const OrtEpFactory *factory) {
    (void)factory;
    return PROVIDER_NAME;
}

static const char *get_vendor(const OrtEpFactory *factory) {
    (void)factory;
    return "onnxshard";
}

static uint32_t get_vendor_id(const OrtEpFactory *factory) {
    (void)factory;
    return 0;
}

static const char *get_version(const OrtEpFactory *factory) {
    (void)factory;
    return "1.0.0";
}

static OrtStatus *get_supported_devices(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                        size_t device_count, OrtEpDevice **supported, size_t capacity,
                                        size_t *supported_count) {
    const OrtApi *ort = ((provider_factory *)factory)->ort;
    *supported_count = 0;
    for (size_t i = 0; capacity && i < device_count; i++) {
        if (ort->HardwareDevice_Type(devices[i]) == OrtHardwareDeviceType_CPU) {
            *supported_count = 1;
            return ort->GetEpApi()->CreateEpDevice(factory, devices[i], NULL, NULL, supported);
        }
    }
    return NULL;
}

static OrtStatus *create_provider(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *metadata, size_t device_count,
                                  const OrtSessionOptions *options, const OrtLogger *logger, OrtEp **provider) {
    (void)devices, (void)metadata, (void)device_count, (void)options, (void)logger;
    if (!(*provider = malloc(sizeof **provider)))
        return ((provider_factory *)factory)->ort->CreateStatus(ORT_FAIL, "out of memory");
    **provider = (OrtEp){.ort_version_supported = ORT_API_VERSION,
                         .GetName = get_provider_name,
                         .GetCapability = get_capability,
                         .OnRunStart = start_run};
    report_event("created");
    return NULL;
}

static void release_provider(OrtEpFactory *factory, OrtEp *provider) {
    (void)factory;
    free(provider);
    report_event("released");
}

static OrtStatus *create_data_transfer(OrtEpFactory *factory, OrtDataTransferImpl **transfer) {
    (void)factory;
    *transfer = NULL;
    return NULL;
}

static bool is_stream_aware(const OrtEpFactory *factory) {
    (void)factory;
    return false;
}

EXPORT OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *api_base, const OrtLogger *logger,
                                    OrtEpFactory **factories, size_t capacity, size_t *factory_count) {
    (void)name, (void)logger;
    const OrtApi *ort = api_base->GetApi(ORT_API_VERSION);
    provider_factory *factory = capacity ? malloc(sizeof *factory) : NULL;
    if (!factory)
        return ort->CreateStatus(ORT_FAIL, "cannot create a factory");
    *factory = (provider_factory){.base = {.ort_version_supported = ORT_API_VERSION,
                                           .GetName = get_factory_name,
                                           .GetVendor = get_vendor,
                                           .GetVendorId = get_vendor_id,
                                           .GetVersion = get_version,
                                           .GetSupportedDevices = get_supported_devices,
                                           .CreateEp = create_provider,
                                           .ReleaseEp = release_provider,
                                           .CreateDataTransfer = create_data_transfer,
                                           .IsStreamAware = is_stream_aware},
                                  .ort = ort};
    factories[0] = &factory->base;
    *factory_count = 1;
    return NULL;
}

EXPORT OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) {
    free(factory);
    return NULL;
}
