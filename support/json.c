#include "support/json.h"

#include "support/mark.h"
#include "support/recognize.h"
#include "support/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static void release_json(void *document) {
    json_decref(document);
}

json_t *osh_own_json(osh_arena *arena, json_t *document) {
    osh_arena_defer(arena, release_json, document);
    return document;
}

json_t *osh_load_json(FILE *file, json_error_t *error) {
    *error = (json_error_t){.line = 1, .text = "unreadable"};
    return fscanf(file, OSH_BYTE_ORDER_MARK) == EOF && ferror(file) ? NULL
                                                                    : json_loadf(file, JSON_REJECT_DUPLICATES, error);
}

json_t *osh_read_json(osh_arena *arena, const char *path, const char *format, int max_version) {
    FILE *file = fopen(path, "rbe");
    if (!file)
        osh_fail(arena, "cannot read %s: %s", path, strerror(errno));
    json_error_t error;
    json_t *document = osh_load_json(file, &error);
    fclose(file);
    if (!document) {
        osh_refuse_placeholder(arena, path);
        osh_fail(arena, "%s, line %d, is not JSON in UTF-8: %s", path, error.line, error.text);
    }
    osh_own_json(arena, document);
    const char *found = json_string_value(json_object_get(document, "format"));
    if (!found || strcmp(found, format) != 0)
        osh_fail(arena, "%s must have the \"format\" \"%s\"%s", path, format,
                 found ? osh_format(arena, ", not \"%s\"", found) : "");
    if (!json_is_number(json_object_get(document, "version")))
        osh_fail(arena, "%s must have a number as its \"version\"", path);
    double found_version = json_number_value(json_object_get(document, "version"));
    if (found_version < 1 || found_version > max_version || found_version != (int)found_version)
        osh_fail(arena, "%s has format version %g, and this onnxshard reads %s %d", path, found_version,
                 max_version > 1 ? "versions 1 to" : "version", max_version);
    return document;
}

json_t *osh_json_name(osh_arena *arena, const char *name) {
    return name ? json_string(osh_printable(arena, name)) : json_null();
}

const char *osh_json_text(osh_arena *arena, json_t *document) {
    char *dumped = json_dumps(document, JSON_INDENT(1) | JSON_REAL_PRECISION(6));
    json_decref(document);
    if (!dumped)
        osh_fail(arena, "out of memory");
    osh_arena_defer(arena, free, dumped);
    return osh_format(arena, "%s\n", dumped);
}
