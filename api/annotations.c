#include "api/annotations.h"

#include "loaders/annotations/annotations.h"
#include "support/text.h"

#include <string.h>

// The last value given, or NULL.
static const char *given(const osh_settings *settings, const char *option) {
    const char *value = NULL;
    OSH_EACH (setting, *settings)
        value = strcmp(setting->option, option) ? value : setting->value;
    return value;
}

bool osh_has_ranks(const osh_settings *settings) {
    return given(settings, "n") || given(settings, "mesh") || given(settings, "plan");
}

const osh_annotations *osh_adopt_annotations(osh_job *job, const osh_model *model) {
    const osh_mesh *mesh = &job->request.mesh;
    osh_annotation_query query = {given(&job->settings, "annotations"), mesh->count ? osh_mesh_ranks(mesh) : 0,
                                  given(&job->settings, "mesh") ? mesh : NULL};
    if (job->request.saved && job->request.saved->annotations) {
        const char *name = job->request.saved->annotations;
        job->request.annotations =
            osh_read_annotations(model, (osh_annotation_query){*name ? name : NULL, query.ranks, mesh});
    }
    if (job->request.saved || (query.configuration && !strcmp(query.configuration, "none")))
        return NULL;
    const osh_annotations *annotations = osh_read_annotations(model, query);
    if (!annotations)
        return NULL;
    osh_text text = {.arena = job->arena};
    const osh_mesh *found = &annotations->mesh;
    for (int axis = 0; axis < found->count; axis++) {
        const char *name = found->names[axis] ? found->names[axis] : osh_unnamed_axis(axis);
        osh_append(&text, "%s%s=%d", axis ? "," : "", name, found->sizes[axis]);
        if (axis == annotations->stage_axis)
            OSH_PUSH(job->arena, &job->settings,
                     (osh_setting){"strategy", osh_format(job->arena, "%s=pipeline", name)});
    }
    if (!query.mesh)
        OSH_PUSH(job->arena, &job->settings, (osh_setting){"mesh", found->count ? text.bytes : "1"});
    return annotations;
}

void osh_request_annotations(osh_arena *arena, osh_request *request, const osh_annotations *annotations) {
    osh_schedule *schedule = OSH_NEW(arena, osh_schedule, 1);
    for (int axis = 0; axis < request->mesh.count; axis++)
        if (request->mesh.sizes[axis] > 1)
            schedule->axes[schedule->count++] =
                (osh_planned_axis){axis, request->mesh.sizes[axis], request->goals[axis],
                                   axis == annotations->stage_axis ? annotations->stages : (osh_map){0}};
    request->annotations = annotations;
    request->saved = annotations->stage_axis >= 0 ? schedule : NULL;
}

typedef struct annotating {
    osh_job *job;
    const char *path;
} annotating;

static void annotate(void *data) {
    const annotating *call = data;
    const osh_plan *plan = osh_job_finished_plan(call->job);
    osh_job_require(call->job, call->path && *call->path, "no file was given for the annotated model");
    osh_write_annotated(&(osh_partition){plan->model, plan->mesh, plan->graph}, call->path);
}

osh_status osh_job_annotate(osh_job *job, const char *path) {
    return osh_job_attempt(job, annotate, &(annotating){job, path});
}
