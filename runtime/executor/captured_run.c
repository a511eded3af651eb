#include "runtime/executor/captured_run.h"

#include "runtime/session/datum.h"
#include "support/text.h"

struct osh_captured_run {
    osh_arena *arena; // holds this too
    osh_capture_context context;
    osh_device_graph *graph;
    osh_ort_binding *inputs, *outputs; // only the data addresses outlast the capture, and the shapes of results
};

OrtRunOptions *osh_create_capture_options(osh_arena *arena, const osh_ort_env *env) {
    OrtRunOptions *options;
    OSH_ORT(CreateRunOptions(&options));
    OSH_ORT_OWN(RunOptions, options);
    OSH_ORT(AddRunConfigEntry(options, "disable_synchronize_execution_providers", "1"));
    return options;
}

void osh_captured_run_free(osh_captured_run **run) {
    if (*run)
        osh_arena_free((*run)->arena);
    *run = NULL;
}

static void free_graph(void *resource) {
    const osh_captured_run *run = resource;
    run->context.device->free_graph(run->graph);
}

static void record_session(void *data) {
    const osh_captured_run *run = data;
    osh_ort_session_run_bound(run->arena, run->context.session, run->context.options, run->inputs, run->outputs);
}

void osh_capture_run(osh_arena *parent, const osh_capture_context *context, const osh_ort_binding *inputs,
                     const osh_ort_binding *outputs, osh_captured_run **run) {
    const osh_ort_session *session = context->session;
    osh_device *device = context->device;
    osh_captured_run_free(run);
    osh_arena *arena = osh_arena_child(parent);
    osh_captured_run *self = *run = OSH_COPY(arena, osh_captured_run, (&(osh_captured_run){arena, *context}), 1);
    self->inputs = OSH_COPY(arena, osh_ort_binding, inputs, session->inputs.count);
    self->outputs = OSH_COPY(arena, osh_ort_binding, outputs, session->outputs.count);
    for (int i = 0; i < session->inputs.count; i++) {
        osh_ort_binding *input = &self->inputs[i];
        if (input->datum.kind && !input->is_on_device && session->inputs.items[i].is_on_device) {
            input->datum.data = osh_device_allocate(arena, device, osh_datum_size(arena, &input->datum));
            input->is_on_device = true;
        }
    }
    for (int i = 0; i < session->outputs.count; i++)
        self->outputs[i].arena = outputs[i].arena ? arena : NULL;
    // Freeing device memory waits for every stream, which is illegal once another rank is capturing.
    osh_device_check(arena, osh_run_barrier(context->host, "the start of a capture"));
    osh_arena_defer(arena, free_graph, self);
    osh_device_check(arena, osh_device_capture(arena, device, record_session, self, &self->graph));
}

void osh_replay_run(const osh_captured_run *run, int64_t replay_index, const osh_ort_binding *inputs,
                    osh_ort_binding *outputs) {
    osh_arena *arena = run->arena;
    const osh_ort_session *session = run->context.session;
    osh_device *device = run->context.device;
    for (int i = 0; i < session->inputs.count; i++) {
        if (inputs[i].is_on_device || !run->inputs[i].is_on_device)
            continue;
        size_t size = osh_datum_size(arena, &inputs[i].datum);
        osh_device_check(arena, device->copy(device, osh_view_bytes(run->inputs[i].datum.data, size),
                                             osh_view_bytes(inputs[i].datum.data, size)));
    }
    osh_device_check(arena, device->prepare_replay(device, replay_index));
    // From here on a kernel may wait for a peer, so no rank may still have to allocate, free or load anything.
    osh_device_check(arena, osh_run_barrier(run->context.host, "the start of a replay"));
    osh_device_check(arena, device->replay(device, run->graph));
    // A blocking download could otherwise hold up a peer that has yet to launch.
    osh_device_check(arena, device->synchronize(device));
    for (int i = 0; i < session->outputs.count; i++)
        if (!outputs[i].datum.kind)
            outputs[i].datum = run->outputs[i].datum;
}
