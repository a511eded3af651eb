#include "support/draft.h"

#include "support/text.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

struct osh_draft_file {
    osh_arena *arena;
    const char *shown, *path, *folder, *draft;
    int descriptor; // holds the draft's lock
    bool is_folder, committed;
};

static void check(const osh_draft_file *file, bool succeeded) {
    if (!succeeded)
        osh_fail(file->arena, "cannot write '%s': %s", file->shown, strerror(errno));
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind;
    return place->level ? remove(path) : 0;
}

int osh_empty_folder(const char *path) {
    return nftw(path, remove_entry, 2, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
}

static void close_draft(void *resource) {
    const osh_draft_file *file = resource;
    if (file->is_folder)
        osh_empty_folder(file->draft);
    if (!file->committed)
        remove(file->draft);
    close(file->descriptor);
}

bool osh_is_same_file(const char *one, const char *other) {
    struct stat a, b;
    return !stat(one, &a) && !stat(other, &b) && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
}

// Takes over a draft that a killed run left. One that is locked, or was committed meanwhile, is another run's.
static bool claim(osh_draft_file *file) {
    struct stat opened, named;
    if (!lstat(file->draft, &named) && (named.st_uid != geteuid() || S_ISDIR(named.st_mode) != file->is_folder))
        return false;
    check(file, !file->is_folder || !mkdir(file->draft, 0700) || errno == EEXIST);
    int mode = file->is_folder ? O_RDONLY | O_DIRECTORY : O_WRONLY | O_CREAT;
    file->descriptor = open(file->draft, mode | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0666);
    if (file->descriptor < 0 && file->is_folder && errno == ENOENT)
        return false;
    check(file, file->descriptor >= 0);
    bool is_locked = flock(file->descriptor, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK;
    if (!is_locked && !fstat(file->descriptor, &opened) && !stat(file->draft, &named) && opened.st_ino == named.st_ino)
        return true;
    close(file->descriptor);
    return false;
}

static void claim_free_name(osh_draft_file *file) {
    const char *name = basename(osh_format(file->arena, "%s", file->path));
    int attempt = 0;
    do
        file->draft = osh_format(file->arena, "%s/.%.200s.onnxshard-draft.%d", file->folder, name, attempt++);
    while (!claim(file));
    osh_arena_defer(file->arena, close_draft, file);
}

const char *osh_draft_folder(osh_arena *arena, const char *parent, const char *path) {
    osh_draft_file *file = OSH_NEW(arena, osh_draft_file, 1);
    *file = (osh_draft_file){arena, path, path, parent, .is_folder = true};
    claim_free_name(file);
    const char *folder = osh_format(arena, "%s/new", file->draft);
    check(file, !osh_empty_folder(file->draft) && !mkdir(folder, 0777));
    struct stat status;
    if (!stat(path, &status)) // a private folder stays private
        chmod(folder, (status.st_mode & 07777) | S_IRWXU);
    return folder;
}

bool osh_swap_folder(osh_arena *arena, const char *draft, const char *path) {
    if (!rename(draft, path) || !renameat2(AT_FDCWD, draft, AT_FDCWD, path, RENAME_EXCHANGE))
        return true;
    if (errno != EINVAL && errno != ENOSYS)
        return false;
    // A network file system needs two steps. A kill between them leaves the earlier folder where no run removes it.
    const char *aside = osh_format(arena, "%s.earlier.%d", path, (int)gettid());
    if (rename(path, aside))
        return false;
    int error = rename(draft, path) ? errno : 0;
    rename(aside, error ? path : draft);
    errno = error;
    return !error;
}

const char *osh_resolve_path(osh_arena *arena, const char *path) {
    char *resolved = realpath(path, NULL);
    osh_arena_defer(arena, free, resolved);
    return resolved ? resolved : path;
}

const char *osh_make_parent(osh_arena *arena, const char *path) {
    char *parent = osh_format(arena, "%s", dirname(osh_format(arena, "%s", path)));
    int error = osh_make_folders(parent);
    if (error)
        osh_fail(arena, "cannot write '%s': %s", path, strerror(error));
    return parent;
}

osh_draft_file *osh_draft_begin(osh_arena *arena, const char *path) {
    struct stat status;
    bool exists = !stat(path, &status);
    if (exists && !S_ISREG(status.st_mode))
        osh_fail(arena, "cannot write '%s': it is not a regular file", path);
    osh_draft_file *file = OSH_NEW(arena, osh_draft_file, 1);
    *file = (osh_draft_file){arena, path, osh_resolve_path(arena, path)};
    file->folder = dirname(osh_format(arena, "%s", file->path));
    claim_free_name(file);
    check(file, !ftruncate(file->descriptor, 0));
    if (exists) // a private file stays private
        fchmod(file->descriptor, (status.st_mode & 0777) | S_IWUSR);
    return file;
}

void osh_draft_append(osh_draft_file *file, const void *bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t written = write(file->descriptor, (const char *)bytes + done, size - done);
        check(file, written >= 0 || errno == EINTR);
        done += written > 0 ? (size_t)written : 0;
    }
}

void osh_draft_commit(osh_draft_file *file) {
    check(file, !fsync(file->descriptor) && !rename(file->draft, file->path));
    file->committed = true;
}

static void close_descriptor(void *descriptor) {
    close(*(int *)descriptor);
}

void osh_lock_folder(osh_arena *arena, const char *path) {
    int *descriptor = OSH_NEW(arena, int, 1);
    *descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    osh_arena_defer(arena, close_descriptor, descriptor);
    flock(*descriptor, LOCK_EX);
}

void osh_draft_commit_with_data(osh_draft_file *file, osh_draft_file *data) {
    osh_arena *turn = osh_arena_child(file->arena);
    if (data) {
        check(data, !fsync(data->descriptor));
        check(file, !fsync(file->descriptor));
        osh_lock_folder(turn, file->folder);
        check(file, !unlink(file->path) || errno == ENOENT);
        osh_draft_commit(data);
    }
    osh_draft_commit(file);
    osh_arena_free(turn);
}

int osh_make_folders(char *path) {
    int error = 0;
    for (char *end = path; end && !error;) {
        end = strchr(end + 1, '/');
        if (end)
            *end = '\0';
        if (access(path, F_OK) && mkdir(path, 0777) && errno != EEXIST)
            error = errno;
        if (end)
            *end = '/';
    }
    return error;
}
