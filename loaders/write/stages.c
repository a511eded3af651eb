// Cuts a rank's model at each node that communicates. What lies between becomes a file of standard operators, and the
// node itself a step of the schedule. Names are unique across a rank's bodies, so one table holds every tensor.
#include "ir/op.h"
#include "ir/ops/internal.h"
#include "loaders/write/writer.h"
#include "support/json.h"
#include "support/text.h"

#include <string.h>

enum { DEEPEST_REPEAT = 64 };

typedef struct stage stage;

typedef struct tensor {
    const char *name;
    const osh_value *value;
    Onnx__TensorProto *initializer;
    Onnx__SparseTensorProto *sparse;
    Onnx__ValueInfoProto *port; // of an input or output of the rank
    bool is_input;              // of the rank, so that an initializer is only its default
    bool is_scheduled;          // it belongs to a graph that is cut, and not to a body that stays in a file
    // A node that each stage repeats for itself, so that what is computed from weights is still folded there.
    Onnx__NodeProto *repeated;
    int depth; // of such nodes behind it
    const stage *known_in, *given_by;
    stage *maker;
} tensor;

typedef OSH_LIST(tensor *) tensors;

struct stage {
    json_t *step;
    OSH_LIST(Onnx__NodeProto *) nodes;
    tensors inputs, constants, outputs;
};

typedef struct cutter {
    osh_rank_writer *out;
    osh_arena *arena;
    osh_map tensors;
    OSH_LIST(stage *) stages;
} cutter;

// The graph that is being cut.
typedef struct block {
    json_t *steps;
    stage *open;
} block;

static tensor *find(const cutter *at, const char *name) {
    return osh_name_get(&at->tensors, name);
}

static tensor *add_tensor(cutter *at, const char *name, const osh_value *value) {
    void **slot = osh_name_slot(at->arena, &at->tensors, name);
    return *slot = *slot ? *slot : OSH_COPY(at->arena, tensor, (&(tensor){name, value}), 1);
}

static void check(const cutter *at, int failed) {
    if (failed)
        osh_fail(at->arena, "out of memory");
}

static void add_name(const cutter *at, json_t *list, const char *name) {
    check(at, json_array_append_new(list, osh_manifest_text(at->arena, name)));
}

static json_t *add_field(const cutter *at, json_t *object, const char *key, json_t *value) {
    check(at, json_object_set_new(object, key, value));
    return value;
}

static json_t *add_step(const cutter *at, const block *in, const char *op) {
    json_t *step = json_pack("{sss[]s[]}", "op", op, "inputs", "outputs");
    check(at, json_array_append_new(in->steps, step));
    return step;
}

static stage *open_stage(cutter *at, block *in) {
    if (!in->open) {
        in->open = OSH_COPY(at->arena, stage, &(stage){add_step(at, in, "Run")}, 1);
        OSH_PUSH(at->arena, &at->stages, in->open);
    }
    return in->open;
}

static bool is_constant(const tensor *each) {
    return each->repeated || (!each->is_input && (each->initializer || each->sparse));
}

static void give(const cutter *at, stage *from, tensor *made) {
    if (from && made->given_by != from) {
        made->given_by = from;
        OSH_PUSH(at->arena, &from->outputs, made);
    }
}

static void add_node(cutter *at, stage *to, Onnx__NodeProto *node);

static void need(cutter *at, stage *in, const char *name) {
    tensor *needed = find(at, name);
    if (!needed || !needed->is_scheduled || needed->known_in == in)
        return;
    needed->known_in = in;
    if (needed->initializer || needed->sparse)
        OSH_PUSH(at->arena, &in->constants, needed);
    if (needed->repeated)
        add_node(at, in, needed->repeated);
    if (is_constant(needed))
        return;
    OSH_PUSH(at->arena, &in->inputs, needed);
    give(at, needed->maker, needed);
}

