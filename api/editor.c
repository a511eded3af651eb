// What a plugin's pass sees and edits. A failure must not unwind through the plugin, so each edit catches its own.
#include "api/editor.h"

#include "ir/clone.h"
#include "ir/infer.h"
#include "ir/ops/signatures.h"
#include "ir/verify.h"
#include "loaders/onnx.h"
#include "passes/passes.h"
#include "support/text.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

static_assert((int)OSH_VIEW_DIMS == (int)OSH_MAX_RANK, "a view holds any shape");

typedef OSH_LIST(osh_node *) node_list;

struct osh_editor {
    osh_context *cx;
    osh_arena *scratch;
    osh_numbering all;
    osh_values typed;         // by id: the same value in a copy of the graph whose shapes were inferred
    int *uses;                // by id
    osh_value **replacements; // by id
    node_list *added;         // by id: the new nodes that follow a node
    char failure[256];
};

osh_node_view osh_view_node(const osh_node *node) {
    return (osh_node_view){node->name,
                           node->domain,
                           node->op_type,
                           node->inputs.count,
                           node->outputs.count,
                           node->attrs.count,
                           (const osh_value *const *)node->inputs.items,
                           (const osh_value *const *)node->outputs.items};
}

osh_attribute osh_attribute_at(const osh_node *node, int index) {
    if (index < 0 || index >= node->attrs.count)
        return (osh_attribute){0};
    const osh_attr *attr = &node->attrs.items[index];
    switch (attr->kind) {
    case OSH_ATTR_INT:
        return (osh_attribute){attr->name, OSH_ATTRIBUTE_INT, 1, &attr->integer};
    case OSH_ATTR_INTS:
        return (osh_attribute){attr->name, OSH_ATTRIBUTE_INTS, attr->count, attr->ints};
    case OSH_ATTR_FLOAT:
        return (osh_attribute){attr->name, OSH_ATTRIBUTE_FLOAT, 1, &attr->real};
    case OSH_ATTR_FLOATS:
        return (osh_attribute){attr->name, OSH_ATTRIBUTE_FLOATS, attr->count, attr->floats};
    case OSH_ATTR_STRING:
        return (osh_attribute){attr->name, OSH_ATTRIBUTE_STRING, attr->count, attr->string};
    default:
        return (osh_attribute){attr->name, OSH_ATTRIBUTE_OTHER, 0, attr};
    }
}

osh_attribute osh_attribute_named(const osh_node *node, const char *name) {
    int index = 0;
    while (index < node->attrs.count && strcmp(node->attrs.items[index].name, name) != 0)
        index++;
    return osh_attribute_at(node, index);
}

int osh_editor_opset(const osh_editor *editor) {
    return editor->cx->opset;
}

const osh_node *osh_editor_node(const osh_editor *editor, int index) {
    return index >= 0 && index < editor->all.nodes.count ? editor->all.nodes.items[index] : NULL;
}

static bool was_there(const osh_editor *editor, const osh_value *value) {
    return value && value->id >= 0 && value->id < editor->all.values.count &&
           editor->all.values.items[value->id] == value;
}

osh_value_view osh_view_value(const osh_editor *editor, const osh_value *value) {
    if (!value)
        return (osh_value_view){.rank = -1};
    bool is_old = was_there(editor, value);
    const osh_value *typed = is_old ? editor->typed.items[value->id] : value;
    osh_value_view view = {value->name,          value->producer, is_old ? editor->uses[value->id] : 0,
                           (int32_t)typed->type, typed->rank,     .data = value->weight ? value->weight->bytes : NULL};
    for (int dim = 0; dim < typed->rank; dim++)
        view.dims[dim] = typed->dims[dim] && osh_is_const(typed->dims[dim]) ? osh_const_value(typed->dims[dim]) : -1;
    return view;
}

// The arguments and the result of any edit.
typedef struct edit {
    osh_editor *editor;
    osh_weight constant;
    const osh_node *after;
    const osh_node_view *view;
    const osh_attribute *attributes;
    const osh_value *value, *with;
    const void *result;
} edit;

