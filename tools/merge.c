// The command `merge`.
#include "loaders/onnx.h"
#include "loaders/skeleton.h"
#include "runtime/session/manifest.h"
#include "runtime/state/safetensors.h"
#include "support/draft.h"
#include "support/text.h"
#include "tools/cli.h"
#include "tools/commands.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

// The checkpoint's tensors for the state that training added, as weights by name.
static osh_map read_trained(osh_arena *arena, const osh_manifest *folder, const char *path) {
    osh_map saved = {0}, trained = {0};
    osh_checkpoint checkpoint = osh_checkpoint_read(arena, path);
    OSH_EACH (entry, checkpoint)
        *osh_name_slot(arena, &saved, entry->name) = &entry->tensor;
    for (int i = folder->model_inputs; i < folder->input_count; i++) {
        const char *name = folder->feeds.items[i].port.name;
        const osh_datum *tensor = osh_name_get(&saved, name);
        if (folder->feeds.items[i].pair < 0)
            continue;
        if (!tensor)
            osh_fail(arena, "%s is a checkpoint of another model or optimiser: it lacks '%s'", path, name);
        osh_weight weight = {tensor->type, (int)tensor->count, tensor->shape, tensor->data,
                             osh_datum_size(arena, tensor)};
        *osh_name_slot(arena, &trained, name) = OSH_COPY(arena, osh_weight, &weight, 1);
    }
    if (!trained.count)
        osh_fail(arena, "%s has no optimiser, so it takes no checkpoint", folder->path);
    return trained;
}

static void refuse_own_files(osh_arena *arena, const osh_manifest *folder, const char *checkpoint, const char *model) {
    static const char OWN[] =
        "@(" OSH_CHECKPOINT_FILE "|" OSH_SKELETON_FILE "|manifest.json|rank+([0-9])?(.stage+([0-9])).onnx?(.data))";
    bool is_own = checkpoint && osh_is_same_file(model, checkpoint);
    DIR *listing = opendir(folder->path);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        is_own |= !fnmatch(OWN, entry->d_name, FNM_EXTMATCH) &&
                  osh_is_same_file(model, osh_format(arena, "%s/%s", folder->path, entry->d_name));
    if (listing)
        closedir(listing);
    if (is_own)
        osh_fail(arena, "will not replace '%s', which is part of what is being merged", model);
}

static void merge(const osh_arguments *arguments) {
    osh_arena *arena = arguments->arena;
    const char *path = arguments->operands[0], *model = osh_required_argument(arguments, "output");
    const char *checkpoint = osh_argument(arguments, "checkpoint");
    const char *usual = osh_format(arena, "%s/" OSH_CHECKPOINT_FILE, path);
    checkpoint = checkpoint || access(usual, F_OK) ? checkpoint : usual;
    const osh_manifest *folder = osh_manifest_read(arena, path);
    refuse_own_files(arena, folder, checkpoint, model);
    osh_map trained = checkpoint ? read_trained(arena, folder, checkpoint) : (osh_map){0};
    osh_merge_partition(arena, path, &trained, model);
    printf("wrote %s, with the weights of %s\n", osh_printable(arena, model),
           osh_printable(arena, checkpoint ? checkpoint : "the rank files"));
}

int osh_merge_command(int argc, char **argv) {
    static const osh_option options[] = {
        {"output", 'o', "MODEL", "the model to write; above 1 GiB its weights go to MODEL.data"},
        {"checkpoint", 0, "FILE", "trained weights (default: DIR/" OSH_CHECKPOINT_FILE ", if it exists)"},
        {0}};
    static const osh_syntax syntax = {"merge DIR -o MODEL [options]",
                                      "Puts the weights of the ranks in DIR back into one ordinary ONNX model.\n\n"
                                      "  onnxshard merge ranks -o trained.onnx",
                                      1,
                                      {options}};
    return osh_execute(&syntax, argc, argv, merge);
}