static void need_operands(cutter *at, stage *in, const Onnx__NodeProto *node) {
    for (size_t i = 0; i < node->n_input; i++)
        need(at, in, node->input[i]);
    for (size_t i = 0; i < node->n_attribute; i++)
        for (size_t j = 0; node->attribute[i]->g && j < node->attribute[i]->g->n_node; j++)
            need_operands(at, in, node->attribute[i]->g->node[j]);
}

static void add_node(cutter *at, stage *to, Onnx__NodeProto *node) {
    need_operands(at, to, node);
    OSH_PUSH(at->arena, &to->nodes, node);
    for (size_t i = 0; i < node->n_output; i++) {
        tensor *made = find(at, node->output[i]);
        if (made) {
            made->known_in = to;
            made->maker = made->repeated ? NULL : to;
        }
    }
}

// An initializer is no output of a file, but a copy of it can be.
static tensor *add_copy(cutter *at, stage *to, const tensor *source) {
    const char *name = source->name;
    while (find(at, name))
        name = osh_format(at->arena, "%s_copy", name);
    tensor *copy = add_tensor(at, name, source->value);
    Onnx__NodeProto *node = OSH_MESSAGE(at->arena, Onnx__NodeProto, ONNX__NODE_PROTO__INIT);
    node->op_type = "Identity";
    node->input = OSH_COPY(at->arena, char *, ((const char *[]){source->name, name}), 2);
    node->output = node->input + 1;
    node->n_input = node->n_output = 1;
    copy->is_scheduled = true;
    add_node(at, to, node);
    return copy;
}

// Makes a tensor known to the schedule, and returns its name there.
static const char *hand_over(cutter *at, block *in, const char *name) {
    tensor *wanted = find(at, name);
    if (!wanted)
        return name;
    if (wanted->initializer || wanted->sparse)
        wanted = add_copy(at, open_stage(at, in), wanted);
    if (wanted->repeated)
        need(at, open_stage(at, in), name);
    give(at, wanted->repeated ? in->open : wanted->maker, wanted);
    return wanted->name;
}

static bool has_type(const osh_value *value) {
    return value->type != OSH_UNTYPED || osh_record_of_value(value).container;
}

// How many repeated nodes in a row end in this one, or 0 if it runs once. A tensor whose type is unknown cannot be an
// input of a file, so its node is repeated too.
static int repeat_depth(const cutter *at, const osh_node *node, const Onnx__NodeProto *proto) {
    bool from_constants = node->op->rule || node->op->infer, untyped = false;
    int depth = 0;
    for (size_t i = 0; i < proto->n_input; i++) {
        const tensor *input = find(at, proto->input[i]);
        from_constants &= !input || (is_constant(input) && input->depth < DEEPEST_REPEAT && has_type(input->value));
        depth = input ? OSH_MAX(depth, input->depth) : depth;
    }
    OSH_EACH (attr, node->attrs)
        from_constants &= attr->kind != OSH_ATTR_GRAPH;
    OSH_EACH (output, node->outputs)
        untyped |= *output && !has_type(*output) && depth < DEEPEST_REPEAT * DEEPEST_REPEAT;
    return (from_constants || untyped) && !(node->op->flags & OSH_RANDOM) ? depth + 1 : 0;
}

// What a runtime needs to count a loop's trips, and to shape the results of none.
static void describe_types(const cutter *at, json_t *types, const osh_values *values) {
    OSH_EACH (each, *values) {
        const osh_value *value = *each;
        json_t *type = json_pack("{sis[]}", "type", value->type, "shape");
        check(at, json_array_append_new(types, type));
        for (int dim = 0; dim < value->rank; dim++) {
            json_t *size =
                osh_is_const(value->dims[dim]) ? json_integer(osh_const_value(value->dims[dim])) : json_null();
            check(at, json_array_append_new(json_object_get(type, "shape"), size));
        }
    }
}

static json_t *cut_graph(cutter *at, json_t *described, const osh_graph *graph, const Onnx__GraphProto *proto);

