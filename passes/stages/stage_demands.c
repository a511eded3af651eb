#include "passes/stages/stage_demands.h"

#include "passes/choices.h"
#include "support/text.h"

#include <math.h>
#include <string.h>

typedef struct demands {
    const osh_cutter *cutter;
    const osh_stage_problem *problem;
    osh_stage_window *windows;
    const osh_value **first_causes, **last_causes; // of each window's two ends
} demands;

int osh_stage_at(const int *starts, int stages, int step) {
    int stage = 0;
    while (stage + 1 < stages && starts[stage + 1] <= step)
        stage++;
    return stage;
}

static demands no_demands(const osh_cutter *cutter, const osh_stage_problem *problem) {
    int count = problem->stages + 1;
    demands at = {cutter, problem, OSH_NEW(cutter->scratch, osh_stage_window, count),
                  OSH_NEW(cutter->scratch, const osh_value *, count),
                  OSH_NEW(cutter->scratch, const osh_value *, count)};
    for (int stage = 1; stage < count; stage++)
        at.windows[stage] = (osh_stage_window){stage == problem->stages ? problem->steps : 0, problem->steps};
    return at;
}

// Narrows the windows so that the step is on the stage. Returns NULL or, with nothing changed, a tensor in the way.
static const osh_value *demand(const demands *at, const osh_value *value, int step, int stage) {
    int before = step, after = step + 1;
    while (isinf(at->problem->crossing[before]))
        before--;
    while (isinf(at->problem->crossing[after]))
        after++;
    if (at->windows[stage].first > before)
        return at->first_causes[stage];
    if (at->windows[stage + 1].last < after)
        return at->last_causes[stage + 1];
    for (int i = stage; at->windows[i].last > before; i--) {
        at->windows[i].last = before;
        at->last_causes[i] = value;
    }
    for (int i = stage + 1; at->windows[i].first < after; i++) {
        at->windows[i].first = after;
        at->first_causes[i] = value;
    }
    return NULL;
}

static const char *source_of(const osh_cutter *cutter) {
    return cutter->saved_layouts.count && cutter->plan->request->annotations &&
                   cutter->saved_layouts.count == cutter->plan->request->annotations->stages.count
               ? "annotated model"
               : "saved plan";
}

static int saved_stage(const osh_cutter *cutter, const osh_value *value) {
    const char *saved = cutter->tensors[value->id].saved;
    int stage;
    if (!osh_parse_stage(saved, &stage))
        osh_fail(cutter->scratch,
                 "the %s has '%s' as '%s', but along a pipeline's axis a tensor can only be on a stage, from 'on 0' to "
                 "'on %d'",
                 source_of(cutter), value->original->name, saved, cutter->axis.size - 1);
    if (stage >= cutter->axis.size)
        osh_fail(cutter->scratch, "the %s has '%s' on stage %d, but the pipeline has only the stages 0 to %d",
                 source_of(cutter), value->original->name, stage, cutter->axis.size - 1);
    return stage;
}

static _Noreturn void fail_on_order(const osh_cutter *cutter, const osh_anchor *anchors, const osh_value *one,
                                    const osh_value *other) {
    bool is_lower = saved_stage(cutter, one) < saved_stage(cutter, other);
    const osh_value *lower = is_lower ? one : other, *higher = is_lower ? other : one;
    int distance = anchors[higher->id].step - anchors[lower->id].step;
    const char *reason = distance < 0 ? "stages follow the order of the nodes, and in that the second comes first"
                         : !distance  ? "they belong to one node"
                                      : "no stage can start between them: it would part a cache from its update, or "
                                        "have to receive a tensor that cannot be sent";
    osh_fail(cutter->scratch, "the %s has '%s' on stage %d and '%s' on stage %d, but %s", source_of(cutter),
             lower->original->name, saved_stage(cutter, lower), higher->original->name, saved_stage(cutter, higher),
             reason);
}

// A mask or a constant is worked out by each stage that needs it, so its stage is a wish that yields to the others.
static bool is_a_wish(const osh_cutter *cutter, const osh_value *value, osh_anchor anchor) {
    return !anchor.is_made_there && (value->producer || cutter->plan->request->annotations);
}