static const void *attempt(void (*body)(void *), edit *arguments) {
    osh_editor *editor = arguments->editor;
    const char *problem = *editor->failure ? NULL : osh_try(editor->scratch, body, arguments);
    if (problem)
        snprintf(editor->failure, sizeof editor->failure, "%s", problem);
    return arguments->result;
}

static void add_constant(void *data) {
    edit *arguments = data;
    osh_context *cx = arguments->editor->cx;
    osh_weight *weight = OSH_COPY(cx->arena, osh_weight, &arguments->constant, 1);
    bool valid = weight->type < OSH_DTYPE_COUNT && osh_dtype_bits(weight->type) && weight->rank >= 0 &&
                 weight->rank <= OSH_MAX_RANK && weight->bytes && (weight->dims || !weight->rank);
    int64_t bits = valid ? osh_dtype_bits(weight->type) : 0;
    for (int dim = 0; valid && dim < weight->rank; dim++)
        valid = weight->dims[dim] >= 0 && !__builtin_mul_overflow(bits, weight->dims[dim], &bits);
    if (!valid)
        osh_fail(cx->arena, "a new constant needs a numeric type, a shape and data");
    weight->size = ((size_t)bits + 7) / 8;
    weight->dims = OSH_COPY(cx->arena, int64_t, weight->dims, weight->rank);
    weight->bytes = osh_copy(cx->arena, weight->bytes, weight->size, 1);
    arguments->result = osh_weight_value(cx, NULL, weight);
}

const osh_value *osh_editor_add_constant(osh_editor *editor, int32_t type, int rank, const int64_t *dims,
                                         const void *data) {
    return attempt(add_constant, &(edit){editor, {(osh_dtype)type, rank, dims, data}});
}

static void add_attribute(osh_node *node, const osh_attribute *given) {
    osh_arena *arena = node->cx->arena;
    if (!given->name || given->count < 0 ||
        (!given->values && (given->count || given->kind == OSH_ATTRIBUTE_INT || given->kind == OSH_ATTRIBUTE_FLOAT ||
                            given->kind == OSH_ATTRIBUTE_OTHER)))
        osh_fail(arena, "an attribute of a new %s has no name or no value", node->op_type);
    const char *name = osh_format(arena, "%s", given->name);
    switch (given->kind) {
    case OSH_ATTRIBUTE_INT:
        osh_set_int(node, name, *(const int64_t *)given->values);
        break;
    case OSH_ATTRIBUTE_INTS:
        osh_set_ints(node, name, given->values, given->count);
        break;
    case OSH_ATTRIBUTE_FLOAT:
        osh_set_float(node, name, *(const float *)given->values);
        break;
    case OSH_ATTRIBUTE_FLOATS:
        osh_set_attr(node, (osh_attr){name, OSH_ATTR_FLOATS, given->count,
                                      .floats = OSH_COPY(arena, float, given->values, given->count)});
        break;
    case OSH_ATTRIBUTE_STRING:
        osh_set_attr(node, (osh_attr){name, OSH_ATTR_STRING, given->count,
                                      .string = memcpy(OSH_NEW(arena, char, given->count + 1L),
                                                       given->count ? given->values : "", (size_t)given->count)});
        break;
    case OSH_ATTRIBUTE_OTHER:
        osh_set_attr(node, *(const osh_attr *)given->values);
        break;
    default:
        break;
    }
}

static osh_value *current(const osh_editor *editor, const osh_value *value) {
    while (was_there(editor, value) && editor->replacements[value->id])
        value = editor->replacements[value->id];
    return (osh_value *)value;
}

static void add_node(void *data) {
    edit *arguments = data;
    osh_editor *editor = arguments->editor;
    osh_context *cx = editor->cx;
    const osh_node_view *view = arguments->view;
    if (!arguments->after || osh_editor_node(editor, arguments->after->id) != arguments->after)
        osh_fail(cx->arena, "a new node must go behind one that the model had");
    if (!view || !view->op_type || view->output_count < 1 || (view->input_count && !view->inputs) ||
        (view->attribute_count && !arguments->attributes))
        osh_fail(cx->arena, "a new node needs an operator, its inputs and attributes, and an output");
    osh_node *node = osh_node_new(cx, osh_format(cx->arena, "%s", view->domain ? view->domain : ""),
                                  osh_format(cx->arena, "%s", view->op_type));
    node->name = view->name ? osh_format(cx->arena, "%s", view->name) : NULL;
    for (int i = 0; i < view->input_count; i++)
        osh_add_input(node, current(editor, view->inputs[i]));
    for (int i = 0; i < view->output_count; i++)
        osh_add_output(node, osh_value_new(cx, NULL));
    for (int i = 0; i < view->attribute_count; i++)
        add_attribute(node, &arguments->attributes[i]);
    osh_check_new_node(node);
    osh_replicate_unsupported_form(editor->scratch, node);
    OSH_PUSH(editor->scratch, &editor->added[arguments->after->id], node);
    arguments->result = node;
}

