// Operators that work element by element, with broadcasting. On sizes, they are worked out instead of run.
#include "ir/ops/common.h"
#include "ir/scratch.h"

// What the operator computes, where that matters: to fold it, or to type its result.
typedef enum meaning {
    OTHER,
    IDENTITY,
    CAST,
    ADD,
    SUB,
    MUL,
    DIV,
    MOD,
    NEG,
    ABS,
    MIN,
    MAX,
    WHERE,
    PREDICATE, // this and the later ones give bool
    EQUAL,
    LESS,
    LESS_EQUAL,
    GREATER,
    GREATER_EQUAL,
    NOT,
    AND,
    OR,
} meaning;

static osh_expr fold_at_most(osh_context *cx, osh_expr a, osh_expr b, int64_t margin) {
    a = osh_affine(cx, a, 1, margin);
    return osh_proves_le(cx, a, b) ? cx->one : osh_proves_le(cx, osh_affine(cx, b, 1, 1), a) ? cx->zero : NULL;
}

// NULL if the result is not known.
static osh_expr fold_pair(osh_context *cx, meaning what, osh_expr a, osh_expr b) {
    bool divisible = a->facts.low >= 0 && b->facts.low >= 1; // where truncating and flooring agree
    switch (what) {
    case ADD:
        return osh_add(cx, a, b);
    case SUB:
        return osh_sub(cx, a, b);
    case MUL:
        return osh_mul(cx, a, b);
    case DIV: {
        osh_expr exact = osh_div_exact(cx, a, b);
        return exact ? exact : divisible ? osh_div_floor(cx, a, b) : NULL;
    }
    case MOD:
        return divisible ? osh_sub(cx, a, osh_mul(cx, osh_div_floor(cx, a, b), b)) : NULL;
    case MIN:
    case AND:
        return osh_min(cx, a, b);
    case MAX:
    case OR:
        return osh_max(cx, a, b);
    case EQUAL:
        return a == b                                                                         ? cx->one
               : fold_at_most(cx, a, b, 1) == cx->one || fold_at_most(cx, b, a, 1) == cx->one ? cx->zero
                                                                                              : NULL;
    case LESS:
    case LESS_EQUAL:
        return fold_at_most(cx, a, b, what == LESS);
    case GREATER:
    case GREATER_EQUAL:
        return fold_at_most(cx, b, a, what == GREATER);
    default:
        return NULL;
    }
}

// Arithmetic is folded only far from where the real operator would wrap around.
static bool is_moderate(osh_expr a) {
    for (int i = 0; i < a->count; i++)
        if (a->terms[i].coefficient > 1 << 28 || a->terms[i].coefficient < -(1 << 28))
            return false;
    return true;
}

static osh_expr fold_element(const osh_node *node, const osh_value *result, int index) {
    osh_context *cx = node->cx;
    meaning what = (meaning)node->op->variant;
    osh_expr a = osh_broadcast_element(osh_input(node, 0), result, index);
    if (what == IDENTITY || (what == CAST && result->type == OSH_INT64))
        return a;
    if (what == WHERE)
        return osh_is_const(a) ? osh_broadcast_element(osh_required(node, osh_is(a, 0) ? 2 : 1), result, index) : NULL;
    if (!is_moderate(a))
        return NULL;
    if (what == CAST)
        return result->type != OSH_BOOL || a == cx->zero ? a : a->facts.low > 0 || a->facts.high < 0 ? cx->one : NULL;
    if (what == NEG || what == NOT)
        return osh_affine(cx, a, -1, what == NOT);
    if (what == ABS)
        return osh_max(cx, a, osh_affine(cx, a, -1, 0));
    for (int i = 1; a && i < node->inputs.count; i++) {
        osh_expr b = osh_broadcast_element(osh_input(node, i), result, index);
        a = is_moderate(b) ? fold_pair(cx, what, a, b) : NULL;
    }
    return a && (result->type == OSH_INT64 || is_moderate(a)) ? a : NULL;
}

