// Weights quantised in blocks, each with a scale and a zero point: MatMulNBits and GatherBlockQuantized.
#include "ir/ops/common.h"
#include "ir/ops/gather.h"
#include "ir/scratch.h"

enum { X, CODES, SCALES, ZERO_POINTS, GROUPS, BIAS };
enum { SMALLEST_BLOCK = 16, LARGEST_BLOCK = 1 << 20 };

static bool infer_matmul(osh_node *node) {
    const osh_value *x = osh_required(node, X);
    if (!x->rank)
        osh_reject(node, "it multiplies a scalar");
    if (osh_get_size(node, "N", -1)->facts.high < 0)
        osh_reject(node, "it has no number of columns");
    osh_result(node, x->type, x->rank, x->dims)->dims[x->rank - 1] = osh_get_size(node, "N", 0);
    return true;
}

// Sees flat or packed parameters as the [columns, blocks] that they stand for, so that a cut may fall inside a byte.
static void view_as_matrix(osh_node *node, int input, const int64_t dims[2]) {
    osh_context *cx = node->cx;
    const osh_value *stored = osh_input(node, input);
    if (!stored || !stored->weight || stored->steps || stored->rank > 2)
        return;
    int64_t bits = osh_get_int(node, "bits", 4), size;
    osh_weight view = *stored->weight;
    view.rows_in_bytes = stored->type == OSH_UINT8 && (bits == 4 || bits == 2);
    view.type = !view.rows_in_bytes ? stored->type : bits == 4 ? OSH_UINT4 : OSH_UINT2;
    view.rank = 2;
    view.dims = OSH_COPY(cx->arena, int64_t, dims, 2);
    if ((!view.rows_in_bytes && stored->rank == 2) || dims[1] > INT32_MAX ||
        __builtin_mul_overflow(dims[0], (dims[1] * osh_dtype_bits(view.type) + 7) / 8, &size) ||
        (size_t)size != view.size)
        return;
    osh_value *matrix = osh_weight_value(cx, stored->name, OSH_COPY(cx->arena, osh_weight, &view, 1));
    matrix->original = matrix;
    osh_set_input(node, input, matrix);
}

static void simplify_matmul(osh_builder *builder, osh_node *node) {
    (void)builder;
    const osh_value *codes = osh_required(node, CODES);
    if (codes->rank != 3 || !osh_is_const(codes->dims[0]) || !osh_is_const(codes->dims[1]))
        return;
    int64_t dims[] = {osh_const_value(codes->dims[0]), osh_const_value(codes->dims[1])};
    view_as_matrix(node, SCALES, dims);
    view_as_matrix(node, ZERO_POINTS, dims);
}

static void localize_matmul(osh_site *site) {
    osh_node *local = osh_site_copy(site);
    const osh_value *codes = site->inputs[CODES];
    osh_expr block_size = osh_affine(site->cx, codes->dims[2], 8 / osh_get_int(local, "bits", 4), 0);
    osh_set_size(local, "N", codes->dims[0]);
    osh_set_size(local, "block_size", block_size);
    if (site->factor->kind == OSH_REDUCTION)
        osh_set_size(local, "K", osh_mul(site->cx, codes->dims[1], block_size));
}

// Each rank takes the same stretch of every block, as a smaller block with the same scale. Heads may be narrower than
// blocks.
static osh_factor *add_within_block(osh_rule *rule, const osh_node *node, int64_t block_size, int64_t bits) {
    osh_context *cx = rule->cx;
    osh_factor *factor =
        osh_add_factor(rule, "parts of blocks", OSH_REDUCTION, osh_const(cx, block_size / SMALLEST_BLOCK));
    osh_place_within(factor, X, -1, osh_input(node, CODES)->dims[1], osh_const(cx, SMALLEST_BLOCK));
    osh_place_within(factor, CODES, 2, cx->one, osh_const(cx, SMALLEST_BLOCK * bits / 8));
    factor->demands = OSH_EVEN | OSH_CONTIGUOUS;
    if (osh_get_int(node, "accuracy_level", 0) == 4)
        factor->fixed = "it quantises its input block by block";
    return factor;
}

