#include "tools/original.h"

#include "ir/op.h"
#include "loaders/onnx.h"
#include "loaders/proto.h"
#include "support/map.h"
#include "support/text.h"
#include "tools/model_files.h"

#include <math.h>
#include <string.h>

// Summing in another order moves a float32 by a few units in the last place of the largest terms. Noise of eight such
// units flips whatever that could flip in about every other trial. The margin covers flips that no trial combined.
static const float NOISE = 0x1p-20F;
static const double MARGIN = 2;
enum { TRIALS = 16 };

typedef struct survey {
    osh_arena *arena;
    const osh_context *cx; // for its operators
    double rounding;
    int quantisers;
    osh_map weights; // by name
    osh_map blocked; // the names of weights that were quantised in blocks
} survey;

static int64_t integer_attribute(const Onnx__NodeProto *node, const char *name) {
    for (size_t i = 0; i < node->n_attribute; i++)
        if (node->attribute[i]->name && !strcmp(node->attribute[i]->name, name))
            return node->attribute[i]->i;
    return 0;
}

static bool has_flag(const survey *found, const Onnx__NodeProto *node, unsigned flag) {
    return osh_find_op(found->cx, osh_domain(node->domain), osh_or_empty(node->op_type))->flags & flag;
}

static bool dequantises_blocks(const survey *found, const Onnx__NodeProto *node) {
    return has_flag(found, node, OSH_DEQUANTISES) && node->n_output && integer_attribute(node, "block_size");
}

// Whether the node rounds its first input to a few bits. An accuracy level of 4 asks for int8.
static bool quantises(const survey *found, const Onnx__NodeProto *node) {
    if (has_flag(found, node, OSH_JOINS_DEQUANTISER))
        return node->n_input == 2 && osh_name_get(&found->blocked, node->input[1]);
    return node->n_input && (has_flag(found, node, OSH_QUANTISES) || integer_attribute(node, "accuracy_level") == 4);
}

typedef OSH_LIST(Onnx__NodeProto *) node_list;

static Onnx__NodeProto *add_node(osh_arena *arena, node_list *nodes, int quantiser, const char *op, const char *first,
                                 const char *second) {
    const char *output = osh_format(arena, "onnxshard.noise.%d.%d", quantiser, nodes->count);
    OSH_PUSH(arena, nodes, osh_proto_node(arena, op, first, second, output));
    return nodes->items[nodes->count - 1];
}

// x + max|x| * uniform(-NOISE, NOISE)
static char *add_noise(survey *found, node_list *nodes, const char *x) {
    osh_arena *arena = found->arena;
    int id = ++found->quantisers;
    Onnx__NodeProto *random = add_node(arena, nodes, id, "RandomUniformLike", x, NULL);
    osh_proto_attribute(arena, random, "low", ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOAT)->f = -NOISE;
    osh_proto_attribute(arena, random, "high", ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOAT)->f = NOISE;
    osh_proto_attribute(arena, random, "seed", ONNX__ATTRIBUTE_PROTO__ATTRIBUTE_TYPE__FLOAT)->f = (float)(7919 * id);
    const char *magnitude = add_node(arena, nodes, id, "Abs", x, NULL)->output[0];
    const char *largest = add_node(arena, nodes, id, "ReduceMax", magnitude, NULL)->output[0];
    const char *noise = add_node(arena, nodes, id, "Mul", random->output[0], largest)->output[0];
    return add_node(arena, nodes, id, "Add", x, noise)->output[0];
}

// A weight that is only cast is stored in its type, but nothing is computed in it.
static void note_weights(survey *found, const Onnx__NodeProto *node) {
    for (size_t i = 0; i < node->n_input && !has_flag(found, node, OSH_CONVERTS); i++) {
        const Onnx__TensorProto *weight = osh_name_get(&found->weights, node->input[i]);
        if (weight)
            found->rounding = fmax(found->rounding, osh_rounding_tolerance(weight->data_type));
    }
}

static Onnx__GraphProto *with_noise(survey *found, const Onnx__GraphProto *graph);

// Copies whatever it changes, since an unpacked message frees what it points to.
static Onnx__NodeProto *with_noisy_bodies(survey *found, const Onnx__NodeProto *node) {
    osh_arena *arena = found->arena;
    Onnx__NodeProto *copy = OSH_COPY(arena, Onnx__NodeProto, node, 1);
    copy->input = OSH_COPY(arena, char *, (const void *)node->input, node->n_input);
    copy->attribute = OSH_NEW(arena, Onnx__AttributeProto *, node->n_attribute);
    for (size_t i = 0; i < node->n_attribute; i++) {
        Onnx__AttributeProto *attribute = copy->attribute[i] =
            OSH_COPY(arena, Onnx__AttributeProto, node->attribute[i], 1);
        if (attribute->g)
            attribute->g = with_noise(found, attribute->g);
        if (attribute->t)
            found->rounding = fmax(found->rounding, osh_rounding_tolerance(attribute->t->data_type));
    }
    return copy;
}

