#include "support/machine.h"

#include "support/json.h"
#include "support/text.h"

#include <limits.h>
#include <math.h>
#include <string.h>
#include <unistd.h>

static const char FORMAT[] = "onnxshard-machine";
enum { VERSION = 1 };

// docs/machines.md gives the source of each figure.
#define CPU_CORE 200e9, 200e9, 30e9, 0.5e-6, 0
static const struct preset {
    const char *name;
    osh_machine machine;
} presets[] = {
    {"cpu", {CPU_CORE, 1, {{0, 2e-6, 20e9}}}},
    {"cpu-1gbe", {CPU_CORE, 1, {{0, 50e-6, 0.125e9}}}},
    {"cpu-10gbe", {CPU_CORE, 1, {{0, 50e-6, 1.25e9}}}},
    {"a100",
     {19.5e12, 312e12, 2.039e12, 5e-6, 1, 2, {{8, 3.4e-6, 300e9}, {0, 14e-6, 25e9}}, .provider = OSH_PROVIDER_CUDA}},
    {"h100",
     {66.9e12, 989.4e12, 3.35e12, 5e-6, 1, 2, {{8, 3.4e-6, 450e9}, {0, 14e-6, 50e9}}, .provider = OSH_PROVIDER_CUDA}},
    {"h200",
     {66.9e12, 989.4e12, 4.8e12, 5e-6, 1, 2, {{8, 3.4e-6, 450e9}, {0, 14e-6, 50e9}}, .provider = OSH_PROVIDER_CUDA}},
};

osh_machine osh_default_machine(void) {
    return presets[0].machine;
}

osh_machine osh_find_machine(osh_arena *arena, const char *name) {
    osh_text known = {.arena = arena};
    for (int i = 0; i < OSH_COUNT(presets); i++) {
        if (!strcasecmp(name, presets[i].name))
            return presets[i].machine;
        osh_append(&known, "%s%s", i ? ", " : "", presets[i].name);
    }
    if (!strchr(name, '/') && access(name, F_OK))
        osh_fail(arena, "--machine '%s' is neither a file nor a preset; the presets are %s", name, known.bytes);
    return osh_machine_from_json(arena, osh_read_json(arena, name, FORMAT, VERSION), name);
}

osh_machine osh_get_provider_machine(osh_arena *arena, osh_provider provider) {
    osh_machine machine = provider == OSH_PROVIDER_CUDA ? osh_find_machine(arena, "h100") : osh_default_machine();
    machine.provider = provider;
    return machine;
}

const osh_level *osh_level_holding(const osh_machine *machine, int block, int ranks) {
    const osh_level *level = machine->levels, *last = level + machine->level_count - 1;
    while (level != last && ranks > level->ranks && level->ranks % block)
        level++;
    return level;
}

// The range catches a figure in the wrong unit, such as 25 for 25 GB/s.
typedef struct quantity {
    const char *unit;
    double least, most;
} quantity;

static const quantity RATE = {"operations a second", 1e6, 1e20}, BANDWIDTH = {"bytes a second", 1e4, 1e20},
                      DELAY = {"seconds", 0, 0.5}, SHARE = {"a share", 0, 1}, COUNT = {"a count", 1, INT_MAX},
                      SIZE = {"bytes", 0, 1e15};

typedef struct reader {
    osh_arena *arena;
    json_t *object;
    const char *place;
} reader;

// With NAN for `otherwise`, the figure must be there.
static double read_figure(const reader *at, const char *key, quantity kind, double otherwise) {
    const json_t *given = json_object_get(at->object, key);
    double figure = !given ? otherwise : json_is_number(given) ? json_number_value(given) : NAN;
    if (isnan(figure) || (given && (figure < kind.least || figure > kind.most)))
        osh_fail(at->arena, "%s: \"%s\" must be a number from %g to %g (%s)", at->place, key, kind.least, kind.most,
                 kind.unit);
    return figure;
}

static void check_keys(const reader *at, const char *const *known) {
    const char *key;
    json_t *value;
    if (!json_is_object(at->object))
        osh_fail(at->arena, "%s must be an object", at->place);
    json_object_foreach (at->object, key, value) {
        const char *const *match = known;
        while (*match && strcmp(*match, key) != 0)
            match++;
        if (!*match)
            osh_fail(at->arena, "%s has the unknown key \"%s\"", at->place, key);
    }
}