static bool has_static_codes(const osh_node *node, int64_t block_size, int64_t bits) {
    const osh_value *codes = osh_required(node, CODES);
    bool valid = (bits == 2 || bits == 4 || bits == 8) && block_size >= SMALLEST_BLOCK && block_size <= LARGEST_BLOCK &&
                 !(block_size & (block_size - 1));
    return valid && codes->rank == 3 && codes->dims[0] == osh_get_size(node, "N", 0) &&
           codes->dims[1]->facts.newest_symbol < 0 && osh_is(codes->dims[2], block_size * bits / 8);
}

static void matmul_rule(osh_rule *rule, const osh_node *node) {
    osh_context *cx = rule->cx;
    const osh_value *codes = osh_required(node, CODES);
    int64_t bits = osh_get_int(node, "bits", 4), block_size = osh_get_size(node, "block_size", 0)->facts.high;
    if (!has_static_codes(node, block_size, bits)) {
        rule->limit = "its weights are not in a form that is known";
        return;
    }
    osh_parallel_except(rule, 1U << (osh_input(node, X)->rank - 1));
    OSH_EACH (rows, rule->factors)
        (*rows)->name = "rows";
    osh_factor *columns = osh_dim_factor(rule, "columns", OSH_PARALLEL, CODES, 0);
    osh_place_at(columns, OSH_OUT(0), -1);
    osh_place_at(columns, BIAS, 0);
    osh_factor *blocks = osh_dim_factor(rule, "blocks", OSH_REDUCTION, CODES, 1);
    osh_place_within(blocks, X, -1, cx->one, osh_const(cx, block_size));
    osh_factor *within = add_within_block(rule, node, block_size, bits);
    blocks->added_once = within->added_once = 1 << BIAS;
    for (int input = SCALES; input <= ZERO_POINTS; input++) {
        const osh_value *parameter = osh_input(node, input);
        osh_place_at(columns, input, 0);
        osh_place_at(blocks, input, 1);
        if (parameter &&
            (parameter->rank != 2 || parameter->dims[0] != codes->dims[0] || parameter->dims[1] != codes->dims[1]))
            columns->fixed = blocks->fixed = "its scales or zero points are packed, and known only at run time";
    }
    if (osh_get_size(node, "K", 0) != osh_affine(cx, codes->dims[1], block_size, 0))
        blocks->fixed = within->fixed = "its last block is not full";
    if (osh_input(node, GROUPS))
        blocks->fixed = within->fixed = "its rows are reordered between blocks";
}

static double matmul_work(osh_valuation *at, const osh_node *node) {
    return 2 * osh_typical_elements(at, osh_output(node, 0)) * osh_evaluate(at, osh_get_size(node, "K", 0));
}

enum { TABLE, INDICES };

// How many codes each element of the table holds along its last dimension.
static int64_t codes_per_element(const osh_node *node) {
    int64_t bits = osh_get_int(node, "bits", 4);
    return osh_required(node, TABLE)->type == OSH_UINT8 && (bits == 2 || bits == 4) ? 8 / bits : 1;
}

static int table_axis(const osh_node *node, const char *name, int64_t otherwise) {
    return osh_checked_axis(node, osh_get_int(node, name, otherwise), osh_required(node, TABLE)->rank);
}

static bool infer_gather(osh_node *node) {
    osh_value *result = osh_infer_lookup(node, table_axis(node, "gather_axis", 0), osh_required(node, SCALES)->type);
    if (result->rank)
        result->dims[result->rank - 1] =
            osh_affine(node->cx, result->dims[result->rank - 1], codes_per_element(node), 0);
    return true;
}

// The unit is as many blocks as share a byte of zero points.
static void place_blocks(osh_factor *factor, const osh_node *node, int dim, int result_dim) {
    osh_context *cx = node->cx;
    int64_t codes = codes_per_element(node), blocks = osh_input(node, ZERO_POINTS) ? codes : 1;
    int64_t block_size = osh_get_int(node, "block_size", 128);
    osh_expr units = osh_div_exact(cx, osh_input(node, SCALES)->dims[dim], osh_const(cx, blocks));
    if (!units || block_size < SMALLEST_BLOCK || block_size > LARGEST_BLOCK) {
        factor->fixed = "its blocks are not in a form that is known";
        return;
    }
    *factor = (osh_factor){factor->rule, "blocks", OSH_PARALLEL, units};
    osh_place_within(factor, TABLE, dim, cx->one, osh_const(cx, blocks * block_size / codes));
    osh_place_within(factor, SCALES, dim, cx->one, osh_const(cx, blocks));
    osh_place_at(factor, ZERO_POINTS, dim);
    osh_place_within(factor, OSH_OUT(0), result_dim, cx->one, osh_const(cx, blocks * block_size));
}

