#include "api/options.h"

#include "api/option_reader.h"
#include "api/saved_plan.h"
#include "passes/targets/targets.h"
#include "support/suggest.h"
#include "support/text.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

static int axis_index(const osh_mesh *mesh, const char *name) {
    for (int axis = 0; axis < mesh->count; axis++)
        if (!strcmp(mesh->names[axis], name))
            return axis;
    return -1;
}

static int find_axis(const osh_option_reader *at, const char *name) {
    const osh_mesh *mesh = &at->request->mesh;
    osh_text known = {.arena = at->arena};
    for (int axis = 0; axis < mesh->count; axis++)
        osh_append(&known, "%s%s", axis ? ", " : "", mesh->names[axis]);
    if (axis_index(mesh, name) < 0)
        osh_refuse_setting(at, osh_format(at->arena, "the mesh has no axis '%s'; it has %s%s", name, known.bytes,
                                          osh_suggest(at->arena, name, "", mesh->names, mesh->count)));
    return axis_index(mesh, name);
}

const char *osh_unnamed_axis(int axis) {
    static const char *const names[OSH_MAX_AXES] = {"x", "y", "z", "w", "v", "u", "t", "s"};
    return names[axis];
}

// "dp=2,tp=4", or "2x4" for axes named x, y, z, ...
static void read_mesh(osh_option_reader *at) {
    const char *text = at->setting->value;
    osh_words axes = osh_split_words(at->arena, text, strpbrk(text, "=,") ? ',' : 'x');
    osh_mesh mesh = {0};
    int64_t ranks = 1;
    if (axes.count > OSH_MICRO_AXIS)
        osh_refuse_setting(at, osh_format(at->arena, "a mesh has at most %d axes", OSH_MICRO_AXIS));
    for (int axis = 0; axis < axes.count; axis++) {
        const char *size, *name = osh_split_name(at, axes.items[axis], &size);
        name = name ? name : osh_unnamed_axis(axis);
        if (!*name || strpbrk(name, "+= ") || !strcmp(name, "_") || axis_index(&mesh, name) >= 0)
            osh_refuse_setting(at, "each axis needs a name of its own, such as dp=2,tp=4");
        mesh.names[axis] = name;
        mesh.sizes[mesh.count++] = (int)osh_setting_integer(at, size, 1, OSH_MAX_RANKS);
        ranks *= mesh.sizes[axis];
        if (ranks > OSH_MAX_RANKS)
            osh_refuse_setting(at, osh_format(at->arena, "a mesh has at most %d ranks", OSH_MAX_RANKS));
    }
    at->request->mesh = mesh;
    at->has_named_mesh = true;
}

static void read_ranks(osh_option_reader *at) {
    int ranks = (int)osh_setting_integer(at, at->setting->value, 1, OSH_MAX_RANKS);
    if (!at->has_named_mesh)
        at->request->mesh = (osh_mesh){1, {ranks}, {"x"}};
    else if (ranks != osh_mesh_ranks(&at->request->mesh))
        osh_refuse_setting(at, osh_format(at->arena, "the mesh has %d ranks", osh_mesh_ranks(&at->request->mesh)));
}

static osh_goal find_goal(const osh_option_reader *at, const char *name) {
    osh_text known = {.arena = at->arena};
    osh_guess guess = {name};
    for (osh_goal goal = 0; goal < OSH_GOAL_COUNT; goal++) {
        osh_consider(&guess, osh_goal_name(goal));
        if (!strcmp(name, osh_goal_name(goal)))
            return goal;
        osh_append(&known, "%s%s", goal ? ", " : "", osh_goal_name(goal));
    }
    osh_refuse_setting(at, osh_format(at->arena, "there is no strategy '%s'; there are %s%s", name, known.bytes,
                                      osh_suggestion(at->arena, &guess, "")));
}

static void read_strategy(osh_option_reader *at) {
    osh_words entries = osh_split_words(at->arena, at->setting->value, ',');
    OSH_EACH (entry, entries) {
        const char *name, *axis_name = osh_split_name(at, *entry, &name);
        if (!axis_name && entry != entries.items)
            osh_refuse_setting(at, "name the axis of each strategy, as in dp=data,tp=tensor");
        int only = axis_name ? find_axis(at, axis_name) : -1;
        for (int axis = 0; axis < at->request->mesh.count; axis++)
            if (only < 0 || axis == only)
                at->request->goals[axis] = find_goal(at, name);
    }
}

static void read_target(osh_option_reader *at) {
    osh_text known = {.arena = at->arena};
    osh_guess guess = {at->setting->value};
    for (osh_target target = 0; target < OSH_TARGET_COUNT; target++) {
        osh_consider(&guess, osh_traits_of(target)->name);
        at->request->target = target;
        if (!strcmp(at->setting->value, osh_traits_of(target)->name))
            return;
        osh_append(&known, "%s%s", target ? ", " : "", osh_traits_of(target)->name);
    }
    osh_refuse_setting(at, osh_format(at->arena, "there is no such target; there are %s%s", known.bytes,
                                      osh_suggestion(at->arena, &guess, "")));
}

