#include "loaders/write/folder.h"

#include "loaders/onnx.h"
#include "loaders/skeleton.h"
#include "loaders/write/stream.h"
#include "support/draft.h"
#include "support/json.h"
#include "support/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { OPEN_FOLDER = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC, COMMIT_ATTEMPTS = 100 };

void osh_output_folder_check(const osh_output_folder *folder, int error) {
    if (error)
        osh_fail(folder->arena, "cannot write '%s': %s", folder->shown, strerror(error));
}

static bool is_result_file(const char *name, size_t ranks) {
    if (strncmp(name, "rank", strlen("rank")) != 0)
        return !strcmp(name, OSH_MANIFEST_FILE) || !strcmp(name, OSH_SKELETON_FILE);
    char *rest, model[32], data[32], stage[48];
    unsigned long rank = strtoul(name + strlen("rank"), &rest, 10);
    snprintf(stage, sizeof stage, OSH_STAGE_FILE, (int)rank, (int)strtol(rest + strcspn(rest, "0123456789"), NULL, 10));
    snprintf(model, sizeof model, OSH_RANK_FILE, (int)rank);
    snprintf(data, sizeof data, OSH_DATA_FILE, (int)rank);
    return rank < ranks && (!strcmp(name, model) || !strcmp(name, data) || !strcmp(name, stage));
}

static const char *next_name(DIR *listing) {
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            return entry->d_name;
    return NULL;
}

static DIR *open_listing(const char *path) {
    int descriptor = open(path, OPEN_FOLDER);
    DIR *listing = descriptor < 0 ? NULL : fdopendir(descriptor);
    if (descriptor >= 0 && !listing)
        close(descriptor);
    return listing;
}

// 0 unless the folder has a manifest of ours.
static size_t ranks_in_manifest(int folder) {
    int descriptor = openat(folder, OSH_MANIFEST_FILE, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (descriptor < 0)
        return 0;
    FILE *file = fdopen(descriptor, "r");
    json_t *manifest = file ? osh_load_json(file, &(json_error_t){0}) : NULL;
    const char *format = json_string_value(json_object_get(manifest, "format"));
    size_t ranks = format && !strcmp(format, "onnxshard") ? json_array_size(json_object_get(manifest, "ranks")) : 0;
    json_decref(manifest);
    file ? fclose(file) : close(descriptor);
    return ranks;
}

static bool is_same_file(const struct stat *status, dev_t device, ino_t inode) {
    return status->st_dev == device && status->st_ino == inode;
}

static bool is_input(const osh_output_folder *folder, const struct stat *status) {
    for (int i = 0; folder->input && i < folder->input->files.count; i++)
        if (is_same_file(status, folder->input->files.items[i]->device, folder->input->files.items[i]->inode))
            return true;
    return false;
}

static bool is_at(const struct stat *status, const char *path) {
    struct stat other;
    return !stat(path, &other) && is_same_file(status, other.st_dev, other.st_ino);
}

// Fails unless the place may be taken. False when another run took it during the check.
static bool check_place(const osh_output_folder *folder) {
    DIR *listing = open_listing(folder->path);
    if (!listing && (errno == ENOTDIR || errno == ELOOP))
        osh_fail(folder->arena, "'%s' exists and is not a folder", folder->shown);
    if (!listing) {
        osh_output_folder_check(folder, errno == ENOENT ? 0 : errno);
        return true;
    }
    size_t ranks = ranks_in_manifest(dirfd(listing));
    char obstacle[NAME_MAX + 1] = "";
    bool holds_input = false;
    struct stat status;
    for (const char *name; !holds_input && (name = next_name(listing));) {
        bool found = !fstatat(dirfd(listing), name, &status, AT_SYMLINK_NOFOLLOW);
        holds_input = found && is_input(folder, &status);
        if (holds_input || !found || !ranks || !S_ISREG(status.st_mode) || !is_result_file(name, ranks))
            snprintf(obstacle, sizeof obstacle, "%s", name);
    }
    bool unchanged = !fstat(dirfd(listing), &status) && is_at(&status, folder->path);
    closedir(listing);
    if (unchanged && *obstacle)
        osh_fail(folder->arena, "will not replace '%s': it holds '%s', which is %s", folder->shown, obstacle,
                 holds_input ? "the input" : "not part of an earlier result");
    return unchanged;
}

static void close_draft(void *resource) {
    close(((const osh_output_folder *)resource)->descriptor);
}

osh_output_folder *osh_output_folder_begin(osh_arena *arena, const char *path, const osh_model_record *input) {
    osh_output_folder *folder = OSH_NEW(arena, osh_output_folder, 1);
    if (!*path)
        osh_fail(arena, "the output folder has no name");
    // The result replaces the folder behind a link.
    *folder = (osh_output_folder){arena, input, path, osh_resolve_path(arena, path)};
    const char *above = osh_make_parent(arena, folder->path);
    check_place(folder);
    struct stat existing, parent;
    bool exists = !stat(folder->path, &existing);
    if (exists && (is_at(&existing, ".") || (!stat(above, &parent) && parent.st_dev != existing.st_dev)))
        osh_fail(arena, "cannot replace '%s', which is %s; name a folder inside it", path,
                 is_at(&existing, ".") ? "the current folder" : "a mount point");
    folder->draft = osh_draft_folder(arena, above, path);
    folder->descriptor = open(folder->draft, OPEN_FOLDER);
    osh_output_folder_check(folder, folder->descriptor < 0 ? errno : 0);
    osh_arena_defer(arena, close_draft, folder);
    return folder;
}

uint8_t *osh_output_folder_add(const osh_output_folder *folder, const char *name, const void *bytes, size_t size,
                               uint64_t room) {
    if (folder->memory) {
        osh_arena *arena = folder->memory->arena;
        uint8_t *copy = osh_copy(arena, bytes, size, 1);
        OSH_PUSH(arena, &folder->memory->files, (osh_buffer){osh_format(arena, "%s", name), copy, size});
        return copy;
    }
    int descriptor = openat(folder->descriptor, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    osh_output_folder_check(folder, descriptor < 0 ? errno : 0);
    int error = osh_write_at(descriptor, bytes, size, 0);
    // Reserved blocks are faster to fill, and a disk that is too small shows before any weight is copied.
    if (!error && room && fallocate(descriptor, 0, (off_t)size, (off_t)room) && errno != EOPNOTSUPP && errno != EINTR)
        error = errno;
    osh_output_folder_check(folder, close(descriptor) && !error ? errno : error);
    return NULL;
}

void osh_output_folder_put(const osh_output_folder *folder, const char *name, const char *text, uint64_t offset) {
    int descriptor = openat(folder->descriptor, name, O_WRONLY | O_CLOEXEC);
    osh_output_folder_check(folder, descriptor < 0 ? errno : 0);
    int error = osh_write_at(descriptor, text, strlen(text), offset);
    osh_output_folder_check(folder, close(descriptor) && !error ? errno : error);
}

void osh_output_folder_commit(const osh_output_folder *folder) {
    for (int attempt = 0; attempt < COMMIT_ATTEMPTS; attempt++) {
        if (!check_place(folder))
            continue;
        if (osh_swap_folder(folder->arena, folder->draft, folder->path))
            return;
        osh_output_folder_check(folder, errno == ENOENT ? 0 : errno);
    }
    osh_output_folder_check(folder, EBUSY);
}