static void gather_rule(osh_rule *rule, const osh_node *node) {
    int rank = osh_input(node, TABLE)->rank;
    int looked_up = table_axis(node, "gather_axis", 0), blocked = table_axis(node, "quantize_axis", 1);
    if (osh_required(node, SCALES)->rank != rank)
        osh_reject(node, "its table and its scales differ in rank");
    // Versions of ONNX Runtime differ on where a row of zero points starts after one that ends inside a byte.
    bool ragged = osh_input(node, ZERO_POINTS) && !osh_div_exact(rule->cx, osh_input(node, SCALES)->dims[blocked],
                                                                 osh_const(rule->cx, codes_per_element(node)));
    osh_add_gather_factors(rule, looked_up)->localize = osh_localize_lookup;
    OSH_EACH (at, rule->factors) {
        osh_factor *factor = *at;
        if (!osh_find_place(factor, TABLE))
            continue;
        if (ragged) {
            factor->fixed = "a row of its zero points ends inside a byte";
        } else if (factor->tag != blocked) {
            osh_place_at(factor, SCALES, factor->tag);
            osh_place_at(factor, ZERO_POINTS, factor->tag);
        } else if (blocked == looked_up) {
            factor->fixed = "its blocks lie along the looked-up dimension";
        } else {
            place_blocks(factor, node, blocked, osh_find_place(factor, OSH_OUT(0))->dim);
        }
    }
}

// Unless a kernel reads the codes as they are, the whole matrix is dequantised on every call.
static void matmul_scratch(osh_scratch *scratch) {
    enum { IN_8_BITS = 4, LARGEST_PACKED_BLOCK = 256 };
    const osh_node *node = scratch->node;
    const osh_value *zero_points = osh_input(node, ZERO_POINTS), *x = osh_required(node, X);
    int64_t bits = osh_get_int(node, "bits", 4);
    if (node->cx->provider != OSH_PROVIDER_CPU) { // a device reads the codes as they are for a single row only
        if (osh_local_elements(scratch, X, 0) > osh_local_size(scratch, X, x->rank - 1))
            osh_take(scratch, osh_local_elements(scratch, CODES, 0) * 8 / (double)OSH_MAX(bits, 1) *
                                  osh_element_bytes(scratch, X));
        return;
    }
    bool rounds = osh_get_int(node, "accuracy_level", 0) == IN_8_BITS;
    bool is_packed = (bits == 4 || (bits == 8 && rounds)) && !osh_input(node, GROUPS) &&
                     !(zero_points && osh_dtype_is_float(zero_points->type)) &&
                     osh_evaluate(scratch->at, osh_get_size(node, "block_size", 0)) <= LARGEST_PACKED_BLOCK;
    if (!is_packed)
        osh_take(scratch, osh_local_elements(scratch, CODES, 0) * 8 / (double)OSH_MAX(bits, 1) * sizeof(float));
    else if (rounds)
        osh_take(scratch, osh_local_elements(scratch, X, 0));
    for (int operand = OSH_OUT(0); x->type == OSH_FLOAT16 && operand <= X; operand++)
        osh_take(scratch, osh_local_elements(scratch, operand, 0) * sizeof(float));
}

const osh_op osh_block_quantized_ops[] = {
    {"MatMulNBits", OSH_MICROSOFT, OSH_TAKES_EMPTY | OSH_DEVICE_SCRATCH, 0, infer_matmul, simplify_matmul, matmul_rule,
     localize_matmul, matmul_work, 1 << CODES,
     .splits = "rows, columns; blocks, or parts of blocks, which leave a partial sum", .scratch = matmul_scratch},
    {"GatherBlockQuantized", OSH_MICROSOFT, OSH_READS_SOME, 0, infer_gather, NULL, gather_rule,
     .weight_inputs = 1 << TABLE,
     .splits = "the indices, table columns by block; table rows, which leave a partial sum"},
    {0},
};