static unsigned read_pin_entry(const osh_option_reader *at, const char *entry, unsigned *used) {
    osh_words names = osh_split_words(at->arena, entry, '+');
    unsigned axes = 0;
    for (int i = 0; strcmp(entry, "_") != 0 && i < names.count; i++) {
        unsigned axis = 1U << find_axis(at, names.items[i]);
        if (*used & axis)
            osh_refuse_setting(at, osh_format(at->arena, "axis '%s' can split only one dimension", names.items[i]));
        if (axis < axes)
            osh_refuse_setting(at, "axes joined by + must be in the order of the mesh");
        axes |= axis;
        *used |= axis;
    }
    return axes;
}

static void read_pin(osh_option_reader *at) {
    const char *layout, *glob = osh_split_name(at, at->setting->value, &layout);
    if (!glob || !*glob)
        osh_refuse_setting(at, "expected NAME=AXIS,_,... with one entry per dimension");
    osh_words entries = *layout ? osh_split_words(at->arena, layout, ',') : (osh_words){0};
    osh_pin pin = {osh_format(at->arena, "--pin '%s'", at->setting->value), glob, entries.count};
    unsigned used = 0;
    *at->is_impossible = true;
    if (entries.count > OSH_MAX_RANK)
        osh_refuse_setting(at, osh_format(at->arena, "a tensor has at most %d dimensions", OSH_MAX_RANK));
    for (int dim = 0; dim < entries.count; dim++)
        pin.axes[dim] = read_pin_entry(at, entries.items[dim], &used);
    *at->is_impossible = false;
    OSH_PUSH(at->arena, &at->request->pins, pin);
}

static void read_dim(osh_option_reader *at) {
    const char *size, *name = osh_split_name(at, at->setting->value, &size);
    if (!name)
        osh_refuse_setting(at, "expected NAME=SIZE");
    OSH_PUSH(at->arena, &at->request->sizes, (osh_typical_size){name, osh_setting_integer(at, size, 0, INT32_MAX)});
}

static void read_state(osh_option_reader *at) {
    const char *output, *input = osh_split_name(at, at->setting->value, &output);
    if (!input)
        osh_refuse_setting(at, "expected INPUT=OUTPUT");
    OSH_PUSH(at->arena, &at->request->states, (osh_state_names){input, output});
}

static void read_seed(osh_option_reader *at) {
    at->request->seed = (uint64_t)osh_setting_integer(at, at->setting->value, 0, INT64_MAX);
}

static void read_rank(osh_option_reader *at) {
    at->request->rank = (int)osh_setting_integer(at, at->setting->value, 0, OSH_MAX_RANKS - 1);
}

static void read_micro_batches(osh_option_reader *at) {
    at->request->micro_batches = (int)osh_setting_integer(at, at->setting->value, 1, OSH_MAX_RANKS);
}

// "8GiB", "8 GB", "8G" or bytes. As in `dd`, G and GiB are powers of 1024, and GB is a power of 1000.
static void read_memory_limit(osh_option_reader *at) {
    static const char prefixes[] = "KMGTP";
    char *unit;
    double size = strtod(at->setting->value, &unit);
    unit = osh_trimmed(at->arena, unit, unit + strlen(unit));
    const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL,
               *rest = unit + (prefix != NULL);
    bool decimal = !strcasecmp(rest, "B"),
         binary = !*rest || (prefix && (!strcasecmp(rest, "iB") || !strcasecmp(rest, "i")));
    size *= pow(decimal ? 1000 : 1024, prefix ? (double)(prefix - prefixes + 1) : 0);
    if (!(size >= 1 && isfinite(size)) || !(decimal || binary))
        osh_refuse_setting(at, "expected a size such as 8GiB, 500 MB or 1.5G");
    at->request->memory_limit = size;
}

static void read_machine(osh_option_reader *at) {
    bool was_impossible = *at->is_impossible;
    *at->is_impossible = true;
    osh_provider saved_provider = at->request->machine.provider;
    at->request->machine = osh_find_machine(at->arena, at->setting->value);
    if (at->has_saved_plan)
        at->request->machine.provider = saved_provider;
    at->has_machine = true;
    *at->is_impossible = was_impossible;
}

static void read_provider(osh_option_reader *reader) {
    if (!*reader->setting->value)
        osh_refuse_setting(reader, "expected the name of an execution provider, such as CPU or CUDA");
    osh_provider provider = osh_parse_provider(reader->setting->value);
    if (!reader->has_machine && !reader->has_saved_plan)
        reader->request->machine = osh_get_provider_machine(reader->arena, provider);
    reader->request->machine.provider = provider;
}

