// One rank's graph as an ONNX model.
#include "ir/op.h"
#include "loaders/write/writer.h"
#include "support/text.h"

#include <assert.h>
#include <string.h>

enum { LONGEST_SIZE_NAME = 64, OLDEST_IR = 7 };
#define METADATA_PREFIX "onnxshard."

// ONNX Runtime takes dimensions with one name to be equal, so an expression must not spell the name of a symbol.
static const char *name_size(void *data, osh_expr size) {
    osh_rank_writer *out = data;
    osh_context *cx = out->writer->cx;
    const osh_symbol *symbol = osh_as_symbol(size);
    if (symbol && symbol->name)
        return symbol->name;
    void **slot = osh_map_slot(out->arena, &out->size_names, &size->id, sizeof size->id);
    if (!*slot) {
        const char *name = osh_expr_text(cx, size);
        int serial = (int)out->size_names.count; // unlike the id, it does not depend on what the search tried
        if (strlen(name) > LONGEST_SIZE_NAME || strchr(name, '#'))
            name = osh_format(out->arena, "#%d", serial);
        while (osh_name_get(&cx->symbols_by_name, name))
            name = osh_format(out->arena, "%s'%d", name, serial);
        *slot = (void *)name;
    }
    return *slot;
}

static Onnx__ValueInfoProto *encode_info(osh_rank_writer *out, const osh_value *value, const char *name,
                                         const Onnx__ValueInfoProto *declared) {
    Onnx__ValueInfoProto *info = osh_encode_info(out->arena, name, osh_encode_type(out->arena, value, name_size, out));
    if (declared)
        OSH_KEEP_NOTES(info, declared);
    return info;
}

// As the model declares it, except for what is split, left out or known to be wrong.
static Onnx__ValueInfoProto *encode_port(osh_rank_writer *out, const osh_value *value, const char *name,
                                         const Onnx__ValueInfoProto *declared) {
    Onnx__ValueInfoProto *info = encode_info(out, value, name, declared);
    if (!declared || !declared->type)
        return info;
    const Onnx__TypeProto__Tensor *own = osh_as_tensor_type(info->type), *given = osh_as_tensor_type(declared->type);
    if (!own || (given && !own->shape))
        info->type = declared->type;
    else
        info->type->denotation = declared->type->denotation;
    if (!own || !own->shape || !given || !given->shape || given->shape->n_dim != own->shape->n_dim)
        return info;
    for (int i = 0; i < value->rank; i++) {
        int64_t own_size = osh_dim_size(own->shape->dim[i]), given_size = osh_dim_size(given->shape->dim[i]);
        if (!osh_is_dim_sharded(value, i) && (own_size < 0 || given_size < 0 || own_size == given_size))
            own->shape->dim[i] = given->shape->dim[i];
    }
    return info;
}

static void import_domain(osh_rank_writer *out, const char *domain, int64_t version) {
    if (!strcmp(domain, OSH_DOMAIN) && strcmp(out->writer->partition->target, "onnxshard") != 0)
        return;
    OSH_EACH (import, out->imports)
        if (!strcmp((*import)->domain, domain))
            return;
    Onnx__OperatorSetIdProto *import =
        OSH_MESSAGE(out->arena, Onnx__OperatorSetIdProto, ONNX__OPERATOR_SET_ID_PROTO__INIT);
    import->domain = (char *)domain;
    import->has_version = true;
    import->version = version;
    OSH_PUSH(out->arena, &out->imports, import);
}

static char *name_of(const osh_rank_writer *out, const osh_value *value) {
    return value ? (char *)out->value_names[value->id] : "";
}

static Onnx__GraphProto *encode_graph(void *data, const osh_graph *graph);

static Onnx__NodeProto *encode_node(osh_rank_writer *out, const osh_node *node) {
    OSH_EACH (attr, node->attrs)
        if (attr->kind == OSH_ATTR_TENSOR)
            osh_require_data(out->arena, attr->tensor);
    Onnx__NodeProto *proto = osh_encode_node(out->arena, node, encode_graph, out);
    assert(proto && strcmp(node->domain, OSH_INTERNAL_DOMAIN) != 0 && "the graph is not specialized");
    import_domain(out, node->domain, 1);
    proto->name = (char *)out->node_names[node->id];
    OSH_EACH (input, node->inputs)
        OSH_ADD(proto, input, name_of(out, *input));
    // Some of ONNX Runtime's fusions crash on a last input that is omitted by name. Loop must list its first two.
    while (!node->op->flows && proto->n_input && !*proto->input[proto->n_input - 1])
        proto->n_input--;
    OSH_EACH (output, node->outputs)
        OSH_ADD(proto, output, name_of(out, *output));
    if (node->loaded)
        OSH_KEEP_NOTES(proto, (const Onnx__NodeProto *)node->loaded);
    return proto;
}

static const Onnx__ValueInfoProto *declaration(const osh_value *value) {
    return osh_record_of_value(value->original ? value->original : value).declared;
}

Onnx__ValueInfoProto *osh_describe_value(osh_rank_writer *out, const osh_value *value, const char *name) {
    return encode_info(out, value, name, declaration(value));
}