static void describe_attribute(cutter *at, json_t *attributes, const osh_attr *attr, const Onnx__NodeProto *node) {
    if (attr->kind == OSH_ATTR_INT)
        add_field(at, attributes, attr->name, json_integer(attr->integer));
    if (attr->kind == OSH_ATTR_STRING)
        add_field(at, attributes, attr->name, json_string(attr->string));
    json_t *list = attr->kind == OSH_ATTR_INTS ? add_field(at, attributes, attr->name, json_array()) : NULL;
    for (int i = 0; list && i < attr->count; i++)
        check(at, json_array_append_new(list, json_integer(attr->ints[i])));
    for (size_t i = 0; attr->kind == OSH_ATTR_GRAPH && i < node->n_attribute; i++) {
        if (strcmp(node->attribute[i]->name, attr->name) != 0)
            continue;
        json_t *body =
            cut_graph(at, add_field(at, attributes, attr->name, json_object()), attr->graph, node->attribute[i]->g);
        describe_types(at, add_field(at, body, "input_types", json_array()), &attr->graph->inputs);
        describe_types(at, add_field(at, body, "output_types", json_array()), &attr->graph->outputs);
    }
}

static void schedule_node(cutter *at, block *in, const osh_node *node, const Onnx__NodeProto *proto) {
    const char **inputs = OSH_NEW(at->arena, const char *, proto->n_input);
    for (size_t i = 0; i < proto->n_input; i++)
        inputs[i] = hand_over(at, in, proto->input[i]);
    in->open = NULL;
    json_t *step = add_step(at, in, node->op_type);
    add_field(at, step, "name", osh_manifest_text(at->arena, proto->name));
    for (size_t i = 0; i < proto->n_input; i++)
        add_name(at, json_object_get(step, "inputs"), inputs[i]);
    for (size_t i = 0; i < proto->n_output; i++)
        add_name(at, json_object_get(step, "outputs"), proto->output[i]);
    json_t *attributes = add_field(at, step, "attributes", json_object());
    OSH_EACH (attr, node->attrs)
        describe_attribute(at, attributes, attr, proto);
}

static tensor *claim(const cutter *at, const char *name) {
    tensor *claimed = find(at, name);
    if (claimed)
        claimed->is_scheduled = true;
    return claimed;
}

static json_t *cut_graph(cutter *at, json_t *described, const osh_graph *graph, const Onnx__GraphProto *proto) {
    json_t *inputs = add_field(at, described, "inputs", json_array());
    json_t *outputs = add_field(at, described, "outputs", json_array());
    block in = {add_field(at, described, "steps", json_array())};
    for (size_t i = 0; i < proto->n_input; i++)
        add_name(at, inputs, claim(at, proto->input[i]->name)->name);
    for (size_t i = 0; i < proto->n_initializer; i++)
        claim(at, proto->initializer[i]->name)->initializer = proto->initializer[i];
    for (size_t i = 0; i < proto->n_sparse_initializer; i++)
        claim(at, proto->sparse_initializer[i]->values->name)->sparse = proto->sparse_initializer[i];
    for (int i = 0; i < graph->nodes.count; i++) {
        const osh_node *node = graph->nodes.items[i];
        bool is_step = osh_communicates(node);
        int depth = is_step ? 0 : repeat_depth(at, node, proto->node[i]);
        for (size_t j = 0; j < proto->node[i]->n_output; j++) {
            tensor *made = claim(at, proto->node[i]->output[j]);
            if (made && depth) {
                made->repeated = proto->node[i];
                made->depth = depth;
            }
        }
        if (is_step)
            schedule_node(at, &in, node, proto->node[i]);
        else if (!depth)
            add_node(at, open_stage(at, &in), proto->node[i]);
    }
    for (size_t i = 0; i < proto->n_output; i++) {
        const char *name = proto->output[i]->name;
        add_name(at, outputs, find(at, name)->is_input ? name : hand_over(at, &in, name));
    }
    return described;
}