// It is read with the model.
static void read_annotations(osh_option_reader *at) {
    if (!*at->setting->value)
        osh_refuse_setting(at, "expected the name of a device configuration, or none");
}

static void read_align(osh_option_reader *at) {
    at->request->align = osh_setting_integer(at, at->setting->value, 1, INT32_MAX);
}

static void read_explain(osh_option_reader *at) {
    at->request->explain = at->setting->value;
}

static void read_whole_io(osh_option_reader *at) {
    at->request->whole_io = true;
}

static void read_split_io(osh_option_reader *at) {
    if (at->request->whole_io)
        osh_fail(at->arena, "--whole-io and --split-io exclude each other");
    at->request->split_io = true;
}

static void read_half_sums(osh_option_reader *at) {
    at->request->half_sums = true;
}

static void read_check_ir(osh_option_reader *at) {
    at->request->check_ir = true;
}

// Read in this order, since the later ones name the mesh's axes.
static const osh_planning_option general_options[] = {
    {"mesh", read_mesh},
    {"n", read_ranks},
    {"dim", read_dim},
    {"state", read_state},
    {"seed", read_seed},
    {"target", read_target},
    {"for-rank", read_rank},
    {"memory-limit", read_memory_limit},
    {"machine", read_machine},
    {"provider", read_provider},
    {"annotations", read_annotations},
    {"align", read_align},
    {"explain", read_explain},
    {"micro-batches", read_micro_batches},
    {"whole-io", read_whole_io},
    {"split-io", read_split_io},
    {"half-sums", read_half_sums},
    {"check-ir", read_check_ir},
    {"strategy", read_strategy, true},
    {"pin", read_pin, true},
};

// The training options come last, and then NULL.
static const osh_planning_option *option_at(int index) {
    if (index < OSH_COUNT(general_options))
        return &general_options[index];
    const osh_planning_option *option = &osh_training_options[index - OSH_COUNT(general_options)];
    return option->name ? option : NULL;
}

// The saved plan's options go first, and `count` says how many they are.
static const osh_saved_plan *include_saved_plan(osh_arena *arena, osh_settings *settings, int *count) {
    const char *path = NULL;
    osh_settings all = {0};
    bool has_pins = false;
    OSH_EACH (setting, *settings) {
        path = strcmp(setting->option, "plan") ? path : setting->value;
        has_pins |= !strcmp(setting->option, "pin");
    }
    const osh_saved_plan *saved = path ? osh_read_saved_plan(arena, path, has_pins, &all) : NULL;
    *count = all.count;
    OSH_EACH (setting, *settings)
        if (strcmp(setting->option, "plan") != 0)
            OSH_PUSH(arena, &all, *setting);
    *settings = all;
    return saved;
}

void osh_read_options(osh_arena *arena, osh_settings *settings, osh_request *request, bool *is_impossible) {
    osh_option_reader at = {arena, request, .is_impossible = is_impossible};
    *request = (osh_request){.machine = osh_default_machine()};
    *is_impossible = true;
    int saved_count;
    const osh_saved_plan *saved = include_saved_plan(arena, settings, &saved_count);
    *is_impossible = saved;
    if (saved)
        osh_saved_machine(arena, saved, &request->machine);
    at.has_saved_plan = saved;
    OSH_EACH (setting, *settings) {
        bool known = false;
        for (int i = 0; option_at(i); i++)
            known |= !strcmp(setting->option, option_at(i)->name);
        if (!known)
            osh_fail(arena, "there is no planning option '%s'", setting->option);
    }
    for (int i = 0; option_at(i); i++) {
        if (option_at(i)->needs_mesh && !request->mesh.count)
            osh_fail(arena, "give the number of ranks with -n, or a mesh with --mesh");
        OSH_EACH (setting, *settings) {
            at.setting = setting;
            *is_impossible = setting < settings->items + saved_count;
            if (strcmp(setting->option, option_at(i)->name) != 0)
                continue;
            osh_request before = *request;
            option_at(i)->read(&at);
            if (saved && !*is_impossible && memcmp(before.goals, request->goals, sizeof before.goals) != 0)
                osh_refuse_setting(&at, "the saved plan has made its choices; edit its layouts, or plan without it");
        }
    }
    *is_impossible = true;
    int most = request->machine.levels[request->machine.level_count - 1].ranks;
    if (most && osh_mesh_ranks(&request->mesh) > most)
        osh_fail(arena, "the mesh has %d ranks, and the machine's links join only %d", osh_mesh_ranks(&request->mesh),
                 most);
    request->saved = saved ? osh_saved_schedule(arena, saved, request) : NULL;
    osh_check_target(arena, request);
}
