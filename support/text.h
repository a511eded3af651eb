// Strings built in an arena.
#ifndef OSH_SUPPORT_TEXT_H
#define OSH_SUPPORT_TEXT_H

#include "support/arena.h"

#include <stdint.h>

// Start one as `osh_text text = {.arena = arena}`.
typedef struct osh_text {
    osh_arena *arena;
    char *bytes;
    size_t length, capacity;
} osh_text;

void osh_append(osh_text *text, const char *format, ...) OSH_PRINTF(2);
const char *osh_text_string(const osh_text *text);
char *osh_format(osh_arena *arena, const char *format, ...) OSH_PRINTF(2);

// One line that is safe on a terminal and valid in JSON: control characters and invalid UTF-8 become \xNN.
const char *osh_printable(osh_arena *arena, const char *string);
// A path that dlopen takes as it is: given a bare name, it would search the system's folders.
const char *osh_library_path(osh_arena *arena, const char *path);
// Whether all of `text` is a decimal number from `least` to `most`.
bool osh_parse_integer(const char *text, int64_t least, int64_t most, int64_t *value);
// "1.5 MiB"
const char *osh_format_bytes(osh_arena *arena, double bytes);
// "1.25 ms"
const char *osh_format_time(osh_arena *arena, double seconds);
// "3.10 GFLOP"
const char *osh_format_work(osh_arena *arena, double work);

#endif
