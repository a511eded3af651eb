// A file or folder that is written beside its place and moved there whole. The next run takes over a killed one's
// draft.
#ifndef OSH_SUPPORT_DRAFT_H
#define OSH_SUPPORT_DRAFT_H

#include "support/arena.h"

typedef struct osh_draft_file osh_draft_file;

// Fails unless `path` is absent or a regular file. Freeing the arena removes a draft that was not committed.
osh_draft_file *osh_draft_begin(osh_arena *arena, const char *path);
void osh_draft_append(osh_draft_file *file, const void *bytes, size_t size);
void osh_draft_commit(osh_draft_file *file);
// For a file that refers to `data`, which may be NULL. The earlier file goes first, so that it never meets the new
// data.
void osh_draft_commit_with_data(osh_draft_file *file, osh_draft_file *data);

// An empty folder, hidden in `parent`, that is meant for `path`. Freeing the arena removes whatever is then in its
// place.
const char *osh_draft_folder(osh_arena *arena, const char *parent, const char *path);
// Puts the draft at `path` in one step, and an earlier folder in the draft's place. False sets errno.
bool osh_swap_folder(osh_arena *arena, const char *draft, const char *path);
// Waits for other runs that have locked it, and holds the lock until the arena is freed.
void osh_lock_folder(osh_arena *arena, const char *path);
// Removes all that is in it, without following links. Returns 0 or sets errno.
int osh_empty_folder(const char *path);

// Without links, if it exists.
const char *osh_resolve_path(osh_arena *arena, const char *path);
// The folder that holds `path`, made if it is missing.
const char *osh_make_parent(osh_arena *arena, const char *path);

// Whether both paths exist and lead to one file.
bool osh_is_same_file(const char *one, const char *other);

// As `mkdir -p`. The path is changed only meanwhile. Returns 0 or an errno.
int osh_make_folders(char *path);

#endif
