// What the ranks run on, and its file. docs/machines.md describes the figures.
#ifndef OSH_SUPPORT_MACHINE_H
#define OSH_SUPPORT_MACHINE_H

#include "support/arena.h"
#include "support/provider.h"

struct json_t;

enum { OSH_MOST_LEVELS = 4 };

// Links that join each block of `ranks` consecutive ranks. On the last level, 0 stands for any number.
typedef struct osh_level {
    int ranks;
    double latency, bandwidth;
} osh_level;

// Rates are per rank and per second.
typedef struct osh_machine {
    double flops, half_flops, memory_bandwidth;
    double launch;  // seconds to start any kernel
    double overlap; // from 0 to 1: how far memory is read and written while the arithmetic goes on
    int level_count;
    osh_level levels[OSH_MOST_LEVELS]; // innermost first
    double cache, cache_bandwidth;     // bytes of a kernel's operands that come from a cache, if they were just made
    double cold_launch; // `launch` once the model has pushed the kernel's own records out of that cache; 0 for the same
    double product_bandwidth; // of weights that are read amid much arithmetic; 0 for `memory_bandwidth`
    osh_provider provider;
} osh_machine;

osh_machine osh_default_machine(void);
// The preset that `provider` is planned with when no machine is given.
osh_machine osh_get_provider_machine(osh_arena *arena, osh_provider provider);
// A preset, or else a file.
osh_machine osh_find_machine(osh_arena *arena, const char *name);
// The first level that holds each block of `block` consecutive ranks, out of `ranks` in all.
const osh_level *osh_level_holding(const osh_machine *machine, int block, int ranks);

// `place` says where the object is from, in messages.
osh_machine osh_machine_from_json(osh_arena *arena, struct json_t *object, const char *place);
struct json_t *osh_machine_to_json(const osh_machine *machine);

#endif
