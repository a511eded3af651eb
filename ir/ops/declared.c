#include "ir/ops/declared.h"

#include "ir/ops/common.h"
#include "ir/ops/wide_sums.h"
#include "support/text.h"

#include <string.h>

// A label is a letter's code, or below OSH_MAX_RANK a dimension of the ellipsis. A set of labels is a string.
enum { LABELS = 128 };
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define ELLIPSIS "..."

// An operand's dimensions, each one or more letters, or the ellipsis.
typedef struct term {
    OSH_LIST(const char *) groups;
    const char *text;
} term;
typedef OSH_LIST(term) terms;

struct osh_declaration {
    osh_custom_rule rule;
    terms inputs, outputs;
    const char *attributes[LABELS];
};

typedef struct declared_op {
    osh_op rows[2];
    OSH_LIST(const osh_declaration *) declarations;
} declared_op;

static _Noreturn void refuse(osh_arena *arena, const osh_custom_rule *rule, const char *reason) {
    osh_fail(arena, "the rule for %s, '%s': %s", rule->op_type, rule->signature, reason);
}

static term parse_term(osh_arena *arena, const osh_custom_rule *rule, const char *text) {
    term parsed = {.text = text};
    for (const char *at = text; *at;) {
        bool is_group = *at == '(', is_ellipsis = at == strstr(text, ELLIPSIS);
        size_t length = is_ellipsis ? strlen(ELLIPSIS) : is_group ? strspn(at + 1, LETTERS) : strspn(at, LETTERS) > 0;
        if (!length || (is_group && at[1 + length] != ')'))
            refuse(arena, rule, osh_format(arena, "expected a letter, letters in brackets or one ... at '%s'", at));
        if (!is_ellipsis && memchr(text, at[is_group], (size_t)(at - text)))
            refuse(arena, rule, "a letter occurs twice in one operand");
        for (size_t i = 2; is_group && i <= length; i++)
            if (memchr(text, at[i], (size_t)(at - text) + i))
                refuse(arena, rule, "a letter occurs twice in one operand");
        OSH_PUSH(arena, &parsed.groups, osh_format(arena, "%.*s", (int)length, at + is_group));
        at += length + (is_group ? 2 : 0);
    }
    return parsed;
}

static terms parse_terms(osh_arena *arena, const osh_custom_rule *rule, char *text) {
    terms parsed = {0};
    while (text)
        OSH_PUSH(arena, &parsed, parse_term(arena, rule, strsep(&text, ",")));
    return parsed;
}

static int count_terms_with(const terms *list, char letter) {
    int count = 0;
    OSH_EACH (each, *list)
        count += strchr(each->text, letter) != NULL;
    return count;
}

static char *without_spaces(osh_arena *arena, const char *text) {
    char *copy = osh_format(arena, "%s", text ? text : ""), *end = copy;
    for (const char *at = copy; *at; at++)
        if (*at != ' ')
            *end++ = *at;
    *end = '\0';
    return copy;
}

static void check_letters(osh_arena *arena, const osh_declaration *declared) {
    const osh_custom_rule *rule = &declared->rule;
    for (const char *letter = rule->parallel; *letter; letter++)
        if (!strchr(LETTERS ".", *letter) || !count_terms_with(&declared->inputs, *letter) ||
            count_terms_with(&declared->outputs, *letter) < declared->outputs.count)
            refuse(arena, rule, osh_format(arena, "the parallel '%c' must be in an input and every output", *letter));
    for (const char *letter = rule->summed; *letter; letter++) {
        if (!strchr(LETTERS, *letter) || !count_terms_with(&declared->inputs, *letter) ||
            count_terms_with(&declared->outputs, *letter))
            refuse(arena, rule, osh_format(arena, "the summed '%c' must be in an input and in no output", *letter));
        for (int i = 0; i < OSH_MIN(declared->inputs.count, 32); i++)
            if (rule->biases >> i & 1 && strchr(declared->inputs.items[i].text, *letter))
                refuse(arena, rule, osh_format(arena, "the bias, input %d, has the summed '%c'", i, *letter));
    }
}

osh_declaration *osh_parse_declaration(osh_arena *arena, const osh_custom_rule *rule) {
    osh_declaration *declared = OSH_NEW(arena, osh_declaration, 1);
    char *inputs = without_spaces(arena, rule->signature), *arrow = strstr(inputs, "->");
    if (!arrow)
        refuse(arena, rule, "expected -> between the inputs and the outputs");
    *arrow = '\0';
    declared->inputs = parse_terms(arena, rule, inputs);
    declared->outputs = parse_terms(arena, rule, arrow + 2);
    declared->rule = (osh_custom_rule){osh_format(arena, "%s", rule->domain),
                                       osh_format(arena, "%s", rule->op_type),
                                       osh_format(arena, "%s", rule->signature),
                                       without_spaces(arena, rule->parallel),
                                       without_spaces(arena, rule->summed),
                                       rule->biases,
                                       .applies = rule->applies};
    if (rule->output_types)
        declared->rule.output_types = OSH_COPY(arena, int32_t, rule->output_types, declared->outputs.count);
    for (int i = 0; rule->output_types && i < declared->outputs.count; i++)
        if (rule->output_types[i] < 0 || rule->output_types[i] >= OSH_DTYPE_COUNT)
            refuse(arena, rule, "an output type is not one of ONNX's");
    for (char *rest = without_spaces(arena, rule->size_attributes); rest && *rest;) {
        const char *entry = strsep(&rest, ",");
        if (strspn(entry, LETTERS) != 1 || entry[1] != '=' || !entry[2] || !strchr(rule->signature, *entry))
            refuse(arena, rule, osh_format(arena, "expected LETTER=ATTRIBUTE, not '%s'", entry));
        declared->attributes[(int)*entry] = entry + 2;
    }
    check_letters(arena, declared);
    return declared;
}

