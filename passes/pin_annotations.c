// Turns a model's annotations into pins. A tensor is held as its producer's spec says or, without one, as all its
// readers' specs agree.
#include "passes/cut.h"

#include <inttypes.h>
#include <string.h>

typedef struct wish {
    const osh_value *value;
    const osh_pin *pin;
    osh_pin latest; // the specs of one node are neighbours
    bool is_settled, is_disputed;
} wish;

static osh_pin read_spec(osh_arena *arena, const osh_annotation *spec, const osh_value *value) {
    osh_pin pin = {spec->text, spec->tensor, value->rank, .spec = spec};
    uint32_t seen = 0;
    OSH_EACH (given, spec->dims) {
        if (value->rank < 0)
            osh_fail(arena, "%s splits a tensor whose number of dimensions is not known", spec->text);
        if (given->axis < -value->rank || given->axis >= value->rank)
            osh_fail(arena, "%s splits axis %" PRId64 ", but the tensor has %d dimensions", spec->text, given->axis,
                     value->rank);
        int dim = (int)(given->axis + value->rank) % value->rank;
        if (seen >> dim & 1)
            osh_fail(arena, "%s lists axis %d twice", spec->text, dim);
        if (given->size >= 0 && osh_is_const(value->dims[dim]) && osh_const_value(value->dims[dim]) != given->size)
            osh_fail(arena, "%s gives axis %d the size %" PRId64 ", but it has %" PRId64, spec->text, dim, given->size,
                     osh_const_value(value->dims[dim]));
        seen |= 1U << dim;
        pin.axes[dim] = given->mesh_axes;
    }
    return pin;
}

static bool same_segments(const osh_annotation *one, const osh_annotation *other) {
    OSH_EACH (a, one->dims)
        OSH_EACH (b, other->dims)
            if (a->mesh_axes == b->mesh_axes && a->outer && b->outer && (a->outer != b->outer || a->grain != b->grain))
                return false;
    return true;
}

static void note_spec(osh_arena *arena, wish *wanted, const osh_annotation *spec) {
    osh_pin pin = read_spec(arena, spec, wanted->value);
    const osh_annotation *before = wanted->latest.spec;
    if (before && before->node == spec->node &&
        (memcmp(wanted->latest.axes, pin.axes, sizeof pin.axes) != 0 || !same_segments(before, spec)))
        osh_fail(arena, "%s is given twice, with different layouts", spec->text);
    wanted->latest = pin;
    if (wanted->is_settled || pin.rank < 0)
        return;
    wanted->is_settled = spec->is_output;
    if (spec->is_output || !wanted->pin)
        wanted->pin = OSH_COPY(arena, osh_pin, &pin, 1);
    wanted->is_disputed |= memcmp(wanted->pin->axes, pin.axes, sizeof pin.axes) != 0;
}

void osh_pin_annotations(const osh_model *model, const osh_annotations *annotations) {
    osh_arena *arena = model->cx->arena;
    osh_numbering all = osh_number(arena, model->graph);
    wish *wishes = OSH_NEW(arena, wish, all.values.count);
    osh_map by_name = {0};
    OSH_EACH (value, all.values) {
        wishes[(*value)->id].value = *value;
        if ((*value)->original)
            *osh_name_slot(arena, &by_name, (*value)->original->name) = &wishes[(*value)->id];
    }
    OSH_EACH (spec, annotations->specs) {
        wish *wanted = osh_name_get(&by_name, spec->tensor);
        if (wanted)
            note_spec(arena, wanted, spec);
    }
    OSH_EACH (value, all.values) {
        const wish *wanted = &wishes[(*value)->id];
        if (wanted->pin && (wanted->is_settled || !wanted->is_disputed))
            osh_pin_value(model->cx, *value, wanted->pin);
    }
}

static int annotated_dim(const osh_annotation *spec, const osh_value *value, int named_axis) {
    OSH_EACH (dim, spec->dims)
        if (dim->mesh_axes >> named_axis & 1)
            return (int)(dim->axis < 0 ? dim->axis + value->rank : dim->axis);
    return -1;
}

bool osh_defies_annotations(const osh_cutter *cutter, const osh_node *node, const osh_strategy *strategy) {
    const osh_annotations *annotations = cutter->plan->request->annotations;
    const osh_specs *specs = annotations && cutter->axis.index != OSH_MICRO_AXIS
                                 ? osh_map_get(&annotations->by_node, (const void *)&node->loaded, sizeof(void *))
                                 : NULL;
    for (int i = 0; specs && i < node->inputs.count; i++) {
        const osh_value *input = osh_input(node, i);
        // A weight's spec may be how it is stored, and a --pin overrides a spec.
        if (!input || !input->original || input->weight || (input->pin && !input->pin->spec))
            continue;
        osh_layout read = osh_operand_layout(strategy, i);
        OSH_EACH (spec, *specs)
            if (!strcmp(spec->tensor, input->original->name) &&
                annotated_dim(spec, input, cutter->named_axis) != (read.kind == OSH_SPLIT ? read.dim : -1))
                return true;
    }
    return false;
}
