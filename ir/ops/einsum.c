// Einsum.
#include "ir/ops/einsum.h"

#include "ir/ops/common.h"
#include "ir/scratch.h"
#include "support/text.h"

#include <string.h>

// A label is a letter's code, or below OSH_MAX_RANK a dimension of the ellipsis, counted from its end.
enum { LABELS = 128, MOST_OPERANDS = 16 };

typedef struct term {
    int rank;
    int labels[OSH_MAX_RANK];
} term;

typedef struct equation {
    term inputs[MOST_OPERANDS], output;
    osh_expr sizes[LABELS]; // NULL for a label that does not occur
    int uses[LABELS];
    int ellipsis_rank;
} equation;

static bool is_letter(int c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

static bool add_label(term *to, int label) {
    if (to->rank == OSH_MAX_RANK)
        return false;
    to->labels[to->rank++] = label;
    return true;
}

static bool read_term(const char *text, size_t length, int ellipsis_rank, term *result) {
    for (size_t i = 0; i < length; i++) {
        if (!strncmp(text + i, "...", 3)) {
            for (int label = ellipsis_rank - 1; label >= 0; label--)
                if (!add_label(result, label))
                    return false;
            i += 2;
        } else if (text[i] != ' ' && !(is_letter(text[i]) && add_label(result, text[i]))) {
            return false;
        }
    }
    return true;
}

static bool read_input(const osh_value *x, const char *text, size_t length, equation *parsed, term *result,
                       osh_context *cx) {
    int ellipsis_rank = x->rank;
    for (size_t i = 0; i < length && ellipsis_rank >= 0; i++)
        ellipsis_rank -= is_letter(text[i]);
    if (!read_term(text, length, ellipsis_rank, result) || result->rank != x->rank)
        return false;
    parsed->ellipsis_rank = OSH_MAX(parsed->ellipsis_rank, ellipsis_rank);
    for (int dim = 0; dim < x->rank; dim++) { // ONNX Runtime stretches a 1 under any label
        int label = result->labels[dim];
        parsed->sizes[label] =
            parsed->uses[label]++ ? osh_broadcast(cx, parsed->sizes[label], x->dims[dim]) : x->dims[dim];
    }
    return true;
}

// The ellipsis, then the letters that occur once, in order. Runtimes disagree on whether capitals come first.
static bool imply_output(equation *parsed) {
    bool fits = read_term("...", 3, parsed->ellipsis_rank, &parsed->output), capitals = false, small = false;
    for (int label = 'A'; label <= 'z'; label++) {
        if (parsed->uses[label] == 1) {
            fits &= add_label(&parsed->output, label);
            *(label < 'a' ? &capitals : &small) = true;
        }
    }
    return fits && !(capitals && small);
}

static bool read_equation(const osh_node *node, equation *parsed) {
    const char *text = osh_get_string(node, "equation", "");
    *parsed = (equation){0};
    for (int i = 0; i < node->inputs.count; i++) {
        if (i == MOST_OPERANDS || (i && *text++ != ','))
            return false;
        size_t length = strcspn(text, ",-");
        if (!read_input(osh_required(node, i), text, length, parsed, &parsed->inputs[i], node->cx))
            return false;
        text += length;
    }
    if (!*text)
        return imply_output(parsed);
    if (strncmp(text, "->", 2) != 0 || !read_term(text + 2, strlen(text + 2), parsed->ellipsis_rank, &parsed->output))
        return false;
    for (int dim = 0; dim < parsed->output.rank; dim++)
        if (!parsed->uses[parsed->output.labels[dim]])
            return false;
    return true;
}

const char *const *osh_spell_out_einsum(const osh_node *node) {
    equation parsed;
    if (!read_equation(node, &parsed))
        return NULL;
    char letters[LABELS] = "";
    for (int label = 0, spare = 'z'; label < LABELS; label++) {
        letters[label] = (char)label;
        if (is_letter(label) || !parsed.uses[label])
            continue;
        while (spare && (!is_letter(spare) || parsed.uses[spare]))
            spare--;
        if (!spare)
            return NULL;
        letters[label] = (char)spare--;
    }
    char **texts = OSH_NEW(node->cx->arena, char *, node->inputs.count + 1);
    for (int i = 0; i <= node->inputs.count; i++) {
        const term *labels = i < node->inputs.count ? &parsed.inputs[i] : &parsed.output;
        texts[i] = OSH_NEW(node->cx->arena, char, labels->rank + 1);
        for (int dim = 0; dim < labels->rank; dim++)
            texts[i][dim] = letters[labels->labels[dim]];
    }
    return (const char *const *)texts;
}

static bool infer_einsum(osh_node *node) {
    equation parsed;
    bool understood = read_equation(node, &parsed);
    osh_value *result = osh_result(node, osh_required(node, 0)->type, understood ? parsed.output.rank : -1, NULL);
    for (int dim = 0; dim < result->rank; dim++)
        result->dims[dim] = parsed.sizes[parsed.output.labels[dim]];
    return true;
}

// -1 if it has none.
static int find_label(const term *labels, int label) {
    int dim = labels->rank - 1;
    while (dim >= 0 && labels->labels[dim] != label)
        dim--;
    return dim;
}

// Where ONNX Runtime both sums and transposes a lone operand, it is right for some sizes only, and a shard has others.
// So the sum keeps its own order, with the ellipsis first, and a Transpose follows.
static void transpose_apart(osh_builder *builder, osh_node *node) {
    equation parsed;
    if (node->inputs.count != 1 || !read_equation(node, &parsed))
        return;
    const char *text = osh_get_string(node, "equation", "");
    char letters[OSH_MAX_RANK + 1] = "";
    term kept = {0};
    bool sums = false, transposes = false;
    read_term("...", 3, parsed.ellipsis_rank, &kept);
    for (int dim = 0; dim < parsed.inputs[0].rank; dim++) {
        int label = parsed.inputs[0].labels[dim];
        if (find_label(&parsed.output, label) < 0)
            sums = true;
        else if (find_label(&kept, label) < 0 && add_label(&kept, label))
            letters[strlen(letters)] = (char)label;
    }
    int64_t order[OSH_MAX_RANK];
    for (int dim = 0; dim < parsed.output.rank; dim++) {
        order[dim] = find_label(&kept, parsed.output.labels[dim]);
        transposes |= order[dim] != dim;
    }
    if (!sums || !transposes || kept.rank != parsed.output.rank)
        return;
    osh_value *result = osh_output(node, 0);
    osh_node *sum = osh_node_copy(node);
    osh_set_string(sum, "equation",
                   osh_format(builder->cx->arena, "%.*s->%s%s", (int)strcspn(text, "-"), text,
                              strchr(text, '.') ? "..." : "", letters));
    *node = *OSH_DRAFT(builder, "Transpose", osh_finish(builder, sum));
    osh_set_ints(node, "perm", order, kept.rank);
    osh_add_output(node, result);
}

// ONNX's inference gives a label the size that it has first, even if that is a 1 which gets stretched, and ONNX Runtime
// then reuses buffers of the wrong size.
static void stretch_first_sizes(osh_builder *builder, osh_node *node) {
    equation parsed;
    bool seen[LABELS] = {0};
    if (!read_equation(node, &parsed))
        return;
    for (int i = 0; i < node->inputs.count; i++) {
        osh_value *x = osh_input(node, i);
        osh_expr dims[OSH_MAX_RANK];
        bool stretches = false;
        for (int dim = 0; dim < x->rank; dim++) {
            int label = parsed.inputs[i].labels[dim];
            bool misleads =
                is_letter(label) && !seen[label] && osh_is(x->dims[dim], 1) && find_label(&parsed.output, label) >= 0;
            dims[dim] = misleads ? parsed.sizes[label] : x->dims[dim];
            stretches |= dims[dim] != x->dims[dim];
        }
        for (int dim = 0; dim < x->rank; dim++)
            seen[parsed.inputs[i].labels[dim]] = true;
        if (stretches)
            osh_set_input(node, i, OSH_EMIT(builder, "Expand", x, osh_sizes(builder->cx, dims, x->rank)));
    }
}

static void simplify_einsum(osh_builder *builder, osh_node *node) {
    stretch_first_sizes(builder, node);
    transpose_apart(builder, node);
}

// Returns whether the operand has the label.
static bool place_label(osh_factor *factor, int operand, const term *labels, int label) {
    int count = 0;
    for (int dim = 0; dim < labels->rank; dim++) {
        if (labels->labels[dim] != label)
            continue;
        if (count++)
            factor->fixed = "a diagonal lies along two dimensions";
        else
            osh_place_broadcast(factor, operand, dim);
    }
    return count;
}

static bool runs_along(const osh_node *node, const equation *parsed, int input, int label) {
    for (int dim = 0; dim < parsed->inputs[input].rank; dim++)
        if (parsed->inputs[input].labels[dim] == label && !osh_is(osh_input(node, input)->dims[dim], 1))
            return true;
    return false;
}

// ONNX Runtime multiplies from the left, and sums a label as soon as it can. Only the last product's sums come last.
static bool is_summed_early(const osh_node *node, const equation *parsed, int label) {
    int last = node->inputs.count - 1;
    bool in_earlier = false;
    for (int i = 0; i < last; i++)
        in_earlier |= runs_along(node, parsed, i, label);
    return last && !osh_is(parsed->sizes[label], 1) && !(in_earlier && runs_along(node, parsed, last, label));
}

static void einsum_rule(osh_rule *rule, const osh_node *node) {
    equation parsed;
    if (!read_equation(node, &parsed))
        return;
    for (int label = 0; label < LABELS; label++) {
        if (!parsed.uses[label])
            continue;
        osh_factor *factor = osh_add_factor(rule, "kept label", OSH_PARALLEL, parsed.sizes[label]);
        if (!place_label(factor, OSH_OUT(0), &parsed.output, label)) {
            factor->name = "summed label";
            factor->kind = OSH_REDUCTION;
            if (is_summed_early(node, &parsed, label)) // parts of both signs times an infinity add up to NaN
                factor->fixed = "the sum is multiplied by another operand";
        }
        for (int i = 0; i < node->inputs.count; i++)
            place_label(factor, i, &parsed.inputs[i], label);
    }
    if (node->inputs.count == 1)
        osh_add_linear(rule, 1, OSH_SUM);
}

static double einsum_work(osh_valuation *at, const osh_node *node) {
    equation parsed;
    double work = read_equation(node, &parsed) ? node->inputs.count : 0;
    for (int label = 0; label < LABELS; label++)
        work *= parsed.uses[label] ? osh_evaluate(at, parsed.sizes[label]) : 1;
    return work;
}

// What decides the copies that ONNX Runtime makes as it multiplies from the left.
typedef struct schedule {
    int place[LABELS];               // in order of first appearance, from 1
    int first[LABELS], last[LABELS]; // the operands that have it; the output comes after all inputs
    double sizes[LABELS];
} schedule;

static schedule schedule_of(const osh_scratch *scratch, const equation *parsed) {
    schedule all = {0};
    int count = scratch->node->inputs.count, places = 0;
    for (int i = 0; i <= count; i++) {
        const term *labels = i < count ? &parsed->inputs[i] : &parsed->output;
        for (int dim = 0; dim < labels->rank; dim++) {
            int label = labels->labels[dim];
            all.first[label] = all.place[label] ? all.first[label] : i;
            all.place[label] = all.place[label] ? all.place[label] : ++places;
            all.last[label] = i;
            all.sizes[label] = OSH_MAX(all.sizes[label], i < count ? osh_local_size(scratch, i, dim) : 0);
        }
    }
    return all;
}

// An operand is transposed into the order of first appearance, and again unless it then is a batch of matrices.
static int count_transposes(const equation *parsed, const schedule *all, int input) {
    const term *labels = &parsed->inputs[input];
    int step = OSH_MAX(input, 1), roles[OSH_MAX_RANK];
    bool is_reordered = false, is_regrouped = false;
    for (int dim = 0; dim < labels->rank; dim++) {
        int label = labels->labels[dim];
        bool is_shared = input ? all->first[label] < input : find_label(&parsed->inputs[1], label) >= 0;
        roles[dim] = all->last[label] <= step ? 2 : is_shared ? 0 : input ? 3 : 1;
        for (int other = 0; other < dim; other++) {
            bool is_before = all->place[labels->labels[other]] < all->place[label];
            is_reordered |= !is_before;
            is_regrouped |= is_before ? roles[other] > roles[dim] : roles[other] < roles[dim];
        }
    }
    return is_reordered + is_regrouped;
}

// Every product is a tensor of its own, and the last is copied to the output.
static void einsum_scratch(osh_scratch *scratch) {
    equation parsed;
    if (!read_equation(scratch->node, &parsed))
        return;
    schedule all = schedule_of(scratch, &parsed);
    for (int i = 0; i < scratch->node->inputs.count; i++) {
        double product = osh_element_bytes(scratch, 0);
        for (int label = 0; label < LABELS; label++)
            product *= all.place[label] && all.first[label] <= i && i < all.last[label] ? all.sizes[label] : 1;
        osh_take(scratch, i || scratch->node->inputs.count == 1 ? product : 0);
        if (scratch->node->inputs.count > 1)
            osh_take(scratch, count_transposes(&parsed, &all, i) * osh_local_bytes(scratch, i));
    }
}

const osh_op osh_einsum_ops[] = {
    {"Einsum", NULL, OSH_DEVICE_SCRATCH, 0, infer_einsum, simplify_einsum, einsum_rule, NULL, einsum_work, ~0U,
     .splits = "any label but a diagonal's; a summed one leaves a partial sum", .scratch = einsum_scratch},
    {0},
};