// The checker wants the top graph's types complete. A body's sizes may change from one iteration to the next, so its
// inputs say no more than the model did. Its outputs give their constant sizes, from which ONNX Runtime shapes the
// results of a Scan, and of a Loop that makes no trips.
static Onnx__ValueInfoProto *encode_boundary(osh_rank_writer *out, const osh_graph *graph, const osh_value *value,
                                             bool is_output) {
    const Onnx__ValueInfoProto *declared = declaration(value);
    if (graph == out->graph)
        return encode_port(out, value, value->name, declared);
    osh_value vague = *value;
    osh_expr dims[OSH_MAX_RANK];
    vague.dims = dims;
    vague.rank = is_output || !declared || value->steps ? value->rank : -1;
    for (int dim = 0; dim < vague.rank; dim++)
        dims[dim] = osh_is_const(value->dims[dim]) ? value->dims[dim] : NULL;
    bool is_branch = !graph->inputs.count; // its declared sizes may be stale, and ONNX Runtime allocates by them
    return (is_branch && vague.rank >= 0 ? encode_info : encode_port)(out, &vague, name_of(out, value), declared);
}

static Onnx__GraphProto *encode_graph(void *data, const osh_graph *graph) {
    osh_rank_writer *out = data;
    osh_arena *arena = out->arena;
    Onnx__GraphProto *proto = OSH_MESSAGE(arena, Onnx__GraphProto, ONNX__GRAPH_PROTO__INIT);
    proto->name = graph->name && *graph->name ? (char *)graph->name : "graph";
    if (graph->loaded)
        OSH_KEEP_NOTES(proto, (const Onnx__GraphProto *)graph->loaded);
    OSH_RESERVE(arena, proto, input, graph->inputs.count);
    OSH_EACH (input, graph->inputs)
        OSH_ADD(proto, input, encode_boundary(out, graph, *input, false));
    OSH_RESERVE(arena, proto, output, graph->outputs.count);
    osh_map outputs = {0};
    OSH_EACH (output, graph->outputs) {
        OSH_ADD(proto, output, encode_boundary(out, graph, *output, true));
        *osh_map_slot(arena, &outputs, &(*output)->id, sizeof(int)) = *output;
    }

    OSH_LIST(Onnx__ValueInfoProto *) infos = {0};
    OSH_RESERVE(arena, proto, node, graph->nodes.count);
    OSH_EACH (node, graph->nodes) {
        OSH_ADD(proto, node, encode_node(out, *node));
        OSH_EACH (output, (*node)->outputs) {
            if (!*output || osh_map_get(&outputs, &(*output)->id, sizeof(int)))
                continue;
            Onnx__ValueInfoProto *info = osh_describe_value(out, *output, name_of(out, *output));
            if (info->type)
                OSH_PUSH(arena, &infos, info);
        }
    }
    proto->n_value_info = (size_t)infos.count;
    proto->value_info = infos.items;
    osh_encode_constants(out, graph, proto);
    return proto;
}

// The original without its graph, functions, training steps and devices.
static Onnx__ModelProto *encode_header(osh_rank_writer *out) {
    osh_arena *arena = out->arena;
    const osh_model_record *record = out->writer->partition->model->loaded;
    const Onnx__ModelProto *source =
        record ? record->proto : OSH_MESSAGE(arena, Onnx__ModelProto, ONNX__MODEL_PROTO__INIT);
    Onnx__ModelProto *model = OSH_COPY(arena, Onnx__ModelProto, source, 1);
    model->n_functions = model->n_training_info = model->n_configuration = 0;
    model->has_ir_version = true;
    model->ir_version = OSH_MAX(source->ir_version, OLDEST_IR);

    import_domain(out, "", out->writer->cx->opset);
    bool is_rank = !out->writer->partition->is_plain_model;
    if (is_rank)
        import_domain(out, OSH_DOMAIN, 1);
    for (size_t i = source->n_opset_import; i--;)
        import_domain(out, osh_domain(source->opset_import[i]->domain), source->opset_import[i]->version);

    OSH_RESERVE(arena, model, metadata_props, source->n_metadata_props + 3);
    for (size_t i = 0; i < source->n_metadata_props; i++)
        if (strncmp(osh_or_empty(source->metadata_props[i]->key), METADATA_PREFIX, strlen(METADATA_PREFIX)) != 0)
            OSH_ADD(model, metadata_props, source->metadata_props[i]);
    if (!is_rank)
        return model;
    int ranks = osh_mesh_ranks(&out->writer->partition->mesh);
    OSH_ADD(model, metadata_props, osh_encode_entry(arena, OSH_ID_KEY, OSH_BLANK_ID));
    OSH_ADD(model, metadata_props, osh_encode_entry(arena, METADATA_PREFIX "rank", osh_format(arena, "%d", out->rank)));
    OSH_ADD(model, metadata_props, osh_encode_entry(arena, METADATA_PREFIX "ranks", osh_format(arena, "%d", ranks)));
    return model;
}

void osh_write_rank(osh_writer *writer, osh_arena *arena, int rank, const osh_graph *graph) {
    osh_rank_writer out = {writer,
                           arena,
                           rank,
                           .graph = graph,
                           .all = osh_number(arena, graph),
                           .data_file = osh_format(writer->batch, OSH_DATA_FILE, rank)};
    osh_mesh_coords(&writer->partition->mesh, rank, out.coords);
    osh_find_constants(&out);
    osh_name_rank(&out);

    Onnx__ModelProto *model = encode_header(&out);
    model->graph = encode_graph(&out, graph);
    osh_encode_functions(&out, model);

    model->n_opset_import = (size_t)out.imports.count;
    model->opset_import = out.imports.items;

    if (writer->partition->staged) {
        osh_write_stages(&out, model);
    } else {
        osh_add_rank_file(writer, osh_format(arena, OSH_RANK_FILE, rank), osh_pack(arena, &model->base));
    }
    if (out.data_size)
        osh_add_data_file(writer, out.data_file, out.data_size);
}
