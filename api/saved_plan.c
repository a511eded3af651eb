#include "api/saved_plan.h"

#include "support/json.h"
#include "support/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char FORMAT[] = "onnxshard-saved-plan";
enum { VERSION = 1, MOST_MICRO_BATCHES = 4 * OSH_MAX_RANKS };

struct osh_saved_plan {
    const char *path;
    json_t *axes, *machine;
    json_t *choices; // NULL if the plan was edited
};

// The layouts take the place of the pins, which only the choices keep, and the machine's figures that of its file and
// of the provider.
static bool is_saved(const char *option) {
    static const char *const passing[] = {"pin", "annotations", "machine", "provider", "plan", "explain", "check-ir"};
    for (int i = 0; i < OSH_COUNT(passing); i++)
        if (!strcmp(option, passing[i]))
            return false;
    return true;
}

static json_t *describe_axis(const osh_plan *plan, int axis) {
    osh_context *cx = plan->model->cx;
    json_t *layouts = json_object();
    osh_map repeated = {0};
    // Bodies may each have a tensor of one name. Those are left to the search, as are names that JSON cannot hold.
    OSH_EACH (held, plan->axes[axis].held) {
        void **seen = osh_name_slot(cx->arena, &repeated, held->name);
        if (*seen)
            json_object_del(layouts, held->name);
        else
            json_object_set_new(layouts, held->name, json_string(osh_layout_text(cx, held->layout)));
        *seen = layouts;
    }
    int pieces = plan->axes[axis].micro_batches;
    return json_pack("{sssissso*so}", "name", plan->mesh.names[axis], "size", plan->mesh.sizes[axis], "strategy",
                     osh_goal_name(plan->axes[axis].goal), "micro_batches", pieces ? json_integer(pieces) : NULL,
                     "layouts", layouts);
}

// Of the parts that people edit, however they are indented or ordered.
static const char *digest(osh_arena *arena, json_t *options, json_t *axes) {
    char *text = json_dumps(osh_own_json(arena, json_pack("[OO]", options, axes)), JSON_COMPACT | JSON_SORT_KEYS);
    if (!text)
        osh_fail(arena, "out of memory");
    osh_arena_defer(arena, free, text);
    return osh_format(arena, "%016" PRIx64, osh_hash(text, strlen(text)));
}

// The distinct texts, and the position among them of each choice.
static json_t *describe_choices(osh_context *cx, const osh_axis_record *record) {
    json_t *texts = json_array();
    osh_map positions = {0};
    osh_text picks = {.arena = cx->arena};
    OSH_EACH (choice, record->choices) {
        const char *text = osh_choice_text(cx, *choice);
        void **position = osh_name_slot(cx->arena, &positions, text);
        if (!*position) {
            *position = osh_format(cx->arena, "%zu", json_array_size(texts));
            json_array_append_new(texts, osh_json_name(cx->arena, text));
        }
        osh_append(&picks, "%s%s", picks.length ? " " : "", (const char *)*position);
    }
    return json_pack("{soss}", "texts", texts, "picks", picks.length ? picks.bytes : "");
}

static json_t *describe_all_choices(const osh_plan *plan, const osh_settings *settings, const char *of) {
    osh_context *cx = plan->model->cx;
    const char *annotations = plan->request->saved ? plan->request->saved->annotations : NULL;
    json_t *pins = json_array(), *axes = json_array();
    OSH_EACH (setting, *settings) {
        if (!strcmp(setting->option, "pin"))
            json_array_append_new(pins, json_string(setting->value));
        if (!strcmp(setting->option, "annotations") && !annotations)
            annotations = setting->value;
    }
    for (int axis = 0; axis < plan->mesh.count; axis++)
        json_array_append_new(axes, describe_choices(cx, &plan->axes[axis]));
    annotations = !plan->request->annotations ? NULL : annotations ? annotations : "";
    return json_pack("{sssoso*so}", "digest", of, "pins", pins, "annotations",
                     annotations ? json_string(annotations) : NULL, "axes", axes);
}

