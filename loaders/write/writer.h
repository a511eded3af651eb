// The steps of writing a partition, and the state that they share.
#ifndef OSH_LOADERS_WRITE_WRITER_H
#define OSH_LOADERS_WRITE_WRITER_H

#include "loaders/onnx.h"
#include "loaders/proto.h"
#include "loaders/write/folder.h"
#include "loaders/write/state_analysis.h"
#include "loaders/write/stream.h"

// A tensor of the model that the manifest locates, under a name that no other tensor takes on any rank.
typedef struct osh_listed {
    const osh_value *value; // in the partition's graph
    const char *name;
} osh_listed;

// A place in a file that waits for the id.
typedef struct osh_blank {
    const char *file;
    uint8_t *in_memory; // the file's bytes, or NULL
    uint64_t offset;
    bool ends_data;
} osh_blank;

typedef struct osh_writer {
    const osh_partition *partition;
    osh_context *cx;
    osh_arena *arena;
    osh_output_folder *folder;
    const char *id;  // once the ranks are written
    uint64_t digest; // of their files so far
    OSH_LIST(osh_blank) blanks;
    osh_trail trail;

    OSH_LIST(osh_listed *) listed;
    osh_map listed_by_original; // by its name
    osh_map reserved_names;
    osh_map tilings, tilings_by_source; // the weights' parts so far, and a complete set for each TensorProto
    bool *takes_size;                   // by symbol: some rank has an input for it

    osh_state_analysis state_analysis;

    OSH_LIST(struct json_t *) schedules; // by rank, if they are staged

    osh_map partition_weights; // by address: those of the partition's graph, whose bytes outlive each rank's arena
    // The large weights of the ranks that were written since the last streaming.
    osh_arena *batch;
    OSH_LIST(osh_copy_task) transfers;
    size_t batch_size;
} osh_writer;

// One rank, in an arena of its own.
typedef struct osh_rank_writer {
    osh_writer *writer;
    osh_arena *arena;
    int rank, coords[OSH_MAX_AXES];
    const osh_graph *graph;
    osh_numbering all;
    const char **value_names, **node_names; // by id
    const osh_value **stored_as;            // by id: of a constant, the first one that holds the same
    osh_map stored_in;                      // by graph: the osh_values that it stores
    const char *data_file;
    uint64_t data_size, inline_size;
    osh_map size_names;
    OSH_LIST(Onnx__OperatorSetIdProto *) imports;
} osh_rank_writer;

// id.c: sixteen hex digits that depend on the model and on all that the ranks hold.
#define OSH_BLANK_ID "0000000000000000"
// Writes a model whose metadata has the blank id.
void osh_add_rank_file(osh_writer *writer, const char *name, ProtobufCBinaryData bytes);
// Makes room for `size` bytes of weights.
void osh_add_data_file(osh_writer *writer, const char *name, uint64_t size);
void osh_fill_in_id(osh_writer *writer);

// names.c
void osh_list_tensors(osh_writer *writer);
void osh_name_rank(osh_rank_writer *out);

// constants.c
void osh_find_constants(osh_rank_writer *out);
// Adds the initializers, and queues the large ones' bytes.
void osh_encode_constants(osh_rank_writer *out, const osh_graph *graph, Onnx__GraphProto *proto);
void osh_require_data(osh_arena *arena, const osh_weight *weight);

// rank.c: writes one rank's model, and makes room for its data.
void osh_write_rank(osh_writer *writer, osh_arena *arena, int rank, const osh_graph *graph);

// functions.c: adds the model-local functions that the rank's graph calls to `model`.
void osh_encode_functions(const osh_rank_writer *writer, Onnx__ModelProto *model);

// skeleton.c
void osh_note_part(osh_rank_writer *out, const osh_value *value, const osh_runs *runs, const char *name);
void osh_write_skeleton(const osh_writer *writer);

Onnx__ValueInfoProto *osh_describe_value(osh_rank_writer *out, const osh_value *value, const char *name);

// stages.c: writes the model as several files, and adds its schedule to the writer's.
void osh_write_stages(osh_rank_writer *out, const Onnx__ModelProto *whole);

// manifest.c
// JSON has no way to hold bytes that are not UTF-8, so those appear as \xNN.
struct json_t *osh_manifest_text(osh_arena *arena, const char *string);
// Whether the manifest can express these steps, for an input or output or else for an entry of `tensors`.
bool osh_can_describe(const osh_step *steps, bool at_boundary);
void osh_write_manifest(const osh_writer *writer);

#endif
