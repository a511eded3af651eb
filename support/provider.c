#include "support/provider.h"

#include <string.h>

const char *osh_get_provider_name(osh_provider provider) {
    static const char *const names[] = {
        [OSH_PROVIDER_CPU] = "CPU", [OSH_PROVIDER_CUDA] = "CUDA", [OSH_PROVIDER_GENERIC] = "generic"};
    return names[provider];
}

osh_provider osh_parse_provider(const char *name) {
    for (osh_provider provider = 0; provider < OSH_PROVIDER_GENERIC; provider++) {
        const char *prefix = osh_get_provider_name(provider);
        size_t length = strlen(prefix);
        if (!strncasecmp(name, prefix, length) && (!name[length] || !strcasecmp(name + length, "ExecutionProvider")))
            return provider;
    }
    return OSH_PROVIDER_GENERIC;
}