const osh_node *osh_editor_add_node(osh_editor *editor, const osh_node *after, const osh_node_view *view,
                                    const osh_attribute *attributes) {
    return attempt(add_node, &(edit){editor, .after = after, .view = view, .attributes = attributes});
}

static void replace(void *data) {
    const edit *arguments = data;
    osh_editor *editor = arguments->editor;
    osh_value *with = current(editor, arguments->with);
    if (!was_there(editor, arguments->value) || !with)
        osh_fail(editor->scratch, "only a value that the model had can be replaced, and only by another value");
    if (with == arguments->value)
        return;
    editor->replacements[arguments->value->id] = with;
    with->name = with->name ? with->name : arguments->value->name; // so that pins still find it
}

void osh_editor_replace(osh_editor *editor, const osh_value *value, const osh_value *with) {
    attempt(replace, &(edit){editor, .value = value, .with = with});
}

static void count_uses(osh_editor *editor, const osh_graph *graph) {
    OSH_EACH (node, graph->nodes) {
        OSH_EACH (input, (*node)->inputs)
            if (*input)
                editor->uses[(*input)->id]++;
        OSH_EACH (attr, (*node)->attrs)
            if (attr->kind == OSH_ATTR_GRAPH)
                count_uses(editor, attr->graph);
    }
    OSH_EACH (output, graph->outputs)
        editor->uses[(*output)->id]++;
}

static void apply_edits(const osh_editor *editor, osh_graph *graph) {
    osh_graph old = *graph;
    osh_builder builder = {editor->cx, graph};
    graph->nodes = (__typeof__(graph->nodes)){0};
    OSH_EACH (node, old.nodes) {
        OSH_EACH (input, (*node)->inputs)
            *input = current(editor, *input);
        OSH_EACH (attr, (*node)->attrs)
            if (attr->kind == OSH_ATTR_GRAPH)
                apply_edits(editor, attr->graph);
        osh_append_node(&builder, *node);
        OSH_EACH (added, editor->added[(*node)->id])
            osh_append_node(&builder, *added);
    }
    OSH_EACH (output, graph->outputs)
        *output = current(editor, *output);
}

static void infer(void *data) {
    const osh_model *copy = data;
    osh_infer_graph(copy->cx, copy->graph, false);
}

void osh_run_added_pass(const osh_added_pass *pass, const osh_model *model) {
    osh_context *cx = model->cx;
    osh_editor editor = {cx, osh_arena_child(cx->arena)};
    osh_model copy = {cx, osh_graph_clone(cx, model->graph)};
    editor.typed = osh_number(editor.scratch, copy.graph).values;
    osh_try(cx->arena, infer, &copy); // the pass may be what makes the model valid
    editor.all = osh_number(editor.scratch, model->graph);
    editor.uses = OSH_NEW(editor.scratch, int, editor.all.values.count);
    editor.replacements = OSH_NEW(editor.scratch, osh_value *, editor.all.values.count);
    editor.added = OSH_NEW(editor.scratch, node_list, editor.all.nodes.count);
    count_uses(&editor, model->graph);
    const char *problem = pass->run(&editor, pass->data);
    if (problem || *editor.failure)
        osh_fail(cx->arena, "the pass '%s' failed: %s", pass->name, *editor.failure ? editor.failure : problem);
    apply_edits(&editor, model->graph);
    osh_arena_free(editor.scratch);
    osh_remove_dead(cx, model->graph);
    osh_verify_graph(cx, model->graph, osh_format(cx->arena, "the plugin's pass '%s'", pass->name));
}