static osh_level read_level(const reader *at, int inner_ranks, bool is_last) {
    check_keys(at, (const char *[]){"ranks", "latency", "bandwidth", "note", NULL});
    double ranks = read_figure(at, "ranks", COUNT, is_last ? 0 : NAN);
    if (fmod(ranks, inner_ranks) != 0)
        osh_fail(at->arena, "%s: \"ranks\" must be a whole multiple of %d; the innermost level comes first", at->place,
                 inner_ranks);
    double latency = read_figure(at, "latency", DELAY, NAN);
    return (osh_level){(int)ranks, latency, read_figure(at, "bandwidth", BANDWIDTH, NAN)};
}

static osh_provider read_provider(const reader *machine_reader) {
    const json_t *name = json_object_get(machine_reader->object, "provider");
    if (name && !json_string_length(name))
        osh_fail(machine_reader->arena, "%s: \"provider\" must be the name of an execution provider, such as \"CUDA\"",
                 machine_reader->place);
    return name ? osh_parse_provider(json_string_value(name)) : OSH_PROVIDER_CPU;
}

osh_machine osh_machine_from_json(osh_arena *arena, json_t *object, const char *place) {
    const reader at = {arena, object, place};
    check_keys(&at, (const char *[]){"format", "version", "flops", "half_flops", "memory_bandwidth", "launch",
                                     "overlap", "cache", "cache_bandwidth", "cold_launch", "product_bandwidth", "links",
                                     "note", "provider", NULL});
    osh_machine machine = {.flops = read_figure(&at, "flops", RATE, NAN), .provider = read_provider(&at)};
    machine.half_flops = read_figure(&at, "half_flops", RATE, machine.flops);
    machine.memory_bandwidth = read_figure(&at, "memory_bandwidth", BANDWIDTH, NAN);
    machine.launch = read_figure(&at, "launch", DELAY, osh_default_machine().launch);
    machine.overlap = read_figure(&at, "overlap", SHARE, 0);
    machine.cache = read_figure(&at, "cache", SIZE, 0);
    machine.cache_bandwidth = read_figure(&at, "cache_bandwidth", BANDWIDTH, machine.cache > 0 ? NAN : 0);
    machine.cold_launch = read_figure(&at, "cold_launch", DELAY, 0);
    machine.product_bandwidth = read_figure(&at, "product_bandwidth", BANDWIDTH, 0);
    const json_t *links = json_object_get(object, "links");
    if (!json_array_size(links) || json_array_size(links) > OSH_MOST_LEVELS)
        osh_fail(arena, "%s: \"links\" must be a list of 1 to %d levels", place, OSH_MOST_LEVELS);
    machine.level_count = (int)json_array_size(links);
    for (int i = 0; i < machine.level_count; i++) {
        const reader level = {arena, json_array_get(links, (size_t)i), osh_format(arena, "%s: links[%d]", place, i)};
        machine.levels[i] = read_level(&level, i ? machine.levels[i - 1].ranks : 1, i + 1 == machine.level_count);
    }
    return machine;
}

static json_t *if_known(double figure) {
    return figure > 0 ? json_real(figure) : NULL;
}

json_t *osh_machine_to_json(const osh_machine *machine) {
    json_t *links = json_array();
    for (const osh_level *level = machine->levels; level != machine->levels + machine->level_count; level++)
        json_array_append_new(links, json_pack("{so*sfsf}", "ranks", level->ranks ? json_integer(level->ranks) : NULL,
                                               "latency", level->latency, "bandwidth", level->bandwidth));
    // The key is omitted for a CPU, so that releases without it can read the file. They reject an unknown key.
    const char *provider = machine->provider == OSH_PROVIDER_CPU ? NULL : osh_get_provider_name(machine->provider);
    return json_pack("{sssiss*sfsfsfsfsfso*so*so*so*so}", "format", FORMAT, "version", VERSION, "provider", provider,
                     "flops", machine->flops, "half_flops", machine->half_flops, "memory_bandwidth",
                     machine->memory_bandwidth, "launch", machine->launch, "overlap", machine->overlap, "cache",
                     if_known(machine->cache), "cache_bandwidth", if_known(machine->cache_bandwidth), "cold_launch",
                     if_known(machine->cold_launch), "product_bandwidth", if_known(machine->product_bandwidth), "links",
                     links);
}