const char *osh_saved_plan_text(const osh_plan *plan, const osh_settings *settings) {
    json_t *options = json_array(), *axes = json_array();
    OSH_EACH (setting, *settings)
        if (is_saved(setting->option))
            json_array_append_new(options, json_sprintf("%s %s", setting->option, setting->value));
    for (int axis = 0; axis < plan->mesh.count; axis++)
        json_array_append_new(axes, describe_axis(plan, axis));
    json_t *choices = describe_all_choices(plan, settings, digest(plan->model->cx->arena, options, axes));
    return osh_json_text(plan->model->cx->arena,
                         json_pack("{sssisosososo}", "format", FORMAT, "version", VERSION, "options", options,
                                   "machine", osh_machine_to_json(&plan->request->machine), "axes", axes, "choices",
                                   choices));
}

static void recall_choices(osh_arena *arena, json_t *document, osh_saved_plan *saved, osh_settings *settings) {
    json_t *choices = json_object_get(document, "choices"), *pin;
    const char *of = json_string_value(json_object_get(choices, "digest"));
    size_t index;
    if (!of || strcmp(of, digest(arena, json_object_get(document, "options"), saved->axes)) != 0)
        return;
    saved->choices = choices;
    json_array_foreach (json_object_get(choices, "pins"), index, pin)
        OSH_PUSH(arena, settings, (osh_setting){"pin", json_is_string(pin) ? json_string_value(pin) : ""});
}

const osh_saved_plan *osh_read_saved_plan(osh_arena *arena, const char *path, bool is_overridden,
                                          osh_settings *settings) {
    json_t *document = osh_read_json(arena, path, FORMAT, VERSION), *options = json_object_get(document, "options"),
           *entry;
    osh_saved_plan saved = {path, json_object_get(document, "axes"), json_object_get(document, "machine")};
    size_t index;
    if (!json_is_array(options) || !json_is_array(saved.axes))
        osh_fail(arena, "%s needs the lists \"options\" and \"axes\"", path);
    json_array_foreach (options, index, entry) {
        const char *text = json_is_string(entry) ? json_string_value(entry) : "", *space = strchrnul(text, ' ');
        osh_setting setting = {osh_format(arena, "%.*s", (int)(space - text), text), space + (*space != 0)};
        if (!*setting.option || !is_saved(setting.option))
            osh_fail(arena, "%s: option %zu must be a planning option and its value, such as \"dim seq=512\"", path,
                     index);
        OSH_PUSH(arena, settings, setting);
    }
    if (!is_overridden)
        recall_choices(arena, document, &saved, settings);
    return OSH_COPY(arena, osh_saved_plan, &saved, 1);
}

void osh_saved_machine(osh_arena *arena, const osh_saved_plan *saved, osh_machine *machine) {
    if (saved->machine)
        *machine = osh_machine_from_json(arena, saved->machine, osh_format(arena, "%s: \"machine\"", saved->path));
}

