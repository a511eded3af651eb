// The output folder: written beside its place and moved there whole.
#ifndef OSH_LOADERS_WRITE_FOLDER_H
#define OSH_LOADERS_WRITE_FOLDER_H

#include "loaders/records.h"
#include "support/partition_id.h"

#define OSH_MANIFEST_FILE "manifest.json"
#define OSH_RANK_FILE "rank%d.onnx"
#define OSH_STAGE_FILE "rank%d.stage%d.onnx"
typedef struct osh_output_folder {
    osh_arena *arena;
    const osh_model_record *input; // or NULL
    const char *shown;             // as the user gave it
    const char *path;
    const char *draft;          // the path that is written
    int descriptor;             // of the draft
    struct osh_buffers *memory; // if set, takes the files instead
} osh_output_folder;

// Fails unless `path` is absent, empty or an earlier result. Freeing the arena removes an unfinished draft.
osh_output_folder *osh_output_folder_begin(osh_arena *arena, const char *path, const osh_model_record *input);
// Adds a file that starts with `bytes` and has room for `room` more. Returns its bytes if it is in memory.
uint8_t *osh_output_folder_add(const osh_output_folder *folder, const char *name, const void *bytes, size_t size,
                               uint64_t room);
// Writes into a file that was added, and is not in memory.
void osh_output_folder_put(const osh_output_folder *folder, const char *name, const char *text, uint64_t offset);
// Fails if `error` is an errno.
void osh_output_folder_check(const osh_output_folder *folder, int error);
void osh_output_folder_commit(const osh_output_folder *folder);

#endif
