#include "support/text.h"

#include <errno.h>
#include <locale.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#include <wctype.h>

static void append_list(osh_text *text, const char *format, va_list arguments) {
    char small[256];
    va_list again;
    va_copy(again, arguments);
    size_t added = (size_t)vsnprintf(small, sizeof small, format, arguments);
    if (text->length + added >= text->capacity) {
        text->capacity = 2 * text->length + added + 1;
        char *grown = OSH_NEW(text->arena, char, text->capacity);
        text->bytes = text->length ? memcpy(grown, text->bytes, text->length) : grown;
    }
    if (added < sizeof small)
        memcpy(text->bytes + text->length, small, added + 1);
    else
        vsnprintf(text->bytes + text->length, added + 1, format, again);
    va_end(again);
    text->length += added;
}

void osh_append(osh_text *text, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append_list(text, format, arguments);
    va_end(arguments);
}

const char *osh_text_string(const osh_text *text) {
    return text->bytes ? text->bytes : "";
}

char *osh_format(osh_arena *arena, const char *format, ...) {
    osh_text text = {.arena = arena};
    va_list arguments;
    va_start(arguments, format);
    append_list(&text, format, arguments);
    va_end(arguments);
    return text.bytes;
}

static bool is_plain_ascii(const char *string) {
    for (; *string; string++)
        if (*string < ' ' || *string > '~')
            return false;
    return true;
}

const char *osh_printable(osh_arena *arena, const char *string) {
    if (is_plain_ascii(string))
        return string;
    size_t left = strlen(string);
    char *result = OSH_NEW(arena, char, 4 * left + 1), *end = result;
    locale_t utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", (locale_t)0), previous = uselocale(utf8);
    for (size_t size; left; string += size, left -= size) {
        wchar_t character;
        size = mbrtowc(&character, string, left, &(mbstate_t){0});
        if (size <= left && iswprint((wint_t)character)) {
            end = mempcpy(end, string, size);
        } else {
            end += sprintf(end, "\\x%02x", (unsigned char)*string);
            size = 1;
        }
    }
    uselocale(previous);
    if (utf8)
        freelocale(utf8);
    return result;
}

bool osh_parse_integer(const char *text, int64_t least, int64_t most, int64_t *value) {
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    return end != text && !*end && !errno && *value >= least && *value <= most;
}

const char *osh_format_bytes(osh_arena *arena, double bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    int unit = 0;
    for (; bytes >= 1024 && unit + 1 < OSH_COUNT(units); unit++)
        bytes /= 1024;
    return osh_format(arena, "%.*f %s", unit ? 1 : 0, bytes, units[unit]);
}

static const char *scaled(osh_arena *arena, double value, const char *const *units, int count) {
    int unit = 0;
    for (; value >= 1000 && unit + 1 < count; unit++)
        value /= 1000;
    return osh_format(arena, "%.*f %s", value < 10 ? 2 : value < 100, value, units[unit]);
}

const char *osh_format_work(osh_arena *arena, double work) {
    static const char *const units[] = {"FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"};
    return scaled(arena, work, units, OSH_COUNT(units));
}

const char *osh_format_time(osh_arena *arena, double seconds) {
    static const char *const units[] = {"us", "ms", "s"};
    return scaled(arena, 1e6 * seconds, units, OSH_COUNT(units));
}

const char *osh_library_path(osh_arena *arena, const char *path) {
    return osh_format(arena, "%s%s", strchr(path, '/') ? "" : "./", path);
}