static osh_planned_axis read_axis(osh_arena *arena, const char *path, json_t *entry, const osh_mesh *mesh) {
    const char *name, *strategy, *tensor;
    json_int_t size;
    json_t *layouts, *layout, *pieces = NULL;
    json_error_t error;
    if (json_unpack_ex(entry, &error, JSON_STRICT, "{sssIsss?oso}", "name", &name, "size", &size, "strategy", &strategy,
                       "micro_batches", &pieces, "layouts", &layouts))
        osh_fail(arena, "%s: in \"axes\": %s", path, error.text);
    osh_planned_axis axis = {0, (int)size};
    while (axis.named_axis < mesh->count && strcmp(mesh->names[axis.named_axis], name) != 0)
        axis.named_axis++;
    while (axis.goal < OSH_GOAL_COUNT && strcmp(osh_goal_name(axis.goal), strategy) != 0)
        axis.goal++;
    if (axis.named_axis == mesh->count || size < 2 || size > OSH_MAX_RANKS || axis.goal == OSH_GOAL_COUNT ||
        !json_is_object(layouts))
        osh_fail(arena,
                 "%s: axis '%s' needs a name from the mesh, a size of 2 or more, a strategy and an object of layouts",
                 path, name);
    if (pieces && (json_integer_value(pieces) < 1 || json_integer_value(pieces) > MOST_MICRO_BATCHES))
        osh_fail(arena, "%s: the \"micro_batches\" of axis '%s' must be a number from 1 to %d", path, name,
                 MOST_MICRO_BATCHES);
    axis.micro_batches = (int)json_integer_value(pieces);
    json_object_foreach (layouts, tensor, layout) {
        if (!json_is_string(layout))
            osh_fail(arena, "%s: the layout of '%s' must be text, such as \"whole\" or \"split 1\"", path, tensor);
        *osh_name_slot(arena, &axis.layouts, tensor) = (void *)json_string_value(layout);
        OSH_PUSH(arena, &axis.names, tensor);
    }
    return axis;
}

static osh_choice_texts read_choices(osh_arena *arena, const osh_saved_plan *saved, size_t axis) {
    json_t *entry = json_array_get(json_object_get(saved->choices, "axes"), axis);
    const char *picks = json_string_value(json_object_get(entry, "picks"));
    osh_choice_texts choices = {0};
    for (char *end; picks && *picks; picks = end) {
        const char *text = json_string_value(json_array_get(json_object_get(entry, "texts"), strtoul(picks, &end, 10)));
        if (!text || end == picks)
            osh_fail(arena, "%s: its \"choices\" are damaged; delete them to search anew", saved->path);
        OSH_PUSH(arena, &choices, text);
    }
    return choices;
}

// The layouts of later axes depend on the pieces, so a plan that does not count them gets a fixed number.
static void settle_micro_batches(osh_arena *arena, const char *path, osh_schedule *schedule) {
    int stages = -1, counted = 0;
    for (int axis = schedule->count - 1; axis >= 0; axis--) {
        stages = schedule->axes[axis].goal == OSH_PIPELINE ? axis : stages;
        if (schedule->axes[axis].micro_batches && (stages < 0 || counted++))
            osh_fail(arena,
                     "%s: only one axis can have \"micro_batches\", and it must be a pipeline or come before one",
                     path);
    }
    if (stages >= 0 && !counted)
        schedule->axes[stages].micro_batches = -schedule->axes[stages].size;
}

const osh_schedule *osh_saved_schedule(osh_arena *arena, const osh_saved_plan *saved, const osh_request *request) {
    osh_schedule *schedule = OSH_NEW(arena, osh_schedule, 1);
    osh_mesh left = request->mesh;
    osh_machine saved_machine = osh_default_machine();
    osh_saved_machine(arena, saved, &saved_machine);
    schedule->annotations = json_string_value(json_object_get(saved->choices, "annotations"));
    bool agrees = json_array_size(saved->axes) <= OSH_MICRO_AXIS;
    for (size_t i = 0; agrees && i < json_array_size(saved->axes); i++) {
        osh_planned_axis axis = read_axis(arena, saved->path, json_array_get(saved->axes, i), &left);
        agrees =
            left.sizes[axis.named_axis] % axis.size == 0 && (!i || schedule->axes[i - 1].named_axis <= axis.named_axis);
        left.sizes[axis.named_axis] /= axis.size;
        if (saved_machine.provider == request->machine.provider) // another provider's graph has other nodes
            axis.choices = read_choices(arena, saved, i);
        schedule->axes[schedule->count++] = axis;
    }
    if (!agrees || osh_mesh_ranks(&left) != 1)
        osh_fail(arena, "%s: its \"axes\" do not make up the mesh of %d ranks, in order", saved->path,
                 osh_mesh_ranks(&request->mesh));
    settle_micro_batches(arena, saved->path, schedule);
    return schedule;
}
