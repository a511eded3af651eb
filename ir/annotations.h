// What a model's own multi-device annotations ask for, in terms of a mesh.
#ifndef OSH_IR_ANNOTATIONS_H
#define OSH_IR_ANNOTATIONS_H

#include "ir/layout.h"

typedef struct osh_annotated_dim {
    int64_t axis;         // negative from the end, and not yet checked against the tensor
    int64_t size;         // -1 unless it is stated
    unsigned mesh_axes;   // that split it
    int64_t outer, grain; // if it is stated as [outer, units, grain], with the units split along one axis; else 0
} osh_annotated_dim;

// How one node reads or makes one tensor.
typedef struct osh_annotation {
    const char *tensor, *text; // `text` names it in messages
    bool is_output;
    const void *node; // as loaded
    OSH_LIST(osh_annotated_dim) dims;
} osh_annotation;

typedef OSH_LIST(osh_annotation) osh_specs;

typedef struct osh_annotations {
    osh_mesh mesh;
    int stage_axis; // -1 without a pipeline
    osh_specs specs;
    osh_map by_node; // each node's run of those, by its `loaded`
    osh_map stages;  // the text of the layout along that axis, by the name of a tensor
} osh_annotations;

#endif
