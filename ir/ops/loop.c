// Loop and Scan. Their counts and conditions are whole, so every rank makes the same trips.
#include "ir/clone.h"
#include "ir/extent.h"
#include "ir/infer.h"
#include "ir/ops/control.h"
#include "ir/scratch.h"

#include <string.h>

enum { LOOP, SCAN };
// A body is inferred again each time a guess fails, so guessing stops after a few tries and in deep nests.
enum { MOST_GUESSES = 3, DEEPEST_GUESSED = 3 };

// Where the values that are carried from trip to trip stand in the lists.
typedef struct places {
    int carried, scanned;
    int first_input;       // of the node and of the body
    int first_body_output; // the node's start at 0
} places;

// Scan had a batch and sequence lengths in opset 8. A model that uses it stays whole.
static bool is_batched_scan(const osh_node *node) {
    return node->op->variant == SCAN && node->cx->opset < 9;
}

static places find_places(const osh_node *node) {
    const osh_graph *body = osh_body(node, "body");
    bool is_loop = node->op->variant == LOOP;
    int64_t scanned = is_loop ? 0 : osh_get_int(node, "num_scan_inputs", 0);
    int64_t carried = body->inputs.count - (is_loop ? 2 : OSH_MIN(OSH_MAX(scanned, 0), INT32_MAX));
    if (carried < 0 || scanned < !is_loop || body->inputs.count != node->inputs.count ||
        node->outputs.count < carried || node->outputs.count + is_loop != body->outputs.count)
        osh_reject(node, "its inputs and outputs do not match its body's");
    return (places){(int)carried, (int)scanned, is_loop ? 2 : 0, is_loop};
}

static int nesting(const osh_graph *graph) {
    int deepest = 0;
    OSH_EACH (node, graph->nodes) {
        OSH_EACH (attr, (*node)->attrs) {
            int depth = attr->kind == OSH_ATTR_GRAPH ? 1 + nesting(attr->graph) : 0;
            deepest = OSH_MAX(deepest, depth);
        }
    }
    return deepest;
}

static int scan_axis(const osh_node *node, const char *attr, int index, int rank) {
    return osh_checked_axis(node, osh_get_int_at(node, attr, index, 0), rank);
}

void osh_copy_foreign_type(osh_context *cx, osh_value *from, osh_value *to) {
    osh_node *copy = osh_node_new(cx, "", "Identity");
    osh_add_input(copy, from);
    OSH_PUSH(cx->arena, &copy->outputs, to);
    cx->infer_foreign(copy, cx->loader);
}

// Types the body's inputs from the node's.
static void guess_inputs(const osh_node *node, const places *at, const osh_graph *body) {
    for (int i = 0; i < at->first_input; i++) { // the trip's number and condition
        osh_value *input = body->inputs.items[i];
        osh_set_type(node->cx, input, i ? OSH_BOOL : OSH_INT64, input->rank > 0, &node->cx->one);
    }
    for (int i = at->first_input; i < body->inputs.count; i++) {
        const osh_value *given = osh_required(node, i);
        osh_value *input = body->inputs.items[i];
        if (!osh_is_tensor(given) && input->type == OSH_UNTYPED)
            osh_copy_foreign_type(node->cx, osh_input(node, i), input);
        if (!osh_is_tensor(given))
            continue;
        int scanned = i - at->first_input - at->carried;
        int axis = scanned < 0 ? given->rank : scan_axis(node, "scan_input_axes", scanned, given->rank);
        osh_set_type(node->cx, input, given->type, given->rank - (scanned >= 0), NULL);
        for (int dim = 0; dim < input->rank; dim++)
            input->dims[dim] = given->dims[dim + (dim >= axis)];
    }
}

// Forgets what a trip does not keep. Returns whether there was any.
static bool weaken(osh_value *guess, const osh_value *next) {
    bool changed = guess->rank >= 0 && guess->rank != next->rank;
    guess->rank = changed ? -1 : guess->rank;
    for (int dim = 0; dim < guess->rank; dim++) {
        if (guess->dims[dim] && guess->dims[dim] != next->dims[dim]) {
            guess->dims[dim] = NULL;
            changed = true;
        }
    }
    return changed;
}

// Leaves in the inputs of `body` the shapes that hold on every trip, and returns a copy inferred with them.
static osh_graph *infer_body(const osh_node *node, const places *at, osh_graph *body) {
    guess_inputs(node, at, body);
    for (int tries = nesting(body) > DEEPEST_GUESSED ? MOST_GUESSES : 0;; tries++) {
        for (int i = 0; tries == MOST_GUESSES && i < at->carried; i++)
            body->inputs.items[at->first_input + i]->rank = -1;
        osh_graph *trial = osh_graph_clone(node->cx, body);
        osh_infer_graph(node->cx, trial, true);
        bool changed = false;
        for (int i = 0; i < at->carried; i++)
            changed |= weaken(body->inputs.items[at->first_input + i], trial->outputs.items[at->first_body_output + i]);
        if (!changed)
            return trial;
    }
}