static void fold(const osh_node *node, osh_value *result, int operands) {
    for (int i = 0; i < operands; i++)
        if (!osh_input(node, i)->contents || node->op->variant == OTHER || node->op->variant == PREDICATE)
            return;
    int count = osh_allot_contents(node->cx, result);
    for (int i = 0; i < count && result->contents; i++) {
        result->contents[i] = fold_element(node, result, i);
        if (!result->contents[i])
            result->contents = NULL;
    }
}

static bool infer_broadcast(osh_node *node) {
    osh_expr dims[OSH_MAX_RANK];
    int rank = 0;
    for (int i = 0; i < node->inputs.count; i++)
        rank = osh_broadcast_into(node, dims, rank, osh_required(node, i)->dims, osh_required(node, i)->rank);
    osh_dtype type = node->op->variant >= PREDICATE ? OSH_BOOL : osh_required(node, node->op->variant == WHERE)->type;
    fold(node, osh_result(node, type, rank, dims), node->inputs.count);
    return true;
}

static bool infer_cast(osh_node *node) {
    const osh_value *x = osh_required(node, 0), *like = osh_input(node, 1);
    int64_t type = like ? like->type : osh_get_int(node, "to", 0);
    if (type <= OSH_UNTYPED || type >= OSH_DTYPE_COUNT)
        osh_reject(node, "it casts to an unknown type");
    fold(node, osh_result(node, (osh_dtype)type, x->rank, x->dims), 1);
    return true;
}

static void broadcast_rule(osh_rule *rule, const osh_node *node) {
    int rank = osh_output(node, 0)->rank;
    for (int dim = 0; dim < rank; dim++) {
        osh_factor *factor = osh_dim_factor(rule, "dimension", OSH_PARALLEL, OSH_OUT(0), dim);
        for (int i = 0; i < node->inputs.count; i++)
            osh_place_broadcast(factor, i, dim - rank);
    }
    // Mul is linear too, but parts of both signs times an infinity would add up to NaN.
    if (node->op->variant == ADD || node->op->variant == SUB || node->op->variant == NEG)
        osh_add_linear(rule, UINT64_MAX, OSH_SUM);
    if (node->op->variant == IDENTITY ||
        (node->op->variant == CAST && osh_input(node, 0)->type == osh_output(node, 0)->type))
        osh_add_movement(rule, 1);
}

// For an operator whose further inputs are scalars.
static void first_input_rule(osh_rule *rule, const osh_node *node) {
    (void)node;
    osh_parallel_except(rule, 0);
}

// CastLike takes only a type from its second input.
static void become_cast(osh_builder *builder, osh_node *node) {
    osh_set_int(node, "to", osh_output(node, 0)->type);
    node->inputs.count = 1;
    node->op_type = "Cast";
    node->op = osh_find_op(builder->cx, "", node->op_type);
}

enum { ELEMENTWISE = OSH_POINTWISE | OSH_TAKES_EMPTY };

// ONNX Runtime removes a Dropout even in training, unless it makes an output or has other than one computed input.
static bool escapes_removal(const osh_graph *graph, const osh_node *node) {
    bool escapes = !osh_input(node, 0)->producer;
    for (int i = 1; i < node->inputs.count; i++)
        escapes |= osh_input(node, i) && osh_input(node, i)->producer;
    OSH_EACH (output, graph->outputs)
        escapes |= *output == osh_output(node, 0);
    return escapes;
}

// Outside training, Dropout draws nothing.
static void simplify_dropout(osh_builder *builder, osh_node *node) {
    static const osh_op inert = {"Dropout", NULL, ELEMENTWISE, .rule = first_input_rule};
    static const osh_op kept = {"Dropout", NULL, OSH_RANDOM | OSH_NOT_FOLDED, .variant = true}; // see shield_patterns.c
    const osh_value *training = osh_input(node, 2);
    if (!training ||
        (training->contents && osh_contents_count(training) == 1 && training->contents[0] == builder->cx->zero))
        node->op = &inert;
    else if (escapes_removal(builder->graph, node))
        node->op = &kept;
}

