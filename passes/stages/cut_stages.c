// Places consecutive nodes on consecutive stages, and hands each live tensor from one stage to the next. What derives
// from constants or is cheap belongs to no stage: each one that needs it works it out.
#include "ir/clone.h"
#include "ir/scratch.h"
#include "passes/choices.h"
#include "passes/cost.h"
#include "passes/cut.h"
#include "passes/memory.h"
#include "passes/stages/stage_demands.h"
#include "passes/train/price_back.h"

#include <math.h>

enum { ANYWHERE = -1 };

// Positions are those of the top graph's nodes.
typedef struct lifetime {
    int born, first_read, last_read; // `born` is ANYWHERE for what needs no transfer
    bool is_read_anywhere;           // by a node that belongs to no stage
    double behind;                   // bytes of the weights or the input that a stage holds in order to read it
    osh_value *current;              // its copy on the stage being built
} lifetime;

typedef struct reading {
    const osh_value *value;
    int position;
} reading;

typedef struct stager {
    osh_cutter *cutter;
    osh_graph *graph;
    lifetime *lives;     // by id
    osh_value **binders; // by symbol
    double *seconds, *kept, *alive, *crossing;
    double batch_share; // what later data-parallel axes leave of all but the weights
    osh_stage_problem problem;
    OSH_LIST(reading) readings; // in order
    int position;
    bool is_placed; // the node being looked at must run on one stage
} stager;

static void note_read(stager *at, const osh_value *value) {
    lifetime *life = &at->lives[value->id];
    if (value->role && life->born == ANYWHERE) // a weight that training changes lives on one stage
        life->born = at->position;
    life->first_read = OSH_MIN(life->first_read, at->position);
    life->last_read = OSH_MAX(life->last_read, at->position);
    at->is_placed |= life->born != ANYWHERE;
    OSH_PUSH(at->cutter->scratch, &at->readings, (reading){value, at->position});
}

// A size that depends on data travels as the tensor that it is read from.
static void note_symbol(const osh_symbol *symbol, void *data) {
    stager *at = data;
    if (at->binders[symbol->index])
        note_read(at, at->binders[symbol->index]);
}

static void note_reads(stager *at, const osh_values *values) {
    OSH_EACH (value, *values) {
        if (!*value)
            continue;
        const lifetime *life = &at->lives[(*value)->id];
        if (life->last_read < 0)
            at->kept[at->position] += life->behind;
        else if (life->last_read < at->position && life->behind > 0 && (*value)->weight && !(*value)->role)
            OSH_PUSH(at->cutter->scratch, &at->problem.shared,
                     (osh_shared_bytes){life->last_read, at->position, life->behind});
        note_read(at, *value);
        osh_visit_sizes(*value, at->cutter->all.first_bound, note_symbol, at);
    }
}

static void survey_node(stager *at, const osh_node *node) {
    osh_valuation *typical = &at->cutter->typical;
    const osh_machine *machine = &at->cutter->plan->request->machine;
    const osh_value *result = osh_output(node, 0);
    note_reads(at, &node->inputs);
    if (!at->cutter->nodes[node->id].folded)
        at->seconds[at->position] += osh_node_seconds(machine, typical, &at->cutter->kernels, node, 1, NULL);
    if (result && at->cutter->kernels.reordered[result->id])
        at->seconds[at->position] += osh_reorder_seconds(machine, osh_typical_bytes(typical, result));
    OSH_EACH (attr, node->attrs) {
        if (attr->kind != OSH_ATTR_GRAPH)
            continue;
        OSH_EACH (inner, attr->graph->nodes)
            survey_node(at, *inner);
        note_reads(at, &attr->graph->outputs);
    }
}

static void survey_position(stager *at) {
    const osh_node *node = at->graph->nodes.items[at->position];
    const osh_node_choice *choice = &at->cutter->nodes[node->id];
    at->is_placed = !choice->cheap && !choice->folded && !choice->from_weights;
    int shared_before = at->problem.shared.count;
    survey_node(at, node);
    OSH_EACH (output, node->outputs) {
        if (!*output)
            continue;
        at->lives[(*output)->id].born = at->is_placed ? at->position : ANYWHERE;
        for (uint32_t dims = (*output)->binds; dims; dims &= dims - 1)
            at->binders[osh_as_symbol((*output)->dims[__builtin_ctz(dims)])->index] = *output;
    }
    OSH_EACH (input, node->inputs)
        if (*input)
            at->lives[(*input)->id].is_read_anywhere |= !at->is_placed;
    if (!at->is_placed && osh_output(node, 0)) {
        // Its result is a further copy, as the transpose of a tied embedding is.
        while (at->problem.shared.count > shared_before)
            at->kept[at->position] += at->problem.shared.items[--at->problem.shared.count].bytes;
        at->lives[osh_output(node, 0)->id].behind = at->kept[at->position];
        at->kept[at->position] = at->seconds[at->position] = 0;
    }
}

