// The project's JSON files, each of which names its format and version.
#ifndef OSH_SUPPORT_JSON_H
#define OSH_SUPPORT_JSON_H

#include "support/arena.h"

#include <jansson.h>

// Hands a document, or NULL, to the arena.
json_t *osh_own_json(osh_arena *arena, json_t *document);
// Any document, with or without a byte order mark. NULL sets `error`.
json_t *osh_load_json(FILE *file, json_error_t *error);
// Takes any version from 1 to `max_version`. The document belongs to the arena.
json_t *osh_read_json(osh_arena *arena, const char *path, const char *format, int max_version);
// Takes over the document, and returns it as text that ends in a newline.
const char *osh_json_text(osh_arena *arena, json_t *document);

// A name from a model, made printable; null for NULL.
json_t *osh_json_name(osh_arena *arena, const char *name);

#endif