// Where picks from each side apart, and then merges the two.
static void where_scratch(osh_scratch *scratch) {
    const osh_node *node = scratch->node;
    for (int side = 1; side <= 2; side++) {
        double bytes = osh_element_bytes(scratch, side);
        int rank = osh_required(node, side)->rank, condition = osh_required(node, 0)->rank;
        for (int back = 1; back <= OSH_MAX(rank, condition); back++) {
            double size = osh_local_size(scratch, side, rank - back);
            bytes *= size == 1 ? osh_local_size(scratch, 0, condition - back) : size;
        }
        osh_take(scratch, bytes);
    }
}

#define FOLDED(name, what)                                                                                             \
    { name, NULL, ELEMENTWISE, what, infer_broadcast, .rule = broadcast_rule, .splits = "any dimension" }
#define PLAIN(name) FOLDED(name, OTHER)

// clang-format off
const osh_op osh_elementwise_ops[] = {
    FOLDED("Add", ADD), FOLDED("Sum", ADD), FOLDED("Sub", SUB), FOLDED("Mul", MUL), FOLDED("Div", DIV),
    FOLDED("Mod", MOD), FOLDED("Neg", NEG), FOLDED("Abs", ABS), FOLDED("Min", MIN), FOLDED("Max", MAX),
    FOLDED("Equal", EQUAL), FOLDED("Less", LESS), FOLDED("LessOrEqual", LESS_EQUAL),
    FOLDED("Greater", GREATER), FOLDED("GreaterOrEqual", GREATER_EQUAL), FOLDED("Not", NOT), FOLDED("And", AND),
    FOLDED("Or", OR), FOLDED("Xor", PREDICATE), FOLDED("IsNaN", PREDICATE), FOLDED("IsInf", PREDICATE),

    PLAIN("Acos"), PLAIN("Acosh"), PLAIN("Asin"), PLAIN("Asinh"), PLAIN("Atan"), PLAIN("Atanh"), PLAIN("BitShift"),
    PLAIN("BitwiseAnd"), PLAIN("BitwiseNot"), PLAIN("BitwiseOr"), PLAIN("BitwiseXor"), PLAIN("Ceil"), PLAIN("Celu"),
    PLAIN("Cos"), PLAIN("Cosh"), PLAIN("Elu"), PLAIN("Erf"), PLAIN("Exp"), PLAIN("Floor"), PLAIN("Gelu"),
    PLAIN("HardSigmoid"), PLAIN("HardSwish"), PLAIN("LeakyRelu"), PLAIN("Log"), PLAIN("Mean"), PLAIN("Mish"),
    PLAIN("Pow"), PLAIN("PRelu"), PLAIN("Reciprocal"), PLAIN("Relu"), PLAIN("Round"), PLAIN("Selu"), PLAIN("Shrink"),
    PLAIN("Sigmoid"), PLAIN("Sign"), PLAIN("Sin"), PLAIN("Sinh"), PLAIN("Softplus"), PLAIN("Softsign"), PLAIN("Sqrt"),
    PLAIN("Swish"), PLAIN("Tan"), PLAIN("Tanh"), PLAIN("ThresholdedRelu"),

    {"Where", NULL, ELEMENTWISE, WHERE, infer_broadcast, .rule = broadcast_rule, .scratch = where_scratch},
    {"Identity", NULL, ELEMENTWISE | OSH_VIEW, IDENTITY, infer_broadcast, .rule = broadcast_rule},
    {"Cast", NULL, ELEMENTWISE | OSH_CONVERTS, CAST, infer_cast, .rule = broadcast_rule},
    {"CastLike", NULL, ELEMENTWISE, CAST, infer_cast, become_cast, broadcast_rule},
    {"Clip", NULL, ELEMENTWISE, .infer = osh_infer_like_input, .rule = first_input_rule, .splits = "any dimension"},
    {"Dropout", NULL, OSH_RANDOM | OSH_NOT_FOLDED, .simplify = simplify_dropout,
     .splits = "any dimension, outside training; in training, one rank draws for all"},
    {0},
};
// clang-format on