static demands read_demands(const osh_cutter *cutter, const osh_stage_problem *problem, const osh_anchor *anchors) {
    demands at = no_demands(cutter, problem);
    for (int wishes = 0; wishes < 2; wishes++) {
        OSH_EACH (value, cutter->all.values) {
            osh_anchor anchor = anchors[(*value)->id];
            if (!cutter->tensors[(*value)->id].saved || is_a_wish(cutter, *value, anchor) != wishes)
                continue;
            int stage = saved_stage(cutter, *value);
            const osh_value *obstacle = anchor.step < problem->steps ? demand(&at, *value, anchor.step, stage) : NULL;
            if (obstacle && !wishes)
                fail_on_order(cutter, anchors, *value, obstacle);
        }
    }
    return at;
}

osh_stages osh_choose_stages(const osh_cutter *cutter, const osh_stage_problem *problem, const osh_anchor *anchors) {
    int *starts = OSH_NEW(cutter->scratch, int, problem->stages + 1);
    bool is_recalled = osh_recall_starts(cutter, starts);
    for (int stage = 1; stage < problem->stages; stage++)
        is_recalled &= !isinf(problem->crossing[starts[stage]]);
    if (is_recalled)
        return osh_measure_stages(cutter->scratch, problem, starts);
    return osh_balance_stages(cutter->scratch, problem, read_demands(cutter, problem, anchors).windows);
}

static osh_alternative describe(osh_context *cx, const osh_stage_problem *problem, const osh_stages *chosen,
                                const osh_stages *other, int stage) {
    const char *text =
        osh_format(cx->arena, "on stage %d: the slowest stage takes %s, and the largest holds %s", stage,
                   osh_format_time(cx->arena, other->slowest), osh_format_bytes(cx->arena, other->memory));
    bool overruns = problem->memory_limit && other->memory > fmax(problem->memory_limit, chosen->memory);
    return (osh_alternative){text, other == chosen, overruns, other->seconds - chosen->seconds};
}

// A node by its name, or else a tensor. The result is a value, for its anchor.
static const osh_value *find_subject(const osh_cutter *cutter, const char *name, const char **subject) {
    OSH_EACH (node, cutter->all.nodes) {
        if ((*node)->name && !strcmp((*node)->name, name) && osh_output(*node, 0)) {
            *subject = osh_format(cutter->cx->arena, "Where %s runs", osh_node_label(*node));
            return osh_output(*node, 0);
        }
    }
    *subject = osh_format(cutter->cx->arena, "Where '%s' is held", name);
    OSH_EACH (value, cutter->all.values)
        if ((*value)->original && !(*value)->is_moved && !strcmp((*value)->original->name, name))
            return *value;
    return NULL;
}

void osh_explain_stages(const osh_cutter *cutter, const osh_stage_problem *problem, const osh_anchor *anchors,
                        const osh_stages *chosen, osh_axis_record *record) {
    enum { NEARBY = 3 };
    osh_context *cx = cutter->cx;
    osh_explanation explanation = {0};
    const osh_value *value = find_subject(cutter, cutter->plan->request->explain, &explanation.subject);
    if (!value || anchors[value->id].step == problem->steps)
        return;
    int step = anchors[value->id].step, own = osh_stage_at(chosen->starts, problem->stages, step);
    if (!anchors[value->id].is_made_there)
        explanation.subject = osh_format(cx->arena, "%s first", explanation.subject);
    for (int stage = OSH_MAX(own - NEARBY, 0); stage <= OSH_MIN(own + NEARBY, problem->stages - 1); stage++) {
        demands at = read_demands(cutter, problem, anchors);
        const osh_value *obstacle = stage == own ? NULL : demand(&at, value, step, stage);
        osh_stages other =
            stage == own || obstacle ? *chosen : osh_balance_stages(cutter->scratch, problem, at.windows);
        osh_alternative alternative = describe(cx, problem, chosen, stage == own ? chosen : &other, stage);
        if (obstacle)
            alternative = (osh_alternative){osh_format(cx->arena, "on stage %d: the %s has '%s' on stage %d", stage,
                                                       source_of(cutter), obstacle->original->name,
                                                       saved_stage(cutter, obstacle)),
                                            .ruled_out = true};
        OSH_PUSH(cx->arena, &explanation.alternatives, alternative);
    }
    osh_add_explanation(cx, record, explanation);
}
