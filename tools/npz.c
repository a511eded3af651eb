// libzip reads the archive. Each member is in NumPy's .npy format (numpy.lib.format): a magic string, a version, the
// length of a header such as {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }, and the elements.
#include "tools/npz.h"

#include "runtime/session/datum.h"
#include "support/recognize.h"
#include "support/suggest.h"
#include "support/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zip.h>

enum { LONGEST_HEADER = 10000, MOST_DIMENSIONS = 64 };

typedef struct member {
    osh_arena *arena;
    const char *label;
    zip_file_t *file;
    uint64_t unread; // bytes
} member;

static _Noreturn void refuse(const member *in, const char *reason) {
    osh_fail(in->arena, "%s %s", in->label, reason);
}

// Followed by a NUL.
static char *take(member *in, size_t size) {
    if (size > in->unread)
        refuse(in, "is cut short");
    char *bytes = osh_alloc(in->arena, size + 1, 1);
    in->unread -= size;
    // Asking for more than is left makes libzip compare the checksum.
    if (zip_fread(in->file, bytes, size) != (zip_int64_t)size || (!in->unread && zip_fread(in->file, &(char){0}, 1)))
        refuse(in, osh_format(in->arena, "is damaged: %s", zip_file_strerror(in->file)));
    return bytes;
}

static const char *read_header(member *in) {
    const char *start = take(in, 8);
    if (memcmp(start, "\x93NUMPY", 6) != 0 || start[6] < 1 || start[6] > 3)
        refuse(in, "is not a NumPy array");
    uint32_t length = 0;
    size_t width = start[6] == 1 ? 2 : 4;
    memcpy(&length, take(in, width), width);
    if (length > LONGEST_HEADER)
        refuse(in, "has too long a header");
    return take(in, length);
}

static const char *field(const member *in, const char *header, const char *key) {
    const char *found = strstr(header, osh_format(in->arena, "'%s':", key));
    if (!found)
        refuse(in, osh_format(in->arena, "has no %s in its header", key));
    found += strlen(key) + strlen("'':");
    return found + strspn(found, " ");
}

static void read_shape(const member *in, const char *text, osh_datum *tensor) {
    int64_t *shape = OSH_NEW(in->arena, int64_t, MOST_DIMENSIONS);
    for (text += *text == '('; *text != ')'; text += strspn(text, ", ")) {
        char *end;
        int64_t size = strtoll(text, &end, 10);
        if (end == text || tensor->count == MOST_DIMENSIONS)
            refuse(in, "has a malformed shape");
        shape[tensor->count++] = size;
        text = end;
    }
    tensor->shape = shape;
}

static osh_dtype find_type(char kind, size_t size) {
    static const struct {
        char kind;
        osh_dtype type;
    } types[] = {{'b', OSH_BOOL},   {'i', OSH_INT8},    {'i', OSH_INT16},   {'i', OSH_INT32},
                 {'i', OSH_INT64},  {'u', OSH_UINT8},   {'u', OSH_UINT16},  {'u', OSH_UINT32},
                 {'u', OSH_UINT64}, {'f', OSH_FLOAT16}, {'f', OSH_FLOAT32}, {'f', OSH_FLOAT64}};
    for (int i = 0; i < OSH_COUNT(types); i++)
        if (types[i].kind == kind && (size_t)osh_dtype_bits(types[i].type) / 8 == size)
            return types[i].type;
    return OSH_UNTYPED;
}

static void reverse_bytes(char *elements, size_t count, size_t size) {
    for (char *element = elements; element < elements + count * size; element += size) {
        for (char *low = element, *high = element + size - 1; low < high; low++, high--) {
            char byte = *low;
            *low = *high, *high = byte;
        }
    }
}

