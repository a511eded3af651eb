#include "ir/ops/attention_scale.h"

#include "ir/ops/attention_cache.h"
#include "ir/ops/shield.h"

#include <math.h>
#include <string.h>

enum { QUERY, KEY, QUERY_NORM = 14, PRESENT_KEY = 1 };
enum { MAX_QUERY_WIDTH = 1 << 16 }; // bounds the constant that each node gains

// The rotary embedding is linear, so it commutes with the scale. A normalization of the query does not.
static void prescale_query(osh_builder *builder, osh_node *node, const void *data) {
    (void)data;
    osh_value *query = osh_input(node, QUERY);
    if (strcmp(node->op_type, "GroupQueryAttention") != 0 || osh_find_past_operand(node, PRESENT_KEY) < 0 ||
        osh_input(node, QUERY_NORM) || !query || query->type != OSH_FLOAT32 || query->rank != 3 ||
        !osh_is_const(query->dims[2]))
        return;
    int64_t width = osh_const_value(query->dims[2]), query_head_count = osh_get_int(node, "num_heads", 0);
    int64_t kv_head_count = osh_input(node, KEY) ? 0 : osh_get_int(node, "kv_num_heads", 0); // packed after the query
    if (width > MAX_QUERY_WIDTH || query_head_count < 1 || query_head_count > width || kv_head_count < 0 ||
        kv_head_count > width || width % (query_head_count + 2 * kv_head_count))
        return;
    int64_t head_size = width / (query_head_count + 2 * kv_head_count);
    float scale = osh_get_float(node, "scale", 0);
    if (scale == 0)
        scale = 1 / sqrtf((float)head_size);
    if (!(scale > 0 && scale < 1)) // a larger one could overflow the query
        return;
    float *factors = OSH_NEW(builder->cx->arena, float, width);
    for (int64_t i = 0; i < width; i++)
        factors[i] = i < query_head_count * head_size ? scale : 1;
    osh_node *product = OSH_DRAFT(builder, "Mul", query, osh_floats(builder->cx, factors, (int)width));
    osh_set_input(node, QUERY, osh_finish_as(builder, product, query->type, query->rank, query->dims));
    osh_set_float(node, "scale", 1);
}

void osh_prescale_attention_queries(osh_context *cx, osh_graph *graph) {
    osh_shield_each(cx, graph, prescale_query, NULL);
}
