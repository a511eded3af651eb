#include "ir/scratch.h"

#include <math.h>

osh_scratch osh_measure_scratch(osh_valuation *at, const osh_node *node, const osh_strategy *strategy) {
    osh_scratch scratch = {at, node, strategy};
    bool is_measurable = node->op->scratch && (node->cx->provider == OSH_PROVIDER_CPU || node->op->flows ||
                                               node->op->flags & OSH_DEVICE_SCRATCH);
    for (int operand = -node->outputs.count; is_measurable && operand < node->inputs.count; operand++)
        is_measurable = node->op->flows || !osh_operand(node, operand) || osh_operand(node, operand)->rank >= 0;
    if (is_measurable)
        node->op->scratch(&scratch);
    return scratch;
}

void osh_take(osh_scratch *scratch, double bytes) {
    if (!(bytes > 0))
        return;
    bytes = fmin(bytes, 1e19);
    scratch->count += scratch->count < OSH_MOST_BUFFERS; // the last stands for any further ones too
    scratch->buffers[scratch->count - 1] += bytes;
    scratch->bytes += bytes;
}

void osh_take_copy(osh_scratch *scratch) {
    osh_take(scratch, osh_local_bytes(scratch, 0));
}

double osh_local_size(const osh_scratch *scratch, int operand, int dim) {
    const osh_value *value = osh_operand(scratch->node, operand);
    if (!value || dim < 0 || dim >= value->rank)
        return 1;
    osh_layout layout = scratch->strategy ? osh_operand_layout(scratch->strategy, operand) : osh_whole();
    bool is_cut = layout.kind == OSH_SPLIT && layout.dim == dim;
    return fmax(osh_evaluate(scratch->at, is_cut ? layout.cut->local_size : value->dims[dim]), 0);
}

double osh_local_elements(const osh_scratch *scratch, int operand, int first_dim) {
    const osh_value *value = osh_operand(scratch->node, operand);
    double elements = value != NULL;
    for (int dim = first_dim; value && dim < value->rank; dim++)
        elements *= osh_local_size(scratch, operand, dim);
    return elements;
}

double osh_element_bytes(const osh_scratch *scratch, int operand) {
    const osh_value *value = osh_operand(scratch->node, operand);
    return value ? osh_dtype_bits(value->type) / 8.0 : 0;
}

double osh_local_bytes(const osh_scratch *scratch, int operand) {
    return osh_local_elements(scratch, operand, 0) * osh_element_bytes(scratch, operand);
}