static Onnx__GraphProto *with_noise(survey *found, const Onnx__GraphProto *graph) {
    osh_arena *arena = found->arena;
    osh_map exact = {0}; // every rank has these bit for bit
    for (size_t i = 0; i < graph->n_initializer; i++) {
        const char *name = graph->initializer[i]->name;
        if (name)
            *osh_name_slot(arena, &exact, name) = *osh_name_slot(arena, &found->weights, name) = graph->initializer[i];
    }
    for (size_t i = 0; i < graph->n_input; i++)
        if (graph->input[i]->name)
            *osh_name_slot(arena, &exact, graph->input[i]->name) = graph->input[i];
    node_list nodes = {0};
    for (size_t i = 0; i < graph->n_node; i++) {
        Onnx__NodeProto *node = with_noisy_bodies(found, graph->node[i]);
        note_weights(found, node);
        if (dequantises_blocks(found, node))
            *osh_name_slot(arena, &found->blocked, node->output[0]) = node;
        if (quantises(found, node) && !osh_name_get(&exact, node->input[0]))
            node->input[0] = add_noise(found, &nodes, node->input[0]);
        OSH_PUSH(arena, &nodes, node);
    }
    Onnx__GraphProto *copy = OSH_COPY(arena, Onnx__GraphProto, graph, 1);
    copy->node = nodes.items;
    copy->n_node = (size_t)nodes.count;
    return copy;
}

typedef struct loading {
    osh_original *original;
    const osh_ort_env *env;
    const osh_ort_session_options *options;
} loading;

static void load_program(void *data) {
    const loading *job = data;
    job->original->program = osh_ort_session_load(job->original->arena, job->env, job->original->path, job->options);
}

const osh_original *osh_original_load(osh_arena *arena, const char *path, const char *const *custom_ops) {
    const osh_ort_env *env = osh_ort_env_add_custom_ops(arena, osh_ort_env_open(arena), custom_ops);
    osh_ort_session_options options = {.is_oversubscribed = true}; // the ranks need the cores next
    osh_original *original = OSH_NEW(arena, osh_original, 1);
    osh_buffer converted = osh_read_mlir_model(arena, path);
    options.bytes = (ProtobufCBinaryData){converted.size, (uint8_t *)converted.bytes};
    if (!converted.bytes)
        options.bytes.data = (uint8_t *)osh_convert_onnx_text(arena, path, &options.bytes.len);
    *original = (osh_original){arena, path, options.bytes.data ? options.bytes : osh_proto_map(arena, path)};
    loading job = {original, env, &options};
    const char *problem = osh_try(arena, load_program, &job);
    if (problem) {
        problem = osh_format(arena, "%s", problem);
        if (!converted.bytes) // our own loader names most causes more plainly
            osh_load_onnx(osh_context_new(arena), path);
        osh_fail(arena, "%s", problem);
    }

    survey found = {osh_arena_child(arena)};
    found.cx = osh_context_new(found.arena);
    OSH_EACH (input, original->program->inputs)
        found.rounding = fmax(found.rounding, osh_rounding_tolerance(input->type));
    Onnx__ModelProto model = osh_proto_model(found.arena, original->bytes);
    model.graph = with_noise(&found, model.graph);
    original->rounding = found.rounding;
    if (found.quantisers) {
        options.bytes = osh_proto_pack(found.arena, &model);
        original->noisy = osh_ort_session_load(arena, env, path, &options);
    }
    osh_arena_free(found.arena);
    return original;
}

const osh_ort_session *osh_original_traced(const osh_original *original, const char *const *names, int count) {
    osh_ort_session_options options = {.bytes = osh_proto_expose(original->arena, original->bytes, names, count)};
    return osh_ort_session_load(original->arena, original->program->env, original->path, &options);
}

const osh_datum *osh_original_unoptimised(osh_arena *arena, const osh_original *original, const osh_datum *inputs) {
    osh_ort_session_options options = {.is_unoptimized = true, .bytes = original->bytes};
    const osh_ort_session *program = osh_ort_session_load(arena, original->program->env, original->path, &options);
    return osh_ort_session_run(arena, program, inputs);
}

const bool *osh_find_random_outputs(osh_arena *arena, const osh_ort_session *program, const osh_datum *inputs,
                                    const osh_datum *outputs) {
    enum { RUNS = 3 }; // a few draws may well come out the same once
    bool *random = OSH_NEW(arena, bool, program->outputs.count);
    for (int run = 0; run < RUNS; run++) {
        osh_arena *scratch = osh_arena_child(arena);
        const osh_datum *again = osh_ort_session_run(scratch, program, inputs);
        for (int i = 0; i < program->outputs.count; i++)
            random[i] |=
                osh_compare(scratch, &outputs[i], &again[i]).deviation.worst > osh_rounding_tolerance(OSH_FLOAT32);
        osh_arena_free(scratch);
    }
    return random;
}

osh_deviation *osh_original_slack(osh_arena *arena, const osh_original *original, const osh_datum *inputs,
                                  const osh_datum *expected) {
    int count = original->program->outputs.count;
    osh_deviation *slack = OSH_NEW(arena, osh_deviation, count);
    if (!original->noisy)
        return slack;
    const bool *random = osh_find_random_outputs(arena, original->program, inputs, expected);
    for (int trial = 0; trial < TRIALS; trial++) {
        osh_arena *scratch = osh_arena_child(arena);
        const osh_datum *disturbed = osh_ort_session_run(scratch, original->noisy, inputs);
        for (int i = 0; i < count; i++) {
            osh_deviation moved = osh_compare(scratch, &expected[i], &disturbed[i]).deviation;
            if (isfinite(moved.worst) && !random[i])
                slack[i] =
                    (osh_deviation){fmax(slack[i].worst, MARGIN * moved.worst), fmax(slack[i].rms, MARGIN * moved.rms)};
        }
        osh_arena_free(scratch);
    }
    return slack;
}

double osh_original_tolerance(const osh_original *original, osh_dtype type) {
    return osh_dtype_is_float(type) ? fmax(osh_rounding_tolerance(type), original->rounding) : 0;
}
