// What all commands share: reading the command line, and reporting failure.
#ifndef OSH_TOOLS_CLI_H
#define OSH_TOOLS_CLI_H

#include "support/suggest.h"

#include <stdint.h>

enum { OSH_EXIT_FAILURE = 1, OSH_EXIT_USAGE = 2 };

typedef struct osh_option {
    const char *name;     // without the dashes
    char letter;          // or 0
    const char *argument; // its name in the help; NULL for a flag
    const char *help;
} osh_option;

typedef struct osh_syntax {
    const char *usage;   // "run DIR -i INPUTS -o OUTPUTS [options]"
    const char *summary; // ends in examples, each on an indented line
    int operand_count;
    const osh_option *options[3]; // tables, each ending in {0}
    int optional_operands;        // how many of the last ones may be left out, which makes the first of them NULL
} osh_syntax;

typedef struct osh_given_option {
    const char *name, *value;
} osh_given_option;

typedef struct osh_arguments {
    osh_arena *arena;
    const osh_syntax *syntax;
    char **operands;
    OSH_LIST(osh_given_option) options; // in the order given; a flag's value is ""
    const char *origin;                 // the file that they come from, which makes a wrong one bad input; or NULL
} osh_arguments;

// Parses the command line and calls `body`, which reports through osh_fail. Answers --help. Returns the exit status.
int osh_execute(const osh_syntax *syntax, int argc, char **argv, void (*body)(const osh_arguments *arguments));

// The last value given, or NULL.
const char *osh_argument(const osh_arguments *arguments, const char *name);
// The rest treat a missing or bad value as a wrong call.
const char *osh_required_argument(const osh_arguments *arguments, const char *name);
int64_t osh_integer_argument(const osh_arguments *arguments, const char *name, int64_t absent, int64_t least,
                             int64_t most);
double osh_positive_argument(const osh_arguments *arguments, const char *name, double absent);
// Prints the complaint and the usage, and exits.
_Noreturn void osh_wrong_call(const osh_arguments *arguments, const char *format, ...) OSH_PRINTF(2);

// Prints "onnxshard: MESSAGE" as one line on stderr. Any thread may call it.
void osh_complain(const char *message);

#endif
