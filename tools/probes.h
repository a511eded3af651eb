// Measures a machine with small models and collectives. Every rank calls each function at the same time, since in a
// real run they share caches, memory and links.
#ifndef OSH_TOOLS_PROBES_H
#define OSH_TOOLS_PROBES_H

#include "runtime/onnxruntime/ort_session.h"
#include "support/machine.h"

typedef struct osh_prober {
    osh_arena *arena;
    const osh_ort_env *env;
    osh_backend *host;
    osh_device *device; // NULL to measure the CPU
    int threads;        // of each rank; 0 to share the cores
    double seconds;     // to spend on measuring, roughly
} osh_prober;

// Each sets its own parameters of `machine`.
void osh_probe_cpu(const osh_prober *prober, osh_machine *machine);
void osh_probe_device(const osh_prober *prober, osh_machine *machine);
void osh_probe_links(const osh_prober *prober, osh_machine *machine);

// The maximum of `value` over all ranks. It also synchronizes them, and makes them take the same decisions.
double osh_probe_max(const osh_prober *prober, double value);
// The median time of the slowest rank, over rounds that take about `fraction` of `seconds`. A round times itself.
double osh_probe_time(const osh_prober *prober, double fraction,
                      double (*round)(const osh_prober *prober, const void *data), const void *data);
// Sorts `samples`.
double osh_find_median(double *samples, int count);

enum { OSH_FIT_POINT_COUNT = 4 };

// seconds = fixed + slope * size
typedef struct osh_line {
    double fixed, slope;
} osh_line;

// Minimizes the relative errors, and keeps both terms positive.
osh_line osh_fit_line(const double sizes[OSH_FIT_POINT_COUNT], const double seconds[OSH_FIT_POINT_COUNT]);

// Parts of the probes' models. The tensor has one dimension, and refers to `items`.
Onnx__TensorProto *osh_build_probe_tensor(osh_arena *arena, osh_dtype type, const void *items, int64_t count);
Onnx__ValueInfoProto *osh_declare_probe_value(osh_arena *arena, const char *name, osh_dtype type);

#endif
