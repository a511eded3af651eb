#include "tools/snapshot.h"

#include "runtime/onnxruntime/protobuf.h"
#include "support/draft.h"
#include "support/json.h"
#include "support/text.h"
#include "tools/output_file.h"
#include "tools/plan.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <unistd.h>

static const char FORMAT[] = "onnxshard-snapshot", INDEX[] = "snapshot.json", OUTLINE[] = "plan.txt";
enum { VERSION = 1, MOST_SETS = 100000 };

static const char *inside(osh_arena *arena, const char *folder, const char *name) {
    return osh_format(arena, "%s/%s", folder, name);
}

bool osh_snapshot_exists(osh_arena *arena, const char *path) {
    return !access(inside(arena, path, INDEX), F_OK);
}

const char *osh_snapshot_set(osh_arena *arena, const osh_snapshot *snapshot, int index) {
    return osh_format(arena, "%s/test_data_set_%d", snapshot->path, index);
}

static osh_given_option read_option(osh_arena *arena, const char *path, const json_t *entry) {
    const char *text = json_is_string(entry) ? json_string_value(entry) : "", *end = strchrnul(text, ' ');
    osh_given_option option = {osh_format(arena, "%.*s", (int)(end - text), text), *end ? end + 1 : ""};
    if (!osh_is_planning_option(option.name))
        osh_fail(arena, "%s lists '%s', which is not a planning option", path, text);
    return option;
}

osh_snapshot osh_read_snapshot(osh_arena *arena, const char *path) {
    const char *index = inside(arena, path, INDEX);
    json_t *options, *entry;
    int sets, given;
    if (json_unpack(osh_read_json(arena, index, FORMAT, VERSION), "{sosisb}", "options", &options, "sets", &sets,
                    "given_inputs", &given) ||
        !json_is_array(options) || sets < 1 || sets > MOST_SETS)
        osh_fail(arena, "%s needs the list \"options\", the number of \"sets\", and \"given_inputs\"", index);
    osh_snapshot snapshot = {path, .index = index, .set_count = sets, .has_given_inputs = given};
    size_t position;
    json_array_foreach (options, position, entry)
        OSH_PUSH(arena, &snapshot.options, read_option(arena, index, entry));
    ProtobufCBinaryData outline = osh_proto_map(arena, inside(arena, path, OUTLINE));
    snapshot.outline = osh_format(arena, "%.*s", (int)outline.len, outline.len ? (const char *)outline.data : "");
    return snapshot;
}

static void close_listing(void *listing) {
    closedir(listing);
}

static void require_only_ours(osh_arena *arena, const char *folder, bool is_set) {
    DIR *listing = opendir(folder);
    if (!listing && errno == ENOENT)
        return;
    if (!listing)
        osh_fail(arena, "will not replace %s: %s", folder, strerror(errno));
    osh_arena *scratch = osh_arena_child(arena);
    osh_arena_defer(scratch, close_listing, listing);
    bool is_snapshot = osh_snapshot_exists(scratch, folder);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        const char *name = entry->d_name;
        if (is_snapshot && !fnmatch("test_data_set_+([0-9])", name, FNM_EXTMATCH))
            require_only_ours(scratch, inside(scratch, folder, name), true);
        else if (fnmatch(is_set        ? "@(.|..|@(in|out)put_+([0-9]).pb)"
                         : is_snapshot ? "@(.|..|snapshot.json|plan.txt)"
                                       : "@(.|..)",
                         name, FNM_EXTMATCH))
            osh_fail(arena, "will not replace %s: it holds '%s', which is not part of a snapshot", folder, name);
    }
    osh_arena_free(scratch);
}

osh_snapshot osh_begin_snapshot(osh_arena *arena, const char *path) {
    require_only_ours(arena, path, false);
    if (osh_is_same_file(path, "."))
        osh_fail(arena, "cannot replace '%s', which is the current folder; run from outside it", path);
    return (osh_snapshot){osh_draft_folder(arena, osh_make_parent(arena, osh_resolve_path(arena, path)), path)};
}

void osh_commit_snapshot(osh_arena *arena, const osh_snapshot *draft, const char *path) {
    json_t *options = json_array();
    int failed = 0;
    OSH_EACH (option, draft->options)
        failed |= json_array_append_new(options,
                                        json_sprintf("%s%s%s", option->name, *option->value ? " " : "", option->value));
    const char *index =
        osh_json_text(arena, json_pack("{sssisosisb}", "format", FORMAT, "version", VERSION, "options", options, "sets",
                                       draft->set_count, "given_inputs", draft->has_given_inputs));
    if (failed)
        osh_fail(arena, "the options of a snapshot must be UTF-8");
    osh_write_text_file(arena, inside(arena, draft->path, INDEX), index, NULL);
    osh_write_text_file(arena, inside(arena, draft->path, OUTLINE), draft->outline, NULL);

    require_only_ours(arena, path, false);
    if (!osh_swap_folder(arena, draft->path, osh_resolve_path(arena, path)))
        osh_fail(arena, "cannot write %s: %s", path, strerror(errno));
}