// The position that makes an output; the end for one that any stage can make.
static int birth_of_output(const stager *at, const osh_value *output) {
    int born = at->lives[output->id].born;
    return born == ANYWHERE || !output->producer ? at->graph->nodes.count : born;
}

// State stays on one stage, from its first reader to the node that makes its successor.
static void tie_states(stager *at, int *blocked) {
    OSH_EACH (state, at->cutter->plan->model->states) {
        const osh_value *past = at->graph->inputs.items[state->input];
        lifetime *life = &at->lives[past->id];
        int made = birth_of_output(at, at->graph->outputs.items[state->output]);

        if (!at->cutter->state_stays || made == at->graph->nodes.count || life->last_read > made ||
            life->first_read > made || life->is_read_anywhere)
            continue;
        life->born = life->first_read;
        blocked[life->born + 1]++;
        blocked[made + 1]--;
    }
}

static void price_crossings(stager *at) {
    const osh_cutter *cutter = at->cutter;
    int steps = at->graph->nodes.count, *blocked = OSH_NEW(cutter->scratch, int, steps + 2);
    double *change = OSH_NEW(cutter->scratch, double, steps + 2), seconds = 0;
    tie_states(at, blocked);
    OSH_EACH (value, cutter->all.values) {
        const lifetime *life = &at->lives[(*value)->id];
        if (life->born == ANYWHERE || life->last_read <= life->born)
            continue;
        double bytes = osh_typical_bytes(&at->cutter->typical, *value);
        double each = osh_collective_seconds(cutter->plan, 1U << cutter->axis.index, OSH_TRANSFER, 2, bytes, bytes);
        bool stuck = osh_dtype_bits((*value)->type) < 8 || (*value)->rank < 0;
        change[life->born + 1] += each;
        change[life->last_read + 1] -= each;
        blocked[life->born + 1] += stuck;
        blocked[life->last_read + 1] -= stuck;
    }
    for (int step = 0, blocks = 0; step < steps; step++) {
        seconds += change[step];
        blocks += blocked[step];
        at->crossing[step] = blocks && step ? INFINITY : fmax(seconds, 0);
    }
}

static void place(const stager *at, osh_value *value, const osh_step *earlier, int stage) {
    osh_step step = {earlier, at->cutter->axis, {OSH_ON, .coord = stage}};
    value->steps = OSH_COPY(at->cutter->cx->arena, osh_step, &step, 1);
}

static void redirect(const stager *at, osh_values *values) {
    OSH_EACH (value, *values)
        if (*value && at->lives[(*value)->id].current)
            *value = at->lives[(*value)->id].current;
}

static void redirect_node(const stager *at, osh_node *node) {
    redirect(at, &node->inputs);
    OSH_EACH (attr, node->attrs) {
        if (attr->kind != OSH_ATTR_GRAPH)
            continue;
        OSH_EACH (inner, attr->graph->nodes)
            redirect_node(at, *inner);
        redirect(at, &attr->graph->outputs);
    }
}

// A tensor for a far stage passes through each one between, so that no stage waits for any but its neighbour.
static void hand_over(const stager *at, osh_builder *builder, osh_values *live, int start, int stage) {
    int kept = 0;
    builder->purpose = "a later stage reads it";
    OSH_EACH (each, *live) {
        osh_value *value = *each;
        lifetime *life = &at->lives[value->id];
        if (life->last_read < start)
            continue;
        builder->cause = value->original ? value->original->name : value->name;
        osh_value *sent = life->current ? life->current : value;
        life->current = osh_emit_transfer(builder, sent, at->cutter->axis, stage - 1, stage);
        life->current->binds = value->binds;
        place(at, life->current, sent->steps->previous, stage);
        live->items[kept++] = value;
    }
    live->count = kept;
}

static void place_weights(const stager *at, osh_values *live, const int *starts, int stage) {
    OSH_EACH (value, at->cutter->all.values) {
        lifetime *life = &at->lives[(*value)->id];
        if ((*value)->role && life->born >= starts[stage] && life->born < starts[stage + 1]) {
            life->current = osh_value_copy(at->cutter->cx, *value);
            place(at, life->current, (*value)->steps, stage);
            OSH_PUSH(at->cutter->scratch, live, *value);
        }
    }
}