// NumPy saves a transposed array as it lies in memory: with the first index changing fastest.
static const char *to_row_major(osh_arena *arena, const osh_datum *tensor, size_t size) {
    size_t count = osh_datum_elements(arena, tensor);
    char *ordered = osh_alloc(arena, count, size);
    for (size_t from = 0; from < count; from++) {
        size_t to = 0, rest = from;
        for (int64_t d = 0; d < tensor->count; rest /= (size_t)tensor->shape[d++])
            to = to * (size_t)tensor->shape[d] + rest % (size_t)tensor->shape[d];
        memcpy(ordered + to * size, (const char *)tensor->data + from * size, size);
    }
    return ordered;
}

static osh_datum read_array(member *in) {
    const char *header = read_header(in), *descr = field(in, header, "descr");
    bool simple = strlen(descr) > 3 && descr[0] == '\'';
    size_t size = simple ? strtoul(descr + 3, NULL, 10) : 0;
    osh_datum tensor = {OSH_DATUM_TENSOR, simple ? (int32_t)find_type(descr[2], size) : 0};
    if (!tensor.type)
        refuse(in, osh_format(in->arena, "has the type %.*s, which only a .pb file can give", (int)strcspn(descr, ","),
                              descr));
    read_shape(in, field(in, header, "shape"), &tensor);
    if (in->unread != osh_datum_size(in->arena, &tensor))
        refuse(in, osh_format(in->arena, "has the wrong length for %s", osh_datum_describe(in->arena, &tensor)));
    char *elements = take(in, in->unread);
    if (descr[1] == '>')
        reverse_bytes(elements, osh_datum_elements(in->arena, &tensor), size);
    tensor.data = elements;
    if (*field(in, header, "fortran_order") == 'T')
        tensor.data = to_row_major(in->arena, &tensor, size);
    return tensor;
}

static int find_port(const member *in, const char *name, const osh_value_info *ports, int count) {
    osh_guess guess = {name};
    for (int i = 0; i < count; i++) {
        if (!strcmp(name, ports[i].name))
            return i;
        osh_consider(&guess, ports[i].name);
    }
    for (int i = 0; i < count; i++)
        if (!strcmp(name, osh_format(in->arena, "arr_%d", i)))
            return i;
    refuse(in, osh_format(in->arena, "is not an input of the model%s", osh_suggestion(in->arena, &guess, "")));
}

static void close_archive(void *archive) {
    zip_discard(archive);
}

static void close_member(void *file) {
    zip_fclose(file);
}

static zip_t *open_archive(osh_arena *arena, const char *path) {
    int code;
    zip_t *archive = zip_open(path, ZIP_RDONLY, &code);
    if (!archive) {
        osh_refuse_placeholder(arena, path);
        zip_error_t error;
        char reason[200];
        zip_error_init_with_code(&error, code);
        snprintf(reason, sizeof reason, "%s", zip_error_strerror(&error));
        zip_error_fini(&error);
        osh_fail(arena, "%s is neither a folder of inputs nor a .npz file: %s", path, reason);
    }
    osh_arena_defer(arena, close_archive, archive);
    return archive;
}

osh_datum *osh_read_npz(osh_arena *arena, const char *path, const osh_value_info *ports, int count) {
    zip_t *archive = open_archive(arena, path);
    osh_datum *inputs = OSH_NEW(arena, osh_datum, count);
    for (zip_uint64_t index = 0; index < (zip_uint64_t)zip_get_num_entries(archive, 0); index++) {
        zip_stat_t entry;
        zip_file_t *file = zip_stat_index(archive, index, 0, &entry) ? NULL : zip_fopen_index(archive, index, 0);
        if (!file)
            osh_fail(arena, "cannot read %s: %s", path, zip_strerror(archive));
        osh_arena_defer(arena, close_member, file);
        char *name = osh_format(arena, "%s", entry.name), *suffix = strrchr(name, '.');
        if (suffix && !strcmp(suffix, ".npy"))
            *suffix = '\0';
        member in = {arena, osh_format(arena, "'%s' in %s", name, path), file, entry.size};
        int port = find_port(&in, name, ports, count);
        if (inputs[port].kind)
            refuse(&in, osh_format(arena, "gives the input '%s' a second time", ports[port].name));
        inputs[port] = read_array(&in);
    }
    return inputs;
}