// A declaration, matched with a node.
typedef struct binding {
    const osh_node *node;
    const osh_declaration *declared;
    int ellipsis_rank;
    osh_expr sizes[LABELS];
    bool doubtful[LABELS]; // two of its sizes are not known to be equal
} binding;

typedef struct dimension {
    int count;
    int labels[sizeof LETTERS];
} dimension;

static const term *term_of(const binding *bound, int operand) {
    return operand < 0 ? &bound->declared->outputs.items[OSH_OUT(operand)] : &bound->declared->inputs.items[operand];
}

static int rank_of(const binding *bound, int operand) {
    const term *own = term_of(bound, operand);
    return own->groups.count + (strstr(own->text, ELLIPSIS) ? bound->ellipsis_rank - 1 : 0);
}

static dimension dimension_of(const binding *bound, int operand, int dim) {
    dimension found = {0};
    OSH_EACH (group, term_of(bound, operand)->groups) {
        int span = **group == '.' ? bound->ellipsis_rank : 1;
        if (dim < span && **group == '.')
            return (dimension){1, {dim}};
        for (; dim < span && (*group)[found.count]; found.count++)
            found.labels[found.count] = (unsigned char)(*group)[found.count];
        if (dim < span)
            break;
        dim -= span;
    }
    return found;
}

// NULL if one of the sizes is unknown.
static osh_expr product_between(const binding *bound, const dimension *dim, int first, int end) {
    osh_expr product = bound->node->cx->one;
    for (int i = first; product && i < end; i++)
        product = bound->sizes[dim->labels[i]] ? osh_mul(bound->node->cx, product, bound->sizes[dim->labels[i]]) : NULL;
    return product;
}

// Learns the one size that a dimension leaves open. False if the dimension contradicts the sizes known so far.
static bool learn(binding *bound, const dimension *dim, osh_expr size, bool *learnt) {
    osh_context *cx = bound->node->cx;
    osh_expr all = product_between(bound, dim, 0, dim->count);
    for (int i = 0; i < dim->count; i++) {
        int label = dim->labels[i];
        osh_expr outer = product_between(bound, dim, 0, i), grain = product_between(bound, dim, i + 1, dim->count);
        bound->doubtful[label] |= all && all != size;
        if (!all && outer && grain) {
            osh_expr others = osh_mul(cx, outer, grain);
            bound->sizes[label] = others == cx->zero ? NULL : osh_div_exact(cx, size, others);
            *learnt |= bound->sizes[label] != NULL;
        }
    }
    return !all || all == size || !osh_is_const(all) || !osh_is_const(size);
}

static bool fits_ranks(binding *bound) {
    const osh_node *node = bound->node;
    if (node->inputs.count > bound->declared->inputs.count || node->outputs.count > bound->declared->outputs.count)
        return false;
    for (int i = 0; i < node->inputs.count; i++)
        if (osh_input(node, i) && strstr(term_of(bound, i)->text, ELLIPSIS))
            bound->ellipsis_rank = OSH_MAX(osh_input(node, i)->rank - term_of(bound, i)->groups.count + 1, 0);
    for (int operand = -node->outputs.count; operand < node->inputs.count; operand++) {
        int rank = rank_of(bound, operand);
        if (rank > OSH_MAX_RANK || (operand >= 0 && osh_input(node, operand) && osh_input(node, operand)->rank != rank))
            return false;
    }
    return true;
}

static bool fits(binding *bound) {
    const osh_node *node = bound->node;
    if (!osh_input(node, 0) || !fits_ranks(bound))
        return false;
    for (int label = 0; label < LABELS; label++) {
        const char *name = bound->declared->attributes[label];
        osh_expr size = name ? osh_get_size(node, name, -1) : NULL;
        bound->sizes[label] = size && size->facts.high >= 0 ? size : NULL;
    }
    for (bool learnt = true; learnt;) {
        learnt = false;
        for (int i = 0; i < node->inputs.count; i++) {
            for (int dim = 0; osh_input(node, i) && dim < osh_input(node, i)->rank; dim++) {
                dimension labels = dimension_of(bound, i, dim);
                if (!learn(bound, &labels, osh_input(node, i)->dims[dim], &learnt))
                    return false;
            }
        }
    }
    return true;
}