static void rebuild(stager *at, const int *starts, osh_axis_record *record) {
    osh_context *cx = at->cutter->cx;
    osh_graph before = *at->graph;
    osh_builder builder = {cx, at->graph};
    osh_values live = {0};
    int stages = at->cutter->axis.size;
    at->graph->nodes = (__typeof__(at->graph->nodes)){0};
    for (int stage = 0; stage < stages; stage++) {
        hand_over(at, &builder, &live, starts[stage], stage);
        place_weights(at, &live, starts, stage);
        for (int position = starts[stage]; position < starts[stage + 1]; position++) {
            osh_node *node = before.nodes.items[position];
            redirect_node(at, node);
            osh_append_node(&builder, node);
            OSH_EACH (output, node->outputs) {
                if (*output && at->lives[(*output)->id].born != ANYWHERE) {
                    place(at, *output, (*output)->steps, stage);
                    if ((*output)->original && !(*output)->is_moved)
                        OSH_PUSH(cx->arena, &record->held,
                                 (osh_held_tensor){(*output)->original->name, (*output)->steps->layout});
                    OSH_PUSH(at->cutter->scratch, &live, *output);
                }
            }
            if (osh_output(node, 0) && at->lives[osh_output(node, 0)->id].born != ANYWHERE &&
                !(node->op->flags & OSH_COLLECTIVE))
                OSH_PUSH(cx->arena, &record->split, (osh_split_node){node, "stage"});
        }
    }
    OSH_EACH (input, at->graph->inputs)
        if (at->lives[(*input)->id].born != ANYWHERE)
            place(at, *input, (*input)->steps, osh_stage_at(starts, stages, at->lives[(*input)->id].born));
    OSH_EACH (output, at->graph->outputs) {
        const osh_value *value = *output;
        if (at->lives[value->id].born != ANYWHERE)
            continue;
        *output =
            osh_finish_as(&builder, OSH_DRAFT(&builder, "Identity", *output), value->type, value->rank, value->dims);
        (*output)->name = value->name;
        (*output)->loaded = value->weight ? NULL : value->loaded;
        place(at, *output, value->steps, stages - 1);
    }
}

// Outputs, and what training saves, stay on their stage. The rest is alive up to the last read of it or a view of it.
static void count_activations(stager *at) {
    osh_cutter *cutter = at->cutter;
    int steps = at->problem.steps, values = cutter->all.values.count;
    double *copies = OSH_NEW(cutter->scratch, double, values), alive = 0;
    int *ends = OSH_NEW(cutter->scratch, int, values);
    OSH_EACH (value, cutter->all.values)
        copies[(*value)->id] = osh_is_saved(cutter, *value);
    OSH_EACH (output, at->graph->outputs) // pieces wait, and are then joined
        copies[(*output)->id] = at->problem.pieces > 1 ? 2 * at->problem.pieces : 1;
    for (int position = steps - 1; position >= 0; position--) {
        const osh_node *node = at->graph->nodes.items[position];
        const osh_value *viewed = node->op->flags & OSH_VIEW ? osh_input(node, 0) : NULL;
        OSH_EACH (output, node->outputs) {
            if (!*output || at->lives[(*output)->id].born == ANYWHERE)
                continue;
            int id = (*output)->id, end = OSH_MAX(OSH_MAX(ends[id], at->lives[id].last_read), position);
            double bytes = at->batch_share * osh_typical_bytes(&cutter->typical, *output);
            if (viewed) {
                ends[viewed->id] = OSH_MAX(ends[viewed->id], end);
                copies[viewed->id] = fmax(copies[viewed->id], copies[id]);
            } else if (copies[id] > 0) {
                at->kept[position] += copies[id] * bytes;
            } else {
                at->alive[position] += bytes;
                at->alive[OSH_MIN(end + 1, steps)] -= bytes;
            }
        }
    }
    for (int position = 0; position < steps; position++)
        at->alive[position] = alive += at->alive[position];
}

// What is alive only within a node: its scratch space, and the values of its bodies.
static void count_insides(stager *at) {
    osh_cutter *cutter = at->cutter;
    const osh_numbering *all = &cutter->all;
    const osh_lifetime *lives = osh_find_lifetimes(&cutter->typical, at->graph, all);
    bool *is_outer = OSH_NEW(cutter->scratch, bool, all->nodes.count + 1);
    double *change = OSH_NEW(cutter->scratch, double, all->nodes.count + 1), alive = 0;
    OSH_EACH (node, at->graph->nodes)
        is_outer[(*node)->id] = true;
    OSH_EACH (value, all->values) {
        osh_lifetime life = lives[(*value)->id];
        if (life.buffer != (*value)->id || life.last_use == all->nodes.count || osh_is_constant(*value) ||
            cutter->kernels.folded[(*value)->id] || ((*value)->producer && is_outer[life.birth]))
            continue;
        change[life.birth] += life.bytes;
        change[life.last_use + 1] -= life.bytes;
    }
    for (int position = 0; position < at->problem.steps; position++) {
        const osh_node *node = at->graph->nodes.items[position];
        double peak = 0;
        for (int id = node->id, last = osh_last_step(node); id <= last; id++) {
            osh_scratch scratch = osh_measure_scratch(&cutter->typical, all->nodes.items[id], NULL);
            alive += change[id];
            peak = fmax(peak, alive + (cutter->nodes[id].folded ? 0 : scratch.bytes));
        }
        at->alive[position] += at->batch_share * peak;
    }
}

