// The id keeps the ranks of different partitions from running together, so it depends on every byte of theirs. Reading
// the weights for it first would double the time of writing. So they are hashed as they are copied, and the id is put
// in each file last.
#include "loaders/write/writer.h"
#include "support/partition_id.h"
#include "support/text.h"

#include <assert.h>
#include <inttypes.h>
#include <string.h>

void osh_add_rank_file(osh_writer *writer, const char *name, ProtobufCBinaryData bytes) {
    // The key, then the tag and length of the value. Metadata follows the graph, whose weights may hold anything.
    static const char ENTRY[] = OSH_ID_KEY "\x12\x10" OSH_BLANK_ID;
    const uint8_t *entry = NULL, *end = bytes.data + bytes.len;
    for (const uint8_t *next = bytes.data; (next = memmem(next, (size_t)(end - next), ENTRY, strlen(ENTRY))); next++)
        entry = next;
    assert(entry || writer->partition->is_plain_model);
    writer->digest += osh_digest_at(name, 0, bytes.data, bytes.len);
    uint8_t *copy = osh_output_folder_add(writer->folder, name, bytes.data, bytes.len, 0);
    size_t offset = entry ? (size_t)(entry - bytes.data) + strlen(ENTRY) - OSH_ID_LENGTH : 0;
    if (entry)
        OSH_PUSH(writer->arena, &writer->blanks, (osh_blank){osh_format(writer->arena, "%s", name), copy, offset});
}

void osh_add_data_file(osh_writer *writer, const char *name, uint64_t size) {
    osh_output_folder_add(writer->folder, name, NULL, 0, size + strlen(OSH_DATA_MARK) + OSH_ID_LENGTH);
    OSH_PUSH(writer->arena, &writer->blanks, (osh_blank){osh_format(writer->arena, "%s", name), NULL, size, true});
}

void osh_fill_in_id(osh_writer *writer) {
    const osh_partition *partition = writer->partition;
    const osh_model_record *model = partition->model->loaded;
    uint64_t hash = osh_mix(writer->digest) ^ (model ? model->hash : 0);
    hash = osh_mix(hash) ^ osh_hash(partition->target, strlen(partition->target));
    for (int axis = 0; axis < partition->mesh.count; axis++)
        hash = osh_mix(hash) ^ (uint64_t)partition->mesh.sizes[axis];
    const char *marked = osh_format(writer->arena, OSH_DATA_MARK "%016" PRIx64, osh_mix(hash));
    writer->id = marked + strlen(OSH_DATA_MARK);
    OSH_EACH (blank, writer->blanks) {
        const char *text = blank->ends_data ? marked : writer->id;
        if (blank->in_memory)
            memcpy(blank->in_memory + blank->offset, text, OSH_ID_LENGTH);
        else
            osh_output_folder_put(writer->folder, blank->file, text, blank->offset);
    }
}
