#include "tools/data_files.h"

#include "support/draft.h"
#include "support/sort.h"
#include "support/text.h"
#include "tools/data_proto.h"
#include "tools/npz.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef OSH_LIST(int) numbers;

static void close_folder(void *folder) {
    closedir(folder);
}

static const char *numbered_path(osh_arena *arena, const char *folder, const char *stem, int number) {
    return osh_format(arena, "%s/%s_%d.pb", folder, stem, number);
}

typedef struct contents {
    numbers numbers; // each N for which the folder has STEM_N.pb, in order
    bool has_others;
} contents;

static contents list_numbered(osh_arena *arena, const char *folder, const char *stem) {
    DIR *listing = opendir(folder);
    if (!listing)
        osh_fail(arena, "cannot read the folder %s: %s", folder, strerror(errno));
    osh_arena_defer(arena, close_folder, listing);
    numbers found = {0};
    bool has_others = false;
    for (const struct dirent *entry; (entry = readdir(listing));) {
        int number = (int)strtol(entry->d_name + strcspn(entry->d_name, "0123456789"), NULL, 10);
        if (number >= 0 && entry->d_type != DT_DIR &&
            !strcmp(entry->d_name, numbered_path(arena, "", stem, number) + 1))
            OSH_PUSH(arena, &found, number);
        else
            has_others |= strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
    }
    if (found.count)
        qsort(found.items, (size_t)found.count, sizeof *found.items, osh_compare_ints);
    return (contents){found, has_others};
}

osh_datum *osh_read_inputs(osh_arena *arena, const char *folder, const osh_value_info *ports, int count) {
    struct stat status;
    if (!stat(folder, &status) && S_ISREG(status.st_mode))
        return osh_read_npz(arena, folder, ports, count);
    return osh_read_data(arena, folder, "input", ports, count);
}

osh_datum *osh_read_data(osh_arena *arena, const char *folder, const char *stem, const osh_value_info *ports,
                         int count) {
    osh_datum *inputs = OSH_NEW(arena, osh_datum, count);
    const char **sources = OSH_NEW(arena, const char *, count);
    numbers found = list_numbered(arena, folder, stem).numbers;
    OSH_EACH (number, found) {
        const char *path = numbered_path(arena, folder, stem, *number), *name;
        const osh_value_info *port = *number < count ? &ports[*number] : &(osh_value_info){0};
        osh_datum input = osh_read_data_file(arena, path, port, &name);
        int index = *number;
        if (name && *name) {
            for (index = 0; index < count && strcmp(ports[index].name, name) != 0;)
                index++;
            if (index == count)
                osh_fail(arena, "%s holds '%s', which is not an %s of the model", path, name, stem);
        }
        if (index >= count)
            osh_fail(arena, "%s is one too many: the model has %d %ss", path, count, stem);
        if (sources[index])
            osh_fail(arena, "%s and %s are both the %s '%s'", sources[index], path, stem, ports[index].name);
        sources[index] = path;
        inputs[index] = input;
    }
    return inputs;
}

typedef struct file_sink {
    ProtobufCBuffer buffer;
    FILE *file;
} file_sink;

static void append_to_file(ProtobufCBuffer *buffer, size_t length, const uint8_t *data) {
    fwrite(data, 1, length, ((file_sink *)buffer)->file);
}

static void write_output(osh_arena *arena, const char *path, const char *shown, const osh_value_info *port,
                         const osh_datum *output) {
    const ProtobufCMessage *message = osh_datum_message(arena, port, output);
    size_t length = protobuf_c_message_get_packed_size(message);
    if (length > INT32_MAX)
        osh_fail(arena, "output '%s' is %s, and a .pb file holds 2 GiB at most", port->name,
                 osh_format_bytes(arena, (double)length));
    FILE *file = fopen(path, "wbx");
    if (file)
        protobuf_c_message_pack_to_buffer(message, &(file_sink){{append_to_file}, file}.buffer);
    bool written = file && !ferror(file);
    if ((file && fclose(file)) || !written)
        osh_fail(arena, "cannot write '%s': %s", shown, strerror(errno));
}

// Whether swapping the folder would lose nothing but STEM_N.pb.
static bool is_replaceable(osh_arena *arena, const char *folder, const char *stem) {
    struct stat own, parent;
    if (stat(folder, &own))
        return true;
    const char *above = osh_format(arena, "%s/..", folder);
    return !list_numbered(arena, folder, stem).has_others && !osh_is_same_file(folder, ".") && !access(above, W_OK) &&
           !stat(above, &parent) && own.st_dev == parent.st_dev;
}

static void replace_one_by_one(osh_arena *arena, const char *draft, const char *folder, const char *stem, int count) {
    osh_lock_folder(arena, folder);
    numbers old = list_numbered(arena, folder, stem).numbers;
    OSH_EACH (number, old)
        if (unlink(numbered_path(arena, folder, stem, *number)))
            osh_fail(arena, "cannot replace the %ss in %s: %s", stem, folder, strerror(errno));
    for (int i = count - 1; i >= 0; i--)
        if (rename(numbered_path(arena, draft, stem, i), numbered_path(arena, folder, stem, i)))
            osh_fail(arena, "cannot write in %s: %s", folder, strerror(errno));
}

void osh_write_data(osh_arena *outer, const char *path, const char *stem, const osh_value_info *ports,
                    const osh_datum *datums, int count) {
    osh_arena *arena = osh_arena_child(outer);
    const char *folder = osh_resolve_path(arena, path);
    bool swaps = is_replaceable(arena, folder, stem);
    const char *draft = osh_draft_folder(arena, swaps ? osh_make_parent(arena, folder) : folder, path);
    for (int i = 0; i < count; i++) {
        osh_arena *scratch = osh_arena_child(arena);
        if (datums[i].kind || !ports[i].has_default)
            write_output(scratch, numbered_path(arena, draft, stem, i), path, &ports[i], &datums[i]);
        osh_arena_free(scratch);
    }
    if (!swaps || !is_replaceable(arena, folder, stem) || !osh_swap_folder(arena, draft, folder))
        replace_one_by_one(arena, draft, folder, stem, count);
    osh_arena_free(arena);
}