static bool bind(const osh_node *node, binding *bound) {
    OSH_EACH (declared, ((const declared_op *)node->op)->declarations) {
        *bound = (binding){node, *declared};
        if ((!(*declared)->rule.applies || (*declared)->rule.applies(node)) && fits(bound))
            return true;
    }
    return false;
}

static bool infer_declared(osh_node *node) {
    binding bound;
    if (!bind(node, &bound))
        return false;
    for (int label = 0; label < LABELS; label++)
        bound.sizes[label] = bound.doubtful[label] ? NULL : bound.sizes[label];
    for (int i = 0; i < node->outputs.count; i++) {
        osh_value *output = osh_output(node, i);
        if (!output)
            continue;
        const int32_t *types = bound.declared->rule.output_types;
        osh_dtype type = types && types[i] ? (osh_dtype)types[i] : osh_input(node, 0)->type;
        osh_set_type(node->cx, output, type, rank_of(&bound, OSH_OUT(i)), NULL);
        for (int dim = 0; dim < output->rank; dim++) {
            dimension labels = dimension_of(&bound, OSH_OUT(i), dim);
            output->dims[dim] = product_between(&bound, &labels, 0, labels.count);
        }
    }
    return true;
}

static void place_label(const binding *bound, osh_factor *factor, int operand) {
    for (int dim = 0; dim < rank_of(bound, operand); dim++) {
        dimension labels = dimension_of(bound, operand, dim);
        for (int i = 0; i < labels.count; i++) {
            if (labels.labels[i] != factor->tag)
                continue;
            osh_expr outer = product_between(bound, &labels, 0, i);
            osh_expr grain = product_between(bound, &labels, i + 1, labels.count);
            if (outer && grain)
                osh_place_within(factor, operand, dim, outer, grain);
            else
                factor->fixed = "the size of a letter in its signature is unknown";
        }
    }
}

// Nothing says that a custom operator has a kernel for float32.
static bool needs_wide_sums(const osh_node *node) {
    OSH_EACH (output, node->outputs)
        if (*output && osh_partial_sum_type(node->cx, (*output)->type) != (*output)->type)
            return true;
    return false;
}

static void declared_rule(osh_rule *rule, const osh_node *node) {
    binding bound;
    if (!bind(node, &bound)) {
        rule->limit = "the node fits none of its plugin's rules";
        return;
    }
    const osh_custom_rule *given = &bound.declared->rule;
    for (int label = 0; label < LABELS; label++) {
        int letter = label < OSH_MAX_RANK ? '.' : label;
        bool is_summed = strchr(given->summed, letter);
        if (!bound.sizes[label] || !(is_summed || strchr(given->parallel, letter)))
            continue;
        const char *name = letter == '.' ? ELLIPSIS : osh_format(node->cx->lasting, "%c", letter);
        osh_factor *factor = osh_add_factor(rule, name, is_summed ? OSH_REDUCTION : OSH_PARALLEL, bound.sizes[label]);
        factor->tag = label;
        factor->added_once = given->biases;
        for (int operand = -node->outputs.count; operand < node->inputs.count; operand++)
            place_label(&bound, factor, operand);
        if (is_summed && needs_wide_sums(node))
            factor->fixed = "its parts would be rounded to half precision, which --half-sums allows";
        if (bound.doubtful[label])
            factor->fixed = "the sizes of its operands are not known to agree";
    }
}

static void localize_declared(osh_site *site) {
    binding bound;
    osh_node *local = osh_site_copy(site);
    const char *name = bind(site->node, &bound) ? bound.declared->attributes[site->factor->tag] : NULL;
    if (name && osh_get_size(site->node, name, -1) == site->factor->size)
        osh_set_size(local, name, site->cut->local_size);
}

// A multiplication and an addition for each combination of the letters, as in a matrix product.
static double declared_work(osh_valuation *at, const osh_node *node) {
    binding bound;
    double work = bind(node, &bound) ? 2 : 0;
    for (int label = 0; label < LABELS; label++)
        work *= bound.sizes[label] ? osh_evaluate(at, bound.sizes[label]) : 1;
    return work;
}

void osh_register_declaration(osh_context *cx, const osh_declaration *declaration) {
    const osh_custom_rule *rule = &declaration->rule;
    const osh_op *known = osh_find_op(cx, rule->domain, rule->op_type);
    if (*known->name && known->rule != declared_rule)
        refuse(cx->arena, rule, "the operator is built in");
    declared_op *op = *known->name ? (declared_op *)known : OSH_NEW(cx->lasting, declared_op, 1);
    op->rows[0] = (osh_op){rule->op_type,
                           rule->domain,
                           .infer = infer_declared,
                           .rule = declared_rule,
                           .localize = localize_declared,
                           .work = declared_work,
                           .weight_inputs = ~rule->biases};
    OSH_PUSH(cx->lasting, &op->declarations, declaration);
    osh_register_ops(cx, op->rows);
}