static bool is_absent_or_positive(const osh_value *value) {
    return !value || (value->contents && osh_contents_count(value) == 1 && value->contents[0]->facts.low > 0);
}

// After no trips, ONNX Runtime gives every dynamic dimension of what a Loop stacks the size 0.
static void infer_stacked(const osh_node *node, const places *at, int index, const osh_value *each, int first_symbol) {
    osh_value *output = osh_output(node, index);
    const osh_value *scanned = at->scanned ? osh_input(node, at->carried) : NULL;
    int axis = scan_axis(node, "scan_output_axes", index - at->carried, each->rank + 1);
    osh_set_type(node->cx, output, each->type, each->rank + 1, NULL);
    bool runs = scanned || (is_absent_or_positive(osh_input(node, 0)) && is_absent_or_positive(osh_input(node, 1)));
    for (int dim = 0; dim < each->rank; dim++)
        if (runs || osh_is_const(each->dims[dim]))
            output->dims[dim + (dim >= axis)] = osh_size_outside(each->dims[dim], first_symbol);
    if (osh_is_tensor(scanned))
        output->dims[axis] = scanned->dims[scan_axis(node, "scan_input_axes", 0, scanned->rank)];
}

static bool infer_loop(osh_node *node) {
    osh_context *cx = node->cx;
    if (is_batched_scan(node)) {
        osh_infer_graph(cx, osh_body(node, "body"), true);
        return false;
    }
    places at = find_places(node);
    int first_symbol = cx->symbols.count;
    osh_graph *guesses = osh_body(node, "body"), *body = infer_body(node, &at, guesses);
    osh_set_attr(node, (osh_attr){"body", OSH_ATTR_GRAPH, .graph = body});
    cx->infer_foreign(node, cx->loader);
    for (int i = 0; i < node->outputs.count; i++) {
        osh_value *output = osh_output(node, i);
        const osh_value *known =
            i < at.carried ? guesses->inputs.items[at.first_input + i] : body->outputs.items[at.first_body_output + i];
        if (output && !osh_is_tensor(known))
            osh_set_type(cx, output, output->type, -1, NULL);
        else if (output && i < at.carried)
            osh_set_type(cx, output, known->type, known->rank, known->dims);
        else if (output)
            infer_stacked(node, &at, i, known, first_symbol);
    }
    return true;
}

static void loop_flows(osh_node *node, osh_flows *flows) {
    if (is_batched_scan(node))
        return;
    places at = find_places(node);
    osh_graph *body = osh_body(node, "body");
    for (int i = 0; i < at.carried; i++) {
        osh_value *inside = body->inputs.items[at.first_input + i];
        if (!osh_is_tensor(osh_input(node, at.first_input + i))) // it arrives whole, whatever the body declares
            continue;
        osh_add_flow(node, flows, (osh_flow){&node->inputs.items[at.first_input + i], inside, 0, osh_output(node, i)});
        osh_add_flow(node, flows, (osh_flow){&body->outputs.items[at.first_body_output + i], inside});
    }
    for (int i = 0; i < at.scanned; i++)
        if (!osh_get_int_at(node, "scan_input_axes", i, 0))
            osh_add_flow(node, flows,
                         (osh_flow){&node->inputs.items[at.carried + i], body->inputs.items[at.carried + i], -1});
    for (int i = at.carried; i < node->outputs.count; i++)
        if (!osh_get_int_at(node, "scan_output_axes", i - at.carried, 0))
            osh_add_flow(node, flows,
                         (osh_flow){&body->outputs.items[at.first_body_output + i], osh_output(node, i), 1});
}

static void insert(osh_arena *arena, osh_values *values, int index, osh_value *value) {
    OSH_PUSH(arena, values, value);
    memmove((void *)(values->items + index + 1), (void *)(values->items + index),
            (size_t)(values->count - 1 - index) * sizeof(osh_value *));
    values->items[index] = value;
}

static osh_value *carry_through_loop(osh_node *node, osh_value *value, osh_threader thread, void *data) {
    osh_arena *arena = node->cx->arena;
    places at = find_places(node);
    osh_graph *body = osh_body(node, "body");
    osh_value *inside = osh_value_like(node->cx, value), *after = osh_value_like(node->cx, value);
    after->producer = node;
    insert(arena, &node->inputs, at.first_input + at.carried, value);
    insert(arena, &body->inputs, at.first_input + at.carried, inside);
    insert(arena, &body->outputs, at.first_body_output + at.carried, thread(body, inside, data));
    insert(arena, &node->outputs, at.carried, after);
    return after;
}

// -1 for a count that depends on data, or is so large that it only stands for "until the condition fails".
static double most_trips(osh_valuation *at, const osh_node *node) {
    const double endless = 1e6;
    if (is_batched_scan(node))
        return -1;
    places where = find_places(node);
    const osh_value *given = osh_input(node, where.scanned ? where.carried : 0);
    if (where.scanned && osh_is_tensor(given))
        return osh_evaluate(at, given->dims[scan_axis(node, "scan_input_axes", 0, given->rank)]);
    double trips =
        given && given->contents && osh_contents_count(given) == 1 ? osh_evaluate(at, given->contents[0]) : endless;
    return trips < endless ? OSH_MAX(trips, 0) : -1;
}

