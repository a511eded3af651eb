// What the reader of one planning option works with.
#ifndef OSH_API_OPTION_READER_H
#define OSH_API_OPTION_READER_H

#include "api/options.h"

typedef struct osh_option_reader {
    osh_arena *arena;
    osh_request *request;
    bool *is_impossible, has_named_mesh;
    const osh_setting *setting;
    bool has_machine, has_saved_plan; // whether --machine was read, and whether --plan is given
} osh_option_reader;

typedef struct osh_planning_option {
    const char *name;
    void (*read)(osh_option_reader *at);
    bool needs_mesh;
} osh_planning_option;

// In the order of reading, and an empty row.
extern const osh_planning_option osh_training_options[];

typedef OSH_LIST(char *) osh_words;

_Noreturn void osh_refuse_setting(const osh_option_reader *at, const char *reason);
char *osh_trimmed(osh_arena *arena, const char *begin, const char *end);
osh_words osh_split_words(osh_arena *arena, const char *text, char separator);
// Splits at the last '=', since a name from a model may hold one. Returns the name, or NULL if there is no '='.
char *osh_split_name(const osh_option_reader *at, const char *text, const char **value);
int64_t osh_setting_integer(const osh_option_reader *at, const char *text, int64_t least, int64_t most);
// At least 0, and below `limit`.
double osh_setting_real(const osh_option_reader *at, const char *text, double limit);

#endif
