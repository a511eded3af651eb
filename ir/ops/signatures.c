// The forms of ONNX Runtime's own operators that the rules are written for. ONNX's checker knows only standard
// operators, and ONNX Runtime adds attributes and inputs without raising an operator's version.
#include "ir/ops/signatures.h"

#include "ir/ops/common.h"
#include "support/text.h"

#include <inttypes.h>
#include <string.h>

typedef struct signature {
    const char *name;
    const char *inputs;     // x for a required input, - for an optional one, and a final * for any number more
    const char *attributes; // NAME allows any value, and NAME=VALUE that integer or string
} signature;

// From the schemas of ONNX Runtime 1.24 to 1.32.
static const signature SIGNATURES[] = {
    {"Attention", "xx-----",
     "do_rotary mask_filter_value num_heads past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim "
     "scale unidirectional"},
    {"BiasGelu", "--", ""},
    {"DequantizeLinear", "xx-", "axis"},
    {"DynamicQuantizeLSTM", "------------",
     "activation_alpha activation_beta activations clip direction hidden_size input_forget"},
    {"DynamicQuantizeMatMul", "xxx--", ""},
    {"EmbedLayerNormalization", "x-xx-xx--", "epsilon mask_index_type"},
    {"FastGelu", "--", ""},
    {"FusedConv", "xx--", "activation activation_params auto_pad dilations group kernel_shape pads strides"},
    {"FusedGemm", "xx-", "activation activation_alpha activation_beta activation_gamma alpha beta transA transB"},
    {"FusedMatMul", "xx", "alpha transA transB transBatchA transBatchB"},
    {"GatherBlockQuantized", "xxx-", "bits block_size gather_axis quantize_axis"},
    {"Gelu", "-", ""},
    {"GroupQueryAttention", "x----xx-----",
     "do_rotary kv_num_heads local_window_size num_heads qk_output rotary_interleaved scale smooth_softmax "
     "softcap causal k_norm_epsilon q_norm_epsilon qk_norm_epsilon k_quant_type=NONE v_quant_type=NONE "
     "kv_cache_bit_width=0 sliding_window_cache=0"},
    {"MatMulIntegerToFloat", "xxxx---", ""},
    {"MatMulNBits", "xxx---", "K N accuracy_level bits block_size weight_prepacked=0"},
    {"MoE", "xxx-x---",
     "activation_alpha activation_beta activation_type k normalize_routing_weights swiglu_fusion swiglu_limit "
     "use_sparse_mixer swiglu_limit_after_activation"},
    {"MultiHeadAttention", "x---------", "mask_filter_value num_heads scale unidirectional"},
    {"QAttention", "xxxxx----", "do_rotary mask_filter_value num_heads past_present_share_buffer scale unidirectional"},
    {"QGemm", "xxxxxx---", "alpha transA transB"},
    {"QLinearAdd", "xx-xx-x-", ""},
    {"QLinearAveragePool", "xx-x-", "auto_pad ceil_mode channels_last count_include_pad kernel_shape pads strides"},
    {"QLinearConcat", "xxx*", "axis"},
    {"QLinearConv", "xxxxxxxx-", "auto_pad channels_last dilations group kernel_shape pads strides"},
    {"QLinearGlobalAveragePool", "xxxxx", "channels_last"},
    {"QLinearLeakyRelu", "xx-x-", "alpha"},
    {"QLinearMul", "xx-xx-x-", ""},
    {"QLinearSigmoid", "xx-x-", ""},
    {"QLinearSoftmax", "xx-xx", "axis opset"},
    {"QLinearWhere", "xxxxxxxxx", ""},
    {"QMoE", "xxxx-xx-------",
     "activation_alpha activation_beta activation_type block_size expert_weight_bits k "
     "normalize_routing_weights swiglu_fusion swiglu_limit use_sparse_mixer accuracy_level "
     "swiglu_limit_after_activation quant_type=int weights_prepacked=-1 weights_prepacked=0"},
    {"QuantizeLinear", "xx-", "axis"},
    {"QuickGelu", "-", "alpha"},
    {"RotaryEmbedding", "xxxx", "interleaved is_packed_batching num_heads rotary_embedding_dim scale"},
    {"SkipLayerNormalization", "xxx--", "epsilon"},
    {"SkipSimplifiedLayerNormalization", "xxx-", "epsilon"},
};

static const signature *find_signature(const osh_node *node) {
    if (strcmp(node->domain, OSH_MICROSOFT) != 0)
        return NULL;
    for (const signature *row = SIGNATURES; row != SIGNATURES + OSH_COUNT(SIGNATURES); row++)
        if (!strcmp(row->name, node->op_type))
            return row;
    return NULL;
}

void osh_require_inputs(const osh_node *node) {
    const signature *row = find_signature(node);
    for (int i = 0; row && row->inputs[i]; i++)
        if (row->inputs[i] == 'x')
            osh_required(node, i);
}

static bool has_word(const char *words, const char *word) {
    size_t word_length = strlen(word);
    for (size_t length; *words; words += length + (words[length] == ' ')) {
        length = strcspn(words, " ");
        if (length == word_length && !strncmp(words, word, length))
            return true;
    }
    return false;
}

// Describes the first attribute or input of `node` that `row` does not allow, or returns NULL.
static const char *describe_unsupported_part(osh_arena *arena, const osh_node *node, const signature *row) {
    OSH_EACH (attr, node->attrs) {
        if (!strchr(attr->name, '=') && has_word(row->attributes, attr->name))
            continue;
        const char *text = attr->kind == OSH_ATTR_INT      ? osh_format(arena, "%s=%" PRId64, attr->name, attr->integer)
                           : attr->kind == OSH_ATTR_STRING ? osh_format(arena, "%s=%s", attr->name, attr->string)
                                                           : attr->name;
        if (!has_word(row->attributes, text))
            return osh_format(arena, "the attribute %s", osh_printable(arena, text));
    }
    for (int i = (int)strlen(row->inputs); !strchr(row->inputs, '*') && i < node->inputs.count; i++)
        if (osh_input(node, i))
            return osh_format(arena, "input %d", i);
    return NULL;
}

static void explain_unsupported_form(osh_rule *rule, const osh_node *node) {
    osh_arena *arena = node->cx->arena;
    rule->limit = osh_format(arena, "its sharding rule does not support %s",
                             describe_unsupported_part(arena, node, find_signature(node)));
}

void osh_replicate_unsupported_form(osh_arena *scratch, osh_node *node) {
    static const osh_op unsupported_form = {"", OSH_MICROSOFT, OSH_EXPLAINS_ONLY, .rule = explain_unsupported_form};
    const signature *row = find_signature(node);
    if (row && node->op->rule && describe_unsupported_part(scratch, node, row))
        node->op = &unsupported_form;
}
