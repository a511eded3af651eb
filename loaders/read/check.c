// Runs libonnx's checker on each node. Names, order and tensors are checked as the graph is read, so the checker sees
// a node without them, and the many nodes that then look alike are checked once.
#include "ir/ops/signatures.h"
#include "loaders/onnx.h"
#include "loaders/read/reader.h"

#include <string.h>

static char **presence_only(osh_arena *arena, char *const *names, size_t count) {
    char **marks = OSH_NEW(arena, char *, count);
    for (size_t i = 0; i < count; i++)
        marks[i] = *names[i] ? "x" : "";
    return marks;
}

static Onnx__AttributeProto *without_contents(osh_arena *arena, Onnx__AttributeProto *attribute) {
    if (!attribute->g && !attribute->t)
        return attribute;
    Onnx__AttributeProto *bare = OSH_COPY(arena, Onnx__AttributeProto, attribute, 1);
    if (bare->g) {
        bare->g = OSH_MESSAGE(arena, Onnx__GraphProto, ONNX__GRAPH_PROTO__INIT);
        bare->g->name = "body";
    }
    if (bare->t)
        bare->t = osh_encode_weight(arena, &(osh_weight){OSH_FLOAT32, 1, OSH_NEW(arena, int64_t, 1)});
    return bare;
}

static ProtobufCBinaryData pack_bare_node(osh_arena *arena, const osh_node *node, const Onnx__NodeProto *proto) {
    Onnx__NodeProto bare = ONNX__NODE_PROTO__INIT;
    bare.op_type = proto->op_type;
    bare.domain = (char *)node->domain;
    bare.n_input = proto->n_input;
    bare.input = presence_only(arena, proto->input, proto->n_input);
    bare.n_output = proto->n_output;
    bare.output = presence_only(arena, proto->output, proto->n_output);
    OSH_RESERVE(arena, &bare, attribute, proto->n_attribute);
    for (size_t i = 0; i < proto->n_attribute; i++)
        OSH_ADD(&bare, attribute, without_contents(arena, proto->attribute[i]));
    return osh_pack(arena, &bare.base);
}

static void check_node(osh_reader *reader, const osh_node *node, ProtobufCBinaryData bare) {
    osh_reply reply = osh_libonnx_check(reader->library, bare.data, bare.len, osh_domain_version(reader, node->domain));
    if (reply.failed)
        osh_fail(reader->arena, "%s is not valid: %s", osh_node_label(node), reply.bytes);
    osh_require_inputs(node);
}

static Onnx__GraphProto *empty_body(void *arena, const osh_graph *body) {
    (void)body;
    return OSH_MESSAGE(arena, Onnx__GraphProto, ONNX__GRAPH_PROTO__INIT);
}

void osh_check_new_node(const osh_node *node) {
    osh_arena *arena = node->cx->arena;
    if (!strncmp(node->domain, OSH_DOMAIN, strlen(OSH_DOMAIN)) ||
        (!*node->domain && !strcmp(node->op_type, "Constant")))
        osh_fail(arena, "%s cannot be added as a node", osh_node_label(node));
    Onnx__NodeProto *proto = osh_encode_node(arena, node, empty_body, arena);
    OSH_EACH (input, node->inputs)
        OSH_ADD(proto, input, *input ? "x" : "");
    for (int i = 0; i < node->outputs.count; i++)
        OSH_ADD(proto, output, "x");
    check_node(node->cx->loader, node, pack_bare_node(arena, node, proto));
}

void osh_check_nodes(osh_reader *reader, const osh_graph *graph) {
    osh_arena *scratch = osh_arena_child(reader->arena);
    osh_numbering all = osh_number(scratch, graph);
    osh_map seen = {0};
    OSH_LIST(struct {
        const osh_node *node;
        ProtobufCBinaryData bytes;
    })
    distinct = {0};
    // Collected first, while libonnx may still be building its schemas.
    OSH_EACH (node, all.nodes) {
        ProtobufCBinaryData bytes = pack_bare_node(scratch, *node, (*node)->loaded);
        void **slot = osh_map_slot(scratch, &seen, bytes.data, bytes.len);
        if (!*slot)
            OSH_PUSH(scratch, &distinct, (__typeof__(*distinct.items)){*node, bytes});
        *slot = *node;
        osh_replicate_unsupported_form(scratch, *node);
    }
    OSH_EACH (entry, distinct) {
        const char *domain = entry->node->domain;
        // ONNX Runtime supplies its own domain when a model forgets to import it.
        if (!osh_imported_version(reader->record.proto, domain) && strcmp(domain, OSH_MICROSOFT) != 0)
            osh_fail(scratch, "%s is in the domain '%s', for which the model imports no opset",
                     osh_node_label(entry->node), *domain ? domain : "ai.onnx");
        check_node(reader, entry->node, entry->bytes);
    }
    osh_arena_free(scratch);
}