static Onnx__ValueInfoProto *declare(const cutter *at, const tensor *each, bool as_port) {
    Onnx__ValueInfoProto *info =
        as_port && each->port ? each->port : osh_describe_value(at->out, each->value, each->name);
    if (!info->type)
        osh_fail(at->arena, "--target stages must pass '%s' from one file to another, but its type is unknown",
                 each->name);
    return info;
}

static void list_insides(const cutter *at, const stage *cut, Onnx__GraphProto *graph) {
    osh_map given = {0};
    OSH_EACH (output, cut->outputs)
        *osh_name_slot(at->arena, &given, (*output)->name) = *output;
    OSH_LIST(Onnx__ValueInfoProto *) infos = {0};
    OSH_EACH (node, cut->nodes) {
        for (size_t i = 0; i < (*node)->n_output; i++) {
            const tensor *made = find(at, (*node)->output[i]);
            if (made && has_type(made->value) && !osh_name_get(&given, made->name))
                OSH_PUSH(at->arena, &infos, declare(at, made, false));
        }
    }
    graph->n_value_info = (size_t)infos.count;
    graph->value_info = infos.items;
}

static void write_stage(const cutter *at, const stage *cut, const Onnx__ModelProto *whole, const char *file) {
    osh_arena *arena = at->arena;
    Onnx__GraphProto graph = *whole->graph;
    graph.n_node = (size_t)cut->nodes.count;
    graph.node = cut->nodes.items;
    OSH_RESERVE(arena, &graph, input, cut->inputs.count);
    OSH_EACH (input, cut->inputs) {
        OSH_ADD(&graph, input, declare(at, *input, (*input)->is_input));
        add_name(at, json_object_get(cut->step, "inputs"), (*input)->name);
    }
    OSH_RESERVE(arena, &graph, output, cut->outputs.count);
    OSH_EACH (output, cut->outputs) {
        OSH_ADD(&graph, output, declare(at, *output, true));
        add_name(at, json_object_get(cut->step, "outputs"), (*output)->name);
    }
    OSH_RESERVE(arena, &graph, initializer, cut->constants.count);
    OSH_RESERVE(arena, &graph, sparse_initializer, cut->constants.count);
    OSH_EACH (constant, cut->constants) {
        if ((*constant)->sparse)
            OSH_ADD(&graph, sparse_initializer, (*constant)->sparse);
        else
            OSH_ADD(&graph, initializer, (*constant)->initializer);
    }
    list_insides(at, cut, &graph);
    Onnx__ModelProto model = *whole;
    model.graph = &graph;
    osh_add_rank_file(at->out->writer, file, osh_pack(arena, &model.base));
    add_field(at, cut->step, "file", json_string(file));
}

void osh_write_stages(osh_rank_writer *out, const Onnx__ModelProto *whole) {
    cutter at = {out, out->arena};
    const Onnx__GraphProto *graph = whole->graph;
    OSH_EACH (value, out->all.values)
        add_tensor(&at, out->value_names[(*value)->id], *value);
    for (size_t i = 0; i < graph->n_output; i++)
        add_tensor(&at, graph->output[i]->name, out->graph->outputs.items[i])->port = graph->output[i];
    for (size_t i = 0; i < graph->n_input; i++) {
        tensor *input = add_tensor(&at, graph->input[i]->name, out->graph->inputs.items[i]);
        input->port = graph->input[i];
        input->is_input = true;
    }
    json_t *schedule = osh_own_json(out->writer->arena, json_object());
    OSH_PUSH(out->writer->arena, &out->writer->schedules, cut_graph(&at, schedule, out->graph, graph));
    for (int i = 0; i < at.stages.count; i++) {
        stage *cut = at.stages.items[i];
        if (!cut->outputs.count) // a file must have one
            give(&at, cut, find(&at, cut->nodes.items[cut->nodes.count - 1]->output[0]));
        write_stage(&at, cut, whole, osh_format(at.arena, OSH_STAGE_FILE, out->rank, i));
    }
}