static double count_trips(osh_valuation *at, const osh_node *node) {
    double trips = most_trips(at, node);
    return trips < 0 ? 1 : trips;
}

// After `trips` trips that each add as much as the first.
static osh_extent grown(osh_extent start, osh_extent next, double trips) {
    bool is_tensor = start.members == 1 && next.members == 1 && start.rank == next.rank;
    next.members = start.members + trips * (next.members - start.members);
    next.elements = start.elements + trips * (next.elements - start.elements);
    for (int dim = 0; is_tensor && dim < next.rank; dim++)
        next.dims[dim] = start.dims[dim] + trips * OSH_MAX(next.dims[dim] - start.dims[dim], 0);
    return is_tensor ? osh_shaped(next) : next;
}

// A sequence's members are counted once, in the node's output.
static void expect_carried(osh_sizer *sizer, osh_value *input, osh_extent extent) {
    extent.shared = input->type == OSH_UNTYPED ? extent.elements : 0;
    osh_expect(sizer, input, extent);
}

// Gives each carried input that the first trip enlarges its size before the last trip. With `last`, the outputs from
// those sizes, it takes back the growth of one that levels off. Returns whether the body must be gone through again.
static bool expect_growth(osh_sizer *sizer, const osh_node *node, double trips, const osh_extent *first,
                          const osh_extent *last) {
    places at = find_places(node);
    bool changed = false;
    for (int i = 0; i < at.carried; i++) {
        osh_extent start = osh_extent_of(sizer, osh_input(node, at.first_input + i));
        osh_extent steady = grown(start, first[i], OSH_MAX(trips - 1, 0));
        if (first[i].elements <= start.elements || (last && last[i].elements >= steady.elements))
            continue;
        expect_carried(sizer, osh_body(node, "body")->inputs.items[at.first_input + i], last ? last[i] : steady);
        changed = true;
    }
    return changed;
}

// Whether a carried value's size after the last trip is to be trusted. It is not if later trips add more than the
// first.
static bool is_foreseen(osh_extent start, osh_extent first, osh_extent last, double trips, bool are_trips_known) {
    const double rounding = 1.001;
    if (first.elements <= start.elements)
        return last.elements <= start.elements;
    return last.elements <= rounding * grown(start, first, OSH_MAX(trips, 1)).elements && are_trips_known;
}

// The body is left with the sizes of its last trip.
static void expect_loop(osh_sizer *sizer, const osh_node *node) {
    if (is_batched_scan(node))
        return;
    places at = find_places(node);
    const osh_graph *body = osh_body(node, "body");
    double most = most_trips(&sizer->at, node), trips = most < 0 ? OSH_UNKNOWN_SIZE : most;
    for (int i = at.first_input; i < at.first_input + at.carried; i++)
        expect_carried(sizer, body->inputs.items[i], osh_extent_of(sizer, osh_input(node, i)));
    const osh_extent *first = osh_expect_body(sizer, body, true) + at.first_body_output, *last = first;
    bool grows = expect_growth(sizer, node, trips, first, NULL), is_too_deep = grows && sizer->loops > DEEPEST_GUESSED;
    if (grows && !is_too_deep) {
        last = osh_expect_body(sizer, body, true) + at.first_body_output;
        if (expect_growth(sizer, node, trips, first, last))
            last = osh_expect_body(sizer, body, true) + at.first_body_output;
    }
    for (int i = 0; i < node->outputs.count; i++) {
        osh_value *output = osh_output(node, i);
        if (!output)
            continue;
        bool stacks = i >= at.carried, is_known = most >= 0 && !is_too_deep;
        int axis = stacks && output->rank > 0 ? scan_axis(node, "scan_output_axes", i - at.carried, output->rank) : 0;
        osh_expect(sizer, output, stacks ? osh_stacked(last[i], axis, trips) : last[i]);
        output->is_expected &= stacks ? is_known
                                      : is_foreseen(osh_extent_of(sizer, osh_input(node, at.first_input + i)), first[i],
                                                    last[i], trips, is_known);
    }
}

// Loop keeps each trip's results apart, and joins them at the end.
static void loop_scratch(osh_scratch *scratch) {
    for (int i = find_places(scratch->node).carried; i < scratch->node->outputs.count; i++)
        osh_take(scratch, osh_local_bytes(scratch, OSH_OUT(i)));
}

const osh_op osh_loop_ops[] = {
    {"Loop", NULL, OSH_TAKES_EMPTY | OSH_NOT_FOLDED, LOOP, infer_loop, .flows = loop_flows, .carry = carry_through_loop,
     .trips = count_trips, .splits = "whatever its body can; what it carries, scans and stacks may stay split",
     .scratch = loop_scratch, .expect = expect_loop},
    {"Scan", NULL, OSH_TAKES_EMPTY | OSH_NOT_FOLDED, SCAN, infer_loop, .flows = loop_flows, .carry = carry_through_loop,
     .trips = count_trips, .expect = expect_loop},
    {0},
};
