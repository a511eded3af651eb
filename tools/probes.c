// What the probes share: timing across ranks, fitting, and building models.
#include "tools/probes.h"

#include "support/sort.h"

#include <math.h>
#include <stdlib.h>

enum { MIN_ROUND_COUNT = 3 };

double osh_probe_max(const osh_prober *prober, double value) {
    float result;
    osh_collective_args args = {.kind = OSH_KIND_ALL_REDUCE,
                                .name = "a probe",
                                .group = {0, 1, prober->host->comm->rank_count},
                                .op = OSH_REDUCE_MAX,
                                .type = OSH_FLOAT32,
                                .data = &(float){(float)value},
                                .allocate = osh_use_context_as_result,
                                .context = &result};
    osh_device_check(prober->arena, osh_run_collective(prober->host, &args));
    return result;
}

double osh_find_median(double *samples, int count) {
    qsort(samples, (size_t)count, sizeof *samples, osh_compare_doubles);
    return samples[count / 2];
}

double osh_probe_time(const osh_prober *prober, double fraction,
                      double (*round)(const osh_prober *prober, const void *data), const void *data) {
    OSH_LIST(double) samples = {0};
    round(prober, data);
    osh_probe_max(prober, 0);
    for (double spent = 0; samples.count < MIN_ROUND_COUNT || spent < fraction * prober->seconds;) {
        double start = osh_read_clock();
        OSH_PUSH(prober->arena, &samples, osh_probe_max(prober, round(prober, data)));
        spent += osh_probe_max(prober, osh_read_clock() - start);
    }
    return osh_find_median(samples.items, samples.count);
}

// Each step multiplies, so noise cannot make a term negative.
osh_line osh_fit_line(const double sizes[OSH_FIT_POINT_COUNT], const double seconds[OSH_FIT_POINT_COUNT]) {
    enum { STEPS = 1000 };
    osh_line fit = {seconds[0], seconds[OSH_FIT_POINT_COUNT - 1] / sizes[OSH_FIT_POINT_COUNT - 1]};
    for (int step = 0; step < STEPS; step++) {
        osh_line target = {0}, weight = {0};
        for (int i = 0; i < OSH_FIT_POINT_COUNT; i++) {
            double predicted = fit.fixed + fit.slope * sizes[i], ratio = seconds[i] / predicted;
            weight = (osh_line){weight.fixed + 1 / predicted, weight.slope + sizes[i] / predicted};
            target = (osh_line){target.fixed + ratio / predicted, target.slope + ratio * sizes[i] / predicted};
        }
        fit = (osh_line){fit.fixed * target.fixed / weight.fixed, fit.slope * target.slope / weight.slope};
    }
    // A term that noise has hidden is still at least a hundredth of what was measured.
    return (osh_line){fmax(fit.fixed, seconds[0] / 100),
                      fmax(fit.slope, seconds[OSH_FIT_POINT_COUNT - 1] / sizes[OSH_FIT_POINT_COUNT - 1] / 100)};
}

Onnx__TensorProto *osh_build_probe_tensor(osh_arena *arena, osh_dtype type, const void *items, int64_t count) {
    Onnx__TensorProto *tensor = osh_proto_new(arena, &onnx__tensor_proto__descriptor);
    size_t size = (size_t)(count * osh_dtype_bits(type) / 8);
    tensor->has_data_type = true, tensor->data_type = type;
    tensor->n_dims = 1, tensor->dims = OSH_COPY(arena, int64_t, &count, 1);
    tensor->has_raw_data = true, tensor->raw_data = (ProtobufCBinaryData){size, (uint8_t *)items};
    return tensor;
}

Onnx__ValueInfoProto *osh_declare_probe_value(osh_arena *arena, const char *name, osh_dtype type) {
    Onnx__ValueInfoProto *info = osh_proto_new(arena, &onnx__value_info_proto__descriptor);
    info->name = (char *)name;
    info->type = osh_proto_new(arena, &onnx__type_proto__descriptor);
    info->type->value_case = ONNX__TYPE_PROTO__VALUE_TENSOR_TYPE;
    info->type->tensor_type = osh_proto_new(arena, &onnx__type_proto__tensor__descriptor);
    info->type->tensor_type->has_elem_type = true, info->type->tensor_type->elem_type = type;
    return info;
}