// The balancer looks at each one many times, so small ones are left out.
static void drop_small_shared(stager *at) {
    enum { MOST = 64 };
    double total = 0;
    int count = 0;
    for (int position = 0; position < at->problem.steps; position++)
        total += at->kept[position];
    OSH_EACH (shared, at->problem.shared)
        if (count < MOST && shared->bytes * MOST * at->problem.stages >= total)
            at->problem.shared.items[count++] = *shared;
    at->problem.shared.count = count;
}

static const osh_anchor *find_anchors(const stager *at) {
    const osh_cutter *cutter = at->cutter;
    int steps = at->problem.steps;
    osh_anchor *anchors = OSH_NEW(cutter->scratch, osh_anchor, cutter->all.values.count);
    OSH_EACH (value, cutter->all.values) {
        int born = at->lives[(*value)->id].born;
        anchors[(*value)->id] = (osh_anchor){born == ANYWHERE ? steps : born, born != ANYWHERE};
    }
    for (int i = at->readings.count - 1; i >= 0; i--) {
        reading read = at->readings.items[i];
        osh_anchor *anchor = &anchors[read.value->id];
        if (read.position < steps && !anchor->is_made_there)
            OSH_EACH (output, at->graph->nodes.items[read.position]->outputs)
                if (*output)
                    anchor->step = OSH_MIN(anchor->step, anchors[(*output)->id].step);
    }
    return anchors;
}

static stager start_survey(osh_cutter *cutter) {
    osh_arena *scratch = cutter->scratch;
    const osh_plan *plan = cutter->plan;
    int steps = plan->graph->nodes.count;
    stager at = {cutter,
                 plan->graph,
                 OSH_NEW(scratch, lifetime, cutter->all.values.count),
                 OSH_NEW(scratch, osh_value *, cutter->cx->symbols.count),
                 OSH_NEW(scratch, double, steps + 1),
                 OSH_NEW(scratch, double, steps + 1),
                 OSH_NEW(scratch, double, steps + 1),
                 OSH_NEW(scratch, double, steps + 1),
                 1};
    at.problem =
        (osh_stage_problem){steps,    cutter->axis.size, OSH_MAX(plan->micro_batches, 1),    at.seconds, at.kept,
                            at.alive, at.crossing,       .memory_limit = cutter->usage_limit};
    for (int later = cutter->named_axis + 1; later < plan->request->mesh.count; later++)
        at.batch_share /= plan->request->goals[later] == OSH_DATA ? plan->request->mesh.sizes[later] : 1;
    OSH_EACH (value, cutter->all.values) {
        double stored = (*value)->weight ? osh_typical_bytes(&cutter->typical, *value) : 0;
        at.lives[(*value)->id] = (lifetime){ANYWHERE, steps, -1, false, stored * osh_training_copies(cutter, *value)};
        for (int dim = 0; (*value)->pin && dim < (*value)->rank; dim++)
            if ((*value)->pin->axes[dim] >> cutter->named_axis & 1)
                osh_fail(scratch, "%s: a pipeline's axis splits no tensor", (*value)->pin->text);
    }
    OSH_EACH (input, plan->graph->inputs)
        if (!(*input)->weight)
            at.lives[(*input)->id].behind = osh_typical_bytes(&cutter->typical, *input);
    return at;
}

osh_graph *osh_cut_stages(osh_cutter *cutter, osh_axis_record *record) {
    osh_plan copy = *cutter->plan;
    copy.graph = osh_graph_clone(cutter->cx, copy.graph);
    cutter->plan = &copy;
    osh_survey(cutter);
    stager at = start_survey(cutter);
    for (at.position = 0; at.position < at.problem.steps; at.position++)
        survey_position(&at);
    OSH_EACH (output, copy.graph->outputs)
        if (at.lives[(*output)->id].born == ANYWHERE)
            osh_visit_sizes(*output, cutter->all.first_bound, note_symbol, &at);
    price_crossings(&at);
    count_activations(&at);
    count_insides(&at);
    drop_small_shared(&at);
    const osh_anchor *anchors = find_anchors(&at);
    osh_stages stages = osh_choose_stages(cutter, &at.problem, anchors);
    record->was_short_of_memory = stages.was_short_of_memory;
    if (copy.request->explain)
        osh_explain_stages(cutter, &at.problem, anchors, &stages, record);
    osh_record_starts(cutter, stages.starts, record);
    rebuild(&at, stages.starts, record);
    return copy.graph;
}
